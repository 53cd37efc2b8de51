import pytest

import gearsweep
from gearsweep_workers.contract.options import GeOptions
from gearsweep_workers.ge.records import all_ops, graph_record, op_record
from gearsweep_workers.ge.stored_gears import read_gears
from support.ge_building import op
from support.ge_nets import Converted, Net, described, normal
from support.ge_networks import cnn

BATCHES = {"input_shape": "x:-1,3,8,8", "dynamic_batch_size": "2,4,1", "merge": True}


def merged(net, tmp_path, **options):
    result = Converted(net, tmp_path, **{"merge": True} | options)
    assert set(result.verdicts) == {"passed"}
    assert result.model.merged_verification == "passed"
    return result.read_merged()


def named(graph):
    return {node.name: node for node in all_ops(graph)}


def test_the_root_is_ges_multi_batch_graph(tmp_path):
    model = merged(cnn(1), tmp_path, **BATCHES)
    ops = named(model.graph)
    assert [node.op for node in model.graph.nodes] == ["MapIndex", "Case"]
    assert model.graph.inputs == ("x", "ascend_mbatch_shape_data")
    assert graph_record(model.graph).attrs["_enable_dynamic_batch"] is True
    assert model.constants["ascend_mbatch_shape_const"].tolist() == [2, 4, 1]

    assert op_record(ops["x"]).outputs[0].shape == (4, 3, 8, 8)
    assert ops["x"].attrs["_mbatch_origin_input_dims"] == (-1, 3, 8, 8)
    assert ops["x"].attrs["_dynamic_batch_unknown_dim_index"] == (0,)
    assert ops["x"].attrs["mbatch-switch-name"] == "ascend_mbatch_shape_case"
    assert ops["x"].attrs["_all_origin_gears_inputs"][0] == "NCHW:DT_FLOAT:x:1536:4:2,3,8,8"

    shape = ops["ascend_mbatch_shape_data"]
    assert str(model.type(shape.name)) == "int32[1]"
    assert op_record(shape).controls == ("x",)
    assert (shape.attrs["index"], shape.attrs["_dynamic_batch_unknown_data_index"]) == (1, (0,))
    assert shape.attrs["_is_multi_batch_shape_data"] is shape.attrs["_host_tensor"] is True

    case = ops["ascend_mbatch_shape_case"]
    assert case.inputs[:2] == ("ascend_mbatch_shape_mapindex:0", "x")
    assert [case.attrs[f"_pred_value_{at}"] for at in range(3)] == [(2,), (4,), (1,)]
    assert (case.attrs["_batch_num"], case.attrs["mbatch_dynamic_type"]) == (3, 1)
    assert case.attrs["user_designate_shape_order"] == ("x",)
    assert op_record(ops["out"]).controls == (case.name,)
    assert ops["out"].attrs["_dynamic_output_dims"] == ("0,0,2,10", "1,0,4,10", "2,0,1,10")


def test_branches_share_weights_and_keep_their_own_sizes(tmp_path):
    model = merged(cnn(1), tmp_path, **BATCHES)
    case = model.graph.nodes[-1]
    assert sum(name in model.constants for name in case.inputs) == 9
    for at, (branch, batch) in enumerate(zip(case.graphs.values(), (2, 4, 1), strict=True)):
        ops = all_ops(branch)
        assert branch.name == f"Batch_{at}"
        assert all(node.name.endswith(f"_ascend_mbatch_batch_{at}") for node in ops)
        assert [n.attrs["value"].tolist() for n in ops if n.op == "Const"] == [[batch, 256]]
        indexes = [node.attrs["_parent_node_index"] for node in ops if node.op == "Data"]
        assert indexes == list(range(1, 11))
        assert op_record(graph_record(branch).sink).inputs[0].parent_index == 0


def test_inspect_and_a_second_sweep_read_the_gears_back(tmp_path):
    result = Converted(cnn(-1), tmp_path, **BATCHES)
    path = result.folder / result.model.merged_path
    assert gearsweep.inspect(path)["gears"] == [{"x": [size, 3, 8, 8]} for size in (2, 4, 1)]
    again = Converted(path, tmp_path)
    assert [gear.outputs[0].shape for gear in again.gears] == [[2, 10], [4, 10], [1, 10]]
    assert (again.folder / "model.air").read_bytes() == path.read_bytes()
    assert Converted(path, tmp_path, emit="onnx").model.error_kind == "unsupported"


def test_an_output_that_is_an_input_bypasses_the_case(tmp_path):
    net = Net()
    a, b = net.data("a", [-1, -1]), net.data("b", [3, -1])
    net.returns(b, net("Relu", a))
    flags = {"input_shape": "b:3,-1;a:-1,-1", "dynamic_dims": "7,8,2;5,3,9"}
    model = merged(net, tmp_path, **flags)
    assert model.graph.outputs == ("b", "ascend_mbatch_shape_case:0")
    assert (model.type("a").shape, model.type("b").shape) == ((3, 9), (3, 7))
    stamps = graph_record(model.graph).sink.attrs["_dynamic_output_dims"]
    assert stamps == ("0,0,8,2", "1,0,3,9", "-1,0,3,7")


@pytest.mark.parametrize(("node_type", "opened"), [(1, "fed"), (0, "IteratorGetNext_0")])
def test_the_node_type_chooses_among_data_operators(node_type, opened, tmp_path):
    net = Net()
    shapes = {name: [-1 if name == opened else 1, 4] for name in ("fed", "IteratorGetNext_0")}
    net.returns(net("Add", *(net.data(*pair) for pair in shapes.items())))
    model = merged(net, tmp_path, ge=GeOptions("ignored:-1,4", "2;3", node_type))
    assert model.type(opened).shape == (3, 4)


def test_get_next_stays_in_the_root_and_gives_the_gear(tmp_path):
    net, count = Net(), 11
    ports = [described([-1 if at in (2, 10) else 1, 4]) for at in range(count)]
    ports += [described([2], dtype="int32")] * count
    net.ops.append(op("next", "FrameworkOp", attrs={"original_type": "IteratorV2"}, outs=ports))
    net("Identity", f"next:{count}")
    rows = net("ConcatD", *(f"next:{at}" for at in range(count)), concat_dim=0, N=count)
    net.returns(net("Relu", rows))
    entries = ";".join(f"in{at}:{-1 if at in (2, 10) else 1},4" for at in range(count))
    model = merged(net, tmp_path, ge=GeOptions(entries, "2,5;3,1", 0))

    assert [n.op for n in model.graph.nodes] == [
        "FrameworkOp",
        "GetDynamicDims",
        "MapIndex",
        "Case",
    ]
    _, dims, _, case = model.graph.nodes
    assert model.graph.inputs == () and model.graph.outputs[1] == dims.outputs[0]
    assert dims.inputs == tuple(f"next:{count + at}" for at in range(count))
    assert dims.attrs["shape_info"][3:9] == (2, 1, 4, 2, -1, 4)
    assert graph_record(model.graph).sink.attrs["getnext_sink_dynamic"] is True
    first = case.graphs["branches0"]
    assert [node.op for node in first.nodes] == ["ConcatD", "Relu"]
    shapes = [model.type(f"next_{at}_ascend_mbatch_batch_0").shape for at in (2, 10)]
    assert shapes == [(2, 4), (5, 4)]


def scoped(dims="1; 2 ;4", scopes=1):
    net = Net()
    x = net("Relu", net.data("x", [-1, 4]))
    for index in range(scopes):
        scope = {"_subgraph_multi_dims_index": index}
        entry = {
            "_subgraph_multi_dims_input_shape": "0:-1, 4",
            "_subgraph_multi_dims_input_dims": dims,
        }
        x = net("Tanh", net("MatMul", x, normal(4, 4), **scope, **entry), **scope)
    return net.returns(net("Neg", x))


@pytest.mark.parametrize("scopes", [1, 2])
def test_a_scope_gets_a_case_of_its_own(scopes, tmp_path):
    model = merged(scoped(scopes=scopes), tmp_path)
    assert [node.op for node in model.graph.nodes] == ["Relu", *["PartitionedCall"] * scopes, "Neg"]
    assert model.type("x").shape == (None, 4)
    assert read_gears(model) == [{"x": (size, 4)} for size in (1, 2, 4)]
    call = model.graph.nodes[1]
    assert graph_record(call.graphs["f"]).attrs["_subgraph_is_multi_dims"] is True
    inner = call.graphs["f"].nodes
    assert [node.op for node in inner] == ["GetShape", "ConcatD", "MapIndex", "Case"]
    assert model.constants[inner[2].inputs[1]].tolist() == [1, 4, 2, 4, 4, 4]
    assert inner[3].attrs["mbatch_dynamic_type"] == 3
    last = inner[3].graphs["branches2"]
    assert last.name.startswith("root_Subgraph_Multi_Dims_Branch_2")
    assert graph_record(last).attrs["_subgraph_real_dims"] == (4,)
    assert [node.op for node in last.nodes] == ["MatMul", "Tanh"]
    assert last.nodes[0].name.endswith("_subgraph_ascend_mbatch_batch_2")


@pytest.mark.parametrize("dims", ["1,2;3", "1;x", "0;1", ""])
def test_a_scopes_bad_gears_are_named(dims, tmp_path):
    model = Converted(scoped(dims), tmp_path, merge=True).model
    assert model.error_kind == "bad_input" and "_subgraph_multi_dims_input_dims" in model.error


def test_only_the_roots_operators_form_scopes(tmp_path):
    inner = Net("inner")
    inner.returns(inner("Relu", inner.argument(0), _subgraph_multi_dims_index=0))
    net = Net()
    x = net("Neg", net.data("x", [-1, 4]), _subgraph_multi_dims_index=-2)
    net.returns(net("PartitionedCall", x, graphs=[inner]))
    result = Converted(net, tmp_path, merge=True)
    assert (result.folder / "model.air").read_bytes() == (tmp_path / "net.air").read_bytes()


def test_scopes_that_are_not_honoured_get_a_note(tmp_path):
    (note,) = Converted(scoped(), tmp_path).model.notes
    assert "--merge" in note
