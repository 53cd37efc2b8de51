"""`reduce`: from a model on which something fails to the smallest on which it fails alike."""

import math
import os
import shlex
import sys
import time
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from gearsweep.commands.failed_row import failed_row
from gearsweep.commands.failing_check import LOG, OUT, Check, Ending, shell_command
from gearsweep.commands.inspection import only_model
from gearsweep.common.display import bytes_text, counted, printable, shortened
from gearsweep.common.errors import UsageError, warn
from gearsweep.common.locations import PathLike, path_text
from gearsweep.planning.config import load_config
from gearsweep_workers.contract.settings import merge
from gearsweep_workers.files.scratch import scratch_folder
from gearsweep_workers.jobs import machine
from gearsweep_workers.jobs.child_process import describe_exit
from gearsweep_workers.reduction import files
from gearsweep_workers.reduction.search import Search
from gearsweep_workers.reduction.specimen import NoCandidate, Specimen
from gearsweep_workers.reduction.weights import own_weights

COMMAND, _WEIGHTS = "command.sh", "weights.bin"
_SHELL_COULD_NOT_RUN = (126, 127)
_PATIENCE, _LEAST_TIMEOUT = 10, 60
_MOST_WORKERS = 4  # Beyond that, more checks at once save little time, and cost many checks.


def reduce(
    source: PathLike,
    out: PathLike,
    *,
    check: str | None = None,
    input_shape: str | None = None,
    data: PathLike | None = None,
    model: str | None = None,
    gear: int | None = None,
    workers: int | None = None,
    budget: float = 1800,
    timeout: float = 600,
    progress: bool = False,
) -> Path:
    """Shrink a model on which the shell command `check` fails, or a sweep's failed gear.

    Return the path of the small model, in `out`. Warn if it still holds weights of the source's.
    """
    source, error_kind = path_text(source), None
    if check is None and Path(source).is_file():
        raise UsageError("a model needs --check 'COMMAND {model}', which fails on it")
    if check is not None and "{model}" not in check:
        raise UsageError("--check needs {model}, where each candidate's path goes")
    given = {key: value for key, value in [("input_shape", input_shape), ("data", data)] if value}
    with scratch_folder() as scratch:
        if check is None:
            source, of_row, command, error_kind = failed_row(source, model, gear, scratch)
            given = of_row | given
        else:
            command = partial(shell_command, check)
        workers = max(1, workers or min(machine.cores(), _MOST_WORKERS))
        reduction = _Reduction(
            Check(command), Path(out), scratch, workers, budget, timeout, progress
        )
        reduction.run(source, given, error_kind)
    return Path(out, files.MODEL)


class _OutOfTime(Exception):
    pass


@dataclass
class _Reduction:
    """One run of `reduce`."""

    check: Check
    out: Path
    scratch: Path
    workers: int
    budget: float
    timeout: float
    progress: bool
    _checks: int = 0
    _start: float = field(default_factory=time.monotonic)

    def run(self, model: str, options: dict[str, Any], error_kind: str | None = None) -> None:
        """Write the smallest model found, also if time runs out or the user interrupts."""
        for path in (self.out / name for name in (files.MODEL, files.INPUTS, _WEIGHTS)):
            if path.exists() and not (self.out / COMMAND).exists():
                raise UsageError(f"{path} is in the way: choose another --out")
        with only_model(model) as member:
            settings = merge([load_config(None, options).top])
            try:
                start = files.read_specimen(member, settings.options, self.scratch)
            except NoCandidate:
                raise UsageError(f"{model} has no nodes, or outputs of unknown type") from None
            self.check = replace(self.check, names=files.names_in(start))
            self._confirm(start, member.path, error_kind)
            self._search = Search(start, self._fails, self.workers)
            try:
                self._search.run()
            except _OutOfTime:
                self._caution("The time is up: raise --budget to go further")
                self._drop_weights()
            except KeyboardInterrupt:
                self._say("One last check, to leave out the weights: press Ctrl-C again to skip it")
                self._drop_weights()
                raise
            finally:
                self._write(start)

    def _drop_weights(self) -> None:
        self.budget = math.inf
        self._search.drop_weights()

    def _confirm(self, start: Specimen, source: Path, error_kind: str | None) -> None:
        self._logs: dict[Specimen, bytes] = {}
        began = time.monotonic()
        [ending] = self._endings([start])
        if not (ending and ending.status != 0):
            (folder := self.scratch / "source").mkdir()
            files.write_specimen(start, folder)
            [own] = self.check.run([(source, folder / files.INPUTS)], self.timeout)
            if own.status == 0:
                raise UsageError("the check passes on this model, so there is nothing to reduce")
            raise UsageError(
                f"the check fails on this very file ({own.line}), but not on its graph written "
                "anew as valid ONNX, with constants as initializers and functions inlined"
            )
        if ending.status in _SHELL_COULD_NOT_RUN:
            raise UsageError(f"the check did not start: {ending.line}")
        if error_kind and ending.cause and not ending.line.startswith(error_kind):
            raise UsageError(f"the row failed as {error_kind}, but now fails as {ending.line}")
        self._failure = ending
        if ending.status is not None:
            seconds = max(_LEAST_TIMEOUT, _PATIENCE * (time.monotonic() - began))
            self.timeout = min(self.timeout, seconds)
        how = "did not end" if ending.status is None else describe_exit(ending.status)
        self._say(f"The check {how}: {shortened(ending.line, 300)}".removesuffix(": "))

    def _fails(self, candidates: Sequence[Specimen]) -> list[bool]:
        if time.monotonic() - self._start > self.budget:
            raise _OutOfTime
        if self.progress and sys.stderr.isatty():
            print(f"\r\x1b[K{self._state(self._search.best)}", end="", file=sys.stderr, flush=True)
        self._logs = {self._search.best: self._logs[self._search.best]}
        return [bool(end and end.is_like(self._failure)) for end in self._endings(candidates)]

    def _endings(self, candidates: Sequence[Specimen]) -> list[Ending | None]:
        """Return how the check ends on each, or None for one that is not valid ONNX."""
        with TemporaryDirectory(dir=self.scratch) as parent:
            valid = {}
            for number, candidate in enumerate(candidates):
                (folder := Path(parent, str(number))).mkdir()
                if files.write_specimen(candidate, folder):
                    valid[candidate] = folder
            self._checks += len(valid)
            paths = [(folder / files.MODEL, folder / files.INPUTS) for folder in valid.values()]
            with closing(self.check.run(paths, self.timeout)) as running:
                endings = dict(zip(valid, running, strict=True))
            self._logs |= {each: (folder / LOG).read_bytes() for each, folder in valid.items()}
        return [endings.get(candidate) for candidate in candidates]

    def _write(self, start: Specimen) -> None:
        best, out = self._search.best, self.out.absolute()
        out.mkdir(parents=True, exist_ok=True)
        (out / _WEIGHTS).unlink(missing_ok=True)
        command = shlex.join(self.check.command(out / files.MODEL, out / files.INPUTS, out / OUT))
        script = f"#!/bin/sh\ncd {shlex.quote(str(Path.cwd()))} || exit\n{command}\n"
        (out / COMMAND).write_bytes(os.fsencode(script))
        (out / COMMAND).chmod(0o755)
        files.write_specimen(best, out)
        files.write_text(best, out, self.scratch)
        (out / LOG).write_bytes(self._logs[best])
        self._say(f"From {counted(start.model.node_count(), 'node')} to {self._state(best)}")
        if kept := ", ".join(map(str, own_weights(best))):
            self._caution(
                f"It still holds the source's own weights, or what may tell of them: {kept}"
            )
        if (out / OUT).exists():
            self._caution(
                f"Do not send {out / OUT}: it is not from this model, and may hold weights"
            )
        self._say(f"Wrote {out / files.MODEL}; {out / COMMAND} repeats the failure")

    def _state(self, best: Specimen) -> str:
        nodes, size = counted(best.model.node_count(), "node"), bytes_text(files.weight_bytes(best))
        checks, seconds = counted(self._checks, "check"), time.monotonic() - self._start
        return f"{nodes} and {size} of constants, in {checks} and {seconds:.0f} s"

    def _caution(self, text: str) -> None:
        (self._say if self.progress else warn)(text)

    def _say(self, text: str) -> None:
        if self.progress:
            if sys.stderr.isatty():
                print("\r\x1b[K", end="", file=sys.stderr, flush=True)
            print(printable(text), flush=True)
