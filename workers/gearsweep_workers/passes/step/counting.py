"""Running the part of a decoder that follows from its past's length alone."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from gearsweep_workers.contract.errors import InvalidGear, Unsupported
from gearsweep_workers.ir.dtypes import DType, Type
from gearsweep_workers.ir.edits import live_nodes, recast
from gearsweep_workers.ir.graph import Graph, Model, Node
from gearsweep_workers.ir.tensors import Array
from gearsweep_workers.onnx.write import OnnxWriter
from gearsweep_workers.ops.builder import Builder
from gearsweep_workers.passes.gear import Step
from gearsweep_workers.passes.step.views import MEASURES, Views
from gearsweep_workers.specialise.inference import node_key


@contextmanager
def by_length(
    views: Views, names: Sequence[str], step: Step
) -> Iterator[Callable[[int], dict[str, Array]]]:
    """Yield a function from a past's length to these values. Like values are one array."""
    from gearsweep_workers.runtimes.ort import CannotRun, Session  # Loads ONNX Runtime.

    model, length, outputs = _from_length(views, names, step.context - step.chunk)

    def at(past: int) -> dict[str, Array]:
        feeds = {length: np.array(past, np.int64), **views.decoder.counters(1, past, step.chunk)}
        try:
            values = session.run(feeds)
        except CannotRun as error:
            raise past_the_positions(step.context, error) from None
        return {name: values[output] for name, output in outputs.items()}

    with TemporaryDirectory() as folder:
        try:
            session = Session(OnnxWriter(Path(folder)).write(model, "counting"))
        except CannotRun as error:
            raise Unsupported(f"the model's masks and positions cannot be run: {error}") from None
        yield at


def past_the_positions(context: int, cause: object) -> InvalidGear:
    return InvalidGear(
        f"a context of {context} is past the model's positions ({cause}): use a smaller one"
    )


def one_token_only(step: Step, cause: object) -> Unsupported:
    return Unsupported(
        f"the export takes one token only ({cause}), and not a chunk of {step.chunk}: use --chunk 1"
    )


def _from_length(
    views: Views, names: Sequence[str], slots: int
) -> tuple[Model, str, dict[str, str]]:
    """Return a model from the past's length to the values, that input, and each value's output."""
    source, builder = views.model, Builder(views.model)
    length = builder.fresh("length")
    cache = views.decoder.caches[0]
    apart = views.other.type(cache.past).dims[cache.axis] - slots
    first: dict[Hashable, str] = {}
    alike: dict[Hashable, Node] = {}
    same: dict[str, str] = {}
    # A subgraph reads values by their own names, so none may be dropped.
    has_bodies = any(n.graphs and n.outputs[0] not in views.data for n in source.graph.nodes)
    for name, tensor in source.constants.items():
        same[name] = first.setdefault((tensor.type, tensor.data), name)
        builder.add_constant(name, tensor)
    for node in source.graph.nodes:
        if node.outputs[0] in views.data:
            continue
        inputs = tuple(same.get(name, name) for name in node.inputs)
        is_measure = node.op in MEASURES and inputs[0] in views.data
        sizes = (views.full.shape(inputs[0]), views.other.shape(inputs[0])) if is_measure else None
        key = node if node.graphs else node_key(node, sizes or inputs)
        if (earlier := alike.setdefault(key, node)) is not node and not has_bodies:
            same.update(zip(node.outputs, earlier.outputs, strict=True))
        elif is_measure:
            full, other = (view.array(node.outputs[0]) for view in (views.full, views.other))
            slope = (other - full) * apart
            grown = builder.op("Mul", length, builder.constant(slope))
            builder.add(recast(node, "Add", (grown, builder.constant(full - slope * slots))))
        else:
            builder.add(node.replace(inputs))
    same = {name: same.get(name, name) for name in names}
    copies = {name: builder.op("Identity", name) for name in dict.fromkeys(same.values())}
    outputs = tuple(copies.values())
    counters = views.decoder.counters(1, 0, 1)
    types = {name: tensor.type for name, tensor in builder.constants.items()}
    types |= {n: Type(source.type(n).dtype, (None,) * x.ndim) for n, x in counters.items()}
    types |= {copy: Type(views.full.type(name).dtype) for name, copy in copies.items()}
    types[length] = Type(DType.INT64, ())
    nodes = live_nodes(builder.nodes, outputs, lambda node: False)
    model = builder.as_model(Graph(nodes, (length, *counters), outputs), types)
    return model, length, {name: copies[each] for name, each in same.items()}
