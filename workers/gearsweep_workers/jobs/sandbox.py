"""Calls functions in a child process, so that a crash, a hang or a leak costs only that call."""

import faulthandler
import gc
import importlib
import logging
import os
import re
import signal
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable, Mapping, Sequence
from multiprocessing.connection import Connection, Pipe
from typing import Any, TypeVar

import psutil

from gearsweep_workers.contract.faults import (
    Cancelled,
    Crashed,
    Lost,
    MachineOutOfMemory,
    OutOfMemory,
    TimedOut,
)
from gearsweep_workers.contract.logs import read_log
from gearsweep_workers.jobs import machine
from gearsweep_workers.jobs.child_process import ChildProcess, describe_exit

T = TypeVar("T")

NO_TELEMETRY = {"ORT_DISABLE_TELEMETRY": "1"}
WORKER_ENV = NO_TELEMETRY | {
    # Models run side by side, so a library's own threads would only compete for the cores.
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "MKL_NUM_THREADS": "1",
    # Each gear's tensors are fresh memory, which is far quicker to get in huge pages.
    "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1",
}
_POLL_SECONDS = 0.02
_RESTING_BYTES = 1 << 30
_SHARE_OF_MACHINE = 0.85
_STAGE_MARK = "gearsweep is in the stage "


class Sandbox:
    """One child at a time, kept warm between calls and replaced when it dies.

    One thread makes the calls. Any thread may close it.
    """

    def __init__(
        self, preload: Sequence[str], env: Mapping[str, str], *, may_stop: bool = False
    ) -> None:
        """A call is lost once a process of the child's is stopped, unless those `may_stop`."""
        self._may_stop = may_stop
        self._preload = preload
        self._env = env
        self._most_memory = int(machine.memory_bytes() * _SHARE_OF_MACHINE)
        self._lock = threading.Lock()
        self._closed = False
        self._child: _Child | None = None

    def start(self) -> "_Child":
        """Have a child on its way, without waiting for its imports."""
        with self._lock:
            if self._closed:
                raise Cancelled
            self._child = self._child or _Child(self._preload, self._env, self._may_stop)
            return self._child

    def call(
        self,
        function: Callable[..., T],
        *arguments: Any,
        timeout: float | None = None,
        memory: int | None = None,
    ) -> T:
        child = self.start()
        memory = memory or self._most_memory
        try:
            value, error = child.call(function, arguments, timeout, memory)
        except BaseException:
            self.rest()
            if self._closed:
                raise Cancelled from None
            raise
        if child.memory() > min(_RESTING_BYTES, memory // 2):
            self.rest()  # What this call left behind must not be charged to the next.
        if error:
            raise error
        result: T = value
        return result

    def close(self) -> None:
        self._closed = True
        self.rest()

    def rest(self) -> None:
        """End the child. The next call starts another."""
        with self._lock:
            if self._child:
                self._child.group.kill()
            self._child = None


class _Child:
    def __init__(self, preload: Sequence[str], env: Mapping[str, str], may_stop: bool) -> None:
        self._may_stop = may_stop
        self._connection, theirs = Pipe()
        self._log = tempfile.TemporaryFile("a+b", buffering=0)  # noqa: SIM115 - lives as long as we do
        self._ready = False
        self._kernel_kills = machine.out_of_memory_kills()
        with theirs:
            # -P keeps the user's working folder off the import path.
            command = [sys.executable, "-P", "-m", __name__, str(theirs.fileno()), *preload]
            self.group = ChildProcess(
                command, self._log, env={**os.environ, **env}, pass_fds=[theirs.fileno()]
            )
        self._process = psutil.Process(self.group.process.pid)

    def call(
        self, function: object, arguments: object, timeout: float | None, memory: int
    ) -> tuple[Any, BaseException | None]:
        try:
            if not self._ready:
                self._watch(None, memory)
                self._ready = self._connection.recv()
            self._log.truncate(0)
            self._connection.send((function, arguments))
            self._watch(timeout, memory)
            reply: tuple[Any, BaseException | None] = self._connection.recv()
        except (EOFError, ConnectionError):
            raise self._cause_of_death() from None
        return reply

    def memory(self) -> int:
        """Return the resident bytes, less those of mapped files, which the kernel can drop."""
        try:
            used = self._process.memory_info()
        except psutil.Error:
            return 0
        return int(used.rss - getattr(used, "shared", 0))

    def _watch(self, timeout: float | None, memory: int) -> None:
        start = time.monotonic()
        while not self._connection.poll(_POLL_SECONDS):
            if not self._may_stop:
                self.group.check_running()
            if self.memory() > memory:
                raise OutOfMemory(
                    f"it needed more than {memory / 1e6:.0f} MB of memory{self._interrupt()}: "
                    "raise --memory, or ask for smaller gears"
                )
            if timeout and time.monotonic() - start > timeout:
                raise TimedOut(
                    f"it was still running after {timeout:g} s{self._interrupt()}: raise --timeout"
                )

    def _interrupt(self) -> str:
        """End the child, and say where it was."""
        self.group.process.send_signal(signal.SIGUSR1)
        self._connection.poll(0.5)
        return self._place()

    def _cause_of_death(self) -> Exception:
        status = self.group.kill()
        if status == -signal.SIGKILL and machine.out_of_memory_kills() != self._kernel_kills:
            return MachineOutOfMemory("the machine ran out of memory: use a larger one")
        said = (
            re.split(r"Fatal Python error|Stack \(most", read_log(self._log))[0]
            .strip()
            .splitlines()
        )
        said = [line for line in said if _STAGE_MARK not in line]
        last_words = f": {said[-1][:300]}" if said else ""
        kind = Lost if status == -signal.SIGKILL else Crashed
        return kind(f"the worker {describe_exit(status)}{self._place()}{last_words}")

    def _place(self) -> str:
        frame = re.search(r'gearsweep_workers/(\S+)\.py", line \d+ in (\S+)', read_log(self._log))
        stages = re.findall(f"{_STAGE_MARK}(.*)", read_log(self._log))
        places = [f"the {stage} stage" for stage in stages[-1:]]
        places += [f"{frame[1].replace('/', '.')}.{frame[2]}"] if frame else []
        return "".join(f", in {place}" for place in places)


def _serve(connection: Connection, preload: Sequence[str]) -> None:
    machine.volunteer_for_out_of_memory_kill()
    faulthandler.enable(all_threads=False)
    faulthandler.register(signal.SIGUSR1, all_threads=False, chain=True)
    stages, handler = logging.getLogger("gearsweep.stages"), logging.StreamHandler()
    handler.setFormatter(logging.Formatter(_STAGE_MARK + "%(message)s"))
    stages.addHandler(handler)
    stages.setLevel(logging.DEBUG)
    gc.disable()
    for module in preload:
        importlib.import_module(module)
    gc.freeze()
    gc.set_threshold(100_000)  # Graphs are many small objects with few cycles.
    gc.enable()
    connection.send(True)
    while True:
        function, arguments = connection.recv()
        try:
            connection.send((function(*arguments), None))
        except Exception as error:
            error.add_note(traceback.format_exc())
            connection.send((None, error))


if __name__ == "__main__":
    _serve(Connection(int(sys.argv[1])), sys.argv[2:])
