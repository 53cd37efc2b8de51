"""What every later stage takes for granted about a graph that has been read."""

from __future__ import annotations

from collections.abc import Iterator

from onnx import defs

from gearsweep_workers import operators
from gearsweep_workers.errors import BadInput
from gearsweep_workers.graph import Model, Node
from gearsweep_workers.graph_edits import defined_names

_ATTRIBUTE_TYPES = {
    defs.OpSchema.AttrType.INT: int,
    defs.OpSchema.AttrType.FLOAT: float,
    defs.OpSchema.AttrType.STRING: str,
    defs.OpSchema.AttrType.INTS: tuple,
}


def validate(model: Model) -> None:
    nodes = list(model.graph.walk())
    _check_names(model, nodes)
    forms = {
        (node.op, len(node.inputs), len(node.outputs), id(node.attrs), id(node.graphs)): node
        for node in nodes
        if not node.domain
    }
    for node in forms.values():
        for problem in _problems(node, model.opsets[""]):
            raise BadInput(f"{node} is not valid ONNX: {problem}")


def _check_names(model: Model, nodes: list[Node]) -> None:
    defined = {"", *model.constants}
    for name in defined_names(model.graph):
        if name in defined:
            raise BadInput(f"the value {name!r} is defined twice")
        defined.add(name)
    # Protobuf hands over a string that is not UTF-8 as bytes.
    for text in (*defined, *model.opsets, *{node.op for node in nodes}):
        if not isinstance(text, str):
            raise BadInput(f"the name {text!r} is not UTF-8: export the model again")
    for node in model.graph.nodes:
        if not defined.issuperset(node.reads()):
            missing = next(name for name in node.reads() if name not in defined)
            raise BadInput(f"{node} reads the value {missing!r}, which nothing defines")
    for name in model.graph.outputs:
        if name not in defined:
            raise BadInput(f"nothing defines the output {name!r}")


def _problems(node: Node, opset: int) -> Iterator[str]:
    schema = operators.schema(node.op, opset)
    if schema is None:
        return
    if not schema.min_input <= len(node.inputs) <= schema.max_input:
        yield f"it has {len(node.inputs)} inputs"
    if not schema.min_output <= len(node.outputs) <= schema.max_output:
        yield f"it has {len(node.outputs)} outputs"
    for name, formal in schema.attributes.items():
        given = node.graphs if formal.type == defs.OpSchema.AttrType.GRAPH else node.attrs
        if name not in given:
            if formal.required:
                yield f"it lacks the attribute {name!r}"
        elif not isinstance(given[name], _ATTRIBUTE_TYPES.get(formal.type, object)):
            yield f"its attribute {name!r} has the wrong type"
    if node.op in ("If", "Loop", "Scan"):
        for slot, graph in node.graphs.items():
            if len(graph.outputs) - (node.op == "Loop") != len(node.outputs):
                yield f"its {slot} has {len(graph.outputs)} outputs"
