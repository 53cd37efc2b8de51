"""An ONNX file, binary or text, as a source of gears."""

from collections.abc import Callable, Collection, Sequence
from functools import cached_property, partial
from pathlib import Path

from gearsweep_workers.contract.errors import Unsupported
from gearsweep_workers.contract.options import NO_CACHE, ONE_CACHE_LENGTH, ModelOptions
from gearsweep_workers.files.side_files import SideFiles
from gearsweep_workers.ir.graph import Model
from gearsweep_workers.onnx.parse import TensorReader, is_text, parse_file
from gearsweep_workers.onnx.read import read_model
from gearsweep_workers.onnx.write import OnnxWriter
from gearsweep_workers.passes.cut.making import CutSource
from gearsweep_workers.passes.cut.ports import cut, cut_off
from gearsweep_workers.passes.gear import Gear
from gearsweep_workers.passes.merge.onnx import merge_gears
from gearsweep_workers.passes.shapes.goldens import Goldens
from gearsweep_workers.passes.shapes.maker import GearMaker
from gearsweep_workers.passes.step.decoder import counts_its_cache, find_decoder, growing_caches
from gearsweep_workers.passes.target.npu import Npu, load_npu
from gearsweep_workers.request.names import keys_by_name
from gearsweep_workers.request.plan import GearPlan, plan_gears
from gearsweep_workers.sources.source import GearFactory, GearWriter, Runnable, Source


def onnx_writer(folder: Path, options: ModelOptions) -> OnnxWriter:
    npu = Npu() if options.target is None else load_npu(options.target)
    embeds = options.weights == "embedded" or npu.embedded_weights
    return OnnxWriter(folder, embed_weights=embeds, opset=options.opset or npu.opset)


class OnnxSource(Source):
    def __init__(self, path: Path, side_files: SideFiles) -> None:
        self.path = path
        self.format = "onnx-text" if is_text(path) else "onnx"
        self._proto = parse_file(path)
        self._tensors = TensorReader(path, side_files)
        self.model = read_model(self._proto, self._tensors)

    @cached_property
    def stored_model(self) -> Model:
        """The graph as the file has it, with its calls of local functions."""
        if not self._proto.functions:
            return self.model
        return read_model(self._proto, self._tensors, inline=False)

    def prepare(self, options: ModelOptions, goldens: Goldens | None = None) -> GearFactory:
        if options.context and (decoder := find_decoder(self.model, self._pinned(options))):
            from gearsweep_workers.sources.steps import StepFactory  # Few sweeps need it.

            return StepFactory(decoder, options, self.binary)
        return _OnnxFactory(self, options, goldens)

    def _pinned(self, options: ModelOptions) -> Collection[str]:
        return keys_by_name(options.pin, self.model.graph.inputs)

    def binary(self, new_folder: Callable[[], Path]) -> Path:
        """Return the file in a form that ONNX Runtime loads."""
        if not is_text(self.path):
            return self.path
        binary = new_folder() / "source.onnx"
        binary.write_bytes(parse_file(self.path).SerializeToString())
        return binary

    def writer(self, folder: Path, options: ModelOptions) -> GearWriter:
        if options.emit not in (None, "onnx"):
            raise Unsupported(f"an ONNX model cannot be written as {options.emit}: drop --emit")
        return onnx_writer(folder, options)


class _OnnxFactory(GearFactory):
    def __init__(self, source: OnnxSource, options: ModelOptions, goldens: Goldens | None) -> None:
        self._binary = source.binary
        self.model = model = cut(source.model, options.out_nodes)
        inputs = {name: model.type(name) for name in model.graph.inputs}
        self.plan = plan_gears(options, inputs, cut_off=cut_off(source.model, model))
        if options.context:
            self.plan.notes.append(NO_CACHE)
        elif _has_fixed_cache(model, self.plan) and counts_its_cache(model):
            self.plan.notes.append(f"{ONE_CACHE_LENGTH}: for one that serves all, use --context")
        self.source = CutSource(source.model, model, options, partial(GearMaker, goldens=goldens))

    def merged(self, gears: Sequence[Model]) -> Model:
        return merge_gears(gears)

    def runnable_reference(self, gear: Gear, new_folder: Callable[[], Path]) -> Runnable:
        if gear.reference:
            return Runnable(
                OnnxWriter(new_folder()).write(gear.reference, "source"), gear.reference
            )
        return Runnable(self._binary(new_folder), self.model)


def _has_fixed_cache(model: Model, plan: GearPlan) -> bool:
    shapes = ((gear.get(c.past), c.axis) for c in growing_caches(model) for gear in plan.gears)
    return any(shape and isinstance(shape[axis], int) and shape[axis] for shape, axis in shapes)
