"""Makes one artifact: compiles a gear, or takes what was kept, and then runs the result."""

import os
import shutil
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from copy import deepcopy
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, TypeVar

from gearsweep_workers.contract.drafts import Artifact, Draft
from gearsweep_workers.contract.errors import Mismatch
from gearsweep_workers.contract.faults import Crowded, Lost, as_model_error
from gearsweep_workers.contract.job import Job
from gearsweep_workers.contract.rows import BackendRow, GearRow, StageRow, Status, Verdict
from gearsweep_workers.contract.settings import Compiler
from gearsweep_workers.convert.gears_json import write_gears_json
from gearsweep_workers.jobs import artifact_steps, artifacts, compiler, steps
from gearsweep_workers.jobs.artifact_steps import Judgement
from gearsweep_workers.jobs.worker import Worker
from gearsweep_workers.jobs.workspace import FILES, RECORDS

T = TypeVar("T")

_GRACE_SECONDS = 30
"""How long past a command's own timeout the process that waits for it may take."""


class BackendRun:
    """It works in a scratch folder, and a user's command gets copies, which it may ruin."""

    def __init__(
        self, worker: Worker, job: Job, artifact: Artifact, draft: Draft, scratch: Path
    ) -> None:
        self._worker, self._job, self._draft, self._scratch = worker, job, draft, scratch
        self._artifact = deepcopy(artifact)  # A further try starts from the same.
        self._space = worker.workspace(job)
        self._gears = {row.gear: row for row in draft.result.gears}
        self._out = scratch / "artifact" / artifact.place
        is_users = isinstance(artifact.backend, Compiler)
        self._folder = scratch / "gears" if is_users else self._space.files

    def done(self) -> Artifact:
        artifact, rows, out = self._artifact, self._artifact.rows, self._out
        self._fetch()
        is_kept = bool(artifact.identity)
        with suppress(compiler.Missing):  # It has gone since the sweep began, as its rows will say.
            artifact.identity = compiler.identify(artifact.backend, self._worker.environment)
        if is_kept:
            self._read_placement()
        else:
            with self._step("compile", rows, artifact.gear):
                self._compile()
                self._read_placement()
        is_made = rows[0].status == Status.OK
        for row in rows:
            row.version = artifact.identity and artifact.identity.version
            if is_made and not row.verification:
                self._check(row)
        # Neither half an artifact nor a wrong one may pass for a good one.
        made, place = self._scratch / "artifact", artifact.place
        if not is_made:
            shutil.rmtree(out)
        elif wrong := [row for row in rows if row.verification == Verdict.MISMATCH]:
            place = artifacts.WRONG + place
            os.renames(out, made / place)
            with suppress(FileNotFoundError):
                os.renames(f"{out}.log", f"{made / place}.log")
            for row in wrong:
                row.error = f"{row.error}; the artifact is in {place} in the model's folder"
        for row in rows:
            row.path = place if out.exists() else None
        self._call(artifacts.unstage, artifact, f"{self._space.location}/{FILES}")
        artifact.files = self._call(steps.stage_artifact, self._space, made, place)
        return artifact

    def _fetch(self) -> None:
        paths, space = self._draft.build.paths, self._space
        vectors = (f"{RECORDS}/gear_{row.gear}.sample" for row in self._artifact.rows)
        self._call(space.pull, *vectors, *(f"{FILES}/{path}" for path in paths))
        copies = {self._scratch / "artifact" / p: at for p, at in self._artifact.kept_from.items()}
        if self._folder != space.files:
            copies |= {self._folder / path: str(space.files / path) for path in paths}
            write_gears_json(str(self._folder), self._draft.result)
        self._call(steps.copy_all, copies)
        self._out.mkdir(parents=True, exist_ok=True)

    def _compile(self) -> None:
        artifact, backend = self._artifact, self._artifact.backend
        gear = None if artifact.gear is None else self._gears[artifact.gear]
        if isinstance(backend, Compiler):
            command = self._filled(backend.command, gear)
            ending = self._command(backend, compiler.compile, command, self._folder)
            artifact.status, artifact.seconds, artifact.log, error = ending
            if error:
                raise error
        elif gear:
            path = self._folder / str(gear.path)
            self._call(artifact_steps.compile_built_in, backend.name, path, self._out)

    def _read_placement(self) -> None:
        nodes = self._call(artifact_steps.cpu_nodes, self._artifact.backend, self._out)
        for row in self._artifact.rows:
            row.cpu_nodes = nodes

    def _check(self, row: BackendRow) -> None:
        backend, gear = self._artifact.backend, self._gears[row.gear]
        vector, obstacle = self._space.records / f"gear_{row.gear}.sample", gear.verification_reason
        if not backend.run:
            obstacle = "[compile] has no `run`"
        elif vector.exists():
            obstacle = self._call(artifact_steps.obstacle, vector)
        if obstacle:
            row.verification, row.verification_reason = Verdict.SKIPPED, obstacle
            return
        with self._step("run", [row], row.gear):
            if isinstance(backend, Compiler):
                found = self._run_command(backend, row, vector)
            else:
                found = self._call(
                    artifact_steps.run_built_in, backend.name, gear, self._out, vector
                )
            row.verification, row.verification_reason = found.verdict, found.reason
            row.max_error, row.metrics = found.max_error, found.metrics
            row.latency_seconds = found.latency_seconds or row.latency_seconds
            if row.verification == Verdict.MISMATCH:
                raise Mismatch(str(row.verification_reason))

    def _run_command(self, backend: Compiler, row: BackendRow, vector: Path) -> Judgement:
        with TemporaryDirectory(dir=self._scratch) as folder:
            files = compiler.RunFiles.within(Path(folder))
            self._call(artifact_steps.write_inputs, files, vector)
            command = self._filled(backend.run, self._gears[row.gear], **files._asdict())
            ending = self._command(backend, compiler.run, command, row.gear)
            row.log = ending.log
            if ending.error:
                raise ending.error
            row.latency_seconds = ending.seconds
            return self._call(artifact_steps.read_results, files, vector)

    def _command(
        self, backend: Compiler, step: Callable[..., compiler.Ending], *arguments: Any
    ) -> compiler.Ending:
        where = self._out, self._worker.environment, backend.timeout
        limit = backend.timeout + _GRACE_SECONDS
        return self._worker.caller.call(step, *arguments, *where, timeout=limit)

    def _filled(self, command: Sequence[str], gear: GearRow | None, **files: Path) -> list[str]:
        paths = {"out": self._out, **files}
        if "source" in compiler.placeholders_in(command):
            paths["source"] = self._call(
                steps.bring, self._worker.place(self._job), self._draft
            ).path
        model = self._draft.result.model if self._artifact.gear is None else None
        return compiler.filled(command, self._folder, paths, model, [*self._gears.values()], gear)

    def _call(self, step: Callable[..., T], *arguments: Any) -> T:
        return self._worker.call(self._job, step, *arguments)

    @contextmanager
    def _step(self, step: str, rows: Sequence[BackendRow], gear: int | None) -> Iterator[None]:
        """Time a step. What goes wrong in it fails only these rows, unless the machine did it."""
        start = time.time()
        try:
            yield
        except Exception as raised:
            if isinstance(error := as_model_error(raised), Crowded | Lost):
                raise
            artifacts.fail(rows, step, error)
        name = artifacts.stage_name(step, rows[0].backend)
        timed = StageRow(model=rows[0].model, gear=gear, stage=name, worker=self._worker.name)
        timed.started, timed.seconds = start, time.time() - start
        self._artifact.stages.append(timed)
