"""GE files on their way through the stages."""

import pytest

from gearsweep_workers.contract.options import ModelOptions
from gearsweep_workers.ge import ir_pb2 as ir
from support.ge_building import data, graph, model, om, op, port, sink
from support.graphs import convert_model
from workers.ge.test_files import CONTAINERS, STATIC, multi_batch

GEARS = multi_batch({"_mbatch_origin_input_dims": [-1, 4]})


def converted(content, folder, **options):
    (path := folder / "m.om").write_bytes(content)
    (out := folder / "out").mkdir()
    return convert_model(path, out, ModelOptions(**options))


@pytest.mark.parametrize("kind", CONTAINERS)
def test_every_container_gives_its_rows(kind, tmp_path):
    result = converted(CONTAINERS[kind], tmp_path)
    assert (result.model.error, len(result.gears)) == (None, 2 if kind == "bundle" else 1)
    assert (tmp_path / "out" / result.gears[0].path).read_bytes() == CONTAINERS[kind]
    assert "decompress" in [stage.stage for stage in result.stages]


def test_conversions_and_casts_are_measured_as_they_are_stored(tmp_path):
    tiled = port((1, 1, 2, 2, 16), "NC1HWC0", ir.DT_FLOAT16, {"origin_shape": [1, 3, 2, 2]})
    ops = op("cast", "Cast", ["x:0"]), op("trans", "TransData", ["cast:0"], outs=[tiled])
    root = graph("g", data("x"), *ops, sink("trans:0"))
    compiled = model(root, attrs={"attr_model_out_nodes_name": ["/conv/Conv:0:logits:0"]})
    (gear,) = converted(om([(0, compiled), (2, b"tasks")]), tmp_path).gears
    assert (gear.conversions, gear.conversion_bytes, gear.casts, gear.cast_bytes) == (1, 128, 1, 16)
    (output,) = gear.outputs
    assert (output.name, output.shape, output.format) == ("logits:0", [1, 3, 2, 2], "NC1HWC0")


@pytest.mark.parametrize(
    ("options", "batches"),
    [
        ({}, [1, 3]),
        ({"dynamic_batch_size": "3,1"}, [3, 1]),
        ({"input_shape": "x:-1,4", "dynamic_dims": "1;3"}, [1, 3]),
        ({"input_shape": "x:3,4"}, [3]),
    ],
)
def test_the_compiled_gears_can_be_asked_for(options, batches, tmp_path):
    result = converted(GEARS, tmp_path, **options)
    assert result.model.error is None
    assert [gear.outputs[0].shape for gear in result.gears] == [[batch, 4] for batch in batches]


@pytest.mark.parametrize(
    ("content", "options"),
    [
        (GEARS, {"dynamic_batch_size": "1,2"}),
        (STATIC, {"dynamic_batch_size": "1,2"}),
        (STATIC, {"dynamic_image_size": "8,8;16,16"}),
        (STATIC, {"layout": "ascend"}),
        (STATIC, {"emit": "onnx"}),
    ],
    ids=lambda value: next(iter(value)) if isinstance(value, dict) else "",
)
def test_anything_else_needs_the_source_model(content, options, tmp_path):
    row = converted(content, tmp_path, **options).model
    assert row.error_kind == "unsupported"
    assert "start from the source model" in row.error
