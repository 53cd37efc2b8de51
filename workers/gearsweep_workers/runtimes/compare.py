"""When two outputs are the same."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from gearsweep_workers.ir.dtypes import shape_text
from gearsweep_workers.ir.graph import Node
from gearsweep_workers.ir.tensors import Array, is_extended, is_float

Outputs = dict[str, Array]

SMALLEST_SCALE = 1e-2
"""Below this, rounding inside functions such as Sigmoid is as large as the output itself."""
_FLOAT32_NOISE = 3e-6
"""What a network's sums lose of their largest result, and so of their smallest too."""
_MASK_MAGNITUDE = 1e8
_FEWEST_IN_A_CHANNEL = 8


class Difference(NamedTuple):
    error: float
    """The largest, as a fraction of the scale. It is infinite if shapes, types or NaNs differ."""
    fault: str | None
    """What is beyond the tolerance, if anything is."""


def flattened(outputs: Mapping[str, Any]) -> Outputs:
    """Give each tensor inside a sequence or a map a name of its own."""
    flat: Outputs = {}
    for name, value in outputs.items():
        if isinstance(value, list | dict):
            items = value.items() if isinstance(value, dict) else enumerate(value)
            flat |= flattened({f"{name}[{key}]": item for key, item in items})
        elif value is not None:
            flat[name] = np.asarray(value)
    return flat


def is_quantiser(node: Node) -> bool:
    rounds = "QuantizeLinear" in node.op or node.op.startswith(("QLinear", "DynamicQuantize"))
    return rounds and node.domain in ("", "com.microsoft")


def compare(
    want: Outputs, got: Outputs, tolerance: float | Mapping[str, float], leeway: float = 1
) -> Difference:
    """Judge each output on its own, at one tolerance or at one for each.

    With `leeway`, a channel is judged on so many times its scale, up to that of the whole output.
    """
    bounds = tolerance if isinstance(tolerance, Mapping) else dict.fromkeys(want, tolerance)
    found = {n: difference(x, got.get(n), bounds[n], leeway=leeway) for n, x in want.items()}
    faults = (f"output {name!r} {fault}" for name, (_, fault) in found.items() if fault)
    return Difference(max((error for error, _ in found.values()), default=0.0), next(faults, None))


def difference(
    want: Array,
    got: Array | None,
    tolerance: float,
    smallest_scale: float = SMALLEST_SCALE,
    leeway: float = 1,
) -> Difference:
    if got is None:
        return Difference(np.inf, "is missing")
    if want.dtype == got.dtype and _both_lack_rows(want.shape, got.shape):
        return Difference(0.0, None)
    if (want.dtype, want.shape) != (got.dtype, got.shape):
        return Difference(np.inf, f"is {_described(got)} instead of {_described(want)}")
    want, got = widened(want), widened(got)
    if np.array_equal(want, got):
        return Difference(0.0, None)
    if not is_measurement(want):
        return Difference(1.0, f"differs in {np.sum(want != got)} of {want.size} elements")
    error = float(errors(want, got, tolerance, smallest_scale, leeway).max())
    if error == np.inf:
        return Difference(error, "differs in which elements are infinite or NaN")
    fault = f"is off by {error:.3g} of its scale, where {tolerance:g} is allowed"
    return Difference(error, fault if error > tolerance else None)


def errors(
    want: Array,
    got: Array,
    tolerance: float,
    smallest_scale: float = SMALLEST_SCALE,
    leeway: float = 1,
) -> Array:
    """Return each element's error, as a fraction of the scale of its smallest channel."""
    wide = np.promote_types(want.dtype, np.float32)
    want, got = want.astype(wide, copy=False), got.astype(wide, copy=False)
    sizes = magnitudes(want)
    whole = sizes.max(initial=0)
    scales = np.asarray(whole)
    for axis, starts in channels(want.shape):
        lengths = np.diff(starts, append=want.shape[axis])
        filled = over_channels(np.add, sizes > 0, axis, starts) / lengths * want.shape[axis]
        # What a threshold has mostly cut to zero was larger before it, and so were its errors.
        peaks = np.where(
            2 * filled < want.size, whole, over_channels(np.maximum, sizes, axis, starts)
        )
        others = [each for each in range(want.ndim) if each != axis]
        scales = np.minimum(scales, np.expand_dims(leeway * peaks.repeat(lengths), others))
    least = max(smallest_scale, float(whole) * _FLOAT32_NOISE / max(tolerance, _FLOAT32_NOISE))
    with np.errstate(all="ignore"):
        found = np.abs(want - got) / np.maximum(np.maximum(scales, least), np.abs(want))
    is_same = (want == got) | (np.isnan(want) & np.isnan(got))
    return np.where(is_same, 0, np.where(np.isnan(found), np.inf, found))


def channels(shape: tuple[int, ...]) -> Iterator[tuple[int, Array]]:
    """Yield each axis with the starts of its channels. Those that are too short to have a scale
    of their own are joined: [4,16] has 4 channels on axis 0, and 8 on axis 1."""
    size = int(np.prod(shape))
    for axis, length in enumerate(shape if size else ()):
        step = -(-_FEWEST_IN_A_CHANNEL * length // size)
        if length >= 2 * step:
            yield axis, np.arange(0, length - step + 1, step)


def over_channels(operation: np.ufunc, values: Array, axis: int, starts: Array) -> Array:
    others = tuple(each for each in range(values.ndim) if each != axis)
    reduced: Array = operation.reduceat(operation.reduce(values, others), starts)
    return reduced


def magnitudes(output: Array) -> Array:
    """Return absolute values, with 0 for the huge numbers that stand for minus infinity."""
    sizes = np.abs(output.astype(np.promote_types(output.dtype, np.float32), copy=False))
    ordinary = sizes < _MASK_MAGNITUDE
    if ordinary.all():
        return np.asarray(sizes)
    return np.where(ordinary if ordinary.any() else np.isfinite(sizes), sizes, 0)


def is_measurement(array: Array) -> bool:
    """Say whether a near miss means anything: bytes are mostly quantised, and indices are not."""
    return array.dtype.kind == "f" or (array.dtype.kind in "iu" and array.itemsize == 1)


def widened(array: Array) -> Array:
    """Return the same numbers in a type that NumPy can do arithmetic in."""
    return array.astype(np.float32 if is_float(array) else np.int8) if is_extended(array) else array


def _both_lack_rows(want: tuple[int, ...], got: tuple[int, ...]) -> bool:
    """After a Loop of no trips, ONNX Runtime puts 0 for each dim that the source leaves open."""
    if not want[:1] == got[:1] == (0,):
        return False
    agree = (a in (0, b) for a, b in zip(want, got, strict=False))
    return len(want) in (1, len(got)) and all(agree)


def _described(array: Array) -> str:
    return f"{array.dtype}{shape_text(array.shape)}"
