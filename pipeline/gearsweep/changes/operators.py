"""Which operators a gear gained and lost."""

from collections import Counter, defaultdict
from collections.abc import Mapping

import pyarrow as pa
import pyarrow.compute as pc

from gearsweep.results.flat_rows import rows
from gearsweep.results.tables import Sweep

_MOST_SHOWN = 6


def operator_changes(
    old: Sweep, new: Sweep, gears: Mapping[str, tuple[int, int]]
) -> dict[str, str]:
    """Compare one pair of gears for each model, as in `+4 Transpose, -1 Relu`."""
    if not gears:
        return {}
    models = pa.array(list(gears))
    counts: dict[int, Counter[str]] = defaultdict(Counter)
    for side, (sweep, sign) in enumerate(((old, -1), (new, 1))):
        places = pc.index_in(sweep.ops["model"], models)
        wanted = pa.array([pair[side] for pair in gears.values()]).take(places)
        ops = sweep.ops.append_column("place", places).filter(pc.equal(sweep.ops["gear"], wanted))
        for place, operator, count in rows(ops, ("place", "type", "count")):
            counts[place][operator] += sign * count

    changes = {}
    for place, model in enumerate(gears):
        moved = sorted((-abs(n), operator, n) for operator, n in counts[place].items() if n)
        if moved:
            shown = [f"{n:+} {operator}" for _, operator, n in moved[:_MOST_SHOWN]]
            changes[model] = ", ".join(shown) + (", ..." if len(moved) > _MOST_SHOWN else "")
    return changes
