"""Operators outside the standard's core, and those that have no batch rule at all."""

import numpy as np
import onnx
import pytest

from support.graphs import convert, noise, parse, run

DOMAINS = {"ai.onnx.ml": 3, "com.microsoft": 1, "vendor": 1}


def ints(*values):
    return np.array(values, np.int64)


def model_of(body, shape, rank, opset=18, **weights):
    """A graph from `x` to `y`, in which `ml.` and `ms.` stand for their domains."""
    body = body.replace("ml.", "ai.onnx.ml.").replace("ms.", "com.microsoft.")
    output = ",".join("?" * rank)
    model = parse(f"g (float{shape} x) => (float[{output}] y) {{ {body} }}", opset, **weights)
    for domain, version in DOMAINS.items():
        if f"{domain}." in body:
            model.opset_import.add(domain=domain, version=version)
    return model


def rebatched(model, shape, tmp_path):
    """Return a gear at a batch of 3, having compared it with three single runs."""
    shape = [3, *shape[1:]]
    converted = convert(model, tmp_path, {"x": shape}).assert_passed()
    x = noise({"x": shape})["x"]
    singles = np.concatenate([run(model, {"x": sample[None]})["y"] for sample in x])
    np.testing.assert_allclose(run(converted.path(), {"x": x})["y"], singles, atol=1e-4)
    return converted


TREE = """nodes_treeids = [0, 0, 0], nodes_nodeids = [0, 1, 2], nodes_featureids = [1, 0, 0],
    nodes_modes = ["BRANCH_LEQ", "LEAF", "LEAF"], nodes_values = [0.1, 0.0, 0.0],
    nodes_truenodeids = [1, 0, 0], nodes_falsenodeids = [2, 0, 0]"""
LINEAR = "coefficients = [1.0, 2.0, -1.0, 0.5, 0.0, 3.0], intercepts = [0.0, 1.0]"
BYTES = {"step": np.float32(0.05), "at": np.uint8(128)}
QUANTISED = "q = QuantizeLinear(x, step, at)  {}  y = DequantizeLinear(r, step, at)"
GROUPED = (
    "y, k, v = ms.GroupQueryAttention<num_heads = 2, kv_num_heads = 2>(x, x, x, {}, last, all)"
)
ROW, TOKENS, IMAGE = [1, 3], [1, 4, 16], [1, 2, 4, 4]

WITH_A_RULE = {
    "scaler": ("y = ml.Scaler<offset = [0.1], scale = [2.0]>(x)", ROW, 2, {}),
    "normaliser": ('y = ml.Normalizer<norm = "L2">(x)', ROW, 2, {}),
    "imputer": ("y = ml.Imputer<imputed_value_floats = [1.0]>(x)", ROW, 2, {}),
    "binariser": ("b = ml.Binarizer(x)  y = Add(b, x)", ROW, 2, {}),
    "features": ("y = ml.ArrayFeatureExtractor(x, at)", ROW, 2, {"at": ints(2, 0)}),
    "vectoriser": ("y = ml.FeatureVectorizer<inputdimensions = [3, 3]>(x, x)", ROW, 2, {}),
    "one hot": ("s = Sign(x)  y = ml.OneHotEncoder<cats_int64s = [-1, 1]>(s)", ROW, 3, {}),
    "regressor": (f"y = ml.LinearRegressor<{LINEAR}, targets = 2>(x)", ROW, 2, {}),
    "classifier": (
        f"c, y = ml.LinearClassifier<{LINEAR}, classlabels_ints = [0, 1]>(x)",
        ROW,
        2,
        {},
    ),
    "trees": (
        f"""t = ml.TreeEnsembleRegressor<{TREE}, n_targets = 1, target_treeids = [0, 0],
        target_nodeids = [1, 2], target_ids = [0, 0], target_weights = [1.5, -2.0]>(x)
        y = Add(t, x)""",
        ROW,
        2,
        {},
    ),
    "fused gemm": ('y = ms.FusedGemm<activation = "Relu">(x, w)', ROW, 2, {"w": (3, 5)}),
    "distances": ("y = ms.CDist(x, w)", ROW, 2, {"w": (5, 3)}),
    "fused matmul": ("y = ms.FusedMatMul<transB = 1>(x, x)", TOKENS, 3, {}),
    "inverse": ("t = Add(x, w)  y = ms.Inverse(t)", IMAGE, 4, {"w": 9 * np.eye(4, dtype="f")}),
    "attention": (
        "y = ms.Attention<num_heads = 2>(x, w, b)",
        TOKENS,
        3,
        {"w": (16, 48), "b": (48,)},
    ),
    "heads": (
        "y = ms.MultiHeadAttention<num_heads = 2>(x, x, x, , mask, bias)",
        TOKENS,
        3,
        {"mask": np.int32([[1, 1, 1, 0]]), "bias": (1, 2, 4, 4)},
    ),
    "first prompt": (GROUPED.format(", "), TOKENS, 3, {"last": np.int32([3]), "all": np.int32(4)}),
    "next token": (
        GROUPED.format("past, past"),
        [1, 1, 16],
        3,
        {"past": (1, 2, 2, 8), "last": np.int32([2]), "all": np.int32(3)},
    ),
    "rotary": (
        "y = ms.RotaryEmbedding(x, at, cos, sin)",
        TOKENS,
        3,
        {"at": ints([3, 1, 0, 2]), "cos": (8, 4), "sin": (8, 4)},
    ),
    "embedding": (
        """ids = ArgMax<axis = 2, keepdims = 0>(x)  i = Cast<to = 6>(ids)
        y, m = ms.EmbedLayerNormalization(i, , words, places, , gain, gain)""",
        TOKENS,
        3,
        {"words": (16, 8), "places": (4, 8), "gain": (8,)},
    ),
    "quantised concat": (
        QUANTISED.format("r = ms.QLinearConcat<axis = 1>(step, at, q, step, at, q, step, at)"),
        TOKENS,
        3,
        BYTES,
    ),
    "quantised softmax": (
        QUANTISED.format("r = ms.QLinearSoftmax<axis = 1, opset = 13>(q, step, at, step, at)"),
        ROW,
        2,
        BYTES,
    ),
    "loss": (
        'y = SoftmaxCrossEntropyLoss<reduction = "none">(x, labels)',
        [1, 3, 2],
        2,
        {"labels": ints([2, 0])},
    ),
    "image scaler": ("y = ImageScaler<scale = 2.0, bias = [1.0, -1.0]>(x)", IMAGE, 4, {"opset": 8}),
    "crop": ("y = Crop<border = [1, 1, 1, 1]>(x)", IMAGE, 4, {"opset": 8}),
    "affine": ("y = Affine<alpha = 2.0, beta = 1.0>(x)", IMAGE, 4, {"opset": 8}),
}


@pytest.mark.parametrize(("body", "shape", "rank", "more"), WITH_A_RULE.values(), ids=WITH_A_RULE)
def test_an_operator_with_a_rule_takes_the_whole_batch(body, shape, rank, more, tmp_path):
    assert rebatched(model_of(body, shape, rank, **more), shape, tmp_path).gears[0].notes == []


COPIED = {
    "own scale": (
        """q, s, z = DynamicQuantizeLinear(x)  m = MatMulInteger(q, w, z)  f = Cast<to = 1>(m)
        t = Mul(s, step)  y = Mul(f, t)""",
        ROW,
        2,
        {"w": np.int8([[9, -7], [3, 50], [-20, 1]]), "step": np.float32(0.01)},
    ),
    "sizes that depend on the data": (
        """on = Greater(x, zero)  at = NonZero(on)  t = Transpose(at)  v = GatherND(x, t)
        e = Exp(v)  y = ScatterND(x, t, e)""",
        TOKENS,
        3,
        {"zero": np.float32(0)},
    ),
    "a branch on each sample's scale": (
        """q, s, z = DynamicQuantizeLinear(x)  big = Greater(s, limit)
        y = If(big) <then_branch = a () => (float[1,3] p) { p = Neg(x) },
                     else_branch = b () => (float[1,3] r) { r = Exp(x) }>""",
        ROW,
        2,
        {"limit": np.float32(0.007)},
    ),
    "time-major": (
        """t = Transpose<perm = [1, 0, 2]>(x)  q, s, z = DynamicQuantizeLinear(t)
        u = DequantizeLinear(q, s, z)  y = Transpose<perm = [1, 0, 2]>(u)""",
        TOKENS,
        3,
        {},
    ),
    "later prompt": (
        GROUPED.format("past, past"),
        TOKENS,
        3,
        {"past": (1, 2, 2, 8), "last": np.int32([5]), "all": np.int32(6)},
    ),
    "features as a vector": (
        "v = Squeeze(x, first)  n = ml.Normalizer(v)  y = Unsqueeze(n, first)",
        ROW,
        2,
        {"first": ints(0)},
    ),
}


@pytest.mark.parametrize(("body", "shape", "rank", "weights"), COPIED.values(), ids=COPIED)
def test_an_operator_without_a_rule_is_copied(body, shape, rank, weights, tmp_path):
    converted = rebatched(model_of(body, shape, rank, **weights), shape, tmp_path)
    assert "copied for each of the 3 samples" in converted.gears[0].notes[0]


@pytest.mark.parametrize("op", ["LSTM", "Relu", "Reshape", "If"])
def test_a_custom_operator_is_not_taken_for_its_namesake(op, tmp_path):
    model = model_of(f"t = vendor.{op}(x)  y = Relu(t)", TOKENS, 2)
    model.graph.value_info.append(onnx.helper.make_tensor_value_info("t", 1, [1, 7]))
    converted = convert(model, tmp_path, {"x": [3, 4, 16]}, {"x": [1, 8, 16]}, verify=False)
    assert (converted.ops()[op], converted.output_shapes()) == (3 + (op == "Relu"), {"y": [3, 7]})
    assert converted.gears[1].error_kind == "unsupported"


def test_an_output_whose_size_depends_on_the_data_is_refused_by_name(tmp_path):
    model = model_of("at = NonZero(x)  y = Cast<to = 1>(at)", ROW, 2)
    [gear] = convert(model, tmp_path, {"x": [2, 3]}).gears
    assert gear.error_kind == "unsupported"
    assert "through NonZero 'at'" in gear.error


@pytest.mark.parametrize(
    ("node", "kind", "cause"),
    [
        ("q, s, z = DynamicQuantizeLinear(x)", "invalid_gear", "DynamicQuantizeLinear 'q' mixes"),
        ("p, q = MaxPool<kernel_shape = [1]>(x)", "unsupported", "MaxPool 'p' has no batch rule"),
    ],
)
def test_a_fixed_batch_above_one_is_not_copied(node, kind, cause, tmp_path):
    model = model_of(f"{node}  y = Cast<to = 1>(q)", [2, 1, 3], 3)
    [gear] = convert(model, tmp_path, {"x": [4, 1, 3]}).gears
    assert gear.error_kind == kind
    assert cause in gear.error


def test_a_classifier_gives_a_map_for_each_sample(tmp_path):
    body = f"""c, p = ml.LinearClassifier<{LINEAR}, classlabels_ints = [0, 1]>(x)
        y = ml.ZipMap<classlabels_int64s = [0, 1]>(p)"""
    model = model_of(body, ROW, 1)
    scores = onnx.helper.make_map_type_proto(7, onnx.helper.make_tensor_type_proto(1, []))
    model.graph.output[0].type.CopyFrom(onnx.helper.make_sequence_type_proto(scores))
    path, x = convert(model, tmp_path, {"x": [3, 3]}).assert_passed().path(), noise({"x": (3, 3)})
    singles = [run(model, {"x": sample[None]})["y"][0] for sample in x["x"]]
    assert run(path, x)["y"] == [pytest.approx(single, abs=1e-5) for single in singles]
