"""Child processes that never outlive their parent, and take their own children with them."""

import fcntl
import os
import signal
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO

import psutil

from gearsweep_workers.contract.faults import Lost

_CHECK_SECONDS, _MOST_STOPS = 0.4, 6


class ChildProcess:
    """A process group that holds one end of a pipe, whose other end only this process holds.

    However this process ends, the pipe closes, and Linux then kills the group. That needs no help
    from the child, which may be stuck in native code.
    """

    def __init__(
        self,
        command: Sequence[str],
        log: IO[bytes],
        *,
        env: Mapping[str, str] | None = None,
        cwd: Path | None = None,
        pass_fds: Sequence[int] = (),
    ) -> None:
        self._checked, self._stops = time.monotonic(), 0
        theirs, ours = os.pipe()
        self._lifeline = os.fdopen(ours, "wb", buffering=0)
        try:
            self.process = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=env,
                cwd=cwd,
                pass_fds=(theirs, *pass_fds),
                start_new_session=True,
            )
            if sys.platform == "linux":
                fcntl.fcntl(theirs, fcntl.F_SETOWN, -self.process.pid)
                fcntl.fcntl(theirs, fcntl.F_SETSIG, signal.SIGKILL)
                fcntl.fcntl(theirs, fcntl.F_SETFL, os.O_ASYNC)
        finally:
            os.close(theirs)

    def check_running(self) -> None:
        """Raise Lost if someone has stopped it, or a child of it. Call this every so often."""
        if time.monotonic() - self._checked > _CHECK_SECONDS:
            self._checked = time.monotonic()
            # Counted, and not timed, since this process may have been stopped along with it.
            self._stops = self._stops + 1 if _is_stopped(str(self.process.pid)) else 0
            if self._stops > _MOST_STOPS:
                raise Lost("the worker was stopped, and did not go on")

    def kill(self) -> int:
        """End the whole group, and return the exit status of its first process."""
        if not self._lifeline.closed:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self.process.pid, signal.SIGKILL)
            self._lifeline.close()
        return self.process.wait()


def _is_stopped(pid: str) -> bool:
    """To ask psutil for children would list every process of the machine."""
    with suppress(OSError, psutil.Error):
        lists = Path("/proc", pid, "task").glob("*/children")
        children = (child for each in lists for child in each.read_text().split())
        is_stopped = psutil.Process(int(pid)).status() == psutil.STATUS_STOPPED
        return is_stopped or any(map(_is_stopped, children))
    return False


def describe_exit(status: int) -> str:
    if status >= 0:
        return f"exited with status {status}"
    return f"was ended by signal {-status} ({signal.strsignal(-status)})"
