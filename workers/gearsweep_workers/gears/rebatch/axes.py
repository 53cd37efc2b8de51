"""Which axes each operator treats element by element, written as labels as in Einsum.

Axes with the same label are one axis. None marks an axis along which the operator looks at
several elements, so the batch must not lie there. An input with no labels must have no batch.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import NamedTuple

from gearsweep_workers.gears.rebatch.tracer import Tracer
from gearsweep_workers.graph import Node
from gearsweep_workers.operators import BROADCASTS, RECURRENT, REDUCTIONS, UNARY, family

Labels = Sequence[Hashable | None]


class Axes(NamedTuple):
    inputs: Sequence[Labels]
    outputs: Sequence[Labels]
    broadcasts: bool = False
    """Whether an input of size 1 serves a whole axis."""


AxesOf = Callable[[Tracer, Node], Axes]


def _rank(graph: Tracer, name: str) -> int:
    return len(graph.shape(name)) if name else 0


def _all_but(rank: int, mixed: Iterable[int]) -> list[int | None]:
    excluded = {axis % rank for axis in mixed} if rank else set()
    return [None if axis in excluded else axis for axis in range(rank)]


def all_but(graph: Tracer, node: Node, mixed: Iterable[int], inputs: int = 1) -> Axes:
    """Label an operator that keeps its axes and works along the given ones."""
    labels = _all_but(_rank(graph, node.inputs[0]), mixed)
    return Axes([labels] * inputs, [labels] * len(node.outputs))


def _elementwise(graph: Tracer, node: Node) -> Axes:
    inputs = [range(-_rank(graph, name), 0) for name in node.inputs]
    return Axes(inputs, [max(inputs, key=len)] * len(node.outputs), broadcasts=True)


def leading(*positions: int) -> AxesOf:
    """Only axis 0 is free, in the inputs at the given positions and in all outputs."""

    def axes(graph: Tracer, node: Node) -> Axes:
        def labels(name: str) -> Labels:
            return [0 if axis == 0 else None for axis in range(_rank(graph, name))]

        inputs = [labels(name) if at in positions else [] for at, name in enumerate(node.inputs)]
        return Axes(inputs, [[0]] * len(node.outputs))

    return axes


def _along(default: int) -> AxesOf:
    return lambda graph, node: all_but(graph, node, [node.attrs.get("axis", default)])


def _from_axis(graph: Tracer, node: Node, default: int = -1) -> Axes:
    rank = _rank(graph, node.inputs[0])
    return all_but(graph, node, range(node.attrs.get("axis", default) % rank, rank))


def _layer_norm(graph: Tracer, node: Node) -> Axes:
    labels = _from_axis(graph, node).inputs[0]
    inputs = [labels[len(labels) - _rank(graph, name) :] for name in node.inputs]
    return Axes(inputs, [labels] * len(node.outputs), broadcasts=True)


def _softmax(graph: Tracer, node: Node) -> Axes:
    return _along(-1)(graph, node) if graph.opset >= 13 else _from_axis(graph, node, default=1)


def _batch_norm(graph: Tracer, node: Node) -> Axes:
    is_training = node.attrs.get("training_mode") or any(node.outputs[1:])
    return Axes([], []) if is_training else leading(0)(graph, node)


def _quantise(graph: Tracer, node: Node) -> Axes:
    if node.attrs.get("block_size"):
        return all_but(graph, node, [node.attrs.get("axis", 1)], len(node.inputs))
    per_axis = graph.dims(node.inputs[1]) not in ((), (1,))
    return all_but(graph, node, [node.attrs.get("axis", 1)] * per_axis)


def _reduce(graph: Tracer, node: Node) -> Axes:
    rank = _rank(graph, node.inputs[0])
    if node.op.startswith("Arg"):
        reduced = [node.attrs.get("axis", 0)]
    else:
        everything = [] if node.attrs.get("noop_with_empty_axes") else list(range(rank))
        reduced = graph.argument(node, "axes") or everything
    labels = _all_but(rank, reduced)
    kept = labels if node.attrs.get("keepdims", 1) else [x for x in labels if x is not None]
    return Axes([labels], [kept])


def _transpose(graph: Tracer, node: Node) -> Axes:
    axes = range(_rank(graph, node.inputs[0]))
    return Axes([axes], [node.attrs.get("perm", axes[::-1])])


def unsqueeze(graph: Tracer, node: Node) -> Axes:
    labels = _all_but(_rank(graph, node.outputs[0]), graph.argument(node, "axes") or ())
    return Axes([[label for label in labels if label is not None]], [labels])


def _pad(graph: Tracer, node: Node) -> Axes:
    axes = list(graph.argument(node, "axes") or range(_rank(graph, node.inputs[0])))
    pads = zip(axes * 2, graph.argument(node, "pads") or (), strict=False)
    return all_but(graph, node, [axis for axis, pad in pads if pad])


def _one_hot(graph: Tracer, node: Node) -> Axes:
    labels = _all_but(_rank(graph, node.outputs[0]), [node.attrs.get("axis", -1)])
    return Axes([[label for label in labels if label is not None]], [labels])


def gather(graph: Tracer, node: Node) -> Axes:
    data = _all_but(_rank(graph, node.inputs[0]), [node.attrs.get("axis", 0)])
    indices = [f"index {axis}" for axis in range(_rank(graph, node.inputs[1]))]
    axis = data.index(None)
    return Axes([data, indices], [[*data[:axis], *indices, *data[axis + 1 :]]])


def _matmul(right_input: int) -> AxesOf:
    def axes(graph: Tracer, node: Node) -> Axes:
        ranks = _rank(graph, node.inputs[0]), _rank(graph, node.inputs[right_input])
        rows, columns = ["rows"] * (ranks[0] > 1), ["columns"] * (ranks[1] > 1)
        inputs: list[Labels] = [[] for _ in node.inputs]
        inputs[0] = [*range(2 - ranks[0], 0), *rows, None]
        inputs[right_input] = [*range(2 - ranks[1], 0), None, *columns]
        return Axes(inputs, [[*range(2 - max(ranks), 0), *rows, *columns]], broadcasts=True)

    return axes


def _gemm(graph: Tracer, node: Node) -> Axes:
    if _rank(graph, node.inputs[0]) != 2:
        raise graph.no_rule(node)
    left = [None, "rows"] if node.attrs.get("transA") else ["rows", None]
    right = ["columns", None] if node.attrs.get("transB") else [None, "columns"]
    result = ["rows", "columns"]
    right_input, bias = (3, 6) if node.op == "QGemm" else (1, 2)
    inputs: dict[int, Labels] = {0: left, right_input: right}
    inputs[bias] = result[2 - _rank(graph, node.input(bias)) :]
    return Axes([inputs.get(at, []) for at in range(len(node.inputs))], [result], True)


def _einsum(graph: Tracer, node: Node) -> Axes:
    terms, arrow, result = node.attrs["equation"].replace(" ", "").partition("->")
    if not arrow:
        once = (letter for letter in terms if letter.isalpha() and terms.count(letter) == 1)
        result = "..." * ("..." in terms) + "".join(sorted(once))

    def labels(term: str, name: str) -> list[Hashable]:
        head, _, tail = term.partition("...")
        return [*head, *range(len(head) + len(tail) - _rank(graph, name), 0), *tail]

    kept = labels(result, node.outputs[0])
    inputs = [labels(*pair) for pair in zip(terms.split(","), node.inputs, strict=True)]
    free = [[x if x in kept and each.count(x) == 1 else None for x in each] for each in inputs]
    return Axes(free, [kept], broadcasts=True)


def _recurrent(graph: Tracer, node: Node) -> Axes:
    first = node.attrs.get("layout")
    state = [0, None, None] if first else [None, 0, None]
    return Axes(
        [state, [], [], [], [0], state, state], [[0] if first else [None, None, 0], state, state]
    )


def attention(graph: Tracer, node: Node) -> Axes:
    axes = leading(*range(len(node.inputs)))(graph, node)
    mask = [0, None, None, None][4 - _rank(graph, node.input(3)) :]
    return axes._replace(inputs=[mask if at == 3 else each for at, each in enumerate(axes.inputs)])


def rotary(graph: Tracer, node: Node) -> Axes:
    return (leading(0, 3) if node.input(3) else leading(0, 1, 2))(graph, node)


def _signal(graph: Tracer, node: Node) -> Axes:
    axis = graph.argument(node, "axis") if graph.opset >= 20 else [node.attrs.get("axis", 1)]
    return all_but(graph, node, [*(axis or [-2]), -1])


def _reverse_sequence(graph: Tracer, node: Node) -> Axes:
    labels = all_but(graph, node, [node.attrs.get("time_axis", 0)]).inputs[0]
    return Axes([labels, [node.attrs.get("batch_axis", 1)]], [labels])


ELEMENTWISE = (
    UNARY
    | BROADCASTS
    | family("Bernoulli BiasGelu Dropout FastGelu QuickGelu RandomNormalLike RandomUniformLike")
    | family("QLinearAdd QLinearLeakyRelu QLinearMul QLinearSigmoid")
)
_IMAGES = family(
    """AveragePool Col2Im ConvInteger DepthToSpace FusedConv GlobalAveragePool GlobalLpPool
    GlobalMaxPool GroupNormalization InstanceNormalization LpPool LRN QLinearAveragePool
    QLinearConv QLinearGlobalAveragePool SpaceToDepth STFT"""
)
_NORMS = family(
    """LayerNormalization RMSNormalization SimplifiedLayerNormalization SkipLayerNormalization
    SkipSimplifiedLayerNormalization"""
)

AXES: dict[str, AxesOf] = {
    "BatchNormalization": _batch_norm,
    "Compress": lambda graph, node: (
        _along(0)(graph, node) if "axis" in node.attrs else Axes([], [])
    ),
    "CumSum": lambda graph, node: all_but(graph, node, graph.argument(node, "axis") or ()),
    "DeformConv": leading(0, 2, 4),
    "Det": lambda graph, node: all_but(graph, node, [-2, -1]),
    "DFT": _signal,
    "Einsum": _einsum,
    "GatherElements": lambda graph, node: all_but(graph, node, [node.attrs.get("axis", 0)], 2),
    "GridSample": leading(0, 1),
    "LpNormalization": _along(-1),
    "MatMulNBits": _along(-1),
    "MeanVarianceNormalization": lambda g, node: all_but(
        g, node, node.attrs.get("axes", (0, 2, 3))
    ),
    "OneHot": _one_hot,
    "Pad": _pad,
    "QLinearMatMul": _matmul(3),
    "ReverseSequence": _reverse_sequence,
    "ScatterElements": lambda graph, node: all_but(graph, node, [node.attrs.get("axis", 0)], 3),
    "TopK": _along(-1),
    "Transpose": _transpose,
    "Trilu": lambda graph, node: all_but(graph, node, [-2, -1]),
    **dict.fromkeys(("ArgMax", "ArgMin", *REDUCTIONS), _reduce),
    **dict.fromkeys(("DequantizeLinear", "QuantizeLinear"), _quantise),
    **dict.fromkeys(("Gemm", "QGemm"), _gemm),
    **dict.fromkeys(("Hardmax", "LogSoftmax", "Softmax"), _softmax),
    **dict.fromkeys(("MatMul", "MatMulInteger"), _matmul(1)),
    **dict.fromkeys(ELEMENTWISE, _elementwise),
    **dict.fromkeys(_IMAGES, leading(0)),
    **dict.fromkeys(_NORMS, _layer_norm),
    **dict.fromkeys(RECURRENT, _recurrent),
}
