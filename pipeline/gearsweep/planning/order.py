"""From sources and settings to jobs, and the settings that reach no model."""

import json
import os
import shutil
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import xxhash

from gearsweep.errors import UsageError
from gearsweep.locations import PathLike, locate
from gearsweep.planning.config import Config, check_settings, load_config
from gearsweep.planning.discovery import Found, discover
from gearsweep_workers import stores
from gearsweep_workers.jobs import machine
from gearsweep_workers.jobs.job import Job, Plan
from gearsweep_workers.jobs.names import is_archive, readable
from gearsweep_workers.jobs.output import Output
from gearsweep_workers.jobs.settings import Rules, merge
from gearsweep_workers.jobs.versions import versions


@dataclass(frozen=True)
class Order:
    """All that a sweep is to do."""

    sources: list[str]
    config: Config
    jobs: list[Job]
    plan: Plan

    @property
    def output(self) -> Output:
        return Output(self.plan.output)

    @property
    def local_slots(self) -> int:
        return min(self.config.workers or machine.cores(), len(self.jobs))


def make_order(
    sources: Sequence[PathLike], out: PathLike, file: PathLike | None, options: Mapping[str, Any]
) -> Order:
    if not os.fspath(out):
        raise UsageError("--out is empty: name a folder")
    config, output = load_config(file, options), locate(out)
    if readable(output) != output:
        raise UsageError(f"{readable(output)} is not UTF-8, as ONNX needs: choose another --out")
    # `ray job submit` names its cluster in the environment.
    config = replace(config, address=config.address or os.environ.get("RAY_ADDRESS") or None)
    jobs = _make_jobs(discover(sources, output), config)
    return Order(list(map(locate, sources)), config, jobs, _make_plan(output, jobs, config))


def _make_jobs(files: Sequence[Found], config: Config) -> list[Job]:
    rules = Rules(config.top, config.blocks)
    checked = set()
    jobs = []
    for file in files:
        settings = rules.settings(file.name, last=file.layers)
        if settings.hash not in checked:
            checked.add(settings.hash)
            is_own = file.layers or rules.matching(file.name)
            check_settings(settings, file.name if is_own else None)
        jobs.append(
            Job(
                file.name,
                file.source,
                file.size,
                file.stamp,
                settings,
                file.side_bytes,
                rules.within(file.name, file.layers) if is_archive(file.name) else None,
                file.member and f"{file.name}/{file.member}",
            )
        )
    if any(job.rules for job in jobs):  # Which blocks bear on their models is not known yet.
        for pattern, layer in config.blocks:
            check_settings(merge([config.top, layer]), pattern)
    return jobs


def _make_plan(output: str, jobs: Sequence[Job], config: Config) -> Plan:
    compilers = [job.settings.compile for job in jobs]
    compilers += [layer.get("compile") for _, layer in config.blocks]
    commands = {tuple(compiler.command) for compiler in compilers if compiler}
    stamps = {}
    for command in commands:
        files = [os.path.abspath(shutil.which(command[0]) or "/"), *command[1:]]  # noqa: PTH100
        stamps[command] = _digest([stores.stamp(file) for file in files if file.startswith("/")])
    return Plan(output, _digest(versions()), stamps)


def _digest(value: object) -> str:
    return xxhash.xxh3_64_hexdigest(json.dumps(value).encode())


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
