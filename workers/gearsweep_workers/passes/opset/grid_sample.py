"""GridSample, which came in opset 16, as gathers."""

import itertools
from functools import partial, reduce

from gearsweep_workers.ir.dtypes import FLOATS, DType
from gearsweep_workers.ir.graph import Node
from gearsweep_workers.passes.opset.translator import Inexpressible, Translator

_Tap = tuple[str, str]
"""For each point of the grid, a place along one axis, and the weight of the pixel there."""
_OUT_OF_REACH = 2.0**62
"""ONNX Runtime samples an axis's first edge for a place so far out, and for one that is NaN."""


def as_gathers(to: Translator, node: Node) -> str:
    data, grid = node.inputs
    if "cubic" in node.attrs.get("mode", "") or node.attrs.get("padding_mode") == "reflection":
        raise Inexpressible("it is cubic or reflects, and GridSample came in opset 16")
    if to.dtype(data) not in FLOATS or len(to.shape(data)) != 4:
        raise Inexpressible("it samples no image of floats, and GridSample came in opset 16")
    batch, channels, height, width = to.dims(data)
    pixels = to.reshape(data, [batch, channels, height * width])
    points = to.reshape(grid, [batch, 1, -1, 2])
    points = points if to.dtype(grid) == DType.DOUBLE else to.cast(points, DType.FLOAT)
    columns, rows = (
        _taps(to, node, to.say("Gather", points, to.constant(axis), axis=3), size)
        for axis, size in enumerate((width, height))
    )
    terms = []
    for (row, row_weight), (column, column_weight) in itertools.product(rows, columns):
        places = to.say("Add", to.say("Mul", row, to.constant(width)), column)
        places = to.say("Expand", places, shape=[1, channels, 1])
        weights = to.cast(to.say("Mul", row_weight, column_weight), to.dtype(data))
        terms.append(to.say("Mul", to.say("GatherElements", pixels, places, axis=2), weights))
    return to.reshape(reduce(partial(to.say, "Add"), terms), [batch, channels, *to.dims(grid)[1:3]])


def _taps(to: Translator, node: Node, unit: str, size: int) -> list[_Tap]:
    """`unit` runs from -1 to 1 along an axis."""
    zero, one, last, half = (to.like(unit, number) for number in (0, 1, size - 1, 0.5))
    span = size - 1 if node.attrs.get("align_corners") else size
    place = to.say("Mul", to.say("Add", unit, one), to.like(unit, span / 2))
    is_in_reach = to.say("Less", to.say("Abs", place), to.like(unit, _OUT_OF_REACH))
    place = to.say("Where", is_in_reach, place, zero)
    place = place if node.attrs.get("align_corners") else to.say("Sub", place, half)
    if node.attrs.get("mode") == "nearest":
        near = [(to.say("Round", place), one)]
    else:
        low = to.say("Floor", place)
        rest = to.say("Sub", place, low)
        near = [(low, to.say("Sub", one, rest)), (to.say("Add", low, one), rest)]
    taps = []
    for wanted, weight in near:
        inside = to.say("Clip", wanted, zero, last)
        if node.attrs.get("padding_mode", "zeros") == "zeros":
            weight = to.say("Where", to.say("Equal", wanted, inside), weight, zero)
        taps.append((to.cast(inside, DType.INT64), weight))
    return taps
