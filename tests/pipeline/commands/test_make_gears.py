from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import psutil
import pytest

import gearsweep
from gearsweep.commands import in_memory
from support.graphs import noise, parse, run
from support.zoos import make_zoo, model_bytes, write, write_with_external_data

DECLARED = "g (float[4] x) => (float[4] y) { y = mine.Unknown(x) }"


@pytest.fixture(autouse=True)
def no_process_outlives_a_test():
    yield
    in_memory.end_idle_workers()


@pytest.fixture
def model():
    return onnx.load_from_string(model_bytes())


def assert_are_gears(gears, model, batches):
    for gear, batch in zip(gears, batches, strict=True):
        assert gear.graph.input[0].type.tensor_type.shape.dim[0].dim_value == batch
        feeds = noise({"x": (batch, 64)})
        np.testing.assert_array_equal(run(gear, feeds)["y"], run(model, feeds)["y"])


def test_gears_hold_their_weights_and_later_calls_start_no_process(model, tmp_path):
    assert_are_gears(gearsweep.make_gears(model, dynamic_batch_size=[1, 4]), model, [1, 4])
    assert model.SerializeToString() == model_bytes()
    workers = set(psutil.Process().children())
    write(tmp_path / "weights.data", write_with_external_data(tmp_path / "a.onnx"))
    assert_are_gears(gearsweep.make_gears(tmp_path / "a.onnx", dim={"batch": 2}), model, [2])
    assert set(psutil.Process().children()) == workers != set()


def test_threads_may_call_at_once(model):
    with ThreadPoolExecutor(2) as pool:
        made = pool.map(lambda n: gearsweep.make_gears(model, dim={"batch": n}), range(1, 7))
    assert_are_gears([gear for [gear] in made], model, range(1, 7))


def test_a_gear_that_fails_or_is_not_verified_raises():
    model = parse("g (float[n] x) => (float[?, 2] y) <int64[2] s = {-1, 2}> { y = Reshape(x, s) }")
    with pytest.raises(gearsweep.ModelError, match=r"gear 1: .*Reshape") as raised:
        gearsweep.make_gears(model, dim={"n": [4, 3]})
    assert raised.value.kind == "invalid_gear"
    header = '<ir_version: 10, opset_import: ["": 18, "mine": 1]>'
    custom = parse(header + "g (float[n] x) => (float[n] y) { y = mine.Unknown(x) }")
    with pytest.raises(gearsweep.ModelError, match="`passed` is required"):
        gearsweep.make_gears(custom, dim={"n": 4})
    with pytest.raises(gearsweep.ModelError, match="`passed` is required"):
        gearsweep.make_gears(parse(header + DECLARED), require="static")
    assert len(gearsweep.make_gears(custom, dim={"n": 4}, verify=False)) == 1
    with pytest.raises(gearsweep.ModelError):
        gearsweep.make_gears(onnx.ModelProto())


def test_bad_usage_is_refused(model, tmp_path):
    write_with_external_data(tmp_path / "a.onnx")
    for source, options, message in [
        (model, {"dim": {"bacth": 2}}, "no input has a dim named 'bacth'"),
        (model, {"merge": True}, "call convert"),
        (onnx.load(tmp_path / "a.onnx", load_external_data=False), {}, "without its weights"),
        (make_zoo(tmp_path / "zoo", "a.onnx", "b.onnx"), {}, "several models"),
        (model.graph, {}, "not a GraphProto"),
    ]:
        with pytest.raises(gearsweep.UsageError, match=message):
            gearsweep.make_gears(source, **options)


def test_the_functions_that_take_paths_point_to_it(model, out):
    for call in (gearsweep.run, gearsweep.convert, gearsweep.reduce):
        with pytest.raises(gearsweep.UsageError, match=r"not a ModelProto.*make_gears"):
            call(model, out=out)
    with pytest.raises(gearsweep.UsageError, match="make_gears"):
        gearsweep.inspect(model)
    assert not out.exists()
