"""From the sources that a user names to the files that a sweep takes, each under its own name."""

import glob
import os
import re
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

from gearsweep.common.errors import UsageError
from gearsweep.common.locations import PathLike, locate, path_text
from gearsweep.planning.config import blaming
from gearsweep.planning.manifests import is_manifest, read_manifest
from gearsweep.planning.naming import Found, name_files
from gearsweep_workers.contract.settings import glob_start
from gearsweep_workers.files import stores
from gearsweep_workers.files.data_files import TEST_SET, TEST_TENSOR
from gearsweep_workers.files.formats import HEAD_BYTES, is_model
from gearsweep_workers.files.names import is_archive, is_hidden, is_packed
from gearsweep_workers.files.names import without_compression as unpacked_name
from gearsweep_workers.files.stores import FileStat
from gearsweep_workers.jobs.output import MODELS, STATE

_NO_FILE = FileStat(0, stores.MISSING)


def discover(sources: Sequence[PathLike], output: str | None) -> list[Found]:
    """Return the files that may hold models, in the order of their names."""
    if not sources or not all(map(path_text, sources)):
        raise UsageError("name at least one model, folder, glob, archive or manifest")
    found: dict[str, Found] = {}
    roots = []
    for source in sources:
        location = locate(source)
        try:
            root, files = _expand(location, output, alone=len(sources) == 1)
            if root != location:  # A folder's listing has shown its test data already.
                _look_for_test_data(files, output)
        except (OSError, ImportError, ValueError) as error:
            if isinstance(error, UsageError):
                raise
            raise UsageError(f"cannot read {location}: {error}") from None
        roots.append(root)
        for file in files:
            if (first := found.setdefault(file.source, file)) is not file:
                first.layers += file.layers
                first.members = first.members and file.members and first.members | file.members
    if not found:
        raise UsageError(f"there are no models in {', '.join(map(str, sources))}")
    name_files(list(found.values()), roots)
    for file in found.values():  # So that the ledger's entries can share them.
        file.name, file.source = sys.intern(file.name), sys.intern(file.source)
    return sorted(found.values(), key=lambda file: file.name)


def _expand(location: str, output: str | None, alone: bool) -> tuple[str, list[Found]]:
    """Return the folder that names are relative to, and the files."""
    if output and f"{_real(location)}/".startswith(f"{_real(output)}/{MODELS}/"):
        raise UsageError(f"{location} is where the outputs would go: choose another --out")
    if stat := stores.stat(location):
        if is_manifest(location):
            return stores.parent(location), _listed_in(location)
        # Named alone, a file always gets a row, which says why it is no model.
        files = (
            [Found(location, stat.size, stat.stamp)] if alone else _models_among({location: stat})
        )
        return stores.parent(location), files
    if files_below := _below(location, output):
        return location, _with_test_data(_models_among(files_below), files_below)
    if Path(location).is_dir():
        return location, []
    archive = location
    while archive.count("/") > 1:
        archive = stores.parent(archive)
        if is_archive(archive) and (stat := stores.stat(archive)):
            member = location[len(archive) + 1 :]
            return stores.parent(archive), [
                Found(archive, stat.size, stat.stamp, members=frozenset([member]))
            ]
    if (start := glob_start(location)) != location:
        root = stores.parent(start)
        if not (matched := _matching(location, root, output)):
            raise UsageError(f"nothing matches {location}")
        return root, _models_among(matched)
    if Path(location).is_symlink():
        return stores.parent(location), _models_among({location: _NO_FILE})
    raise UsageError(f"there is no file or folder at {location}")


def _real(location: str) -> str:
    return location if stores.is_remote(location) else os.path.realpath(location)


def _listed_in(manifest: str) -> list[Found]:
    files: dict[str, Found] = {}
    for path, layer in read_manifest(manifest):
        with blaming(manifest):
            location = locate(path, stores.parent(manifest))
            if location in files and files[location].layers != (layer,):
                raise ValueError(f"{path} is listed twice, with different settings: keep one row")
        files[location] = Found(location, 0, stores.MISSING, layers=(layer,))
    for file, stat in zip(files.values(), stores.map_over(stores.stat, list(files)), strict=True):
        if stat:
            file.size, file.stamp = stat.size, stat.stamp
    return list(files.values())


def _below(folder: str, output: str | None) -> dict[str, FileStat]:
    """List a folder's files at every depth, but for hidden ones and the outputs of sweeps."""
    if not stores.is_remote(folder):
        return dict(_walk(folder.rstrip("/"), output, ())) if Path(folder).is_dir() else {}
    listing = stores.list_files(folder)
    sweeps = {f"/{path}".partition(f"/{STATE}/")[0] for path in listing if f"{STATE}/" in path}
    outputs = (f"{output}/{MODELS}/", *(f"{folder}{sweep}/{MODELS}/" for sweep in sweeps if sweep))
    visible = {f"{folder}/{path}": stat for path, stat in listing.items() if not is_hidden(path)}
    return {path: stat for path, stat in visible.items() if not path.startswith(outputs)}


def _walk(
    folder: str, output: str | None, above: tuple[str, ...]
) -> Iterator[tuple[str, FileStat]]:
    real = os.path.realpath(folder)
    if real in above or (output and real == os.path.realpath(f"{output}/{MODELS}")):
        return
    with os.scandir(folder or "/") as listing:
        entries = list(listing)
    is_sweep = bool(above) and any(entry.name == STATE for entry in entries)
    for entry in entries:
        if is_hidden(entry.name) or (is_sweep and entry.name == MODELS):
            continue
        if not _is_folder(entry):
            yield entry.path, stores.stat(entry.path) or _NO_FILE
        elif entry.name != "lost+found":
            yield from _walk(entry.path, output, (*above, real))


def _is_folder(entry: os.DirEntry[str]) -> bool:
    # `is_dir` raises for a link that leads round in a circle, or to where we may not look.
    return os.path.isdir(entry) if entry.is_symlink() else entry.is_dir()  # noqa: PTH112


def _matching(pattern: str, root: str, output: str | None) -> dict[str, FileStat]:
    if stores.is_remote(pattern):
        from fsspec.utils import glob_translate

        regex = re.compile(glob_translate(pattern) + "|" + glob_translate(f"{pattern}/**"))
        return {path: stat for path, stat in _below(root, output).items() if regex.match(path)}
    files: dict[str, FileStat] = {}
    for path in glob.iglob(pattern, recursive=True):  # noqa: PTH207 - Path.glob takes no absolute
        if _is_output(Path(path), Path(root), output):
            continue
        if Path(path).is_dir():
            files |= _walk(path.rstrip("/"), output, (root + "/",))
        else:
            files[path] = stores.stat(path) or _NO_FILE
    return files


def _is_output(path: Path, root: Path, output: str | None) -> bool:
    """Say whether a glob strayed into the outputs of this sweep or of one below its root."""
    sweeps = (folder.parent for folder in (path, *path.parents) if folder.name == MODELS)
    return any(
        (output and _real(str(sweep)) == _real(output))
        or (root in sweep.parents and (sweep / STATE).exists())
        for sweep in sweeps
    )


def _models_among(files: dict[str, FileStat]) -> list[Found]:
    verdicts = {path: _by_name(path.rpartition("/")[2]) for path in files}
    unsure = [path for path, verdict in verdicts.items() if verdict is None and files[path].size]
    verdicts.update(zip(unsure, stores.map_over(_by_content, unsure), strict=True))
    found = [Found(path, stat.size, stat.stamp) for path, stat in files.items() if verdicts[path]]
    # Whatever else is in a folder is taken for its models' external data.
    models = Counter(stores.parent(file.source) for file in found)
    others: Counter[str] = Counter()
    for path, stat in files.items():
        others[stores.parent(path)] += 0 if verdicts[path] else stat.size
    for file in found:
        file.side_bytes = others[stores.parent(file.source)] // models[stores.parent(file.source)]
    return found


def _only_models(found: list[Found]) -> dict[str, Found]:
    """Map folders to their models. With several in one, nothing says whose the test data is."""
    counts = Counter(stores.parent(file.source) for file in found)
    homes = ((stores.parent(file.source), file) for file in found if not is_packed(file.source))
    return {folder: file for folder, file in homes if counts[folder] == 1}


def _with_test_data(found: list[Found], files: dict[str, FileStat]) -> list[Found]:
    owners = _only_models(found)
    for path in filter(TEST_TENSOR.search, files):
        if owner := owners.get(stores.parent(stores.parent(path))):
            owner.test_data += ((path, files[path]),)
    return found


def _look_for_test_data(found: list[Found], output: str | None) -> None:
    """Give files that were named one by one what a sweep of their folders would."""
    owners = _only_models(found)
    for folder, names in zip(owners, stores.map_over(_names_in, list(owners)), strict=True):
        if any(name.startswith(TEST_SET) for name in names):
            files = _below(folder, output)
            beside = {path: stat for path, stat in files.items() if stores.parent(path) == folder}
            for model in _with_test_data(_models_among(beside), files):
                owners[folder].test_data += model.test_data


def _names_in(folder: str) -> list[str]:
    try:
        return stores.list_names(folder)
    except OSError:  # A file may be readable where its folder cannot be listed.
        return []


def _by_name(name: str) -> bool | None:
    if is_packed(name):  # Only a worker looks inside.
        return is_archive(name) or is_model(unpacked_name(name)) is not False
    return is_model(name)


def _by_content(path: str) -> bool | None:
    try:
        return is_model(path.rpartition("/")[2], stores.read_bytes(path, HEAD_BYTES))
    except (PermissionError, FileNotFoundError):
        return False
