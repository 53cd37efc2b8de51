"""The tables that a gear looks rows up in, of which any one run reads only a few."""

from collections.abc import Iterator

import numpy as np

from gearsweep_workers.contract.errors import Mismatch
from gearsweep_workers.files.side_files import SideFiles
from gearsweep_workers.ir.graph import Model, Node
from gearsweep_workers.ir.tensors import Tensor
from gearsweep_workers.onnx.parse import TensorReader, parse_file
from gearsweep_workers.passes.gear import Gear
from gearsweep_workers.runtimes import tolerances
from gearsweep_workers.runtimes.compare import errors, widened
from gearsweep_workers.sources.source import Runnable

_HANDS_ON_A_TABLE = ("Cast", "DequantizeLinear", "Transpose")


def check_tables(
    source: Model, written: Runnable, gear: Gear, chosen: float | None, checked: set[Tensor]
) -> None:
    """Compare each table in a file with the source's, unless an earlier gear had that one too."""
    model = written.model
    tables = {
        name: node
        for name, node in _tables(model)
        if name in source.constants and model.constants[name] not in checked
    }
    if not tables:
        return
    reader = TensorReader(written.path, SideFiles(written.path.parent))
    for proto in parse_file(written.path).graph.initializer:
        if node := tables.get(proto.name):
            want, got = source.constants[proto.name], reader.dense(proto)
            share = _share_changed(want, got, chosen)
            # A pass that folds a factor into a table changes all of it, as any run would show.
            if share and (gear.keeps_names or share < 0.5):
                raise Mismatch(
                    f"the first tensor to differ is {proto.name!r}, at {node}: "
                    f"{share:.2%} of that table is not the source's"
                )
            checked.add(model.constants[proto.name])


def _tables(model: Model) -> Iterator[tuple[str, Node]]:
    lookups = [node for node in model.graph.walk() if node.op.startswith("Gather")]
    producers = model.producers() if lookups else {}
    for node in lookups:
        name = node.inputs[0]
        while name in producers and producers[name].op in _HANDS_ON_A_TABLE:
            name = producers[name].inputs[0]
        if name in model.constants:
            yield name, node


def _share_changed(want: Tensor, got: Tensor, tolerance: float | None) -> float:
    if want.type != got.type or np.array_equal(before := want.array(), after := got.array()):
        return 0.0
    if before.dtype.kind == "O":
        return float(np.mean(before != after))
    tolerance = tolerances.of_types(want.dtype, chosen=tolerance)
    return float(np.mean(errors(widened(before), widened(after), tolerance) > tolerance))
