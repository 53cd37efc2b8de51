"""The driver's handle on Ray.

Ray's own driver runs in a child process. That keeps its imports, its threads and its signal
handlers out of the user's program, and lets a sweep drop it at any moment, even halfway up.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import ExitStack, suppress
from typing import TYPE_CHECKING, Any, TypeVar

from gearsweep.errors import ClusterLost
from gearsweep.scheduling.backlog import Shard
from gearsweep_workers.errors import ModelError
from gearsweep_workers.jobs.job import Needs, Plan
from gearsweep_workers.jobs.sandbox import Sandbox
from gearsweep_workers.jobs.scratch import scratch_folder
from gearsweep_workers.jobs.tasks import Outcome
from gearsweep_workers.jobs.worker import Caller, InProcess

if TYPE_CHECKING:
    from gearsweep.scheduling.ray_pool import RayPool

T = TypeVar("T")

LOCAL = "local"

_CALL_SECONDS, _CLOSE_SECONDS = 900, 4
_ENV = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0"}
_LOCAL_ENV = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Despite its name: listen on loopback only.
    "RAY_AUTH_MODE": "token",
    "PYTHONSAFEPATH": "1",
}


class Cluster:
    def __init__(self, plan: Plan, needs: Needs, address: str | None, workers: int | None) -> None:
        self.slots = 0
        self._session = (plan, needs, address, workers)
        self._token = needs.token
        self._is_local = is_local(address)
        self._is_closed = False
        self._stack = ExitStack()
        self._thread = ThreadPoolExecutor(1)  # Ctrl-C then never breaks into a call.
        self._stack.callback(self._thread.shutdown, wait=False)
        self._caller: Caller = InProcess()
        self._started: Future[int] | None = None

    def start(self) -> None:
        """Begin to connect, unless that has begun already."""
        if self._started or self._is_closed:
            return
        home, env = None, _ENV
        if self._is_local:
            home = self._stack.enter_context(scratch_folder())
            env = _ENV | _LOCAL_ENV | {"RAY_AUTH_TOKEN": os.urandom(32).hex()}
        if not in_ray_session():
            self._caller = sandbox = Sandbox([], env)
            self._stack.callback(sandbox.close)
        self._started = self._call(_open, *self._session, home)

    def is_ready(self, patience: float) -> bool:
        if self._started and not self.slots and wait([self._started], patience).done:
            self.slots = self._started.result()
        return bool(self.slots)

    def exchange(self, shards: Sequence[Shard], patience: float) -> dict[int, list[Outcome]]:
        """Start these shards, and return those that have ended, by their numbers."""
        ended, self.slots = self._call(_exchange, shards, patience).result()
        return ended

    def close(self) -> None:
        with self._stack:
            if self.slots and not self._is_local:  # A local Ray simply dies with its process group.
                with suppress(ClusterLost, TimeoutError):
                    self._call(_close).result(_CLOSE_SECONDS)
        self._is_closed, self._started, self.slots = True, None, 0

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


# The rest runs beside Ray's driver, where each sweep's pool is kept between calls.
_pools: dict[str, RayPool] = {}


def _open(token: str, *session: Any) -> int:
    from gearsweep.scheduling.ray_pool import RayPool

    _pools[token] = RayPool(*session)
    return _pools[token].slots


def _exchange(
    token: str, shards: Sequence[Shard], patience: float
) -> tuple[dict[int, list[Outcome]], int]:
    return _pools[token].exchange(shards, patience), _pools[token].slots


def _close(token: str) -> None:
    if pool := _pools.pop(token, None):  # It is gone if Ray stopped.
        pool.close()
