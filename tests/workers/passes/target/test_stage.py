from pathlib import Path

import numpy as np
import onnx
import pytest

from gearsweep_workers.contract.options import ModelOptions
from gearsweep_workers.contract.rows import BlockedNode
from gearsweep_workers.convert.checks import check_options
from gearsweep_workers.passes.target.npu import load_npu
from support.graphs import convert, parse

PRODUCT = (
    'g (float[2,3] x) => (float[2,3] y) { e = Einsum<equation = "ij,jk->ik">(x, w) y = Sin(e) }'
)


def test_a_rewrite_is_made_only_for_a_target_that_needs_it(tmp_path):
    model = parse(PRODUCT, w=(3, 3))
    assert convert(model, tmp_path, target="qnn").assert_passed().ops() == {"MatMul": 1, "Sin": 1}
    plain, suited = convert(model, tmp_path), convert(model, tmp_path, target="rank = 4")
    assert suited.path().read_bytes() == plain.path().read_bytes()


def test_a_quantised_sigmoid_stays_for_the_compiler_to_fuse(tmp_path):
    text = """g (uint8[4] q, float[4] x) => (float[4] y, float[4] z) {
        d = DequantizeLinear(q, s)  y = Sigmoid(d)  z = Sigmoid(x)
    }"""
    ops = convert(parse(text, s=np.float32(0.01)), tmp_path, target="qnn").assert_passed().ops()
    assert (ops["Sigmoid"], ops["Tanh"]) == (1, 1)


def test_what_is_left_is_listed(tmp_path):
    model = parse("g (float[2,3] x) => (float[2,3] y) { s = Sin(x) y = MatMul(s, w) }", w=(3, 3))
    (gear,) = convert(model, tmp_path, target="rknn").assert_passed().gears
    assert gear.blocked_nodes == [BlockedNode("s", "Sin", "cpu", "the NPU lacks this operator")]


def test_a_rewrite_that_leaves_more_on_the_cpu_is_dropped(tmp_path):
    text = "g (float[1,2,4,4] x, float[1,3,3,2] at) => (float[1,2,3,3] y) { y = GridSample(x, at) }"
    assert convert(parse(text), tmp_path, target="rknn").assert_passed().ops() == {"GridSample": 1}
    refusing = 'extends = "rknn"\nrules = [{operators = ["GridSample"], fate = "refused"}]'
    assert "GridSample" not in convert(parse(text), tmp_path, target=refusing).assert_passed().ops()


@pytest.mark.parametrize(
    ("own", "options", "opset", "ir_version"),
    [
        (23, {"target": "rknn"}, 19, 9),
        (14, {"target": "rknn"}, 14, 10),
        (23, {"target": "rknn", "opset": 12}, 12, 7),
        (23, {"target": "ascend"}, 13, 7),
    ],
)
def test_the_opset_is_the_latest_that_the_target_reads(tmp_path, own, options, opset, ir_version):
    model = parse("g (float[2] x) => (float[2] y) { y = Relu(x) }", own)
    made = convert(model, tmp_path, **options).assert_passed()
    assert (made.proto().opset_import[0].version, made.proto().ir_version) == (opset, ir_version)
    assert ("not measured" in str(made.gears[0].notes)) == (options["target"] == "ascend")


def test_an_opset_past_the_targets_is_refused_before_the_sweep():
    with pytest.raises(ValueError, match="up to 19, not 21"):
        check_options(ModelOptions(target="rknn", opset=21))


def test_a_target_may_want_its_weights_embedded(tmp_path):
    model = parse("g (float[1,64] x) => (float[1,64] y) { y = MatMul(x, w) }", w=(64, 64))
    made = convert(model, tmp_path, target="embedded_weights = true").assert_passed()
    assert onnx.load(made.path(), load_external_data=False).graph.initializer[0].raw_data


def test_the_default_layout_does_not_join_transposes_past_the_rank(tmp_path):
    text = """g (float[2,3,4,6] x) => (float[?,?,?,?] y) {
        a = Transpose<perm = [0,2,3,1]>(x)  b = Reshape(a, split)
        c = Transpose<perm = [0,1,3,2,4,5]>(b)  y = Reshape(c, joined)
    }"""
    model = parse(text, split=np.array([2, 2, 2, 2, 3, 3]), joined=np.array([2, 4, 6, 3]))
    made = convert(model, tmp_path, target="rank = 4").assert_passed()
    assert made.gears[0].blocked_nodes == []


def test_the_example_loads():
    npu = load_npu((Path(__file__).parents[4] / "configs/targets/nncase.toml").read_text())
    assert (npu.embedded_weights, npu.float16) == (True, False)
