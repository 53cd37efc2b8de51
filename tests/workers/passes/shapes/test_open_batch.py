"""A batch that is declared open, in graphs that do and do not live up to it."""

import re
import tomllib
from contextlib import suppress

import numpy as np
import onnx
import pytest

from gearsweep_workers.runtimes.ort import CannotRun
from support.graphs import LONG, convert, noise, parse, run
from support.random_graphs import Network
from support.zoos import invoke


def ints(*values):
    return np.array(values, np.int64)


def relabelled(body, output, batch="N", **weights):
    return parse(f"g (float[{batch},4,6] x) => (float{output} y) {{ {body} }}", **weights)


def ways_out(model, tmp_path, *gears, **options):
    """Return the two settings that a refusal names: to rebatch, and to leave as it is."""
    row = convert(model, tmp_path, *gears, **options).row
    assert row.error_kind == "unsupported"
    return [tomllib.loads(each) for each in re.findall("`(batch_axes = .*?)`", row.error)]


def assert_rebatched(model, tmp_path, size, baked=1):
    feeds, options = noise({"x": (size, 4, 6)}), {}
    with suppress(CannotRun):
        want = run(model, feeds)["y"]
        options, as_it_is = ways_out(model, tmp_path, {"x": [size, 4, 6]})
        kept = convert(model, tmp_path, {"x": [size, 4, 6]}, **as_it_is).assert_passed()
        np.testing.assert_array_equal(run(kept.path(), feeds)["y"], want, strict=True)
    converted = convert(model, tmp_path, {"x": [size, 4, 6]}, **options).assert_passed()
    x = noise({"x": (size * baked, 4, 6)})["x"]
    runs = np.concatenate([run(model, {"x": part})["y"] for part in np.split(x, size)])
    got = run(converted.path(), {"x": x[:size]})["y"]
    np.testing.assert_allclose(got, runs[: len(runs) // baked], atol=1e-5)
    assert f"only for a batch of {baked}" in converted.gears[0].notes[0]


def notes_of_a_gear_equal_to_its_source(model, tmp_path, size=3):
    converted = convert(model, tmp_path, {"x": [size, 4, 6]}).assert_passed()
    feeds = noise({"x": (size, 4, 6)})
    np.testing.assert_array_equal(run(converted.path(), feeds)["y"], run(model, feeds)["y"])
    return converted.gears[0].notes


BAKED = {
    "swallowed": (
        "r = Reshape(x, s)  y = Transpose<perm = [0, 2, 1]>(r)",
        "[N,?,4]",
        {"s": ints(1, 4, -1)},
    ),
    "flattened": ("f = Flatten<axis = 0>(x)  y = Gemm(f, w)", "[N,2]", {"w": (24, 2)}),
    "refused, with a stale output": ("y = Reshape(x, s)", "[1,24]", {"s": ints(1, 24)}),
    "class token": ("y = Concat<axis = 1>(w, x)", "[N,5,6]", {"w": (1, 1, 6)}),
    "resize": ("y = Resize(x, , , s)", "[N,4,12]", {"s": ints(1, 4, 12)}),
    "another name": ("y = Reshape(x, s)", "[rows,24]", {"s": ints(1, -1)}),
    "initial state": (
        """t = Transpose<perm = [1, 0, 2]>(x)  all, h = GRU<hidden_size = 5>(t, w, r, , , start)
        y = Transpose<perm = [1, 0, 2]>(h)""",
        "[N,1,5]",
        {"w": (1, 15, 6), "r": (1, 15, 5), "start": (1, 1, 5)},
    ),
}


@pytest.mark.parametrize("size", [2, 4])
@pytest.mark.parametrize(("body", "output", "weights"), BAKED.values(), ids=BAKED)
def test_a_baked_batch_of_one_is_rebatched_unasked_only_if_the_source_cannot_run(
    body, output, weights, size, tmp_path
):
    assert_rebatched(relabelled(body, output, **weights), tmp_path, size)


def test_a_mislabelled_output_does_not_stop_rebatching(tmp_path):
    model = relabelled("r = Reshape(x, s)  y = Relu(r)", "[N,6]", s=ints(4, 6))
    assert_rebatched(model, tmp_path, 3)


def test_a_batch_that_is_baked_into_one_branch_has_two_readings(tmp_path):
    model = parse(
        """g (float[N,4,6] x, bool flag) => (float[N,24] y) { y = If(flag) <
        then_branch = a () => (float[?,?] p) { p = Reshape(x, s) },
        else_branch = b () => (float[?,?] q) { f = Flatten(x)  q = Neg(f) }> }""",
        s=ints(1, 24),
    )
    gear, feeds = {"x": [3, 4, 6]}, noise({"x": (3, 4, 6)})
    for options, flag in zip(ways_out(model, tmp_path, gear), (True, False), strict=True):
        converted = convert(model, tmp_path, gear, **options).assert_passed()
        got = run(converted.path(), feeds | {"flag": np.array(flag)})["y"]
        np.testing.assert_array_equal(got, feeds["x"].reshape(3, 24) * (1 if flag else -1))


@pytest.mark.parametrize(
    "asked",
    [
        {"dim": {"batch_size": [8]}},
        {"input_shape": "x:8,4,6"},
        {"input_shape": "x:-1,4,6", "dynamic_batch_size": "8,3"},
    ],
)
def test_both_ways_out_work_for_the_frames_of_a_clip(asked, tmp_path):
    body = "clip = Reshape(x, s)  y = ReduceMean<keepdims = 0>(clip, time)"
    model = relabelled(body, "[batch_size,24]", "batch_size", s=ints(1, -1, 24), time=ints(1))
    feeds = noise({"x": (8, 4, 6)})
    frames = feeds["x"].reshape(8, 24)
    wanted = frames, frames.mean(0, keepdims=True)
    for options, want in zip(ways_out(model, tmp_path, **asked), wanted, strict=True):
        converted = convert(model, tmp_path, **asked, **options).assert_passed()
        np.testing.assert_allclose(run(converted.path(), feeds)["y"], want, atol=1e-6, strict=True)


def test_an_unnamed_batch_is_rebatched(tmp_path):
    assert_rebatched(relabelled("y = Reshape(x, s)", "[?,24]", "?", s=ints(1, -1)), tmp_path, 3)


@pytest.mark.parametrize("size", [1, 2, 5])
@pytest.mark.parametrize("rest", [24, -1])
def test_a_larger_baked_batch_is_found(size, rest, tmp_path):
    model = relabelled("y = Reshape(x, s)", "[N,24]", s=ints(3, rest))
    assert_rebatched(model, tmp_path, size, baked=3)


def test_every_input_with_the_batch_follows(tmp_path):
    model = parse(
        """g (float[5,batch,4] x, float[batch,4] bias, float[4] gain) => (float[batch,20] y)
        { a = Sum(x, bias, gain)  t = Transpose<perm = [1, 0, 2]>(a)  y = Reshape(t, s) }""",
        s=ints(1, -1),
    )
    options, _ = ways_out(model, tmp_path, {"x": [5, 3, 4]})
    assert options == {"batch_axes": {"x": 1, "bias": 0}}
    converted = convert(model, tmp_path, {"x": [5, 3, 4]}, **options).assert_passed()
    assert converted.output_shapes() == {"y": [3, 20]}


MISLABELLED = {
    "rows": ("y = Reshape(x, s)", "[N,6]", {"s": ints(-1, 6)}),
    "transposed": ("y = Transpose<perm = [1, 0, 2]>(x)", "[N,4,6]", {}),
    "stacked": ("y = Unsqueeze(x, s)", "[N,?,4,6]", {"s": ints(0)}),
    "stale": ("y = Relu(x)", "[1,4,6]", {}),
    "constant": ("y = Relu(w)", "[N,2]", {"w": (1, 2)}),
}


@pytest.mark.parametrize(("body", "output", "weights"), MISLABELLED.values(), ids=MISLABELLED)
def test_a_mislabelled_output_changes_nothing(body, output, weights, tmp_path):
    model = relabelled(body, output, **weights)
    converted, feeds = convert(model, tmp_path, {"x": [3, 4, 6]}), noise({"x": (3, 4, 6)})
    np.testing.assert_array_equal(run(converted.path(), feeds)["y"], run(model, feeds)["y"])
    assert converted.gears[0].notes == []


MIXING = {
    "first image": ("[culprit] y = Gather(x, at)", "[4,6]", {"at": np.int64(0)}),
    "first of a slice": ("[culprit] y = Slice(x, a, b)", "[1,4,6]", {"a": ints(0), "b": ints(1)}),
    "mean": ("[culprit] y = ReduceMean(x, s)", "[N,4,6]", {"s": ints(0)}),
    "softmax": ("[culprit] y = Softmax<axis = 0>(x)", "[N,4,6]", {}),
    "there and back": (
        "[culprit] r = Reshape(x, s)  t = Softmax<axis = 1>(r)  y = Reshape(t, back)",
        "[N,4,6]",
        {"s": ints(1, 4, -1), "back": ints(-1, 4, 6)},
    ),
    "running sum": ("[culprit] y = CumSum(x, at)", "[N,4,6]", {"at": np.int64(0)}),
    "layer norm": ("[culprit] y = LayerNormalization<axis = 0>(x, w)", "[N,4,6]", {"w": (6,)}),
    "mean and variance": ("[culprit] y = MeanVarianceNormalization<axes = [0]>(x)", "[N,4,6]", {}),
    "triangle": ("f = Flatten(x)  [culprit] y = Trilu(f)", "[N,24]", {}),
    "training": (
        "[culprit] y, m, v = BatchNormalization<training_mode = 1>(x, w, w, w, w)",
        "[N,4,6]",
        {"w": np.ones(4, np.float32)},
    ),
    "reversed": (
        "[culprit] y = Slice(x, back, end, zero, back)",
        "[N,4,6]",
        {"back": ints(-1), "end": ints(-99), "zero": ints(0)},
    ),
    "shifted": ("[culprit] y = Pad(x, pads)", "[N,4,6]", {"pads": ints(1, 0, 0, -1, 0, 0)}),
    "as time": (
        "[culprit] all = RNN<hidden_size = 6>(x, w, w)  y = Squeeze(all, one)",
        "[N,4,6]",
        {"w": (1, 6, 6), "one": ints(1)},
    ),
    "one scale": (
        "[culprit] q, s, z = DynamicQuantizeLinear(x)  y = DequantizeLinear(q, s, z)",
        "[N,4,6]",
        {},
    ),
    "merged with rows": (
        "r = Reshape(x, s)  [culprit] t = Softmax<axis = 0>(r)  y = Reshape(t, back)",
        "[N,4,6]",
        {"s": ints(-1, 6), "back": ints(-1, 4, 6)},
    ),
    "past an operator with no rule": (
        "p, at = MaxPool<kernel_shape = [1]>(x)  c = Cast<to = 1>(at)  s = Add(p, c)"
        "  [culprit] y = Softmax<axis = 0>(s)",
        "[N,4,6]",
        {},
    ),
    "all pairs": ("f = Flatten(x)  [culprit] y = Gemm<transB = 1>(f, f)", "[N,N]", {}),
}


@pytest.mark.parametrize(("body", "output", "weights"), MIXING.values(), ids=MIXING)
def test_a_source_that_mixes_samples_is_noted(body, output, weights, tmp_path):
    model = relabelled(body, output, **weights)
    [note] = notes_of_a_gear_equal_to_its_source(model, tmp_path)
    assert "mixes or drops samples" in note
    assert "'culprit'" in note
    assert convert(model, tmp_path, {"x": [1, 4, 6]}).gears[0].notes == []


@pytest.mark.parametrize(
    ("body", "output"),
    [
        ("y = Transpose<perm = [0, 2, 1]>(r)", "[1,?,4]"),
        ("t = Transpose<perm = [0, 2, 1]>(r)  y = Reshape(t, back)", "[N,6,4]"),
    ],
)
def test_samples_that_end_up_on_another_axis_are_noted(body, output, tmp_path):
    model = relabelled(f"r = Reshape(x, s)  {body}", output, s=ints(1, 4, -1), back=ints(-1, 6, 4))
    [note] = notes_of_a_gear_equal_to_its_source(model, tmp_path, size=2)
    assert "has all samples on axis 2" in note


def test_a_running_product_over_the_batch_is_in_the_summary(tmp_path):
    text = "g (float[N,4] x) => (float[N,4] y) { y = CumProd(x, at) }"
    onnx.save(parse(text, 26, at=np.int64(0)), tmp_path / "m.onnx")
    flags = ["--out", str(tmp_path / "out"), "--dim", "N=1,2,3"]
    said = invoke("convert", str(tmp_path / "m.onnx"), *flags).output
    assert said.count("Note: m.onnx: the source mixes or drops samples") == 1
    assert "CumProd 'y'" in said


def test_samples_that_only_a_larger_batch_loses_are_noted(tmp_path):
    model = relabelled("r = Relu(x)  y = Slice(r, a, b)", "[?,4,6]", a=ints(0), b=ints(4))
    gears = convert(model, tmp_path, dim={"N": [2, 3, 6, 4]}).gears
    assert [bool(gear.notes) for gear in gears] == [False, False, True, False]


def test_a_sequence_axis_is_no_batch(tmp_path):
    model = relabelled("y = Softmax<axis = 0>(x)", "[seq_len,4,6]", "seq_len")
    assert notes_of_a_gear_equal_to_its_source(model, tmp_path) == []


def test_a_table_that_is_too_short_is_no_baked_batch(tmp_path):
    body = "n = Shape<end = 1>(x)  rows = Slice(table, zero, n)  y = Add(x, rows)"
    model = relabelled(body, "[N,4,6]", table=(4, 4, 6), zero=ints(0))
    assert convert(model, tmp_path, {"x": [5, 4, 6]}).row.error_kind == "invalid_gear"


def test_the_last_row_of_a_table_is_no_baked_batch(tmp_path):
    model = parse(
        """g (float[T,8] x, float[P,8] past) => (float[T,8] y) {
        p = Shape<end = 1>(past)  t = Shape<end = 1>(x)  e = Add(p, t)  rows = Slice(table, p, e)
        y = Concat<axis = 1>(x, rows) }""",
        table=(16, 8),
    )
    assert convert(model, tmp_path, {"x": [2, 8], "past": [15, 8]}).row.error_kind == "invalid_gear"


def test_a_baked_batch_that_cannot_change_gives_both_reasons(tmp_path):
    body = "[fixed] r = Reshape(x, s)  [culprit] y = Softmax<axis = 0>(r)"
    error = convert(relabelled(body, "[N,24]", s=ints(1, 24)), tmp_path, {"x": [3, 4, 6]}).row.error
    assert "'fixed' cannot take" in error
    assert "'culprit' mixes" in error


def test_a_relabelled_random_graph_keeps_its_samples_apart_or_says_so(tmp_path):
    apart = 0
    for seed in range(1000 if LONG else 80):
        network = Network(seed, baked=1 if seed % 4 else None)
        source, model, (name, _, axis) = network.model(), network.model(), network.output
        model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "N"
        model.graph.output[0].type.tensor_type.shape.dim[axis].dim_param = "N"
        shape = [3, *network.input.dims[1:]]
        gear = {"x": shape, "flag": []}
        converted = convert(model, tmp_path, gear, verify=False, batch_axes={"x": 0})
        feeds = noise({"x": shape}) | {"flag": np.array(True)}
        if any("mixes" in note for note in converted.gears[0].notes):
            assert network.baked
            want = run(model, feeds)[name]
        else:
            alone = (feeds | {"x": row[None]} for row in feeds["x"])
            want = np.concatenate([run(source, each)[name] for each in alone], axis)
            apart += 1
        np.testing.assert_allclose(
            run(converted.path(), feeds)[name], want, atol=1e-4, err_msg=f"{seed=}"
        )
    assert apart >= 80
