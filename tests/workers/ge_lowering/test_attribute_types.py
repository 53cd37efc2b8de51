"""GE's getters convert nothing, so a written attribute must have its prototype's type."""

import pytest

from gearsweep_workers.ge import ir_pb2 as ir
from gearsweep_workers.ge.attributes import DataType, list_field
from gearsweep_workers.ge.entries import by_key
from gearsweep_workers.ge_lowering.table import ATTRIBUTE_TYPES, OPERATORS
from support.ge_building import branching, emitted, graph, model, op, opened, port
from support.ge_cases import CASES
from support.ge_nets import Converted, Net, ints, normal

FIELDS = {
    int: "i",
    float: "f",
    bool: "b",
    str: "s",
    DataType: "dt",
    list[int]: "list of i",
    list[float]: "list of f",
    list[list[int]]: "list_list_int",
}


def stored_attrs(path, kind):
    graphs = ir.ModelDef.FromString(path.read_bytes()).graph
    return by_key(next(op for g in graphs for op in g.op if op.type == kind.encode()).attr)


def fields(path, kind):
    """Name the field that holds each attribute of the first operator of a type."""
    return {
        name.decode(): f"list of {list_field(value.list)}"
        if value.HasField("list")
        else value.WhichOneof("value")
        for name, value in stored_attrs(path, kind).items()
    }


def written(result):
    assert result.model.error is None, result.model.error
    return result.folder / result.gears[0].path


def one(kind, *inputs, **attrs):
    net = Net()
    return net.returns(net(kind, net.data("x", (2, 4)), *inputs, **attrs))


@pytest.mark.parametrize(
    ("kind", "inputs", "attrs", "expected"),
    [
        ("Shape", (), {}, {"dtype": "i"}),
        ("Size", (), {"dtype": ir.AttrDef(dt=9)}, {"dtype": "i"}),
        ("ArgMaxV2", (ints(1),), {"dtype": 3}, {"dtype": "dt"}),
        ("Eltwise", ("x:0",), {"N": 2}, {"coeff": "list of f", "N": "i"}),
        ("Eltwise", ("x:0",), {"N": 2, "coeff": [2, 3]}, {"coeff": "list of f"}),
        ("Muls", (), {"value": 2}, {"value": "f"}),
        ("MatMul", (normal(4, 4),), {"transpose_x2": 1}, {"transpose_x2": "b"}),
        (
            "ReduceSumD",
            (),
            {"axes": [1.0], "keep_dims": 0},
            {"axes": "list of i", "keep_dims": "b"},
        ),
        ("ReduceSumD", (), {"axes": [1], "keep_dims": 2}, {"keep_dims": "i"}),  # Not ours to round.
    ],
)
def test_a_gear_has_the_prototypes_types(kind, inputs, attrs, expected, tmp_path):
    result = Converted(one(kind, *inputs, **attrs), tmp_path, input_shape="x:2,4", verify=False)
    assert fields(written(result), kind).items() >= expected.items()


def test_every_attribute_has_a_type_that_a_file_can_hold():
    assert {kind for row in ATTRIBUTE_TYPES.values() for kind in row.values()} == FIELDS.keys()


WITH_ATTRIBUTES = {case.op: case for case in CASES if OPERATORS[case.op].attrs}


@pytest.mark.parametrize("case", WITH_ATTRIBUTES.values(), ids=lambda case: case.op)
def test_every_rows_types_survive_an_onnx_style_dump(case, tmp_path):
    shapes = {name: [*array.shape] for name, array in case.feeds.items()}
    gears = {"gears": [shapes]} if shapes else {"layout": "ascend"}
    dump = written(Converted(case.net(), tmp_path, **gears, emit="ge-onnx", verify=False))
    found = fields(written(Converted(dump, tmp_path, emit="air")), case.op)
    declared = {name: FIELDS[kind] for name, kind in ATTRIBUTE_TYPES[case.op].items()}
    shared = found.keys() & declared.keys()
    assert {name: found[name] for name in shared} == {name: declared[name] for name in shared}
    assert found.keys() >= {name for name, value in case.attrs.items() if value != []} & {*declared}


def test_a_data_type_that_the_dump_drops_comes_back_from_the_output(tmp_path):
    net = one("ArgMaxV2", ints(1), dtype=ir.AttrDef(dt=3))
    dump = written(Converted(net, tmp_path, input_shape="x:2,4", emit="ge-onnx"))
    attrs = stored_attrs(written(Converted(dump, tmp_path, emit="air")), "ArgMaxV2")
    assert attrs[b"dtype"] == ir.AttrDef(dt=3)


def test_ges_own_marks_are_booleans_again(tmp_path):
    flags = {"input_shape": "x:-1,4", "dynamic_batch_size": "1,2", "merge": True}
    result = Converted(one("Relu"), tmp_path, **flags, emit="ge-onnx")
    again = Converted(result.folder / result.model.merged_path, tmp_path, emit="air")
    assert fields(written(again), "Case")["mbatch-inserted-node"] == "b"


def test_operators_whose_types_are_not_known_are_named(tmp_path):
    dump = written(Converted(one("Novel", flag=True), tmp_path, emit="ge-onnx"))
    (note,) = Converted(dump, tmp_path, emit="air").model.notes
    assert "booleans" in note and note.endswith("Novel")


@pytest.mark.parametrize("emit", ["air", "om", "om-compressed"])
@pytest.mark.parametrize(
    ("source", "form", "level", "fault"),
    [
        (branching(), "ge-onnx", 3, "no operator owns its subgraph"),
        (model(graph("g", op("loop", "While", outs=[port()]))), "ge-onnx", 1, "has no subgraph"),
        (model(graph("g", op("if", "If", subgraph_name=[b"yes"]))), "ge-text", 1, "'yes'"),
    ],
)
def test_a_dump_in_pieces_becomes_no_graph_to_compile(source, form, level, fault, emit, tmp_path):
    dump = emitted(opened(tmp_path / "m.air", source), tmp_path, form, dump_level=level).path
    refused = Converted(dump, tmp_path, emit=emit)
    assert refused.model.error_kind == "unsupported" and fault in refused.model.error
    assert not any(refused.folder.iterdir())
    assert Converted(dump, tmp_path, emit="ge-text").model.error is None
