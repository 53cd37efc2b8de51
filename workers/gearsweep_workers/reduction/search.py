"""The order of edits, and which to try next. It spends as few checks as it can."""

from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeVar

from gearsweep_workers.ir.graph import Node
from gearsweep_workers.reduction import edits, weights
from gearsweep_workers.reduction.specimen import NoCandidate, Specimen

T = TypeVar("T")

Fails = Callable[[Sequence[Specimen]], list[bool]]
"""Checks specimens side by side, and says which fail as the source does."""


class Search:
    def __init__(self, start: Specimen, fails: Fails, width: int) -> None:
        self.best = start
        """Always one that was seen to fail, so the search may be stopped at any moment."""
        self._fails = fails
        self._width = width

    def run(self) -> None:
        self._accept_first([partial(edits.static, self.best)])
        self._accept_first([partial(edits.folded, self.best)])
        self._select_nodes()
        while any(
            self._accept_first([partial(edits.entered, self.best, *body)])
            for body in edits.bodies(self.best)
        ):
            self._select_nodes()
        self._edit_all_that_can_be(edits.bypassed, edits.bypassable(self.best))
        self._edit_all_that_can_be(weights.seeded, weights.own_weights(self.best))
        self._edit_all_that_can_be(edits.shrunk, edits.large_sizes(self.best))

    def drop_weights(self) -> None:
        """Spend one check on replacing all that is left, where the search was cut short."""
        if places := weights.own_weights(self.best):
            self._accept_first([partial(weights.seeded, self.best, places)])

    def _select_nodes(self) -> None:
        """Find the nodes that matter one by one, by bisection from each end in turn."""
        whole, needed = self.best, set[Node]()
        others = list(whole.model.graph.nodes)
        while others:
            # The failure needs `high` of the others at most, and `low` at least.
            low, high = 0 if needed else 1, len(others)
            # Once both ends are known, most often none or all of what lies between matters.
            counts = [0, high - 1][: len(needed)]
            while low < high:
                steps = range(1, self._width + 1)
                counts = counts or [low + (high - low) * i // (self._width + 1) for i in steps]
                counts = sorted(set(counts))
                parts = [partial(edits.only, whole, needed.union(others[:n])) for n in counts]
                at = self._accept_first(parts)
                spared = counts if at is None else counts[: at - 1]
                low, high = spared[-1] + 1 if spared else low, counts[at - 1] if at else high
                counts = []
            needed.update(others[:high][-1:])
            others = others[:high][-2::-1]

    def _edit_all_that_can_be(
        self, edit: Callable[[Specimen, Sequence[T]], Specimen], items: Sequence[T]
    ) -> None:
        """Edit all items at once, and failing that, each half."""
        groups = deque([items] if items else [])
        while groups:
            batch = [groups.popleft() for _ in range(min(self._width, len(groups)))]
            at = self._accept_first([partial(edit, self.best, group) for group in batch])
            for group in batch[: at - 1] if at else batch:
                half = len(group) // 2
                groups += [group[:half], group[half:]] if half else []
            groups += batch[at:] if at else []  # They were tried on what is no longer the best.

    def _accept_first(self, makers: Sequence[Callable[[], Specimen]]) -> int | None:
        """Take the first candidate that fails for the best, and return its place, from 1."""
        candidates = {}
        for place, make in enumerate(makers, 1):
            try:
                candidates[place] = make()
            except NoCandidate:
                continue
        for place, fails in zip(candidates, self._fails(list(candidates.values())), strict=True):
            if fails:
                self.best = candidates[place]
                return place
        return None
