"""Each rewrite against ONNX Runtime, over random ranks, axes and attributes."""

import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator


def floats(random, *shape):
    return np.asarray(random.standard_normal(shape), np.float32)


def sizes(random, rank, low=1, high=4):
    return random.integers(low, high, rank).tolist()


def attributes(**given):
    spelt = (f'{k} = "{v}"' if isinstance(v, str) else f"{k} = {v}" for k, v in given.items())
    return f"<{', '.join(spelt)}>"


def high_rank_case(random, op, dims):
    rank = len(dims)
    axis, axes = int(random.integers(-rank, rank)), random.permutation(rank)[:3] - rank
    thin = [size if random.random() < 0.5 else 1 for size in dims]
    return {
        "Transpose": (f"Transpose<perm = {random.permutation(rank).tolist()}>(a)", {}),
        "Add": ("Add(a, c)", {"c": floats(random, *thin[1:])}),
        "Where": (
            "Where(m, a, c)",
            {"m": floats(random, *thin) > 0, "c": floats(random, *dims[2:])},
        ),
        "Softmax": (f"Softmax<axis = {axis}>(a)", {}),
        "ArgMax": (f"ArgMax<axis = {axis}, keepdims = {axis % 2}>(a)", {}),
        "CumSum": ("CumSum<reverse = 1>(a, c)", {"c": np.array(axis)}),
        "ReduceMean": (f"ReduceMean<keepdims = {axis % 2}>(a, c)", {"c": axes}),
        "LayerNormalization": (
            f"LayerNormalization<axis = {axis}>(a, c)",
            {"c": floats(random, *dims[axis:])},
        ),
        "InstanceNormalization": ("InstanceNormalization(a, c, c)", {"c": floats(random, dims[1])}),
        "Gather": (f"Gather<axis = {axis}>(a, c)", {"c": np.array([[0, -1], [-1, 0]])}),
        "Concat": (f"Concat<axis = {axis}>(a, a)", {}),
        "Split": (
            f"""Concat<axis = {axis}>(a, a) p, q = Split<axis = {axis}, num_outputs = 2>(b)
            r = Sub(p, a) s = Add(r, q)""",
            {},
        ),
        "Slice": (
            "Slice(a, s, e, c, t)",
            {
                "s": np.array([0, -1, 0]),
                "e": np.array([9, -9, 1]),
                "c": axes,
                "t": np.array([2, -1, 1]),
            },
        ),
        "Pad": ('Pad<mode = "edge">(a, c)', {"c": random.integers(0, 2, 2 * rank)}),
        "Tile": ("Tile(a, c)", {"c": random.integers(1, 3, rank)}),
        "Expand": ("Expand(a, c)", {"c": np.array([2, *(max(size, 2) for size in dims)])}),
        "MatMul": ("MatMul(a, c)", {"c": floats(random, *thin[axis % rank : -2], dims[-1], 2)}),
    }[op]


@pytest.mark.parametrize(
    "op",
    [
        "Transpose",
        "Add",
        "Where",
        "Softmax",
        "ArgMax",
        "CumSum",
        "ReduceMean",
        "LayerNormalization",
        "InstanceNormalization",
        "Gather",
        "Concat",
        "Split",
        "Slice",
        "Pad",
        "Tile",
        "Expand",
        "MatMul",
    ],
)
def test_a_high_rank_is_left_nowhere(rewritten, random, op):
    dims = sizes(random, random.integers(5, 8))
    node, weights = high_rank_case(random, op, dims)
    body = f"a = Reshape(x, dims) b = {node} y = Reshape({'s' if op == 'Split' else 'b'}, flat)"
    weights |= {"dims": np.array(dims), "flat": np.array([-1])}
    rewritten(body, {"x": floats(random, np.prod(dims))}, target="rank = 4", atol=1e-4, **weights)


def window(random, rank, *, dilates=True):
    kernel = sizes(random, rank)
    given = {"kernel_shape": kernel, "strides": [int(random.integers(1, k + 1)) for k in kernel]}
    if random.random() < 0.3:
        return given | {"auto_pad": str(random.choice(["SAME_UPPER", "SAME_LOWER", "VALID"]))}
    pads = [int(random.integers(size)) for size in kernel * 2]
    return given | {"pads": pads} | ({"dilations": sizes(random, rank, 1, 3)} if dilates else {})


@pytest.mark.parametrize("op", ["Conv", "MaxPool", "AveragePool"])
def test_three_dimensions_become_two(rewritten, random, op):
    given, weights = window(random, 3), {}
    if op == "Conv":
        given["group"] = group = int(random.integers(1, 3))
        weights = {
            "w": floats(random, 6, 4 // group, *given["kernel_shape"]),
            "b": floats(random, 6),
        }
    else:
        given["ceil_mode"] = int(random.integers(2))
    body = f"y = {op}{attributes(**given)}({', '.join(['x', *weights])})"
    feeds = {"x": floats(random, 2, 4, *sizes(random, 3, 5, 8))}
    left = ["Reshape"] * 2
    rewritten(body, feeds, target="rank = 4", opset=19, left=left, atol=1e-4, **weights)


@pytest.mark.parametrize("op", ["AveragePool", "MaxPool"])
@pytest.mark.parametrize("rank", [1, 2])
def test_pools(rewritten, random, op, rank):
    given = window(random, rank) | {"ceil_mode": int(random.integers(2))}
    given |= {"count_include_pad": int(random.integers(2))} if op == "AveragePool" else {}
    feeds = {"x": floats(random, 2, 3, *sizes(random, rank, 5, 10))}
    rewritten(f"y = {op}{attributes(**given)}(x)", feeds, lacks=op, opset=19)


@pytest.mark.parametrize("op", ["ReduceMax", "ReduceMin"])
def test_extremes_as_pools(rewritten, random, op):
    rank = int(random.integers(1, 5))
    axes = random.permutation(rank)[: random.integers(1, rank + 1)] - rank * random.integers(2)
    body = f"y = {op}<keepdims = {random.integers(2)}>(x, axes)"
    rewritten(body, {"x": floats(random, *sizes(random, rank, 1, 17))}, lacks=op, axes=axes)


@pytest.mark.parametrize(
    ("body", "op"),
    [
        ("w = Where(m, x, none) y = ReduceMax(w, last)", "ReduceMax"),
        ("y = ReduceMin(m, last)", "ReduceMin"),
        ("y = ReduceMax(empty, last)", "ReduceMax"),
        ('y = GridSample<mode = "cubic">(x, x)', "GridSample"),
    ],
)
def test_a_form_that_a_rewrite_would_get_wrong_stays(rewritten, body, op):
    x = floats(np.random.default_rng(0), 1, 3, 3, 2)
    feeds = {"x": x, "m": x > 1, "empty": x[..., :0]}
    weights = {"none": np.float32(-np.inf), "last": np.array([-1])}
    rewritten(body, feeds, lacks=op, left=[op], opset=20, **weights)


def test_running_sums_as_products(rewritten, random):
    dims = sizes(random, random.integers(1, 5), 1, 6)
    body = f"y = CumSum<reverse = {random.integers(2)}, exclusive = {random.integers(2)}>(x, axis)"
    axis = random.integers(-len(dims), len(dims), ())
    rewritten(body, {"x": floats(random, *dims)}, lacks="CumSum", axis=axis)


HOW = [{"lacks": "Col2Im DFT STFT"}, {"target": "opset = 11"}]


@pytest.mark.parametrize("how", HOW)
def test_dft(rewritten, random, how):
    dims, parts = sizes(random, random.integers(2, 5), 2, 7), int(random.integers(1, 3))
    inverse = int(random.integers(2))
    onesided = int(parts == 1 + inverse and random.integers(2))
    length = random.choice(["n", '""'])
    axis = random.integers(len(dims))
    least, most = (2 * dims[axis] - 2, 2 * dims[axis]) if inverse and onesided else (2, 9)
    body = f"y = DFT<inverse = {inverse}, onesided = {onesided}>(x, {length}, axis)"
    weights = {
        "n": random.integers(least, most, ()),
        "axis": np.array(axis - len(dims) - 1),
    }
    feeds = {"x": floats(random, *dims, parts)}
    rewritten(body, feeds, opset=20, atol=1e-4, **how, **weights)


@pytest.mark.parametrize("how", HOW)
def test_stft(rewritten, random, how):
    length, parts = random.integers(2, 12, ()), int(random.integers(1, 3))
    onesided = int(parts == 1 and random.integers(2))
    body = f"""y = STFT<onesided = {onesided}>(x, step, {random.choice(["w", '""'])}, length)"""
    weights = {"step": random.integers(1, 9, ()), "w": floats(random, length), "length": length}
    rewritten(body, {"x": floats(random, 2, 30, parts)}, atol=1e-4, **how, **weights)


def by_reference(model, feeds):
    """ONNX Runtime's own Col2Im departs from the specification in three dimensions."""
    return {"y": ReferenceEvaluator(model).run(None, feeds)[0]}


@pytest.mark.parametrize("how", HOW)
def test_col2im(rewritten, random, how):
    rank = random.integers(1, 4)
    image, block = random.integers(7, 11, rank), random.integers(1, 5, rank)
    strides, gaps, pads = (
        sizes(random, rank),
        sizes(random, rank, 1, 3),
        sizes(random, 2 * rank, 0, 3),
    )
    counts = (image + pads[:rank] + pads[rank:] - (block - 1) * gaps - 1) // strides + 1
    body = f"y = Col2Im{attributes(strides=strides, dilations=gaps, pads=pads)}(x, image, block)"
    feeds = {"x": floats(random, 2, 2 * block.prod(), counts.prod())}
    rewritten(body, feeds, oracle=by_reference, image=image, block=block, **how)


def test_gather_nd_at_constant_places(rewritten, random):
    dims = sizes(random, random.integers(2, 5), 2, 5)
    batch = int(random.integers(2))
    ends = np.array(dims[batch : random.integers(batch + 1, len(dims) + 1)])
    places = random.integers(
        -ends, ends, (*dims[:batch], *sizes(random, random.integers(3)), len(ends))
    )
    body = f"y = GatherND<batch_dims = {batch}>(x, places)"
    rewritten(body, {"x": floats(random, *dims)}, lacks="GatherND", places=places)


@pytest.mark.parametrize("reduction", ["none", "add", "max"])
def test_scatter_nd_at_constant_places(rewritten, random, reduction):
    dims = sizes(random, random.integers(1, 5), 2, 5)
    depth = random.integers(1, len(dims) + 1)
    places = random.permutation(np.argwhere(np.ones(dims[:depth])))[: random.integers(1, 7)]
    places -= np.array(dims[:depth]) * random.integers(2)
    feeds = {"x": floats(random, *dims), "u": floats(random, len(places), *dims[depth:])}
    body = f'y = ScatterND<reduction = "{reduction}">(x, places, u)'
    rewritten(body, feeds, lacks="ScatterND", places=places)


def test_elements_at_constant_places(rewritten, random):
    dims = sizes(random, random.integers(1, 5), 2, 5)
    axis = int(random.integers(-len(dims), len(dims)))
    places = np.argsort(floats(random, *dims), axis).take([0, 1], axis)
    body = f"""g = GatherElements<axis = {axis}>(x, p) n = Neg(g)
        y = ScatterElements<axis = {axis}>(x, p, n)"""
    rewritten(body, {"x": floats(random, *dims)}, lacks="GatherElements ScatterElements", p=places)


def test_a_strided_assignment_gathers_along_its_own_axis(rewritten, random):
    places = np.stack(np.indices((4, 6, 5)), -1) * [1, 1, 2]
    feeds = {"x": floats(random, 4, 6, 10), "u": floats(random, 4, 6, 5)}
    made = rewritten("y = ScatterND(x, p, u)", feeds, lacks="ScatterND", p=places)
    assert max(np.prod(tensor.dims) for tensor in made.proto().graph.initializer) == 10


def test_steps_and_repeats_as_gathers(rewritten, random):
    target = """rules = [
        {operators = ["Slice"], forms = ["strided"], fate = "cpu"},
        {operators = ["Expand", "Tile"], fate = "cpu"},
    ]"""
    weights = {"s": random.integers(0, 2, 2), "e": np.array([9, 9]), "axes": np.array([-1, 0])}
    weights |= {
        "k": random.integers(1, 4, 2),
        "r": random.integers(1, 3, 3),
        "to": np.array([2, 1, 1, 1]),
    }
    body = "a = Slice(x, s, e, axes, k) b = Tile(a, r) y = Expand(b, to)"
    rewritten(body, {"x": floats(random, *sizes(random, 3, 2, 7))}, target=target, **weights)


MASKED = "m = Less(k, zero) n = NonZero(m) i = Transpose(n) g = GatherND(x, i)"


def masked_feeds(random, rest):
    outer = sizes(random, random.integers(1, 4), 2, 4)
    return {"x": floats(random, *outer, *rest), "k": floats(random, *outer)}


@pytest.mark.parametrize(
    ("rest", "update"),
    [
        ((), "a = Log(g) u = Mul(a, g)"),
        ((), "a = Neg(g) s = Shape<end = 1>(i) u = Expand(a, s)"),
        ((), "s = Shape<end = 1>(i) u = Expand(zero, s)"),
        ((3,), "a = MatMul(g, w) u = Softmax(a)"),
        ((3, 3), "u = Add(g, w)"),
    ],
)
@pytest.mark.parametrize("reduction", ["none", "add"])
def test_a_masked_update_is_a_where(rewritten, random, rest, update, reduction):
    body = f'{MASKED} {update} y = ScatterND<reduction = "{reduction}">(x, i, u)'
    weights = {"zero": np.float32(0), "w": (3, 3)}
    made = rewritten(body, masked_feeds(random, rest), lacks="NonZero ScatterND", **weights)
    assert made.gears[0].dynamic_tensors == 0


@pytest.mark.parametrize(
    "update",
    ["u = Softmax<axis = 0>(g)", "u = CumSum(g, axis)", "u = Slice(g, last, least, axes, last)"],
)
def test_an_update_that_mixes_its_rows_stays(rewritten, update):
    weights = {"zero": np.float32(0), "axis": np.array(0), "axes": np.array([0])}
    weights |= {"last": np.array([-1]), "least": np.array([-999])}
    body, feeds = (
        f"{MASKED} {update} y = ScatterND(x, i, u)",
        masked_feeds(np.random.default_rng(0), ()),
    )
    rewritten(body, feeds, lacks="ScatterND", left=["ScatterND"], **weights)


def test_a_counted_loop_with_a_branch_inside(rewritten, random):
    body = """y, z = Loop(count, "", x) <body = b (int64 i, bool c, float[2, 3] s)
        => (bool go, float[2, 3] t, float[2, 3] item) {
        odd = Mod(i, two) is_odd = Cast<to = 9>(odd) go = Identity(c) item = Neg(s)
        t = If(is_odd) <then_branch = p () => (float[2, 3] u) { u = Tanh(s) },
                        else_branch = q () => (float[2, 3] v) { v = Add(s, x) }>
    }>"""
    weights = {"count": random.integers(1, 6, ()), "two": np.array(2)}
    made = rewritten(body, {"x": floats(random, 2, 3)}, lacks="If Loop", outputs="y z", **weights)
    assert "Where" not in made.ops()


@pytest.mark.parametrize(("op", "gates", "outputs"), [("LSTM", 4, "y h c"), ("RNN", 1, "y h")])
def test_recurrent_steps(rewritten, random, op, gates, outputs):
    direction = str(random.choice(["forward", "reverse", "bidirectional"]))
    ways, rows = 1 + (direction == "bidirectional"), gates * 3
    others = random.choice(["", ", b", ', b, "", first' + ", first" * (op == "LSTM")])
    given = attributes(direction=direction, hidden_size=3)
    body = f"{outputs.replace(' ', ', ')} = {op}{given}(x, w, r{others})"
    weights = {"w": (ways, rows, 4), "r": (ways, rows, 3), "b": (ways, 2 * rows)}
    feeds = {"x": floats(random, random.integers(1, 5), 2, 4), "first": floats(random, ways, 2, 3)}
    rewritten(body, feeds, lacks=op, outputs=outputs, **weights)


def test_a_scan(rewritten, random):
    names = "scan_input_axes scan_output_axes scan_input_directions scan_output_directions"
    given = attributes(**{name: [int(random.integers(2))] for name in names.split()})[1:-1]
    body = f"""y, z = Scan(first, x) <num_scan_inputs = 1, {given},
        body = b (float[3] s, float[3] row) => (float[3] t, float[3] item) {{
            t = Add(s, row) item = Mul(s, row)
        }}>"""
    rewritten(body, {"x": floats(random, 3, 3)}, lacks="Scan", outputs="y z", first=(3,))


@pytest.mark.parametrize(
    ("branch", "left"),
    [("Log(x)", []), ("GatherElements(x, i)", ["If"]), ("Concat<axis = 0>(x, x)", ["If"])],
)
@pytest.mark.parametrize("is_taken", [False, True])
def test_both_branches_run_only_if_neither_can_fail(rewritten, branch, left, is_taken):
    body = f"""y = If(c) <then_branch = p () => (float[?] u) {{ u = {branch} }},
                          else_branch = q () => (float[?] v) {{ v = Neg(x) }}>"""
    feeds = {
        "x": np.float32([-1, 2]),
        "c": np.array(is_taken),
        "i": np.array([0, 1 if is_taken else 9]),
    }
    rewritten(body, feeds, lacks="If", left=left)


def test_logic_as_arithmetic(rewritten, random):
    lines, names = ["a = Cast<to = 9>(i)", "b = Less(x, half)"], ["a", "b", "c"]
    for at in range(5):
        op = random.choice(["And", "Or", "Xor", "Not"])
        operands = [names[-1], random.choice(names)][: 1 if op == "Not" else 2]
        lines.append(f"v{at} = {op}({', '.join(operands)})")
        names.append(f"v{at}")
    lines.append("y = Where(v4, half, two) z = Cast<to = 1>(v3)")
    feeds = {
        "i": random.integers(-2, 3, (3, 1)),
        "x": floats(random, 3, 4),
        "c": floats(random, 4) > 0,
    }
    weights = {"half": np.float32(0.5), "two": np.float32(2)}
    rewritten(" ".join(lines), feeds, lacks="And Not Or Xor Where", outputs="y z", **weights)


@pytest.mark.parametrize(
    ("body", "lacks"),
    [
        ("y = Reciprocal(x)", "Reciprocal"),
        ("n = Neg(x) e = Exp(n) s = Add(e, one) y = Reciprocal(s)", "Exp"),
        ("e = Exp(x) s = Add(one, e) y = Div(z, s)", "Exp"),
        ("y = Min(x, z, one)", "Min"),
        ("y = Mean(x, z, x)", "Mean"),
        ("y = Sigmoid(x)", "Sigmoid"),
        ("y = Gelu(x)", "Gelu"),
        ('y = Gelu<approximate = "tanh">(x)', "Gelu"),
        ("y = Mish(x)", "Mish"),
        ("y = Trilu(x)", "Trilu"),
        ('y = Einsum<equation = "...ij,kj->...ki">(x, z)', "Einsum"),
    ],
)
def test_identities(rewritten, random, body, lacks):
    dims = sizes(random, random.integers(2, 5))
    feeds = {"x": floats(random, *dims), "z": floats(random, *dims[-2:])}
    rewritten(body, feeds, lacks=lacks, opset=20, one=np.float32(1))


def test_empty_tensors_and_allowzero_go(rewritten, random):
    axis = int(random.integers(-3, 3))
    empty = [0 if at == axis % 3 else 2 for at in range(3)]
    body = f"""e = Relu(past) a, b = Split<axis = {axis}>(x, parts)
        c = Concat<axis = {axis}>(e, a, b, x) y = Reshape<allowzero = 1>(c, flat)"""
    target = 'rules = [{forms = ["empty"], fate = "cpu"}, {attributes.allowzero = 1, fate = "cpu"}]'
    feeds = {"x": floats(random, 2, 2, 2), "past": floats(random, *empty)}
    rewritten(body, feeds, target=target, parts=np.array([0, 2]), flat=np.array([16]))


@pytest.mark.parametrize(
    "masking",
    [
        "w = Where(m, s, low) y = Softmax(w)",
        "w = Where(m, zero, low) a = Add(s, w) y = Softmax(a)",
        """f = Cast<to = 1>(m) n = Sub(one, f) w = Mul(n, low) b = Add(w, bias) a = Add(s, b)
        y = Softmax(a)""",
        "w = Where(m, zero, none) a = Add(w, s) p = Softmax(a) n = IsNaN(p) y = Where(n, zero, p)",
        "w = Where(m, zero, low) a = Add(w, s) p = Softmax(a) n = IsNaN(p) y = Where(n, zero, p)",
        "w = Where(earlier, zero, low) a = Add(w, own) b = Add(s, a) y = Softmax(b)",
    ],
)
def test_finite_masks_keep_even_rows_that_are_wholly_masked(rewritten, random, masking):
    mask = floats(random, 2, 4, 4) > 0
    mask[0, 0] = False
    own = np.float32([0, -np.inf, 0, -np.inf])
    feeds = {
        "x": floats(random, *sizes(random, random.integers(2)), 2, 4, 4),
        "m": mask,
        "own": own,
    }
    numbers = {"zero": 0, "one": 1, "none": -np.inf, "low": random.choice([-1e9, -3.4e38])}
    weights = {name: np.float32(number) for name, number in numbers.items()}
    weights |= {"bias": (4, 4), "earlier": np.tri(4, dtype=bool)}
    target = 'rules = [{forms = ["huge-constant"], fate = "wrong"}]'
    made = rewritten(f"s = MatMul(x, x) {masking}", feeds, target=target, **weights)
    assert "masks are made finite" in made.gears[0].notes[0]


@pytest.mark.parametrize("domain", ["", "com.microsoft."])
@pytest.mark.parametrize("dtype", [np.int16, np.uint16])
def test_quantisers_of_16_bits_are_a_clip(rewritten, random, domain, dtype):
    body = f"q = {domain}QuantizeLinear(x, s, z) y = {domain}DequantizeLinear(q, s, z)"
    weights = {"s": np.float32(3e-5), "z": dtype(random.integers(30000))}
    feeds, target = {"x": floats(random, 9, 9)}, 'types = ["float32"]'
    made = rewritten(body, feeds, target=target, opset=21, atol=1.6e-5, **weights)
    assert (made.ops(), "half a step" in made.gears[0].notes[0]) == ({"Clip": 1}, True)


@pytest.mark.parametrize("domain", ["", "com.microsoft."])
def test_scales_per_channel(rewritten, random, domain):
    dims, axis = sizes(random, 3, 2, 5), int(random.integers(-3, 3))
    body = f"""q = {domain}QuantizeLinear<axis = {axis}>(x, s, z)
        y = {domain}DequantizeLinear<axis = {axis}>(q, s, z)"""
    weights = {
        "s": np.float32(random.uniform(0.01, 0.1, dims[axis])),
        "z": np.int8(sizes(random, dims[axis])),
    }
    lacks = f"{domain}QuantizeLinear {domain}DequantizeLinear"
    rewritten(body, {"x": floats(random, *dims)}, lacks=lacks, **weights)


def test_a_table_of_bytes(rewritten, random):
    body = f"g = Gather<axis = {random.integers(2)}>(t, i) y = DequantizeLinear(g, s, z)"
    weights = {
        "t": random.integers(0, 256, (5, 5), np.uint8),
        "s": np.float32(0.1),
        "z": np.uint8(7),
    }
    rewritten(body, {"i": random.integers(0, 5, sizes(random, 2))}, target="qnn", **weights)


@pytest.mark.parametrize(
    ("op", "shape", "scales"),
    [("MatMul", (4, 3), (3,)), ("MatMul", (4, 3), ()), ("Conv", (2, 3, 2), ())],
)
def test_dynamic_quantisation(rewritten, random, op, shape, scales):
    body = f"""q, s, z = DynamicQuantizeLinear(x) p = {op}Integer(q, w, z, wz) f = Cast<to = 1>(p)
        both = Mul(s, ws) y = Mul(f, both)"""
    weights = {
        "w": random.integers(0, 256, shape, np.uint8),
        "wz": random.integers(0, 256, scales, np.uint8),
    }
    weights["ws"] = np.asarray(random.uniform(0.001, 0.01, scales), np.float32)
    feeds = {"x": floats(random, 2, 3, 4) + np.float32(random.choice([-9, 0, 9]))}
    rewritten(body, feeds, lacks="DynamicQuantizeLinear", atol=1e-4, **weights)


def test_a_mask_made_by_logic_is_finite_too(rewritten, random):
    body = """s = MatMul(x, x) b = Cast<to = 9>(keep) m = And(b, earlier) w = Where(m, zero, low)
        a = Add(s, w) p = Softmax(a) n = IsNaN(p) y = Where(n, zero, p)"""
    weights = {"zero": np.float32(0), "low": np.float32(-3e38), "earlier": np.tri(4, dtype=bool)}
    feeds = {"x": floats(random, 4, 4), "keep": random.integers(0, 2, 4)}
    rewritten(body, feeds, target="rknn", left=["Cast"], **weights)
