import numpy as np
import onnx
import pytest

from gearsweep_workers.runtimes.ort import CannotRun
from support.graphs import convert, noise, parse, run
from support.openvino_runs import compiled

LAYER = (
    "g (float[N,L,64] x) => (float[N,L,64] y, float[N,L,64] x) { h = MatMul(x, w)  y = Relu(h) }"
)


@pytest.mark.parametrize("opset", [8, 11, 18])
@pytest.mark.parametrize("count", [2, 40])
def test_the_merged_model_takes_every_gear_and_nothing_else(opset, count, tmp_path):
    gears = [{"x": [2, 3 + index, 64]} for index in range(count - 1)] + [{"x": [1, 4, 64]}]
    converted = convert(parse(LAYER, opset, w=(64, 64)), tmp_path, *gears, merge=True)
    assert converted.assert_passed().row.merged_verification == "passed"
    merged = converted.folder / converted.row.merged_path
    onnx.checker.check_model(merged, full_check=True)
    assert (converted.folder / "weights.bin").stat().st_size == 64 * 64 * 4
    assert run(merged, noise(gears[-1]))["y"].shape == (1, 4, 64)
    with pytest.raises(CannotRun, match="no gear has these input shapes"):
        run(merged, noise({"x": (3, 2, 64)}))  # As many elements as the first gear.


MANY_KINDS = """g (float[N,L] x) => (float[N,L] y, int64[N] at, float total, int32 count) {
    y = Softmax<axis = 1>(x)  at = ArgMax<axis = 1, keepdims = 0>(x)
    total = ReduceSum<keepdims = 0>(x)  count = Cast<to = 6>(total) }"""
GEARS = [{"x": [1, 64]}, {"x": [4, 8]}, {"x": [1, 8]}]


@pytest.mark.parametrize("opset", [9, 17])
def test_openvino_runs_each_gear_and_gives_no_results_for_other_shapes(opset, tmp_path):
    model = parse(MANY_KINDS, opset)
    merged = compiled(convert(model, tmp_path, *GEARS, merge=True).folder / "merged.onnx")
    for feeds in map(noise, GEARS):
        for got, want in zip(merged(feeds).values(), run(model, feeds).values(), strict=True):
            np.testing.assert_allclose(got, want, atol=1e-5, strict=True)
    for shape in [(2, 32), (8, 4), (2, 4), (3, 3)]:
        y, at, total, count = merged(noise({"x": shape})).values()
        assert np.isnan([*y.flat, total]).all()
        assert (at.size, count) == (0, -(2**31))


def test_embedded_weights_are_in_the_merged_file_once(tmp_path):
    gears = [{"x": [batch, 2, 64]} for batch in (1, 2, 3)]
    converted = convert(parse(LAYER, w=(64, 64)), tmp_path, *gears, merge=True, weights="embedded")
    assert 1 < (converted.folder / "merged.onnx").stat().st_size / (64 * 64 * 4) < 1.5


def test_a_baked_batch_is_merged_after_rebatching(tmp_path):
    model = parse(
        "g (float[1,2,3] x) => (float[1,6] y) <int64[2] flat = {1, 6}> { y = Reshape(x, flat) }"
    )
    converted = convert(model, tmp_path, {"x": [1, 2, 3]}, {"x": [4, 2, 3]}, merge=True)
    assert converted.assert_passed().row.merged_verification == "passed"


def test_an_output_that_is_listed_twice_is_merged(tmp_path):
    model = parse("g (float[N] x) => (float[N] y, float[N] y) { y = Sin(x) }")
    converted = convert(model, tmp_path, {"x": [2]}, {"x": [3]}, merge=True)
    assert converted.row.merged_verification == "passed"


def test_a_rank_that_a_tracer_assumed_is_merged(tmp_path):
    model = parse("""g (float[L] x) => (int64 y) <float zero = {0}> {
        on = Greater(x, zero)  at = NonZero(on)  y = Squeeze(at) }""")
    converted = convert(model, tmp_path, {"x": [14]}, {"x": [9]}, {"x": [15]}, merge=True)
    assert converted.row.merged_verification == "passed", converted.row.error


def test_nothing_is_merged_when_a_gear_fails(tmp_path):
    gears = {"x": [1, 2, 64]}, {"x": [1, 2, 65]}
    converted = convert(parse(LAYER, w=(64, 64)), tmp_path, *gears, merge=True)
    assert (converted.row.status, converted.row.merged_path) == ("failed", None)


@pytest.mark.parametrize(
    ("opset", "body"),
    [
        (6, "y = Neg(x)"),
        (1, "y = Neg<consumed_inputs = [0]>(x)"),
        (6, "y = Mul<broadcast = 1>(x, k)"),
    ],
)
def test_an_opset_too_old_to_pick_a_gear_in_is_raised(opset, body, tmp_path):
    model = parse(f"g (float[3,N] x) => (float[3,N] y) {{ {body} }}", opset, k=np.float32(-1))
    converted = convert(model, tmp_path, {"x": [3, 4]}, {"x": [3, 8]}, merge=True)
    assert converted.row.status == "ok", converted.row.error
    merged, feeds = converted.folder / "merged.onnx", noise({"x": (3, 8)})
    onnx.checker.check_model(merged, full_check=True)
    np.testing.assert_array_equal(run(merged, feeds)["y"], -feeds["x"])


def test_an_old_operator_of_another_meaning_is_refused_by_name(tmp_path):
    text = "g (float[3,N] x) => (float[3,N] y) { y = Add<broadcast = 1, axis = 0>(x, k) }"
    row = convert(parse(text, 6, k=(3,)), tmp_path, {"x": [3, 3]}, {"x": [3, 1]}, merge=True).row
    assert row.error_kind == "unsupported"
    assert "Add 'y' of opset 6" in row.error
