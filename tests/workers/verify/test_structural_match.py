"""One run serves for a gear and its source only where it really is the source's too."""

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

from gearsweep_workers.runtimes.ort import Session
from gearsweep_workers.verify.runners import GearRunner
from gearsweep_workers.verify.source_runs import SourceRunner
from support.graphs import LONG, convert, edit_files, parse, run, scale
from support.random_layout_graphs import KINDS, RandomGraph

ATTENTION = """g (float[N,S,8] x) => (float[N,S,8] y)
    <int64[1] one = {1}, int64[1] two = {2}, int64[2] heads = {2, 4}, float half = {0.5}> {
    tied = Identity(w)  a = MatMul(x, tied)  same = Cast<to = 1>(a)
    size = Shape(same)  lead = Shape<end = 2>(a)  split = Concat<axis = 0>(lead, heads)
    b = Reshape(same, split)
    c = Transpose<perm = [0, 2, 1, 3]>(b)  d = Mul(c, half)  k = Transpose<perm = [0, 1, 3, 2]>(d)
    length = Slice(size, one, two)  count = Cast<to = 1>(length)
    e = MatMul(c, k)  f = Div(e, count)  g = Softmax<axis = 3>(f)  h = MatMul(g, c)
    i = Transpose<perm = [0, 2, 1, 3]>(h)  y = Reshape(i, size)
}"""
GEARS = [{"x": [1, 1, 8]}, {"x": [2, 4, 8]}]


@pytest.fixture
def source_runs(monkeypatch):
    runs, run = [], SourceRunner.run
    monkeypatch.setattr(SourceRunner, "run", lambda *args: runs.append(args) or run(*args))
    return runs


@pytest.mark.parametrize("weights", ["shared", "embedded"])
def test_the_source_is_not_run_for_a_gear_of_its_own_nodes(weights, source_runs, tmp_path):
    made = convert(parse(ATTENTION, w=(8, 8)), tmp_path, *GEARS, weights=weights).assert_passed()
    assert "Shape" not in made.ops() and made.ops()["Transpose"] < 3
    assert source_runs == []


def node_of(model, output):
    return next(node for node in model.graph.node if output in node.output)


def other_axis(model):
    node_of(model, "g").attribute[0].i = 2


def without_the_product(model):
    node = next(node for node in model.graph.node if node.op_type == "Mul")
    node.CopyFrom(helper.make_node("Identity", node.input[:1], node.output))


def reads_another_value(model):
    node_of(model, "g").input[0] = "e"


def other_opset(model):
    model.opset_import[0].version = 12  # In which Softmax works on all axes from its own.
    node_of(model, "g").attribute[0].i = 2


@pytest.mark.parametrize(
    "edit",
    [
        lambda model: scale(model, "w", 1.001),
        lambda model: scale(model, "count", 1.01),
        lambda model: scale(model, "half", 1.01),
        other_axis,
        without_the_product,
        reads_another_value,
        other_opset,
    ],
)
def test_a_file_that_differs_in_any_way_is_not_taken_for_its_source(edit, monkeypatch, tmp_path):
    edit_files(monkeypatch, edit)
    [gear] = convert(parse(ATTENTION, w=(8, 8)), tmp_path, GEARS[1]).gears
    assert gear.verification == "mismatch"


def test_a_later_gear_that_points_at_other_bytes_is_found(monkeypatch, tmp_path):
    def exchange(model):
        if model.graph.input[0].type.tensor_type.shape.dim[0].dim_value == 2:
            w, v = (next(t for t in model.graph.initializer if t.name == n) for n in "wv")
            w.name, v.name = "v", "w"

    text = "g (float[N,64] x) => (float[N,64] y) { a = MatMul(x, w)  y = MatMul(a, v) }"
    edit_files(monkeypatch, exchange, load_external_data=False)
    gears = convert(parse(text, w=(64, 64), v=(64, 64)), tmp_path, {"x": [1, 64]}, {"x": [2, 64]})
    assert [gear.verification for gear in gears.gears] == ["passed", "mismatch"]


def test_a_value_that_depends_on_the_data_may_not_be_folded(source_runs, monkeypatch, tmp_path):
    def fold(model):
        model.graph.node.remove(node_of(model, "rare"))
        model.graph.initializer.append(numpy_helper.from_array(np.zeros((2, 8), bool), "rare"))

    text = """g (float[N,8] x) => (float[N,8] y) <float far = {1000}>
        { rare = Greater(x, far)  y = Where(rare, far, x) }"""
    edit_files(monkeypatch, fold)
    convert(parse(text), tmp_path, {"x": [2, 8]})
    assert source_runs


def test_rebatched_gears_share_their_samples(monkeypatch, tmp_path):
    batches, run = [], Session.run
    monkeypatch.setattr(Session, "run", lambda s, f: batches.append(len(f["x"])) or run(s, f))
    text = "g (float[1,8] x) => (float[1,8] y) { y = MatMul(x, w) }"
    convert(
        parse(text, w=(8, 8)), tmp_path, {"x": [2, 8]}, {"x": [4, 8]}, apart=False
    ).assert_passed()
    assert batches.count(1) == 4 + 2  # The first gear is also tried on other inputs.


def test_outputs_that_stand_for_the_sources_are_the_sources_to_the_bit(monkeypatch, tmp_path):
    stood, run_for_source = [], GearRunner.run_for_source

    def noting(runner, feeds):
        if outputs := run_for_source(runner, feeds):
            stood.append((model, feeds, outputs))
        return outputs

    monkeypatch.setattr(GearRunner, "run_for_source", noting)
    seeds = range(2000 if LONG else 60)
    for seed in seeds:
        model = RandomGraph(seed).model(4 + seed % 14, KINDS)
        onnx.checker.check_model(model)
        convert(model, tmp_path)
    assert len({id(model) for model, _, _ in stood}) > len(seeds) // 2
    for model, feeds, outputs in stood:
        for name, want in run(model, feeds).items():
            assert want.tobytes() == outputs[name].tobytes()
