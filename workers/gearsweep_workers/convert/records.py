"""Gears and test vectors as stored data, so that a task on any node can take them up.

A record holds graphs, arrays and numbers, and no code. Its weights stay where the source has them.
"""

import pickle
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from types import MappingProxyType
from typing import IO, Any

import numpy as np

from gearsweep_workers.files.ranges import FileRange
from gearsweep_workers.files.side_files import SideFiles
from gearsweep_workers.files.wire import LIFT_FROM_BYTES
from gearsweep_workers.ir.graph import GE_DOMAIN, Graph, Model, Node
from gearsweep_workers.ir.tensors import Array, Data, Tensor
from gearsweep_workers.onnx.protos import StoredAttributes
from gearsweep_workers.passes.gear import Gear

_MOST_HELD_NODES = 200_000
_OWN_FILE, _POOL = "", "/weights"
_DATA_MODULES = (
    *("gearsweep_workers.ir.", "gearsweep_workers.onnx.protos", "onnx.onnx_ml_pb2"),
    *("gearsweep_workers.packing.recipes", "gearsweep_workers.passes.gear"),
    *("gearsweep_workers.runtimes.backend", "gearsweep_workers.runtimes.ties"),
)


class Records:
    """Holds a model's gears in memory, until they are many or another task needs them."""

    def __init__(self, folder: Path, source: Path, side_files: SideFiles) -> None:
        self._folder, self._source, self._side_files = folder, source, side_files
        self._held: dict[str, Gear] = {}
        self._nodes = 0
        self._pooled: dict[Data, tuple[str, int]] = {}
        self._references: dict[Model, str] = {}
        self._tensors: dict[object, Tensor] = {}
        self._last_reference: dict[str, Model] = {}

    def put(self, name: str, gear: Gear) -> None:
        self._held[name] = replace(gear, cause=None, columns={})
        self._nodes += gear.model.node_count()
        if self._nodes > _MOST_HELD_NODES and len(self._held) > 1:
            self.store()

    def store(self) -> None:
        """Gears that share a reference share its record too, and so one run of the source."""
        self._nodes = 0
        while self._held:
            name, gear = self._held.popitem()
            shared = gear.reference if gear.reference is not gear.standard else None
            if shared and shared not in self._references:
                self._references[shared] = f"{name}.reference"
                save(self._folder / self._references[shared], shared, self._place)
            record = replace(gear, reference=None) if shared else gear
            save(self._folder / name, (record, shared and self._references[shared]), self._place)

    def get(self, name: str) -> Gear:
        if name in self._held:
            return self._held[name]
        record: tuple[Gear, str | None] = load(self._folder / name, self._tensor)
        gear, shared = record
        if shared and shared not in self._last_reference:
            self._last_reference = {shared: load(self._folder / shared, self._tensor)}
        return replace(gear, reference=self._last_reference[shared]) if shared else gear

    def _place(self, tensor: Tensor) -> tuple[str, int]:
        """Return a weight's file and offset. One that the source does not hold is stored once."""
        if isinstance(data := tensor.data, FileRange):
            for name, path in ((_OWN_FILE, self._source), *self._side_files.used.items()):
                if path == data.path:
                    return name, data.offset
        if data not in self._pooled:
            with Path(f"{self._folder}{_POOL}").open("ab") as pool:
                self._pooled[data] = _POOL, pool.tell()
                tensor.write_to(pool)
        return self._pooled[data]

    def _tensor(self, dtype: int, shape: tuple[int, ...], file: str, offset: int) -> Tensor:
        own = {_OWN_FILE: self._source, _POOL: Path(f"{self._folder}{_POOL}")}
        tensor = Tensor(dtype, shape, None)
        tensor.data = FileRange(
            own.get(file) or self._side_files.locate(file), offset, tensor.nbytes
        )
        return self._tensors.setdefault((tensor.type, tensor.data), tensor)


def save(path: Path, value: object, place: Callable[[Tensor], object] | None = None) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with (partial := path.with_name(f".{path.name}.partial")).open("wb") as file:
        _Saver(file, place).dump(value)
    partial.replace(path)  # A node takes any record that it finds for a whole one.


def load(path: Path, tensor_at: Callable[..., Tensor] | None = None) -> Any:
    with path.open("rb") as file:
        return _Loader(file, {"_array": _array, "_tensor_at": tensor_at}).load()


def _array(dtype: int, shape: tuple[int, ...], data: Data) -> Array:
    return Tensor(dtype, shape, data).array().copy()  # Some runtimes want to be able to write.


def _tensor_at() -> None:
    """A record's name for whatever its loader finds weights with."""


class _Saver(pickle.Pickler):
    def __init__(self, file: IO[bytes], place: Callable[[Tensor], Any] | None) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self._place = place

    def reducer_override(self, value: Any) -> Any:
        """What only a file's writer needs is left out. GE's nodes run as they are read back."""
        match value:
            case Node():
                attrs = {} if value.domain == GE_DOMAIN else value.attrs
                wires = value.inputs, value.outputs
                return Node, (value.op, *wires, attrs, value.name, value.domain, value.graphs)
            case Graph():
                return Graph, (value.nodes, value.inputs, value.outputs, value.name)
            case Model():
                parts = value.graph, value.types, value.constants, value.opsets, value.functions
                return Model, parts
            case Tensor(data=None | tuple()):
                return Tensor, (value.dtype, value.shape, value.data)
            case Tensor() if self._place and value.nbytes >= LIFT_FROM_BYTES:
                return _tensor_at, (value.dtype, value.shape, *self._place(value))
            case Tensor():
                return Tensor, (value.dtype, value.shape, value.raw())
            case StoredAttributes():
                protos = None if value.protos is None else list(value.protos)
                return StoredAttributes, (dict(value),), (None, {"protos": protos})
            case np.ndarray():
                tensor = Tensor.of(value)
                return _array, (tensor.dtype, tensor.shape, tensor.data)
            case np.generic():
                return type(value.item()), (value.item(),)
            case MappingProxyType():
                return dict, (dict(value),)
        return NotImplemented


class _Loader(pickle.Unpickler):
    """Records pass through the output folder, so loading one must not be able to run anything."""

    def __init__(self, file: IO[bytes], own: Mapping[str, object]) -> None:
        super().__init__(file)
        self._own = own

    def find_class(self, module: str, name: str) -> Any:
        if module == __name__ and name in self._own:
            return self._own[name]
        is_plain = module == "builtins" and name in ("bool", "dict", "float", "int", "str")
        if is_plain or module.startswith(_DATA_MODULES):
            found = super().find_class(module, name)
            if isinstance(found, type) and (is_plain or found.__module__ == module):
                return found
        raise pickle.UnpicklingError(f"a record may not hold a {module}.{name}")
