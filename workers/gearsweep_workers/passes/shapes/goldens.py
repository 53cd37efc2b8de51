"""All that the making of a gear knows of the user's data."""

from typing import Protocol

from gearsweep_workers.ir.dtypes import InputShapes
from gearsweep_workers.ir.graph import Model


class Goldens(Protocol):
    def sizes(self, model: Model, like: InputShapes) -> list[InputShapes]:
        """Return the input shapes at which all outputs have golden results, at `like`'s batch."""

    def miss(self, model: Model) -> str | None:
        """Run a static model, and say how it misses the golden results of its size, if it does."""
