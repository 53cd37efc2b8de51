"""Temporary folders that do not outlast their owner for long, even if it is killed."""

import fcntl
import os
import shutil
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

_PREFIX = "gearsweep-scratch-"
_LOCKED_WITHIN_SECONDS = 2


@contextmanager
def scratch_folder(inside: Path | None = None) -> Iterator[Path]:
    """Yield a new folder. Its lock, which dies with this process, tells others that it is used."""
    if inside:
        inside.mkdir(exist_ok=True)
    else:
        _remove_abandoned_once()
    folder = Path(tempfile.mkdtemp(prefix=_PREFIX, dir=inside))
    try:
        with _opened(folder) as descriptor:
            if not inside:
                fcntl.flock(descriptor, fcntl.LOCK_SH)
            yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def remove_abandoned() -> None:
    for folder in Path(tempfile.gettempdir()).glob(f"{_PREFIX}*"):
        with suppress(OSError), _opened(folder) as descriptor:
            if time.time() - folder.stat().st_mtime > _LOCKED_WITHIN_SECONDS:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                shutil.rmtree(folder)


_remove_abandoned_once = cache(remove_abandoned)


@contextmanager
def _opened(folder: Path) -> Iterator[int]:
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        yield descriptor
    finally:
        os.close(descriptor)
