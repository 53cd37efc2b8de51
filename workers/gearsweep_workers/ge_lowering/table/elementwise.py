"""Operators that work on each element alone."""

import math
from collections.abc import Iterator
from functools import partial, reduce

from gearsweep_workers.contract.errors import Unsupported
from gearsweep_workers.ge_lowering.layout_family import LayoutFamily
from gearsweep_workers.ge_lowering.node_view import GeNodeView
from gearsweep_workers.ge_lowering.operator_row import Attribute, GeOperator, Meaning, required, row
from gearsweep_workers.ir.dtypes import FLOATS, DType
from gearsweep_workers.ops.signatures import promote

_UNARY, _BINARY = "x -> y", "x1 x2 -> y"
_OF_BASE = {"base": -1.0, "scale": 1.0, "shift": 0.0}


def _operands(view: GeNodeView) -> list[str]:
    dtype = reduce(promote, map(view.dtype, view.values))
    if not dtype:
        raise Unsupported("its inputs have no common data type")
    return [view.cast(value, dtype) for value in view.values]


def _as(op: str, **attrs: object) -> Meaning:
    return lambda view: view.op(op, *_operands(view), **attrs)


def _alike(
    ports: str, layout: LayoutFamily, names: str = "", **renamed: str
) -> Iterator[GeOperator]:
    """Declare operators that ONNX has too, under the same name or another."""
    for name, op in ({name: name for name in names.split()} | renamed).items():
        yield row(name, ports, _as(op), layout)


def _sigmoid_gated(view: GeNodeView, scale: float) -> str:
    return view.op("Mul", view.x, view.op("Sigmoid", view.affine(view.x, scale)))


def _elu(view: GeNodeView) -> str:
    negative = view.op("Elu", view.affine(view.x, view["input_scale"]), alpha=float(view["alpha"]))
    if view["input_scale"] == 1:
        return view.affine(negative, view["scale"])
    is_positive = view.op("Greater", view.x, view.scalar(0, view.x))
    return view.affine(view.op("Where", is_positive, view.x, negative), view["scale"])


def _relu6(view: GeNodeView) -> str:
    top = view.scalar(6 * view.get("scale", 1), view.x)
    return view.op("Clip", view.x, view.scalar(0, view.x), top)


def _leaky_relu(view: GeNodeView) -> str:
    slope = float(view["negative_slope"])
    return view.op("LeakyRelu", view.x, alpha=slope) if slope else view.op("Relu", view.x)


def _halves(view: GeNodeView) -> tuple[str, ...]:
    return view.builder.op_with_outputs("Split", 2, view.x, axis=view["dim"], num_outputs=2)


def _glu(view: GeNodeView) -> str:
    value, gate = _halves(view)
    return view.op("Mul", value, view.op("Sigmoid", gate))


def _swi_glu(view: GeNodeView) -> str:
    gate, value = _halves(view)
    return view.op("Mul", view.op("Mul", gate, view.op("Sigmoid", gate)), value)


def _log_sigmoid(view: GeNodeView) -> str:
    return view.op("Neg", view.op("Softplus", view.op("Neg", view.x)))


def _gelu_v2(view: GeNodeView) -> str:
    return view.op("Gelu", view.x, approximate=view["approximate"])


def _swish(view: GeNodeView) -> str:
    return _sigmoid_gated(view, view["scale"])


def _hard_sigmoid(view: GeNodeView) -> str:
    return view.op("HardSigmoid", *view.values, alpha=view["alpha"], beta=view["beta"])


ACTIVATIONS = (
    *_alike(_UNARY, LayoutFamily.SCALING, "HardSwish Mish Relu Selu Softsign Tanh"),
    *_alike(_UNARY, LayoutFamily.BOUNDED, "Sigmoid Softplus"),
    row("ReluV2", "x -> y mask", lambda view: (view.op("Relu", view.x), view.device_mask())),
    row("GLU", _UNARY, _glu, dim=-1),
    row("SwiGlu", _UNARY, _swi_glu, dim=-1),
    row("LogSigmoid", _UNARY, _log_sigmoid),
    row("Relu6", _UNARY, _relu6, LayoutFamily.SCALING),
    row("Relu6D", _UNARY, _relu6, LayoutFamily.SCALING, scale=1.0),
    row("LeakyRelu", _UNARY, _leaky_relu, LayoutFamily.SCALING, negative_slope=0.0),
    row("Elu", _UNARY, _elu, LayoutFamily.SCALING, alpha=1.0, scale=1.0, input_scale=1.0),
    row("Gelu", _UNARY, _as("Gelu", approximate="tanh"), LayoutFamily.SCALING),
    row("GeluV2", _UNARY, _gelu_v2, LayoutFamily.SCALING, approximate="none"),
    row("FastGelu", _UNARY, lambda view: _sigmoid_gated(view, 1.702), LayoutFamily.SCALING),
    row("Swish", _UNARY, _swish, LayoutFamily.SCALING, scale=1.0),
    row(
        "HardSigmoid",
        "input_x -> output_y",
        _hard_sigmoid,
        LayoutFamily.BOUNDED,
        alpha=0.16666666,
        beta=0.5,
    ),
)


def _shifted(view: GeNodeView) -> str:
    return view.affine(view.x, view["scale"], view["shift"])


def _log_of_base(view: GeNodeView) -> float:
    return 1.0 if view["base"] == -1 else math.log(view["base"])


def _power(view: GeNodeView) -> str:
    base = _shifted(view)
    return base if view["power"] == 1 else view.op("Pow", base, view.scalar(view["power"], base))


def _floor_mod(view: GeNodeView) -> str:
    a, b = _operands(view)
    if view.dtype(a) not in FLOATS:
        return view.op("Mod", a, b)
    return view.op("Sub", a, view.op("Mul", view.op("Floor", view.op("Div", a, b)), b))


def _floor_div(view: GeNodeView) -> str:
    a, b = _operands(view)
    if view.dtype(a) in FLOATS:
        return view.op("Floor", view.op("Div", a, b))
    return view.op("Div", view.op("Sub", a, view.op("Mod", a, b)), b)


def _div_no_nan(view: GeNodeView) -> str:
    a, b = _operands(view)
    zero = view.scalar(0, b)
    return view.op("Where", view.op("Equal", b, zero), zero, view.op("Div", a, b))


def _square(view: GeNodeView, value: str) -> str:
    return view.op("Mul", value, value)


def _round(view: GeNodeView) -> str:
    factor = 10.0 ** view["decimals"]
    return view.affine(view.op("Round", view.affine(view.x, factor)), 1 / factor)


def _eltwise(view: GeNodeView) -> str:
    op, terms = ("Mul", "Add", "Max")[view.get("mode", 1)], _operands(view)
    if op == "Add" and view.get("coeff"):
        terms = [view.affine(*pair) for pair in zip(terms, view["coeff"], strict=True)]
    return reduce(partial(view.op, op), terms)


def _clip(view: GeNodeView) -> str:
    low, high = (view.like(name, view.x) for name in ("clip_value_min", "clip_value_max"))
    if view.node.op == "ClipByValueV2":  # As in PyTorch, the upper bound wins where they cross.
        return view.op("Min", view.op("Max", view.x, low), high)
    return view.op("Max", view.op("Min", view.x, high), low)


def _axpy_v2(view: GeNodeView) -> str:
    first, second, alpha = _operands(view)
    return view.op("Add", first, view.op("Mul", second, alpha))


def _rsqrt(view: GeNodeView) -> str:
    return view.op("Reciprocal", view.op("Sqrt", view.x))


def _log1p(view: GeNodeView) -> str:
    return view.op("Log", view.affine(view.x, 1, 1))


def _expm1(view: GeNodeView) -> str:
    return view.affine(view.op("Exp", view.x), 1, -1)


def _exp(view: GeNodeView) -> str:
    return view.op("Exp", view.affine(_shifted(view), _log_of_base(view)))


def _log(view: GeNodeView) -> str:
    return view.affine(view.op("Log", _shifted(view)), 1 / _log_of_base(view))


def _adds(view: GeNodeView) -> str:
    return view.affine(view.x, 1, view["value"])


def _muls(view: GeNodeView) -> str:
    return view.affine(view.x, view["value"])


def _squared_difference(view: GeNodeView) -> str:
    return _square(view, view.op("Sub", *_operands(view)))


def _axpy(view: GeNodeView) -> str:
    return view.op("Add", view.values[0], view.affine(view.values[1], view["alpha"]))


ARITHMETIC = (
    *_alike(_UNARY, LayoutFamily.SCALING, "Abs Atan Ceil Erf Floor Neg Sign Sin", Rint="Round"),
    *_alike(_UNARY, LayoutFamily.BOUNDED, "Cos"),
    *_alike(_UNARY, LayoutFamily.UNBOUNDED, "Acos Asin Cosh Sinh Sqrt Tan"),
    *_alike(_UNARY, LayoutFamily.UNBOUNDED, "Reciprocal", Inv="Reciprocal"),
    row("Round", _UNARY, _round, LayoutFamily.SCALING, decimals=0),
    row("Rsqrt", _UNARY, _rsqrt, LayoutFamily.UNBOUNDED),
    row("Square", _UNARY, lambda view: _square(view, view.x), LayoutFamily.SCALING),
    row("Log1p", _UNARY, _log1p, LayoutFamily.UNBOUNDED),
    row("Expm1", _UNARY, _expm1, LayoutFamily.UNBOUNDED),
    row("Exp", _UNARY, _exp, LayoutFamily.UNBOUNDED, **_OF_BASE),
    row("Log", _UNARY, _log, LayoutFamily.UNBOUNDED, **_OF_BASE),
    row("Power", _UNARY, _power, LayoutFamily.UNBOUNDED, power=1.0, scale=1.0, shift=0.0),
    row("Adds", _UNARY, _adds, LayoutFamily.BOUNDED, value=required(float)),
    row("Muls", _UNARY, _muls, LayoutFamily.SCALING, value=required(float)),
    *_alike(_BINARY, LayoutFamily.SHIFTING, "Add Sub", AddV2="Add", Maximum="Max", Minimum="Min"),
    *_alike(_BINARY, LayoutFamily.SCALING, "Mul"),
    *_alike(_BINARY, LayoutFamily.DIVIDING, "Div", RealDiv="Div"),
    *_alike(_BINARY, LayoutFamily.RAISING, "Pow"),
    row("Mod", _BINARY, _as("Mod", fmod=1), LayoutFamily.UNBOUNDED),
    row("FloorMod", _BINARY, _floor_mod, LayoutFamily.UNBOUNDED),
    row("FloorDiv", _BINARY, _floor_div, LayoutFamily.UNBOUNDED),
    row("DivNoNan", _BINARY, _div_no_nan, LayoutFamily.BOUNDED),
    row("SquaredDifference", _BINARY, _squared_difference, LayoutFamily.SHIFTING),
    row("Axpy", _BINARY, _axpy, LayoutFamily.SHIFTING, alpha=required(float)),
    row("AddN", "x* -> y", _eltwise, LayoutFamily.SHIFTING, N=required(int)),
    row(
        "Eltwise",
        "x* -> y",
        _eltwise,
        LayoutFamily.SHIFTING,
        N=required(int),
        mode=1,
        coeff=Attribute(list[float], ()),
    ),
    row("ClipByValue", "x clip_value_min clip_value_max -> y", _clip, LayoutFamily.BOUNDED),
    row("ClipByValueV2", "x clip_value_min clip_value_max -> y", _clip),
    row("AxpyV2", "x1 x2 alpha -> y", _axpy_v2),
)


def _where(view: GeNodeView, condition: str, chosen: str, otherwise: str) -> str:
    """ONNX Runtime has no Where for booleans."""
    dtype = view.dtype(otherwise)
    carrier = DType.UINT8 if dtype == DType.BOOL else dtype
    choices = (view.cast(value, carrier) for value in (chosen, otherwise))
    return view.cast(view.op("Where", view.cast(condition, DType.BOOL), *choices), dtype)


def _select(view: GeNodeView) -> str:
    """Unlike in SelectV2, a condition of rank 1 chooses whole rows."""
    condition, chosen, otherwise = view.values
    if view.rank(condition) == 1 < view.rank(chosen):
        condition = view.op("Unsqueeze", condition, axes=list(range(1, view.rank(chosen))))
    return _where(view, condition, chosen, otherwise)


def _not_equal(view: GeNodeView) -> str:
    return view.op("Not", view.op("Equal", *_operands(view)))


def _select_v2(view: GeNodeView) -> str:
    return _where(view, *view.values)


def _masked_fill(view: GeNodeView) -> str:
    return _where(view, view.input("mask"), view.input("value"), view.x)


LOGIC = (
    *_alike(_BINARY, LayoutFamily.BOUNDED, "Equal"),
    *_alike(_BINARY, LayoutFamily.BOUNDED, "Greater", GreaterEqual="GreaterOrEqual"),
    *_alike(_BINARY, LayoutFamily.BOUNDED, "Less", LessEqual="LessOrEqual"),
    *_alike(_BINARY, LayoutFamily.SCALING, LogicalAnd="And"),
    *_alike(_BINARY, LayoutFamily.SHIFTING, LogicalOr="Or"),
    *_alike(_UNARY, LayoutFamily.BOUNDED, LogicalNot="Not"),
    *_alike(_UNARY, LayoutFamily.SCALING, IsNan="IsNaN"),
    row("NotEqual", _BINARY, _not_equal, LayoutFamily.BOUNDED),
    row("Select", "condition x1 x2 -> y", _select),
    row("SelectV2", "condition then else -> result", _select_v2, LayoutFamily.SHIFTING),
    row("MaskedFill", "x mask value -> y", _masked_fill, LayoutFamily.SHIFTING),
)
