import json

import numpy as np
import pytest
from onnx import ValueInfoProto, helper

from support.graphs import LONG, convert, parse, run


@pytest.fixture(params=range(100 if LONG else 6))
def random(request):
    return np.random.default_rng(request.param)


@pytest.fixture
def rewritten(tmp_path, monkeypatch):
    """Return a check that a target which lacks some operators gets an equal gear without them."""
    # A tail would take what a rewrite had missed out of sight.
    monkeypatch.setattr("gearsweep_workers.passes.cut.host.with_tail", lambda gear, is_taken: gear)

    def check(
        body,
        feeds,
        *,
        lacks="",
        target="",
        opset=18,
        outputs="y",
        atol=1e-5,
        left=(),
        oracle=run,
        **weights,
    ):
        names = {"float32": "float"}
        inputs = (
            f"{names.get(v.dtype.name, v.dtype.name)}{list(v.shape) or ''} {k}"
            for k, v in feeds.items()
        )
        header = f'<ir_version: 10, opset_import: ["": {opset}, "com.microsoft": 1]>'
        model = parse(f"{header} g ({', '.join(inputs)}) => () {{ {body} }}", **weights)
        model.graph.output.extend(ValueInfoProto(name=name) for name in outputs.split())
        wanted = oracle(model, feeds)
        del model.graph.output[:]
        for name, array in wanted.items():
            dtype = helper.np_dtype_to_tensor_dtype(array.dtype)
            model.graph.output.append(
                helper.make_tensor_value_info(name, dtype, [None] * array.ndim)
            )
        target = target or f'[[rules]]\nfate = "refused"\noperators = {json.dumps(lacks.split())}'
        made = convert(model, tmp_path, target=target, verify=False)
        got = run(made.path(), feeds)
        assert sorted(node.op for node in made.gears[0].blocked_nodes) == sorted(left)
        for name, array in wanted.items():
            np.testing.assert_allclose(got[name], array, 1e-4, atol, strict=True)
        return made

    return check
