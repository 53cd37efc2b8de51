"""Whether padding is safe, and what gears.json says of it."""

import json
import os
import signal

import numpy as np
import pytest

from gearsweep_workers.contract.options import InputValues
from gearsweep_workers.runtimes.ort import Session
from gearsweep_workers.verify import padding
from support.graphs import DECODER, convert, parse

CACHES = [{"new": 2, "past": 3, "total": 5}, {"new": 4, "past": 8, "total": 12}]


def tokens(body):
    return parse(
        f"""g (float[batch, length, 4] x) => (float[?, ?, 4] y)
        <int64[1] one = {{1}}, int64[2] flat = {{-1, 4}}> {{ {body} }}""",
        w=(4, 4),
        bias=(4,),
    )


def verdicts(model, tmp_path, *gears, **options):
    row = convert(model, tmp_path, *gears, check_padding=True, **options).row
    assert row.status == "ok", row.error
    return {(each.input, each.axis): each for each in row.padding}


@pytest.mark.parametrize(
    ("body", "batch", "length"),
    [
        ("y = MatMul(x, w)", None, None),
        ("y = ReduceSum(x, one)", None, None),
        ("m = ReduceMean(x, one) d = Sub(x, m) y = Tanh(d)", None, "ReduceMean 'm'"),
        ("s = Softmax<axis = 0>(x) y = Relu(s)", "Softmax 's'", None),
        (
            """f = Reshape(x, flat) g = Gemm(f, w, bias) s = Shape(x) r = Reshape(g, s)
            y = ReduceSum(r, one)""",
            None,
            "ReduceSum 'y'",
        ),
        (
            """e = Mul(x, x) n = Neg(e) p = Exp(n) q, s, z = DynamicQuantizeLinear(p)
            y = DequantizeLinear(q, s, z)""",
            "DynamicQuantizeLinear 'q'",
            "DynamicQuantizeLinear 'q'",
        ),
    ],
)
def test_each_dim_is_safe_or_has_the_node_that_lets_padding_in(tmp_path, body, batch, length):
    values = {"x": InputValues(range=(0.1, 1))}
    found = verdicts(tokens(body), tmp_path, dim={"batch": [1, 3], "length": [4, 8]}, values=values)
    for each, node in zip(found.values(), (batch, length), strict=True):
        assert (each.safe, each.cause) == (not node, node and f"{node} lets the padding in")
        assert (each.max_error > 1e-4) == bool(node)


def test_an_odd_size_shows_what_a_stride_hides(tmp_path):
    model = parse(
        """g (float[1, 1, n] x) => (float[1, 1, m] y) {
        y = AveragePool<kernel_shape = [2], strides = [2], ceil_mode = 1>(x) }"""
    )
    assert verdicts(model, tmp_path, dim={"n": [4, 8]})["x", 2].safe is False


@pytest.mark.parametrize(("a", "b"), [("n", "n"), ("?", "?"), ("unk__1", "unk__2"), ("n", "m")])
def test_axes_that_must_be_equal_move_together(tmp_path, a, b):
    model = parse(f"g (float[{a}, 2] a, float[{b}, 2] b) => (float[?, 2] y) {{ y = Add(a, b) }}")
    found = verdicts(model, tmp_path, *({"a": [n, 2], "b": [n, 2]} for n in (4, 8)))
    assert {place: each.safe for place, each in found.items()} == {("a", 0): True, ("b", 0): True}


def test_a_fixed_batch_is_tried_and_axes_are_those_of_the_gear(tmp_path):
    model = parse("g (float[1, 3, h, 4] x) => (float[1, 3, h, 4] y) { y = Relu(x) }")
    gears = {"x": [1, 3, 4, 4]}, {"x": [2, 3, 6, 4]}
    found = verdicts(model, tmp_path, *gears, io_layout={"x": "NHWC", "y": "NHWC"})
    assert {place: each.crops[0].axis for place, each in found.items()} == {
        ("x", 0): 0,
        ("x", 1): 1,
    }


def test_random_outputs_get_no_verdict(tmp_path):
    model = tokens("r = RandomNormalLike(x) y = Add(x, r)")
    [found] = verdicts(model, tmp_path, dim={"batch": [1], "length": [4, 8]}).values()
    assert (found.safe, found.cause) == (None, "output 'y' is random")


def test_noise_before_a_maximum_is_no_leak(tmp_path):
    model = tokens("r = RandomNormalLike(x) s = Sign(r) a = Abs(s) y = Mul(x, a)")
    [found] = verdicts(model, tmp_path, dim={"batch": [1], "length": [4, 8]}).values()
    assert found.safe


def test_a_cache_is_safe_to_pad_at_the_front(tmp_path):
    model = parse(DECODER)
    converted = convert(model, tmp_path, *CACHES, dim={"batch": [1, 3]}, check_padding=True)
    sides = {each.dim: (each.safe, each.side) for each in converted.row.padding}
    assert sides == {"batch": (True, "end"), "new": (True, "end"), "past": (True, "front")}
    assert "only padding at the front is safe" in converted.row.padding[-1].cause


def test_gears_json_lists_only_the_gears_that_were_written(tmp_path):
    model = parse("g (float[n] x) => (float[?, 2] y) <int64[2] s = {-1, 2}> { y = Reshape(x, s) }")
    converted = convert(model, tmp_path, {"x": [3]}, {"x": [4]})
    port = {"dtype": "float32", "format": "ND"}
    ports = {
        "inputs": [port | {"name": "x", "shape": [4]}],
        "outputs": [port | {"name": "y", "shape": [2, 2]}],
        "transposed_ports": [],
    }
    assert json.loads((converted.folder / "gears.json").read_text()) == {
        "gears": [{"gear": 1, "path": "gear_1.onnx", "pins": {}, "flops": 0} | ports],
        "merged": None,
        "padding": None,
    }


def ints(*values):
    return np.array(values, np.int64)


WEIGHTS = {
    "w": (4, 4, 3),
    "point": (4, 4, 1),
    "score": (1, 4, 1),
    "bias": (4,),
    "gates": (1, 16, 4),
    "offsets": (1, 32),
    "time": ints(2),
    "channel": ints(1),
    "two": ints(2),
    "ends": ints(1, 2),
    "zero": np.int64(0),
    "one": np.int64(1),
    "second": np.int64(2),
    "low": np.float32(-1e4),
    "far": np.float32(-2.2),
    "near": np.float32(-1),
    "nought": np.float32(0),
    "lead": np.float32([9, 0, 0, 0]),
    "history": ints(0, 0, 2, 0, 0, 0),
}
BY_LENGTHS = """s = Shape(x)  n = Gather(s, second)  p = Range(zero, n, one)
    l = Unsqueeze(lengths, ends)  on = Less(p, l)"""
BY_MASK = "on = Unsqueeze(mask, channel)"
SAME = "a = Conv<pads = [1, 1]>(x, w, bias)  r = Tanh(a)  h = Conv<pads = [1, 1]>(r, w)"
CAUSAL = "e = Pad(x, history)  a = Conv(e, w, bias)  h = Tanh(a)"
POINTS = "a = Conv(x, point, bias)  h = Tanh(a)"
MASKED_MAX = "k = Where(on, h, low)  y = ReduceMax(k, time)"
MASKED_MEAN = """k = Where(on, h, nought)  f = Cast<to = 1>(on)  count = ReduceSum(f, time)
    sum = ReduceSum(k, time)  y = Div(sum, count)"""
LSTM = """steps = Transpose<perm = [2, 0, 1]>(x)
    o = LSTM<hidden_size = 4, direction = "reverse">(steps, gates, gates, offsets{})
    q = Squeeze(o, channel)  h = Transpose<perm = [1, 2, 0]>(q)"""
HARD = {
    "unsafe: a boundary behind lengths": f"{BY_LENGTHS} {SAME}  y = Where(on, h, nought)",
    "unsafe: a boundary behind a mask and a maximum": f"{BY_MASK} {SAME} {MASKED_MAX}",
    "unsafe: a boundary behind lengths and a mean": f"{BY_LENGTHS} {SAME} {MASKED_MEAN}",
    "unsafe: a maximum of points": f"{POINTS}  y = GlobalMaxPool(h)",
    "unsafe: the best step": "a = Conv(x, score)  i = ArgMax<axis = 2>(a)  y = Cast<to = 1>(i)",
    "unsafe: the two least": f"{POINTS}  y, i = TopK<largest = 0>(h, two)",
    "unsafe: a label of a mean": f"""{POINTS}  m = ReduceMean<keepdims = 0>(h, time)
        i = ArgMax<axis = 1>(m)  y = Cast<to = 1>(i)""",
    "unsafe: a label for each step": f"{SAME}  i = ArgMax<axis = 1>(h)  y = Cast<to = 1>(i)",
    "unsafe: a threshold": f"""{POINTS}  m = ReduceMean(h, time)  g = Greater(m, nought)
        y = Cast<to = 1>(g)""",
    "unsafe: a pool over the edge": """a = Conv(x, score)
        y = MaxPool<kernel_shape = [5], pads = [0, 1]>(a)""",
    "unsafe: a floor below the peak": "m = ReduceMax(x, time)  f = Add(m, far)  y = Max(x, f)",
    "unsafe: a backward LSTM that is not told the length": f"""{BY_LENGTHS}
        {LSTM.format("")}  y = Where(on, h, nought)""",
    "safe: a backward LSTM that is told it": f"""short = Cast<to = 6>(lengths)
        {LSTM.format(", short")}  y = Identity(h)""",
    "safe: causal behind lengths": f"{BY_LENGTHS} {CAUSAL} {MASKED_MEAN}",
    "safe: masked before each layer": f"""{BY_LENGTHS}  a = Conv<pads = [1, 1]>(x, w, bias)
        r = Where(on, a, nought)  h = Conv<pads = [1, 1]>(r, w) {MASKED_MAX}""",
    "safe: a masked maximum": f"{BY_MASK} {POINTS} {MASKED_MAX}",
    "safe: a maximum of what is never below zero": """a = Conv(x, point)  h = Relu(a)
        y = ReduceMax(h, time)""",
    "safe: a maximum over channels": f"{POINTS}  y = ReduceMax(h, channel)",
    "safe: a causal label for each step": f"{CAUSAL}  i = ArgMax<axis = 1>(h)  y = Cast<to = 1>(i)",
    "safe: a pool inside": f"{POINTS}  y = MaxPool<kernel_shape = [2], strides = [2]>(h)",
    "safe: the last real step": f"""{CAUSAL}  last = Sub(lengths, one)
        y = Gather<axis = 2>(h, last)""",
    "safe: a softmax that is masked after its exp": f"""{BY_MASK} {POINTS}  m = ReduceMax(h, time)
        d = Sub(h, m)  e = Exp(d)  k = Where(on, e, nought)  sum = ReduceSum(k, time)
        y = Div(k, sum)""",
}


def really_changes(model, size):
    """Pad many inputs, near the origin and far from it, and say whether any result changed."""
    session, random = Session(model.SerializeToString()), np.random.default_rng(0)
    for length in random.integers(8, size, 300):
        x = random.normal(random.normal(0, 2, (4, 1)), 1, (1, 4, length)).astype(np.float32)
        feeds = {"x": x, "lengths": ints(length), "mask": np.ones((1, length), bool)}
        gap = (0, size - length)
        padded = {
            "x": np.pad(x, [(0, 0), (0, 0), gap]),
            "mask": np.pad(feeds["mask"], [(0, 0), gap]),
        }
        want, got = session.run(feeds)["y"], session.run(feeds | padded)["y"]
        if not np.allclose(got[tuple(map(slice, want.shape))], want, atol=1e-4):
            return True
    return False


def hard_model(body):
    inputs = "float[1,4,t] x" + ", int64[1] lengths" * ("lengths" in body)
    inputs += ", bool[1,t] mask" * ("mask" in body)
    shape = "?,?" if "keepdims = 0" in body else "?,?,?"
    return parse(f"g ({inputs}) => (float[{shape}] y) {{ {body} }}", **WEIGHTS)


@pytest.mark.parametrize("name", HARD)
def test_a_verdict_is_what_really_padding_shows(name, tmp_path):
    model, is_safe = hard_model(HARD[name]), name.startswith("safe")
    assert really_changes(model, 64) != is_safe
    found = verdicts(model, tmp_path, dim={"t": [32, 64]})["x", 2]
    assert (found.side == "end") == is_safe, found


def test_padding_that_only_could_win_is_not_known_to_be_safe(tmp_path):
    model = hard_model("a = Abs(x)  b = Add(a, near)  h = Abs(b)  y = ReduceMin(h, time)")
    found = verdicts(model, tmp_path, dim={"t": [32, 64]})["x", 2]
    assert (found.safe, found.cause) == (
        None,
        "the padding may win in ReduceMin 'y' on other inputs",
    )


def test_a_leak_behind_a_label_that_never_changes_is_traced_to_its_node(tmp_path):
    body = f"""{POINTS}  m = ReduceMean<keepdims = 0>(h, time)  b = Add(m, lead)
        i = ArgMax<axis = 1>(b)  y = Cast<to = 1>(i)"""
    found = verdicts(hard_model(body), tmp_path, dim={"t": [32, 64]})["x", 2]
    assert found.safe is False
    assert found.cause.startswith("ReduceMean 'm' lets the padding in, though ArgMax 'i' hides")


def test_a_mask_follows_a_cache_and_new_tokens_whose_sum_is_constant(tmp_path):
    gears = ({"batch": 1, "new": new, "past": 16 - new, "total": 16} for new in (1, 4, 8))
    row = convert(parse(DECODER), tmp_path, *gears, check_padding=True).row
    assert {(each.dim, each.input, each.side) for each in row.padding} == {
        ("new", "x", "end"),
        ("new", "mask", "end"),
        ("past", "cache", "front"),
        ("past", "mask", "front"),
    }


@pytest.mark.parametrize(
    ("mishap", "cause"),
    [
        (lambda *_: np.ones(1 << 50, bool), "a trial ran out of memory"),
        (lambda *_: os.kill(os.getpid(), signal.SIGKILL), "the trials crashed"),
        (lambda *_: 1 / 0, "a trial failed: ZeroDivisionError('division by zero')"),
    ],
)
def test_a_trial_that_fails_costs_no_gear(mishap, cause, tmp_path, monkeypatch):
    monkeypatch.setattr(padding, "padded_feeds", mishap)
    sizes = {"batch": [1], "length": [4, 8]}
    converted = convert(tokens("y = Relu(x)"), tmp_path, dim=sizes, check_padding=True)
    [found] = converted.assert_passed().row.padding
    assert (found.safe, found.cause) == (None, cause)


@pytest.mark.parametrize(("last", "safe"), [("Neg(m)", True), ("Softmax(m)", False)])
def test_a_pin_along_the_padded_dim_follows_it(last, safe, tmp_path):
    text = f"g (float[n] x, float[n] s) => (float[n] y) {{ m = Mul(x, s)  y = {last} }}"
    options = {"dim": {"n": [4, 8]}, "pin": {"s": 0.1}, "check_padding": True}
    [found] = convert(parse(text), tmp_path, **options).assert_passed().row.padding
    assert (found.input, found.safe) == ("x", safe)
