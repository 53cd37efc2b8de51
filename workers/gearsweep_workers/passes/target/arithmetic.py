"""Logic as arithmetic on 0 and 1, and identities between elementwise operators."""

from functools import partial, reduce

import numpy as np

from gearsweep_workers.ir.dtypes import FLOATS, INTEGERS, DType
from gearsweep_workers.ir.graph import Node
from gearsweep_workers.ops.axes import worked_axes
from gearsweep_workers.ops.operators import MOVES
from gearsweep_workers.passes.opset.translator import Outcome
from gearsweep_workers.passes.target.ranks import around
from gearsweep_workers.passes.target.rewriter import Rewriter

_LONGEST_SUM = 1024
LOGIC = ("And", "Not", "Or", "Xor")
_CARRIERS = MOVES - {"Pad", "Split"}
"""These take one tensor of booleans, and give one."""


def _as_numbers(to: Rewriter, flags: str) -> str:
    """Return booleans as floats, made from as far back as they are only moved or combined."""
    maker = to.maker(flags, *LOGIC, *_CARRIERS, "Cast")

    def write() -> str:
        if maker is None:
            return to.cast(flags, DType.FLOAT)
        if maker.op == "Cast":
            return _before_cast(to, maker)
        first, one = _as_numbers(to, maker.inputs[0]), to.constant(1, DType.FLOAT)
        if maker.op in _CARRIERS:
            return to.again(maker, first, *maker.inputs[1:])[0]
        if maker.op == "Not":
            return to.say("Sub", one, first)
        second = _as_numbers(to, maker.inputs[1])
        if maker.op == "And":
            return to.say("Mul", first, second)
        if maker.op == "Or":
            return to.say("Add", to.say("Mul", first, to.say("Sub", one, second)), second)
        return to.say("Abs", to.say("Sub", first, second))

    return to.shared(("numbers", flags), write)


def _before_cast(to: Rewriter, cast: Node) -> str:
    source = cast.inputs[0]
    if source in to.zeros_and_ones:
        return source
    if to.dtype(source) not in INTEGERS:
        return to.cast(cast.outputs[0], DType.FLOAT)
    sizes = to.say("Abs", to.cast(source, DType.FLOAT))
    return to.say("Clip", sizes, to.like(sizes, 0), to.like(sizes, 1))


def logic_as_arithmetic(to: Rewriter, node: Node) -> Outcome:
    """The Cast at the end is left unread if what follows is rewritten too."""
    if to.dtype(node.outputs[0]) != DType.BOOL:
        return node
    numbers = _as_numbers(to, node.outputs[0])
    to.zeros_and_ones.add(numbers)
    return to.cast(numbers, DType.BOOL)


def cast_of_logic(to: Rewriter, node: Node) -> Outcome:
    flags = node.inputs[0]
    if to.dtype(flags) != DType.BOOL or node.attrs["to"] not in FLOATS:
        return node
    return to.cast(_as_numbers(to, flags), node.attrs["to"])


def choice_of_constants(to: Rewriter, node: Node) -> Outcome:
    """Only between finite constants, since 0 times infinity is no number."""
    flags, first, second = node.inputs
    if to.dtype(first) not in FLOATS or not all(
        np.isfinite(to.values(name)).all() for name in (first, second)
    ):
        return node
    chosen = to.cast(_as_numbers(to, flags), to.dtype(first))
    others = to.say("Sub", to.like(first, 1), chosen)
    if to.values(first).tolist() == 0:  # As in a mask.
        return to.say("Mul", others, second)
    return to.say("Add", to.say("Mul", chosen, first), to.say("Mul", others, second))


def reciprocal_as_division(to: Rewriter, node: Node) -> Outcome:
    return to.say("Div", to.like(node.inputs[0], 1), node.inputs[0])


def product_as_division(to: Rewriter, node: Node) -> Outcome:
    """x * (1 / y)"""
    for factor, other in (node.inputs, node.inputs[::-1]):
        if (maker := to.maker(factor, "Reciprocal")) and to.is_blocked(maker):
            return to.say("Div", other, maker.inputs[0])
    return node


def quotient_as_sigmoid(to: Rewriter, node: Node) -> Outcome:
    """x / (1 + exp(y)) is x * sigmoid(-y)."""
    total = to.maker(node.inputs[-1], "Add")
    for term, other in (total.inputs, total.inputs[::-1]) if total else ():
        if (power := to.maker(term, "Exp")) and (to.values(other) == 1).all():
            negation = to.maker(power.inputs[0], "Neg")
            result = to.say(
                "Sigmoid", negation.inputs[0] if negation else to.say("Neg", *power.inputs)
            )
            if to.dims(result) == to.dims(node.inputs[-1]):
                return to.say("Mul", node.inputs[0], result) if node.op == "Div" else result
    return node


def sigmoid_as_tanh(to: Rewriter, node: Node) -> Outcome:
    half = to.like(node.inputs[0], 0.5)
    centred = to.say("Tanh", to.say("Mul", node.inputs[0], half))
    return to.say("Add", to.say("Mul", centred, half), half)


def minimum_as_maximum(to: Rewriter, node: Node) -> Outcome:
    if to.dtype(node.inputs[0]) not in FLOATS:
        return node
    return to.say("Neg", to.say("Max", *(to.say("Neg", name) for name in node.inputs)))


def running_sum_as_product(to: Rewriter, node: Node) -> Outcome:
    data, dims = node.inputs[0], to.dims(node.inputs[0])
    before, size, after = around(dims, worked_axes(to, node)[0])
    if to.dtype(data) not in FLOATS or size > _LONGEST_SUM:
        return node
    to.remarks["a CumSum is a matrix product, which holds for finite numbers"] = None
    terms = np.tri(size, k=-node.attrs.get("exclusive", 0))
    matrix = to.like(data, terms if node.attrs.get("reverse") else terms.T)
    rows = to.reshaped(to.swapped(data, [before, size, after, 1]), [before * after, size])
    return to.reshaped(to.swapped(to.say("MatMul", rows, matrix), [before, after, size, 1]), dims)


def mean_as_sum(to: Rewriter, node: Node) -> Outcome:
    total = reduce(partial(to.say, "Add"), node.inputs)
    return to.say("Mul", total, to.like(total, 1 / len(node.inputs)))
