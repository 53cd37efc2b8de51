"""Against what GE itself recorded in real files."""

from collections import Counter

import pytest

from gearsweep_workers.ge.records import all_graphs, op_record
from gearsweep_workers.ge_lowering.lowering import Lowering, lowerable
from gearsweep_workers.ge_lowering.table import OPERATORS
from gearsweep_workers.ir.dtypes import DType, Type
from gearsweep_workers.ir.graph import Graph, Model
from gearsweep_workers.specialise.specialiser import Memo
from support.ge_building import SAMPLES, opened
from support.ge_nets import Converted

pytestmark = pytest.mark.skipif(not SAMPLES.is_dir(), reason="needs ../shared")

BEFORE_INFERENCE = SAMPLES / "hpa_ge_proto_00006_after_multibatch_process.txt"
AFTER_INFERENCE = SAMPLES / "hpa_ge_proto_00008_after_infershape.txt"


def test_shapes_equal_those_after_ges_inference(tmp_path):
    ours = Converted(BEFORE_INFERENCE, tmp_path, input_shape="data:1,3,512,512", verify=False)

    def shapes(model):
        ports = {n.name: (*op_record(n).inputs, *op_record(n).outputs) for n in model.graph.nodes}
        return {name: [(p.shape, p.origin_shape) for p in each] for name, each in ports.items()}

    theirs = shapes(opened(AFTER_INFERENCE).model)
    assert len(theirs) == 51
    assert shapes(ours.read()) == theirs


@pytest.mark.parametrize("layout", ["onnx", "ascend"])
def test_a_dump_without_weights_gets_verified_gears(layout, tmp_path):
    """On small images, for speed."""
    small = tmp_path / "small.txt"
    small.write_text(AFTER_INFERENCE.read_text().replace(": 512\n", ": 16\n"))
    flags = {"input_shape": "data:-1,3,16,16", "dynamic_batch_size": "1,2", "merge": True}
    result = Converted(small, tmp_path, **flags, layout=layout)
    assert result.verdicts == ["passed", "passed"]
    assert result.model.merged_verification == "passed"
    assert all(gear.conversions <= 6 for gear in result.gears)


def lowered_alone(model, node):
    """Return an operator's output shapes on its own descriptors' inputs, or why there are none."""
    inputs = tuple(name and f"input{at}" for at, name in enumerate(node.inputs))
    types = {
        name: port.type for name, port in zip(inputs, op_record(node).inputs, strict=False) if name
    }
    graph = Graph([node.replace(inputs)], tuple(types), node.outputs)
    types |= dict.fromkeys(node.outputs, Type(DType.FLOAT, ()))
    source = lowerable(Model(graph, types, {}, model.opsets))
    lowering = Lowering(source, Memo.of(source))
    lowering.lower({})
    if node.outputs[0] not in lowering.views:
        return lowering.carried[node.op].partition("since ")[2]
    return [lowering.found[name].shape for name in node.outputs]


def test_each_operators_shapes_equal_those_that_ge_recorded():
    equal, others = Counter(), Counter()
    for path in SAMPLES.iterdir():
        if path.suffix == ".pbtxt" or path.name.startswith(("hiai", "harmony")):
            continue  # The same graphs again, and mobile models with operators of their own.
        model = opened(path).model
        for node in (node for graph in all_graphs(model) for node in graph.nodes):
            ports = op_record(node).outputs
            if node.op in OPERATORS and not node.graphs and ports and not ports[0].is_blank:
                found = lowered_alone(model, node)
                if found == [port.type.shape for port in ports]:
                    equal[node.op] += 1
                else:
                    others[node.op, str(found)] += 1
    assert (len(equal), equal.total()) == (17, 1042)
    assert others == {
        # Compilers drop the attributes of the operators that they fuse.
        ("Conv2D", "the attribute 'pads' is missing"): 57,
        ("FullyConnection", "the attribute 'num_output' is missing"): 1,
        # An early compiler's operators have other definitions.
        ("Pooling", "gearsweep does not know what its attribute 'data_mode' means"): 3,
        ("TransData", "the attribute 'dst_format' is missing"): 1,
        # Parts of graphs, without what decides these shapes.
        ("MirrorPad", "its input 'paddings' is not a constant that the file holds"): 1,
        ("PartitionedCall", "its subgraph 'f' is not in the file"): 3,
        ("Reshape", "the required input 'shape' is missing"): 1,
        ("TransData", "there is no recipe for storing NCHW as FRACTAL_Z_C04"): 1,
        # One of GE's own test files, which says [2,2] of every tensor.
        ("Rank", "[()]"): 1,
    }
