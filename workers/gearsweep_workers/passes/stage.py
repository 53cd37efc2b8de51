"""What a stage is, and what it is given."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from gearsweep_workers.contract.options import ModelOptions
from gearsweep_workers.ir.tensors import Array
from gearsweep_workers.passes.gear import Gear


class Stage(NamedTuple):
    name: str
    """What the `stages` table, dumps and errors call it."""
    apply: Callable[[Gear], Gear]
    """Returns a new gear, and leaves the one that it was given unchanged."""
    remembers: bool = False
    """What it makes may depend on the model's earlier gears, which must then be made first."""
    preview: Callable[[Gear], None] | None = None
    """Is shown every gear, as the earlier stages leave it, before `apply` gets the first."""
    is_exact: bool = False
    """It changes no result by a bit. What any other stage changes is allowed to round otherwise."""

    def applied(self, gear: Gear) -> Gear:
        made = self.apply(gear)
        is_same = self.is_exact or made.model is gear.model
        return made if is_same else replace(made, keeps_arithmetic=False)


class Inputs(NamedTuple):
    sets: list[dict[str, Array]]
    verified: int
    """How many of the first sets verification runs too."""
    is_data: bool
    draw: Callable[[int], dict[str, Array]]
    """Returns the seeded set of a seed."""
    source: Callable[[dict[str, Array]], dict[str, Array] | None]
    """Returns the source's outputs on a set, or None if it fails or is random."""


@dataclass(frozen=True)
class StageContext:
    """What the stages of one model have to work with."""

    options: ModelOptions
    scratch: Path
    """A folder, not yet made, that lasts until the model's last file is written."""
    call_apart: Callable[..., Any]
    """Calls a function with arguments in another process, whose crash is a ModelError."""
    inputs: Callable[[Gear, int], Inputs]
    """Returns up to so many sets of inputs in the source's ports: the user's, or else seeded."""
    pass_folders: Sequence[str] = ()
