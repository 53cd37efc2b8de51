"""ATC's rules, which say what stays float32 without running anything."""

from collections.abc import Sequence
from fnmatch import fnmatchcase

from gearsweep_workers.contract.errors import InvalidGear
from gearsweep_workers.ir.dtypes import FLOATS, DType
from gearsweep_workers.ir.graph import Model, Node
from gearsweep_workers.ops.ports import Slot, input_slots, output_slots
from gearsweep_workers.passes.precision.keep_dtype import label
from gearsweep_workers.passes.precision.network import Kept, Network, Unit
from gearsweep_workers.request.precision import BY_TYPE, EVERY_OUTPUT, PrecisionRequest, Rule


def kept_by_name(network: Network, request: PrecisionRequest) -> Kept:
    return {
        unit: "keep_dtype names it"
        for unit in (network.units if request.keep else ())
        if not request.keep.isdisjoint(_lines_naming(network, unit.node))
    }


def unmatched_lines(network: Network, request: PrecisionRequest) -> list[str]:
    nodes = network.model.graph.walk() if request.keep else ()
    return sorted(request.keep.difference(*(_lines_naming(network, node) for node in nodes)))


def unmatched_types(network: Network, request: PrecisionRequest) -> list[str]:
    """Return the types in the mixlist that a gear lacks, and refuse a misspelling of one it has."""
    nodes = network.model.graph.walk() if request.listed else ()
    types = {op for node in nodes for op in network.dialect.ge_types(node, network.model)}
    spellings = {_letters(op): op for op in sorted(types)}
    unmatched = sorted(request.listed - types)
    for op in unmatched:
        if meant := spellings.get(_letters(op)):
            raise InvalidGear(f"modify_mixlist names {op!r}, but the operator is spelt {meant!r}")
    return unmatched


def _letters(op: str) -> str:
    return "".join(filter(str.isalnum, op)).lower()


def _lines_naming(network: Network, node: Node) -> list[str]:
    return [label(node), *(BY_TYPE + op for op in network.dialect.ge_types(node, network.model))]


def kept_by_rule(network: Network, request: PrecisionRequest, kept: Kept) -> Kept:
    """Add to what is kept already all that a mode leaves in float32."""
    kept = dict(kept)
    for unit in (unit for unit in network.units if unit not in kept):
        if request.rule is Rule.PRODUCTS and unit.node.qualified_op not in network.dialect.products:
            kept[unit] = "the mode narrows only products and convolutions"
        elif request.rule is Rule.LISTS and (reason := _listed(network, request, kept, unit)):
            kept[unit] = reason
    return kept


def _listed(network: Network, request: PrecisionRequest, kept: Kept, unit: Unit) -> str | None:
    types = network.dialect.ge_types(unit.node, network.model)
    lists = {request.lists.get(op) for op in types}
    if "black-list" in lists:
        return "it is on the black list"
    if "white-list" in lists and "gray-list" not in lists:
        return None
    first = next((name for name in unit.reads if name not in network.model.constants), "")
    writer = network.writer.get(first)
    if (writer and writer not in kept) or (first in request.fp16_inputs):
        return None
    return "it is gray, and its first input is float32"


def port_types(model: Model, request: PrecisionRequest) -> dict[Slot, int]:
    """Return the inputs and outputs that are asked to have another type."""
    inputs, outputs = input_slots(model.graph), output_slots(model.graph)
    asked = {
        slot: DType.FLOAT16.value
        for name in request.fp16_inputs
        for slot in _named(model, inputs, name, "input_fp16_nodes")
    }
    for name, dtype in sorted(request.output_types.items()):
        floats = (slot for slot in outputs if model.type(slot.value).dtype in FLOATS)
        named = floats if name == EVERY_OUTPUT else _named(model, outputs, name, "output_type")
        asked |= dict.fromkeys(named, dtype)
    return {slot: dtype for slot, dtype in asked.items() if dtype != model.type(slot.value).dtype}


def _named(model: Model, ports: Sequence[Slot], name: str, key: str) -> list[Slot]:
    """Find ports by a tensor's name, or as ATC does, by `node:index`."""
    floats = [slot for slot in ports if model.type(slot.value).dtype in FLOATS]
    nodes = model.graph.nodes
    by_node = {f"{node.name}:{at}": n for node in nodes for at, n in enumerate(node.outputs)}
    named = [slot for slot in floats if slot.value in (name, by_node.get(name))]
    if found := named or [slot for slot in floats if fnmatchcase(slot.value, name)]:
        return found
    known = ", ".join(repr(slot.value) for slot in floats[:12]) or "none"
    raise InvalidGear(f"{key} names {name!r}, but the model's float ports there are: {known}")
