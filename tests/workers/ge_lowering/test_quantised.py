"""Whole quantised graphs, as an exporter writes them and as GE's quantisation pass leaves them."""

import numpy as np
import pytest

from support import ge_references as ref
from support.ge_nets import Converted, Net, int8s, ints, normal

OFFSET, SCALE = -20, 16
FILTER, WEIGHTS = int8s(6, 4, 3, 3), int8s(5, 6 * 6 * 6)
BIAS, SCALES = ints(9, -300, 0, 4000, 7, 1), np.float32([1, 2, 3, 4, 5, 6]) / 2**14


def network(batch, *, is_compiled=False):
    """The image is as wide as the convolution has channels, so sizes do not tell them apart."""
    net = Net()
    recorded = {"offset_x": OFFSET} if is_compiled else {}

    def quantised(x):
        return net("AscendQuant", x, scale=float(SCALE), offset=float(OFFSET))

    def bias(values, weights):
        sums = weights.reshape(len(weights), -1).sum(1, np.int32)
        return values - OFFSET * sums if is_compiled else values

    x, w = quantised(net.data("x", (batch, 4, 6, 6), "NCHW")), net.const(FILTER, "NCHW")
    x = net("Conv2D", x, w, bias(BIAS, FILTER), strides=[1] * 4, pads=[1] * 4, **recorded)
    x = quantised(net("AscendDequant", x, ref.packed(SCALES), relu_flag=True))
    x = net("FullyConnection", x, WEIGHTS, bias(BIAS[:5], WEIGHTS), num_output=5, **recorded)
    return net.returns(net("AscendDequant", x, ref.packed(SCALES[:5])))


def expected(x):
    def levels(x):
        return np.rint(x * SCALE + OFFSET).clip(-128, 127).astype(np.int32) - OFFSET

    sums = ref.last(ref.integer_conv(levels(x), FILTER)) + BIAS
    x = ref.first(np.maximum(np.float32(sums) * SCALES, 0))
    return np.float32(levels(x).reshape(len(x), -1) @ WEIGHTS.T + BIAS[:5]) * SCALES[:5]


@pytest.mark.parametrize("is_compiled", [False, True])
def test_both_forms_equal_numpy(is_compiled, tmp_path):
    x = normal(2, 4, 6, 6, scale=4)
    result = Converted(network(2, is_compiled=is_compiled), tmp_path, emit="onnx")
    np.testing.assert_array_equal(result.run({"x": x})[0], expected(x), strict=True)


@pytest.mark.parametrize("layout", ["onnx", "nhwc", "ascend"])
@pytest.mark.parametrize("batch", [1, -1])
def test_gears_are_verified_and_merged(batch, layout, tmp_path):
    flags = {"input_shape": "x:-1,4,6,6", "dynamic_batch_size": "1,3", "merge": True}
    result = Converted(network(batch), tmp_path, **flags, layout=layout)
    assert [*result.verdicts, result.model.merged_verification] == ["passed"] * 3
    x = normal(3, 4, 6, 6, scale=4)
    again = Converted(result.folder / result.gears[1].path, tmp_path, emit="onnx")
    np.testing.assert_array_equal(again.run({"x": x})[0], expected(x))


def refusal(net, value, tmp_path):
    row = Converted(net.returns(value), tmp_path, emit="onnx").model
    assert row.error_kind == "unsupported"
    return row.error


@pytest.mark.parametrize("is_direct", [True, False])
def test_an_offset_that_may_or_may_not_be_in_the_bias_is_refused(is_direct, tmp_path):
    net = Net()
    x = net("AscendQuant", net.data("x", (2, 4)), scale=1.0, offset=3.0)
    if is_direct:
        y = net("MatMulV2", x, int8s(4, 4))
    else:
        y = net("FullyConnection", net("Reshape", x, ints(1, 8)), int8s(4, 8), num_output=4)
    assert "offset 3.0" in refusal(net, y, tmp_path)


@pytest.mark.parametrize(
    ("scales", "reason"),
    [(ref.packed([1, 2, 3]), "which axis"), (ref.packed([1]) | np.uint64(2 << 32), "a shift")],
)
def test_scales_with_two_readings_are_refused(scales, reason, tmp_path):
    net = Net()
    x = net.data("x", (2, 3, 4, 3), "NCHW", "int32")
    assert reason in refusal(net, net("AscendDequant", x, scales), tmp_path)


@pytest.mark.parametrize(
    ("bias", "stored"), [(normal(4), None), ("", ([(2, 4), (4, 4)], [(2, 4)]))]
)
def test_a_product_with_a_fused_dequantisation_is_refused(bias, stored, tmp_path):
    net = Net()
    y = net("MatMulV2", net.data("x", (2, 4), dtype="int8"), int8s(4, 4), bias, stored=stored)
    assert "not int32" in refusal(net, y, tmp_path)
