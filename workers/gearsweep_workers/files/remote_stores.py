"""What every store can do, and how its faults reach callers."""

import errno
import re
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from datetime import datetime
from pathlib import Path
from typing import TypeVar

T = TypeVar("T")
Stat = tuple[int, str, bool]

TIMEOUT_SECONDS = 60
_STORE_CLOCK_SECONDS = 2


class Store(ABC):
    """The functions of `stores` for one kind of URL, raising whatever its library raises."""

    @abstractmethod
    def stat(self, url: str) -> Stat | None: ...
    @abstractmethod
    def list_names(self, url: str) -> list[str]: ...
    @abstractmethod
    def list_files(self, url: str) -> dict[str, Stat]: ...
    @abstractmethod
    def read(self, url: str, count: int | None) -> bytes: ...
    @abstractmethod
    def write(self, url: str, data: bytes | memoryview) -> None: ...
    @abstractmethod
    def download(self, url: str, target: Path) -> None: ...
    @abstractmethod
    def upload(self, source: Path, url: str) -> None: ...
    @abstractmethod
    def copy(self, url: str, target: str) -> None: ...
    @abstractmethod
    def remove(self, url: str) -> None: ...
    @abstractmethod
    def remove_tree(self, url: str) -> None: ...

    def read_tagged(self, url: str) -> tuple[bytes, str]:
        return self.read(url, None), ""

    def write_if(self, url: str, data: bytes, tag: str | None) -> bool | None:
        return None

    def recover(self, error: Exception) -> bool:
        """Say whether to ask again after an error, having connected anew if that may help."""
        return False


def ask(url: str, request: Callable[[Store], T]) -> T:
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


def dated_stat(size: int, modified: datetime) -> Stat:
    """Describe a file of an object store."""
    # Stores keep whole seconds, so a young object could still be replaced unnoticed.
    is_settled = time.time() - modified.timestamp() > _STORE_CLOCK_SECONDS
    # A listing has finer times than a single look-up does, and the two must agree.
    return size, f"{size}:{int(modified.timestamp())}", is_settled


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
