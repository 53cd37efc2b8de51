"""A sweep from start to end: what is left to do, doing it, and the tables that record it."""

import os
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Generator, Sequence
from contextlib import closing
from dataclasses import replace
from typing import TYPE_CHECKING

from gearsweep.errors import UsageError, warn
from gearsweep.planning.order import Order, matches_any, unmatched
from gearsweep.progress import Progress
from gearsweep.results import lock, tables
from gearsweep.results.ledger import Ledger
from gearsweep.results.tables import Sweep
from gearsweep.results.tabulate import check_dims, tabulate
from gearsweep_workers import stores
from gearsweep_workers.jobs import machine
from gearsweep_workers.jobs.job import Job, Receipt, Report
from gearsweep_workers.jobs.names import readable
from gearsweep_workers.jobs.scratch import remove_abandoned
from gearsweep_workers.jobs.settings import matches
from gearsweep_workers.jobs.worker import InProcess, Worker

if TYPE_CHECKING:
    from gearsweep.scheduling.local_pool import LocalPool

_Reports = Generator[Report, None, None]


class _Sweeper(ABC):
    def __init__(self, order: Order, progress: Progress) -> None:
        self.order = order
        self.progress = progress
        self.names = {job.name for job in order.jobs}

    @abstractmethod
    def execute(self, jobs: Sequence[Job], token: str) -> _Reports: ...

    @abstractmethod
    def conclude(self, sweep: Sweep) -> None:
        """Do what is left once the tables are written."""

    def has_left(self, receipt: Receipt) -> bool:
        """Say whether a model of an earlier sweep is to lose its outputs."""
        return False

    def sweep(self) -> Sweep:
        output = self.order.output
        try:
            with lock.hold(output) as token:
                sweep = self._resume(token)
        except (OSError, ImportError) as error:
            raise UsageError(f"cannot write to {output.location}: {error}") from error
        finally:
            remove_abandoned()
        if not sweep.models:
            raise UsageError(f"there are no models in {', '.join(self.order.sources)}")
        check_dims(sweep.models)
        return sweep

    def _resume(self, token: str) -> Sweep:
        ledger = Ledger(self.order.output)
        ledger.discard(self.has_left)
        ledger.begin()
        stale = self._stale(ledger)
        try:
            with self.order.output.open_staging(len(self.order.jobs)):
                if stale:
                    self._work(stale, token, ledger)
        except BaseException as error:
            # Ctrl-C can strike anywhere, so only what is on disk is sure to be in order.
            ledger = Ledger(self.order.output)
            if ledger.renewed or isinstance(error, KeyboardInterrupt):
                self._record(ledger, stale)
            raise
        return self._record(ledger, stale)

    def _stale(self, ledger: Ledger) -> list[Job]:
        """Return the jobs that have something to do, each with what is known of its last run."""
        previous: dict[str, dict[str, Receipt]] = defaultdict(dict)
        for name, receipt in ledger.receipts.items():
            previous[receipt.job][name] = previous[name][name] = receipt
        stale = (job for job in self.order.jobs if not ledger.is_fresh(job, self.order.plan))
        return [replace(job, previous=previous[job.name]) for job in stale]

    def _work(self, jobs: Sequence[Job], token: str, ledger: Ledger) -> None:
        reports = self.execute(jobs, token)
        with self.progress.track(len(jobs)) as advance, closing(reports):
            for report in reports:
                ledger.add(report.line)
                advance(report)
        ledger.end()

    def _record(self, ledger: Ledger, stale: Sequence[Job]) -> Sweep:
        ledger.discard_former_members()
        ledger.save()
        sweep = tabulate(self.order, ledger, stale)
        tables.save(sweep)
        self.conclude(sweep)
        self.progress.summarise(sweep, len(self.order.jobs) - len(stale))
        return sweep


class Run(_Sweeper):
    def __init__(self, order: Order, progress: Progress, pool: "LocalPool") -> None:
        super().__init__(order, progress)
        self._pool = pool
        self._sources = {readable(job.source) for job in order.jobs}
        self._has_archives = any(job.rules for job in order.jobs)

    def sweep(self) -> Sweep:
        config = self.order.config
        if not self._has_archives:  # Else the models' names are known only at the end.
            strays = unmatched(config, self.names)
            if config.blocks and not matches_any(config, self.names):
                raise UsageError(f"{strays[0]}: the models have names such as {min(self.names)!r}")
            warn(*strays)
        return super().sweep()

    def has_left(self, receipt: Receipt) -> bool:
        """A model that is merely left out keeps its outputs, for when it is asked for again."""
        if receipt.job in self.names:
            return False
        if receipt.source in self._sources:  # It now goes by another name.
            return True
        is_asked_for = any(
            matches(receipt.source, source) or receipt.source.startswith(f"{source}/")
            for source in map(readable, self.order.sources)
        )
        return is_asked_for and not stores.stat(receipt.source)

    def execute(self, jobs: Sequence[Job], token: str) -> _Reports:
        from gearsweep.scheduling.scheduler import Scheduler

        return Scheduler(self.order, jobs, token, self._pool).reports()

    def conclude(self, sweep: Sweep) -> None:
        from gearsweep.report import write_report

        write_report(sweep)
        if self._has_archives and sweep.complete:
            names = [*self.names, *sweep.models["model"].to_pylist()]
            warn(*unmatched(self.order.config, names))


class Conversion(_Sweeper):
    def execute(self, jobs: Sequence[Job], token: str) -> _Reports:
        plan = replace(self.order.plan, threads=machine.cores())
        worker = Worker(plan, InProcess(), str(os.getpid()))
        for job in jobs:
            yield from worker.run(replace(job, is_alone=True))

    def conclude(self, sweep: Sweep) -> None:
        if stores.stat(f"{sweep.location}/report.html"):  # A page must not outlive its tables.
            from gearsweep.report import write_report

            write_report(sweep)
        # A zoo's config serves for any one of its models, so most blocks rightly match nothing.
        names, config = [*self.names, *sweep.models["model"].to_pylist()], self.order.config
        if config.blocks and not matches_any(config, names):
            warn(f"no [[models]] match in the config matches {names[0]!r}")
