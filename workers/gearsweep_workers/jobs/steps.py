"""The steps of a model's tasks that touch its bytes, and so run in a sandbox."""

from __future__ import annotations

import gc
import shutil
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from gearsweep_workers.contract.drafts import Artifact, Draft
from gearsweep_workers.contract.errors import ErrorKind, ModelError, PassFailed
from gearsweep_workers.contract.faults import Crashed
from gearsweep_workers.contract.job import Job, JobContext
from gearsweep_workers.contract.receipts import Build, OutputFile
from gearsweep_workers.contract.rows import GEARS_JSON, NEEDS_FLOAT32, ModelResult, ModelRow
from gearsweep_workers.contract.versions import verifier_version
from gearsweep_workers.files import stores
from gearsweep_workers.files.members import Member
from gearsweep_workers.jobs import artifacts, fetching, machine
from gearsweep_workers.jobs.output import stored_rows
from gearsweep_workers.jobs.publishing import ModelFolder, staged_files
from gearsweep_workers.jobs.sandbox import WORKER_ENV, Sandbox
from gearsweep_workers.jobs.workspace import FILES, RECORDS, Workspace

if TYPE_CHECKING:
    from gearsweep_workers.convert.open_model import OpenModel

_PASSING_FAULTS = (ErrorKind.OUT_OF_MEMORY, ErrorKind.CRASH)
_pass_sandboxes: dict[str, Sandbox] = {}


class Place(NamedTuple):
    """Which model a step is for, and where it is done."""

    job: Job
    context: JobContext
    worker: str
    space: Workspace


def make(at: Place, member: Member, folder: ModelFolder, builds: Sequence[Build]) -> Draft | Build:
    """Return the build at the top of a model's folder if it stands, and else a draft of one."""
    from gearsweep_workers.convert import checking, making

    (job, context, _, space), deadline = at, time.monotonic() + at.context.patience
    settings, asked = job.settings, context.asked(job.settings)
    takes_samples = any(backend.run for backend in settings.backends)

    def is_done(build: Build) -> bool:
        return build.is_compiled and context.has_backends(build, settings)

    alike = sorted((b for b in builds if b.key == asked.key), key=is_done, reverse=True)
    if old := next(filter(None, map(folder.intact, fetching.made_of(job, member, alike))), None):
        if is_done(old) and not old.place:
            return old
        if is_done(old) or not takes_samples:
            return replace(_restaged(at, old, folder, builds), is_signed=is_done(old))

    draft = Draft(ModelResult(ModelRow(model=job.name)), settings.options)
    # Hashed before it is read, lest a change go unseen.
    data = fetching.hashed_data(settings.options.data)
    with _opened(at, member, draft) as model:
        making.make(model, takes_samples=takes_samples)
        row, sides = draft.result.model, model.side_files
        row.content_hash = fetching.content_hash(fetching.own_hash(member), sides)
        row.source_bytes = sum(p.stat().st_size for p in {member.path, *sides.used.values()})
        verifier = verifier_version(draft.options)
        build = replace(asked, content_hash=row.content_hash, data=data, verifier=verifier)
        draft.build = fetching.with_stamps(build, sides, job)
        draft.stamps = {f"{sides.home}/{name}": each for name, each in sides.stamps.items()}
        draft.stamps[job.source] = member.stamp
        _keep(at, draft, folder, builds)
        checking.verify(model, deadline)
        if draft.waiting:
            model.records.store()
        else:
            _finish(model)
    return _shared(space, draft) if draft.waiting or settings.backends else draft


def verify(at: Place, draft: Draft) -> Draft:
    from gearsweep_workers.convert import checking

    at.space.pull(FILES, RECORDS)
    with _opened(at, bring(at, draft), draft) as model:
        checking.verify(model)
    at.space.push(*(f"{RECORDS}/gear_{row.gear}.sample" for row in draft.result.gears))
    return draft


def finish(at: Place, draft: Draft, parts: Sequence[Draft]) -> Draft:
    for part in parts:
        draft.take_in(part)
    at.space.pull(FILES, RECORDS)
    with _opened(at, bring(at, draft), draft) as model:
        _finish(model)
    at.space.push(f"{FILES}/{NEEDS_FLOAT32}")
    return replace(draft, waiting=[])


def bring(at: Place, draft: Draft) -> Member:
    with at.space.fetching():
        return fetching.bring(at.job, at.space.folder, draft.build.side_files)


@contextmanager
def _opened(at: Place, member: Member, draft: Draft) -> Iterator[OpenModel]:
    """A graph is a great many small objects and no cycles, which the collector scans in vain."""
    from gearsweep_workers.convert.open_model import OpenModel, Site

    (job, context, worker, space), row = at, draft.result.model
    apart = partial(_pass_sandbox(context).call, memory=job.settings.memory)
    machine.reset_peak_memory()
    gc.disable()
    try:
        with space.scratch() as scratch:
            tools = worker, context.threads, apart, context.pass_folders, job.settings.memory
            yield OpenModel(member, Site(space.files, space.records, scratch, *tools), draft)
    finally:
        gc.enable()
    row.peak_memory_bytes = max(row.peak_memory_bytes or 0, machine.peak_memory_bytes())


def _finish(model: OpenModel) -> None:
    from gearsweep_workers.convert import checking

    checking.finish(model)
    draft, rows = model.draft, model.draft.result
    for location, stamp in draft.stamps.items():
        # One task's own download cannot change, but two nodes' downloads can differ.
        may_differ = draft.is_shared or not stores.is_remote(location)
        if may_differ and stamp and stores.stamp(location) != stamp:
            raise Crashed("its files changed while it was being converted: run again")
    may_pass = any(each.error_kind in _PASSING_FAULTS for each in (rows.model, *rows.gears))
    key, files = "" if may_pass else draft.build.key, staged_files(model.site.folder)
    draft.build = replace(draft.build, key=key, files=files, proofs=draft.proofs)


def _restaged(at: Place, old: Build, folder: ModelFolder, builds: Sequence[Build]) -> Draft:
    """Take up gears that stand, to give them other artifacts or their old place."""
    asked = at.context.asked(at.job.settings)
    files = [f for f in old.files if not artifacts.is_artifact(f.path) and f.path != GEARS_JSON]
    folder.restage(old, files, at.space.files)
    build = replace(old, place="", files=files, backends=asked.backends, tolerance=asked.tolerance)
    draft = Draft(artifacts.without_results(stored_rows(old)), at.job.settings.options, build=build)
    draft.bases = {gear: proof.basis for gear, proof in old.proofs.items()}
    _keep(at, draft, folder, [old, *(each for each in builds if each.place != old.place)])
    return _shared(at.space, draft)


def _keep(at: Place, draft: Draft, folder: ModelFolder, builds: Sequence[Build]) -> None:
    if any(build.files for build in builds):
        from gearsweep_workers.jobs.keeping import keep_unchanged

        with at.space.scratch() as scratch:
            backends, staged = at.job.settings.backends, at.space.files
            keep_unchanged(draft, backends, at.context, staged, folder, builds, scratch)


def _shared(space: Workspace, draft: Draft) -> Draft:
    space.push(FILES, RECORDS)
    return replace(draft, is_shared=True)


def stage_kept(space: Workspace, planned: Sequence[Artifact]) -> None:
    for artifact in (each for each in planned if each.is_done):
        for path, location in artifact.kept_from.items():
            stores.remove(staged := f"{space.shared_files}/{path}")  # Of an earlier try.
            stores.duplicate(location, staged)


def stage_artifact(space: Workspace, made: Path, place: str) -> list[OutputFile]:
    files, staged = staged_files(made), space.shared_files
    stores.remove_tree(f"{staged}/{place}")  # What a lost try had left.
    whole = [str(each.relative_to(made)) for each in (made / place).parent.iterdir()]
    for path in [file.path for file in files] if stores.is_remote(staged) else whole:
        stores.move(made / path, f"{staged}/{path}")
    return files


def copy_all(sources: Mapping[Path, str]) -> None:
    for target, location in sources.items():
        stores.download(location, target)
        if not stores.is_remote(location):
            shutil.copymode(location, target)


def check_passes(context: JobContext) -> None:
    for name in context.passes:
        try:
            _pass_sandbox(context).call(_import_pass, name, context.pass_folders)
        except ModelError as error:
            raise PassFailed(f"the pass {name}: {error}") from None


def close_pass_sandbox() -> None:
    while _pass_sandboxes:
        _pass_sandboxes.popitem()[1].close()


def _pass_sandbox(context: JobContext) -> Sandbox:
    """Users' passes get a process of their own, which stays warm until their code changes."""
    if (code := repr(context.versions)) not in _pass_sandboxes:
        close_pass_sandbox()
        _pass_sandboxes[code] = Sandbox([], WORKER_ENV)
    return _pass_sandboxes[code]


def _import_pass(name: str, folders: list[str]) -> None:
    from gearsweep_workers.passes.user.call import find

    find(name, folders)
