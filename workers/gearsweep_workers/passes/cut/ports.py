"""A source with other outputs, or with constants for inputs."""

import difflib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase

from gearsweep_workers.contract.errors import InvalidGear
from gearsweep_workers.ir.dtypes import Type
from gearsweep_workers.ir.edits import defined_names
from gearsweep_workers.ir.graph import GE_DOMAIN, Graph, Model, Node
from gearsweep_workers.ir.tensors import Array, Tensor


def cut(model: Model, out_nodes: str | None) -> Model:
    if out_nodes is None:
        return model
    return ending_at(model, list(dict.fromkeys(_named_tensors(model, out_nodes))))


def cut_off(whole: Model, part: Model) -> dict[str, Type]:
    """Return the inputs that only the removed nodes read."""
    return {name: whole.type(name) for name in whole.graph.inputs if name not in part.graph.inputs}


def ending_at(model: Model, outputs: Sequence[str]) -> Model:
    """Keep only the nodes and inputs that these tensors need."""
    if GE_DOMAIN not in model.opsets:
        return replace(model, graph=_needed(model.graph, outputs, Node.reads))
    from gearsweep_workers.passes.cut import ge

    return ge.recorded(model, _needed(model.graph, outputs, ge.awaited(model.graph)))


def with_constants(model: Model, pinned: Mapping[str, Array]) -> Model:
    tensors = {name: Tensor.of(array, model.type(name).dtype) for name, array in pinned.items()}
    types = model.types | {name: tensor.type for name, tensor in tensors.items()}
    inputs = tuple(name for name in model.graph.inputs if name not in pinned)
    graph = replace(model.graph, inputs=inputs)
    model = replace(model, types=types, constants=model.constants | tensors)
    if GE_DOMAIN not in model.opsets:
        return replace(model, graph=graph)
    from gearsweep_workers.passes.cut import ge

    return ge.recorded(model, graph)


def without_unread_inputs(model: Model) -> Model:
    graph = model.graph
    read = {*graph.outputs}.union(*[node.reads() for node in graph.nodes])
    return replace(model, graph=replace(graph, inputs=tuple(n for n in graph.inputs if n in read)))


def _needed(graph: Graph, outputs: Sequence[str], needs: Callable[[Node], Iterable[str]]) -> Graph:
    makers = {name: node for node in graph.nodes for name in node.outputs if name}
    if GE_DOMAIN in (node.domain for node in graph.nodes):  # Its control edges name operators.
        makers = {node.name: node for node in graph.nodes} | makers
    kept: set[Node] = set()
    needed = [*outputs]
    for name in needed:  # Not one backward sweep, since GE's loops have edges that lead back.
        if (node := makers.get(name)) and node not in kept:
            kept.add(node)
            needed += needs(node)
    read = set(needed)
    return replace(
        graph,
        nodes=[node for node in graph.nodes if node in kept],
        inputs=tuple(name for name in graph.inputs if name in read),
        outputs=tuple(outputs),
    )


def _named_tensors(model: Model, out_nodes: str) -> Iterator[str]:
    """Read `a;b:0`, whose entries are tensors, ports of nodes or whole nodes."""
    nodes = [node for node in model.graph.nodes if node.name]
    made = (name for node in model.graph.nodes for name in node.outputs if name)
    tensors = {name: (name,) for name in (*model.graph.inputs, *model.constants, *made)}
    ports = {
        f"{node.name}:{index}": (name,)
        for node in nodes
        for index, name in enumerate(node.outputs)
        if name
    }
    if GE_DOMAIN in model.opsets:  # Its Data and Const operators are named as their values are.
        ports |= {f"{name}:0": (name,) for name in (*model.graph.inputs, *model.constants)}
    whole = {node.name: outputs for node in nodes if (outputs := (*filter(None, node.outputs),))}
    known = whole | ports | tensors
    for entry in _entries(out_nodes, known):
        if entry not in known and (found := _matched(entry, model, whole)):
            yield from found
            continue
        if entry not in known:
            raise InvalidGear(f"out_nodes names {entry!r}, {_why_unknown(entry, model, known)}")
        if ports.get(entry, known[entry]) != known[entry]:
            raise InvalidGear(
                f"out_nodes names {entry!r}, which is one tensor's name and also stands for "
                f"{ports[entry][0]!r}: write that name, or the first tensor's node and index"
            )
        yield from known[entry]


def _matched(glob: str, model: Model, nodes: Mapping[str, Sequence[str]]) -> list[str]:
    """Return the computed tensors that a glob matches, or else those of the nodes that it does."""
    made = (name for node in model.graph.nodes for name in node.outputs if name)
    by_node = (name for node, names in nodes.items() if fnmatchcase(node, glob) for name in names)
    return [name for name in made if fnmatchcase(name, glob)] or list(by_node)


def _entries(text: str, known: Mapping[str, object]) -> Iterator[str]:
    """Split at semicolons, but for those inside a name, as models from TFLite have them."""
    pieces, longest = text.split(";"), max((name.count(";") for name in known), default=0) + 1
    start = 0
    while start < len(pieces):
        runs = (";".join(pieces[start : start + n]).strip() for n in range(longest, 0, -1))
        entry = next((run for run in runs if run in known), pieces[start].strip())
        start += entry.count(";") + 1
        if entry:
            yield entry


def _why_unknown(entry: str, model: Model, known: Iterable[str]) -> str:
    stem = entry.rpartition(":")[0]
    for node in model.graph.nodes:
        if node.name and node.name == stem:
            return f"but {node} has no such output: it has {len(node.outputs)}, counted from 0"
        for body in node.graphs.values():
            if {entry, stem} & {*defined_names(body), *(n.name for n in body.walk() if n.name)}:
                return f"which lies inside {node}: cut before or after that"
    nearest = ", ".join(map(repr, difflib.get_close_matches(entry, known, cutoff=0.5)))
    return "which is no node or tensor" + (f": the nearest are {nearest}" if nearest else "")
