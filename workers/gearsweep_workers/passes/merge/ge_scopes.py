"""Gears of parts of a graph, which its operators ask for in `_subgraph_multi_dims` attributes."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import reduce

from gearsweep_workers.contract.errors import BadInput, Unsupported
from gearsweep_workers.contract.options import ExplicitGear
from gearsweep_workers.ge.descriptors import Descriptor
from gearsweep_workers.ge.records import (
    PARENT_INDEX,
    GraphRecord,
    OpRecord,
    data_op,
    graph_record,
    op_record,
    producers,
)
from gearsweep_workers.ge_lowering.axis_names import with_axes_named
from gearsweep_workers.ge_lowering.edits import changed, new_op, value_names
from gearsweep_workers.ge_lowering.lowering import Lowering, lowerable
from gearsweep_workers.ir.dtypes import Dim, DType, Type, plain_sizes
from gearsweep_workers.ir.edits import in_running_order, live_nodes, renamed
from gearsweep_workers.ir.graph import Graph, Model, Node
from gearsweep_workers.passes.merge.ge_branches import (
    INSERTED,
    OPEN_DIMS,
    CaseBranch,
    CaseBuilder,
    gear_stamps,
)
from gearsweep_workers.specialise.control_flow import union
from gearsweep_workers.specialise.specialiser import Memo

_SCOPE_INDEX = "_subgraph_multi_dims_index"
_INPUT_SHAPE = "_subgraph_multi_dims_input_shape"
_INPUT_DIMS = "_subgraph_multi_dims_input_dims"
_KEPT_WHOLE = {"_no_need_dynamic_shape_partition": True}
_SCOPE_MARKS = {"_subgraph_is_multi_dims": True, **_KEPT_WHOLE}
_MAX_GEARS = 1000
_DIMS_MODE = 3

_Sizes = dict[Dim, int]
"""The size of each open dim of the graph's inputs, by a name that we give to the dim."""


@dataclass(frozen=True)
class _Entry:
    """A tensor that enters a scope, with -1 where the gears set its size."""

    value: str
    pattern: tuple[int, ...]
    gears: list[list[int]]

    @property
    def axes(self) -> list[int]:
        return [axis for axis, size in enumerate(self.pattern) if size < 0]


def scope_indexes(root: Graph) -> list[int]:
    """As in GE, only the root's own operators form scopes, and a negative index is none."""
    indexes = (node.attrs.get(_SCOPE_INDEX) for node in root.nodes)
    return sorted({index for index in indexes if isinstance(index, int) and index >= 0})


class Scopes:
    """A graph with each scope moved into a PartitionedCall, and the gears that they ask for."""

    def __init__(self, source: Model) -> None:
        self._entries: dict[str, list[_Entry]] = {}
        self.model = source
        for index in scope_indexes(source.graph):
            members = [n for n in self.model.graph.nodes if n.attrs.get(_SCOPE_INDEX) == index]
            name = f"Subgraph_Multi_Dims_Case_{index}"
            self._entries[name] = [entry for node in members for entry in _entries(node)]
            self.model = _outlined(self.model, members, name)
        self.gears = self._root_gears(source)

    def _root_gears(self, source: Model) -> list[ExplicitGear]:
        """Find the inputs' shapes that bring about the scopes' gears, by following named dims."""
        named = {
            name: tuple(
                f"{name}[{axis}]" if size is None else size
                for axis, size in enumerate(source.type(name).shape or ())
            )
            for name in source.graph.inputs
        }
        values = [entry.value for entries in self._entries.values() for entry in entries]
        nodes = live_nodes(with_axes_named(source.graph).nodes, values, lambda node: False)
        before = lowerable(replace(source, graph=replace(source.graph, nodes=nodes, outputs=())))
        lowering = Lowering(before, Memo.of(before))
        lowering.lower(named)
        joined: list[_Sizes] = [{}]
        for entries in filter(None, self._entries.values()):
            own = list(_sizes(entries, lowering.found))
            pairs = ((a, b) for a in joined for b in own if a | b == b | a)
            joined = list({frozenset((a | b).items()): a | b for a, b in pairs}.values())
            if not 0 < len(joined) <= _MAX_GEARS:
                raise Unsupported(f"the gears of the graph's scopes combine in {len(joined)} ways")
        for dim in (dim for shape in named.values() for dim in shape):
            if isinstance(dim, str) and dim not in joined[0]:
                raise Unsupported(
                    f"the scopes' gears do not tell the size of the input dim {dim}: "
                    "give gears for the whole graph, with --input_shape and --dynamic_dims"
                )
        return [
            {name: [sizes.get(dim) or int(dim) for dim in shape] for name, shape in named.items()}
            for sizes in joined
        ]

    def merged(self, gears: Sequence[Model]) -> Model:
        """Return the graph with open shapes, and with a Case of gears in each scope's call."""
        outlines = {tuple((n.op, n.name, n.inputs) for n in gear.graph.nodes) for gear in gears}
        if len(outlines) > 1:
            raise Unsupported("the gears differ outside the graph's scopes, and cannot share that")
        builder, graph = CaseBuilder(gears[0]), gears[0].graph
        for name in (*graph.inputs, *(name for node in graph.walk() for name in node.outputs)):
            builder.types[name] = reduce(union, (gear.type(name) for gear in gears))
        nodes = [
            node.replace(graphs={"f": self._choosing(builder, gears, at)})
            if self._entries.get(node.name)
            else node
            for at, node in enumerate(graph.nodes)
        ]
        record = graph_record(graph)
        data = {name: record.sources[name] for name in graph.inputs}
        stamped = {name: changed(n, attrs=gear_stamps(n, gears)) for name, n in data.items()}
        root = replace(
            graph, nodes=nodes, origin=replace(record, sources={**record.sources, **stamped})
        )
        return replace(gears[0], graph=root, types=builder.types, constants=builder.constants)

    def _choosing(self, builder: CaseBuilder, gears: Sequence[Model], at: int) -> Graph:
        call = gears[0].graph.nodes[at]
        body, stem = call.graphs["f"], call.name
        distinct = {tuple(map(gear.type, call.inputs)): gear for gear in gears}
        for inner, outer in zip(body.inputs, call.inputs, strict=True):
            builder.types[inner] = builder.types[outer]
        dynamic = [name for name in body.inputs if not builder.types[name].is_static]
        if not dynamic:
            return body
        branches = [
            CaseBranch(
                gear,
                self._with_real_dims(gear, at),
                [size for name in dynamic for size in gear.type(name).dims],
                f"{gear.graph.name}_Subgraph_Multi_Dims_Branch_{number}",
                f"_subgraph_ascend_mbatch_batch_{number}",
            )
            for number, gear in enumerate(distinct.values())
        ]
        nodes, sources = [], dict(graph_record(body).sources)
        marks: dict[str, dict[str, object]] = {name: {} for name in body.inputs}
        for number, name in enumerate(dynamic):
            all_dims = tuple(size for each in branches for size in each.model.type(name).dims)
            listed = {"_op_multi_dims_input_dims": all_dims}
            sources[name] = changed(sources[name], attrs=listed)
            marks[name] = {OPEN_DIMS: tuple(plain_sizes(builder.types[name].shape or ())), **listed}
            sizes = Type(DType.INT32, (len(gears[0].type(name).dims),))
            shape = builder.value(f"{stem}_shape_{number}:0", sizes)
            attrs = {"_keep_dtype": 1, **INSERTED}
            nodes.append(new_op("GetShape", f"{stem}_shape_{number}", (name,), (shape,), attrs))
        key = builder.value(f"{stem}_concat:0", Type(DType.INT32, (len(branches[0].values),)))
        attrs = {"concat_dim": 0, "N": len(nodes), **INSERTED}
        nodes.append(
            new_op("ConcatD", f"{stem}_concat", [n.outputs[0] for n in nodes], (key,), attrs)
        )
        selector = builder.selector(stem, key, branches)
        case = builder.case(
            f"{stem}_case",
            selector.outputs[0],
            branches,
            marks,
            range(len(body.outputs)),
            lambda types: reduce(union, types),
            {"mbatch_dynamic_type": _DIMS_MODE, "_op_no_tiling": True},
        )
        # Where the outputs' shapes differ, GE's compiler gives each branch its UpdateTensorDesc.
        record = replace(graph_record(body), sources=sources, sink=None)
        return Graph([*nodes, selector, case], body.inputs, case.outputs, body.name, record)

    def _with_real_dims(self, gear: Model, at: int) -> Graph:
        call = gear.graph.nodes[at]
        entries, body = self._entries[call.name], call.graphs["f"]
        dims = tuple(gear.type(entry.value).dims[axis] for entry in entries for axis in entry.axes)
        attrs = {"_subgraph_real_dims": dims, **_KEPT_WHOLE}
        return replace(body, origin=replace(graph_record(body), attrs=attrs))


def _entries(node: Node) -> Iterator[_Entry]:
    """Read `inputIndex:dims;...` and the gears, whose values go to inputs in ascending order."""
    if _INPUT_SHAPE not in node.attrs:
        return
    try:
        pairs = [entry.split(":") for entry in node.attrs[_INPUT_SHAPE].split(";") if entry.strip()]
        patterns = sorted((int(index), tuple(map(int, dims.split(",")))) for index, dims in pairs)
        rows = [row for row in node.attrs[_INPUT_DIMS].split(";") if row.strip()]
        gears = [[int(size) for size in row.split(",")] for row in rows]
        counts = [sum(size < 0 for size in pattern) for _, pattern in patterns]
        if {len(gear) for gear in gears} != {sum(counts)} or min(map(min, gears)) < 1:
            raise ValueError("each gear needs one positive size for each -1")
        for at, (index, pattern) in enumerate(patterns):
            start = sum(counts[:at])
            own = [gear[start : start + counts[at]] for gear in gears]
            yield _Entry(node.inputs[index], pattern, own)
    except (AttributeError, LookupError, ValueError) as error:
        raise BadInput(f"{node} has a bad {_INPUT_SHAPE} or {_INPUT_DIMS}: {error}") from None


def _sizes(entries: Sequence[_Entry], types: Mapping[str, Type]) -> Iterator[_Sizes]:
    if len({len(entry.gears) for entry in entries}) > 1:
        raise BadInput("the operators that enter one scope list different numbers of gears")
    for number in range(len(entries[0].gears)):
        sizes: _Sizes = {}
        for entry in entries:
            dims = dict(enumerate(types.get(entry.value, Type()).shape or ()))
            for axis, size in zip(entry.axes, entry.gears[number], strict=True):
                dim = dims.get(axis)
                if isinstance(dim, str) and sizes.setdefault(dim, size) != size:
                    raise BadInput(f"gear {number} of a scope gives the input dim {dim} two sizes")
        yield sizes


def _outlined(model: Model, members: Sequence[Node], name: str) -> Model:
    """Move some of the root's operators into the subgraph of a new PartitionedCall."""
    graph, names, ports = model.graph, value_names(model), producers(model.graph)
    inside, own = set(members), {node.name for node in members}
    others = [node for node in graph.nodes if node not in inside]
    made = dict.fromkeys(value for node in members for value in node.outputs)
    read = dict.fromkeys(value for node in members for value in node.inputs if value)
    inputs = [value for value in read if value not in made and value not in model.constants]
    needed = {*graph.outputs, *(value for node in others for value in node.inputs)}
    outputs = [value for value in made if value in needed]
    inner = {value: names.fresh(f"{name}_{value}") for value in (*inputs, *outputs)}

    sources = {
        value: graph_record(graph).sources[value] for value in read if value in model.constants
    }
    for index, value in enumerate(inputs):
        attrs = {"index": index, PARENT_INDEX: index}
        port = ports.get(value, Descriptor.of(model.type(value)))
        sources[inner[value]] = data_op(f"{name}_data_{index}", inner[value], port, attrs)
    body = renamed(Graph(list(members), (*inputs,), (*outputs,), f"{name}_graph"), inner, "")
    body.origin = GraphRecord(sources, attrs=_SCOPE_MARKS)
    waits = dict.fromkeys(c for node in members for c in op_record(node).controls if c not in own)
    record = OpRecord(outputs=tuple(ports[value] for value in outputs), controls=tuple(waits))
    call = new_op("PartitionedCall", name, inputs, outputs, graphs={"f": body}, record=record)

    def after_the_call(node: Node) -> Node:
        controls = op_record(node).controls
        if own.isdisjoint(controls):
            return node
        return changed(
            node, controls=tuple(dict.fromkeys(name if c in own else c for c in controls))
        )

    nodes = in_running_order([*map(after_the_call, others), call])
    types = model.types | {new: model.type(old) for old, new in inner.items()}
    return replace(model, graph=replace(graph, nodes=nodes), types=types)
