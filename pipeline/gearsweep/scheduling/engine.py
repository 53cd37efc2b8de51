"""Where a sweep's shards run. One engine serves a whole sweep."""

from collections.abc import Sequence
from typing import Any, Protocol

from gearsweep.scheduling.backlog import Shard
from gearsweep_workers.contract.job import JobContext

Ended = dict[int, list[Any]]
"""What came of each task of some shards, by the shards' numbers."""


class Engine(Protocol):
    slots: int
    """How many shards to keep in flight."""
    cores: int
    """How many of them can run at once."""
    resource_slots: int
    """How many of them may ask for a compiler's `resources`."""
    memory: float
    """The bytes that they may need together, or infinity if the engine sees to that."""

    def exchange(self, context: JobContext, shards: Sequence[Shard]) -> Ended:
        """Start these shards, wait a moment, and return those that have ended."""

    def close(self) -> None:
        """Stop whatever is running."""
