"""Holding a gear's narrow forms to what it gives in float32, on the same inputs."""

import math
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from functools import partial
from heapq import nlargest
from typing import NamedTuple, SupportsFloat

from gearsweep_workers.ir.dtypes import DType
from gearsweep_workers.ir.tensors import Array, is_float
from gearsweep_workers.ops.operators import is_random
from gearsweep_workers.passes.precision.dialect import OnnxForm
from gearsweep_workers.passes.precision.inputs import Case, Feeds, GearInputs, Run
from gearsweep_workers.passes.precision.network import Network
from gearsweep_workers.passes.precision.probes import with_peaks, with_samples
from gearsweep_workers.passes.precision.ranges import LARGEST, MARGIN, at_risk
from gearsweep_workers.passes.precision.runner import (
    FormRunner,
    Loaded,
    rounded_form,
    unmeasurable,
)
from gearsweep_workers.runtimes.compare import Outputs, compare
from gearsweep_workers.runtimes.ort import CannotRun
from gearsweep_workers.runtimes.tolerances import NARROW_LEEWAY

_SAMPLED = (DType.FLOAT, DType.INT32, DType.INT64, DType.INT8, DType.UINT8, DType.BOOL)
_MOST_ADDED = 4
_FAR_WITHIN = 0.5
"""The share of the goal under which an error is not worth more costly runs."""


class CaseErrors(NamedTuple):
    errors: dict[str, float]
    """Each output's error, on the case that fared worst."""
    case: Case

    @property
    def error(self) -> float:
        return max(self.errors.values(), default=0.0)


class Measurements:
    """What a gear gives in float32 is taken from its source, until `measure_ranges` has run."""

    def __init__(
        self, runner: FormRunner, network: Network, inputs: GearInputs, tolerance: float
    ) -> None:
        self._runner, self._inputs, self._tolerance = runner, inputs, tolerance
        self._network = network
        self.goal = tolerance / MARGIN
        self.wide = network.dialect.onnx_form(network.model)
        self.constant_peaks = runner.constant_peaks(network)
        self._is_random = any(map(is_random, self.wide.model.graph.walk()))
        """Two sessions then draw the same noise only if they get the same cases in one order."""
        self._run: Run = inputs.given.source
        self._cases = inputs.first(self._run)
        if not self._cases:
            model = self.wide.model  # A guess at an open size may crash the runtime.
            is_open = not all(model.type(name).is_static for name in model.graph.inputs)
            loaded = runner.load(self.wide, with_peaks, (), isolated=is_open)
            self._run = partial(_outputs, loaded)
            self._cases = inputs.first(self._run) or _run_on(loaded, inputs.given.sets)

    def error_if_sound(self, form: OnnxForm) -> float | None:
        """Return the error, if it is small and all that is narrow has room."""
        if self._is_random:
            return None
        watched = at_risk(form.model)
        loaded = self._runner.tried(form := form._replace(name=str), watched)
        if (error := self.trial(form).error) > self.goal:
            return None
        asks_again = self._inputs.is_cheap or error > _FAR_WITHIN * self.goal
        if asks_again and (error := self.fresh_error(form)) > self.goal:
            return None
        peaks = _greatest(loaded.readings(case.feeds) for case in self._cases)
        most = LARGEST[self._network.dtype] / MARGIN
        return error if all(peaks.get(name, math.inf) <= most for name in watched) else None

    def fresh_error(self, form: OnnxForm) -> float:
        """Add the hardest of some new cases: a plan that was fitted to others flatters itself."""
        loaded = self._runner.tried(form)
        fresh = [] if self._is_random else self._inputs.fresh(self._run)
        for case in fresh:
            case.error = CaseErrors(self._errors(loaded, case), case).error
        self._cases += nlargest(_MOST_ADDED, fresh, lambda case: case.error)
        return self.trial(form).error

    def measure_ranges(self) -> dict[str, float]:
        """Return the largest finite magnitude of each constant, input and computed value."""
        network = self._network
        moved = {name for unit in network.units if unit.is_exact for name in unit.writes}
        unwatched = moved.union(self.constant_peaks)
        watched = [name for name in network.writer | network.readers if name not in unwatched]
        loaded = self._runner.load(self.wide, with_peaks, watched)
        self._cases = _run_on(loaded, [case.feeds for case in self._cases])
        runs = (loaded.readings(case.feeds) for case in self._cases)
        finite = ({n: x if math.isfinite(x) else 0.0 for n, x in each.items()} for each in runs)
        return self.constant_peaks | _greatest(finite)

    def trial(self, narrow: OnnxForm, *, is_thorough: bool = False) -> CaseErrors:
        """Begin with the cases that fared worst. Unless thorough, end at the first miss."""
        loaded, trials = self._runner.tried(narrow), []
        for case in sorted(self._cases, key=lambda case: 0 if self._is_random else -case.error):
            trials.append(trial := CaseErrors(self._errors(loaded, case), case))
            case.error = trial.error
            if trial.error > self.goal and not is_thorough:
                break
        return max(trials, key=lambda trial: trial.error)

    def _errors(self, loaded: Loaded, case: Case) -> dict[str, float]:
        got = _outputs(loaded, case.feeds) or {}
        return {name: _error(name, x, got, self._tolerance) for name, x in case.expected.items()}

    def samples(
        self, narrow: OnnxForm, names: Collection[str], case: Case
    ) -> tuple[Outputs, Outputs]:
        """Return elements of the named values in float32 and as rounded."""
        types = self.wide.model.type
        names = [name for name in names if types(self.wide.name(name)).dtype in _SAMPLED]

        def read(form: OnnxForm) -> Outputs:
            with suppress(CannotRun):
                return self._runner.load(form, with_samples, names).readings(case.feeds)
            return {}

        case.samples = case.samples or read(self.wide)
        return case.samples, read(rounded_form(narrow))


def _run_on(loaded: Loaded, sets: Iterable[Feeds]) -> list[Case]:
    """Return the cases that run, of which there must be one."""
    cases = []
    for feeds in sets:
        try:
            cases.append(Case(feeds, loaded.outputs(feeds)))
        except CannotRun as error:
            failure = str(error)
    if not cases:
        raise unmeasurable(failure)
    return cases


def _outputs(loaded: Loaded, feeds: Feeds) -> Outputs | None:
    with suppress(CannotRun):
        return loaded.outputs(feeds)
    return None


def _greatest(runs: Iterable[Mapping[str, SupportsFloat]]) -> dict[str, float]:
    peaks: dict[str, float] = {}
    for name, peak in (item for readings in runs for item in readings.items()):
        peaks[name] = max(peaks.get(name, 0.0), float(peak))
    return peaks


def _error(name: str, want: Array, outputs: Outputs, tolerance: float) -> float:
    got = {name: outputs[name]} if name in outputs else {}
    if got and is_float(want):  # The port may have been narrowed.
        got[name] = got[name].astype(want.dtype, copy=False)
    return compare({name: want}, got, tolerance, NARROW_LEEWAY).error
