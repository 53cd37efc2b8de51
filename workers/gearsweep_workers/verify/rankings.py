"""Finding what a gear's outputs would be if its near ties fell another way.

The nodes after each TopK, ArgMax or ArgMin are run again with other picks in place of its own.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from functools import partial

import numpy as np

from gearsweep_workers.ir.graph import Model, Node
from gearsweep_workers.ir.tensors import Array, is_float
from gearsweep_workers.runtimes.compare import (
    SMALLEST_SCALE,
    Outputs,
    compare,
    flattened,
    magnitudes,
    widened,
)
from gearsweep_workers.runtimes.ties import Ranking
from gearsweep_workers.runtimes.tolerances import NARROW_LEEWAY
from gearsweep_workers.verify.feeds import Feeds
from gearsweep_workers.verify.graph_file import GraphFile

_DEFAULT_AXES = {"ArgMax": 0, "ArgMin": 0, "TopK": -1}
_MOST_IN_A_ROW = 2
"""A detector picks its boxes, and then a label for each."""
_RUNNERS_UP = 16
"""How many candidates past the last place are tried, at least."""
_MASK = 1e4
"""From here up, a score is taken for a mask, which adds no rounding to the others."""


def ranked_outputs(model: Model) -> dict[Node, list[str]]:
    """Return each node that ranks scores, with the outputs for which it is among the last to."""
    nodes, last = model.graph.nodes, dict[str, list[int]]()
    for at, node in enumerate(nodes):
        places = {place for name in node.reads() for place in last.get(name, ())}
        places |= {at} if node.qualified_op in _DEFAULT_AXES else set()
        last |= dict.fromkeys(filter(None, node.outputs), sorted(places)[-_MOST_IN_A_ROW:])
    found: dict[Node, list[str]] = {}
    for name in model.graph.outputs:
        for at in () if model.type(name).composite else last.get(name, ()):
            found.setdefault(nodes[at], []).append(name)
    return found


def find_ranking(
    node: Node,
    file: GraphFile,
    feeds: Feeds,
    want: Outputs,
    perms: Mapping[str, tuple[int, ...]],
    tolerance: float,
) -> Ranking | None:
    """`file` and `want` have the source's ports, and the result has them transposed by `perms`."""
    values = file.run({*want, node.inputs[0], *node.outputs, *_joining(node, file)}, feeds)
    picker = _Picker(node, file, feeds | values, list(want))
    scores, count = picker.scores, picker.count
    if not scores.size * count or np.isnan(scores).any():
        return None
    if compare(want, flattened({name: values[name] for name in want}), tolerance).fault:
        return None  # Only a gear that agrees with its source may speak for it.
    order = scores.argsort(1, kind="stable")[:, : count + max(count, _RUNNERS_UP)]
    largest = np.abs(scores).max(1, keepdims=True, initial=0, where=np.abs(scores) < _MASK)
    scores = np.take_along_axis(scores, order, 1)
    scales = magnitudes(scores[:, :count]).max(1, keepdims=True, initial=SMALLEST_SCALE)
    margins = np.maximum(scales, largest / NARROW_LEEWAY) * tolerance * picker.has_floats
    is_near = scores <= scores[:, [count - 1]] + margins
    runs, candidates = [], []
    for start in range(0, is_near.sum(1).max(), count):
        ranks = np.minimum(np.arange(start, start + count), order.shape[1] - 1)
        is_tried = is_near[:, ranks] & (ranks == np.arange(start, start + count))
        runs.append(picker.outputs(np.where(is_tried, order[:, ranks], order[:, :count])))
        candidates.append(np.where(is_tried, scores[:, ranks], np.nan))

    rolled = picker.outputs(np.roll(order[:, :count], 1, 1))
    places, rows = {}, {}
    for name, output in want.items():
        if all(run[name].shape == output.shape for run in (*runs, rolled)):
            for in_rows in picker.row_layouts(output.size):
                moved = {name: np.roll(in_rows(runs[0][name]), 1, 1)}
                if not compare(moved, {name: in_rows(rolled[name])}, tolerance).fault:
                    places[name] = in_rows(_flat_places(output, perms.get(name)))
                    rows[name] = np.concatenate([in_rows(run[name]) for run in runs], 1)
                    break
    is_sorted = bool(node.attrs.get("sorted", 1))
    return Ranking(count, np.hstack(candidates), margins, is_sorted, places, rows) if rows else None


class _Picker:
    """Runs the nodes after one that ranks scores, on any picks."""

    def __init__(self, node: Node, file: GraphFile, values: Feeds, outputs: list[str]) -> None:
        self._node, self._file = node, file
        self._source, self._indices = values[node.inputs[0]], values[node.outputs[-1]]
        known = (*file.inputs, *node.outputs, *_joining(node, file))
        self._given = {n: values[n] for n in known if isinstance(values.get(n), np.ndarray)}
        later = [name for name in outputs if name not in node.outputs]
        self._session = file.session(later, self._given) if later else None
        shape = self._source.shape
        axis = node.attrs.get("axis", _DEFAULT_AXES[node.op]) % len(shape)
        self._outer, self._inner = math.prod(shape[:axis]), math.prod(shape[axis + 1 :])
        self.count = self._indices.shape[axis] if node.op == "TopK" else 1
        self._source = self._source.reshape(self._outer, shape[axis], self._inner)
        self._source = self._source.swapaxes(1, 2).reshape(self._outer * self._inner, shape[axis])
        takes_least = node.op == "ArgMin" or not node.attrs.get("largest", 1)
        self.scores = widened(self._source).astype(float) * (1 if takes_least else -1)
        """[list, score], with the least as the best."""
        self.has_floats = is_float(self._source)

    def outputs(self, picks: Array) -> Outputs:
        results = np.take_along_axis(self._source, picks, 1), picks.astype(np.int64)
        picked = {}
        for name, lists in zip(self._node.outputs[::-1], results[::-1], strict=False):
            stacked = lists.reshape(self._outer, self._inner, self.count).swapaxes(1, 2)
            picked[name] = stacked.copy().reshape(self._indices.shape)
        given = self._given | picked
        return picked | (self._file.results(self._session, given) if self._session else {})

    def row_layouts(self, size: int) -> Iterator[Callable[[Array], Array]]:
        """Yield ways to read an output as [list, place, element]: as [N,k,6], and as [N,6,k]."""
        outer, count, inner = self._outer, self.count, self._inner

        def in_rows(shape: tuple[int, ...], perm: tuple[int, ...], output: Array) -> Array:
            return output.reshape(shape).transpose(perm).reshape(outer * inner, count, -1)

        if size and not size % self._indices.size:
            yield partial(in_rows, (outer, count, inner, -1), (0, 2, 1, 3))
            yield partial(in_rows, (outer, -1, count, inner), (0, 3, 2, 1))


def _joining(node: Node, file: GraphFile) -> set[str]:
    """Return the values that the nodes after this one take from elsewhere."""
    after, read = set(node.outputs), set[str]()
    for each in file.nodes:
        if not after.isdisjoint(each.inputs):
            after.update(filter(None, each.outputs))
            read.update(each.inputs)
    return set(filter(file.has_computed, read - after)) - file.inputs.keys()


def _flat_places(output: Array, perm: tuple[int, ...] | None) -> Array:
    """Return where each element lies in the output, once that is transposed and flat."""
    places = np.arange(output.size).reshape(output.transpose(perm).shape if perm else output.shape)
    return places.transpose(np.argsort(perm)) if perm else places
