"""`run` and `version` in [compile]."""

import json
import sys

import numpy as np
import onnx
import pytest

import gearsweep
from support.graphs import parse
from support.zoos import assert_nothing_is_left, files_in, redone, write

pytestmark = pytest.mark.usefixtures("in_process")
DOUBLING = (
    "doubling (float[batch, 3, 4, 5] file) => (float[batch, 3, 4, 5] y) { y = Add(file, file) }"
)
_RUNNER = """
import json, sys
from pathlib import Path
import numpy as np
artifact, inputs, outputs, metrics, gear = sys.argv[1:]
assert Path(artifact).exists()
Path("litter").touch()
x = np.load(inputs)["file"]
y = 2 * x
{}
np.savez(outputs, y=y)
"""


class Device:
    """A compiler that counts its calls, and a runner whose code a test writes."""

    def __init__(self, folder, out):
        self.folder, self.out = folder, out
        onnx.save(parse(DOUBLING), write(folder / "zoo/a.onnx", ""))
        write(folder / "version", "1.0\n")
        self.runs("")

    def runs(self, code):
        write(self.folder / "runner.py", _RUNNER.format(code))

    def sweep(self, per="gear", **options):
        files = ["{out}/{name}.bin", "{inputs}", "{outputs}", "{metrics}", "{gear}"]
        compiler = {
            "command": [
                "sh",
                "-c",
                'echo $0 >>"$1/calls"; echo >$0.bin',
                "{name}",
                str(self.folder),
            ],
            "run": [sys.executable, str(self.folder / "runner.py"), *files],
            "version": ["cat", str(self.folder / "version")],
            "per": per,
        }
        options = {"dim": {"batch": [1, 2]}, "compile": compiler} | options
        return gearsweep.run(self.folder / "zoo", out=self.out, **options)

    def compiled(self):
        """Return what was compiled since this was last asked."""
        log = self.folder / "calls"
        names = log.read_text().split()
        log.write_text("")
        return names


@pytest.fixture
def device(tmp_path, out):
    return Device(tmp_path, out)


def column(sweep, name):
    return sweep.backends[name].to_pylist()


def verification(sweep):
    """Return the timings of the verdicts, which no second run would repeat."""
    return [row["seconds"] for row in sweep.stages.to_pylist() if row["stage"] == "verify"]


def test_float16_outputs_pass_with_their_metrics(device, out):
    device.runs(
        "y = y.astype('f2'); json.dump({'latency_seconds': .5, 'watts': 3}, open(metrics, 'w'))"
    )
    sweep = device.sweep(dim={"batch": [2]})
    [row] = gearsweep.load(out).backends.to_pylist()
    assert (row["backend"], row["version"], row["verification"]) == ("compile", "1.0", "passed")
    assert 1e-5 < row["max_error"] < 1e-3
    assert (row["latency_seconds"], dict(row["metrics"])["watts"]) == (0.5, 3)
    assert sweep.stages["stage"].to_pylist()[-2:] == ["compile", "run"]
    assert set(files_in(out / row["path"])) == {"gear_0.bin"}
    assert_nothing_is_left(out)

    strict = device.sweep(dim={"batch": [2]}, backend_tolerance=1e-5)
    assert (column(strict, "verification"), device.compiled()) == (["mismatch"], ["gear_0"])


def test_a_mismatch_fails_its_gear_and_its_artifact_is_set_aside(device, out):
    device.runs("y *= 1 + .1 * (len(x) == 2)")
    sweep = device.sweep()
    assert column(sweep, "verification") == ["passed", "mismatch"]
    assert column(sweep, "max_error")[1] == pytest.approx(0.1, rel=0.01)
    assert sweep.gears["error_kind"].to_pylist() == [None, "mismatch"]
    assert sweep.models["error"][0].as_py().startswith("gear 1: run: output 'y'")
    assert (out / sweep.gears["path"][1].as_py()).exists()
    folder = out / "models/a.onnx"
    assert artifacts_in(folder) == {"compiled/gear0/gear_0.bin", "wrong/compiled/gear1/gear_1.bin"}
    assert "wrong/compiled/gear1" in column(sweep, "error")[1]
    assert column(sweep, "path")[1] is sweep.gears["compile_path"][1].as_py() is None
    assert [each["gear"] for each in json.loads((folder / "gears.json").read_text())["gears"]] == [
        0
    ]

    device.compiled()
    device.runs("")
    assert (device.sweep().ok, device.compiled()) == (True, ["gear_1"])
    assert artifacts_in(folder) == {"compiled/gear0/gear_0.bin", "compiled/gear1/gear_1.bin"}
    assert not (folder / "wrong").exists()


def test_a_whole_models_artifact_is_set_aside_if_one_gear_is_wrong(device, out):
    device.runs("y *= len(x)")
    assert column(device.sweep(per="model"), "path") == [None, None]
    assert artifacts_in(out / "models/a.onnx") == {"wrong/compiled/a.bin"}
    device.runs("")
    assert device.sweep(per="model").ok
    assert artifacts_in(out / "models/a.onnx") == {"compiled/a.bin"}


def artifacts_in(folder):
    return {str(path.relative_to(folder)) for path in folder.rglob("*.bin")}


@pytest.mark.parametrize("dtype", ["float8e4m3fn", "float8e5m2", "bfloat16", "int4"])
def test_an_input_of_a_type_that_numpy_lacks_is_widened(device, dtype):
    text = f"""g ({dtype}[batch, 6] file) => (float[batch, 6] y)
               {{ x = Cast<to = 1>(file) y = Add(x, x) }}"""
    onnx.save(parse(text, 21), device.folder / "zoo/a.onnx")
    assert column(device.sweep(dim={"batch": [2]}), "verification") == ["passed"]


def test_gears_json_has_each_gears_pins(tmp_path, out):
    text = "g (float[2] x, float[2] gain) => (float[2] y) { y = Mul(x, gain) }"
    onnx.save(parse(text), model := tmp_path / "a.onnx")
    pins = [{"gain": 0.5}, {"gain": [1, 2]}]
    sweep = gearsweep.convert(model, out, gears=[{"x": [2], "pin": each} for each in pins])
    listed = json.loads((out / "models/a.onnx/gears.json").read_text())["gears"]
    assert [gear["pins"] for gear in listed] == pins
    assert sweep.gears["pins"].to_pylist() == [[("gain", "0.5")], [("gain", "[1, 2]")]]


@pytest.mark.parametrize(
    ("code", "kind", "words"),
    [
        ("sys.exit('no device')", "compiler", "exited with status 1: no device"),
        ("sys.exit()", "compiler", "{outputs} is not an .npz file"),
        ("y = np.array([print])", "compiler", "{outputs} is not an .npz file"),
        ("json.dump({'a': 'b'}, open(metrics, 'w'))", "compiler", "{metrics} is not a JSON object"),
        ("np.savez(outputs, z=y); sys.exit()", "mismatch", "output 'y' is missing"),
        ("y = y.ravel()", "mismatch", "instead of float32[1,3,4,5]"),
        ("y[0, 0] = np.nan", "mismatch", "NaN"),
    ],
)
def test_a_run_that_goes_wrong_says_how(device, code, kind, words):
    device.runs(code)
    [row] = device.sweep(dim={"batch": [1]}).backends.to_pylist()
    assert (row["status"], row["error_kind"], row["error_stage"]) == ("failed", kind, "run")
    assert words in row["error"]


def test_only_what_changed_or_failed_is_done_again(device, out):
    plain = device.sweep(compile=None)
    device.runs("assert len(x) == 1")
    assert column(device.sweep(), "status") == ["ok", "failed"]
    assert device.compiled() == ["gear_0", "gear_1"]

    device.runs("")
    mended = device.sweep()
    assert (mended.ok, device.compiled()) == (True, [])
    (out / "backends.parquet").unlink()
    again = device.sweep()
    assert (redone(mended, again), again.backends.to_pylist()) == (
        set(),
        mended.backends.to_pylist(),
    )

    write(device.folder / "version", "2.0\n")
    upgraded = device.sweep()
    assert (column(upgraded, "version"), device.compiled()) == (["2.0"] * 2, ["gear_0", "gear_1"])
    assert len(upgraded.stages) == len(plain.stages) + 4

    last = device.sweep(compile=None)
    assert (len(last.backends), list(out.rglob("compiled"))) == (0, [])
    assert verification(plain) == verification(upgraded) == verification(last)


def test_a_wrong_upgrade_keeps_the_last_good_artifacts(device, out):
    good = device.sweep(dim={"batch": [1]})
    write(device.folder / "version", "2.0\n")
    device.runs("y += 1")
    bad = device.sweep(dim={"batch": [1]})
    assert (out / bad.models["last_good_path"][0].as_py() / "compiled/gear0/gear_0.bin").exists()
    [change] = gearsweep.diff(good, bad).to_pylist()
    assert (change["kind"], change["cause"]) == ("newly_wrong", "library (compile 1.0 -> 2.0)")


def test_a_models_one_artifact_is_run_for_each_gear(device):
    device.runs("print(Path(gear).name)")
    sweep = device.sweep(per="model")
    assert (sweep.ok, device.compiled()) == (True, ["a"])
    assert column(sweep, "log") == ["gear_0.onnx\n", "gear_1.onnx\n"]
    assert column(sweep, "path") == ["models/a.onnx/compiled"] * 2


def test_arrays_are_in_the_gears_own_layout_and_batch(device):
    fixed = parse(
        "g (float[1, 3, 4, 5] file) => (float[1, 3, 4, 5] y) { y = Mul(file, gain) }",
        gain=np.float32([1, 2, 3]).reshape(3, 1, 1),
    )
    onnx.save(fixed, device.folder / "zoo/a.onnx")
    device.runs("assert x.shape == (2, 4, 5, 3); y = x * [1, 2, 3]")
    layouts = {"file": "NHWC", "y": "NHWC"}
    sweep = device.sweep(dim=None, dynamic_batch_size="2", io_layout=layouts)
    assert column(sweep, "verification") == ["passed"], column(sweep, "error")


def test_a_version_that_cannot_be_had_stops_the_run_before_any_change(device, out):
    (device.folder / "version").unlink()
    with pytest.raises(gearsweep.UsageError, match=r"`version` in \[compile\].*No such file"):
        device.sweep()
    assert not out.exists()


def test_a_compiler_without_run_proves_nothing(device):
    sweep = device.sweep(compile={"command": ["true"]})
    assert (sweep.ok, column(sweep, "verification")) == (True, ["skipped"] * 2)


def test_a_failed_runs_long_log_is_kept_whole_until_it_works(device, out):
    device.runs("print('error: no device'); print('waiting\\n' * 1000); sys.exit(1)")
    [log] = column(device.sweep(dim={"batch": [1]}), "log")
    assert log.startswith("error: no device\n") and "compiled/gear0.run0.log" in log
    assert (out / "models/a.onnx/compiled/gear0.run0.log").read_text().count("waiting") == 1000
    device.runs("")
    assert device.sweep(dim={"batch": [1]}).ok
    assert not list(out.rglob("*.run0.log"))
