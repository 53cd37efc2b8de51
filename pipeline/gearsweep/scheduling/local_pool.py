"""Runs shards in sandboxes on this machine, each watched by a thread."""

import queue
import resource
from collections.abc import Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from typing import Any

from gearsweep.scheduling.backlog import Shard
from gearsweep.scheduling.engine import Ended
from gearsweep_workers.contract.job import JobContext
from gearsweep_workers.jobs import machine
from gearsweep_workers.jobs.worker import Worker, model_sandbox

_SPARE_FILES, _FILES_PER_SLOT = 256, 16
_SHARE_OF_MEMORY = 0.8


class LocalPool:
    resource_slots = 1  # Only Ray can count a compiler's resources.

    def __init__(self, slots: int, busy: int, *, verifies: bool) -> None:
        """Start the sandboxes that will be `busy` at once. The others start if they are needed."""
        self.slots = self.cores = slots
        self.memory = machine.memory_bytes() * _SHARE_OF_MEMORY
        _allow_open_files(_SPARE_FILES + _FILES_PER_SLOT * slots)
        self._sandboxes = [model_sandbox(verifies=verifies) for _ in range(slots)]
        self._idle: queue.LifoQueue[int] = queue.LifoQueue()
        for index in reversed(range(slots)):
            self._idle.put(index)
        for sandbox in self._sandboxes[:busy]:
            sandbox.start()
        self._threads = ThreadPoolExecutor(slots)
        self._running: dict[Future[list[Any]], Shard] = {}

    def exchange(self, context: JobContext, shards: Sequence[Shard]) -> Ended:
        for shard in shards:
            self._running[self._threads.submit(self._run, context, shard)] = shard
        done, _ = wait(self._running, return_when=FIRST_COMPLETED)
        return {self._running.pop(future).number: future.result() for future in done}

    def close(self) -> None:
        for sandbox in self._sandboxes:
            sandbox.close()
        self._threads.shutdown(cancel_futures=True)

    def _run(self, context: JobContext, shard: Shard) -> list[Any]:
        index = self._idle.get()
        try:
            return list(
                map(Worker(context, self._sandboxes[index], f"local-{index}").run, shard.tasks)
            )
        finally:
            self._idle.put(index)


def _allow_open_files(count: int) -> None:
    """The usual limit of 1,024 is too low for a machine with hundreds of cores."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < count:  # No limit is -1.
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(count, hard) if hard >= 0 else count, hard))
