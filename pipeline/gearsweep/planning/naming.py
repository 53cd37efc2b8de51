"""The files that were found, and their names, on which outputs, resume and `diff` rely.

A name is a path from some folder.
"""

import posixpath
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from gearsweep.common.errors import UsageError
from gearsweep.planning.entries import Entry
from gearsweep_workers.contract.settings import Layer
from gearsweep_workers.files.names import readable
from gearsweep_workers.files.stores import FileStat


@dataclass(slots=True)
class Found:
    source: str
    size: int
    stamp: str
    name: str = ""
    side_bytes: int = 0
    """A guess at the size of its external data."""
    members: frozenset[str] = frozenset()
    """The models of an archive that were asked for by name, if not all were."""
    layers: tuple[Layer, ...] = ()
    """What manifests say of it."""
    test_data: tuple[tuple[str, FileStat], ...] = ()
    """The files of the `test_data_set_*` folders beside it, if it is its folder's only model."""


def name_files(files: Sequence[Found], roots: Sequence[str]) -> None:
    """Name files from the common parent of their sources.

    A file that a manifest lists outside that folder starts further up, and moves no other name.
    """
    common = posixpath.commonpath(map(_as_path, roots)).rstrip("/")
    for file in files:
        path = _as_path(file.source)
        is_inside = path.startswith(f"{common}/")
        root = common if is_inside else posixpath.commonpath([common, path]).rstrip("/")
        file.name = path[len(root) + 1 :]
        if {"", ".", ".."}.intersection(file.name.split("/")):
            raise UsageError(f"{file.source} has a part that no folder can be named: rename it")
    outsiders_last = sorted(files, key=lambda f: not _as_path(f.source).startswith(f"{common}/"))
    for name, file in _distinct((file.name, file) for file in outsiders_last).items():
        file.name = name


def keep_names(files: Sequence[Found], entries: Iterable[Entry]) -> dict[str, Found]:
    """Return files by the names that a folder has for them, or else would give their neighbours."""
    known = {_as_path(entry.source): entry.job for entry in entries}
    roots = {path.removesuffix(f"/{name}") for path, name in known.items()}
    old, new = [], []
    for file in files:
        path = _as_path(file.source)
        if path in known:
            old.append((known[path], file))
        else:
            root = next((folder for folder in parents(path) if folder in roots), None)
            new.append((file.name if root is None else path[len(root) + 1 :], file))
    return _distinct([*old, *new])


def parents(path: str) -> Iterator[str]:
    while "/" in path:
        path = path.rpartition("/")[0]
        yield path


def _distinct(named: Iterable[tuple[str, Found]]) -> dict[str, Found]:
    """Lengthen a name that an earlier file has taken, by the folders above it."""
    taken: dict[str, Found] = {}
    for name, file in named:
        while other := taken.get(name):
            above = _as_path(file.source).removesuffix(f"/{name}").rpartition("/")[2]
            if not above:
                raise UsageError(f"{file.source} and {other.source} get one name: sweep them apart")
            name = f"{above}/{name}"
        taken[name] = file
    return taken


def _as_path(location: str) -> str:
    """`s3://a/b` counts as `/s3/a/b`."""
    return readable("/" + location.replace("://", "/", 1).lstrip("/"))
