from dataclasses import replace

import numpy as np
import onnx
import pytest

import gearsweep
from gearsweep_workers.passes.precision import search
from gearsweep_workers.passes.precision.rewrite import retyped
from gearsweep_workers.runtimes.ort import Session
from support.graphs import LONG, all_nodes, convert, parse
from support.narrow_cases import BREAKING, mlp, types_of

FLOAT, FLOAT16, BFLOAT16 = (
    onnx.TensorProto.FLOAT,
    onnx.TensorProto.FLOAT16,
    onnx.TensorProto.BFLOAT16,
)


def kept(result, gear=0):
    return {node.name: node.reason for node in result.gears[gear].kept_nodes}


@pytest.mark.parametrize(("precision", "dtype"), [("fp16", FLOAT16), ("bf16", BFLOAT16)])
def test_a_sound_model_is_narrow_throughout_and_keeps_its_ports(precision, dtype, tmp_path):
    result = convert(
        mlp("h = Relu(a)"), tmp_path, {"x": [1, 64]}, {"x": [4, 64]}, precision=precision
    )
    result.assert_passed()
    assert types_of(result.proto(), "x y a h w v") == [FLOAT, FLOAT, *[dtype] * 4]
    assert result.ops()["Cast"] == 2
    row = result.gears[1]
    assert (row.narrow_weight_share, row.narrow_flop_share, row.kept_nodes) == (1, 1, [])
    assert 1e-4 < row.max_error <= row.precision_error
    assert (result.folder / "weights.bin").stat().st_size == 2 * 64 * 64 * 2
    assert (result.folder / "keep_dtype.txt").read_text() == "a\nh\ny\n" * (dtype == BFLOAT16)


@pytest.mark.parametrize("case", BREAKING.values(), ids=BREAKING)
def test_what_breaks_is_kept_and_the_products_are_not(case, tmp_path):
    result = convert(case.model, tmp_path, {"x": [4, 64]}, precision="fp16").assert_passed()
    assert case.culprit in kept(result)
    assert result.gears[0].narrow_weight_share > 0.95
    assert result.gears[0].precision_error <= 0.005
    listed = (result.folder / "keep_dtype.txt").read_text().split()
    assert kept(result).keys() <= set(listed) <= {n.name for n in all_nodes(result.proto().graph)}


def test_each_gear_is_measured_at_its_own_shapes(tmp_path):
    model = mlp(
        "b = Abs(a) c = Mul(b, k) s = ReduceSum(c) r = Div(c, s) h = Add(a, r)", k=np.float32(100)
    )
    result = convert(model, tmp_path, {"x": [1, 64]}, {"x": [32, 64]}, precision="fp16")
    assert kept(result.assert_passed(), 0) == {}
    assert "'s' reaches 1." in kept(result, 1)["s"]


def test_what_one_gear_keeps_stays_kept_and_no_weight_is_stored_twice(tmp_path):
    model = mlp("b = Abs(a) c = Mul(b, k) s = ReduceSum(c) h = Div(c, s)", k=np.float32(100))
    result = convert(model, tmp_path, {"x": [32, 64]}, {"x": [1, 64]}, precision="fp16")
    assert kept(result.assert_passed(), 1)["s"].startswith("in an earlier gear, 's' reaches")
    assert (result.folder / "weights.bin").stat().st_size == 2 * 64 * 64 * 2


@pytest.mark.parametrize("layout", ["onnx", "nhwc"])
def test_a_sound_gear_is_loaded_to_be_tried_then_rounded_and_as_it_is(
    layout, tmp_path, monkeypatch
):
    loads, load = [], Session.__init__
    monkeypatch.setattr(Session, "__init__", lambda *a, **k: loads.append(load(*a, **k)))
    text = "g (float[N, 4, 8, 8] x) => (float[N, 4, 6, 6] y) { c = Conv(x, w) y = Relu(c) }"
    gears = [{"x": [size, 4, 8, 8]} for size in (1, 2, 3)]
    model = parse(text, w=(4, 4, 3, 3))
    convert(model, tmp_path, *gears, precision="fp16", layout=layout, apart=False).assert_passed()
    assert len(loads) == 1 + 3 * len(gears)


def test_a_narrow_gear_is_held_to_its_declared_shapes(tmp_path, monkeypatch):
    def misdeclared(*arguments):
        model = retyped(*arguments)
        return replace(model, types=model.types | {"a": model.type("a")._replace(shape=(5, 64))})

    monkeypatch.setattr(search, "retyped", misdeclared)
    model = mlp("h = Tanh(a)")
    (row,) = convert(model, tmp_path, {"x": [4, 64]}, precision="fp16").gears
    assert "'a' is declared as [5,64]" in row.error


def test_a_sum_is_kept_without_the_branches_that_only_read_it(tmp_path):
    """Rounding a running total loses each small step, but a branch does not mind."""
    steps = (
        f"b{at} = Mul(t{at}, tiny) c{at} = Mul(b{at}, a) t{at + 1} = Add(t{at}, c{at})"
        for at in range(12)
    )
    model = mlp(
        f"t0 = Add(a, k) {' '.join(steps)} h = Sub(t12, k)",
        k=np.float32(1000),
        tiny=np.float32(1e-4),
    )
    result = convert(model, tmp_path, {"x": [4, 64]}, precision="fp16").assert_passed()
    assert set(kept(result)) == {"h", *(f"t{at}" for at in range(13))}


def test_what_a_step_keeps_in_excess_is_released(tmp_path, monkeypatch):
    model = mlp(
        " ".join(f"t{at} = Add(a, k{at}) s{at} = Sin(t{at})" for at in range(6))
        + " h = Sum(s0, s1, s2, s3, s4, s5)",
        **{f"k{at}": np.float32(100 if at == 0 else 2) for at in range(6)},
    )

    def keeping_all(self, plan, trial, error, _):
        return step(self, plan, trial, error, 100)

    step = search.Search._step
    monkeypatch.setattr(search.Search, "_step", keeping_all)
    monkeypatch.setattr(search, "_LEAST_LEFT", 0)
    result = convert(model, tmp_path, {"x": [4, 64]}, precision="fp16").assert_passed()
    assert set(kept(result)) == {"t0", "s0"}


def test_a_value_near_the_limit_is_kept_though_it_fits(tmp_path):
    model = mlp("t = Tanh(a) s = Mul(t, k) h = Div(s, k)", k=np.float32(50000))
    assert set(kept(convert(model, tmp_path, {"x": [4, 64]}, precision="fp16"))) == {"s", "h"}


def test_a_mask_and_an_epsilon_are_kept_though_no_input_shows_them(tmp_path):
    model = mlp(
        """never = Greater(a, far) m = Where(never, low, a) s = Softmax(m)
        e = Add(s, tiny) h = Sqrt(e)""",
        far=np.float32(1000),
        low=np.finfo(np.float32).min,
        tiny=np.float32(1e-12),
    )
    result = convert(model, tmp_path, {"x": [4, 64]}, precision="fp16").assert_passed()
    assert set(kept(result)) == {"m", "s", "e", "h"}


@pytest.mark.parametrize("token", [1, 31999])
def test_special_tokens_are_tried(token, tmp_path):
    table = np.random.default_rng(0).standard_normal((32000, 8), np.float32)
    table[token] = 300
    text = "g (int64[8] x) => (float[8, 8] y) { e = Gather(table, x) s = Mul(e, e) y = Sqrt(s) }"
    assert set(kept(convert(parse(text, table=table), tmp_path, precision="fp16"))) == {"s", "y"}


def test_the_range_comes_from_the_users_data(tmp_path):
    model = mlp("s = Mul(a, a) h = Sqrt(s)")
    x = np.random.default_rng(0).standard_normal((4, 64), np.float32)
    np.savez(tmp_path / "loud.npz", x=300 * x)
    onnx.save(model, source := tmp_path / "model.onnx")
    options = {"gears": [{"x": [4, 64]}], "precision": "fp16", "data": tmp_path / "loud.npz"}
    (row,) = gearsweep.convert(source, tmp_path / "out", **options).gears.to_pylist()
    assert (row["verification"], [n["name"] for n in row["kept_nodes"]]) == ("passed", ["s", "h"])


def test_a_cast_goes_where_the_tensor_is_smallest(tmp_path):
    model = parse(
        """g (float[64, 8] x) => (float[64, 8] y) {
            first = Gather(x, row)  a = Sigmoid(first)  y = Expand(a, shape)
        }""",
        row=np.array([0]),
        shape=np.array([64, 8]),
    )
    result = convert(model, tmp_path, precision="fp16").assert_passed()
    assert [n.op_type for n in result.proto().graph.node] == [
        "Gather",
        "Cast",
        "Sigmoid",
        "Cast",
        "Expand",
    ]


@pytest.mark.parametrize(
    "middle",
    [
        """h = Scan(a, steps) <num_scan_inputs = 1, body = b (float[4, 64] u, float[64] step)
            => (float[4, 64] inner) { inner = Add(u, step) }>""",
        """h = Loop(trips, "", a) <body = b (int64 i, bool go, float[4, 64] u)
            => (bool again, float[4, 64] inner) { again = Identity(go) inner = Sin(u) }>""",
        """s = ReduceMax<keepdims = 0>(x) c = Greater(s, zero) h = If(c) <
            then_branch = t () => (float[4, 64] inner) { inner = Sin(a) },
            else_branch = e () => (float[4, 64] other) { other = Neg(a) }>""",
    ],
    ids=["Scan", "Loop", "If"],
)
def test_a_narrow_type_passes_through_subgraphs_without_casts(middle, tmp_path):
    model = mlp(middle, steps=(100, 64), trips=np.array(5000), zero=np.float32(0))
    result = convert(model, tmp_path, {"x": [4, 64]}, precision_mode="force_fp16", tolerance=1)
    assert types_of(result.proto(), "inner h") == [FLOAT16, FLOAT16]
    assert result.ops()["Cast"] == 2


def test_a_branch_that_no_input_takes_is_not_narrowed_on_hope(tmp_path):
    model = mlp(
        """s = ReduceSum<keepdims = 0>(x) c = IsNaN(s) h = If(c) <
            then_branch = t () => (float[4, 64] rare) { rare = Exp(a) },
            else_branch = e () => (float[4, 64] usual) { usual = Sin(a) }>"""
    )
    result = convert(model, tmp_path, {"x": [4, 64]}, precision="fp16")
    assert kept(result) == {"rare": "it did not run on the inputs that were tried"}


def test_quantised_parts_and_own_casts_keep_their_meaning(tmp_path):
    model = mlp(
        """q = QuantizeLinear(a, scale) d = DequantizeLinear(q, scale) r = Sigmoid(d)
        whole = Cast<to = 6>(r) back = Cast<to = 1>(whole) h = Add(r, back)""",
        scale=np.float32(0.01),
    )
    result = convert(model, tmp_path, {"x": [4, 64]}, precision="fp16").assert_passed()
    assert types_of(result.proto(), "scale d r back h") == [*[FLOAT] * 4, FLOAT16]


def test_what_decides_a_size_is_kept(tmp_path):
    model = parse(
        """g (float[4] x) => (float[N] y) {
            e = Exp(x) s = ReduceSum(e) c = Ceil(s) n = Cast<to = 7>(c)
            top = ReduceMax(x) t = Tanh(top) y = Expand(t, n)
        }"""
    )
    result = convert(model, tmp_path, precision="fp16").assert_passed()
    assert kept(result) == dict.fromkeys("esc", "it decides the size of Expand 'y'")


def test_a_random_node_does_not_pass_for_an_error(tmp_path):
    model = mlp("r = RandomNormalLike(a) h = Add(a, r)")
    assert set(kept(convert(model, tmp_path, {"x": [4, 64]}, precision="fp16"))) == {"r"}


def test_an_opset_that_lacks_the_type_is_named(tmp_path):
    text = "g (float[1, 4, 8, 8] x) => (float[1, 4, 6, 6] y) { y = Conv(x, w) }"
    for opset, lack in ((11, "bfloat16"), (18, "bfloat16 Conv")):
        error = convert(parse(text, opset, w=(4, 4, 3, 3)), tmp_path, precision="bf16").row.error
        assert error.endswith(f"opset {opset} has no {lack}: add --opset 22")
    convert(parse(text, w=(4, 4, 3, 3)), tmp_path, precision="bf16", opset=22).assert_passed()


@pytest.mark.parametrize("layout", ["onnx", "nhwc", "ascend"])
def test_it_works_with_merge_and_each_layout(layout, tmp_path):
    model = parse(
        """g (float[N, 16, 8, 8] x) => (float[N, 16, 4, 4] y) {
            a = Conv(x, w) s = Mul(a, k) r = Div(s, k) y = Conv(r, w)
        }""",
        w=(16, 16, 3, 3),
        k=np.float32(1e5),
    )
    gears = {"x": [1, 16, 8, 8]}, {"x": [2, 16, 8, 8]}
    result = convert(model, tmp_path, *gears, precision="fp16", layout=layout, merge=True)
    assert result.assert_passed().row.merged_verification == "passed"
    listed = set((result.folder / "keep_dtype.txt").read_text().split())
    assert {"s", "s_gear_1"} <= listed
    merged, gear = onnx.load(result.folder / "merged.onnx"), result.proto()
    assert all(node.name for node in all_nodes(merged.graph))
    for node in gear.graph.node:
        is_wide = types_of(gear, node.output[0]) == [FLOAT] and node.op_type != "Cast"
        assert (node.name in listed) == is_wide


def test_a_conversion_that_layout_adds_between_kept_nodes_is_listed(tmp_path):
    model = parse(
        """g (float[1, 4, 8, 8] x) => (float[1, 4, 6, 6] y) { s = Mul(x, k) y = Conv(s, w) }""",
        w=(4, 4, 3, 3),
        k=np.float32(1e5),
    )
    result = convert(model, tmp_path, precision="fp16", layout="nhwc").assert_passed()
    assert result.ops()["Transpose"]
    listed = (result.folder / "keep_dtype.txt").read_text().split()
    assert listed == [node.name for node in result.proto().graph.node]


@pytest.mark.parametrize("seed", range(200 if LONG else 12))
def test_any_graph_comes_out_within_the_tolerance(seed, tmp_path):
    random, lines, names = np.random.default_rng(seed), [], ["a"]
    forms = "Add({},{})", "Sub({},{})", "Mul({},big)", "Mul({},small)", "Add({},big)", "Max({},{})"
    forms += "Sin({})", "Tanh({})", "Softmax({})", "MatMul({},w)", "Relu({})", "Neg({})"
    for at in range(8):
        lines.append(f"n{at} = " + random.choice(forms).format(names[-1], random.choice(names)))
        names.append(f"n{at}")
    model = mlp(" ".join(lines) + " h = Add(n7, a)", big=np.float32(300), small=np.float32(1e-3))
    (row,) = convert(model, tmp_path, {"x": [4, 64]}, precision="fp16").gears
    # A few of the graphs make numbers so large that the input is lost even in float32.
    assert row.verification == "passed" or "is the same on all inputs" in row.verification_reason
    assert row.max_error <= 0.005
