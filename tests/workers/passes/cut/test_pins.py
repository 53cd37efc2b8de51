import numpy as np
import pytest

from gearsweep.cli.flags import as_options
from gearsweep.common.errors import UsageError
from gearsweep.planning.config import load_config
from gearsweep_workers.contract.settings import FLAGS
from support.graphs import convert, noise, parse, run

DECODER = """g (float[B,S,4] x, float[B,P,4] past, bool[1] cached) => (float[B,T,4] present) {
    fresh = Not(cached)
    present = If(fresh) <
        then_branch = prompt () => (float[B,S,4] first) { first = Tanh(x) },
        else_branch = step () => (float[B,T,4] more) {
            new = Tanh(x)  more = Concat<axis = 1>(past, new) }
    > }"""
PROMPT = {"B": 1, "S": 5, "P": 0, "pin": {"cached": False}}
STEP = {"B": 1, "S": 1, "P": 5}
SCALED = """g (float[{batch},3] x, {kind} k) => (float[{batch},3] y) {{
    f = Cast<to = 1>(k)  y = Mul(x, f) }}"""


def scaled(kind, batch="N"):
    return parse(SCALED.format(kind=kind, batch=batch))


def test_one_decoder_gives_a_prompt_and_a_step(tmp_path):
    converted = convert(parse(DECODER), tmp_path, PROMPT, STEP, pin={"cached": True})
    assert [dict(converted.ops(gear)) for gear in (0, 1)] == [
        {"Tanh": 1, "Identity": 1},
        {"Tanh": 1, "Concat": 1, "Identity": 1},
    ]
    assert [[port.name for port in gear.inputs] for gear in converted.gears] == [
        ["x"],
        ["x", "past"],
    ]
    assert converted.assert_passed().output_shapes(1) == {"present": [1, 6, 4]}


def test_gears_with_their_own_pins_are_merged(tmp_path):
    converted = convert(parse(DECODER), tmp_path, PROMPT, STEP, pin={"cached": True}, merge=True)
    merged = converted.folder / converted.row.merged_path
    assert run(merged, noise({"x": (1, 1, 4), "past": (1, 5, 4)}))["present"].shape == (1, 6, 4)
    assert converted.row.merged_verification == "passed"


@pytest.mark.parametrize(
    ("other", "message"),
    [(STEP, "pin the same ones"), (PROMPT | {"pin": {"cached": True}}, "only in their pins")],
)
def test_gears_that_shapes_cannot_tell_apart_are_not_merged(other, message, tmp_path):
    assert convert(parse(DECODER), tmp_path, PROMPT, other, verify=False).row.status == "ok"
    assert message in convert(parse(DECODER), tmp_path, PROMPT, other, merge=True).row.error


@pytest.mark.parametrize(
    ("kind", "batch", "value"),
    [
        ("float", "N", 0.5),
        ("float16[1]", "N", 2),
        ("int64[N,3]", "N", 7),
        ("int32[N,3]", "N", [1, 2, 3]),
        ("uint8[M]", "N", [1, 2, 255]),
        ("bool[1,3]", 1, [1, 0, 1]),
    ],
)
def test_a_value_takes_its_inputs_type_and_the_gears_shape(kind, batch, value, tmp_path):
    gears = [{"x": [size, 3]} for size in (2, 4)]
    converted = convert(scaled(kind, batch), tmp_path, *gears, pin={"k*": value})
    feeds = noise({"x": (4, 3)})
    np.testing.assert_allclose(run(converted.path(1), feeds)["y"], feeds["x"] * value, rtol=1e-6)
    converted.assert_passed()


def test_a_pinned_size_makes_a_gear_static(tmp_path):
    model = parse("g (float[N] x, int64[2] size) => (float[?,?] y) { y = Expand(x, size) }")
    converted = convert(model, tmp_path, {"x": [3], "size": [2]}, pin={"size": [5, 3]})
    assert converted.assert_passed().output_shapes() == {"y": [5, 3]}


@pytest.mark.parametrize(
    ("kind", "pin", "message"),
    [
        ("int64", {"k": 1.5}, "holds 1.5, which int64 cannot"),
        ("uint8", {"k": -1}, "holds -1"),
        ("bool", {"k": 2}, "holds 2"),
        ("float16", {"k": 1e9}, "which float16 cannot"),
        ("float[3]", {"k": [1, 2]}, "does not broadcast to [3]"),
        ("float[2,3]", {"k": [[1], [1, 2]]}, "unequal lengths"),
        ("float[3]", {"k": ["a", 1, 2]}, "not made of numbers"),
        ("string", {"k": 1}, "only tensors of numbers"),
        ("float[N,3]", {"k": 1}, "leaves its size open"),
        ("float", {"j": 1}, "the inputs are ['x', 'k']"),
    ],
)
def test_a_value_that_does_not_fit_is_refused(kind, pin, message, tmp_path):
    row = convert(scaled(kind), tmp_path, pin=pin).row
    assert (row.error_kind, message in row.error) == ("invalid_gear", True), row.error


def test_the_flags_are_read_as_the_config_spells_them():
    given = {"pin": ("a=True", "b:0=1,2;c=[0.5]"), "out_nodes": ("n:0;m:1", "t"), "dim": ()}
    flags = as_options(assignments=(), **dict.fromkeys(FLAGS) | given)
    assert load_config(None, flags).top == {
        "pin": {"a": True, "b:0": [1, 2], "c": [0.5]},
        "out_nodes": "n:0;m:1;t",
    }
    assert load_config(None, {"gears": [PROMPT]}).top == {"gears": [PROMPT]}
    for text in ("a", "a=", "a=yes", "=1"):
        with pytest.raises(UsageError, match="is not like"):
            load_config(None, {"pin": text})
