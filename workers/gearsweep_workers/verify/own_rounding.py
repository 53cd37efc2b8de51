"""What true rounding does to a model that was exported in a narrow type.

Its gear has been shown to be the source already. Lost digits may tip a label or add up over many
layers, but they do so in the source too. Only numbers that the type cannot hold fail the gear.
"""

import math
from collections.abc import Iterable

import numpy as np

from gearsweep_workers.contract.errors import Mismatch
from gearsweep_workers.ir.graph import Model
from gearsweep_workers.ir.tensors import is_float, numpy_type
from gearsweep_workers.onnx.write import OnnxWriter
from gearsweep_workers.passes.gear import Gear
from gearsweep_workers.passes.precision.probes import with_peaks
from gearsweep_workers.passes.precision.ranges import LARGEST, at_risk
from gearsweep_workers.passes.precision.rounding import widened
from gearsweep_workers.runtimes.compare import Outputs, compare
from gearsweep_workers.runtimes.ort import Session
from gearsweep_workers.verify.feeds import Feeds
from gearsweep_workers.verify.record import Record
from gearsweep_workers.verify.reference import Expected
from gearsweep_workers.verify.runners import GearRunner

_PAST_A_MASK = 1.1
"""A mask is the type's lowest number, and a score that is added to it overflows to no harm."""


def check_own_rounding(
    gear: Gear, rounded: GearRunner, cases: Iterable[Expected], writer: OnnxWriter
) -> Record:
    assert gear.narrowing
    record = Record()
    for case in cases:
        outputs = rounded.run(case.feeds)
        error, fault = compare(case.steady, outputs, gear.narrowing.tolerance, gear.leeway)
        if not fault:
            record.add_error(error)
        elif _loses_numbers(case.steady, outputs) or _overflows(gear.standard, case.feeds, writer):
            raise Mismatch(fault, error)
        elif not record.remarks:
            record.remarks[f"the source's own type loses digits: truly rounded, {fault}"] = None
    return record


def _loses_numbers(want: Outputs, got: Outputs) -> bool:
    return any(
        is_float(x) and np.isfinite(x).all() and not np.isfinite(got.get(name, x)).all()
        for name, x in want.items()
    )


def _overflows(narrow: Model, feeds: Feeds, writer: OnnxWriter) -> bool:
    wide, probes = with_peaks(widened(narrow), set(at_risk(narrow)))
    inputs = {n: feeds[n].astype(numpy_type(wide.type(n).dtype)) for n in wide.graph.inputs}
    peaks = Session(writer.write(wide, "wide")).run(inputs)
    return any(
        _PAST_A_MASK * LARGEST[narrow.type(name).dtype] < float(peaks[probe]) < math.inf
        for name, probe in probes.items()
    )
