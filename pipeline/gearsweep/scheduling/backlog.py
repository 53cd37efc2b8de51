"""The one queue. It deals tasks out in shards, tries them again, and joins their results.

What follows from a running model goes before any new one, so few models are under way at a time.
Among new ones, the slowest go first, and small ones travel together.
"""

import itertools
from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from gearsweep_workers.contract.errors import ModelError
from gearsweep_workers.contract.faults import Lost
from gearsweep_workers.contract.job import Job
from gearsweep_workers.jobs.tasks import Fork, Task

_SHARD_JOBS = 64
_SHARD_BYTES = 16 << 20
_SHARD_SECONDS = 1
_SHARDS_LEFT_PER_SLOT = 4
_BASE_MEMORY = 250_000_000
_ALL_MEMORY = 1 << 60


@dataclass(frozen=True)
class Shard:
    number: int
    tasks: list[Task]
    memory: int

    @property
    def resources(self) -> dict[str, float]:
        return self.tasks[0].resources


@dataclass
class _Join:
    then: Task
    results: list[Any]
    missing: int


def estimate_memory(job: Job) -> int:
    """Guess a job's peak. Weights stay on disk, unless they are run or transformed."""
    options = job.settings.options
    copies = 4 if options.verify else 2 if options.layout != "onnx" else 0.25
    estimate = _BASE_MEMORY + (0 if job.is_packed else int(copies * job.weight_bytes))
    return min(estimate, job.settings.memory or estimate)


def estimate_seconds(job: Job) -> float:
    """Guess a job's time on one core: as in the last sweep, or as the benchmarks' zoo takes."""
    per_model, per_gigabyte = (0.01, 15) if job.settings.options.verify else (0.005, 3)
    return job.last_seconds or per_model + per_gigabyte * job.weight_bytes / 1e9


class Backlog:
    def __init__(self, tasks: Iterable[Task]) -> None:
        self._new: deque[tuple[float, Task]] = deque()
        self._following: deque[Task] = deque()
        self._needing_resources: deque[Task] = deque()
        self._joins: dict[int, _Join] = {}
        self._numbers = itertools.count()
        self.seconds = 0.0
        """How long the new tasks are expected to take."""
        self._add_new(tasks)

    def __bool__(self) -> bool:
        return bool(self._new or self._following or self._needing_resources)

    def take(self, slots: int, room: float, *, may_take_resources: bool = True) -> Shard | None:
        """Return a shard that needs no more memory than `room`, if there is one."""
        lane = (may_take_resources and self._needing_resources) or self._following
        if lane:  # Nothing overtakes these, or the room that they need might never come.
            memory = _ALL_MEMORY if lane[0].is_alone else estimate_memory(lane[0].job)
            return Shard(next(self._numbers), [lane.popleft()], memory) if memory <= room else None
        # Gears that are made far ahead of their compiles would only wait in staging.
        if not self._new or len(self._needing_resources) > slots * _SHARDS_LEFT_PER_SLOT:
            return None
        end = next((end for end in (0, -1) if estimate_memory(self._new[end][1].job) <= room), None)
        if end is None:
            return None
        # Shards shrink towards the end, so that all slots finish together.
        most = min(_SHARD_JOBS, len(self._new) // (slots * _SHARDS_LEFT_PER_SLOT))
        tasks, size = list[Task](), 0
        while not tasks or (len(tasks) < most and size + _load(*self._new[end]) <= _SHARD_BYTES):
            seconds, task = self._new.pop() if end else self._new.popleft()
            self.seconds, size = self.seconds - seconds, size + _load(seconds, task)
            tasks.append(task)
        return Shard(next(self._numbers), tasks, max(estimate_memory(t.job) for t in tasks))

    def settle(self, task: Task, result: Any, shard: Shard) -> bool:
        """Take what came of a task. Say whether that is final, and not another task's to use."""
        if isinstance(result, Fork):
            self._fork(result.tasks, replace(result.then, reply_to=task.reply_to))
            return False
        if isinstance(result, ModelError):
            # In company, it may not have been the one at fault.
            is_bystander = isinstance(result, Lost) and len(shard.tasks) > 1
            if again := task if is_bystander else task.again(result):
                self._follow(again)
                return False
        if task.reply_to:
            join = self._joins[number := task.reply_to[0]]
            join.results[task.reply_to[1]] = None if task.answers_for_model else result
            join.missing -= 1
            self._join(number)
        return task.answers_for_model or not task.reply_to

    def _fork(self, tasks: Sequence[Task], then: Task) -> None:
        self._joins[number := next(self._numbers)] = _Join(then, [None] * len(tasks), len(tasks))
        tasks = [replace(task, reply_to=(number, at)) for at, task in enumerate(tasks)]
        self._add_new(task for task in tasks if task.answers_for_model)
        for task in tasks:
            if not task.answers_for_model:
                self._follow(task)
        self._join(number)

    def _join(self, number: int) -> None:
        if not self._joins[number].missing:
            join = self._joins.pop(number)
            work = partial(join.then.work, results=join.results)
            self._following.appendleft(replace(join.then, work=work))

    def _follow(self, task: Task) -> None:
        (self._needing_resources if task.resources else self._following).append(task)

    def _add_new(self, tasks: Iterable[Task]) -> None:
        timed = sorted(((estimate_seconds(t.job), t) for t in tasks), key=lambda each: -each[0])
        self._new.extendleft(reversed(timed))
        self.seconds += sum(seconds for seconds, _ in timed)


def _load(seconds: float, task: Task) -> int:
    """What a task counts for in a shard. One that was slow fills it."""
    return _SHARD_BYTES + 1 if seconds > _SHARD_SECONDS else task.job.weight_bytes
