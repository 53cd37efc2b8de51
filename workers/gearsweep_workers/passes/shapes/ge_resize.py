"""A GE graph at other sizes: what resizing did to its lowering, done to the graph itself."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from gearsweep_workers.contract.errors import Unsupported
from gearsweep_workers.ge.records import op_record
from gearsweep_workers.ge_lowering import storage
from gearsweep_workers.ge_lowering.edits import value_names, with_nodes_mapped
from gearsweep_workers.ge_lowering.lowering import Lowering
from gearsweep_workers.ge_lowering.node_view import GeNodeView
from gearsweep_workers.ge_lowering.operator_row import Growth
from gearsweep_workers.ge_lowering.table import OPERATORS
from gearsweep_workers.ir.graph import Model, Node
from gearsweep_workers.ir.tensors import Tensor
from gearsweep_workers.ops.operators import family

if TYPE_CHECKING:
    from gearsweep_workers.passes.shapes.resize.transform import Resized

_SIZE_LISTS = {"ConstantOfShape": 0, "Expand": 1, "Reshape": 1, "Resize": 3, "Slice": 2, "Split": 1}
"""The inputs whose rewriting shows in the result's shape, by which a lowering is then checked."""
_SAMPLED = family(
    "ResizeBilinearV2 ResizeBilinearV2D ResizeNearestNeighborV2 ResizeNearestNeighborV2D"
)


def with_new_sizes(source: Model, lowering: Lowering, resized: Resized) -> tuple[Model, list[str]]:
    """Return the graph with its constants rewritten, and a line for each that changed or stayed."""
    names, constants, changes = value_names(source), {}, []
    rewritten: dict[object, list[tuple[Node, Node]]] = {}
    for pair in resized.rewritten.items():
        rewritten.setdefault(pair[0].origin, []).append(pair)

    def edited(node: Node) -> Node:
        view = lowering.views.get(node.outputs[0]) if node.outputs else None
        if view is None or not (view in rewritten or "input_size" in (*view.ports, *node.attrs)):
            return node
        inputs, attrs = list(node.inputs), dict(node.attrs)
        tensors = dict(_new_operands(view, rewritten.get(view, ()), resized.model))
        for name, sizes in _new_sizes(view, lowering, resized).items():
            if name not in view.ports:
                if tuple(sizes) != tuple(attrs[name]):
                    changes.append(f"{node}: its {name} {list(attrs[name])} became {list(sizes)}")
                attrs[name] = tuple(sizes)
            else:
                at = view.ports[name][0]
                if (old := source.constants.get(inputs[at])) and old.tolist() != list(sizes):
                    tensors[at] = Tensor.of(sizes, old.dtype)
        for at, tensor in tensors.items():
            changes.append(f"{node}: its input {inputs[at]!r} was rewritten")
            inputs[at] = names.fresh(f"{node.name}_resized")
            constants[inputs[at]] = tensor
        return node.replace(tuple(inputs), attrs=attrs)

    graph = with_nodes_mapped(source.graph, edited)
    types = source.types | {name: tensor.type for name, tensor in constants.items()}
    model = replace(source, graph=graph, types=types, constants=source.constants | constants)
    return model, [*changes, *resized.decided]


def _new_sizes(
    view: GeNodeView, lowering: Lowering, resized: Resized
) -> Mapping[str, Sequence[int]]:
    values = [lowering.resolve(name) for name in view.node.outputs]
    if not all(value in resized.shapes for value in values):
        return {}
    outputs, resize = [resized.shapes[value] for value in values], OPERATORS[view.node.op].resize
    if view.node.op in _SAMPLED:
        return {"size": [outputs[0][axis] for axis in view.spatial_axes]}
    arguments = resize(view, Growth(1, 1, None, outputs)) if resize else {}
    return arguments if isinstance(arguments, Mapping) else {}


def _new_operands(
    view: GeNodeView, pairs: Sequence[tuple[Node, Node]], lowered: Model
) -> Iterator[tuple[int, Tensor]]:
    """Yield the tables and numbers that were rewritten, by their places among the GE inputs."""
    ports = op_record(view.node).inputs
    no_form = Unsupported(
        f"the new sizes need a change at {view.node} that has no GE form here: "
        "export the model at that size, or with the dim open"
    )
    for old, new in pairs:
        if old.attrs != new.attrs:
            raise no_form
        for at, (was, now) in enumerate(zip(old.inputs, new.inputs, strict=True)):
            if was == now or _SIZE_LISTS.get(old.op) == at:
                continue
            if was not in view.values or any(map(storage.is_converted, ports)):
                raise no_form
            yield view.values.index(was), lowered.constants[now]
