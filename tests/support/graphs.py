"""Text graphs in, gears out, and a way to run both that shares nothing with verification."""

import os
import tempfile
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx

from gearsweep_workers.contract.drafts import Draft
from gearsweep_workers.contract.options import ModelOptions
from gearsweep_workers.contract.rows import ModelResult, ModelRow
from gearsweep_workers.convert import checking, making
from gearsweep_workers.convert.gears_json import write_gears_json
from gearsweep_workers.convert.open_model import OpenModel, Site
from gearsweep_workers.files.members import Member
from gearsweep_workers.onnx.write import OnnxWriter
from gearsweep_workers.runtimes.ort import Session

LONG = os.environ.get("GEARSWEEP_LONG_TESTS") == "1"


DECODER = """g (float[batch, new, 4] x, float[batch, past, 4] cache, float[batch, total] mask)
    => (float[batch, new, 4] y, float[batch, ?, 4] present) <int64[1] one = {1}> {
    present = Concat<axis = 1>(cache, x)
    keys = Transpose<perm = [0, 2, 1]>(present)
    scores = MatMul(x, keys)
    row = Unsqueeze(mask, one)
    bias = Log(row)
    masked = Add(scores, bias)
    weights = Softmax(masked)
    y = MatMul(weights, present)
}"""


def parse(text, opset=18, /, **weights):
    """Parse a graph in ONNX's text syntax. A weight is an array, or a shape to fill with noise."""
    header = (
        "" if text.lstrip().startswith("<") else f'<ir_version: 10, opset_import: ["": {opset}]>'
    )
    model = onnx.parser.parse_model(header + text)
    random = np.random.default_rng(0)
    for name, weight in weights.items():
        array = random.standard_normal(weight, np.float32) if isinstance(weight, tuple) else weight
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(array), name))
    return model


def run(model, feeds):
    """Run a ModelProto or a file, and return its outputs by name."""
    return Session(model if isinstance(model, Path) else model.SerializeToString()).run(feeds)


def noise(shapes, seed=0):
    random = np.random.default_rng(seed)
    return {name: random.standard_normal(shape, np.float32) for name, shape in shapes.items()}


def scale(model, name, factor):
    [tensor] = [each for each in model.graph.initializer if each.name == name]
    value = onnx.numpy_helper.to_array(tensor)
    tensor.CopyFrom(onnx.numpy_helper.from_array((value * factor).astype(value.dtype), name))
    return model


def edit_files(monkeypatch, edit, **loading):
    """Have each gear's file changed between its writing and its verification."""
    write = OnnxWriter.write

    def write_edited(self, model, stem):
        path = write(self, model, stem)
        proto = onnx.load(path, **loading)
        edit(proto)
        onnx.save(proto, path)
        return path

    monkeypatch.setattr(OnnxWriter, "write", write_edited)


def all_nodes(graph):
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from all_nodes(attribute.g)


def dims(value):
    shape = value.type.tensor_type.shape
    return [dim.dim_value if dim.HasField("dim_value") else None for dim in shape.dim]


@dataclass
class Converted:
    folder: Path
    result: ModelResult

    @property
    def row(self):
        return self.result.model

    @property
    def gears(self):
        return self.result.gears

    def path(self, gear=0):
        assert self.gears, self.row.error
        assert self.gears[gear].path, self.gears[gear].error
        return self.folder / self.gears[gear].path

    def proto(self, gear=0):
        return onnx.load(self.path(gear))

    def ops(self, gear=0):
        return Counter(node.op_type for node in all_nodes(self.proto(gear).graph))

    def output_shapes(self, gear=0):
        return {value.name: dims(value) for value in self.proto(gear).graph.output}

    def assert_passed(self):
        assert self.row.status == "ok", self.row.error
        for index, gear in enumerate(self.gears):
            assert gear.verification == "passed", gear.verification_reason
            onnx.checker.check_model(self.path(index))
        return self


def convert(model, tmp_path, *gears, test_data=(), apart=LONG, **options):
    """Convert a ModelProto or a file. Each gear maps input names to shapes."""
    folder = Path(tempfile.mkdtemp(dir=tmp_path))
    path = model if isinstance(model, Path) else folder.with_suffix(".onnx")
    if path is not model:
        path.write_bytes(model.SerializeToString())
    options = ModelOptions(gears=list(gears), **options)
    return Converted(folder, convert_model(path, folder, options, test_data, apart=apart))


def convert_model(path, folder, options, test_data=(), apart=LONG):
    """Take a file through a model's steps. `apart`, each gear is verified from its record."""
    member = Member(path.name, path, test_data=tuple(test_data))
    draft = Draft(ModelResult(ModelRow(model=member.name)), options)
    with tempfile.TemporaryDirectory() as scratch:

        def opened(draft):
            own = Path(scratch, os.urandom(4).hex())
            return OpenModel(member, Site(folder, Path(scratch, "records"), own), draft)

        making.make(model := opened(draft))
        if apart:
            model.records.store()
            for gear in draft.waiting:
                checking.verify(opened(part := draft.part([gear])))
                draft.take_in(part)
            model = opened(draft)
        else:
            checking.verify(model)
        checking.finish(model)
    folder.mkdir(exist_ok=True)
    write_gears_json(str(folder), draft.result)
    return draft.result
