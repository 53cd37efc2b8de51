"""The user's golden results, as evidence for the making of gears."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

from gearsweep_workers.contract.options import ModelOptions
from gearsweep_workers.ir.dtypes import InputShapes
from gearsweep_workers.ir.graph import Model
from gearsweep_workers.passes.gear import Gear
from gearsweep_workers.runtimes.compare import compare, flattened
from gearsweep_workers.runtimes.loading import Loader
from gearsweep_workers.runtimes.ort import CannotRun
from gearsweep_workers.verify.data import Data, Use
from gearsweep_workers.verify.feeds import FeedMaker
from gearsweep_workers.verify.golden import golden_tolerances, informative


class GoldenResults:
    """Reads nothing until a gear changes a fixed size. It is a `passes.shapes.goldens.Goldens`."""

    def __init__(
        self, source: Model, options: ModelOptions, test_data: Sequence[Path], scratch: Path
    ) -> None:
        self._source, self._options, self._test_data = source, options, test_data
        self._scratch = scratch
        self._loader = Loader(scratch)
        self.uses: list[Use] = []
        """The samples that were run, which need no note though they fit no gear."""

    @cached_property
    def _data(self) -> Data:
        return Data(self._source, self._options, self._test_data, self._scratch)

    def sizes(self, model: Model, like: InputShapes) -> list[InputShapes]:
        found: list[InputShapes] = []
        for shapes, golden in self._data.at_own_sizes(self._gear(model), like):
            if shapes not in found and informative(golden).issuperset(model.graph.outputs):
                found.append(shapes)
        return found

    def miss(self, model: Model) -> str | None:
        gear, data, fault = self._gear(model), self._data, "no golden result fits it"
        try:
            session = self._loader.session(model)
            for batch in data.batches(gear, FeedMaker(gear, model, self._options.values, {})):
                outputs = flattened(session.run(batch.feeds))
                golden = batch.golden_like(outputs)
                data.record(batch)
                allowed = golden_tolerances(gear, outputs, self._options)
                if off := compare(golden, outputs, allowed).fault:
                    return f"on {batch}, {off}"
                fault = "" if informative(golden).issuperset(outputs) else fault
        except CannotRun as error:
            return f"it does not run: {error}"
        finally:
            self.uses += [use for use in data.uses if use.is_run]
            data.uses.clear()
        return fault or None

    def _gear(self, model: Model) -> Gear:
        pins = model.constants.keys() & self._source.graph.inputs
        return Gear(model, pinned={name: model.constants[name].array() for name in pins})
