"""Allowing for near ties, which other hardware may rank in another order than the source did."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from gearsweep_workers.ir.tensors import Array
from gearsweep_workers.runtimes.compare import SMALLEST_SCALE, Outputs, magnitudes, widened


class Ranking(NamedTuple):
    """What one TopK, ArgMax or ArgMin could have picked, in each list of scores that it ranks.

    A list has k places to fill, and candidates for them, of which the source picked the first k.
    """

    k: int
    scores: Array
    """[list, candidate], rising from the best. NaN for a candidate that is too far behind."""
    margins: Array
    """[list, 1]: how near two scores must be to tie."""
    is_sorted: bool
    places: dict[str, Array]
    """For each output, [list, place, element]: where the row of each place lies, once flat."""
    rows: dict[str, Array]
    """For each output, [list, candidate, element]: the row that each candidate gives."""


def with_ties_as_in(got: Outputs, want: Outputs, rankings: Iterable[Ranking]) -> Outputs:
    """Return what the source would give if its ties had fallen as they did in `got`."""
    want = dict(want)
    for ranking in sorted(rankings, key=lambda each: each.k):  # Labels, then rows.
        if all(n in got and _form(got[n]) == _form(want[n]) for n in ranking.rows):
            picks = _picks(ranking, {n: got[n].take(at) for n, at in ranking.places.items()})
            # A row that stays in its place keeps a label that has tipped.
            stays = (picks == np.arange(ranking.k)) & (ranking.is_sorted and ranking.k > 1)
            for name, rows in ranking.rows.items():
                picked = np.take_along_axis(rows, picks[..., None], 1).astype(want[name].dtype)
                want[name] = want[name].copy()
                want[name].put(ranking.places[name][~stays], picked[~stays])
    return want


def _form(array: Array) -> object:
    return array.dtype, array.shape


def _picks(ranking: Ranking, got: Outputs) -> Array:
    """Give each place the most alike of the candidates that tie for it, and none of them twice."""
    scores, margins = ranking.scores, ranking.margins
    lists, count = len(scores), ranking.k
    scales = {name: _scales(rows) for name, rows in ranking.rows.items()}
    picks, is_free = np.zeros((lists, count), int), ~np.isnan(scores)
    is_fair = np.ones(lists, bool)
    for place in range(count):
        ties = np.isclose(scores, scores[:, [place]], 0, margins) | (not ranking.is_sorted)
        gaps = sum(_gaps(rows, got[n][:, [place]], scales[n]) for n, rows in ranking.rows.items())
        picks[:, place] = np.where(ties & is_free, gaps, np.inf).argmin(1)
        is_fair &= (ties & is_free).any(1)
        is_free[range(lists), picks[:, place]] = False
    # Through a chain of ties, every row could move up by one, and the best be lost.
    worst = np.take_along_axis(scores, picks, 1).max(1, keepdims=True)
    is_fair &= ~(is_free & (scores < worst - margins)).any(1)
    return np.where(is_fair[:, None], picks, np.arange(count))


def _scales(rows: Array) -> Array | None:
    """Return the size of each element of a row, or None if a near miss means nothing."""
    if (rows := widened(rows)).dtype.kind != "f":
        return None
    return np.asarray(magnitudes(rows).max((0, 1), initial=SMALLEST_SCALE))


def _gaps(rows: Array, row: Array, scales: Array | None) -> Array:
    differs = rows != row
    with np.errstate(all="ignore"):
        gaps = differs if scales is None else np.abs(widened(rows) - widened(row)) / scales
    return np.asarray(np.where(differs, np.fmin(gaps, 1), 0).sum(-1))
