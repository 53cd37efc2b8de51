"""Turning a model's traffic into its gears, by what the model costs at each size."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from gearsweep_workers.contract.errors import InvalidGear, Unsupported
from gearsweep_workers.contract.histograms import Numbers
from gearsweep_workers.contract.options import ExplicitGear, ModelOptions
from gearsweep_workers.contract.rows import ModelRow
from gearsweep_workers.ir.dtypes import GearShapes, Type
from gearsweep_workers.ops.flops import flops, known_flops
from gearsweep_workers.passes.gear import Gear
from gearsweep_workers.request.choice import Chooser, Cost, rounded_up
from gearsweep_workers.request.observed import Observed
from gearsweep_workers.request.plan import GearPlan
from gearsweep_workers.sources.source import GearFactory, Source


def choose_gears(
    source: Source, options: ModelOptions, row: ModelRow
) -> tuple[ModelOptions, list[GearShapes]]:
    """Return options with gears in place of the traffic, and the smallest inputs that it has."""
    assert options.traffic
    model = source.model
    observed = Observed(options.traffic, options, {n: model.type(n) for n in model.graph.inputs})
    row.notes += observed.notes
    options = replace(options, traffic=None, check_padding=options.check_padding is not False)
    if not observed.has_dims:
        return options, []

    meter = _Meter(source, options, observed)
    chooser = Chooser(observed.sizes, observed.counts, meter.fitted_cost(), observed.multiples)
    most = options.max_gears
    gears = chooser.best(most)
    row.waste = chooser.waste(gears)
    row.waste_powers_of_two = chooser.waste(chooser.powers_of_two(most))
    row.waste_one_more = min(chooser.waste(chooser.best(most + 1)), row.waste)
    row.waste_one_fewer = chooser.waste(chooser.best(len(gears) - 1)) if len(gears) > 1 else None
    if meter.is_partial:
        row.notes.append("the gears were chosen without the FLOPs that cannot be counted")
    plan = observed.plan(gears)
    row.notes += plan.notes
    smallest = np.unique(observed.sizes[observed.sizes.argmin(axis=0)].clip(1), axis=0)
    return _asking_for(plan, options), observed.plan(smallest).gears


def _asking_for(plan: GearPlan, options: ModelOptions) -> ModelOptions:
    gears: list[ExplicitGear] = []
    for gear, pins in zip(plan.gears, plan.pins, strict=True):
        shapes = gear | {name: pin.shape for name, pin in pins.items()}
        types = {name: Type(shape=shape) for name, shape in shapes.items()}
        gears.append({name: list(each.dims) for name, each in types.items() if each.is_static})
    return replace(options, gears=gears, dim={}, input_shape=None)


class _Meter:
    """Counts the FLOPs of a few gears, which it makes and never writes."""

    def __init__(self, source: Source, options: ModelOptions, observed: Observed) -> None:
        self._source, self._options, self._observed = source, options, observed
        self.is_partial = False

    def fitted_cost(self) -> Cost:
        """Return the polynomial through three sizes of each dim, since attention is quadratic."""
        observed = self._observed
        columns = list(zip(observed.sizes.T, observed.multiples, strict=True))
        try:
            return self._through([_round_sizes(*column) for column in columns])
        except (InvalidGear, Unsupported):
            return self._through([_seen_sizes(*column) for column in columns])

    def _through(self, nodes: Sequence[Numbers]) -> Cost:
        plan = self._observed.plan(np.array(list(itertools.product(*nodes))))
        # Either reading of a fixed size costs about the same, and the real gears settle it.
        options = replace(self._options, change_fixed_dims=True)
        factory = self._source.prepare(_asking_for(plan, options))
        if not isinstance(factory, GearFactory):
            raise Unsupported("a compiled model cannot get new gears: start from its source")
        try:
            counted = [self._count(factory.source.make(gear)) for gear in factory.asked()]
        except InvalidGear as error:
            raise InvalidGear(
                "the model does not take the traffic's sizes, "
                f"which --multiple-of could round up: {error}"
            ) from None
        # `dim` makes several gears of each point.
        values = np.array(counted, float).reshape(*map(len, nodes), -1).sum(axis=-1)

        def cost(sizes: Numbers) -> Numbers:
            bases = [_lagrange(each, column) for each, column in zip(nodes, sizes.T, strict=True)]
            terms = (
                value * math.prod(basis[i] for basis, i in zip(bases, index, strict=True))
                for index, value in np.ndenumerate(values)
            )
            return np.asarray(np.maximum(sum(terms), 1.0))

        return cost

    def _count(self, gear: Gear) -> int:
        """A model that does no arithmetic that we know of costs as much as its inputs."""
        model = gear.standard
        self.is_partial |= flops(model) is None
        return known_flops(model) or sum(model.type(name).nbytes for name in model.graph.inputs)


def _round_sizes(sizes: Numbers, multiple: int) -> Numbers:
    """Strides divide powers of two without a rest, which would bend the polynomial."""
    top = max(2 ** math.ceil(math.log2(sizes.max(initial=1) / multiple)), 4)
    return np.array([top * multiple // part for part in (4, 2, 1)])


def _seen_sizes(sizes: Numbers, multiple: int) -> Numbers:
    seen = np.unique(rounded_up(sizes, multiple))
    middle = np.abs(2 * seen - seen[0] - seen[-1]).argmin()
    return np.unique(seen[[0, middle, -1]])


def _lagrange(nodes: Numbers, sizes: Numbers) -> list[Numbers]:
    """Return each node's share in the value at each size. Through one node, cost is linear."""
    if len(nodes) == 1:
        return [sizes / nodes[0]]
    return [
        np.prod([(sizes - other) / (node - other) for other in nodes if other != node], axis=0)
        for node in nodes
    ]
