"""What runs on a cluster's nodes. A shard shows signs of life, so that it is timed from outside."""

import threading
from typing import Any

import ray

from gearsweep.scheduling.backlog import Shard
from gearsweep_workers.contract.job import Needs
from gearsweep_workers.files import scratch
from gearsweep_workers.jobs import node

BEAT_SECONDS = 1


class _Heartbeats:
    """Ray does not tell a driver when a task starts, or that its worker has been stopped."""

    def __init__(self) -> None:
        self._alive: set[int] = set()

    def beat(self, shard: int) -> None:
        self._alive.add(shard)

    def take(self) -> set[int]:
        alive, self._alive = self._alive, set()
        return alive


def _shard(needs: Needs, shard: Shard, heartbeats: Any) -> list[Any]:
    def beat() -> None:
        while not has_ended.wait(BEAT_SECONDS):
            heartbeats.beat.remote(shard.number)

    has_ended = threading.Event()
    threading.Thread(target=beat, daemon=True).start()
    try:
        return node.run_shard(needs, shard.tasks)
    finally:
        has_ended.set()


Heartbeats: Any = ray.remote(num_cpus=0, max_restarts=-1)(_Heartbeats)
run_shard: Any = ray.remote(max_retries=0)(_shard)
warm_up: Any = ray.remote(node.warm_up)
check_node: Any = ray.remote(num_cpus=0)(node.check_node)
clear_node: Any = ray.remote(num_cpus=0)(scratch.remove_node_folder)
