"""Loops written out, and an If as both its branches."""

from gearsweep_workers.ir.dtypes import FLOATS
from gearsweep_workers.ir.graph import Node
from gearsweep_workers.ops.loops import LoopPorts
from gearsweep_workers.ops.operators import ELEMENTWISE, is_random
from gearsweep_workers.passes.opset.translator import Inexpressible, Outcome
from gearsweep_workers.passes.target.rewriter import Rewriter
from gearsweep_workers.specialise.control_flow import MAX_UNROLLED_TRIPS, unrolled


def unrolled_loop(to: Rewriter, node: Node) -> Outcome:
    trips, condition = node.input(0), node.input(1)
    if (trips and not to.scalar(trips)) or (condition and not to.scalar(condition)):
        raise Inexpressible("its trips are counted at run time")
    return unrolled(to, node, LoopPorts(node, to.opset), to.scalar(trips)) or node


def unrolled_scan(to: Rewriter, node: Node) -> Outcome:
    ports = LoopPorts(node, to.opset)
    carried, scanned = list(ports.fed[ports.carried_in]), ports.fed[ports.scanned]
    count = to.size(scanned[0], ports.scanned_axes[0])
    if not 0 < count <= MAX_UNROLLED_TRIPS:
        return node
    backwards = node.attrs.get("scan_input_directions", [0] * len(scanned))
    stacks: list[list[str]] = [[] for _ in ports.stacked_axes]
    for trip in range(count):
        items = [
            to.say("Gather", name, to.constant(count - 1 - trip if is_back else trip), axis=axis)
            for name, axis, is_back in zip(scanned, ports.scanned_axes, backwards, strict=True)
        ]
        results = to.inline_copy(node.graphs["body"], [*carried, *items], f"_trip{trip}")
        carried = results[ports.carried_out]
        for stack, item, axis in zip(stacks, results[ports.items], ports.stacked_axes, strict=True):
            stack.append(to.say("Unsqueeze", item, axes=[axis]))
    backwards = node.attrs.get("scan_output_directions", [0] * len(stacks))
    for stack, axis, is_back in zip(stacks, ports.stacked_axes, backwards, strict=True):
        carried.append(to.say("Concat", *stack[:: -1 if is_back else 1], axis=axis))
    return tuple(carried)


def both_branches(to: Rewriter, node: Node) -> Outcome:
    if to.is_in_loop:  # Once the loop is written out, each trip may know its branch.
        return node
    branches = node.graphs["then_branch"], node.graphs["else_branch"]
    if not all(_can_always_run(to, each) for branch in branches for each in branch.nodes):
        raise Inexpressible("its condition may guard a branch from inputs that it would fail on")
    pairs = list(zip(*map(to.inline, branches), strict=True))
    if any(to.dims(first) != to.dims(second) for first, second in pairs):
        raise Inexpressible("its branches give different shapes")
    to.remarks["both branches of an If are run, and a Where picks the result"] = None
    return tuple(
        to.say("Where", to.reshaped(node.inputs[0], [1] * len(to.dims(pair[0]))), *pair)
        for pair in pairs
    )


def _can_always_run(to: Rewriter, node: Node) -> bool:
    """A static node can fail only on an integer of the data's: an index, a length or a divisor."""
    if node.graphs or node.domain or is_random(node):
        return False
    if not all(to.types[name].is_static for name in (*node.inputs, *node.outputs) if name):
        return False
    is_total = node.op in ELEMENTWISE - {"Div", "Mod"} or node.op == "Concat"
    arguments = () if is_total else filter(None, node.inputs[1:])
    return all(name in to.constants or to.dtype(name) in FLOATS for name in arguments)
