"""Users' own inputs and golden results, and the gate of `require`."""

import os

import numpy as np
import onnx
import pytest

import gearsweep
from gearsweep_workers.runtimes.ort import Session
from support.graphs import convert, parse, run
from support.zoos import invoke

ROOT = "g (float[N,4] x) => (float[N,4] y) <float k = {1000}> { t = Sub(x, k)  y = Sqrt(t) }"


def sample(seed, rows=1):
    x = np.random.default_rng(seed).uniform(1001, 2000, (rows, 4))
    return {"x": x, "y": np.sqrt(x - 1000)}


def saved(folder, *samples):
    folder.mkdir(exist_ok=True)
    for number, arrays in enumerate(samples):
        np.savez(folder / f"{number}.npz", **arrays)
    return str(folder)


def save_test_set(folder, arrays):
    folder.mkdir(parents=True, exist_ok=True)
    for stem, array in zip(("input_0", "output_0"), arrays.values(), strict=True):
        onnx.save_tensor(onnx.numpy_helper.from_array(array.astype("f")), folder / f"{stem}.pb")


@pytest.fixture
def model(tmp_path):
    (tmp_path / "zoo").mkdir()
    onnx.save(parse(ROOT), tmp_path / "zoo/m.onnx")
    return tmp_path / "zoo/m.onnx"


@pytest.mark.parametrize("seed", range(8))
def test_every_sample_is_run_and_held_to_its_golden_result(seed, monkeypatch, tmp_path):
    random = np.random.default_rng(seed)
    samples = [sample(n, random.integers(1, 4)) for n in range(random.integers(1, 6))]
    gear, fed, session_run = {"x": [int(random.integers(1, 6)), 4]}, set(), Session.run

    def noting(self, feeds):
        fed.update(feeds["x"][:, 0].tolist())
        return session_run(self, feeds)

    monkeypatch.setattr(Session, "run", noting)
    converted = convert(parse(ROOT), tmp_path, gear, data=saved(tmp_path / "d", *samples))
    assert ".npz" in converted.assert_passed().gears[0].verification_inputs
    assert fed >= {x for each in samples for x in each["x"][:, 0].astype("f").tolist()}
    assert not converted.row.notes

    wrong = random.integers(len(samples))
    samples[wrong]["y"][-1, 2] *= 1.03
    [row] = convert(parse(ROOT), tmp_path, gear, data=saved(tmp_path / "d", *samples)).gears
    assert (row.verification, row.path) == ("mismatch", None)
    assert f"golden results of {wrong}.npz" in row.error


def test_a_sample_needs_no_batch_axis_and_repeats_bring_seeded_inputs(tmp_path):
    data = saved(tmp_path / "d", {name: value[0] for name, value in sample(0).items()})
    converted = convert(parse(ROOT.replace("1000", "0")), tmp_path, {"x": [1, 4]}, data=data)
    assert "golden" in converted.row.error
    data = saved(tmp_path / "d", {"x": sample(0)["x"][0]})
    converted = convert(
        parse(ROOT.replace("1000", "0")), tmp_path, {"x": [1, 4]}, {"x": [3, 4]}, data=data
    )
    inputs = [gear.verification_inputs for gear in converted.assert_passed().gears]
    assert inputs == ["0.npz", "0.npz, seeded"]


def test_golden_results_hold_where_stacking_changes_them(tmp_path):
    model = parse("""g (float[N,4] x) => (float[N,4] y) {
        q, s, z = DynamicQuantizeLinear(x)  d = DequantizeLinear(q, s, z)  y = Div(d, s) }""")
    inputs = [{"x": sample(n)["x"].astype("f") * 10**n} for n in range(2)]
    data = saved(tmp_path / "d", *(each | run(model, each) for each in inputs))
    convert(model, tmp_path, {"x": [2, 4]}, data=data).assert_passed()


@pytest.mark.parametrize(
    ("arrays", "note"),
    [
        ({"x": np.ones((1, 5))}, "fits no gear: its 'x' is [1,5], where a gear takes [2,4]"),
        ({"x": np.full((2, 4), "a")}, "fits no gear: its 'x' is <U1[2,4]"),
        ({"z": np.ones((2, 4))}, "fits no gear: it lacks the input 'x'"),
        ({"x": sample(0, 2)["x"], "Y": np.ones(1)}, "has 'Y', which is no input or output"),
    ],
)
def test_what_is_not_used_is_in_the_summary(arrays, note, model, tmp_path):
    flags = ["--data", saved(tmp_path / "d", arrays), "--dim", "N=2"]
    result = invoke("convert", str(model), "--out", f"{tmp_path}/o", *flags)
    assert f"Note: m.onnx: data was not used: 0.npz {note}" in result.output


def test_only_golden_results_pass_a_gear_that_the_source_cannot_run(tmp_path):
    model = parse("""g (float[1,4] x) => (float[1,4] y) <int64[2] shape = {1, 4}> {
        r = Reshape(x, shape)  y = Sin(r) }""")
    x = np.random.default_rng(0).standard_normal((1, 6))

    def verdict(**arrays):
        options = {"data": saved(tmp_path / "d", arrays), "change_fixed_dims": True}
        return convert(model, tmp_path, {"x": [1, 6]}, **options).gears[0].verification

    assert verdict(x=x, y=np.sin(x)) == "passed"
    assert verdict(x=x, y=np.cos(x)) == "mismatch"
    assert verdict(x=x) == "inconclusive"


@pytest.mark.parametrize("named", ["zoo", "zoo/m.onnx"])
def test_test_sets_beside_a_model_are_used_and_resume_sees_them(named, model, tmp_path):
    def row():
        [found] = gearsweep.run(
            tmp_path / named, out=tmp_path / "o", dim={"N": [2]}
        ).gears.to_pylist()
        return found["verification"], found["verification_inputs"]

    assert row() == ("inconclusive", "seeded")
    save_test_set(model.parent / "test_data_set_0", sample(0, 2))
    assert row() == ("passed", "test_data_set_0")
    save_test_set(model.parent / "test_data_set_0", sample(0, 2) | {"y": np.ones((2, 4))})
    assert row()[0] == "mismatch"
    onnx.save(parse(ROOT), model.with_name("other.onnx"))
    [gear] = gearsweep.convert(model, tmp_path / "two", dim={"N": [2]}).gears.to_pylist()
    assert gear["verification_inputs"] == "seeded"


def test_resume_redoes_a_model_only_for_other_data_and_diff_sees_no_drift(model, tmp_path):
    def sweep(out="o"):
        return gearsweep.run(model, out=tmp_path / out, dim={"N": [1]}, data=tmp_path / "d")

    saved(tmp_path / "d", sample(0))
    baseline, started = sweep("baseline"), sweep().models["started"]
    os.utime(tmp_path / "d/0.npz", (1, 1))
    assert sweep().models["started"] == started
    saved(tmp_path / "d", sample(1), sample(2))
    assert sweep().gears["verification_inputs"].to_pylist() == ["0.npz, 1.npz"]
    assert not len(gearsweep.diff(baseline, sweep()))


@pytest.mark.parametrize(
    ("name", "content", "clue"),
    [
        ("", b"", "there is no .npz file"),
        ("a.npz", b"PK\x03\x04 cut short", "not a sound .npz"),
        ("a.npz", {"x": np.array([{}])}, "not a sound .npz"),
        ("a.npz", {}, "must hold arrays"),
        ("test_data_set_0/input_0.pb", b"\x4a\x7f\x00", "truncated"),
    ],
)
def test_bad_data_is_refused_before_anything_changes(name, content, clue, model, tmp_path):
    gearsweep.run(model, out=tmp_path / "o", dim={"N": [1]})
    before = {path: path.read_bytes() for path in (tmp_path / "o").rglob("*.*") if path.is_file()}
    if name:
        (path := tmp_path / "d" / name).parent.mkdir(parents=True)
        path.write_bytes(content) if isinstance(content, bytes) else np.savez(path, **content)
    with pytest.raises(gearsweep.UsageError, match=clue):
        gearsweep.run(model, out=tmp_path / "o", dim={"N": [1]}, data=tmp_path / "d")
    assert all(path.read_bytes() == held for path, held in before.items())


def test_require_fails_what_is_not_passed_or_not_static(model, tmp_path):
    onnx.save(parse("g (float[N] x) => (int64[1,M] y) { y = NonZero(x) }"), tmp_path / "zoo/n.onnx")
    onnx.save(parse("g (float[N] x) => (float[N] y) { y = Sin(x) }"), tmp_path / "zoo/o.onnx")
    words = ["run", str(model.parent), "--out", f"{tmp_path}/o", "--dim", "N=2", "--workers", "1"]

    lenient = invoke(*words)
    assert lenient.exit_code == 0
    assert "Not proved: 1 gear inconclusive, in m.onnx: output 'y' has no finite" in lenient.output
    assert invoke(*words, "--require", "passed,static").exit_code == 1
    unproved, dynamic, good = gearsweep.load(tmp_path / "o").gears.to_pylist()
    assert (unproved["error_kind"], unproved["path"]) == ("unmet_requirement", None)
    assert "`passed` is required, but the gear is inconclusive" in unproved["error"]
    assert "`static` is required" in dynamic["error"]
    assert good["status"] == "ok"
    for flags, clue in (("fast",), "passed, static"), (("passed", "--no-verify"), "--no-verify"):
        refused = invoke(*words, "--require", *flags)
        assert refused.exit_code == 2
        assert clue in refused.output


@pytest.mark.parametrize("dtype", ["uint8", "uint32", "uint64"])
def test_an_unsigned_input_less_a_constant_is_verified(dtype, tmp_path):
    text = f"g ({dtype}[1,4] x) => ({dtype}[1,4] y) {{ y = Sub(x, c) }}"
    converted = convert(parse(text, c=np.array(3, dtype)), tmp_path).assert_passed()
    got = run(converted.path(), {"x": np.array([[3, 4, 9, 200]], dtype)})["y"]
    assert got.tolist() == [[0, 1, 6, 197]]
