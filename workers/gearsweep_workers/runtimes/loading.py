"""From a graph or a file to a session, which may give more than the model's outputs."""

from collections.abc import Iterable
from itertools import count
from pathlib import Path

from onnx import ModelProto

from gearsweep_workers.ir.dtypes import DType
from gearsweep_workers.ir.graph import Model
from gearsweep_workers.onnx.write import OnnxWriter
from gearsweep_workers.ops.operators import BROADCASTS, UNARY
from gearsweep_workers.runtimes.ort import Session

SHAPE_PROBE = "\0shape of "
_MOST_FILES = 6
_SHAPE_FOLLOWS_INPUTS = UNARY | BROADCASTS
_SHAPE_KERNEL_SINCE = {
    **dict.fromkeys(range(DType.FLOAT, DType.UINT64 + 1), 1),
    DType.BFLOAT16: 13,
    **dict.fromkeys(range(DType.FLOAT8E4M3FN, DType.FLOAT8E5M2FNUZ + 1), 21),
}
"""The opset from which ONNX Runtime takes the Shape of each type. It never does of the others."""


class Loader:
    """Writes graphs that are only to be run into a scratch folder, and each weight just once."""

    def __init__(self, folder: Path, threads: int = 1) -> None:
        self.threads, self._folder = threads, folder
        self._writer, self._stems = OnnxWriter(folder), map(str, count())
        self._paths: dict[Model, Path] = {}

    def path(self, model: Model) -> Path:
        """Return a graph's file, which lasts while it is among the last few to be asked for."""
        self._folder.mkdir(parents=True, exist_ok=True)
        path = self._paths.pop(model, None) or self._writer.write(model, next(self._stems))
        self._paths[model] = path
        if len(self._paths) > _MOST_FILES:
            self._paths.pop(next(iter(self._paths))).unlink()
        return path

    def session(
        self, model: Model, values: Iterable[str] = (), *, isolated: bool = False
    ) -> Session:
        """Load a graph, with these of its values as further outputs."""
        inner = set(values).difference(model.graph.inputs, model.graph.outputs)
        return session_showing(self.path(model), self.threads, values=inner, isolated=isolated)


def session_showing(
    path: Path,
    threads: int,
    *,
    values: Iterable[str] = (),
    shapes: Iterable[str] = (),
    isolated: bool = False,
) -> Session:
    """Load a file with more outputs. Protobuf merges a message that is appended to another."""
    extra = ModelProto()
    for name in shapes:
        extra.graph.node.add(op_type="Shape", input=[name], output=[SHAPE_PROBE + name])
        extra.graph.output.add(name=SHAPE_PROBE + name)
    for name in values:
        extra.graph.output.add(name=name)
    return Session(
        path.read_bytes() + extra.SerializeToString(), threads, path.parent, isolated=isolated
    )


def shapes_to_check(model: Model, also: Iterable[str] = ()) -> list[str]:
    """Return the values whose declared shapes are worth holding to a run, and can be."""
    dtypes = {dtype for dtype, since in _SHAPE_KERNEL_SINCE.items() if since <= model.opsets[""]}
    declared = (
        name
        for node in model.graph.nodes
        if node.qualified_op not in _SHAPE_FOLLOWS_INPUTS
        for name in node.outputs
        if name and model.type(name).shape is not None
    )
    return [name for name in dict.fromkeys((*declared, *also)) if model.type(name).dtype in dtypes]
