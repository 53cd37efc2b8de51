"""Does one task after another, and turns whatever goes wrong into a retry or a row."""

import os
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any, Protocol, TypeVar

from gearsweep_workers.contract.errors import ModelError
from gearsweep_workers.contract.faults import Fault, Unreachable, as_model_error
from gearsweep_workers.contract.job import Job, JobContext, ModelInfo, Report
from gearsweep_workers.contract.receipts import Build, Receipt
from gearsweep_workers.contract.rows import ModelResult, ModelRow
from gearsweep_workers.files.members import Member
from gearsweep_workers.files.scratch import scratch_folder
from gearsweep_workers.jobs import fetching, steps
from gearsweep_workers.jobs.output import Output, read_note
from gearsweep_workers.jobs.publishing import ModelFolder
from gearsweep_workers.jobs.sandbox import NO_TELEMETRY, WORKER_ENV, Sandbox
from gearsweep_workers.jobs.tasks import Task
from gearsweep_workers.jobs.workspace import Workspace

T = TypeVar("T")

_BACKOFF_SECONDS = 0.2
_INFO_SECONDS = 30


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


def model_sandbox(*, verifies: bool = False) -> Sandbox:
    modules = ["jobs.steps", "convert.checking", "convert.open_model", *["verify.stage"] * verifies]
    return Sandbox([f"gearsweep_workers.{name}" for name in modules], WORKER_ENV)


class Worker:
    def __init__(
        self,
        context: JobContext,
        caller: Caller,
        name: str,
        environment: Mapping[str, str] = os.environ,
    ) -> None:
        self.context, self.caller = context, caller
        self.name = f"{os.uname().nodename}:{name}"
        self.environment = {**NO_TELEMETRY, **environment}
        """For the user's compiler."""
        self.output = Output(context.output)

    def run(self, task: Task) -> Any:
        """Return what the task gives, or else an error for the queue to deal with."""
        job, started = task.job, time.time()
        time.sleep(_BACKOFF_SECONDS * task.failures)
        try:
            return task.work(self, job)
        except Exception as raised:
            error = as_model_error(raised)
        if task.again(error) or not task.answers_for_model:
            return error
        return self.fail(job, error, started)

    def call(self, job: Job, step: Callable[..., T], *arguments: Any) -> T:
        limits = job.settings
        return self.caller.call(step, *arguments, timeout=limits.timeout, memory=limits.memory)

    def workspace(self, job: Job) -> Workspace:
        return Workspace(self.output, self.context.token, job.workspace)

    def place(self, job: Job, threads: int = 1) -> steps.Place:
        context = replace(self.context, threads=threads)
        return steps.Place(job, context, self.name, self.workspace(job))

    def look(self, job: Job) -> list[ModelInfo]:
        """Read a file's models, and write nothing."""
        with scratch_folder() as scratch:
            where = job.name, job.source, scratch, self.context.threads
            if job.is_packed:
                contents = self.call(job, fetching.fetch, *where)
            else:
                contents = {job.name: self.call(job, fetching.bring, job, scratch)}
            names, timeout = job.members or contents, job.settings.timeout
            return [self._info(name, contents.get(name), timeout) for name in names]

    def fail(self, job: Job, error: ModelError, started: float, *, may_read: bool = True) -> Report:
        """Record a failure. Outputs are set aside, unless the source was merely not to be had."""
        model = ModelInfo(job.name)
        if may_read and not (job.is_packed or isinstance(error, Unreachable)):
            with suppress(Exception), scratch_folder() as scratch:
                model = self._info(job.name, self.call(job, fetching.bring, job, scratch))
        row = ModelRow(model=job.name, content_hash=model.content_hash)
        row.fail(error.kind, str(error))
        row.source_bytes = job.size or None
        self.sign(row, job, started)
        build = Build()
        if not isinstance(error, Fault):  # Then another try would end in the same way.
            build = self.context.asked(job.settings)
        build = build.with_rows(ModelResult(row))
        receipt = replace(job.receipt(), builds=[build], dim_names=model.dim_names)
        try:
            if job.workspace:
                self.workspace(job).remove()
            receipt = receipt.following(self.latest(job))
            if isinstance(error, Unreachable):
                return Report.of(self.output.record(receipt), row)
            return Report.of(ModelFolder(self.output, job.name).publish(receipt, build), row)
        except OSError:  # The disk is full or the store is away. The driver still gets the row.
            receipt = replace(receipt, builds=[replace(build, key="")])
            return replace(Report.of(receipt, row), is_journaled=False)

    def latest(self, job: Job) -> Receipt | None:
        """An earlier try in this sweep, perhaps on a node that is lost, may have moved files."""
        return read_note(self.output.note_of(job.name)) or job.previous.get(job.name)

    def sign(self, row: ModelRow, job: Job, started: float) -> None:
        row.settings, row.settings_hash = job.settings.text, job.settings.hash
        row.worker, row.started, row.seconds = self.name, started, time.time() - started

    def _info(self, name: str, member: object, timeout: float = _INFO_SECONDS) -> ModelInfo:
        if isinstance(member, Member):
            with suppress(Exception):
                return self.caller.call(fetching.model_info, member, timeout=timeout)
        return ModelInfo(name)
