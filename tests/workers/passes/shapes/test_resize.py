"""Gears of fixed-size models, held to the same networks built at the gears' sizes."""

import numpy as np
import pytest

from gearsweep_workers.files.side_files import SideFiles
from gearsweep_workers.passes.shapes.resize.readings import Readings
from gearsweep_workers.passes.shapes.resize.transform import resize
from gearsweep_workers.sources.onnx import OnnxSource
from gearsweep_workers.specialise.specialiser import Memo, Specialiser
from support.graphs import LONG, convert, noise, parse, run
from support.sized_graphs import Sized, random_network

SEEDS = range(1100 if LONG else 66)
SIZES = [(24, 24), (8, 32), (32, 16), (16, 24)]


def assert_gives(converted, truth, shape):
    """Hold a gear to a model that was built for its sizes, one sample at a time."""
    x = noise({"x": shape})["x"]
    want = np.concatenate([run(truth, {"x": sample[None]})["y"] for sample in x])
    assert converted.output_shapes()["y"] == list(want.shape)
    np.testing.assert_allclose(run(converted.path(), {"x": x})["y"], want, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("seed", SEEDS)
def test_gear_of_a_random_network_is_that_network_at_its_size(seed, tmp_path):
    size = [*SIZES, (19, 21)][seed % 5]
    shape = [1 + seed % 2, 4, *size]
    converted = convert(random_network(seed, 16, 16), tmp_path, {"x": shape}, verify=False)
    assert_gives(converted, random_network(seed, *size), shape)


def test_gear_of_a_network_with_a_hidden_size_is_right_or_refused(tmp_path):
    right = 0
    for seed in SEEDS:
        print(f"{seed=}")
        size, source = SIZES[seed % 4], random_network(seed, 20, 20, doubtful=True)
        converted = convert(source, tmp_path, {"x": [1, 4, *size]}, verify=False)
        if converted.row.status == "ok":
            assert_gives(converted, random_network(seed, *size, doubtful=True), [1, 4, *size])
            right += 1
        else:
            assert converted.row.error_kind in ("unsupported", "invalid_gear")
            assert "'v" in converted.row.error
    assert right >= 9


@pytest.mark.parametrize("seed", range(22))
def test_at_its_own_size_the_source_comes_back(seed, tmp_path):
    path = tmp_path / "source.onnx"
    path.write_bytes(random_network(seed, 16, 16, doubtful=True).SerializeToString())
    source, shapes = OnnxSource(path, SideFiles(tmp_path)).model, {"x": (1, 4, 16, 16)}
    old = Specialiser(source, Memo.of(source))
    old.specialise(shapes)
    assert resize(old, shapes, Readings({})).model.graph.nodes == source.graph.nodes


def sequence(body, length, rank=3, **constants):
    """A model of [1,length,8], where each constant is a function of the length."""
    arrays = {name: np.asarray(of(length)) for name, of in constants.items()}
    arrays = {k: v.astype(np.float32) if v.dtype.kind == "f" else v for k, v in arrays.items()}
    dims = ",".join("?" * rank)
    return parse(f"g (float[1,{length},8] x) => (float[{dims}] y) {{ {body} }}", **arrays)


TABLE = np.random.default_rng(0).standard_normal((32, 8))
SCORES = "t = Transpose<perm = [0,2,1]>(x) s = MatMul(x, t)"
ONE = {"one": lambda _: [1]}
REWRITTEN = {
    "last step": ("y = Gather<axis = 1>(x, i)", {"i": lambda n: [n - 1]}, 20),
    "mean": ("s = ReduceSum(x, one) y = Div(s, n)", {"n": float, **ONE}, 20),
    "positions' prefix": ("y = Add(x, p)", {"p": lambda n: TABLE[:n]}, 5),
    "positions by index": (
        "p = Gather(table, i) y = Add(x, p)",
        {"table": lambda _: TABLE, "i": np.arange},
        20,
    ),
    "positions by slice": (
        "p = Slice(table, zero, n) y = Add(x, p)",
        {"table": lambda _: TABLE, "zero": lambda _: [0], "n": lambda n: [n]},
        20,
    ),
    "causal mask": (f"{SCORES} y = Mul(s, m)", {"m": np.tri}, 20),
    "band": (f"{SCORES} y = Mul(s, m)", {"m": lambda n: np.tri(n) - np.tri(n, k=-3)}, 7),
    "frames that a weight reads": (
        "f = Reshape(x, shape) y = MatMul(f, w)",
        {"shape": lambda n: [1, n // 4, 32], "w": lambda _: TABLE},
        24,
    ),
    "two levels that part again": (
        """h = Slice(x, zero, far, one, two) j = Concat<axis = 1>(x, h) s = Softmax<axis = 1>(j)
        a, y = Split<axis = 1>(s, parts)""",
        {"zero": lambda _: [0], "far": lambda _: [2**62], "two": lambda _: [2], **ONE}
        | {"parts": lambda n: [n, n // 2]},
        20,
    ),
}


@pytest.mark.parametrize("case", REWRITTEN)
def test_a_rewritten_constant_is_right_and_listed(case, tmp_path):
    body, constants, length = REWRITTEN[case]
    model, asked = sequence(body, 16, **constants), {"x": [1, length, 8]}
    converted = convert(model, tmp_path, asked)
    if case in ("last step", "mean", "positions' prefix", "band"):  # Only the likelier reading.
        assert "--change-fixed-dims" in converted.row.error
        converted = convert(model, tmp_path, asked, change_fixed_dims=True)
    assert_gives(converted, sequence(body, length, **constants), [1, length, 8])
    [gear] = converted.gears
    assert gear.verification == "inconclusive"
    assert any(word in gear.verification_reason for word in ("became", "rebuilt", "cut to"))


def turns(n):
    return np.sin(np.outer(np.arange(n) / n, np.arange(1, 9)) * 2 * np.pi)


REFUSED = {
    "longer than its positions": ("y = Add(x, c)", lambda n: TABLE[:n], 20),
    "waves that fit the length": ("y = Add(x, c)", turns, 12),
    "a ramp to one": ("y = Add(x, c)", lambda n: np.arange(n)[:, None] / n, 12),
    "a ring": (f"{SCORES} y = Mul(s, c)", lambda n: np.roll(np.eye(n), 1, 0), 12),
    "a dense layer over time": ("y = MatMul(c, x)", lambda n: TABLE[:n].T, 12),
    "the middle step": ("y = Gather<axis = 1>(x, c)", lambda n: [n // 2], 20),
    "the root of the length": ("y = Div(x, c)", np.sqrt, 20),
    "as many zeros again": ("y = Concat<axis = 1>(x, c)", lambda n: np.zeros((1, n, 8)), 20),
}


@pytest.mark.parametrize("case", REFUSED)
def test_a_refusal_names_the_node_and_the_constant(case, tmp_path):
    body, constant, length = REFUSED[case]
    row = convert(sequence(body, 16, c=constant), tmp_path, {"x": [1, length, 8]}).row
    assert row.error_kind in ("unsupported", "invalid_gear")
    assert all(words in row.error for words in ("'y'", "'c'", "export the model"))


def test_a_gear_that_needs_no_rewriting_is_checked_against_the_opened_source(tmp_path):
    body = f"{SCORES} d = Div(s, scale) y = Softmax(d)"
    model = sequence(body, 8, scale=lambda _: np.sqrt(8))  # The depth's root, and the length's.
    gears = [{"x": [batch, length, 8]} for batch, length in ((1, 8), (1, 5), (3, 12))]
    assert convert(model, tmp_path, *gears).assert_passed().output_shapes(2) == {"y": [3, 12, 12]}


def test_a_doubtful_constant_stays_on_the_users_word_and_a_known_one_does_not(tmp_path):
    body = "s = ReduceSum(x, one) m = Div(s, n) y = Add(m, c)"
    constants = {"n": float, "c": lambda _: 15.0, **ONE}
    model, gear = sequence(body, 16, **constants), {"x": [1, 20, 8]}
    assert "--change-fixed-dims" in convert(model, tmp_path, gear).row.error
    converted = convert(model, tmp_path, gear, change_fixed_dims=True)
    assert_gives(converted, sequence(body, 20, **constants), gear["x"])
    assert converted.gears[0].verification == "inconclusive"
    assert any("'c' = 15" in note for note in converted.gears[0].notes)


def detector(height, width):
    levels = [(height // stride, width // stride, stride) for stride in (2, 4)]
    points = [np.indices((h, w))[::-1].reshape(2, -1) + 0.5 for h, w, _ in levels]
    strides = [np.full(h * w, stride) for h, w, stride in levels]
    return parse(
        f"""g (float[1,2,{height},{width}] x) => (float[1,2,?] y) {{
            a = Conv<strides = [2,2]>(x, w) b = Conv<strides = [2,2]>(a, w)
            fine = Reshape(a, flat) coarse = Reshape(b, flat) all = Concat<axis = 2>(fine, coarse)
            cells = Add(all, points) y = Mul(cells, strides) }}""",
        w=(2, 2, 2, 2),
        flat=np.array([1, 2, -1]),
        points=np.concatenate(points, 1).astype(np.float32),
        strides=np.concatenate(strides).astype(np.float32),
    )


def test_anchor_points_are_rebuilt_even_where_there_are_just_as_many(tmp_path):
    converted = convert(detector(16, 16), tmp_path, {"x": [2, 2, 8, 32]})
    assert_gives(converted, detector(8, 32), [2, 2, 8, 32])


@pytest.mark.parametrize("body", ["y = Add(f, c)", "y = Mul(f, c)", "y = MatMul(f, c)"])
def test_what_is_learned_for_each_cell_does_not_serve_another_grid_of_as_many(body, tmp_path):
    text = f"g (float[1,16,4,4] x) => (float[1,16,16] y) {{ f = Reshape(x, flat) {body} }}"
    model = parse(text, flat=np.array([1, 16, -1]), c=(16, 16))
    assert "'c' [16,16]" in convert(model, tmp_path, {"x": [1, 16, 2, 8]}).row.error


def test_a_cache_of_another_length_is_doubted(tmp_path):
    model = parse(
        """g (float[1,6,4] past, float[1,1,4] x) => (float[1,7,4] y)
            { k = Mul(x, turn) y = Concat<axis = 1>(past, k) }""",
        turn=(4,),
    )
    assert "appends to 'past'" in convert(model, tmp_path, {"past": [1, 9, 4]}).row.error


def test_the_attention_operator_takes_a_rebuilt_mask(tmp_path):
    def model(length):
        text = f"""g (float[1,2,{length},8] x) => (float[1,2,?,8] y) {{
            y = Attention(x, x, x, mask) }}"""
        return parse(text, 23, mask=np.tri(length, dtype=bool))

    assert_gives(convert(model(8), tmp_path, {"x": [1, 2, 12, 8]}), model(12), [1, 2, 12, 8])


def test_a_computed_bias_as_long_as_the_image_is_no_size(tmp_path):
    model = parse(
        """g (float[1,2,8,8] x) => (float[1,8,8,8] y)
            { b = ConstantOfShape(channels) y = Conv(x, w, b) }""",
        channels=np.array([8]),
        w=(8, 2, 1, 1),
    )
    convert(model, tmp_path, {"x": [1, 2, 12, 6]}).assert_passed()


@pytest.mark.parametrize(("kernel", "pads"), [(4, [0, 0, 0, 0]), (5, [0, 0, 1, 1])])
def test_a_remainder_that_the_model_may_have_padded_is_doubted(kernel, pads, tmp_path):
    text = f"""g (float[1,2,16,16] x) => (float[1,2,4,4] y)
        {{ y = Conv<strides = [4,4], pads = {pads}>(x, w) }}"""
    gears = {"x": [1, 2, 24, 8]}, {"x": [1, 2, 24, 10]}
    whole, ragged = convert(parse(text, w=(2, 2, kernel, kernel)), tmp_path, *gears).gears
    assert whole.verification == "passed"
    assert "leaves a remainder of 2" in ragged.error


def test_a_grid_is_rebuilt_across_the_seam_of_a_roll(tmp_path):
    def model(height, width):
        network = Sized(height, width)
        ends = (1, 2**62), (0, 1)
        parts = [network.op("Slice", "x", [start], [end], [3]) for start, end in ends]
        network.x = network.op("Concat", *parts, axis=3)
        network.grid()
        return network.model()

    converted = convert(model(16, 16), tmp_path, {"x": [1, 4, 8, 24]}, verify=False)
    assert_gives(converted, model(8, 24), [1, 4, 8, 24])
