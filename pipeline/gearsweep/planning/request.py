"""What a user asks of a sweep, and the jobs that it comes to."""

import os
import sys
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from pathlib import Path
from typing import Any

from gearsweep.common.errors import UsageError
from gearsweep.common.locations import PathLike, locate
from gearsweep.planning.config import Config, load_config
from gearsweep.planning.data import find_data, joined_stamp, stamp_of
from gearsweep.planning.discovery import discover
from gearsweep.planning.entries import Entry, receipts_by_job
from gearsweep.planning.naming import Found, keep_names
from gearsweep_workers.contract.errors import InvalidGear
from gearsweep_workers.contract.job import Job
from gearsweep_workers.contract.options import TRAFFIC_LIMITS
from gearsweep_workers.contract.settings import Layer, Rules, Settings, glob_start, matches, merge
from gearsweep_workers.contract.versions import versions
from gearsweep_workers.convert.checks import check_options
from gearsweep_workers.files.names import is_archive, is_packed, readable
from gearsweep_workers.jobs.output import Output


@dataclass(frozen=True)
class SweepRequest:
    sources: list[str]
    files: list[Found]
    config: Config
    output: Output
    pass_folders: list[str]
    """Where to look for the modules of passes, before the installed packages."""
    only: tuple[str, ...] = ()
    force: bool = False
    prune: bool = False
    is_conversion: bool = False
    """It is for one file, never on Ray, and leaves the folder's other models as they are."""

    def __post_init__(self) -> None:
        keys = set().union(*self._layers)
        if "traffic" not in keys and (idle := keys & TRAFFIC_LIMITS):
            raise UsageError(f"{min(idle)} limits the gears that traffic chooses: add --traffic")

    @property
    def _layers(self) -> list[Layer]:
        layers = [self.config.top, *(layer for _, layer in self.config.blocks)]
        return layers + [layer for file in self.files for layer in file.layers]

    @cached_property
    def passes(self) -> list[str]:
        return sorted({name for layer in self._layers for name in layer.get("passes", ())})

    @cached_property
    def versions(self) -> dict[str, str]:
        return versions(self.passes, self.pass_folders)

    @property
    def keeps_other_rows(self) -> bool:
        return self.is_conversion or bool(self.only)


def read_request(
    sources: Sequence[PathLike],
    out: PathLike,
    file: PathLike | None,
    options: Mapping[str, Any],
    **choices: Any,
) -> SweepRequest:
    """The choices are further fields of the request."""
    if not os.fspath(out):
        raise UsageError("--out is empty: name a folder")
    config, output = load_config(file, options), locate(out)
    if readable(output) != output:
        raise UsageError(f"{readable(output)} is not UTF-8, as ONNX needs: choose another --out")
    # `ray job submit` names its cluster in the environment.
    config = replace(config, address=config.address or os.environ.get("RAY_ADDRESS") or None)
    files = discover(sources, output)
    own_paths = (each for each in sys.path if not each.startswith((sys.prefix, sys.base_prefix)))
    folders = [locate(each) for each in (str(Path(file or ".").parent), ".", *own_paths)]
    return SweepRequest(
        list(map(locate, sources)), files, config, Output(output), folders, **choices
    )


def make_jobs(request: SweepRequest, entries: Mapping[str, Entry]) -> list[Job]:
    """Return a job for each file, under the name that the folder knows it by."""
    config = request.config
    rules = Rules(config.top, config.blocks)
    receipts_of = receipts_by_job(entries)
    checked = set()
    stamp_of_data = cache(lambda location: stamp_of(find_data(location)))
    jobs = []
    for name, file in sorted(keep_names(request.files, entries.values()).items()):
        settings = rules.settings(name, last=file.layers)
        if settings.hash not in checked:
            checked.add(settings.hash)
            _check_settings(settings, name if file.layers or rules.matching(name) else None)
        test_data = dict(file.test_data)
        job = Job(
            name,
            file.source,
            file.size,
            file.stamp,
            settings,
            file.side_bytes,
            rules.within(name, file.layers) if is_archive(name) else None,
            tuple(f"{name}/{member}" for member in sorted(file.members)),
            test_data=tuple(sorted(test_data)),
            previous=receipts_of(name),
            is_packed=is_packed(name),
        )
        stamps = [
            *map(stamp_of_data, job.data),
            *([stamp_of(test_data)] if test_data else []),
        ]
        jobs.append(replace(job, stamp=joined_stamp(job.stamp, stamps)) if stamps else job)
    if any(job.rules for job in jobs):  # Which blocks bear on their models is not known yet.
        for pattern, layer in config.blocks:
            _check_settings(merge([config.top, layer]), pattern)
    return jobs


def _check_settings(settings: Settings, model: str | None) -> None:
    try:
        check_options(settings.options)
        if "npu" in settings.options.require and not settings.backends:
            raise ValueError("only a compiler can meet `npu`: add --backend qnn, or a [compile]")
    except (InvalidGear, ValueError) as error:
        raise UsageError(f"settings for {model}: {error}" if model else str(error)) from None


def narrowed(jobs: Sequence[Job], only: Sequence[str]) -> list[Job]:
    """Return the jobs that `--only` leaves: those that it matches, or whose models it might."""
    kept = []
    for job in jobs:
        if not only or any(matches(job.name, glob) for glob in only):
            kept.append(job)
        elif job.rules and (globs := tuple(g for g in only if _may_match_below(job.name, g))):
            kept.append(replace(job, only=globs))
    return kept


def _may_match_below(archive: str, glob: str) -> bool:
    start = glob_start(glob)
    return glob.startswith(f"{archive}/") or (start != glob and archive.startswith(start))


def unmatched(config: Config, names: Iterable[str]) -> list[str]:
    """Say which of the config's globs match none of these models."""
    globs = [("[[models]] match", pattern) for pattern, _ in config.blocks]
    globs += [("known_failures", pattern) for pattern in config.known_failures]
    rules = Rules({}, [(pattern, {}) for _, pattern in globs])
    used = {index for name in names for index in rules.matching(name)}
    return [
        f"{key} {pattern!r} matches no model"
        for index, (key, pattern) in enumerate(globs)
        if index not in used
    ]


def matches_any(config: Config, names: Iterable[str]) -> bool:
    return any(map(Rules({}, config.blocks).matching, names))
