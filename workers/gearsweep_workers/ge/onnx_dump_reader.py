"""Restores a ModelDef from GE's ONNX-style dump. Every attribute of the dump is optional."""

from __future__ import annotations

import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

from google.protobuf import text_format
from onnx import AttributeProto, GraphProto, ModelProto, NodeProto, ValueInfoProto

from gearsweep_workers.contract.errors import BadInput
from gearsweep_workers.ge import enums
from gearsweep_workers.ge import ir_pb2 as ir
from gearsweep_workers.ge.descriptors import ABSENT, UNKNOWN_RANK, int_list, int_rows
from gearsweep_workers.ge.entries import Entries, put, text
from gearsweep_workers.ge.onnx_dump import (
    OP_NAME_LISTS,
    OP_NUMBER_LISTS,
    OP_NUMBERS,
    OWNED_GRAPHS,
    PORT_NUMBERS,
    PORT_STRINGS,
    SUBGRAPH_OP,
)
from gearsweep_workers.ge.reader import parse_edge
from gearsweep_workers.ops.operators import family

MAX_UNLISTED_PORTS = 4096
"""Ports and rows that a dump implies by a number alone, and does not spell out."""

_PORT_ITEM = re.compile(r"(input|output)_desc_(.+):(\d{1,9})(_\d{1,9})?")
_PORT_JSON = re.compile(r"(input|output)_desc_(\d{1,9})")
_DESCRIBES_DTYPE = re.compile(r"_desc_(?:dtype|\d)")
_ROW = re.compile(r"(.+)_(\d{1,9})")
_NUMBERED_LISTS = ("_pred_value", "_combined_batch")  # GE's own names, which only look like rows.
# GE's own marks, which no prototype declares.
_BOOLEANS = family(
    """_cust_aicpu_flag _datadump_is_multiop _fe_weight_compress _host_tensor _is_first_layer_conv
    _is_multi_batch_shape_data _is_n_batch_split _need_delrelu_of_dequant _node_need_compile
    _op_no_tiling getnext_sink_dynamic is_input_const mbatch-inserted-node
    origin_shape_initialized"""
)
_ITEM_TYPES: dict[str, type] = {
    **dict.fromkeys(("dtype", "origin_dtype", "layout", "origin_layout", "attr_groups"), str),
    **dict.fromkeys(PORT_STRINGS, str),
    **dict.fromkeys(PORT_NUMBERS, int),
    "shape": list,
    "origin_shape": list,
}

_Values = dict[str, ir.AttrDef]


def decode(dump: ModelProto) -> ir.ModelDef:
    if not dump.HasField("graph"):
        raise BadInput("the dump is truncated: it holds no graph")
    model = ir.ModelDef()
    for graph in _graphs(dump):
        _read_graph(graph, model.graph.add(name=graph.name.encode()))
    return model


def unknown_dtypes(dump: ModelProto) -> list[str]:
    """Return the data types of a newer GE, which `decode` leaves undefined."""
    attributes = (each for graph in _graphs(dump) for node in graph.node for each in node.attribute)
    texts = {each.s for each in attributes if _DESCRIBES_DTYPE.search(each.name)}
    names = {name for each in texts for name in re.findall(r"DT_\w+", text(each))}
    return sorted(name for name in names - {"DT_UNDEFINED"} if not enums.parse_dtype(name))


def _graphs(dump: ModelProto) -> list[GraphProto]:
    graphs = [dump.graph]
    for graph in graphs:
        holders = (node for node in graph.node if node.op_type == SUBGRAPH_OP)
        graphs += [each.g for node in holders for each in node.attribute if each.HasField("g")]
    return graphs


def _read_graph(graph: GraphProto, target: ir.GraphDef) -> None:
    nodes = [node for node in graph.node if node.op_type != SUBGRAPH_OP]
    entries = (entry.encode() for node in nodes for entry in (*node.input, *node.output))
    outputs: dict[bytes, int] = defaultdict(int)
    for producer, port in filter(None, map(parse_edge, entries)):
        outputs[producer] = max(outputs[producer], port + 1)
    for value in (*graph.input, *graph.output):
        outputs[value.name.encode()] = max(outputs[value.name.encode()], 1)
    for node in nodes:
        try:
            _read_op(node, outputs[node.name.encode()], target.op.add())
        except (ValueError, TypeError, RecursionError, text_format.ParseError) as error:
            raise BadInput(f"node {node.name!r} of the dump is damaged: {error}"[:400]) from None
    counts = {op.name: len(op.output_desc) for op in target.op}
    target.input.extend(_ends(graph.input, counts))
    target.output.extend(_ends(graph.output, counts))


def _ends(values: Iterable[ValueInfoProto], counts: dict[bytes, int]) -> Iterator[bytes]:
    """The dump names a node without a port, once for each of its ports that is an end."""
    seen: Counter[bytes] = Counter()
    for name in (value.name.encode() for value in values):
        yield b"%s:%d" % (name, seen[name] % (counts.get(name) or 1))
        seen[name] += 1


def _read_op(node: NodeProto, used_outputs: int, op: ir.OpDef) -> None:
    _, colon, kind = node.op_type.partition(":")
    if not colon:
        raise BadInput(f"node {node.name!r} has the type {node.op_type!r}, which lacks 'ge:'")
    op.name, op.type, op.has_out_attr = node.name.encode(), kind.encode(), True
    op.input.extend(entry.encode() for entry in node.input)
    data_edges = [edge for edge in map(parse_edge, op.input) if not edge or edge[1] >= 0]
    counts = {"input": len(data_edges), "output": used_outputs}
    ports: dict[tuple[str, int], _Port] = defaultdict(_Port)
    values: _Values = {}
    taken = set()
    for attribute in node.attribute:
        name, value = attribute.name, _value(attribute)
        if item := _PORT_ITEM.fullmatch(name):
            ports[item[1], int(item[3])].add(item[2] + (item[4] or ""), value)
        elif (whole := _PORT_JSON.fullmatch(name)) and value.s.startswith(b"{"):
            ports[whole[1], int(whole[2])].add_json(json.loads(value.s))
        elif name in ("input_desc_nums", "output_desc_nums"):
            counts[name.partition("_")[0]] = value.i
        elif name in taken or not _set_field(op, name, value):
            values[name] = value  # A repeated name is a field first, and then an attribute.
        taken.add(name)
    _restore(values, op.attr)
    for side, descriptors in (("input", op.input_desc), ("output", op.output_desc)):
        count = max(counts[side], *(index + 1 for its, index in ports if its == side), 0)
        if count > len(ports) + len(node.input) + len(node.output) + MAX_UNLISTED_PORTS:
            raise ValueError(f"it claims {count} {side}s")
        for index in range(count):
            is_connected = side == "output" or any(data_edges[index : index + 1])
            if is_connected or (side, index) in ports:
                ports.get((side, index), _Port()).write(descriptors.add())
            else:  # Older dumps do not describe an optional input that is left out.
                ABSENT.write(descriptors.add())


def _set_field(op: ir.OpDef, name: str, value: ir.AttrDef) -> bool:
    if name in OP_NUMBERS:
        setattr(op, name, value.i)
    elif name in OP_NUMBER_LISTS:
        getattr(op, name).extend(value.list.i)
    elif name in (*OP_NAME_LISTS, OWNED_GRAPHS):
        getattr(op, name).extend(value.list.s)
    elif name == "attr_groups":
        text_format.Parse(value.s, op.attr_groups)
    else:
        return False
    return True


def _value(attribute: AttributeProto) -> ir.AttrDef:
    match attribute.type:
        case AttributeProto.INT:
            return ir.AttrDef(i=attribute.i)
        case AttributeProto.FLOAT:
            return ir.AttrDef(f=attribute.f)
        case AttributeProto.STRING:
            return ir.AttrDef(s=attribute.s)
        case AttributeProto.INTS:
            return int_list(attribute.ints)
        case AttributeProto.FLOATS:
            return ir.AttrDef(list=ir.ListValue(f=attribute.floats, val_type=ir.VT_LIST_FLOAT))
        case AttributeProto.STRINGS:
            return ir.AttrDef(list=ir.ListValue(s=attribute.strings, val_type=ir.VT_LIST_STRING))
    return ir.AttrDef()


class _Port:
    """Gathers a descriptor from either of its forms: an attribute for each item, or JSON."""

    def __init__(self) -> None:
        self.items: dict[str, Any] = {}
        self.values: _Values = {}

    def add(self, name: str, value: ir.AttrDef) -> None:
        if kind := _ITEM_TYPES.get(name):
            self.items[name] = {str: text(value.s), int: value.i, list: list(value.list.i)}[kind]
        elif name.startswith("attr_"):
            self.values[name.removeprefix("attr_")] = value

    def add_json(self, members: dict[str, Any]) -> None:
        for name, member in members.items():
            if isinstance(member, _ITEM_TYPES.get(name, ())):
                self.items[name] = member
            elif isinstance(member, str):
                self.values[name] = text_format.Parse(member, ir.AttrDef())

    def write(self, target: ir.TensorDescriptor) -> None:
        items = self.items
        target.has_out_attr = True
        target.dtype = enums.parse_dtype(items.get("dtype", ""))  # type: ignore[assignment]
        target.shape.CopyFrom(ir.ShapeDef(dim=items.get("shape", () if items else UNKNOWN_RANK)))
        target.layout = items.get("layout", "ND").encode()
        for name in PORT_STRINGS:
            setattr(target, name, items.get(name, "").encode())
        for name in PORT_NUMBERS:
            setattr(target, name, items.get(name, 0))
        if "attr_groups" in items:
            text_format.Parse(items["attr_groups"], target.attr_groups)
        _restore(self.values, target.attr)
        if enums.parse_dtype(items.get("origin_dtype", "")):
            put(target.attr, b"origin_data_type", ir.AttrDef(s=items["origin_dtype"].encode()))
        if "origin_layout" in items:
            put(target.attr, b"origin_format", ir.AttrDef(s=items["origin_layout"].encode()))
        if items.get("origin_shape"):
            put(target.attr, b"origin_shape", int_list(items["origin_shape"]))
        target.attr.sort(key=lambda entry: entry.key)


def _restore(values: _Values, entries: Entries) -> None:
    """Add the attributes, joining those that the dump splits: tensors, and lists of lists."""
    for name in [name for name in values if name.endswith("_desc_dtype")]:
        _join_tensor(values, name.removesuffix("_desc_dtype"))
    rows: dict[str, dict[int, str]] = defaultdict(dict)
    for name, value in values.items():
        if value.list.i and (row := _ROW.fullmatch(name)) and row[1] not in values:
            rows[row[1]][int(row[2])] = name
    for stem, names in rows.items():
        if 0 in names and stem not in _NUMBERED_LISTS and max(names) < MAX_UNLISTED_PORTS:
            places = range(max(names) + 1)
            table = [values.pop(names[at]).list.i if at in names else () for at in places]
            values[stem] = int_rows(table)
    for name in _BOOLEANS.intersection(values):
        if (found := values.get(name)) and found.HasField("i"):
            values[name] = ir.AttrDef(b=bool(found.i))
        elif found and found.list.i:
            flags = ir.ListValue(b=map(bool, found.list.i), val_type=ir.VT_LIST_BOOL)
            values[name] = ir.AttrDef(list=flags)
    for name in sorted(values):
        entries.add(key=name.encode(), value=values[name])


def _join_tensor(values: _Values, stem: str) -> None:
    def take(part: str) -> ir.AttrDef:
        return values.pop(f"{stem}_{part}", ir.AttrDef())

    descriptor = ir.TensorDescriptor(
        dtype=enums.schema_name(enums.parse_dtype(text(take("desc_dtype").s))),
        shape=ir.ShapeDef(dim=take("desc_shape").list.i),
        layout=take("desc_layout").s,
        device_type=take("desc_device_type").s,
    )
    values[stem] = ir.AttrDef(t=ir.TensorDef(desc=descriptor, data=take("data").s))
