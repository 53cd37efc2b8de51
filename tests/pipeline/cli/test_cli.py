import json
import os
import pty
import re
import resource
import shlex
import subprocess
import sys
from contextlib import suppress
from functools import partial

import pytest

import gearsweep
from gearsweep_workers.contract.declaring import Topic
from gearsweep_workers.contract.settings import FLAGS
from support.zoos import batches, by_model, invoke, make_zoo, model_bytes, start, write


def imported_by(*arguments):
    command = [sys.executable, "-X", "importtime", "-m", "gearsweep", *arguments]
    lines = subprocess.run(command, capture_output=True, text=True, check=True).stderr.splitlines()
    return {line.rpartition("|")[2].strip() for line in lines}


def test_help_and_the_driver_import_little(tmp_path, out):
    assert imported_by("--help").isdisjoint({"numpy", "pyarrow", "ray", "onnx"})
    zoo = make_zoo(tmp_path / "zoo", "a.onnx")
    assert imported_by("run", zoo, "--out", out).isdisjoint({"ray", "onnx", "onnxruntime"})
    converting = imported_by("convert", zoo / "a.onnx", "--out", out, "--no-verify")
    assert converting.isdisjoint({"ray", "onnxruntime", "rich"})


@pytest.mark.parametrize(
    "flag", ["--dynamic_batch_size=1,4", "--dynamic-batch-size=1,4", "--dim=batch=1,4"]
)
def test_convert_writes_gears_and_tables(tmp_path, out, flag):
    model = write(tmp_path / "a.onnx", model_bytes())
    result = invoke("convert", model, "--out", out, flag)
    assert (result.exit_code, result.stdout.splitlines()[1]) == (0, "Gears: 2 ok, 0 failed")
    sweep = gearsweep.load(out)
    assert batches(sweep, "a.onnx") == [1, 4]
    assert all((out / path).is_file() for path in sweep.gears["path"].to_pylist())
    [row] = sweep.models.to_pylist()
    assert row["source_bytes"] == model.stat().st_size
    sizes = {path.name: path.stat().st_size for path in (out / "models/a.onnx").iterdir()}
    assert row["output_bytes"] == sum(sizes.values()) - sizes["gears.json"]
    assert row["peak_memory_bytes"] > 10_000_000
    assert set(sweep.ops["type"].to_pylist()) == {"MatMul", "Tanh"}
    assert {"gearsweep", "onnx", "onnxruntime"} <= set(sweep.versions)


def test_exit_statuses(tmp_path, out):
    broken = write(tmp_path / "broken.onnx", b"")
    assert invoke("convert", broken, "--out", out).exit_code == 1
    assert invoke("inspect", broken).exit_code == 1
    for flags in (["--dim", "batch"], ["--set", "merge"], ["--out", broken], ["--layout", "none"]):
        assert invoke("convert", broken, "--out", out, *flags).exit_code == 2


def test_inspect(tmp_path):
    model = write(tmp_path / "a.onnx", model_bytes())
    assert json.loads(invoke("inspect", model, "--json").stdout)["op_types"] == {
        "MatMul": 1,
        "Tanh": 1,
    }
    assert "x  float32  [" in invoke("inspect", model).stdout


@pytest.mark.usefixtures("in_process")
def test_init_writes_a_config_that_runs(tmp_path, out):
    zoo = make_zoo(tmp_path / "zoo", 'odd "[name]"\n.onnx', "sub/a.onnx")
    write(zoo / "broken.onnx", b"")
    text = invoke("init", zoo).stdout
    assert "# x: float32[batch,64], open: batch" in text
    assert "# broken.onnx cannot be read" in text
    sweep = gearsweep.run(zoo, out=out, config=write(tmp_path / "c.toml", text))
    assert [batches(sweep, name) for name in by_model(sweep, "status")] == [[], [1], [1]]


def test_a_terminal_gets_a_bar_and_names_stay_text(tmp_path, out):
    zoo = make_zoo(tmp_path / "zoo", "a.onnx")
    write(zoo / "[bold]\x1b]0;title.onnx", b"")
    ours, theirs = pty.openpty()
    command = [sys.executable, "-m", "gearsweep", "run", zoo, "--out", out, "--no-verify"]
    with subprocess.Popen(
        command, stdout=theirs, stderr=theirs, env=os.environ | {"TERM": "xterm"}
    ):
        os.close(theirs)
        screen = b""
        with suppress(OSError):
            while chunk := os.read(ours, 4096):
                screen += chunk
    assert b"Sweeping" in screen
    assert b"[bold]" in screen
    assert b"\x1b]0;" not in screen


def test_a_sweep_outlasts_the_reader_of_its_progress(tmp_path, out):
    zoo = make_zoo(tmp_path / "zoo", "a.onnx", "b.onnx", "c.onnx")
    with start("run", zoo, "--out", out, "--no-verify", "--workers", 1) as driver:
        driver.stdout.close()
    assert (driver.returncode, len(gearsweep.load(out).models)) == (0, 3)


def test_a_low_limit_on_open_files_is_raised_to_fit_the_workers(tmp_path, out):
    zoo = make_zoo(tmp_path / "zoo", *(f"{n}.onnx" for n in range(4)))
    limits = (12, resource.getrlimit(resource.RLIMIT_NOFILE)[1])
    limit = partial(resource.setrlimit, resource.RLIMIT_NOFILE, limits)
    driver = start("run", zoo, "--out", out, "--no-verify", "--workers", 4, preexec_fn=limit)
    assert "Models: 4 ok" in driver.communicate()[0]


def test_names_that_the_terminal_cannot_show_do_no_harm(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONIOENCODING", "latin-1")
    model = write(tmp_path / "é模型.onnx", model_bytes())
    driver = start("convert", model, "--out", tmp_path / "模型", "--no-verify", errors="replace")
    assert "\\u6a21\\u578b in" in driver.communicate()[0]
    assert 'match = "é模型.onnx"' in start("init", model, encoding="utf-8").communicate()[0]


def test_the_demo_runs_on_ray_beside_a_users_own_modules(tmp_path):
    for name in ("pipeline.py", "workers/__init__.py", "onnx.py", "ray.py"):
        write(tmp_path / name, "raise SystemExit('imported the wrong module')")
    subprocess.run([sys.executable, "-P", "-m", "gearsweep", "demo"], cwd=tmp_path, check=True)
    sweep = gearsweep.load(tmp_path / "gearsweep-demo/sweep")
    assert set(sweep.gears["verification"].to_pylist()) == {"passed"}
    assert all(":ray-" in worker for worker in sweep.models["worker"].to_pylist())


def test_help_shows_each_flag_once_under_its_topic():
    text = invoke("run", "--help").stdout
    shown = re.findall(r"^  --([\w-]+)", text, re.MULTILINE)
    assert len(shown) == len(set(shown))
    assert {key.replace("_", "-") for key in FLAGS} < set(shown)
    assert not re.search(r"--\w+_", text)
    assert "--max-gears" in text.partition("Gears from traffic:")[2].partition("\n\n")[0]
    assert "--address" not in invoke("convert", "--help").stdout


@pytest.mark.usefixtures("in_process")
@pytest.mark.parametrize("topic", Topic)
def test_the_examples_in_the_help_are_taken(topic, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write(tmp_path / "lengths.csv", "sequence\n8\n")
    result = invoke("convert", "absent.onnx", "--out", "out", *shlex.split(topic.value[1]))
    assert "absent.onnx" in result.stderr  # The settings are read before the sources.
