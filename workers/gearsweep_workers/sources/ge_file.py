"""An uncompiled GE graph, as a source of gears."""

from dataclasses import dataclass
from pathlib import Path

from onnx import ModelProto

from gearsweep_workers.contract.errors import Unsupported
from gearsweep_workers.contract.options import ModelOptions
from gearsweep_workers.contract.rows import ModelRow
from gearsweep_workers.files.ge_signatures import GeFileKind
from gearsweep_workers.files.ranges import FileRange
from gearsweep_workers.files.side_files import SideFiles
from gearsweep_workers.ge import compression, onnx_dump_reader
from gearsweep_workers.ge import ir_pb2 as ir
from gearsweep_workers.ge.attribute_types import restore_data_types, store_as_declared
from gearsweep_workers.ge.output import DUMPS, GeWriter
from gearsweep_workers.ge.reader import read_model
from gearsweep_workers.ge.records import graph_record, model_record, owns_graphs
from gearsweep_workers.ge.streaming import FilePart, Placeholders, write_file
from gearsweep_workers.ge.summary import CompilerSettings
from gearsweep_workers.ge.text import parse_text
from gearsweep_workers.ge.weights import Weights
from gearsweep_workers.ge_lowering.table import ATTRIBUTE_TYPES, OPERATORS
from gearsweep_workers.ir.graph import Model
from gearsweep_workers.sources.source import GearWriter, Source


class GeSource(Source):
    """An uncompiled graph: an .air or a dump. `OmSource` adds what a container holds."""

    format: GeFileKind

    def __init__(self, path: Path, side_files: SideFiles, kind: GeFileKind) -> None:
        self.path = path
        self.format = kind
        self.side_files = side_files
        self.notes: list[str] = []
        self.is_compressed = False
        self._writer: GeWriter | None = None
        self._placeholders = Placeholders()
        self._unknown: list[str] = []
        self.models = self._read()
        """The root model, or each model of a bundle."""
        self.model = self.models[0]

    def _read(self) -> list[Model]:
        if self.format == "air":
            stored = self._placeholders.parse(FileRange(self.path, 0, self.path.stat().st_size))
        elif self.format == "ge-text":
            stored = parse_text(self.path, ir.ModelDef(), self._unknown)
        else:
            dump = parse_text(self.path, ModelProto(), self._unknown)
            stored = onnx_dump_reader.decode(dump)
            self._unknown += onnx_dump_reader.unknown_dtypes(dump)
            restore_data_types(stored, ATTRIBUTE_TYPES)
            store_as_declared(stored, ATTRIBUTE_TYPES)  # The dump has no booleans.
        self.is_compressed = compression.decompress([stored])
        if not self.is_compressed and compression.has_encoded_keys(stored):
            self.is_compressed = True
            self.notes.append("attribute names stay compressed: the file lacks their tables")
        if self._unknown:
            self.notes.append(
                f"the dump is from a newer GE: {', '.join(self._unknown[:10])} cannot be read, "
                "and only an unchanged copy of the dump keeps that"
            )
        weights = Weights(self.side_files, self._placeholders.held, is_dump=self.format != "air")
        model = read_model(stored, weights)
        if missing := model_record(model).missing_graphs:
            self.notes.append(
                f"{len(missing)} subgraphs are not in the file: {min(missing)!r}, ..."
            )
        return [model]

    @property
    def settings(self) -> CompilerSettings:
        return CompilerSettings(
            [model_record(self.model).attrs, graph_record(self.model.graph).attrs]
        )

    def describe(self, row: ModelRow) -> None:
        settings = self.settings
        written = self._writer.notes if self._writer else []
        row.compressed = self.is_compressed
        row.compression_saved_bytes = self._writer.saved_bytes if self._writer else None
        row.compiler_version = settings.compiler_version
        row.soc = settings.soc
        row.precision_mode = settings.precision_mode
        row.notes = list(dict.fromkeys([*row.notes, *self.notes, *written]))

    def writer(self, folder: Path, options: ModelOptions) -> GearWriter:
        emit = options.emit or self.format
        if self.format in DUMPS and emit not in DUMPS:
            self._check_loadable()
        self._writer = GeWriter(folder, emit, options, self.side_files.used, ATTRIBUTE_TYPES)
        return _SourceWriter(self, self._writer)

    def _check_loadable(self) -> None:
        """Refuse to make a file for GE's compiler from a dump whose control flow is in pieces."""
        record, nodes = model_record(self.model), list(self.model.graph.walk())
        faults = [
            *(f"no operator owns its subgraph {graph.name!r}" for graph in record.unattached),
            *(f"it lacks the subgraph {name!r}" for name in sorted(record.missing_graphs)),
            *(
                f"{node} has no subgraph"
                for node in nodes
                if owns_graphs(node.op) and not node.graphs
            ),
        ]
        if faults:
            raise Unsupported(
                f"this dump cannot become a graph that GE compiles, since {faults[0]}: "
                "start from an .air, or from the ge_proto_*.txt dump of the whole graph"
            )
        if self.format == "ge-onnx" and (untyped := {n.op for n in nodes} - OPERATORS.keys()):
            self.notes.append(
                "the dump has integers for booleans, which GE does not read, and they stay so in "
                f"operators that gearsweep does not know: {', '.join(sorted(untyped)[:10])}"
            )

    def write_untouched(self, writer: GeWriter, stem: str) -> Path:
        if self._unknown and (writer.emit, writer.level) == (self.format, 1):
            return self._copied(writer, stem, [FileRange(self.path, 0, self.path.stat().st_size)])
        return writer.write_graph(self.model, stem, is_gear=False)

    def _copied(self, writer: GeWriter, stem: str, parts: list[FilePart]) -> Path:
        """Write a file that refers to the source's side files, and copy those too."""
        for side_file in self.side_files.used.values():
            writer.carry(side_file)
        return write_file(writer.path(stem), parts)


@dataclass(frozen=True)
class _SourceWriter:
    """Lets the source write its own model, which it may hold more of than the graph does."""

    source: GeSource
    files: GeWriter

    def write(self, model: Model, stem: str) -> Path:
        if model is self.source.model:
            return self.source.write_untouched(self.files, stem)
        return self.files.write(model, stem)
