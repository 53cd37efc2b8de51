"""configs/atc.toml, with a script in ATC's place that has ATC's limits."""

import os
import subprocess
import sys
import tomllib
from pathlib import Path

import numpy as np
import onnx
import pytest

import gearsweep
from gearsweep_workers.jobs import machine
from support.zoos import write

CONFIGS = Path(__file__).parents[2] / "configs"
ODD = "a b'$(c);é+[*]"

# As in ATC, the input's path is checked once links are followed, and weights lie beside it.
ATC = rf"""#!{sys.executable}
import os, re, shutil, subprocess, sys
from pathlib import Path

flags = dict(flag.split("=", 1) for flag in sys.argv[1:])
files = {{name: Path(flags[name]).resolve() for name in flags if re.search("model|keep", name)}}
for path in (*files.values(), flags["--output"], os.getcwd()):
    if not re.fullmatch("[A-Za-z0-9._/\u4e00-\u9fa5-]+", str(path)):
        sys.exit(f"the path {{path}} is invalid")
if subprocess.check_output(["python3", "-V"], text=True).strip() != "CANN's":
    sys.exit("this Python has the wrong protobuf")
model = files["--model"]
assert model.suffix == ".onnx"
names = set(re.findall(rb"location\x12.(\w+\.bin)", model.read_bytes(), re.DOTALL))
parts = [*files.values(), *(model.parent / name.decode() for name in names)]
Path(flags["--output"] + ".om").write_bytes(b"".join(part.read_bytes() for part in parts))
Path("fusion_result.json").write_text("null")
"""


def program(path, text):
    write(path, text).chmod(0o755)
    return path


@pytest.fixture
def cann(tmp_path, monkeypatch):
    """A toolkit whose Python comes on the PATH after that of an environment of gearsweep's."""
    home, ours = tmp_path / "cann", tmp_path / "venv"
    program(home / "bin/atc", ATC)
    program(home / "bin/python3", '#!/bin/sh\necho "CANN\'s"')
    write(home / "share/info/ge-compiler/version.info", "Version=9.2\n")
    for name in ("bin/python3", "bin/gearsweep", "pyvenv.cfg"):
        program(ours / name, "#!/bin/sh\necho ours")
    monkeypatch.setenv("PATH", f"{ours}/bin:{home}/bin", prepend=os.pathsep)
    monkeypatch.setenv("ASCEND_TOOLKIT_HOME", str(home))
    return home


@pytest.mark.skipif(machine.cores() < 2, reason="the example asks for two cores")
def test_a_sweep_compiles_whatever_its_paths_hold(cann, tmp_path):
    model = onnx.parser.parse_model(
        """<ir_version: 8, opset_import: ["": 17]>
        g (float[n,256] x) => (float[n,256] y) { y = MatMul(x, w) }"""
    )
    weights = np.random.default_rng(0).standard_normal((256, 256), np.float32)
    model.graph.initializer.append(onnx.numpy_helper.from_array(weights, "w"))
    zoo, out = tmp_path / f"zoo {ODD}", tmp_path / f"out {ODD}"
    zoo.mkdir()
    onnx.save(model, zoo / f"{ODD}.onnx")

    sweep = gearsweep.run(zoo, out=out, config=CONFIGS / "atc.toml")
    assert sweep.backends["error"].to_pylist() == [None] * 3
    assert ":ray-" in sweep.models["worker"][0].as_py()  # Only Ray gives out resources.
    assert set(sweep.backends["version"].to_pylist()) == {"Version=9.2"}
    artifacts = sorted(out.glob("models/*/compiled/*/*.om"))
    assert [path.name for path in artifacts] == [f"gear_{number}.om" for number in range(3)]
    for path in artifacts:
        gear = (path.parents[2] / f"{path.stem}.onnx").read_bytes()
        assert weights.tobytes() not in gear
        assert path.read_bytes().startswith(gear) and weights.tobytes() in path.read_bytes()


def compiled(folder, *program):
    gear, listed = (
        write(folder / ODD / f"{ODD}.onnx", "gear"),
        write(folder / f"{ODD}.txt", "+list"),
    )
    out = folder / f"out {ODD}"
    out.mkdir(exist_ok=True)
    flags = [f"--model={gear}", f"--keep_dtype={listed}", f"--output={out}/{ODD}"]
    command = [*(program or ("bash", CONFIGS / "run_atc.sh")), *flags]
    ending = subprocess.run(command, capture_output=True, text=True, check=False)
    return ending, {path.name: path.read_text() for path in out.iterdir()}


@pytest.mark.parametrize("temporary", ["plain", ODD])
def test_every_file_flag_and_the_outputs_name_may_be_odd(temporary, cann, tmp_path, monkeypatch):
    scratch = tmp_path / "tmp" / temporary
    scratch.mkdir(parents=True)
    monkeypatch.setenv("TMPDIR", str(scratch))
    assert "is invalid" in compiled(tmp_path, "atc")[0].stderr
    ending, made = compiled(tmp_path)
    assert made == {f"{ODD}.om": "gear+list", "fusion_result.json": "null"}, ending.stderr
    assert not any(scratch.iterdir())


def test_atcs_python_can_be_named_and_its_failure_is_passed_on(cann, tmp_path, monkeypatch):
    other = program(tmp_path / "other/python3", "#!/bin/sh\necho other")
    monkeypatch.setenv("PATH", str(other.parent), prepend=os.pathsep)
    ending, made = compiled(tmp_path)
    assert (ending.returncode, made) == (1, {}) and "wrong protobuf" in ending.stderr
    monkeypatch.setenv("ATC_PYTHON", str(cann / "bin/python3"))
    assert compiled(tmp_path)[0].returncode == 0


def test_an_earlier_cann_gives_its_version_too(tmp_path, monkeypatch):
    write(tmp_path / "compiler/version.info", "Version=8.0\n")
    monkeypatch.setenv("ASCEND_TOOLKIT_HOME", str(tmp_path))
    command = tomllib.loads((CONFIGS / "atc.toml").read_text())["compile"]["version"]
    assert subprocess.check_output(command, text=True) == "Version=8.0\n"
