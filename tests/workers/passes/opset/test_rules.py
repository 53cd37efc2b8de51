"""Changes that ONNX's own cases do not reach, each run before and after on the same inputs."""

import random

import ml_dtypes
import numpy as np
import onnx
import pytest

from support.graphs import LONG, convert, noise, parse, run

SHAPE = (2, 4, 3, 5)
CONSTANTS = {
    "none": np.zeros(0, np.int64),
    "no_floats": np.zeros(0, np.float32),
    "one": np.array([1]),
    "two": np.array(2),
    "zero_rows": np.array([0, 7]),
    "up": np.array([1, 1, 2, 1.7], np.float32),
    "up_and_down": np.array([1, 1, 2.4, 0.7], np.float32),
    "sizes": np.array([7, 2]),
    "pads": np.array([4, 1, 2, 0]),
    "last": np.array([-1]),
    "last_two": np.array([-1, 2]),
    "boxes": np.array([[0, 0, 2.5, 2], [1, 0.5, 1.2, 0.9]], np.float32),
    "images": np.array([0, 1]),
    "per_group": np.array([0.5, 2], np.float32),
    "per_channel": np.array([0.01, 0.02, 0.03, 0.04], np.float32),
    "zeros": np.array([1, -2, 3, 0], np.int8),
    "per_column": np.linspace(1, 2, 5, dtype=np.float32),
    "nibbles": (np.arange(15).reshape(3, 5) - 8).astype(ml_dtypes.int4),
    "per_block": np.linspace(1, 2, 9, dtype=np.float32).reshape(3, 3),
    "grid": np.random.default_rng(0).uniform(-1.4, 1.4, (2, 6, 7, 2)).astype(np.float32),
    "places": np.zeros((2, 1, 3, 5), np.int64),
}
INTEGERS = "s = Mul(x, per_column)  i = Cast<to = 7>(s)"
EMPTY = "e = Slice(x, one, one)"
TF_RESIZE = 'coordinate_transformation_mode = "tf_half_pixel_for_nn", nearest_mode = "floor"'

# From an opset, to an opset, and nodes that make y of x.
RIGHT = [
    (11, 13, "y = Softmax(x)"),
    (11, 13, "y = LogSoftmax<axis = -2>(x)"),
    (11, 13, "y = Hardmax<axis = 0>(x)"),
    (13, 11, "y = Softmax(x)"),
    (13, 11, "y = Softmax<axis = 1>(x)"),
    (7, 11, "y = Upsample<scales = [1.0, 1.0, 2.0, 1.7]>(x)"),
    (9, 19, 'y = Upsample<mode = "linear">(x, up)'),
    (10, 11, "y = Resize(x, up_and_down)"),
    (10, 13, 'y = Resize<mode = "linear">(x, up_and_down)'),
    (11, 13, f"y = Resize<{TF_RESIZE}>(x, no_floats, up_and_down)"),
    (18, 11, 'y = Resize<axes = [-1, 2], mode = "linear">(x, , , sizes)'),
    (18, 17, 'y = Resize<antialias = 1, mode = "linear">(x, , up)'),
    (10, 16, "y = RoiAlign<output_height = 2, output_width = 2>(x, boxes, images)"),
    (16, 20, 'y = GridSample<mode = "bicubic">(x, grid)'),
    (20, 16, "y = GridSample(x, grid)"),
    (16, 11, "y = GridSample(x, grid)"),
    (20, 15, 'y = GridSample<align_corners = 1, padding_mode = "border">(x, grid)'),
    (20, 13, 'y = GridSample<mode = "nearest">(x, grid)'),
    (14, 13, f"{EMPTY}  y = Reshape<allowzero = 1>(e, zero_rows)"),
    (18, 11, "y = ReduceSumSquare<noop_with_empty_axes = 1>(x, none)"),
    (18, 11, "y = ReduceMean<keepdims = 0>(x, none)"),
    (11, 18, "y = ReduceMax<axes = [-1, 1]>(x)"),
    (20, 18, "b = Less(x, per_column)  y = ReduceMin(b, one)"),
    (14, 11, f"{INTEGERS}  p = Pow(i, two)  y = Min(p, i, two)"),
    (14, 11, "i = Cast<to = 6>(x)  y = Relu(i)"),
    (13, 11, f"{INTEGERS}  y = Clip(i, , two)"),
    (14, 13, "i = Cast<to = 3>(x)  y = Mul(i, i)"),
    (14, 11, "b = Less(x, per_column)  y = Trilu<upper = 0>(b)"),
    (19, 11, 'y = Pad<mode = "wrap">(x, pads, , last_two)'),
    (18, 13, "a, y = Split<axis = -1, num_outputs = 2>(x)"),
    (13, 18, "a, y = Split<axis = 1>(x)"),
    (17, 20, "u = Unsqueeze(x, last)  y = DFT(u)"),
    (20, 17, "u = Unsqueeze(x, last)  y = DFT(u)"),
    (18, 21, "y = GroupNormalization<num_groups = 2>(x, per_group, per_group)"),
    (21, 18, "y = GroupNormalization<num_groups = 2>(x, per_channel, per_channel)"),
    (13, 11, "y = QuantizeLinear(x, per_channel, zeros)"),
    (13, 11, "i = Cast<to = 3>(x)  y = DequantizeLinear(i, per_channel, zeros)"),
    (21, 17, "w = DequantizeLinear<block_size = 2>(nibbles, per_block)  y = Mul(x, w)"),
    (21, 13, "w = DequantizeLinear(nibbles, per_column)  y = Mul(x, w)"),
    (9, 11, "y = Clip<max = 0.5>(x)"),
    (9, 18, "y = Pad<pads = [0, 0, 1, 0, 0, 1, 0, 2], value = 3.0>(x)"),
    (9, 11, "y = Slice<starts = [1], ends = [3], axes = [3]>(x)"),
    (9, 11, "v, y = TopK<k = 2>(x)"),
    (9, 11, "m = ReduceMin<axes = [1]>(x)  y = Scatter<axis = 1>(x, places, m)"),
    (7, 13, "n = Neg(x)  y, mask = Dropout<ratio = 0.3>(n)"),
    (7, 11, "y = ImageScaler<scale = 2.0, bias = [1.0, 2.0, 3.0, 4.0]>(x)"),
    (7, 11, "s = Scale<scale = 3.0>(x)  y = Affine<alpha = 2.0, beta = 1.0>(s)"),
    (7, 11, "y = ScaledTanh<alpha = 2.0, beta = 0.5>(x)"),
    (7, 11, "y = ParametricSoftplus<alpha = 2.0, beta = 0.5>(x)"),
    (7, 11, "y = Crop<border = [1, 0, 2, 1]>(x)"),
    (7, 11, "y = Crop<border = [1, 0, 0, 0], scale = [2, 3]>(x)"),
    (14, 17, "y = LayerNormalization(x, per_column)"),
    (24, 28, "y = Swish(x)"),
]
REFUSED = [
    (16, 15, "y = RoiAlign(x, boxes, images)", "`half_pixel` came in opset 16"),
    (18, 17, 'y = Resize<antialias = 1, mode = "linear">(x, , up_and_down)', "`antialias`"),
    (18, 17, f"{INTEGERS}  y = BitwiseNot(i)", "BitwiseNot came in opset 18"),
    (13, 12, "y = Cast<to = 16>(x)", "bfloat16"),
    (13, 11, "y = Unsqueeze(x, fed)", "'axes' is known only at run time"),
    (18, 22, "y = RandomNormalLike(x)", "ONNX Runtime has no such RandomNormalLike"),
    (18, 20, "y = Gelu(x)", "it is not standard"),
    (6, 11, "y = Add<broadcast = 1>(x, per_column)", "opsets 7 to"),
]


def model_of(opset, lines):
    fed = ", int64[1] fed" * ("fed" in lines)
    constants = {name: value for name, value in CONSTANTS.items() if name in lines}
    return parse(f"g (float{list(SHAPE)} x{fed}) => (y) {{ {lines} }}", opset, **constants)


def assert_same(model, opset, feeds, tmp_path):
    converted = convert(model, tmp_path, opset=opset, verify=False)
    onnx.checker.check_model(converted.path(), full_check=True)
    assert [each.version for each in converted.proto().opset_import] == [opset]
    got, want = run(converted.path(), feeds)["y"], run(model, feeds)["y"]
    np.testing.assert_allclose(got, want, rtol=1e-4, atol=1e-5, strict=True)
    assert converted.output_shapes() == {"y": list(want.shape)}
    assert not converted.ops().keys() & {"Shape", "Size"}


@pytest.mark.parametrize(("own", "opset", "lines"), RIGHT)
def test_the_meaning_stays(own, opset, lines, tmp_path):
    assert_same(model_of(own, lines), opset, noise({"x": SHAPE}), tmp_path)


@pytest.mark.parametrize(("own", "opset", "lines", "reason"), REFUSED)
def test_what_cannot_be_said_is_refused_by_name(own, opset, lines, reason, tmp_path):
    (gear,) = convert(model_of(own, lines), tmp_path, opset=opset).gears
    assert (gear.error_kind, gear.error_stage, gear.path) == ("unsupported", "opset", None)
    assert f"'y' cannot be written in opset {opset}" in gear.error
    assert reason in gear.error


def test_layer_normalization_keeps_its_digits_far_from_zero(tmp_path):
    model = model_of(17, "y = LayerNormalization(x, per_column)")
    x = noise({"x": SHAPE})["x"] + 3000
    centred = x - x.mean(-1, np.float64, keepdims=True)
    want = centred / np.sqrt(centred.var(-1, keepdims=True) + 1e-5) * CONSTANTS["per_column"]
    got = run(convert(model, tmp_path, opset=13, verify=False).path(), {"x": x})["y"]
    np.testing.assert_allclose(got, want, atol=5e-3)


def test_a_zero_that_is_only_known_at_run_time_stays_a_zero(tmp_path):
    text = "g (float[N,M] x, int64[2] to) => (float[A,B] y) { y = Reshape<allowzero = 1>(x, to) }"
    path = convert(parse(text), tmp_path, opset=13, verify=False).path()
    for shape, to in [((3, 0), (0, 5)), ((3, 4), (2, 6))]:
        assert run(path, noise({"x": shape}) | {"to": np.array(to)})["y"].shape == to


@pytest.mark.parametrize("seed", range(500 if LONG else 40))
def test_a_random_einsum_becomes_products(seed, tmp_path):
    draw = random.Random(seed)
    sizes = {letter: draw.randint(1, 4) for letter in "abcde"}
    terms = ["".join(draw.sample("abcde", draw.randint(1, 4))) for _ in range(draw.randint(1, 3))]
    used = sorted(set("".join(terms)))
    result = "".join(draw.sample(used, draw.randint(0, len(used))))
    equation = ",".join(terms) + f"->{result}" * (seed % 4 > 0)
    shapes = {f"x{at}": [sizes[letter] for letter in term] for at, term in enumerate(terms)}
    inputs = ", ".join(f"float{shape} {name}" for name, shape in shapes.items())
    text = f'g ({inputs}) => (y) {{ y = Einsum<equation = "{equation}">({", ".join(shapes)}) }}'
    assert_same(parse(text, 12), 11, noise(shapes), tmp_path)


@pytest.mark.parametrize("masked", [-np.inf, np.finfo(np.float32).min])
@pytest.mark.parametrize(
    ("own", "opset", "more"), [(23, 11, ""), (24, 17, ""), (24, 23, ", , , n")]
)
def test_a_wholly_masked_row_of_attention_stays_zero(own, opset, more, masked, tmp_path):
    text = f"""g (float[1,1,3,4] x, float[3,3] mask) => (float[1,1,3,4] y)
        {{ y = Attention(x, x, x, mask{more}) }}"""
    model = parse(text, own, n=np.array([3]))
    mask = np.where([[0, 1, 1], [0, 0, 0], [1, 0, 1]], 0, masked).astype(np.float32)
    feeds = noise({"x": (1, 1, 3, 4)}) | {"mask": mask}
    got = run(convert(model, tmp_path, opset=opset).assert_passed().path(), feeds)["y"]
    np.testing.assert_allclose(got, run(model, feeds)["y"], atol=1e-5)
    assert not got[0, 0, 1].any()


@pytest.mark.parametrize("mode", ["bilinear", "nearest"])
@pytest.mark.parametrize("rest", ['padding_mode = "border"', "align_corners = 1"])
def test_a_grid_may_hold_what_is_no_place(mode, rest, tmp_path):
    text = f"""g (float[1,2,3,4] x, float[1,1,36,2] grid) => (float[1,2,1,36] y)
        {{ y = GridSample<mode = "{mode}", {rest}>(x, grid) }}"""
    places = np.float32([np.inf, -np.inf, np.nan, 1e30, 40, 0.2])
    grid = np.stack(np.meshgrid(places, places), -1).reshape(1, 1, 36, 2)
    model, feeds = parse(text, 16), noise({"x": (1, 2, 3, 4)}) | {"grid": grid}
    got = run(convert(model, tmp_path, opset=11).assert_passed().path(), feeds)["y"]
    np.testing.assert_allclose(got, run(model, feeds)["y"], atol=1e-4)
