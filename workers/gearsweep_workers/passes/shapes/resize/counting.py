"""The values that count along an axis that changes: positions on it, and sums over it.

Any number that such a value is scaled by or compared with may have been worked out from the size.
"""

from gearsweep_workers.ir.dtypes import DType
from gearsweep_workers.ir.graph import Node
from gearsweep_workers.ops.axes import worked_axes
from gearsweep_workers.ops.operators import MOVES, REDUCTIONS, family
from gearsweep_workers.passes.shapes.resize.tracer import Axes, SizeTracer

_PRODUCTS = family("Einsum Gemm MatMul")
_SUMS = _PRODUCTS | {"CumSum"} | REDUCTIONS - family("ReduceMax ReduceMean ReduceMin")
_FIND_POSITIONS = family("ArgMax ArgMin NonZero TopK")
_MOVES = MOVES | family("Cast CastLike Dropout")
_ARITHMETIC = REDUCTIONS | family(
    "Abs Add Ceil Clip Concat CumSum Div Floor Log Max Mean Min Mod Mul Neg Pow Reciprocal Relu "
    "Round Sqrt Sub Sum Where"
)
_MOST_AXES = 8


class Counting:
    def __init__(self, tracer: SizeTracer) -> None:
        self._tracer = tracer
        self._axes: dict[str, Axes] = {}
        self._weighted: set[str] = set()
        """What a Softmax gave or has weighted, whose sum is a mean already."""
        self._shares: dict[str, Axes] = {}
        """What a Softmax gave along such an axis, which shrinks as it grows."""

    def add_positions(self, name: str, axes: Axes) -> None:
        self._axes[name] = axes

    def read_by(self, node: Node) -> Axes:
        """Return the axes along which a node's operands count."""
        names = node.inputs[: 1 if node.op in _MOVES else None]
        found = dict.fromkeys(size.found for name in names for size in self._axes.get(name, ()))
        return list(found)[-_MOST_AXES:]

    def meets_numbers(self, node: Node) -> Axes:
        """Return the axes from which a node's numbers may have been worked out."""
        if node.op == "Concat":
            return ()
        return [*self.read_by(node), *(s for n in node.inputs for s in self._shares.get(n, ()))]

    def follow(self, node: Node) -> None:
        tracer, op, output = self._tracer, node.op, node.outputs[-1]
        is_weighted = not self._weighted.isdisjoint(node.inputs)
        if op == "Softmax" or (is_weighted and op in _MOVES | {"Mul"}):
            self._weighted.add(output)
        if op == "Softmax" and (axes := tracer.axes.get(output)):
            self._shares[output] = [axes[at] for at in worked_axes(tracer, node) if axes[at].moves]
        elif op in _MOVES:
            self._shares[output] = self._shares.get(node.input(0), ())
        own: Axes = ()
        if op == "Range":
            own = tracer.axes.get(output, ())
        elif op in _FIND_POSITIONS or (op in _SUMS and not is_weighted):
            own = tracer.reduced.get(output, ())
        if self._keeps_counting(node, is_weighted=is_weighted):
            self._axes |= dict.fromkeys(node.outputs, self.read_by(node))
        if any(size.moves for size in own):
            self._axes[output] = [*self._axes.get(output, ()), *own]

    def _keeps_counting(self, node: Node, *, is_weighted: bool) -> bool:
        tracer = self._tracer
        if tracer.type(node.outputs[0]).dtype == DType.BOOL:
            return False
        counts = (self._axes.get(name) or name in tracer.elements for name in node.inputs)
        if node.op == "Div" and all(counts):
            return False  # A ratio of two counts.
        return node.op in _MOVES | _ARITHMETIC or (node.op in _PRODUCTS and is_weighted)
