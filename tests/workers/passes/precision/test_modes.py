import json

import numpy as np
import onnx
import pytest

import gearsweep
from gearsweep_workers.contract.errors import InvalidGear
from gearsweep_workers.contract.options import ModelOptions
from gearsweep_workers.passes.precision import onnx as onnx_dialect
from gearsweep_workers.request.precision import precision_request
from support.graphs import convert, noise, parse, run
from support.narrow_cases import BREAKING, mlp, types_of

FLOAT, FLOAT16 = onnx.TensorProto.FLOAT, onnx.TensorProto.FLOAT16
GEAR = {"x": [4, 64]}
CHAIN = mlp("b = Sigmoid(a) c = Log(b) h = Softmax(c)")


@pytest.mark.parametrize("case", BREAKING.values(), ids=BREAKING)
def test_a_gear_that_breaks_names_the_node_and_a_mend_that_works(case, tmp_path):
    broken = convert(case.model, tmp_path, GEAR, precision_mode="force_fp16")
    [row] = broken.gears
    assert (row.verification, row.error_stage) == ("mismatch", "precision")
    assert case.says in row.error
    assert row.error_reason.startswith("float16 ") and f"{row.error_op} '" in row.error
    cure = (broken.folder / "needs_float32.txt").read_text()
    assert cure.splitlines() == row.needs_float32
    convert(case.model, tmp_path, GEAR, keep_dtype=cure).assert_passed()


def test_a_float16_source_that_overflows_is_a_mismatch(tmp_path):
    text = """g (float16[8] x) => (float16[8] y) {
        b = Add(x, k)  s = Mul(b, b)  r = Div(s, k)  y = Mul(r, x)
    }"""
    convert(parse(text, k=np.float16(30)), tmp_path).assert_passed()
    row = convert(parse(text, k=np.float16(300)), tmp_path).gears[0]
    assert row.verification == "mismatch"
    assert "at Mul 's', 's' reaches 9." in row.error


def test_a_constant_that_becomes_infinite_is_noted_even_unverified(tmp_path):
    model = BREAKING["large constant"].model
    result = convert(model, tmp_path, GEAR, precision_mode_v2="fp16", verify=False)
    assert result.gears[0].notes == ["constants past 65504 became infinite: 'k'"]


@pytest.mark.parametrize(
    ("options", "kept"),
    [
        ({"precision_mode": "force_fp16"}, ""),
        ({"precision_mode": "allow_fp32_to_fp16"}, "b c h"),
        ({"precision_mode": "allow_mix_precision"}, "c h"),
        ({"keep_dtype": "b\r\n\nOpType::SoftmaxV2\n"}, "b h"),
        ({"precision": "fp16", "keep_dtype": "OpType::Log\n"}, "c"),
        (
            {
                "precision_mode_v2": "mixed_float16",
                "modify_mixlist": '{"black-list": {"to-remove": ["Log"], "to-add": ["SoftmaxV2"]}}',
            },
            "h",
        ),
    ],
)
def test_each_rule_keeps_what_atc_would(options, kept, tmp_path):
    result = convert(CHAIN, tmp_path, GEAR, **options).assert_passed()
    assert (result.folder / "keep_dtype.txt").read_text().split() == kept.split()
    assert sorted(node.name for node in result.gears[0].kept_nodes) == kept.split()


def test_origin_changes_nothing(tmp_path):
    result = convert(CHAIN, tmp_path, GEAR, precision_mode_v2="origin").assert_passed()
    assert "Cast" not in result.ops()


def test_a_line_that_names_nothing_is_noted(tmp_path):
    notes = convert(CHAIN, tmp_path, GEAR, keep_dtype="b\nnone\n").gears[0].notes
    assert notes == ["keep_dtype names nothing in this gear with 'none'"]


def test_a_hostile_name_is_one_plain_line(tmp_path):
    model = mlp("b = Log(k) c = Exp(a) h = Tanh(c)", k=np.float32(1))
    model.graph.node[2].name = model.graph.node[3].name = "OpType::MatMul\nOpType::Add"
    result = convert(model, tmp_path, GEAR, precision_mode="allow_fp32_to_fp16")
    lines = (result.folder / "keep_dtype.txt").read_text().splitlines()
    assert lines == ["_MatMul_OpType::Add", "_MatMul_OpType::Add_1"]
    assert set(lines) <= {node.name for node in result.proto().graph.node}


@pytest.mark.parametrize(("mode", "casts"), [("force_fp16", 0), (None, 2)])
def test_ports_change_when_asked(mode, casts, tmp_path):
    options = {"precision_mode": mode, "input_fp16_nodes": "x", "output_type": "FP16"}
    result = convert(CHAIN, tmp_path, GEAR, **options).assert_passed()
    assert types_of(result.proto(), "x y") == [FLOAT16, FLOAT16]
    assert result.ops()["Cast"] == casts


def test_an_output_is_named_as_in_atc(tmp_path):
    model = parse("g (float[4] x) => (float[4] y, float[4] z) { [wave] y = Sin(x) z = Cos(y) }")
    result = convert(model, tmp_path, output_type="wave:0:FP16").assert_passed()
    assert types_of(result.proto(), "y z") == [FLOAT16, FLOAT]
    assert (
        "float ports there are: 'y', 'z'"
        in convert(model, tmp_path, output_type="q:FP16").row.error
    )


@pytest.mark.parametrize(
    ("options", "says"),
    [
        ({"precision_mode": "force_fp32"}, "'force_fp32' is not modelled, as it depends"),
        ({"precision_mode_v2": "mixed_hif8"}, "'mixed_hif8' is not modelled"),
        ({"precision_mode": "fp16"}, "ATC has no such mode: choose from force_fp16"),
        ({"precision": "fp16", "precision_mode": "force_fp16"}, "exclude each other"),
        ({"output_type": "UINT8"}, "'UINT8' is not modelled"),
        ({"modify_mixlist": "{}"}, "needs a mixed mode"),
        ({"precision_mode_v2": "mixed_float16", "modify_mixlist": '{"list": {}}'}, "is not like"),
        (
            {
                "precision_mode_v2": "mixed_float16",
                "modify_mixlist": '{"black-list":{"to-add":["A"]},"white-list":{"to-add":["A"]}}',
            },
            "contradicts itself about 'A'",
        ),
    ],
)
def test_what_is_not_modelled_is_refused_by_name(options, says):
    with pytest.raises(InvalidGear, match=says):
        precision_request(ModelOptions(**options))


def test_the_file_that_a_search_writes_gives_the_same_gear_under_a_rule(tmp_path):
    onnx.save(BREAKING["overflow"].model, source := tmp_path / "model.onnx")
    gearsweep.convert(source, tmp_path / "a", gears=[GEAR], precision="fp16")
    (file,) = tmp_path.glob("a/**/keep_dtype.txt")
    gearsweep.convert(source, tmp_path / "b", gears=[GEAR], keep_dtype=file)
    first, second = (path.read_bytes() for path in tmp_path.glob("?/**/gear_0.onnx"))
    assert first == second


@pytest.mark.parametrize("options", [{}, {"precision": "fp16"}, {"layout": "nhwc", "merge": True}])
@pytest.mark.parametrize(
    ("result", "ending"),
    [
        ("int64[1, 62, 62] y", "y = ArgMax<axis = 1, keepdims = 0>(c)"),
        ("float16[1, 19, 62, 62] y", "y = Floor(c)"),
    ],
)
def test_a_float16_source_is_not_failed_for_its_own_digits(result, ending, options, tmp_path):
    random = np.random.default_rng(0)
    w, v = (random.normal(size=s).astype(np.float16) for s in ((8, 3, 3, 3), (19, 8, 1, 1)))
    layers = "a = Conv(x, w) b = Relu(a) c = Conv(b, v)"
    model = parse(f"g (float16[1, 3, 64, 64] x) => ({result}) {{ {layers} {ending} }}", w=w, v=v)
    (row,) = convert(model, tmp_path, **options).assert_passed().gears
    assert row.verification_reason.startswith("the source's own type loses digits")


def test_a_float16_source_that_overflows_behind_a_label_is_a_mismatch(tmp_path):
    text = """g (float16[64, 8] x) => (int64[64, 1] y) {
        b = Mul(x, k)  s = Mul(b, b)  r = Div(s, k)  y = ArgMax<axis = 1>(r)
    }"""
    (row,) = convert(parse(text, k=np.float16(300)), tmp_path).gears
    assert "at Mul 's', 's' reaches" in row.error


def test_a_float16_source_that_cannot_be_rounded_is_skipped(tmp_path):
    text = """<ir_version: 9, opset_import: ["": 19, "com.microsoft": 1]>
        g (float16[3, 3] x, float16[3, 3] b) => (float16[3, 3] y) {
            y = com.microsoft.FastGelu(x, b)
        }"""
    (row,) = convert(parse(text), tmp_path).gears
    assert (row.status, row.verification) == ("ok", "skipped")


def test_an_output_of_assumed_rank_keeps_it_and_lends_it_to_no_copy(tmp_path):
    text = """g (float[3, 5] x, bool c) => (float[?] y) {
        t = If(c) <then_branch = a() => (float[3, 5, 1] p) { p = Unsqueeze(x, two) },
                   else_branch = b() => (float[3, 5] q) { q = Abs(x) }>
        y = ReduceLogSumExp<axes = [0], keepdims = 0>(t)
    }"""
    result = convert(parse(text, 17, two=np.array([2])), tmp_path, precision="fp16")
    assert result.assert_passed().output_shapes() == {"y": [None]}


def one_node(call, **constants):
    return parse(f"g (float[4, 64] x) => (float[4, 64] y) {{ y = {call} }}", **constants)


UNRUNNABLE = {
    "elements": one_node('ScatterElements<reduction = "add">(x, at, x)', at=np.zeros((4, 64), int)),
    "rows": one_node('ScatterND<reduction = "max">(x, at, x)', at=np.zeros((4, 1), int)),
    "norm": one_node("MeanVarianceNormalization<axes = [1]>(x)"),
}


@pytest.mark.parametrize("options", [{"precision": "fp16"}, {"precision_mode": "force_fp16"}])
@pytest.mark.parametrize("model", UNRUNNABLE.values(), ids=UNRUNNABLE)
def test_what_does_not_run_in_float16_is_kept(model, options, tmp_path):
    result = convert(model, tmp_path, **options).assert_passed()
    assert [node.name for node in result.gears[0].kept_nodes] == ["y"]
    assert np.isfinite(run(result.path(), noise(GEAR))["y"]).all()


def test_a_narrow_file_that_does_not_run_is_a_mismatch(tmp_path, monkeypatch):
    monkeypatch.setattr(onnx_dialect, "_fails_in_float16", lambda node: False)
    (row,) = convert(UNRUNNABLE["rows"], tmp_path, precision="fp16").gears
    assert "after the precision stage, the file does not run" in row.error


def test_bfloat16_nodes_are_listed_for_atc_to_keep(tmp_path):
    result = convert(mlp("h = Relu(a)"), tmp_path, GEAR, precision="bf16").assert_passed()
    assert (result.folder / "keep_dtype.txt").read_text().split() == ["a", "h", "y"]


def with_black_list(op, tmp_path):
    lists = json.dumps({"black-list": {"to-add": [op]}})
    return convert(CHAIN, tmp_path, GEAR, precision_mode_v2="mixed_float16", modify_mixlist=lists)


@pytest.mark.parametrize("op", ["matmul", " MatMul", "Mat_Mul"])
def test_a_misspelt_operator_in_a_mixlist_is_refused(op, tmp_path):
    assert with_black_list(op, tmp_path).row.error.endswith("the operator is spelt 'MatMul'")


def test_an_operator_in_a_mixlist_that_the_gear_lacks_is_noted(tmp_path):
    notes = with_black_list("MatMull", tmp_path).gears[0].notes
    assert notes == ["modify_mixlist names nothing in this gear with 'MatMull'"]


def test_a_glob_names_the_float_inputs_that_it_matches(tmp_path):
    text = """g (float[2] past_0, float[2] past_1, int64[2] past_n, float[2] x) => (float[2] y) {
        n = Cast<to = 1>(past_n)  y = Sum(past_0, past_1, n, x)
    }"""
    [gear] = convert(parse(text), tmp_path, input_fp16_nodes="past_*").assert_passed().gears
    assert [port.dtype for port in gear.inputs] == ["float16", "float16", "int64", "float32"]
