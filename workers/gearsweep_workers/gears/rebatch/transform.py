"""From a graph that is static at one batch size to one for another."""

from __future__ import annotations

from collections.abc import Mapping

from gearsweep_workers.dtypes import shape_text
from gearsweep_workers.errors import InvalidGear
from gearsweep_workers.gears.gear import Batching
from gearsweep_workers.gears.rebatch import control_flow, rules
from gearsweep_workers.gears.rebatch.tracer import Place, Tracer
from gearsweep_workers.graph import Graph, Model, Node
from gearsweep_workers.graph_edits import renamed

_RULES = rules.RULES | control_flow.RULES


def rebatch(
    model: Model, inputs: Batching, output_axes: Mapping[str, object]
) -> tuple[Model, Batching]:
    """Return a model, still to be specialised, whose results are its samples' end to end."""
    source = model.graph
    tracer = Tracer(model, inputs.source_size, inputs.size, _RULES)
    tracer.places = {name: Place(axis) for name, axis in inputs.axes.items()}
    for node in source.nodes:
        tracer.trace(node)
    batched = [name for name in source.outputs if name in tracer.places]
    results = {name: _as_output(tracer, name, output_axes.get(name)) for name in batched}

    # A result whose batch had to move gives up its name to the moved one.
    displaced = {name: tracer.fresh(name) for name, moved in results.items() if moved != name}
    nodes = renamed(Graph(tracer.nodes, (), ()), displaced, "").nodes
    for name in displaced:
        nodes.append(Node("Identity", (results[name],), (name,)))
        tracer.places[name] = tracer.places[results[name]]

    graph = Graph(nodes, source.inputs, source.outputs, source.name, source.origin)
    types = {n: t for n, t in model.types.items() if n not in tracer.places or n in source.inputs}
    axes = {name: place.axis for name, place in tracer.places.items() if place.outer == 1}
    return (
        Model(graph, types, tracer.constants, model.opsets, model.functions, model.origin),
        Batching(inputs.source_size, inputs.size, axes),
    )


def _as_output(tracer: Tracer, name: str, wanted: object) -> str:
    """Move a loosely placed batch to where a user would look for it."""
    place = tracer.places[name]
    if name in tracer.source.graph.inputs:
        return name
    axis, shape = place.axis, tracer.shape(name)
    if isinstance(wanted, int) and -len(shape) <= wanted < len(shape):
        axis = wanted % len(shape)
    elif place.stowed and 1 not in shape:
        raise InvalidGear(
            f"output {name!r} {shape_text(shape)} has no batch axis, so the model only holds for "
            "a batch of 1, unless `batch_axes` names an axis along which to join its samples"
        )
    elif place.loose and (shape[0] == 1 or shape[axis] != 1):
        axis = shape.index(1) if 1 in shape else 0
    if (axis, 1) == place[:2]:
        return name
    if not place.loose:
        raise InvalidGear(
            f"output {name!r} {shape_text(shape)} has its samples "
            + (f"on axis {place.axis}, not {axis}" if place.outer == 1 else "interleaved")
            + f", so the model only holds for a batch of {tracer.source_size}"
        )
    return tracer.moved(name, Place(axis))
