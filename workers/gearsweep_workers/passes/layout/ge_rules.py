"""The layout rule of each family that the rows of GE's operators name.

Their attributes speak of origin axes whatever the storage format, so no rule restates any.
"""

from collections.abc import Sequence
from functools import partial

from gearsweep_workers.ge.records import op_record
from gearsweep_workers.ge_lowering.edits import ge_ties
from gearsweep_workers.ge_lowering.layout_family import LayoutFamily
from gearsweep_workers.ge_lowering.storage import axis_names
from gearsweep_workers.ge_lowering.table import (
    OPERATORS,
    data_format,
    input_ports,
    unknown_attributes,
)
from gearsweep_workers.ir.graph import GE_DOMAIN, Model, Node
from gearsweep_workers.packing.recipes import Dims
from gearsweep_workers.passes.layout import families
from gearsweep_workers.passes.layout.families import NodeFacts, Unknown, along
from gearsweep_workers.passes.layout.network import Dialect, Network
from gearsweep_workers.passes.layout.rules import UNCHANGED, Aligned, PadValues
from gearsweep_workers.passes.layout.target import GE_ROLES


def _members(*layouts: LayoutFamily) -> frozenset[str]:
    return frozenset(name for name, row in OPERATORS.items() if row.layout in layouts)


def _integers(facts: NodeFacts, name: str) -> list[int]:
    """Return an argument that is a constant input or, in an operator's D form, an attribute."""
    if ports := input_ports(facts.node).get(name):
        return facts.values(ports[0])
    if name not in facts.node.attrs:
        raise Unknown
    given = facts.node.attrs[name]
    return list(given) if isinstance(given, tuple) else [given]


def _data(facts: NodeFacts) -> Sequence[int]:
    return input_ports(facts.node).get("x") or [0]


def _concat(facts: NodeFacts) -> Aligned:
    axis = facts.axis(_integers(facts, "concat_dim")[0], facts.result)
    return families.joining(facts, axis, facts.result, _data(facts))


def _split(facts: NodeFacts) -> Aligned:
    whole = _data(facts)[0]
    axis = facts.axis(_integers(facts, "split_dim")[0], whole)
    return families.joining(facts, axis, whole, facts.outputs)


def _reduce(facts: NodeFacts) -> Aligned:
    axes = facts.axes(_integers(facts, "axes") or range(len(facts.shape(0))))
    return families.reducing(facts, axes, ignores_zeros=facts.node.op.startswith("ReduceSum"))


def _on_axes(facts: NodeFacts, name: str, padding: PadValues = PadValues.ZERO) -> Aligned:
    return along(facts, facts.axes(_integers(facts, name)), padding=padding)


def _resizing(facts: NodeFacts, padding: PadValues = PadValues.ZERO) -> Aligned:
    """Slices, pads and tiles work along the axes whose sizes they change."""
    pairs = enumerate(zip(facts.shape(0), facts.shape(facts.result), strict=False))
    return along(facts, [axis for axis, (old, new) in pairs if old != new], padding=padding)


def _strided_slice(facts: NodeFacts) -> Aligned | None:
    is_forward = not facts.node.attrs.get("new_axis_mask") and min(_integers(facts, "strides")) > 0
    return _resizing(facts) if is_forward else None


def _per_channel(facts: NodeFacts) -> Aligned:
    """The other operand is a vector, which no layout changes."""
    if len(facts.shape(1)) > 1:
        raise Unknown
    return along(facts, (), padding=PadValues.FINITE)


_RULES: dict[LayoutFamily, families.Row] = {
    LayoutFamily.SCALING: families.scaling,
    LayoutFamily.SHIFTING: families.shifting,
    LayoutFamily.BOUNDED: families.bounded,
    LayoutFamily.UNBOUNDED: families.unbounded,
    LayoutFamily.DIVIDING: families.dividing,
    LayoutFamily.RAISING: families.raising,
    LayoutFamily.PER_CHANNEL: _per_channel,
    LayoutFamily.CONCAT: _concat,
    LayoutFamily.SPLIT: _split,
    LayoutFamily.REDUCTION: _reduce,
    LayoutFamily.SOFTMAX: partial(_on_axes, name="axes", padding=PadValues.FINITE),
    LayoutFamily.GATHER: partial(_on_axes, name="axis"),
    LayoutFamily.RESIZING: _resizing,
    LayoutFamily.FILLING: partial(_resizing, padding=PadValues.UNSAFE),
    LayoutFamily.STRIDED_SLICE: _strided_slice,
}


def _permutation(node: Node, model: Model) -> Dims | None:
    facts = NodeFacts(node, model)
    try:
        perm = facts.axes(_integers(facts, "order" if node.op == "Permute" else "perm"))
        return tuple(perm) if sorted(perm) == list(range(len(facts.shape(0)))) else None
    except Unknown:
        return None


def _stated_formats(node: Node, model: Model) -> dict[int, str]:
    if node.op not in OPERATORS or not node.outputs:
        return {}
    rank = len(model.type(node.outputs[0]).shape or ())
    name = data_format(node, rank) if rank in (4, 5) else None
    roles = GE_ROLES.get(node.op)
    if node.op == "GlobalAveragePool" and rank in (4, 5):
        name = "NCHW" if rank == 4 else "NCDHW"
    if name is None:
        return {}
    stated = dict.fromkeys((roles.data[0] if roles else 0, len(node.inputs)), name)
    if roles and roles.filter is not None:
        port = op_record(node).inputs[roles.filter :][:1]
        usual = name[1:] + "N" if name.endswith("C") else name
        stated[roles.filter] = (port and axis_names(port[0], rank)) or usual
    return stated


def hold_unknown_forms(network: Network) -> None:
    """An attribute that is not understood may speak of axes, so its operator keeps its formats."""
    for operator in network.operators:
        if operator.node and unknown_attributes(operator.node):
            operator.plan, operator.is_fixed = UNCHANGED, True


GE = Dialect(
    domain=GE_DOMAIN,
    roles=GE_ROLES,
    rules={name: _RULES[row.layout] for name, row in OPERATORS.items() if row.layout in _RULES},
    anchors=OPERATORS.keys(),
    reshapes=_members(LayoutFamily.RESHAPE),
    transposes=_members(LayoutFamily.TRANSPOSE),
    loops=_members(LayoutFamily.LOOP) | {"For"},  # For has no row, but its body repeats.
    permutation=_permutation,
    ties=lambda node, _: ge_ties(node),
    stated_formats=_stated_formats,
    groups=lambda node, _: max(node.attrs.get("groups", 1), 1),
)
