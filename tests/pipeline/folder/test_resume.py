import itertools
import json
import math
import os
import random
import re
import shutil
import signal
import time
from contextlib import suppress

import pytest

import gearsweep
from gearsweep.planning import request
from gearsweep.scheduling import scheduler
from gearsweep_workers.files import stores
from support.graphs import LONG
from support.zoos import (
    assert_nothing_is_left,
    batches,
    by_model,
    contents,
    files_in,
    make_zoo,
    model_bytes,
    redone,
    start,
    survivors,
    wait_until,
    write,
    write_with_external_data,
)

NAMES = {"a.onnx", "b.onnx", "sub/c.onnx"}


@pytest.fixture
def zoo(tmp_path):
    zoo = make_zoo(tmp_path / "zoo", "a.onnx", "b.onnx")
    write(zoo / "sub/weights.data", write_with_external_data(zoo / "sub/c.onnx"))
    return zoo


@pytest.fixture
def sweep(zoo, out, in_process):
    return lambda **options: gearsweep.run(zoo, out=out, **{"dynamic_batch_size": "1,2"} | options)


def test_an_unchanged_sweep_starts_nothing(zoo, out, sweep, monkeypatch):
    write(zoo / "broken.onnx", b"")
    first = sweep()
    monkeypatch.setattr(scheduler, "LocalPool", None)
    (out / "gears.parquet").unlink()
    second = sweep(timeout=5, workers=3)
    assert second.models.drop_columns("reproduce") == first.models.drop_columns("reproduce")
    assert "--timeout 5" in second.models["reproduce"].drop_null()[0].as_py()
    assert second.gears == gearsweep.load(out).gears


def test_touched_or_moved_files_are_not_converted_again(zoo, out, sweep, tmp_path):
    first = sweep()
    second = gearsweep.run(zoo.rename(tmp_path / "moved"), out=out, dynamic_batch_size="1,2")
    assert redone(first, second) == set()
    assert second.gears == first.gears


def keeping_its_time(path, data):
    before = path.stat()
    write(path, data)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.mark.parametrize(
    ("change", "names"),
    [
        (lambda zoo, out: keeping_its_time(zoo / "a.onnx", model_bytes(7)), {"a.onnx"}),
        (lambda zoo, out: keeping_its_time(zoo / "sub/weights.data", bytes(16384)), {"sub/c.onnx"}),
        (lambda zoo, out: write(zoo / "new.onnx", model_bytes(7)), {"new.onnx"}),
        (lambda zoo, out: (zoo / "a.onnx").unlink(), set()),
        (lambda zoo, out: (out / "models/b.onnx/gear_1.onnx").unlink(), {"b.onnx"}),
        (lambda zoo, out: write(out / "models/b.onnx/weights.bin", b"cut"), {"b.onnx"}),
        (lambda zoo, out: shutil.rmtree(out / "models"), NAMES),
        (lambda zoo, out: shutil.rmtree(out / ".gearsweep"), NAMES),
        (lambda zoo, out: write(out / ".gearsweep/ledger.parquet", b"damaged"), NAMES),
    ],
)
def test_only_what_changed_is_done_again(zoo, out, sweep, tmp_path, change, names):
    first = sweep()
    change(zoo, out)
    assert redone(first, sweep(prune=True)) == names
    gearsweep.run(zoo, out=tmp_path / "fresh", dynamic_batch_size="1,2")
    assert contents(out) == contents(tmp_path / "fresh")


def test_settings_and_versions_are_part_of_the_key(sweep, monkeypatch):
    first = sweep()
    second = sweep(models=[{"match": "a.onnx", "dynamic_batch_size": "3"}])
    assert redone(first, second) == {"a.onnx"}
    assert batches(second, "a.onnx") == [3]
    monkeypatch.setattr(request, "versions", lambda *_: {"onnx": "99"})
    assert redone(second, sweep()) == NAMES


def test_external_data_that_turns_up_is_noticed(zoo, sweep):
    data = (zoo / "sub/weights.data").rename(zoo / "aside")
    assert by_model(sweep(), "error_kind")["sub/c.onnx"] == "bad_input"
    data.rename(zoo / "sub/weights.data")
    assert sweep().ok


def test_stale_gears_go_and_the_users_files_stay(zoo, out, sweep):
    sweep()
    notes = ["a.onnx/notes.txt", "b.onnx/gear_9.onnx", "mine/x.onnx"]
    for name in notes:
        write(out / "models" / name, "mine")
    (zoo / "b.onnx").unlink()
    shutil.rmtree(zoo / "sub")
    sweep(dynamic_batch_size="4", prune=True)
    assert set(files_in(out / "models")) == {
        *notes,
        "a.onnx/gear_0.onnx",
        "a.onnx/gears.json",
        "a.onnx/weights.bin",
    }


def test_a_narrower_sweep_loses_no_work(zoo, out, sweep):
    first = sweep()
    assert list(
        by_model(gearsweep.convert(zoo / "a.onnx", out, dynamic_batch_size="1,2"), "status")
    ) == ["a.onnx"]
    assert redone(first, sweep()) == set()


def test_gears_outlive_a_source_that_the_next_sweep_does_not_ask_for(zoo, out, sweep):
    gearsweep.convert(zoo / "a.onnx", out)
    (zoo / "a.onnx").unlink()
    gearsweep.convert(zoo / "b.onnx", out)
    gearsweep.run(zoo / "sub", out=out)
    assert sorted(path.name for path in (out / "models").iterdir()) == [
        "a.onnx",
        "b.onnx",
        "sub",
    ]


def test_a_report_follows_the_tables_that_convert_rewrites(zoo, out, sweep):
    sweep()
    gearsweep.convert(write(zoo / "new.onnx", model_bytes()), out)
    assert "new.onnx" in (out / "report.html").read_text()


def test_infinities_reach_the_tables_and_leave_the_report_readable(out, sweep):
    gears = sweep(tolerance=math.inf, timeout=math.inf).gears.to_pylist()
    assert [gear["fingerprints"][0]["tolerance"] for gear in gears] == [math.inf] * 6
    data = re.search(r'"application/json"[^>]*>(.*?)</script>', (out / "report.html").read_text())
    assert json.loads(data[1], parse_constant=pytest.fail)["settings"]["timeout"] == "Infinity"


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGHUP])
def test_a_second_sweep_is_refused_and_ctrl_c_keeps_the_finished_rows(
    tmp_path, out, attempts, stop
):
    zoo = make_zoo(tmp_path / "zoo", "a.onnx", "b.onnx", "stall.onnx", "z.onnx")
    driver = start("run", zoo, "--out", out, "--workers", 1, "--no-verify")
    wait_until(lambda: "stall.onnx" in attempts())
    with pytest.raises(gearsweep.UsageError, match=f"another sweep \\(process {driver.pid}"):
        gearsweep.run(zoo, out=out)
    driver.send_signal(stop)
    assert "Stopped early" in driver.communicate(timeout=60)[0]
    assert driver.returncode == 130
    stopped = gearsweep.load(out)
    assert (by_model(stopped, "status"), stopped.ok) == ({"a.onnx": "ok", "b.onnx": "ok"}, False)
    assert_nothing_is_left(out)
    assert redone(stopped, gearsweep.run(zoo, out=out, verify=False)) == {"stall.onnx", "z.onnx"}


def test_a_driver_killed_at_any_moment_resumes_to_the_same_result(tmp_path, attempts):
    zoo = make_zoo(tmp_path / "zoo", *(f"{i % 3}/slow{i}.onnx" for i in range(30)))
    write(zoo / "broken.onnx", b"")
    flags = ("--dynamic_batch_size", "1,2", "--no-verify")
    began = time.monotonic()
    start("run", zoo, "--out", tmp_path / "whole", *flags).communicate()
    whole_seconds = time.monotonic() - began
    chance = random.Random(0)
    for trial in range(20 if LONG else 3):
        out = tmp_path / f"out{trial}"
        if trial % 2:  # The kill then falls among the outputs of other settings.
            start("run", zoo, "--out", out, "--dim", "batch=3,4,5", "--no-verify").communicate()
        driver = start("run", zoo, "--out", out, *flags)
        time.sleep(chance.uniform(0.1, 1) * whole_seconds)
        driver.kill()
        driver.communicate()
        wait_until(lambda: not survivors(), 10)
        start("run", zoo, "--out", out, *flags).communicate()
        assert contents(out) == contents(tmp_path / "whole")
        assert_nothing_is_left(out)


def test_a_kill_between_any_two_writes_resumes_to_the_same_result(
    zoo, sweep, out, tmp_path, monkeypatch
):
    class Killed(BaseException):
        pass

    def failing_from(count, real):
        def operation(*arguments, **options):
            if next(count) <= 0:
                raise Killed
            return real(*arguments, **options)

        return operation

    sweep(dynamic_batch_size="3,4,5", verify=False)
    before = shutil.copytree(out, tmp_path / "before")
    sweep(verify=False)
    wanted = contents(out)
    for writes in itertools.count():
        shutil.rmtree(out)
        shutil.copytree(before, out)
        count = itertools.count(writes, -1)
        with monkeypatch.context() as patch:
            for name in ("write_bytes", "move", "duplicate", "remove", "remove_tree"):
                patch.setattr(stores, name, failing_from(count, getattr(stores, name)))
            with suppress(Killed):
                sweep(verify=False)
                break
        sweep(verify=False)
        assert contents(out) == wanted, f"killed after {writes} writes"
    assert writes > 20
