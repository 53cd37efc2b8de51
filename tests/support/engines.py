"""An engine for tests that are not about scheduling."""

import math

from gearsweep_workers.jobs.worker import InProcess, Worker


class ThisProcess:
    """Does each task at once, where a test's patches reach it."""

    slots = cores = resource_slots = 1
    memory = math.inf

    def exchange(self, context, shards):
        worker = Worker(context, InProcess(), "test")
        return {shard.number: list(map(worker.run, shard.tasks)) for shard in shards}

    def close(self):
        pass
