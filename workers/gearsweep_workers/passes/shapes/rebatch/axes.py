"""The axes on which each operator can take a batch, written as labels as in Einsum.

Axes with the same label are one axis. None marks an axis along which the operator looks at
several elements, so the batch must not lie there. An input with no labels must have no batch.
"""

from __future__ import annotations

from collections.abc import Callable, Container, Hashable, Iterable, Sequence
from typing import NamedTuple

from gearsweep_workers.ir.graph import Node
from gearsweep_workers.ops import axes as stated
from gearsweep_workers.ops import operators
from gearsweep_workers.ops.axes import rank_of, worked_axes
from gearsweep_workers.ops.operators import RECURRENT, REDUCTIONS, family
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


def along(tracer: BatchTracer, node: Node, inputs: int = 1) -> AxisLabels:
    return all_but(tracer, node, worked_axes(tracer, node), inputs)


def _by_elements(tracer: BatchTracer, node: Node) -> AxisLabels:
    return along(tracer, node, len(node.inputs))


def layer_norm(tracer: BatchTracer, node: Node) -> AxisLabels:
    labels = all_but(tracer, node, stated.trailing(tracer, node)).inputs[0]
    inputs = [labels[len(labels) - rank_of(tracer, name) :] for name in node.inputs]
    return AxisLabels(inputs, [labels] * len(node.outputs), broadcasts=True)


def _batch_norm(tracer: BatchTracer, node: Node) -> AxisLabels:
    is_training = node.attrs.get("training_mode") or any(node.outputs[1:])
    return AxisLabels([], []) if is_training else leading(0)(tracer, node)


def quantise(tracer: BatchTracer, node: Node) -> AxisLabels:
    return (_by_elements if node.attrs.get("block_size") else along)(tracer, node)


def _reduce(tracer: BatchTracer, node: Node) -> AxisLabels:
    [labels] = along(tracer, node).inputs
    kept = labels if node.attrs.get("keepdims", 1) else [x for x in labels if x is not None]
    return AxisLabels([labels], [kept])


def _transpose(tracer: BatchTracer, node: Node) -> AxisLabels:
    axes = range(rank_of(tracer, node.inputs[0]))
    return AxisLabels([axes], [stated.permutation(node, len(axes))])


def adding_axes(tracer: BatchTracer, node: Node) -> AxisLabels:
    """Unsqueeze and OneHot."""
    added = [node.attrs.get("axis", -1)] if node.op == "OneHot" else tracer.argument(node, "axes")
    labels = _all_but(rank_of(tracer, node.outputs[0]), added or ())
    return AxisLabels([[label for label in labels if label is not None]], [labels])


def gather(tracer: BatchTracer, node: Node) -> AxisLabels:
    data = along(tracer, node).inputs[0]
    indices = [f"index {axis}" for axis in range(rank_of(tracer, node.inputs[1]))]
    axis = data.index(None)
    return AxisLabels([data, indices], [[*data[:axis], *indices, *data[axis + 1 :]]])


def _free(node: Node, labelled: stated.Labelled, free: Container[Hashable]) -> AxisLabels:
    """Keep the labels that are free. One that is twice in an input marks a diagonal."""
    given = (labelled.inputs.get(at, ()) for at in range(len(node.inputs)))
    inputs = [[x if x in free and each.count(x) == 1 else None for x in each] for each in given]
    return AxisLabels(inputs, labelled.outputs)


def product(tracer: BatchTracer, node: Node) -> AxisLabels:
    if node.attrs.get("transBatchA") or node.attrs.get("transBatchB"):
        raise NoRule
    inputs, [result] = stated.product_labels(tracer, node)
    if node.op.endswith("Gemm"):
        if len(inputs[0]) != 2:
            raise NoRule
        bias = 6 if node.op == "QGemm" else 2
        inputs = {**inputs, bias: result[2 - rank_of(tracer, node.input(bias)) :]}
    return _free(node, stated.Labelled(inputs, [result]), result)._replace(broadcasts=True)


def _recurrent(tracer: BatchTracer, node: Node) -> AxisLabels:
    return _free(node, stated.recurrent_labels(node), {"batch"})


def _attention(tracer: BatchTracer, node: Node) -> AxisLabels:
    axes = leading(*range(len(node.inputs)))(tracer, node)
    mask = [0, None, None, None][4 - rank_of(tracer, node.input(3)) :]
    return axes._replace(inputs=[mask if at == 3 else each for at, each in enumerate(axes.inputs)])


def _rotary(tracer: BatchTracer, node: Node) -> AxisLabels:
    return (leading(0, 3) if node.input(3) else leading(0, 1, 2))(tracer, node)


def _reverse_sequence(tracer: BatchTracer, node: Node) -> AxisLabels:
    labels = all_but(tracer, node, [node.attrs.get("time_axis", 0)]).inputs[0]
    return AxisLabels([labels, [node.attrs.get("batch_axis", 1)]], [labels])


def _loss(tracer: BatchTracer, node: Node) -> AxisLabels:
    is_reduced = node.attrs.get("reduction", "mean") != "none"
    return AxisLabels([], []) if is_reduced else leading(0, 1)(tracer, node)


def _whole(tracer: BatchTracer, node: Node) -> AxisLabels:
    """It looks at all elements together, so only a copy for each sample keeps them apart."""
    if tracer.source_size == 1:
        raise NoRule
    return AxisLabels([], [])


def _compress(tracer: BatchTracer, node: Node) -> AxisLabels:
    return (
        all_but(tracer, node, [node.attrs["axis"]]) if "axis" in node.attrs else AxisLabels([], [])
    )


_LEADING = operators.GLOBAL_POOLS | family(
    """AveragePool Col2Im Crop DepthToSpace GroupNormalization ImageScaler InstanceNormalization
    LpPool LRN Multinomial SpaceToDepth STFT"""
)

AXES: dict[str, AxesOf] = table(
    ("Attention", _attention),
    ("BatchNormalization", _batch_norm),
    ("Compress", _compress),
    ("DeformConv", leading(0, 2, 4)),
    ("GridSample", leading(0, 1)),
    # Its indices count from the start of the whole batch.
    ("MaxPool", unless(lambda _, node: any(node.outputs[1:]), leading(0))),
    ("OneHot", adding_axes),
    ("ReverseSequence", _reverse_sequence),
    ("RotaryEmbedding", _rotary),
    ("TensorScatter", rows(0, 1, 2)),
    ("TfIdfVectorizer", rows(0)),
    ("Transpose", _transpose),
    (("ArgMax", "ArgMin", *REDUCTIONS), _reduce),
    (operators.QUANTISERS, quantise),
    ("DynamicQuantizeLinear Unique", _whole),
    ((*stated.PRODUCTS, *stated.RUNTIME_PRODUCTS), product),
    ("NegativeLogLikelihoodLoss SoftmaxCrossEntropyLoss", _loss),
    ("GatherElements Scatter ScatterElements", _by_elements),
    (operators.CONVOLUTIONS, unless(has_batched_parameters, leading(0))),
    (operators.ELEMENTWISE - {"Clip"}, elementwise),
    (_LEADING, leading(0)),
    (operators.LAYER_NORMS, layer_norm),
    (RECURRENT, _recurrent),
    ("Clip", unless(has_batched_parameters, elementwise)),  # Its bounds must stay scalars.
)
