"""What the stages need of a model file, whatever its format."""

from __future__ import annotations

from abc import ABC, abstractmethod
from pathlib import Path

from gearsweep_workers.graph import Model
from gearsweep_workers.options import ModelOptions
from gearsweep_workers.rows import ModelRow


class GearWriter(ABC):
    """Writes the gears of one model into one folder, storing each weight once."""

    @abstractmethod
    def write(self, model: Model, stem: str) -> Path:
        """Write one file, whole or not at all, and return its path."""


class Source(ABC):
    """A model file that has been read. Its weights are still on disk."""

    path: Path
    format: str
    model: Model

    def describe(self, row: ModelRow) -> None:  # noqa: B027 - most formats have nothing to add
        """Fill in the columns that only this format has."""

    def compiled_gears(self) -> list[Model] | None:
        """Return the gears of a compiled file, which can get no others; else None."""
        return None

    @abstractmethod
    def writer(self, folder: Path, options: ModelOptions) -> GearWriter: ...
