"""Norms and sums on hardware that computes everything in float16."""

import math
import random

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator

from gearsweep_workers.contract.options import InputValues
from support.graphs import convert, noise, parse, run

HALF = "float16 = true\n"
NO_ROW_SIZES = HALF + '[[rules]]\noperators = ["ReduceMax"]\nfate = "cpu"\n'
SQUARES = ("s = Mul(a, a)", "s = Pow(a, two)")
SPELT = {
    "rms": "{square} m = ReduceMean{axes}(s{ax}) p = Add(m, e) r = Sqrt(p) n = Div(a, r)",
    "rsqrt": "{square} m = ReduceMean{axes}(s{ax}) p = Add(e, m) r = Pow(p, root) n = Mul(r, a)",
    "reciprocal": """{square} m = ReduceSum(s, axes) q = Div(m, two) p = Max(q, e) r = Sqrt(p)
        i = Reciprocal(r) n = Mul(a, i)""",
    "layer": """u = ReduceMean{axes}(a{ax}) d = Sub(a, u) s = Mul(d, d)
        m = ReduceMean{axes}(s{ax}) p = Add(m, e) r = Sqrt(p) n = Div(d, r)""",
    "variance": """u = ReduceMean{axes}(a{ax}) uu = Mul(u, u) {square} m = ReduceMean{axes}(s{ax})
        v = Sub(m, uu) p = Add(v, e) r = Sqrt(p) d = Sub(a, u) n = Div(d, r)""",
    "l2": "r = ReduceL2{axes}(a{ax}) c = Clip(r, e) n = Div(a, c)",
    "flat": """m = ReduceSumSquare{flat}(a{ax}) r = Sqrt(m) k = Unsqueeze(r, axes) n = Div(a, k)""",
    "decibels": "{square} m = ReduceMean{axes}(s{ax}) p = Add(m, e) n = Log(p)",
    "shares": "b = Abs(a) c = Add(b, big) t = ReduceSum(c, axes) n = Div(c, t)",
    "ratio": """b = Abs(a) c = Add(b, big) t = ReduceSum(c, axes) m = ReduceMean(t)
        k = Div(t, m) f = Div(a, big) n = Mul(k, f)""",
}


def in_float16(path, feeds):
    """Run a file with each value rounded, and with the squares inside fused norms too."""
    model = onnx.load(path)
    values = {t.name: onnx.numpy_helper.to_array(t) for t in model.graph.initializer} | feeds
    opsets = {"": model.opset_import[0].version}
    with np.errstate(all="ignore"):
        for node in model.graph.node:
            given = {name: _rounded(values[name]) for name in node.input if name}
            first = given[node.input[0]]
            if "Normalization" in node.op_type and np.isinf(_rounded(first**2)).any():
                return {"y": np.nan}
            results = ReferenceEvaluator(node, opsets).run(None, given)
            if node.op_type == "ReduceL2":
                results = [np.sqrt(_rounded(results[0] ** 2))]
            values |= dict(zip(node.output, map(_rounded, results), strict=True))
    return values


def _rounded(x):
    return np.asarray(x).astype(np.float16).astype(np.float32) if x.dtype.kind == "f" else x


def error_of(path, model, feeds):
    want = run(model, feeds)["y"]
    error = np.abs(in_float16(path, feeds)["y"] - want).max() / np.abs(want).max()
    return error if np.isfinite(error) else math.inf


def loud(body, shape, gain, opset=18, **weights):
    constants = {"gain": gain, "two": 2, "root": -0.5, "e": 1e-5, "big": 20000}
    dims, any_dims = ",".join(map(str, shape)), ",".join("?" * len(shape))
    text = f"g (float[{dims}] x) => (float[{any_dims}] y) {{ a = Mul(x, gain) {body} y = Neg(n) }}"
    return parse(text, opset, **{n: np.float32(x) for n, x in constants.items()}, **weights)


def spelt(kind, rng, gain):
    shape = [rng.randint(6, 12) for _ in range(rng.randint(2, 4))]
    axes = rng.sample(range(len(shape)), rng.randint(1, len(shape) - 1))
    axes = [axis - len(shape) * rng.randint(0, 1) for axis in axes]
    opset = rng.choice([13, 18])
    words = {"axes": "", "flat": "<keepdims = 0>", "ax": ", axes"}
    if opset < 18:
        words = {"axes": f"<axes = {axes}>", "flat": f"<axes = {axes}, keepdims = 0>", "ax": ""}
    body = SPELT[kind].format(square=rng.choice(SQUARES), **words)
    return loud(body, shape, gain, opset, axes=np.array(axes)), shape


def assert_cured(model, shape, tmp_path, target):
    feeds = noise({"x": shape}, seed=5)
    assert error_of(convert(model, tmp_path).path(), model, feeds) > 0.1
    made = convert(model, tmp_path, target=target).assert_passed()
    assert error_of(made.path(), model, feeds) < 5e-3
    return made


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("target", [HALF, NO_ROW_SIZES], ids=["rows", "powers"])
@pytest.mark.parametrize("kind", SPELT)
def test_a_spelt_out_norm_or_sum_that_overflowed_is_right(tmp_path, kind, target, seed):
    rng = random.Random(f"{kind}{target}{seed}")
    made = assert_cured(*spelt(kind, rng, rng.uniform(400, 4000)), tmp_path, target)
    assert target == HALF or "ReduceMax" not in made.ops()


@pytest.mark.parametrize("target", [HALF, NO_ROW_SIZES], ids=["rows", "powers"])
@pytest.mark.parametrize(
    ("body", "weight"),
    [
        ("LayerNormalization(a, w)", (5,)),
        ("LayerNormalization<axis = 1, epsilon = 0.5>(a, w)", (4, 6, 5)),
        ("RMSNormalization<axis = -2>(a, w)", (6, 5)),
        ("InstanceNormalization(a, w, w)", (4,)),
        ("GroupNormalization<num_groups = 2>(a, w, w)", (4,)),
        ("LpNormalization<axis = 1>(a)", (1,)),
    ],
)
def test_a_fused_norm_that_overflowed_is_right(tmp_path, body, weight, target):
    model = loud(f"n = {body}", shape := (2, 4, 6, 5), 2000, 23, w=weight)
    made = assert_cured(model, shape, tmp_path, target)
    is_approximate = "ReduceMax" in made.ops()
    assert any("approximation" in note for note in made.gears[0].notes) == is_approximate


def test_a_norm_holds_for_rows_that_are_louder_and_quieter_than_any_measured(tmp_path):
    body = SPELT["rms"].format(square=SQUARES[1], axes="", ax=", axes")
    model = loud(body, (4, 32), 300, axes=np.array([1]))
    x = noise({"x": (4, 32)})["x"] * np.float32([[0], [1e-4], [1], [50]])
    assert error_of(convert(model, tmp_path, target=HALF).path(), model, {"x": x}) < 5e-3


@pytest.mark.parametrize("kind", ["rms", "variance", "l2"])
@pytest.mark.parametrize(("gain", "target"), [(1, HALF), (1000, "float16 = false\n")])
def test_nothing_is_rescaled_without_need(tmp_path, kind, gain, target):
    model, _ = spelt(kind, random.Random(0), gain)
    values = {"x": InputValues(range=(-2, 2))}
    made = convert(model, tmp_path, target=target, values=values).assert_passed()
    assert made.ops() == convert(model, tmp_path).ops()


def test_what_one_gear_needs_every_gear_gets(tmp_path):
    text = """g (float[N,8] x) => (float[1,8] y) { b = Abs(x) a = ReduceSum(b, first)
        r = ReduceL2(a, last) y = Div(a, r) }"""
    model = parse(text, first=np.array([0]), last=np.array([1]))
    made = convert(model, tmp_path, {"x": [1, 8]}, {"x": [400, 8]}, target=HALF).assert_passed()
    assert made.ops(0)["ReduceMax"] == made.ops(1)["ReduceMax"] == 1


def test_a_sum_that_cannot_be_made_to_fit_is_named(tmp_path):
    model = loud("b = Abs(a) n = ReduceSum(b)", (40, 40), 1000)
    model.graph.node[-1].op_type = "Sin"
    made = convert(model, tmp_path, target=HALF, verify=False)
    [note] = made.gears[0].notes
    assert note.startswith("'n' reaches") and note.endswith("float16 ends at 65504")


def test_a_bound_that_is_an_attribute_meets_the_true_value(tmp_path):
    body = "s = Mul(a, a) c = Clip<min = 5e5>(s) n = Sqrt(c)"
    convert(loud(body, (4, 8), 1000, opset=10), tmp_path, target=HALF).assert_passed()


@pytest.mark.parametrize("seed", range(40))
def test_any_arithmetic_after_a_square_keeps_its_meaning(tmp_path, seed):
    rng, names = random.Random(seed), ["b", "s"]
    lines = ["m = Abs(a) b = Add(m, gain) s = Mul(b, b)"]
    forms = """Add({},{}) Mul({},{}) Div({},{}) Max({},{}) Sqrt({}) Reciprocal({}) Pow({},root)
        ReduceSum({},axes) ReduceL2({},axes) ReduceMean({},axes) Div(two,{}) Mul({},two)
        Clip({},e)"""
    for at in range(rng.randint(2, 5)):
        operands = [names[-1], rng.choice([*names, "big"])]
        lines.append(f"v{at} = {rng.choice(forms.split()).format(*operands)}")
        names.append(f"v{at}")
    body = " ".join([*lines, f"n = {rng.choice(['Log', 'Neg'])}({names[-1]})"])
    model, feeds = loud(body, (4, 8), 300, axes=np.array([1])), noise({"x": (4, 8)}, seed=3)
    made = convert(model, tmp_path, target=rng.choice([HALF, NO_ROW_SIZES]), verify=False)
    assert made.ops() != convert(model, tmp_path, verify=False).ops()
    np.testing.assert_allclose(run(made.path(), feeds)["y"], run(model, feeds)["y"], 1e-5, 1e-5)
