"""Which roundings an output's error comes from.

A value's error is partly its own rounding and partly inherited. Samples from a float32 run and a
rounded one show how much of each, so blame can flow back from the outputs in one pass.
"""

from collections import defaultdict
from collections.abc import Iterable, Set
from functools import cache
from typing import NamedTuple

import numpy as np

from gearsweep_workers.ir.tensors import Array, numpy_type
from gearsweep_workers.ops.operators import family
from gearsweep_workers.passes.precision.dialect import OnnxForm
from gearsweep_workers.passes.precision.measuring import CaseErrors, Measurements
from gearsweep_workers.passes.precision.network import Network, Unit, values_of
from gearsweep_workers.passes.precision.probes import SAMPLES
from gearsweep_workers.passes.precision.ranges import MASK_MAGNITUDE

_SUMS = family("Add AddN AddV2 BiasAdd Sub Sum")
"""Errors pass through these by their size, and through others by their share of the value."""
_USUAL_SHARE = 0.9
"""Larger elements count as if they were this large. A language model has a few that are thousands
of times the rest, and they would drown all else in the samples that happen to hold one."""


class Rounding(NamedTuple):
    value: str
    reader: Unit | None
    """Whose view of the value it spoils: one that is float32 may see it whole. None is for all."""


class _Errors(NamedTuple):
    """Mean squares for one value, as one reader sees it."""

    own: float
    total: float
    relative: float


def _errors(exact: Array, got: Array, dtype: int | None) -> _Errors:
    ordinary = np.abs(exact) < MASK_MAGNITUDE
    exact, got = (np.where(ordinary, each, 0).astype(np.float64) for each in (exact, got))
    sizes = np.sort(np.abs(exact[exact != 0]))
    usual = sizes[int(len(sizes) * _USUAL_SHARE)] if len(sizes) else 1.0
    weights = 1 / np.maximum(np.abs(exact), usual)

    def power(errors: Array) -> float:
        """Return a mean square that leans to the largest, by which an output is judged."""
        squares = np.fmin((errors * weights) ** 2, 1)  # What is lost is wrong by all of the scale.
        return float(usual**2 * (squares**2 @ squares**2 / SAMPLES) ** 0.25)

    def seen(values: Array) -> Array:
        return values.astype(numpy_type(dtype)).astype(np.float64) if dtype else values

    with np.errstate(all="ignore"):
        total = power(seen(got) - exact)
        return _Errors(min(power(seen(exact) - exact), total), total, total / (power(exact) or 1))


def blame(
    network: Network, measured: Measurements, form: OnnxForm, narrow: Set[Unit], trial: CaseErrors
) -> dict[Rounding, float]:
    """Return the share of the squared error that each rounding makes."""
    rounded, constants = values_of(narrow), network.model.constants
    touched = set(rounded)
    for node, reads, writes, _ in network.links:
        if node.op != "Shape" and not touched.isdisjoint(reads):
            touched.update(writes)
    exact, got = map(dict, measured.samples(form, touched - constants.keys(), trial.case))
    for name in rounded & constants.keys():
        exact[name] = got[name] = np.resize(next(constants[name].pieces()), SAMPLES)

    @cache
    def errors(name: str, is_rounded: bool) -> _Errors:
        return _errors(exact[name], got[name], network.dtype if is_rounded else None)

    blamed, owed = defaultdict[Rounding, float](float), defaultdict[str, float](float)

    def pass_back(debt: float, names: Iterable[str], reader: Unit | None, *, is_sum: bool) -> bool:
        """Share a debt between values, and each one's part between its rounding and its past."""
        seen = {
            name: errors(name, _is_rounded(network, narrow, name, reader))
            for name in names
            if name in exact and name in got
        }
        weights = {name: each.total if is_sum else each.relative for name, each in seen.items()}
        for name in filter(weights.get, weights):
            part = debt * weights[name] / sum(weights.values())
            own = part * seen[name].own / seen[name].total
            blamed[Rounding(name, reader)] += own
            owed[name] += part - own
        return any(weights.values())

    for name, error in trial.errors.items():
        debt = min(error, 1) ** 2
        if error > measured.goal and not pass_back(debt, [name], None, is_sum=True):
            owed[name] += debt
    for node, reads, writes, unit in reversed(network.links):
        debt = sum(owed.pop(name, 0) for name in writes)
        is_sum = bool(node.graphs) or node.op in _SUMS or node.qualified_op in network.dialect.exact
        if debt and not pass_back(debt, reads, unit, is_sum=is_sum):
            blamed[Rounding(writes[0], None)] += debt
    for name, debt in owed.items():  # Inputs, constants and the values that loops carry round.
        blamed[Rounding(name, None)] += debt
    parts = {each: part for each, part in blamed.items() if part > 0 and each.value in rounded}
    whole = sum(parts.values())
    return {each: part / whole for each, part in parts.items()}


def _is_rounded(network: Network, narrow: Set[Unit], name: str, reader: Unit | None) -> bool:
    """Say whether a value is rounded on its way to a reader, and was not narrow before."""
    writer = network.writer.get(name)
    if writer and writer in narrow:
        return not writer.is_exact
    return bool(reader and reader in narrow and name in reader.reads)
