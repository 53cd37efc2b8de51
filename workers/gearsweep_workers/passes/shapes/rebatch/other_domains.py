"""The axes of the operators in `ai.onnx.ml`, and of ONNX Runtime's own.

Those that quantise dynamically have no rule on purpose: a batch would share one scale.
"""

from gearsweep_workers.ir.graph import Node
from gearsweep_workers.ops.axes import ONE_AXIS_SOFTMAX, rank_of, trailing
from gearsweep_workers.ops.operators import ML_DOMAIN, RUNTIME_DOMAIN, family
from gearsweep_workers.ops.tables import table
from gearsweep_workers.passes.shapes.rebatch import axes
from gearsweep_workers.passes.shapes.rebatch.axes import AxesOf, AxisLabels, all_but, rows, unless
from gearsweep_workers.passes.shapes.rebatch.tracer import BatchTracer, NoRule


def _all_rows(tracer: BatchTracer, node: Node) -> AxisLabels:
    return rows(*range(len(node.inputs)))(tracer, node)


def _quantised_concat(tracer: BatchTracer, node: Node) -> AxisLabels:
    """The output's scale and zero point come first, then each tensor with its own two."""
    [labels] = all_but(tracer, node.replace(node.inputs[2:]), [node.attrs["axis"]]).inputs
    return AxisLabels([labels if at % 3 == 2 else [] for at in range(len(node.inputs))], [labels])


def _quantised_softmax(tracer: BatchTracer, node: Node) -> AxisLabels:
    worked = trailing(tracer, node)
    return all_but(tracer, node, worked[:1] if node.attrs["opset"] >= ONE_AXIS_SOFTMAX else worked)


def _attention(tracer: BatchTracer, node: Node) -> AxisLabels:
    # Its cache has the batch on axis 1, and a mask that is a vector packs several lists.
    if node.input(4) or any(node.outputs[1:]) or rank_of(tracer, node.input(3)) == 1:
        raise NoRule
    return rows(0, 3, 5)(tracer, node)


def _multi_head_attention(tracer: BatchTracer, node: Node) -> AxisLabels:
    if rank_of(tracer, node.input(4)) == 1 or any(node.inputs[8:]):
        raise NoRule
    return rows(0, 1, 2, 4, 5, 6, 7)(tracer, node)


def _group_query_attention(tracer: BatchTracer, node: Node) -> AxisLabels:
    """ONNX Runtime takes a batch only for a first prompt, or for one new token."""
    tokens, total = tracer.size_along(node.inputs[0], 1), tracer.constants.get(node.input(6))
    is_first_prompt = total is not None and total.tolist() == [tokens]
    if not (tokens == 1 or is_first_prompt) or not rank_of(tracer, node.input(5)):
        raise NoRule
    if node.input(9) or any(node.inputs[16:]):
        raise NoRule
    return rows(0, 1, 2, 3, 4, 5, 10)(tracer, node)


_ROW_BY_ROW = family(
    """ArrayFeatureExtractor Imputer LinearClassifier LinearRegressor Normalizer Scaler
    SVMClassifier SVMRegressor TreeEnsemble TreeEnsembleClassifier TreeEnsembleRegressor ZipMap"""
)
ML_AXES: dict[str, AxesOf] = table(
    ("FeatureVectorizer", _all_rows),
    ("OneHotEncoder", lambda tracer, node: all_but(tracer, node, [])),
    ("Binarizer CategoryMapper LabelEncoder", axes.elementwise),
    (_ROW_BY_ROW, rows(0)),
    domain=ML_DOMAIN,
)

RUNTIME_AXES: dict[str, AxesOf] = table(
    ("Attention", _attention),
    ("CDist", rows(0)),
    ("EmbedLayerNormalization", rows(0, 1, 7, 8)),
    ("FusedConv", rows(0, 3)),
    ("GatherBlockQuantized", unless(lambda _, node: node.attrs.get("gather_axis"), rows(1))),
    ("GridSample", axes.leading(0, 1)),
    ("GroupQueryAttention", _group_query_attention),
    ("MultiHeadAttention", _multi_head_attention),
    ("QLinearConcat", _quantised_concat),
    ("QLinearSoftmax", _quantised_softmax),
    ("RotaryEmbedding", unless(lambda t, node: rank_of(t, node.input(1)) != 2, rows(0, 1))),
    ("DequantizeLinear QuantizeLinear", axes.quantise),
    ("Inverse Trilu", lambda tracer, node: all_but(tracer, node, [-2, -1])),
    ("MatMulBnb4 MatMulNBits", lambda tracer, node: all_but(tracer, node, [-1])),
    ("SkipLayerNormalization SkipSimplifiedLayerNormalization", axes.layer_norm),
    ("NhwcMaxPool QLinearAveragePool QLinearConv QLinearGlobalAveragePool", rows(0)),
    domain=RUNTIME_DOMAIN,
)
