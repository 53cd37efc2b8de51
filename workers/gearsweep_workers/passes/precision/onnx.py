"""Precision in ONNX's operators."""

from collections.abc import Iterable, Mapping, Sequence
from functools import cache

from gearsweep_workers.contract.errors import Unsupported
from gearsweep_workers.ir.dtypes import DType, dtype_name
from gearsweep_workers.ir.graph import Model, Node
from gearsweep_workers.ops.operators import EXTREMES, MERGES, MOVES, RECURRENT, family
from gearsweep_workers.ops.ports import Tie, onnx_ties
from gearsweep_workers.ops.signatures import onnx_signature, positions
from gearsweep_workers.passes.precision.dialect import OnnxForm

EXACT = MOVES | MERGES | EXTREMES | family("Abs Cast Clip Neg Relu Shape Size")
FOLLOW_UNDECLARED = family(
    """Bernoulli BitCast EyeLike LinearAttention OptionalGetElement RandomNormalLike
    RandomUniformLike"""
)
"""Their result's type is tied to their input's or an attribute's, which no signature can say."""
_GE_TYPES = {
    "BatchNormalization": ("BatchNorm", "BNInference"),
    "Clip": ("ClipByValue",),
    "Concat": ("ConcatD",),
    "ConvTranspose": ("Conv2DTranspose", "Deconvolution"),
    "Div": ("RealDiv",),
    "Gather": ("GatherV2",),
    "Gemm": ("MatMulV2",),
    "InstanceNormalization": ("InstanceNorm",),
    "LayerNormalization": ("LayerNorm",),
    "LogSoftmax": ("LogSoftmaxV2",),
    "MatMul": ("BatchMatMul", "BatchMatMulV2", "MatMulV2"),
    "Max": ("Maximum",),
    "Min": ("Minimum",),
    "ReduceSumSquare": ("SquareSumV1",),
    "Softmax": ("SoftmaxV2",),
    "Where": ("SelectV2",),
}
_CONTROL_FLOW_WITH_BFLOAT16, _ALL_WITH_BFLOAT16 = 16, 22

_PortTypes = tuple[int | None, ...]


def rounds(node: Node) -> bool:
    """Say whether a node's narrow results may be numbers that its inputs do not hold."""
    return node.qualified_op not in EXACT or node.op == "Cast"


def _fails_in_float16(node: Node) -> bool:
    """Such a scatter has no float16 kernel, and the norm is defined with float32 constants."""
    if node.qualified_op in ("ScatterElements", "ScatterND"):
        return bool(node.attrs.get("reduction", "none") != "none")
    return node.qualified_op == "MeanVarianceNormalization"


class OnnxDialect:
    exact = EXACT
    products = RECURRENT | family("Conv ConvTranspose Einsum Gemm MatMul")
    keeps_output_names = True

    def __init__(self, model: Model, dtype: int) -> None:
        self._opset, self._dtype = model.opsets[""], dtype
        if not _takes("Cast", dtype, self._opset):
            mend = f"add --opset {_ALL_WITH_BFLOAT16}"
            raise Unsupported(f"opset {self._opset} has no {dtype_name(dtype)}: {mend}")

    def narrow_ports(self, node: Node, model: Model, dtype: int) -> Iterable[int] | str:
        if dtype == DType.FLOAT16 and _fails_in_float16(node):
            return "ONNX Runtime cannot run it in float16"
        inputs, outputs = (
            tuple([model.type(name).dtype if name else None for name in names])
            for names in (node.inputs, node.outputs)
        )
        return _narrow_ports(node.qualified_op, self._opset, dtype, inputs, outputs)

    def ties(self, node: Node, model: Model) -> Iterable[Tie]:
        is_too_old = self._dtype == DType.BFLOAT16 and self._opset < _CONTROL_FLOW_WITH_BFLOAT16
        return () if is_too_old else onnx_ties(node, self._opset)

    def ge_types(self, node: Node, model: Model) -> Sequence[str]:
        if node.op == "Conv":
            rank = len(model.type(node.inputs[1]).shape or ())
            return node.op, "Conv3D" if rank == 5 else "Conv2D"
        return node.op, *_GE_TYPES.get(node.op, ())

    def cast(self, name: str, value: str, result: str, dtype: int) -> Node:
        return Node("Cast", (value,), (result,), {"to": int(dtype)}, name)

    def completed(self, model: Model, origins: Mapping[str, str]) -> Model:
        return model

    def onnx_form(self, model: Model) -> OnnxForm:
        return OnnxForm(model, str)


@cache
def _narrow_ports(
    op: str, opset: int, dtype: int, inputs: _PortTypes, outputs: _PortTypes
) -> list[int] | str:
    signature = onnx_signature(op, opset)
    if signature is None or op in FOLLOW_UNDECLARED:
        return "its types are not declared"
    if DType.UNDEFINED in inputs + outputs:
        return "it has a port that is not a tensor of a known type"
    reads = positions(signature.inputs, ["x" if each else "" for each in inputs], None, "input")
    writes = positions(signature.outputs, ["y" if each else "" for each in outputs], None, "output")
    symbols: dict[str, list[int]] = {}
    for name, _, symbol in signature.inputs:
        given = [at for at in reads[name] if inputs[at] == DType.FLOAT]
        if given and name != "roi" and len(signature.allowed_dtypes.get(symbol, ())) > 1:
            symbols.setdefault(symbol, []).extend(given)
    for name, _, symbol in signature.outputs:
        symbols.get(symbol, []).extend(len(inputs) + at for at in writes[name])
    if all(dtype in signature.allowed_dtypes[symbol] for symbol in symbols):
        return [at for group in symbols.values() for at in group]
    reason = f"opset {opset} has no {dtype_name(dtype)} {op}"
    later = range(opset + 1, _ALL_WITH_BFLOAT16 + 1)
    if mend := next((each for each in later if _takes(op, dtype, each)), None):
        reason += f": add --opset {mend}"
        if op in OnnxDialect.products:
            raise Unsupported(reason)
    return reason


def _takes(op: str, dtype: int, opset: int) -> bool:
    signature = onnx_signature(op, opset)
    return bool(signature and dtype in signature.allowed_dtypes.get(signature.inputs[0].symbol, ()))
