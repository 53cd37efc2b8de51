import pytest

from gearsweep_workers.ir.dtypes import DType, Type
from gearsweep_workers.ir.graph import Graph, Model, Node
from gearsweep_workers.passes.target.npu import load_npu


def fate(target, op, shape=(1, 2, 3, 3), dtype=DType.FLOAT, **attrs):
    node = Node(op, ("x",), ("y",), attrs)
    types = dict.fromkeys("xy", Type(dtype, shape))
    model = Model(Graph([node], ("x",), ("y",)), types, {}, {"": 18})
    return load_npu(target).rule_for(node, model).fate


def test_a_fate_depends_on_the_operator_and_its_form():
    assert fate("qnn", "Relu") == "fine"
    assert fate("qnn", "Relu", (1,) * 6) == "cpu"
    assert fate("rknn", "Relu", (None, 2)) == "refused"
    assert fate("qnn", "AveragePool", pads=(1, 1, 1, 1)) == "wrong"
    assert fate("qnn", "AveragePool", pads=(1, 1, 1, 1), count_include_pad=1) == "fine"


def test_a_file_extends_a_target_and_its_rules_come_first():
    text = 'extends = "rknn"\nopset = 13\n[[rules]]\noperators = ["TopK"]\nfate = "fine"'
    assert (load_npu(text).opset, load_npu(text).float16) == (13, True)
    assert (fate("rknn", "TopK"), fate(text, "TopK"), fate(text, "If")) == (
        "cpu",
        "fine",
        "refused",
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("qmn", "did you mean qnn"),
        ('extends = "x = 1"', "unknown name"),
        ("opset = ", "not valid TOML"),
        ("opset = 3", "opset"),
        ("ranks = 3", "unknown field `ranks`"),
        ('extends = "qnn"\nrules = 3', "Expected `array`"),
        ('types = ["float17"]', "unknown type"),
        ('[[rules]]\nfate = "slow"', "slow"),
        ('[[rules]]\nfate = "cpu"\noperators = ["Softmx"]', "did you mean Softmax"),
        ('[[rules]]\nfate = "cpu"\nforms = ["dinamic"]', "did you mean dynamic"),
    ],
)
def test_a_fault_in_a_target_is_named(text, message):
    with pytest.raises(ValueError, match=message):
        load_npu(text)
