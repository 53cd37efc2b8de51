"""A model's artifacts as rows: which it needs, and what they come to in its tables."""

from collections.abc import Iterable, Sequence
from copy import copy
from dataclasses import replace

from gearsweep_workers.contract.drafts import ARTIFACT_PLACES, Artifact, Draft
from gearsweep_workers.contract.errors import ErrorKind, ModelError
from gearsweep_workers.contract.receipts import UNKNOWN_COMPILER
from gearsweep_workers.contract.rows import BackendRow, ModelResult, Outcome, Status, Verdict
from gearsweep_workers.contract.settings import Backend, Compiler
from gearsweep_workers.convert.requirements import off_the_npu
from gearsweep_workers.files import stores

WRONG = "wrong/"
"""Before its place, for an artifact that gave wrong outputs and is kept only to be examined."""
_REQUIRE = "require"
"""The stage at which `--require npu` fails a gear, whose artifacts are still good."""


def stage_name(step: str, backend: str) -> str:
    return step if backend == Compiler.name else f"{step}:{backend}"


def is_settled(row: BackendRow) -> bool:
    """A failure may have a cause that we cannot see, such as a licence, so it gets another try."""
    return row.status == Status.OK and bool(row.path)


def planned(draft: Draft, backends: Sequence[Backend]) -> list[Artifact]:
    """Return an artifact for each good gear and back end: the one that was kept, or a new one."""
    model, gears = draft.result.model, [row.gear for row in draft.good_gears]
    kept = {(each.backend.name, each.gear): each for each in draft.artifacts}

    def artifact(backend: Backend, gear: int | None, served: list[int]) -> Artifact:
        rows = [BackendRow(model=model.model, gear=each, backend=backend.name) for each in served]
        return kept.get((backend.name, gear)) or Artifact(backend, gear, rows)

    whole = [each for each in backends if each.per == "model" and model.status == Status.OK]
    return [artifact(each, None, gears) for each in whole if gears] + [
        artifact(each, gear, [gear]) for gear in gears for each in backends if each.per == "gear"
    ]


def part_of(draft: Draft, artifact: Artifact) -> Draft:
    """Return as much of a draft as it takes to make one artifact."""
    needs_all = artifact.gear is None or "{folder}" in artifact.backend.text
    gears = [row for row in draft.good_gears if needs_all or row.gear == artifact.gear]
    others = {path for row in draft.good_gears for path in (row.path, row.tail_path)}
    others -= {path for row in gears for path in (row.path, row.tail_path)}
    build = replace(draft.build, files=[f for f in draft.build.files if f.path not in others])
    return Draft(ModelResult(draft.result.model, gears), draft.options, build=build)


def with_results(draft: Draft, results: Iterable[Artifact | ModelError], staged: str) -> Draft:
    """Return a draft whose rows and files are its artifacts' too. A failure is its gear's."""
    model, gears = copy(draft.result.model), list(map(copy, draft.result.gears))
    made, results = [], iter(results)
    for artifact in draft.artifacts:
        done = artifact if artifact.is_done else next(results)
        made.append(_lost(artifact, done, staged) if isinstance(done, ModelError) else done)
    for each in made:
        if isinstance(each.backend, Compiler):
            _describe(model if each.gear is None else gears[each.gear], each)
    order = {name: at for at, name in enumerate(draft.build.backends)}
    rows = [row for each in made for row in each.rows]
    rows.sort(key=lambda row: (row.gear, order[row.backend]))
    whole = {each.backend.name for each in made if each.gear is None}
    for row in rows:
        if row.error_kind and row.error:
            is_models = row.backend in whole and row.error_stage == "compile"
            if gears[row.gear].status == Status.OK and not is_models:
                gears[row.gear].fail(row.error_kind, row.error, row.error_stage)
            if model.status == Status.OK:
                which = "" if is_models else f"gear {row.gear}: "
                model.fail(row.error_kind, which + row.error, row.error_stage)
    for gear in gears if "npu" in draft.options.require else ():
        why = off_the_npu([row for row in rows if row.gear == gear.gear])
        if why and gear.status == Status.OK:
            gear.fail(ErrorKind.UNMET, f"`npu` is required, but {why}", _REQUIRE)
            if model.status == Status.OK:
                model.fail(ErrorKind.UNMET, f"gear {gear.gear}: {gear.error}", _REQUIRE)

    timed = sorted((row for a in made for row in a.stages), key=lambda r: (r.gear or 0, r.stage))
    result = ModelResult(model, gears, draft.result.stages + timed, draft.result.ops, rows)
    backends = dict(draft.build.backends)
    for name in backends:
        if used := {each.identity for each in made if each.backend.name == name and each.identity}:
            backends[name] = used.pop() if len(used) == 1 else UNKNOWN_COMPILER
    files = draft.build.files + [file for each in made for file in each.files]
    is_compiled = all(map(is_settled, rows))
    build = replace(draft.build, files=files, backends=backends, is_compiled=is_compiled)
    return replace(draft, result=result, build=build)


def without_results(result: ModelResult) -> ModelResult:
    """Undo `with_results` on the rows of an earlier build."""
    stages = {stage_name(step, r.backend) for r in result.backends for step in ("compile", "run")}
    for outcome in (result.model, *result.gears):
        _describe(outcome, None)
        if outcome.error_stage in (*stages, _REQUIRE):
            outcome.status = Status.OK
            outcome.error_kind = outcome.error = outcome.error_stage = None
    return replace(result, stages=[r for r in result.stages if r.stage not in stages], backends=[])


def is_artifact(path: str) -> bool:
    return path.startswith((*ARTIFACT_PLACES, WRONG))


def fail(rows: Iterable[BackendRow], step: str, error: ModelError) -> None:
    for row in rows:
        stage = stage_name(step, row.backend)
        row.fail(error.kind, f"{stage}: {error}", stage)
        row.verification = row.verification or Verdict.SKIPPED


def unstage(artifact: Artifact, staged: str) -> None:
    """Remove whatever a lost try has left."""
    for place in (artifact.place, WRONG + artifact.place):
        stores.remove_tree(f"{staged}/{place}")
        stores.remove(f"{staged}/{place}.log")


def _lost(artifact: Artifact, error: ModelError, staged: str) -> Artifact:
    unstage(artifact, staged)
    fail(rows := [replace(row, path=None) for row in artifact.rows], "compile", error)
    return Artifact(artifact.backend, artifact.gear, rows)


def _describe(owner: Outcome, artifact: Artifact | None) -> None:
    ending = (artifact.status, artifact.seconds, artifact.log) if artifact else (None,) * 3
    owner.compile_status, owner.compile_seconds, owner.compile_log = ending
    owner.compile_path, owner.compile_bytes = artifact.rows[0].path if artifact else None, None
    if artifact and owner.compile_path:
        inside = (f.size for f in artifact.files if f.path.startswith(f"{artifact.place}/"))
        owner.compile_bytes = sum(inside)
