"""A long model's gears and compiles, and an archive's models, are tasks of their own."""

import random
import zipfile

import numpy as np
import onnx
import pytest

import gearsweep
from support import mishaps
from support.compilers import meeting
from support.graphs import LONG, parse
from support.zoos import (
    assert_nothing_is_left,
    by_model,
    contents,
    files_in,
    make_zoo,
    model_bytes,
    start,
    survivors,
    wait_until,
    write,
)

# Each gear has a weight of its own, the mask, beside one that is transformed for all.
MASKED = """g (float[N,300] x) => (float[N,300] y) <int64 zero = {0}> {
    size = Shape(x)  ones = ConstantOfShape<value = float[1] {0.5}>(size)  mask = CumSum(ones, zero)
    turned = Transpose(w)  a = MatMul(x, turned)  b = MatMul(a, v)  y = Mul(b, mask)
}"""


@pytest.fixture
def hands(attempts, monkeypatch, tmp_path):
    """Makes a model's gears wait for a second process, and lists the processes that came."""
    monkeypatch.setenv("HANDS", str(folder := tmp_path / "hands"))
    folder.mkdir()
    return lambda: list(folder.iterdir())


def masked_model(tmp_path, name):
    onnx.save(parse(MASKED, w=(300, 300), v=(300, 300)), tmp_path / name)
    (tmp_path / "data").mkdir()
    for number, shape in enumerate([(3, 300), (2, 7)]):
        np.savez(tmp_path / f"data/{number}.npz", x=np.ones(shape, np.float32), stray=[1])
    return tmp_path / name, {"dim": {"N": list(range(1, 9))}, "data": str(tmp_path / "data")}


def test_a_models_gears_come_out_the_same_from_two_workers(tmp_path, out, request):
    model, options = masked_model(tmp_path, "a.onnx")
    alone = gearsweep.convert(model, tmp_path / "alone", workers=1, **options)
    assert set(alone.gears["verification"].to_pylist()) == {"passed"}
    assert len(alone.models["notes"][0]) == 2
    hands = request.getfixturevalue("hands")
    gearsweep.run(model, out=out, workers=2, **options)
    assert len(hands()) == 2
    rows, files, _ = contents(out)
    assert (rows, files) == contents(tmp_path / "alone")[:2]
    assert_nothing_is_left(out)


def test_a_gear_whose_worker_is_killed_is_verified_all_the_same(tmp_path, out, hands):
    model, options = masked_model(tmp_path, "deserted.onnx")
    sweep = gearsweep.run(model, out=out, workers=2, **options)
    assert len(hands()) > 1
    assert sweep.gears["verification"].to_pylist() == ["passed"] * 8


def test_a_model_that_runs_out_of_time_leaves_no_task_behind(tmp_path, out, hands):
    model, options = masked_model(tmp_path, "mired.onnx")
    sweep = gearsweep.run(model, out=out, workers=2, timeout=4, **options)
    assert by_model(sweep, "error_kind") == {"mired.onnx": "timeout"}
    assert_nothing_is_left(out)


@pytest.mark.parametrize("command", [gearsweep.run, gearsweep.convert])
def test_one_models_compiles_run_side_by_side(command, tmp_path, out):
    model = make_zoo(tmp_path / "zoo", "a.onnx") / "a.onnx"
    compiler = meeting(tmp_path / "arrived", 3)
    sweep = command(model, out=out, workers=3, dim={"batch": [1, 2, 3]}, compile=compiler)
    assert sweep.ok
    assert sweep.gears["compile_log"].to_pylist() == [f"gear_{n}\n" for n in range(3)]


def test_compiles_that_need_resources_take_turns_where_nothing_counts_those(tmp_path, out):
    model, device = make_zoo(tmp_path / "zoo", "a.onnx") / "a.onnx", tmp_path / "device"
    use = ["sh", "-c", f"mkdir {device} && sleep 0.6 && rmdir {device}"]
    compiler = {"command": use, "resources": {"NPU": 1}}
    assert gearsweep.convert(model, out, workers=3, dim={"batch": [1, 2, 3]}, compile=compiler).ok


def test_an_archives_models_run_side_by_side(tmp_path, out):
    with zipfile.ZipFile(write(tmp_path / "zoo.zip", b""), "w") as archive:
        for seed in range(2):
            archive.writestr(f"{seed}.onnx", model_bytes(seed))
        archive.writestr("cut.onnx", model_bytes()[:99])
    options = {"dim": {"batch": [1]}, "compile": meeting(tmp_path / "arrived", 2)}
    sweep = gearsweep.run(tmp_path / "zoo.zip", out=out, workers=2, **options)
    assert list(by_model(sweep, "status").values()) == ["ok", "ok", "failed"]
    assert len(set(sweep.models["worker"].to_pylist())) == 2


def test_the_model_that_was_slowest_goes_first(tmp_path, out, attempts):
    zoo = make_zoo(tmp_path / "zoo", "a.onnx", "slowest.onnx", "z.onnx")
    write(zoo / "a.onnx", model_bytes(width=128))
    for _ in range(2):
        gearsweep.run(zoo, out=out, workers=1, verify=False, force=True)
    assert (attempts()[0], attempts()[3]) == ("a.onnx", "slowest.onnx")


@pytest.mark.parametrize("address", [[], ["--address", "local"]], ids=["local", "ray"])
def test_killing_or_stopping_any_worker_changes_no_byte(address, tmp_path):
    model, _ = masked_model(tmp_path, "a.onnx")
    with zipfile.ZipFile(pack := tmp_path / "pack.zip", "w") as archive:
        archive.write(model, "b.onnx")
    compiler = 'compile.command = ["sh", "-c", "sleep 0.2 && cksum <$0 >result", "{gear}"]'
    command = ["run", model, pack, "--dim", "N=1,2,3,4", "--workers", 2, "--set", compiler]
    start(*command, "--out", tmp_path / "calm").communicate()
    calm = files_in(tmp_path / "calm/models")
    assert "pack.zip/b.onnx/compiled/gear3/result" in calm

    def is_worker(process):
        words = " ".join(process.info["cmdline"] or ())
        is_compiler = words.startswith(("sh -c sleep", "sleep 0.2"))
        return is_compiler or "jobs.steps" in words or words.startswith("ray::_shard")

    for seed in range(20 if LONG else 1 if address else 3):
        out = tmp_path / str(seed)
        driver = start(*command, "--out", out, "--timeout", 10, *address)
        wait_until(lambda: any(map(is_worker, survivors())))
        blows = mishaps.strike(random.Random(seed), is_worker, lambda: driver.poll() is not None)  # noqa: B023
        said, _ = driver.communicate(timeout=120)
        assert (driver.returncode, files_in(out / "models") == calm) == (0, True), f"{blows} {said}"
        assert blows


def test_convert_has_the_limits_that_run_has(tmp_path, out, attempts):
    zoo = make_zoo(tmp_path / "zoo", "hang.onnx", "hog.onnx")
    for name, limit, kind in [
        ("hang", {"timeout": 1}, "timeout"),
        ("hog", {"memory": "400MB"}, "out_of_memory"),
    ]:
        sweep = gearsweep.convert(zoo / f"{name}.onnx", out, verify=False, **limit)
        assert sweep.models["error_kind"].to_pylist() == [kind]
