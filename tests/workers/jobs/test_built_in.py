"""`--backend`, with the real OpenVINO and QNN."""

import os
import shutil
import subprocess
import sys
from importlib import metadata, util

import numpy as np
import onnx
import pytest

import gearsweep
from support.graphs import parse
from support.zoos import assert_nothing_is_left, invoke, make_zoo, redone, write


def needs(module):
    return pytest.mark.skipif(
        not util.find_spec(module), reason=f"{module} has no build for this platform"
    )


def results(sweep, *names):
    return [tuple(row[name] for name in names) for row in sweep.backends.to_pylist()]


def save(path, text, opset=18):
    onnx.save(parse(text, opset), write(path, ""))


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Puts a release of a package before the real one, in this process and in the workers."""
    site = tmp_path / "site"
    site.mkdir()
    monkeypatch.syspath_prepend(site)
    monkeypatch.setenv("PYTHONPATH", str(site), prepend=os.pathsep)

    def release(name, version, code=None):
        write(site / f"{name}-0.dist-info/METADATA", f"Name: {name}\nVersion: {version}\n")
        if code:
            write(site / f"{name}.py", code)

    return release


@needs("openvino")
def test_openvino_takes_refuses_and_is_upgraded(tmp_path, out, install):
    zoo = make_zoo(tmp_path / "zoo", "dense.onnx")
    save(
        zoo / "ports.onnx",
        """g (float[batch, 4] unread, float[batch, 4] x, int64[batch] i)
           => (float[batch, 4] same, int64[batch] j, float[batch, 4] a, float[batch, 4] b)
           { same = Identity(x) j = Neg(i) a = Tanh(x) b = Identity(a) }""",
    )
    save(zoo / "refused.onnx", "g (float[batch, 3, 3] x) => (float[batch] y) { y = Det(x) }")
    options = {"out": out, "dim": {"batch": [2]}, "workers": 1, "backend": "openvino"}
    first = gearsweep.run(zoo, **options)
    dense, ports, refused = first.backends.to_pylist()
    assert (dense["verification"], ports["verification"]) == ("passed", "passed")
    assert dense["max_error"] < 1e-5 < dense["latency_seconds"] * 10
    assert dense["version"] == metadata.version("openvino")
    assert (out / dense["path"] / "model.xml").exists()
    assert (refused["error_kind"], refused["path"]) == ("compiler", None)
    assert "Det" in refused["error"]

    options["only"] = ["dense.onnx"]
    assert redone(first, gearsweep.run(zoo, **options)) == set()
    install("openvino", "2099.1")
    upgraded = gearsweep.run(zoo, **options)
    assert results(upgraded, "version", "verification")[0] == ("2099.1", "passed")
    before, after = (
        [row for row in sweep.stages.to_pylist() if row["model"] == "dense.onnx"]
        for sweep in (first, upgraded)
    )
    changed = [old["stage"] for old, new in zip(before, after, strict=True) if old != new]
    assert changed[-2:] == ["compile:openvino", "run:openvino"]
    assert "verify" not in changed


@needs("openvino")
def test_openvino_is_given_every_type_and_computes_in_float32(tmp_path, out):
    zoo = tmp_path / "zoo"
    for dtype in ("bfloat16", "float8e4m3fn", "float8e5m2", "int4", "uint4"):
        code = getattr(onnx.TensorProto, dtype.upper())
        text = f"""g ({dtype}[3, 5] x) => (float[3, 5] wide, {dtype}[5, 3] y)
                   {{ wide = Cast<to = 1>(x) t = Transpose(wide) y = Cast<to = {code}>(t) }}"""
        save(zoo / f"{dtype}.onnx", text, 21)
    save(zoo / "s.onnx", "g (string[3] s, float x) => (string[3] s, float y) { y = Neg(x) }")
    model = parse("""g (float[4, 256] x) => (float[4, 256] y) <float scale = {0.01}>
                     { d = DequantizeLinear(w, scale) y = MatMul(x, d) }""")
    weights = np.random.default_rng(0).integers(0, 255, (256, 256), np.uint8)
    model.graph.initializer.append(onnx.numpy_helper.from_array(weights, "w"))
    onnx.save(model, zoo / "quantised.onnx")
    sweep = gearsweep.run(zoo, out=out, workers=1, backend="openvino", backend_tolerance=1e-4)
    assert results(sweep, "verification", "error") == [("passed", None)] * 7


@needs("openvino")
def test_a_gear_is_held_to_its_source_whatever_became_of_its_ports(tmp_path, out):
    text = """g (float[batch, 4] x, float gain) => (float[batch, 4] y)
              { scaled = Mul(x, gain) y = Tanh(scaled) }"""
    np.savez(tmp_path / "data.npz", x=np.float32([[1, -2, 3, 0]] * 2), gain=np.float32(0.5))
    batch = {"dim": {"batch": [2]}}
    blocks = {
        "cut": batch | {"out_nodes": "scaled"},
        "data": batch | {"data": str(tmp_path / "data.npz")},
        "narrow": batch | {"precision": "fp16", "input_fp16_nodes": "x", "output_type": "FP16"},
        "pinned": batch | {"pin": {"gain": 3.0}},
        "traffic": {"traffic": str(write(tmp_path / "traffic.csv", "batch\n3\n"))},
        "unverified": batch | {"verify": False},
    }
    for name in blocks:
        save(tmp_path / f"zoo/{name}.onnx", text)
    models = [{"match": f"{name}.onnx"} | block for name, block in blocks.items()]
    sweep = gearsweep.run(tmp_path / "zoo", out=out, models=models, workers=1, backend="openvino")
    assert results(sweep, "verification", "error") == [("passed", None)] * len(blocks)


@needs("openvino")
@pytest.mark.parametrize(
    ("code", "kind"),
    [("ctypes.string_at(0)", "crash"), ("ctypes.PyDLL(None).sleep(600)", "timeout")],
)
def test_a_crash_or_a_hang_is_its_rows_alone(tmp_path, out, install, code, kind):
    install("onnxruntime_qnn", "1", f"import ctypes; {code}")
    model = make_zoo(tmp_path / "zoo", "a.onnx") / "a.onnx"
    backends = ["qnn", "openvino"] if kind == "crash" else "qnn"
    limit = {"crash": None, "timeout": 2}[kind]
    sweep = gearsweep.convert(model, out, dim={"batch": [1]}, backend=backends, timeout=limit)
    *others, failed = results(sweep, "backend", "error_kind", "verification")
    assert failed == ("qnn", kind, "skipped")
    assert others == [("openvino", None, "passed")] * (kind == "crash")
    assert (out / sweep.gears["path"][0].as_py()).exists()
    assert_nothing_is_left(out)


@needs("openvino")
@needs("onnxruntime_qnn")
@pytest.mark.skipif(not shutil.which("strace"), reason="strace shows what is contacted")
@pytest.mark.usefixtures("only_loopback")
def test_both_run_and_contact_nothing(tmp_path, out):
    zoo, trace, home = make_zoo(tmp_path / "zoo", "a.onnx"), tmp_path / "trace", tmp_path / "home"
    save(zoo / "cpu.onnx", "g (float[batch, 3] x) => (float[batch, 3] y) { y = Hardmax(x) }")
    strace = ["strace", "-f", "--seccomp-bpf", "-o", trace, "--trace=connect,sendto,sendmmsg"]
    sweep = ["run", zoo, "--out", out, "--dim", "batch=2", "--workers=1", "--backend=openvino,qnn"]
    home.mkdir()
    users = {name: os.environ.get(name, "") for name in ("PATH", "PYTHONPATH")} | {"HOME": home}
    subprocess.run([*strace, sys.executable, "-m", "gearsweep", *sweep], env=users, check=False)
    assert "AF_INET" not in trace.read_text()
    assert list(home.iterdir()) == []  # OpenVINO's telemetry keeps its id there.
    _, on_npu, _, on_cpu = (rows := gearsweep.load(out).backends.to_pylist())
    assert [row["verification"] for row in rows] == ["passed"] * 3 + ["skipped"]
    assert on_npu["max_error"] > 1e-5  # It computes in float16.
    assert dict(on_npu["metrics"]) == {"npu_graphs": 1, "cpu_nodes": 0}
    assert on_cpu["error"] == "compile:qnn: the NPU takes none of its operators"


def test_a_back_end_that_is_unknown_or_not_installed_is_named(tmp_path, out, monkeypatch):
    zoo = make_zoo(tmp_path / "zoo", "a.onnx")
    monkeypatch.setattr("gearsweep_workers.jobs.compiler._PACKAGES", {"qnn": "no-such-package"})
    for name, words in {"qnn": "pip install 'gearsweep[qnn]'", "npu": "openvino, qnn"}.items():
        result = invoke("run", zoo, "--out", out, "--backend", name)
        assert (result.exit_code, out.exists()) == (2, False)
        assert words in result.stderr
