"""What a new gear keeps of an earlier one that holds the same graph and the same weights.

Gears are compared by their files, so it does not matter which options or release made them.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path

import xxhash
from onnx import ModelProto
from onnx.external_data_helper import ExternalDataInfo

from gearsweep_workers.contract.drafts import Artifact, Draft
from gearsweep_workers.contract.job import JobContext
from gearsweep_workers.contract.receipts import Build, Identity
from gearsweep_workers.contract.rows import GEARS_JSON, BackendRow, GearRow, ModelResult
from gearsweep_workers.contract.settings import Backend
from gearsweep_workers.files import stores
from gearsweep_workers.files.digests import hash_files
from gearsweep_workers.files.ranges import FileRange
from gearsweep_workers.files.wire import mapped
from gearsweep_workers.jobs.artifacts import is_artifact, is_settled, stage_name
from gearsweep_workers.jobs.output import stored_rows
from gearsweep_workers.jobs.publishing import ModelFolder
from gearsweep_workers.onnx.write import WEIGHTS_FILE

_KEEP_DTYPE = "keep_dtype.txt"
_GEAR_FILE = re.compile(r"(gear_\d+|merged|model)\.[^/]+$")


class _Contents:
    """Hashes a model's files by what they hold, wherever in the weights file that lies."""

    def __init__(self, paths: Sequence[str], local: Callable[[str], Path]) -> None:
        self._paths, self._local = paths, local
        self._weight = cache(FileRange.digest)
        self._digests: dict[str | None, str | None] = {None: None}

    def __getitem__(self, path: str | None) -> str | None:
        if path and path not in self._digests:
            self._digests[path] = self._digest(path) if path in self._paths else None
        return self._digests[path]

    def _digest(self, path: str) -> str:
        file = self._local(path)
        if file.suffix == ".onnx" and WEIGHTS_FILE in self._paths:
            model = ModelProto.FromString(file.read_bytes())
            for tensor in model.graph.initializer:
                if tensor.external_data:
                    at = ExternalDataInfo(tensor)
                    place = FileRange(self._local(at.location), at.offset or 0, at.length or 0)
                    tensor.ClearField("external_data")
                    tensor.raw_data = self._weight(place)
            return xxhash.xxh3_128_hexdigest(model.SerializeToString())
        # A GE gear names a file for each large weight.
        others = [each for each in self._paths if not _GEAR_FILE.match(each)]
        named = [n for n in others if _GEAR_FILE.match(path) and _mentions(file, Path(n).name)]
        return hash_files([file], repr([self[each] for each in sorted(named)]))


def keep_unchanged(
    draft: Draft,
    backends: Sequence[Backend],
    context: JobContext,
    staged: Path,
    folder: ModelFolder,
    builds: Sequence[Build],
    scratch: Path,
) -> None:
    """Give a draft the verdicts and the artifacts that still hold, the latest first."""
    new = _Contents(list(stores.list_files(str(staged))), staged.joinpath)
    for build in builds:
        own = [f for f in build.files if not is_artifact(f.path) and f.path != GEARS_JSON]
        if own and build.rows and folder.intact(replace(build, files=own)):
            earlier = _Earlier(draft, new, build, folder, scratch)
            earlier.give_verdicts()
            for backend in backends:
                earlier.give_artifacts(backend, context.compilers.get(backend.text, set()))
    runs = [backend for backend in backends if backend.run]
    done = [
        row.gear for a in draft.artifacts if a.backend.run for row in a.rows if row.verification
    ]
    draft.to_sample = {gear for gear in draft.to_sample if done.count(gear) < len(runs)}


class _Earlier:
    def __init__(
        self, draft: Draft, new: _Contents, build: Build, folder: ModelFolder, scratch: Path
    ) -> None:
        self._draft, self._new, self._build, self._folder = draft, new, build, folder
        self._root = f"{folder.location}/{build.place}".rstrip("/")
        self._copies = scratch / "earlier" / build.place
        self._rows: ModelResult = stored_rows(build)
        self._old = _Contents([f.path for f in build.files if not is_artifact(f.path)], self._local)
        self._by_ports: dict[str, list[GearRow]] = {}
        for row in filter(lambda row: row.path, self._rows.gears):
            self._by_ports.setdefault(repr(row.inputs), []).append(row)
        self._has_same_source = build.content_hash == draft.build.content_hash

    def give_verdicts(self) -> None:
        draft = self._draft
        for row in draft.good_gears:
            if row.gear not in draft.proofs and (old := self._same_check(row)):
                row.take_verdict(old)
                draft.proofs[row.gear] = proof = self._build.proofs[old.gear]
                draft.data_uses[row.gear] = proof.uses
                draft.kept_verdicts += draft.options.verify

    def give_artifacts(self, backend: Backend, identities: set[Identity]) -> None:
        draft, then = self._draft, self._build.backends.get(backend.name)
        if not (then and then.compiler in {each.compiler for each in identities}):
            return
        reads = {
            "{source}": self._has_same_source,
            "{keep_dtype}": self._new[_KEEP_DTYPE] == self._old[_KEEP_DTYPE],
        }
        if not all(is_same or name not in backend.text for name, is_same in reads.items()):
            return
        taken = {each.gear for each in draft.artifacts if each.backend == backend}
        pairs = [(row, old) for row in draft.good_gears if (old := self._same_gear(row))]
        groups: dict[int | None, list[tuple[GearRow, GearRow]]] = {}
        if backend.per == "gear":
            groups = {row.gear: [(row, old)] for row, old in pairs}
        elif self._is_same_model(pairs):
            groups = {None: pairs}
        is_run_alike = then in identities and self._build.tolerance == draft.build.tolerance
        for gear, served in groups.items():
            artifact = Artifact(backend, gear, [], then)
            if gear not in taken and self._has_filled(artifact, served, is_run_alike):
                draft.artifacts.append(artifact)

    def _has_filled(
        self, artifact: Artifact, served: list[tuple[GearRow, GearRow]], is_run_alike: bool
    ) -> bool:
        """Describe the earlier artifact under the gear's new number, if it can stand for that."""
        name, first = artifact.backend.name, served[0][1]
        rows = {row.gear: row for row in self._rows.backends if row.backend == name}
        place = rows[first.gear].path if first.gear in rows else None
        files = [f for f in self._build.files if f.path.startswith((f"{place}/", f"{place}.log"))]
        if not (place and self._folder.intact(replace(self._build, files=files))):
            return False
        then, now = f"gear_{first.gear}", f"gear_{served[0][0].gear}"
        inside = (self._local(f.path) for f in files if f.path != f"{place}.log" and f.size)
        if then != now and any(_mentions(file, then) for file in inside):
            return False  # Its files can get new names, but not new contents.
        for file in files:
            path = artifact.place + re.sub(rf"{then}(?!\d)", now, file.path.removeprefix(place))
            artifact.files.append(replace(file, path=path, version=""))
            artifact.kept_from[path] = f"{self._root}/{file.path}"
        owner = self._rows.model if artifact.gear is None else first
        artifact.status, artifact.seconds = owner.compile_status, owner.compile_seconds
        artifact.log = owner.compile_log

        timed = {(stage_name("compile", name), None if artifact.gear is None else first.gear)}
        for row, old in served:
            stands = is_run_alike and (not artifact.backend.run or self._same_check(row))
            if stands and is_settled(rows[old.gear]):
                artifact.rows.append(replace(rows[old.gear], gear=row.gear, path=artifact.place))
                timed.add((stage_name("run", name), old.gear))
            else:
                artifact.rows.append(BackendRow(model=row.model, gear=row.gear, backend=name))
        numbers = {None: None} | {old.gear: row.gear for row, old in served}
        stages = (row for row in self._rows.stages if (row.stage, row.gear) in timed)
        artifact.stages = [replace(row, gear=numbers[row.gear]) for row in stages]
        return True

    def _is_same_model(self, pairs: list[tuple[GearRow, GearRow]]) -> bool:
        now, then = self._draft.result, self._rows
        in_place = sum(row.gear == old.gear for row, old in pairs)
        has_same_merge = self._new[now.model.merged_path] == self._old[then.model.merged_path]
        return has_same_merge and in_place == len(now.gears) == len(then.gears)

    def _same_gear(self, row: GearRow) -> GearRow | None:
        """Gears with the same ports may differ in their pins."""
        alike = self._by_ports.get(repr(row.inputs), ())
        return next((old for old in alike if self._old[old.path] == self._new[row.path]), None)

    def _same_check(self, row: GearRow) -> GearRow | None:
        """Return the same gear, if it was held to the same source in the same way."""
        build, new = self._build, self._draft.build
        is_alike = self._has_same_source and (build.data, build.verifier) == (
            new.data,
            new.verifier,
        )
        old = self._same_gear(row) if is_alike else None
        old = old if old and self._old[old.tail_path] == self._new[row.tail_path] else None
        proof = build.proofs.get(old.gear) if old else None
        return old if proof and proof.basis == self._draft.bases.get(row.gear) else None

    def _local(self, path: str) -> Path:
        if not stores.is_remote(self._root):
            return Path(self._root, path)
        if not (self._copies / path).exists():
            stores.download(f"{self._root}/{path}", self._copies / path)
        return self._copies / path


def _mentions(file: Path, name: str) -> bool:
    if not file.stat().st_size:
        return False
    with mapped(file) as content:
        return bool(re.search(re.escape(name.encode()) + rb"(?!\d)", content))
