"""A cluster's node: the check that it can take part in a sweep, and its workers."""

import os
from collections.abc import Sequence
from functools import cache
from typing import Any

import psutil

from gearsweep_workers.contract.job import Needs
from gearsweep_workers.contract.receipts import Identity
from gearsweep_workers.contract.versions import versions
from gearsweep_workers.files import stores
from gearsweep_workers.jobs import compiler, machine
from gearsweep_workers.jobs.output import Output
from gearsweep_workers.jobs.tasks import Task
from gearsweep_workers.jobs.worker import Worker, model_sandbox

_SHARE_IT = "mount it at the same path on every node, or use a store such as s3://"
# A Ray worker keeps its sandbox from one task to the next.
_own_sandbox = cache(model_sandbox)


class Unfit(Exception):
    """A node lacks something that the sweep needs."""


def run_shard(needs: Needs, tasks: Sequence[Task]) -> list[Any]:
    check_node(needs)  # It may have joined, or lost a mount, since the sweep began.
    worker = Worker(needs.context, _own_sandbox(), f"ray-{os.getpid()}", _users_environment())
    return list(map(worker.run, tasks))


def _users_environment() -> dict[str, str]:
    """Return this node's environment without Ray's settings, but with the devices that Ray gave."""
    at_start = psutil.Process().environ()
    added = os.environ.keys() - at_start.keys()
    rays_own = added.intersection(("OMP_NUM_THREADS", "PYTHONBREAKPOINT")) | {"SPT_NOENV"}
    return {k: v for k, v in os.environ.items() if k not in rays_own and not k.startswith("RAY_")}


def warm_up() -> None:
    _own_sandbox().call(machine.cores)


def check_node(needs: Needs) -> dict[str, Identity]:
    """Raise Unfit, or return the identity that each back end has here."""
    context = needs.context
    for name, version in versions(context.passes, context.pass_folders).items():
        if version != (theirs := context.versions[name]):
            raise Unfit(f"has {name} {version}, but the driver has {theirs}: install the same")
    output = Output(context.output)
    try:
        for source in needs.sources:
            if not stores.stat(source):
                raise Unfit(f"cannot see {source}: {_SHARE_IT}")
        if not (
            stores.stat(output.holder) and context.token in str(stores.read_bytes(output.holder))
        ):
            raise Unfit(f"cannot see the output folder {output.location}: {_SHARE_IT}")
    except OSError as error:
        raise Unfit(f"cannot reach the sweep's files: {error}") from None
    if not output.is_remote and not os.access(output.state, os.W_OK):
        raise Unfit(f"has no permission to write to {output.location}")
    try:
        return {
            each.text: compiler.identify(each, _users_environment()) for each in needs.compilers
        }
    except compiler.Missing as error:
        raise Unfit(str(error)) from None
