"""`Runner` gives the source's result, or says why it cannot."""

import json
import os
import subprocess
import sys

import numpy as np
import onnxruntime
import pytest

from gearsweep import Runner, UsageError
from support.graphs import DECODER, convert, noise, parse, run

ROWS = "g (float[batch, length, 4] x) => (float[batch, ?, 4] y) <int64[1] one = {1}> { %s }"
IMAGES = "g (float[batch, 3, height, 6] x) => (float[batch, 5, height, 6] y) { y = Conv(x, w) }"
SWITCH = """g (float[n] x, bool flip, float[1] scale) => (float[n] y) {
    minus = Neg(x)  chosen = Where(flip, minus, x)  y = Mul(chosen, scale) }"""


def runner(model, tmp_path, *gears, **options):
    converted = convert(model, tmp_path, *gears, **{"check_padding": True} | options)
    assert converted.row.status == "ok", converted.row.error
    return Runner(converted.folder)


def assert_same(served, model, feeds, atol=1e-5):
    got, want = served.run(feeds), run(model, feeds)
    assert list(got) == list(want)
    for name in want:
        np.testing.assert_allclose(got[name], want[name], atol=atol, strict=True)


@pytest.fixture
def opened(monkeypatch):
    """Lists the gears for which a Runner opens a session."""
    names, real = [], onnxruntime.InferenceSession

    def session(path, *others, **options):
        names.extend([] if others else [path.name])
        return real(path, *others, **options)

    monkeypatch.setattr(onnxruntime, "InferenceSession", session)
    return names


def test_a_decoder_is_served_at_every_size_below_its_gears(tmp_path):
    model = parse(DECODER)
    caches = [{"new": 2, "past": 3, "total": 5}, {"new": 4, "past": 8, "total": 12}]
    served = runner(model, tmp_path, *caches, dim={"batch": [1, 3]})
    for seed, (batch, new, past) in enumerate(np.ndindex(3, 4, 9)):
        feeds = noise({"x": (batch + 1, new + 1, 4), "cache": (batch + 1, past, 4)}, seed)
        feeds["mask"] = np.ones((batch + 1, past + new + 1), np.float32)
        assert_same(served, model, feeds)
    feeds = noise({"x": (1, 2, 4), "cache": (1, 2, 4), "mask": (1, 3)})
    with pytest.raises(UsageError, match="axis 1 of 'mask' does not match"):
        served.run(feeds)


def test_the_cheapest_gear_is_taken_and_its_session_kept(tmp_path, opened):
    model = parse(ROWS % "y = MatMul(x, w)", w=(4, 4))
    served = runner(model, tmp_path, *({"x": [b, n, 4]} for b, n in [(4, 16), (1, 16), (4, 2)]))
    for shape in [(1, 9, 4), (1, 2, 4), (1, 16, 4), (2, 3, 4), (3, 1, 4)]:
        assert_same(served, model, noise({"x": shape}))
    assert opened == ["gear_1.onnx", "gear_2.onnx", "gear_0.onnx"]


@pytest.mark.parametrize(
    ("body", "options", "feeds", "message"),
    [
        (
            "y = Softmax<axis = 1>(x)",
            {},
            {"x": (1, 5, 4)},
            "padding length is not known to be safe",
        ),
        ("y = Concat<axis = 1>(x, x)", {}, {"x": (1, 5, 4)}, "padding length is not known"),
        ("y = Neg(x)", {"check_padding": False}, {"x": (1, 5, 4)}, "with --check-padding"),
        ("y = Neg(x)", {}, {"x": (1, 9, 4)}, r"'x' is \[1, 9, 4\], and it takes \[1, 8, 4\]"),
        ("y = Neg(x)", {}, {"x": (1, 8, 3)}, "axis 2 of 'x' is 1 short"),
        ("y = Neg(x)", {}, {"x": (8, 4)}, r"'x' is \[8, 4\]"),
        ("y = Neg(x)", {}, {}, "it needs 'x'"),
        ("y = Neg(x)", {}, {"x": (1, 8, 4), "z": (1,)}, r"no gear takes \['z'\]"),
    ],
)
def test_what_fits_no_gear_is_refused(tmp_path, body, options, feeds, message):
    model = parse(ROWS % body)
    served = runner(model, tmp_path, {"x": [1, 4, 4]}, {"x": [1, 8, 4]}, **options)
    assert_same(served, model, noise({"x": (1, 8, 4)}))
    with pytest.raises(UsageError, match=message):
        served.run(noise(feeds))


def test_an_output_that_grows_by_another_amount_is_not_guessed_at(tmp_path):
    text = "g (float[n, 4] x) => (float[?] y) <int64[1] flat = {-1}> { y = Reshape(x, flat) }"
    served = runner(parse(text), tmp_path, {"n": 2}, {"n": 8})
    with pytest.raises(UsageError, match="'y' cannot be cropped"):
        served.run(noise({"x": (5, 4)}))


def test_transposed_ports_are_served_in_the_sources_layout(tmp_path):
    model, dims = parse(IMAGES, w=(5, 3, 1, 1)), {"batch": [1, 4], "height": [3, 8]}
    served = runner(model, tmp_path, dim=dims, layout="nhwc", io_layout="NHWC")
    [listing] = tmp_path.rglob("gears.json")
    assert json.loads(listing.read_text())["gears"][0]["inputs"][0]["shape"] == [1, 3, 6, 3]
    for shape in [(1, 3, 3, 6), (2, 3, 5, 6), (4, 3, 1, 6)]:
        assert_same(served, model, noise({"x": shape}))


def test_inputs_are_rounded_to_narrow_ports_but_never_overflow(tmp_path):
    model = parse(IMAGES, w=(5, 3, 1, 1))
    dims = {"batch": [1, 4], "height": [3]}
    served = runner(model, tmp_path, dim=dims, precision="fp16", input_fp16_nodes="x")
    assert_same(served, model, noise({"x": (2, 3, 3, 6)}), atol=0.02)
    with pytest.raises(UsageError, match="float16 cannot hold"):
        served.run({"x": np.full((1, 3, 3, 6), 1e6, np.float32)})


def test_integers_are_neither_wrapped_nor_truncated(tmp_path):
    served = runner(parse("g (int32[n] x) => (int32[n] y) { y = Neg(x) }"), tmp_path, {"n": 2})
    assert served.run({"x": [1, 2]})["y"].tolist() == [-1, -2]
    for values in ([1, 2**40], [1, 2.5], ["a", "b"]):
        with pytest.raises(UsageError, match="int32"):
            served.run({"x": values})


def test_pins_choose_the_gear(tmp_path):
    model, gears = parse(SWITCH), [{"n": n, "pin": {"flip": n == 4}} for n in (4, 8)]
    served = runner(model, tmp_path, *gears, pin={"scale": 0.1})
    feeds = noise({"x": (4,)}) | {"scale": np.full(1, 0.1, np.float32)}
    for flip in (True, False):
        assert_same(served, model, feeds | {"flip": np.array(flip)})
    np.testing.assert_allclose(served.run({"x": np.ones(4), "flip": True})["y"], -0.1, rtol=1e-6)
    with pytest.raises(UsageError, match=r"feed \['flip'\] too"):
        served.run(feeds)
    with pytest.raises(UsageError, match=r"'scale' is pinned to 0\.1"):
        served.run(feeds | {"flip": True, "scale": np.ones(1, np.float32)})


def test_a_folder_that_cannot_be_served_is_refused(tmp_path):
    with pytest.raises(UsageError, match="folder of one model"):
        Runner(tmp_path)
    gear = {"gear": 0, "path": "gear_0.onnx", "inputs": [], "outputs": []}
    (tmp_path / "gears.json").write_text(json.dumps({"gears": [gear], "padding": None}))
    with pytest.raises(UsageError, match="earlier release"):
        Runner(tmp_path)


def test_it_imports_little_and_turns_telemetry_off_first(tmp_path):
    folder = convert(parse(ROWS % "y = Neg(x)"), tmp_path, {"x": [1, 1, 4]}).folder
    program = """if True:
        import os, sys, gearsweep
        def watch(event, arguments):
            if event == "import" and arguments[0] == "onnxruntime":
                print(os.environ.get("ORT_DISABLE_TELEMETRY"))
        sys.addaudithook(watch)
        gearsweep.Runner(sys.argv[1]).run({"x": [[[1, 2, 3, 4]]]})
        print({"ray", "onnx", "pyarrow"}.intersection(sys.modules))
    """
    env = {key: value for key, value in os.environ.items() if key != "ORT_DISABLE_TELEMETRY"}
    said = subprocess.check_output([sys.executable, "-c", program, folder], env=env, text=True)
    assert said.split() == ["1", "set()"]
