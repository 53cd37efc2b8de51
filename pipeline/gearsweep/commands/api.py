"""`run` and `convert`: from what the user asked for to the sweep that does it."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Unpack

from gearsweep.commands.progress import Progress
from gearsweep.common.errors import UsageError
from gearsweep.common.keywords import SweepOptions
from gearsweep.common.locations import PathLike, path_text
from gearsweep.planning.request import SweepRequest, read_request
from gearsweep.scheduling.scheduler import Scheduler

if TYPE_CHECKING:
    from gearsweep.results.tables import Sweep


def run(
    *sources: PathLike | Iterable[PathLike],
    out: PathLike,
    config: PathLike | None = None,
    only: str | Iterable[str] = (),
    force: bool = False,
    prune: bool = False,
    progress: bool = False,
    **options: Unpack[SweepOptions],
) -> Sweep:
    """Sweep folders, files, globs, archives, URLs and manifests into `out`.

    The options are the config's keys, and override its top level. A model's failure is a row;
    wrong settings raise UsageError. Calling it again does only what is missing or has changed.
    """
    shown = Progress(progress)
    groups = (
        each if isinstance(each, Iterable) and not isinstance(each, str | bytes) else [each]
        for each in sources
    )
    paths = [source for group in groups for source in group]
    globs = tuple(glob.removeprefix("./") for glob in ([only] if isinstance(only, str) else only))
    return _sweep(
        read_request(paths, out, config, options, only=globs, force=force, prune=prune), shown
    )


def convert(
    model: PathLike,
    out: PathLike,
    *,
    config: PathLike | None = None,
    force: bool = False,
    progress: bool = False,
    **options: Unpack[SweepOptions],
) -> Sweep:
    """Do for one file what `run` does, on this machine and without Ray.

    Return that file's rows. The folder's tables keep those of its other models too.
    """
    if Path(path_text(model)).is_dir():
        raise UsageError(f"{model} is a folder: `run` sweeps folders")
    shown = Progress(progress)
    return _sweep(
        read_request([model], out, config, options, force=force, is_conversion=True), shown
    )


def _sweep(request: SweepRequest, progress: Progress) -> Sweep:
    with closing(Scheduler(request)) as scheduler:
        from gearsweep.commands.sweeps import sweep  # Here, so that it loads while the workers do.

        return sweep(request, scheduler, progress)
