"""The layout rows of ONNX's operators."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, cast

from gearsweep_workers.ir.dtypes import DType
from gearsweep_workers.ir.graph import OUR_DOMAIN, Model, Node
from gearsweep_workers.ir.tensors import Tensor
from gearsweep_workers.ops import axes as stated
from gearsweep_workers.ops import operators
from gearsweep_workers.ops.axes import ModelFacts
from gearsweep_workers.ops.loops import LoopPorts
from gearsweep_workers.ops.operators import family
from gearsweep_workers.ops.ports import Tie, onnx_ties
from gearsweep_workers.ops.tables import table
from gearsweep_workers.packing.names import CHANNELS_FIRST, PLAIN
from gearsweep_workers.packing.recipes import Dims, Layout, block_count, is_solid
from gearsweep_workers.passes.layout import families
from gearsweep_workers.passes.layout.families import NodeFacts, Unknown, along
from gearsweep_workers.passes.layout.functions import wrapper_name
from gearsweep_workers.passes.layout.network import Dialect
from gearsweep_workers.passes.layout.rules import Aligned, PadValues, Placement, Restate, is_plain
from gearsweep_workers.passes.layout.target import ONNX_ROLES

_SCALING = family(
    """Abs And Asinh Atan BitwiseAnd Cast Ceil Celu Elu Erf Floor Gelu HardSwish Identity IsInf
    IsNaN LeakyRelu Mish Mul Neg PRelu Relu Round Selu Sign Sin Softsign Swish Tanh"""
)
_SHIFTING = family("Add BitwiseOr BitwiseXor Max Mean Min Or Sub Sum Where Xor")
_BOUNDED = family(
    """BitwiseNot Clip Cos Equal Greater GreaterOrEqual HardSigmoid Less LessOrEqual Not Shrink
    Sigmoid Softplus ThresholdedRelu"""
)
_UNBOUNDED = (operators.UNARY | operators.BROADCASTS).difference(
    _SCALING, _SHIFTING, _BOUNDED, ("Div", "Pow")
)
_SUMS = family("ReduceL1 ReduceL2 ReduceSum ReduceSumSquare")
_LOGARITHMS = family("ReduceLogSum ReduceLogSumExp")


def _opset(model: Model) -> int:
    return model.opsets.get("", 1)


def _argument(facts: NodeFacts, name: str) -> list[Any] | None:
    return ModelFacts(facts.model).argument(facts.node, name)


def _worked_axes(facts: NodeFacts) -> list[int]:
    return facts.axes(stated.worked_axes(ModelFacts(facts.model), facts.node))


def _moved_axis(axis: int) -> Restate:
    return lambda placed: {"axis": placed.axis(axis)}


def _one_axis(
    facts: NodeFacts, padding: PadValues = PadValues.UNSAFE, inputs: Dims = (0,)
) -> Aligned:
    [axis] = _worked_axes(facts)
    return along(facts, [axis], _moved_axis(axis), padding, inputs)


def _by_its_row(facts: NodeFacts) -> Aligned:
    axes, argument = _worked_axes(facts), stated.ALONG[facts.node.op].argument
    if argument == "axis":
        return _one_axis(facts)
    return _plain_only(along(facts, axes, lambda placed: {argument: placed.axes(axes)}))


def _plain_only(rule: Aligned) -> Aligned:
    return replace(rule, takes=is_plain)


def _first_operand(facts: NodeFacts) -> Aligned | None:
    if operators.is_random(facts.node):
        return None
    return _plain_only(families.elementwise(facts, PadValues.UNSAFE, [0]))


def _expand(facts: NodeFacts) -> Aligned | None:
    rule = families.elementwise(facts, PadValues.FINITE, [0])
    rule = replace(rule, restate=lambda placed: {"shape": list(placed.result)})
    return rule if facts.constant(1) and is_solid(rule.frame) else None


def _fill(facts: NodeFacts) -> Aligned | None:
    rule = families.elementwise(facts, PadValues.UNSAFE, [])
    rule = replace(rule, restate=lambda placed: {"input": list(placed.result)})
    return rule if facts.constant(0) and is_solid(rule.frame) else None


def _reduce(facts: NodeFacts) -> Aligned | None:
    op, axes = facts.node.op, _worked_axes(facts)
    if not axes:
        return None

    def restate(placed: Placement) -> dict[str, Any]:
        return {"axes": sorted(placed.axes(axes))} | ({"keepdims": 1} if placed.is_blocked else {})

    padding = PadValues.UNSAFE if op in _LOGARITHMS else PadValues.ZERO
    return families.reducing(facts, axes, restate, padding, ignores_zeros=op in _SUMS)


def _arg_reduce(facts: NodeFacts) -> Aligned:
    [axis] = _worked_axes(facts)
    return _plain_only(families.reducing(facts, [axis], _moved_axis(axis)))


def _concat(facts: NodeFacts) -> Aligned:
    axis = facts.axis(facts.node.attrs["axis"], facts.result)
    return families.joining(facts, axis, facts.result, facts.inputs, _moved_axis(axis))


def _split(facts: NodeFacts) -> Aligned | None:
    axis = facts.axis(facts.node.attrs.get("axis", 0))

    def restate(placed: Placement) -> dict[str, Any]:
        if placed.block(axis) == 1:
            return {"axis": placed.axis(axis)}
        sizes = [cast(int, facts.shape(port)[axis]) for port in facts.outputs]
        blocks = [block_count(size, placed.block(axis)) for size in sizes]
        return {"axis": placed.axis(axis), "split": blocks, "num_outputs": None}

    if not all(facts.node.outputs) or (facts.node.input(1) and not facts.constant(1)):
        return None
    return families.joining(facts, axis, 0, facts.outputs, restate)


def _slice(facts: NodeFacts) -> Aligned:
    has_inputs = _opset(facts.model) >= 10
    count = facts.shape(1)[0] if has_inputs else len(facts.node.attrs["starts"])
    if not isinstance(count, int):
        raise Unknown
    axes = facts.axes(_argument(facts, "axes") or range(count))
    dtype = facts.model.type(facts.node.input(1)).dtype  # Axes must have the type of the starts.

    def restate(placed: Placement) -> dict[str, Any]:
        moved = placed.axes(axes)
        return {"axes": Tensor.of(moved, dtype) if has_inputs else moved}

    return along(facts, axes, restate)


def _gather(facts: NodeFacts) -> Aligned | None:
    [axis], rank = _worked_axes(facts), len(facts.shape(1))
    if rank == 0:
        return _plain_only(families.reducing(facts, [axis], _moved_axis(axis)))
    return along(facts, [axis], _moved_axis(axis)) if rank == 1 else None


def _by_elements(facts: NodeFacts) -> Aligned:
    return _plain_only(_one_axis(facts, inputs=tuple(facts.inputs)))


def _tile(facts: NodeFacts) -> Aligned:
    repeats = facts.values(1)
    axes = [axis for axis, count in enumerate(repeats) if count != 1]
    return along(facts, axes, lambda placed: {"repeats": placed.per_axis(repeats, 1)})


def _pad(facts: NodeFacts) -> Aligned:
    has_value = facts.node.input(2) and (not facts.constant(2) or any(facts.values(2)))
    padding = PadValues.UNSAFE if has_value or facts.node.attrs.get("value") else PadValues.ZERO
    amounts = stated.pad_amounts(ModelFacts(facts.model), facts.node)
    every = range(len(facts.shape(0)))
    before, after = ([amounts.get(axis, (0, 0))[side] for axis in every] for side in (0, 1))

    def restate(placed: Placement) -> dict[str, Any]:
        # All axes are listed, since ONNX Runtime's optimiser moves Transposes on that assumption.
        first, last = placed.per_axis(before, 0), placed.per_axis(after, 0)
        listed = {"axes": list(range(len(first)))} if facts.node.input(3) else {}
        return {stated.pads_argument(facts.node): first + last} | listed

    return along(facts, _worked_axes(facts), restate, padding)


def _resize(facts: NodeFacts) -> Aligned | None:
    attrs, shape = facts.node.attrs, facts.shape(0)
    if attrs.get("coordinate_transformation_mode", "").startswith("tf_"):
        return None
    restate: Restate
    axes = facts.axes(attrs["axes"]) if "axes" in attrs else _worked_axes(facts)
    if "axes" in attrs:
        restate = lambda placed: {"axes": placed.axes(axes)}  # noqa: E731
    elif scales := _argument(facts, "scales"):
        restate = partial(_moved_scales, scales, is_attribute="scales" in attrs)
    elif not stated.keeps_aspect_ratio(facts.node):
        restate = partial(_moved_sizes, _argument(facts, "sizes") or [])
    else:
        return None
    rule = along(facts, axes, restate)
    if attrs.get("mode", "nearest") == "nearest":
        return rule

    def takes(frame: Layout) -> bool:  # Runtimes interpolate along the last two axes only.
        return is_plain(frame) and len(shape) == 4 and set(axes) <= set(frame.order[2:])

    return replace(rule, takes=takes)


def _moved_scales(scales: list[float], placed: Placement, is_attribute: bool) -> dict[str, Any]:
    moved = placed.per_axis(scales, 1.0)
    return {"scales": moved if is_attribute else Tensor.of(moved, DType.FLOAT)}


def _moved_sizes(sizes: list[int], placed: Placement) -> dict[str, Any]:
    return {"sizes": list(placed.result) if placed.is_blocked else placed.per_axis(sizes, 1)}


def _trailing(facts: NodeFacts, same: Callable[[Dims], object]) -> Aligned:
    """The operator works on all axes from `axis` on, so these must stay at the end."""
    trailing = tuple(_worked_axes(facts))
    rule = along(facts, trailing, padding=PadValues.UNSAFE)
    axis, wanted = len(rule.frame) - len(trailing), same(trailing)
    return replace(rule, takes=lambda frame: is_plain(frame) and same(frame.order[axis:]) == wanted)


def _softmax(facts: NodeFacts) -> Aligned:
    if _opset(facts.model) >= stated.ONE_AXIS_SOFTMAX:
        return _one_axis(facts, PadValues.FINITE)
    return _trailing(facts, tuple if facts.node.op == "Hardmax" else set)  # The first tie wins.


def _layer_norm(facts: NodeFacts) -> Aligned | None:
    rule = _trailing(facts, set)
    parameters = {port: facts.shape(port) for port in facts.inputs[1:]}
    if len(rule.along) > 1 and all(len(shape) == len(rule.along) for shape in parameters.values()):
        return replace(rule, shapes={**rule.shapes, **parameters})  # They are permuted to match.
    rule = _trailing(facts, tuple)
    is_shared = all(len(facts.shape(port)) <= len(rule.along) for port in facts.inputs[1:])
    return rule if is_shared else None


def _quantise(facts: NodeFacts) -> Aligned:
    if facts.node.attrs.get("block_size"):
        return _by_elements(facts)
    if _worked_axes(facts):
        return _one_axis(facts, PadValues.FINITE)
    return along(facts, (), padding=PadValues.FINITE)


def _dynamic_quantise(facts: NodeFacts) -> Aligned:
    shape = facts.shape(0)
    return Aligned(shape, {0: shape, facts.result: shape}, takes=is_plain)


_RULES: dict[str, families.Row] = table(
    (_SCALING, families.scaling),
    (_SHIFTING, families.shifting),
    (_BOUNDED, families.bounded),
    (_UNBOUNDED, families.unbounded),
    ("Div", families.dividing),
    ("Pow", families.raising),
    ("CastLike Dropout", _first_operand),
    ("Expand", _expand),
    ("ConstantOfShape", _fill),
    (operators.REDUCTIONS, _reduce),
    ("ArgMax ArgMin", _arg_reduce),
    ("Concat", _concat),
    ("Split", _split),
    ("Slice", _slice),
    ("Gather", _gather),
    ("GatherElements Scatter ScatterElements", _by_elements),
    ("Tile", _tile),
    ("Pad", _pad),
    ("Resize Upsample", _resize),
    (operators.RESHAPES, families.regrouping),
    ("Hardmax LogSoftmax Softmax", _softmax),
    ("LayerNormalization RMSNormalization", _layer_norm),
    (stated.described_in_full(), _by_its_row),
    ("TopK", lambda facts: _plain_only(_one_axis(facts))),
    (operators.QUANTISERS, _quantise),
    ("DynamicQuantizeLinear", _dynamic_quantise),
)


def _permutation(node: Node, model: Model) -> Dims | None:
    shape = model.type(node.inputs[0]).shape
    if shape is None:
        return None
    perm = stated.permutation(node, len(shape))
    return perm if sorted(perm) == list(range(len(shape))) else None


def _ties(node: Node, model: Model) -> list[Tie]:
    is_batched = node.op == "Scan" and LoopPorts(node, _opset(model)).is_batched
    return [] if is_batched else onnx_ties(node, _opset(model))


def _stated_formats(node: Node, model: Model) -> dict[int, str]:
    result = len(node.inputs)
    if node.domain == OUR_DOMAIN:
        keys = ("src_format", "dst_format") if node.op == "TransData" else ("data_format",) * 2
        ends = zip((0, result), map(node.attrs.get, keys), strict=True)
        return {port: name for port, name in ends if name in PLAIN}
    roles = ONNX_ROLES.get(node.op)
    name = CHANNELS_FIRST.get(len(model.type(node.input(0)).shape or ()))
    if node.domain or not (roles and roles.images and name):
        return {}
    return dict.fromkeys(roles.ports(result), name)


_ANCHORS = ONNX_ROLES.keys() - {"Resize", "Upsample"}  # These take any axis order.
ONNX = Dialect(
    domain="",
    roles=ONNX_ROLES,
    rules=_RULES,
    anchors={*_ANCHORS, *map(wrapper_name, _ANCHORS), "TransData"},
    reshapes=operators.RESHAPES,
    transposes=family("Transpose"),
    loops=family("Loop Scan SequenceMap"),
    permutation=_permutation,
    ties=_ties,
    stated_formats=_stated_formats,
    groups=lambda node, _: node.attrs.get("group", 1),
)

# The first opset in which ONNX can pad each type.
_PADDABLE: dict[int, int] = (
    dict.fromkeys((DType.FLOAT, DType.FLOAT16, DType.DOUBLE), 1)
    | dict.fromkeys((DType.INT8, DType.UINT8, DType.INT32, DType.INT64), 11)
    | dict.fromkeys((DType.BOOL, DType.BFLOAT16), 13)
)
_TRANSPOSABLE = {*_PADDABLE, DType.INT16, DType.UINT16, DType.UINT32, DType.UINT64}


def can_store(model: Model, name: str, layout: Layout) -> bool:
    """Say whether standard operators can convert a value to a layout and back."""
    dtype = model.type(name).dtype
    if layout.tiling:
        return dtype in _PADDABLE and _PADDABLE[dtype] <= _opset(model)
    return dtype in _TRANSPOSABLE or name in model.constants
