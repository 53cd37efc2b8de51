"""The stage that rescales the norms and sums whose measured range is past float16's."""

import math
from collections.abc import Callable, Mapping, Set
from contextlib import suppress
from dataclasses import replace

from gearsweep_workers.contract.errors import Unsupported
from gearsweep_workers.ir.dtypes import DType
from gearsweep_workers.ir.graph import Model, Node
from gearsweep_workers.passes.gear import Gear
from gearsweep_workers.passes.precision.dialect import OnnxForm
from gearsweep_workers.passes.precision.inputs import Feeds, GearInputs
from gearsweep_workers.passes.precision.probes import with_peaks
from gearsweep_workers.passes.precision.ranges import MARGIN, too_large
from gearsweep_workers.passes.precision.runner import FormRunner
from gearsweep_workers.passes.rescale.powers import SUMS, PowerScaler, inner_peak, is_too_large
from gearsweep_workers.passes.rescale.rows import FUSED_NORMS, RowScaler, power_of
from gearsweep_workers.passes.stage import Stage, StageContext
from gearsweep_workers.runtimes.compare import Outputs
from gearsweep_workers.runtimes.ort import CannotRun
from gearsweep_workers.specialise.retype import inferred_types

IsTaken = Callable[[Node, Model], bool]


def stage(context: StageContext, is_taken: IsTaken) -> Stage:
    rescaler = _Rescaler(context, is_taken)
    return Stage("rescale", rescaler.apply, preview=rescaler.preview)


class _Rescaler:
    def __init__(self, context: StageContext, is_taken: IsTaken) -> None:
        self._context, self._is_taken = context, is_taken
        self._runner = FormRunner(context.scratch / "rescale")
        self._peaks: dict[str, dict[str, float]] = {}
        """Each gear's, on the inputs that it is known to take."""
        self._loud: set[str] = set()
        """The results of the nodes that overflow in any gear, or over an input's range in practice.
        Scaling by rows costs other inputs nothing, so it can go by these."""

    def preview(self, gear: Gear) -> None:
        model, key = gear.model, gear.relation_hash("")
        nodes = [node for node in model.graph.nodes if _may_overflow(node, model)]
        if not nodes or key in self._peaks:
            return
        made = (name for node in model.graph.nodes for name in node.outputs)
        names = [n for n in (*model.graph.inputs, *made) if model.type(n).dtype == DType.FLOAT]
        is_open = not all(model.type(name).is_static for name in model.graph.inputs)
        loaded = self._runner.load(OnnxForm(model, str), with_peaks, names, isolated=is_open)

        def read(feeds: Feeds) -> Outputs | None:
            with suppress(CannotRun):
                return loaded.readings(feeds)
            return None

        if not (cases := GearInputs(gear, self._context).first(read)):
            raise Unsupported("it runs on none of the inputs tried")
        peaks = self._peaks.setdefault(key, {})
        for case in cases:
            own = {name: float(x) for name, x in case.expected.items() if math.isfinite(x)}
            if not case.is_stretched:
                peaks |= {name: max(x, peaks.get(name, 0)) for name, x in own.items()}
            self._loud.update(
                node.outputs[0]
                for node in nodes
                if not (case.is_stretched and node.op in FUSED_NORMS)
                if is_too_large(MARGIN * inner_peak(node, model, own))
            )

    def apply(self, gear: Gear) -> Gear:
        try:
            self.preview(gear)
        except Unsupported as error:
            return replace(gear, notes=[*gear.notes, f"no norm or sum was rescaled: {error}"])
        peaks = self._peaks.get(gear.relation_hash(""), {})
        model, notes = rescaled(gear.model, peaks, self._loud, self._is_taken)
        return replace(gear, model=model, notes=gear.notes + notes)


def rescaled(
    model: Model, peaks: Mapping[str, float], loud: Set[str], is_taken: IsTaken
) -> tuple[Model, list[str]]:
    """Scale norms by their rows, if the NPU takes the nodes that do so, and the rest by powers."""

    def left(model: Model) -> int:
        return sum(not is_taken(node, model) for node in model.graph.nodes)

    rows, notes = RowScaler(model, loud, {n for n, x in peaks.items() if is_too_large(x)}), []
    by_rows = _typed(rows.model(), model)
    if left(by_rows) > left(model):
        by_rows = model
    elif rows.fused:
        notes.append(
            f"norms such as {rows.fused[0]} get each loud row scaled down for float16, and keep "
            "their epsilon: an approximation, to about 1e-5"
        )
    powers = PowerScaler(by_rows, peaks)
    result = _typed(powers.model(), by_rows)
    notes += [too_large(name, peaks[name], DType.FLOAT16) for name in powers.too_large[:1]]
    return result, notes


def _may_overflow(node: Node, model: Model) -> bool:
    is_kind = node.qualified_op in FUSED_NORMS | SUMS or power_of(node, model) == 2
    return is_kind and model.type(node.inputs[0]).dtype == DType.FLOAT


def _typed(model: Model, before: Model) -> Model:
    if model is before:
        return model
    constants = {name: tensor.type for name, tensor in model.constants.items()}
    model = replace(model, types=model.types | constants)
    shapes = {name: model.type(name).shape for name in model.graph.inputs}
    return replace(model, types=inferred_types(model, shapes) | model.types)
