import math

import numpy as np
import pytest

from gearsweep_workers.ge_lowering.table import FAMILIES, OPERATORS
from support.ge_building import graph, model, op, port
from support.ge_cases import CASES
from support.ge_nets import Converted, normal
from support.graphs import LONG


def test_every_operator_has_a_case():
    declared = {row.name for rows in FAMILIES.values() for row in rows}
    with_subgraphs = {r.name for r in FAMILIES["Control flow"] if r.ports.endswith("output*")}
    tested_apart = with_subgraphs | {"EmbeddingBag", "NoOp"}
    assert {case.op for case in CASES} == declared - tested_apart


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.op)
def test_meaning_equals_numpy(case, tmp_path):
    results = Converted(case.net(), tmp_path, emit="onnx", verify=False).run(case.feeds)
    assert len(results) == len(case.expected)
    for got, want in zip(results, case.expected, strict=True):
        np.testing.assert_allclose(got, want, rtol=1e-5, atol=2e-5, strict=True)


def _has_a_batch(case):
    shapes = [array.shape for array in (*case.feeds.values(), *case.expected)]
    has_a_rule = case.op != "GatherNd"  # Its batch rule starts from a batch of 1.
    return has_a_rule and case.feeds and all(len(shape) > 1 and 2 in shape for shape in shapes)


BATCHED = [case for case in CASES if _has_a_batch(case)]
if not LONG:
    BATCHED = [
        case for case in BATCHED if OPERATORS[case.op].resize or OPERATORS[case.op].axes_named_by
    ][::2]


@pytest.mark.parametrize("case", BATCHED, ids=lambda case: case.op)
def test_gear_at_another_batch_size_in_another_layout(case, tmp_path):
    gear = {name: [4, *array.shape[1:]] for name, array in case.feeds.items()}
    result = Converted(case.net(), tmp_path, gears=[gear], layout="ascend")
    assert result.verdicts == ["passed"]
    sizes = [math.prod(output.shape) for output in result.gears[0].outputs]
    assert sizes == [2 * want.size for want in case.expected] or case.op.startswith("BatchNorm")


def test_trans_data_stores_as_numpy_does(tmp_path):
    x = normal(2, 20, 3, 3)
    plain = port(x.shape, "NCHW")
    origin = {"origin_format": "NCHW", "origin_shape": list(x.shape)}
    tiled = port((2, 2, 3, 3, 16), "NC1HWC0", attrs=origin)
    formats = {"src_format": "NCHW", "dst_format": "NC1HWC0"}
    ops = (
        op("x", "Data", [""], {"index": 0}, [plain], [plain]),
        op("wait", "NoOp", ["x:-1"], outs=[]),
        op("store", "TransData", ["x:0", "wait:-1"], formats, [plain], [tiled]),
        op("out", "NetOutput", ["store:0"], None, [tiled], []),
    )
    path = tmp_path / "store.air"
    path.write_bytes(model(graph("root", *ops)).SerializeToString())
    (got,) = Converted(path, tmp_path, emit="onnx").run({"x": x})
    padded = np.pad(x, [(0, 0), (0, 12), (0, 0), (0, 0)])
    np.testing.assert_array_equal(got, padded.reshape(2, 2, 16, 3, 3).transpose(0, 1, 3, 4, 2))
