import random
import shlex

import numpy as np
import onnx
import pytest

from gearsweep_workers.contract.options import InputValues
from support.graphs import convert, noise, parse, run

DETECTOR = """g (float[{batch},6,8] x, float[1] least) => (float[?,4] kept) <
    int64[2] parts = {{4, 1}}, int64[1] most = {{3}}, float[1] overlap = {{0.5}},
    int64 last = {{2}}, int64[2] rows = {{-1, 4}}> {{
    [head] raw = MatMul(x, w)
    [split] boxes, logits = Split<axis = 2>(raw, parts)
    [score] odds = Sigmoid(logits)
    scores = Transpose<perm = [0, 2, 1]>(odds)
    [nms] chosen = NonMaxSuppression(boxes, scores, most, overlap, least)
    at = Gather<axis = 1>(chosen, last)
    flat = Reshape(boxes, rows)
    kept = Gather(flat, at) }}"""


def detector(batch=1):
    return parse(DETECTOR.format(batch=batch), w=(8, 5))


def advised(message):
    return shlex.split(message.partition("--out_nodes ")[2])[0]


@pytest.mark.parametrize(
    ("out_nodes", "names"),
    [
        ("scores;boxes", ["scores", "boxes"]),
        ("split:1; head:0;", ["logits", "raw"]),
        ("split;boxes;score:0", ["boxes", "logits", "odds"]),
    ],
)
def test_a_cut_gear_gives_the_sources_own_tensors(out_nodes, names, tmp_path):
    converted = convert(detector("N"), tmp_path, {"N": 2}, out_nodes=out_nodes)
    whole, feeds = detector("N"), noise({"x": (2, 6, 8)})
    whole.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    want, got = run(whole, feeds | noise({"least": (1,)})), run(converted.path(), feeds)
    assert list(got) == names
    for name in names:
        np.testing.assert_array_equal(got[name], want[name])
    assert converted.assert_passed().gears[0].dynamic_tensors == 0


def test_a_request_may_still_name_an_input_that_is_cut_off(tmp_path):
    values = {"least": InputValues(value=0.1)}
    gear = {"x": [2, 6, 8], "least": [1]}
    converted = convert(detector("N"), tmp_path, gear, out_nodes="boxes", values=values)
    assert [port.name for port in converted.assert_passed().gears[0].inputs] == ["x"]


def test_a_dynamic_tail_is_told_its_cure(tmp_path):
    [note] = convert(detector("N"), tmp_path, {"N": 2}, verify=False).gears[0].notes
    assert "before NonMaxSuppression 'nms'" in note
    cured = convert(detector("N"), tmp_path, {"N": 2}, out_nodes=advised(note), verify=False)
    assert cured.output_shapes() == {"boxes": [2, 6, 4], "scores": [2, 1, 6]}
    assert (cured.gears[0].dynamic_tensors, cured.gears[0].notes) == (0, [])


def test_a_refused_batch_is_told_its_cure(tmp_path):
    error = convert(detector(), tmp_path, {"x": [3, 6, 8]}).gears[0].error
    cured = convert(detector(), tmp_path, {"x": [3, 6, 8]}, out_nodes=advised(error))
    assert cured.assert_passed().output_shapes()["scores"] == [3, 1, 6]


def test_the_cure_leaves_out_every_fault_and_no_shape_arithmetic_is_an_output(tmp_path):
    model = parse("""g (float[1,4] x) => (float[1,4] a, float[1,4] b, float[1,4] c) {
        h = Sin(x)  size = Shape(h)  a = Softmax<axis = 0>(h)  k = Cos(h)  c = Abs(k)
        mean = ReduceMean<keepdims = 0>(k)  b = Expand(mean, size) }""")
    assert advised(convert(model, tmp_path, {"x": [2, 4]}).gears[0].error) == "h;c"


def test_no_cut_is_advised_that_would_leave_out_the_network(tmp_path):
    model = parse(
        """g (float[N,8] x, bool[N] keep) => (float[?,8] y) {
        h = Relu(x)  rows = Compress<axis = 0>(h, keep)  y = MatMul(rows, w) }""",
        w=(8, 8),
    )
    [gear] = convert(model, tmp_path, {"N": 4}, verify=False).gears
    assert gear.dynamic_tensors == 2
    assert "out_nodes" not in str(gear.notes)


PLUGIN = """<ir_version: 8, opset_import: ["": 17, "trt": 1]>
    g (float[N,4] x, bool c) => (float[N,4] z) { [act] "a;b" = Relu(x)  [other] "act:0" = Neg(x)
    odd = trt.Plugin("a;b")
    [pick] z = If(c) <then_branch = t () => (float[N,4] inner) { inner = Abs(odd) },
                      else_branch = e () => (float[N,4] same) { same = Neg(odd) }> }"""


def test_a_tail_that_cannot_be_loaded_does_not_hinder_verification(tmp_path):
    converted = convert(parse(PLUGIN), tmp_path, {"N": 2}, out_nodes="a;b;other").assert_passed()
    assert converted.output_shapes() == {"a;b": [2, 4], "act:0": [2, 4]}
    assert [each.domain for each in converted.proto().opset_import] == [""]


@pytest.mark.parametrize(
    ("out_nodes", "message"),
    [
        ("othre", "the nearest are 'other'"),
        ("other:1", "Neg 'other' has no such output"),
        ("inner", "lies inside If 'pick'"),
        ("act:0", "also stands for 'a;b'"),
        ("odd", "rank cannot be inferred"),
        (" ; ", "out_nodes is empty"),
    ],
)
def test_a_name_that_cannot_be_an_output_is_refused(out_nodes, message, tmp_path):
    row = convert(parse(PLUGIN), tmp_path, {"N": 2}, out_nodes=out_nodes).row
    assert message in row.error
    assert row.error_kind != "internal"


@pytest.mark.parametrize("seed", range(10))
def test_any_cut_of_a_random_graph_keeps_its_tensors(seed, tmp_path):
    draw, names, lines = random.Random(seed), ["x", "y"], []
    for index in range(12):
        op = draw.choice(["Add", "Mul", "Sub", "Max"])
        lines.append(f"t{index} = {op}({draw.choice(names)}, {draw.choice(names)})")
        names.append(f"t{index}")
    model = parse(f"g (float[N] x, float[N] y) => (float[N] t11) {{ {' '.join(lines)} }}")
    chosen = draw.sample(names[:-1], 3)
    converted = convert(model, tmp_path, {"N": 3}, out_nodes=";".join(chosen), verify=False)
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names[2:-1])
    feeds = noise({"x": (3,), "y": (3,)})
    got = run(converted.path(), {port.name: feeds[port.name] for port in converted.gears[0].inputs})
    want = feeds | run(model, feeds)
    assert all(np.array_equal(got[name], want[name]) for name in chosen)


@pytest.mark.parametrize(
    ("names", "outputs"), [("head_*", ["head_a", "head_b"]), ("y;/last/*", ["y", "head_b"])]
)
def test_a_glob_names_tensors_or_else_nodes(names, outputs, tmp_path):
    text = """g (float[2] x) => (float[2] y) {
        head_a = Neg(x)  ["/last/Abs"] head_b = Abs(x)  y = Add(head_a, head_b)
    }"""
    converted = convert(parse(text), tmp_path, out_nodes=names).assert_passed()
    assert list(converted.output_shapes()) == outputs
