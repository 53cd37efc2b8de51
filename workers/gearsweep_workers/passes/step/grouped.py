"""GroupQueryAttention in standard operators, with a cache that grows by Concat.

The operator writes at the count of its mask's ones, so its rows come first, where a step gear's
come last. In this form it is one more decoder, with no need of its lengths.
"""

from dataclasses import replace

import numpy as np

from gearsweep_workers.contract.errors import Unsupported
from gearsweep_workers.ir.dtypes import DType
from gearsweep_workers.ir.graph import Model, Node
from gearsweep_workers.ops.builder import Builder

_GROUPED = "com.microsoft.GroupQueryAttention"
_FOLLOWED = {
    *("num_heads", "kv_num_heads", "scale", "softcap"),
    *("local_window_size", "do_rotary", "rotary_interleaved"),
}


def without_grouped_attention(model: Model, head_sizes: dict[str, int]) -> Model:
    """`head_sizes` are those of the caches, by name."""
    if not any(node.qualified_op == _GROUPED for node in model.graph.nodes):
        return model
    builder = _Grouped(model)
    for node in model.graph.nodes:
        if node.qualified_op == _GROUPED and node.input(3) in head_sizes:
            builder.attend(node, head_sizes[node.inputs[3]])
        else:
            builder.add(node)
    types = model.types | {name: tensor.type for name, tensor in builder.constants.items()}
    graph = replace(model.graph, nodes=builder.nodes)
    return replace(model, graph=graph, types=types, constants=model.constants | builder.constants)


class _Grouped(Builder):
    def attend(self, node: Node, size: int) -> None:
        attrs, dtype = node.attrs, self.source.type(node.inputs[3]).dtype
        unknown = [key for key in attrs.keys() - _FOLLOWED if attrs[key] not in (0, -1, "NONE")]
        if unknown := [*unknown, *filter(None, node.inputs[9:])]:
            raise Unsupported(f"{node} has {unknown[0]!r}, which a step gear does not follow")
        heads, groups = attrs["num_heads"], attrs["kv_num_heads"]
        parts = node.inputs[:3]
        if not node.input(1):
            widths = [heads * size, groups * size, groups * size]
            parts = self.op_with_outputs("Split", 3, node.inputs[0], axis=2, split=widths)
        query, key, value = (
            self.op("Transpose", self.reshape(part, [0, 0, -1, size]), perm=[0, 2, 1, 3])
            for part in parts
        )
        past = self._size(node.inputs[3], 2)
        total = self.op("Add", past, self._size(query, 2))
        positions = self.op("Range", past, total, self.constant(1))
        if attrs.get("do_rotary"):
            query, key = (self._rotated(each, node, positions, size) for each in (query, key))
        for cache, rows, present in zip(
            node.inputs[3:5], (key, value), node.outputs[1:3], strict=True
        ):
            self.add(Node("Concat", (cache, rows), (present,), {"axis": 2}))

        # The heads of a group share their keys as rows of one product: [B,groups,heads*S,C].
        scale = self.constant(attrs.get("scale") or size**-0.5, dtype)
        query = self.reshape(self.op("Mul", query, scale), [0, groups, -1, size])
        scores = self.op("MatMul", query, self.op("Transpose", node.outputs[1], perm=[0, 1, 3, 2]))
        if softcap := attrs.get("softcap"):
            cap = self.constant(softcap, dtype)
            scores = self.op("Mul", self.op("Tanh", self.op("Div", scores, cap)), cap)
        rows = self.op("Tile", positions, self.constant([heads // groups]))
        slots = self.op("Range", self.constant(0), total, self.constant(1))
        distances = self.op("Sub", self.reshape(rows, [-1, 1]), slots)
        is_seen = self.op("Greater", distances, self.constant(-1))
        if (window := attrs.get("local_window_size", -1)) > 0:
            is_seen = self.op("And", is_seen, self.op("Less", distances, self.constant(window)))
        penalty = self.op("Where", is_seen, self.constant(0, dtype), self.constant(-np.inf, dtype))
        weights = self.op("Softmax", self.op("Add", scores, penalty), axis=3)
        mixed = self.reshape(self.op("MatMul", weights, node.outputs[2]), [0, heads, -1, size])
        merged = self.reshape(self.op("Transpose", mixed, perm=[0, 2, 1, 3]), [0, 0, -1])
        self.add(Node("Identity", (merged,), node.outputs[:1]))

    def _size(self, value: str, axis: int) -> str:
        return self.op("Gather", self.op("Shape", value), self.constant(axis))

    def _rotated(self, heads: str, node: Node, positions: str, size: int) -> str:
        """Return x * cos + x[partners] * sin, with tables that are as wide as a head."""
        if not (table := self.source.constants.get(node.input(7))):
            raise Unsupported(f"{node} chooses its rotary table at run time, which is not followed")
        half = table.shape[1]
        places = np.arange(2 * half)
        pairs = places.reshape(2, -1, order="F" if node.attrs.get("rotary_interleaved") else "C")
        partners, columns, signs = np.arange(size), np.zeros(size), np.zeros(size)
        partners[pairs], columns[pairs], signs[pairs] = pairs[::-1], np.arange(half), [[-1], [1]]
        cos, sin = (
            self.op("Gather", self.op("Gather", each, positions), self.constant(columns), axis=1)
            for each in node.inputs[7:9]
        )
        cos = self.op("Where", self.constant(signs, DType.BOOL), cos, self.constant(1, table.dtype))
        sin = self.op("Mul", sin, self.constant(signs, table.dtype))
        turned = self.op("Gather", heads, self.constant(partners, DType.INT32), axis=3)
        return self.op("Add", self.op("Mul", heads, cos), self.op("Mul", turned, sin))
