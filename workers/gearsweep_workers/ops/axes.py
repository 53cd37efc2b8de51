"""The axes that each operator works along, keeps or sums. Every pass asks here.

An operator works along an axis if a result depends on several positions of it, as a Softmax does.
On its other axes it goes element by element, so a batch, a new size or a layout may pass there.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from gearsweep_workers.ir.dtypes import Shape
from gearsweep_workers.ir.graph import Model, Node
from gearsweep_workers.ops import einsum, operators
from gearsweep_workers.ops.operators import LAYER_NORMS, QUANTISERS, REDUCTIONS, RUNTIME_DOMAIN
from gearsweep_workers.ops.tables import table

ONE_AXIS_SOFTMAX = 13
"""Before this opset, a Softmax works on all axes from `axis` on."""


class Facts(Protocol):
    """What a pass knows of a graph. It raises an error of its own for what it does not know."""

    opset: int

    def shape(self, name: str) -> Shape: ...

    def argument(self, node: Node, name: str) -> list[Any] | None: ...


class ModelFacts:
    """The facts that a model states. It raises NotConstant for the others."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self.opset = model.opsets.get("", 1)

    def shape(self, name: str) -> Shape:
        if (shape := self._model.type(name).shape) is None:
            raise operators.NotConstant(name)
        return shape

    def argument(self, node: Node, name: str) -> list[Any] | None:
        return operators.argument(node, name, self.opset, self._model.constants)


def rank_of(facts: Facts, name: str) -> int:
    return len(facts.shape(name)) if name else 0


# Operators that work along some axes of their first input.


class Along(NamedTuple):
    axes: Callable[[Facts, Node], Sequence[int]]
    keeps_shape: bool = True
    argument: str = ""
    """The attribute or input that lists the axes, if they may be any, in any order."""


def named_by(argument: str, *default: int, keeps_shape: bool = True) -> Along:
    """Return the row of an operator that works along the axes which one argument lists."""

    def axes(facts: Facts, node: Node) -> Sequence[int]:
        value = node.attrs.get(argument)
        return [value] if isinstance(value, int) else facts.argument(node, argument) or default

    return Along(axes, keeps_shape, argument)


def trailing(facts: Facts, node: Node, default: int = -1) -> Sequence[int]:
    rank = rank_of(facts, node.inputs[0])
    return range(node.attrs.get("axis", default) % max(rank, 1), rank)


def _softmax(facts: Facts, node: Node) -> Sequence[int]:
    if facts.opset >= ONE_AXIS_SOFTMAX:
        return [node.attrs.get("axis", -1)]
    return trailing(facts, node, default=1)


def _reduced(facts: Facts, node: Node) -> Sequence[int]:
    count = 0 if node.attrs.get("noop_with_empty_axes") else rank_of(facts, node.inputs[0])
    return facts.argument(node, "axes") or range(count)


def _quantised(facts: Facts, node: Node) -> Sequence[int]:
    has_one_scale = not node.attrs.get("block_size") and facts.shape(node.inputs[1]) in ((), (1,))
    return [] if has_one_scale else [node.attrs.get("axis", 1)]


def pads_argument(node: Node) -> str:
    return "paddings" if "paddings" in node.attrs else "pads"


def pad_amounts(facts: Facts, node: Node) -> dict[int, tuple[int, int]]:
    """Return what a Pad adds before and after each axis that it lists, in its own order."""
    rank, pads = rank_of(facts, node.inputs[0]), facts.argument(node, pads_argument(node)) or []
    listed = [axis % rank for axis in facts.argument(node, "axes") or range(rank)]
    return dict(zip(listed, zip(pads, pads[len(listed) :], strict=False), strict=False))


def _padded(facts: Facts, node: Node) -> Sequence[int]:
    return sorted(axis for axis, amounts in pad_amounts(facts, node).items() if any(amounts))


def resize_axes(facts: Facts, node: Node) -> list[int]:
    """Return the axes for which a Resize lists its scales or sizes."""
    rank = rank_of(facts, node.inputs[0])
    return [axis % rank for axis in node.attrs.get("axes", range(rank))]


def keeps_aspect_ratio(resize: Node) -> bool:
    return bool(resize.attrs.get("keep_aspect_ratio_policy", "stretch") != "stretch")


def _resampled(facts: Facts, node: Node) -> Sequence[int]:
    shape, listed = facts.shape(node.inputs[0]), resize_axes(facts, node)
    if scales := facts.argument(node, "scales"):
        return [axis for axis, scale in zip(listed, scales, strict=False) if scale != 1]
    sizes = zip(listed, facts.argument(node, "sizes") or (), strict=False)
    return [axis for axis, size in sizes if size != shape[axis] or keeps_aspect_ratio(node)]


def _signal(facts: Facts, node: Node) -> Sequence[int]:
    """The last axis holds the real and imaginary parts."""
    axis = facts.argument(node, "axis") if facts.opset >= 20 else [node.attrs.get("axis", 1)]
    return [*(axis or [-2]), -1]


def _matrices(facts: Facts, node: Node) -> Sequence[int]:
    return -2, -1


ALONG: dict[str, Along] = table(
    ("LpNormalization", named_by("axis", -1)),
    ("MeanVarianceNormalization", named_by("axes", 0, 2, 3)),
    ("CumProd CumSum", named_by("axis")),
    ("Hardmax LogSoftmax Softmax", Along(_softmax)),
    ("Trilu", Along(_matrices)),
    (LAYER_NORMS, Along(trailing)),
    (QUANTISERS, Along(_quantised)),
    ("Det", Along(_matrices, keeps_shape=False)),
    ("DFT", Along(_signal, keeps_shape=False)),
    ("Pad", Along(_padded, keeps_shape=False)),
    ("Resize Upsample", Along(_resampled, keeps_shape=False)),
    (REDUCTIONS, Along(_reduced, keeps_shape=False)),
    ("TopK", named_by("axis", -1, keeps_shape=False)),
    ("ArgMax ArgMin", named_by("axis", 0, keeps_shape=False)),
    ("Gather GatherElements Scatter ScatterElements", named_by("axis", 0, keeps_shape=False)),
)


def worked_axes(facts: Facts, node: Node) -> Sequence[int]:
    """Return the axes that a node works along, of which some may count from the end."""
    return ALONG[node.op].axes(facts, node)


def keeping_shape() -> list[str]:
    return [op for op, row in ALONG.items() if row.keeps_shape]


def described_in_full() -> list[str]:
    """Return the operators of which no pass needs to know more than their row."""
    return [op for op in keeping_shape() if ALONG[op].argument]


# Operators whose ports have different axes. As in Einsum, axes with one label are one axis.


def permutation(transpose: Node, rank: int) -> tuple[int, ...]:
    return tuple(transpose.attrs.get("perm", reversed(range(rank))))


class Labelled(NamedTuple):
    inputs: Mapping[int, Sequence[Hashable]]
    """By position. A product sums over each label that its output lacks."""
    outputs: Sequence[Sequence[Hashable]]


def _transposed(node: Node, flag: str, labels: list[Hashable]) -> list[Hashable]:
    return [*labels[:-2], *reversed(labels[-2:])] if node.attrs.get(flag) else labels


def _matmul(right_input: int) -> Callable[[Facts, Node], Labelled]:
    def labels(facts: Facts, node: Node) -> Labelled:
        left, right = (rank_of(facts, node.inputs[at]) for at in (0, right_input))
        rows, columns = ["rows"] * (left > 1), ["columns"] * (right > 1)
        inputs = {
            0: _transposed(node, "transA", [*range(2 - left, 0), *rows, "inner"]),
            right_input: _transposed(node, "transB", [*range(2 - right, 0), "inner", *columns]),
        }
        return Labelled(inputs, [[*range(2 - max(left, right), 0), *rows, *columns]])

    return labels


def _einsum(facts: Facts, node: Node) -> Labelled:
    terms, result = einsum.terms(node)
    pairs = zip(terms, node.inputs, strict=True)
    inputs = [einsum.labels(term, rank_of(facts, name)) for term, name in pairs]
    kept = einsum.labels(result, rank_of(facts, node.outputs[0]))
    return Labelled(dict(enumerate(inputs)), [kept])


PRODUCTS: dict[str, Callable[[Facts, Node], Labelled]] = table(
    ("Einsum", _einsum),
    ("Gemm MatMul MatMulInteger", _matmul(1)),
    ("QLinearMatMul", _matmul(3)),
)
RUNTIME_PRODUCTS: dict[str, Callable[[Facts, Node], Labelled]] = table(
    ("FusedGemm FusedMatMul MatMulInteger16 MatMulIntegerToFloat TransposeMatMul", _matmul(1)),
    ("QGemm", _matmul(3)),
    domain=RUNTIME_DOMAIN,
)


def product_labels(facts: Facts, node: Node) -> Labelled:
    """Label the factors of a matrix product, and not its bias or its scales."""
    return (RUNTIME_PRODUCTS if node.domain else PRODUCTS)[node.qualified_op](facts, node)


def recurrent_labels(node: Node) -> Labelled:
    """Label the data, lengths and states of a GRU, an LSTM or an RNN, and not its weights."""
    if node.attrs.get("layout"):
        data, state = ["batch", "time", "features"], ["batch", "directions", "hidden"]
        steps = ["batch", "time", "directions", "hidden"]
    else:
        data, state = ["time", "batch", "features"], ["directions", "batch", "hidden"]
        steps = ["time", *state]
    return Labelled({0: data, 4: ["batch"], 5: state, 6: state}, [steps, state, state])
