"""An LSTM or an RNN, with each of its steps written out."""

import numpy as np

from gearsweep_workers.ir.graph import Node
from gearsweep_workers.passes.opset.translator import Outcome
from gearsweep_workers.passes.target.rewriter import Rewriter

_MOST_STEPS = 128
_FOLLOWED = {"direction", "hidden_size"}


def unrolled_steps(to: Rewriter, node: Node) -> Outcome:
    """Only with the usual activations, and without lengths, peepholes or a clip."""
    is_plain = not any(node.attrs[name] for name in node.attrs.keys() - _FOLLOWED)
    if not is_plain or node.input(4) or node.input(7) or to.size(node.inputs[0], 0) > _MOST_STEPS:
        return node
    directions = [_one_way(to, node, way) for way in range(to.size(node.inputs[1], 0))]
    axes = zip((1, 0, 0), zip(*directions, strict=True), strict=True)
    return tuple(
        to.say("Concat", *parts, axis=axis) if parts[1:] else parts[0] for axis, parts in axes
    )


def _one_way(to: Rewriter, node: Node, way: int) -> tuple[str, str, str]:
    data, size = node.inputs[0], to.size(node.inputs[2], 2)
    steps, batch, width = to.dims(data)
    weight, recurrence, bias, _, hidden, cell = (
        name and to.say("Gather", name, to.constant(way)) for name in map(node.input, range(1, 7))
    )
    given = to.say("Gemm", to.reshaped(data, [steps * batch, width]), weight, transB=1)
    if bias:
        halves = to.reshaped(bias, [2, to.size(weight, 0)])
        given = to.say("Add", given, to.say("ReduceSum", halves, axes=[0]))
    zeros = to.like(data, np.zeros((batch, size)))
    hidden, cell, results = hidden or zeros, cell or zeros, {}

    def part(value: str, at: int, length: int, axis: int) -> str:
        return to.say("Slice", value, starts=[at * length], ends=[(at + 1) * length], axes=[axis])

    is_backwards = way == 1 or node.attrs.get("direction") == "reverse"
    for step in range(steps)[:: -1 if is_backwards else 1]:
        sums = to.say(
            "Add", part(given, step, batch, 0), to.say("Gemm", hidden, recurrence, transB=1)
        )
        if node.op == "LSTM":
            gates = to.say("Sigmoid", part(sums, 0, 3 * size, 1))
            admits, shows, keeps = (part(gates, at, size, 1) for at in range(3))
            news = to.say("Mul", admits, to.say("Tanh", part(sums, 3, size, 1)))
            cell = to.say("Add", to.say("Mul", keeps, cell), news)
            hidden = to.say("Mul", shows, to.say("Tanh", cell))
        else:
            hidden = to.say("Tanh", sums)
        results[step] = hidden
    every = to.say("Concat", *(results[step] for step in range(steps)), axis=0)
    state = [1, batch, size]
    return to.reshaped(every, [steps, *state]), to.reshaped(hidden, state), to.reshaped(cell, state)
