"""The config that `init` prints has sizes at which each model works."""

import tomllib

import onnx
import pytest

import gearsweep
from gearsweep.commands.starting_config import starting_config
from support import decoders
from support.layouts import parse

_JOINED = "all = Concat<axis = 1>(past_0, x) m = Unsqueeze(mask, last) y = Mul(all, m)"


def decoder(mask):
    return parse(f"""g (float[batch,new,8] x, float[batch,past,8] past_0, float[batch,{mask}] mask)
        => (float[batch,?,8] y) <int64[1] last = {{2}}> {{ {_JOINED} }}""")


def started(proto, folder):
    onnx.save(proto, folder / "m.onnx")
    text = "".join(starting_config([folder / "m.onnx"]))
    (folder / "c.toml").write_text(text)
    sweep = gearsweep.convert(folder / "m.onnx", folder / "out", config=folder / "c.toml")
    (block,) = tomllib.loads(text)["models"]
    del block["match"]
    return text, block, sweep.gears.to_pylist()


@pytest.mark.parametrize(
    ("proto", "wanted"),
    [
        (decoder('"past + new"'), {"dim": {"batch": [1], "new": [1], "past": [63]}}),
        (decoder("total"), {"dim": {"batch": [1], "new": [1], "past": [63], "total": [64]}}),
        (decoder("new"), {"gears": [{"batch": 1, "new": 1, "past": 63, "mask": [1, 64]}]}),
        (
            parse(
                "g (float[n,num_channels,h,w] x) => (float[?,?,?,?] y) { y = Conv(x, k) }",
                k=(2, 4, 1, 1),
            ),
            {"dim": {"n": [1], "num_channels": [4], "h": [224], "w": [224]}},
        ),
        (
            parse(
                "g (float[n,1,h,w] x) => (float[n,2] y) { f = Flatten(x) y = MatMul(f, k) }",
                k=(784, 2),
            ),
            {"dim": {"n": [1], "h": [28], "w": [28]}},
        ),
        (
            parse("g (float[?,?] x) => (float[?,2] y) { y = MatMul(x, k) }", k=(13, 2)),
            {"gears": [{"x": [1, 13]}]},
        ),
        (
            parse("g (float[?,8] x, float[2,?,8] state) => (float[2,?,8] y) { y = Add(x, state) }"),
            {"gears": [{"x": [1, 8], "state": [2, 1, 8]}]},
        ),
    ],
)
def test_the_sizes_suit_the_model(proto, wanted, tmp_path):
    _, block, (gear,) = started(proto, tmp_path)
    assert block == wanted
    assert gear["verification"] == "passed"


def test_a_long_request_takes_a_line_for_each_name(tmp_path):
    names = [f"an_input_with_a_long_name_{number}" for number in range(8)]
    inputs = ", ".join(f"float[?,4] {name}" for name in names)
    proto = parse(f"g ({inputs}) => (float[?,4] y) {{ y = Sum({', '.join(names)}) }}")
    text, block, _ = started(proto, tmp_path)
    assert block == {"gears": [{name: [1, 4] for name in names}]}
    assert max(map(len, text.splitlines())) <= 100


def test_sizes_that_do_not_work_are_not_asked_for(tmp_path):
    proto = parse("g (float[n,t,1] x) => (float[n,37,1] y) { y = Add(x, k) }", k=(37, 1))
    proto.graph.node.insert(0, onnx.helper.make_node("Concat", ["x", "x"], ["twice"], axis=1))
    proto.graph.node[1].input[0] = "twice"
    text, block, _ = started(proto, tmp_path)
    assert block == {}
    assert "# No sizes that were tried work" in text
    assert "# dim = {n = [1], t = [64]}" in text


@pytest.mark.parametrize(
    ("proto", "wanted"),
    [
        (decoders.decoder("sinusoidal"), {"context": 1024, "chunk": [1, 128]}),
        (decoders.decoder(new=1), {"context": 32, "chunk": [1]}),
        (decoders.translator(), {"context": 32, "chunk": [1, 4], "dim": {"source": [64]}}),
    ],
)
def test_a_decoder_gets_a_context_that_it_has_positions_for(proto, wanted, tmp_path):
    _, block, gears = started(proto, tmp_path)
    assert block == wanted
    assert {gear["verification"] for gear in gears} == {"passed"}


def test_a_merged_decoder_with_no_step_gears_gets_its_pin(tmp_path):
    proto = parse("""g (float[n,new,8] x, float[n,past,8] past_0, bool[1] cached)
        => (float[n,?,8] y) {
        y = If(cached) <then_branch = a () => (float[n,?,8] p) { p = Concat<axis = 1>(past_0, x) },
            else_branch = b () => (float[n,?,8] q) { q = Relu(x) }> }""")
    _, block, (gear,) = started(proto, tmp_path)
    assert (block["pin"], gear["dynamic_tensors"]) == ({"cached": True}, 0)


def test_a_size_at_which_every_branch_runs_comes_first(tmp_path):
    proto = parse(
        """g (float[1,t] x, bool wide) => (float[1,?] y) {
        y = If(wide) <then_branch = a () => (float[1,?] p) { p = Add(x, k) },
            else_branch = b () => (float[1,?] q) { q = Relu(x) }> }""",
        k=(1, 576),
    )
    assert started(proto, tmp_path)[1] == {"dim": {"t": [576]}}


def test_inputs_that_differ_in_a_number_share_a_line(tmp_path):
    names = [f"cache_{number}" for number in range(30)]
    inputs = ", ".join(f"float[n,4] {name}" for name in names)
    text, _, _ = started(
        parse(f"g ({inputs}) => (float[n,4] y) {{ y = Sum({', '.join(names)}) }}"), tmp_path
    )
    assert text.count("cache_") == text.count("# cache_* (30 inputs): float32[n,4], open: n") == 1
