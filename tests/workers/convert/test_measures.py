import pytest

import gearsweep
from gearsweep_workers.contract.rows import GearRow
from gearsweep_workers.convert import measure
from gearsweep_workers.ir.dtypes import DType, Type
from gearsweep_workers.ir.graph import Graph, Model, Node
from gearsweep_workers.ops import operators
from gearsweep_workers.ops.flops import flops
from gearsweep_workers.runtimes import tolerances
from gearsweep_workers.verify.branches import branch_variants
from gearsweep_workers.verify.index_ranges import index_ranges
from support.ge_building import opened
from support.ge_nets import Net
from support.graphs import convert, parse

PRODUCT = "g (float[N,4] x) => (float[N,5] y) { y = MatMul(x, w) }"


def figures(text, tmp_path, *gears):
    [gear] = convert(parse(text, w=(4, 5)), tmp_path, *gears, verify=False).gears
    assert gear.status == "ok", gear.error
    return gear.flops, gear.peak_activation_bytes


def test_figures_are_null_exactly_where_they_are_unknown(tmp_path):
    gear = {"x": [3, 4]}
    assert figures(PRODUCT, tmp_path, gear) == (2 * 3 * 4 * 5, 4 * (12 + 15))
    assert figures(PRODUCT, tmp_path) == (None, None)
    sparse = "g (float[N,4] x) => (int64[2,?] y) { h = MatMul(x, w)  y = NonZero(h) }"
    assert figures(sparse, tmp_path, gear) == (120, None)
    moved = "g (float[N,4] x) => (float[4,N] y) { y = Transpose(x) }"
    assert figures(moved, tmp_path, gear) == (0, 96)


@pytest.mark.parametrize("equation", ["abij,jk->abik", "...ij,jk->...ik", "... j, jk"])
def test_an_einsum_costs_what_the_same_matmul_does(equation, tmp_path):
    text = (
        f'g (float[2,6,3,4] x) => (float[2,6,3,5] y) {{ y = Einsum<equation="{equation}">(x, w) }}'
    )
    assert figures(text, tmp_path)[0] == 2 * (2 * 6 * 3) * 4 * 5


def test_a_ge_file_as_it_stands_has_the_conversions_that_inspect_lists(tmp_path):
    net = Net()
    x = net("TransposeD", net.data("x", [2, 3]), perm=[1, 0])
    path = net.returns(net("Cast", x, dst_type=1)).save(tmp_path)
    [gear] = convert(path, tmp_path, {"x": [2, 3]}, verify=False).gears
    [typed] = tmp_path.glob(f"*/{gear.path}")
    row, facts = GearRow(model="m", gear=0), gearsweep.inspect(typed)
    measure.measure(opened(typed).model, row, {})
    assert (row.conversions, row.conversion_bytes, row.cast_bytes) == (1, 24, 12)
    assert (facts["conversion_bytes"], facts["cast_bytes"], gear.cast_bytes) == (24, 12, 12)


@pytest.mark.parametrize(
    "op",
    [
        *sorted(operators.RECURRENT),
        *["Add", "Cast", "Conv", "Einsum", "Gather", "If", "Loop", "MatMul", "MatMulNBits"],
        *["OneHot", "QuantizeLinear", "Relu", "Scan"],
    ],
)
@pytest.mark.parametrize("inputs", [("x",), ("x", "i")])
def test_a_custom_operator_is_not_taken_for_its_namesake(op, inputs):
    types = dict.fromkeys("xiy", Type(DType.FLOAT, (3, 4)))
    graph = Graph([Node(op, inputs, ("y",), domain="my")], ("x", "i"), ("y",))
    model, row = Model(graph, types, {}, {"": 18, "my": 1}), GearRow(model="m", gear=0)
    measure.measure(model, row, {})
    assert (flops(model), row.casts) == (None, 0)
    assert index_ranges(model) == {}
    assert list(branch_variants(model, {}, {})) == []
    assert tolerances.of_model(model) == 1e-4
