"""From a model that fixes its inputs' sizes to one whose constants hold for other sizes."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from gearsweep_workers.contract.errors import InvalidGear, Unsupported
from gearsweep_workers.ir.dtypes import InputShapes, Shape, Type, shape_text
from gearsweep_workers.ir.graph import Graph, Model, Node
from gearsweep_workers.ir.tensors import Tensor
from gearsweep_workers.ops import operators
from gearsweep_workers.passes.shapes.resize import shape_arithmetic
from gearsweep_workers.passes.shapes.resize.readings import STAYS, Readings, named
from gearsweep_workers.passes.shapes.resize.rules import KEEP_VALUES, RULES
from gearsweep_workers.passes.shapes.resize.sizes import UNKNOWN_SIZE, Size
from gearsweep_workers.passes.shapes.resize.tracer import MEND, Axes, SizeTracer
from gearsweep_workers.passes.shapes.resize.values import rewrite_values
from gearsweep_workers.specialise.dead_branches import taken_branch
from gearsweep_workers.specialise.specialiser import Specialiser

_SIZE_ARGUMENTS = operators.family("ConstantOfShape Range")
_ONE_DATA_INPUT = operators.REDUCTIONS | operators.family(
    "CastLike Expand Pad Reshape Resize Slice Split Squeeze Tile TopK Trilu Unsqueeze Upsample"
)
_TO_A_SIZE = operators.family("AffineGrid CenterCropPad Col2Im MaxUnpool")
_EITHER_WAY = named("follows the size", STAYS)
_MOST_REDUCED = 8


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
    rewrite_values(tracer, [node for node in nodes if not data.isdisjoint(node.outputs)])
    traced = {
        name: tuple(size.now for size in axes)
        for name, axes in tracer.axes.items()
        if all(size.old != UNKNOWN_SIZE for size in axes)
    }
    rewritten = tracer.rewritten
    for finding, alike in _alike_rewrites(tracer).items():
        without = {old: new for old, new in rewritten.items() if old not in alike}
        stays = readings.take(finding, _EITHER_WAY) == STAYS
        if stays or (_may_stay(tracer, alike) and _runs(tracer, without, shapes)):
            readings.choose(finding, _EITHER_WAY)
        if stays:
            rewritten, traced = without, {}
    changes = [f"{node}: {change}" for node, change in tracer.changes if node in rewritten]
    return Resized(_model(tracer, rewritten), changes, rewritten, traced)


def _alike_rewrites(tracer: SizeTracer) -> dict[str, list[Node]]:
    """Group the nodes that might run without their rewriting, by a finding for each group."""
    groups = defaultdict(list)
    for node in tracer.rewritten:
        if node.op == "Reshape" and -1 in (target := tracer.argument(node, "shape") or ()):
            groups[f"a Reshape to {target}"].append(node)
        elif node.op == "Gather" and (count := math.prod(tracer.dims(node.inputs[1]))) > 1:
            groups[f"a Gather of {count} positions"].append(node)
    return {f"{kind} also runs unchanged, as {same[0]} does": same for kind, same in groups.items()}


def _may_stay(tracer: SizeTracer, alike: Sequence[Node]) -> bool:
    """A Reshape to [8,-1] may cut 8 strips, whatever the height that was 8 in the export. Any
    other would scramble the data, and run only because a later one is rewritten."""
    if (node := alike[0]).op != "Reshape":
        return True
    target = tracer.argument(node, "shape") or []
    pairs = enumerate(zip(target, tracer.axes[node.outputs[0]], strict=True))
    moved = [at for at, (dim, size) in pairs if dim > 0 and size.moves]
    cuts_strips = moved == [len(target) - 2] and target[-1] == -1
    return cuts_strips or (len(moved) == 1 and len(alike) == len(tracer.rewritten))


def _runs(tracer: SizeTracer, rewritten: Mapping[Node, Node], shapes: InputShapes) -> bool:
    try:
        Specialiser(_model(tracer, rewritten), tracer.old.memo).specialise(shapes)
    except (InvalidGear, Unsupported):
        return False
    return True


def _model(tracer: SizeTracer, rewritten: Mapping[Node, Node]) -> Model:
    source, constants = tracer.source, tracer.source.constants | tracer.constants
    return replace(source, graph=_edited(source.graph, rewritten), constants=constants)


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
        if (branch := taken_branch(tracer.old, node)) is None:
            yield node
            continue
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
