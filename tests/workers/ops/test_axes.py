"""What is stated of an operator once reaches every pass."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from gearsweep_workers.files.side_files import SideFiles
from gearsweep_workers.ops.axes import ModelFacts, worked_axes
from gearsweep_workers.sources.onnx import OnnxSource
from gearsweep_workers.verify.hidden_leaks import padding_may_win
from gearsweep_workers.verify.index_ranges import index_ranges
from support.graphs import convert, noise, parse, run

SHAPE = (2, 3, 4, 5)


def read(proto, tmp_path):
    (path := tmp_path / "model.onnx").write_bytes(proto.SerializeToString())
    return OnnxSource(path, SideFiles(tmp_path)).model


def passes_that_follow(tmp_path, *flags):
    here = Path(__file__)
    paths = os.pathsep.join([str(here.parents[2]), *sys.path])
    command = [sys.executable, here.with_name("new_operator.py"), tmp_path, *flags]
    output = subprocess.check_output(command, env=os.environ | {"PYTHONPATH": paths})
    return {name for name, follows in json.loads(output).items() if follows}


def test_one_row_teaches_every_pass_a_new_operator(tmp_path):
    taught = {"shapes", "batch", "mixing", "size", "layout", "flops", "precision"}
    assert passes_that_follow(tmp_path, "--row") == taught
    assert passes_that_follow(tmp_path) == {"precision"}  # Which needs only the schema.


@pytest.mark.parametrize(
    ("opset", "text", "weights"),
    [
        (11, "Softmax(x)", {}),
        (11, "LogSoftmax<axis = 2>(x)", {}),
        (13, "Softmax(x)", {}),
        (13, "Softmax<axis = 1>(x)", {}),
        (18, "LpNormalization(x)", {}),
        (18, "MeanVarianceNormalization(x)", {}),
        (18, "CumSum(x, a)", {"a": np.int64(-2)}),
        (18, "LayerNormalization<axis = 2>(x, a)", {"a": (4, 5)}),
        (18, "ReduceSum(x)", {}),
        (18, "ReduceSum<noop_with_empty_axes = 1>(x)", {}),
        (11, "ReduceSum<axes = [-1, 1]>(x)", {}),
        (18, "Pad(x, a, , b)", {"a": [0, 1, 0, 0], "b": [0, -2]}),
        (18, 'Resize<mode = "linear">(x, , , a)', {"a": [2, 3, 4, 9]}),
        (18, 'Resize<mode = "linear", axes = [2]>(x, , a)', {"a": np.float32([2])}),
    ],
)
def test_an_element_reaches_other_positions_only_along_the_stated_axes(
    opset, text, weights, tmp_path
):
    proto = parse(f"g (float[2,3,4,5] x) => (float[?,?,?,?] y) {{ y = {text} }}", opset, **weights)
    x, start = noise({"x": SHAPE})["x"], (1, 1, 1, 1)
    nudged = x.copy()
    nudged[start] += 3
    before, after = (run(proto, {"x": each})["y"] for each in (x, nudged))
    reached = {int(axis) for axis in np.nonzero(np.argwhere(before != after) != start)[1]}
    model = read(proto, tmp_path)
    assert {axis % 4 for axis in worked_axes(ModelFacts(model), model.graph.nodes[0])} == reached


@pytest.mark.parametrize("move", ["Trilu(x)", "CastLike(x, x)", "Compress<axis = 0>(x, keep)"])
def test_ids_keep_their_range_through_any_move(move, tmp_path):
    text = f"g (int64[2,2] x) => (float[?,?,?] y) {{ i = {move}  y = Gather(table, i) }}"
    model = read(parse(text, table=(7, 3), keep=[True, False]), tmp_path)
    assert index_ranges(model) == {"x": (0, 7)}


@pytest.mark.parametrize(
    ("opset", "text", "may_win"),
    [
        (11, "Hardmax(x)", True),
        (13, "Hardmax(x)", False),
        (18, "ReduceMax(x)", True),
        (18, "ReduceMax<noop_with_empty_axes = 1>(x)", False),
    ],
)
def test_padding_can_win_only_along_the_axes_that_are_picked_from(opset, text, may_win, tmp_path):
    proto = parse(f"g (float[1,3,2] x) => (float[?,?,?] y) {{ y = {text} }}", opset)
    model, padded = read(proto, tmp_path), np.float32([[[0, 1], [2, 3], [9, 9]]])
    assert padding_may_win(model.graph.nodes[0], model, padded[:, :2], padded, "end", 0) == may_win


def test_a_share_of_an_old_softmax_may_be_scaled_by_any_axis_that_it_spans(tmp_path):
    text = """g (float[1,20,3] x) => (float[1,20,3] y) {
        shares = Softmax(x)  y = Mul(shares, c) }"""
    row = convert(parse(text, 11, c=np.float32(7.3)), tmp_path, {"x": [1, 40, 3]}).row
    assert "'c' = 7.3, which may stand for a size" in row.error


def test_scales_in_blocks_fix_every_axis(tmp_path):
    text = """g (float[1,4,6] x) => (int8[1,4,6] y) {
        y = QuantizeLinear<axis = 1, block_size = 2>(x, s, z) }"""
    model = parse(text, 21, s=np.ones((1, 2, 6), np.float32), z=np.zeros((1, 2, 6), np.int8))
    assert "has weights 's'" in convert(model, tmp_path, {"x": [1, 4, 8]}, verify=False).row.error


def quantised_layer(side, tail):
    text = f"""<ir_version: 10, opset_import: ["": 18, "com.microsoft": 1]>
    g (float[1,2,{side},{side}] x) => (float[1,3,{side},{side}] y) {{
        q, xs, xz = DynamicQuantizeLinear(x)  sums = ConvInteger(q, w, xz)
        biased = Add(sums, bias)  wide = Cast<to = 1>(biased)  {tail} }}"""
    weights = {"w": np.ones((3, 2, 1, 1), np.uint8), "bias": np.int32([[[16]], [[-15]], [[256]]])}
    return parse(text, **weights, s=np.float32(1 / 256), z=np.uint8(16))


@pytest.mark.parametrize(
    "tail",
    [
        "y = Mul(wide, s)",
        "both = Mul(xs, s)  y = Mul(wide, both)",
        """a = QuantizeLinear(wide, s, z)  b = com.microsoft.QLinearAdd(a, s, z, a, s, z, s, z)
        y = DequantizeLinear(b, s, z)""",
    ],
)
def test_the_bias_and_scales_of_a_quantised_layer_are_no_sizes(tail, tmp_path):
    gear = convert(quantised_layer(16, tail), tmp_path, {"x": [1, 2, 24, 24]}, verify=False)
    feeds = noise({"x": (1, 2, 24, 24)})
    truth = run(quantised_layer(24, tail), feeds)["y"]
    np.testing.assert_allclose(run(gear.path(), feeds)["y"], truth, rtol=1e-5)


def test_a_size_after_a_quantised_layer_is_still_doubted(tmp_path):
    model = quantised_layer(16, "real = Mul(wide, xs)  y = Mul(real, s)")
    assert "may stand for a size" in convert(model, tmp_path, {"x": [1, 2, 24, 24]}).row.error
