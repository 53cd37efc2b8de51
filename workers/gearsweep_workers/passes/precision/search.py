"""Finding what to keep in float32, from the ranges of the values and a few guided trials."""

import math
from collections.abc import Mapping, Sequence, Set
from typing import NamedTuple

from gearsweep_workers.ir.graph import Model
from gearsweep_workers.ops.ports import Slot
from gearsweep_workers.passes.precision import ranges
from gearsweep_workers.passes.precision.blame import blame
from gearsweep_workers.passes.precision.candidates import WideCandidate, wide_candidates
from gearsweep_workers.passes.precision.dialect import OnnxForm
from gearsweep_workers.passes.precision.measuring import CaseErrors, Measurements
from gearsweep_workers.passes.precision.network import Kept, Network, Unit
from gearsweep_workers.passes.precision.rewrite import retyped

_MOST_STEPS, _MOST_RELEASES, _MOST_CONFIRMATIONS = 9, 3, 6
_AIM = 0.8
"""The share of the goal that the first step aims at, and of that aim the next, and so on."""
_LEAST_LEFT = 0.03
"""The share of the blame that a step leaves at least. It is an estimate: the next looks again."""
_LEFT_AT_FIRST = 0.3
"""A long first step goes half way, since what else is to blame shows better from there."""
_FEWEST_RELEASED = 0.02
"""The share of the units that is worth a trial."""


class Plan(NamedTuple):
    model: Model
    kept: Kept
    narrow: Set[Unit]


def planned(network: Network, kept: Kept, ports: Mapping[Slot, int]) -> Plan:
    narrow = network.narrowed(kept, ports)
    dtypes = {slot: network.dtype for unit in narrow for slot in unit.slots}
    return Plan(retyped(network.model, network.dialect, dtypes | dict(ports)), kept, narrow)


class Outcome(NamedTuple):
    plan: Plan
    error: float
    candidates: Sequence[WideCandidate] = ()
    """What the trials kept, the least worth keeping first."""


class Search:
    def __init__(self, network: Network, measured: Measurements, ports: Mapping[Slot, int]) -> None:
        self._network, self._measured, self._ports = network, measured, ports

    def run(self, kept: Kept, learnt: Kept) -> Outcome:
        """Keep more, and as little more as can be found, for an error well within the tolerance."""
        network, measured = self._network, self._measured
        kept = ranges.size_deciders(network, measured.wide) | kept
        plan = self._plan(learnt | ranges.out_of_range(network, measured.constant_peaks) | kept)
        # Most gears need no more than this, and one narrow run shows that.
        if (error := measured.error_if_sound(self._form(plan))) is not None:
            return Outcome(plan, error)
        peaks = measured.measure_ranges()
        unsafe = ranges.never_run(network, peaks) | ranges.out_of_range(network, peaks)
        kept = learnt | unsafe | kept
        plan = plan._replace(kept=kept) if kept.keys() == plan.kept.keys() else self._plan(kept)
        return self._confirmed(self._released(kept, self._cured(plan)))

    def _confirmed(self, outcome: Outcome) -> Outcome:
        """Keep more until the plan holds on inputs that it was not fitted to."""
        for _ in range(_MOST_CONFIRMATIONS):
            error = self._measured.fresh_error(self._form(outcome.plan))
            if error <= self._measured.goal or not outcome.plan.narrow:
                return outcome._replace(error=error)
            outcome = self._cured(outcome.plan)
        return outcome

    def _cured(self, first: Plan) -> Outcome:
        plan, trial = first, self._measured.trial(self._form(first), is_thorough=True)
        taken: list[WideCandidate] = []
        least = math.inf
        for step in range(1, _MOST_STEPS + 1):
            if trial.error <= self._measured.goal or not plan.narrow:
                break
            least = min(least, trial.error)  # An error that grows as more is kept is bad luck.
            more = self._step(plan, trial, least, step) if step < _MOST_STEPS else []
            reason = f"the error stayed at {trial.error:.3g}, and its cause was not found"
            more = more or [WideCandidate(u, math.inf, reason) for u in self._network.units]
            taken = [*more, *taken]
            plan = self._plan(first.kept, taken)
            trial = self._measured.trial(self._form(plan))
        return Outcome(plan, trial.error, taken)

    def _step(
        self, plan: Plan, trial: CaseErrors, error: float, step: int
    ) -> Sequence[WideCandidate]:
        network, power = self._network, min(error, 1) ** 2
        blamed = blame(network, self._measured, self._form(plan), plan.narrow, trial)
        ratio = _AIM**step * self._measured.goal / error
        left = max(ratio**2, min(ratio, _LEFT_AT_FIRST) if step == 1 else 0, _LEAST_LEFT)
        return _without(list(wide_candidates(network, plan.kept, blamed, power)), left * power)

    def _released(self, kept: Kept, best: Outcome) -> Outcome:
        """Narrow again what was least worth keeping, as far as the error leaves room."""
        goal, boldness = self._measured.goal, 1.0
        for _ in range(_MOST_RELEASES):
            fewer = _without(best.candidates, boldness * (_AIM * goal**2 - best.error**2))
            if len(best.candidates) - len(fewer) <= _FEWEST_RELEASED * len(self._network.units):
                break
            plan = self._plan(kept, fewer)
            if (error := self._measured.trial(self._form(plan)).error) <= goal:
                best = Outcome(plan, error, fewer)
            else:
                boldness /= 3
        return best

    def _plan(self, kept: Kept, taken: Sequence[WideCandidate] = ()) -> Plan:
        reasons = {candidate.unit: candidate.reason for candidate in taken}
        return planned(self._network, reasons | kept, self._ports)

    def _form(self, plan: Plan) -> OnnxForm:
        return self._network.dialect.onnx_form(plan.model)


def _without(taken: Sequence[WideCandidate], power: float) -> Sequence[WideCandidate]:
    """Drop the first candidates, until so much squared error would come back."""
    for at, candidate in enumerate(taken):
        if (power := power - candidate.power) < 0:
            return taken[at:]
    return []
