"""What must stay float32 whatever a trial shows: for its range, or for what it means."""

from collections.abc import Mapping

from gearsweep_workers.ir.dtypes import HALVES, DType, dtype_name
from gearsweep_workers.ir.graph import Model, Node
from gearsweep_workers.ops.operators import family
from gearsweep_workers.passes.precision.dialect import OnnxForm
from gearsweep_workers.passes.precision.network import Kept, Network
from gearsweep_workers.passes.precision.onnx import rounds

LARGEST: dict[int, float] = {DType.FLOAT16: 65504, DType.BFLOAT16: (2 - 2**-7) * 2**127}
_LEAST: dict[int, float] = {DType.FLOAT16: 2**-24, DType.BFLOAT16: 2**-133}
MARGIN = 2
"""How many times larger than on our inputs a value, or the error, may be on the user's."""
MASK_MAGNITUDE = 1e9
"""From here on, a number stands for infinity."""
NEVER_RAN = "it did not run on the inputs that were tried"
_PASS_EXTREMES_ON = family(
    "Add AddV2 Clip MaskedFill Max Maximum Mul ScatterElements ScatterND Select SelectV2 Sub Where"
)
_AT_MOST_ONE = family("Cos Erf HardSigmoid Sigmoid Sin Softmax Tanh")
_DEQUANTISE = family("AscendDequant DequantizeLinear DynamicQuantizeLinear")
SIZE_INPUTS = {"ConstantOfShape": (0,), "Range": (0, 1, 2), "Resize": (2, 3)} | dict.fromkeys(
    ("Expand", "Pad", "Reshape", "Tile", "TopK", "Upsample"), (1,)
)


def too_large(name: str, peak: float, dtype: int) -> str:
    return f"{name!r} reaches {peak:.3g}, and {dtype_name(dtype)} ends at {LARGEST[dtype]:.5g}"


def quantised_parts(network: Network) -> Kept:
    """A Cast beside a quantiser would hide from a compiler the pattern that it fuses."""
    model, dequantised, kept = network.model, set[str](), Kept()
    for node in model.graph.walk():
        is_sum = node.op in ("ConvInteger", "MatMulInteger")
        if node.op in _DEQUANTISE or is_sum or (node.op == "Cast" and node.input(0) in dequantised):
            dequantised.update(node.outputs)
    for unit in network.units:
        if "Quant" in unit.node.op or not dequantised.isdisjoint(unit.reads):
            kept[unit] = "it is part of a quantised operation"
            if unit.is_exact:
                dequantised.update(unit.writes)
    return kept


def size_deciders(network: Network, wide: OnnxForm) -> Kept:
    """An error of any size may tip a count, and then no output can be compared."""
    model, deciding = wide.model, dict[str, Node]()
    for node in reversed(list(model.graph.walk())):
        cause = next((deciding[name] for name in node.outputs if name in deciding), None)
        if cause and node.op not in ("Shape", "Size"):
            deciding |= dict.fromkeys(node.reads(), cause)
        elif not all(model.type(name).is_static for name in node.outputs if name):
            deciding |= dict.fromkeys(
                filter(None, map(node.input, SIZE_INPUTS.get(node.op, ()))), node
            )
    return {
        unit: f"it decides the size of {deciding[name]}"
        for unit in network.units
        for name in map(wide.name, unit.writes)
        if name in deciding
    }


def out_of_range(network: Network, peaks: Mapping[str, float]) -> Kept:
    kept: Kept = {}
    kind, most, least = dtype_name(network.dtype), LARGEST[network.dtype], _LEAST[network.dtype]
    for name, peak in peaks.items():
        is_constant = name in network.model.constants
        if peak * (1 if is_constant else MARGIN) > most:
            reason = too_large(name, peak, network.dtype)
        elif is_constant and 0 < peak < least:
            reason = f"{name!r} is at most {peak:.3g}, which is 0 in {kind}"
        else:
            continue
        is_extreme = is_constant and not least <= peak < MASK_MAGNITUDE
        for value in _holders(network, name) if is_extreme else [name]:
            kept = dict.fromkeys(network.around(value)[1], reason) | kept
    return kept


def _holders(network: Network, constant: str) -> list[str]:
    """A mask or an epsilon shows only on some inputs, such as padding, so follow it without."""
    reached = [constant]
    for name in reached:
        for unit in network.around(name)[1]:
            is_passed_on = unit.node.op in _PASS_EXTREMES_ON and not unit.is_exact
            reached += [n for n in unit.writes if is_passed_on and n not in reached]
    return reached


def at_risk(model: Model) -> list[str]:
    """Return the narrow values of an ONNX model that only a run can show to be safe."""
    bounded = {node for node in model.graph.nodes if node.qualified_op in _AT_MOST_ONE}
    rounding = (n for n in model.graph.walk() if rounds(n) and n not in bounded)
    names = (*model.graph.inputs, *(name for node in rounding for name in node.outputs))
    return [name for name in names if model.type(name).dtype in HALVES]


def never_run(network: Network, peaks: Mapping[str, float]) -> Kept:
    return {
        unit: NEVER_RAN
        for unit in network.units
        if unit.writes and not unit.is_exact and peaks.keys().isdisjoint(unit.writes)
    }
