"""ONNX Runtime's fused operators, in standard ones."""

from dataclasses import dataclass

import numpy as np

from gearsweep_workers.ir.dtypes import DType
from gearsweep_workers.ir.graph import Node
from gearsweep_workers.ir.tensors import Array, Tensor
from gearsweep_workers.ops.axes import worked_axes
from gearsweep_workers.ops.operators import RUNTIME_DOMAIN
from gearsweep_workers.ops.tables import table
from gearsweep_workers.passes.opset.translator import Outcome
from gearsweep_workers.passes.target import attention
from gearsweep_workers.passes.target.attention import check_followed
from gearsweep_workers.passes.target.rewriter import Rewrite, Rewriter

_EPSILON = 1e-12


def _sum(to: Rewriter, first: str, *others: str) -> str:
    for other in filter(None, others):
        first = to.say("Add", first, other)
    return first


def _gelu(to: Rewriter, node: Node) -> Outcome:
    """In the forms that PyTorch exports, which compilers know."""
    x = _sum(to, *node.inputs)
    if node.op == "FastGelu" or node.attrs.get("approximate") == "tanh":
        cubic = _sum(to, x, to.say("Mul", to.say("Pow", x, to.like(x, 3)), to.like(x, 0.044715)))
        step = to.say("Tanh", to.say("Mul", cubic, to.like(x, (2 / np.pi) ** 0.5)))
    else:
        step = to.say("Erf", to.say("Div", x, to.like(x, 2**0.5)))
    return to.say("Mul", to.say("Mul", x, _sum(to, step, to.like(x, 1))), to.like(x, 0.5))


def _quick_gelu(to: Rewriter, node: Node) -> Outcome:
    x = node.inputs[0]
    scaled = to.say("Mul", x, to.like(x, node.attrs.get("alpha", 1.702)))
    return to.say("Mul", x, to.say("Sigmoid", scaled))


def _by_root_mean_square(to: Rewriter, x: str, scale: str, axes: list[int], epsilon: float) -> str:
    wide = to.cast(x, DType.DOUBLE if to.dtype(x) == DType.DOUBLE else DType.FLOAT)
    mean = to.say("ReduceMean", to.say("Pow", wide, to.like(wide, 2)), axes=axes)
    normal = to.say("Div", wide, to.say("Sqrt", _sum(to, mean, to.like(wide, epsilon))))
    return to.say("Mul", to.cast(normal, to.dtype(scale)), scale)


def _simplified_norm(to: Rewriter, node: Node) -> Outcome:
    check_followed(to, node, 2, 1, "axis epsilon stash_type")
    axes, epsilon = list(worked_axes(to, node)), node.attrs.get("epsilon", 1e-5)
    return _by_root_mean_square(to, node.inputs[0], node.inputs[1], axes, epsilon)


def _skip_norm(to: Rewriter, node: Node) -> Outcome:
    if any(map(to.is_read, node.outputs[1:3])):
        return node
    is_simplified, epsilon = "Simplified" in node.op, node.attrs.get("epsilon", _EPSILON)
    total = _sum(to, *node.inputs[:2], node.input(3 if is_simplified else 4))
    if is_simplified:
        return _by_root_mean_square(to, total, node.inputs[2], [-1], epsilon), "", "", total
    return to.say("LayerNormalization", total, *node.inputs[2:4], epsilon=epsilon), "", "", total


def _embedding_norm(to: Rewriter, node: Node) -> Outcome:
    ids, kinds, words, places, segments, scale, bias, mask, positions = map(node.input, range(9))
    positions = positions or to.constant(np.arange(to.size(ids, 1)))
    lookups = (words, ids), (places, positions), (segments, kinds)
    total = _sum(to, *(to.say("Gather", *pair) for pair in lookups if all(pair)))
    epsilon = node.attrs.get("epsilon", _EPSILON)
    lengths = to.like(ids, np.zeros(to.size(ids, 0)))
    if mask:
        ones = to.cast(to.say("Equal", mask, to.like(mask, 1)), DType.FLOAT)
        lengths = to.cast(to.say("ReduceSum", ones, axes=[1], keepdims=0), DType.INT32)
    return to.say("LayerNormalization", total, scale, bias, epsilon=epsilon), lengths, total


def _fused_matmul(to: Rewriter, node: Node) -> Outcome:
    check_followed(to, node, 2, 1, "alpha transA transB")
    factors = list(node.inputs)
    for at, flag in enumerate(("transA", "transB")):
        if node.attrs.get(flag) and (rank := len(to.dims(factors[at]))) > 1:
            perm = [*range(rank - 2), rank - 1, rank - 2]
            factors[at] = to.say("Transpose", factors[at], perm=perm)
    product, alpha = to.say("MatMul", *factors), node.attrs.get("alpha", 1)
    return product if alpha == 1 else to.say("Mul", product, to.like(product, alpha))


def _with_activation(to: Rewriter, node: Node) -> Outcome:
    """FusedConv or FusedGemm."""
    own = {name: value for name, value in node.attrs.items() if not name.startswith("activation")}
    result = _sum(to, to.say(node.op.removeprefix("Fused"), *node.inputs[:3], **own), node.input(3))
    activation, numbers = node.attrs.get("activation"), node.attrs.get("activation_params", ())
    if activation == "Clip":
        return to.say("Clip", result, *(to.like(result, bound) for bound in numbers))
    named = dict(zip(("alpha", "beta"), numbers, strict=False))
    for name in ("alpha", "beta", "gamma"):
        if f"activation_{name}" in node.attrs:
            named[name] = node.attrs[f"activation_{name}"]
    return to.say(activation, result, **named) if activation else result


@dataclass(frozen=True)
class _Dequantised:
    """Computes the [K, N] floats of MatMulNBits when they are written."""

    steps: Tensor
    scales: Tensor
    zeros: Tensor | None
    bits: int
    shape: tuple[int, int]

    def _rows(self, tensor: Tensor) -> Array:
        rows = tensor.array().reshape(self.shape[1], -1)
        if tensor.dtype != DType.UINT8:
            return rows
        fields = rows[..., None] >> np.arange(0, 8, self.bits, dtype=np.uint8) & 2**self.bits - 1
        return np.asarray(fields.reshape(len(rows), -1), np.float32)

    def __call__(self) -> Array:
        scales = self._rows(self.scales)[..., None]
        zeros = (
            self._rows(self.zeros)[:, : scales.shape[1], None] if self.zeros else 2**self.bits / 2
        )
        blocks = (self._rows(self.steps).reshape(*scales.shape[:2], -1) - zeros) * scales
        return np.asarray(blocks.reshape(len(blocks), -1)[:, : self.shape[0]].T, scales.dtype)


def _matmul_of_bits(to: Rewriter, node: Node) -> Outcome:
    check_followed(to, node, 6, 1, "K N accuracy_level bits block_size")
    steps, scales, zeros = (to.constants.get(node.input(at)) for at in (1, 2, 3))
    if not (steps and scales) or (node.input(3) and not zeros) or node.input(4):
        return node
    to.remarks["the weights of MatMulNBits are stored as floats, which take more room"] = None
    shape = node.attrs["K"], node.attrs["N"]
    floats = _Dequantised(steps, scales, zeros, node.attrs.get("bits", 4), shape)
    weight = to.constant(to.memo.folder.intern(Tensor(scales.dtype, shape, floats)))
    return _sum(to, to.say("MatMul", node.inputs[0], weight), node.input(5))


REWRITES: dict[str, Rewrite] = table(
    ("Gelu", _gelu),
    ("SimplifiedLayerNormalization", _simplified_norm),
    table(
        ("Attention", attention.attention),
        ("BiasGelu FastGelu Gelu", _gelu),
        ("EmbedLayerNormalization", _embedding_norm),
        ("FusedConv FusedGemm", _with_activation),
        ("FusedMatMul", _fused_matmul),
        ("GroupQueryAttention", attention.group_query_attention),
        ("MatMulNBits", _matmul_of_bits),
        ("MultiHeadAttention", attention.multi_head_attention),
        ("QuickGelu", _quick_gelu),
        ("RotaryEmbedding", attention.rotary_embedding),
        ("SkipLayerNormalization SkipSimplifiedLayerNormalization", _skip_norm),
        domain=RUNTIME_DOMAIN,
    ),
)
