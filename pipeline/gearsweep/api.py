"""`run` and `convert`: from what the user asked for to the sweep that does it."""

from __future__ import annotations

import os
from collections.abc import Iterable
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Any

from gearsweep.errors import UsageError
from gearsweep.locations import PathLike
from gearsweep.planning.order import make_order
from gearsweep.progress import Progress

if TYPE_CHECKING:
    from gearsweep.results.tables import Sweep


def run(
    *sources: PathLike | Iterable[PathLike],
    out: PathLike,
    config: PathLike | None = None,
    progress: bool = False,
    **options: Any,
) -> Sweep:
    """Sweep folders, files, globs, archives, URLs and manifests into `out`, on Ray.

    The options are the config's keys, and override its top level. A model's failure is a row;
    wrong settings raise UsageError. Calling it again does only what is missing or has changed.
    """
    from gearsweep.scheduling.local_pool import LocalPool

    shown = Progress(progress)
    groups = ([each] if isinstance(each, str | os.PathLike) else each for each in sources)
    order = make_order([source for group in groups for source in group], out, config, options)
    with closing(LocalPool(order.local_slots)) as pool:
        if order.config.address is None and not Path(order.output.ledger).exists():
            pool.start()  # Its imports then overlap ours, which are below for that reason.
        from gearsweep.sweeps import Run

        return Run(order, shown, pool).sweep()


def convert(
    model: PathLike,
    out: PathLike,
    *,
    config: PathLike | None = None,
    progress: bool = False,
    **options: Any,
) -> Sweep:
    """Do for one file what `run` does, in this process, and so with no limit on time or memory."""
    from gearsweep.sweeps import Conversion

    if Path(model).is_dir():
        raise UsageError(f"{model} is a folder: `run` sweeps folders")
    shown = Progress(progress)
    return Conversion(make_order([model], out, config, options), shown).sweep()
