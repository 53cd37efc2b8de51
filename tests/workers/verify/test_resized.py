"""Once a constant is rewritten for another size, later stages are held to the first one's gear."""

import numpy as np
import pytest

from gearsweep_workers.sources import onnx as onnx_source
from support.graphs import convert, edit_files, parse, scale

GEARS = [{"x": [1, 3, size, size]} for size in (12, 16)]


def flattening(gain=1):
    text = """g (float[1, 3, 8, 8] x) => (float[1, 4, 64] y) {
        a = Conv(x, w)  b = Mul(a, a)  y = Reshape(b, shape)
    }"""
    w = gain * np.random.default_rng(0).standard_normal((4, 3, 1, 1), np.float32)
    return parse(text, 17, w=w, shape=np.array([1, 4, 64]))


@pytest.mark.parametrize(
    "options",
    [{"opset": 21}, {"layout": "nhwc"}, {"layout": "ascend"}, {"precision": "fp16", "merge": True}],
)
def test_sound_stages_leave_it_inconclusive_with_an_error(options, tmp_path):
    result = convert(flattening(), tmp_path, *GEARS, change_fixed_dims=True, **options)
    assert result.row.status == "ok", result.row.error
    for row in result.gears:
        assert (row.verification, row.max_error < 0.01) == ("inconclusive", True)


def test_an_overflow_is_a_mismatch(tmp_path):
    options = {"change_fixed_dims": True, "precision_mode": "force_fp16"}
    (row,) = convert(flattening(500), tmp_path, GEARS[0], **options).gears
    assert (row.verification, row.error_stage) == ("mismatch", "precision")
    assert "at Mul 'b', 'b' reaches" in row.error


def test_a_wrong_weight_is_a_mismatch(tmp_path, monkeypatch):
    edit_files(
        monkeypatch, lambda proto: proto.opset_import[0].version == 21 and scale(proto, "w", 2)
    )
    (row,) = convert(flattening(), tmp_path, GEARS[0], change_fixed_dims=True, opset=21).gears
    assert (row.verification, row.error_stage) == ("mismatch", "opset")


def test_a_wrong_merge_is_a_mismatch(tmp_path, monkeypatch):
    def merge_wrongly(gears):
        merged = merge(gears)
        for node in merged.graph.walk():
            node.op = "Add" if node.op == "Mul" else node.op
        return merged

    merge = onnx_source.merge_gears
    monkeypatch.setattr(onnx_source, "merge_gears", merge_wrongly)
    row = convert(flattening(), tmp_path, *GEARS, change_fixed_dims=True, merge=True).row
    assert row.merged_verification == "mismatch"
