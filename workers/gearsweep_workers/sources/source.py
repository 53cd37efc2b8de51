"""What the stages need of a model file, whatever its format."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple, Protocol

from gearsweep_workers.contract.options import ModelOptions
from gearsweep_workers.contract.rows import ModelRow
from gearsweep_workers.ir.graph import Model
from gearsweep_workers.passes.cut.making import CutSource
from gearsweep_workers.passes.cut.pins import pinned_array
from gearsweep_workers.passes.gear import Gear
from gearsweep_workers.passes.shapes.goldens import Goldens
from gearsweep_workers.passes.shapes.maker import GearMaker
from gearsweep_workers.request.plan import GearPlan


class Runnable(NamedTuple):
    """An ONNX file that ONNX Runtime can load, and its graph."""

    path: Path
    model: Model


class GearWriter(Protocol):
    """Writes the gears of one model into one folder, storing each weight once."""

    def write(self, model: Model, stem: str) -> Path: ...


class Source(ABC):
    """A model file that has been read. Its weights are still on disk."""

    path: Path
    format: str
    model: Model
    decompress_seconds: float | None = None
    """The part of the reading that went on decompression, in a format that has any."""

    def describe(self, row: ModelRow) -> None:  # noqa: B027 - most formats have nothing to add
        """Fill in the columns that only this format has."""

    def compiled_gears(self) -> list[Model] | None:
        """Return the gears of a compiled file, which can get no others; else None."""
        return None

    @abstractmethod
    def prepare(
        self, options: ModelOptions, goldens: Goldens | None = None
    ) -> GearFactory | StoredGears: ...

    @abstractmethod
    def writer(self, folder: Path, options: ModelOptions) -> GearWriter: ...


class StoredGears(NamedTuple):
    """The gears of a file that is written as it stands: it is compiled, or nothing is asked."""

    plan: GearPlan
    gears: Sequence[Model]


class GearFactory(ABC):
    """Makes the gears that one request asks of a source."""

    model: Model
    """The form of the source's graph that gears are made of."""
    plan: GearPlan
    source: CutSource[GearMaker]

    def asked(self) -> list[Gear]:
        """Return the plan's gears as they are before any stage."""
        declared = self.model.type
        pinned = (
            {name: pinned_array(name, declared(name), pin) for name, pin in pins.items()}
            for pins in self.plan.pins
        )
        pairs = zip(self.plan.gears, pinned, strict=True)
        return [Gear(self.model, shapes, pinned=arrays) for shapes, arrays in pairs]

    @abstractmethod
    def merged(self, gears: Sequence[Model]) -> Model:
        """Return one model that holds the plan's gears."""

    @abstractmethod
    def runnable_reference(self, gear: Gear, new_folder: Callable[[], Path]) -> Runnable:
        """Return the source in a form that runs. It serves all gears of the same `reference`."""

    def runnable_gear(
        self, path: Path, model: Model, gear: Gear, new_folder: Callable[[], Path]
    ) -> Runnable:
        """Return the same for a file that the source's writer made, of or with a gear."""
        return Runnable(path, model)
