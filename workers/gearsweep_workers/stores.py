"""Files on this machine or in an object store. A location is an absolute path or a URL."""

from __future__ import annotations

import os
import shutil
import stat as modes
import time
from contextlib import suppress
from datetime import timedelta
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from pyarrow.fs import FileInfo, FileSystem

MISSING = "missing"
"""The stamp of a file that is not there."""

_CHUNK_BYTES = 8 << 20
_STORE_CLOCK_SECONDS = 2


class FileStat(NamedTuple):
    size: int
    stamp: str
    """Changes whenever the content does. Empty where the file system cannot promise that."""


def is_remote(location: str) -> bool:
    return not location.startswith("/")


def parent(location: str) -> str:
    return location.rpartition("/")[0] or "/"


def stat(location: str) -> FileStat | None:
    """Describe a regular file, or return None where there is none."""
    if is_remote(location):
        store, path = _open_store(location)
        info = store.get_file_info(path)
        return _remote_stat(info) if info.is_file else None
    try:
        found = os.stat(location)  # noqa: PTH116 - a Path costs more than the call itself
    except OSError:
        return None
    if not modes.S_ISREG(found.st_mode):
        return None
    # Unlike the modification time, the change time cannot be carried over by `cp -p`.
    return FileStat(found.st_size, f"{found.st_size}:{found.st_mtime_ns}:{found.st_ctime_ns}")


def stamp(location: str) -> str:
    found = stat(location)
    return found.stamp if found else MISSING


def list_names(folder: str) -> list[str]:
    """Return what lies directly in a folder, or nothing if there is no such folder."""
    if not is_remote(folder):
        return os.listdir(folder) if Path(folder).is_dir() else []  # noqa: PTH208
    from pyarrow.fs import FileSelector

    store, path = _open_store(folder)
    return [i.base_name for i in store.get_file_info(FileSelector(path, allow_not_found=True))]


def list_files(folder: str) -> dict[str, FileStat]:
    """Describe every file below a folder, by its relative path."""
    if not is_remote(folder):
        paths = (f"{root}/{name}" for root, _, names in os.walk(folder) for name in names)
        return {path[len(folder) + 1 :]: found for path in paths if (found := stat(path))}
    from pyarrow.fs import FileSelector

    store, path = _open_store(folder)
    infos = store.get_file_info(FileSelector(path, recursive=True, allow_not_found=True))
    return {info.path[len(path) + 1 :]: _remote_stat(info) for info in infos if info.is_file}


def read_bytes(location: str, count: int | None = None) -> bytes:
    if not is_remote(location):
        with Path(location).open("rb") as file:
            return file.read(count)
    store, path = _open_store(location)
    with store.open_input_stream(path, compression=None) as stream:
        return bytes(stream.read(count))


def write_bytes(location: str, data: bytes | memoryview) -> None:
    """Write a file whole or not at all, making its folder if need be."""
    if is_remote(location):
        store, path = _open_store(location)
        with store.open_output_stream(path, compression=None) as stream:
            stream.write(data)
        return
    target = Path(location)
    partial = target.with_name(f".{target.name}.partial")
    target.parent.mkdir(parents=True, exist_ok=True)
    try:
        partial.write_bytes(data)
        partial.replace(target)
    except BaseException:
        partial.unlink(missing_ok=True)
        raise


def download(location: str, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    if not is_remote(location):
        shutil.copyfile(location, target)
        return
    store, path = _open_store(location)
    with store.open_input_stream(path, compression=None) as stream, target.open("wb") as file:
        shutil.copyfileobj(stream, file, _CHUNK_BYTES)


def move(source: Path, location: str) -> None:
    """Put a local file in its place. A local place must be on the same file system."""
    if not is_remote(location):
        Path(location).parent.mkdir(parents=True, exist_ok=True)
        source.replace(location)
        return
    store, path = _open_store(location)
    with source.open("rb") as file, store.open_output_stream(path, compression=None) as stream:
        shutil.copyfileobj(file, stream, _CHUNK_BYTES)


def remove(location: str) -> None:
    with suppress(FileNotFoundError, NotADirectoryError):
        if is_remote(location):
            store, path = _open_store(location)
            store.delete_file(path)
        else:
            Path(location).unlink()


def remove_tree(folder: str) -> None:
    if is_remote(folder):
        store, path = _open_store(folder)
        store.delete_dir_contents(path, missing_dir_ok=True)
    else:
        shutil.rmtree(folder, ignore_errors=True)


def _remote_stat(info: FileInfo) -> FileStat:
    # Stores keep whole seconds, so a young object could still be replaced unnoticed.
    settled = info.mtime_ns and time.time() - info.mtime_ns / 1e9 > _STORE_CLOCK_SECONDS
    return FileStat(info.size or 0, f"{info.size}:{info.mtime_ns}" if settled else "")


def _open_store(url: str) -> tuple[FileSystem, str]:
    scheme, _, path = url.partition("://")
    return _store(scheme, path.partition("/")[0]), url if scheme in ("http", "https") else path


@cache
def _store(scheme: str, bucket: str) -> FileSystem:
    from pyarrow import fs

    if scheme == "s3":
        endpoint = os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL")
        # Left to itself, Arrow asks Amazon for the region even of a bucket that is elsewhere.
        region = None if endpoint else fs.resolve_s3_region(bucket)
        return fs.S3FileSystem(
            endpoint_override=endpoint,
            region=region,
            allow_delayed_open=True,
            background_writes=False,  # They would queue a whole weights file in memory.
            request_timeout=60,
        )
    if scheme in ("gs", "gcs"):
        return fs.GcsFileSystem(retry_time_limit=timedelta(minutes=1))
    import fsspec

    return fs.PyFileSystem(fs.FSSpecHandler(fsspec.filesystem(scheme)))
