"""The values that an input can take without overrunning a table that it indexes."""

from collections.abc import Iterator

from gearsweep_workers.ir.dtypes import FLOATS, Dim, Shape
from gearsweep_workers.ir.graph import Model, Node
from gearsweep_workers.ops.axes import ModelFacts, recurrent_labels, worked_axes
from gearsweep_workers.ops.operators import MERGES, MOVES, RECURRENT, family

_PASSES_FIRST_INPUT = MOVES | family("Abs Cast CastLike Clip")
_INDEXES_AN_AXIS = family("Gather GatherElements Scatter ScatterElements")
_EMBEDDING_TABLES = {0: 2, 1: 4, 8: 3}  # EmbedLayerNormalization's ids and their tables.


def index_ranges(model: Model) -> dict[str, tuple[int, int]]:
    """Return a range, with its end excluded, for each input that is used as an index."""
    consumers = model.consumers()
    ranges = {}
    for source in model.graph.inputs:
        pending, seen, found = [(source, 0)], {source}, []
        while pending:
            name, offset = pending.pop()
            for node in consumers.get(name, ()):
                for position in (at for at, each in enumerate(node.inputs) if each == name):
                    low, high = _accepted(model, node, position)
                    if isinstance(high, int):
                        found.append((max(low - offset, 0), high - offset))
                    for result, shift in _passed_on(model, node, position):
                        if result not in seen:
                            seen.add(result)
                            pending.append((result, offset + shift))
        if found:
            low = max(low for low, _ in found)
            ranges[source] = low, max(min(high for _, high in found), low + 1)
    return ranges


def _accepted(model: Model, node: Node, position: int) -> tuple[int, Dim]:
    """Return the range of an operator's index input. Other inputs have no end."""
    data: Shape = model.type(node.inputs[0]).shape or ()
    op = node.qualified_op
    if op == "OneHot" and position == 0 and node.inputs[1] in model.constants:
        return 0, int(model.constants[node.inputs[1]].tolist()[0])
    if op == "com.microsoft.EmbedLayerNormalization" and position in _EMBEDDING_TABLES:
        return 0, (model.type(node.input(_EMBEDDING_TABLES[position])).shape or (None,))[0]
    if not data:
        return 0, None
    if op in _INDEXES_AN_AXIS and position == 1:
        return 0, data[worked_axes(ModelFacts(model), node)[0]]
    if op == "com.microsoft.GatherBlockQuantized" and position == 1:
        return 0, data[node.attrs.get("gather_axis", 0)]
    if op in ("GatherND", "ScatterND") and position == 1:
        depth = (model.type(node.inputs[1]).shape or (None,))[-1]
        first = node.attrs.get("batch_dims", 0)
        sizes = data[first : first + depth] if isinstance(depth, int) else ()
        return 0, min((size for size in sizes if isinstance(size, int)), default=None)
    if op in ("NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss") and position == 1:
        return 0, data[1]
    if op == "RoiAlign" and position == 2:
        return 0, data[0]
    if op in RECURRENT and position == 4:
        steps = data[recurrent_labels(node).inputs[0].index("time")]
        return 1, steps + 1 if isinstance(steps, int) else None
    return 0, None


def _passed_on(model: Model, node: Node, position: int) -> Iterator[tuple[str, int]]:
    """Yield the values that hold an input's elements, and what has been added to each."""
    op = node.qualified_op
    if op in MERGES or (op in _PASSES_FIRST_INPUT and position == 0):
        yield from ((name, 0) for name in node.outputs)
    elif op in ("Loop", "Scan") and position < len(node.graphs["body"].inputs):
        yield node.graphs["body"].inputs[position], 0
    elif op == "Add" or (op == "Sub" and position == 0):
        other = model.constants.get(node.inputs[1 - position])
        if other and other.dtype not in FLOATS and other.size:
            values = other.array()  # An unsigned array cannot be negated.
            yield node.outputs[0], int(values.max()) if op == "Add" else -int(values.min())
