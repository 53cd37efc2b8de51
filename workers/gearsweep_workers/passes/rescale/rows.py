"""Dividing each row of a norm's input by its own size, so that no input can overflow the squares.

With k = max(1, max|x| / T), sqrt(mean(x²) + e) = k * sqrt(mean((x/k)²) + e/k²). A quiet row has
k = 1, and loses nothing for a loud one's sake.
"""

import math
from collections.abc import Sequence, Set
from dataclasses import replace

import numpy as np

from gearsweep_workers.ir.dtypes import DType
from gearsweep_workers.ir.graph import Model, Node
from gearsweep_workers.ops.builder import Builder
from gearsweep_workers.ops.operators import LAYER_NORMS, NotConstant, argument, family

FUSED_NORMS = LAYER_NORMS | family("GroupNormalization InstanceNormalization LpNormalization")
ROOM = 2.0**14
"""What a square or a sum is brought down to."""
_NEGLIGIBLE = 2e-5
_SQUARING = family("ReduceL2 ReduceSumSquare")
_FLOORS, _FACTORS = family("Add Max"), family("Div Mul")


def power_of(node: Node, model: Model) -> float | None:
    """Return the power to which a node raises its first input, if that is all that it does."""
    if node.qualified_op == "Pow":
        exponent = model.constants.get(node.inputs[1])
        return exponent.tolist()[0] if exponent and exponent.size == 1 else None
    if node.qualified_op == "Mul" and node.inputs[0] == node.inputs[1]:
        return 2
    return {"Reciprocal": -1, "Sqrt": 0.5}.get(node.qualified_op)


def epsilon_of(norm: Node) -> float:
    return float(norm.attrs.get("epsilon", 0 if norm.op == "LpNormalization" else 1e-5))


class RowScaler(Builder):
    def __init__(self, source: Model, loud: Set[str], unfit: Set[str]) -> None:
        """Rewrite the norms that make a `loud` value, unless the root itself is `unfit`."""
        super().__init__(source)
        self.constants = dict(source.constants)
        self.fused: list[Node] = []
        """Their epsilon cannot follow the rows, and is too small to matter in a loud one."""
        self._loud, self._unfit, self._readers = loud, unfit, source.consumers()
        self._top = set(source.graph.nodes)

    def model(self) -> Model:
        graph, chains, replaced = self.source.graph, dict[Node, list[Node]](), set[Node]()
        for node in graph.nodes:
            chain = self._root_of_squares(node)
            made = [each.outputs[0] for each in chain]
            if not self._loud.isdisjoint(made) and made[-1] not in self._unfit:
                chains[chain[-1]] = chain
                replaced.update(chain)
        for node in graph.nodes:
            if node in chains:
                self._add_root(chains[node])
            elif node.qualified_op in FUSED_NORMS and node.outputs[0] in self._loud:
                self._add_fused(node)
            elif node not in replaced:
                self.add(node)
        if not (chains or self.fused):
            return self.source
        return self.as_model(replace(graph, nodes=self.nodes), self.source.types)

    def _root_of_squares(self, first: Node) -> list[Node]:
        """Return the nodes from a square, by a sum or mean and any constants, to the root."""
        chain, model = [first], self.source
        is_square = power_of(first, model) == 2
        if not (is_square or first.qualified_op in _SQUARING):
            return []
        while chain[-1].op != "ReduceL2":
            readers = self._readers.get(name := chain[-1].outputs[0], ())
            if len(readers) != 1 or name in model.graph.outputs:
                return []
            chain.append(node := readers[0])
            others = [each for each in node.inputs[node.op == "Div" :] if each != name]
            has_constant = len(others) == 1 and others[0] in model.constants
            if is_square and len(chain) == 2:
                if node.qualified_op not in ("ReduceMean", "ReduceSum"):
                    return []
            elif power_of(node, model) in (0.5, -0.5):
                break
            elif not (node.qualified_op in _FLOORS | _FACTORS and has_constant):
                return []
        is_plain = {*chain} <= self._top and model.type(first.inputs[0]).is_static
        return chain if is_plain and self._summed_axes(chain[is_square]) else []

    def _summed_axes(self, node: Node) -> Sequence[int]:
        try:
            axes = argument(node, "axes", self.opset, self.constants)
        except NotConstant:
            return ()
        rank = 0 if node.attrs.get("noop_with_empty_axes") else len(self._dims(node))
        return axes or range(rank)

    def _dims(self, node: Node) -> tuple[int, ...]:
        return self.source.type(node.inputs[0]).dims

    def _add_root(self, chain: Sequence[Node]) -> None:
        first, last = chain[0], chain[-1]
        total = next(node for node in chain if node.op.startswith("Reduce"))
        axes, old = self._summed_axes(total), first.inputs[0]
        terms = 1 if total.op == "ReduceMean" else math.prod(self._dims(total)[a] for a in axes)
        size = self._row_sizes(old, axes, terms)
        value = self.op("Div", old, size)
        if not total.attrs.get("keepdims", 1):
            size = self.op("Squeeze", size, axes=list(axes))
        for node in chain:
            inputs = [value if name == old else name for name in node.inputs]
            if node.op in _FLOORS:
                at = 1 - inputs.index(value)
                inputs[at] = self.op("Div", self.op("Div", inputs[at], size), size)
            old, value = node.outputs[0], self.fresh(f"{node.outputs[0]}_scaled")
            self.add(node.replace(tuple(inputs), (value,)))
        undo = "Div" if power_of(last, self.source) == -0.5 else "Mul"
        self.add(Node(undo, (value, size), last.outputs))

    def _add_fused(self, node: Node) -> None:
        value, known = node.inputs[0], self.source.type(node.inputs[0])
        if not known.is_static or any(node.outputs[1:]):
            return self.add(node)
        dims, axis = known.dims, node.attrs.get("axis", -1) % len(known.dims)
        if groups := node.attrs.get("num_groups"):
            dims = dims[0], groups, math.prod(dims[1:]) // groups
        is_spatial = node.op in ("GroupNormalization", "InstanceNormalization")
        is_total = node.op == "LpNormalization"
        axes = [axis] if is_total else range(2 if is_spatial else axis, len(dims))
        terms = math.prod(dims[each] for each in axes)
        if epsilon_of(node) * terms / ROOM > _NEGLIGIBLE:
            return self.add(node)
        value = self.reshape(value, dims) if groups else value
        value = self.op("Div", value, self._row_sizes(value, axes, terms if is_total else 1))
        value = self.reshape(value, known.dims) if groups else value
        self.fused.append(node)
        return self.add(node.replace((value, *node.inputs[1:])))

    def _row_sizes(self, value: str, axes: Sequence[int], terms: int) -> str:
        """Return k, such that so many squares of value / k add up to no more than `ROOM`."""
        peaks = self.op("ReduceMax", self.op("Abs", value), axes=list(axes))
        share = self.constant(np.sqrt(terms / ROOM), DType.FLOAT)
        return self.op("Max", self.op("Mul", peaks, share), self.constant(1, DType.FLOAT))
