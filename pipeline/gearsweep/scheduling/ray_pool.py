"""Runs shards as Ray tasks, each with a core, its memory and its compiler's resources."""

import logging
import socket
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import ray
from ray.exceptions import GetTimeoutError, OutOfMemoryError, RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from gearsweep.errors import ClusterLost, UsageError
from gearsweep.scheduling.backlog import Shard
from gearsweep.scheduling.ray_head import start_node
from gearsweep.scheduling.ray_worker import skip_optional_serializers
from gearsweep_workers.errors import ModelError
from gearsweep_workers.jobs import tasks
from gearsweep_workers.jobs.faults import Crashed, MachineOutOfMemory
from gearsweep_workers.jobs.job import Needs, Plan

PATIENCE_SECONDS = 600
"""How long a sweep waits for a cluster that has no node to give it."""
_SURVEY_SECONDS = 2
_SHARDS_PER_CORE = 2  # The surplus hides the round trip, and shows an autoscaler the demand.

_run_shard: Any = ray.remote(max_retries=0)(tasks.run_shard_on_ray)
_warm_up: Any = ray.remote(tasks.warm_up)
_find_obstacle: Any = ray.remote(num_cpus=0)(tasks.find_obstacle)

_Resources = dict[str, float]


class RayPool:
    def __init__(
        self, plan: Plan, needs: Needs, address: str | None, workers: int | None, home: Path | None
    ) -> None:
        """Connect. With a `home`, a local Ray is started in that folder first."""
        self._plan = plan
        self._workers = workers
        self._running: dict[Any, tuple[Shard, _Resources]] = {}
        self._nodes: dict[str, tuple[str, _Resources]] = {}
        self._surveyed = self._last_placeable = time.monotonic()
        if home:
            skip_optional_serializers()
            try:
                address = start_node(home, num_cpus=workers)
            except Exception as error:  # Ray raises plain Exceptions here.
                raise ClusterLost(f"a local Ray did not start: {error}") from None
        elif address:
            _check_address(address)
        try:
            if not ray.is_initialized():
                ray.init(address, log_to_driver=False, logging_level=logging.ERROR)
        except (ConnectionError, RuntimeError, ValueError, RayError) as error:
            raise ClusterLost(f"cannot connect to Ray at {address}: {error}") from None
        self._survey()
        self._check_nodes(needs, is_local=bool(home))

    @property
    def slots(self) -> int:
        cores = int(sum(resources["CPU"] for _, resources in self._nodes.values()))
        return self._workers or max(1, cores * _SHARDS_PER_CORE)

    def exchange(self, shards: Sequence[Shard], patience: float) -> dict[int, list[tasks.Outcome]]:
        if time.monotonic() - self._surveyed > _SURVEY_SECONDS:
            self._survey()
        for shard in shards:
            self._submit(shard)
        references = list(self._running)
        if not references or not ray.wait(references, timeout=patience)[0]:
            return {}
        done, _ = ray.wait(references, num_returns=len(references), timeout=0)
        shards_done = {reference: self._running.pop(reference)[0] for reference in done}
        return {shard.number: _outcomes(ref, shard) for ref, shard in shards_done.items()}

    def close(self) -> None:
        """Interrupt what is running, and give it a moment to clear its scratch files."""
        for reference in self._running:
            ray.cancel(reference)
        if self._running:
            ray.wait(list(self._running), num_returns=len(self._running), timeout=2)

    def _submit(self, shard: Shard) -> None:
        wanted = {"CPU": 1} | shard.resources
        # A shard that is larger than any node still gets its try, alone on the largest.
        most = max((node.get("memory", 0) for node in self._able(wanted)), default=0)
        wanted["memory"] = int(min(shard.memory, most))
        custom = dict(wanted)
        task = _run_shard.options(
            num_cpus=custom.pop("CPU"),
            num_gpus=custom.pop("GPU", 0),
            memory=custom.pop("memory") or None,
            resources=custom,
        )
        self._running[task.remote(self._plan, shard.jobs)] = (shard, wanted)

    def _able(self, wanted: _Resources) -> list[_Resources]:
        return [
            node
            for _, node in self._nodes.values()
            if all(node.get(name, 0) >= amount for name, amount in wanted.items())
        ]

    def _survey(self) -> None:
        """Learn which nodes there are, and see to the shards that none of them could take."""
        self._surveyed = time.monotonic()
        self._nodes = {
            node["NodeID"]: (node["NodeManagerHostname"], node["Resources"])
            for node in ray.nodes()
            if node["Alive"] and node["Resources"].get("CPU")
        }
        stranded = False
        for reference, (_, wanted) in list(self._running.items()):
            if self._able(wanted):
                continue
            if self._able(wanted | {"memory": 0}):  # Only its largest node is gone.
                ray.cancel(reference)
            else:
                stranded = True
        if not stranded:
            self._last_placeable = self._surveyed
        elif self._surveyed - self._last_placeable > PATIENCE_SECONDS:
            raise ClusterLost(f"for {PATIENCE_SECONDS} s no node of the cluster could take a model")

    def _check_nodes(self, needs: Needs, is_local: bool) -> None:
        for wanted in needs.resources:
            if not self._able(wanted):
                raise UsageError(f"no node has the resources that [compile] asks for: {wanted}")
        try:
            if is_local or not self._nodes:  # A waiting task makes an autoscaler add a node.
                ray.get([_warm_up.remote() for _ in range(self.slots)], timeout=PATIENCE_SECONDS)
                self._survey()
        except GetTimeoutError:
            raise ClusterLost(f"for {PATIENCE_SECONDS} s the cluster had no core to give") from None
        except RayError as error:
            raise ClusterLost(f"Ray's workers did not start: {_last_line(error)}") from None
        checks = {
            _find_obstacle.options(
                scheduling_strategy=NodeAffinitySchedulingStrategy(node, soft=False)
            ).remote(self._plan.output, needs): host
            for node, (host, _) in self._nodes.items()
            if not is_local
        }
        for reference, host in checks.items():
            try:
                obstacle = ray.get(reference)
            except (ray.exceptions.RayTaskError, ray.exceptions.RuntimeEnvSetupError) as error:
                obstacle = f"cannot run gearsweep ({_last_line(error)}): install it on every node"
            except RayError:
                continue  # The node has just gone, and will get no shard.
            if obstacle:
                raise UsageError(f"the cluster's node {host} {obstacle}")


def _outcomes(reference: Any, shard: Shard) -> list[tasks.Outcome]:
    lost: ModelError
    try:
        return list(ray.get(reference))
    except OutOfMemoryError:
        lost = MachineOutOfMemory("its node ran out of memory: use a larger one")
    except RayError as error:
        lost = Crashed(f"its worker or node was lost ({type(error).__name__})")
    return [lost] * len(shard.jobs)


def _check_address(address: str) -> None:
    """Fail at once where Ray would go on trying for minutes."""
    if address.startswith(("http://", "https://")):
        raise UsageError(
            f"{address} is for `ray job submit`: --address takes the head's HOST:6379, or auto"
        )
    parts = urlsplit(address if "://" in address else f"//{address}")
    with suppress(ValueError):  # Ray explains a malformed address itself.
        if parts.port:
            try:
                socket.create_connection((parts.hostname, parts.port), timeout=10).close()
            except OSError as error:
                raise ClusterLost(f"cannot connect to Ray at {address}: {error}") from None


def _last_line(error: Exception) -> str:
    return str(error).strip().rpartition("\n")[2]
