"""Output types where ONNX's inference says nothing, or something other than what is executed.

A rule gets a node and the types that ONNX inferred for its outputs, and returns the right ones.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from gearsweep_workers.dtypes import Dim, DType, Type
from gearsweep_workers.gears.site import Site
from gearsweep_workers.operators import POOLS

Rule = Callable[[Site, Sequence[Type]], Sequence[Type]]


def _pool(site: Site, inferred: Sequence[Type]) -> Sequence[Type]:
    """Before opset 22, inference counts a last ceil_mode window that starts past the data."""
    attrs, data, shape = site.node.attrs, site.shape(0), inferred[0].shape
    if not attrs.get("ceil_mode") or data is None or shape is None:
        return inferred
    dims = list(shape)
    for axis in range(len(dims) - 2):
        size, count = data[2 + axis], dims[2 + axis]
        stride = attrs["strides"][axis] if "strides" in attrs else 1
        before = attrs["pads"][axis] if "pads" in attrs else 0
        if isinstance(size, int) and isinstance(count, int):
            dims[2 + axis] = count - ((count - 1) * stride >= size + before)
    return [Type(output.dtype, tuple(dims)) for output in inferred]


def _resize(site: Site, inferred: Sequence[Type]) -> Sequence[Type]:
    """Kernels scale in float32, where 10 x 0.7 is 7; inference scales in float64 and gets 6."""
    data, scales = site.shape(0), site.argument("scales")
    if data is None or not scales:
        return inferred
    dims: list[Dim] = list(data)
    for axis, scale in zip(site.node.attrs.get("axes", range(len(dims))), scales, strict=False):
        size = dims[axis]
        if scale != 1:
            dims[axis] = int(np.float32(size) * np.float32(scale)) if type(size) is int else None
    return [Type(site.type(0).dtype, tuple(dims))]


def _same_as_input(site: Site, inferred: Sequence[Type]) -> Sequence[Type]:
    return [site.type(0), *inferred[1:]]


def _dropout(site: Site, inferred: Sequence[Type]) -> Sequence[Type]:
    mask = Type(DType.BOOL if site.opset >= 10 else site.type(0).dtype, site.shape(0))
    return [site.type(0), mask][: len(inferred)]


def _unpool(site: Site, inferred: Sequence[Type]) -> Sequence[Type]:
    shape = site.argument("output_shape")
    return [Type(site.type(0).dtype, tuple(shape))] if shape else inferred


RULES: dict[str, Rule] = {
    "MaxUnpool": _unpool,
    "Dropout": _dropout,
    **dict.fromkeys(("GroupNormalization", "MeanVarianceNormalization"), _same_as_input),
    **dict.fromkeys(("Resize", "Upsample"), _resize),
    **dict.fromkeys(POOLS, _pool),
}
