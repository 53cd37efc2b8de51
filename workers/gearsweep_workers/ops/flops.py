"""How much arithmetic a gear does."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterable
from functools import partial

from gearsweep_workers.ir.dtypes import INT64_MAX, UNKNOWN, Type
from gearsweep_workers.ir.graph import Model, Node
from gearsweep_workers.ops import axes, operators
from gearsweep_workers.ops.operators import CONVOLUTIONS, NotConstant, family

_PER_OUTPUT = (operators.UNARY | operators.BROADCASTS) - {"Cast", "Identity"}
_PER_INPUT = (operators.REDUCTIONS | operators.POOLS | operators.GLOBAL_POOLS).union(
    operators.CHANNEL_NORMS, {*axes.keeping_shape()} - operators.MOVES - operators.QUANTISERS
)
WITHOUT_A_FORMULA = family("Attention DeformConv Det DFT STFT")
"""Standard operators that do too much arithmetic to be left out of a total."""
COUNTED = _PER_OUTPUT.union(_PER_INPUT, CONVOLUTIONS, axes.PRODUCTS, operators.RECURRENT)


class UnknownFigure(Exception):
    """A figure depends on a size that is open, or on an operator whose cost is not known."""


def if_known(figure: Callable[[], int]) -> int | None:
    try:
        return min(figure(), INT64_MAX)
    except (UnknownFigure, NotConstant):
        return None


def static_type(model: Model, name: str) -> Type:
    value = model.types.get(name, UNKNOWN)
    if not value.is_static:
        raise UnknownFigure
    return value


def flops(model: Model) -> int | None:
    """Count arithmetic: two for a multiply-add, one an element otherwise, each subgraph once."""
    return if_known(lambda: sum(_node_flops(model, node) for node in model.graph.walk()))


def known_flops(model: Model, nodes: Iterable[Node] | None = None) -> int:
    """Count the same, or only some nodes, leaving out those that cannot be counted."""
    counted = model.graph.walk() if nodes is None else nodes
    return sum(if_known(partial(_node_flops, model, node)) or 0 for node in counted)


def _node_flops(model: Model, node: Node) -> int:
    def dims(name: str) -> tuple[int, ...]:
        return static_type(model, name).dims

    op = node.qualified_op
    if op == "com.microsoft.MatMulNBits":
        return 2 * dims(node.inputs[0])[-1] * math.prod(dims(node.outputs[0]))
    if op not in COUNTED:
        if node.domain or op in WITHOUT_A_FORMULA or not operators.schema(op, model.opsets[""]):
            raise UnknownFigure
        return 0
    if op in _PER_OUTPUT:
        return math.prod(dims(node.outputs[0]))
    if op in _PER_INPUT:
        return math.prod(dims(node.inputs[0]))
    if op in CONVOLUTIONS:
        window = math.prod(dims(node.input(CONVOLUTIONS[op]))[1:])
        positions = node.inputs[0] if op == "ConvTranspose" else node.outputs[0]
        return 2 * window * math.prod(dims(positions))
    if op in operators.RECURRENT:
        weights = math.prod(dims(node.inputs[1])) + math.prod(dims(node.inputs[2]))
        return 2 * weights * math.prod(dims(node.inputs[0])[:2])
    sizes: dict[Hashable, int] = {}
    for at, labels in axes.product_labels(axes.ModelFacts(model), node).inputs.items():
        labelled = zip(labels, dims(node.inputs[at]), strict=False)
        sizes |= {label: size for label, size in labelled if size != 1}
    return 2 * math.prod(sizes.values())
