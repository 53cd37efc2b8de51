"""A sweep from start to end: what to do, doing it, and the tables that say what was done."""

import os
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Generator, Iterable, Sequence
from contextlib import closing
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from gearsweep import lock, tables
from gearsweep.config import Config, load_config
from gearsweep.discovery import discover
from gearsweep.errors import UsageError
from gearsweep.ledger import Ledger
from gearsweep.locations import PathLike, locate
from gearsweep.planning import check_dims, make_jobs, make_plan, matches_any, unmatched
from gearsweep.progress import Progress
from gearsweep.results import tabulate
from gearsweep.tables import Sweep
from gearsweep_workers import stores
from gearsweep_workers.jobs import machine
from gearsweep_workers.jobs.job import Job, Receipt, Report
from gearsweep_workers.jobs.output import Output
from gearsweep_workers.jobs.scratch import remove_abandoned
from gearsweep_workers.jobs.worker import InProcess, Worker

_Reports = Generator[Report, None, None]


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
    flat = [
        s for each in sources for s in ([each] if isinstance(each, str | os.PathLike) else each)
    ]
    return _Run(flat, out, load_config(config, options), Progress(progress)).sweep()


def convert(
    model: PathLike,
    out: PathLike,
    *,
    config: PathLike | None = None,
    progress: bool = False,
    **options: Any,
) -> Sweep:
    """Do for one file what `run` does, in this process, and so with no limit on time or memory."""
    if Path(model).is_dir():
        raise UsageError(f"{model} is a folder: `run` sweeps folders")
    return _Conversion([model], out, load_config(config, options), Progress(progress)).sweep()


class _Sweeper(ABC):
    def __init__(
        self, sources: Sequence[PathLike], out: PathLike, config: Config, progress: Progress
    ) -> None:
        self.output = Output(locate(out))
        self.config = config
        self.progress = progress
        self.jobs = make_jobs(discover(sources, self.output.location), config)
        self.plan = make_plan(self.output.location, self.jobs, config)

    @abstractmethod
    def execute(self, jobs: Sequence[Job], token: str) -> _Reports: ...

    @abstractmethod
    def conclude(self, sweep: Sweep) -> None:
        """Do what is left once the tables are written."""

    def sweep(self) -> Sweep:
        try:
            with lock.hold(self.output) as token:
                sweep = self._resume(token)
        except (OSError, ImportError) as error:
            raise UsageError(f"cannot write to {self.output.location}: {error}") from error
        finally:
            remove_abandoned()
        if not sweep.models:
            raise UsageError(
                f"there are no models in {', '.join(job.name for job in self.jobs[:5])}"
            )
        check_dims(sweep.models)
        return sweep

    def _resume(self, token: str) -> Sweep:
        ledger = Ledger(self.output)
        ledger.discard(self._has_left)
        ledger.begin()
        stale = self._stale(ledger)
        try:
            with self.output.open_staging(len(self.jobs)):
                if stale:
                    self._work(stale, token, ledger)
        except BaseException as error:
            # Ctrl-C can strike anywhere, so only what is on disk is sure to be in order.
            ledger = Ledger(self.output)
            if ledger.renewed or isinstance(error, KeyboardInterrupt):
                self._record(ledger, stale)
            raise
        return self._record(ledger, stale)

    def _work(self, jobs: Sequence[Job], token: str, ledger: Ledger) -> None:
        reports = self.execute(jobs, token)
        with self.progress.track(len(jobs)) as advance, closing(reports):
            for report in reports:
                ledger.add(report)
                advance(report)
        ledger.collect()

    def _stale(self, ledger: Ledger) -> list[Job]:
        """Return the jobs that have something to do, each with what is known of its last run."""
        previous: dict[str, dict[str, Receipt]] = defaultdict(dict)
        for name, receipt in ledger.receipts.items():
            previous[receipt.job][name] = previous[name][name] = receipt
        stale = (job for job in self.jobs if not ledger.is_fresh(job, self.plan))
        return [replace(job, previous=previous[job.name]) for job in stale]

    def _has_left(self, receipt: Receipt) -> bool:
        """Say whether a model is gone, or goes by another name.

        One that this sweep merely leaves out keeps its outputs, for when it is asked for again.
        """
        if receipt.job in self._names:
            return False
        return receipt.source in self._sources or not stores.stat(receipt.source)

    @cached_property
    def _names(self) -> set[str]:
        return {job.name for job in self.jobs}

    @cached_property
    def _sources(self) -> set[str]:
        return {job.source for job in self.jobs}

    def _record(self, ledger: Ledger, stale: Sequence[Job]) -> Sweep:
        ledger.discard_former_members()
        ledger.save()
        sweep = tabulate(self.output.location, ledger, self.jobs, stale, self.config)
        tables.save(sweep)
        self.conclude(sweep)
        self.progress.summarise(sweep, len(self.jobs) - len(stale))
        return sweep


class _Run(_Sweeper):
    def sweep(self) -> Sweep:
        if not self._has_archives:
            strays = unmatched(self.config, self._names)
            if self.config.blocks and not matches_any(self.config, self._names):
                raise UsageError(
                    f"{strays[0]}: the models have names such as {self.jobs[0].name!r}"
                )
            self.progress.warn(*strays)
        return super().sweep()

    def execute(self, jobs: Sequence[Job], token: str) -> _Reports:
        from gearsweep.scheduler import schedule

        return schedule(self.plan, jobs, token, self.config, self.progress.warn)

    def conclude(self, sweep: Sweep) -> None:
        from gearsweep.report import write_report

        write_report(sweep)
        if self._has_archives and sweep.complete:
            names = [*self._names, *sweep.models["model"].to_pylist()]
            self.progress.warn(*unmatched(self.config, names))

    @property
    def _has_archives(self) -> bool:
        return any(job.rules for job in self.jobs)


class _Conversion(_Sweeper):
    def execute(self, jobs: Sequence[Job], token: str) -> _Reports:
        worker = Worker(replace(self.plan, threads=machine.cores()), InProcess(), str(os.getpid()))
        for job in jobs:
            yield from worker.run(replace(job, is_alone=True))

    def conclude(self, sweep: Sweep) -> None:
        # A zoo's config serves for any one of its models, so most blocks rightly match nothing.
        names = [*self._names, *sweep.models["model"].to_pylist()]
        if self.config.blocks and not matches_any(self.config, names):
            self.progress.warn(f"no [[models]] match in the config matches {names[0]!r}")
