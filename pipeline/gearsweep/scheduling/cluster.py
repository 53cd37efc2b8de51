"""The engine that is Ray.

Ray's own driver runs in a child process. That keeps its imports, its threads and its signal
handlers out of the user's program, and lets a sweep drop it at any moment, even halfway up.
"""

from __future__ import annotations

import math
import os
import site
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from gearsweep.common.errors import ClusterLost, warn
from gearsweep.scheduling.backlog import Shard
from gearsweep.scheduling.engine import Ended
from gearsweep_workers.contract.errors import ModelError
from gearsweep_workers.contract.job import JobContext, Needs
from gearsweep_workers.contract.receipts import Identity
from gearsweep_workers.files.scratch import SHORT_PARENT, scratch_folder
from gearsweep_workers.jobs.sandbox import Sandbox
from gearsweep_workers.jobs.worker import Caller, InProcess

if TYPE_CHECKING:
    from gearsweep.scheduling.ray_pool import RayPool

T = TypeVar("T")

LOCAL = "local"
_CALL_SECONDS, _QUIET_SECONDS, _CLOSE_SECONDS = 900, 30, 6
_SHARDS_PER_CORE = 2
_ENV = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0"}


class Cluster:
    memory: float = math.inf

    def __init__(self, needs: Needs, address: str | None, workers: int | None) -> None:
        """Connect, or start a Ray on this machine, and check every node."""
        self._token, self._workers = needs.context.token, workers
        self._thread = ThreadPoolExecutor(1)  # Ctrl-C then never breaks into a call.
        self._caller: Caller = InProcess()
        with ExitStack() as stack:
            stack.callback(self._thread.shutdown, wait=False)
            env, home = _ENV, None
            if is_local(address):
                home = str(Path.home())
                env = _ENV | _local_environment(stack.enter_context(scratch_folder(SHORT_PARENT)))
            if not in_ray_session():
                self._caller = sandbox = Sandbox([], env, may_stop=True)  # Ray sees to its own.
                stack.callback(sandbox.close)
            opened = self._call(_open, needs, address, workers, home)
            while not wait([opened], _QUIET_SECONDS).done:
                warn("still waiting for Ray to offer a free core: see `ray status`")
            cores, self.compilers = opened.result()
            self._resize(cores)
            self._stack = stack.pop_all()

    def exchange(self, context: JobContext, shards: Sequence[Shard]) -> Ended:
        ended, cores, warnings = self._call(_exchange, context, shards).result()
        self._resize(cores)
        warn(*warnings)
        return ended

    def close(self) -> None:
        with self._stack, suppress(ClusterLost, TimeoutError):
            self._call(_close).result(_CLOSE_SECONDS)

    def _resize(self, cores: int) -> None:
        """The surplus of shards hides the round trip, and shows an autoscaler the demand."""
        self.slots = self._workers or cores * _SHARDS_PER_CORE
        self.cores = self.resource_slots = min(cores, self.slots)

    def _call(self, function: Callable[..., T], *arguments: Any) -> Future[T]:
        def call() -> T:
            try:
                return self._caller.call(function, self._token, *arguments, timeout=_CALL_SECONDS)
            except ModelError as error:
                raise ClusterLost(f"Ray stopped: {error}") from None

        return self._thread.submit(call)


def is_local(address: str | None) -> bool:
    return address in (None, LOCAL) and not in_ray_session()


def in_ray_session() -> bool:
    """Say whether the user's program has connected to Ray itself, which a sweep then shares."""
    return "ray" in sys.modules and bool(sys.modules["ray"].is_initialized())


def _local_environment(folder: Path) -> dict[str, str]:
    """Return the settings of a Ray that is private to one sweep, and contacts nothing."""
    # A head queries the cloud metadata addresses unless it finds this file in its home.
    (folder / "ray_bootstrap_config.yaml").write_text("{}")
    env = {
        "HOME": str(folder),
        "RAY_TMPDIR": str(folder),
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Despite its name: listen on loopback only.
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": os.urandom(32).hex(),
        "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0",  # Hide no GPU, as without Ray.
        "RAY_memory_monitor_refresh_ms": "0",  # Sandboxes watch their own models.
        "RAY_process_group_cleanup_enabled": "0",  # Workers stay in our group, and die with it.
    }
    if site.getusersitepackages() in sys.path:  # Python would look for them in the new home.
        env["PYTHONUSERBASE"] = site.getuserbase()
    return env


# The rest runs beside Ray's driver, where each sweep's pool is kept between calls.

_pools: dict[str, RayPool] = {}


def _open(token: str, *session: Any) -> tuple[int, dict[str, set[Identity]]]:
    from gearsweep.scheduling.ray_pool import RayPool

    _pools[token] = pool = RayPool(*session)
    return pool.cores, pool.compilers


def _exchange(
    token: str, context: JobContext, shards: Sequence[Shard]
) -> tuple[Ended, int, list[str]]:
    pool, warnings = _pools[token], list[str]()
    return pool.exchange(context, shards, warnings.append), pool.cores, warnings


def _close(token: str) -> None:
    if pool := _pools.pop(token, None):  # It is gone if Ray stopped.
        pool.close()
