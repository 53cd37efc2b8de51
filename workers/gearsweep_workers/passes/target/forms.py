"""The forms of a node that a target's rule can name."""

import math
from collections.abc import Callable, Iterator
from functools import lru_cache

import numpy as np

from gearsweep_workers.ir.dtypes import FLOATS
from gearsweep_workers.ir.graph import Model, Node
from gearsweep_workers.ops.operators import is_dilated, schema

HUGE = 1e6
"""A constant of this size is a mask's, and float16 has nothing near it."""


def values_of(node: Node) -> Iterator[str]:
    return filter(None, (*node.inputs, *node.outputs))


def _is_dynamic(node: Node, model: Model) -> bool:
    return not all(model.type(name).is_static for name in values_of(node))


def _is_empty(node: Node, model: Model) -> bool:
    """Other operators take an empty input for one that is left out, as Resize does."""
    names = values_of(node) if node.op == "Concat" else (*node.inputs[:1], *node.outputs)
    return any(0 in (model.type(name).shape or ()) for name in names)


def _ignores_padding(node: Node, _: Model) -> bool:
    is_padded = any(node.attrs.get("pads", ())) or "SAME" in node.attrs.get("auto_pad", "")
    return bool(
        node.attrs.get("ceil_mode") or (is_padded and not node.attrs.get("count_include_pad"))
    )


def _is_strided(node: Node, model: Model) -> bool:
    steps = model.constants.get(node.input(4)) if node.op == "Slice" else None
    return max(steps.tolist() if steps else node.attrs.get("strides", ()), default=1) > 1


def _has_huge_constant(node: Node, model: Model) -> bool:
    tensors = filter(None, map(model.constants.get, node.inputs))
    floats = (tensor.array() for tensor in tensors if tensor.dtype in FLOATS and tensor.data)
    return any((np.abs(array.astype(float)) >= HUGE).any() for array in floats)


def _is_per_channel(node: Node, model: Model) -> bool:
    scale = model.type(node.input(1))
    return scale.is_static and math.prod(scale.dims) > 1


@lru_cache(maxsize=1)
def _dequantised(model: Model) -> set[str]:
    return {node.outputs[0] for node in model.graph.walk() if node.op == "DequantizeLinear"}


FORMS: dict[str, Callable[[Node, Model], bool]] = {
    "constant-first": lambda node, model: node.input(0) in model.constants,
    "dilated": lambda node, _: is_dilated(node),
    "dynamic": _is_dynamic,
    "empty": _is_empty,
    "huge-constant": _has_huge_constant,
    "ignores-padding": _ignores_padding,
    "non-standard": lambda node, model: bool(node.domain) or not schema(node.op, model.opsets[""]),
    "per-channel": _is_per_channel,
    "strided": _is_strided,
    "unquantised": lambda node, model: node.input(0) not in _dequantised(model),
    "variable-second": lambda node, model: node.input(1) not in model.constants,
}
