from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

from support.graphs import LONG, convert, noise, parse, run

CONSTANTS = """<int64[1] zero = {0}, int64[1] one = {1}, int64[1] two = {2}, int64 first = {0},
    int64[2] flat = {1, -1}, int64[2] rows = {4, 6}, int64[3] whole = {1, 4, 6}>"""


def baked(body, output="[1,?,?]", opset=18, **weights):
    return parse(
        f"g (float[1,4,6] x) => (float{output} y) {CONSTANTS} {{ {body} }}", opset, **weights
    )


def ints(*values):
    return np.array(values, np.int64)


def assert_equals_single_runs(model, tmp_path, axis=0, **options):
    converted = convert(model, tmp_path, {"x": [3, 4, 6]}, **options).assert_passed()
    x = noise({"x": (3, 4, 6)})["x"]
    singles = [run(model, {"x": sample[None]})["y"] for sample in x]
    got = run(converted.path(), {"x": x})["y"]
    np.testing.assert_allclose(got, np.concatenate(singles, axis), atol=1e-5)
    return converted


KEPT_APART = {
    "class token": (
        "t = Expand(w, s)  y = Concat<axis = 1>(t, x)",
        {"w": (6,), "s": ints(1, 1, 6)},
    ),
    "resize sizes": ("y = Resize(x, , , s)", {"s": ints(1, 4, 12)}),
    "slice ends": ("y = Slice(x, a, b)", {"a": ints(0, 1), "b": ints(1, 3)}),
    "tile": ("y = Tile(x, s)", {"s": ints(1, 2, 1)}),
    "squeeze all": ("t = Squeeze(x)  u = Relu(t)  y = Unsqueeze(u, zero)", {}),
    "rows through Gemm": (
        "t = Reshape(x, rows)  u = Gemm(t, w, c)  y = Reshape(u, whole)",
        {"w": (6, 6), "c": (4, 6)},
    ),
    "time-major rows": (
        """t = Transpose<perm = [1, 0, 2]>(x)  u = Reshape(t, rows)  v = Gemm(u, w)
        h = Reshape(v, heads)  k = Transpose<perm = [1, 0, 2]>(h)  q = Softmax<axis = 1>(k)
        y = Reshape(q, whole)""",
        {"w": (6, 6), "heads": ints(4, 2, 3)},
    ),
    "mask per head": (
        """m = ReduceMean(x, two)  t = Transpose<perm = [0, 2, 1]>(m)  h = Reshape(x, heads)
        u = Add(h, t)  y = Reshape(u, whole)""",
        {"heads": ints(2, 3, 4)},
    ),
    "two passes as one batch": (
        """n = Neg(x)  b = Concat<axis = 0>(x, n)  r = Relu(b)  p, q = Split<num_outputs = 2>(r)
            y = Sub(p, q)""",
        {},
    ),
    "recurrent state": (
        """t = Transpose<perm = [1, 0, 2]>(x)  all, h = GRU<hidden_size = 5>(t, w, r, , , start)
            y = Transpose<perm = [1, 0, 2]>(h)""",
        {"w": (1, 15, 6), "r": (1, 15, 5), "start": (1, 1, 5)},
    ),
    "slice assignment": (
        "t = Slice(x, zero, two, one)  u = Sigmoid(t)  y = ScatterND(x, at, u)",
        {"at": ints([[0, 0], [0, 1]])},
    ),
    "best row by flat index": (
        """s = ReduceSum<keepdims = 0>(x, two)  best = ArgMax<axis = 1>(s)
        t = Reshape(x, rows)  y = Gather(t, best)""",
        {},
    ),
    "time-major heads": (
        """t = Transpose<perm = [1, 0, 2]>(x)  h = Reshape(t, heads)
        q = Transpose<perm = [1, 0, 2]>(h)  k = Transpose<perm = [1, 2, 0]>(h)
        s = MatMul(q, k)  y = Reshape(s, scores)""",
        {"heads": ints(4, 2, 3), "scores": ints(1, 2, 16)},
    ),
    "time-major scores": (
        """t = Transpose<perm = [1, 0, 2]>(x)  r = Reshape(t, rows)  q = Unsqueeze(r, zero)
        k = Transpose<perm = [0, 2, 1]>(q)  y = MatMul(q, k)""",
        {},
    ),
    "first of a batch": ("t = Gather(x, first)  u = Relu(t)  y = Unsqueeze(u, zero)", {}),
    "flatten from axis 0": (
        "t = Flatten<axis = 0>(x)  u = MatMul(t, w)  y = Unsqueeze(u, one)",
        {"w": (24, 3)},
    ),
    "vector": (
        "t = Reshape(x, s)  u = MatMul(w, t)  v = Softmax(u)  y = Reshape(v, whole)",
        {"s": ints(24), "w": (24, 24)},
    ),
    "gram matrix": (
        "t = Reshape(x, rows)  u = Transpose(t)  v = MatMul(t, u)  y = Unsqueeze(v, zero)",
        {},
    ),
    "mean of frames": ("t = Reshape(x, rows)  u = ReduceMean(t, zero)  y = Unsqueeze(u, one)", {}),
    "shuffle without a batch axis": (
        """t = Reshape(x, s)  u = Transpose<perm = [1, 0, 2]>(t)  v = Reshape(u, whole)
        y = Conv(v, w)""",
        {"s": ints(2, 2, 6), "w": (3, 4, 1)},
    ),
    "filter per sample": (
        "t = ReduceMean(x, two)  f = Reshape(t, s)  y = Conv<group = 4>(x, f)",
        {"s": ints(4, 1, 1)},
    ),
    "unpooling": (
        """t = Unsqueeze(x, one)  p, at = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(t)
        u = MaxUnpool<kernel_shape = [2, 2], strides = [2, 2]>(p, at)  y = Squeeze(u, one)""",
        {},
    ),
    "crop": ("y = CenterCropPad(x, s)", {"s": ints(1, 2, 8)}),
    "compress": ("y = Compress<axis = 1>(x, keep)", {"keep": np.array([True, False, True])}),
    "einsum": ('y = Einsum<equation = "bik,bjk->bij">(x, x)', {}),
    "norm": ("y = LpNormalization<axis = 2>(x)", {}),
    "top k": ("y, at = TopK<axis = 1>(x, two)", {}),
}


@pytest.mark.parametrize(("body", "weights"), KEPT_APART.values(), ids=KEPT_APART)
def test_a_new_batch_equals_single_runs(body, weights, tmp_path):
    assert_equals_single_runs(baked(body, **weights), tmp_path)


@pytest.mark.parametrize(
    "line",
    [
        "Softmax<axis = 0>(x)",
        "ReduceMax(x)",
        "CumSum(x, first)",
        "Gather(x, zero)",
        "Concat<axis = 0>(x, w)",
        'Einsum<equation = "bik,bjk->ijk">(x, x)',
        "Pad(x, pads)",
    ],
)
def test_mixing_samples_fails_that_gear_by_name(line, tmp_path):
    model = baked(f"[culprit] y = {line}", "[?,?,?]", w=(1, 4, 6), pads=ints(1, 0, 0, 0, 0, 0))
    own, larger = convert(model, tmp_path, {"x": [1, 4, 6]}, {"x": [2, 4, 6]}, verify=False).gears
    assert (own.status, larger.error_kind) == ("ok", "invalid_gear")
    assert "'culprit' mixes the samples" in larger.error


def test_all_pairs_similarity_is_mixing(tmp_path):
    model = baked("f = Reshape(x, flat)  t = Transpose(f)  y = MatMul(f, t)", "[1,1]")
    assert "MatMul 'y' mixes" in convert(model, tmp_path, {"x": [2, 4, 6]}).gears[0].error


@pytest.mark.parametrize("line", ["Squeeze(x, zero)", "Gather(x, first)"])
def test_an_output_without_a_batch_axis_is_joined_only_on_request(line, tmp_path):
    model = baked(f"t = {line}  y = Relu(t)", "[4,6]")
    assert "'y' [4,6] has no batch axis" in convert(model, tmp_path, {"x": [2, 4, 6]}).row.error
    assert_equals_single_runs(model, tmp_path, batch_axes={"y": 0})


def test_each_sample_draws_its_own_noise(tmp_path):
    model = baked("n = RandomNormal<shape = [1, 4, 6]>()  y = Add(x, n)")
    path = convert(model, tmp_path, {"x": [2, 4, 6]}).path()
    first, second = run(path, {"x": np.zeros((2, 4, 6), np.float32)})["y"]
    assert not np.array_equal(first, second)


def test_an_affine_grid_gets_the_new_batch(tmp_path):
    text = "g (float[1,2,3] x) => (float[1,3,4,2] y) { y = AffineGrid(x, size) }"
    convert(parse(text, 20, size=ints(1, 2, 3, 4)), tmp_path, {"x": [3, 2, 3]}).assert_passed()


def test_operators_of_onnx_runtime_rebatch(tmp_path):
    model = baked(
        """a = com.microsoft.Attention<num_heads = 2>(x, w, b)
        n = com.microsoft.SkipLayerNormalization(a, x, gain)  q = QuantizeLinear(n, step, at)
        s = com.microsoft.QLinearAdd(q, step, at, q, step, at, step, at)
        y = DequantizeLinear(s, step, at)""",
        w=(6, 18),
        b=(18,),
        gain=(6,),
        step=np.float32(0.1),
        at=np.uint8(128),
    )
    model.opset_import.add(domain="com.microsoft", version=1)
    assert_equals_single_runs(model, tmp_path)


def test_a_recurrent_operator_shows_which_axis_is_the_batch(tmp_path):
    model = parse(
        """g (float[1,1,6] x) => (float[1,1,1,5] y)
            { y = GRU<hidden_size = 5>(x, w, r, , , start) }""",
        w=(1, 15, 6),
        r=(1, 15, 5),
        start=(1, 1, 5),
    )
    batch, time = convert(model, tmp_path, {"x": [1, 3, 6]}, {"x": [3, 1, 6]}).gears
    assert (batch.verification, time.status) == ("passed", "failed")


def test_a_fixed_batch_above_one_needs_constants_that_treat_samples_alike(tmp_path):
    text = "g (float[2,3] x) => (float[2,3] y) { y = Add(x, w) }"
    alike = parse(text, w=np.float32([[1, 2, 3]] * 2))
    convert(alike, tmp_path, {"x": [1, 3]}, {"x": [5, 3]}).assert_passed()
    assert "differs between" in convert(parse(text, w=(2, 3)), tmp_path, {"x": [4, 3]}).row.error


def test_flat_indices_are_extended_to_the_new_samples(tmp_path):
    text = "g (float[2,3] x) => (float[2,2] y) { t = Reshape(x, flat)  y = Gather(t, at) }"
    own = parse(text, flat=ints(-1), at=ints([2, 0], [5, 3]))
    convert(own, tmp_path, {"x": [1, 3]}, {"x": [5, 3]}).assert_passed()
    swapped = parse(text, flat=ints(-1), at=ints([5, 3], [2, 0]))
    assert convert(swapped, tmp_path, {"x": [4, 3]}).row.status == "failed"


def test_a_batch_on_another_axis_must_be_named(tmp_path):
    model = parse("g (float[5,1,2] x) => (float[5,1,2] y) { y = Softmax<axis = 0>(x) }")
    assert convert(model, tmp_path, {"x": [5, 3, 2]}).row.error_kind == "unsupported"
    convert(model, tmp_path, {"x": [5, 3, 2]}, batch_axes={"x": 1}).assert_passed()


def test_a_state_follows_the_batch_on_its_own_axis(tmp_path):
    model = parse(
        """g (float[1,4] x, float[2,1,4] state, float[4] gain) => (float[2,1,4] y)
            { y = Sum(x, state, gain) }"""
    )
    converted = convert(model, tmp_path, {"x": [3, 4], "state": [2, 3, 4]}).assert_passed()
    assert converted.output_shapes() == {"y": [2, 3, 4]}


def test_another_fixed_dim_changes_together_with_the_batch(tmp_path):
    converted = convert(baked("y = Relu(x)"), tmp_path, {"x": [2, 4, 9]}).assert_passed()
    assert converted.output_shapes() == {"y": [2, 4, 9]}


def with_seeded_weights(path):
    """These graphs fill each weight with one number, which would make any output match."""
    model, random = onnx.load(path), np.random.default_rng(0)
    graph = model.graph
    shapes = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
    readers = {name: (node, at) for node in graph.node for at, name in enumerate(node.input)}

    def is_factor(name):
        node, at = readers[name]
        if node.op_type == "Unsqueeze":
            return is_factor(node.output[0])
        return node.op_type == "Mul" or (node.op_type == "BatchNormalization" and at in (1, 4))

    for node in [node for node in graph.node if node.op_type == "ConstantOfShape"]:
        shape = shapes[node.input[0]]
        fan_in = np.prod(shape) / shape.max() if (shape > 1).sum() < 3 else np.prod(shape[1:])
        weight = random.random(shape, np.float32) - 0.5
        if len(shape) > 1:
            weight *= (24 / fan_in) ** 0.5
        else:
            weight = weight / 8 + is_factor(node.output[0])
        graph.initializer.append(numpy_helper.from_array(weight, node.output[0]))
        graph.node.remove(node)
    if graph.node[-1].op_type == "Softmax":  # It may saturate, so compare what it is given too.
        logits = graph.output.add()
        logits.CopyFrom(graph.output[0])
        logits.name = graph.node[-1].input[0]
    model.ir_version = 7
    return model


LIGHT = sorted((Path(onnx.__file__).parent / "backend/test/data/light").glob("*.onnx"))


def test_the_wheel_still_ships_nine_model_zoo_graphs():
    assert len(LIGHT) == 9


@pytest.mark.parametrize("path", LIGHT, ids=lambda path: path.stem)
def test_model_zoo_graphs_rebatch(path, tmp_path):
    batches = "2,5" if LONG else "2"
    model = with_seeded_weights(path)
    weights = {tensor.name for tensor in model.graph.initializer}
    [name] = (value.name for value in model.graph.input if value.name not in weights)
    converted = convert(
        model, tmp_path, input_shape=f"{name}:-1,3,224,224", dynamic_batch_size=batches
    )
    assert converted.assert_passed().gears[0].outputs[0].shape[0] == 2


BRANCHES = """y = If(on) <then_branch = a () => (float[1,4,6] p) { p = Softmax(x) },
    else_branch = b () => (float[1,4,6] q) { q = Neg(x) }>"""
DECIDERS = {
    "a sum of all": "d = ReduceSum<keepdims = 0>(x)",
    "a sum that keeps its axes": "d = ReduceSum(x)",
    "a score of its own": "f = Flatten(x)  d = ReduceSum<keepdims = 0>(f, one)",
    "a squeezed score": "f = Flatten(x)  s = ReduceSum(f, one)  d = Squeeze(s)",
    "one element": "f = Flatten(x)  r = Gather(f, first)  d = Gather(r, first)",
}


@pytest.mark.parametrize("decider", DECIDERS.values(), ids=DECIDERS)
def test_each_sample_takes_its_own_branch(decider, tmp_path):
    model = baked(f"{decider}  on = Greater(d, limit)  {BRANCHES}", limit=np.float32(0))
    converted = assert_equals_single_runs(model, tmp_path)
    x = np.abs(noise({"x": (3, 4, 6)})["x"]) * np.float32([1, -1, 1])[:, None, None]
    want = np.concatenate([run(model, {"x": sample[None]})["y"] for sample in x])
    np.testing.assert_allclose(run(converted.path(), {"x": x})["y"], want, atol=1e-6)


def test_a_sum_over_the_batch_that_also_reaches_an_output_is_refused(tmp_path):
    body = f"d = ReduceSum(x)  on = Greater(d, limit)  {BRANCHES.replace('Neg(x)', 'Sub(x, d)')}"
    row = convert(baked(body, limit=np.float32(0)), tmp_path, {"x": [3, 4, 6]}).row
    assert "ReduceSum 'd' mixes" in row.error
