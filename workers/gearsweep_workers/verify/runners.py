"""Running a source and a gear so that their outputs can be laid side by side."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from gearsweep_workers.contract.errors import Mismatch
from gearsweep_workers.ir.dtypes import Shape, shape_text
from gearsweep_workers.ir.tensors import numpy_type
from gearsweep_workers.ops.operators import is_random
from gearsweep_workers.passes.gear import Batching, Gear
from gearsweep_workers.runtimes.compare import Outputs, flattened
from gearsweep_workers.runtimes.loading import SHAPE_PROBE, session_showing, shapes_to_check
from gearsweep_workers.runtimes.ort import CannotRun
from gearsweep_workers.runtimes.ports import as_inputs_of, transposed
from gearsweep_workers.sources.source import Runnable
from gearsweep_workers.verify.feeds import Feeds
from gearsweep_workers.verify.structural_match import StructuralMatch


def in_source_batches(feeds: Feeds, batching: Batching | None) -> Iterator[Feeds]:
    if batching is None:
        yield dict(feeds)
        return
    step, axes = batching.source_size, batching.axes
    for start in range(0, batching.size, step):
        rows = range(start, start + step)
        yield feeds | {n: x.take(rows, axes[n], mode="wrap") for n, x in feeds.items() if n in axes}


def joined(runs: Sequence[Mapping[str, Any]], batching: Batching | None) -> Outputs:
    outputs = flattened(runs[0])
    if batching is None:
        return outputs
    step, axes = batching.source_size, batching.axes
    for name in runs[0].keys() & axes.keys():
        if isinstance(runs[0][name], list):  # ZipMap gives a map for each sample.
            rows_of_all = [row for run in runs for row in run[name]]
            length = len(runs[0][name]) // step * batching.size
            outputs |= flattened({name: rows_of_all[:length]})
        else:
            whole = np.concatenate([run[name] for run in runs], axes[name])
            length = outputs[name].shape[axes[name]] // step * batching.size
            outputs[name] = whole.take(range(length), axes[name])
    return outputs


def in_gear_ports(feeds: Feeds, gear: Gear) -> Feeds:
    """Return the source's inputs in the layouts and types in which a gear takes them."""
    moved = transposed(feeds, gear.port_perms)
    if gear.narrowing:
        return as_inputs_of(gear.model, moved)
    return {n: np.asarray(moved[n], order="C") for n in gear.model.graph.inputs if n in moved}


def in_source_ports(outputs: Outputs, gear: Gear) -> Outputs:
    """Return a gear's outputs in the layouts and types in which the source gives them."""
    ported = transposed(outputs, gear.port_perms, back=True)
    for name in outputs if gear.narrowing else ():
        if dtype := gear.standard.type(name).dtype:
            ported[name] = ported[name].astype(numpy_type(dtype), copy=False)
    return ported


class GearRunner:
    """Runs a written gear on its source's inputs, and holds it to the shapes that it declares."""

    def __init__(
        self,
        written: Runnable,
        gear: Gear,
        threads: int,
        *,
        isolated: bool = False,
        match: StructuralMatch | None = None,
    ) -> None:
        path, model = written
        # A gear is not held to the ranks that it took on trust.
        unranked = {name: model.type(name)._replace(shape=None) for name in gear.assumed_ranks}
        self._model = model = replace(model, types=model.types | unranked) if unranked else model
        self._gear = gear
        measured, shown = (match.measured, match.shown) if match else (set(), set())
        self._match = match
        self._inner = shown.difference(model.graph.outputs)
        shapes = shapes_to_check(model, sorted(measured))
        self._session = session_showing(
            path, threads, values=sorted(self._inner), shapes=shapes, isolated=isolated
        )

    @property
    def is_random(self) -> bool:
        return any(map(is_random, self._model.graph.walk()))

    def run(self, feeds: Feeds) -> Outputs:
        return self._outputs(self._values_and_shapes(feeds)[0])

    def run_for_source(self, feeds: Feeds) -> Outputs | None:
        """Return the outputs if they are shown to be the source's too.

        Whatever goes wrong here is met again, and judged, once the source itself has run.
        """
        with suppress(CannotRun, Mismatch):
            if self._match:
                values, shapes = self._values_and_shapes(feeds)
                if self._match.holds(feeds | values, shapes):
                    return self._outputs(values)
        self._match = None
        return None

    def _values_and_shapes(self, feeds: Feeds) -> tuple[dict[str, Any], dict[str, Shape]]:
        values = self._session.run(feeds | in_gear_ports(feeds, self._gear))
        probes = [name for name in values if name.startswith(SHAPE_PROBE)]
        shapes = {n.removeprefix(SHAPE_PROBE): tuple(values.pop(n).tolist()) for n in probes}
        for name, shape in shapes.items():
            self._check_shape(name, shape)
        return values, shapes

    def _outputs(self, values: Mapping[str, Any]) -> Outputs:
        outputs = flattened({name: x for name, x in values.items() if name not in self._inner})
        for name, output in outputs.items():
            self._check_shape(name, output.shape)
        return in_source_ports(outputs, self._gear)

    def _check_shape(self, name: str, executed: Shape) -> None:
        declared = self._model.type(name).shape
        if declared is None or declared == executed:
            return
        pairs = zip(declared, executed, strict=False)
        if len(declared) != len(executed) or any(a != b and type(a) is int for a, b in pairs):
            raise Mismatch(
                f"tensor {name!r} is declared as {shape_text(declared)}, "
                f"but comes out as {shape_text(executed)}"
            )
