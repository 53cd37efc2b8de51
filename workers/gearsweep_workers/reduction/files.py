"""A specimen from a model's file, and files from a specimen."""

from dataclasses import replace
from pathlib import Path

import onnx

from gearsweep_workers.contract.errors import Unsupported
from gearsweep_workers.contract.options import ModelOptions
from gearsweep_workers.files.members import Member
from gearsweep_workers.ir.edits import defined_names
from gearsweep_workers.ir.graph import GE_DOMAIN
from gearsweep_workers.onnx.check import structural_fault
from gearsweep_workers.onnx.write import OnnxWriter
from gearsweep_workers.passes.gear import Gear
from gearsweep_workers.reduction.specimen import Place, Specimen
from gearsweep_workers.runtimes.ports import write_npz
from gearsweep_workers.sources.opening import open_source
from gearsweep_workers.sources.source import GearFactory
from gearsweep_workers.verify.stage import VerifyStage

MODEL, INPUTS, TEXT = "model.onnx", "inputs.npz", "model.onnxtxt"

_MOST_EMBEDDED_BYTES = 1 << 30
_MOST_PRINTED_BYTES = 1 << 16


def read_specimen(member: Member, options: ModelOptions, scratch: Path) -> Specimen:
    """Give a model, as it stands, the inputs that verification would give its first gear."""
    source = open_source(member.path, member.side_files())
    if GE_DOMAIN in source.model.opsets:
        raise Unsupported("only an ONNX model can be reduced: convert it with --emit onnx first")
    factory, model = source.prepare(options), source.model
    assert isinstance(factory, GearFactory)
    shapes = factory.plan.gears[0]
    sized = {name: model.type(name)._replace(shape=shape) for name, shape in shapes.items()}
    gear = Gear(replace(model, types=model.types | sized), shapes)
    verify = VerifyStage(source, factory, options, scratch, 1, member.test_data)
    [inputs] = verify.inputs_and_source(gear, 1).sets
    made_up = () if options.data or member.test_data else map(Place, inputs)
    return Specimen(model, inputs, frozenset(made_up)).edited(model)


def write_specimen(specimen: Specimen, folder: Path) -> bool:
    """Write a model and its inputs, and say whether it is valid ONNX."""
    is_embedded = weight_bytes(specimen) <= _MOST_EMBEDDED_BYTES
    path = OnnxWriter(folder, embed_weights=is_embedded).write(specimen.model, Path(MODEL).stem)
    write_npz(folder / INPUTS, specimen.inputs)
    return structural_fault(path, holds_weights=is_embedded) is None


def write_text(specimen: Specimen, folder: Path, scratch: Path) -> None:
    """Write the text form, which only refers to weights that are too large to read."""
    writer = OnnxWriter(scratch, embed_weights=weight_bytes(specimen) <= _MOST_PRINTED_BYTES)
    proto = onnx.load(writer.write(specimen.model, "text"), load_external_data=False)
    (folder / TEXT).write_text(onnx.printer.to_text(proto) + "\n", encoding="utf-8")


def weight_bytes(specimen: Specimen) -> int:
    return sum(tensor.nbytes for tensor in specimen.model.constants.values())


def names_in(specimen: Specimen) -> set[str]:
    model = specimen.model
    nodes = (node.name for node in model.graph.walk())
    return {*defined_names(model.graph), *model.constants, *nodes} - {""}
