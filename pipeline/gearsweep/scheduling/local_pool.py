"""Runs shards in sandboxes on this machine, each watched by a thread."""

import queue
from collections.abc import Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait

from gearsweep.scheduling.backlog import Shard
from gearsweep_workers.jobs.job import Plan
from gearsweep_workers.jobs.tasks import Outcome, model_sandbox, run_shard


class LocalPool:
    def __init__(self, slots: int) -> None:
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
