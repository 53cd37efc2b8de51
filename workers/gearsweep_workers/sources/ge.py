"""GE files as sources of gears. One of which nothing is asked is written as it stands."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from gearsweep_workers.contract.errors import InvalidGear, Mismatch, ModelError, Unsupported
from gearsweep_workers.contract.options import Emit, ModelOptions
from gearsweep_workers.files.ge_signatures import GeFileKind
from gearsweep_workers.files.side_files import SideFiles
from gearsweep_workers.ge.records import producers
from gearsweep_workers.ge.stored_gears import gear_models, read_gears, stored_gear_type
from gearsweep_workers.ge_lowering import storage
from gearsweep_workers.ge_lowering.lowering import check_runnable
from gearsweep_workers.ir.graph import Model
from gearsweep_workers.onnx.write import OnnxWriter
from gearsweep_workers.passes.cut.making import CutSource
from gearsweep_workers.passes.cut.ports import cut, cut_off
from gearsweep_workers.passes.gear import Gear
from gearsweep_workers.passes.merge.ge import multi_batch
from gearsweep_workers.passes.merge.ge_dataset import open_dataset
from gearsweep_workers.passes.merge.ge_scopes import Scopes, scope_indexes
from gearsweep_workers.passes.merge.onnx import merge_gears
from gearsweep_workers.passes.shapes.ge import GeGearMaker
from gearsweep_workers.passes.shapes.goldens import Goldens
from gearsweep_workers.request.plan import GearPlan, plan_gears
from gearsweep_workers.sources.ge_file import GeSource
from gearsweep_workers.sources.ge_readback import WrittenFile
from gearsweep_workers.sources.om_file import OmSource
from gearsweep_workers.sources.onnx import onnx_writer
from gearsweep_workers.sources.source import GearFactory, GearWriter, Runnable, StoredGears

_Merge = Callable[[Sequence[Model]], Model]


class GraphSource(GeSource):
    def compiled_gears(self) -> list[Model] | None:
        return gear_models(self.model) if read_gears(self.model) else None

    def prepare(
        self, options: ModelOptions, goldens: Goldens | None = None
    ) -> GearFactory | StoredGears:
        model, has_layout = self.model, options.layout != "onnx" or options.io_layout
        changes_nodes = options.passes or options.out_nodes or options.sets_precision
        needs_onnx = options.emit == "onnx" or options.opset or options.target
        needs_gears = has_layout or needs_onnx or changes_nodes
        if held := self.compiled_gears():
            if options.changes_ports:
                raise Unsupported("a multi-batch graph takes no cut or pin: start from its source")
            if options.sets_precision:
                raise Unsupported("a multi-batch graph keeps its precision: start from its source")
            if needs_gears:
                change = "get a layout" if has_layout else "become ONNX"
                raise Unsupported(f"a multi-batch graph cannot {change}: start from its source")
            plan = self._plan(options, model, held[0].graph.inputs)
            gear_type = stored_gear_type(model) or plan.gear_type
            return StoredGears(replace(plan, gear_type=gear_type), held)

        model = cut(model, options.out_nodes)
        has_fed_data = any("IteratorGetNext" in name for name in model.graph.inputs)
        wants_dataset = options.ge.dynamicNodeType == 0 and not has_fed_data
        dataset = open_dataset(model) if wants_dataset else None
        model = dataset.model if dataset else model
        inputs = model.graph.inputs
        plan = dataset.plan(options) if dataset else self._plan(options, model, inputs)
        merge: _Merge = partial(multi_batch, plan=plan, dataset=dataset)
        if options.merge and not plan.requested and scope_indexes(model.graph):
            scopes = Scopes(model)
            model, merge = scopes.model, scopes.merged
            plan = self._plan(ModelOptions(gears=scopes.gears), model, inputs)
        elif scope_indexes(model.graph):
            plan.notes.append("its scopes' own gears are made by --merge with no other gears")
        if not (plan.requested or needs_gears):
            return StoredGears(plan, [self.model])
        source = CutSource(
            self.model, model, options, partial(GeGearMaker, plan=plan, goldens=goldens)
        )
        return _GeFactory(source, model, plan, options, merge, options.emit or self.format)

    def _plan(self, options: ModelOptions, model: Model, inputs: Sequence[str]) -> GearPlan:
        ports = producers(model.graph)
        formats = {name: storage.axis_names(ports[name], 4) for name in inputs if name in ports}
        return plan_gears(
            options,
            {name: model.type(name) for name in inputs},
            framework="ge",
            formats={name: axes for name, axes in formats.items() if axes},
            cut_off=cut_off(self.model, model),
        )

    def writer(self, folder: Path, options: ModelOptions) -> GearWriter:
        if options.emit != "onnx":
            return super().writer(folder, options)
        return onnx_writer(folder, options)


class ContainerSource(OmSource, GraphSource):
    """An .om, which gets gears only if it holds just a graph."""

    def compiled_gears(self) -> list[Model] | None:
        return super().compiled_gears() if self.file.container.is_graph_only else self.held_gears

    def prepare(
        self, options: ModelOptions, goldens: Goldens | None = None
    ) -> GearFactory | StoredGears:
        if self.file.container.is_graph_only:
            return super().prepare(options, goldens)
        return self.stored_gears(options)


class _GeFactory(GearFactory):
    def __init__(
        self,
        source: CutSource[GeGearMaker],
        model: Model,
        plan: GearPlan,
        options: ModelOptions,
        merge: _Merge,
        kind: Emit,
    ) -> None:
        self.model, self.plan, self.source = model, plan, source
        self._seeded_weights = source.maker.seeded_weights
        if count := len(self._seeded_weights):
            plan.notes.append(f"the file leaves out {count} weights, and so do its gears")
        self._merge = merge_gears if kind == "onnx" else merge
        self._kind = kind
        self._is_lossy = kind == "ge-onnx" or (kind == "ge-text" and options.dump_level > 1)
        self._written: tuple[Model, WrittenFile] | None = None
        """The last file to be read back. A merged one is checked at each of its gears."""

    def merged(self, gears: Sequence[Model]) -> Model:
        return self._merge(gears)

    def runnable_reference(self, gear: Gear, new_folder: Callable[[], Path]) -> Runnable:
        reference = gear.reference or gear.standard
        check_runnable(reference)
        return Runnable(OnnxWriter(new_folder()).write(reference, "source"), reference)

    def runnable_gear(
        self, path: Path, model: Model, gear: Gear, new_folder: Callable[[], Path]
    ) -> Runnable:
        if self._kind == "onnx":
            return Runnable(path, model)
        try:
            if self._written is None or self._written[0] is not model:
                read_back = _opened(
                    path, "om" if self._kind == "om-compressed" else self._kind
                ).model
                self._written = model, WrittenFile(read_back, self._seeded_weights)
            lowered = self._written[1].lowered(gear)
        except ModelError as error:
            if self._is_lossy and not isinstance(error, InvalidGear):
                raise Unsupported(
                    f"this kind of dump leaves out too much to run: {error}"
                ) from None
            raise Mismatch(f"the written file is wrong: {error}") from None
        return Runnable(OnnxWriter(new_folder()).write(lowered, "gear"), lowered)


def _opened(path: Path, kind: GeFileKind) -> GeSource:
    side_files = SideFiles(path.parent)
    return (
        ContainerSource(path, side_files) if kind == "om" else GraphSource(path, side_files, kind)
    )
