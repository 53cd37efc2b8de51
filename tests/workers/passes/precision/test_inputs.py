"""What `--precision` chooses must hold on inputs that it has not seen."""

import numpy as np
import onnx
import pytest

import gearsweep
from gearsweep_workers.contract.options import InputValues
from gearsweep_workers.contract.rows import TriedRange
from support.graphs import convert, parse, run
from support.narrow_cases import run_rounded

RANDOM = np.random.default_rng(5)
FREQUENCIES = np.geomspace(1, 1e-3, 16, dtype=np.float32)


def error(source, gear, feeds, tmp_path):
    want, got = run(source, feeds)["y"], run_rounded(onnx.load(gear), feeds, tmp_path)["y"]
    return np.nan_to_num(np.abs(want - got).max() / np.abs(want).max(), nan=np.inf)


def normalised(port):
    """Divide by the root mean square, whose squares overflow on all but small numbers."""
    return parse(
        f"""g ({port} x) => (float{port[port.index("[") :]} y) {{
            f = Cast<to = 1>(x)  a = Mul(f, k)  s = Mul(a, a)  m = ReduceMean(s)  r = Sqrt(m)
            y = Div(a, r)
        }}""",
        k=np.float32(3),
    )


def embedding(port, start="f = Cast<to = 1>(x)", **constants):
    return parse(
        f"""g ({port} x) => (float[2, 4, 8] y) {{
            {start}  u = Reshape(f, column)  a = Mul(u, rates)  s = Sin(a)  y = MatMul(s, w)
        }}""",
        column=np.array([2, 4, 1]),
        rates=FREQUENCIES,
        w=(16, 8),
        **constants,
    )


CASES = {
    "picture": (normalised("float[1, 3, 8, 8]"), (1, 3, 8, 8), 0, 255),
    "channels last": (normalised("float[2, 8, 8, 3]"), (2, 8, 8, 3), 0, 255),
    "grey": (normalised("float[5, 8, 8]"), (5, 8, 8), 0, 255),
    "video": (normalised("float[1, 5, 3, 8, 8]"), (1, 5, 3, 8, 8), 0, 255),
    "integer pixels": (normalised("int32[1, 3, 8, 8]"), (1, 3, 8, 8), 0, 255),
    "audio": (normalised("float[2, 400]"), (2, 400), -9000, 9000),
    "quiet audio": (normalised("float[1, 1, 400]"), (1, 1, 400), -1e-4, 1e-4),
    "samples": (normalised("int16[400]"), (400,), -9000, 9000),
    "positions": (embedding("int64[2, 4]"), (2, 4), 3000, 30000),
    "timesteps": (embedding("float[8]"), (8,), 100, 1000),
}


@pytest.mark.parametrize(("model", "shape", "low", "high"), CASES.values(), ids=CASES)
def test_it_holds_over_the_range_that_an_input_has_in_practice(model, shape, low, high, tmp_path):
    result = convert(model, tmp_path, precision="fp16").assert_passed()
    dtype = onnx.helper.tensor_dtype_to_np_dtype(model.graph.input[0].type.tensor_type.elem_type)
    feeds = {"x": RANDOM.uniform(low, high, shape).astype(dtype)}
    assert error(model, result.path(), feeds, tmp_path) < 0.01
    assert any(each.low <= low and high <= each.high for each in result.gears[0].precision_ranges)


def test_positions_end_at_the_models_limit(tmp_path):
    start = "e = Gather(table, x) c = Cast<to = 1>(x) f = Add(c, e)"
    model = embedding("int64[2, 4]", start, table=(2048,))
    (row,) = convert(model, tmp_path, precision="fp16").assert_passed().gears
    assert row.precision_ranges == [TriedRange("x", "positions", 0, end) for end in (1000, 2048)]
    assert row.narrow_weight_share > 0


def test_an_offset_of_positions_is_stretched(tmp_path):
    start = "end = Add(x, eight) r = Range(x, end, one) f = Cast<to = 1>(r)"
    model = embedding("int64", start, eight=np.array(8), one=np.array(1))
    result = convert(model, tmp_path, precision="fp16").assert_passed()
    assert error(model, result.path(), {"x": np.array(5001)}, tmp_path) < 0.01


def test_the_users_values_are_taken_at_their_word(tmp_path):
    values = {"x": InputValues(range=(-1, 1))}
    (row,) = convert(CASES["picture"][0], tmp_path, precision="fp16", values=values).gears
    assert (row.precision_ranges, row.kept_nodes) == ([], [])


@pytest.mark.parametrize(
    "text",
    [
        "g (float[1, 3, 8, 8] x) => (float[1, 3, 8, 8] y) { y = Exp(x) }",
        "g (float[1, 4, 8, 8] past_key) => (float[1, 4, 8, 8] y) { y = Tanh(past_key) }",
        "g (int64[1, 8] mask) => (float[1, 8] y) { y = Cast<to = 1>(mask) }",
        """g (int64[1] n) => (float[N] y) { f = Cast<to = 1>(n) y = Expand(f, n) }""",
        """g (int64 n) => (float y) { f = Cast<to = 1>(n) y = Loop(n, "", f) <body = b
            (int64 i, bool go, float u) => (bool on, float v) {
                on = Identity(go) v = Neg(u) }> }""",
    ],
    ids=["infinite in float32", "a cache", "a mask", "a size", "trips"],
)
def test_what_has_no_such_range_is_not_stretched(text, tmp_path):
    (row,) = convert(parse(text), tmp_path, precision="fp16").gears
    assert (row.status, row.precision_ranges) == ("ok", [])


@pytest.mark.parametrize("seed", range(3))
def test_an_error_that_few_inputs_show_is_found(seed, tmp_path):
    """The logarithm of a filter's power is far off where the filter happens to give nearly 0."""
    random = np.random.default_rng(seed)
    model = parse(
        """g (float[2, 32] x) => (float[2, 8] y) {
            a = MatMul(x, w)  p = Mul(a, a)  l = Log(p)  y = MatMul(l, v)
        }""",
        w=random.standard_normal((32, 16), np.float32),
        v=random.standard_normal((16, 8), np.float32),
    )
    path = convert(model, tmp_path, precision="fp16").assert_passed().path()
    others = random.standard_normal((40, 2, 32), np.float32)
    assert max(error(model, path, {"x": x}, tmp_path) for x in others) < 0.01


def with_data(model, samples, sizes, tmp_path):
    (tmp_path / "data").mkdir()
    for at, x in enumerate(samples):
        np.savez(tmp_path / f"data/{at}.npz", x=x.astype(np.float32))
    onnx.save(model, source := tmp_path / "model.onnx")
    gears = [{"x": [1, size]} for size in sizes]
    options = {"gears": gears, "precision": "fp16", "data": tmp_path / "data"}
    rows = gearsweep.convert(source, tmp_path / "out", **options).gears.to_pylist()
    assert all(row["verification"] == "passed" and not row["precision_ranges"] for row in rows)
    return [{node["name"] for node in row["kept_nodes"]} for row in rows]


@pytest.mark.parametrize("sizes", [(8, 16), (16, 8)])
@pytest.mark.parametrize("quiet", [[], [RANDOM.normal(size=(1, 8))]], ids=["none", "quiet"])
def test_what_data_shows_of_one_gear_holds_for_all(sizes, quiet, tmp_path):
    model = parse("g (float[1, N] x) => (float[1, N] y) { s = Mul(x, x) y = Sqrt(s) }")
    loud_at_its_end = np.array([[*range(15), 900]])
    assert with_data(model, [loud_at_its_end, *quiet], sizes, tmp_path) == [{"s", "y"}] * 2


def test_data_for_a_small_gear_is_tried_at_the_size_of_a_large_one(tmp_path):
    model = parse("g (float[1, N] x) => (float[1, N] y) { s = ReduceL1(x) y = Div(x, s) }")
    kept = with_data(model, [RANDOM.uniform(500, 900, (1, 8))], (8, 100), tmp_path)
    assert kept == [set(), {"s", "y"}]


def test_every_set_that_steers_a_branch_in_verification_is_measured(tmp_path):
    """The last of the many values that `n` is tried at is the one that overflows."""
    tests = " ".join(f"e{at} = Equal(n, k{at}) c{at + 1} = Or(c{at}, e{at})" for at in range(4))
    model = parse(
        f"""g (float[8] x, int64 n) => (float[8] y) {{
            c0 = Less(n, k0) {tests} loud = Equal(n, k3) gain = Where(loud, high, low)
            a = Mul(x, gain) s = Mul(a, a) r = Sqrt(s)
            y = If(c4) <then_branch = t () => (float[8] p) {{ p = Neg(r) }},
                        else_branch = e () => (float[8] q) {{ q = Abs(r) }}>
        }}""",
        **{f"k{at}": np.array(10 * at + 10) for at in range(4)},
        high=np.float32(900),
        low=np.float32(1),
    )
    (row,) = convert(model, tmp_path, precision="fp16").assert_passed().gears
    assert "s" in {node.name for node in row.kept_nodes}


def test_a_gear_with_nothing_to_narrow_is_checked_as_closely_as_any(tmp_path):
    model = parse("g (float[8] x) => (bool[8] y) { y = IsNaN(x) }")
    plain = convert(model, tmp_path).gears[0]
    (row,) = convert(model, tmp_path, precision="fp16", keep_dtype="y").gears
    assert row.fingerprints == plain.fingerprints
    assert row.verification == plain.verification
