"""Which axes each operator treats element by element, written as labels as in Einsum.

Axes with the same label are one axis. None marks an axis along which the operator looks at
several elements, so the batch must not lie there. An input with no labels must have no batch.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import NamedTuple

from gearsweep_workers.ir.graph import Node
from gearsweep_workers.ops import einsum, operators
from gearsweep_workers.ops.operators import BROADCASTS, RECURRENT, REDUCTIONS, UNARY, family
from gearsweep_workers.ops.tables import table
from gearsweep_workers.passes.shapes.rebatch.tracer import BatchTracer, NoRule

Labels = Sequence[Hashable | None]


class AxisLabels(NamedTuple):
    inputs: Sequence[Labels]
    outputs: Sequence[Labels]
    broadcasts: bool = False
    """Whether an input of size 1 serves a whole axis."""
    is_elementwise: bool = False


AxesOf = Callable[[BatchTracer, Node], AxisLabels]


def rank_of(tracer: BatchTracer, name: str) -> int:
    return len(tracer.shape(name)) if name else 0


def _all_but(rank: int, mixed: Iterable[int]) -> list[int | None]:
    excluded = {axis % rank for axis in mixed} if rank else set()
    return [None if axis in excluded else axis for axis in range(rank)]


def all_but(tracer: BatchTracer, node: Node, mixed: Iterable[int], inputs: int = 1) -> AxisLabels:
    """Label an operator that keeps its axes and works along the given ones."""
    labels = _all_but(rank_of(tracer, node.inputs[0]), mixed)
    return AxisLabels([labels] * inputs, [labels] * len(node.outputs))


def elementwise(tracer: BatchTracer, node: Node) -> AxisLabels:
    inputs = [range(-rank_of(tracer, name), 0) for name in node.inputs]
    outputs = [max(inputs, key=len)] * len(node.outputs)
    return AxisLabels(inputs, outputs, broadcasts=True, is_elementwise=True)


def leading(*positions: int) -> AxesOf:
    """Only axis 0 is free, in the inputs at the given positions and in all outputs."""

    def axes(tracer: BatchTracer, node: Node) -> AxisLabels:
        def labels(name: str) -> Labels:
            return [0 if axis == 0 else None for axis in range(rank_of(tracer, name))]

        inputs = [labels(name) if at in positions else [] for at, name in enumerate(node.inputs)]
        return AxisLabels(inputs, [[0]] * len(node.outputs))

    return axes


def rows(*positions: int) -> AxesOf:
    """As `leading`, for an operator that has no rule if the batch comes to it in another way."""

    def axes(tracer: BatchTracer, node: Node) -> AxisLabels:
        for at, name in enumerate(node.inputs):
            if name in tracer.places and (at not in positions or tracer.places[name].axis):
                raise NoRule
        if rank_of(tracer, node.inputs[positions[0]]) < 2:  # A vector is a single row.
            raise NoRule
        return leading(*positions)(tracer, node)

    return axes


def unless(is_awkward: Callable[[BatchTracer, Node], object], usual: AxesOf) -> AxesOf:
    """Leave the forms of an operator that cannot take a batch without a rule."""

    def axes(tracer: BatchTracer, node: Node) -> AxisLabels:
        if is_awkward(tracer, node):
            raise NoRule
        return usual(tracer, node)

    return axes


def has_batched_parameters(tracer: BatchTracer, node: Node) -> bool:
    return not tracer.places.keys().isdisjoint(node.inputs[1:])


def matrices(tracer: BatchTracer, node: Node) -> AxisLabels:
    return all_but(tracer, node, [-2, -1])


def along(default: int, inputs: int = 1) -> AxesOf:
    return lambda tracer, node: all_but(tracer, node, [node.attrs.get("axis", default)], inputs)


def _from_axis(tracer: BatchTracer, node: Node, default: int = -1) -> AxisLabels:
    rank = rank_of(tracer, node.inputs[0])
    return all_but(tracer, node, range(node.attrs.get("axis", default) % rank, rank))


def layer_norm(tracer: BatchTracer, node: Node) -> AxisLabels:
    labels = _from_axis(tracer, node).inputs[0]
    inputs = [labels[len(labels) - rank_of(tracer, name) :] for name in node.inputs]
    return AxisLabels(inputs, [labels] * len(node.outputs), broadcasts=True)


def _softmax(tracer: BatchTracer, node: Node) -> AxisLabels:
    return along(-1)(tracer, node) if tracer.opset >= 13 else _from_axis(tracer, node, default=1)


def _batch_norm(tracer: BatchTracer, node: Node) -> AxisLabels:
    is_training = node.attrs.get("training_mode") or any(node.outputs[1:])
    return AxisLabels([], []) if is_training else leading(0)(tracer, node)


def quantise(tracer: BatchTracer, node: Node) -> AxisLabels:
    if node.attrs.get("block_size"):
        return all_but(tracer, node, [node.attrs.get("axis", 1)], len(node.inputs))
    per_axis = tracer.dims(node.inputs[1]) not in ((), (1,))
    return all_but(tracer, node, [node.attrs.get("axis", 1)] * per_axis)


def _reduce(tracer: BatchTracer, node: Node) -> AxisLabels:
    rank = rank_of(tracer, node.inputs[0])
    if node.op.startswith("Arg"):
        reduced = [node.attrs.get("axis", 0)]
    else:
        everything = [] if node.attrs.get("noop_with_empty_axes") else list(range(rank))
        reduced = tracer.argument(node, "axes") or everything
    labels = _all_but(rank, reduced)
    kept = labels if node.attrs.get("keepdims", 1) else [x for x in labels if x is not None]
    return AxisLabels([labels], [kept])


def _transpose(tracer: BatchTracer, node: Node) -> AxisLabels:
    axes = range(rank_of(tracer, node.inputs[0]))
    return AxisLabels([axes], [node.attrs.get("perm", axes[::-1])])


def unsqueeze(tracer: BatchTracer, node: Node) -> AxisLabels:
    labels = _all_but(rank_of(tracer, node.outputs[0]), tracer.argument(node, "axes") or ())
    return AxisLabels([[label for label in labels if label is not None]], [labels])


def _pad(tracer: BatchTracer, node: Node) -> AxisLabels:
    axes = list(tracer.argument(node, "axes") or range(rank_of(tracer, node.inputs[0])))
    pads = zip(axes * 2, tracer.argument(node, "pads") or (), strict=False)
    return all_but(tracer, node, [axis for axis, pad in pads if pad])


def _one_hot(tracer: BatchTracer, node: Node) -> AxisLabels:
    labels = _all_but(rank_of(tracer, node.outputs[0]), [node.attrs.get("axis", -1)])
    return AxisLabels([[label for label in labels if label is not None]], [labels])


def gather(tracer: BatchTracer, node: Node) -> AxisLabels:
    data = _all_but(rank_of(tracer, node.inputs[0]), [node.attrs.get("axis", 0)])
    indices = [f"index {axis}" for axis in range(rank_of(tracer, node.inputs[1]))]
    axis = data.index(None)
    return AxisLabels([data, indices], [[*data[:axis], *indices, *data[axis + 1 :]]])


def matmul(right_input: int) -> AxesOf:
    def axes(tracer: BatchTracer, node: Node) -> AxisLabels:
        ranks = rank_of(tracer, node.inputs[0]), rank_of(tracer, node.inputs[right_input])
        left, right = ["rows"] * (ranks[0] > 1), ["columns"] * (ranks[1] > 1)
        inputs: list[Labels] = [[] for _ in node.inputs]
        inputs[0] = [*range(2 - ranks[0], 0), *left, None]
        inputs[right_input] = [*range(2 - ranks[1], 0), None, *right]
        return AxisLabels(inputs, [[*range(2 - max(ranks), 0), *left, *right]], broadcasts=True)

    return axes


def gemm(tracer: BatchTracer, node: Node) -> AxisLabels:
    if rank_of(tracer, node.inputs[0]) != 2:
        raise NoRule
    left = [None, "rows"] if node.attrs.get("transA") else ["rows", None]
    right = ["columns", None] if node.attrs.get("transB") else [None, "columns"]
    result = ["rows", "columns"]
    right_input, bias = (3, 6) if node.op == "QGemm" else (1, 2)
    inputs: dict[int, Labels] = {0: left, right_input: right}
    inputs[bias] = result[2 - rank_of(tracer, node.input(bias)) :]
    return AxisLabels([inputs.get(at, []) for at in range(len(node.inputs))], [result], True)


def _einsum(tracer: BatchTracer, node: Node) -> AxisLabels:
    terms, result = einsum.terms(node)
    kept = einsum.labels(result, rank_of(tracer, node.outputs[0]))
    ranks = (rank_of(tracer, name) for name in node.inputs)
    inputs = [einsum.labels(*pair) for pair in zip(terms, ranks, strict=True)]
    free = [[x if x in kept and each.count(x) == 1 else None for x in each] for each in inputs]
    return AxisLabels(free, [kept], broadcasts=True)


def _recurrent(tracer: BatchTracer, node: Node) -> AxisLabels:
    first = node.attrs.get("layout")
    state = [0, None, None] if first else [None, 0, None]
    return AxisLabels(
        [state, [], [], [], [0], state, state], [[0] if first else [None, None, 0], state, state]
    )


def _attention(tracer: BatchTracer, node: Node) -> AxisLabels:
    axes = leading(*range(len(node.inputs)))(tracer, node)
    mask = [0, None, None, None][4 - rank_of(tracer, node.input(3)) :]
    return axes._replace(inputs=[mask if at == 3 else each for at, each in enumerate(axes.inputs)])


def _rotary(tracer: BatchTracer, node: Node) -> AxisLabels:
    return (leading(0, 3) if node.input(3) else leading(0, 1, 2))(tracer, node)


def _signal(tracer: BatchTracer, node: Node) -> AxisLabels:
    axis = tracer.argument(node, "axis") if tracer.opset >= 20 else [node.attrs.get("axis", 1)]
    return all_but(tracer, node, [*(axis or [-2]), -1])


def _reverse_sequence(tracer: BatchTracer, node: Node) -> AxisLabels:
    labels = all_but(tracer, node, [node.attrs.get("time_axis", 0)]).inputs[0]
    return AxisLabels([labels, [node.attrs.get("batch_axis", 1)]], [labels])


def _loss(tracer: BatchTracer, node: Node) -> AxisLabels:
    is_reduced = node.attrs.get("reduction", "mean") != "none"
    return AxisLabels([], []) if is_reduced else leading(0, 1)(tracer, node)


def _cumulative(tracer: BatchTracer, node: Node) -> AxisLabels:
    return all_but(tracer, node, tracer.argument(node, "axis") or ())


def _whole(tracer: BatchTracer, node: Node) -> AxisLabels:
    """It looks at all elements together, so only a copy for each sample keeps them apart."""
    if tracer.source_size == 1:
        raise NoRule
    return AxisLabels([], [])


def _compress(tracer: BatchTracer, node: Node) -> AxisLabels:
    return along(0)(tracer, node) if "axis" in node.attrs else AxisLabels([], [])


def _mean_variance(tracer: BatchTracer, node: Node) -> AxisLabels:
    return all_but(tracer, node, node.attrs.get("axes", (0, 2, 3)))


_ELEMENTWISE = (UNARY | BROADCASTS | operators.RETIRED_UNARY) - {"Clip"} | family(
    "Bernoulli Dropout Expm1 Log1p RandomNormalLike RandomUniformLike RegexFullMatch StringConcat"
)
_LEADING = family(
    """AveragePool Col2Im Crop DepthToSpace GlobalAveragePool GlobalLpPool GlobalMaxPool
    GroupNormalization ImageScaler InstanceNormalization LpPool LRN Multinomial SpaceToDepth STFT"""
)

AXES: dict[str, AxesOf] = table(
    ("Attention", _attention),
    ("BatchNormalization", _batch_norm),
    ("Compress", _compress),
    ("DeformConv", leading(0, 2, 4)),
    ("DFT", _signal),
    ("Einsum", _einsum),
    ("GatherElements", along(0, inputs=2)),
    ("Gemm", gemm),
    ("GridSample", leading(0, 1)),
    ("LpNormalization", along(-1)),
    # Its indices count from the start of the whole batch.
    ("MaxPool", unless(lambda _, node: any(node.outputs[1:]), leading(0))),
    ("MeanVarianceNormalization", _mean_variance),
    ("OneHot", _one_hot),
    ("Pad", _pad),
    ("QLinearMatMul", matmul(3)),
    ("ReverseSequence", _reverse_sequence),
    ("RotaryEmbedding", _rotary),
    ("TensorScatter", rows(0, 1, 2)),
    ("TfIdfVectorizer", rows(0)),
    ("TopK", along(-1)),
    ("Transpose", _transpose),
    (("ArgMax", "ArgMin", *REDUCTIONS), _reduce),
    ("CumProd CumSum", _cumulative),
    ("DequantizeLinear QuantizeLinear", quantise),
    ("Det Trilu", matrices),
    ("DynamicQuantizeLinear Unique", _whole),
    ("Hardmax LogSoftmax Softmax", _softmax),
    ("MatMul MatMulInteger", matmul(1)),
    ("NegativeLogLikelihoodLoss SoftmaxCrossEntropyLoss", _loss),
    ("Scatter ScatterElements", along(0, inputs=3)),
    ("Conv ConvInteger ConvTranspose QLinearConv", unless(has_batched_parameters, leading(0))),
    (_ELEMENTWISE, elementwise),
    (_LEADING, leading(0)),
    ("LayerNormalization RMSNormalization SimplifiedLayerNormalization", layer_norm),
    (RECURRENT, _recurrent),
    ("Clip", unless(has_batched_parameters, elementwise)),  # Its bounds must stay scalars.
)
