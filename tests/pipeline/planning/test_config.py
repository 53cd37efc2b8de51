import random
import shlex
import tomllib

import numpy as np
import pytest

import gearsweep
from gearsweep.common.toml_text import toml_value
from gearsweep.planning.config import load_config
from gearsweep_workers.contract.settings import MODEL_KEYS, SWEEP_KEYS
from gearsweep_workers.contract.shorthands import byte_count
from support.zoos import batches, by_model, invoke, make_zoo, write

pytestmark = pytest.mark.usefixtures("in_process")


def test_blocks_override_earlier_blocks_and_flags_and_the_top_level(tmp_path, out):
    zoo = make_zoo(tmp_path / "zoo", "a.onnx", "nlp/b.onnx", "nlp/c[1].onnx")
    config = """
        dynamic-batch-size = [9, 10]
        [[models]]
        match = "**/nlp/*"
        dim = {batch = [2, 3]}
        [[models]]
        match = "nlp/c[1].onnx"
        gears = [{x = [7, 64]}]
    """
    file = write(tmp_path / "c.toml", "\ufeff" + config.replace("\n", "\r\n"))
    sweep = gearsweep.run(zoo, out=out, config=file, dynamic_batch_size="1,4")
    assert [batches(sweep, name) for name in by_model(sweep, "status")] == [[1, 4], [2, 3], [7]]
    assert gearsweep.load(out).settings["models"][1]["gears"] == [{"x": [7, 64]}]


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (
            'dynamic_batchsize = "1"',
            "unknown key 'dynamic_batchsize': did you mean 'dynamic_batch_size'",
        ),
        (
            '[[models]]\nmatch = "*"\nvalues = {x = {rnage = [0, 1]}}',
            "block 1: unknown key 'values.x.rnage'",
        ),
        ('[[models]]\nmatch = "*"\nworkers = 2', "unknown key 'workers'"),
        ("[[models]]\nmerge = true", "needs `match`"),
        ('[models]\nmatch = "*"', "models: Expected `array`"),
        ('weights = "inline"', "choose from shared, embedded"),
        ('gears = [{x = [1, "a"]}]', "gears[0]"),
        ('verify = "no"', "verify: Expected `bool`"),
        ("timeout = 0", "timeout: Expected `float` > 0"),
        ("memory = 8", "give a unit"),
        ('layout = "nchw16"', "nchw16"),
        ('layout = "missing.toml"', "missing.toml"),
        ('dynamic_batch_size = "1,x"', "dynamic_batch_size"),
        ('[[models]]\nmatch = "b*.onnx"', "'b*.onnx' matches no model"),
        ('[compile]\ncommand = ["cc", "{gaer}"]', "{gaer} is no placeholder"),
        ('[compile]\ncommand = "cc {gear}"', "compile.command: Expected `array`"),
        ("merge = ", "line 1"),
        ("gears = " + "[" * 5000, "nested too deeply"),
    ],
    ids=lambda text: text[:30],
)
def test_bad_settings_are_refused_before_anything_is_written(tmp_path, out, config, message):
    zoo = make_zoo(tmp_path / "zoo", "a.onnx")
    result = invoke("run", zoo, "--out", out, "--config", write(tmp_path / "c.toml", config + "\n"))
    assert result.exit_code == 2
    assert message in result.stderr
    assert not out.exists()


def test_a_stray_match_among_good_ones_is_reported(tmp_path, out):
    zoo = make_zoo(tmp_path / "zoo", "a.onnx")
    with pytest.warns(UserWarning, match="'gone.onnx' matches no model"):
        assert gearsweep.run(zoo, out=out, models=[{"match": "a.*"}, {"match": "gone.onnx"}]).ok


def test_a_dim_that_no_model_has_is_refused(tmp_path, out):
    result = invoke("run", make_zoo(tmp_path / "zoo", "a.onnx"), "--out", out, "--dim", "bacth=1,2")
    assert result.exit_code == 2
    assert "no input has a dim named 'bacth'" in result.stderr


def test_known_failures_are_marked(tmp_path, out):
    zoo = make_zoo(tmp_path / "zoo", "a.onnx")
    write(zoo / "broken.onnx", b"")
    sweep = gearsweep.run(zoo, out=out, known_failures=["bro*"])
    assert by_model(sweep, "known_failure") == {"a.onnx": False, "broken.onnx": True}


def test_the_reproduce_command_gives_the_same_failure(tmp_path, out, monkeypatch):
    zoo = make_zoo(tmp_path / "zoo", "sub/it's $(a) model.onnx")
    block = {
        "match": "*",
        "gears": [{"x": [1, 64]}, {"x": [2]}],
        "values": {"x": {"range": [0, 1]}},
    }
    [row] = gearsweep.run(
        zoo, out=out, models=[block], merge=True, layout="nhwc"
    ).models.to_pylist()
    monkeypatch.chdir(tmp_path)
    assert invoke(*shlex.split(row["reproduce"])[1:]).exit_code == 1
    [again] = gearsweep.load("gearsweep-repro").models.to_pylist()
    for column in ("error_kind", "error", "settings_hash", "content_hash"):
        assert again[column] == row[column] is not None


def test_the_reproduce_command_leaves_out_other_models_dims(tmp_path, out):
    text = '<ir_version: 10, opset_import: ["": 18]> g (float[n] x) => (float[n] y) {y = Neg(x)}'
    zoo = make_zoo(tmp_path / "zoo", "a.onnx")
    write(zoo / "b.onnxtxt", text)
    sweep = gearsweep.run(zoo, out=out, dim={"batch": [1], "n": [2]}, input_shape="z:1")
    command = shlex.split(by_model(sweep, "reproduce")["a.onnx"])
    assert invoke(*command[1:], "--out", tmp_path / "again").exit_code == 1


def test_options_may_be_ranges_and_numpy_values():
    wanted = load_config(None, {"dim": {"a": [1, 2], "b": [3]}, "workers": 2})
    given = {"dim": {"a": range(1, 3), "b": np.array([3])}, "workers": np.int64(2)}
    assert load_config(None, given) == wanted


def test_a_quoted_session_option_is_the_dotted_one():
    assert load_config(None, {"ge.inputShape": "x:1"}) == load_config(
        None, {"ge": {"inputShape": "x:1"}}
    )


def test_sizes():
    assert list(map(byte_count, ("8GB", "1.5 gib", "500M", 10**8))) == [8e9, 1.5 * 2**30, 5e8, 1e8]


def test_any_value_survives_being_written_as_toml():
    chance = random.Random(0)

    def text():
        return "".join(chance.choices("a.:\"'\\\n\x00\x7f\u2028é😀 =#", k=chance.randrange(6)))

    def value(depth):
        leaves = [text(), chance.randint(-9, 9), chance.random() * 1e-9, True, float("inf")]
        if depth == 0:
            return chance.choice(leaves)
        return chance.choice([[value(depth - 1)] * 2, {text(): value(depth - 1) for _ in range(2)}])

    for _ in range(300):
        wanted = value(chance.randrange(3))
        assert tomllib.loads(f"v = {toml_value(wanted)}")["v"] == wanted


def test_batch_axes_are_read_from_their_flag():
    top = load_config(None, {"batch_axes": "state:0=1; scales = none;y=-1"}).top
    assert top == {"batch_axes": {"state:0": 1, "scales": "none", "y": -1}}
    with pytest.raises(gearsweep.UsageError, match="not like state=1"):
        load_config(None, {"batch_axes": "state"})


@pytest.mark.parametrize(
    ("key", "short", "full"),
    [
        ("dim", "a=1,2; b = 3 4", {"a": [1, 2], "b": [3, 4]}),
        ("dynamic_image_size", ((64, 64), (96, 96)), "64,64;96,96"),
        ("io_layout", "NHWC;y=NCHW", {"*": "NHWC", "y": "NCHW"}),
        ("require", "static,passed;static", ["passed", "static"]),
        ("passes", "b:f;a:g", ["b:f", "a:g"]),
        ("passes", shlex.quote, ["shlex:quote"]),
        ("out_nodes", ("a:0", "b"), "a:0;b"),
    ],
)
def test_a_shorthand_is_read_as_the_full_form(key, short, full):
    assert load_config(None, {key: short}).top == {key: full}


@pytest.mark.parametrize("key", [*MODEL_KEYS, *SWEEP_KEYS])
def test_no_value_gets_an_error_other_than_a_usage_error(key):
    odd = [-1, 0.5, True, "", "=", "a=1;a=2", [], [None], [[{}]], {}, {"a": None}, {"a": [{}]}]
    refused = 0
    for value in odd:
        try:
            load_config(None, {key: value})
        except gearsweep.UsageError:
            refused += 1
    assert refused
