"""Finds a back end on this machine, and runs the user's commands."""

import os
import re
import shutil
import signal
import subprocess
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import NamedTuple, Self

from gearsweep_workers.contract.errors import ErrorKind, ModelError
from gearsweep_workers.contract.faults import Lost, TimedOut
from gearsweep_workers.contract.logs import cause_line, excerpt, read_log
from gearsweep_workers.contract.receipts import Identity
from gearsweep_workers.contract.rows import GearRow, ModelRow, Port
from gearsweep_workers.contract.settings import Backend, BuiltIn
from gearsweep_workers.files import stores
from gearsweep_workers.files.digests import hash_files
from gearsweep_workers.jobs.child_process import ChildProcess, describe_exit
from gearsweep_workers.jobs.sandbox import NO_TELEMETRY

_SHARED = ("source", "folder", "out", "name", "input_shape", "keep_dtype")
_PLACEHOLDERS = {
    "gear": (*_SHARED, "gear", "trt_shapes"),
    "model": (*_SHARED, "gears", "merged", "dynamic_dims"),
}
_PLACEHOLDER = re.compile(r"\{\{|\}\}|\{(\w+)\}")
_PACKAGES = {"openvino": "openvino", "qnn": "onnxruntime-qnn"}
_LONGEST_CAUSE = 1000
_KILLED = -signal.SIGKILL, 128 + signal.SIGKILL  # The second is how a shell reports its child.
_VERSION_SECONDS, _LONGEST_VERSION = 60, 200

# Where a path may start and end in an argument, as in `--config=/a,/b`, `-I/a` or `sh -c "cat /a"`.
_PATH_START = re.compile(r"""(?:^|(?<=[\s=:,;@<'"])|(?<=^-\w))/""")
_PATH_END = re.compile(r"""[\s:,;'"]|$""")


class CompilerFailed(ModelError):
    kind = ErrorKind.COMPILER


class Missing(Exception):
    """This machine cannot use a back end."""


class RunFiles(NamedTuple):
    inputs: Path
    outputs: Path
    metrics: Path

    @classmethod
    def within(cls, folder: Path) -> Self:
        return cls(folder / "inputs.npz", folder / "outputs.npz", folder / "metrics.json")


class Ending(NamedTuple):
    status: int | None
    seconds: float
    log: str
    error: ModelError | None


def placeholders_in(command: Sequence[str]) -> set[str]:
    return {name for argument in command for name in _PLACEHOLDER.findall(argument) if name}


def placeholders_for(key: str, per: str) -> Sequence[str]:
    """Return those that a key of `[compile]` may have."""
    for_run = dict.fromkeys((*_PLACEHOLDERS[per], *_PLACEHOLDERS["gear"], *RunFiles._fields))
    return {"command": _PLACEHOLDERS[per], "run": list(for_run), "version": ()}[key]


def identify(backend: Backend, environment: Mapping[str, str] = os.environ) -> Identity:
    """Say what a back end is on this machine, without loading it, or raise Missing."""
    if isinstance(backend, BuiltIn):
        try:
            version = metadata.version(_PACKAGES[backend.name])
        except metadata.PackageNotFoundError:
            extra = f"gearsweep[{backend.name}]"
            raise Missing(f"cannot use --backend {backend.name}: pip install '{extra}'") from None
        return Identity(version, "", version)
    printed = _printed(backend.version, environment) if backend.version else ""
    return Identity(
        _hash(backend.command, backend.per, printed),
        _hash(backend.run) if backend.run else "",
        printed[:_LONGEST_VERSION] or None,
    )


def _printed(command: Sequence[str], environment: Mapping[str, str]) -> str:
    """Warnings may differ from run to run, so stderr counts only if stdout is empty."""
    command = [_program(command), *_fill(command[1:], {}, [])]
    try:
        done = subprocess.run(
            command,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            env={**NO_TELEMETRY, **environment},
            timeout=_VERSION_SECONDS,
            errors="replace",
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise Missing(f"cannot run the `version` in [compile]: {error}") from None
    if done.returncode:
        ending = describe_exit(done.returncode) + _cause(done.stdout + done.stderr)
        raise Missing(f"cannot run the `version` in [compile]: {command[0]} {ending}")
    return " ".join(done.stdout.split() or done.stderr.split())


def _program(command: Sequence[str]) -> str:
    if not (found := shutil.which(_fill(command[:1], {}, [""])[0])):
        advice = "put it on the PATH, or give its path"
        raise Missing(f"cannot run {command[0]}, the program in [compile]: {advice}")
    return os.path.abspath(found)  # noqa: PTH100


def _hash(command: Sequence[str], *facts: str) -> str:
    """Hash a command with the files that it names."""
    arguments = _fill(command[1:], {}, [""])
    paths = [_program(command), *(path for each in arguments for path in _paths_in(each))]
    stamps = tuple((path, found.stamp) for path in paths if (found := stores.stat(path)))
    return _hash_once(repr((command, facts)), stamps)


@cache
def _hash_once(command: str, stamps: tuple[tuple[str, str], ...]) -> str:
    """Go by content, which unlike a file's times is the same on every node."""
    return hash_files((Path(path) for path, _ in stamps if os.access(path, os.R_OK)), command)


def _paths_in(argument: str) -> Iterator[str]:
    for start in _PATH_START.finditer(argument):
        for end in _PATH_END.finditer(argument, start.end()):
            yield argument[start.start() : end.start()]


def compile(
    command: list[str], folder: Path, out: Path, env: dict[str, str], timeout: float
) -> Ending:
    """Some compilers write beside their input, so what appears there joins the artifact."""
    given = stores.list_files(str(folder))
    ending = _execute(command, out, env, timeout, out.with_suffix(".log"))
    if not ending.error:
        _replace_links(out, folder.resolve())
        for name in stores.list_files(str(folder)).keys() - given.keys():
            if not (out / name).exists():
                stores.download(str(folder / name), out / name)
    return ending


def run(command: list[str], gear: int, out: Path, env: dict[str, str], timeout: float) -> Ending:
    """Run in an artifact's folder, and remove whatever the command adds to it."""
    artifacts, log = set(out.rglob("*")), out.with_suffix(f".run{gear}.log")
    ending = _execute(command, out, env, timeout, log)
    if not (ending.error and log.name in ending.log):  # The row has all that is worth keeping.
        log.unlink()
    for path in sorted(set(out.rglob("*")) - artifacts, reverse=True):
        path.rmdir() if path.is_dir() and not path.is_symlink() else path.unlink()
    return ending


def _execute(
    command: list[str], out: Path, env: dict[str, str], timeout: float, log: Path
) -> Ending:
    start, status = time.monotonic(), None
    try:
        with log.open("wb") as file:
            child = ChildProcess(command, file, env=env, cwd=out)
    except OSError as refusal:
        return Ending(
            None, 0, "", CompilerFailed(f"{command[0]} did not start: {refusal.strerror}")
        )
    try:
        with suppress(subprocess.TimeoutExpired):
            status = child.process.wait(timeout)
    finally:
        child.kill()
    if status in _KILLED:
        raise Lost(f"{command[0]} {describe_exit(status)}")
    seconds = time.monotonic() - start
    with log.open("rb") as file:
        said = read_log(file)
    error: ModelError | None = None
    if status is None:
        advice = "raise the timeout in [compile]"
        error = TimedOut(f"{command[0]} was still running after {timeout:g} s: {advice}")
    elif status:
        error = CompilerFailed(f"{command[0]} {describe_exit(status)}{_cause(said)}")
    whole = f"{out.parent.name}/{log.name}" if out.name.startswith("gear") else log.name
    return Ending(status, seconds, excerpt(said, whole, has_failed=bool(error)), error)


def _cause(log: str) -> str:
    return f": {line[:_LONGEST_CAUSE]}" if (line := cause_line(log)) else ""


def _replace_links(out: Path, folder: Path) -> None:
    """Put files in place of symbolic links, which would dangle once the folder has moved."""
    links = [path for path in out.rglob("*") if path.is_symlink()]
    targets = {link: Path(os.path.realpath(link)) for link in links}
    for link in links:
        link.unlink()
    for link, target in targets.items():
        # A file of the user's may change, so only ours can share its bytes.
        copy = stores.duplicate if target.is_relative_to(folder) else shutil.copy
        if target.is_file():
            copy(str(target), str(link))
        for name in stores.list_files(str(target)):
            (link / name).parent.mkdir(parents=True, exist_ok=True)
            copy(f"{target}/{name}", f"{link}/{name}")


def filled(
    command: Sequence[str],
    folder: Path,
    paths: Mapping[str, Path],
    model: ModelRow | None,
    gears: Sequence[GearRow],
    gear: GearRow | None,
) -> list[str]:
    """Fill in a command for a gear's artifact, a model's, or a gear's run of the model's."""
    files = {**paths, "folder": folder, "keep_dtype": folder / "keep_dtype.txt"}
    values: dict[str, str] = {}
    if model:
        values |= _model_shapes(gears)
        files["merged"] = folder / str(model.merged_path or gears[0].path)
    if gear:
        files["gear"] = folder / str(gear.path)
        values["input_shape"] = _shapes(gear.inputs, ",", ";")
        values["trt_shapes"] = _shapes([port for port in gear.inputs if port.shape], "x", ",")
    values["name"] = Path(model.model).name.split(".")[0] if model else files["gear"].stem
    values |= {name: str(path) for name, path in files.items()}
    return _fill(command, values, [str(folder / str(each.path)) for each in gears])


def _fill(command: Sequence[str], values: dict[str, str], gears: Sequence[str]) -> list[str]:
    """Fill each argument in one pass, so that braces in a model's own names stay text."""
    filled: list[str] = []
    for argument in command:
        each = gears if "gears" in placeholders_in([argument]) else [""]
        for gear in each:
            known = values | {"gears": gear}
            filled.append(_PLACEHOLDER.sub(lambda m: known.get(m[1], m[0][0]), argument))  # noqa: B023
    return filled


def _shapes(ports: Sequence[Port], between_dims: str, between_ports: str) -> str:
    return between_ports.join(
        f"{port.name}:{between_dims.join(map(str, port.shape or ()))}" for port in ports
    )


def _model_shapes(gears: Sequence[GearRow]) -> dict[str, str]:
    """Spell the gears as ATC does: `x:-1,3` for the inputs and `1;4` for what fills each -1."""
    ports, columns = [], []
    for same_input in zip(*(gear.inputs for gear in gears), strict=True):
        axes = list(zip(*(port.shape or () for port in same_input), strict=False))
        shape = [sizes[0] if len(set(sizes)) == 1 else -1 for sizes in axes]
        ports.append(Port(same_input[0].name, same_input[0].dtype, shape))
        columns += [sizes for sizes in axes if len(set(sizes)) > 1]
    rows = (",".join(map(str, row)) for row in zip(*columns, strict=True))
    return {"input_shape": _shapes(ports, ",", ";"), "dynamic_dims": ";".join(rows)}
