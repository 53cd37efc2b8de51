"""A gear, and how it relates to its source."""

from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import dataclass, field, fields
from typing import NamedTuple

import msgspec
import xxhash

from gearsweep_workers.ir.dtypes import InputShapes
from gearsweep_workers.ir.graph import Model
from gearsweep_workers.ir.tensors import Array
from gearsweep_workers.packing.recipes import Layout
from gearsweep_workers.runtimes.tolerances import NARROW_LEEWAY

OutputAxes = Mapping[str, int | str]
"""The axis on which an output should have its samples, for those where that is known."""


@dataclass(frozen=True)
class Batching:
    """A change of the batch size that the source fixes."""

    source_size: int
    size: int
    axes: Mapping[str, int]
    """For each value that is its samples end to end, the axis along which they lie."""

    def at_source_size(self, shapes: InputShapes) -> InputShapes:
        own = dict(shapes)
        for name, axis in self.axes.items():
            shape = shapes[name] or ()
            own[name] = (*shape[:axis], self.source_size, *shape[axis + 1 :])
        return own


@dataclass(frozen=True)
class Narrowing:
    """A change to narrower floats, whose error builds up by design and is judged end to end."""

    tolerance: float
    is_sources_own: bool = False
    """The source was as narrow already, so the digits that it loses are no fault of the gear."""


class Cause(NamedTuple):
    """Why a narrow gear is wrong."""

    text: str
    reason: str
    """The same without this model's names and numbers."""
    op: str
    needs_float32: Sequence[str] = ()

    def with_mend(self, mend: str) -> "Cause":
        return self._replace(text=f"{self.text}: {mend}", reason=f"{self.reason}: {mend}")


@dataclass(frozen=True)
class Step:
    """A decoder's gear with a cache of fixed size, which only a rollout ties to its source."""

    context: int
    chunk: int
    """The most new tokens. It is 0 for the gear that turns an encoder's states into rows."""
    batch: int


@dataclass(frozen=True, kw_only=True)
class Relation:
    """How a gear relates to its source: plain data, and all that verification knows of stages."""

    batching: Batching | None = None
    step: Step | None = None
    changed_dims: list[str] = field(default_factory=list)
    """The other fixed dims that were changed, which put the gear beyond its source's reach."""
    pinned: Mapping[str, Array] = field(default_factory=dict)
    """The source's inputs that have become constants."""
    narrowing: Narrowing | None = None
    port_perms: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    """For each input or output that is transposed: ours = source's.transpose(perm)."""
    stored_as: Mapping[str, tuple[str, Layout]] = field(default_factory=dict)
    """For each tensor that holds another in some layout, that one's name and the layout."""
    keeps_arithmetic: bool = True
    """Every sum is done as the source does it, so that results should be the same to the bit."""
    keeps_names: bool = True
    """A name that the source has too means the same there."""
    assumed_ranks: Set[str] = frozenset()
    """The outputs whose declared rank is only the source's word."""
    caveat: str | None = None
    """What to say beside the verdict."""
    dead_branches: Set[str] = frozenset()
    """The branches that fail if they are taken, each as `the then_branch of If 'name'`."""


class Tail(NamedTuple):
    """What was cut off a gear, for the host to run."""

    model: Model
    whole: "Gear"
    """The gear before the cut, with its relation to the whole source."""


@dataclass(frozen=True)
class Gear(Relation):
    """What each stage takes and gives."""

    model: Model
    shapes: InputShapes = field(default_factory=dict)
    """The shapes that were asked of the source's inputs."""
    plain: Model | None = None
    """The gear as it was first made, in ONNX's operators and with the source's ports."""
    reference: Model | None = None
    """What to check it against, where the source runs only once it is lowered for given shapes."""
    notes: list[str] = field(default_factory=list)
    columns: Mapping[str, object] = field(default_factory=dict)
    """What the stages so far have to put in its row."""
    port_formats: Mapping[str, str] = field(default_factory=dict)
    cause: Callable[[], Cause | None] | None = None
    """For a mismatch: finds where a narrow type fails, and the mend. None if it is not to blame."""
    tail: Tail | None = None

    def relation_hash(self, start: str) -> str:
        start = self.tail.whole.relation_hash(start) if self.tail else start
        facts = [start, dict(self.shapes), *(getattr(self, each.name) for each in fields(Relation))]
        encoded = msgspec.msgpack.encode(facts, enc_hook=_as_list, order="deterministic")
        return xxhash.xxh3_64_hexdigest(encoded)

    @property
    def leeway(self) -> float:
        return NARROW_LEEWAY if self.narrowing else 1

    @property
    def is_narrow_as_exported(self) -> bool:
        return bool(self.narrowing and self.narrowing.is_sources_own)

    @property
    def standard(self) -> Model:
        return self.plain or self.model


History = Sequence[tuple[str, Gear]]
"""Each stage's name, with what it made."""


def _as_list(array: Array) -> object:
    return array.tolist()
