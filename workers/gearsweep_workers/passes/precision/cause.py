"""Where a narrow gear goes wrong."""

import math
from collections import defaultdict
from collections.abc import Set

from gearsweep_workers.ir.dtypes import dtype_name
from gearsweep_workers.passes.gear import Cause
from gearsweep_workers.passes.precision.blame import blame
from gearsweep_workers.passes.precision.dialect import OnnxForm
from gearsweep_workers.passes.precision.measuring import Measurements
from gearsweep_workers.passes.precision.network import Network, Unit, values_of
from gearsweep_workers.passes.precision.ranges import LARGEST, MASK_MAGNITUDE, too_large

_MOST_NAMED = 3


def find_cause(
    network: Network, measured: Measurements, form: OnnxForm, narrow: Set[Unit]
) -> Cause | None:
    """Name the node and the value at fault. None if the narrow type does no harm."""
    peaks, rounded = measured.measure_ranges(), values_of(narrow)
    trial = measured.trial(form, is_thorough=True)
    if trial.error <= measured.goal:
        return None
    overflows = [
        (unit.node, name)
        for unit in network.units
        for name in (*unit.reads, *unit.writes)
        if name in rounded and peaks.get(name, 0) > LARGEST[network.dtype]
    ]
    # A mask that becomes minus infinity does no harm, until it makes a NaN.
    harmful = [(node, name) for node, name in overflows if peaks[name] < MASK_MAGNITUDE]
    if harmful or (overflows and trial.error == math.inf):
        node, name = (harmful or overflows)[0]
        text = f"at {node}, {too_large(name, peaks[name], network.dtype)}"
        return Cause(text, f"{dtype_name(network.dtype)} overflows", node.op)
    blamed = defaultdict[str, float](float)
    for rounding, part in blame(network, measured, form, narrow, trial).items():
        blamed[rounding.value] += part
    if not blamed:
        return None
    name = max(blamed, key=blamed.__getitem__)
    values, units = network.around(name)
    nodes = [unit.node for unit in units if not unit.is_exact] or [units[0].node]
    text = (
        f"at {' and '.join(map(repr, nodes[:_MOST_NAMED]))}, {name!r} reaches "
        f"{max(peaks.get(value, 0) for value in values):.4g}, and the digits that it loses in "
        f"{dtype_name(network.dtype)} make {blamed[name]:.0%} of the error"
    )
    return Cause(text, f"{dtype_name(network.dtype)} loses too many digits", nodes[0].op)
