"""Takes a job through its steps, and turns whatever goes wrong into a row."""

import os
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, Protocol, TypeVar

from gearsweep_workers import stores
from gearsweep_workers.errors import ModelError
from gearsweep_workers.jobs import steps
from gearsweep_workers.jobs.faults import Crowded, Fault, Unreachable, as_model_error
from gearsweep_workers.jobs.job import Entry, Job, Member, OutputFile, Plan, Report, State
from gearsweep_workers.jobs.output import Output, model_folder, report_of
from gearsweep_workers.rows import ModelResult, ModelRow

T = TypeVar("T")

_NO_TELEMETRY = {"ORT_DISABLE_TELEMETRY": "1"}
WORKER_ENV = _NO_TELEMETRY | {
    # Models run side by side, so a library's own threads would only compete for the cores.
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "MKL_NUM_THREADS": "1",
}
_BACKOFF_SECONDS = 0.2
_IDENTIFY_SECONDS = 30


class Caller(Protocol):
    """Where the steps run: in a sandbox, or in this process."""

    def call(
        self,
        function: Callable[..., T],
        *arguments: Any,
        timeout: float | None = None,
        memory: int | None = None,
    ) -> T: ...


class InProcess:
    def call(self, function: Callable[..., T], *arguments: Any, **limits: float | None) -> T:
        return function(*arguments)


class Worker:
    """Runs jobs one after another. Only `Crowded` escapes, for the scheduler to make room."""

    def __init__(self, plan: Plan, caller: Caller, name: str) -> None:
        self._plan = plan
        self._caller = caller
        self._name = f"{os.uname().nodename}:{name}"
        self._output = Output(plan.output)

    def run(self, job: Job) -> list[Report]:
        started = time.time()
        outcome = _attempt(job, lambda: list(self._file(job)))
        return [self.fail(job, outcome, started)] if isinstance(outcome, ModelError) else outcome

    def fail(
        self, job: Job, error: ModelError, started: float, member: Member | None = None
    ) -> Report:
        """Record a failure, and take away the model's outputs, which no longer match it."""
        name = member.name if member else job.name
        receipt = job.receipt(name, self._plan)
        if member:
            with suppress(Exception):
                receipt = self._caller.call(
                    steps.identify, member, receipt, timeout=_IDENTIFY_SECONDS
                )
        if isinstance(error, Fault):
            receipt.state = State.RETRY
        row = ModelRow(model=name, content_hash=receipt.content_hash)
        row.fail(error.kind, str(error))
        row.source_bytes = job.size if name == job.name else None
        self._sign(row, job, started)
        entry, old = Entry(receipt, ModelResult(row)), job.old_outputs(name)
        with suppress(OSError):
            return self._output.publish(entry, None, old)
        # The disk is full or the store is away. The driver still gets the row.
        receipt.state, receipt.outputs = State.RETRY, old
        return report_of(entry)

    def _file(self, job: Job) -> Iterator[Report]:
        with self._output.scratch() as scratch:
            members = self._call(job, job.name, steps.fetch, job.name, job.source, scratch.sources)
            for member in members:
                if job.only in (None, member.name):
                    started = time.time()
                    outcome = _attempt(job, partial(self._model, job, member, scratch.staged))
                    if isinstance(outcome, ModelError):
                        shutil.rmtree(scratch.staged, ignore_errors=True)
                        outcome = self.fail(job, outcome, started, member)
                    yield outcome
        names = [member.name for member in members]
        if job.only and job.only not in names:
            raise Unreachable(f"it holds no model {job.only.removeprefix(job.name + '/')}")
        if job.name not in names:
            receipt = job.receipt(job.name, self._plan)
            receipt.members = names
            yield self._output.publish(Entry(receipt), None, job.old_outputs(job.name))

    def _model(self, job: Job, member: Member, staged: Path) -> Report:
        started, name = time.time(), member.name
        settings = job.settings_of(name)
        shutil.rmtree(staged, ignore_errors=True)
        entry: Entry = self._call(
            job,
            name,
            steps.convert,
            member,
            job.receipt(name, self._plan),
            job.previous.get(name),
            settings.options,
            self._plan.threads,
            self._output,
            staged,
        )
        if not entry.result:
            return self._output.record(entry)
        if settings.compile:
            from gearsweep_workers.jobs.compiler import compile_model

            # The compiler has its own time limit, and must see the GPUs that Ray gave this task.
            entry.result, is_settled = self._caller.call(
                compile_model,
                settings.compile,
                entry.result,
                member.path,
                staged,
                _NO_TELEMETRY | os.environ,
            )
            if not is_settled:
                entry.receipt.state = State.RETRY
        entry.receipt.outputs = _place(entry.result, staged)
        self._sign(entry.result.model, job, started)
        publish = partial(self._output.publish, entry, staged, job.old_outputs(name))
        # A rename is quick and safe anywhere. An upload is neither.
        return self._call(job, name, publish) if self._output.is_remote else publish()

    def _call(self, job: Job, name: str, step: Callable[..., T], *arguments: Any) -> T:
        settings = job.settings_of(name)
        return self._caller.call(step, *arguments, timeout=settings.timeout, memory=settings.memory)

    def _sign(self, row: ModelRow, job: Job, started: float) -> None:
        settings = job.settings_of(row.model)
        row.settings, row.settings_hash = settings.text, settings.hash
        row.worker, row.started, row.seconds = self._name, started, time.time() - started


def _attempt(job: Job, work: Callable[[], T]) -> T | ModelError:
    """Do something, again if it meets a passing fault, and return what came of it."""
    attempts = 0
    while True:
        try:
            return work()
        except Exception as raised:
            error = as_model_error(raised)
        if isinstance(error, Crowded) and not job.is_alone:
            raise error
        attempts += 1
        if not isinstance(error, Fault) or attempts >= error.attempts:
            return error
        time.sleep(_BACKOFF_SECONDS * attempts)


def _place(result: ModelResult, staged: Path) -> list[OutputFile]:
    """Make the rows' paths relative to the output folder, and list the files to publish."""
    folder, row = model_folder(result.model.model), result.model

    def placed(path: str | None) -> str | None:
        return path and f"{folder}/{path}"

    row.merged_path, row.compile_path = placed(row.merged_path), placed(row.compile_path)
    for gear in result.gears:
        gear.path, gear.compile_path = placed(gear.path), placed(gear.compile_path)
    files = sorted(stores.list_files(str(staged)).items())
    row.output_bytes = sum(found.size for _, found in files)
    return [OutputFile(f"{folder}/{path}", found.size) for path, found in files]
