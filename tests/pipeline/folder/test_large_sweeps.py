"""What only a large sweep meets, with the limits lowered so that a small one does."""

import errno
import os
import pickle
import shutil
import tracemalloc
from dataclasses import replace
from functools import partial
from unittest import mock

import pyarrow as pa
import pytest

import gearsweep
from gearsweep.folder import ledger, store_listing
from gearsweep.report import listing
from gearsweep.results import parquet, tables
from gearsweep.scheduling import backlog
from gearsweep_workers.contract.job import Report
from gearsweep_workers.contract.receipts import Build
from gearsweep_workers.files import stores
from gearsweep_workers.jobs import flow
from support.sweep_rows import gear, model
from support.zoos import batches, by_model, contents, invoke, make_zoo, model_bytes, redone, write

pytestmark = pytest.mark.usefixtures("in_process")
NAMES = [f"{letter}.onnx" for letter in "abcde"]
NOTE_BYTES = 400_000


@pytest.fixture(autouse=True)
def low_limits(monkeypatch):
    monkeypatch.setattr(tables, "PART_MODELS", 2)
    monkeypatch.setattr(ledger, "_BATCH_RECEIPTS", 2)
    monkeypatch.setattr(backlog, "_SHARD_JOBS", 2)
    monkeypatch.setattr(listing, "_MOST_MODELS", 2)
    monkeypatch.setattr(parquet, "_LARGEST_IN_MEMORY", 0)
    monkeypatch.setattr(store_listing, "_MOST_MODELS", 2)
    monkeypatch.setattr(store_listing, "_MODELS_AT_ONCE", 2)


@pytest.fixture
def zoo(tmp_path):
    return make_zoo(tmp_path / "zoo", *NAMES)


@pytest.fixture
def sweep(zoo, out):
    return partial(gearsweep.run, zoo, out=out, verify=False, dim={"batch": [1, 2]})


def peak_bytes(*arguments):
    """Return the most that Python holds in a command, plus the most that Arrow's tables do."""
    held, join = [start := pa.total_allocated_bytes()], pa.concat_tables

    def watched(pieces):  # Each table that is read or written comes through here.
        table = join(pieces)
        held.append(pa.total_allocated_bytes())
        return table

    tracemalloc.start()
    try:
        with mock.patch.object(pa, "concat_tables", watched):
            assert invoke(*arguments).exit_code == 0
        return tracemalloc.get_traced_memory()[1] + max(held) - start
    finally:
        tracemalloc.stop()


def test_memory_does_not_grow_with_the_rows(tmp_path, monkeypatch):
    def convert(worker, job):
        result = model(gear(1, notes=[os.urandom(NOTE_BYTES // 2).hex()]), name=job.name)
        build = Build(key=worker.context.key(job.settings)).with_rows(result)
        return Report(replace(job.receipt(), builds=[build]))

    def peaks(count):
        zoo, out = tmp_path / f"zoo{count}", tmp_path / f"out{count}"
        for number in range(count):
            write(zoo / f"{number}.onnx", b"")
        run = ["run", zoo, "--out", out]
        commands = run, run, [*run, "--force"], ["diff", out, out], ["report", out]
        return [peak_bytes(*command) for command in commands]

    monkeypatch.setattr(flow, "begin", convert)
    peaks(1)  # What is imported stays.
    for few, many in zip(peaks(6), peaks(18), strict=True):
        assert (many - few) / 12 < NOTE_BYTES / 5


def test_parts_with_old_and_new_rows_make_the_same_tables(zoo, out, sweep, tmp_path):
    first = sweep()
    (zoo / "a.onnx").unlink()
    write(zoo / "d.onnx", model_bytes(9))
    write(zoo / "cc.onnx", b"")
    second = sweep(prune=True)
    assert redone(first, second) == {"cc.onnx", "d.onnx"}
    for name in ("models", "gears", "stages", "ops"):
        models = getattr(second, name)["model"].to_pylist()
        assert models == sorted(models)
    sweep(out=tmp_path / "fresh")
    assert contents(out) == contents(tmp_path / "fresh")
    changes = gearsweep.diff(first, second).to_pylist()
    assert [(change["model"], change["kind"]) for change in changes] == [
        ("a.onnx", "missing"),
        ("cc.onnx", "added"),
        ("d.onnx", "model_changed"),
    ]


def test_a_sweep_that_a_program_holds_outlives_its_folder(out, sweep):
    returned, loaded, pickled = sweep(), gearsweep.load(out), gearsweep.load(out)
    (out / "gears.parquet").write_bytes(b"overwritten in place, as by cp")
    assert batches(sweep(dim={"batch": [8]}), "a.onnx") == [8]
    shutil.rmtree(out)
    for held in (returned, loaded, pickle.loads(pickle.dumps(pickled))):
        assert batches(held, "e.onnx") == [1, 2]


def test_what_convert_returns_has_only_its_own_model_in_a_diff_too(zoo, out, sweep):
    whole = sweep()
    own = gearsweep.convert(zoo / "c.onnx", out, verify=False, dim={"batch": [1, 2]})
    missing = gearsweep.diff(whole, own)["model"].to_pylist()
    assert missing == [name for name in NAMES if name != "c.onnx"]


def test_a_full_temporary_folder_costs_only_memory(sweep, monkeypatch):
    def refuse(*arguments):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    first = sweep()
    monkeypatch.setattr(os, "pwrite", refuse)
    monkeypatch.setattr(stores, "download", refuse)
    second = sweep()
    assert (redone(first, second), second.gears) == (set(), first.gears)


def test_damage_inside_a_table_is_named_and_then_mended(out, sweep):
    first, file = sweep(), out / "gears.parquet"
    file.write_bytes(bytes(200) + file.read_bytes()[200:])
    result = invoke("diff", out, out)
    assert (result.exit_code, f"cannot read {file}" in result.stderr) == (2, True)
    assert sweep().gears == first.gears


def test_a_store_is_checked_a_few_models_at_a_time(sweep, bucket):
    first = sweep(out=f"s3://{bucket.name}/out")
    bucket.Object("out/models/d.onnx/gear_1.onnx").delete()
    second = sweep(out=first.location)
    assert redone(first, second) == {"d.onnx"}
    assert list(by_model(second, "status")) == NAMES
