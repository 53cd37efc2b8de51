"""What the driver sends to a worker, and what comes back."""

import math
import os
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

from gearsweep_workers.contract.receipts import UNKNOWN_COMPILER, Build, Identity, Receipt
from gearsweep_workers.contract.rows import ModelRow
from gearsweep_workers.contract.settings import Backend, Rules, Settings, backends_of, matches


@dataclass(frozen=True)
class JobContext:
    """What all the jobs of a sweep have in common."""

    output: str
    versions: dict[str, str]
    """Those of the libraries, and of every pass in the sweep."""
    pass_folders: list[str]
    threads: int = 1
    force: bool = False
    token: str = ""
    """What a node reads in the output folder, if it sees the driver's."""
    compilers: Mapping[str, set[Identity]] = field(default_factory=dict)
    """What each back end is, on the nodes that can run it."""
    slots: int = 1
    """How many tasks can run at once."""
    patience: float = math.inf
    """The seconds until cores are expected to fall idle, when a long task should share its work."""

    @property
    def passes(self) -> list[str]:
        return [name for name in self.versions if ":" in name]

    def key(self, settings: Settings) -> str:
        unused = set(self.passes).difference(settings.options.passes)
        used = (version for name, version in self.versions.items() if name not in unused)
        return " ".join([settings.options_hash, *used])

    def asked(self, settings: Settings) -> Build:
        """Return what a build must have been made by, to be the one that these settings ask for."""
        found = {each.name: self.compilers.get(each.text, ()) for each in settings.backends}
        backends = {
            name: min(each, key=repr, default=UNKNOWN_COMPILER) for name, each in found.items()
        }
        tolerance = settings.options.backend_tolerance
        return Build(key=self.key(settings), backends=backends, tolerance=tolerance)

    def has_backends(self, build: Build, settings: Settings) -> bool:
        wanted = {each.name: self.compilers.get(each.text, ()) for each in settings.backends}
        return (
            build.tolerance == settings.options.backend_tolerance
            and build.backends.keys() == wanted.keys()
            and all(identity in wanted[name] for name, identity in build.backends.items())
        )


@dataclass(frozen=True)
class Needs:
    """What a node must have to take part in a sweep."""

    context: JobContext
    sources: list[str]
    compilers: list[Backend]


class Unpacked(NamedTuple):
    """A model from a packed file, where it lies in that file's workspace."""

    location: str = ""
    size: int = 0
    side_bytes: int = 0
    test_data: tuple[str, ...] = ()


@dataclass(frozen=True, slots=True)
class Job:
    """One file: a model, a compressed model, an archive of models, or a model out of those."""

    name: str
    source: str
    size: int
    stamp: str
    settings: Settings
    side_bytes: int = 0
    """A guess at the size of its external data."""
    rules: Rules | None = None
    """The settings of an archive's models, whose names only a worker finds out."""
    members: tuple[str, ...] = ()
    """The models of an archive that were asked for by name, if not all were."""
    only: tuple[str, ...] = ()
    """Globs that narrow an archive's models further."""
    test_data: tuple[str, ...] = ()
    """The files of the `test_data_set_*` folders beside it."""
    previous: Mapping[str, Receipt] = field(default_factory=dict)
    is_packed: bool = False
    packed_in: tuple[str, str] | None = None
    """The name and the location of the file that it was unpacked from."""
    siblings: int = 1
    """How many models came out of that file, itself included."""
    workspace: str = ""

    @property
    def home(self) -> str | None:
        """The user's file beside which its side files lie, unless they are in its archive."""
        name, source = self.packed_in or (self.name, self.source)
        return source if name == self.name else None

    @property
    def weight_bytes(self) -> int:
        return self.size + self.side_bytes

    @property
    def last_seconds(self) -> float:
        """How long its models took in the last sweep, or 0."""
        return sum(receipt.seconds for receipt in self.previous.values())

    @property
    def compilers(self) -> list[Backend]:
        """The back ends of its model, or each one that a model in the archive may have."""
        if self.rules and not self.members:
            asked = ((each.get("compile"), each.get("backend", ())) for each in self.rules.layers())
            return [backend for layer in asked for backend in backends_of(*layer)]
        names = self.members or [self.name]
        return [backend for name in names for backend in self.settings_of(name).backends]

    @property
    def data(self) -> list[str]:
        """Where its model's `data` is, or that of any model in the archive."""
        layers = self.rules.layers() if self.rules else [{"data": self.settings.options.data}]
        return [location for layer in layers if (location := layer.get("data"))]

    def settings_of(self, name: str) -> Settings:
        return self.rules.settings(name, self.name) if self.rules else self.settings

    def wants(self, name: str) -> bool:
        is_named = not self.members or name in self.members
        return is_named and (not self.only or any(matches(name, glob) for glob in self.only))

    def models_among(self, held: list[str]) -> list[str]:
        """Return the models that get a row, given those that the file holds."""
        return list(filter(self.wants, self.members or held))

    def inner(self, name: str, siblings: int, found: Unpacked = Unpacked()) -> "Job":  # noqa: B008
        previous = {name: self.previous[name]} if name in self.previous else {}
        where = (
            name,
            found.location,
            found.size,
            self.stamp,
            self.settings_of(name),
            found.side_bytes,
        )
        test_data, packed_in = found.test_data, (self.name, self.source)
        return Job(
            *where, test_data=test_data, previous=previous, packed_in=packed_in, siblings=siblings
        )

    def bare(self) -> Self:
        """Leave out the receipts, for a task that publishes nothing."""
        return replace(self, previous={})

    def receipt(self) -> Receipt:
        job, source = self.packed_in or (self.name, self.source)
        return Receipt(name=self.name, job=job, origin=os.fsencode(source), stamp=self.stamp)


@dataclass(frozen=True)
class Report:
    """A model's new receipt, with as much as the driver needs to show progress."""

    receipt: Receipt
    news: str | None = None
    failed: bool = False
    kept_verdicts: int = 0
    kept_artifacts: int = 0
    is_journaled: bool = True
    siblings: int = 1
    """How many reports with news its file gives."""

    @classmethod
    def of(cls, receipt: Receipt, row: ModelRow, verdicts: int = 0, artifacts: int = 0) -> Self:
        reason = row.error_reason
        cause = f"{reason.partition(':')[0]} at {row.error_op}" if reason else row.error
        error = f"{row.error_kind}: {cause}" if row.error_kind else None
        return cls(receipt, error or "ok", bool(error), verdicts, artifacts)


@dataclass(frozen=True)
class ModelInfo:
    """What reading a model tells, without converting it."""

    name: str
    content_hash: str | None = None
    dim_names: list[str] | None = None
    """None if it cannot be read."""
