"""What a sweep remembers of a model: what its files were made from, and which files they are."""

import os
import zlib
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

import msgspec

from gearsweep_workers.contract.rows import ModelResult, Status

# The hook takes NumPy's scalars.
_encode = msgspec.msgpack.Encoder(enc_hook=lambda number: number.item()).encode


@dataclass(frozen=True, slots=True)
class OutputFile:
    path: str
    """Relative to the place of its build."""
    size: int
    digest: str = ""
    version: str = ""
    """What the file system said of it. While that holds, the digest need not be checked."""


class Identity(NamedTuple):
    """A back end, as one machine has it."""

    compiler: str
    """Stands for all that shapes an artifact: a command, the files that it names, and a version."""
    runner: str
    """The same for what runs an artifact."""
    version: str | None


UNKNOWN_COMPILER = Identity("", "", None)
DataUse = tuple[int, bool, bool, str]


class Proof(NamedTuple):
    """What verifying a gear found beyond its row, and what that rests on beyond its files."""

    basis: str
    """Stands for the gear's relation to its source."""
    styles: tuple[tuple[bool, int], ...] = ()
    """The seeded inputs on which the source's outputs said something."""
    uses: tuple[DataUse, ...] = ()
    amplified: tuple[str, ...] = ()
    timing: tuple[float | None, float, str | None] = (None, 0, None)
    """When it was reached, in how many seconds, and by which worker."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Build:
    """What came of one try at a model."""

    key: str = ""
    """Stands for the options and the versions. Empty if another try might make other gears."""
    content_hash: str | None = None
    side_files: dict[str, str | None] = field(default_factory=dict)
    """The stamp of each file that the model named, or None for one in the model's own archive."""
    backends: dict[str, Identity] = field(default_factory=dict)
    tolerance: float | None = None
    """The one that was chosen for the back ends."""
    data: tuple[str, str] | None = None
    """Where its `data` was, and the hash of that."""
    verifier: str = ""
    """Stands for the code, the runtime and the options that its verdicts were reached with."""
    proofs: dict[int, Proof] = field(default_factory=dict)
    is_compiled: bool = True
    """False if a back end has something to try again."""

    place: str = ""
    """Where its files are in the model's folder: at the top, or set aside in a folder."""
    files: list[OutputFile] = field(default_factory=list)

    rows: bytes = b""
    started: float | None = None
    seconds: float | None = None
    is_whole: bool = False
    good_gears: list[str] = field(default_factory=list)

    @property
    def paths(self) -> list[str]:
        return [self.path_of(file) for file in self.files]

    def path_of(self, file: OutputFile) -> str:
        return f"{self.place}/{file.path}" if self.place else file.path

    def with_rows(self, result: ModelResult) -> Self:
        good = (gear for gear in result.gears if gear.status == Status.OK)
        return replace(
            self,
            rows=zlib.compress(_encode(result), 1),
            started=result.model.started,
            seconds=result.model.seconds,
            is_whole=result.model.status == Status.OK,
            good_gears=[str([port.shape for port in gear.inputs]) for gear in good],
        )

    def plain_rows(self) -> Any:
        return msgspec.msgpack.decode(zlib.decompress(self.rows))

    def supersedes(self, older: "Build") -> bool:
        """Good outputs give way only to good outputs."""
        return self.is_whole or not (older.is_whole or set(older.good_gears) - {*self.good_gears})


@dataclass(frozen=True, slots=True, kw_only=True)
class Receipt:
    """Accounts for every file of ours in one model's folder."""

    name: str
    job: str
    """The name of the file that was swept: the model's own, or its archive's."""
    origin: bytes
    """Where that file was. A path need not be text."""
    stamp: str = ""
    dim_names: list[str] | None = None
    """As they were when the model was last read, if it ever was."""
    members: list[str] | None = None
    """The models of an archive that opened, which has no row of its own."""

    builds: list[Build] = field(default_factory=list)
    """The latest, then each earlier one that holds good outputs which no later one replaced."""
    is_recorded: bool = True
    """False while its files are changing, when it has no rows."""
    loose: list[str] = field(default_factory=list)
    """Files that belong to no build, and are to be removed if they exist."""

    @property
    def source(self) -> str:
        return os.fsdecode(self.origin)

    @property
    def seconds(self) -> float:
        """How long its longest try took, or 0. A quick failure tells nothing."""
        return max((build.seconds or 0 for build in self.builds), default=0)

    @property
    def stored(self) -> list[Build]:
        return [build for build in self.builds if build.files]

    @property
    def paths(self) -> list[str]:
        return [*self.loose, *(path for build in self.builds for path in build.paths)]

    def following(self, earlier: "Receipt | None") -> Self:
        """Return this receipt, answerable too for the files of an earlier one, where they lie."""
        if not earlier:
            return self
        own = [build for build in self.builds if not build.files]
        dim_names = earlier.dim_names if self.dim_names is None else self.dim_names
        return replace(self, builds=own + earlier.stored, loose=earlier.loose, dim_names=dim_names)

    def encode(self) -> bytes:
        return _encode(self)


decode_receipt = msgspec.msgpack.Decoder(Receipt).decode
