"""A decoder as a source of step gears."""

from collections.abc import Callable, Sequence
from pathlib import Path

from gearsweep_workers.contract.errors import InvalidGear
from gearsweep_workers.contract.options import BARRED_BY_CONTEXT, ModelOptions
from gearsweep_workers.ir.graph import Model
from gearsweep_workers.passes.gear import Gear
from gearsweep_workers.passes.step.decoder import Decoder
from gearsweep_workers.passes.step.maker import StepMaker
from gearsweep_workers.passes.step.views import step_shapes
from gearsweep_workers.request.plan import GearPlan
from gearsweep_workers.request.syntax import is_set
from gearsweep_workers.sources.source import GearFactory, Runnable

_BARRED = sorted({*BARRED_BY_CONTEXT, "out_nodes", "merge", "check_padding"})


class StepFactory(GearFactory):
    def __init__(
        self, decoder: Decoder, options: ModelOptions, binary: Callable[[Callable[[], Path]], Path]
    ) -> None:
        """`binary` returns the source's file, for which it may ask for a new folder."""
        for key in _BARRED:
            if is_set(options, key) and getattr(options, key):
                raise InvalidGear(f"{key} is not for step gears: drop it, or drop context")
        self.decoder, self.model, self._binary = decoder, decoder.model, binary
        self.source = maker = StepMaker(decoder, options)
        self._asked = list(maker.asked())
        shapes = [
            step_shapes(decoder, gear.shapes, step.batch, step.context - step.chunk, step.chunk)
            for gear in self._asked
            if (step := gear.step)
        ]
        self.plan = GearPlan(
            gears=[{**each} for each in shapes],
            pins=[{} for _ in shapes],
            requested=True,
            gear_type="dims" if len(shapes) > 1 else "static",
            largest={**max(shapes, key=lambda each: each[decoder.ids])},
            ranges={},
            axes={},
            values=[],
            listed=[],
            notes=[],
        )

    def asked(self) -> list[Gear]:
        return self._asked

    def merged(self, gears: Sequence[Model]) -> Model:
        raise InvalidGear("merge is not for step gears")

    def runnable_reference(self, gear: Gear, new_folder: Callable[[], Path]) -> Runnable:
        return Runnable(self._binary(new_folder), self.model)
