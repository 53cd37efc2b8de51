"""What each operator does to sizes."""

from collections.abc import Hashable, Sequence

from gearsweep_workers.ir.graph import Node
from gearsweep_workers.ir.tensors import Tensor
from gearsweep_workers.ops import einsum
from gearsweep_workers.ops.operators import POOLS, RECURRENT, REDUCTIONS, RESHAPES, family
from gearsweep_workers.ops.tables import table
from gearsweep_workers.passes.shapes.rebatch import axes as batch_axes
from gearsweep_workers.passes.shapes.rebatch.other_domains import RUNTIME_AXES
from gearsweep_workers.passes.shapes.resize import cuts, images, pads, reshapes
from gearsweep_workers.passes.shapes.resize.readings import STAYS, counts
from gearsweep_workers.passes.shapes.resize.sizes import Size
from gearsweep_workers.passes.shapes.resize.tracer import Axes, SizeRule, SizeTracer

ELEMENTWISE = frozenset(
    op for op, rule in (batch_axes.AXES | RUNTIME_AXES).items() if rule is batch_axes.elementwise
) | {"Clip"}
KEEP_VALUES = ELEMENTWISE | RESHAPES | family("CastLike Expand Gather Slice Tile Transpose")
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
    if tracer.dims(node.inputs[1]) not in ([], [1]):
        tracer.fix_parameters(node, [axes[node.attrs.get("axis", 1)]], node.inputs[1:])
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
    summed = tuple(axes[axis] for axis in tracer.argument(node, "axis") or ())
    tracer.reduced[node.outputs[0]] = summed
    return axes


def _transpose(tracer: SizeTracer, node: Node) -> Axes:
    axes = tracer.read(node)
    return [axes[axis] for axis in node.attrs.get("perm", range(len(axes))[::-1])]


def _reduce(tracer: SizeTracer, node: Node) -> Axes:
    axes = tracer.read(node)
    if node.op.startswith("Arg"):
        listed = [node.attrs.get("axis", 0)]
    else:
        everything = [] if node.attrs.get("noop_with_empty_axes") else list(range(len(axes)))
        listed = tracer.argument(node, "axes") or everything
    lost = [axis % len(axes) for axis in listed if axes]
    earlier = tracer.reduced.get(node.inputs[0], ())
    is_continued = not set(earlier) & set(axes)
    tracer.reduced[node.outputs[0]] = [*(earlier if is_continued else ()), *(axes[a] for a in lost)]
    if node.attrs.get("keepdims", 1):
        return [Size.fixed(1) if at in lost else size for at, size in enumerate(axes)]
    return [size for at, size in enumerate(axes) if at not in lost]


def _top_k(tracer: SizeTracer, node: Node) -> Axes:
    axes, axis = list(tracer.read(node)), node.attrs.get("axis", -1)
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


def _contracted(
    tracer: SizeTracer,
    node: Node,
    labels: dict[int, Sequence[Hashable]],
    result: Sequence[Hashable],
) -> Axes:
    """Relate the axes of a product, given Einsum's labels for the inputs at some positions."""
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
    return [joined[label] for label in result]


def _matmul(tracer: SizeTracer, node: Node) -> Axes:
    second = 3 if node.op == "QLinearMatMul" else 1
    left, right = (len(tracer.dims(node.inputs[at])) for at in (0, second))
    rows, columns = ["rows"] * (left > 1), ["columns"] * (right > 1)
    labels: dict[int, Sequence[Hashable]] = {
        0: [*range(2 - left, 0), *rows, "inner"],
        second: [*range(2 - right, 0), "inner", *columns],
    }
    return _contracted(tracer, node, labels, [*range(2 - max(left, right), 0), *rows, *columns])


def _gemm(tracer: SizeTracer, node: Node) -> Axes:
    rows = [*range(len(tracer.dims(node.inputs[0])) - 1)]
    left = ["inner", *rows] if node.attrs.get("transA") else [*rows, "inner"]
    right = ["columns", "inner"] if node.attrs.get("transB") else ["inner", "columns"]
    product = _contracted(tracer, node, {0: left, 1: right}, [*rows, "columns"])
    return tracer.broadcast(node, [product, tracer.read(node, 2)])


def _einsum(tracer: SizeTracer, node: Node) -> Axes:
    terms, result = einsum.terms(node)
    labels: dict[int, Sequence[Hashable]] = {
        at: einsum.labels(term, len(tracer.dims(node.inputs[at]))) for at, term in enumerate(terms)
    }
    return _contracted(
        tracer, node, labels, einsum.labels(result, len(tracer.dims(node.outputs[0])))
    )


def _recurrent(tracer: SizeTracer, node: Node) -> Axes:
    *leading, features = tracer.read(node)
    is_batch_first = node.attrs.get("layout")
    batch, time = leading if is_batch_first else reversed(leading)
    tracer.fix_parameters(node, [features], node.inputs[1:4])
    if (lengths := node.input(4)) and lengths not in tracer.from_data | tracer.from_shapes:
        tracer.doubt_if_moved(leading, f"{node} has the fixed lengths {lengths!r}")
    directions, _, hidden = (Size.fixed(dim) for dim in tracer.dims(node.inputs[2]))
    state = [batch, directions, hidden] if is_batch_first else [directions, batch, hidden]
    for position in (at for at in (5, 6) if node.input(at)):
        tracer.broadcast(node, [state, tracer.read(node, position)])
    tracer.axes.update(dict.fromkeys(filter(None, node.outputs[1:]), state))
    return [batch, time, directions, hidden] if is_batch_first else [time, *state]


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


RULES: dict[str, SizeRule] = table(
    ("Attention", _attention),
    ("Concat", cuts.concat),
    ("ConstantOfShape", reshapes.fill),
    ("CumProd CumSum", _cumulative),
    ("Einsum", _einsum),
    ("Expand", reshapes.expand),
    ("Gather", cuts.gather),
    ("Gemm", _gemm),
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
    ("BatchNormalization GroupNormalization InstanceNormalization", _per_channel),
    ("CastLike DynamicQuantizeLinear Hardmax LogSoftmax LpNormalization LRN", _same),
    ("MeanVarianceNormalization Softmax", _same),
    ("DepthToSpace SpaceToDepth", images.blocks),
    ("DequantizeLinear QuantizeLinear", _quantise),
    ("Flatten Reshape", reshapes.reshape),
    ("GatherElements Scatter ScatterElements", cuts.elements),
    ("GatherND ScatterND", cuts.by_coordinates),
    ("GlobalAveragePool GlobalLpPool GlobalMaxPool", images.global_pool),
    ("LayerNormalization RMSNormalization SimplifiedLayerNormalization", _layer_norm),
    ("MatMul MatMulInteger QLinearMatMul", _matmul),
    ("NonMaxSuppression NonZero", _selection),
    ("Resize Upsample", images.resize),
    ("RoiAlign Shape Size", _own_shape),
    (("Conv", "ConvInteger", "ConvTranspose", "QLinearConv", *POOLS), images.window),
    (ELEMENTWISE, _elementwise),
    (RECURRENT, _recurrent),
)
