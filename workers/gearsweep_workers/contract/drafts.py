"""A model on its way from its source to its place: what one task hands to the next."""

from dataclasses import dataclass, field, replace
from typing import Any, Self

from gearsweep_workers.contract.options import ModelOptions
from gearsweep_workers.contract.receipts import Build, DataUse, Identity, OutputFile, Proof
from gearsweep_workers.contract.rows import BackendRow, GearRow, ModelResult, StageRow, Status
from gearsweep_workers.contract.settings import Backend, Compiler

ARTIFACT_PLACES = ("compiled/", "compiled.", "backends/")


@dataclass
class Artifact:
    """One run of a compiler, for a gear or for all of them, and the rows that it fills."""

    backend: Backend
    gear: int | None
    rows: list[BackendRow]
    """One without a verdict has yet to be run."""
    identity: Identity | None = None
    """What compiled it, once something has."""
    status: int | None = None
    seconds: float | None = None
    log: str | None = None
    stages: list[StageRow] = field(default_factory=list)
    files: list[OutputFile] = field(default_factory=list)
    kept_from: dict[str, str] = field(default_factory=dict)
    """Where an earlier sweep left each file, if it is not to be compiled again."""

    @property
    def place(self) -> str:
        is_users = isinstance(self.backend, Compiler)
        folder = "compiled" if is_users else f"backends/{self.backend.name}"
        return folder if self.gear is None else f"{folder}/gear{self.gear}"

    @property
    def is_done(self) -> bool:
        return all(row.verification for row in self.rows)


@dataclass
class Draft:
    result: ModelResult
    options: ModelOptions
    """Once the gears are planned, with those gears in place of any globs or traffic."""
    seen: list[Any] = field(default_factory=list)
    """The shapes of inputs that will be padded to the gears."""
    bases: dict[int, str] = field(default_factory=dict)
    """For each gear, a hash of all that its verdict depends on but files: see `Proof`."""
    proofs: dict[int, Proof] = field(default_factory=dict)
    waiting: list[int] = field(default_factory=list)
    """The gears that verification has yet to see."""
    to_sample: set[int] = field(default_factory=set)
    """Those of which a back end needs inputs and the source's outputs."""
    data_uses: dict[int, tuple[DataUse, ...]] = field(default_factory=dict)
    """What became of the user's samples on each gear, and under -1 in the stages."""
    node_counts: dict[int, int] = field(default_factory=dict)
    artifacts: list[Artifact] = field(default_factory=list)
    kept_verdicts: int = 0
    build: Build = field(default_factory=Build)
    stamps: dict[str, str] = field(default_factory=dict)
    """The state of the source's files before they were read."""
    is_signed: bool = False
    """It is an earlier build that only returns to its place, and its row keeps its times."""
    is_shared: bool = False
    """Its workspace is where every node can see it."""

    @property
    def good_gears(self) -> list[GearRow]:
        return [row for row in self.result.gears if row.status == Status.OK and row.path]

    def part(self, gears: list[int]) -> Self:
        """Return as much as it takes to verify some of the gears."""
        rows = [self.result.gears[gear] for gear in gears]
        proofs = {n: p for n, p in self.proofs.items() if n in gears or n == min(self.proofs)}
        result = ModelResult(self.result.model, rows)
        return replace(
            self, result=result, waiting=gears, proofs=proofs, data_uses={}, artifacts=[]
        )

    def take_in(self, part: "Draft") -> None:
        for row in part.result.gears:
            self.result.gears[row.gear] = row
        self.result.stages += part.result.stages
        self.proofs |= part.proofs
        self.data_uses |= part.data_uses
        peaks = (each.result.model.peak_memory_bytes or 0 for each in (self, part))
        self.result.model.peak_memory_bytes = max(peaks)
