"""A GE file of any kind, as a source of gears."""

from __future__ import annotations

from contextlib import suppress
from functools import cached_property
from pathlib import Path

from onnx import ModelProto

from gearsweep_workers.errors import BadInput, Unsupported
from gearsweep_workers.ge import compression, onnx_dump_reader
from gearsweep_workers.ge import ir_pb2 as ir
from gearsweep_workers.ge.attributes import read_attrs
from gearsweep_workers.ge.container import ModelType
from gearsweep_workers.ge.om import OmFile
from gearsweep_workers.ge.output import GeWriter
from gearsweep_workers.ge.pieces import Piece, Placeholders, length_of, write_file
from gearsweep_workers.ge.reader import read_model
from gearsweep_workers.ge.records import graph_record, model_record
from gearsweep_workers.ge.sniff import Kind
from gearsweep_workers.ge.stored_gears import gear_models
from gearsweep_workers.ge.summary import Settings
from gearsweep_workers.ge.text import parse_text
from gearsweep_workers.ge.weights import Weights
from gearsweep_workers.graph import Model
from gearsweep_workers.options import Emit, ModelOptions
from gearsweep_workers.rows import ModelRow
from gearsweep_workers.side_files import SideFiles
from gearsweep_workers.source import GearWriter, Source
from gearsweep_workers.tensors import FileRange


class GeSource(Source):
    """An uncompiled graph: an .air or a dump. `OmSource` adds what a container holds."""

    format: Kind

    def __init__(self, path: Path, side_files: SideFiles, kind: Kind) -> None:
        self.path = path
        self.format = kind
        self.side_files = side_files
        self.notes: list[str] = []
        self.is_compressed = False
        self._writer: GeWriter | None = None
        self._placeholders = Placeholders()
        self.models = self._read()
        """The root model, or each model of a bundle."""
        self.model = self.models[0]

    def _read(self) -> list[Model]:
        if self.format == "air":
            stored = self._placeholders.parse(FileRange(self.path, 0, self.path.stat().st_size))
        elif self.format == "ge-text":
            stored = parse_text(self.path, ir.ModelDef())
        else:
            stored = onnx_dump_reader.decode(parse_text(self.path, ModelProto()))
        self.is_compressed = compression.decompress([stored])
        if not self.is_compressed and compression.has_encoded_keys(stored):
            self.is_compressed = True
            self.notes.append("attribute names stay compressed: the file lacks their tables")
        weights = Weights(self.side_files, self._placeholders.held, is_dump=self.format != "air")
        model = read_model(stored, weights)
        if missing := model_record(model).missing_graphs:
            self.notes.append(
                f"{len(missing)} subgraphs are not in the file: {min(missing)!r}, ..."
            )
        return [model]

    @property
    def settings(self) -> Settings:
        return Settings([model_record(self.model).attrs, graph_record(self.model.graph).attrs])

    def describe(self, row: ModelRow) -> None:
        settings = self.settings
        row.compressed = self.is_compressed
        row.compression_saved_bytes = self._writer.saved_bytes if self._writer else None
        row.compiler_version = settings.compiler_version
        row.soc = settings.soc
        row.precision_mode = settings.precision_mode
        row.notes = list(dict.fromkeys([*row.notes, *self.notes]))

    def writer(self, folder: Path, options: ModelOptions) -> GearWriter:
        emit = options.emit or self.format
        if emit == "onnx":
            raise Unsupported("a GE graph cannot be written as ONNX: use another --emit")
        self._writer = _SourceWriter(self, folder, emit, options)
        return self._writer

    def write_untouched(self, writer: GeWriter, stem: str) -> Path:
        return writer.write_graph(self.model, stem, is_one_of_many=False)


class _SourceWriter(GeWriter):
    """Lets the source write its own model, which it may hold more of than the graph does."""

    def __init__(self, source: GeSource, folder: Path, emit: Emit, options: ModelOptions) -> None:
        super().__init__(folder, emit, options, source.side_files.used)
        self._source = source

    def write(self, model: Model, stem: str) -> Path:
        if model is self._source.model:
            return self._source.write_untouched(self, stem)
        return super().write(model, stem)


class OmSource(GeSource):
    def __init__(self, path: Path, side_files: SideFiles) -> None:
        super().__init__(path, side_files, "om")

    def _read(self) -> list[Model]:
        self.file = OmFile(FileRange(self.path, 0, self.path.stat().st_size), self._placeholders)
        self.is_compressed = self.file.is_compressed
        self.decompress_seconds = sum(file.decompress_seconds for file in self.file.walk())
        for location in (name for file in self.file.walk() for name in file.submodel_files):
            self.notes.append(f"the submodel in {location!r} is not read")
            with suppress(BadInput):  # It is only carried along, if it is there.
                self.side_files.locate(location)
        models = {file: self._read_model(file) for file in self.file.walk() if file.blocks}
        return [models[self.file]] if self.file.blocks else list(models.values())

    def _read_model(self, file: OmFile) -> Model:
        weights = Weights(self.side_files, self._placeholders.held, file.weights())
        model = read_model(file.blocks[0], weights)
        missing = model_record(model).missing_graphs
        if missing and file.container.model_type != ModelType.FLOW:
            raise BadInput(f"an operator owns the subgraph {min(missing)!r}, which is missing")
        return model

    @property
    def kind(self) -> str:
        container = self.file.container
        if container.model_type in (ModelType.FLOW, ModelType.BUNDLE):
            return ModelType(container.model_type).name.lower()
        if container.is_graph_only:
            return "graph-only"
        return "dynamic" if container.is_dynamic else "static"

    @cached_property
    def _block_attrs(self) -> list[dict[str, object]]:
        return [read_attrs(block.attr) for file in self.file.walk() for block in file.blocks]

    @cached_property
    def _decompressed(self) -> list[Piece]:
        return self.file.rewritten(compressed=False)

    @property
    def settings(self) -> Settings:
        return Settings([*self._block_attrs, graph_record(self.model.graph).attrs])

    def describe(self, row: ModelRow) -> None:
        super().describe(row)
        if row.compression_saved_bytes is None:
            row.compression_saved_bytes = self._saved_by([self.file.container.whole])
        if not self.file.container.is_graph_only:
            row.device_memory_bytes = self._total("memory_size")
            row.device_weight_bytes = self._total("weight_size")

    def _total(self, name: str) -> int:
        sizes = (attrs.get(name) for attrs in self._block_attrs)
        return min(sum(size for size in sizes if isinstance(size, int) and size > 0), 2**63 - 1)

    def _saved_by(self, pieces: list[Piece]) -> int:
        return length_of(self._decompressed) - length_of(pieces)

    def compiled_gears(self) -> list[Model] | None:
        if self.file.container.is_graph_only:
            return None
        return [gear for model in self.models for gear in gear_models(model)]

    def writer(self, folder: Path, options: ModelOptions) -> GearWriter:
        if options.emit == "onnx" and not self.file.container.is_graph_only:
            raise Unsupported("a compiled .om cannot become ONNX: start from its source model")
        if self.kind == "bundle" and options.emit not in (None, "om", "om-compressed"):
            raise Unsupported(f"a bundle of models has no {options.emit} form: use --emit om")
        return super().writer(folder, options)

    def write_untouched(self, writer: GeWriter, stem: str) -> Path:
        if writer.emit not in ("om", "om-compressed"):
            if self.file.nested:
                self.notes.append("only the root graph is written, without the flow's submodels")
            return super().write_untouched(writer, stem)
        pieces = self._decompressed
        if writer.emit == "om-compressed":
            pieces = self.file.rewritten(compressed=True)
            writer.saved_bytes = self._saved_by(pieces)
        for side_file in self.side_files.used.values():
            writer.carry(side_file)
        return write_file(writer.path(stem), pieces)
