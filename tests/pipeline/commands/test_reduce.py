import os
import shutil
import signal
import subprocess

import numpy as np
import onnx
import pytest

import gearsweep
from gearsweep.commands.failed_row import failed_row
from support.graphs import parse, run
from support.zoos import invoke, start, wait_until, write

NETWORK = """g (float[batch,64] x) => (float[batch,64] y) {
    a = MatMul(x, w)  b = Relu(a)  c = Erf(b)  d = Floor(c)  e = Add(d, b)  y = Tanh(e) }"""
PLAIN = "g (float[batch,4] x) => (float[batch,4] y) { y = Relu(x) }"
# Stops at the first operator that it lacks, and ends with a line that says nothing.
COMPILER = """#!/bin/sh
for op in Erf Floor; do
    grep -qa $op "$1" || continue
    echo "error: the operator $op is not supported, in $1 ($$)"; echo please check the log; exit 3
done"""
SPOILER = """
def spoil(model):
    for node in model.graph.node:
        node.op_type = {"Erf": "Sigmoid"}.get(node.op_type, node.op_type)
    return model
"""


@pytest.fixture
def model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write(tmp_path / "cc", COMPILER).chmod(0o755)
    return write(tmp_path / "zoo/it's a.onnx", parse(NETWORK, w=(64, 64)).SerializeToString())


def ops(out):
    return [node.op_type for node in onnx.load(out / "model.onnx").graph.node]


def test_the_same_failure_is_kept_and_can_be_repeated(model, tmp_path):
    out = tmp_path / "my $out"
    result = invoke("reduce", model, "--check", "./cc {model}", "--out", out)
    assert (result.exit_code, ops(out)) == (0, ["Erf"])
    assert "From 6 nodes to 1 node" in result.stdout
    assert "Erf is not supported" in (out / "failure.log").read_text()
    assert subprocess.run([out / "command.sh"], cwd="/").returncode == 3
    text = onnx.parser.parse_model((out / "model.onnxtxt").read_text())
    assert list(run(text, dict(np.load(out / "inputs.npz")))) == ["c"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--check", "true {model}"], "nothing to reduce"),
        (["--check", "./cc"], "needs {model}"),
        (["--check", "./absent {model}"], "did not start"),
        (["--check", "! cmp -s {model} zoo/*.onnx; test $? = 0"], "not on its graph written anew"),
        ([], "needs --check"),
    ],
)
def test_a_failure_is_confirmed_first(model, out, flags, message):
    result = invoke("reduce", model, "--out", out, *flags)
    assert (result.exit_code, out.exists()) == (2, False)
    assert message in result.stderr


@pytest.mark.parametrize("name", ["model.onnx", "inputs.npz", "weights.bin"])
def test_a_users_file_is_not_overwritten(model, out, name):
    mine = write(out / name, model.read_bytes())
    assert invoke("reduce", model, "--check", "./cc {model}", "--out", out).exit_code == 2
    assert mine.read_bytes() == model.read_bytes()


def test_a_hang_is_a_failure_too_and_time_is_bounded(model, out):
    flags = ("--check", "./cc {model} || sleep 600", "--timeout", 0.3, "--budget", 0)
    result = invoke("reduce", model, "--out", out, *flags)
    assert "did not end" in result.stdout
    assert ("time is up" in result.stdout, len(ops(out))) == (True, 6)


def test_ctrl_c_leaves_the_best_so_far(model, out, tmp_path):
    check = "grep -qa MatMul {model} || { touch stalled; sleep 600; }; ./cc {model}"
    process = start("reduce", model, "--check", check, "--out", out)
    wait_until((tmp_path / "stalled").exists)
    process.send_signal(signal.SIGINT)
    process.communicate(timeout=60)
    assert (process.returncode, ops(out)) == (130, ["MatMul", "Relu", "Erf"])
    assert onnx.load(model).graph.initializer[0].raw_data not in (out / "model.onnx").read_bytes()


@pytest.mark.usefixtures("in_process")
@pytest.mark.parametrize(
    "options",
    [{"compile": {"command": ["./cc", "{gear}"]}, "verify": False}, {"passes": ["mine:spoil"]}],
    ids=["compiler", "pass"],
)
def test_a_failed_row_needs_no_script(model, out, tmp_path, options):
    write(tmp_path / "mine.py", SPOILER)
    gearsweep.run(model.parent, out="sweep", dim={"batch": [2, 4]}, **options)
    assert invoke("reduce", "sweep", "--out", out, "--model", "other").exit_code == 2
    result = invoke("reduce", "sweep", "--out", out, "--gear", 1, "--workers", 1)
    assert (result.exit_code, ops(out)) == (0, ["Erf"])
    assert [x.shape for x in np.load(out / "inputs.npz").values()] == [(4, 1)]


ODD = 'it\'s "my" $(touch RAN) `touch RAN` {out}\n*'


@pytest.mark.parametrize(
    "check", ["./cc {model}", './cc "{model}"', "./cc '{model}'", 'x="$(./cc {model})"']
)
def test_a_name_is_text_however_the_check_quotes_it(model, tmp_path, check):
    out = tmp_path / ODD
    assert invoke("reduce", model, "--check", check, "--out", out, "--budget", 0).exit_code == 0
    assert subprocess.run([out / "command.sh"]).returncode == 3
    assert not (tmp_path / "RAN").exists()


def test_weights_go_even_when_time_is_up(model, out):
    real = onnx.load(model).graph.initializer[0].raw_data
    write(out / "command.sh", "")
    write(out / "weights.bin", real)
    result = invoke("reduce", model, "--check", "./cc {model}", "--out", out, "--budget", 0)
    assert (len(ops(out)), "own weights" in result.stdout) == (6, False)
    assert not any(real[:16] in path.read_bytes() for path in out.rglob("*.*"))


@pytest.mark.usefixtures("in_process")
def test_a_rows_own_commands_are_checked_as_they_are(model, tmp_path):
    infer = """[ -e "$0" ] && echo error: kernel fault || echo error: no engine; exit 1"""
    commands = {
        "command": ["sh", "-c", 'touch "$0"', "{out}/engine", "{gear}"],
        "run": ["sh", "-c", infer, "{out}/engine", "{inputs}", "{outputs}"],
    }
    gearsweep.run(model, out="sweep", dim={"batch": [2]}, compile=commands)
    out = tmp_path / ODD
    assert "kernel fault" in invoke("reduce", "sweep", "--out", out, "--budget", 0).stdout
    again = subprocess.run([out / "command.sh"], capture_output=True, text=True)
    assert "kernel fault" in again.stdout + again.stderr
    assert not (tmp_path / "RAN").exists()


def checked_row(tmp_path, source, **options):
    """Return the shapes of the gear that `reduce` starts from, and its check."""
    gearsweep.run(
        source, out="sweep", verify=False, **{"compile": {"command": ["false"]}} | options
    )
    row = failed_row("sweep", None, None, tmp_path / "scratch")
    ports = onnx.load(row.model, load_external_data=False).graph.input
    shapes = [[dim.dim_value for dim in port.type.tensor_type.shape.dim] for port in ports]
    return shapes, row.command("m", "i", "o")


@pytest.mark.usefixtures("in_process")
@pytest.mark.parametrize("name", ["a\xa0b", "a\nb", "a\\xff [1]", os.fsdecode(b"a\xff")], ids=ascii)
@pytest.mark.parametrize("is_packed", [False, True])
def test_a_rows_source_is_found_whatever_its_name(model, tmp_path, name, is_packed):
    source = model.rename(model.with_name(f"{name}.onnx"))
    if is_packed:
        write(model.with_name("other.onnx"), parse(PLAIN).SerializeToString())
        source = shutil.make_archive(str(tmp_path / name), "tar", model.parent)
    compiler = {"command": ["./cc", "{gear}"]}
    assert checked_row(tmp_path, source, dim={"batch": [2]}, compile=compiler)[0] == [[2, 64]]


@pytest.mark.usefixtures("in_process")
@pytest.mark.parametrize("options", [{}, {"io_layout": "NHWC"}, {"pin": {"m": 1}}], ids=str)
def test_a_row_that_traffic_chose_needs_no_traffic(model, tmp_path, options):
    text = """g (float[batch,3,8,width] x, float[batch,1,1,1] m) => (float[batch,3,8,width] y) {
        a = Conv(x, w)  y = Mul(a, m) }"""
    write(model, parse(text, w=(3, 3, 1, 1)).SerializeToString())
    traffic = write(tmp_path / "traffic.csv", "batch,width\n2,20\n")
    assert checked_row(tmp_path, model, traffic=traffic, **options)[0][0] == [2, 3, 8, 20]


@pytest.mark.usefixtures("in_process")
def test_a_rows_check_has_its_limits(model, tmp_path):
    block = {"match": "it*", "timeout": 70, "compile": {"command": ["false"], "timeout": 5}}
    _, check = checked_row(
        tmp_path, model, dim={"batch": [2]}, timeout=90, memory="2GB", models=[block]
    )
    limits = {"timeout = 70.0", "memory = 2000000000"}
    assert {*limits, 'compile = {command = ["false"], per = "gear", timeout = 5.0}'} <= set(check)


def test_it_can_be_called_from_python_and_is_quiet(model, out, capsys):
    assert gearsweep.reduce(model, out, check="./cc {model}") == out / "model.onnx"
    assert (ops(out), capsys.readouterr().out) == (["Erf"], "")
    with pytest.warns(UserWarning) as said:
        gearsweep.reduce(model, out, check="./cc {model}", budget=0)
    assert "The time is up" in str(said[0].message)
