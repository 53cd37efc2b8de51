"""The ways of making a specimen smaller. Each raises NoCandidate where it cannot."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np

from gearsweep_workers.contract.errors import ModelError
from gearsweep_workers.ir.dtypes import DType
from gearsweep_workers.ir.edits import renamed
from gearsweep_workers.ir.graph import Graph, Model, Node
from gearsweep_workers.ir.tensors import Array, Tensor
from gearsweep_workers.ops.builder import Builder
from gearsweep_workers.ops.loops import LoopPorts
from gearsweep_workers.reduction.specimen import MOST_ARGUMENT_ELEMENTS, NoCandidate, Specimen
from gearsweep_workers.specialise.specialiser import Memo, Specialiser

_SMALL_SIZES = (1, 2, 3, 4, 8)
_SIZE_ATTRIBUTES = ("group", "hidden_size", "split")


def static(specimen: Specimen) -> Specimen:
    """Fix the inputs' shapes at those of their values."""
    model = specimen.model
    fixed = {name: Tensor.of(value).type for name, value in specimen.inputs.items()}
    if all(model.type(name) == fixed[name] for name in fixed):
        raise NoCandidate
    return specimen.edited(replace(model, types=model.types | fixed))


def folded(specimen: Specimen) -> Specimen:
    try:
        model = Specialiser(specimen.model, Memo.of(specimen.model)).specialise({})
    except ModelError:
        raise NoCandidate from None
    if model.node_count() >= specimen.model.node_count():
        raise NoCandidate
    return specimen.edited(model)


def only(specimen: Specimen, kept: Collection[Node]) -> Specimen:
    """Keep some nodes of the root graph. What they read of the others gets its real value."""
    model, graph = specimen.model, specimen.model.graph
    nodes = [node for node in graph.nodes if node in kept]
    lost = {name for node in graph.nodes if node not in kept for name in node.outputs if name}
    read = dict.fromkeys(name for node in nodes for name in node.reads())
    values = specimen.values([name for name in read if name in lost])
    data = {node.input(0) for node in nodes}
    tensors = {name: Tensor.of(value) for name, value in values.items()}
    arguments = {
        name: tensor
        for name, tensor in tensors.items()
        if tensor.size <= MOST_ARGUMENT_ELEMENTS and name not in data
    }
    inputs = {**specimen.inputs, **{n: x for n, x in values.items() if n not in arguments}}
    made = (name for node in nodes for name in node.outputs if name)
    outputs = tuple(name for name in made if name not in read or name in graph.outputs)
    part = replace(
        model,
        graph=replace(graph, nodes=nodes, inputs=tuple(inputs), outputs=outputs),
        types=model.types | {name: tensor.type for name, tensor in tensors.items()},
        constants=model.constants | arguments,
    )
    return specimen.edited(part, inputs)


def bypassable(specimen: Specimen) -> list[str]:
    return list(_bypasses(specimen.model))


def bypassed(specimen: Specimen, names: Sequence[str]) -> Specimen:
    """Join what is before these values' nodes to what is after them, at any depth."""
    model = specimen.model
    bypasses = _bypasses(model)
    aliases: dict[str, str] = {}
    zeros = {}
    for name in filter(set(names).__contains__, bypasses):
        if source := bypasses[name]:
            aliases[name] = aliases.get(source, source)
        else:
            zeros[name] = Tensor.of(np.zeros(model.type(name).dims), model.type(name).dtype)
    if not (aliases or zeros):
        raise NoCandidate
    graph = renamed(_without(model.graph, {*aliases, *zeros}), aliases, "")
    graph.outputs = tuple(dict.fromkeys(graph.outputs))
    return specimen.edited(replace(model, graph=graph, constants=model.constants | zeros))


def _bypasses(model: Model) -> dict[str, str]:
    """Map a node's one output to an input of its type, or in a subgraph to zeros, as ""."""
    made, outer = model.producers(), set(model.graph.nodes)
    bypasses: dict[str, str] = {}
    for node in model.graph.walk():
        if len(node.outputs) == 1:
            wanted = model.type(name := node.outputs[0])
            alike = [n for n in node.inputs if model.type(n) == wanted and n not in model.constants]
            source = max(alike, key=made.__contains__, default="")
            if node in outer and (source in made or name not in model.graph.outputs):
                bypasses |= {name: source} if source else {}
            elif node not in outer and (source or wanted.is_static):
                bypasses[name] = source
    return bypasses


def _without(graph: Graph, names: set[str]) -> Graph:
    nodes = [
        node.replace(graphs={slot: _without(body, names) for slot, body in node.graphs.items()})
        for node in graph.nodes
        if names.isdisjoint(node.outputs)
    ]
    return replace(graph, nodes=nodes)


def bodies(specimen: Specimen) -> Iterator[tuple[Node, Graph]]:
    for node in specimen.model.graph.nodes:
        if node.qualified_op in ("If", "Loop", "Scan"):
            yield from ((node, body) for body in node.graphs.values())


def entered(specimen: Specimen, owner: Node, body: Graph) -> Specimen:
    """Put a branch, or a loop's first trip, in the place of the node that owns it."""
    model = specimen.model
    builder = Builder(model)
    fed: list[str] = []
    if owner.op != "If":
        ports = LoopPorts(owner, builder.opset)
        if owner.op == "Loop":
            fed += [builder.constant(0), builder.constant(True, DType.BOOL)]
        fed += ports.fed[ports.carried_in]
        for name, axis in zip(ports.fed[ports.scanned], ports.scanned_axes, strict=True):
            fed.append(builder.op("Gather", name, builder.constant(0), axis=axis))
    trip = renamed(body, dict(zip(body.inputs, fed, strict=True)), "")
    at = model.graph.nodes.index(owner)
    nodes = [*model.graph.nodes[:at], *builder.nodes, *trip.nodes, *model.graph.nodes[at:]]
    whole = replace(
        model,
        graph=replace(model.graph, nodes=nodes),
        constants=model.constants | builder.constants,
    )
    return only(replace(specimen, model=whole), set(nodes) - {owner})


def large_sizes(specimen: Specimen) -> list[int]:
    shapes = [value.shape for value in specimen.inputs.values()]
    shapes += [tensor.shape for tensor in specimen.model.constants.values()]
    return sorted({size for shape in shapes for size in shape if size > _SMALL_SIZES[-1]})[::-1]


def shrunk(specimen: Specimen, sizes: Sequence[int]) -> Specimen:
    """Make each of these sizes, wherever it occurs, the smallest at which the model still runs."""
    smaller = specimen
    for size in sizes:
        for target in _SMALL_SIZES:
            with suppress(NoCandidate):
                candidate = _resized(smaller, size, target)
                candidate.check_runs()
                smaller = candidate
                break
    if smaller is specimen:
        raise NoCandidate
    return smaller


def _resized(specimen: Specimen, size: int, target: int) -> Specimen:
    model = specimen.model

    def cropped(array: Array) -> Array:
        part = array[tuple(slice(target if dim == size else None) for dim in array.shape)]
        is_sizes = part.dtype == np.int64 and part.size <= MOST_ARGUMENT_ELEMENTS
        return np.where(part == size, target, part) if is_sizes else np.array(part)

    def attrs(node: Node) -> dict[str, object]:
        sized = {key: np.array(node.attrs[key]) for key in _SIZE_ATTRIBUTES if key in node.attrs}
        return {**node.attrs, **{k: _plain(cropped(value)) for k, value in sized.items()}}

    inputs = {name: cropped(value) for name, value in specimen.inputs.items()}
    for node in model.graph.nodes:
        if node.op == "Gather" and node.input(1) in inputs:
            is_shortened = size in (model.type(node.inputs[0]).shape or ())
            inputs[node.inputs[1]] %= target if is_shortened else np.iinfo(np.int32).max
    constants = {name: Tensor.of(cropped(each.array())) for name, each in model.constants.items()}
    types = {name: each.type for name, each in constants.items()}
    types |= {name: Tensor.of(value).type for name, value in inputs.items()}
    graph = replace(model.graph, nodes=[n.replace(attrs=attrs(n)) for n in model.graph.nodes])
    return specimen.edited(replace(model, graph=graph, types=types, constants=constants), inputs)


def _plain(array: Array) -> object:
    return tuple(array.tolist()) if array.ndim else array.item()
