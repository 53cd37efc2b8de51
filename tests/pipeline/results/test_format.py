"""A sweep that any release wrote opens, whole, in this one.

`released/` holds tables as each release wrote them, with made-up rows that fill every column.
Add a folder when the columns grow, and never change one that is there.
"""

import json
import shutil
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import gearsweep
from gearsweep.results import tables
from gearsweep_workers.contract.errors import ErrorKind
from gearsweep_workers.contract.rows import Status, Verdict
from support.zoos import files_in, invoke, make_zoo, redone

pytestmark = pytest.mark.usefixtures("in_process")
RELEASED = sorted((Path(__file__).parent / "released").iterdir())
LEDGER = ".gearsweep/ledger.parquet"


def leaves(kind, path=""):
    """Return the type of each column and nested field, as in {".inputs[].name": string}."""
    if pa.types.is_list(kind):
        return leaves(kind.value_type, f"{path}[]")
    if pa.types.is_struct(kind):
        return {k: v for each in kind for k, v in leaves(each.type, f"{path}.{each.name}").items()}
    return {path: kind}


def rewrite(file, change=lambda table: table, **facts):
    table = pq.read_table(file)
    metadata = json.dumps(json.loads(table.schema.metadata[b"gearsweep"]) | facts)
    pq.write_table(change(table).replace_schema_metadata({"gearsweep": metadata}), file)


@pytest.fixture
def zoo(tmp_path, out):
    zoo = make_zoo(tmp_path / "zoo", "a.onnx")
    gearsweep.run(zoo, out=out, dynamic_batch_size="1,2")
    return zoo


@pytest.mark.parametrize(
    "file",
    [file for folder in RELEASED for file in sorted(folder.glob("*.parquet"))],
    ids=lambda file: f"{file.parent.name}-{file.stem}",
)
def test_no_column_is_removed_or_retyped(file, zoo, out):
    folder, name = file.parent, file.stem
    then, now = (pq.read_table(each / f"{name}.parquet") for each in (folder, out))
    assert leaves(pa.struct(then.schema)).items() <= leaves(pa.struct(now.schema)).items()
    loaded = getattr(gearsweep.load(folder), name).select(then.column_names)
    assert loaded.cast(then.schema).to_pylist() == then.to_pylist()


@pytest.mark.parametrize("folder", RELEASED, ids=lambda folder: folder.name)
def test_a_released_sweep_is_still_understood(folder, zoo, out, tmp_path):
    old = gearsweep.load(folder)
    assert (old.settings, old.versions) == ({"merge": True}, {"gearsweep": folder.name})
    for column, words in {
        "status": Status,
        "error_kind": ErrorKind,
        "verification": Verdict,
    }.items():
        assert set(old.gears[column].drop_null().to_pylist()) <= set(words)
    assert {*old.backends.schema.names} == {*gearsweep.load(out).backends.schema.names}
    assert len(gearsweep.diff(old, old)) == 0
    assert set(gearsweep.diff(old, out)["kind"].to_pylist()) == {"missing", "added"}
    copy = shutil.copytree(folder, tmp_path / "copy")
    assert invoke("report", copy, "--baseline", out).exit_code == 0


def test_columns_and_fields_that_a_sweep_lacks_are_nulls(zoo, out):
    def earlier(gears):
        ports = pa.list_(pa.struct({"name": pa.string()}))
        inputs = gears["inputs"].cast(ports)
        return gears.drop_columns(["flops", "inputs"]).append_column("inputs", inputs)

    rewrite(out / "gears.parquet", earlier)
    first = gearsweep.load(out).gears.to_pylist()[0]
    assert first["flops"] is None
    assert first["inputs"] == [{"name": "x", "dtype": None, "shape": None, "format": None}]


def test_what_a_later_release_adds_within_the_format_does_no_harm(zoo, out):
    rewrite(out / "models.parquet", lambda t: t.append_column("new", [[1]]), new_fact=1)
    assert gearsweep.load(out).models["new"].to_pylist() == [1]


def test_a_ledger_with_other_columns_still_says_which_files_are_ours(zoo, out):
    first = gearsweep.load(out)
    rewrite(out / LEDGER, lambda ledger: ledger.append_column("new", [[1]]))
    assert redone(first, gearsweep.run(zoo, out=out, dynamic_batch_size="1")) == {"a.onnx"}
    assert set(files_in(out / "models/a.onnx")) == {"gear_0.onnx", "gears.json", "weights.bin"}


@pytest.mark.parametrize("has_ledger", [True, False])
def test_a_later_format_is_named_and_left_as_it_is(zoo, out, has_ledger):
    for name in ("models.parquet", LEDGER):
        rewrite(out / name, format_version=tables.FORMAT_VERSION + 1)
    (out / "ops.parquet").unlink()
    if not has_ledger:
        shutil.rmtree(out / ".gearsweep")
    before = files_in(out)
    for command in (["diff", out, out], ["report", out], ["run", zoo, "--out", out]):
        result = invoke(*command)
        assert result.exit_code == 2
        assert f"a later gearsweep, in format {tables.FORMAT_VERSION + 1}" in result.stderr
    assert files_in(out) == before


def test_tables_of_different_sweeps_are_not_read_as_one(zoo, out, tmp_path):
    gearsweep.run(zoo, out=tmp_path / "other")
    shutil.copy(tmp_path / "other/gears.parquet", out)
    with pytest.raises(gearsweep.UsageError, match="from different sweeps"):
        gearsweep.load(out)
    gearsweep.run(zoo, out=out, dynamic_batch_size="1,2")
    assert len(gearsweep.load(out).gears) == 2
