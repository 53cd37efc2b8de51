"""Attention masks in a form that survives a compiler's algebra.

A mask is `(1 - keep) * -3e38`. Where a constant bias is added to it, as in T5, OpenVINO multiplies
it out and joins the constants: `keep * 3e38 + (bias - 3e38)`, in which the bias is rounded away.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from gearsweep_workers.ir.dtypes import DType
from gearsweep_workers.ir.edits import recast
from gearsweep_workers.ir.graph import Node
from gearsweep_workers.ops.operators import MOVES

if TYPE_CHECKING:
    from gearsweep_workers.specialise.specialiser import Specialiser

_LEAST_PENALTY = 1e3
_WHERE_SINCE = 9
_SUMS = ("Add", "Sub")
_TYPES = (DType.FLOAT, DType.FLOAT16, DType.DOUBLE)


def with_exact_masks(specialiser: Specialiser, nodes: list[Node]) -> list[Node]:
    """Say with a Where that such a mask is 0 at the positions that it keeps."""
    masks = {
        node: flags for node in nodes if node.op == "Mul" and (flags := _scaled(specialiser, node))
    }
    if not masks or specialiser.opset < _WHERE_SINCE:
        return nodes
    biased = _biased(specialiser, nodes, masks)
    with specialiser.subgraph() as rewritten:
        for node in nodes:
            if node in biased:
                dtype = specialiser.types[masks[node]].dtype
                is_masked = specialiser.op("Cast", masks[node], to=DType.BOOL)
                choices = specialiser.op("Mul", *node.inputs), specialiser.constant(0, dtype)
                node = recast(node, "Where", (is_masked, *choices))
            rewritten.append(node)
    return rewritten


def _scaled(specialiser: Specialiser, product: Node) -> str | None:
    """Return what a product multiplies by a large constant."""
    for flags, factor in (product.inputs, product.inputs[::-1]) if not product.domain else ():
        tensor = specialiser.constants.get(factor)
        is_number = tensor and tensor.size == 1 and tensor.dtype in _TYPES and tensor.data
        if tensor and is_number and _LEAST_PENALTY <= abs(tensor.tolist()[0]) < float("inf"):
            return flags
    return None


def _biased(specialiser: Specialiser, nodes: list[Node], masks: dict[Node, str]) -> set[Node]:
    """Return the products that have a constant added before them, and another after."""
    fixed, shifted, found = {"", *specialiser.constants}, set(), set()
    carried: dict[str, Node] = {}
    for node in nodes:
        varying = [name for name in node.reads() if name not in fixed]
        if not varying:
            fixed.update(node.outputs)  # Too large for us to fold, but a compiler will.
        elif len(varying) > 1 or node.domain:
            continue
        elif node.op in _SUMS:
            shifted.add(node.outputs[0])
            if varying[0] in carried:
                found.add(carried[varying[0]])
        elif node in masks and varying[0] in shifted:
            carried[node.outputs[0]] = node
        elif node.op in MOVES or node.op == "Concat":
            if varying[0] in shifted:
                shifted.add(node.outputs[0])
            if varying[0] in carried:
                carried[node.outputs[0]] = carried[varying[0]]
    return found
