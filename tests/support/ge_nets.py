"""Writes GE graphs as an exporter does: with shapes on the inputs and constants only."""

import itertools

import numpy as np

from gearsweep_workers.contract.options import ModelOptions
from gearsweep_workers.ge import ir_pb2 as ir
from gearsweep_workers.runtimes.ort import Session
from support.ge_building import absent, graph, model, op, opened, port
from support.graphs import convert_model

_DTYPES = {
    "float32": ir.DT_FLOAT,
    "float16": ir.DT_FLOAT16,
    "int8": ir.DT_INT8,
    "int32": ir.DT_INT32,
    "int64": ir.DT_INT64,
    "uint64": ir.DT_UINT64,
    "bool": ir.DT_BOOL,
}
_RANDOM = np.random.default_rng(0)


def normal(*shape, scale=1.0):
    return np.asarray(_RANDOM.standard_normal(shape) * scale, np.float32)


def int8s(*shape):
    return _RANDOM.integers(-128, 128, shape, np.int8)


def ints(*values):
    return np.array(values, np.int32)


def described(shape, layout="ND", dtype="float32"):
    known = {"origin_shape_initialized": True} | ({} if shape else {"origin_shape": _NO_INTS})
    return port(shape, layout, _DTYPES[str(np.dtype(dtype))], known)


_NO_INTS = ir.AttrDef(list=ir.ListValue(val_type=ir.VT_LIST_INT))


def _attribute(given):
    if isinstance(given, list) and not given:
        return _NO_INTS
    if isinstance(given, list) and isinstance(given[0], list):
        rows = [ir.ListListInt.Row(list_i=row) for row in given]
        return ir.AttrDef(list_list_int=ir.ListListInt(list_list_i=rows))
    return given


class Net:
    """One graph. Values are edges such as `conv:0`, and arrays become constants."""

    def __init__(self, name="root", *, weights=True):
        self.name, self.ops, self.subgraphs = name, [], []
        self._weights = weights
        self._layouts = {}
        self._numbers = itertools.count()
        self._inputs = 0

    def data(self, name, shape, layout="ND", dtype="float32"):
        own = described(shape, layout, dtype)
        self.ops.append(op(name, "Data", [""], {"index": self._inputs}, [own], [own]))
        self._inputs += 1
        self._layouts[f"{name}:0"] = layout
        return f"{name}:0"

    def argument(self, index):
        """Add a subgraph's Data, for the given input of its owner."""
        attrs = {"_parent_node_index": index}
        self.ops.append(op(f"in{index}", "Data", [""], attrs, [port(())], [port(())]))
        return f"in{index}:0"

    def const(self, array, layout="ND"):
        array, name = np.asarray(array), f"const{next(self._numbers)}"
        own = described(array.shape, layout, array.dtype)
        kept = self._weights or array.dtype.kind != "f"
        attrs = {"value": ir.AttrDef(t=ir.TensorDef(desc=own, data=array.tobytes()))}
        self.ops.append(op(name, "Const", attrs=attrs if kept else {}, outs=[own]))
        self._layouts[f"{name}:0"] = layout
        return f"{name}:0"

    def __call__(self, kind, *inputs, outputs=1, layout=None, graphs=(), stored=None, **attrs):
        """Add an operator. `layout` is its data's, and `stored` are its input and output shapes."""
        name = f"{kind.lower()}{next(self._numbers)}"
        edges = [each if isinstance(each, str) else self.const(each) for each in inputs]
        layouts = [self._layouts.get(edge, layout or "ND") for edge in edges]
        ins = [port((), each) if e else absent() for e, each in zip(edges, layouts, strict=True)]
        outs = [port((), layout or "ND")] * outputs
        if stored:
            ins, outs = ([described(shape) for shape in side] for side in stored)
        attrs = {key: _attribute(given) for key, given in attrs.items()}
        names = [each.name.encode() for each in graphs]
        self.ops.append(op(name, kind, edges, attrs, ins, outs, subgraph_name=names))
        self.subgraphs += [nested for each in graphs for nested in (each, *each.subgraphs)]
        return f"{name}:0" if outputs == 1 else [f"{name}:{at}" for at in range(outputs)]

    def returns(self, *values):
        inner = self.name != "root"
        ins = [
            port((), attrs={"_parent_node_index": i} if inner else {}) for i in range(len(values))
        ]
        self.ops.append(op("out", "NetOutput", values, None, ins, []))
        return self

    def save(self, folder):
        graphs = (graph(each.name, *each.ops) for each in (self, *self.subgraphs))
        folder.mkdir(exist_ok=True)
        path = folder / "net.air"
        path.write_bytes(model(*graphs).SerializeToString())
        return path


class Converted:
    """The result of one conversion, in a folder of its own."""

    def __init__(self, source, folder, **options):
        path = source.save(folder) if isinstance(source, Net) else source
        self.folder = folder / f"out{len(list(folder.glob('out*')))}"
        self.folder.mkdir(parents=True)
        result = convert_model(path, self.folder, ModelOptions(**options))
        self.model, self.gears = result.model, result.gears

    @property
    def verdicts(self):
        assert self.model.error is None, self.model.error
        return [gear.verification for gear in self.gears]

    def read(self, gear=0):
        return opened(self.folder / self.gears[gear].path).model

    def read_merged(self):
        return opened(self.folder / self.model.merged_path).model

    def run(self, feeds, gear=0):
        assert self.model.error is None, self.model.error
        return list(Session(self.folder / self.gears[gear].path).run(feeds).values())
