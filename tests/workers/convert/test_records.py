"""A gear that is verified from its stored record gets the rows that it gets where it was made."""

import pickle
from dataclasses import replace

import numpy as np
import pytest

from gearsweep_workers.convert import making, records, stages
from gearsweep_workers.ir.graph import Node
from gearsweep_workers.ir.tensors import Tensor
from gearsweep_workers.passes.stage import Stage
from support.graphs import convert, parse
from support.zoos import files_in

NETWORK = """g (float[N,3,8,8] x, int64[N] k) => (float[N,4,8,8] y)
    <float three = {3}, int64[4] s = {-1, 4, 1, 1}> {
    a = Conv<pads = [1, 1, 1, 1]>(x, w)  b = Div(a, three)
    row = Gather(table, k)  shift = Reshape(row, s)  y = Add(b, shift)
}"""
GEARS = [{"x": [n, 3, 8, 8], "k": [n]} for n in (1, 2, 3)]


def network():
    return parse(NETWORK, w=(4, 3, 3, 3), table=(500, 4))


def add_stage(monkeypatch, stage):
    def listed(factory, context):
        first, *rest = stages.gear_stages(factory, context)
        return [first, stage, *rest]

    monkeypatch.setattr(making, "gear_stages", listed)


def multiplied(gear, factor=1):
    """The stage in architecture.md: x / c becomes x * (1 / c)."""
    nodes, constants, types = [], dict(gear.model.constants), dict(gear.model.types)
    for node in gear.model.graph.nodes:
        if node.op == "Div" and (divisor := constants.get(node.inputs[1])):
            name = f"{node.outputs[0]}_reciprocal"
            constants[name], types[name] = Tensor.of(factor / divisor.array()), divisor.type
            node = Node("Mul", (node.inputs[0], name), node.outputs, name=node.name)
        nodes.append(node)
    graph = replace(gear.model.graph, nodes=nodes)
    return replace(gear, model=replace(gear.model, graph=graph, constants=constants, types=types))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"layout": "ascend", "merge": True, "check_padding": True},
        {"precision": "fp16", "io_layout": {"x": "NHWC"}, "opset": 13},
        {"weights": "embedded", "pin": {"k": [7]}, "gears": [{"x": [1, 3, 8, 8]}]},
    ],
    ids=str,
)
def test_rows_and_files_are_the_same_from_records(options, tmp_path):
    gears = options.pop("gears", GEARS)
    here, apart = (convert(network(), tmp_path, *gears, apart=x, **options) for x in (False, True))
    apart.assert_passed()
    assert [replace(row, model="") for row in apart.gears] == [
        replace(row, model="") for row in here.gears
    ]
    assert replace(apart.row, model=here.row.model, peak_memory_bytes=None) == here.row
    assert files_in(apart.folder) == files_in(here.folder)


@pytest.mark.parametrize("apart", [False, True])
def test_a_new_stage_needs_no_change_to_the_verifier(apart, monkeypatch, tmp_path):
    add_stage(monkeypatch, Stage("multiply", multiplied))
    converted = convert(network(), tmp_path, *GEARS, apart=apart).assert_passed()
    assert (converted.ops()["Div"], converted.ops()["Mul"]) == (0, 1)
    assert 0 < converted.gears[0].max_error < 1e-6
    assert [row.stage for row in converted.result.stages if row.gear == 0][:2] == [
        "gears",
        "multiply",
    ]


@pytest.mark.parametrize("apart", [False, True])
@pytest.mark.parametrize(("factor", "is_exact"), [(1.01, False), (1, True)])
def test_a_stage_that_is_wrong_or_claims_too_much_is_blamed(
    factor, is_exact, apart, monkeypatch, tmp_path
):
    add_stage(monkeypatch, Stage("multiply", lambda g: multiplied(g, factor), is_exact=is_exact))
    converted = convert(network(), tmp_path, *GEARS, apart=apart, layout="onnx")
    assert {(row.error_kind, row.error_stage) for row in converted.gears} == {
        ("mismatch", "multiply")
    }


def test_arrays_of_any_type_come_back(tmp_path):
    arrays = [np.array(["é", ""], object), np.float16(2) * np.ones((2, 0)), np.array(True)]
    records.save(tmp_path / "record", arrays)
    for before, after in zip(arrays, records.load(tmp_path / "record"), strict=True):
        np.testing.assert_array_equal(after, before, strict=True)


@pytest.mark.parametrize("value", [print, records.load, records.Records, pickle.Pickler])
def test_a_record_cannot_hold_code(value, tmp_path):
    (tmp_path / "record").write_bytes(pickle.dumps(value))
    with pytest.raises(pickle.UnpicklingError, match="may not hold"):
        records.load(tmp_path / "record")
