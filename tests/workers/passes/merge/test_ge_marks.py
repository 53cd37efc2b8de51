"""A merged graph has the marks by which GE's compiler knows its own multi-batch graphs."""

import pytest

from gearsweep_workers.contract.options import GeOptions
from gearsweep_workers.ge.records import all_ops, graph_record, op_record
from support import SHARED
from support.ge_building import op, opened
from support.ge_nets import Converted, Net, described, normal
from support.ge_networks import cnn

BY_GE = SHARED / "ge" / "by-ge"
OPEN_DIMS = "_mbatch_origin_input_dims"


def merged(source, tmp_path, **options):
    result = Converted(source, tmp_path, merge=True, **options)
    assert set(result.verdicts) == {result.model.merged_verification} == {"passed"}
    return result.read_merged()


def the_case(model):
    (case,) = (node for node in model.graph.walk() if node.op == "Case")
    return case


def data_ops(graph):
    return [graph_record(graph).sources[name] for name in graph.inputs]


def inferred_inputs(model):
    """GE gives a branch's Data the shape of the Case's input, unless its mark has an open dim."""
    case = the_case(model)

    def shape(data):
        if -1 in data.attrs.get(OPEN_DIMS, ()):
            return op_record(data).inputs[0].type.shape
        return op_record(case).inputs[data.attrs["_parent_node_index"]].type.shape

    return [[shape(data) for data in data_ops(branch)] for branch in case.graphs.values()]


def pair(a, b, layout="ND"):
    net = Net()
    return net.returns(*(net("Relu", net.data(*each, layout)) for each in (("a", a), ("b", b))))


def get_next():
    net = Net()
    ports = [described(shape) for shape in ([-1, 4], [3, -1], [5, 6])]
    ports += [described([2], dtype="int32")] * 3
    net.ops.append(op("next", "FrameworkOp", attrs={"original_type": "IteratorV2"}, outs=ports))
    return net.returns(*(net("Relu", f"next:{at}") for at in range(3)))


def scope():
    net = Net()
    x, bias = net.data("x", [-1, 4]), net.data("bias", [4])
    attrs = {"index": 0, "input_shape": "0:-1,4", "input_dims": "1;3"}
    attrs = {f"_subgraph_multi_dims_{name}": value for name, value in attrs.items()}
    total = net("Add", x, bias, **attrs)
    return net.returns(net("MatMul", total, normal(4, 2), _subgraph_multi_dims_index=0))


GET_NEXT = {"ge": GeOptions("a:-1,4;b:3,-1;c:5,6", "2,7;8,1", 0)}
KINDS = {
    "batches": (
        pair([-1, 4], [3]),
        {"input_shape": "a:-1,4;b:3", "dynamic_batch_size": "1,2"},
        [(-1, 4), None],
        [[(1, 4), (3,)], [(2, 4), (3,)]],
    ),
    "images": (
        pair([1, 3, -1, -1], [1, 1, 2, 2], "NCHW"),
        {"input_shape": "a:1,3,-1,-1", "dynamic_image_size": "4,6;8,6"},
        [(1, 3, -1, -1), None],
        [[(1, 3, 4, 6), (1, 1, 2, 2)], [(1, 3, 8, 6), (1, 1, 2, 2)]],
    ),
    "dims": (
        pair([-1, -1], [3, -1]),
        {"input_shape": "b:3,-1;a:-1,-1", "dynamic_dims": "7,8,2;5,3,9"},
        [(-1, -1), (3, -1)],
        [[(8, 2), (3, 7)], [(3, 9), (3, 5)]],
    ),
    "explicit shapes": (
        pair([-1, 4], [-1]),
        {"gears": [{"a": [2, 4], "b": [3]}, {"a": [5, 4], "b": [1]}]},
        [(-1, 4), (-1,)],
        [[(2, 4), (3,)], [(5, 4), (1,)]],
    ),
    "GetNext": (
        get_next(),
        GET_NEXT,
        [(-1, 4), (3, -1), None],
        [[(2, 4), (3, 7), (5, 6)], [(8, 4), (3, 1), (5, 6)]],
    ),
    "a scope": (
        scope(),
        {},
        [(-1, 4), None, None],
        [[(1, 4), (4,), (4, 2)], [(3, 4), (4,), (4, 2)]],
    ),
}


@pytest.mark.parametrize("kind", KINDS)
def test_each_branch_keeps_its_gears_shapes_in_ges_inference(kind, tmp_path):
    net, options, marks, shapes = KINDS[kind]
    model = merged(net, tmp_path, **options)
    for branch in the_case(model).graphs.values():
        assert [data.attrs.get(OPEN_DIMS) for data in data_ops(branch)] == marks
    assert inferred_inputs(model) == shapes


@pytest.mark.parametrize("layout", ["onnx", "ascend"])
def test_so_does_a_batch_that_the_source_fixes(layout, tmp_path):
    options = {"input_shape": "x:-1,3,8,8", "dynamic_batch_size": "2,4,1", "layout": layout}
    inputs = inferred_inputs(merged(cnn(1), tmp_path, **options))
    assert [shapes[0] for shapes in inputs] == [(size, 3, 8, 8) for size in (2, 4, 1)]


def test_get_next_has_the_marks_of_its_last_open_tensor(tmp_path):
    attrs = merged(get_next(), tmp_path, **GET_NEXT).graph.nodes[0].attrs
    assert attrs[OPEN_DIMS] == (3, -1)
    assert attrs["mbatch-switch-name"] == "ascend_mbatch_shape_case"
    assert attrs["_all_origin_gears_inputs"] == (
        "ND:DT_FLOAT:next:84:2:3,7",
        "ND:DT_FLOAT:next:12:2:3,1",
    )


def test_a_scope_has_the_marks_that_ges_partitioner_reads(tmp_path):
    model = merged(scope(), tmp_path)
    body, case = model.graph.nodes[0].graphs["f"], the_case(model)
    assert case.attrs["_op_no_tiling"] is True
    assert (body.nodes[0].op, body.nodes[0].attrs["_keep_dtype"]) == ("GetShape", 1)
    for graph in (body, *case.graphs.values()):
        assert graph_record(graph).attrs["_no_need_dynamic_shape_partition"] is True
        listed = [data.attrs.get("_op_multi_dims_input_dims") for data in data_ops(graph)]
        assert listed[:2] == [(1, 4, 3, 4), None]


# Names of ports, and what GE sets anew whenever it builds a graph or its NetOutput.
_UNMARKED = ("_input_name_", "_output_name_", "_session_graph_id", "is_input_const", "true_branch")


def marks(model):
    """Return the attributes by graph, operator type and place, since scopes' names are our own."""
    found = {}
    for number, graph in enumerate(model.graph.all_graphs()):
        owners = {"graph": graph_record(graph).attrs}
        owners |= {("Data", at): data.attrs for at, data in enumerate(data_ops(graph))}
        nodes = (node for node in all_ops(graph) if node.op not in ("Data", "Const"))
        owners |= {node.op.replace("ConcatD", "Concat"): node.attrs for node in nodes}
        for owner, attrs in owners.items():
            for name, value in attrs.items():
                if value != () and not name.startswith(_UNMARKED):
                    found[number, owner, name] = repr(value)  # True is not 1.
    return found


@pytest.mark.skipif(not BY_GE.is_dir(), reason="needs the graphs that GE merged")
@pytest.mark.parametrize(
    ("name", "options"),
    [("relu", {"input_shape": "x:-1,4", "dynamic_batch_size": "1,2"}), ("scope", {})],
)
def test_we_have_every_mark_of_a_graph_that_ge_merged(name, options, tmp_path):
    theirs = marks(opened(BY_GE / f"{name}.merged-by-ge.air").model)
    ours = marks(merged(BY_GE / f"{name}.air", tmp_path, **options))
    assert sum(key[-1] == OPEN_DIMS for key in theirs) >= 2
    assert {key: ours.get(key) for key in theirs} == theirs
