"""What a built-in back end is: a module here, named as `--backend` names it, with its functions."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from gearsweep_workers.contract.rows import CpuNode
from gearsweep_workers.ir.tensors import Array
from gearsweep_workers.runtimes.ties import Ranking


class TestVector(NamedTuple):
    """What an artifact is held to: inputs, and the source's outputs, in the gear's layouts."""

    feeds: dict[str, Array]
    outputs: dict[str, Array]
    tolerance: float
    doubt: str | None
    """Why agreeing with it would prove nothing."""
    rankings: list[Ranking]
    padded: dict[str, Array]
    """For some outputs, flags that broadcast to them: the positions that a mask hides."""


class LoadedArtifact(NamedTuple):
    run: Callable[[Mapping[str, Array]], list[Any]]
    """Takes inputs by name, and gives the outputs in the gear's order."""
    metrics: dict[str, float]


class Runtime(Protocol):
    """Whatever a function raises is the back end's refusal."""

    def compile(self, gear: Path, out: Path) -> None:
        """Write an artifact into an empty folder."""

    def load(self, out: Path) -> LoadedArtifact: ...

    def cpu_nodes(self, out: Path) -> list[CpuNode] | None:
        """Return what an artifact leaves to the CPU, or None if it is not for an NPU."""
