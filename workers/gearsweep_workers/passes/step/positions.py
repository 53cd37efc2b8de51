"""What a decoder computes from its tokens' positions, as tables that a gear looks up.

The source's own nodes fill the tables, so rotary, learned and sinusoidal positions are all alike
here. A gear then has no angle to compute, which float16 could not hold past a few hundred tokens.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from gearsweep_workers.contract.errors import Unsupported
from gearsweep_workers.ir.tensors import Array
from gearsweep_workers.passes.gear import Step
from gearsweep_workers.passes.step.counting import by_length, past_the_positions
from gearsweep_workers.passes.step.views import Views

_MOST_ELEMENTS = 1 << 26


class Table(NamedTuple):
    rows: Array
    token_axis: int | None
    """With one, there is a row for each position; else the whole value for each past's length."""


def tables(views: Views, names: Sequence[str], step: Step) -> dict[str, Table]:
    """Return a table for each of these values that changes with the past. Like ones share it."""
    if not names:
        return {}
    slots, found = step.context - step.chunk, dict[int, Table]()
    with by_length(views, names, step) as at:
        # Chunks end to end fill a table, and those that straddle them put it to the test.
        starts = {*range(0, slots, step.chunk), 1, slots // 2, slots - 1, slots}
        runs = {past: at(past) for past in sorted(starts)}
        for key, name in {id(runs[0][name]): name for name in names}.items():
            values = {past: run[name] for past, run in runs.items()}
            if len({value.shape for value in values.values()}) > 1:
                raise past_the_positions(step.context, f"{name!r} runs out of rows")
            if all(np.array_equal(value, values[0]) for value in values.values()):
                continue
            if not (table := next(_by_position(values, step.chunk), None)):
                if values[0].size * slots > _MOST_ELEMENTS:
                    raise Unsupported(
                        f"{name!r} depends on more than each token's position: "
                        "use a smaller --context or --chunk"
                    )
                table = Table(np.stack([at(past)[name] for past in range(slots + 1)]), None)
            found[key] = table
    return {name: found[key] for name in names if (key := id(runs[0][name])) in found}


def _by_position(values: dict[int, Array], new: int) -> Iterator[Table]:
    for axis in (axis for axis, size in enumerate(values[0].shape) if size == new):
        chunks = {past: np.moveaxis(value, axis, 0) for past, value in values.items()}
        rows = np.empty((max(values) + new, *chunks[0].shape[1:]), values[0].dtype)
        for past, chunk in chunks.items():
            rows[past : past + new] = chunk
        # A kernel may round the last few elements of a vector otherwise than the rest.
        rounding = 1e-6 if rows.dtype.kind == "f" else 0
        if all(np.allclose(rows[p : p + new], x, rounding, rounding) for p, x in chunks.items()):
            yield Table(rows, axis)
