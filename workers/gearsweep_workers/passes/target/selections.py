"""`y[mask] = f(x[mask])` as a Where: `f` is done on every row, and the mask picks the results."""

import math
from functools import cache

from gearsweep_workers.ir.dtypes import FLOATS, DType
from gearsweep_workers.ir.graph import Node
from gearsweep_workers.ops.axes import ALONG, permutation, worked_axes
from gearsweep_workers.ops.operators import ELEMENTWISE, RESHAPES, is_random
from gearsweep_workers.passes.opset.translator import Inexpressible, Outcome
from gearsweep_workers.passes.target.indexing import COMBINED_BY
from gearsweep_workers.passes.target.rewriter import Rewriter


def masked_update(to: Rewriter, node: Node) -> Outcome:
    data, indices, updates = node.inputs
    mask, dims = _mask_of(to, indices), to.dims(data)
    outer = to.dims(mask)

    def as_rows(value: str) -> str:
        if to.dims(value)[: len(outer)] != outer:
            raise Inexpressible("the mask covers only a part of it")
        return to.reshaped(value, [math.prod(outer), *to.dims(value)[len(outer) :]])

    @cache
    def of_every_row(value: str) -> str:
        if not value or to.types[value].is_static:
            return value
        maker = to.maker(value)
        if maker and maker.op == "GatherND" and not maker.attrs.get("batch_dims"):
            if _mask_of(to, maker.inputs[1]) == mask:
                return as_rows(maker.inputs[0])
        elif maker and _keeps_rows_apart(to, maker):
            return to.again(maker, *map(of_every_row, maker.inputs))[maker.outputs.index(value)]
        raise Inexpressible(f"{value!r} is not made row by row from what the mask picks")

    # Exporters fit the updates to the indices. With as many elements already, that does nothing.
    fitters = [*RESHAPES, "Expand", "Slice"]
    while not to.types[updates].is_static and (maker := to.maker(updates, *fitters)):
        if maker.op == "Slice" and to.argument(maker, "steps") not in (None, [1]):
            break
        fitters = [op for op in fitters if (maker.op, op) != ("Slice", "Expand")]
        updates = maker.inputs[0]
    rows, old = of_every_row(updates), as_rows(data)
    size = 1 if rows == updates else math.prod(dims)
    if math.prod(to.dims(rows)) != size:
        raise Inexpressible("its updates are not one for each element that the mask picks")
    rows = to.reshaped(rows, [] if rows == updates else to.dims(old))
    if (reduction := node.attrs.get("reduction", "none")) in COMBINED_BY:
        rows = to.say(COMBINED_BY[reduction], old, rows)
    elif reduction != "none":
        return node
    flags = to.reshaped(to.cast(mask, DType.BOOL), outer + [1] * (len(dims) - len(outer)))
    return to.say("Where", flags, to.reshaped(rows, dims) if to.dims(rows) else rows, data)


def _mask_of(to: Rewriter, indices: str) -> str:
    turn = to.maker(indices, "Transpose")
    finder = turn and permutation(turn, 2) == (1, 0) and to.maker(turn.inputs[0], "NonZero")
    if not finder or not to.dims(mask := finder.inputs[0]):
        raise Inexpressible("its indices are not those of a mask")
    while (maker := to.maker(mask, "Expand")) and to.types[maker.inputs[0]] == to.types[mask]:
        mask = maker.inputs[0]
    return mask


def _keeps_rows_apart(to: Rewriter, node: Node) -> bool:
    """Say whether a node treats each row alone, and cannot fail on one that the mask left out."""
    first, rank = node.inputs[0], len(to.shape(node.outputs[0]))
    if node.domain or is_random(node):
        return False
    if node.op in ELEMENTWISE:
        is_aligned = (
            (len(shape) < rank or shape[0] == 1) if to.types[name].is_static else len(shape) == rank
            for name in filter(None, node.inputs)
            for shape in [to.shape(name)]
        )
        return all(is_aligned) and (node.op not in ("Div", "Mod") or to.dtype(first) in FLOATS)
    if not all(to.types[name].is_static for name in node.inputs[1:] if name):
        return False
    if node.op in ("Gemm", "MatMul"):
        return rank > 1 and len(to.shape(node.inputs[1])) == 2 and not node.attrs.get("transA")
    if node.op not in ALONG or node.op.startswith(("Gather", "Scatter")):
        return False
    return all(axis % len(to.shape(first)) for axis in worked_axes(to, node))
