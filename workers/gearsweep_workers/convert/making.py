"""Making a model's gears: reading and planning, then each gear's stages and its file."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import reduce

from gearsweep_workers.contract.errors import ModelError, Unsupported
from gearsweep_workers.contract.rows import GearRow, ModelResult, Port, TransposedPort
from gearsweep_workers.convert.log import StageLog
from gearsweep_workers.convert.measure import measure, port
from gearsweep_workers.convert.open_model import OpenModel
from gearsweep_workers.convert.requirements import check_passed, check_static
from gearsweep_workers.convert.stages import gear_stages, model_stages
from gearsweep_workers.ir.dtypes import InputShapes
from gearsweep_workers.ir.graph import GE_DOMAIN, Model
from gearsweep_workers.ops.flops import flops
from gearsweep_workers.passes.cut.host import written_tail
from gearsweep_workers.passes.gear import Gear, History, Tail
from gearsweep_workers.passes.stage import Stage
from gearsweep_workers.request.names import dim_names, with_globs_expanded
from gearsweep_workers.sources.source import GearFactory, StoredGears


def make(model: OpenModel, *, takes_samples: bool = False) -> None:
    """Write every gear into the site's folder, and leave each one waiting for verification."""
    draft, row = model.draft, model.draft.result.model
    model.site.folder.mkdir(parents=True, exist_ok=True)
    with model.log.failing(row):
        _read(model)
        with model.log.stage("plan"):
            draft.options = with_globs_expanded(draft.options, model.source.model.graph.inputs)
            for stage in model_stages(draft.options):
                stage.plan(model)
            _, prepared = model.writer, model.prepared  # Either may refuse the request.
        row.gear_type = prepared.plan.gear_type
        row.largest_inputs = _ports(model, prepared.plan.largest)
        row.notes += prepared.plan.notes
        if isinstance(prepared, GearFactory):
            _make_gears(model, takes_samples)
        else:
            _write_as_it_stands(model, prepared)
        model.source.describe(row)


class Remaker:
    """Takes gears through their stages again, in order, to find the one that made each go wrong."""

    def __init__(self, model: OpenModel) -> None:
        self._model, self._next = model, 0
        self._stages: list[Stage] = []

    def history(self, number: int) -> History:
        model, asked = self._model, self._model.factory.asked()
        self._stages = stages = self._stages or _stages(model)
        unseen = StageLog(ModelResult(model.draft.result.model))
        for earlier in range(self._next, number) if any(s.remembers for s in stages) else ():
            with suppress(ModelError):
                list(_staged(asked[earlier], stages, earlier, unseen))
        self._next = number + 1
        return list(_staged(asked[number], stages, number, unseen))


def _read(model: OpenModel) -> None:
    result = model.draft.result
    with model.log.stage("read") as read:
        source = model.source
        read.nodes_after = source.model.node_count()
    if source.decompress_seconds is not None:
        read.seconds -= source.decompress_seconds
        result.stages.append(replace(read, stage="decompress", seconds=source.decompress_seconds))
    inputs = source.model.graph.inputs
    result.model.format = source.format
    result.model.dim_names = dim_names({name: source.model.type(name) for name in inputs})
    source.describe(result.model)


def _make_gears(model: OpenModel, takes_samples: bool) -> None:
    draft, stages = model.draft, _stages(model)
    later = model_stages(draft.options)
    _dump(model, model.factory.model, "source.read")
    for number, asked in enumerate(model.factory.asked()):
        with _gear_row(model.log, number) as row:
            gear = _make_gear(model, asked, stages, row)
            draft.bases[number] = gear.relation_hash(repr(model.factory.plan.ranges))
            draft.node_counts[number] = gear.model.node_count()
            draft.waiting.append(number)
            draft.to_sample |= {number} if takes_samples else set()
            if draft.options.verify or takes_samples or later:
                model.records.put(f"gear_{number}", gear)
    draft.data_uses[-1] = model.take_data_uses()
    for stage in later:
        stage.make(model)


def _stages(model: OpenModel) -> list[Stage]:
    stages, asked = gear_stages(model.factory, model.context()), model.factory.asked()
    for at, stage in enumerate(stages if len(asked) > 1 else ()):
        if stage.preview:
            for gear in asked:
                with suppress(Exception):  # The gear meets it again, and it goes in its row.
                    stage.preview(reduce(lambda made, each: each.applied(made), stages[:at], gear))
    return stages


def _staged(
    gear: Gear, stages: Sequence[Stage], number: int, log: StageLog
) -> Iterator[tuple[str, Gear]]:
    for stage in stages:
        with log.stage(stage.name, number, gear.model) as timing:
            gear = stage.applied(gear)
            timing.nodes_after = gear.model.node_count()
        yield stage.name, gear


def _make_gear(model: OpenModel, asked: Gear, stages: Sequence[Stage], row: GearRow) -> Gear:
    stem, history = f"gear_{row.gear}", []
    row.inputs = _ports(model, asked.shapes)
    pins = model.factory.plan.pins[row.gear]
    row.pins = {name: json.dumps(pin.value) for name, pin in pins.items()}
    row.verification_reason = "the gear failed first"
    for name, gear in _staged(asked, stages, row.gear, model.log):
        history.append(gear)
        _dump(model, gear.model, f"{stem}.{name.replace(':', '.')}")
    first, gear = history[0], history[-1]
    vars(row).update(gear.columns, notes=gear.notes)
    row.transposed_ports = [TransposedPort(n, list(p)) for n, p in gear.port_perms.items()]

    with model.log.stage("write", row.gear, gear.model):
        model.draft.result.ops += measure(gear.model, row, gear.port_formats)
        if advice := model.factory.source.cut_advice(first) if row.dynamic_tensors else None:
            row.notes = [*row.notes, advice]
        check_static(row, model.draft.options.require, advice)
        row.flops = flops(gear.standard)
        if gear.tail:
            _write_tail(model, gear, gear.tail, row)
        path = model.write(gear.model, stem)
    row.verification_reason = "turned off"
    row.path, row.file_bytes = path.name, path.stat().st_size
    return gear


def _write_tail(model: OpenModel, gear: Gear, tail: Tail, row: GearRow) -> None:
    written, whole = written_tail(gear, tail), tail.whole.model
    row.tail_path = model.write(written, f"tail_{row.gear}", is_for_host=True).name
    row.tail_inputs = [port(name, written.type(name)) for name in written.graph.inputs]
    given = {each.name: each for each in row.outputs}
    row.final_outputs = [given.get(n) or port(n, whole.type(n)) for n in whole.graph.outputs]


def _write_as_it_stands(model: OpenModel, stored: StoredGears) -> None:
    """Give a row to each gear that the file holds already, or to each that was asked of it."""
    (plan, held), source, log = stored, model.source, model.log
    with log.stage("write", before=source.model):
        path = model.writer.write(source.model, "model")
    by_shapes = {tuple(g.type(name).shape for name in g.graph.inputs): g for g in held}
    asked = [by_shapes.get(tuple(shapes.values())) for shapes in plan.gears]
    for index, gear in enumerate(asked if plan.requested else held):
        with _gear_row(log, index) as row, log.stage("gears", index):
            if gear is None:
                row.inputs = _ports(model, plan.gears[index])
                raise Unsupported(
                    f"this {source.format} file holds no gear with these shapes, and a "
                    "compiled model cannot get new ones: start from the source model"
                )
            log.result.ops += measure(gear, row, {})
            row.verification_reason = "the model is written as it stands, and cannot be run"
            check_static(row, model.draft.options.require)
            check_passed(row, model.draft.options.require)
            row.path, row.file_bytes = path.name, path.stat().st_size


def _ports(model: OpenModel, shapes: InputShapes) -> list[Port]:
    holder = model.prepared if isinstance(model.prepared, GearFactory) else model.source
    declared = holder.model.type
    return [port(name, declared(name)._replace(shape=shape)) for name, shape in shapes.items()]


def _dump(model: OpenModel, graph: Model, stem: str) -> None:
    options = model.draft.options
    if options.dump_stages and (options.emit != "onnx" or GE_DOMAIN not in graph.opsets):
        model.writer.write(graph, stem)


@contextmanager
def _gear_row(log: StageLog, index: int) -> Iterator[GearRow]:
    log.result.gears.append(row := GearRow(model=log.result.model.model, gear=index))
    with log.failing(row):
        yield row
