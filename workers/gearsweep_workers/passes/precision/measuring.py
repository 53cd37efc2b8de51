"""Holding a gear's narrow forms to what it gives in float32, on the same inputs."""

import math
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple, SupportsFloat

from gearsweep_workers.ir.dtypes import DType
from gearsweep_workers.ir.graph import Model
from gearsweep_workers.ir.tensors import Array, is_float
from gearsweep_workers.passes.gear import Narrowing
from gearsweep_workers.passes.precision.dialect import Runnable
from gearsweep_workers.passes.precision.network import Network
from gearsweep_workers.passes.precision.probes import with_peaks, with_samples
from gearsweep_workers.passes.precision.ranges import LARGEST, MARGIN, at_risk
from gearsweep_workers.passes.precision.runner import (
    Feeds,
    Loaded,
    Runner,
    rounded_form,
    unmeasurable,
)
from gearsweep_workers.passes.stage import Inputs
from gearsweep_workers.runtimes.compare import Outputs, compare
from gearsweep_workers.runtimes.ort import CannotRun

_SAMPLED = (DType.FLOAT, DType.INT32, DType.INT64, DType.INT8, DType.UINT8, DType.BOOL)


@dataclass(eq=False)
class Case:
    feeds: Feeds
    expected: Outputs
    error: float = math.inf
    """That of the last form that was tried on it."""
    samples: Outputs | None = None


class Trial(NamedTuple):
    errors: dict[str, float]
    """Each output's error, on the case that fared worst."""
    case: Case

    @property
    def error(self) -> float:
        return max(self.errors.values(), default=0.0)


class Measurements:
    """What a gear gives in float32 is taken from its source, until `measure_ranges` has run."""

    def __init__(self, runner: Runner, network: Network, inputs: Inputs, tolerance: float) -> None:
        self._runner, self._inputs, self._tolerance = runner, inputs, tolerance
        self._network = network
        self.goal = tolerance / MARGIN
        self.wide = network.dialect.runnable(network.model)
        self.constant_peaks = runner.constant_peaks(network)
        self._cases: list[Case] = []

    def error_if_sound(self, narrow: Model) -> float | None:
        """Return the error against the source, if it is small and all that is narrow has room."""
        expected = list(map(self._inputs.source, self._inputs.sets))
        if not all(expected):
            return None
        self._cases = list(map(Case, self._inputs.sets, filter(None, expected)))
        form, watched = Runnable(narrow, str), at_risk(narrow)
        loaded = self._runner.tried(form, watched)
        if (error := self.trial(form).error) > self.goal:
            return None
        peaks = _greatest(loaded.readings(case.feeds) for case in self._cases)
        most = LARGEST[self._network.dtype] / MARGIN
        return error if all(peaks.get(name, math.inf) <= most for name in watched) else None

    def measure_ranges(self) -> dict[str, float]:
        """Return the largest finite magnitude of each constant, input and computed value."""
        network = self._network
        moved = {name for unit in network.units if unit.is_exact for name in unit.writes}
        unwatched = moved.union(self.constant_peaks)
        watched = [name for name in network.writer | network.readers if name not in unwatched]
        loaded, self._cases = self._runner.load(self.wide, with_peaks, watched), []
        for feeds in self._inputs.sets:
            try:
                self._cases.append(Case(feeds, loaded.outputs(feeds)))
            except CannotRun as error:
                failure = str(error)
        if not self._cases:
            raise unmeasurable(failure)
        runs = (loaded.readings(case.feeds) for case in self._cases)
        finite = ({n: x if math.isfinite(x) else 0.0 for n, x in each.items()} for each in runs)
        return self.constant_peaks | _greatest(finite)

    def trial(self, narrow: Runnable, *, is_thorough: bool = False) -> Trial:
        """Begin with the cases that fared worst. Unless thorough, end at the first miss."""
        loaded, trials = self._runner.tried(narrow), []
        for case in sorted(self._cases, key=lambda case: -case.error):
            trials.append(trial := Trial(self._errors(loaded, case), case))
            case.error = trial.error
            if trial.error > self.goal and not is_thorough:
                break
        return max(trials, key=lambda trial: trial.error)

    def _errors(self, loaded: Loaded, case: Case) -> dict[str, float]:
        got: Outputs = {}
        with suppress(CannotRun):
            got = loaded.outputs(case.feeds)
        return {name: _error(name, x, got, self._tolerance) for name, x in case.expected.items()}

    def samples(
        self, narrow: Runnable, names: Collection[str], case: Case
    ) -> tuple[Outputs, Outputs]:
        """Return elements of the named values in float32 and as rounded."""
        types = self.wide.model.type
        names = [name for name in names if types(self.wide.name(name)).dtype in _SAMPLED]

        def read(form: Runnable) -> Outputs:
            with suppress(CannotRun):
                return self._runner.load(form, with_samples, names).readings(case.feeds)
            return {}

        case.samples = case.samples or read(self.wide)
        return case.samples, read(rounded_form(narrow))


def _greatest(runs: Iterable[Mapping[str, SupportsFloat]]) -> dict[str, float]:
    peaks: dict[str, float] = {}
    for name, peak in (item for readings in runs for item in readings.items()):
        peaks[name] = max(peaks.get(name, 0.0), float(peak))
    return peaks


def _error(name: str, want: Array, outputs: Outputs, tolerance: float) -> float:
    got = {name: outputs[name]} if name in outputs else {}
    if got and is_float(want):  # The port may have been narrowed.
        got[name] = got[name].astype(want.dtype, copy=False)
    return compare({name: want}, got, tolerance, Narrowing.leeway).error
