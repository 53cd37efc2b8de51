"""Runs the user's compiler on a model's gears, and records how it went."""

import os
import re
import shutil
import subprocess
import time
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from gearsweep_workers import stores
from gearsweep_workers.errors import ErrorKind
from gearsweep_workers.jobs.settings import Compiler
from gearsweep_workers.jobs.tether import Tethered, describe_exit
from gearsweep_workers.rows import GearRow, ModelResult, Outcome, Port, Status

_SHARED = ("source", "folder", "out", "name", "input_shape")
PLACEHOLDERS = {
    "gear": (*_SHARED, "gear", "trt_shapes"),
    "model": (*_SHARED, "gears", "merged", "dynamic_dims"),
}
_PLACEHOLDER = re.compile(r"\{\{|\}\}|\{(\w+)\}")
_LOG_TAIL_BYTES = 4000


def placeholders_in(command: Sequence[str]) -> set[str]:
    return {name for argument in command for name in _PLACEHOLDER.findall(argument) if name}


def compile_model(
    compiler: Compiler, result: ModelResult, source: Path, folder: Path, env: dict[str, str]
) -> tuple[ModelResult, bool]:
    """Compile into `folder`. Return the rows, and False if another try might end differently."""
    run = partial(_compile, compiler, folder, env)
    gears = [gear for gear in result.gears if gear.status == Status.OK and gear.path]
    model = result.model
    shared = {"source": str(source), "folder": str(folder)}
    if compiler.per == "model":
        if model.status != Status.OK or not gears:
            return result, True
        values = shared | _model_shapes(gears) | {"name": Path(model.model).name.split(".")[0]}
        values["merged"] = str(folder / (model.merged_path or gears[0].path or ""))
        paths = [str(folder / gear.path) for gear in gears if gear.path]
        return result, run(model, values, "compiled", paths)

    settled = True
    for gear in gears:
        path = folder / (gear.path or "")
        values = shared | {
            "gear": str(path),
            "name": path.stem,
            "input_shape": _shapes(gear.inputs, ",", ";"),
            "trt_shapes": _shapes([port for port in gear.inputs if port.shape], "x", ","),
        }
        settled &= run(gear, values, f"compiled/gear{gear.gear}")
        if gear.error_kind and model.status == Status.OK:
            model.fail(gear.error_kind, f"gear {gear.gear}: {gear.error}")
    return result, settled


def _compile(
    compiler: Compiler,
    folder: Path,
    env: dict[str, str],
    row: Outcome,
    values: dict[str, str],
    place: str,
    gears: Sequence[str] = (),
) -> bool:
    out = folder / place
    out.mkdir(parents=True)
    command = _fill(compiler.command, values | {"out": str(out)}, gears)
    log_path = out.with_suffix(".log")
    start = time.monotonic()
    with log_path.open("w+b") as log:
        try:
            child = Tethered(command, log, env=env, cwd=out)
        except OSError as error:
            row.fail(ErrorKind.COMPILER, f"compile: {command[0]} did not start: {error.strerror}")
            return False
        try:
            row.compile_status = child.process.wait(compiler.timeout)
        except subprocess.TimeoutExpired:
            row.fail(
                ErrorKind.TIMEOUT,
                f"compile: {command[0]} was still running after {compiler.timeout:g} s: "
                "raise the timeout in [compile]",
            )
        finally:
            child.kill()
        log.seek(max(0, log.seek(0, os.SEEK_END) - _LOG_TAIL_BYTES))
        row.compile_log = log.read().decode(errors="replace")
    row.compile_seconds = time.monotonic() - start
    if row.compile_status == 0:
        row.compile_path = place
        row.compile_bytes = sum(file.size for file in stores.list_files(str(out)).values())
        return True
    shutil.rmtree(out)  # Half an artifact must not pass for a whole one.
    if row.compile_status is None:
        return False
    last_words = "".join(f": {line}" for line in row.compile_log.strip().splitlines()[-1:])
    ending = describe_exit(row.compile_status)
    row.fail(ErrorKind.COMPILER, f"compile: {command[0]} {ending}{last_words}")
    return row.compile_status > 0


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
