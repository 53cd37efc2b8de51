"""What a compiler says that it left on the CPU, and the gate on it."""

import json
import os
import shutil
import sys
from pathlib import Path

import pytest

import gearsweep
from support import ROOT
from support.graphs import parse
from support.zoos import make_zoo, write

EINSUM = {"name": "mix", "type": "Einsum"}
PARTLY = """g (float[1,4,8,8] x) => (float[1,4,8,8] y)
    { a = Conv(x, w) [pick] b = Hardmax(a) c = Add(a, b) y = Conv(c, w) }"""


@pytest.fixture
def convert(tmp_path):
    model = make_zoo(tmp_path / "zoo", "a.onnx") / "a.onnx"

    def converted(report, out="out", per="gear", **options):
        text = report if isinstance(report, str) else json.dumps(report)
        script = "touch model" if report is None else f"cp {write(tmp_path / 'report', text)} $0"
        compiler = {"command": ["sh", "-c", script, "cpu_nodes.json"], "per": per}
        return gearsweep.convert(
            model, tmp_path / out, dim={"batch": [1]}, compile=compiler, **options
        )

    return converted


@pytest.mark.parametrize("per", ["gear", "model"])
@pytest.mark.parametrize(
    ("report", "words"),
    [([], None), ([EINSUM] * 2, "leaves Einsum 'mix' and 1 more"), (None, "does not report")],
)
def test_npu_is_met_only_by_a_report_of_nothing(convert, report, words, per):
    sweep = convert(report, per=per, require="npu")
    [gear], [row] = sweep.gears.to_pylist(), sweep.backends.to_pylist()
    assert (row["cpu_nodes"], row["status"]) == (report, "ok")
    assert gear["error_kind"] == sweep.models["error_kind"][0].as_py()
    assert gear["error_kind"] == (words and "unmet_requirement")
    assert not words or words in gear["error"]


def test_the_gate_comes_and_goes_without_compiling_again(convert):
    sweeps = [convert([EINSUM], require=required) for required in (None, "npu", "npu", None)]
    assert [each.gears["status"][0].as_py() for each in sweeps] == ["ok", "failed", "failed", "ok"]
    assert len({each.gears["compile_seconds"][0].as_py() for each in sweeps}) == 1
    assert all(each.backends["cpu_nodes"].to_pylist() == [[EINSUM]] for each in sweeps)


def test_a_better_compiler_meets_the_gate(convert):
    assert convert([EINSUM], require="npu").gears["status"].to_pylist() == ["failed"]
    assert convert([], require="npu").gears["status"].to_pylist() == ["ok"]


def test_npu_needs_a_back_end(tmp_path, out):
    with pytest.raises(gearsweep.UsageError, match="add --backend qnn"):
        gearsweep.run(make_zoo(tmp_path / "zoo", "a.onnx"), out=out, require="npu")


def test_a_report_that_cannot_be_read_is_the_compilers_fault(convert):
    [row] = convert('["Einsum"]').backends.to_pylist()
    assert row["error_kind"] == "compiler"
    assert "cpu_nodes.json is not a list of names and types" in row["error"]


@pytest.mark.parametrize(
    ("old", "new", "details"),
    [
        ([], [EINSUM], ["compile: Einsum 'mix'"]),
        ([EINSUM], [EINSUM, EINSUM | {"name": "b"}], ["compile: Einsum 'b'"]),
        ([EINSUM], [EINSUM | {"type": "DFT"}], ["compile: DFT 'mix'"]),
        ([EINSUM], [EINSUM | {"name": "renamed"}], []),
        ([EINSUM], [], []),
        (None, [EINSUM], []),
    ],
)
def test_diff_names_what_newly_falls_to_the_cpu(convert, old, new, details):
    changes = gearsweep.diff(convert(old, "old"), convert(new, "new")).to_pylist()
    fallen = [each for each in changes if each["kind"] == "newly_on_cpu" and each["regression"]]
    assert [each["detail"] for each in fallen] == details


def test_qnn_names_its_nodes(tmp_path, out):
    pytest.importorskip("onnxruntime_qnn")
    model = write(tmp_path / "a.onnx", parse(PARTLY, w=(4, 4, 1, 1)).SerializeToString())
    sweep = gearsweep.convert(model, out, backend="qnn", require="npu")
    assert sweep.backends["cpu_nodes"].to_pylist() == [[{"name": "pick", "type": "Hardmax"}]]
    assert "leaves Hardmax 'pick' on the CPU" in sweep.gears["error"][0].as_py()


_TABLE = """
D RKNN: [15:35:50.843] ID   OpType        DataType Target InputShape OutputShape RW(KB) FullName
D RKNN: [15:35:50.843] 0    InputOperator FLOAT16  CPU    \\\\          (2,4)       0      InputOperator:x
D RKNN: [15:35:50.843] 1    Reshape       FLOAT16  CPU    (2,4),(4)  (2,4,1,1)   0      Reshape:x_rs
D RKNN: [15:35:50.843] 2    ConvRelu      FLOAT16  NPU    (2,4,1,1)  (2,4,1,1)   0      Conv:a
D RKNN: [15:35:50.843] 3    Hardmax       FLOAT16  CPU    (2,4,1,1)  (2,4,1,1)   0      Hardmax:onnx::a b
"""  # noqa: E501
_STAND_IN = """
class RKNN:
    def __init__(self, verbose): pass
    def config(self, target_platform): pass
    def load_onnx(self, model): return 0
    def build(self, do_quantization): print('''{log}''', flush=True)
    def export_rknn(self, path): open(path, "w").close()
"""


@pytest.mark.parametrize("log", [_TABLE, _TABLE + "E RKNN: REGTASK: too wide"])
def test_the_rknn_example_reads_its_log(tmp_path, out, monkeypatch, log):
    write(tmp_path / "site/rknn/api.py", _STAND_IN.format(log=log))
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"), prepend=os.pathsep)
    command = [sys.executable, str(ROOT / "configs/rknn_build.py"), "rk3588", "{gear}"]
    sweep = gearsweep.run(
        make_zoo(tmp_path / "zoo", "a.onnx"), out=out, compile={"command": command}
    )
    [row] = sweep.backends.to_pylist()
    if "REGTASK" in log:
        assert "overflows the NPU's registers: REGTASK: too wide" in row["error"]
    else:
        assert row["cpu_nodes"] == [{"name": "onnx::a b", "type": "Hardmax"}]


@pytest.mark.skipif("GEARSWEEP_RKNN_ENV" not in os.environ, reason="RKNN has its own environment")
@pytest.mark.usefixtures("only_loopback")
def test_the_rknn_example_with_the_real_toolkit(tmp_path, out):
    for name in ("rknn.toml", "rknn_build.py"):
        shutil.copy(ROOT / "configs" / name, tmp_path)
    (tmp_path / ".venv-rknn").symlink_to(Path(os.environ["GEARSWEEP_RKNN_ENV"]).absolute())
    model = parse(PARTLY.replace("Hardmax", "Sin"), w=(4, 4, 1, 1))
    path = write(tmp_path / "a.onnx", model.SerializeToString())
    [row] = gearsweep.convert(path, out, config=tmp_path / "rknn.toml").backends.to_pylist()
    assert row["verification"] == "passed", row["error"]
    assert row["cpu_nodes"] == [{"name": "pick", "type": "Sin"}]
    assert {each.name for each in (out / row["path"]).iterdir()} == {"model.rknn", "cpu_nodes.json"}
