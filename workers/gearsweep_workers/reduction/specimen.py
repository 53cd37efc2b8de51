"""A model with its inputs, and the values that its tensors take on them."""

from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import numpy as np

from gearsweep_workers.contract.errors import InvalidGear, ModelError
from gearsweep_workers.ir.dtypes import Type
from gearsweep_workers.ir.edits import live_nodes
from gearsweep_workers.ir.graph import Graph, Model
from gearsweep_workers.ir.tensors import Array, Tensor, numpy_type
from gearsweep_workers.runtimes.loading import Loader
from gearsweep_workers.runtimes.ort import CannotRun
from gearsweep_workers.specialise.retype import inferred_types

MOST_ARGUMENT_ELEMENTS = 8
"""Up to here, a tensor may be an argument, such as a shape, and not data."""


class Place(NamedTuple):
    """A constant, an input, or an attribute of the node that makes a tensor."""

    tensor: str
    attribute: str | None = None

    def __str__(self) -> str:
        return f"{self.attribute} of {self.tensor}" if self.attribute else self.tensor


class NoCandidate(Exception):
    """An edit would not leave valid ONNX."""


@dataclass(frozen=True, eq=False)
class Specimen:
    model: Model
    inputs: Mapping[str, Array]
    harmless: frozenset[Place] = frozenset()
    """The places that are known to hold nothing of the source's."""
    _known: dict[str, Array] = field(default_factory=dict, init=False)

    def values(self, names: Collection[str]) -> dict[str, Array]:
        """Return these tensors' real values, or noise where the model does not run that far."""
        known = self._known
        known.update(self.inputs)
        if missing := [name for name in names if name not in known]:
            try:
                known.update(self.run(missing))
            except CannotRun:
                known.update({name: _noise(self.model.type(name)) for name in missing})
        if not all(isinstance(known[name], np.ndarray) for name in names):
            raise NoCandidate  # A sequence or a map.
        return {name: known[name] for name in names}

    def run(self, outputs: Collection[str]) -> dict[str, Array]:
        """Run just what these need, so that memory holds no other tensor for long."""
        graph = self.model.graph
        nodes = live_nodes(graph.nodes, list(outputs), lambda _: False)
        part = replace(self.model, graph=Graph(nodes, graph.inputs, tuple(outputs)))
        with TemporaryDirectory() as folder:
            return Loader(Path(folder)).session(part, isolated=True).run(self.inputs)

    def edited(self, model: Model, inputs: Mapping[str, Array] | None = None) -> "Specimen":
        """Return a specimen of a changed model, without dead nodes, and with every output typed."""
        graph, inputs = model.graph, self.inputs if inputs is None else inputs
        nodes = live_nodes(graph.nodes, graph.outputs, lambda _: False)
        read = {name for node in nodes for name in node.reads()}
        if not nodes:
            raise NoCandidate
        graph = replace(graph, nodes=nodes, inputs=tuple(filter(read.__contains__, graph.inputs)))
        constants = {name: tensor for name, tensor in model.constants.items() if name in read}
        model = replace(model, graph=graph, constants=constants)
        with suppress(ModelError):  # Shapes that cannot work may be the very failure.
            model = replace(model, types=inferred_types(model, {}))
        inputs = {name: inputs[name] for name in graph.inputs}
        specimen = Specimen(model, inputs, self.harmless)
        untyped = [name for name in graph.outputs if _lacks_type(model.type(name))]
        for name, value in specimen.values(untyped).items():
            model.types[name] = Type(Tensor.of(value).dtype, (None,) * value.ndim)
        return specimen

    def check_runs(self) -> None:
        try:
            inferred_types(self.model, {})
            self.run(self.model.graph.outputs)
        except (InvalidGear, CannotRun):
            raise NoCandidate from None


def _lacks_type(found: Type) -> bool:
    return not found.composite and (found.shape is None or not found.dtype)


def _noise(wanted: Type) -> Array:
    if not (wanted.is_static and wanted.dtype):
        raise NoCandidate
    return np.asarray(np.random.default_rng(0).random(wanted.dims)).astype(numpy_type(wanted.dtype))
