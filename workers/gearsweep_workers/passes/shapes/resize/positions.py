"""Constants that are functions of position, rebuilt for other sizes.

A rule is used only if it gives the source's constant back exactly, and if none of its own numbers
could be a size: 0, 1/8, 2/8 ... on an axis of 8 is a straight line, but not the line for 12.
"""

from collections.abc import Mapping, Sequence
from itertools import accumulate, pairwise

import numpy as np

from gearsweep_workers.ir.tensors import Array
from gearsweep_workers.passes.shapes.resize.sizes import Size
from gearsweep_workers.passes.shapes.resize.tracer import Axes

_FEWEST_FEATURES = 4
_SHORTEST_MASK = 3


def is_uniform(array: Array) -> bool:
    return bool(array.size and (array == array.flat[0]).all())


def regenerated(array: Array, axes: Axes) -> Array | None:
    """Return a fill, a range, a grid or a mask at the new sizes, one level after another."""
    moving = [at for at, size in enumerate(axes) if size.moves]
    if not moving:
        return array
    if is_uniform(array):
        return np.full([size.now for size in axes], array.flat[0], array.dtype)
    if (mask := _triangle(array, axes, moving)) is not None:
        return mask
    joined = next((at for at in moving if axes[at].found.parts), None)
    if (line := _linear(array, axes, moving)) is not None or joined is None:
        return line
    size, before, after = axes[joined].found, axes[:joined], axes[joined + 1 :]
    if not size.is_sum:
        spread = [*before, *size.parts, *after]
        grid = regenerated(array.reshape([each.old for each in spread]), spread)
        return None if grid is None else grid.reshape([each.now for each in axes])
    if any(a.moves and not b.moves for a, b in pairwise(size.parts)):
        return None  # What comes after a part that grows may count on from it.
    levels = np.split(array, list(accumulate(part.old for part in size.parts[:-1])), joined)
    pairs = zip(levels, size.parts, strict=True)
    made = [
        new for old, part in pairs if (new := regenerated(old, [*before, part, *after])) is not None
    ]
    return np.concatenate(made, joined) if len(made) == len(levels) else None


def _linear(array: Array, axes: Axes, moving: Sequence[int]) -> Array | None:
    """Each line of the constant counts along at most one axis, from near 0 and in whole steps."""
    if array.dtype == bool or any(axes[at].old == 1 for at in moving):
        return None
    values = array.astype(np.float64)

    def corner(along: int | None = None) -> Array:
        picks = [slice(at == along, 1 + (at == along)) for at in range(values.ndim)]
        return values[
            tuple(picks[at] if at in moving else slice(None) for at in range(values.ndim))
        ]

    if not np.isfinite(values).all():
        return None
    start = corner()
    steps = {at: corner(at) - start for at in moving}
    if (sum(step != 0 for step in steps.values()) > np.ones(start.shape)).any():
        return None
    if not all(_is_plain(start, step, axes[at].found) for at, step in steps.items()):
        return None

    def built(dims: Sequence[int]) -> Array:
        places = np.indices(dims, sparse=True)
        return np.asarray(start + sum(steps[at] * places[at] for at in moving)).astype(array.dtype)

    return built([size.now for size in axes]) if np.array_equal(built(array.shape), array) else None


def _is_plain(start: Array, step: Array, size: Size) -> bool:
    stride = size.root.old / size.old if size.root else 1
    is_near_zero = (-step / 2 <= start) & (start <= 2 * step)
    # The corners of anchor boxes start anywhere, but a centred grid starts at minus half its size.
    is_centred = np.isin(-2 * start / stride, [size.old - 1, size.old])
    is_a_corner = (step == stride) & (stride > 1) & ~is_centred
    is_whole = (step > 0) & (step % 1 == 0) & ((step == 1) | (step == stride))
    return bool(((step == 0) | (is_whole & (is_near_zero | is_a_corner))).all())


def _by_distance(array: Array, axes: Axes, moving: Sequence[int]) -> Array | None:
    """Move two axes last, if the constant depends only on the distance between their positions."""
    if len(moving) != 2:
        return None
    rows, columns = (axes[at] for at in moving)
    if (rows.old, rows.now) != (columns.old, columns.now) or rows.old < _SHORTEST_MASK:
        return None
    roots = [[atom.root for atom in size.atoms() if atom.moves] for size in (rows, columns)]
    square = np.moveaxis(array, moving, (-2, -1))
    is_by_distance = np.array_equal(square[..., 1:, 1:], square[..., :-1, :-1])
    return square if roots[0] == roots[1] and is_by_distance else None


def _at_distances(square: Array, length: int, moving: Sequence[int], scale: float = 1) -> Array:
    distances = (np.subtract.outer(np.arange(length), np.arange(length)) * scale).astype(int)
    rows, columns = (each.clip(0, square.shape[-1] - 1) for each in (distances, -distances))
    return np.moveaxis(square[..., rows, columns], (-2, -1), moving)


def _triangle(array: Array, axes: Axes, moving: Sequence[int]) -> Array | None:
    """One value below the diagonal and one above it, as in a causal mask."""
    if (square := _by_distance(array, axes, moving)) is None:
        return None
    below, above = square[..., 1:, :1], square[..., :1, 1:]
    if (below != below[..., :1, :]).any() or (above != above[..., :1]).any():
        return None
    return _at_distances(square, axes[moving[0]].now, moving)


def _needs_length(square: Array) -> bool:
    """Say whether distances wrap around the end, or were divided by the length."""
    if np.array_equal(square[..., 0, 1:], square[..., :0:-1, 0]):
        return True
    if square.dtype.kind != "f":
        return False
    length, nearest = square.shape[-1], np.abs(square[..., 1, 0].astype(float))
    return bool(
        np.isclose(nearest, 1 / length).all() or np.isclose(nearest, 1 / (length - 1)).all()
    )


def shortened(array: Array, axes: Axes) -> Mapping[str, Array]:
    """Return what a table over one sequence may be for a shorter one, the likelier first."""
    moving = [at for at, size in enumerate(axes) if size.moves]
    size = axes[moving[0]]
    roots = [atom.root for atom in size.atoms() if atom.moves]
    if len(roots) != 1 or not roots[0] or size.now > size.old:
        return {}
    square = _by_distance(array, axes, moving)
    if square is None:
        return _rows(array, size, moving[0]) if len(moving) == 1 else {}
    if _needs_length(square):
        return {}
    return {
        "keeps its distances": _at_distances(square, size.now, moving),
        "scales its distances": _at_distances(square, size.now, moving, size.old / size.now),
    }


def _rows(array: Array, size: Size, axis: int) -> Mapping[str, Array]:
    """Cut a table that has a vector for each position."""
    *leading, last = size.terms()
    if last.parts or any(term.moves for term in leading):
        return {}
    table = np.moveaxis(array, axis, 0)
    if sum(bool((table != table.take([0], at)).any()) for at in range(1, table.ndim)) != 1:
        return {}
    rows = table.reshape(size.old, -1).astype(np.float64)
    is_ramp = np.allclose(np.diff(rows, 2, axis=0), 0, atol=1e-6)
    ends_at_zero = np.isin(rows[-1], (0, 1)).all()
    features = np.unique(rows, axis=1).shape[1]
    if features < _FEWEST_FEATURES or is_ramp or ends_at_zero or _has_a_mirror(np.abs(rows)):
        return {}
    starts = {"keeps its first rows": 0}
    if not _is_sinusoidal(rows):
        spare = size.old - size.now
        starts |= {"keeps its last rows": spare, "keeps its middle rows": spare // 2}
    return {reading: array.take(range(at, at + size.now), axis) for reading, at in starts.items()}


def _is_sinusoidal(rows: Array) -> bool:
    """Such a table, or a rotary one, shows its positions: one wave is sin(0), sin(1) and so on."""
    places = np.arange(len(rows))[:, None]
    waves = np.sin(places), np.cos(places)
    return any(np.isclose(rows, wave, atol=1e-3).all(axis=0).any() for wave in waves)


def _has_a_mirror(rows: Array) -> bool:
    """A window or a wave that fits the length is symmetric, and so are centred positions."""
    rows = rows[:, np.ptp(rows, axis=0) > 1e-2]
    parts = rows, rows[1:], rows[:-1]
    return any(np.isclose(part, part[::-1], atol=1e-4).all(axis=0).any() for part in parts)
