"""Hands a gear to a user's function, and takes its result back with no weight stored twice."""

from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from gearsweep_workers.contract.errors import BadInput, InvalidGear, PassFailed, Unsupported
from gearsweep_workers.files.ranges import FileRange
from gearsweep_workers.files.side_files import SideFiles
from gearsweep_workers.ir.edits import defined_names
from gearsweep_workers.ir.graph import GE_DOMAIN, Model
from gearsweep_workers.ir.tensors import Tensor
from gearsweep_workers.onnx.check import structural_fault
from gearsweep_workers.onnx.parse import TensorReader, parse_file
from gearsweep_workers.onnx.read import read_model
from gearsweep_workers.onnx.write import OnnxWriter
from gearsweep_workers.ops.operators import schema
from gearsweep_workers.passes.gear import Gear
from gearsweep_workers.passes.stage import Stage, StageContext
from gearsweep_workers.passes.user import call
from gearsweep_workers.specialise.retype import inferred_types


def stages(context: StageContext) -> list[Stage]:
    passes = _Passes(context)
    return [passes.stage(name) for name in context.options.passes]


class _Passes:
    def __init__(self, context: StageContext) -> None:
        self._context = context
        self._folder = context.scratch / "passes"
        self._writer = OnnxWriter(self._folder)
        self._weights: dict[object, Tensor] = {}

    def stage(self, name: str) -> Stage:
        return Stage(name, lambda g: replace(g, model=self._applied(name, g), keeps_names=False))

    def _applied(self, name: str, gear: Gear) -> Model:
        if GE_DOMAIN in gear.model.opsets:
            raise Unsupported("a pass takes ONNX, and this is a GE graph: add --emit onnx")
        self._folder.mkdir(parents=True, exist_ok=True)
        given = self._writer.write(gear.model, "given")
        with TemporaryDirectory(dir=self._folder) as folder:
            path = Path(folder, "result.onnx")
            self._context.call_apart(call.apply, name, self._context.pass_folders, given, path)
            try:
                if fault := structural_fault(path, holds_weights=False):
                    raise BadInput(fault)
                model = read_model(parse_file(path), TensorReader(path, SideFiles(path.parent)))
                if opset := self._context.options.opset:
                    _hold_to(opset, gear.model, model)
                return _typed(_with_ports_of(gear.model, self._with_weights_kept(model)), gear)
            except (BadInput, InvalidGear) as error:
                raise PassFailed(f"its result is not valid: {error}") from None

    def _with_weights_kept(self, model: Model) -> Model:
        """Move a result's weights out of its folder. Equal ones become one, across all gears."""
        for node in model.graph.walk():  # The model is not yet anyone else's.
            node.attrs = {name: self._kept(value) for name, value in node.attrs.items()}
        return replace(model, constants={n: self._kept(t) for n, t in model.constants.items()})

    def _kept(self, value: Tensor) -> Tensor:
        if not (isinstance(value, Tensor) and isinstance(data := value.data, FileRange)):
            return value
        key = data.digest(), value.type
        if key not in self._weights:
            with (self._folder / "results.bin").open("ab") as pool:
                place = FileRange(Path(pool.name), pool.tell(), data.length)
                data.copy_to(pool)
            self._weights[key] = Tensor(value.dtype, value.shape, place)
        return self._weights[key]


def _hold_to(opset: int, given: Model, result: Model) -> None:
    if (own := result.opsets.get("", opset)) != opset:
        raise BadInput(f"it is in opset {own}, and --opset asks for {opset}")
    inherited = {node.qualified_op for node in given.graph.walk()}
    for node in result.graph.walk():
        if not (node.domain or node.op in inherited or schema(node.op, opset)):
            raise BadInput(f"it adds {node}, which opset {opset} lacks")


def _with_ports_of(given: Model, result: Model) -> Model:
    """Callers rely on a gear's ports, so an input that a pass drops as unused comes back."""
    inputs, outputs = given.graph.inputs, given.graph.outputs
    taken = {*defined_names(result.graph), *result.constants}.difference(result.graph.inputs)
    changed = set(result.graph.inputs).difference(inputs) | taken.intersection(inputs)
    changed |= set(result.graph.outputs) ^ set(outputs)
    if changed:
        raise BadInput(f"it adds, drops or redefines the input or output {min(changed)!r}")
    graph = replace(result.graph, inputs=inputs, outputs=outputs)
    return replace(result, graph=graph, types={n: given.type(n) for n in inputs} | result.types)


def _typed(model: Model, gear: Gear) -> Model:
    """Infer each value's type anew, and leave the nodes as the pass made them."""
    types = inferred_types(model, {n: gear.model.type(n).shape for n in model.graph.inputs})
    for name in (*model.graph.inputs, *model.graph.outputs):
        before, after = gear.model.type(name), types[name]
        if before.dtype != after.dtype or (
            after.is_static and before.is_static and before != after
        ):
            raise BadInput(f"it changes {name!r} from {before} to {after}")
        types[name] = after if after.is_static else before
    return replace(model, types=types)
