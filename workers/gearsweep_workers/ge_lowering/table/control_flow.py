"""Operators with subgraphs, and those that choose a gear.

Each becomes an ONNX If or Loop whose bodies still hold GE operators. Those are lowered as the
specialiser reaches them, with the types that it has settled on.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from gearsweep_workers.contract.errors import InvalidGear, Unsupported
from gearsweep_workers.ge.records import (
    DATA_OPS,
    PARENT_INDEX,
    graph_record,
    parent_inputs,
    parent_outputs,
)
from gearsweep_workers.ge_lowering.layout_family import LayoutFamily
from gearsweep_workers.ge_lowering.node_view import GeNodeView
from gearsweep_workers.ge_lowering.operator_row import GeOperator, Meaning, if_given, required, row
from gearsweep_workers.ir.dtypes import DType
from gearsweep_workers.ir.edits import defined_names, renamed
from gearsweep_workers.ir.graph import GE_DOMAIN, Graph, Node

TRUTH = "_Truth"
"""An operator of our own: a GE condition, as the boolean scalar that ONNX wants."""


def _received(view: GeNodeView, graph: Graph, values: Sequence[str]) -> list[str]:
    """Return what each input of a subgraph receives. A renamed copy has its original's record."""
    data = (node for node in graph_record(graph).sources.values() if node.op in DATA_OPS)
    stated = sorted(node.attrs[PARENT_INDEX] for node in data if PARENT_INDEX in node.attrs)
    indexes = stated if len(stated) == len(graph.inputs) else parent_inputs(view.node, graph)
    return [values[index] for index in indexes]


def _applied(view: GeNodeView, graph: Graph, values: Sequence[str]) -> Graph:
    """Return a subgraph that reads its owner's inputs by name, with its outputs in order."""
    passed = [
        Node("Identity", (value,), (name,), domain=GE_DOMAIN)
        for name, value in zip(graph.inputs, _received(view, graph, values), strict=True)
    ]
    results = dict(zip(parent_outputs(graph), graph.outputs, strict=True))
    return Graph(passed + graph.nodes, (), tuple(v for _, v in sorted(results.items())), graph.name)


def _subgraph(view: GeNodeView, slot: str) -> Graph:
    if slot not in view.node.graphs:
        raise Unsupported(f"its subgraph {slot!r} is not in the file")
    return view.node.graphs[slot]


def _inline(view: GeNodeView, graph: Graph) -> Sequence[str]:
    for node in graph.nodes:
        view.builder.add(node)
    return graph.outputs


def run_subgraph(view: GeNodeView, graph: Graph) -> Sequence[str]:
    """Lower a subgraph in place, on its owner's inputs."""
    return _inline(view, _applied(view, graph, view.values))


def _truth(view: GeNodeView, value: str) -> str:
    """A scalar is true unless it is zero, and any other tensor unless it is empty."""
    is_flag = view.dtype(value) == DType.BOOL and view.shape(value) == (1,)
    scalar = view.reshape(value, []) if is_flag or not view.rank(value) else view.op("Size", value)
    return view.cast(scalar, DType.BOOL)


def _choice(view: GeNodeView, condition: str, first: Graph, second: Graph) -> Node:
    outputs = tuple(view.builder.fresh("if") for _ in first.outputs)
    return Node("If", (condition,), outputs, graphs={"then_branch": first, "else_branch": second})


def _if(view: GeNodeView) -> Sequence[str]:
    slots = ("then_branch", "else_branch")
    branches = (_applied(view, _subgraph(view, slot), view.values) for slot in slots)
    choice = _choice(view, _truth(view, view.input("cond")), *branches)
    view.builder.add(choice)
    return choice.outputs


def _case(view: GeNodeView) -> Sequence[str]:
    """An index that is out of range takes the last branch."""
    slots = [f"branches{number}" for number in range(max(len(view.node.graphs), 1))]
    branches = [_applied(view, _subgraph(view, slot), view.values) for slot in slots]
    index = view.reshape(view.input("branch_index"), [])
    is_negative = view.op("Less", index, view.scalar(0, index))
    index = view.op("Where", is_negative, view.scalar(len(branches), index), index)
    return _inline(view, _chosen(view, index, branches, range(len(branches))))


def _chosen(view: GeNodeView, index: str, branches: Sequence[Graph], among: range) -> Graph:
    if len(among) == 1:
        return branches[among[0]]
    half = len(among) // 2  # Protobuf cannot nest a hundred Ifs.
    is_low = view.op("Less", index, view.scalar(among[half], index))
    halves = (_chosen(view, index, branches, part) for part in (among[:half], among[half:]))
    choice = _choice(view, is_low, *halves)
    return Graph([choice], (), choice.outputs, f"branches_{among[0]}_to_{among[-1]}")


def _while(view: GeNodeView) -> Sequence[str]:
    """Loop tests its condition before the first trip, and then at the end of each."""
    fresh, test = view.builder.fresh, _subgraph(view, "cond")
    first_test = renamed(test, {name: fresh(name) for name in defined_names(test)}, "")
    enters = _truth(view, view.builder.resolve(run_subgraph(view, first_test)[0]))

    carried = tuple(fresh("carried") for _ in view.values)
    step = _applied(view, _subgraph(view, "body"), carried)
    next_test = _applied(view, test, step.outputs)
    goes_on = Node(TRUTH, next_test.outputs[:1], (fresh("goes_on"),), domain=GE_DOMAIN)
    body = Graph(
        [*step.nodes, *next_test.nodes, goes_on],
        (fresh("trip"), fresh("condition"), *carried),
        (*goes_on.outputs, *step.outputs),
        step.name,
    )
    outputs = tuple(fresh("loop") for _ in carried)
    view.builder.add(Node("Loop", ("", enters, *view.values), outputs, graphs={"body": body}))
    return outputs


def _partitioned_call(view: GeNodeView) -> Sequence[str]:
    return run_subgraph(view, _subgraph(view, "f"))


def _map_index(view: GeNodeView) -> str:
    """Look a gear's values up in the table of all gears, which lie end to end."""
    if view.get("transpose"):
        raise Unsupported("its table is transposed, in a way that depends on the chip")
    key = view.ints("x")
    table = np.reshape(view.ints("data_seq"), (-1, len(key))).tolist()
    if key not in table:
        raise InvalidGear(f"no gear has the values {key}")
    return view.builder.constant(table.index(key), DType.INT32)


def _dynamic_dims(view: GeNodeView) -> str:
    """`shape_info` has each input's rank and then its dims, with -1 where a gear sets one."""
    info, shapes = view.ints("shape_info"), view.inputs("input")
    dims: list[int] = []
    while info:
        dims, info = dims + info[1 : info[0] + 1], info[info[0] + 1 :]
    positions = [position for position, size in enumerate(dims) if size < 0]
    return view.op("Gather", view.op("Concat", *shapes, axis=0), indices=positions)


def _owners(names: str, ports: str, meaning: Meaning, **attrs: object) -> Iterator[GeOperator]:
    layout = LayoutFamily.LOOP if meaning is _while else LayoutFamily.CALL
    for name in names.split():
        yield row(name, f"{ports} -> output*", meaning, layout, **attrs)


_CALL = {"config": "", "config_proto": "", "executor_type": ""}

ROWS = (
    *_owners("If StatelessIf _If", "cond input*", _if),
    *_owners("Case StatelessCase", "branch_index input*", _case),
    *_owners("While StatelessWhile", "input*", _while, parallel_iterations=10),
    *_owners("_While", "input*", _while),
    *_owners("PartitionedCall StatefulPartitionedCall", "args*", _partitioned_call, **_CALL),
    row("MapIndex", "x data_seq level_index? -> y", _map_index, transpose=if_given(bool)),
    row(
        "GetDynamicDims",
        "input* -> dims",
        _dynamic_dims,
        shape_info=required(list[int]),
        N=required(int),
    ),
)
OWN_ROWS = (row(TRUTH, "x -> y", lambda view: _truth(view, view.x)),)
