"""A written GE file as ONNX, so that verification runs what the user gets."""

from __future__ import annotations

from gearsweep_workers.dtypes import DType, Shape, Type
from gearsweep_workers.errors import InvalidGear
from gearsweep_workers.ge.records import all_ops, op_record
from gearsweep_workers.ge.stored_gears import SHAPE_INPUT, read_gears
from gearsweep_workers.ge_gears import storage
from gearsweep_workers.ge_gears.dataset import open_dataset
from gearsweep_workers.ge_gears.lowering import Lowering, check_runnable, lowerable
from gearsweep_workers.ge_gears.stand_ins import StandIns
from gearsweep_workers.gears.gear import Gear, InputShapes
from gearsweep_workers.gears.specialise import Memo
from gearsweep_workers.graph import Graph, Model
from gearsweep_workers.tensors import Tensor


def lowered_as_written(written: Model, gear: Gear, stand_ins: StandIns) -> Model:
    """Lower a gear's file, or a merged file at that gear, and hold it to its own descriptors."""
    for fault in storage.disagreements(written):
        raise InvalidGear(fault)
    shapes = {name: gear.model.type(name).shape for name in gear.model.graph.inputs}
    if not shapes.keys() <= set(written.graph.inputs) and (dataset := open_dataset(written)):
        written = dataset.model
    if missing := shapes.keys() - set(written.graph.inputs):
        raise InvalidGear(f"it has no input {min(missing)!r}")
    source = lowerable(written, stand_ins)
    lowering = Lowering(source, Memo.of(source))
    lowered = lowering.lower(shapes, gear.standard.graph.outputs, _selection(written, shapes))
    check_runnable(lowered)
    for graph in written.graph.all_graphs():
        # A multi-batch root describes each tensor at its largest.
        if not any("_batch_num" in node.attrs for node in graph.nodes):
            _check_descriptors(graph, lowering)
    return lowered


def _selection(written: Model, shapes: InputShapes) -> dict[str, Tensor]:
    """Return what a caller puts in the shape input, going by what the file says of its gears."""
    if SHAPE_INPUT not in written.graph.inputs:
        return {}
    listed = read_gears(written)
    if shapes not in listed:
        raise InvalidGear("it does not list this gear")
    case = next(node for node in written.graph.nodes if "_batch_num" in node.attrs)
    values = case.attrs[f"_pred_value_{listed.index(dict(shapes))}"]
    return {SHAPE_INPUT: Tensor.of(values, DType.INT32)}


def _check_descriptors(graph: Graph, lowering: Lowering) -> None:
    for node in all_ops(graph):
        record = op_record(node)
        for names, ports in ((node.inputs, record.inputs), (node.outputs, record.outputs)):
            for name, port in zip(names, ports, strict=False):
                found = lowering.found.get(name)
                if found and not _describes(port.type, found):
                    raise InvalidGear(
                        f"{node} describes {name!r} as {port.type}, but it is {found}"
                    )
                stored = found and found.is_static and port.type.is_static
                if found and stored and port.shape != storage.stored_shape(port, found.shape):
                    raise InvalidGear(f"{node} stores {found} as {port.format}{list(port.shape)}")


def _describes(stored: Type, found: Type) -> bool:
    if not found.is_static:
        return True
    dims: Shape = found.dims if stored.shape is None else stored.shape
    sizes_agree = all(a in (None, b) for a, b in zip(dims, found.dims, strict=False))
    return stored.dtype == found.dtype and len(dims) == len(found.dims) and sizes_agree
