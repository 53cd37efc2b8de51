"""Storing attributes in the types that their prototypes declare.

GE's getters convert nothing: they fail on an integer that should be a boolean, and even on an
empty list of the wrong kind.
"""

from collections.abc import Iterator, Mapping
from operator import is_
from typing import Any, get_args

from gearsweep_workers.ge import enums
from gearsweep_workers.ge import ir_pb2 as ir
from gearsweep_workers.ge.attributes import DataType, read_value, write_value
from gearsweep_workers.ge.descriptors import int_rows
from gearsweep_workers.ge.entries import by_key, put, text

AttributeTypes = Mapping[str, Mapping[str, Any]]
"""By operator and attribute: int, float, bool, str, DataType, or a type such as `list[int]`."""

_NUMBERS = (int, float, bool, DataType)
_EMPTY_LISTS = {
    list[int]: ir.AttrDef(list=ir.ListValue(val_type=ir.VT_LIST_INT)),
    list[float]: ir.AttrDef(list=ir.ListValue(val_type=ir.VT_LIST_FLOAT)),
    list[list[int]]: int_rows(()),
}


def store_as_declared(model: ir.ModelDef, types: AttributeTypes) -> None:
    """Convert each attribute whose declared type can hold its value. Any other stays as it is."""
    for op, declared in _typed_ops(model, types):
        for entry in op.attr:
            if kind := declared.get(text(entry.key)):
                value = read_value(entry.value)
                if value == () and kind in _EMPTY_LISTS:
                    entry.value.CopyFrom(_EMPTY_LISTS[kind])
                elif (wanted := _converted(value, kind)) == value and wanted is not value:
                    entry.value.CopyFrom(write_value(wanted))


def restore_data_types(model: ir.ModelDef, types: AttributeTypes) -> None:
    """An ONNX-style dump drops attributes that are data types. Each is that of the first output."""
    for op, declared in _typed_ops(model, types):
        names = (name.encode() for name, kind in declared.items() if kind is DataType)
        for name in (name for name in names if name not in by_key(op.attr) and op.output_desc):
            dtype = op.output_desc[0].dtype
            if dtype not in (ir.DT_UNDEFINED, ir.DT_FLOAT):  # What a port is before inference.
                put(op.attr, name, write_value(DataType(enums.to_runtime(dtype))))


def _typed_ops(
    model: ir.ModelDef, types: AttributeTypes
) -> Iterator[tuple[ir.OpDef, Mapping[str, Any]]]:
    for op in (op for graph in model.graph for op in graph.op):
        if declared := types.get(text(op.type)):
            yield op, declared


def _converted(value: Any, kind: Any) -> Any:
    """Return the value itself where it has the type already, or is no number to convert."""
    if isinstance(value, tuple) and get_args(kind):
        items = tuple(_converted(item, *get_args(kind)) for item in value)
        return value if all(map(is_, items, value)) else items
    if type(value) is kind:
        return value
    is_whole = isinstance(value, int) or (isinstance(value, float) and value.is_integer())
    return kind(value) if is_whole and abs(value) < 2**31 and kind in _NUMBERS else value
