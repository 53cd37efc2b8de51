"""Small models that go wrong in plain float16."""

from typing import NamedTuple

import numpy as np
import onnx

from gearsweep_workers.files.side_files import SideFiles
from gearsweep_workers.onnx.write import OnnxWriter
from gearsweep_workers.passes.precision.rounding import truly_rounded
from gearsweep_workers.sources.opening import open_source
from support.graphs import parse, run


def mlp(middle, **constants):
    """Put nodes that make `h` of `a` between two matrix products."""
    w, v = np.random.default_rng(0).standard_normal((2, 64, 64), np.float32) / 8
    text = (
        f"g (float[N, 64] x) => (float[N, 64] y) {{ a = MatMul(x, w) {middle} y = MatMul(h, v) }}"
    )
    return parse(text, w=w, v=v, **constants)


def run_rounded(proto, feeds, tmp_path):
    path = tmp_path / "source.onnx"
    path.write_bytes(proto.SerializeToString())
    rounded = truly_rounded(open_source(path, SideFiles(tmp_path)).model)
    return run(OnnxWriter(tmp_path).write(rounded, "rounded"), feeds)


def types_of(model, names):
    graphs = [model.graph, *(a.g for node in model.graph.node for a in node.attribute)]
    values = (value for g in graphs for value in (*g.input, *g.output, *g.value_info))
    found = {value.name: value.type.tensor_type.elem_type for value in values}
    found |= {tensor.name: tensor.data_type for g in graphs for tensor in g.initializer}
    return [found[name] for name in names.split()]


class Breaking(NamedTuple):
    model: onnx.ModelProto
    culprit: str
    says: str


BREAKING = {
    "overflow": Breaking(
        mlp(
            "b = Add(a, k) s = Mul(b, b) m = ReduceMax(s) r = Sqrt(m) h = Div(a, r)",
            k=np.float32(900),
        ),
        "s",
        "at Mul 's', 's' reaches 8.1",
    ),
    "large constant": Breaking(
        mlp("r = Div(a, k) h = Mul(r, back)", k=np.float32(1e5), back=np.float32(1e4)),
        "r",
        "at Div 'r', 'k' reaches 1e+05",
    ),
    "underflow": Breaking(
        mlp("r = Mul(a, k) s = Mul(r, r) t = Sqrt(s) h = Div(t, k)", k=np.float32(1e-4)),
        "s",
        "at Mul 's' and Sqrt 't', 's' reaches",
    ),
    "lost digits": Breaking(
        mlp("t = Add(a, k) h = Sin(t)", k=np.float32(3000)),
        "t",
        "at Add 't' and Sin 'h', 't' reaches 300",
    ),
    "carried total": Breaking(
        mlp(
            """s = Sigmoid(a) start = Add(s, k)
            t = Loop(trips, "", start) <body = b (int64 i, bool go, float[N, 64] u)
                => (bool again, float[N, 64] n) { again = Identity(go) n = Add(u, s) }>
            h = Sub(t, k)""",
            k=np.float32(4096),
            trips=np.array(300),
        ),
        "n",
        "Add 'n'",
    ),
}
