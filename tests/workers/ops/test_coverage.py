"""Which of ONNX's operators each pass has no rule for. A new one needs a rule, or a place here."""

import pytest
from onnx import defs

from gearsweep_workers.ir.graph import Node
from gearsweep_workers.ops import flops
from gearsweep_workers.ops.operators import ML_DOMAIN, MOVES, RETIRED_UNARY, family
from gearsweep_workers.passes.layout.onnx_rules import ONNX
from gearsweep_workers.passes.precision.onnx import EXACT, FOLLOW_UNDECLARED
from gearsweep_workers.passes.shapes.rebatch import transform
from gearsweep_workers.passes.shapes.resize import rules as size_rules
from gearsweep_workers.specialise import shape_rules, specialiser

SCHEMAS = {
    Node(schema.name, (), (), domain=schema.domain).qualified_op: schema
    for schema in defs.get_all_schemas()
    if schema.domain in ("", ML_DOMAIN)
}
INFERRED = {op for op, schema in SCHEMAS.items() if schema.has_type_and_shape_inference_function}
MACHINE_LEARNING = {op for op, schema in SCHEMAS.items() if schema.domain}
ONLY_IN_THE_RUNTIME = RETIRED_UNARY | family(
    "Crop DynamicSlice ImageScaler SimplifiedLayerNormalization"
)


def declares_its_floats(op):
    """Precision narrows ports by their schema, which must tie a float result to an input."""
    schema = SCHEMAS[op]
    inputs = {port.type_str for port in schema.inputs if "tensor(float)" in port.types}
    results = {port.type_str for port in schema.outputs[:1] if "tensor(float)" in port.types}
    return bool(schema.domain) or not inputs or results <= inputs


COVERED = {
    "shapes": {*INFERRED, *shape_rules.RULES, *specialiser.HANDLERS},
    "batch": {*transform.RULES},
    "size": {*size_rules.RULES},
    "flops": {*flops.COUNTED, *flops.WITHOUT_A_FORMULA, *MOVES},
    "precision": {*filter(declares_its_floats, SCHEMAS), *FOLLOW_UNDECLARED},
    "layout": {*ONNX.rules, *ONNX.roles, *ONNX.transposes, *ONNX.loops, "If"},
}
# If the batch reaches one of these, it is copied for each sample, or refused.
NO_BATCH_RULE = family(
    """BitCast BlackmanWindow CastLike CausalConvWithState CenterCropPad ConcatFromSequence Constant
    ConstantOfShape DequantizePacked EyeLike GeGLU GroupedMatMul HammingWindow
    HannWindow ImageDecoder LinearAttention LogCumSumExp MaxRoiPool MaxUnpool MelWeightMatrix
    NonMaxSuppression NonZero Optional OptionalGetElement OptionalHasElement Pack RandomNormal
    RandomUniform Range RoiAlign SequenceAt SequenceConstruct SequenceEmpty SequenceErase
    SequenceInsert SequenceLength SequenceMap Shape Size SplitToSequence StringNormalizer
    StringSplit SwiGLU Unpack ai.onnx.ml.CastMap ai.onnx.ml.DictVectorizer"""
)
# These keep the layout that they have in the source.
NO_LAYOUT_RULE = MACHINE_LEARNING | family(
    """AffineGrid Attention Bernoulli BitCast BlackmanWindow CausalConvWithState CenterCropPad
    Col2Im Compress ConcatFromSequence Constant DFT DequantizePacked Det Einsum Expm1
    EyeLike GRU GatherND GeGLU GroupedMatMul HammingWindow HannWindow ImageDecoder LSTM
    LinearAttention Log1p LogCumSumExp MaxUnpool MelWeightMatrix Multinomial
    NegativeLogLikelihoodLoss NonMaxSuppression NonZero OneHot Optional OptionalGetElement
    OptionalHasElement Pack RNN RandomNormal RandomNormalLike RandomUniform RandomUniformLike Range
    RegexFullMatch ReverseSequence RotaryEmbedding STFT ScatterND SequenceAt SequenceConstruct
    SequenceEmpty SequenceErase SequenceInsert SequenceLength Shape Size SoftmaxCrossEntropyLoss
    SplitToSequence StringConcat StringNormalizer StringSplit SwiGLU TensorScatter TfIdfVectorizer
    Trilu Unique Unpack"""
)
# A size that changes is doubted at these.
NO_SIZE_RULE = MACHINE_LEARNING | family(
    """AffineGrid BitCast BlackmanWindow CausalConvWithState CenterCropPad Col2Im Compress
    ConcatFromSequence Constant DFT DeformConv DequantizePacked Det EyeLike GeGLU
    GroupedMatMul HammingWindow HannWindow If ImageDecoder LinearAttention LogCumSumExp Loop
    MaxRoiPool MaxUnpool MelWeightMatrix Multinomial NegativeLogLikelihoodLoss Optional
    OptionalGetElement OptionalHasElement Pack RandomNormal RandomUniform ReverseSequence
    RotaryEmbedding Scan SequenceAt SequenceConstruct SequenceEmpty SequenceErase
    SequenceInsert SequenceLength SequenceMap SoftmaxCrossEntropyLoss SplitToSequence
    StringNormalizer StringSplit SwiGLU TensorScatter TfIdfVectorizer Unique Unpack"""
)
# These add nothing to a total, and those of `ai.onnx.ml` leave it unknown.
NO_FLOPS = MACHINE_LEARNING | family(
    """AffineGrid ArgMax ArgMin Bernoulli BitCast BlackmanWindow Cast CastLike
    CausalConvWithState CenterCropPad Col2Im Concat ConcatFromSequence Constant
    ConstantOfShape DequantizeLinear DequantizePacked Dropout DynamicQuantizeLinear Expm1
    EyeLike GeGLU GridSample GroupedMatMul HammingWindow HannWindow If ImageDecoder LRN
    LinearAttention Log1p LogCumSumExp Loop MaxRoiPool MaxUnpool MelWeightMatrix Multinomial
    NegativeLogLikelihoodLoss NonMaxSuppression NonZero OneHot Optional OptionalGetElement
    OptionalHasElement Pack QuantizeLinear RandomNormal RandomNormalLike RandomUniform
    RandomUniformLike Range RegexFullMatch Resize RoiAlign RotaryEmbedding Scan Scatter
    ScatterElements ScatterND SequenceAt SequenceConstruct SequenceEmpty SequenceErase
    SequenceInsert SequenceLength SequenceMap Shape Size SoftmaxCrossEntropyLoss
    SplitToSequence StringConcat StringNormalizer StringSplit SwiGLU TensorScatter
    TfIdfVectorizer TopK Unique Unpack Upsample"""
)
# An attribute gives these their result's type, whatever their inputs have.
OWN_RESULT_TYPE = family("Cast DequantizeLinear MelWeightMatrix")
UNCOVERED = {
    "shapes": set(),
    "batch": NO_BATCH_RULE,
    "size": NO_SIZE_RULE,
    "layout": NO_LAYOUT_RULE,
    "flops": NO_FLOPS,
    "precision": OWN_RESULT_TYPE,
}


@pytest.mark.parametrize("name", COVERED)
def test_a_pass_covers_every_schema_but_those_listed(name):
    assert SCHEMAS.keys() - COVERED[name] == SCHEMAS.keys() & UNCOVERED[name]


@pytest.mark.parametrize("name", COVERED)
def test_every_rule_is_for_an_operator_that_exists(name):
    standard = {op for op in COVERED[name] if not op.startswith("com.microsoft.")}
    assert standard - SCHEMAS.keys() <= ONLY_IN_THE_RUNTIME


def test_the_operators_that_precision_takes_for_exact_exist():
    assert SCHEMAS.keys() >= EXACT
