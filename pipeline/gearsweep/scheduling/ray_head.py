"""Starts a Ray node that has only what tasks need: the control store and the raylet.

`ray.init` would add five Python services, for the dashboard, the autoscaler, logs, metrics and
runtime environments. They cost several seconds of CPU, and one of them queries the cloud metadata
addresses whatever its settings. Ray has no public way to leave them out.
"""

from pathlib import Path
from typing import Any

from ray._private import services
from ray._private.node import Node
from ray._private.parameter import RayParams
from ray._raylet import persist_port  # type: ignore[attr-defined]

from gearsweep.scheduling import ray_worker

_LEAST_OBJECT_STORE_BYTES = 80 << 20
_AGENT_FLAGS = ("--dashboard_agent_command", "--runtime_env_agent_command")
_IDLE_AGENT = 'sh -c "exec sleep 2147483647" sh'  # The shell drops the flags that Ray adds.
_AGENT_PORTS = (
    "metrics_agent_port",
    "metrics_export_port",
    "dashboard_agent_listen_port",
    "runtime_env_agent_port",
)
_NO_PORT = -1
_SYSTEM_CONFIG = {
    "enable_metrics_collection": False,
    "task_events_report_interval_ms": 0,
    "process_group_cleanup_enabled": False,  # Workers stay in our group, and die with it.
    "memory_monitor_refresh_ms": 0,  # Sandboxes watch their own models.
}


class _BareNode(Node):
    def start_api_server(self, **_: Any) -> None:
        pass

    def start_raylet(self, *arguments: Any, **options: Any) -> None:
        """The raylet insists on two agents, and on their lives, but never needs their work."""
        for name in _AGENT_PORTS:
            persist_port(self.get_session_dir_path(), self.node_id, name, _NO_PORT)
        start = services.start_ray_process

        def start_with_idle_agents(command: list[str], *arguments: Any, **options: Any) -> Any:
            idle = [f"{flag}={_IDLE_AGENT}" for flag in _AGENT_FLAGS]
            kept = [word for word in command if not word.startswith(_AGENT_FLAGS)]
            return start(kept + idle, *arguments, **options)

        services.start_ray_process = start_with_idle_agents
        try:
            super().start_raylet(*arguments, **options)
        finally:
            services.start_ray_process = start


def start_node(home: Path, gcs_address: str | None = None, **resources: Any) -> str:
    """Start a head, or a node that joins one, in our process group. Return the head's address."""
    is_head = gcs_address is None
    parameters = RayParams(
        gcs_address=gcs_address,
        object_store_memory=_LEAST_OBJECT_STORE_BYTES,
        temp_dir=str(home),
        plasma_store_socket_name=str(home / "p"),  # A socket's path has at most 107 bytes.
        raylet_socket_name=str(home / "r"),
        worker_path=ray_worker.__file__,
        no_monitor=True,
        include_log_monitor=False,
        _system_config=_SYSTEM_CONFIG if is_head else None,
        **resources,
    )
    node = _BareNode(parameters, head=is_head, shutdown_at_exit=False, spawn_reaper=False)
    return str(node.gcs_address)
