"""The changes of ONNX's operators that their schemas do not tell, each with its rule.

`DOWN[13]` takes a node of opset 13 to 12, and `UP[13]` one of 12 to 13.
"""

from collections.abc import Callable
from typing import Any

from gearsweep_workers.ir.graph import Node
from gearsweep_workers.ops.operators import RECURRENT, REDUCTIONS
from gearsweep_workers.ops.tables import table
from gearsweep_workers.passes.opset import (
    arithmetic,
    einsum,
    grid_sample,
    images,
    indexing,
    layers,
    quantisation,
    retired,
    signals,
)
from gearsweep_workers.passes.opset.translator import Inexpressible, Rule, Rules, Translator


def _refusing(reason: str, applies: Callable[[Node], Any] = bool) -> Rule:
    def rule(_: Translator, node: Node) -> Node:
        if applies(node):
            raise Inexpressible(reason)
        return node

    return rule


def _lacking(*reductions: str) -> Rule:
    return _refusing(
        f"it has no reduction by {' or '.join(reductions)} there",
        lambda node: node.attrs.get("reduction") in reductions,
    )


def _defaulting(**defaults: Any) -> Rule:
    """State what was the default, or the only way, before a change."""
    return lambda _, node: node.replace(attrs={**defaults, **node.attrs})


_SOFTMAXES = "Hardmax LogSoftmax Softmax"
_SCATTERS = "ScatterElements ScatterND"
_IN_INFERENCE = _refusing(
    "it is in training mode, whose outputs changed in opset 14",
    lambda node: node.attrs.get("training_mode") or any(node.outputs[1:]),
)
_QUANTISERS: dict[str, Rule] = {
    "DequantizeLinear": quantisation.dequantize,
    "QuantizeLinear": quantisation.quantize,
}

DOWN: Rules = {
    12: table(
        ("ArgMax ArgMin", indexing.first_index),
        ("Clip", arithmetic.clip_of_floats),
        ("Dropout", layers.dropout),
        ("Einsum", einsum.as_products),
        ("GatherND", indexing.unbatched_gather),
        ("Max Min", arithmetic.extreme_of_floats),
        ("Pow", arithmetic.power_of_one_type),
    ),
    13: table(
        ("ReduceSum", arithmetic.reduction_with_axes),
        ("Resize", images.resize_with_all_inputs),
        (_SOFTMAXES, layers.flattening_softmax),
        _QUANTISERS,
    ),
    14: table(
        ("BatchNormalization", _IN_INFERENCE),
        (RECURRENT, layers.time_major),
        ("Relu", arithmetic.relu_of_floats),
        ("Reshape", indexing.reshape_without_zeros),
        ("Trilu", indexing.trilu),
    ),
    15: table(("Shape", indexing.whole_shape)),
    16: table(
        ("GridSample", grid_sample.as_gathers),
        ("RoiAlign", images.unshifted_roi_align),
        (_SCATTERS, _lacking("add", "mul")),
    ),
    17: table(
        ("DFT", signals.dft_as_product),
        ("LayerNormalization", layers.layer_normalization),
        ("STFT", signals.stft_as_convolution),
    ),
    18: table(
        ("Col2Im", signals.col2im_as_convolutions),
        ("LpPool", images.undilated_pool),
        ("OptionalGetElement OptionalHasElement", indexing.element_of_optional),
        ("Pad", indexing.pad_of_all_axes),
        (REDUCTIONS - {"ReduceSum"}, arithmetic.reduction_with_axes),
        ("Resize", images.resize_of_all_axes),
        (_SCATTERS, _lacking("max", "min")),
        ("Split", indexing.split_by_sizes),
    ),
    19: table(
        ("AveragePool", images.undilated_pool),
        ("Cast", quantisation.cast),
        ("Pad", indexing.pad_without_wrap),
        ("Resize", images.resize_without_symmetry),
        _QUANTISERS,
    ),
    20: table(("DFT", indexing.dft_with_attribute), ("GridSample", images.planar_grid_sample)),
    21: table(("GroupNormalization", layers.group_normalization), _QUANTISERS),
    23: table(("Attention", layers.attention_as_its_body), _QUANTISERS),
    24: table(("Attention", layers.attention_with_whole_mask), ("Cast", quantisation.cast)),
    25: _QUANTISERS,
    28: table(("Mod", arithmetic.truncating_mod)),
    29: table(
        ("Gemm", arithmetic.gemm_of_matrices),
        ("HammingWindow", Translator.expanded),
        (_SCATTERS, _lacking("mean")),
    ),
}

UP: Rules = {
    9: table(("Scan", _refusing("the Scan of opset 8 has a batch axis, which later ones lack"))),
    10: table(
        ("Dropout", layers.dropout),
        ("TopK", indexing.top_k_with_input),
        ("Upsample", images.first_resize),
        retired.RULES,
    ),
    11: table(
        ("Clip", arithmetic.clip_with_inputs),
        ("Pad", indexing.pad_with_inputs),
        ("Resize", images.first_resize),
        ("Scatter", indexing.scatter_elements),
    ),
    12: table(("Dropout", layers.dropout)),
    13: table(("Resize", images.resize_with_optional_inputs), (_SOFTMAXES, layers.axis_softmax)),
    14: table(("BatchNormalization", _IN_INFERENCE)),
    16: table(("RoiAlign", _defaulting(coordinate_transformation_mode="output_half_pixel"))),
    20: table(("DFT", _defaulting(axis=1)), ("GridSample", images.spatial_grid_sample)),
    21: table(("GroupNormalization", layers.group_normalization)),
    24: table(("Cast", quantisation.cast)),
    29: table(("HammingWindow", _defaulting(alpha=25 / 46, beta=21 / 46))),
}
