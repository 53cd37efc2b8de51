"""Runs a sweep's jobs on Ray.

A local Ray takes seconds to start, so until it is ready this machine's cores work through the
same backlog, in the same sandboxes.
"""

import math
import os
import queue
import time
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import replace

from gearsweep.backlog import Backlog, Shard
from gearsweep.cluster import Cluster, is_local
from gearsweep.config import Config
from gearsweep.errors import ClusterLost, UsageError
from gearsweep_workers.jobs import machine
from gearsweep_workers.jobs.faults import Crashed
from gearsweep_workers.jobs.job import Job, Needs, Plan, Report
from gearsweep_workers.jobs.tasks import Outcome, model_sandbox, run_shard
from gearsweep_workers.jobs.versions import versions
from gearsweep_workers.jobs.worker import InProcess, Worker

_MOST_SAMPLES = 100
_POLL_SECONDS = 0.05
_SHARE_OF_MEMORY = 0.8


def schedule(
    plan: Plan, jobs: Sequence[Job], token: str, config: Config, warn: Callable[[str], None]
) -> Generator[Report, None, None]:
    """Run the jobs, and yield a report on each model. Closing the generator stops everything."""
    compilers = (job.settings.compile for job in jobs)
    resources = {repr(c.resources): c.resources for c in compilers if c and c.resources}
    # Models are spread over many folders, so one from each of the top ones stands for the rest.
    samples = {job.name.split("/")[0] if "/" in job.name else "": job for job in jobs if job.size}
    sources = [job.source for job in samples.values()][:_MOST_SAMPLES]
    needs = Needs(token, sources, versions(), list(resources.values()))
    cores = config.workers or machine.cores()
    slots = min(cores, len(jobs))
    address = config.address or os.environ.get("RAY_ADDRESS")  # As `ray job submit` sets it.
    if is_local(address):
        plan = replace(plan, threads=cores // slots)
    cluster = Cluster(plan, needs, address, config.workers, slots)
    return Scheduler(plan, jobs, cluster, warn).reports()


class LocalPool:
    """Sandboxes on this machine, each watched by a thread."""

    def __init__(self, plan: Plan, slots: int) -> None:
        self._plan = plan
        self._sandboxes = [model_sandbox() for _ in range(slots)]
        self._idle: queue.SimpleQueue[int] = queue.SimpleQueue()
        for index in range(slots):
            self._idle.put(index)
        self._threads = ThreadPoolExecutor(slots)
        self._running: dict[Future[list[Outcome]], int] = {}

    def exchange(self, shards: Sequence[Shard], patience: float) -> dict[int, list[Outcome]]:
        """Start these shards, and return those that have ended, by their numbers."""
        for shard in shards:
            self._running[self._threads.submit(self._run, shard)] = shard.number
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

    def _run(self, shard: Shard) -> list[Outcome]:
        index = self._idle.get()
        try:
            return run_shard(self._plan, shard.jobs, self._sandboxes[index], f"local-{index}")
        finally:
            self._idle.put(index)


class Scheduler:
    def __init__(
        self,
        plan: Plan,
        jobs: Sequence[Job],
        cluster: Cluster,
        warn: Callable[[str], None],
    ) -> None:
        self._plan = plan
        self._backlog = Backlog(jobs)
        self._cluster: Cluster | None = cluster
        self._warn = warn
        self._local_slots = cluster.local_slots
        self._may_work_here = cluster.is_optional
        self._memory = machine.memory_bytes() * _SHARE_OF_MEMORY if cluster.is_local else math.inf
        self._pool = LocalPool(plan, cluster.local_slots)
        self._here: dict[int, Shard] = {}
        self._on_ray: dict[int, Shard] = {}

    def reports(self) -> Generator[Report, None, None]:
        try:
            while self._backlog or self._here or self._on_ray:
                for number, outcomes in self._step().items():
                    shard = self._here.pop(number, None) or self._on_ray.pop(number)
                    for job, outcome in zip(shard.jobs, outcomes, strict=True):
                        yield from self._settle(job, shard, outcome)
        finally:
            self._pool.close()
            if self._cluster:
                self._cluster.close()

    def _step(self) -> dict[int, list[Outcome]]:
        """Fill the free slots, and wait a moment for shards to end."""
        try:
            if self._cluster and self._cluster.is_ready(
                0 if self._may_work_here else _POLL_SECONDS
            ):
                self._pool.rest()
                shards = self._take(self._cluster.slots, self._on_ray)
                ended = self._cluster.exchange(shards, _POLL_SECONDS if self._on_ray else 0)
                return ended | self._pool.exchange([], 0 if self._on_ray else _POLL_SECONDS)
        except ClusterLost as error:
            if not self._may_work_here:
                raise UsageError(f"{error}. Run the same command again to go on") from None
            self._warn(f"{error}. The sweep goes on without Ray")
            self._drop_cluster()
            lost = Crashed(str(error))
            return {n: [lost] * len(shard.jobs) for n, shard in self._on_ray.items()}
        if not self._may_work_here:
            if self._cluster:
                self._cluster.start()
            return {}
        ended = self._pool.exchange(self._take(self._local_slots, self._here), 0)
        if self._cluster and self._backlog:
            self._cluster.start()
        elif self._cluster:  # Everything is under way, so Ray would come too late.
            self._drop_cluster()
        return ended or self._pool.exchange([], _POLL_SECONDS)

    def _take(self, slots: int, running: dict[int, Shard]) -> list[Shard]:
        shards = []
        while len(busy := [*self._here.values(), *self._on_ray.values()]) < slots:
            # A shard that is larger than the machine still gets its try, alone.
            room = self._memory - sum(shard.memory for shard in busy) if busy else math.inf
            if not (shard := self._backlog.take(slots, room)):
                break
            running[shard.number] = shard
            shards.append(shard)
        return shards

    def _settle(self, job: Job, shard: Shard, outcome: Outcome) -> list[Report]:
        if isinstance(outcome, list):
            return outcome
        if self._backlog.retry(job, shard, outcome):
            return []
        return [Worker(self._plan, InProcess(), "driver").fail(job, outcome, time.time())]

    def _drop_cluster(self) -> None:
        if self._cluster:
            self._cluster.close()
        self._cluster = None
