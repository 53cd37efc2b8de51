"""Writes a GE graph as an .air, a graph-only .om, or either kind of dump."""

import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from google.protobuf.message import Message

from gearsweep_workers.contract.errors import Unsupported
from gearsweep_workers.contract.options import Emit, ModelOptions
from gearsweep_workers.files.ranges import FileRange
from gearsweep_workers.files.wire import LIFT_FROM_BYTES, MAX_MESSAGE_BYTES
from gearsweep_workers.ge import compression, onnx_dump
from gearsweep_workers.ge.attribute_types import AttributeTypes, store_as_declared
from gearsweep_workers.ge.attributes import GeTensor, descriptor_of
from gearsweep_workers.ge.container import graph_only_file
from gearsweep_workers.ge.om import within_limit
from gearsweep_workers.ge.streaming import (
    FilePart,
    Placeholders,
    as_part,
    chunks,
    length_of,
    write_file,
)
from gearsweep_workers.ge.text import printed
from gearsweep_workers.ge.writer import write_model
from gearsweep_workers.ir.graph import Model, Names, Node
from gearsweep_workers.ir.tensors import Data, Tensor

SUFFIXES = {
    "air": ".air",
    "om": ".om",
    "om-compressed": ".om",
    "ge-text": ".txt",
    "ge-onnx": ".pbtxt",
}
SHARED_FROM_BYTES = 64 << 10
DUMPS = ("ge-text", "ge-onnx")
_FRAMEWORK_ATTRS = ("node_def", "op_def", "func_def")
_ROOM_FOR_OPERATORS = 256 << 20


class GeWriter:
    """`side_files` are the source's, by location: FileConstant operators keep pointing at them."""

    def __init__(
        self,
        folder: Path,
        emit: Emit,
        options: ModelOptions,
        side_files: Mapping[str, Path],
        attribute_types: AttributeTypes,
    ) -> None:
        self.folder = folder
        self.emit = emit
        self.saved_bytes: int | None = None
        """What compression took off the last file."""
        self.notes: list[str] = []
        self.level = options.dump_level if emit in DUMPS else 1
        self._may_share = emit == "air" and options.weights == "shared"
        self._side_files = side_files
        self._attribute_types = attribute_types
        self._carried: set[Path] = set()
        self._shared: dict[Data, str] = {}
        self._file_names = Names(())

    def write(self, model: Model, stem: str) -> Path:
        return self.write_graph(model, stem, is_gear=True)

    def write_graph(self, model: Model, stem: str, *, is_gear: bool) -> Path:
        """Write one file. Large weights go to side files if gears share them, or if they must."""
        stored = {tensor: as_part(tensor) for tensor in model.constants.values() if tensor.data}
        share_from = None
        if self._may_share and length_of(stored.values()) > MAX_MESSAGE_BYTES - _ROOM_FOR_OPERATORS:
            share_from = 1
        elif self._may_share and is_gear:
            share_from = SHARED_FROM_BYTES
        placeholders = Placeholders()
        model_def = write_model(model, lambda node: self._place(node, placeholders, share_from))
        if is_gear:
            store_as_declared(model_def, self._attribute_types)
        if self.emit in DUMPS and _drop_unknown_fields(model_def):
            self.notes.append("the file has fields of a newer GE, which no dump can name or hold")
        parts: Iterable[FilePart]
        match self.emit:
            case "ge-text":
                parts = printed(model_def, placeholders)
            case "ge-onnx":
                parts = printed(onnx_dump.encode(model_def, self.level), placeholders)
            case "air":
                parts = within_limit(placeholders.serialise(model_def))
            case _:
                if self.emit == "om-compressed":
                    plain_bytes = model_def.ByteSize()
                    compression.compress([model_def])
                    self.saved_bytes = plain_bytes - model_def.ByteSize()
                parts = graph_only_file(within_limit(placeholders.serialise(model_def)))
        return write_file(self.path(stem), parts)

    def path(self, stem: str) -> Path:
        name = stem + SUFFIXES[self.emit]
        if any(Path(location) == Path(name) for location in self._side_files):
            raise Unsupported(f"the side file {name!r} has the name of the output: rename it")
        return self.folder / name

    def carry(self, side_file: Path) -> None:
        """Copy a side file of the source to where the source's own references will find it."""
        if side_file not in self._carried:
            self._carried.add(side_file)
            whole = FileRange(side_file, 0, side_file.stat().st_size)
            for location, path in self._side_files.items():
                if path == side_file:
                    write_file(self.folder / location, [whole])

    def _place(
        self, node: Node, placeholders: Placeholders, share_from: int | None
    ) -> Mapping[str, Any]:
        tensors = {name: value for name, value in node.attrs.items() if isinstance(value, Tensor)}
        if not tensors and self.level == 1:
            return node.attrs
        attrs = dict(node.attrs)
        if self.level > 1:
            for name in _FRAMEWORK_ATTRS:
                attrs.pop(name, None)
        for name, tensor in tensors.items():
            is_weight = name == "value" and node.op in ("Const", "Constant")
            if name == "value" and node.op == "FileConstant":
                del attrs[name]
                if isinstance(tensor.data, FileRange):
                    self.carry(tensor.data.path)
            elif is_weight and self.level > 1 and self.emit == "ge-text":
                del attrs[name]
            elif isinstance(tensor.data, tuple):
                raise Unsupported(f"{node} holds ONNX strings, which a GE file cannot")
            elif tensor.data:
                part = as_part(tensor)
                if is_weight:
                    attrs.pop("location", None)
                    attrs.pop("length", None)
                data, length = None, length_of([part])
                if is_weight and share_from and length >= share_from:
                    attrs |= {"location": self._share(tensor, node), "length": length}
                elif length >= LIFT_FROM_BYTES:
                    data = placeholders.hold(part)
                else:
                    data = b"".join(chunks(part))
                attrs[name] = GeTensor(descriptor_of(tensor), data)
        return attrs

    def _share(self, tensor: Tensor, node: Node) -> str:
        if tensor.data not in self._shared:
            # In lower case, since some file systems do not tell the cases apart.
            name = re.sub(r"[^a-z0-9_-]", "_", f"{node.op}_{node.name}".lower())[:200]
            location = f"air_weight/{self._file_names.fresh(name)}_file"
            write_file(self.folder / location, [as_part(tensor)])
            self._shared[tensor.data] = location
        return self._shared[tensor.data]


def _drop_unknown_fields(message: Message) -> bool:
    """Remove the fields that our schema lacks, and say whether there were any."""
    size = message.ByteSize()
    message.DiscardUnknownFields()
    return message.ByteSize() < size
