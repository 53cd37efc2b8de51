"""Quantisation in forms that a target lacks, done in floats."""

import numpy as np

from gearsweep_workers.ir.dtypes import DType
from gearsweep_workers.ir.graph import Node
from gearsweep_workers.ir.tensors import numpy_type
from gearsweep_workers.ops.operators import RUNTIME_DOMAIN
from gearsweep_workers.passes.opset import quantisation
from gearsweep_workers.passes.opset.translator import Outcome
from gearsweep_workers.passes.target.rewriter import Rewriter

_IN_FLOATS = "quantisation that the target lacks is written as arithmetic in floats"


def pair_as_clip(to: Rewriter, node: Node) -> Outcome:
    """Steps of 16 bits are finer than float16 over most of their range, so only the ends matter."""
    first = to.maker(node.inputs[0], "QuantizeLinear", f"{RUNTIME_DOMAIN}.QuantizeLinear")
    if not first or (dtype := to.dtype(node.inputs[0])) not in (DType.INT16, DType.UINT16):
        return node
    data = first.inputs[0]
    given, (scale, zero) = (
        [
            to.values(name).ravel().tolist() if name else [0]
            for name in (each.input(1), each.input(2))
        ]
        for each in (first, node)
    )
    if given != [scale, zero] or len(scale) > 1 or to.types[data] != to.types[node.outputs[0]]:
        return node
    to.remarks["a pair of 16-bit quantisers is a Clip, which is off by up to half a step"] = None
    limits = np.iinfo(numpy_type(dtype))
    ends = (to.like(data, (end - zero[0]) * scale[0]) for end in (limits.min, limits.max))
    return to.say("Clip", data, *ends)


def as_standard(to: Rewriter, node: Node) -> Outcome:
    """ONNX Runtime's own quantisers are ONNX's, with types that came there later."""
    is_bytes = to.types[node.input(2)].dtype in (DType.INT8, DType.UINT8)
    return to.say(node.op, *node.inputs, **node.attrs) if is_bytes else node


def in_floats(to: Rewriter, node: Node) -> Outcome:
    to.remarks[_IN_FLOATS] = None
    node = node.replace(tuple(map(node.input, range(3))))
    if node.op == "QuantizeLinear":
        return quantisation.quantized_in_floats(to, node, to.dtype(node.outputs[0]))
    return quantisation.dequantized_in_floats(to, node)


def table_in_floats(to: Rewriter, node: Node) -> Outcome:
    """Look up rows of floats, and not of bytes. The compiler casts the table."""
    lookup = to.maker(node.inputs[0], "Gather")
    if not (lookup and lookup.inputs[0] in to.constants and to.is_blocked(lookup)):
        return node
    (rows,) = to.again(lookup, to.cast(lookup.inputs[0], DType.FLOAT), lookup.inputs[1])
    return in_floats(to, node.replace((rows, *node.inputs[1:])))


def scaled_product(to: Rewriter, node: Node) -> Outcome:
    """An integer product of dynamic quantisation, with its scales moved in front of it.

    Float16 could not hold the sums of the integers themselves.
    """
    cast, scales = to.maker(node.inputs[0], "Cast"), to.maker(node.inputs[1], "Mul")
    product = cast and to.maker(cast.inputs[0], "ConvInteger", "MatMulInteger")
    quantiser = product and to.maker(product.inputs[0], "DynamicQuantizeLinear")
    if not (scales and product and quantiser) or product.input(2) != quantiser.outputs[2]:
        return node
    factors = [name for name in scales.inputs if name != quantiser.outputs[1]]
    is_matmul = product.op == "MatMulInteger"
    if len(factors) != 1 or (not is_matmul and product.input(3) and to.dims(product.inputs[3])):
        return node
    to.remarks[_IN_FLOATS] = None
    data = to.shared(("rounded", quantiser.outputs), lambda: _rounded(to, quantiser.inputs[0]))
    weight = to.cast(product.inputs[1], DType.FLOAT)
    if product.input(3):
        weight = to.say("Sub", weight, to.cast(product.inputs[3], DType.FLOAT))
    if len(to.dims(factors[0])) > is_matmul:
        return node
    weight = to.say("Mul", weight, factors[0])
    return to.say("MatMul" if is_matmul else "Conv", data, weight, **product.attrs)


def _rounded(to: Rewriter, data: str) -> str:
    """Return data in 255 steps, from its least to its greatest value, of which one is 0."""
    zero, last = to.like(data, 0), to.like(data, 255)
    above, below = (
        to.say("Relu", to.say("ReduceMax", each)) for each in (data, to.say("Neg", data))
    )
    span = to.say(
        "Max", to.say("Add", above, below), to.like(data, np.finfo(np.float32).tiny * 255)
    )
    scale = to.say("Div", span, last)
    origin = to.say("Round", to.say("Div", below, scale))
    steps = to.say("Add", to.say("Round", to.say("Div", data, scale)), origin)
    return to.say("Mul", to.say("Sub", to.say("Clip", steps, zero, last), origin), scale)
