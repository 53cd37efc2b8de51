"""Comparing the outputs' fingerprints of many pairs of gears at once."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gearsweep.results.tables import Sweep


class Drift(NamedTuple):
    """The output of a gear that moved most, as a multiple of its tolerance."""

    excess: float
    output: str
    distance: float
    tolerance: float


def drifts(old: Sweep, new: Sweep, row_pairs: list[tuple[int, int]]) -> dict[int, Drift]:
    """Compare pairs of rows of `gears`. Those with outputs in common are keyed by the new row."""
    if not row_pairs:
        return {}
    old_rows, new_rows = zip(*row_pairs, strict=True)
    (old_keys, before), (new_keys, after) = _flat(old, old_rows), _flat(new, new_rows)
    places = {key: place for place, key in enumerate(old_keys)}
    shared = [
        (places[key], place) for place, key in enumerate(new_keys) if key in places and key[2]
    ]
    if not shared:
        return {}
    old_places, new_places = np.array(shared).T
    before, after = before.take(old_places), after.take(new_places)

    first, second = (side.field("sketch").flatten().to_numpy() for side in (before, after))
    with np.errstate(invalid="ignore"):
        gaps = np.nan_to_num(np.abs(first - second), nan=np.inf, posinf=np.inf)
    gaps[(first == second) | (np.isnan(first) & np.isnan(second))] = 0
    distances = np.maximum.reduceat(gaps, after.field("sketch").offsets.to_numpy()[:-1])
    tolerances = np.maximum(*(side.field("tolerance").to_numpy() for side in (before, after)))
    with np.errstate(divide="ignore", invalid="ignore"):
        excesses = np.where(distances > 0, distances / tolerances, 0)

    worst: dict[int, Drift] = {}
    columns = (array.tolist() for array in (new_places, excesses, distances, tolerances))
    for place, excess, distance, tolerance in zip(*columns, strict=True):
        pair, output, _ = new_keys[place]
        if (row := new_rows[pair]) not in worst or excess > worst[row].excess:
            worst[row] = Drift(excess, output, distance, tolerance)
    return worst


def _flat(sweep: Sweep, rows: tuple[int, ...]) -> tuple[list[tuple[int, str, int]], pa.Array]:
    """Return the rows' fingerprints end to end, each keyed by its pair, output and length."""
    lists = sweep.gears["fingerprints"].combine_chunks().take(np.array(rows))
    prints = lists.flatten()
    lengths = pc.list_value_length(prints.field("sketch"))
    columns = (pc.list_parent_indices(lists), prints.field("name"), lengths)
    return list(zip(*(column.to_pylist() for column in columns), strict=True)), prints
