import random
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

import gearsweep
from gearsweep.scheduling.backlog import Backlog, estimate_memory
from gearsweep_workers.contract.job import Job
from gearsweep_workers.contract.options import ModelOptions
from gearsweep_workers.contract.settings import Settings
from gearsweep_workers.jobs.tasks import Task
from support.zoos import (
    assert_nothing_is_left,
    by_model,
    make_zoo,
    model_bytes,
    redone,
    start,
    survivors,
    wait_until,
    write,
)

FAULTS = {"m1-segfault.onnx": "crash", "m2-hang.onnx": "timeout", "m3-hog.onnx": "out_of_memory"}


@pytest.mark.parametrize("address", [None, "local"])
def test_a_fault_fails_only_its_own_model(tmp_path, out, attempts, address):
    mates = [f"m{i}.onnx" for i in range(30)] + ["m4-flaky.onnx"]
    zoo = make_zoo(tmp_path / "zoo", *FAULTS, *mates)
    options = {"memory": "400MB", "models": [{"match": "*hang*", "timeout": 1}], "verify": False}
    sweep = gearsweep.run(zoo, out=out, address=address, workers=2, **options)

    assert by_model(sweep, "error_kind") == dict.fromkeys(mates) | FAULTS
    assert "signal 11" in by_model(sweep, "error")["m1-segfault.onnx"]
    assert sweep.models["content_hash"].null_count == 0
    assert [attempts().count(name) for name in (*FAULTS, "m4-flaky.onnx", "m5.onnx")] == [
        3,
        1,
        1,
        2,
        1,
    ]
    assert sorted(path.name for path in (out / "models").iterdir()) == sorted(mates)
    assert_nothing_is_left(out)
    if address:
        assert all(":ray-" in worker for worker in sweep.models["worker"].to_pylist())
    with pytest.MonkeyPatch.context() as cured:
        cured.delenv("PYTHONPATH")
        again = gearsweep.run(zoo, out=out, workers=3, **options | {"models": []})
    assert again.ok
    assert redone(sweep, again) == set(FAULTS)


def test_a_model_that_never_ends_times_out(tmp_path, out):
    endless = """<ir_version: 10, opset_import: ["": 18]>
        endless (float[1] x) => (float[1] y) <int64 trips = {4000000000000}, bool yes = {1}> {
            y = Loop(trips, yes, x) <body = step
                (int64 i, bool go, float[1] v) => (bool on, float[1] w) {
                on = Identity(go)
                w = Sin(v)
            }>
        }"""
    [row] = gearsweep.run(
        write(tmp_path / "a.onnxtxt", endless), out=out, timeout=3
    ).models.to_pylist()
    assert row["error_kind"] == "timeout"
    assert "after 3 s, in the verify stage" in row["error"]


def test_a_full_disk_fails_only_the_model_that_does_not_fit(tmp_path, out):
    if subprocess.run(
        ["sh", "-c", "unshare --map-root-user --mount true"], capture_output=True
    ).returncode:
        pytest.skip("a small file system needs a mount namespace")
    zoo = make_zoo(tmp_path / "zoo", *(f"m{i}.onnx" for i in range(6)))
    write(zoo / "large.onnx", model_bytes(width=1024))
    script = """mount -t tmpfs -o size=2m none "$1"
        "$0" -m gearsweep run "$2" --out "$1" --no-verify
        cp -a "$1" "$3" """
    (tmp_path / "small").mkdir()
    unshare = ["unshare", "--map-root-user", "--mount", "sh", "-c", script]
    subprocess.run([*unshare, sys.executable, tmp_path / "small", zoo, out], check=True)
    errors = by_model(gearsweep.load(out), "error")
    assert "the disk is full" in errors.pop("large.onnx")
    assert list(errors.values()) == [None] * 6
    assert_nothing_is_left(out)
    assert gearsweep.run(zoo, out=out, verify=False).ok


def test_a_local_ray_listens_on_loopback_only_and_dies_with_its_driver(
    tmp_path, out, attempts, monkeypatch
):
    monkeypatch.delenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER")
    zoo = make_zoo(tmp_path / "zoo", "a-stall.onnx", "b.onnx", "c.onnx")
    driver = start(
        "run",
        zoo,
        "--out",
        out,
        "--no-verify",
        "--workers",
        1,
        "--timeout",
        60,
        "--address",
        "local",
    )
    wait_until(attempts)
    family = psutil.Process(driver.pid).children(recursive=True)
    ends, heads = [], []
    for process in family:
        with suppress(psutil.NoSuchProcess):  # Ray starts some that end at once.
            ends += [end for c in process.net_connections() for end in (c.laddr, c.raddr) if end]
            heads += [process] if "dashboard.py" in " ".join(process.cmdline()[:3]) else []
    assert ends
    assert {end.ip.removeprefix("::ffff:") for end in ends} <= {"127.0.0.1", "::1"}
    [head] = heads
    assert Path(head.environ()["HOME"], "ray_bootstrap_config.yaml").exists()  # Else it calls out.
    driver.kill()
    driver.communicate()
    _, alive = psutil.wait_procs(family, timeout=10)
    assert [process for process in alive if process.status() != psutil.STATUS_ZOMBIE] == []


def test_a_sweep_whose_ray_dies_keeps_its_rows_and_says_so(tmp_path, out, attempts):
    zoo = make_zoo(tmp_path / "zoo", "a.onnx", "stall.onnx")
    driver = start("run", zoo, "--out", out, "--no-verify", "--workers", 1, "--address", "local")
    wait_until(lambda: "stall.onnx" in attempts())
    next(process for process in survivors() if process.name() == "raylet").parent().kill()
    assert "Ray stopped" in driver.communicate(timeout=60)[0]
    sweep = gearsweep.load(out)
    assert (driver.returncode, sweep.pending) == (1, ("stall.onnx",))
    assert by_model(sweep, "status") == {"a.onnx": "ok"}
    assert_nothing_is_left(out)


@pytest.mark.parametrize("seed", range(20))
def test_the_backlog_deals_each_job_once_within_the_room_given(seed):
    chance, settings = random.Random(seed), Settings(ModelOptions())
    sizes = [int(10 ** chance.uniform(2, 10)) for _ in range(chance.randrange(1, 400))]
    jobs = [Job(str(index), "", size, "", settings) for index, size in enumerate(sizes)]
    backlog = Backlog(Task(job, print) for job in jobs)
    dealt = backlog.take(4, float("inf")).tasks
    assert dealt[0].job.size == max(sizes)
    while backlog:
        room = chance.choice([1e9, 1e10, float("inf")])
        if shard := backlog.take(4, room):
            assert max(estimate_memory(task.job) for task in shard.tasks) <= shard.memory <= room
            dealt += shard.tasks
    assert sorted(task.job.name for task in dealt) == sorted(job.name for job in jobs)
