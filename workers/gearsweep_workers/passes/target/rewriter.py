"""Writes a gear anew, with other operators where the target would not run its own."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cached_property

from gearsweep_workers.ir.dtypes import Type
from gearsweep_workers.ir.edits import live_nodes
from gearsweep_workers.ir.graph import Graph, Model, Node
from gearsweep_workers.ir.tensors import Array
from gearsweep_workers.ops.operators import RESHAPES, RUNTIME_DOMAIN
from gearsweep_workers.passes.opset.changes import DOWN, UP
from gearsweep_workers.passes.opset.translator import Inexpressible, Outcome, Translator
from gearsweep_workers.passes.target.npu import Fate, Npu, is_folded
from gearsweep_workers.specialise.specialiser import Memo

Rewrite = Callable[["Rewriter", Node], Outcome]
"""Returns what stands for a node's outputs, or the node itself if it does not apply."""


class Rewriter(Translator):
    """Tries a node's rewrites in turn, and keeps the first that leaves the target less to refuse.

    What a rewrite adds is rewritten too, so each need only take one step.
    """

    def __init__(
        self,
        gear: Model,
        memo: Memo,
        own_opset: int,
        npu: Npu,
        rewrites: Callable[[Rewriter, Node], Iterable[Rewrite]],
    ) -> None:
        super().__init__(gear, memo, own_opset, UP, DOWN)
        self.npu = npu
        self.zeros_and_ones: set[str] = set()
        """The floats that stand for booleans."""
        self.is_in_loop = False
        self._rewrites = rewrites
        self.so_far = self.as_model(gear.graph, self.types)
        self._folded: set[str] = set()
        self._makers: dict[str, Node] = {}
        self._shared: dict[Hashable, tuple[str, set[Node]]] = {}
        self._consulted: set[Node] = set()
        self._under_way: list[tuple[Rewrite, str]] = []

    # What rewrites write with.

    def is_blocked(self, node: Node) -> bool:
        return self._fate(node) is not Fate.FINE

    def is_read(self, name: str) -> bool:
        """What the gear did not have, as in a loop's copies, may be read."""
        return super().is_read(name) or (bool(name) and name not in self.source.types)

    @cached_property
    def tested_for_nan(self) -> set[str]:
        return {node.inputs[0] for node in self.source.graph.walk() if node.op == "IsNaN"}

    def maker(self, value: str, *ops: str) -> Node | None:
        """Return the node that makes a value, if it is one of `ops` or none are given.

        A rewrite that goes on to do without that node is credited with it.
        """
        node = self._makers.get(value)
        if node is None or (ops and node.qualified_op not in ops):
            return None
        self._consulted.add(node)
        return node

    def values(self, name: str) -> Array:
        if not (tensor := self._known.get(name)) or tensor.data is None:
            raise Inexpressible(f"{name!r} is known only at run time")
        return tensor.array()

    def shared(self, key: Hashable, write: Callable[[], str]) -> str:
        """Write a value once for all the nodes that need it, as layers do a mask."""
        value, consulted = self._shared.get(key, ("", set()))
        if value not in self._makers:
            outer, self._consulted = self._consulted, set()
            try:
                value, consulted = self._shared[key] = write(), self._consulted
            finally:
                self._consulted = outer
        self._consulted |= consulted
        return value

    def again(self, node: Node, *inputs: str, **arguments: object) -> tuple[str, ...]:
        """Add a standard node's operator with other inputs, and perhaps other arguments."""
        given = {**node.attrs, **arguments}
        outputs = self.op_with_outputs(node.op, len(node.outputs), *inputs, **given)
        return tuple(map(self.resolve, outputs))

    def reshaped(self, value: str, dims: Sequence[int]) -> str:
        """Start from before any Reshapes, so that those to a high rank are left unread."""
        while self.dims(value) != list(dims) and (maker := self.maker(value, *RESHAPES)):
            if not self.types[maker.inputs[0]].is_static:
                break
            value = maker.inputs[0]
        return super().reshaped(value, dims)

    # The translator's own steps.

    def keep(self, node: Node, types: Sequence[Type]) -> None:
        super().keep(node, types)
        self._record(node)

    @contextmanager
    def subgraph(self) -> Iterator[list[Node]]:
        outer = dict(self._shared)
        try:
            with super().subgraph() as nodes:
                yield nodes
        finally:
            self._shared = outer

    def graph_like(self, source: Graph, nodes: list[Node], outputs: Sequence[str]) -> Graph:
        """Unlike the specialiser's, it adds no Where to masks, which would undo a rewrite."""
        live = live_nodes(nodes, outputs, self._may_have_effects)
        return replace(source, nodes=live, outputs=tuple(outputs))

    def _record(self, node: Node) -> None:
        self._makers.update((name, node) for name in node.outputs if name)
        if is_folded(node, self.constants, self._folded):
            self._folded.update(node.outputs)

    def _may_have_effects(self, node: Node) -> bool:
        return node.domain != RUNTIME_DOMAIN and super()._may_have_effects(node)

    def _write(self, node: Node) -> None:
        count, was_in_loop = len(self.nodes), self.is_in_loop
        self.is_in_loop |= node.op == "Loop"
        try:
            super()._write(node)
        finally:
            self.is_in_loop = was_in_loop
        if len(self.nodes) > count and (kept := self.nodes[-1]).op == node.op:
            with self._reading(self.opset):
                for rewrite in self._rewrites(self, kept):
                    if (rewrite, kept.op) not in self._under_way and self._tried(rewrite, kept):
                        break

    def _adopt(self, node: Node, results: Sequence[str], start: int) -> None:
        self._forget_makers(self.nodes[start:])
        super()._adopt(node, results, start)
        for each in self.nodes[start:]:
            self._record(each)

    def _forget_makers(self, nodes: Iterable[Node]) -> None:
        for node in nodes:
            for name in node.outputs:
                self._makers.pop(name, None)

    def _tried(self, rewrite: Rewrite, node: Node) -> bool:
        """Put a rewrite in the place of the last node, unless it is no better."""
        start, remarks, outer = len(self.nodes) - 1, dict(self.remarks), self._consulted
        self._consulted, results = set(), None
        self._under_way.append((rewrite, node.op))
        with suppress(Inexpressible):
            results = self._results(rewrite(self, node), node)
        self._under_way.pop()
        consulted, self._consulted = self._consulted, outer | self._consulted
        written = self.nodes[start + 1 :]
        if results:
            known = {*consulted, *written} - {node}
            if self._cost(results, known) < self._cost(node.outputs, {node, *known}):
                self._forget_makers([self.nodes.pop(start)])
                self._adopt(node, results, start)
                return True
        self._forget_makers(written)
        del self.nodes[start + 1 :]
        self.remarks, self._consulted = remarks, outer
        return False

    def _results(self, outcome: Outcome, node: Node) -> tuple[str, ...] | None:
        if isinstance(outcome, Node):
            if outcome is node:
                return None
            outcome = self.again(outcome, *outcome.inputs)
        return tuple(map(self.resolve, (outcome,) if isinstance(outcome, str) else outcome))

    def _cost(self, values: Iterable[str], nodes: set[Node]) -> tuple[int, int, int]:
        """Count, worst first, what the target would not run of the nodes that some values need.

        A Reshape counts least, as the next rewrite is likely to leave it unread.
        """
        unseen = {each.outputs for each in nodes}
        fates: Counter[Fate | None] = Counter()
        waiting = list(values)
        while waiting:
            if (node := self._makers.get(waiting.pop())) and node.outputs in unseen:
                unseen.remove(node.outputs)
                waiting += node.reads()
                fate = self._fate(node)
                fates[None if node.op in RESHAPES and fate is not Fate.FINE else fate] += 1
        return fates[Fate.REFUSED] + fates[Fate.WRONG], fates[Fate.CPU], fates[None]

    def _fate(self, node: Node) -> Fate:
        if self._folded.issuperset(node.outputs):
            return Fate.FINE
        return self.npu.rule_for(node, self.so_far).fate
