"""The padding of a sliding window, which convolutions and pools ask for in several ways."""

from collections.abc import Sequence
from typing import Any

from gearsweep_workers.contract.errors import Unsupported
from gearsweep_workers.ge_lowering.node_view import GeNodeView
from gearsweep_workers.ge_lowering.operator_row import if_given
from gearsweep_workers.ir.dtypes import Type

MODES = dict.fromkeys(("padding_mode", "padding", "auto_pad"), if_given(str))
"""The attributes that may hold a mode of padding."""


def padding_mode(view: GeNodeView) -> str | None:
    """Return the mode that overrides `pads`. GE's parsers keep their frameworks' own attributes."""
    for name in MODES:
        if view.get(name) in ("VALID", "SAME", "SAME_UPPER", "SAME_LOWER"):
            return "SAME_UPPER" if view[name] == "SAME" else str(view[name])
    return "SAME_UPPER" if min(view.get("pads") or [0]) < 0 else None


def listed_pads(view: GeNodeView, name: str = "pads") -> list[int]:
    """Reorder GE's [top, bottom, left, right] as ONNX's [top, left, bottom, right]."""
    count = len(view.spatial_axes)
    pads = list(view.get(name) or [0])
    if len(pads) in (1, count):
        return pads * (2 * count // len(pads))
    if len(pads) != 2 * count:
        raise Unsupported(f"its {name} {pads} do not fit data in {view.axes}")
    return pads[::2] + pads[1::2]


def split_pads(totals: Sequence[int], mode: str) -> list[int]:
    smaller = [max(total, 0) // 2 for total in totals]
    larger = [max(total, 0) - half for total, half in zip(totals, smaller, strict=True)]
    return smaller + larger if mode == "SAME_UPPER" else larger + smaller


def spans(kernel: Sequence[int], dilations: Sequence[int]) -> list[int]:
    return [(size - 1) * step + 1 for size, step in zip(kernel, dilations, strict=True)]


def padding(
    view: GeNodeView, image: str, span: Sequence[int], strides: Sequence[int]
) -> dict[str, Any]:
    """Return ONNX's attribute for the padding of a channels-first image."""
    mode = padding_mode(view)
    if mode is None:
        return {"pads": listed_pads(view)}
    if mode == "VALID":
        return {}
    sizes = Type(shape=view.shape(image)[2:])
    if not sizes.is_static:
        return {"auto_pad": mode}
    totals = [
        (size - 1) // stride * stride + reach - size
        for size, stride, reach in zip(sizes.dims, strides, span, strict=True)
    ]
    return {"pads": split_pads(totals, mode)}
