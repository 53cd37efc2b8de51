"""What `--target` leaves for the host."""

import json
import random

import numpy as np
import onnx
import pytest

import gearsweep
from gearsweep_workers.onnx.write import OnnxWriter
from support.graphs import convert, noise, parse, run
from support.zoos import write

DETECTOR = """g (float[{batch},3,8,8] x, float[1] least, float[4] size)
    => (float[?,4] kept, float[{batch},5,8,8] raw) <
    int64[3] to = {{-1, 5, 64}}, int64[2] parts = {{4, 1}}, int64[1] most = {{5}},
    float[1] overlap = {{0.5}}, int64 last = {{2}}, int64[2] rows = {{-1, 4}}> {{
    raw = Conv(x, w)
    cells = Reshape(raw, to)
    corners, logits = Split<axis = 1>(cells, parts)
    boxes = Transpose<perm = [0, 2, 1]>(corners)
    scores = Sigmoid(logits)
    chosen = NonMaxSuppression(boxes, scores, most, overlap, least)
    at = Gather<axis = 1>(chosen, last)
    wide = Abs(size)
    flat = Reshape(boxes, rows)
    picked = Gather(flat, at)
    kept = Mul(picked, wide) }}"""
FEEDS = noise({"x": (1, 3, 8, 8), "size": (4,)}) | {"least": np.float32([0.3])}


def detector(batch=1):
    return parse(DETECTOR.format(batch=batch), w=(5, 3, 1, 1))


def leaving(*operators):
    return f'[[rules]]\noperators = {json.dumps(operators)}\nfate = "cpu"\n'


def tail_of(made, gear=0):
    return onnx.load(made.folder / made.gears[gear].tail_path)


def assert_pair_is(model, made, feeds):
    """Run the two files as a user would: by name, and with nothing between."""
    got = run(made.path(), feeds)
    if made.gears[0].tail_path:
        got |= run(made.folder / made.gears[0].tail_path, feeds | got)
    for name, want in run(model, feeds).items():
        np.testing.assert_allclose(got[name], want, atol=1e-5, strict=True)


@pytest.mark.parametrize("apart", [False, True])
def test_what_cannot_be_static_is_written_beside_a_gear_that_is(tmp_path, apart):
    made = convert(detector(), tmp_path, target="qnn", require=["static"], apart=apart)
    [row] = made.assert_passed().gears
    assert [port.name for port in row.inputs] == ["x", "least", "size"]
    assert "NonMaxSuppression" not in made.ops()
    assert "Conv" not in {node.op_type for node in tail_of(made).graph.node}
    assert [port.name for port in tail_of(made).graph.output] == ["kept"]
    [listed] = json.loads((made.folder / "gears.json").read_text())["gears"]
    assert listed["tail_path"] == row.tail_path == "tail_0.onnx"
    assert_pair_is(detector(), made, FEEDS)


def test_without_a_target_nothing_is_cut(tmp_path):
    made = convert(detector(), tmp_path).assert_passed()
    assert made.ops()["NonMaxSuppression"] == 1
    assert "tail" not in (made.folder / "gears.json").read_text()


@pytest.mark.parametrize(
    ("body", "tail"),
    [
        ("a = MatMul(x, w) b = Erf(a) y = Neg(b)", ["Erf", "Neg"]),
        ("a = Erf(x) b = MatMul(a, w) y = Erf(b)", ["Erf"]),
        ("a = MatMul(x, w) b = Erf(a) y = MatMul(b, w)", None),
        ("a = MatMul(x, w) b = Erf(a) y = MatMul(b, a)", None),
        ("a = MatMul(x, w) b = Erf(a) y = LayerNormalization(b, g)", None),
        ("a = Neg(x) y = Erf(a)", None),
        ("a = MatMul(x, w) y = Neg(a)", None),
    ],
)
def test_a_tail_holds_no_layer_and_leaves_the_npu_one(tmp_path, body, tail):
    model = parse(f"g (float[4,4] x) => (float[4,4] y) {{ {body} }}", w=(4, 4), g=(4,))
    made = convert(model, tmp_path, target=leaving("Erf")).assert_passed()
    assert (made.gears[0].tail_path and [n.op_type for n in tail_of(made).graph.node]) == tail


def test_no_tail_is_cut_if_the_gear_would_not_be_static_for_it(tmp_path):
    text = """g (float[4,4] x) => (float[?,4] y) <int64 axis = {1}, float zero = {0}> {
        first = Gather<axis = 1>(x, axis) on = Greater(first, zero)
        rows = Compress<axis = 0>(x, on) a = MatMul(rows, w) y = Erf(a) }"""
    made = convert(parse(text, w=(4, 4)), tmp_path, target=leaving("Erf"))
    assert (made.gears[0].status, made.gears[0].tail_path) == ("ok", None)


@pytest.mark.parametrize("seed", range(25))
def test_any_pair_gives_its_sources_outputs(tmp_path, seed):
    rng, names, lines = random.Random(seed), ["x", "z"], []
    for at in range(rng.randint(4, 10)):
        a, b = rng.choice(names[-3:]), rng.choice([*names, "w"])
        forms = [f"MatMul({a}, w)", f"Erf({a})", f"Add({a}, {b})", f"Tanh({a})", f"Erf({b})"]
        lines.append(f"v{at} = {rng.choice(forms if at else forms[:1])}")
        names.append(f"v{at}")
    outputs = ", ".join(f"float[4,4] {n}" for n in sorted({names[-1], *rng.sample(names[2:], 2)}))
    text = f"g (float[4,4] x, float[4,4] z) => ({outputs}) {{ {' '.join(lines)} }}"
    model = parse(text, w=(4, 4))
    made = convert(model, tmp_path, target=leaving("Erf"), apart=seed % 2).assert_passed()
    assert_pair_is(model, made, noise({"x": (4, 4), "z": (4, 4)}))
    if made.gears[0].tail_path:
        assert "MatMul" not in {node.op_type for node in tail_of(made).graph.node}


def test_noise_is_drawn_once_for_the_gear_and_its_tail(tmp_path):
    text = """g (float[4,4] x) => (float[4,4] y) {
        n = RandomNormalLike(x) a = MatMul(n, w) b = Erf(a) y = Add(b, n) }"""
    made = convert(parse(text, w=(4, 4)), tmp_path, target=leaving("Erf"))
    assert [node.op_type for node in tail_of(made).graph.node] == ["Erf", "Add"]


def _other_overlap(tail):
    [tensor] = [each for each in tail.graph.initializer if each.name == "overlap"]
    tensor.CopyFrom(onnx.numpy_helper.from_array(np.float32([0]), "overlap"))


def _other_type(tail):
    tail.graph.input[0].type.tensor_type.elem_type = onnx.TensorProto.DOUBLE


def _other_node(gear):
    next(node for node in gear.graph.node if node.op_type in ("Sigmoid", "Tanh")).op_type = "Sin"


@pytest.mark.parametrize(
    ("file", "edit"), [("tail_0", _other_overlap), ("tail_0", _other_type), ("gear_0", _other_node)]
)
def test_a_fault_in_either_file_fails_the_gear_and_leaves_no_tail(
    tmp_path, monkeypatch, file, edit
):
    write_file = OnnxWriter.write

    def write_edited(self, model, stem):
        path = write_file(self, model, stem)
        if stem == file:
            edit(proto := onnx.load(path, load_external_data=False))
            onnx.save(proto, path)
        return path

    monkeypatch.setattr(OnnxWriter, "write", write_edited)
    gears = ({"x": [batch, 3, 8, 8]} for batch in (1, 2))
    made = convert(detector("N"), tmp_path, *gears, target="qnn")
    wrong, right = made.gears
    assert (wrong.verification, wrong.tail_path, right.verification) == ("mismatch", None, "passed")
    assert [path.name for path in made.folder.glob("tail*")] == ["tail_1.onnx"]
    assert file == "gear_0" or wrong.error_stage == "tail"


@pytest.fixture
def swept(tmp_path, out):
    def sweep(model, **options):
        path = write(tmp_path / "a.onnx", model.SerializeToString())
        return gearsweep.convert(path, out, **{"target": "qnn"} | options)

    return sweep


@pytest.mark.parametrize(
    "options",
    [{}, {"io_layout": {"x": "NHWC", "raw": "NHWC"}}, {"precision": "fp16", "output_type": "FP16"}],
)
def test_runner_runs_both_whatever_became_of_the_gears_ports(swept, out, options):
    text = """g (float[N,3,4,6] x, float[N,1,1,1] gain) => (float[N,3,4,6] y, float[N,3,4,6] raw) {
        raw = Conv(x, w) e = Erf(raw) a = Add(e, x) y = Mul(a, gain) }"""
    model = parse(text, w=(3, 3, 1, 1))
    sweep = swept(model, target=leaving("Erf"), dim={"N": [1, 4]}, check_padding=True, **options)
    assert sweep.gears["verification"].to_pylist() == ["passed"] * 2
    assert all((out / path).exists() for path in sweep.gears["tail_path"].to_pylist())
    feeds = noise({"x": (3, 3, 4, 6), "gain": (3, 1, 1, 1)})
    got, want = gearsweep.Runner(out / "models/a.onnx").run(feeds), run(model, feeds)
    assert list(got) == list(want)
    for name, value in want.items():
        np.testing.assert_allclose(got[name], value, atol=2e-2 if "precision" in options else 1e-5)


def test_runner_gives_only_the_sources_outputs(swept, out):
    swept(detector())
    got, want = gearsweep.Runner(out / "models/a.onnx").run(FEEDS), run(detector(), FEEDS)
    assert list(got) == ["kept", "raw"]
    np.testing.assert_allclose(got["kept"], want["kept"], atol=1e-5)


def test_a_back_end_gets_the_gear_alone_and_the_sources_values_at_the_cut(swept):
    pytest.importorskip("onnxruntime_qnn")
    sweep = swept(detector(), backend="qnn", require="passed,static,npu")
    [row] = sweep.backends.to_pylist()
    assert (row["verification"], row["cpu_nodes"]) == ("passed", [])
    assert sweep.gears["status"].to_pylist() == ["ok"]


def test_a_verdict_is_kept_only_with_the_same_tail(swept, tmp_path, monkeypatch):
    def verified_at(sweep):
        return [row["started"] for row in sweep.stages.to_pylist() if row["stage"] == "verify"]

    write(
        tmp_path / "mine.py",
        "def same(model): return model\n"
        "def other(model):\n"
        "    next(n for n in model.graph.node if n.op_type == 'Abs').op_type = 'Neg'\n"
        "    return model\n",
    )
    monkeypatch.chdir(tmp_path)
    first = verified_at(swept(detector(), passes="mine:same"))
    assert verified_at(swept(detector(), passes="mine:same", require="static")) == first
    assert swept(detector(), passes="mine:other").gears["verification"].to_pylist() == ["mismatch"]


def test_a_tail_is_never_silently_left_out(swept):
    [row] = swept(detector(), merge=True).models.to_pylist()
    assert (row["merged_path"], row["status"]) == (None, "ok")
    assert row["notes"] == ["no merged model was written, because a gear has a tail"]
    with pytest.raises(gearsweep.UsageError, match="tail"):
        gearsweep.make_gears(detector(), target="qnn")
