"""A gear, and how it relates to its source."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from gearsweep_workers.dtypes import Shape
from gearsweep_workers.graph import Model

InputShapes = Mapping[str, Shape | None]


@dataclass(frozen=True)
class Batching:
    """A change of the batch size that the source fixes."""

    source_size: int
    size: int
    axes: Mapping[str, int]
    """For each value that is its samples end to end, the axis along which they lie."""


@dataclass(frozen=True)
class Gear:
    model: Model
    notes: list[str] = field(default_factory=list)
    batching: Batching | None = None
    changed_dims: list[str] = field(default_factory=list)
    """The other fixed dims that were changed, which put the gear beyond its source's reach."""
