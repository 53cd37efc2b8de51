"""Seeded numbers in place of the weights that a dump leaves out, so that it can be run."""

import math
import zlib
from contextlib import suppress
from functools import partial

import numpy as np

from gearsweep_workers.ge.records import all_graphs, graph_record
from gearsweep_workers.ge_lowering.table import OPERATORS, input_ports
from gearsweep_workers.ir.dtypes import FLOATS, Type
from gearsweep_workers.ir.graph import Model
from gearsweep_workers.ir.tensors import Array, Tensor, numpy_type
from gearsweep_workers.ops.signatures import Contradiction

_OFFSETS = frozenset({"b", "beta", "bias", "mean", "offset"})
_SIZES = frozenset({"delta", "limit", "roi", "scales", "start"})
_OFFSET_SPREAD = 0.05


class SeededWeights:
    """The same numbers for a source's constant and for each copy of it in a written gear."""

    def __init__(self, source: Model) -> None:
        self._tensors: dict[tuple[str, Type], Tensor] = {}
        names = constant_names(source)
        missing = [name for name, tensor in source.constants.items() if tensor.data is None]
        roles = _roles(source) if missing else {}
        for value in missing:
            kind, role = source.type(value), roles.get(value, "")
            if kind.dtype in FLOATS and kind.is_static and role not in _SIZES:
                draw = partial(_draw, names[value], kind, is_offset=role in _OFFSETS)
                self._tensors[names[value], kind] = Tensor(kind.dtype, kind.dims, draw)

    def __len__(self) -> int:
        return len(self._tensors)

    def find(self, name: str, origin: Type) -> Tensor | None:
        """A packed copy, or one in a gear's branch, has a name that starts with its source's."""
        starts = (name[:end] for end in range(len(name), 0, -1))
        return next(filter(None, (self._tensors.get((start, origin)) for start in starts)), None)


def constant_names(model: Model) -> dict[str, str]:
    """Map each constant to its operator's name."""
    sources = (pair for graph in all_graphs(model) for pair in graph_record(graph).sources.items())
    return {value: value for value in model.constants} | {v: node.name for v, node in sources}


def _roles(model: Model) -> dict[str, str]:
    """Map values to the name of an input that reads them."""
    roles: dict[str, str] = {}
    for node in model.graph.walk():
        if node.op in OPERATORS:
            with suppress(Contradiction):
                for role, positions in input_ports(node).items():
                    roles |= {node.inputs[position]: role for position in positions}
    return roles


def _draw(name: str, kind: Type, *, is_offset: bool) -> Array:
    """Keep a signal's size through many layers, and keep variances and divisors positive."""
    random, dims = np.random.default_rng(zlib.crc32(name.encode())), kind.dims
    if is_offset:
        values = random.standard_normal(dims, np.float32) * _OFFSET_SPREAD
    elif sum(size > 1 for size in dims) > 1:
        inputs_per_output = math.prod(dims) / max(dims[0], dims[-1])
        values = random.standard_normal(dims, np.float32) * math.sqrt(1.5 / inputs_per_output)
    else:
        values = random.uniform(0.75, 1.25, dims).astype(np.float32)
    return np.asarray(values, numpy_type(kind.dtype))
