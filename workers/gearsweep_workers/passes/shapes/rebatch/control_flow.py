"""Batch rules of If, Loop and Scan, for samples that all take the same way through them."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from gearsweep_workers.ir.edits import defined_names
from gearsweep_workers.ir.graph import Graph, Node
from gearsweep_workers.ops.loops import LoopPorts
from gearsweep_workers.passes.shapes.rebatch.axes import all_but
from gearsweep_workers.passes.shapes.rebatch.rules import on_a_free_axis
from gearsweep_workers.passes.shapes.rebatch.tracer import (
    BatchPlace,
    BatchRule,
    BatchTracer,
    NoRule,
)

Places = Sequence[BatchPlace | None]


def _set(tracer: BatchTracer, names: Sequence[str], places: Places) -> None:
    tracer.places.update((n, p) for n, p in zip(names, places, strict=False) if n and p)


def _firmest(places: Iterable[BatchPlace | None]) -> BatchPlace | None:
    return min(filter(None, places), key=lambda place: place.loose, default=None)


def _conformed(
    tracer: BatchTracer, names: Sequence[str], places: Places, node: Node
) -> tuple[str, ...]:
    return tuple(
        tracer.conformed(name, place, tracer.size_along(name, place.axis), node) if place else name
        for name, place in zip(names, places, strict=True)
    )


def _traced(tracer: BatchTracer, body: Graph, inputs: Places) -> Graph:
    tracer.forget(defined_names(body))
    _set(tracer, body.inputs, inputs)
    with tracer.subgraph() as nodes:
        for node in body.nodes:
            tracer.trace(node)
    if any(map(tracer.is_apart, body.outputs)):
        raise NoRule
    return replace(body, nodes=nodes)


def _conform_outputs(tracer: BatchTracer, body: Graph, places: Places, node: Node) -> None:
    with tracer.subgraph() as nodes:
        body.outputs = _conformed(tracer, body.outputs, places, node)
    body.nodes += nodes


def _if(tracer: BatchTracer, node: Node) -> None:
    if node.inputs[0] in tracer.places:
        raise NoRule if tracer.source_size == 1 else tracer.mixes_samples(node)
    branches = {slot: _traced(tracer, body, ()) for slot, body in node.graphs.items()}
    results = zip(*(body.outputs for body in branches.values()), strict=True)
    places = [_firmest(map(tracer.places.get, names)) for names in results]
    for body in branches.values():
        _conform_outputs(tracer, body, places, node)
    _set(tracer, node.outputs, places)
    tracer.add(node.replace(graphs=branches))


def _settled(
    tracer: BatchTracer, node: Node, ports: LoopPorts, inputs: list[BatchPlace | None]
) -> Graph:
    """Trace a body until every carried value that gains a batch in it has one from the start."""
    carried, results = ports.carried_in, ports.carried_out
    names = node.graphs["body"].inputs[carried]
    tracer.carried |= dict.fromkeys(names)
    while True:
        body = _traced(tracer, node.graphs["body"], inputs)
        places = list(map(tracer.places.get, body.outputs))
        wishes = zip(inputs[carried], places[results], map(tracer.carried.get, names), strict=True)
        joined = list(map(_firmest, wishes))
        if joined == inputs[carried]:
            places[results] = joined
            _conform_outputs(tracer, body, places, node)
            return body
        inputs[carried] = joined


def _shifted(place: BatchPlace | None, axis: int, by: int) -> BatchPlace | None:
    """Follow the batch when an axis is inserted (1) or removed (-1)."""
    return place and place._replace(axis=place.axis + by * (place.axis >= axis))


def _loop(tracer: BatchTracer, node: Node) -> None:
    ports = LoopPorts(node, tracer.opset)
    if ports.is_batched:
        raise NoRule
    fed, inputs = list(ports.fed), list(map(tracer.places.get, ports.fed))
    for at, axis in enumerate(ports.scanned_axes, ports.scanned.start):
        labels = all_but(tracer, node.replace((fed[at],)), [axis]).inputs[0]
        if (place := inputs[at]) and labels[place.axis] is None:
            fed[at] = on_a_free_axis(tracer, fed[at], labels, node)
        inputs[at] = _shifted(tracer.places.get(fed[at]), axis % len(labels), -1)
    body = _settled(tracer, node, ports, inputs)
    if node.op == "Loop" and (any(inputs[:2]) or body.outputs[0] in tracer.places):
        raise tracer.mixes_samples(node)
    outputs = inputs[ports.carried_in]
    fed[ports.carried_in] = _conformed(tracer, fed[ports.carried_in], outputs, node)
    for name, axis in zip(body.outputs[ports.items], ports.stacked_axes, strict=True):
        counted = axis + len(tracer.shape(name)) + 1 if axis < 0 else axis
        outputs.append(_shifted(tracer.places.get(name), counted, 1))
    _set(tracer, node.outputs, outputs)
    tracer.add(node.replace(tuple(fed), graphs={"body": body}))


RULES: dict[str, BatchRule] = {"If": _if, "Loop": _loop, "Scan": _loop}
