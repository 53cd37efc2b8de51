import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from gearsweep import UsageError
from gearsweep.planning.manifests import read_manifest
from gearsweep.planning.traffic import read_traffic
from support.zoos import write

PASTED = [
    "```csv\n{0},{1}\n{2},{3}\n```\n",
    "Here it is:\r\n\r\n~~~~\r\n{0};{1}\r\n{2};{3}\r\n~~~~\r\n\r\n",
    "```,\n{0},{1}\n{2},{3}\n```,\n",
    "| {0} | {1} |\n| :--- | ---: |\n| {2} | {3} |\n",
    "```\n{0} | {1}\n---|---\n{2} | {3}\n```",
]


@pytest.mark.parametrize("form", PASTED)
def test_markdown_around_a_table_is_no_row(form, tmp_path):
    manifest = write(tmp_path / "list.csv", form.format("path", "opset", "a.onnx", 17))
    assert list(read_manifest(str(manifest))) == [("a.onnx", {"opset": 17})]
    traffic = read_traffic(str(write(tmp_path / "t.csv", form.format("batch", "count", 4, 9))))
    assert (traffic.columns, memoryview(traffic.numbers()).cast("d").tolist()) == (
        ["batch"],
        [4, 9],
    )


def test_text_after_the_fence_is_neither_read_nor_dropped(tmp_path):
    manifest = write(tmp_path / "list.csv", "```\npath\na.onnx\n```\nb.onnx\n")
    with pytest.raises(UsageError, match="row 5 follows the fence in row 4"):
        list(read_manifest(str(manifest)))


def test_a_fence_inside_a_cell_is_text(tmp_path):
    manifest = write(tmp_path / "list.csv", 'path,keep_dtype\na.onnx,"x\n```\ny"\nb.onnx,\n')
    assert [path for path, _ in read_manifest(str(manifest))] == ["a.onnx", "b.onnx"]


def test_whole_numbers_that_pandas_made_floats_are_read(tmp_path):
    columns = {"path": ["a", "b"], "opset": [17.0, None], "dynamic_batch_size": [8.0, None]}
    pq.write_table(pa.table(columns), tmp_path / "list.parquet")
    write(tmp_path / "list.csv", "path,opset,dynamic_batch_size\na,17.0,8.0\nb,,\n")
    for name in ("list.csv", "list.parquet"):
        rows = dict(read_manifest(str(tmp_path / name)))
        assert rows == {"a": {"opset": 17, "dynamic_batch_size": "8"}, "b": {}}
