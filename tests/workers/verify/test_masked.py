"""An artifact is not held to the positions that an attention mask hides."""

import sys

import pytest

import gearsweep
from support.graphs import parse
from support.zoos import write

ATTENTION = """g (float[2,8,8] x, int64[2,8] mask) => (float[2,8,8] y)
    <float one = {{1}}, float low = {{-1e4}}, int64[1] middle = {{1}}, int64[1] last = {{2}}> {{
    keys = Transpose<perm = [0, 2, 1]>(x) products = MatMul(x, keys) scores = Tanh(products)
    flags = Cast<to = 1>(mask) hidden = Sub(one, flags) bias = Mul({hides}, low)
    row = Unsqueeze(bias, middle) biased = Add(scores, row) weights = Softmax(biased)
    mixed = MatMul(weights, x) y = Add(mixed, x) }}"""
BLEND = """g (float[2,8,8] x, int64[2,8] mask) => (float[2,8,8] y) <int64[1] last = {2}> {
    flags = Cast<to = 1>(mask) column = Unsqueeze(flags, last) y = Add(x, column) }"""
RUN = """
import sys, numpy as np, onnxruntime as ort
gear, inputs, outputs, where = sys.argv[1:]
feeds = dict(np.load(inputs))
[y] = ort.InferenceSession(gear).run(None, feeds)
exec(where)
np.savez(outputs, y=y)
"""
PADDED, REAL = "y[feeds['mask'] == 0] = np.nan", "y[1, 0, 3] += 1"


@pytest.mark.parametrize(
    ("text", "fault", "verdict"),
    [
        (ATTENTION.format(hides="hidden"), PADDED, "passed"),
        (ATTENTION.format(hides="hidden"), f"{PADDED}; {REAL}", "mismatch"),
        (ATTENTION.format(hides="flags"), PADDED, "mismatch"),
        (BLEND, PADDED, "mismatch"),
    ],
    ids=["padded", "real", "zero-is-real", "no-attention"],
)
def test_only_what_is_shown_to_be_padding_is_left_out(tmp_path, out, text, fault, verdict):
    model = write(tmp_path / "a.onnx", parse(text).SerializeToString())
    run = [sys.executable, "-c", RUN, "{gear}", "{inputs}", "{outputs}", fault]
    sweep = gearsweep.convert(model, out, compile={"command": ["touch", "model"], "run": run})
    [row] = sweep.backends.to_pylist()
    assert row["verification"] == verdict, row["error"]
    assert ("attention mask hides" in row["verification_reason"]) == (verdict == "passed")
