"""Bringing a model's files to this node, and telling whether they are the ones of a build."""

import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from gearsweep_workers.contract.errors import BadInput
from gearsweep_workers.contract.faults import DownloadFailed, Unreachable, is_disk_full
from gearsweep_workers.contract.job import Job, ModelInfo, Unpacked
from gearsweep_workers.contract.receipts import Build
from gearsweep_workers.files import stores
from gearsweep_workers.files.data_files import fetch_data, hash_data
from gearsweep_workers.files.digests import hash_files
from gearsweep_workers.files.members import Contents, Member
from gearsweep_workers.files.names import is_packed, readable
from gearsweep_workers.files.side_files import SideFiles
from gearsweep_workers.jobs.workspace import Workspace
from gearsweep_workers.request.names import dim_names
from gearsweep_workers.sources.opening import open_source


def fetch(name: str, source: str, scratch: Path, threads: int = 1) -> Contents:
    """Bring a file to this machine, unpack it, and return the models in it."""
    path = _local(source, scratch)
    if not is_packed(name):
        return {name: Member(name, path, source)}
    from gearsweep_workers.files import archives

    return archives.unpack(name, path, source, scratch, threads)


def unpack(job: Job, space: Workspace, threads: int) -> dict[str, Unpacked | BadInput]:
    """Put a packed file's models where a task on any node can take each for a file of its own."""

    def described(member: Member) -> Unpacked:
        path = member.path.relative_to(space.folder)
        sets = (file for folder in member.test_data for file in sorted(folder.glob("*.pb")))
        test_data = tuple(f"{space.location}/{file.relative_to(space.folder)}" for file in sets)
        side_bytes = job.side_bytes if member.origin else beside[path.parent]
        return Unpacked(f"{space.location}/{path}", files[str(path)].size, side_bytes, test_data)

    contents = fetch(job.name, job.source, space.folder, threads)
    stores.remove_tree(str(space.folder / "fetched"))
    files, beside = stores.list_files(str(space.folder)), defaultdict[Path, int](int)
    models = {each.path for each in contents.values() if isinstance(each, Member)}
    for name, stat in files.items():
        beside[Path(name).parent] += 0 if space.folder / name in models else stat.size
    found = {n: described(x) if isinstance(x, Member) else x for n, x in contents.items()}
    space.push("", keeps_copy=False)
    return found


def bring(job: Job, scratch: Path, side_files: Iterable[str] = ()) -> Member:
    """Bring a plain model here, unless an earlier task has. Other side files come when named."""
    samples = fetch_data(job.test_data, stores.parent(job.source), scratch / "test_data")
    with _reaching(job.source):
        stamp = stores.stamp(job.source)
    member = Member(job.name, _local(job.source, scratch), job.home or job.source, samples, stamp)
    for name in side_files:
        with suppress(BadInput):
            member.side_files().locate(name)
    return member


def _local(source: str, scratch: Path) -> Path:
    path = Path(source)
    if stores.is_remote(source) or readable(source) != source:  # ONNX Runtime needs UTF-8 paths.
        path = scratch / "fetched" / readable(path.name)
        if not path.exists():
            with _reaching(source):
                stores.download(source, path)
    elif not path.is_file():
        raise Unreachable(f"there is no file at {source}, or it is a broken link")
    elif not os.access(path, os.R_OK):
        raise Unreachable(f"there is no permission to read {source}")
    return path


@contextmanager
def _reaching(source: str) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError:
        raise Unreachable(f"there is no file at {source}") from None
    except OSError as error:
        if is_disk_full(error):
            raise
        raise DownloadFailed(f"{source} could not be fetched: {error}") from None


def model_info(member: Member) -> ModelInfo:
    side_files, names = member.side_files(), None
    with suppress(Exception):
        model = open_source(member.path, side_files).model
        names = dim_names({name: model.type(name) for name in model.graph.inputs})
    return ModelInfo(member.name, content_hash(own_hash(member), side_files), names)


def made_of(job: Job, member: Member, builds: Sequence[Build]) -> Iterator[Build]:
    """Yield the builds that were made of this very model and data."""
    own = own_hash(member) if builds else ""
    for build in builds:
        side_files = member.side_files()
        for name in build.side_files:
            with suppress(BadInput):
                side_files.locate(name)
        has_same_data = not build.data or hashed_data(build.data[0]) == build.data
        if content_hash(own, side_files) == build.content_hash and has_same_data:
            yield with_stamps(build, side_files, job)


def hashed_data(data: str | None) -> tuple[str, str] | None:
    return (data, hash_data(data)) if data else None


def with_stamps(build: Build, side_files: SideFiles, job: Job) -> Build:
    stamps = {name: stamp if job.home else None for name, stamp in side_files.stamps.items()}
    return replace(build, side_files=stamps)


def content_hash(own: str, side_files: SideFiles) -> str:
    used = sorted(set(side_files.used.values()))
    return hash_files(used, own) if used else own


def own_hash(member: Member) -> str:
    test_files = sorted(path for folder in member.test_data for path in folder.glob("*.pb"))
    return hash_files([member.path, *test_files])
