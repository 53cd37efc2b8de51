"""A sweep from start to end: what is left to do, doing it, and the tables that record it.

Nothing in the folder changes until every check has passed, and the first change is to the tables.
"""

from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import replace
from itertools import chain
from pathlib import Path

from gearsweep.commands.progress import Progress
from gearsweep.common.errors import ClusterLost, LaterFormat, UsageError, warn
from gearsweep.folder import lock
from gearsweep.folder.ledger import Ledger
from gearsweep.folder.roster import Roster, orphans
from gearsweep.folder.tabulate import write_tables
from gearsweep.planning import checks
from gearsweep.planning.data import check_data
from gearsweep.planning.request import SweepRequest, make_jobs, matches_any, narrowed, unmatched
from gearsweep.results import tables
from gearsweep.results.tables import Sweep, model_names, only_models
from gearsweep.scheduling.scheduler import Scheduler
from gearsweep_workers.files import stores
from gearsweep_workers.files.scratch import remove_abandoned
from gearsweep_workers.jobs.output import Output


def sweep(request: SweepRequest, scheduler: Scheduler, progress: Progress) -> Sweep:
    with ExitStack() as stack:
        stack.callback(remove_abandoned)
        try:
            held = stack.enter_context(_holding(request.output))
            stack.callback(scheduler.close)  # No worker may outlast the lock.
            sweeper = _Sweeper(request, scheduler, progress, held)
        except (OSError, ImportError) as error:
            raise UsageError(f"cannot write to {request.output.location}: {error}") from error
        except ClusterLost as error:
            raise UsageError(str(error)) from None
        try:
            return sweeper.run()
        except OSError as error:
            where, cause = request.output.location, error.strerror or error
            raise OSError(f"the sweep into {where} stopped: {cause}. Run it again") from error


@contextmanager
def _holding(output: Output) -> Iterator[lock.Hold]:
    """Hold the folder's lock, and leave no trace of a first sweep that is refused."""
    is_first = not stores.list_names(output.state)
    state = Path(output.state)
    made = [] if output.is_remote else [f for f in (state, *state.parents) if not f.exists()]
    held = None
    try:
        with lock.hold(output) as held:
            yield held
    except UsageError:
        if is_first and held:
            with suppress(OSError):
                stores.remove_tree(output.state)
                for folder in made[1:]:
                    folder.rmdir()
        raise


class _Sweeper:
    def __init__(
        self, request: SweepRequest, scheduler: Scheduler, progress: Progress, held: lock.Hold
    ) -> None:
        """Work out what there is to do, and raise UsageError if it cannot be done."""
        self._request, self._scheduler, self._progress = request, scheduler, progress
        self._held = held
        self._tables = _old_tables(request.output)
        self._ledger = ledger = Ledger(request.output, self._tables)
        self._is_first = not (self._tables or ledger.entries)
        self._all_jobs = make_jobs(request, ledger.entries)
        self._has_archives = any(job.rules for job in self._all_jobs)
        if not (request.is_conversion or self._has_archives):  # Else names are known at the end.
            checks.check_globs(request.config, [job.name for job in self._all_jobs])

        self._jobs = jobs = narrowed(self._all_jobs, request.only)
        scheduler.find_compilers(jobs, held.token)
        self._stale = [job for job in jobs if not ledger.is_fresh(job, scheduler.context)]
        check_data(self._stale)
        scheduler.prepare(self._stale)
        # Opening an archive twice is a cost that only a folder with something to lose need pay.
        if not (jobs and (self._is_first or checks.holds_a_model(jobs, scheduler.look))):
            raise checks.no_models(request)
        checks.check_dims(self._all_jobs, scheduler.look)
        checks.check_names(request, self._stale, scheduler.look)

        self._roster = Roster(jobs, self._stale, ledger)
        if request.keeps_other_rows:
            self._roster.keep_others(self._tables)
        self._page = f"{request.output.location}/report.html"
        self._has_page = not request.is_conversion or bool(stores.stat(self._page))

    def run(self) -> Sweep:
        stores.remove_tree(self._request.output.staging)  # What a killed sweep left.
        try:
            try:
                if self._stale:
                    self._begin()
                    self._work()
            except ClusterLost as error:
                warn(str(error))
            return self._end(is_finished=True)
        except KeyboardInterrupt:
            self._end(is_finished=False)
            raise

    def _begin(self) -> None:
        """Leave only tables that will still be true if this process is killed."""
        stores.remove(self._page)
        if not self._is_first:
            self._write_tables()
        self._ledger.begin()

    def _work(self) -> None:
        with (
            self._request.output.open_staging(len(self._jobs)),
            closing(self._scheduler),
            self._progress.track(len(self._stale)) as advance,
        ):
            for report in self._scheduler.run(self._stale):
                self._held.confirm()
                self._ledger.add(report)
                advance(report)

    def _end(self, *, is_finished: bool) -> Sweep:
        request, ledger = self._request, self._ledger
        self._held.confirm()
        ledger.end()
        gone = [] if request.is_conversion else orphans(request, self._all_jobs, ledger.entries)
        if are_pruned := is_finished and request.prune and not self._roster.pending():
            ledger.discard(gone)
            self._roster.drop(gone)
        if self._is_first and not (self._roster.listed() or self._roster.pending()):
            raise checks.no_models(request)
        sweep = self._write_tables()
        ledger.save()
        if self._has_page:
            from gearsweep.report import write_report

            write_report(sweep)

        if request.is_conversion:
            own = only_models(sweep, dict(self._roster.own()))
            sweep = replace(own, pending=()) if is_finished else own
        if is_finished:
            self._warn_of_globs(sweep)
        unchanged = len(self._jobs) - len(self._stale)
        self._progress.summarise(sweep, unchanged, len(gone), are_pruned=are_pruned)
        return sweep

    def _write_tables(self) -> Sweep:
        entries, listed, pending = (
            self._ledger.entries,
            self._roster.listed(),
            self._roster.pending(),
        )
        self._tables = write_tables(self._request, entries, listed, pending, self._tables)
        return self._tables

    def _warn_of_globs(self, sweep: Sweep) -> None:
        config = self._request.config
        names = chain((job.name for job in self._all_jobs), model_names(sweep))
        if not self._request.is_conversion:
            warn(*unmatched(config, names) if self._has_archives and sweep.complete else ())
        # A zoo's config serves for any one of its models, so most blocks rightly match nothing.
        elif config.blocks and not matches_any(config, names):
            warn(f"no [[models]] match in the config matches {self._all_jobs[0].name!r}")


def _old_tables(output: Output) -> Sweep | None:
    try:
        sweep = tables.load(output.location)
        for table in sweep.stored.values():
            deque(table.batches(), maxlen=0)  # Damage must show now, and not halfway through.
        return sweep
    except LaterFormat:
        raise
    except UsageError:
        return None
