"""Awkward nodes become ones that ONNX Runtime, the checker and OpenVINO all read alike."""

import itertools
import random

import numpy as np
import onnx
import pytest

from gearsweep_workers.runtimes.ort import CannotRun
from support.graphs import LONG, convert, noise, parse, run
from support.openvino_runs import compiled


def image_graph(node, opset=18, **weights):
    return parse(f"g (float[1,2,H,W] x) => (float[1,2,?,?] y) {{ y = {node} }}", opset, **weights)


def assert_plain(model, height, width, tmp_path, *, in_openvino=True):
    feeds = noise({"x": (1, 2, height, width)})
    want = run(model, feeds)["y"]
    converted = convert(model, tmp_path, {"x": [1, 2, height, width]}, verify=False)
    case = f"{height}x{width} {onnx.printer.to_text(model.graph.node[0])}"
    assert converted.output_shapes() == {"y": list(want.shape)}, case
    onnx.checker.check_model(converted.path(), full_check=True)
    results = [run(converted.path(), feeds)["y"]]
    results += [compiled(converted.path())(feeds)[0]] if in_openvino else []
    for got in results:
        np.testing.assert_allclose(got, want, atol=1e-5, err_msg=case, strict=True)
    return converted


POOLS = ["MaxPool<", "AveragePool<", "AveragePool<count_include_pad = 1,", "LpPool<"]


@pytest.mark.parametrize("op", POOLS[:3])
@pytest.mark.parametrize(
    ("window", "height", "width"),
    [
        ("kernel_shape = [3, 3], strides = [2, 2]", 2, 2),
        ("kernel_shape = [5, 3], strides = [3, 2], pads = [1, 0, 0, 0]", 2, 6),
        ("kernel_shape = [2, 3], strides = [2, 2], pads = [1, 1, 1, 1]", 5, 6),
        ("kernel_shape = [1, 3], strides = [3, 2]", 6, 6),
        ("kernel_shape = [3, 3], strides = [2, 2], pads = [1, 1, 1, 1]", 6, 6),
    ],
)
def test_a_ceil_mode_window_may_exceed_the_data_or_start_past_it(
    op, window, height, width, tmp_path
):
    assert_plain(image_graph(f"{op} {window}, ceil_mode = 1>(x)"), height, width, tmp_path)


@pytest.mark.parametrize("op", POOLS)
def test_random_ceil_mode_pools_keep_their_meaning(op, tmp_path):
    draw, compared = random.Random(op), 0
    for _ in range(600 if LONG else 60):
        kernel, strides = ([draw.randint(1, 4) for _ in "hw"] for _ in range(2))
        gaps = [draw.choice([1, 1, 2]) for _ in "hw"]
        pads = [draw.randrange(size) for size in kernel * 2]
        window = f"kernel_shape = {kernel}, {strides = }, dilations = {gaps}, {pads = }"
        model = image_graph(f"{op} {window}, ceil_mode = 1>(x)", 19)
        sizes = draw.randint(2, 7), draw.randint(2, 7)
        try:
            if not run(model, noise({"x": (1, 2, *sizes)}))["y"].size:
                continue
        except CannotRun:
            continue
        assert_plain(model, *sizes, tmp_path, in_openvino=False)
        compared += 1
    assert compared >= 40


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
@pytest.mark.parametrize(("opset", "width"), [(11, 10), (13, 11), (18, 20)])
def test_a_resize_by_an_inexact_scale_states_its_sizes(mode, opset, width, tmp_path):
    scales, region = np.float32([1, 1, 0.7, 0.7]), np.float32([])
    model = image_graph(f'Resize<mode = "{mode}">(x, r, s)', opset, s=scales, r=region)
    assert assert_plain(model, 10, width, tmp_path).ops()["Resize"] == 1 + width % 10
    assert len(assert_plain(model, 9, 11, tmp_path).proto().graph.node[0].input) == 3


@pytest.mark.parametrize("mode", ["SAME_UPPER", "SAME_LOWER"])
def test_a_same_conv_transpose_with_output_padding_states_its_pads(mode, tmp_path):
    for width, stride, gap in itertools.product((1, 2, 3), (2, 3), (1, 2)):
        node = f"""ConvTranspose<auto_pad = "{mode}", output_padding = [1, 0],
            strides = [{stride}, 2], dilations = [{gap}, 1]>(x, w)"""
        assert_plain(image_graph(node, w=(2, 2, width, 3)), 4, 5, tmp_path, in_openvino=gap == 1)


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
def test_a_backward_slice_to_the_largest_integer_ends_at_the_start(dtype, tmp_path):
    bounds = {"s": [-2, 1], "e": [np.iinfo(dtype).max] * 2, "a": [2, 3], "k": [-1, 2]}
    arrays = {name: np.array(values, dtype) for name, values in bounds.items()}
    assert_plain(image_graph("Slice(x, s, e, a, k)", **arrays), 5, 6, tmp_path)


@pytest.mark.parametrize("length", [8, 160])  # The larger bias is not folded.
@pytest.mark.parametrize(
    "mask",
    ["off = Sub(one, keep)  low = Mul(off, least)", "off = Sub(keep, one)  low = Mul(most, off)"],
)
def test_a_bias_that_is_added_to_a_mask_is_not_rounded_away(mask, length, tmp_path):
    model = parse(
        f"""g (float[L,L] x, int64[1,L] mask) => (float[L,L] y)
        <float one = {{1}}, float least = {{-3.4e38}}, float most = {{1e9}}> {{
        keep = Cast<to = 1>(mask)  {mask}  bias = Mul(rows, columns)
        both = Add(bias, low)  scores = Add(x, both)  y = Softmax(scores) }}""",
        rows=(length, 1),
        columns=(1, length),
    )
    feeds = noise({"x": (length, length)}) | {"mask": np.int64([np.arange(length) < 5])}
    path = convert(model, tmp_path, {"L": length}).assert_passed().path()
    np.testing.assert_allclose(compiled(path)(feeds)[0], run(model, feeds)["y"], atol=1e-5)


def test_a_mask_with_no_bias_is_left_alone(tmp_path):
    model = parse("""g (float[L] x, float[L] keep) => (float[L] y)
        <float one = {1}, float k = {-1e9}> {
        off = Sub(one, keep)  low = Mul(off, k)  y = Add(x, low) }""")
    assert set(convert(model, tmp_path, {"L": 4}, verify=False).ops()) == {"Sub", "Mul", "Add"}


@pytest.mark.parametrize("policy", ["not_larger", "not_smaller", "stretch"])
@pytest.mark.parametrize("axes", ["-2, -1", "2, -1", "-1, 1", "2, 3"])
def test_a_resize_of_negative_axes_gives_what_its_source_does(axes, policy, tmp_path):
    text = f"""g (float[1,2,4,6] x) => (float[?,?,?,?] y)
        {{ y = Resize<axes = [{axes}], keep_aspect_ratio_policy = "{policy}">(x, , , sizes) }}"""
    model, feeds = parse(text, sizes=np.array([3, 5])), noise({"x": (1, 2, 4, 6)})
    converted = convert(model, tmp_path).assert_passed()
    want = run(model, feeds)["y"]
    np.testing.assert_array_equal(run(converted.path(), feeds)["y"], want, strict=True)
    assert converted.output_shapes() == {"y": list(want.shape)}
    assert bool(converted.gears[0].notes) == ("-" in axes and policy != "stretch")
