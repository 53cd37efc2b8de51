"""Chooses a sweep's engine, and feeds it from the queue."""

import math
import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from gearsweep.common.errors import ClusterLost, UsageError, warn
from gearsweep.planning.request import SweepRequest, make_jobs, narrowed
from gearsweep.scheduling.backlog import Backlog, Shard, estimate_seconds
from gearsweep.scheduling.cluster import Cluster, is_local
from gearsweep.scheduling.engine import Engine
from gearsweep.scheduling.local_pool import LocalPool
from gearsweep_workers.contract.errors import ModelError
from gearsweep_workers.contract.job import Job, JobContext, ModelInfo, Needs, Report
from gearsweep_workers.files.scratch import remove_node_folder
from gearsweep_workers.jobs import compiler, flow, machine, steps
from gearsweep_workers.jobs.tasks import Task
from gearsweep_workers.jobs.worker import InProcess, Worker

_MOST_SAMPLES = 100
_RAY_START_SECONDS = 5


class Scheduler:
    def __init__(self, request: SweepRequest, engine: Engine | None = None) -> None:
        self._request = request
        self.context = JobContext(
            request.output.location, request.versions, request.pass_folders, force=request.force
        )
        self._is_here = request.is_conversion or is_local(request.config.address)
        self._stale: Sequence[Job] = ()
        self._given = engine
        self._engine: Engine | None = None
        # In a new folder all is to do, so processes can load while the driver does.
        if self._is_here and not Path(request.output.ledger).exists():
            self._stale = narrowed(make_jobs(request, {}), request.only)
            if not (self._needs_ray() or self._is_long()):
                self._started()

    def find_compilers(self, jobs: Sequence[Job], token: str) -> None:
        """Learn the identities of each back end, as the workers find it."""
        self.context = replace(self.context, token=token)
        compilers = list({repr(each): each for job in jobs for each in job.compilers}.values())
        # One file from each top folder stands for the rest.
        samples = {job.name.partition("/")[0] * ("/" in job.name): job for job in jobs if job.size}
        sources = [job.source for job in samples.values()][:_MOST_SAMPLES]
        self._needs = Needs(self.context, sources, compilers)
        if compilers and not self._is_here:
            self._engine = cluster = self._cluster()
            found = cluster.compilers
        else:
            try:
                found = {each.text: {compiler.identify(each)} for each in compilers}
            except compiler.Missing as error:
                raise UsageError(str(error)) from None
        self.context = replace(self.context, compilers=dict(found))

    def prepare(self, stale: Sequence[Job]) -> None:
        """Start the engine, if there is anything to do."""
        self._stale = stale
        if stale:
            self._started()
            try:
                steps.check_passes(self.context)
            except ModelError as error:
                raise UsageError(str(error)) from None

    def look(self, jobs: Sequence[Job]) -> Iterator[tuple[Job, list[ModelInfo]]]:
        for job, result in self._map(
            Task(job, Worker.look, answers_for_model=False) for job in jobs
        ):
            yield job, [ModelInfo(job.name)] if isinstance(result, ModelError) else result

    def run(self, jobs: Sequence[Job]) -> Iterator[Report]:
        for job, result in self._map(Task(job, flow.begin) for job in jobs):
            if isinstance(result, ModelError):  # Its worker was lost on every try.
                driver = Worker(self.context, InProcess(), "driver")
                result = driver.fail(job, result, time.time(), may_read=False)
            if result:
                yield replace(result, siblings=job.siblings)

    def close(self) -> None:
        steps.close_pass_sandbox()
        if self._engine:
            self._engine.close()
        self._engine = None
        if self._request.output.is_remote:
            remove_node_folder(self.context.token)

    def _started(self) -> Engine:
        self._engine = self._engine or self._given or self._chosen_engine()
        return self._engine

    def _chosen_engine(self) -> Engine:
        if not self._is_here:
            return self._cluster()
        cores = min(self._workers, machine.cores())
        self.context = replace(self.context, threads=max(1, cores // self._slots))
        if self._needs_ray():
            return self._cluster()
        if self._is_long():
            try:
                return self._cluster()
            except ClusterLost as error:
                warn(f"{error}. The sweep runs without it")
        verifies = any(job.settings.options.verify for job in self._stale)
        # One more than there are models, which a long one will want for its gears.
        return LocalPool(self._workers, busy=self._slots + verifies, verifies=verifies)

    @property
    def _workers(self) -> int:
        return self._request.config.workers or machine.cores()

    @property
    def _slots(self) -> int:
        return min(self._workers, len(self._stale) or 1)

    def _needs_ray(self) -> bool:
        has_resources = any(each.resources for job in self._stale for each in job.compilers)
        is_asked = has_resources or self._request.config.address is not None
        return is_asked and not self._request.is_conversion

    def _is_long(self) -> bool:
        seconds = sum(map(estimate_seconds, self._stale)) / self._slots
        return seconds > 10 * _RAY_START_SECONDS and not self._request.is_conversion

    def _cluster(self) -> Cluster:
        return Cluster(self._needs, self._request.config.address, self._request.config.workers)

    def _map(self, tasks: Iterable[Task]) -> Iterator[tuple[Job, Any]]:
        """Yield what each task comes to in the end, or the error of its last try."""
        backlog = Backlog(tasks)
        running: dict[int, Shard] = {}
        while backlog or running:
            engine, shards = self._started(), []
            while len(running) < engine.slots:
                taken = sum(shard.memory for shard in running.values())
                # A shard that is larger than the machine still gets its try, alone.
                room = engine.memory - taken if taken else math.inf
                has_spare = sum(bool(s.resources) for s in running.values()) < engine.resource_slots
                if not (shard := backlog.take(engine.slots, room, may_take_resources=has_spare)):
                    break
                running[shard.number] = shard
                shards.append(shard)
            patience = backlog.seconds / engine.cores if engine.cores > 1 else math.inf
            context = replace(self.context, slots=engine.cores, patience=patience)
            for number, results in engine.exchange(context, shards).items():
                shard = running.pop(number)
                for task, result in zip(shard.tasks, results, strict=True):
                    if backlog.settle(task, result, shard):
                        yield task.job, result
