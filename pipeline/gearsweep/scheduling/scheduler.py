"""Runs a sweep's jobs on Ray.

A local Ray takes seconds to start, so until it is ready this machine's cores work through the
same backlog, in the same sandboxes.
"""

import math
import time
from collections.abc import Generator, Sequence
from dataclasses import replace

from gearsweep.errors import ClusterLost, UsageError, warn
from gearsweep.planning.order import Order
from gearsweep.scheduling.backlog import Backlog, Shard
from gearsweep.scheduling.cluster import Cluster, is_local
from gearsweep.scheduling.local_pool import LocalPool
from gearsweep_workers.jobs import machine
from gearsweep_workers.jobs.faults import Crashed
from gearsweep_workers.jobs.job import Job, Needs, Report
from gearsweep_workers.jobs.tasks import Outcome
from gearsweep_workers.jobs.versions import versions
from gearsweep_workers.jobs.worker import InProcess, Worker

_MOST_SAMPLES = 100
_POLL_SECONDS = 0.05
_QUIET_SECONDS = 30
_SHARE_OF_MEMORY = 0.8

_Ended = dict[int, list[Outcome]]


class Scheduler:
    def __init__(self, order: Order, jobs: Sequence[Job], token: str, pool: LocalPool) -> None:
        address, needs = order.config.address, _needs(jobs, token)
        self._plan, workers, self._memory = order.plan, order.config.workers, math.inf
        self._local_slots = min(order.local_slots, len(jobs))
        if is_local(address):
            cores = min(workers or machine.cores(), machine.cores())
            # A second thread lets the last, slow model use a core that has run out of models.
            threads = max(min(2, cores), cores // self._local_slots)
            self._plan = replace(self._plan, threads=threads)
            workers, self._memory = self._local_slots, machine.memory_bytes() * _SHARE_OF_MEMORY
        self._may_work_here = address is None and is_local(address) and not needs.resources
        self._cluster = Cluster(self._plan, needs, address, workers)
        self._backlog = Backlog(jobs)
        self._pool = pool
        self._here: dict[int, Shard] = {}
        self._on_ray: dict[int, Shard] = {}

    def reports(self) -> Generator[Report, None, None]:
        """Run the jobs, and yield a report on each model. Closing this stops everything."""
        try:
            while self._backlog or self._here or self._on_ray:
                for number, outcomes in self._step().items():
                    shard = self._here.pop(number, None) or self._on_ray.pop(number)
                    for job, outcome in zip(shard.jobs, outcomes, strict=True):
                        yield from self._settle(job, shard, outcome)
        finally:
            self._pool.close()
            self._cluster.close()

    def _step(self) -> _Ended:
        """Fill the free slots, and wait a moment for shards to end."""
        try:
            if not self._may_work_here:
                self._wait_for_ray()
            return self._step_on_ray() if self._cluster.is_ready(0) else self._step_here()
        except ClusterLost as error:
            if not self._may_work_here:
                raise UsageError(str(error)) from None
            warn(f"{error}. The sweep goes on without Ray")
            self._cluster.close()
            return {n: [Crashed(str(error))] * len(lost.jobs) for n, lost in self._on_ray.items()}

    def _wait_for_ray(self) -> None:
        self._cluster.start()
        while not self._cluster.is_ready(_QUIET_SECONDS):
            warn("still waiting for Ray to offer a free core: see `ray status`")

    def _step_here(self) -> _Ended:
        self._pool.submit(self._plan, self._take(self._local_slots, self._here))
        if self._backlog:
            self._cluster.start()
        else:  # Everything is under way, so Ray would come too late.
            self._cluster.close()
        return self._pool.collect(_POLL_SECONDS)

    def _step_on_ray(self) -> _Ended:
        self._pool.rest()
        shards = self._take(self._cluster.slots, self._on_ray)
        if not self._on_ray:
            return self._pool.collect(_POLL_SECONDS)
        return self._cluster.exchange(shards, _POLL_SECONDS) | self._pool.collect(0)

    def _take(self, slots: int, running: dict[int, Shard]) -> list[Shard]:
        busy = [*self._here.values(), *self._on_ray.values()]
        taken, shards = sum(shard.memory for shard in busy), []
        for _ in range(slots - len(busy)):
            # A shard that is larger than the machine still gets its try, alone.
            if not (
                shard := self._backlog.take(slots, self._memory - taken if taken else math.inf)
            ):
                break
            running[shard.number] = shard
            shards.append(shard)
            taken += shard.memory
        return shards

    def _settle(self, job: Job, shard: Shard, outcome: Outcome) -> list[Report]:
        if isinstance(outcome, list):
            return outcome
        if self._backlog.retry(job, shard, outcome):
            return []
        return [Worker(self._plan, InProcess(), "driver").fail(job, outcome, time.time())]


def _needs(jobs: Sequence[Job], token: str) -> Needs:
    compilers = (job.settings.compile for job in jobs)
    resources = {repr(c.resources): c.resources for c in compilers if c and c.resources}
    # One file from each top folder stands for the rest.
    samples = {job.name.split("/")[0] if "/" in job.name else "": job for job in jobs if job.size}
    sources = [job.source for job in samples.values()][:_MOST_SAMPLES]
    return Needs(token, sources, versions(), list(resources.values()))
