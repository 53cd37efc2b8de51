"""From a graph that is static at one batch size to one for another."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

from gearsweep_workers.contract.errors import InvalidGear, ModelError, Unsupported
from gearsweep_workers.ir.dtypes import Type, shape_text
from gearsweep_workers.ir.edits import renamed
from gearsweep_workers.ir.graph import Graph, Model, Node
from gearsweep_workers.ops.tables import table
from gearsweep_workers.passes.gear import Batching, Gear, OutputAxes
from gearsweep_workers.passes.shapes.rebatch import control_flow, rules
from gearsweep_workers.passes.shapes.rebatch.tracer import BatchPlace, BatchTracer, MixesSamples

RULES = table(rules.RULES, control_flow.RULES)


def _tracer(model: Model, inputs: Batching) -> BatchTracer:
    tracer = BatchTracer(model, inputs.source_size, inputs.size, RULES)
    tracer.places = {name: BatchPlace(axis) for name, axis in inputs.axes.items()}
    return tracer


def rebatch(model: Model, inputs: Batching, output_axes: OutputAxes) -> Gear:
    """Return a gear, still to be specialised, whose results are its samples' end to end."""
    source, tracer = model.graph, _tracer(model, inputs)
    for node in source.nodes:
        try:
            tracer.trace(node)
        except ModelError as error:
            error.at(next(filter(None, node.outputs), ""))
            raise
    for name in filter(tracer.is_apart, source.outputs):
        raise _cannot_join(tracer, name)
    batched = [name for name in source.outputs if name in tracer.places]
    results = {name: _as_output(tracer, name, output_axes.get(name)) for name in batched}
    types = model.types | tracer.copy_types
    types |= {name: _grown(tracer, model.type(name), at) for name, at in tracer.places.items()}

    # A result whose batch had to move gives up its name to the moved one.
    displaced = {name: tracer.fresh(name) for name, moved in results.items() if moved != name}
    nodes = renamed(Graph(tracer.nodes, (), ()), displaced, "").nodes
    for name, new_name in displaced.items():
        nodes.append(Node("Identity", (results[name],), (name,)))
        tracer.places[name] = tracer.places[results[name]]
        types[new_name] = types.pop(name)

    graph = replace(source, nodes=nodes)
    axes = {name: place.axis for name, place in tracer.places.items() if place.outer == 1}
    notes = list(_notes_on_copies(tracer))
    return Gear(tracer.as_model(graph, types), notes=notes, batching=replace(inputs, axes=axes))


class MixingFinder:
    """Says where the gears of one model first let their samples meet, as far as the rules go."""

    def __init__(self) -> None:
        self._known: dict[str, BatchPlace | None] = {}
        """Where the batch lay in each value of the last gear that kept its samples apart."""

    def first(self, model: Model, inputs: Batching, output_axes: OutputAxes) -> str | None:
        made = [name for node in model.graph.nodes for name in node.outputs]
        if all(self._fits(model, name, inputs.size) for name in made):
            return None  # Most models need one trace, and not one for each gear.
        tracer = _tracer(model, inputs)
        finding = _first_mixing(tracer, output_axes)
        self._known = {} if finding else {name: tracer.places.get(name) for name in made}
        return finding

    def _fits(self, model: Model, name: str, size: int) -> bool:
        """`x[:4]` keeps a batch of 3 whole, and not one of 6."""
        if (place := self._known.get(name)) is None:
            return name in self._known
        dims = (model.type(name).shape or ())[place.axis :][:1]
        return all(dim % (place.outer * size) == 0 for dim in dims if isinstance(dim, int))


def _first_mixing(tracer: BatchTracer, output_axes: OutputAxes) -> str | None:
    model = tracer.source
    for node in model.graph.nodes:
        # Past a node that was not followed, a rule may meet what it never expects. No gear
        # should fail for the sake of a remark.
        with suppress(ModelError, LookupError, ValueError, ArithmeticError):
            try:
                tracer.trace(node)
            except MixesSamples as error:
                return error.finding
        _carry_over(tracer, node)
    for name in model.graph.outputs:
        place, shape = tracer.places.get(name), model.type(name).shape
        if place and shape and not place.loose:
            is_one_sample = shape[0] == 1 and shape[place.axis] != tracer.size  # [1,3*24]
            if is_one_sample or output_axes.get(name, place.axis) != place.axis:
                return f"output {name!r} {shape_text(shape)} has all samples on axis {place.axis}"
    return None


def _carry_over(tracer: BatchTracer, node: Node) -> None:
    """Follow the batch past a node with no rule, if the result begins with the same dims."""
    if node.outputs and node.outputs[0] not in tracer.places:
        after = tracer.source.type(node.outputs[0]).shape or ()
        for name in tracer.places.keys() & node.inputs[:1]:
            leading = (tracer.source.type(name).shape or ())[: tracer.places[name].axis + 1]
            if leading and after[: len(leading)] == leading:
                tracer.places[node.outputs[0]] = tracer.places[name]


def _grown(tracer: BatchTracer, value: Type, place: BatchPlace) -> Type:
    """Return a type at the new batch size, which is all that is known of some operators."""
    if not value.is_static:
        return value._replace(shape=value.shape and (None,) * len(value.shape))
    return value._replace(shape=tuple(tracer.grown(value.dims, place.axis)))


def _notes_on_copies(tracer: BatchTracer) -> Iterator[str]:
    alike = defaultdict(list)
    for node in dict.fromkeys(tracer.copied):
        alike[node.qualified_op].append(node)
    for first, *others in alike.values():
        which = f"{first} and {len(others)} more like it are" if others else f"{first} is"
        yield f"{which} copied for each of the {tracer.size} samples"


def _cannot_join(tracer: BatchTracer, name: str) -> InvalidGear | Unsupported:
    if tracer.source.type(name).shape == ():
        return InvalidGear(
            f"output {name!r} [] has no batch axis, so the model only holds for a batch of 1"
        ).at(name)
    # The first copied node of unknown size is where the trouble starts, such as a NonZero.
    for node in tracer.copied:
        if not all(tracer.source.type(value).is_static for value in node.outputs if value):
            return tracer.depends_on_data(node)
    return tracer.depends_on_data(tracer.source.producers()[name])


def _as_output(tracer: BatchTracer, name: str, wanted: object) -> str:
    """Move a loosely placed batch to where a user would look for it."""
    place = tracer.places[name]
    if name in tracer.source.graph.inputs or tracer.source.type(name).shape is None:
        return name
    axis, shape = place.axis, tracer.shape(name)
    if isinstance(wanted, int) and -len(shape) <= wanted < len(shape):
        axis = wanted % len(shape)
    elif place.axis_dropped and 1 not in shape:
        raise InvalidGear(
            f"output {name!r} {shape_text(shape)} has no batch axis, so the model only holds for "
            "a batch of 1, unless `batch_axes` names an axis along which to join its samples"
        ).at(name)
    elif place.loose and (shape[0] == 1 or shape[axis] != 1):
        axis = shape.index(1) if 1 in shape else 0
    if (axis, 1) == place[:2]:
        return name
    if not place.loose:
        raise InvalidGear(
            f"output {name!r} {shape_text(shape)} has its samples "
            + (f"on axis {place.axis}, not {axis}" if place.outer == 1 else "interleaved")
            + f", so the model only holds for a batch of {tracer.source_size}"
        ).at(name)
    return tracer.moved(name, BatchPlace(axis))
