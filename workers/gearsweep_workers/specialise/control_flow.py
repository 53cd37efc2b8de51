"""If, Loop and Scan in a gear."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
from onnx import TypeProto

from gearsweep_workers.contract.errors import BadInput, InvalidGear
from gearsweep_workers.ir.dtypes import UNKNOWN, Dim, DType, Type
from gearsweep_workers.ir.edits import defined_names
from gearsweep_workers.ir.graph import Graph, Node
from gearsweep_workers.ir.tensors import Tensor
from gearsweep_workers.ops.loops import LoopPorts
from gearsweep_workers.specialise.dead_branches import TentativeBranch, taken_branch
from gearsweep_workers.specialise.typed_node import LONGEST_ARGUMENT, Fact, type_of

if TYPE_CHECKING:
    from gearsweep_workers.specialise.specialiser import Handler, Specialiser

MAX_UNROLLED_TRIPS = 512
_MAX_UNROLLED_NODES = 200_000


def union(a: Type, b: Type) -> Type:
    """Return the narrowest type that covers both."""
    if a == b:
        return a
    if a.composite or b.composite:
        proto = element = TypeProto.FromString(a.composite or b.composite)
        while (kind := element.WhichOneof("value")) in ("sequence_type", "optional_type"):
            element = getattr(element, kind).elem_type
        if kind == "tensor_type":
            element.tensor_type.ClearField("shape")
        return Type(composite=proto.SerializeToString())
    if a.shape is None or b.shape is None or len(a.shape) != len(b.shape):
        return Type(a.dtype or b.dtype)
    shape = tuple(x if x == y else None for x, y in zip(a.shape, b.shape, strict=True))
    return Type(a.dtype or b.dtype, shape)


def _body(specialiser: Specialiser, graph: Graph, inputs: Sequence[Fact]) -> Graph:
    if len(inputs) != len(graph.inputs):
        raise BadInput(f"graph {graph.name!r} has {len(graph.inputs)} inputs, not {len(inputs)}")
    specialiser.forget(defined_names(graph))
    for name, value in zip(graph.inputs, inputs, strict=True):
        specialiser.declare(name, type_of(value))
        if isinstance(value, Tensor):
            specialiser.bind(name, specialiser.constant(value))
    with specialiser.subgraph() as nodes:
        outputs = specialiser.inline(graph)
    return specialiser.graph_like(graph, nodes, outputs)


def _settled_body(
    specialiser: Specialiser, node: Node, ports: LoopPorts, inputs: list[Fact]
) -> Graph:
    """Widen the carried inputs' types until one more trip changes none of them."""
    while True:
        body = _body(specialiser, node.graphs["body"], inputs)
        before = [specialiser.types[name] for name in body.inputs[ports.carried_in]]
        results = [specialiser.types[name] for name in body.outputs[ports.carried_out]]
        after = list(map(union, before, results))
        if after == before:
            return body
        for at, (old, new) in enumerate(zip(before, after, strict=True), ports.carried_in.start):
            if new != old:
                inputs[at] = new


def _stacked(item: Type, axis: int, count: Dim) -> Type:
    if item.shape is None:
        return item
    axis %= len(item.shape) + 1
    return Type(item.dtype, (*item.shape[:axis], count, *item.shape[axis:]))


def add_opaque(specialiser: Specialiser, node: Node) -> None:
    """Add an operator whose use of its subgraphs we do not know, trusting what they declare."""
    graphs = {
        slot: _body(specialiser, graph, [specialiser.source.type(name) for name in graph.inputs])
        for slot, graph in node.graphs.items()
    }
    specialiser.keep(node.replace(graphs=graphs), specialiser.annotated(node))


def _if(specialiser: Specialiser, node: Node) -> bool:
    if taken := taken_branch(specialiser, node):
        specialiser.bind_all(node.outputs, specialiser.inline(taken))
        return True
    graphs, failures = {}, {}
    for slot, graph in node.graphs.items():
        branch = TentativeBranch(specialiser, graph, node.inputs[0])
        graphs[slot] = branch.graph
        if branch.failure:
            failures[slot] = branch.failure
            specialiser.dead_branches[node.outputs[0]] = dead = f"the {slot} of {node}"
            specialiser.notes[node.outputs[0]] = f"{dead} fails if it is taken: {branch.failure}"
    runnable = [graph for slot, graph in graphs.items() if slot not in failures]
    if not runnable:
        raise InvalidGear(f"neither branch of {node} can run: {failures['then_branch']}")
    results = list(zip(runnable[0].outputs, runnable[-1].outputs, strict=True))
    types = [union(specialiser.types[a], specialiser.types[b]) for a, b in results]
    agreed = [a if not failures and _same_sizes(specialiser, a, b) else "" for a, b in results]
    _keep_but_for(specialiser, node.replace(graphs=graphs), types, agreed)
    return True


def _same_sizes(specialiser: Specialiser, a: str, b: str) -> bool:
    left, right = specialiser.constants.get(a), specialiser.constants.get(b)
    if not (left and right and left.type == right.type and _is_size_list(left)):
        return False
    return left.data == right.data


def _is_size_list(tensor: Tensor) -> bool:
    return tensor.dtype == DType.INT64 and tensor.size <= LONGEST_ARGUMENT and bool(tensor.data)


def _keep_but_for(
    specialiser: Specialiser, node: Node, types: Sequence[Type], known: Sequence[str]
) -> None:
    """Keep a node, but let constants stand for those of its first outputs that are known."""
    outputs = list(node.outputs)
    for at, (name, constant) in enumerate(zip(node.outputs, known, strict=False)):
        if name and constant:
            specialiser.bind(name, constant)
            outputs[at] = specialiser.fresh(name)
    specialiser.keep(node.replace(outputs=tuple(outputs)), types)


def _loop(specialiser: Specialiser, node: Node) -> bool:
    graph, ports = node.graphs["body"], LoopPorts(node, specialiser.opset)
    trips, condition, initial = node.input(0), node.input(1), node.inputs[ports.carried_in]
    count = specialiser.scalar(trips)
    enters = specialiser.scalar(condition) if condition else 1
    never_runs = enters == 0 or (count is not None and count <= 0)
    if never_runs:
        specialiser.bind_all(node.outputs, initial)
        if not any(node.outputs[ports.stacked]):
            return True
    counter, flag = _counter_and_flag(specialiser, graph, 0)
    inputs: list[Fact] = [counter.type, flag]
    steady = _steady_sizes(specialiser, node, ports)
    for name, constant in zip(initial, steady, strict=True):
        inputs.append(specialiser.constants[constant] if constant else specialiser.types[name])
    if never_runs:
        _add_empty_scans(specialiser, node, ports, inputs)
        return True
    body = _settled_body(specialiser, node, ports, inputs)

    ends = zip(body.inputs[ports.carried_in], body.outputs[ports.carried_out], strict=True)
    types = [specialiser.types[b if specialiser.types[b].composite else a] for a, b in ends]
    length = count if enters and specialiser.scalar(body.outputs[0]) else None
    types += [_stacked(specialiser.types[name], 0, length) for name in body.outputs[ports.items]]
    if length and any(graph.inputs[0] in inner.reads() for inner in graph.nodes):
        # The last trip is the one that runs past the end of a table.
        _body(specialiser, graph, [*_counter_and_flag(specialiser, graph, length - 1), *inputs[2:]])
        body = _body(specialiser, graph, inputs)
    inner = (specialiser.types[name] for each in body.nodes for name in each.outputs if name)
    varies = not all(value.is_static for value in (*types, *inner))
    predictable = enters and (count is not None or not trips)
    if varies and predictable and (results := unrolled(specialiser, node, ports, count)):
        specialiser.bind_all(node.outputs, results)
    else:
        _keep_but_for(specialiser, node.replace(graphs={"body": body}), types, steady)
    return True


def _counter_and_flag(specialiser: Specialiser, body: Graph, trip: int) -> tuple[Tensor, Tensor]:
    """Return a trip's first two inputs: scalars or lists of one, as the body declares them."""
    counter, flag = ((1,) * len(specialiser.source.type(n).shape or ()) for n in body.inputs[:2])
    return Tensor.of(np.full(counter, trip), DType.INT64), Tensor.of(np.ones(flag, bool))


def _add_empty_scans(
    specialiser: Specialiser, node: Node, ports: LoopPorts, inputs: Sequence[Fact]
) -> None:
    """Give a loop of no trips its scan outputs: no rows, of the shape that a trip would give."""
    items = node.graphs["body"].outputs[ports.items]
    try:
        body = _body(specialiser, node.graphs["body"], inputs)
        types = [specialiser.types[name] for name in body.outputs[ports.items]]
    except InvalidGear:  # No trip could run, as over an empty input. None has to.
        types = [UNKNOWN] * len(items)
    for name, item, found in zip(node.outputs[ports.stacked], items, types, strict=True):
        noted = specialiser.source.type(item)
        dtype = found.dtype or noted.dtype or specialiser.source.type(name).dtype
        if not dtype:
            raise InvalidGear(f"{node} makes no trip, and its body gives {item!r} no type")
        shape = noted.shape if found.shape is None else found.shape
        dims = [dim if isinstance(dim, int) else 0 for dim in shape or ()]
        specialiser.bind(name, specialiser.constant(np.zeros((0, *dims)), dtype))


def _steady_sizes(specialiser: Specialiser, node: Node, ports: LoopPorts) -> list[str]:
    """Return the constant that each carried value starts as, if it is sizes and never changes."""
    body, initial = node.graphs["body"], node.inputs[ports.carried_in]
    origins: dict[str, str] = {}
    for inner in body.nodes:
        if inner.qualified_op == "Identity":
            origins[inner.outputs[0]] = origins.get(inner.inputs[0], inner.inputs[0])
    steady = [""] * len(initial)
    ends = zip(initial, body.inputs[ports.carried_in], body.outputs[ports.carried_out], strict=True)
    for at, (start, given, returned) in enumerate(ends):
        tensor = specialiser.constants.get(start)
        if tensor and _is_size_list(tensor) and given == origins.get(returned, returned):
            steady[at] = start
    return steady


def unrolled(
    specialiser: Specialiser, node: Node, ports: LoopPorts, count: int | None
) -> tuple[str, ...]:
    """Write out a loop, if that makes all its shapes static, and return its results or none."""
    graph, carried = node.graphs["body"], list(node.inputs[ports.carried_in])
    size = len(list(defined_names(graph)))
    scanned: list[list[str]] = [[] for _ in graph.outputs[ports.items]]
    with specialiser.subgraph() as nodes:
        trip, goes_on = 0, True
        while goes_on and trip != count:
            specialiser.unrolled_nodes += size
            if trip >= MAX_UNROLLED_TRIPS or specialiser.unrolled_nodes > _MAX_UNROLLED_NODES:
                return ()
            given = map(specialiser.constant, _counter_and_flag(specialiser, graph, trip))
            results = specialiser.inline_copy(graph, [*given, *carried], f"_trip{trip}")
            condition = specialiser.scalar(results[0])
            unsized = {name for name in results[1:] if not specialiser.types[name].is_static}
            if condition is None or not unsized <= specialiser.sequences.keys():
                return ()
            carried = results[ports.carried_out]
            for items, item in zip(scanned, results[ports.items], strict=True):
                items.append(specialiser.op("Unsqueeze", item, axes=[0]))
            trip, goes_on = trip + 1, bool(condition)
        results = carried + [specialiser.op("Concat", *items, axis=0) for items in scanned]
    specialiser.nodes += nodes
    return tuple(results)


def _scan(specialiser: Specialiser, node: Node) -> bool:
    ports = LoopPorts(node, specialiser.opset)
    if ports.is_batched:
        return _batched_scan(specialiser, node, ports)
    inputs: list[Fact] = [specialiser.types[name] for name in ports.fed[ports.carried_in]]
    lengths: set[Dim] = set()
    for name, axis in zip(ports.fed[ports.scanned], ports.scanned_axes, strict=True):
        dtype, shape, _ = specialiser.types[name]
        if shape:
            axis %= len(shape)
            lengths.add(shape[axis])
            shape = shape[:axis] + shape[axis + 1 :]
        inputs.append(Type(dtype, shape))
    sizes = sorted(length for length in lengths if isinstance(length, int))
    if len(sizes) > 1:
        raise InvalidGear(f"{node} scans inputs of the different lengths {sizes}")
    body = _settled_body(specialiser, node, ports, inputs)
    types = [specialiser.types[name] for name in body.inputs[ports.carried_in]]
    for name, axis in zip(body.outputs[ports.items], ports.stacked_axes, strict=True):
        types.append(_stacked(specialiser.types[name], axis, sizes[0] if sizes else None))
    specialiser.keep(node.replace(graphs={"body": body}), types)
    return True


def _batched_scan(specialiser: Specialiser, node: Node, ports: LoopPorts) -> bool:
    """Its states are [batch,...], and the rest [batch,length,...]."""
    given = [specialiser.types[name] for name in ports.fed]
    outer = (given[-1].shape or ())[:2]
    if len(outer) < 2:
        return False
    inputs: list[Fact] = [
        Type(dtype, shape and shape[1 if at < ports.scanned.start else 2 :])
        for at, (dtype, shape, _) in enumerate(given)
    ]
    body = _settled_body(specialiser, node, ports, inputs)
    scanned = [_stacked(specialiser.types[name], 0, outer[1]) for name in body.outputs[ports.items]]
    types = given[ports.carried_in] + [_stacked(each, 0, outer[0]) for each in scanned]
    specialiser.keep(node.replace(graphs={"body": body}), types)
    return True


HANDLERS: dict[str, Handler] = {"If": _if, "Loop": _loop, "Scan": _scan}
