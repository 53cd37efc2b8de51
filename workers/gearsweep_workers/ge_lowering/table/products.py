"""Matrix products."""

from __future__ import annotations

import math

from gearsweep_workers.ge.records import op_record
from gearsweep_workers.ge_lowering.node_view import GeNodeView
from gearsweep_workers.ge_lowering.operator_row import Meaning, required, row
from gearsweep_workers.ge_lowering.table.quantisation import pending_offset
from gearsweep_workers.ir.dtypes import DType


def _operand(view: GeNodeView, name: str, flag: str) -> str:
    value = view.input(name)
    if not view[flag]:
        return value
    rank = view.rank(value)
    return view.transpose(value, [*range(rank - 2), rank - 1, rank - 2])


def _multiplied(view: GeNodeView, left: str, right: str) -> str:
    if view.dtype(left) == DType.INT8:
        return view.op("MatMulInteger", left, right, view.scalar(pending_offset(view), left))
    return view.op("MatMul", left, view.cast(right, view.dtype(left)))


def _product(flag: str) -> Meaning:
    def meaning(view: GeNodeView) -> str:
        left, right = (_operand(view, name, f"{flag}_{name}") for name in ("x1", "x2"))
        result = _multiplied(view, left, right)
        return view.op("Add", result, view.like("bias", result)) if view.input("bias") else result

    return meaning


def _gemm(view: GeNodeView) -> str:
    product = view.op("MatMul", *(_operand(view, name, f"transpose_{name}") for name in "ab"))
    c = view.input("c")
    scaled = view.op("Mul", view.cast(product, view.dtype(c)), view.like("alpha", c))
    return view.op("Add", scaled, view.op("Mul", c, view.like("beta", c)))


def _fully_connected(view: GeNodeView) -> str:
    """Multiply the axes from `axis` on, flattened, by weights of [N,K], or of [K,N]."""
    x, weights, axis = view.x, view.like("w", view.x), view["axis"] % view.rank(view.x)
    inner = math.prod(view.dims(x, slice(axis, None)))
    rows = view.op("Reshape", x, shape=[0] * axis + [inner]) if view.rank(x) > axis + 1 else x
    matrix = view.reshape(weights, [view.dims(weights)[0], math.prod(view.dims(weights)[1:])])
    result = _multiplied(
        view, rows, matrix if view["transpose"] else view.transpose(matrix, [1, 0])
    )
    if view.input("b"):
        result = view.op("Add", result, view.reshape(view.like("b", result), [-1]))
    # Older versions of GE keep an image's rank, as [N,num_output,1,1].
    stored = op_record(view.node).outputs
    spare = range(axis + 1, len(stored[0].type.shape or ()) if stored else 0)
    return view.op("Unsqueeze", result, axes=list(spare)) if spare else result


_TRANSPOSES = {"transpose_x1": False, "transpose_x2": False}
_ADJOINTS = {"adj_x1": False, "adj_x2": False}
_WITH_OFFSET = "x1 x2 bias? offset_w? -> y"

ROWS = (
    row("MatMul", "x1 x2 bias? -> y", _product("transpose"), **_TRANSPOSES),
    row("MatMulV2", _WITH_OFFSET, _product("transpose"), **_TRANSPOSES, offset_x=0),
    row("MatMulV3", _WITH_OFFSET, _product("transpose"), **_TRANSPOSES, offset_x=0, opImplMode=1),
    row("BatchMatMul", "x1 x2 -> y", _product("adj"), **_ADJOINTS),
    row("BatchMatMulV2", _WITH_OFFSET, _product("adj"), **_ADJOINTS, offset_x=0),
    row("GEMM", "a b c alpha beta -> y", _gemm, transpose_a=False, transpose_b=False),
    row(
        "FullyConnection",
        "x w b? offset_w? -> y",
        _fully_connected,
        num_output=required(int),
        transpose=False,
        axis=1,
        offset_x=0,
    ),
    row(
        "Einsum",
        "x* -> y",
        lambda view: view.op("Einsum", *view.inputs("x"), equation=view["equation"]),
        equation=required(str),
        N=required(int),
    ),
)
