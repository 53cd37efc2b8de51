import random

import numpy as np
import onnx
import pytest

from gearsweep_workers.contract.options import ModelOptions
from gearsweep_workers.files.members import Member
from gearsweep_workers.reduction import files, weights
from gearsweep_workers.reduction.search import Search
from support.graphs import LONG, all_nodes, parse, run


def reduced(model, tmp_path, is_failure, width=2):
    """Return the smallest model with its inputs, and the number of checks, holding each to ONNX."""
    onnx.save(model, path := tmp_path / "source.onnx")
    checks = []

    def written(specimen):
        assert files.write_specimen(specimen, tmp_path)
        proto = onnx.load(tmp_path / files.MODEL)
        onnx.checker.check_model(proto, full_check=True)
        return proto, dict(np.load(tmp_path / files.INPUTS))

    def fails(specimens):
        checks.extend(specimens)
        return [bool(is_failure(*written(each))) for each in specimens]

    start = files.read_specimen(Member("m", path), ModelOptions(), tmp_path / "scratch")
    assert fails([start]) == [True]
    search = Search(start, fails, width)
    search.run()
    return *written(search.best), len(checks), list(map(str, weights.own_weights(search.best)))


def ops(proto):
    return [node.op_type for node in all_nodes(proto.graph)]


@pytest.mark.parametrize("seed", range(100 if LONG else 6))
def test_just_the_nodes_that_matter_are_left(seed, tmp_path):
    chance = random.Random(seed)
    culprits = chance.sample(["Erf", "Floor", "Softsign"], chance.randint(1, 3))
    kinds = [*chance.choices(["Sin", "Neg", "Add", "Mul"], k=chance.randint(1, 200)), *culprits]
    chance.shuffle(kinds)
    lines = []
    for at, op in enumerate(kinds):
        other = f", v{chance.randint(0, at)}" * (op in ("Add", "Mul"))
        lines.append(f"v{at + 1} = {op}(v{at}{other})")
    model = parse(f"g (float[N,32] v0) => (float[N,32] v{len(kinds)}) {{ {' '.join(lines)} }}")
    proto, _, checks, _ = reduced(
        model, tmp_path, lambda proto, _: set(ops(proto)) >= set(culprits), chance.randint(1, 4)
    )
    assert sorted(ops(proto)) == sorted(culprits)
    assert checks <= 60


def test_cut_tensors_keep_their_real_values(tmp_path):
    text = """g (float[4] x) => (float[4] y) <float far = {1000}> {
        a = Abs(x)  b = Add(a, far)  c = Sqrt(b)  d = Mul(c, c)  e = Exp(d)  y = Neg(e) }"""

    def overflows(proto, feeds):
        return any(np.isinf(y).any() for y in run(proto, feeds).values()) and "Exp" in ops(proto)

    def needs_the_real_values(proto, feeds):
        return overflows(proto, feeds) and ("d" not in feeds or np.ptp(feeds["d"]) < 10)

    proto, feeds, _, own_weights = reduced(parse(text), tmp_path, needs_the_real_values)
    assert (ops(proto), own_weights) == (["Exp"], ["d"])
    assert (feeds["d"] > 999).all()


def test_nodes_between_two_that_must_be_joined_are_bypassed(tmp_path):
    text = """g (float[2,64] x) => (float[2,64] y) {
        a = Sin(x)  b = MatMul(a, v)  c = Relu(b)  d = Abs(c)  e = MatMul(d, w)  y = Neg(e) }"""
    model = parse(
        text, **dict.fromkeys("vw", np.random.default_rng(0).random((64, 64), "f") * 1e22)
    )

    def overflows(proto, feeds):
        ones = {name: np.ones_like(x) for name, x in feeds.items()}
        return any(np.isinf(y).any() for y in run(proto, ones).values())

    proto, feeds, _, own_weights = reduced(model, tmp_path, overflows)
    assert (ops(proto), own_weights) == (["MatMul", "MatMul"], [])
    assert [x.shape for x in feeds.values()] == [(2, 1)]
    first = onnx.numpy_helper.to_array(model.graph.initializer[0])[0, 0]
    assert first not in [onnx.numpy_helper.to_array(t).item() for t in proto.graph.initializer]


def test_a_weight_or_a_size_that_the_failure_needs_stays(tmp_path):
    text = "g (float[40,32] x) => (float[40,50] y) { a = MatMul(x, v)  y = MatMul(a, w) }"
    model = parse(text, v=(32, 24), w=(24, 50))
    corner = onnx.numpy_helper.to_array(model.graph.initializer[1])[0, 0]

    def has_it(proto, _):
        weights = map(onnx.numpy_helper.to_array, proto.graph.initializer)
        return any(w[0, 0] == corner and w.shape[1] == 50 for w in weights)

    proto, feeds, _, own_weights = reduced(model, tmp_path, has_it)
    assert (ops(proto), own_weights, feeds["a"].shape) == (["MatMul"], ["w"], (1, 1))


NESTED = """g (float[3,16] x, bool c) => (float[3,16] y, float[3,16] all) <int64 two = {2}> {
    a = Neg(x)
    y = Loop(two, , a) <body = trip (int64 i, bool go, float[3,16] s) => (bool on, float[3,16] t) {
        on = Identity(go)  u = Sin(s)
        t = If(c) <
            then_branch = yes () => (float[3,16] p) { m = Cos(u)  n = Erf(m)  p = Add(n, a) },
            else_branch = no () => (float[3,16] q) { q = Abs(u) }> }>
    all = Scan(a) <num_scan_inputs = 1, body = row (float[16] r) => (float[16] o) {
        f = Floor(r)  o = Tanh(f) }> }"""


@pytest.mark.parametrize("culprit", ["Erf", "Floor"])
def test_subgraphs_are_entered(culprit, tmp_path):
    proto, feeds, *_ = reduced(parse(NESTED), tmp_path, lambda proto, _: culprit in ops(proto))
    assert ops(proto) == [culprit]
    run(proto, feeds)


def test_a_subgraph_that_the_failure_needs_is_emptied(tmp_path):
    def in_a_branch(proto, _):
        return any("Erf" in ops(onnx.helper.make_model(a.g)) for a in branches(proto))

    def branches(proto):
        return [
            a for node in all_nodes(proto.graph) if node.op_type == "If" for a in node.attribute
        ]

    proto, *_ = reduced(parse(NESTED), tmp_path, in_a_branch)
    assert sorted(set(ops(proto)) - {"Identity"}) == ["Erf", "If"]


SECRET = np.random.default_rng(5).normal(size=(6, 6)).astype("f")
WORDS = [f"secret {n}" for n in range(12)]


def with_attributes(text, domain, **attributes):
    model = parse(text)
    model.opset_import.add(domain=domain, version=1)
    for key, value in attributes.items():
        model.graph.node[0].attribute.append(onnx.helper.make_attribute(key, value))
    return model


def custom(value):
    return with_attributes("g (float[6] x) => (float[6] y) { y = my.Op(x) }", "my", held=value)


def sparse(name):
    values, at = map(onnx.numpy_helper.from_array, (SECRET[0], np.arange(6) * 7))
    values.name = name
    return onnx.helper.make_sparse_tensor(values, at, [6, 6])


def with_sparse_weight():
    model = parse("g (float[6,6] x) => (float[6,6] y) { y = MatMul(x, w) }")
    model.graph.sparse_initializer.append(sparse("w"))
    return model


def with_weight_in_a_function():
    model = parse("g (float[6,6] x) => (float[6,6] y) { y = my.F(x) }")
    nodes = [
        onnx.helper.make_node("Constant", [], ["w"], value=onnx.numpy_helper.from_array(SECRET)),
        onnx.helper.make_node("MatMul", ["a", "w"], ["b"]),
    ]
    model.functions.append(
        onnx.helper.make_function("my", "F", "a", "b", nodes, model.opset_import)
    )
    model.opset_import.add(domain="my", version=1)
    return model


def described():
    text = """g (float[6] x, bool c) => (float[6] y) { y = If(c) <
        then_branch = yes () => (float[6] p) { p = Elu<alpha = 2.0>(x) },
        else_branch = no () => (float[6] q) { q = Add(x, b) }> }"""
    model = parse(text, b=SECRET[0], scale=SECRET[1])
    graph, nodes = model.graph, list(all_nodes(model.graph))
    attributes = [attribute for node in nodes for attribute in node.attribute]
    branches = [attribute.g for attribute in attributes if attribute.HasField("g")]
    for part in (model, graph, *branches, *nodes, *graph.input, *graph.output, *graph.initializer):
        part.doc_string = WORDS[0]
        part.metadata_props.add(key="key", value=WORDS[1])
    for attribute in attributes:
        attribute.doc_string = WORDS[2]
    annotation = graph.quantization_annotation.add(tensor_name="y")
    annotation.quant_parameter_tensor_names.add(key="SCALE_TENSOR", value="scale")
    return model


def plain(body, w):
    return parse(f"g (float[6,6] x, int64[6] i) => (float[6,6] y) {{ {body} }}", w=w)


LINEAR = "g (float[1,6] x) => (float[1,1] y) { y = ai.onnx.ml.LinearRegressor(x) }"
LABELS = "g (string[2] x) => (int64[2] y) { y = ai.onnx.ml.CategoryMapper(x) }"
NUMBERS = np.random.default_rng(6).integers(1 << 20, 1 << 30, (6, 6))
HIDING_PLACES = {
    "rows of a table": ("Erf", lambda: plain("e = Gather(w, i)  y = Erf(e)", SECRET)),
    "copies": ("Erf", lambda: plain("s = Shape(x)  e = Expand(w, s)  y = Erf(e)", SECRET[0])),
    "a small bias": ("Add", lambda: plain("y = Add(x, w)", SECRET[0])),
    "a scalar": ("PRelu", lambda: plain("y = PRelu(x, w)", SECRET[0, :1])),
    "a slope": ("Elu", lambda: plain(f"y = Elu<alpha = {SECRET[0, 0]:.9f}>(x)", SECRET)),
    "int64": ("Gather", lambda: plain("e = Gather(w, i)  y = Cast<to = 1>(e)", NUMBERS)),
    "a sparse weight": ("MatMul", with_sparse_weight),
    "a function": ("MatMul", with_weight_in_a_function),
    "descriptions": ("If Elu Add", described),
    "coefficients": (
        "LinearRegressor",
        lambda: with_attributes(LINEAR, "ai.onnx.ml", coefficients=SECRET[0].tolist()),
    ),
    "a vocabulary": (
        "CategoryMapper",
        lambda: with_attributes(LABELS, "ai.onnx.ml", cats_strings=WORDS, cats_int64s=range(12)),
    ),
    "a float attribute": ("Op", lambda: custom(float(SECRET[0, 0]))),
    "a tensor attribute": ("Op", lambda: custom(onnx.numpy_helper.from_array(SECRET))),
    "a list of tensors": ("Op", lambda: custom([onnx.numpy_helper.from_array(SECRET)])),
    "a sparse attribute": ("Op", lambda: custom(sparse("s"))),
    "a blob": ("Op", lambda: custom(SECRET.tobytes())),
    "a list of blobs": ("Op", lambda: custom([b"", SECRET.tobytes()])),
}


def holds_a_secret(proto, feeds):
    data = proto.SerializeToString() + b"".join(x.tobytes() for x in feeds.values())
    return b"secret" in data or any(x.tobytes() in data for x in (*SECRET.flat, *NUMBERS.flat))


@pytest.mark.parametrize("place", HIDING_PLACES)
def test_what_was_learnt_stays_only_if_the_failure_needs_it_and_is_then_named(place, tmp_path):
    culprits, make = HIDING_PLACES[place]

    def has_culprits(proto, _):
        return set(culprits.split()) <= set(ops(proto))

    proto, feeds, _, own_weights = reduced(make(), tmp_path, has_culprits)
    assert (holds_a_secret(proto, feeds), own_weights) == (False, [])
    *_, own_weights = reduced(make(), tmp_path, lambda *x: has_culprits(*x) and holds_a_secret(*x))
    assert len(own_weights) == 1


@pytest.mark.parametrize("kind", sorted(set(onnx.helper.get_all_tensor_dtypes())))
@pytest.mark.parametrize("shape", [(), (0,), (200,)])
def test_noise_has_the_type_and_the_shape_of_any_weight(kind, shape):
    chance = np.random.default_rng(0)
    real = np.asarray(chance.integers(0, 4, shape)).astype(
        onnx.helper.tensor_dtype_to_np_dtype(kind)
    )
    noise = weights._noise(real, chance)
    assert (noise.dtype, noise.shape) == (real.dtype, real.shape)
    assert real.size < 2 or (noise != real).any()


def test_the_arguments_that_give_shapes_stay(tmp_path):
    text = """g (float[1,1,2,2] x) => (float[1,1,4,6] y) <float[4] s = {1, 1, 2, 3}> {
        y = Resize(x, , s) }"""
    proto, feeds, _, own_weights = reduced(parse(text), tmp_path, lambda *_: True)
    assert (run(proto, feeds)["y"].shape, own_weights) == ((1, 1, 4, 6), [])
