"""What every store can do."""

import time
from abc import ABC, abstractmethod
from datetime import datetime
from pathlib import Path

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


def dated_stat(size: int, modified: datetime) -> Stat:
    """Describe a file of an object store."""
    # Stores keep whole seconds, so a young object could still be replaced unnoticed.
    is_settled = time.time() - modified.timestamp() > _STORE_CLOCK_SECONDS
    # A listing has finer times than a single look-up does, and the two must agree.
    return size, f"{size}:{int(modified.timestamp())}", is_settled
