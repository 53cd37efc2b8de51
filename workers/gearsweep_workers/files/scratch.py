"""Temporary folders that do not outlast their owner for long, even if it is killed."""

import fcntl
import os
import shutil
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from pathlib import Path

# Other nodes may see the same folder, and not this one's locks.
_PREFIX = f"gearsweep-{zlib.crc32(os.fsencode(os.uname().nodename)):08x}-"
SHORT_PARENT = "/tmp"
"""For sockets, whose paths have at most 107 bytes."""
_node_folders: dict[Path, ExitStack] = {}


@contextmanager
def scratch_folder(parent: str | None = None) -> Iterator[Path]:
    """Yield a new folder. Its lock, which dies with this process, tells others that it is used."""
    _remove_abandoned_once()
    folder = Path(tempfile.mkdtemp(prefix="", dir=parent))
    with locked(folder, fcntl.LOCK_SH):
        folder = folder.rename(folder.with_name(_PREFIX + folder.name))  # Never seen unlocked.
        try:
            yield folder
        finally:
            shutil.rmtree(folder, ignore_errors=True)


def node_folder(token: str) -> Path:
    """Return the folder that one sweep's processes on this node share."""
    folder = _node_path(token)
    if folder not in _node_folders:
        _remove_abandoned_once()
        folder.mkdir(mode=0o700, exist_ok=True)
        _node_folders.setdefault(folder, ExitStack()).enter_context(locked(folder, fcntl.LOCK_SH))
    return folder


def remove_node_folder(token: str) -> None:
    with _node_folders.pop(_node_path(token), ExitStack()):
        shutil.rmtree(_node_path(token), ignore_errors=True)


def _node_path(token: str) -> Path:
    return Path(tempfile.gettempdir(), _PREFIX + token[:8])


def remove_abandoned() -> None:
    parents = map(Path, {tempfile.gettempdir(), SHORT_PARENT})
    for folder in (each for parent in parents for each in parent.glob(f"{_PREFIX}{'?' * 8}")):
        with suppress(OSError), locked(folder, fcntl.LOCK_EX | fcntl.LOCK_NB) as is_locked:
            if is_locked:
                shutil.rmtree(folder)


_remove_abandoned_once = cache(remove_abandoned)


@contextmanager
def locked(folder: Path, how: int = fcntl.LOCK_EX) -> Iterator[bool]:
    """Say whether the lock was had. Some file systems have none."""
    descriptor, is_locked = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW), False
    try:
        with suppress(OSError):
            fcntl.flock(descriptor, how)
            is_locked = True
        yield is_locked
    finally:
        os.close(descriptor)
