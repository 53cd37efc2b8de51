"""What the driver sends to a worker, and what comes back."""

import json
from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import Path
from typing import Any

from gearsweep_workers.jobs.names import readable
from gearsweep_workers.jobs.settings import Rules, Settings
from gearsweep_workers.rows import ModelResult
from gearsweep_workers.side_files import SideFiles


class State(StrEnum):
    CLAIMED = "claimed"
    """Its outputs are being replaced."""
    RETRY = "retry"
    """It failed for a reason that may pass."""
    DONE = "done"


@dataclass
class SideFile:
    name: str
    stamp: str | None
    """None for a file in the same archive as the model."""


@dataclass
class OutputFile:
    path: str
    size: int


@dataclass(kw_only=True)
class Receipt:
    """What a model's outputs were made from, and which files they are. Resume rests on this."""

    name: str
    job: str
    """The name of the file that was swept: the model's own, or its archive's."""
    source: str
    stamp: str
    key: str
    """Stands for the settings and the versions."""
    state: State = State.DONE
    content_hash: str | None = None
    side_files: list[SideFile] = field(default_factory=list)
    outputs: list[OutputFile] = field(default_factory=list)
    members: list[str] = field(default_factory=list)
    """The models that an archive holds."""


@dataclass
class Entry:
    """A line of the ledger. An archive that opens has no rows of its own."""

    receipt: Receipt
    result: ModelResult | None = None
    unchanged: bool = False
    """The file was touched but is the same, so the rows that the ledger has for it stand."""

    def encode(self) -> bytes:
        return json.dumps(self, default=_plain, ensure_ascii=False).encode(errors="replace")


def _plain(value: Any) -> Any:
    return vars(value) if hasattr(value, "__dict__") else value.item()  # A row, or a NumPy scalar.


@dataclass(frozen=True)
class Report:
    """A recorded entry, with as much as the driver needs to show progress."""

    name: str
    job: str
    line: bytes
    news: str | None
    failed: bool


@dataclass(frozen=True)
class Plan:
    """What all the jobs of a sweep have in common."""

    output: str
    versions: str
    compilers: dict[tuple[str, ...], str]
    """For each compiler's command, the stamps of the files that it names."""
    threads: int = 1

    def key(self, settings: Settings) -> str:
        command = tuple(settings.compile.command) if settings.compile else ()
        return f"{settings.hash}:{self.versions}:{self.compilers.get(command, '')}"


@dataclass(frozen=True)
class Needs:
    """What a cluster must have for a sweep."""

    token: str
    """What a node reads in the lock, if it sees the driver's output folder."""
    sources: list[str]
    versions: dict[str, str]
    resources: list[dict[str, float]]


@dataclass(frozen=True)
class Job:
    """One file: a model, a compressed model or an archive of models."""

    name: str
    source: str
    size: int
    stamp: str
    settings: Settings
    side_bytes: int = 0
    """A guess at the size of its external data."""
    rules: Rules | None = None
    """The settings of an archive's models, whose names only a worker finds out."""
    only: str | None = None
    """The one model of an archive that was asked for."""
    is_alone: bool = False
    """Nothing runs beside it, so whatever runs out is its own doing."""
    previous: dict[str, Receipt] = field(default_factory=dict)

    @property
    def weight_bytes(self) -> int:
        return self.size + self.side_bytes

    def settings_of(self, name: str) -> Settings:
        return self.rules.settings(name, self.name) if self.rules else self.settings

    def receipt(self, name: str, plan: Plan) -> Receipt:
        source, key = readable(self.source), plan.key(self.settings_of(name))
        return Receipt(name=name, job=self.name, source=source, stamp=self.stamp, key=key)

    def old_outputs(self, name: str) -> list[OutputFile]:
        return self.previous[name].outputs if name in self.previous else []


@dataclass(frozen=True)
class Member:
    """A model that is ready to be read."""

    name: str
    path: Path
    origin: str | None = None
    """Where its side files are, unless they were unpacked with it."""
    test_data: tuple[Path, ...] = ()

    def side_files(self) -> SideFiles:
        return SideFiles(self.path.parent, self.origin)
