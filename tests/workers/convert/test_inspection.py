import json

import msgspec

from gearsweep_workers.contract.facts import ModelFacts
from gearsweep_workers.contract.options import ModelOptions
from gearsweep_workers.convert.inspection import inspect_model
from gearsweep_workers.files.side_files import SideFiles
from support.ge_building import data, graph, model, op
from support.graphs import convert_model
from workers.ge.test_files import CONTAINERS, multi_batch

HEAD = '<ir_version: 8, opset_import: ["": 17]>'


def inspected(path, content=None):
    if content:
        path.write_bytes(content)
    facts = inspect_model(path, SideFiles(path.parent))
    assert msgspec.convert(facts, ModelFacts) == facts
    assert json.loads(json.dumps(facts)) == facts
    return facts


def test_an_onnx_model(tmp_path):
    text = """g (float[N,3,8,8] x, float[4,3,1,1] w, int64 k) => (float[N,8,8,4] y, float z) {
        c = Conv(x, w)
        y = Transpose<perm=[0,2,3,1]>(c)
        z = Sqrt(k)
    }"""
    facts = inspected(tmp_path / "m.onnxtxt", (HEAD + text).encode())
    assert (facts["compressed"], facts["graphs"], facts["ops"], facts["gears"]) == (False, 1, 3, [])
    assert facts["op_types"] == {"Conv": 1, "Transpose": 1, "Sqrt": 1}
    image = {"name": "x", "dtype": "float32", "shape": [-1, 3, 8, 8], "format": "NCHW"}
    assert facts["inputs"][0] == image
    assert [each["op"] for each in facts["conversions"]] == ["Transpose"]
    assert facts["contradictions"] == ["Sqrt 'z': input 'X' cannot be int64"]


def test_a_merged_onnx_model_gives_its_gears(tmp_path):
    source, out = tmp_path / "m.onnxtxt", tmp_path / "out"
    source.write_text(HEAD + "g (float[N,2] x, float k) => (float[N,2] y) { y = Mul(x, k) }")
    out.mkdir()
    options = ModelOptions(dynamic_batch_size="4,1", merge=True, verify=False)
    row = convert_model(source, out, options).model
    gears = [{"x": [4, 2], "k": []}, {"x": [1, 2], "k": []}]
    assert inspected(out / row.merged_path)["gears"] == gears


def test_a_laid_out_gear_gives_its_ports_formats(tmp_path):
    source, out = tmp_path / "m.onnxtxt", tmp_path / "out"
    text = "g (float[1,1,4,4] x) => (float[1,2,4,4] y) <float[2,1,1,1] w = {1, 2}> {y = Conv(x, w)}"
    source.write_text(HEAD + text)
    out.mkdir()
    options = ModelOptions(layout="nhwc", io_layout="NHWC", verify=False)
    (gear,) = convert_model(source, out, options).gears
    facts = inspected(out / gear.path)
    assert [each["format"] for each in facts["inputs"] + facts["outputs"]] == ["NHWC", "NHWC"]


def test_a_compiled_model(tmp_path):
    facts = inspected(tmp_path / "m.om", multi_batch({"_mbatch_origin_input_dims": [-1, 4]}))
    assert (facts["format"], facts["container"]) == ("om", "static")
    assert (facts["graphs"], facts["ops"], facts["op_types"]["Data"]) == (3, 13, 4)
    assert facts["gears"] == [{"x": [1, 4]}, {"x": [3, 4]}]


def test_nested_models_are_named_and_only_a_bundles_are_counted(tmp_path):
    flow, bundle = (inspected(tmp_path / kind, CONTAINERS[kind]) for kind in ("flow", "bundle"))
    assert (flow["container"], flow["submodels"], flow["ops"]) == ("flow", ["g"], 1)
    assert (bundle["container"], bundle["submodels"], bundle["ops"]) == ("bundle", ["g", "g"], 6)


def test_a_ge_node_that_contradicts_its_file(tmp_path):
    attrs = {"_ir_inputs_key": ["x1", "x2"], "_ir_inputs_value": [0, 0]}
    attrs |= {"_ir_outputs_key": ["y"], "_ir_outputs_value": [0]}
    stored = model(graph("g", data("x"), op("sum", "Add", ["x:0"], attrs)))
    facts = inspected(tmp_path / "m.air", stored.SerializeToString())
    assert facts["contradictions"] == ["ge.Add 'sum': the required input 'x2' is missing"]
