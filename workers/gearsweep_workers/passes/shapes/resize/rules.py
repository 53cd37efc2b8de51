"""What each operator does to sizes."""

from collections.abc import Hashable

from gearsweep_workers.ir.graph import Node
from gearsweep_workers.ir.tensors import Tensor
from gearsweep_workers.ops import axes as stated
from gearsweep_workers.ops import operators
from gearsweep_workers.ops.axes import worked_axes
from gearsweep_workers.ops.operators import ELEMENTWISE, MOVES, POOLS, RECURRENT, REDUCTIONS
from gearsweep_workers.ops.tables import table
from gearsweep_workers.passes.shapes.resize import cuts, images, pads, reshapes
from gearsweep_workers.passes.shapes.resize.readings import STAYS, counts
from gearsweep_workers.passes.shapes.resize.sizes import Size
from gearsweep_workers.passes.shapes.resize.tracer import Axes, SizeRule, SizeTracer

KEEP_VALUES = ELEMENTWISE | MOVES | {"CastLike"}
"""A sum or a ranking is still one after these."""


def _elementwise(tracer: SizeTracer, node: Node) -> Axes:
    return tracer.broadcast(node, [tracer.read(node, at) for at in range(len(node.inputs))])


def _same(tracer: SizeTracer, node: Node) -> Axes:
    return tracer.read(node)


def _per_channel(tracer: SizeTracer, node: Node) -> Axes:
    axes = tracer.read(node)
    tracer.fix_parameters(node, axes[1:2], node.inputs[1:])
    return axes


def _layer_norm(tracer: SizeTracer, node: Node) -> Axes:
    axes, rank = tracer.read(node), len(tracer.dims(node.inputs[1]))
    tracer.fix_parameters(node, axes[len(axes) - rank :], node.inputs[1:])
    return axes


def _quantise(tracer: SizeTracer, node: Node) -> Axes:
    axes = tracer.read(node)
    scaled = [axes[axis] for axis in worked_axes(tracer, node)]
    if node.attrs.get("block_size"):  # The scales then have all of the data's axes.
        scaled = list(axes)
    if scaled:
        tracer.fix_parameters(node, scaled, node.inputs[1:])
    return axes


def _trilu(tracer: SizeTracer, node: Node) -> Axes:
    axes, diagonal = tracer.read(node), tracer.number(node, "k")
    finding = f"{node} cuts at diagonal {diagonal}, which may be a share of the size"

    def edit() -> None:
        size = axes[-1 if diagonal > 0 else -2]
        new = tracer.readings.choose(finding, counts(abs(diagonal), size.old, size.now))
        if new != abs(diagonal):
            moved = Tensor.of(new if diagonal > 0 else -new, tracer.type(node.inputs[1]).dtype)
            tracer.set_input(
                node, [1], moved, f"its diagonal {diagonal} became {moved.tolist()[0]}"
            )

    if abs(diagonal) > 1 and not tracer.live(node, "k"):
        tracer.edits.append(edit)
    return axes


def _cumulative(tracer: SizeTracer, node: Node) -> Axes:
    axes = tracer.read(node)
    tracer.reduced[node.outputs[0]] = [axes[axis] for axis in worked_axes(tracer, node)]
    return axes


def _transpose(tracer: SizeTracer, node: Node) -> Axes:
    axes = tracer.read(node)
    return [axes[axis] for axis in stated.permutation(node, len(axes))]


def _reduce(tracer: SizeTracer, node: Node) -> Axes:
    axes = tracer.read(node)
    lost = [axis % len(axes) for axis in worked_axes(tracer, node) if axes]
    earlier = tracer.reduced.get(node.inputs[0], ())
    is_continued = not set(earlier) & set(axes)
    tracer.reduced[node.outputs[0]] = [*(earlier if is_continued else ()), *(axes[a] for a in lost)]
    if node.attrs.get("keepdims", 1):
        return [Size.fixed(1) if at in lost else size for at, size in enumerate(axes)]
    return [size for at, size in enumerate(axes) if at not in lost]


def _top_k(tracer: SizeTracer, node: Node) -> Axes:
    axes, [axis] = list(tracer.read(node)), worked_axes(tracer, node)
    size, count = axes[axis], tracer.dims(node.outputs[0])[axis]
    axes[axis] = taken = tracer.live(node, "K").get(0) or Size.free(count)
    finding = f"{node} takes {count} of {size.old}, which may be a share"

    def values() -> dict[str, int]:
        found = counts(count, size.old, size.now) if size.moves else {}
        if count == size.old:  # A sort.
            found = {"is the whole axis": size.now, STAYS: count}
        return {reading: min(max(each, 1), size.now) for reading, each in found.items()}

    if not tracer.input_named(node, "K"):  # It is an attribute before opset 10.
        tracer.doubt_if_moved([size] * (count > 1), finding, count=count)
        axes[axis] = Size.fixed(count)
    elif not tracer.live(node, "K"):
        tracer.guess(taken, finding, values)
        tracer.set_argument(node, "K", lambda _: [taken.now])
    tracer.reduced[node.outputs[1]] = [size]
    return axes


def _product(tracer: SizeTracer, node: Node) -> Axes:
    labels, [result] = stated.product_labels(tracer, node)
    weights = {node.inputs[at] for at in labels} - tracer.from_data - tracer.from_shapes
    has_data = not tracer.from_data.isdisjoint(node.inputs)
    sizes: dict[Hashable, list[Axes]] = {}
    for position, own in labels.items():
        for label, size in zip(own, tracer.read(node, position), strict=True):
            sizes.setdefault(label, []).append([size])
    joined = {label: tracer.broadcast(node, each)[0] for label, each in sizes.items()}
    for position, own in labels.items():
        if (name := node.inputs[position]) in weights and has_data:
            pairs = zip(own, tracer.dims(name), strict=True)
            met = [joined[label] for label, dim in pairs if dim > 1]
            if tracer.is_a_fill(name):
                tracer.give_up(node, met, f"has a value of {name!r} for each position")
            else:
                tracer.fix_by_weight(node, met, name)
    summed = tuple(size for label, size in joined.items() if label not in result)
    tracer.reduced[node.outputs[0]] = summed
    axes = [joined[label] for label in result]
    return tracer.broadcast(node, [axes, tracer.read(node, 2)]) if node.op == "Gemm" else axes


def _recurrent(tracer: SizeTracer, node: Node) -> Axes:
    inputs, outputs = stated.recurrent_labels(node)
    data, (directions, *_, hidden) = tracer.read(node), tracer.unchanged(node.inputs[2])
    sizes = dict(zip(inputs[0], data, strict=True)) | {"directions": directions, "hidden": hidden}
    steps, state = ([sizes[label] for label in labels] for labels in outputs[:2])
    tracer.fix_parameters(node, [sizes["features"]], node.inputs[1:4])
    if (lengths := node.input(4)) and lengths not in tracer.from_data | tracer.from_shapes:
        tracer.doubt_if_moved(data[:2], f"{node} has the fixed lengths {lengths!r}")
    for position in (at for at in (5, 6) if node.input(at)):
        tracer.broadcast(node, [state, tracer.read(node, position)])
    tracer.axes.update(dict.fromkeys(filter(None, node.outputs[1:]), state))
    return steps


def _attention(tracer: SizeTracer, node: Node) -> Axes:
    """Tokens are the last axis but one, whether or not heads have an axis of their own."""
    queries, keys, values = (tracer.read(node, at) for at in range(3))
    tracer.equate(node, keys[-2], values[-2])
    tracer.fix(node, (size for axes in (queries, keys, values) for size in (*axes[1:-2], axes[-1])))
    tracer.broadcast(node, [queries[:1], keys[:1], values[:1]])
    if any(node.inputs[4:]) or any(node.outputs[1:]):
        tracer.doubt_if_moved([queries[-2], keys[-2]], f"{node} has a cache, or more outputs")
    elif mask := tracer.read(node, 3):
        tracer.fix(node, mask[:-2])
        for size, tokens in zip(reversed(mask), (keys[-2], queries[-2]), strict=False):
            if size.old == tokens.old:
                tracer.equate(node, tokens, size)
            else:
                tracer.fix(node, [size, *[tokens] * (size.old > 1)])
    return [*queries[:-1], tracer.unchanged(node.outputs[0])[-1]]


def _one_hot(tracer: SizeTracer, node: Node) -> Axes:
    axes, depth = list(tracer.read(node)), tracer.live(node, "depth").get(0)
    axis = node.attrs.get("axis", -1) % (len(axes) + 1)
    axes.insert(axis, depth or tracer.unchanged(node.outputs[0])[axis])
    if not depth:
        tracer.doubt_if_alike(axes[axis], f"{node} has a depth")
        ranked = tracer.reduced.get(node.inputs[0], ())
        tracer.doubt_if_moved(ranked, f"{node} has a fixed depth, for positions that change")
    return axes


def _signal(tracer: SizeTracer, node: Node) -> Axes:
    """STFT, whose frames follow the signal's length."""
    batch, length, *_ = tracer.read(node)
    _, frames, *rest = tracer.unchanged(node.outputs[0])
    step = tracer.number(node, "frame_step")
    width = tracer.number(node, "frame_length") or tracer.dims(node.input(2))[0]
    tracer.slid_over[length.found] = width
    frames = tracer.derived(node, frames.old, [length], lambda: (length.now - width) // step + 1)
    return [batch, frames, *rest]


def _selection(tracer: SizeTracer, node: Node) -> Axes:
    """Operators that find positions in the data, however many there are."""
    operands = [tracer.read(node, at) for at in range(min(len(node.inputs), 2))]
    if node.op == "NonMaxSuppression":
        tracer.equate(node, operands[0][1], operands[1][2])
    tracer.reduced[node.outputs[0]] = operands[0]
    return tracer.unchanged(node.outputs[0])


def _own_shape(tracer: SizeTracer, node: Node) -> Axes:
    return tracer.unchanged(node.outputs[0])


RULES: dict[str, SizeRule] = dict.fromkeys(stated.keeping_shape(), _same) | table(
    ("Attention", _attention),
    ("Concat", cuts.concat),
    ("ConstantOfShape", reshapes.fill),
    ("CumProd CumSum", _cumulative),
    ("Expand", reshapes.expand),
    ("Gather", cuts.gather),
    ("GridSample", images.grid_sample),
    ("OneHot", _one_hot),
    ("Pad", pads.pad),
    ("Range", reshapes.range_),
    ("Slice", cuts.slice_),
    ("Split", cuts.split),
    ("Squeeze", reshapes.squeeze),
    ("STFT", _signal),
    ("Tile", reshapes.tile),
    ("TopK", _top_k),
    ("Transpose", _transpose),
    ("Trilu", _trilu),
    ("Unsqueeze", reshapes.unsqueeze),
    (("ArgMax", "ArgMin", *REDUCTIONS), _reduce),
    (operators.CHANNEL_NORMS, _per_channel),
    ("CastLike DynamicQuantizeLinear LRN", _same),
    ("DepthToSpace SpaceToDepth", images.blocks),
    (operators.QUANTISERS, _quantise),
    ("Flatten Reshape", reshapes.reshape),
    ("GatherElements Scatter ScatterElements", cuts.elements),
    ("GatherND ScatterND", cuts.by_coordinates),
    (operators.GLOBAL_POOLS, images.global_pool),
    (operators.LAYER_NORMS, _layer_norm),
    (stated.PRODUCTS, _product),
    ("NonMaxSuppression NonZero", _selection),
    ("Resize Upsample", images.resize),
    ("RoiAlign Shape Size", _own_shape),
    ((*operators.CONVOLUTIONS, *POOLS), images.window),
    (ELEMENTWISE, _elementwise),
    (RECURRENT, _recurrent),
)
