"""The command that `reduce` runs on each candidate, and what counts as the same failure."""

import os
import re
import shlex
import subprocess
import time
from collections.abc import Callable, Generator, Sequence, Set
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from gearsweep.common.display import printable
from gearsweep.common.errors import UsageError
from gearsweep.results.failures import cause_of
from gearsweep.results.tables import load
from gearsweep_workers.contract.logs import cause_line, read_log
from gearsweep_workers.jobs.child_process import ChildProcess
from gearsweep_workers.jobs.sandbox import NO_TELEMETRY

LOG, OUT = "failure.log", "out"
_PLACEHOLDER = re.compile(r"\{(model|inputs|out)\}")
_SHELL_PIECE = re.compile(r"""'[^']*'|"(?:\\.|[^"\\])*"|(?:\\.|[^'"\\])+""", re.DOTALL)
_WORD = re.compile(r"""[^\s'"`,;()\[\]{}<>=%@]+""")
_OUR_ERROR = re.compile(r"^\[1/1\] [^:]*: (?!ok$)(.*)", re.MULTILINE)


class Ending(NamedTuple):
    status: int | None
    """None if it was still running."""
    line: str
    cause: str
    """The line without its names and numbers."""

    def is_like(self, other: "Ending") -> bool:
        return (self.status, self.cause) == (other.status, other.cause)


Command = Callable[[Path, Path, Path], list[str]]
"""Gives the arguments that check a model on its inputs, with a path that they may write to."""


def shell_command(text: str, model: Path, inputs: Path, out: Path) -> list[str]:
    """Fill in a user's `--check`, whose placeholders may stand inside quotes of either kind.

    A path that a shell could misread comes from a variable, whose value is never run.
    """
    paths = {"model": str(model), "inputs": str(inputs), "out": str(out)}
    odd = {name: path for name, path in paths.items() if shlex.quote(path) != path}

    def filled(piece: re.Match[str]) -> str:
        quote = "'" if piece[0].startswith("'") else ""
        # Unlike "$x", this form is one word both inside double quotes and outside them.
        values = paths | {n: f'{quote}${{{n}_path+"${n}_path"}}{quote}' for n in odd}
        return _PLACEHOLDER.sub(lambda found: values[found[1]], piece[0])

    variables = "".join(f"{name}_path={shlex.quote(path)}\n" for name, path in odd.items())
    return ["sh", "-c", variables + _SHELL_PIECE.sub(filled, text)]


def _recorded_error(out: Path) -> str | None:
    """Our own command cuts a long message short, at a place that varies. Its table does not."""
    with suppress(UsageError):
        for kind, error in load(out).stored["models"].rows("error_kind", "error"):
            return kind and printable(f"{kind}: {error}")
    return None


@dataclass(frozen=True)
class Check:
    command: Command
    names: Set[str] = frozenset()
    """Those of the model's nodes and tensors, which its messages may or may not mention."""

    def run(
        self, files: Sequence[tuple[Path, Path]], timeout: float
    ) -> Generator[Ending, None, None]:
        """Check models side by side. Each one's log is written beside its inputs."""
        deadline = time.monotonic() + timeout
        with ExitStack() as stack:
            children = []
            for model, inputs in files:
                command = self.command(model, inputs, inputs.with_name(OUT))
                log = stack.enter_context(inputs.with_name(LOG).open("w+b"))
                children.append((ChildProcess(command, log, env=NO_TELEMETRY | os.environ), log))
                stack.callback(children[-1][0].kill)
            for (child, log), (_, inputs) in zip(children, files, strict=True):
                status = None
                with suppress(subprocess.TimeoutExpired):
                    status = child.process.wait(max(0, deadline - time.monotonic()))
                yield self._ending(status, read_log(log) if status else "", inputs.with_name(OUT))

    def _ending(self, status: int | None, log: str, out: Path) -> Ending:
        found = _OUR_ERROR.search(log)
        line = (_recorded_error(out) or found[1]) if found else cause_line(log)
        nameless = _WORD.sub(lambda m: "…" if m[0].rstrip(".:") in self.names else m[0], line)
        # What a program said before a signal ended it is seldom why.
        return Ending(status, line, cause_of(nameless, "model") if 0 < (status or 0) < 128 else "")
