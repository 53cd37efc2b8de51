"""Artifacts that rank near ties in another order, and those that rank wrongly."""

import numpy as np
import onnx
import pytest

import gearsweep
from gearsweep_workers.convert import records
from gearsweep_workers.jobs import artifact_steps
from support.graphs import parse, run

pytestmark = pytest.mark.usefixtures("in_process")
DETECTOR = """g (float[2, 8] x) => (float[2, 4, 2] rows, float[2, 2, 4] columns, int64[2, 4] i)
    <int64[1] k = {4}, int64[1] last = {2}, float[8] boxes = {3, 9, 1, 7, 5, 8, 2, 6}> {
    top, i = TopK<SORTED>(x, k)
    box = Gather(boxes, i)
    a = Unsqueeze(top, last)
    b = Unsqueeze(box, last)
    rows = Concat<axis = 2>(a, b)
    columns = Transpose<perm = [0, 2, 1]>(rows)
}"""
SCORES = [[1, 0.8, 0.799, 0.5, 0.499, 0.3, 0.2, 0.1], [1, 0.99, 0.98, 0.97, 0.96, 0.3, 0.2, 0.1]]


@pytest.fixture
def judge(tmp_path, out, monkeypatch):
    """Sweeps a model on one input, and returns what gives the verdict on any outputs."""
    saved, save = [], records.save
    monkeypatch.setattr(records, "save", lambda *given: (saved.append(given), save(*given)))

    def prepare(model, x, **options):
        onnx.save(model, tmp_path / "a.onnx")
        np.savez(tmp_path / "data.npz", x=np.float32(x))
        options |= {"compile": {"command": ["true"], "run": ["true"]}}
        gearsweep.convert(tmp_path / "a.onnx", out, data=str(tmp_path / "data.npz"), **options)
        save(tmp_path / "kept", next(each[1] for each in saved if each[0].suffix == ".sample"))
        return lambda got: (
            artifact_steps.judge(records.load(tmp_path / "kept"), got, {}, None).verdict
        )

    return prepare


def detections(picks, boxes_of=None):
    boxes = np.float32([3, 9, 1, 7, 5, 8, 2, 6])[np.array(boxes_of or picks)]
    rows = np.stack([np.take_along_axis(np.float32(SCORES), np.array(picks), 1), boxes], 2)
    return {"rows": rows, "columns": rows.swapaxes(1, 2), "i": np.array(picks)}


def test_only_rows_that_tie_may_swap(judge):
    verdict, own = judge(parse(DETECTOR.replace("SORTED", "sorted = 1")), SCORES), [0, 1, 2, 3]
    for right in ([own, own], [[0, 2, 1, 3], [1, 0, 3, 2]], [[0, 1, 2, 4], [0, 1, 2, 4]]):
        assert verdict(detections(right)) == "passed"
    for wrong in ([1, 0, 2, 3], [0, 1, 1, 3], [0, 1, 2, 5], [0, 1, 3, 4], [3, 2, 1, 0]):
        assert verdict(detections([wrong, own])) == "mismatch"
    assert verdict(detections([own, [1, 2, 3, 4]])) == "mismatch"
    assert verdict(detections([[0, 2, 1, 3], own], boxes_of=[own, own])) == "mismatch"
    assert verdict({"i": np.array([own])}) == "mismatch"


def test_an_unsorted_top_k_may_come_in_any_order(judge):
    verdict = judge(parse(DETECTOR.replace("SORTED", "sorted = 0")), SCORES)
    assert verdict(detections([[3, 2, 1, 0], [2, 0, 3, 1]])) == "passed"
    assert verdict(detections([[3, 2, 1, 4], [2, 0, 3, 1]])) == "mismatch"


@pytest.mark.parametrize("op", ["ArgMax", "ArgMin"])
def test_a_label_may_tip_only_to_a_class_that_ties(judge, op):
    model = parse(f"""g (float[2, 5, 6] x) => (int64[2, 6] y) <int64[5] names = {{7, 3, 9, 4, 1}}>
        {{ i = {op}<axis = 1, keepdims = 0>(x) y = Gather(names, i) }}""")
    random, sign = np.random.default_rng(0), 1 if op == "ArgMax" else -1
    x = sign * random.integers(1, 4, (2, 5, 6)).astype("f")
    verdict, seen = judge(model, x), set()
    for _ in range(10):
        noise = random.uniform(-1e-3, 1e-3, x.shape).astype("f")
        seen.add((got := run(model, {"x": x + noise}))["y"].tobytes())
        assert verdict(got) == "passed"
        got["y"][1, 2] = [7, 3, 9, 4, 1][(sign * x)[1, :, 2].argmin()]
        assert verdict(got) == "mismatch"
    assert len(seen) > 1


def test_rows_may_swap_while_another_rows_label_tips(judge):
    model = parse("""g (float[4, 2] x) => (int64[3] i, int64[3] label)
        <int64[1] k = {3}, int64[1] classes = {1}> {
        best = ReduceMax<keepdims = 0>(x, classes)
        top, i = TopK(best, k)
        picked = Gather(x, i)
        label = ArgMax<axis = 1, keepdims = 0>(picked)
    }""")
    verdict = judge(model, [[1, 0.999], [0.1, 0.8], [0.799, 0.2], [0, 0.1]])
    cases = {(0, 1, 0): "mismatch", (0, 0, 1): "passed", (1, 0, 1): "passed", (1, 1, 1): "mismatch"}
    for labels, wanted in cases.items():
        assert verdict({"i": np.array([0, 2, 1]), "label": np.array(labels)}) == wanted


def test_ties_are_found_in_a_transposed_port(judge):
    model = parse(
        """g (float[1, 3, 2, 4] x) => (float[1, 2, 2, 4] y)
        <float[3, 3, 1, 1] w = {1, 0, 0, 0, 1, 0, 0, 0, 1}, int64[1] k = {2},
         float[2, 2, 1, 1] same = {1, 0, 0, 1}> {
        scores = Conv(x, w)
        top, i = TopK<axis = 1>(scores, k)
        f = Cast<to = 1>(i)
        y = Conv(f, same)
    }""",
        18,
    )
    x = np.float32([3, 2, 1]).reshape(1, 3, 1, 1) * np.ones((2, 4), "f")
    x[0, 1, 1, 2] = 2.999
    verdict = judge(model, x, layout="NHWC", io_layout="NHWC")
    for place, wanted in {(1, 2): "passed", (0, 3): "mismatch"}.items():
        y = np.tile(np.float32([0, 1]), (1, 2, 4, 1))
        y[(0, *place)] = 1, 0
        assert verdict({"y": y}) == wanted
