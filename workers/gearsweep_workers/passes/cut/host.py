"""Splitting a gear into the part that an NPU takes, and a tail for the host."""

from collections.abc import Callable, Collection
from dataclasses import replace

from gearsweep_workers.ir.edits import defined_names, live_nodes, renamed
from gearsweep_workers.ir.graph import GE_DOMAIN, Graph, Model, Names, Node
from gearsweep_workers.ops.operators import (
    CHANNEL_NORMS,
    CONVOLUTIONS,
    LAYER_NORMS,
    RECURRENT,
    family,
    is_random,
)
from gearsweep_workers.passes.cut.ports import ending_at
from gearsweep_workers.passes.gear import Gear, Tail

_LAYERS = (RECURRENT | CHANNEL_NORMS | LAYER_NORMS).union(
    CONVOLUTIONS,
    family(
        """Attention DeformConv DynamicQuantizeLSTM DynamicQuantizeMatMul Einsum FusedConv FusedGemm
        FusedMatMul Gemm GroupQueryAttention MatMul MatMulInteger MatMulIntegerToFloat MatMulNBits
        MoE MultiHeadAttention QAttention QGemm QLinearMatMul"""
    ),
)


def with_tail(gear: Gear, is_taken: Callable[[Node, Model], bool]) -> Gear:
    """Cut off the nodes that are not static or not taken, if no layer follows them.

    Later stages see a gear whose source ends at the cut.
    """
    model = gear.model
    if gear.step or GE_DOMAIN in model.opsets:  # A decoder's steps are only verified whole.
        return gear
    outputs, tail_outputs = _cut(model, is_taken)
    head = _before(model, outputs, model.graph.inputs)
    if not (outputs and all(_is_static(n, model) for n in head.graph.walk())):
        return gear
    # The gear as it was first made has the source's values, unless a rewrite made the cut's.
    first = {n: gear.standard.type(n) for node in gear.standard.graph.nodes for n in node.outputs}
    is_known = gear.keeps_names and all(first.get(name) == model.type(name) for name in outputs)
    part = _before(gear.standard if is_known else model, outputs, gear.standard.graph.inputs)
    whole = replace(gear, cause=None, columns={})
    tail = Tail(_after(model, outputs, tail_outputs), whole)
    cleared = replace(gear, batching=None, changed_dims=[], assumed_ranks=frozenset())
    return replace(cleared, model=head, plain=part, reference=part, tail=tail)


def _before(model: Model, outputs: list[str], inputs: tuple[str, ...]) -> Model:
    """Inputs that only the tail reads stay too, so a host feeds a gear as it fed the source."""
    part = ending_at(model, outputs)
    return replace(part, graph=replace(part.graph, inputs=inputs))


def _cut(
    model: Model, is_taken: Callable[[Node, Model], bool]
) -> tuple[list[str], tuple[str, ...]]:
    """Return the gear's outputs and the tail's, or none."""
    graph = model.graph
    data = _reached(graph, graph.inputs, _is_noisy)
    layers = {node for node in graph.nodes if _is_layer(node, model, data)}
    kept = set(live_nodes(graph.nodes, (), layers.__contains__))

    def is_left(node: Node) -> bool:
        """With no layer to speed up, the CPU is no reason to leave the NPU with next to nothing."""
        if node in kept or data.isdisjoint(node.outputs):
            return False
        inner = list(Graph([node], (), ()).walk())
        is_static = all(_is_static(each, model) for each in inner)
        return not is_static or (bool(layers) and not all(is_taken(n, model) for n in inner))

    lost = _reached(graph, (), is_left)
    if not lost:
        return [], ()
    # What no layer has touched, the tail makes for itself from the source's inputs.
    core = _reached(graph, (), lambda n: n in layers or _is_noisy(n)) if layers else data
    readers = (node for node in graph.nodes if not lost.isdisjoint(node.outputs))
    read = core.intersection(name for node in readers for name in node.reads())
    given = read.union(graph.outputs) - lost - {*graph.inputs}

    def is_spare(node: Node) -> bool:
        """The tail can make it as well, from what it is given anyway."""
        is_cheap = node not in layers and not _is_noisy(node)
        is_for_the_tail = {*graph.outputs}.isdisjoint(node.outputs)
        return is_cheap and is_for_the_tail and data.intersection(node.reads()) <= given

    made = (name for node in graph.nodes if not is_spare(node) for name in node.outputs)
    outputs = [name for name in made if name in given]
    rest = tuple(name for name in graph.outputs if name not in outputs)
    return ([], ()) if data.isdisjoint(outputs) else (outputs, rest)


def _reached(graph: Graph, names: Collection[str], starts: Callable[[Node], bool]) -> set[str]:
    """Return these values, those of the nodes that `starts` picks, and all that follows."""
    reached = set(names)
    for node in graph.nodes:
        if not reached.isdisjoint(node.reads()) or starts(node):
            reached.update(filter(None, node.outputs))
    return reached


def _is_noisy(node: Node) -> bool:
    return any(map(is_random, Graph([node], (), ()).walk()))


def _is_static(node: Node, model: Model) -> bool:
    return all(model.type(name).is_static for name in (*node.inputs, *node.outputs) if name)


def _is_layer(node: Node, model: Model, data: set[str]) -> bool:
    """A product of what was picked, such as a detector's masks, is none if it has no weights."""
    if node.graphs:
        return any(each.op in _LAYERS for each in Graph([node], (), ()).walk())
    has_weights = not data.issuperset(filter(None, node.inputs))
    return node.op in _LAYERS and (has_weights or _is_static(node, model))


def _after(model: Model, cut: Collection[str], outputs: tuple[str, ...]) -> Model:
    """Return the model that gives these outputs from the cut and the source's inputs."""
    needed, nodes = set(outputs), []
    for node in reversed(model.graph.nodes):
        if needed.intersection(node.outputs).difference(("", *cut)):
            nodes.append(node)
            needed.update(node.reads())
    # A node that is needed for another of its outputs makes this one too.
    made = {name for node in nodes for name in node.outputs}
    inputs = tuple(n for n in (*cut, *model.graph.inputs) if n in needed and n not in made)
    graph = replace(model.graph, nodes=nodes[::-1], inputs=inputs, outputs=outputs)
    return replace(model, graph=graph)


def written_tail(gear: Gear, tail: Tail) -> Model:
    """Return the tail, reading the gear's outputs in the layouts and types that they now have."""
    model, nodes = tail.model, list[Node]()
    names, inner = Names([*defined_names(model.graph), *model.constants]), dict[str, str]()
    types = dict(model.types)
    for name in filter(gear.model.graph.outputs.__contains__, model.graph.inputs):
        given, own, value = gear.model.type(name), model.type(name), name
        perm = gear.port_perms.get(name, ())
        back = tuple(sorted(range(len(perm)), key=perm.__getitem__))
        steps = [("Cast", {"to": int(own.dtype)}, given.shape)] * (given.dtype != own.dtype)
        for op, attrs, shape in steps + [("Transpose", {"perm": back}, own.shape)] * bool(perm):
            nodes.append(Node(op, (value,), (value := names.fresh(name),), attrs))
            inner[name], types[name], types[value] = value, given, own._replace(shape=shape)
    graph = renamed(model.graph, inner, "")
    graph = replace(graph, nodes=nodes + graph.nodes, inputs=model.graph.inputs)
    return replace(model, graph=graph, types=types)
