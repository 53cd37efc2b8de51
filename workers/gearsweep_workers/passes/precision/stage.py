"""The precision stage: choose what is narrow, by measurement or by one of ATC's rules."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial
from heapq import nlargest
from typing import NamedTuple

from gearsweep_workers.contract.errors import Unsupported
from gearsweep_workers.contract.rows import NEEDS_FLOAT32, KeptNode
from gearsweep_workers.ir.dtypes import HALVES, DType, Shape, dtype_name
from gearsweep_workers.ir.graph import GE_DOMAIN, Model
from gearsweep_workers.ops.flops import flops, known_flops
from gearsweep_workers.ops.ports import Slot
from gearsweep_workers.passes.gear import Cause, Gear, Narrowing
from gearsweep_workers.passes.precision import modes, ranges
from gearsweep_workers.passes.precision.cause import find_cause
from gearsweep_workers.passes.precision.dialect import Dialect, OnnxForm
from gearsweep_workers.passes.precision.inputs import Feeds, GearInputs, loudness
from gearsweep_workers.passes.precision.keep_dtype import label, with_labels
from gearsweep_workers.passes.precision.measuring import Measurements
from gearsweep_workers.passes.precision.network import Kept, Network, values_of
from gearsweep_workers.passes.precision.onnx import OnnxDialect
from gearsweep_workers.passes.precision.rewrite import retyped
from gearsweep_workers.passes.precision.rounding import widened
from gearsweep_workers.passes.precision.runner import FormRunner
from gearsweep_workers.passes.precision.search import Outcome, Plan, Search, planned
from gearsweep_workers.passes.stage import Stage, StageContext
from gearsweep_workers.request.precision import Rule, precision_request
from gearsweep_workers.runtimes import tolerances

_MOST_LISTED = 8
_MOST_BORROWED = 4


def stages(context: StageContext) -> list[Stage]:
    precision, options = _Precision(context), context.options
    preview = precision.preview if options.precision and options.data else None
    return [Stage("precision", precision.apply, remembers=True, preview=preview)]


class _Start(NamedTuple):
    """A gear, and what is settled before any rule or measurement."""

    network: Network
    kept: Kept
    ports: Mapping[Slot, int]


class _Precision:
    """Narrows the gears of one model."""

    def __init__(self, context: StageContext) -> None:
        self._context = context
        self._request = precision_request(context.options)
        self._runner = FormRunner(context.scratch / "precision")
        self._learnt: dict[str, str] = {}
        """What earlier gears had to keep. Gears mostly need the same, and can share weights."""
        self._loudest: list[Feeds] = []
        """The user's sets of the largest numbers, which every gear gets at its own shapes."""

    def preview(self, gear: Gear) -> None:
        """Learn what the user's data shows of a gear, so that it holds for those before it too."""
        if (inputs := GearInputs(gear, self._context)).given.is_data:
            self._loudest = nlargest(_MOST_BORROWED, self._loudest + inputs.given.sets, loudness)
            self._search(gear, self._start(gear), inputs, "on the data")

    def _start(self, gear: Gear) -> _Start:
        request, model = self._request, with_labels(gear.model)
        network = Network(model, _dialect(model, request.dtype), request.dtype)
        kept = modes.kept_by_name(network, request) | ranges.quantised_parts(network)
        return _Start(network, kept, modes.port_types(model, request))

    def apply(self, gear: Gear) -> Gear:
        """A rank that is only the source's word is for the output alone, and not for its copies."""
        assumed = {name: gear.model.type(name).shape for name in gear.assumed_ranks}
        gear = _with_shapes(gear, dict.fromkeys(assumed))
        gear = self._as_it_is(gear) if self._request.rule is Rule.NONE else self._narrowed(gear)
        return _with_shapes(gear, assumed)

    def _narrowed(self, gear: Gear) -> Gear:
        request = self._request
        network, kept, ports = start = self._start(gear)
        measured: dict[str, object] = {}
        if request.rule is Rule.MEASURED:
            inputs = GearInputs(gear, self._context, self._loudest)
            plan, error, _ = self._search(gear, start, inputs)
            measured = {"precision_error": error, "precision_ranges": inputs.tried}
            cause = partial(self._cause_in_source, gear)
        else:
            plan = planned(network, modes.kept_by_rule(network, request, kept), ports)
            cause = partial(self._cause_in_rule, gear, network, plan, ports)
        reasons = network.barred | {unit.node: reason for unit, reason in plan.kept.items()}
        in_order = filter(reasons.__contains__, network.model.graph.walk())
        columns = {
            "precision": dtype_name(request.dtype),
            **measured,
            "kept_nodes": [KeptNode(label(node), node.op, reasons[node]) for node in in_order],
            **_shares(plan.model, network.dialect),
        }
        is_changed = bool(plan.narrow or ports)
        narrowing = Narrowing(self._tolerance(gear, request.dtype), is_sources_own=not is_changed)
        return replace(
            gear,
            model=plan.model,
            notes=gear.notes + self._notes(network, plan),
            columns={**gear.columns, **columns},
            narrowing=narrowing if is_changed or _narrowest_result(gear.standard) else None,
            cause=cause,
        )

    def _as_it_is(self, gear: Gear) -> Gear:
        """Change the ports at most. What is narrow already is still judged under true rounding."""
        model = gear.model
        if ports := modes.port_types(model, self._request):
            model = retyped(model, _dialect(model, DType.FLOAT16), ports)
        if any(tensor.data is None for tensor in model.constants.values()):
            return gear  # The range of seeded weights says nothing of those that are left out.
        dtype = _narrowest_result(gear.standard) or (DType.FLOAT16 if ports else None)
        narrowing = Narrowing(self._tolerance(gear, dtype), not ports) if dtype else None
        cause = partial(self._cause_in_source, gear)
        return replace(gear, model=model, narrowing=narrowing, cause=cause)

    def _tolerance(self, gear: Gear, dtype: int) -> float:
        return tolerances.of_model(gear.standard, dtype, chosen=self._context.options.tolerance)

    def _measure(self, gear: Gear, network: Network, inputs: GearInputs) -> Measurements:
        return Measurements(self._runner, network, inputs, self._tolerance(gear, network.dtype))

    def _search(
        self,
        gear: Gear,
        start: _Start,
        inputs: GearInputs,
        where: str = "in an earlier gear",
    ) -> Outcome:
        network, kept, ports = start
        learnt = {u: self._learnt[u.key] for u in network.units if u.key in self._learnt}
        outcome = Search(network, self._measure(gear, network, inputs), ports).run(kept, learnt)
        for unit, reason in outcome.plan.kept.items():
            if unit not in kept and reason != ranges.NEVER_RAN:
                self._learnt.setdefault(unit.key, f"{where}, {reason}")
        return outcome

    def _notes(self, network: Network, plan: Plan) -> list[str]:
        notes = []
        if unmatched := modes.unmatched_lines(network, self._request):
            notes.append(f"keep_dtype names nothing in this gear with {_listed(unmatched)}")
        if unmatched := modes.unmatched_types(network, self._request):
            notes.append(f"modify_mixlist names nothing in this gear with {_listed(unmatched)}")
        most, rounded = ranges.LARGEST[network.dtype], values_of(plan.narrow)
        peaks = self._runner.constant_peaks(network)
        if lost := [name for name, peak in peaks.items() if peak > most and name in rounded]:
            notes.append(f"constants past {most:.5g} became infinite: {_listed(lost)}")
        return notes

    def _cause_in_rule(
        self, gear: Gear, network: Network, plan: Plan, ports: Mapping[Slot, int]
    ) -> Cause | None:
        inputs = GearInputs(gear, self._context, stretches=False)
        measured, narrow = (
            self._measure(gear, network, inputs),
            network.dialect.onnx_form(plan.model),
        )
        if not (cause := find_cause(network, measured, narrow, plan.narrow)):
            return None
        widened = self._search(gear, _Start(network, plan.kept, ports), inputs).plan
        names = {
            label(u.node): None for u in network.units if u in widened.kept and u not in plan.kept
        }
        flag = "--precision " + ("fp16" if network.dtype == DType.FLOAT16 else "bf16")
        by_file = f", or give --keep_dtype the {NEEDS_FLOAT32} in the model's folder" * bool(names)
        return cause._replace(needs_float32=list(names)).with_mend(f"use {flag}{by_file}")

    def _cause_in_source(self, gear: Gear) -> Cause | None:
        narrow = gear.standard
        if not (dtype := _narrowest_result(narrow)):
            return None
        wide = widened(narrow)
        network = Network(wide, OnnxDialect(wide, dtype), dtype)
        units = {u for u in network.units if narrow.type(u.slots[0].value).dtype in HALVES}
        measured = self._measure(gear, network, GearInputs(gear, self._context, stretches=False))
        cause = find_cause(network, measured, OnnxForm(narrow, str), units)
        return cause and cause.with_mend("export the model in float32, and use --precision")


def _with_shapes(gear: Gear, shapes: Mapping[str, Shape | None]) -> Gear:
    model = gear.model
    types = {name: model.type(name)._replace(shape=shape) for name, shape in shapes.items()}
    return replace(gear, model=replace(model, types=model.types | types)) if types else gear


def _narrowest_result(model: Model) -> int | None:
    dtypes = {model.type(name).dtype for node in model.graph.walk() for name in node.outputs}
    return max(HALVES & dtypes, key=tolerances.of_types, default=None)


def _dialect(model: Model, dtype: int) -> Dialect:
    if GE_DOMAIN not in model.opsets:
        return OnnxDialect(model, dtype)
    from gearsweep_workers.passes.precision.ge import GeDialect  # Loads GE's operator table.

    return GeDialect(model)


def _shares(model: Model, dialect: Dialect) -> dict[str, float | None]:
    """Return how much of the float weights, and of the arithmetic on floats, is narrow."""
    read = {name for node in model.graph.walk() for name in node.inputs}
    weights = [(t.dtype, t.size) for name, t in model.constants.items() if name in read]
    try:
        onnx = dialect.onnx_form(model).model
    except Unsupported:
        work = []
    else:
        work = [
            (onnx.type(node.input(0)).dtype, known_flops(onnx, [node]))
            for node in (onnx.graph.walk() if flops(onnx) else ())
        ]
    return {"narrow_weight_share": _narrow_share(weights), "narrow_flop_share": _narrow_share(work)}


def _narrow_share(amounts: Sequence[tuple[int, int]]) -> float | None:
    narrow = sum(amount for dtype, amount in amounts if dtype in HALVES)
    total = narrow + sum(amount for dtype, amount in amounts if dtype == DType.FLOAT)
    return narrow / total if total else None


def _listed(names: Collection[str]) -> str:
    rest = f" and {len(names) - _MOST_LISTED} more" if len(names) > _MOST_LISTED else ""
    return ", ".join(map(repr, list(names)[:_MOST_LISTED])) + rest
