"""Attention masks within float16's range, which ends at 65504."""

import numpy as np

from gearsweep_workers.ir.dtypes import FLOATS
from gearsweep_workers.ir.graph import Node
from gearsweep_workers.ops.axes import PRODUCTS, worked_axes
from gearsweep_workers.ops.operators import MERGES, MOVES
from gearsweep_workers.passes.opset.translator import Inexpressible, Outcome
from gearsweep_workers.passes.target.forms import HUGE
from gearsweep_workers.passes.target.rewriter import Rewriter

_MASKED = 1e4
_INFINITE = 3e4
_CARRIERS = (*MOVES, *MERGES, "Add", "Cast", "Mul", "Sub")
_NOTE = f"masks are made finite for float16, which holds for scores within ±{_MASKED / 2:.0f}"


def finite_mask(to: Rewriter, node: Node) -> Outcome:
    if node.outputs[0] in to.tested_for_nan:
        return node
    scores = _finite(to, node.inputs[0])
    if scores == node.inputs[0]:
        return node
    to.remarks[_NOTE] = None
    return node.replace((scores,))


def has_mask(to: Rewriter, value: str) -> bool:
    return _finite(to, value) != value


def _finite(to: Rewriter, value: str) -> str:
    """Return a value with its masks' constants made small, or itself if it has no mask."""
    if not value or to.types[value].dtype not in FLOATS:
        return value
    try:
        numbers = to.values(value)
    except Inexpressible:
        maker = to.maker(value, *_CARRIERS)
        return to.shared(("finite", value), lambda: _remade(to, maker, value)) if maker else value
    sizes = np.abs(numbers.astype(float))
    if not (sizes >= HUGE).any():
        return value
    small = np.copysign(np.where(np.isinf(sizes), _INFINITE, _MASKED), numbers)
    return to.like(value, np.where(sizes >= HUGE, small, numbers))


def _remade(to: Rewriter, node: Node, value: str) -> str:
    if node.op == "Mul":  # Only a mask's own factor: to scale a finite mask could undo it.
        inputs = [_finite(to, name) if name in to.constants else name for name in node.inputs]
    else:
        inputs = [_finite(to, name) for name in node.inputs]
    changed = [new != old for new, old in zip(inputs, node.inputs, strict=True)]
    if not any(changed):
        return value
    if node.op == "Add" and not all(changed) and _is_finite(to, inputs[changed[0]]):
        # A huge mask rounds the scores away, so a row that is wholly masked attends evenly.
        mask, scores = inputs if changed[0] else inputs[::-1]
        is_kept = to.shared(("kept", mask), lambda: _is_over(to, mask, -_MASKED))
        inputs = [to.say("Mul", scores, is_kept), mask]
    return to.again(node, *inputs)[node.outputs.index(value)]


def _is_finite(to: Rewriter, value: str) -> bool:
    """Scores are taken to be. An input may be a mask with infinities of its own."""
    if not value or to.types[value].dtype not in FLOATS or to.maker(value, *PRODUCTS, "Tanh"):
        return True
    if value in to.constants:
        return bool(np.isfinite(to.values(value)).all())
    maker = to.maker(value, *_CARRIERS, "Abs", "Clip", "Div")
    return maker is not None and all(_is_finite(to, name) for name in maker.inputs)


def _is_over(to: Rewriter, value: str, level: float) -> str:
    """Return 1 where a value is well over a mask's level, and 0 where it is near it or under."""
    margin = to.say("Sub", value, to.like(value, level + _MASKED / 4))
    return to.say("Clip", margin, to.like(value, 0), to.like(value, 1))


def without_guard(to: Rewriter, node: Node) -> Outcome:
    """`Where(IsNaN(p), 0, p)` after a Softmax is for the rows that minus infinity masks wholly."""
    flags, filling, weights = node.inputs
    test, softmax = to.maker(flags, "IsNaN"), to.maker(weights, "Softmax")
    if not (test and softmax and test.inputs == (weights,)) or to.values(filling).any():
        return node
    scores = _finite(to, softmax.inputs[0])
    if to.dims(weights) != to.dims(node.outputs[0]) or not _is_finite(to, scores):
        return node
    if scores == softmax.inputs[0]:
        to.remarks["a test for NaN is dropped after a Softmax whose scores are finite"] = None
        return weights
    to.remarks[_NOTE] = None
    top = to.say("ReduceMax", scores, axes=list(worked_axes(to, softmax)))
    return to.say("Mul", to.again(softmax, scores)[0], _is_over(to, top, -_INFINITE))
