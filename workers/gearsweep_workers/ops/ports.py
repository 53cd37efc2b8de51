"""The ports of nodes and graphs, and which of them meet at a subgraph's boundary."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from gearsweep_workers.ir.graph import Graph, Node
from gearsweep_workers.ops.loops import LoopPorts


class Slot(NamedTuple):
    """One entry of a node's or a graph's inputs or outputs."""

    holder: Node | Graph
    side: Literal["inputs", "outputs"]
    at: int

    @property
    def value(self) -> str:
        return (self.holder.inputs if self.side == "inputs" else self.holder.outputs)[self.at]

    @property
    def is_written(self) -> bool:
        """A node writes its outputs, and a graph its inputs."""
        return (self.side == "outputs") == isinstance(self.holder, Node)


def input_slots(holder: Node | Graph) -> list[Slot]:
    return [Slot(holder, "inputs", at) for at in range(len(holder.inputs))]


def output_slots(holder: Node | Graph) -> list[Slot]:
    return [Slot(holder, "outputs", at) for at in range(len(holder.outputs))]


def slots(holder: Node | Graph) -> list[Slot]:
    return input_slots(holder) + output_slots(holder)


class Tie(NamedTuple):
    """Slots on both sides of a subgraph's boundary that hold one tensor."""

    slots: Sequence[Slot]
    stacked_axis: int | None = None
    """If the first slot holds all iterations of the others: the axis that counts them."""


def onnx_ties(node: Node, opset: int) -> list[Tie]:
    results = output_slots(node)
    if node.qualified_op == "If":
        return list(map(Tie, zip(results, *map(output_slots, node.graphs.values()), strict=True)))
    if node.qualified_op not in ("Loop", "Scan"):
        return []
    body, ports = node.graphs["body"], LoopPorts(node, opset)
    fed, taken, made = input_slots(node)[ports.is_batched :], input_slots(body), output_slots(body)
    starts, ends = ports.carried_in, ports.carried_out
    carried = zip(fed[starts], taken[starts], results[ports.final], made[ends], strict=True)
    stacks = zip(results[ports.stacked], made[ports.items], ports.stacked_axes, strict=True)
    scans = zip(fed[ports.scanned], taken[ports.scanned], ports.scanned_axes, strict=True)
    return [*map(Tie, carried), *(Tie([whole, one], at) for whole, one, at in (*stacks, *scans))]
