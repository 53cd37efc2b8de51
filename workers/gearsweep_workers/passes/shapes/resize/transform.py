"""From a model that fixes its inputs' sizes to one whose constants hold for other sizes."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from gearsweep_workers.contract.errors import InvalidGear, Unsupported
from gearsweep_workers.ir.dtypes import DType, InputShapes, Shape, Type, shape_text
from gearsweep_workers.ir.graph import Graph, Model, Node
from gearsweep_workers.ir.tensors import Array, Tensor
from gearsweep_workers.ops import operators
from gearsweep_workers.passes.shapes.resize import positions, shape_arithmetic
from gearsweep_workers.passes.shapes.resize.counting import Counting
from gearsweep_workers.passes.shapes.resize.numbers import MOST_NUMBERS, Numbers
from gearsweep_workers.passes.shapes.resize.readings import STAYS, Readings, named
from gearsweep_workers.passes.shapes.resize.rules import ELEMENTWISE, KEEP_VALUES, RULES
from gearsweep_workers.passes.shapes.resize.sizes import UNKNOWN_SIZE, Size
from gearsweep_workers.passes.shapes.resize.tracer import MEND, Axes, SizeTracer
from gearsweep_workers.specialise.specialiser import Specialiser

_SIZE_ARGUMENTS = operators.family("ConstantOfShape Range")
_ONE_DATA_INPUT = operators.REDUCTIONS | operators.family(
    "CastLike Expand Pad Reshape Resize Slice Split Squeeze Tile TopK Trilu Unsqueeze Upsample"
)
_TO_A_SIZE = operators.family("AffineGrid CenterCropPad Col2Im MaxUnpool")
_NUMBER_ATTRIBUTES = {"Clip": ("min", "max"), "ConstantOfShape": ("value",), "Gemm": ("alpha",)}
_RUNS_UNCHANGED = "the model would also run at the new sizes with no constant rewritten"
_EITHER_WAY = named("is rewritten", STAYS)
_MOST_REDUCED = 8
_MAX_TABLE_ELEMENTS = 1 << 28


@dataclass(frozen=True)
class Resized:
    model: Model
    """The source with its constants rewritten, still to be specialised."""
    changes: list[str]
    """A line for each constant that was rewritten."""
    rewritten: Mapping[Node, Node]
    shapes: Mapping[str, tuple[int, ...]]
    """What the values' shapes must come out as, if the tracing was right."""
    decided: Sequence[str] = ()
    """A line for each doubt, with the reading that was taken and why."""

    def check(self, name: str, found: Shape | None, place: object) -> None:
        wanted = self.shapes.get(name)
        if wanted is not None and Type(shape=found).is_static and found != wanted:
            raise Unsupported(
                f"{place} gives {shape_text(found)}, where the sizes that were traced to it say "
                f"{shape_text(wanted)}: {MEND}"
            )


def resize(old: Specialiser, shapes: InputShapes, readings: Readings) -> Resized:
    """Rewrite the source of a specialiser that has run at the source's own sizes."""
    tracer, source = SizeTracer(old, readings), old.source
    if readings.take(_RUNS_UNCHANGED, _EITHER_WAY) == STAYS:
        readings.choose(_RUNS_UNCHANGED, _EITHER_WAY)
        return Resized(source, [], {}, {})
    for name in source.graph.inputs:
        tracer.axes[name] = list(_input_axes(tracer, name, shapes[name] or ()))
        tracer.from_data.add(name)
    nodes = list(_taken_nodes(tracer, source.graph))
    data = _read_as_data(nodes, source.graph.outputs)
    for node in nodes:
        _trace(tracer, node, data)
    _doubt_loose_ends(tracer)
    _decide(tracer)
    for edit in tracer.edits:
        edit()
    _rewrite_values(tracer, [node for node in nodes if not data.isdisjoint(node.outputs)])
    if tracer.rewritten and not readings.doubts and _runs_unchanged(tracer, shapes):
        readings.choose(_RUNS_UNCHANGED, _EITHER_WAY)
    constants = source.constants | tracer.constants
    model = replace(source, graph=_edited(source.graph, tracer.rewritten), constants=constants)
    traced = {
        name: tuple(size.now for size in axes)
        for name, axes in tracer.axes.items()
        if all(size.old != UNKNOWN_SIZE for size in axes)
    }
    return Resized(model, tracer.changes, tracer.rewritten, traced)


def _runs_unchanged(tracer: SizeTracer, shapes: InputShapes) -> bool:
    """The 8 in a Reshape to [8,-1] need not be the axis of 8 that it met in the export."""
    for node in tracer.rewritten:
        if node.op == "Reshape":
            target, axes = tracer.argument(node, "shape") or (), tracer.axes[node.outputs[0]]
            if sum(dim > 0 and size.moves for dim, size in zip(target, axes, strict=True)) > 1:
                return False  # It would run by chance, on an image of just as many cells.
        elif node.op != "Gather":
            return False
    try:
        Specialiser(tracer.source, tracer.old.memo).specialise(shapes)
    except (InvalidGear, Unsupported):
        return False
    return True


def _input_axes(tracer: SizeTracer, name: str, asked: Shape) -> Iterator[Size]:
    for axis, (old, new) in enumerate(zip(tracer.dims(name), asked, strict=False)):
        size = Size(old, new if isinstance(new, int) else old)
        size.root = size
        if old != UNKNOWN_SIZE and not isinstance(new, int):
            tracer.readings.doubt(
                f"axis {axis} of input {name!r} is left open, but constants may hold {old}"
            )
        elif size.moves and (old <= 1 or not new):
            tracer.readings.doubt(
                f"axis {axis} of input {name!r} goes from {old} to {new}, and an export at {old} "
                "does not show what follows it (if it is the batch, name it in `batch_axes`)"
            )
        yield size


def _taken_nodes(tracer: SizeTracer, graph: Graph) -> Iterator[Node]:
    """Yield the nodes that run, where an If that shapes decide stands for its branch."""
    for node in graph.nodes:
        condition = tracer.tensor(node.inputs[0]) if node.qualified_op == "If" else None
        if condition is None:
            yield node
            continue
        branch = node.graphs["then_branch" if condition.tolist()[0] else "else_branch"]
        yield Node("If", node.inputs, (), name=node.name)
        yield from _taken_nodes(tracer, branch)
        for inner, outer in zip(branch.outputs, node.outputs, strict=True):
            yield Node("Identity", (inner,), (outer,))


def _read_as_data(nodes: list[Node], outputs: tuple[str, ...]) -> set[str]:
    """Return the values that are more than a step towards some node's list of sizes."""
    data = set(outputs)
    for node in reversed(nodes):
        if node.op in ("Shape", "Size"):
            data.update(node.inputs)
        elif not data.isdisjoint(node.outputs) and node.op not in _SIZE_ARGUMENTS:
            data.update(node.inputs[:1] if node.op in _ONE_DATA_INPUT else node.reads())
    return data - {""}


def _trace(tracer: SizeTracer, node: Node, data: set[str]) -> None:
    reads = node.reads()
    if not node.outputs:
        condition = [size for size in tracer.elements.get(node.input(0), ()) if size]
        tracer.fix(node, condition, "would take its other branch")
        return
    for marked in tracer.from_data, tracer.from_shapes:
        values = reads[:1] if node.op == "CastLike" else reads
        if node.op not in ("Shape", "Size") and not marked.isdisjoint(values):
            marked.update(node.outputs)
    shape_arithmetic.follow(tracer, node)
    is_a_constant = tracer.old.resolve(node.outputs[0]) in tracer.source.constants
    if data.isdisjoint(node.outputs) or (is_a_constant and node.op == "Identity"):
        return
    axes = _by_rule(tracer, node)
    if axes is None:
        axes = _untraced(tracer, node)
    for name in filter(None, node.outputs):
        fits = [size.old for size in axes] == tracer.dims(name)
        tracer.axes.setdefault(name, axes if fits else tracer.unchanged(name))
    if node.qualified_op in KEEP_VALUES:
        lost = dict.fromkeys(size for name in reads for size in tracer.reduced.get(name, ()))
        if lost:
            tracer.reduced[node.outputs[0]] = list(lost)[-_MOST_REDUCED:]


def _by_rule(tracer: SizeTracer, node: Node) -> Axes | None:
    values = filter(None, (*node.inputs, *node.outputs))
    if node.qualified_op not in RULES or any(tracer.type(name).shape is None for name in values):
        return None
    try:
        return RULES[node.qualified_op](tracer, node)
    except operators.NotConstant:
        return None


def _untraced(tracer: SizeTracer, node: Node) -> Axes:
    """Doubt a node that has no rule. On the user's word it keeps its input's shape, or its own."""
    finding, reads = f"sizes cannot be traced through {node}", node.reads()
    given = [size for name in reads for size in tracer.axes.get(name, ())]
    given += [size for name in reads for size in tracer.elements.get(name, ()) if size]
    tracer.doubt_if_moved(given, finding)
    own = [size for name in filter(None, node.outputs) for size in tracer.unchanged(name)]
    for size in (
        own if tracer.from_data.isdisjoint(reads) or node.graphs or node.op in _TO_A_SIZE else ()
    ):
        tracer.doubt_if_alike(size, f"{finding}, which makes an axis")
    return tracer.axes.get(node.input(0), ())


def _decide(tracer: SizeTracer) -> None:
    """Settle sizes by the firmest evidence first: readers, then learned tables, then guesses."""
    tracer.solver.settle()
    learned = []
    for node, name, axes in tracer.tables:
        for at, size in enumerate(axes):
            factors = [atom for atom in size.atoms() if atom.is_inner and atom.new is None]
            if factors and (tensor := tracer.tensor(name)) and _is_irregular(tensor, at):
                learned.append((node, factors, name))
    for node, factors, name in learned:
        tracer.fix_by_weight(node, factors, name)
    for guess in tracer.guesses:
        tracer.solver.settle()
        guess()
    tracer.solver.settle()


def _is_irregular(tensor: Tensor, axis: int) -> bool:
    """Say whether a constant has fractions along an axis, as learned ones have and masks do not."""
    array = tensor.array()
    varies = (array != array.take([0], axis)).any()
    return bool(varies and array.dtype.kind == "f" and (array.clip(-1e4, 1e4) % 0.5).any())


def _rewrite_values(tracer: SizeTracer, nodes: Sequence[Node]) -> None:
    numbers, counting = Numbers(tracer, nodes), Counting(tracer)
    for node, name, axes in tracer.tables:
        if any(size.moves for size in axes):
            _regenerate(tracer, numbers, counting, (node, name, axes))
    for node in nodes:
        if not _read_numbers(tracer, numbers, node, counting.read_by(node)):
            counting.follow(node)  # Past a number that may be its size, it is in doubt already.


def _regenerate(
    tracer: SizeTracer, numbers: Numbers, counting: Counting, table: tuple[Node, str, Axes]
) -> None:
    node, name, axes = table
    tensor, shape = tracer.tensor(name), tuple(size.now for size in axes)
    was = f"{name!r} {shape_text(tracer.type(name).shape)}"
    if Tensor(0, shape, None).size > _MAX_TABLE_ELEMENTS:
        raise InvalidGear(f"{node} reads {was}, which would grow to {shape_text(shape)}")
    finding = f"{node} reads {was}, which has values for each position"
    array = tensor.array() if tensor and tensor.data is not None else None
    made, how = None if array is None else positions.regenerated(array, axes), "rebuilt as"
    if made is None and array is not None and (cuts := positions.shortened(array, axes)):
        made, how = cuts[tracer.readings.choose(finding, named(*cuts))], "cut to"
    if made is None or array is None or not tensor:
        raise Unsupported(f"{finding}, and no rule gives them for {shape_text(shape)}: {MEND}")
    if how == "rebuilt as" and _counts_positions(array, axes):
        counting.add_positions(name, [size for size in axes if size.found.root or size.moves])
    elif how == "rebuilt as":  # A fill, a mask or strides: a few numbers like any others.
        levels = np.unique(array)
        by_level = [size for size in axes if size.found.is_sum]
        few = Tensor.of(levels[:MOST_NUMBERS], tensor.dtype)
        if len(levels) == few.size and (read := numbers.read(node, name, few, by_level)):
            made = read.array()[np.searchsorted(levels, made)]
    places = [at for at, each in enumerate(node.inputs) if each == name]
    change = f"{was} was {how} {shape_text(shape)}"
    tracer.set_input(node, places, Tensor.of(made, tensor.dtype), change)


def _counts_positions(array: Array, axes: Axes) -> bool:
    """Say whether a rebuilt constant has a value for each position, and not for each level."""
    atoms = [atom.old for size in axes for atom in size.atoms() if atom.moves]
    return len(np.unique(array)) >= max(atoms)


def _read_numbers(tracer: SizeTracer, numbers: Numbers, node: Node, counted: Axes) -> bool:
    """Take a reading of each of a node's numbers, and say whether any may be a size."""
    is_doubted = False
    for name, tensor in _numbers_of(tracer, node):
        if (new := numbers.read(node, name, tensor, counted)) is None:
            continue
        is_doubted, change = True, f"{name!r} = {tensor.tolist()} became {new.tolist()}"
        if new.tolist() == tensor.tolist():
            continue
        if name in node.inputs:
            places = [at for at, each in enumerate(node.inputs) if each == name]
            tracer.set_input(node, places, new, change)
        else:
            tracer.set_attribute(node, name, new if name == "value" else new.tolist()[0], change)
    return is_doubted


def _numbers_of(tracer: SizeTracer, node: Node) -> Iterator[tuple[str, Tensor]]:
    for name in _NUMBER_ATTRIBUTES.get(node.op, ()):
        if (value := node.attrs.get(name)) is not None:
            yield name, value if isinstance(value, Tensor) else Tensor.of(value, DType.FLOAT)
    is_arithmetic = node.qualified_op in ELEMENTWISE or node.op in ("Concat", "Expand", "Tile")
    if not is_arithmetic or node.outputs[0] in tracer.elements or node.op in operators.UNARY:
        return  # The reader of a unary operator sees its result.
    latest = tracer.rewritten.get(node, node)
    for name in node.inputs[: 1 if node.op in _ONE_DATA_INPUT else None]:
        tensor = tracer.tensor(name)
        is_computed = name in tracer.elements or any(s.moves for s in tracer.axes.get(name, ()))
        if tensor and not is_computed and name in latest.inputs and tensor.size <= MOST_NUMBERS:
            yield name, tensor


def _doubt_loose_ends(tracer: SizeTracer) -> None:
    """Doubt what may have been made for one size, and has no reader to say so."""
    for node, name, axes in tracer.tables:
        is_looked_up = node.op.startswith("Gather") and name == node.inputs[0]
        if node.outputs[0] in tracer.from_data and not is_looked_up:
            for at, size in enumerate(axes):
                tracer.doubt_if_alike(size, f"{node} reads {name!r}, with axis {at}")
    for name in tracer.source.graph.outputs:
        if name not in tracer.from_data and name not in tracer.from_shapes:
            finding = f"output {name!r} is a constant, which may have been made for one size"
            tracer.doubt_if_moved(tracer.input_sizes, finding)
        for atom in (atom for size in tracer.axes.get(name, ()) for atom in size.atoms()):
            if doubt := tracer.pooled.get(atom):
                doubt()


def _edited(graph: Graph, rewritten: Mapping[Node, Node]) -> Graph:
    def edited(node: Node) -> Node:
        if not node.graphs:
            return rewritten.get(node, node)
        return node.replace(graphs={slot: _edited(g, rewritten) for slot, g in node.graphs.items()})

    return replace(graph, nodes=list(map(edited, graph.nodes)))
