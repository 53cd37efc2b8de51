"""The quick part of `scripts/bench mutations`."""

import runpy
from pathlib import Path

import numpy as np
import onnx
import pytest

from gearsweep_workers.contract.options import ModelOptions
from support.graphs import parse

BENCH = runpy.run_path(Path(__file__).parents[3] / "scripts/bench/mutations.py")
BODY = """a = Conv(x, w)  b = Tanh(a)  c = Sub(b, x)  d = Mul(c, faint)  e = Add(x, d)
    f = Conv(e, v)  g = Softmax<axis = 1>(f)  h = Add(g, faint)"""
ENDINGS = {
    "plain": "y = Sin(h)",
    "quantised": "q, s, z = DynamicQuantizeLinear(h)  y = DequantizeLinear(q, s, z)",
    "random": "n = RandomNormalLike(h)  y = Add(h, n)",
    "thresholded": "top = ArgMax<axis = 1>(h)  y = Cast<to = 1>(top)",
}


@pytest.mark.parametrize("layout", ["onnx", "nhwc"])
@pytest.mark.parametrize("ending", ENDINGS)
def test_no_fault_that_changes_a_result_is_missed(ending, layout, tmp_path):
    text = f"""g (float[N,8,4,4] x) => (float[N,?,4,4] y) {{ {BODY}  {ENDINGS[ending]} }}"""
    path, faint = tmp_path / "m.onnx", np.float32(1e-5 if layout == "onnx" else 0.1)
    onnx.save(parse(text, w=(8, 8, 1, 1), v=(8, 8, 1, 1), faint=faint), path)
    options = ModelOptions(dim={"N": [3]}, layout=layout)
    outcomes = list(BENCH["mutate"](path, options, tmp_path))
    assert [each for each in outcomes if each.result == "missed"] == []
    assert {each.kind for each in outcomes if each.result == "caught"} == set(BENCH["KINDS"])
