"""Making and changing GE operators and graphs, with their side records."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from gearsweep_workers.ge.descriptors import Descriptor
from gearsweep_workers.ge.records import (
    OpRecord,
    graph_record,
    op_record,
    parent_inputs,
    parent_outputs,
    with_record,
)
from gearsweep_workers.ge_lowering.layout_family import LayoutFamily
from gearsweep_workers.ge_lowering.table import OPERATORS, recovered
from gearsweep_workers.ir.edits import defined_names
from gearsweep_workers.ir.graph import EMPTY, GE_DOMAIN, Graph, Model, Names, Node
from gearsweep_workers.ops.ports import Slot, Tie
from gearsweep_workers.ops.signatures import Arity, Formal


def value_names(model: Model) -> Names:
    return Names([*model.types, *model.constants, *defined_names(model.graph)])


def new_op(
    op: str,
    name: str,
    inputs: Sequence[str],
    outputs: Sequence[str],
    attrs: Mapping[str, Any] = EMPTY,
    graphs: Mapping[str, Graph] = EMPTY,
    record: OpRecord | None = None,
) -> Node:
    """Make an operator of the table, with the names of its ports, by which GE finds them."""
    node = recovered(Node(op, (*inputs,), (*outputs,), attrs, name, GE_DOMAIN, graphs, "", record))
    signature, named = OPERATORS[op].signature, {}
    for stem, formals, values in (
        ("_input_name", signature.inputs, node.inputs),
        ("_output_name", signature.outputs, node.outputs),
    ):
        ports = sorted((port, at) for at, port in enumerate(_port_names(formals, len(values))))
        named[f"{stem}_key"], named[f"{stem}_value"] = (
            zip(*ports, strict=True) if ports else ((), ())
        )
    return node.replace(attrs={**node.attrs, **named})


def _port_names(formals: Sequence[Formal], count: int) -> Iterable[str]:
    for formal in formals:
        if formal.arity is Arity.DYNAMIC:
            yield from (f"{formal.name}{number}" for number in range(count - len(formals) + 1))
        else:
            yield formal.name


def changed(
    node: Node, name: str | None = None, attrs: Mapping[str, Any] = EMPTY, **record: Any
) -> Node:
    """Return an operator with another name, more attributes or other fields in its record."""
    copy = with_record(node, replace(op_record(node), **record))
    copy.name, copy.attrs = name or node.name, {**node.attrs, **attrs} if attrs else node.attrs
    return copy


def with_nodes_mapped(graph: Graph, rewrite: Callable[[Node], Node]) -> Graph:
    """Apply a function to the nodes at every depth."""
    nodes = []
    for node in graph.nodes:
        graphs = {slot: with_nodes_mapped(body, rewrite) for slot, body in node.graphs.items()}
        nodes.append(rewrite(node.replace(graphs=graphs) if graphs else node))
    return replace(graph, nodes=nodes)


def with_ports_mapped(graph: Graph, rewrite: Callable[[Descriptor], Descriptor]) -> Graph:
    """Apply a function to every operator's descriptors, at every depth."""

    def mapped(node: Node) -> Node:
        own = op_record(node)
        graphs = {slot: with_ports_mapped(body, rewrite) for slot, body in node.graphs.items()}
        inputs, outputs = (tuple(map(rewrite, ports)) for ports in (own.inputs, own.outputs))
        return changed(node.replace(graphs=graphs), inputs=inputs, outputs=outputs)

    record = graph_record(graph)
    sources = {name: mapped(node) for name, node in record.sources.items()}
    record = replace(record, sources=sources, sink=record.sink and mapped(record.sink))
    return replace(graph, nodes=list(map(mapped, graph.nodes)), origin=record)


def ge_ties(node: Node) -> list[Tie]:
    """Return GE's reference sets. In a While, a value's start and its result are one set."""
    layout = OPERATORS[node.op].layout if node.op in OPERATORS else None
    is_loop = layout is LayoutFamily.LOOP and len(node.inputs) == len(node.outputs)
    if not is_loop and layout is not LayoutFamily.CALL:
        return []
    inputs = {at: [Slot(node, "inputs", at)] for at in range(len(node.inputs))}
    outputs = inputs if is_loop else {at: [] for at in range(len(node.outputs))}
    for at, tied in outputs.items():
        tied.append(Slot(node, "outputs", at))
    for slot, graph in node.graphs.items():
        for at, index in enumerate(parent_inputs(node, graph)):
            inputs.get(index, []).append(Slot(graph, "inputs", at))
        for at, index in enumerate(parent_outputs(graph) if slot != "cond" else ()):
            outputs.get(index, []).append(Slot(graph, "outputs", at))
    return [Tie(tied) for tied in (*inputs.values(), *(() if is_loop else outputs.values()))]
