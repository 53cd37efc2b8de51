import numpy as np
import pytest

from support.ge_building import SAMPLES
from support.ge_nets import Converted, Net, ints, normal

FILTER = normal(4, 4, 3, 3)


def segmenter(height, width):
    net, h, w = Net(), height // 2, width // 2
    x = net.data("x", [1, 4, height, width], "NCHW")
    window = {"strides": [1, 1, 2, 2], "pads": [1] * 4}
    small = net("Conv2D", x, net.const(FILTER, "NCHW"), layout="NCHW", **window)
    tokens = net("Add", net("Reshape", small, ints(1, 4, h * w)), np.arange(h * w, dtype="f"))
    mean = net("RealDiv", net("ReduceSum", tokens, ints(2), keep_dims=True), np.float32(h * w))
    back = net("Reshape", net("Sub", tokens, mean), ints(1, 4, h, w))
    large = net("ResizeBilinearV2", back, ints(height, width), layout="NCHW")
    return net.returns(net("Add", large, x))


@pytest.mark.parametrize("shape", [[1, 4, 24, 24], [2, 4, 8, 20]])
def test_a_ge_gear_is_the_graph_that_was_built_at_its_size(shape, tmp_path):
    assert "= 64" in Converted(segmenter(16, 16), tmp_path, gears=[{"x": shape}]).model.error
    result = Converted(segmenter(16, 16), tmp_path, gears=[{"x": shape}], change_fixed_dims=True)
    assert result.verdicts == ["inconclusive"]
    written = Converted(result.folder / result.gears[0].path, tmp_path, emit="onnx", verify=False)
    truth, x = Converted(segmenter(*shape[2:]), tmp_path, emit="onnx", verify=False), normal(*shape)
    want = np.concatenate([truth.run({"x": sample[None]})[0] for sample in x])
    np.testing.assert_allclose(written.run({"x": x})[0], want, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("count", [lambda n: n, lambda _: 16])
def test_a_golden_result_settles_a_ge_graphs_doubt(count, tmp_path):
    net, x = Net(), normal(1, 12)
    total = net("ReduceSum", net.data("x", [1, 16]), ints(1), keep_dims=True)
    net.returns(net("RealDiv", total, np.float32(16)))
    [output] = Converted(net, tmp_path, input_shape="x:1,16").gears[0].outputs
    np.savez(tmp_path / "0.npz", x=x, **{output.name: x.sum(1, keepdims=True) / count(12)})
    gear = Converted(net, tmp_path, input_shape="x:1,20", data=str(tmp_path / "0.npz"))
    written = Converted(gear.folder / gear.gears[0].path, tmp_path, emit="onnx", verify=False)
    assert written.run({"x": np.ones((1, 20), "f")})[0] == 20 / count(20)


def test_a_change_that_has_no_ge_form_is_refused(tmp_path):
    net = Net()
    net.returns(net("Slice", net.data("x", [1, 16]), ints(0, 15), ints(1, 1)))
    error = Converted(net, tmp_path, input_shape="x:1,20", change_fixed_dims=True).model.error
    assert "Slice" in error
    assert "no GE form" in error


@pytest.mark.skipif(not SAMPLES.is_dir(), reason="needs the shared GE samples")
def test_a_real_dump_takes_image_sizes_with_no_further_setting(tmp_path):
    [path] = SAMPLES.glob("hpa_ge_proto_00007*")
    flags = {"input_shape": "data:1,3,-1,-1", "dynamic_image_size": "32,32;64,48"}
    assert Converted(path, tmp_path, **flags).verdicts == ["passed", "passed"]
