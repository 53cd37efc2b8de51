"""Teaches gearsweep a made-up operator by one row, and prints what each pass makes of it.

It runs in a process of its own, since the passes fill their tables as they are imported.
"""

import json
import sys
from pathlib import Path

from onnx import defs

from gearsweep_workers.ops import axes

SCHEMA = defs.OpSchema(
    "Whiten",
    "",
    1,
    inputs=[defs.OpSchema.FormalParameter("x", "T")],
    outputs=[defs.OpSchema.FormalParameter("y", "T")],
    type_constraints=[("T", ["tensor(float)", "tensor(float16)"], "")],
    attributes=[defs.OpSchema.Attribute("axis", defs.OpSchema.AttrType.INT, "", required=False)],
)
MODEL = """g (float[{batch},4,6,6] x) => (float[{batch},4,?,?] y) {{
    a = Conv(x, w)  b = Whiten<axis = {axis}>(a)  y = Conv(b, w) }}"""


def findings(folder):
    from gearsweep_workers.ir.dtypes import DType, Type
    from gearsweep_workers.ir.graph import Graph, Model, Node
    from gearsweep_workers.passes.precision.onnx import OnnxDialect, rounds
    from support.graphs import convert, parse

    def made(shape, batch=1, axis=1, **options):
        model = parse(MODEL.format(batch=batch, axis=axis), w=(4, 4, 1, 1))
        return convert(model, folder, {"x": shape}, verify=False, **options)

    plain, batched, resized = made([1, 4, 6, 6]), made([3, 4, 6, 6]), made([1, 4, 8, 8])
    last = made([1, 4, 6, 6], layout="nhwc")
    [whiten] = [node for node in last.proto().graph.node if node.op_type == "Whiten"]
    node, types = Node("Whiten", ("a",), ("b",)), dict.fromkeys("ab", Type(DType.FLOAT, (4,)))
    model = Model(Graph([node], ("a",), ("b",)), types=types, constants={}, opsets={"": 18})
    return {
        "shapes": plain.gears[0].dynamic_tensors == 0,
        "batch": batched.row.status == "ok" and batched.ops()["Whiten"] == 1,
        "mixing": "Whiten 'b' mixes" in str(made([3, 4, 6, 6], "N", axis=0).gears[0].notes),
        "size": resized.row.status == "ok" and resized.output_shapes()["y"] == [1, 4, 8, 8],
        "layout": whiten.attribute[0].i == 3,
        "flops": plain.gears[0].flops == (2 * 2 * 4 + 1) * 4 * 6 * 6,
        "precision": rounds(node)
        and OnnxDialect(model, DType.FLOAT16).narrow_ports(node, model, DType.FLOAT16) == [0, 1],
    }


if __name__ == "__main__":
    defs.register_schema(SCHEMA)
    if "--row" in sys.argv:
        axes.ALONG["Whiten"] = axes.named_by("axis", -1)
    print(json.dumps(findings(Path(sys.argv[1]))))
