"""Files on this machine or in an object store. A location is an absolute path or a URL.

Any fault of a store is a plain `OSError`, and `FileNotFoundError` is the store's own word.
"""

import errno
import os
import re
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from stat import S_ISREG
from typing import NamedTuple, TypeVar

from gearsweep_workers.files.remote_stores import Store

T = TypeVar("T")

_REQUESTS_IN_FLIGHT = 32
_CHANGES_IN_FLIGHT = 8  # An upload holds some 20 MB.
_OBJECT_STORES = ("s3://", "gs://", "gcs://")
MISSING = "missing"
"""The stamp of a file that is not there."""


class FileStat(NamedTuple):
    size: int
    version: str
    is_settled: bool = True
    """Whether the content cannot change without the version. A store's clock may be too coarse."""

    @property
    def stamp(self) -> str:
        return self.version if self.is_settled else ""


def is_remote(location: str) -> bool:
    return not location.startswith("/")


def parent(location: str) -> str:
    return location.rpartition("/")[0] or "/"


def stat(location: str) -> FileStat | None:
    """Describe a regular file, or return None where there is none."""
    if is_remote(location):
        remote = _ask(location, lambda store: store.stat(location))
        return FileStat(*remote) if remote else None
    try:
        found = os.stat(location)  # noqa: PTH116 - a Path costs more than the call itself
    except OSError:
        return None
    if not S_ISREG(found.st_mode):
        return None
    # Unlike the modification time, the change time cannot be carried over by `cp -p`.
    return FileStat(found.st_size, f"{found.st_size}:{found.st_mtime_ns}:{found.st_ctime_ns}")


def stamp(location: str) -> str:
    found = stat(location)
    return found.stamp if found else MISSING


def list_names(folder: str) -> list[str]:
    """Return what lies directly in a folder, or nothing if there is no such folder."""
    if is_remote(folder):
        return _ask(folder, lambda store: store.list_names(folder))
    return os.listdir(folder) if Path(folder).is_dir() else []  # noqa: PTH208


def list_files(folder: str) -> dict[str, FileStat]:
    """Describe every file below a folder, by its relative path."""
    if is_remote(folder):
        listing = _ask(folder, lambda store: store.list_files(folder))
        return {path: FileStat(*found) for path, found in listing.items()}
    paths = (f"{root}/{name}" for root, _, names in os.walk(folder) for name in names)
    return {path[len(folder) + 1 :]: found for path in paths if (found := stat(path))}


def read_bytes(location: str, count: int | None = None) -> bytes:
    if is_remote(location):
        return _ask(location, lambda store: store.read(location, count))
    with Path(location).open("rb") as file:
        return file.read(count)


def write_bytes(location: str, data: bytes | memoryview) -> None:
    """Write a file whole or not at all, making its folder if need be."""
    if is_remote(location):
        _ask(location, lambda store: store.write(location, data))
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


def read_tagged(url: str) -> tuple[bytes, str | None]:
    """Read a file in a store, with a tag for `write_if`. One that is absent is empty."""
    try:
        return _ask(url, lambda store: store.read_tagged(url))
    except FileNotFoundError:
        return b"", None


def write_if(url: str, data: bytes, tag: str | None) -> bool | None:
    """Write a file unless it has changed since it had the tag, and say whether it was written.

    None says that the store takes no conditions, and wrote nothing. Some just ignore them.
    """
    return _ask(url, lambda store: store.write_if(url, data, tag))


def download(location: str, target: Path) -> None:
    """Copy a file to this machine, whole or not at all."""
    target.parent.mkdir(parents=True, exist_ok=True)
    partial = target.with_name(f".{os.urandom(8).hex()}.partial")
    try:
        if is_remote(location):
            _ask(location, lambda store: store.download(location, partial))
        else:
            shutil.copyfile(location, partial)
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)


def move(source: Path, location: str) -> None:
    """Put a local file in its place. A local place must be on the same file system."""
    if is_remote(location):
        _ask(location, lambda store: store.upload(source, location))
    else:
        Path(location).parent.mkdir(parents=True, exist_ok=True)
        source.replace(location)


def duplicate(location: str, target: str) -> None:
    """Give a file that will not change a second place, beside the first or on this machine."""
    if is_remote(target):
        _ask(target, lambda store: store.copy(location, target))
        return
    if not is_remote(location):
        Path(target).parent.mkdir(parents=True, exist_ok=True)
        with suppress(OSError):  # Not every file system has hard links.
            os.link(location, target)
            return
    download(location, Path(target))


def remove(location: str) -> None:
    with suppress(FileNotFoundError, NotADirectoryError):
        if is_remote(location):
            _ask(location, lambda store: store.remove(location))
        else:
            Path(location).unlink()


def remove_tree(folder: str) -> None:
    if is_remote(folder):
        _ask(folder, lambda store: store.remove_tree(folder))
    else:
        shutil.rmtree(folder, ignore_errors=True)


def map_over(function: Callable[[str], T], locations: Sequence[str]) -> Iterator[T]:
    """Like `map`, but with many requests to a store in flight at once."""
    return _overlapped(function, locations, _REQUESTS_IN_FLIGHT * any(map(is_remote, locations)))


def change_all(folder: str, change: Callable[[str], None], paths: Sequence[str]) -> None:
    """Change files below a folder, in any order. None is still changing if this raises.

    Only an object store gets several at once: others race to make folders, or limit connections.
    """
    list(_overlapped(change, paths, _CHANGES_IN_FLIGHT * folder.startswith(_OBJECT_STORES)))


def _overlapped(function: Callable[[str], T], items: Sequence[str], threads: int) -> Iterator[T]:
    if min(threads, len(items)) < 2:
        yield from map(function, items)
        return
    from concurrent.futures import ThreadPoolExecutor

    with ThreadPoolExecutor(threads) as pool:
        yield from pool.map(function, items)


def _ask(url: str, request: Callable[[Store], T]) -> T:
    """Make a request of a URL's store, whose library's own errors may not even be picklable."""
    try:
        store = _store_of(url)
        try:
            return request(store)
        except Exception as error:
            if not store.recover(error):
                raise
        return request(store)
    except (ImportError, MemoryError):
        raise
    except FileNotFoundError:
        raise FileNotFoundError(errno.ENOENT, "No such file", url) from None
    except Exception as error:
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise  # The fault is this machine's.
        # A redirect's query is often a signature, which must stay out of the tables.
        reason = re.sub(r"\?[^\s'\"]*=[^\s'\"]*", "", str(error)) or type(error).__name__
        raise OSError(f"the request for {url} failed: {reason}") from None


def _store_of(url: str) -> Store:
    """Import only the library that this URL needs, as each is slow to load."""
    scheme, _, path = url.partition("://")
    if scheme in ("gs", "gcs"):
        from gearsweep_workers.files.gcs_store import gcs_store

        return gcs_store(path.partition("/")[0])
    if scheme == "s3":
        from gearsweep_workers.files.s3_store import s3_store

        return s3_store()
    from gearsweep_workers.files.fsspec_stores import fsspec_store

    return fsspec_store(url)
