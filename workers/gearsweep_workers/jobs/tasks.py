"""What the one queue holds: tasks, each of which gives a result or the tasks that follow it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

from gearsweep_workers.contract.errors import ModelError
from gearsweep_workers.contract.faults import Crowded, Fault
from gearsweep_workers.contract.job import Job
from gearsweep_workers.contract.settings import Backend


@dataclass(frozen=True, slots=True)
class Task:
    job: Job
    work: Callable[..., Any]
    """Takes a `Worker` and the job. It may be done twice, and on any node."""
    answers_for_model: bool = True
    """It gives a `Report` in the end, also if it fails. Otherwise an error is its result."""
    backend: Backend | None = None
    """What its node must have."""
    failures: int = 0
    is_alone: bool = False
    """Nothing runs beside it, so whatever runs out is its own doing."""
    reply_to: tuple[int, int] | None = None
    """The queue's own note of the fork that waits for it, and of its place there."""

    @property
    def resources(self) -> dict[str, float]:
        return self.backend.resources if self.backend else {}

    def again(self, error: ModelError) -> Self | None:
        """Return its next try, unless it has had all that this fault allows."""
        if isinstance(error, Crowded):
            return None if self.is_alone else replace(self, is_alone=True)
        may_pass = isinstance(error, Fault) and self.failures + 1 < error.attempts
        return replace(self, failures=self.failures + 1) if may_pass else None


class Fork(NamedTuple):
    """A task's result is to be that of `then`, whose work gets the `results` of these tasks."""

    tasks: Sequence[Task]
    then: Task
