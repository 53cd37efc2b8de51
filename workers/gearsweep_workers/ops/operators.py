"""What is known of ONNX's operators: their schemas, and the families that they fall into."""

from collections.abc import Mapping
from functools import cache
from typing import Any

from onnx import defs

from gearsweep_workers.ir.graph import Node
from gearsweep_workers.ir.tensors import Tensor

ML_DOMAIN = "ai.onnx.ml"
RUNTIME_DOMAIN = "com.microsoft"


def family(names: str) -> frozenset[str]:
    return frozenset(names.split())


RANDOM = family(
    "Bernoulli Multinomial RandomNormal RandomNormalLike RandomUniform RandomUniformLike"
)
RESHAPES = family("Flatten Reshape Squeeze Unsqueeze")
REDUCTIONS = family(
    """ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd
    ReduceSum ReduceSumSquare"""
)
UNARY = family(
    """Abs Acos Acosh Asin Asinh Atan Atanh BitwiseNot Cast Ceil Celu Cos Cosh Elu Erf Exp Floor
    Gelu HardSigmoid HardSwish Identity IsInf IsNaN LeakyRelu Log Mish Neg Not Reciprocal Relu
    Round Selu Shrink Sigmoid Sign Sin Sinh Softplus Softsign Sqrt Swish Tan Tanh ThresholdedRelu"""
)
BROADCASTS = family(
    """Add And BitShift BitwiseAnd BitwiseOr BitwiseXor Clip Div Equal Greater GreaterOrEqual Less
    LessOrEqual Max Mean Min Mod Mul Or Pow PRelu Sub Sum Where Xor"""
)
RECURRENT = family("GRU LSTM RNN")
POOLS = family("AveragePool LpPool MaxPool")
RETIRED_UNARY = family("Affine ParametricSoftplus Scale ScaledTanh")
"""ONNX has dropped their schemas, but ONNX Runtime runs them up to opset 9."""
RUNTIME_QUANTISED = frozenset(
    f"{RUNTIME_DOMAIN}.QLinear{op}" for op in family("Add LeakyRelu Mul Sigmoid Where")
)
ELEMENTWISE = (UNARY | BROADCASTS | RETIRED_UNARY | RUNTIME_QUANTISED).union(
    family("Bernoulli Dropout Expm1 Log1p RandomNormalLike RandomUniformLike"),
    family("RegexFullMatch StringConcat"),
    (f"{RUNTIME_DOMAIN}.{op}" for op in family("BiasGelu FastGelu Gelu QuickGelu")),
)
GLOBAL_POOLS = family("GlobalAveragePool GlobalLpPool GlobalMaxPool")
CHANNEL_NORMS = family("BatchNormalization GroupNormalization InstanceNormalization")
LAYER_NORMS = family("LayerNormalization RMSNormalization SimplifiedLayerNormalization")
QUANTISERS = family("DequantizeLinear QuantizeLinear")
CONVOLUTIONS = {"Conv": 1, "ConvInteger": 1, "ConvTranspose": 1, "QLinearConv": 3}
"""Each with the position of its filter."""
MOVES = RESHAPES | family(
    """Compress DepthToSpace Expand Gather GatherElements GatherND Identity Pad ReverseSequence
    Slice SpaceToDepth Split Tile Transpose Trilu"""
)
"""They compute nothing: their results hold elements of their first input, or a filling."""
MERGES = family("Concat Max Min Where")
"""Their result holds elements of any of their inputs."""
EXTREMES = family("ArgMax ArgMin GlobalMaxPool MaxPool ReduceMax ReduceMin")
"""They give the largest or smallest element along some axes, or its position."""


@cache
def schema(op: str, opset: int, domain: str = "") -> defs.OpSchema | None:
    try:
        return defs.get_schema(op, opset, domain)
    except defs.SchemaError:
        return None


@cache
def input_positions(op: str, opset: int, domain: str = "") -> Mapping[str, int]:
    """Map the names that the specification gives to a standard operator's inputs to positions."""
    found = None if domain else schema(op, opset)
    return {formal.name: index for index, formal in enumerate(found.inputs)} if found else {}


def is_random(node: Node) -> bool:
    """Say whether two runs of a node may differ. Dropout's third input can turn training on."""
    return not node.domain and (node.op in RANDOM or (node.op == "Dropout" and bool(node.input(2))))


def is_dilated(node: Node) -> bool:
    return any(gap > 1 for gap in node.attrs.get("dilations", ()))


class NotConstant(Exception):
    """An operator's argument is only known at run time."""


def argument(
    node: Node, name: str, opset: int, constants: Mapping[str, Tensor]
) -> list[Any] | None:
    """Return a list such as `axes`, which is an attribute in some opsets and an input in others."""
    if name in node.attrs:
        return list(node.attrs[name])
    position = input_positions(node.op, opset, node.domain).get(name)
    if position is None or not node.input(position):
        return None
    if node.inputs[position] not in constants:
        raise NotConstant(name)
    return constants[node.inputs[position]].tolist()
