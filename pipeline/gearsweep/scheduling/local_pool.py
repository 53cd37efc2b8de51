"""Runs shards in sandboxes on this machine, each watched by a thread."""

import queue
import resource
from collections.abc import Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait

from gearsweep.scheduling.backlog import Shard
from gearsweep_workers.jobs.job import Plan
from gearsweep_workers.jobs.tasks import Outcome, model_sandbox, run_shard

_SPARE_FILES, _FILES_PER_SLOT = 256, 8


class LocalPool:
    def __init__(self, slots: int) -> None:
        _allow_open_files(_SPARE_FILES + _FILES_PER_SLOT * slots)
        self._sandboxes = [model_sandbox() for _ in range(slots)]
        self._idle: queue.SimpleQueue[int] = queue.SimpleQueue()
        for index in range(slots):
            self._idle.put(index)
        self._threads = ThreadPoolExecutor(slots)
        self._running: dict[Future[list[Outcome]], int] = {}

    def start(self) -> None:
        """Start the sandboxes now, and not each with its first shard."""
        for sandbox in self._sandboxes:
            sandbox.start()

    def submit(self, plan: Plan, shards: Sequence[Shard]) -> None:
        for shard in shards:
            self._running[self._threads.submit(self._run, plan, shard)] = shard.number

    def collect(self, patience: float) -> dict[int, list[Outcome]]:
        """Return the outcomes of the shards that have ended, by their numbers."""
        done, _ = wait(self._running, patience, FIRST_COMPLETED)
        return {self._running.pop(future): future.result() for future in done}

    def rest(self) -> None:
        """Give back the sandboxes' memory, once they are all idle."""
        if not self._running:
            for sandbox in self._sandboxes:
                sandbox.rest()

    def close(self) -> None:
        for sandbox in self._sandboxes:
            sandbox.close()
        self._threads.shutdown(cancel_futures=True)

    def _run(self, plan: Plan, shard: Shard) -> list[Outcome]:
        index = self._idle.get()
        try:
            return run_shard(plan, shard.jobs, self._sandboxes[index], f"local-{index}")
        finally:
            self._idle.put(index)


def _allow_open_files(count: int) -> None:
    """The usual limit of 1,024 is too low for a machine with hundreds of cores."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < count:  # No limit is -1.
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(count, hard) if hard >= 0 else count, hard))
