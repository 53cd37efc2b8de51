"""Runs shards as Ray tasks, each with a core, its memory and its compiler's resources."""

import logging
import socket
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import ray
from ray.exceptions import (
    GetTimeoutError,
    OutOfMemoryError,
    RayError,
    RayTaskError,
    RuntimeEnvSetupError,
)
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from gearsweep.common.errors import ClusterLost, UsageError
from gearsweep.scheduling import ray_tasks
from gearsweep.scheduling.backlog import Shard
from gearsweep.scheduling.engine import Ended
from gearsweep_workers.contract.errors import ModelError
from gearsweep_workers.contract.faults import Lost, MachineOutOfMemory
from gearsweep_workers.contract.job import JobContext, Needs
from gearsweep_workers.contract.receipts import Identity
from gearsweep_workers.files import stores
from gearsweep_workers.jobs import machine
from gearsweep_workers.jobs.node import Unfit

PATIENCE_SECONDS = 600
"""How long a sweep waits for a cluster that has no node to give it."""
_SURVEY_SECONDS = 2
_POLL_SECONDS = 0.2
_SILENCE_SECONDS, _LEAST_SILENCE_SECONDS = 30, 5 * ray_tasks.BEAT_SECONDS
_LEAST_OBJECT_STORE_BYTES = 80 << 20

Resources = dict[str, float]


class _Host(NamedTuple):
    name: str
    resources: Resources

    def has(self, wanted: Resources) -> bool:
        return all(self.resources.get(name, 0) >= amount for name, amount in wanted.items())


class _Task(NamedTuple):
    shard: Shard
    wanted: Resources
    shunned: int
    """How many nodes were known to be unfit when it was sent."""


class RayPool:
    def __init__(
        self, needs: Needs, address: str | None, workers: int | None, home: str | None
    ) -> None:
        """Connect. With a `home` for its workers, a local Ray is started instead."""
        self._needs = needs
        self._running: dict[Any, _Task] = {}
        self._heard: dict[int, float] = {}
        """When each shard that has started was last known to be alive."""
        self._hosts: dict[str, _Host] = {}
        self._unfit: set[str] = set()
        self._surveyed = self._last_placeable = self._last_heard = time.monotonic()
        self.compilers: dict[str, set[Identity]] = defaultdict(set)
        """The identities that each compiler has on the nodes that can run it."""
        if not ray.is_initialized():
            _connect(address, workers, home)
        self._survey()
        for compiler in needs.compilers:
            if compiler.resources and not self._able(compiler.resources):
                wanted = compiler.resources
                raise UsageError(f"no node has the resources that [compile] asks for: {wanted}")
        if not self._hosts:
            self._await_a_node()
        for obstacle in self._check_nodes(needs):
            raise UsageError(obstacle)
        self._heartbeats = ray_tasks.Heartbeats.remote()
        self._beats = self._heartbeats.take.remote()

    @property
    def cores(self) -> int:
        return max(1, int(sum(host.resources["CPU"] for host in self._hosts.values())))

    def exchange(
        self, context: JobContext, shards: Sequence[Shard], warn: Callable[[str], None]
    ) -> Ended:
        ended: Ended = {}
        if time.monotonic() - self._surveyed > _SURVEY_SECONDS:
            self._survey()
            for shard in self._silent():
                if self._heard.pop(shard.number, None):
                    ended[shard.number] = [Lost("its worker went silent")] * len(shard.tasks)
                else:
                    self._submit(context, shard)
        for shard in shards:
            self._submit(context, shard)
        references = list(self._running)
        if ended or not ray.wait(references, timeout=_POLL_SECONDS)[0]:
            return ended
        self._last_heard = time.monotonic()
        for reference in ray.wait(references, num_returns=len(references), timeout=0)[0]:
            shard, _, shunned = self._running.pop(reference)
            self._heard.pop(shard.number, None)
            try:
                ended[shard.number] = ray.get(reference)
            except RayError as error:
                # A task raises only where its node is at fault, which is no reason to fail a model.
                is_refusal = isinstance(error, RayTaskError | RuntimeEnvSetupError)
                if is_refusal and shunned == len(self._unfit):
                    self._survey()
                    for obstacle in self._check_nodes(self._needs_of(shard)):
                        warn(f"{obstacle}. The sweep goes on without it")
                if is_refusal and shunned < len(self._unfit):
                    self._submit(context, shard)
                else:
                    ended[shard.number] = [_loss(error)] * len(shard.tasks)
        return ended

    def close(self) -> None:
        """Interrupt what is running, and give it a moment to clear its scratch files."""
        for reference in self._running:
            ray.cancel(reference)
        if self._running:
            ray.wait(list(self._running), num_returns=len(self._running), timeout=2)
        ray.kill(self._heartbeats)
        if stores.is_remote(self._needs.context.output) and self._hosts:
            places = (NodeAffinitySchedulingStrategy(node, soft=False) for node in self._hosts)
            tasks = (ray_tasks.clear_node.options(scheduling_strategy=there) for there in places)
            cleared = [each.remote(self._needs.context.token) for each in tasks]
            ray.wait(cleared, num_returns=len(cleared), timeout=2)

    def _silent(self) -> Iterator[Shard]:
        """End the shards whose workers have stopped, and yield them.

        One that never began may only be waiting its turn, unless none of the others runs either.
        """
        if not ray.wait([self._beats], timeout=0)[0]:
            return
        now, beats, self._beats = time.monotonic(), self._beats, self._heartbeats.take.remote()
        try:
            alive = ray.get(beats)
        except RayError:  # The listener was lost, and Ray starts another.
            alive = set(self._heard)
        self._last_heard = now if alive else self._last_heard
        is_stuck = now - self._last_heard > _SILENCE_SECONDS
        for reference, (shard, _, _) in list(self._running.items()):
            if shard.number in alive:
                self._heard[shard.number] = now
            timeout = max(shard.tasks[0].job.settings.timeout, _LEAST_SILENCE_SECONDS)
            if is_stuck or now - self._heard.get(shard.number, now) > min(
                timeout, _SILENCE_SECONDS
            ):
                ray.cancel(reference, force=True)
                del self._running[reference]
                yield shard
        self._last_heard = now if is_stuck else self._last_heard

    def _submit(self, context: JobContext, shard: Shard) -> None:
        wanted = {"CPU": 1} | shard.resources
        # A shard that is larger than any node still gets its try, alone on the largest.
        most = max((host.resources.get("memory", 0) for host in self._able(wanted)), default=0)
        wanted["memory"] = int(min(shard.memory, most))
        custom, shunned = dict(wanted), ",".join(self._unfit)
        task = ray_tasks.run_shard.options(
            num_cpus=custom.pop("CPU"),
            num_gpus=custom.pop("GPU", 0),
            memory=custom.pop("memory") or None,
            resources=custom,
            label_selector={"ray.io/node-id": f"!in({shunned})"} if shunned else {},
        )
        needs = replace(self._needs_of(shard), context=context)
        reference = task.remote(needs, shard, self._heartbeats)
        self._running[reference] = _Task(shard, wanted, len(self._unfit))

    def _needs_of(self, shard: Shard) -> Needs:
        """A node is to blame only for a source that the driver can still see."""
        mounted = [t.job.source for t in shard.tasks if not stores.is_remote(t.job.source)]
        compilers = [task.backend for task in shard.tasks if task.backend]
        return replace(self._needs, sources=list(filter(stores.stat, mounted)), compilers=compilers)

    def _able(self, wanted: Resources) -> list[_Host]:
        return [host for host in self._hosts.values() if host.has(wanted)]

    def _survey(self) -> None:
        """Learn which nodes there are, and see to the shards that none of them could take."""
        self._surveyed = time.monotonic()
        self._hosts = {
            node["NodeID"]: _Host(
                f"{node['NodeManagerHostname']} ({node['NodeManagerAddress']})", node["Resources"]
            )
            for node in ray.nodes()
            if node["Alive"] and node["Resources"].get("CPU") and node["NodeID"] not in self._unfit
        }
        stranded = False
        for reference, task in list(self._running.items()):
            if self._able(task.wanted):
                continue
            if self._able(task.wanted | {"memory": 0}):  # Only its largest node is gone.
                ray.cancel(reference)
            else:
                stranded = True
        if not stranded:
            self._last_placeable = self._surveyed
        elif self._surveyed - self._last_placeable > PATIENCE_SECONDS:
            raise ClusterLost(f"for {PATIENCE_SECONDS} s no node of the cluster could take a model")

    def _await_a_node(self) -> None:
        try:
            ray.get(
                ray_tasks.warm_up.remote(), timeout=PATIENCE_SECONDS
            )  # An autoscaler adds one for it.
        except GetTimeoutError:
            raise ClusterLost(f"for {PATIENCE_SECONDS} s the cluster had no core to give") from None
        except RayError as error:
            raise ClusterLost(f"Ray's workers did not start: {_last_line(error)}") from None
        self._survey()

    def _check_nodes(self, needs: Needs) -> Iterator[str]:
        """Shun each node that lacks something, and say what."""
        checks = {}
        for node, host in self._hosts.items():
            own = replace(needs, compilers=[c for c in needs.compilers if host.has(c.resources)])
            there = NodeAffinitySchedulingStrategy(node, soft=False)
            checks[node] = ray_tasks.check_node.options(scheduling_strategy=there).remote(own)
        for node, reference in checks.items():
            try:
                for compiler, identity in ray.get(reference).items():
                    self.compilers[compiler].add(identity)
                continue
            except (RayTaskError, RuntimeEnvSetupError) as error:
                cause = getattr(error, "cause", None)
                missing = f"cannot run gearsweep ({_last_line(error)}): install it on every node"
                obstacle = str(cause) if isinstance(cause, Unfit) else missing
            except RayError:
                continue  # The node has just gone, and will get no shard.
            self._unfit.add(node)
            yield f"the cluster's node {self._hosts.pop(node).name} {obstacle}"


def _connect(address: str | None, workers: int | None, home: str | None) -> None:
    quiet = {"log_to_driver": False, "logging_level": logging.ERROR}
    if home:
        try:
            ray.init(
                "local",
                num_cpus=max(workers or 1, machine.cores()),
                include_dashboard=False,
                object_store_memory=_LEAST_OBJECT_STORE_BYTES,
                runtime_env={"env_vars": {"HOME": home}},
                **quiet,
            )
        except Exception as error:  # Ray raises plain Exceptions here.
            raise ClusterLost(f"a local Ray did not start: {error}") from None
        return
    _check_address(address or "")
    try:
        ray.init(address, **quiet)
    except (ConnectionError, RuntimeError, ValueError, RayError) as error:
        # Ray 2.53 gives no reason when its token is refused.
        reason = str(error) or "if it has a token, set RAY_AUTH_MODE and RAY_AUTH_TOKEN"
        raise ClusterLost(f"cannot connect to Ray at {address}: {reason}") from None


def _loss(error: Exception) -> ModelError:
    if isinstance(error, OutOfMemoryError):
        return MachineOutOfMemory("its node ran out of memory: use a larger one")
    return Lost(f"its worker or node was lost ({type(error).__name__})")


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
