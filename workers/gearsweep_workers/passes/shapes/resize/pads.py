"""Padding, whose amounts may have been worked out from the size."""

import math
from functools import partial

from gearsweep_workers.ir.graph import Node
from gearsweep_workers.ops.axes import pads_argument
from gearsweep_workers.passes.shapes.resize.positions import is_uniform
from gearsweep_workers.passes.shapes.resize.readings import STAYS, counts
from gearsweep_workers.passes.shapes.resize.sizes import UNKNOWN_SIZE, Size, total
from gearsweep_workers.passes.shapes.resize.tracer import Axes, SizeTracer

_USUAL_MULTIPLE = 32


def pad(tracer: SizeTracer, node: Node) -> Axes:
    axes, name = list(tracer.read(node)), pads_argument(node)
    pads, live = tracer.argument(node, name) or [], tracer.live(node, name)
    listed = tracer.argument(node, "axes") or range(len(axes))
    constant = {}
    for at, axis in enumerate(listed):
        sides, size = (at, at + len(listed)), axes[axis]
        if size.old == UNKNOWN_SIZE:
            continue
        if not live.keys().isdisjoint(sides):
            axes[axis] = tracer.inferred(node, axis % len(axes), size, live.values())
        elif any(pads[side] for side in sides):
            constant[sides] = _ConstantPads(tracer, node, axis, size, (pads[at], pads[sides[1]]))
            axes[axis] = constant[sides].result
        elif not any(pads):
            tracer.edits.append(partial(_check_no_padding, tracer, node, size))

    def wanted(amounts: list[int]) -> list[int]:
        for (first, second), padding in constant.items():
            amounts[first], amounts[second] = padding.checked()
        return amounts

    tracer.set_argument(node, name, wanted)
    return axes


def _check_no_padding(tracer: SizeTracer, node: Node, size: Size) -> None:
    """Nobody asks for no padding, so it was computed."""
    root = size.found.root
    if size.moves and root and (rest := root.now % (unit := math.gcd(root.old, _USUAL_MULTIPLE))):
        tracer.readings.doubt(
            f"{node} pads by nothing, but may not where the size leaves {rest} over by {unit}"
        )


def _paddings(amount: int, size: Size) -> dict[str, int]:
    """Return what an amount may become that is added to an axis."""
    values, padded = {STAYS: amount}, size.old + amount
    for unit in (unit for unit in range(max(amount, 2), padded + 1) if padded % unit == 0):
        values[f"fills up to the next multiple of {unit}"] = unit - size.now % unit
        if unit > amount:
            values[f"fills up to a multiple of {unit}"] = -size.now % unit
    values[f"fills up to {padded}"] = padded - size.now
    shares = counts(abs(amount), size.old, size.now).items()
    return values | {reading: new if amount > 0 else -new for reading, new in shares}


class _ConstantPads:
    """Constant amounts, which may have been worked out to reach a multiple or a fixed length."""

    def __init__(
        self, tracer: SizeTracer, node: Node, axis: int, size: Size, olds: tuple[int, int]
    ) -> None:
        self._tracer, self._size, self._olds = tracer, size, olds
        self._finding = f"{node} pads the {size.old} of axis {axis} by {olds[0]} and {olds[1]}"
        self.result = tracer.derived(node, size.old + sum(olds), [size], self._length)
        if olds[0] <= olds[1]:
            tracer.padded[self.result] = self._finding

    def checked(self) -> tuple[int, int]:
        """Return the new amounts, which a window that uses them up explains, as does a border."""
        (before, after), size, readings = self._olds, self._size, self._tracer.readings
        if not size.moves:
            return self._olds
        is_for_a_window = 0 < before + after <= self._tracer.slid_over.get(self.result, 0)
        is_rounded = self.result.old % 8 == 0 and size.old % 8 != 0
        is_a_border = max(map(abs, self._olds)) == 1 and after <= before and not is_rounded
        read = readings.take if is_for_a_window or is_a_border else readings.choose
        return read(self._finding, self._amounts())

    def _length(self) -> int:
        return self._size.now + sum(self._tracer.readings.take(self._finding, self._amounts()))

    def _amounts(self) -> dict[str, tuple[int, int]]:
        (before, after), size = self._olds, self._size
        values = {STAYS: self._olds}
        for reading, new in _paddings(before + after, size).items():
            first = new // 2 if before and after else new * bool(before)
            values.setdefault(reading, (first, new - first))
        if before == after > 0:
            shares = counts(before, size.old, size.now).items()
            values |= {f"{reading} on each side": (new, new) for reading, new in shares}
        return values


def guess_filling(tracer: SizeTracer, node: Node, at: int, size: Size, joined: Size) -> None:
    """Zeros or repeats beside an axis are padding by another name. Learned tokens are not."""

    def values() -> dict[str, int]:
        rest = total([term for term in joined.terms() if term is not size.found] or [size])
        tensor = tracer.tensor(node.inputs[at]) if rest.moves else None
        is_learned = tensor and tensor.data is not None and not is_uniform(tensor.array())
        if not rest.moves or is_learned or size.old <= tracer.slid_over.get(joined, 0):
            return {}
        return _paddings(size.old, rest)

    if any(atom.is_open for atom in size.atoms()):
        finding = f"{node} adds the {size.old} of {node.inputs[at]!r}, which may follow the size"
        tracer.guess(size, finding, values)
