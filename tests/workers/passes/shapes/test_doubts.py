"""Exports that can be read in two ways: refused, taken on the user's word, or settled by data."""

import numpy as np
import pytest

import gearsweep
from gearsweep_workers.passes.shapes.resize import trial
from support.graphs import convert, noise, parse, run
from support.sized_heads import OTHERS, PLAIN, SETTLED, built
from support.zoos import invoke

OWN = 20, 20
SIZES = (20, 40), (30, 10)
HEADS = SETTLED | OTHERS


def sample(head, size, batch=1):
    x = noise({"x": (batch, 4, *size)})["x"]
    truth = built(head, *size)
    return {"x": x, "y": np.concatenate([run(truth, {"x": each[None]})["y"] for each in x])}


def golden(tmp_path, head, *sizes, batch=1):
    (folder := tmp_path / "data").mkdir(exist_ok=True)
    for size in sizes:
        np.savez(folder / f"{size[0]}x{size[1]}.npz", **sample(head, size, batch))
    return str(folder)


def made(head, tmp_path, *sizes, own=OWN, **options):
    """Say which gears were made, and hold each of those to the head that is built at its size."""
    gears = [{"x": [1, 4, *size]} for size in sizes]
    converted = convert(built(head, *own), tmp_path, *gears, verify=False, **options)
    for index, (size, row) in enumerate(zip(sizes, converted.gears, strict=True)):
        assert row.error_kind in (None, "unsupported", "invalid_gear"), row.error
        if row.status == "ok":
            truth = sample(head, size)
            got = run(converted.path(index), truth)["y"]
            np.testing.assert_allclose(got, truth["y"], rtol=1e-3, atol=1e-4, strict=True)
    return [row.error or True for row in converted.gears]


@pytest.mark.parametrize("name", HEADS)
def test_a_head_that_hides_its_size_gives_no_wrong_gear(name, tmp_path):
    assert set(made(HEADS[name], tmp_path, *SIZES)) != {True}


@pytest.mark.parametrize("name", PLAIN)
def test_a_head_with_one_reading_needs_no_flag(name, tmp_path):
    assert made(PLAIN[name], tmp_path, (30, 10)) == [True]


@pytest.mark.parametrize("name", SETTLED)
def test_a_golden_result_at_a_third_size_settles_the_doubts(name, tmp_path):
    is_shorter = "rows" in name or "window" in name
    third, size = ((20, 16), (20, 8)) if is_shorter else ((30, 60), (20, 40))
    data = golden(tmp_path, SETTLED[name], third)
    assert made(SETTLED[name], tmp_path, size, data=data) == [True]


@pytest.mark.parametrize("name", HEADS)
def test_a_golden_result_near_the_sources_size_leads_to_no_wrong_gear(name, tmp_path):
    near = (20, 25 if "five groups" in name else 24 if "groups" in name else 21)
    made(HEADS[name], tmp_path, *SIZES, data=golden(tmp_path, HEADS[name], near))


def warp(n):
    """As in PWC-Net: each coordinate is divided by its own side, less one."""
    rows, columns = np.indices((n.h, n.w), float)
    pairs = (columns, n.w - 1.0), (rows, n.h - 1.0)
    return n.join(*(n.op("Div", n.op("Add", "x", grid), side) for grid, side in pairs))


@pytest.mark.parametrize("side", [4, 7, 256])
def test_an_everyday_number_may_be_a_size(side, tmp_path):
    assert made(warp, tmp_path, (8, 12), own=(side, side)) != [True]
    data = golden(tmp_path, warp, (10, 6))
    assert made(warp, tmp_path, (8, 12), own=(side, side), data=data) == [True]


@pytest.mark.parametrize("side", [3, 6, 7])
def test_the_numbers_of_a_hard_swish_are_no_sizes(side, tmp_path):
    def swish(n):
        return n.op("Div", n.op("Mul", "x", n.relu6(n.op("Add", "x", 3.0))), 6.0)

    assert made(swish, tmp_path, (8, 12), own=(side, side)) == [True]


def test_a_refusal_gives_each_doubt_and_both_ways_out(tmp_path):
    [error] = made(lambda n: n.join(n.top(4), n.cut(-2)), tmp_path, (20, 40))
    for words in ("takes 4 of 20", "takes -2: of", "--change-fixed-dims", "--data"):
        assert words in error


def test_a_golden_result_that_fits_two_readings_settles_nothing(tmp_path):
    data = golden(tmp_path, warp, (10, 10))
    square, oblong = made(warp, tmp_path, (12, 12), (8, 12), data=data)
    assert square is True
    assert "do not tell the readings apart" in oblong


def test_a_golden_result_that_says_nothing_settles_nothing(tmp_path):
    def dead(n):
        return n.op("Mul", OTHERS["repeated up to sixty"](n), 0.0)

    [error] = made(dead, tmp_path, (20, 10), data=golden(tmp_path, dead, (20, 19)))
    assert "Tile" in error and "any other size" in error


@pytest.mark.parametrize("word", [False, True])
def test_a_golden_result_that_no_reading_fits_refuses(word, tmp_path):
    data = golden(tmp_path, lambda n: n.op("Sin", n.mean("x")), (20, 30))
    [error] = made(SETTLED["mean"], tmp_path, (20, 40), data=data, change_fixed_dims=word)
    assert "no reading" in error and "20x30.npz" in error


def test_a_golden_result_shows_an_adaptive_pool_that_left_no_trace(tmp_path):
    def head(n):
        return n.pool("MaxPool", n.w // 10, n.w // 10)

    [error] = made(head, tmp_path, (20, 40), data=golden(tmp_path, head, (20, 30)))
    assert "no reading" in error


def test_a_trial_ends_at_its_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(trial, "MOST_TRIALS", 2)
    [error] = made(warp, tmp_path, (8, 12), data=golden(tmp_path, warp, (10, 6)))
    assert "of the 2 that there was time for" in error


def test_a_doubt_in_every_layer_is_settled_at_once(tmp_path):
    def layers(n):
        for _ in range(12):
            n.add(n.mean(n.cut(-(n.w // 5))))
        return n.x

    assert made(layers, tmp_path, (20, 40), data=golden(tmp_path, layers, (20, 60))) == [True]


def test_a_split_with_no_likelier_reading_takes_data_and_not_the_users_word(tmp_path):
    def head(n):
        return n.folded(5, n.w // 5)

    [error] = made(head, tmp_path, (20, 40), change_fixed_dims=True)
    assert "--data" in error and "--change-fixed-dims" not in error
    assert made(head, tmp_path, (20, 40), data=golden(tmp_path, head, (20, 30))) == [True]


def test_a_golden_result_for_another_pin_is_passed_over(tmp_path):
    model = parse(
        """g (float[1,8] x, float gain) => (float[1,1] y) <int64[1] one = {1}, float n = {8}> {
            s = ReduceSum(x, one) m = Div(s, n) y = Mul(m, gain) }"""
    )
    (data := tmp_path / "data").mkdir()
    x = noise({"x": (1, 12)})["x"]
    for gain in (3, 5):
        np.savez(data / f"{gain}.npz", x=x, gain=gain, y=gain * x.mean(1, keepdims=True))
    converted = convert(model, tmp_path, {"x": [1, 16]}, data=str(data), pin={"gain": 5})
    assert run(converted.path(), {"x": np.ones((1, 16), "f")})["y"] == 5


@pytest.mark.usefixtures("in_process")
def test_the_flags_and_the_notes(tmp_path):
    head, path = SETTLED["top fifth"], tmp_path / "m.onnx"
    path.write_bytes(built(head, *OWN).SerializeToString())

    def notes(*flags):
        out = str(tmp_path / flags[0])
        result = invoke("convert", str(path), "--out", out, "--input-shape=x:2,4,20,40", *flags)
        assert "not used" not in result.output
        [row] = gearsweep.load(out).gears.to_pylist()
        return " ".join(row["notes"])

    flags = "--change-fixed-dims", "--batch-axes", "x=0", "--tolerance", "0.01"
    assert "it stays as it is, on your word" in notes(*flags)
    data = golden(tmp_path, head, (20, 60), batch=3)
    assert "its K [4] became [8]" in notes("--data", data)
