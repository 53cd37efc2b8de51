"""What true rounding does to a model that was exported in a narrow type.

Its gear has been shown to be the source already. Lost digits may tip a label or add up over many
layers, but they do so in the source too. Only numbers that the type cannot hold fail the gear.
"""

import math
from collections.abc import Iterable

import numpy as np

from gearsweep_workers.contract.errors import Mismatch
from gearsweep_workers.ir.graph import Model
from gearsweep_workers.ir.tensors import is_float
from gearsweep_workers.passes.gear import Gear
from gearsweep_workers.passes.precision.probes import with_peaks
from gearsweep_workers.passes.precision.ranges import LARGEST, at_risk
from gearsweep_workers.passes.precision.rounding import widened
from gearsweep_workers.runtimes.compare import Outputs, compare
from gearsweep_workers.runtimes.loading import Loader
from gearsweep_workers.runtimes.ports import as_inputs_of
from gearsweep_workers.verify.evidence import Evidence
from gearsweep_workers.verify.feeds import Feeds
from gearsweep_workers.verify.reference import Expected
from gearsweep_workers.verify.runners import GearRunner

_PAST_A_MASK = 1.1
"""A mask is the type's lowest number, and a score that is added to it overflows to no harm."""


def check_own_rounding(
    gear: Gear, rounded: GearRunner, cases: Iterable[Expected], loader: Loader
) -> Evidence:
    assert gear.narrowing
    evidence = Evidence()
    for case in cases:
        outputs = rounded.run(case.feeds)
        error, fault = compare(case.steady, outputs, gear.narrowing.tolerance, gear.leeway)
        if not fault:
            evidence.add_error(error)
        elif _loses_numbers(case.steady, outputs) or _overflows(gear.standard, case.feeds, loader):
            raise Mismatch(fault, error)
        elif not evidence.remarks:
            evidence.remarks[f"the source's own type loses digits: truly rounded, {fault}"] = None
    return evidence


def _loses_numbers(want: Outputs, got: Outputs) -> bool:
    return any(
        is_float(x) and np.isfinite(x).all() and not np.isfinite(got.get(name, x)).all()
        for name, x in want.items()
    )


def _overflows(narrow: Model, feeds: Feeds, loader: Loader) -> bool:
    wide, probes = with_peaks(widened(narrow), set(at_risk(narrow)))
    peaks = loader.session(wide).run(as_inputs_of(wide, feeds))
    return any(
        _PAST_A_MASK * LARGEST[narrow.type(name).dtype] < float(peaks[probe]) < math.inf
        for name, probe in probes.items()
    )
