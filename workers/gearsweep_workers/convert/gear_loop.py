"""Each gear's stages, its file and its verification; then what takes all gears together."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property, partial, reduce
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any, NamedTuple

from gearsweep_workers.contract.errors import BadInput, ErrorKind, ModelError, Unsupported
from gearsweep_workers.contract.options import UNUSED_DATA, ModelOptions
from gearsweep_workers.contract.rows import (
    GearRow,
    ModelResult,
    ModelRow,
    Port,
    TransposedPort,
    Verdict,
)
from gearsweep_workers.convert.log import StageLog
from gearsweep_workers.convert.measure import measure, port
from gearsweep_workers.convert.requirements import check_passed, check_static
from gearsweep_workers.convert.stages import gear_stages
from gearsweep_workers.files.relay import Relay
from gearsweep_workers.ir.dtypes import InputShapes
from gearsweep_workers.ir.graph import GE_DOMAIN, Model
from gearsweep_workers.onnx.check import structural_fault
from gearsweep_workers.onnx.write import OnnxWriter
from gearsweep_workers.ops.flops import flops
from gearsweep_workers.passes.gear import Gear
from gearsweep_workers.passes.precision.keep_dtype import KeepDtypeFile, with_added_nodes_labelled
from gearsweep_workers.passes.stage import Inputs, Stage, Workbench
from gearsweep_workers.request.names import with_globs_expanded
from gearsweep_workers.sources.source import GearFactory, Source, StoredGears

if TYPE_CHECKING:
    from gearsweep_workers.verify.data import Use
    from gearsweep_workers.verify.stage import Styles, VerifyStage


class _Malformed(ModelError):
    """A stage made an invalid graph of a valid one."""

    kind = ErrorKind.INTERNAL


class Site(NamedTuple):
    """Where, and with what, one process works on a model."""

    folder: Path
    scratch: Path
    relay: Relay
    threads: int
    test_data: Sequence[Path]
    call_apart: Callable[..., Any] = operator.call
    pass_folders: Sequence[str] = ()


class _Piece(NamedTuple):
    """What came of one gear, in whichever process."""

    rows: ModelResult
    uses: list[Use]
    styles: Styles


class GearLoop:
    def __init__(self, source: Source, options: ModelOptions, log: StageLog, site: Site) -> None:
        self._source, self._log, self._result, self._site = source, log, log.result, site
        options = with_globs_expanded(options, source.model.graph.inputs)
        self._observed: Sequence[InputShapes] = ()
        if options.traffic:
            from gearsweep_workers.convert.traffic import choose_gears

            options, self._observed = choose_gears(source, options, log.result.model)
        self._options = options
        self._writer = source.writer(site.folder, options)
        self._keep_dtype = KeepDtypeFile(site.folder) if options.sets_precision else None
        self._goldens = None
        if options.data or site.test_data:
            from gearsweep_workers.verify.golden_results import GoldenResults  # Loads ONNX Runtime.

            folder = site.scratch / "goldens"
            self._goldens = GoldenResults(source.model, options, site.test_data, folder)
        self._prepared = prepared = source.prepare(options, self._goldens)
        self._model = prepared.model if isinstance(prepared, GearFactory) else source.model
        self._verification: VerifyStage | None = None
        self._first_styles: Styles | None = None
        self._made: list[Gear] = []

    @property
    def _factory(self) -> GearFactory:
        assert isinstance(self._prepared, GearFactory)
        return self._prepared

    def stages(self) -> list[Stage]:
        """They refer to this loop, so to keep them here would form a cycle."""
        site = self._site
        bench = Workbench(
            self._options, site.scratch, site.call_apart, self._inputs, site.pass_folders
        )
        return gear_stages(self._factory, bench)

    @cached_property
    def _asked(self) -> list[Gear]:
        return self._factory.asked()

    @property
    def _verify(self) -> VerifyStage:
        from gearsweep_workers.verify.stage import VerifyStage  # Loads ONNX Runtime.

        site = self._site
        # While gears are shared, so are the cores.
        threads = max(1, site.threads // len(self._asked)) if site.relay.folder else site.threads
        self._verification = self._verification or VerifyStage(
            self._source, self._factory, self._options, site.scratch, threads, site.test_data
        )
        self._verification.first_styles = self._first_styles
        return self._verification

    def _inputs(self, gear: Gear, count: int) -> Inputs:
        return self._verify.inputs_and_source(gear, count)

    def run(self) -> None:
        row, plan, options = self._result.model, self._prepared.plan, self._options
        row.gear_type = plan.gear_type
        row.largest_inputs = self._ports(plan.largest)
        row.notes += plan.notes
        uses: list[Use] = []
        if isinstance(self._prepared, GearFactory):
            uses = self._make_gears()
        else:
            self._write_as_it_stands(self._prepared)
        if not (options.verify and isinstance(self._prepared, GearFactory)):
            row.notes += [f"{UNUSED_DATA}: no gear was verified"] if options.data else []
        elif options.data or self._site.test_data:
            row.notes += self._verify.data.notes(uses + self._verify.data.uses)

    def _make_gears(self) -> list[Use]:
        options, result, stages = self._options, self._result, self.stages()
        self._dump(self._factory.model, "source.read")
        self._preview(stages)
        is_shared = self._may_share(stages)
        pieces = self._site.relay.lead(
            len(self._asked), partial(self.piece, stages), is_open=is_shared
        )
        for piece in pieces:
            result.gears += piece.rows.gears
            result.stages += piece.rows.stages
            result.ops += piece.rows.ops
        if options.check_padding and self._made:
            self._check_padding()
        if options.merge and len(self._made) == len(pieces):
            self._merge()
        elif options.merge:
            result.model.notes.append("no merged model was written, because a gear failed")
        return [use for piece in pieces for use in piece.uses]

    def _preview(self, stages: Sequence[Stage]) -> None:
        for at, stage in enumerate(stages if len(self._asked) > 1 else ()):
            if stage.preview:
                for gear in self._asked:
                    with suppress(Exception):  # The gear meets it again, and it goes in its row.
                        stage.preview(reduce(lambda made, s: s.apply(made), stages[:at], gear))

    def _may_share(self, stages: Sequence[Stage]) -> bool:
        """Say whether several processes would make the very gears that one does."""
        options = self._options
        needs_all_gears = options.merge or options.check_padding or options.dump_stages
        is_onnx = isinstance(self._writer, OnnxWriter)
        return is_onnx and not (needs_all_gears or any(stage.remembers for stage in stages))

    def piece(self, stages: Sequence[Stage], index: int) -> _Piece:
        follows_first = index and self._options.verify and self._may_share(stages)
        if follows_first and (first := self._site.relay.result(0)):
            self._first_styles = first.styles
        log = StageLog(ModelResult(ModelRow(model=self._result.model.model)))
        with _gear_row(log, index) as row:
            gear = self._gear(self._asked[index], stages, row, log)
            self._made += [gear] * bool(self._options.merge or self._options.check_padding)
        uses, styles = self._verification.take_lessons() if self._verification else ([], {})
        return _Piece(log.result, uses + (self._goldens.uses if self._goldens else []), styles)

    def _ports(self, shapes: InputShapes) -> list[Port]:
        declared = self._model.type
        return [port(name, declared(name)._replace(shape=shape)) for name, shape in shapes.items()]

    def _gear(self, gear: Gear, stages: Sequence[Stage], row: GearRow, log: StageLog) -> Gear:
        timed, stem = log.stage, f"gear_{row.gear}"
        row.inputs = self._ports(gear.shapes)
        row.verification_reason = "the gear failed first"

        history = []
        for stage in stages:
            with timed(stage.name, row.gear, gear.model) as timing:
                gear = stage.apply(gear)
                timing.nodes_after = gear.model.node_count()
            history.append((stage.name, gear))
            self._dump(gear.model, f"{stem}.{stage.name.replace(':', '.')}")
        vars(row).update(gear.columns, notes=gear.notes)
        row.transposed_ports = [TransposedPort(n, list(p)) for n, p in gear.port_perms.items()]

        with timed("write", row.gear, gear.model):
            log.result.ops += measure(gear.model, row, gear.port_formats)
            if cure := self._factory.source.cure(history[0][1]) if row.dynamic_tensors else None:
                row.notes = [*row.notes, cure]
            check_static(row, self._options.require, cure)
            row.flops = flops(gear.standard)
            path = self._write(gear.model, stem)

        row.verification_reason = "turned off"
        if self._options.verify:
            with timed("verify", row.gear, gear.model), _removed_on_failure(path):
                self._verify.check_gear(path, history, row)
                check_passed(row, self._options.require)
        row.path, row.file_bytes = path.name, path.stat().st_size
        return gear

    def _check_padding(self) -> None:
        from gearsweep_workers.verify.padding import PaddingCheck

        with self._log.stage("padding"):
            where = self._site.scratch, self._site.threads
            check = PaddingCheck(self._factory, self._verify, self._options, *where)
            self._result.model.padding = check.verdicts(self._made, self._observed)

    def _merge(self) -> None:
        row, made = self._result.model, self._made
        with self._log.stage("merge") as timed:
            merged = self._factory.merged([gear.model for gear in made])
            timed.nodes_after = merged.node_count()
            path = self._write(merged, "merged")
        row.merged_verification = Verdict.SKIPPED
        if self._options.verify:
            with self._log.stage("verify", before=merged), _removed_on_failure(path):
                self._verify.check_merged(path, merged, made, row)
        row.merged_path = path.name

    def _write(self, model: Model, stem: str) -> Path:
        """Write a file, and keep it only if it is well formed, whether or not it will be run."""
        model = with_added_nodes_labelled(model) if self._keep_dtype else model
        with self._site.relay.turn() as baton:
            if self._site.relay.folder and isinstance(self._writer, OnnxWriter):
                baton["weights"] = self._writer.places = dict(baton.get("weights", {}))
            path = self._writer.write(model, stem)
        with _removed_on_failure(path):
            if path.suffix == ".onnx" and (fault := self._fault(path)):
                raise self._source_fault() or _Malformed(
                    f"the result is not valid ONNX: {fault}. "
                    "This is a fault in gearsweep: please report it"
                )
        if self._keep_dtype:
            self._keep_dtype.add(model)
        return path

    def _fault(self, path: Path) -> str | None:
        return structural_fault(path, holds_weights=self._options.weights == "embedded")

    def _source_fault(self) -> BadInput | None:
        if GE_DOMAIN in self._source.model.opsets:
            return None
        with TemporaryDirectory(dir=self._site.folder) as scratch:
            writer = self._source.writer(Path(scratch), self._options)
            fault = self._fault(writer.write(self._source.model, "source"))
        return BadInput(f"the model is not valid ONNX: {fault}") if fault else None

    def _write_as_it_stands(self, stored: StoredGears) -> None:
        """Give a row to each gear that the file holds already, or to each that was asked of it."""
        plan, held = stored
        with self._log.stage("write", before=self._source.model):
            path = self._writer.write(self._source.model, "model")
        by_shapes = {tuple(g.type(name).shape for name in g.graph.inputs): g for g in held}
        asked = [by_shapes.get(tuple(shapes.values())) for shapes in plan.gears]
        for index, gear in enumerate(asked if plan.requested else held):
            with _gear_row(self._log, index) as row, self._log.stage("gears", index):
                if gear is None:
                    row.inputs = self._ports(plan.gears[index])
                    raise Unsupported(
                        f"this {self._source.format} file holds no gear with these shapes, and a "
                        "compiled model cannot get new ones: start from the source model"
                    )
                self._result.ops += measure(gear, row, {})
                row.verification_reason = "the model is written as it stands, and cannot be run"
                check_static(row, self._options.require)
                check_passed(row, self._options.require)
                row.path, row.file_bytes = path.name, path.stat().st_size

    def _dump(self, model: Model, stem: str) -> None:
        fits_the_writer = self._options.emit != "onnx" or GE_DOMAIN not in model.opsets
        if self._options.dump_stages and fits_the_writer:
            self._writer.write(model, stem)


@contextmanager
def _gear_row(log: StageLog, index: int) -> Iterator[GearRow]:
    log.result.gears.append(row := GearRow(model=log.result.model.model, gear=index))
    with log.failing(row):
        yield row


@contextmanager
def _removed_on_failure(path: Path) -> Iterator[None]:
    try:
        yield
    except BaseException:
        path.unlink()
        raise
