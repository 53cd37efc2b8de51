"""Keeps a second sweep out of a folder while the first runs, and never after it has died."""

import fcntl
import json
import os
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gearsweep.common.errors import LaterFormat, UsageError
from gearsweep.results.tables import ROWS, load
from gearsweep_workers.files import stores
from gearsweep_workers.jobs.output import MODELS, Output

_RENEW_SECONDS = 10
_EXPIRY_SECONDS = 60
_SETTLE_SECONDS = 0.2


@dataclass
class Hold:
    token: str
    """What only a process that sees the folder can read there."""
    is_lost: bool = False

    def confirm(self) -> None:
        if self.is_lost:
            raise OSError("this sweep lost its lease, and another has taken the folder over")


@contextmanager
def hold(output: Output) -> Iterator[Hold]:
    held = Hold(os.urandom(8).hex())
    owner = {"host": os.uname().nodename, "pid": os.getpid(), "token": held.token}
    owner["kernel"] = _kernel()
    _refuse_foreign(output)
    with _file_lock(output), _lease(output, owner, held):
        yield held


def _refuse_foreign(output: Output) -> None:
    if stores.list_names(output.state):
        return
    ours = {f"{name}.parquet" for name in ROWS} | {"report.html"}
    clashes = sorted(ours.intersection(stores.list_names(output.location)))
    clashes += [MODELS] if stores.list_names(f"{output.location}/{MODELS}") else []
    if clashes:
        try:
            load(output.location)
        except LaterFormat:
            raise
        except UsageError:
            raise UsageError(
                f"{output.location}/{clashes[0]} is in the way, and gearsweep did not write it: "
                "choose another --out"
            ) from None


@contextmanager
def _file_lock(output: Output) -> Iterator[None]:
    """Refuse a second sweep at once. A mount may have no such locks, or each node its own."""

    def is_granted() -> bool:
        file = stack.enter_context(Path(output.lock).open("a+b", buffering=0))  # noqa: SIM115
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            return not isinstance(error, BlockingIOError)
        return True

    with ExitStack() as stack:
        if not output.is_remote:
            Path(output.state).mkdir(parents=True, exist_ok=True)
            is_ours, holder = is_granted(), _parse(_read(output)[0])
            if not is_ours:
                raise _taken(output, holder)
            # A lock that keeps even us out shows that no sweep on this machine has the folder.
            if holder.get("kernel") == _kernel() and not is_granted():
                stores.remove(output.holder)
        yield


def _kernel() -> str:
    """Containers on one machine have several names, and share its locks."""
    with suppress(OSError):
        return Path("/proc/sys/kernel/random/boot_id").read_text()
    return os.uname().nodename


@contextmanager
def _lease(output: Output, owner: dict[str, Any], held: Hold) -> Iterator[None]:
    """The holder keeps renewing a file that others respect, which needs no lock between nodes."""

    def is_ours(record: bytes) -> bool:
        return bool(_parse(record).get("token") == owner["token"])

    def fresh_record() -> bytes:
        return json.dumps(owner | {"renewed": time.time()}).encode()

    def replace_ours(record: bytes) -> bool:
        current, tag = _read(output)
        if is_ours(current):
            _put(output, record, tag)
        return is_ours(current)

    def keep_renewing() -> None:
        while not released.wait(_RENEW_SECONDS):
            with suppress(OSError):
                if not replace_ours(fresh_record()):
                    held.is_lost = True
                    return

    current, tag = _read(output)
    while _is_alive(holder := _parse(current)):
        # The file lock was free, so its holder may have died. If not, it will soon renew.
        time.sleep(_SETTLE_SECONDS)
        if output.is_remote or (now := _read(output))[0] not in (current, b""):
            raise _taken(output, holder)
        current, tag = now
    began = time.monotonic()
    written = _put(output, record := fresh_record(), tag)
    # The tag is now out of date, so only a store that ignores conditions takes it again.
    if written is None or (written and output.is_remote and _put(output, record, tag) is not False):
        # Of two that began together the later write wins, and a slow store makes that later.
        time.sleep(_SETTLE_SECONDS + 2 * (time.monotonic() - began))
    if not is_ours(current := _read(output)[0]):
        raise _taken(output, _parse(current))
    released = threading.Event()
    renewer = threading.Thread(target=keep_renewing, daemon=True)
    renewer.start()
    try:
        yield
    finally:
        released.set()
        renewer.join()
        with suppress(OSError):
            replace_ours(b"")


def _read(output: Output) -> tuple[bytes, str | None]:
    """Return the lease, and a tag for `_put`, which is None if there is no such file."""
    if output.is_remote:
        return stores.read_tagged(output.holder)
    try:
        return stores.read_bytes(output.holder), "present"
    except FileNotFoundError:
        return b"", None


def _put(output: Output, record: bytes, tag: str | None) -> bool | None:
    """Say whether the lease was still as it was read. None says that it was written unchecked."""
    if output.is_remote:
        if (written := stores.write_if(output.holder, record, tag)) is not None:
            return written
    elif tag is None:
        try:
            with Path(output.holder).open("xb") as file:  # Atomic on NFS and Lustre too.
                return bool(file.write(record))
        except FileExistsError:
            return False
    if record or output.is_remote:
        stores.write_bytes(output.holder, record)
    else:
        stores.remove(output.holder)
    return None


def _parse(record: bytes) -> dict[str, Any]:
    try:
        return dict(json.loads(record))
    except ValueError:
        return {}


def _is_alive(holder: dict[str, Any]) -> bool:
    import psutil

    if time.time() - holder.get("renewed", 0) > _EXPIRY_SECONDS:
        return False
    return holder["host"] != os.uname().nodename or psutil.pid_exists(holder["pid"])


def _taken(output: Output, holder: dict[str, Any]) -> UsageError:
    who = f" (process {holder['pid']} on {holder['host']})" if holder else ""
    return UsageError(
        f"another sweep{who} is writing to {output.location}: wait for it, or choose another --out"
    )
