"""A written GE file as ONNX, so that verification runs what the user gets."""

from gearsweep_workers.contract.errors import InvalidGear
from gearsweep_workers.ge.records import all_ops, op_record
from gearsweep_workers.ge.stored_gears import SHAPE_INPUT, read_gears
from gearsweep_workers.ge_lowering import storage
from gearsweep_workers.ge_lowering.lowering import Lowering, check_runnable, lowerable
from gearsweep_workers.ge_lowering.seeded_weights import SeededWeights
from gearsweep_workers.ir.dtypes import DType, Shape, Type
from gearsweep_workers.ir.graph import Graph, Model
from gearsweep_workers.ir.tensors import Tensor
from gearsweep_workers.passes.gear import Gear
from gearsweep_workers.passes.merge.ge_dataset import open_dataset
from gearsweep_workers.specialise.specialiser import Memo


class WrittenFile:
    """A gear's file, or a merged one. Its faults are raised as InvalidGear."""

    def __init__(self, model: Model, seeded_weights: SeededWeights) -> None:
        for fault in storage.disagreements(model):
            raise InvalidGear(fault)
        picks_by_dataset = any(node.op == "GetDynamicDims" for node in model.graph.nodes)
        dataset = open_dataset(model) if picks_by_dataset else None
        self._source = lowerable(dataset.model if dataset else model, seeded_weights)
        self._memo = Memo.of(self._source)
        self._gears = read_gears(model)

    def lowered(self, gear: Gear) -> Model:
        """Return what the file computes at one gear, having held it to its own descriptors."""
        root = self._source.graph
        shapes = dict(gear.shapes)
        if missing := shapes.keys() - set(root.inputs):
            raise InvalidGear(f"it has no input {min(missing)!r}")
        lowering = Lowering(self._source, self._memo, runs_conversions=True)
        lowered = lowering.lower(shapes, gear.standard.graph.outputs, self._selection(shapes))
        check_runnable(lowered)
        for graph in root.all_graphs():
            is_reached = lowering.found.keys() >= set(graph.inputs)
            # The graph around a Case of gears describes each tensor at its largest.
            if is_reached and not any("_batch_num" in node.attrs for node in graph.nodes):
                _check_descriptors(graph, lowering)
        return lowered

    def _selection(self, shapes: dict[str, Shape | None]) -> dict[str, Tensor]:
        """Return what a caller puts in the shape input, by what the file says of its gears."""
        root = self._source.graph
        if SHAPE_INPUT not in root.inputs:
            return {}
        if shapes not in self._gears:
            raise InvalidGear("it does not list this gear")
        case = next(node for node in root.nodes if "_batch_num" in node.attrs)
        values = case.attrs[f"_pred_value_{self._gears.index(shapes)}"]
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
