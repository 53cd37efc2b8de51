"""Operators that work along axes."""

from __future__ import annotations

from collections.abc import Sequence

from gearsweep_workers.ge.attributes import DataType
from gearsweep_workers.ge_lowering.layout_family import LayoutFamily
from gearsweep_workers.ge_lowering.node_view import GeNodeView
from gearsweep_workers.ge_lowering.operator_row import (
    GeOperator,
    Meaning,
    Trait,
    if_given,
    required,
    row,
)
from gearsweep_workers.ir.dtypes import DType


def _reduce(op: str) -> Meaning:
    def meaning(view: GeNodeView) -> str:
        # As an input, an empty list is TensorFlow's "no axis". As an attribute it is every axis.
        axes = view.ints("axes")
        if not axes and view.get("noop_with_empty_axes", "axes" in view.ports):
            return view.x
        dtype = view.dtype(view.x)
        numbers = view.cast(view.x, DType.INT32 if dtype == DType.BOOL else dtype)
        axes = axes or list(range(view.rank(view.x)))
        return view.cast(view.op(op, numbers, axes=axes, keepdims=int(view["keep_dims"])), dtype)

    return meaning


def _reductions(name: str, op: str, *traits: Trait) -> tuple[GeOperator, GeOperator]:
    attrs = {"keep_dims": False, "noop_with_empty_axes": if_given(bool)}
    return row(name, "x axes -> y", _reduce(op), *traits, **attrs).and_d_form(
        axes=required(list[int])
    )


def _index_of(op: str) -> Meaning:
    def meaning(view: GeNodeView) -> str:
        index = view.op(op, view.x, axis=view.ints("dimension")[0], keepdims=0)
        return view.cast(index, view.dtype_attribute("dtype"))

    return meaning


def _with_value(extreme: str) -> Meaning:
    def meaning(view: GeNodeView) -> Sequence[str]:
        axis, keep = view["dimension"], int(view["keep_dims"])
        index = view.op(f"Arg{extreme}", view.x, axis=axis, keepdims=keep)
        value = view.op(f"Reduce{extreme}", view.x, axes=[axis], keepdims=keep)
        return view.cast(index, view.dtype_attribute("indice_dtype", DType.INT32)), value

    return meaning


def _cumsum(view: GeNodeView) -> str:
    flags = {name: int(view[name]) for name in ("exclusive", "reverse")}
    return view.op("CumSum", view.x, axis=view.ints("axis")[0], **flags)


def _top_k(view: GeNodeView) -> Sequence[str]:
    values, indices = view.builder.op_with_outputs(
        "TopK", 2, view.x, view.sizes("k"), axis=view["dim"], largest=int(view["largest"])
    )
    return values, view.cast(indices, view.dtype_attribute("indices_dtype", DType.INT32))


def _softmax(op: str) -> Meaning:
    def meaning(view: GeNodeView) -> str:
        x, axes = view.values[0], view.ints("axes")
        if view.get("half_to_float"):
            x = view.cast(x, DType.FLOAT)
        if len(axes) == 1:
            return view.op(op, x, axis=axes[0])
        logarithm = view.op("Sub", x, view.op("ReduceLogSumExp", x, axes=axes))
        return view.op("Exp", logarithm) if op == "Softmax" else logarithm

    return meaning


_INT64 = DataType.from_onnx(DType.INT64)
_WITH_VALUE = {"dimension": required(int), "keep_dims": False, "indice_dtype": if_given(DataType)}

ROWS = (
    *_reductions("ReduceSum", "ReduceSum", LayoutFamily.REDUCTION),
    *_reductions("ReduceProd", "ReduceProd"),
    *_reductions("ReduceMax", "ReduceMax", LayoutFamily.REDUCTION),
    *_reductions("ReduceMin", "ReduceMin", LayoutFamily.REDUCTION),
    *_reductions("ReduceAll", "ReduceMin"),
    *_reductions("ReduceAny", "ReduceMax"),
    *row(
        "ReduceMean",
        "x axes -> y",
        _reduce("ReduceMean"),
        LayoutFamily.REDUCTION,
        keep_dims=False,
        noop_with_empty_axes=True,
    ).and_d_form(axes=required(list[int]), noop_with_empty_axes=False),
    *row("ArgMaxV2", "x dimension -> y", _index_of("ArgMax"), dtype=_INT64).and_d_form(
        "ArgMaxD", dimension=required(int)
    ),
    *row("ArgMin", "x dimension -> y", _index_of("ArgMin"), dtype=_INT64).and_d_form(
        dimension=required(int)
    ),
    row("ArgMaxWithValue", "x -> indice values", _with_value("Max"), **_WITH_VALUE),
    row("ArgMinWithValue", "x -> indice values", _with_value("Min"), **_WITH_VALUE),
    *row("Cumsum", "x axis -> y", _cumsum, exclusive=False, reverse=False).and_d_form(
        axis=required(int)
    ),
    row("TopK", "x k -> values indices", _top_k, sorted=True, largest=True, dim=-1),
    row(
        "TopKV2",
        "x k -> values indices",
        _top_k,
        sorted=True,
        dim=-1,
        largest=True,
        indices_dtype=if_given(int),
    ),
    row(
        "SoftmaxV2",
        "x -> y",
        _softmax("Softmax"),
        LayoutFamily.SOFTMAX,
        axes=(-1,),
        half_to_float=False,
    ),
    row(
        "LogSoftmaxV2",
        "logits -> logsoftmax",
        _softmax("LogSoftmax"),
        LayoutFamily.SOFTMAX,
        axes=(-1,),
    ),
)
