"""Gives each file its settings, and finds the settings that reach no model."""

import json
import os
import shutil
from collections import defaultdict
from collections.abc import Iterable, Sequence

import pyarrow as pa
import xxhash

from gearsweep.config import Config, check_settings
from gearsweep.discovery import Found
from gearsweep.errors import UsageError
from gearsweep_workers import stores
from gearsweep_workers.errors import ErrorKind, InvalidGear
from gearsweep_workers.gears.request import check_dim_names
from gearsweep_workers.jobs.job import Job, Plan
from gearsweep_workers.jobs.names import is_archive
from gearsweep_workers.jobs.settings import Rules, merge
from gearsweep_workers.jobs.versions import versions


def make_jobs(files: Sequence[Found], config: Config) -> list[Job]:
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


def make_plan(output: str, jobs: Sequence[Job], config: Config) -> Plan:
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


def check_dims(models: pa.Table) -> None:
    """Refuse a `dim` name that none of the models that it was meant for has."""
    found: dict[str, set[str]] = defaultdict(set)
    unsure = set()
    columns = ("settings", "dim_names", "gear_type", "error_kind")
    for settings, names, gear_type, error_kind in zip(
        *(models[column].to_pylist() for column in columns), strict=True
    ):
        if '"dim":' in (settings or ""):
            for asked in json.loads(settings).get("dim", ()):
                found[asked].update(names)
                if not (names or gear_type or error_kind == ErrorKind.INVALID_GEAR):
                    unsure.add(asked)  # A model that was never read might have had it.
    try:
        for asked in found.keys() - unsure:
            check_dim_names([asked], found[asked])
    except InvalidGear as error:
        raise UsageError(str(error)) from None
