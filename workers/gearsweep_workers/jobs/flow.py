"""The tasks of one file, in order: [unpack ->] make -> verify -> finish -> compile -> publish.

Each returns a `Report`, or a `Fork` of the tasks that follow. A model with little to verify and
no back end never leaves its first task.
"""

import os
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial

from gearsweep_workers.contract.drafts import Artifact, Draft
from gearsweep_workers.contract.errors import ModelError
from gearsweep_workers.contract.faults import Unreachable
from gearsweep_workers.contract.job import Job, Report
from gearsweep_workers.contract.receipts import Build
from gearsweep_workers.contract.rows import GEARS_JSON, GearRow
from gearsweep_workers.convert.gears_json import write_gears_json
from gearsweep_workers.files import stores
from gearsweep_workers.jobs import artifacts, fetching, steps
from gearsweep_workers.jobs.output import published_rows
from gearsweep_workers.jobs.publishing import ModelFolder
from gearsweep_workers.jobs.tasks import Fork, Task
from gearsweep_workers.jobs.worker import Worker
from gearsweep_workers.jobs.workspace import Workspace


def begin(worker: Worker, job: Job, results: object = ()) -> Report | Fork:
    """Each try has a workspace of its own, since a lost one may still be writing."""
    job = replace(job, workspace=os.urandom(8).hex())
    with _removed_on_failure(worker.workspace(job)):
        return _unpack(worker, job) if job.is_packed else _make(worker, job)


@contextmanager
def _removed_on_failure(space: Workspace) -> Iterator[None]:
    try:
        yield
    except BaseException:
        with suppress(OSError):
            space.remove()
        raise


def _unpack(worker: Worker, job: Job) -> Fork:
    held = worker.call(job, fetching.unpack, job, worker.workspace(job), worker.context.threads)
    tasks, names = [], job.models_among(list(held))
    for name in names:
        found = held.get(name) or Unreachable(f"{job.name} holds no such model")
        if isinstance(found, ModelError):
            tasks.append(Task(job.inner(name, len(names)), partial(_refuse, error=found)))
        else:
            tasks.append(Task(job.inner(name, len(names), found), begin))
    return Fork(tasks, Task(job, partial(_close_packed, members=list(held))))


def _refuse(worker: Worker, job: Job, error: ModelError) -> Report:
    return worker.fail(job, error, time.time(), may_read=False)


def _close_packed(worker: Worker, job: Job, results: object, members: list[str]) -> Report | None:
    worker.workspace(job).remove()
    if job.name in members:  # A compressed model has the name of its file.
        return None
    receipt = replace(job.receipt(), members=members).following(worker.latest(job))
    return Report(worker.output.record(receipt))


def _make(worker: Worker, job: Job) -> Report | Fork:
    context, space = worker.context, worker.workspace(job)
    latest, folder = worker.latest(job), ModelFolder(worker.output, job.name)
    builds = latest.builds if latest and not context.force else []
    member, started = worker.call(job, fetching.bring, job, space.folder), time.time()
    threads = context.threads if job.home else 1  # An archive's cores go to its other models.
    made = worker.call(job, steps.make, worker.place(job, threads), member, folder, builds)
    if isinstance(made, Build):
        space.remove(is_shared=False)
        receipt = job.receipt().following(latest)
        others = [build for build in receipt.builds if build.place]
        return Report(worker.output.record(replace(receipt, builds=[made, *others])), "unchanged")
    if not made.is_signed:
        worker.sign(made.result.model, job, started)
    if not made.waiting:
        return _compile_all(worker, job, made)
    parts = _dealt([made.result.gears[gear] for gear in made.waiting], context.slots)
    threads = max(1, threads // len(parts))
    verifying = (partial(_verify, draft=made.part(part), threads=threads) for part in parts)
    tasks = [Task(job.bare(), work, answers_for_model=False) for work in verifying]
    return Fork(tasks, Task(job, partial(_finish, draft=made)))


def _dealt(gears: Sequence[GearRow], most: int) -> list[list[int]]:
    """Deal gears into parts of like cost. Each part loads the source once for all of its gears."""
    parts: list[list[GearRow]] = [[] for _ in gears[:most]]
    for gear in sorted(gears, key=_cost, reverse=True):
        min(parts, key=lambda part: sum(map(_cost, part))).append(gear)
    return [sorted(row.gear for row in part) for part in parts]


def _cost(gear: GearRow) -> int:
    return gear.flops or gear.peak_activation_bytes or 1


def _verify(worker: Worker, job: Job, draft: Draft, threads: int) -> Draft:
    return worker.call(job, steps.verify, worker.place(job, threads), draft)


def _finish(
    worker: Worker, job: Job, results: list[Draft | ModelError], draft: Draft
) -> Report | Fork:
    for part in results:
        if isinstance(part, ModelError):
            return worker.fail(job, part, draft.result.model.started or 0)
    finished = worker.call(job, steps.finish, worker.place(job), draft, results)
    return _compile_all(worker, job, finished)


def _compile_all(worker: Worker, job: Job, draft: Draft) -> Report | Fork:
    planned = artifacts.planned(draft, job.settings.backends)
    publish = partial(_publish, draft=replace(draft, artifacts=planned))
    if not planned:
        # Once files have moved, the task that listed them must not be tried again.
        return Fork([], Task(job, publish)) if draft.is_shared else publish(worker, job, [])
    folder, receipt = ModelFolder(worker.output, job.name), job.receipt()
    folder.check_room(receipt.following(worker.latest(job)), draft.build.paths)  # Before hours go.
    worker.call(job, steps.stage_kept, worker.workspace(job), planned)
    tasks = []
    for each in (each for each in planned if not each.is_done):
        work = partial(_compile, artifact=each, draft=artifacts.part_of(draft, each))
        tasks.append(Task(job.bare(), work, answers_for_model=False, backend=each.backend))
    return Fork(tasks, Task(job, publish))


def _compile(worker: Worker, job: Job, artifact: Artifact, draft: Draft) -> Artifact:
    from gearsweep_workers.jobs.backends import BackendRun  # Loads NumPy and ONNX.

    with worker.workspace(job).scratch() as scratch:
        return BackendRun(worker, job, artifact, draft, scratch).done()


def _publish(
    worker: Worker, job: Job, results: list[Artifact | ModelError], draft: Draft
) -> Report | Fork:
    space, latest, row = worker.workspace(job), worker.latest(job), draft.result.model
    staged = space.shared_files if draft.is_shared else str(space.files)
    top = latest.builds[0] if latest and latest.is_recorded and latest.builds else None
    kept = draft.kept_verdicts, sum(bool(each.identity) for each in draft.artifacts)
    draft = artifacts.with_results(draft, results, staged)
    if latest and top and top.started == row.started:  # A try that was lost had got this far.
        receipt = latest
    elif not stores.list_files(staged).keys() >= set(draft.build.paths):  # Or had moved some.
        return Fork([], Task(job, begin))
    else:
        row, files = draft.result.model, write_gears_json(staged, draft.result)
        files = sorted([*files, *draft.build.files], key=lambda file: file.path)
        row.output_bytes = sum(file.size for file in files if file.path != GEARS_JSON)
        row.seconds = sum(stage.seconds for stage in draft.result.stages)
        build = replace(draft.build, files=files).with_rows(published_rows(draft.result))
        receipt = job.receipt().following(latest)
        receipt = replace(receipt, dim_names=row.dim_names) if row.format else receipt
        publish = partial(ModelFolder(worker.output, job.name).publish, receipt, build, staged)
        # A rename is quick and safe anywhere. An upload is neither.
        receipt = worker.call(job, publish) if worker.output.is_remote else publish()
    space.remove(is_shared=draft.is_shared)
    return Report.of(receipt, draft.result.model, *kept)
