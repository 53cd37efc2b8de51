"""GE's operators: for each, its signature and its meaning in ONNX operators."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import chain

from gearsweep_workers.ge import metadata
from gearsweep_workers.ge.attribute_types import AttributeTypes
from gearsweep_workers.ge.records import op_record
from gearsweep_workers.ge_lowering.operator_row import GeOperator, NamedBy
from gearsweep_workers.ge_lowering.storage import axis_names
from gearsweep_workers.ge_lowering.table import (
    control_flow,
    convolutions,
    elementwise,
    images,
    indexing,
    lookups,
    norms,
    pools,
    products,
    quantisation,
    reductions,
    shapes,
)
from gearsweep_workers.ge_lowering.table.bookkeeping import is_bookkeeping
from gearsweep_workers.ir.graph import Node
from gearsweep_workers.ops.signatures import Arity, Contradiction, positions
from gearsweep_workers.ops.tables import table

FAMILIES: Mapping[str, Sequence[GeOperator]] = {
    "Convolutions": convolutions.ROWS,
    "Pools": pools.ROWS,
    "Norms, scales and biases": norms.ROWS,
    "Matrix products": products.ROWS,
    "Activations": elementwise.ACTIVATIONS,
    "Arithmetic": elementwise.ARITHMETIC,
    "Comparison and choice": elementwise.LOGIC,
    "Reductions and softmax": reductions.ROWS,
    "Shapes, types and formats": shapes.ROWS,
    "Joining, cutting and indexing": indexing.ROWS,
    "PyTorch's indexing": lookups.ROWS,
    "Quantisation": quantisation.ROWS,
    "Resizing images": images.ROWS,
    "Control flow": control_flow.ROWS,
}

OPERATORS: Mapping[str, GeOperator] = table(
    *((each.name, each) for each in chain(*FAMILIES.values(), control_flow.OWN_ROWS))
)
ATTRIBUTE_TYPES: AttributeTypes = {
    op: {name: each.kind for name, each in declared.attrs.items()}
    for op, declared in OPERATORS.items()
}
KEEP_THEIR_AXES = frozenset(
    each.name
    for family in (
        convolutions.ROWS,
        pools.ROWS,
        norms.ROWS,
        images.ROWS,
        quantisation.ROWS,
        elementwise.ACTIVATIONS,
        elementwise.ARITHMETIC,
        elementwise.LOGIC,
    )
    for each in family
) | {
    name
    for name in OPERATORS
    if name.startswith(("Cast", "Concat", "Identity", "MirrorPad", "Pad", "Slice", "Split"))
}


def recovered(node: Node) -> Node:
    """Add what an older file leaves out: default attributes, and slots for optional inputs."""
    if node.op not in OPERATORS:
        return node
    declared = OPERATORS[node.op]
    missing = declared.signature.inputs[len(node.inputs) :]
    slots = len(missing) if all(formal.arity is Arity.OPTIONAL for formal in missing) else 0
    if not slots and declared.defaults.keys() <= node.attrs.keys():
        return node
    defaults = {name: value for name, value in declared.defaults.items() if name not in node.attrs}
    return node.replace(node.inputs + ("",) * slots, attrs={**node.attrs, **defaults})


def unknown_attributes(node: Node) -> list[str]:
    """Return the attributes that may give an operator of the table another meaning than its row."""
    known = OPERATORS[node.op].attrs if node.op in OPERATORS else node.attrs
    return [name for name in node.attrs if name not in known and not is_bookkeeping(node, name)]


def check_declaration(node: Node) -> None:
    """Raise if a node has less or more than its row, or its file declares its type another way."""
    if unknown := unknown_attributes(node):
        raise Contradiction(f"gearsweep does not know what its attribute {min(unknown)!r} means")
    signature, stored = OPERATORS[node.op].signature, metadata.stored_signature(node)
    if missing := signature.required_attrs - node.attrs.keys():
        raise Contradiction(f"the attribute {min(missing)!r} is missing")
    # Either declaration may be the newer and longer one, but they must start alike.
    for ours, theirs in zip(signature.inputs, stored.inputs if stored else (), strict=False):
        if ours.name != theirs.name:
            raise Contradiction(f"the file declares its input {ours.name!r} as {theirs.name!r}")


def input_ports(node: Node) -> Mapping[str, Sequence[int]]:
    """Map each declared input to its positions, by the stored names if those account for all."""
    formals = OPERATORS[node.op].signature.inputs
    with suppress(Contradiction):
        ports = positions(formals, node.inputs, metadata.input_names(node), "input")
        if sum(map(len, ports.values())) == sum(map(bool, node.inputs)):
            return ports
    return positions(formals, node.inputs, None, "input")


def data_position(op: str) -> int:
    """Return the position of the image among the inputs of an operator that names its axes."""
    names = [formal.name for formal in OPERATORS[op].signature.inputs]
    return names.index("x" if "x" in names else "out_backprop")


def data_format(node: Node, rank: int) -> str | None:
    """Return the names that an operator gives to its data's axes, if it gives them any."""
    declared = OPERATORS.get(node.op)
    if declared is None or declared.axes_named_by is None:
        return None
    position = data_position(node.op)
    ports = op_record(node).inputs[position : position + 1]
    candidates = [
        *(axis_names(port, rank) for port in ports),
        node.attrs.get("data_format", declared.defaults.get("data_format")),
    ]
    if declared.axes_named_by is NamedBy.ATTRIBUTE:
        candidates.reverse()
    for name in candidates:
        # Files say NHWC of data of any rank, to mean that the channels come last.
        if name in ("NCHW", "NCDHW", "NCL", "NHWC", "NDHWC"):
            space = {3: "L", 4: "HW", 5: "DHW"}.get(rank, "?" * (rank - 2))
            return f"N{space}C" if name.endswith("C") else f"NC{space}"
    return None
