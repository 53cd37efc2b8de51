"""Operators that change a tensor's shape, type or format, or that make one from sizes."""

import math
from collections.abc import Mapping, Sequence

from gearsweep_workers.contract.errors import Unsupported
from gearsweep_workers.ge.attributes import DataType
from gearsweep_workers.ge.records import op_record
from gearsweep_workers.ge_lowering import storage
from gearsweep_workers.ge_lowering.layout_family import LayoutFamily
from gearsweep_workers.ge_lowering.node_view import GeNodeView
from gearsweep_workers.ge_lowering.operator_row import (
    Growth,
    NewSizes,
    Rewrite,
    if_given,
    required,
    row,
)
from gearsweep_workers.ir.dtypes import FLOATS, DType, Type, plain_sizes
from gearsweep_workers.packing.names import ND, PLAIN


def _reshape(view: GeNodeView) -> str:
    """Caffe's `axis` and `num_axes` choose the axes that the shape replaces."""
    if view.input("shape") in view.builder.constants and not view.is_known("shape"):
        return view.reshape(view.x, _stored_result(view))
    axis, count = view["axis"], view["num_axes"]
    if (axis, count) == (0, -1):
        zero = {"allowzero": 1} if view.get("allowzero") else {}
        return view.op("Reshape", view.x, view.sizes("shape"), **zero)
    dims = view.dims(view.x)
    start = axis if axis >= 0 else axis + len(dims) + 1
    rest = dims[start + count :] if count >= 0 else ()
    return view.op("Reshape", view.x, shape=[*dims[:start], *view.ints("shape"), *rest])


def _stored_result(view: GeNodeView) -> Sequence[int]:
    """A dump that leaves out constants still records the shape that they led to."""
    ports = op_record(view.node).outputs
    if not ports or ports[0].is_blank or ports[0].type.shape is None:
        raise Unsupported("the file holds neither its input 'shape' nor its result's shape")
    return plain_sizes(ports[0].type.shape)


def _flatten_range(view: GeNodeView) -> str:
    rank = view.rank(view.x)
    first, last = view["axis"] % rank, view["end_axis"] % rank
    merged, rest = Type(shape=view.shape(view.x)[first : last + 1]), slice(last + 1, None)
    size = math.prod(merged.dims) if merged.is_static else -1
    return view.op("Reshape", view.x, shape=[*[0] * first, size, *view.dims(view.x, rest)])


def _listed_axes(view: GeNodeView) -> list[int]:
    return view.ints("axes" if "axes" in view.ports or view.get("axes") is not None else "axis")


def _squeeze(view: GeNodeView) -> str:
    axes = _listed_axes(view) or [at for at, size in enumerate(view.dims(view.x)) if size == 1]
    return view.op("Squeeze", view.x, axes=axes) if axes else view.x


def _unsqueeze(view: GeNodeView) -> str:
    axes = _listed_axes(view)
    return view.op("Unsqueeze", view.x, axes=axes) if axes else view.x


def _resize_squeeze(view: GeNodeView, growth: Growth) -> Mapping[str, Sequence[int]] | Rewrite:
    dropped = [axis % view.rank(view.x) for axis in _listed_axes(view)]
    return {} if dropped and growth.axis not in dropped else Rewrite.AS_RESHAPE


def _resize_flatten(view: GeNodeView, growth: Growth) -> Mapping[str, Sequence[int]] | Rewrite:
    return {} if growth.axis == 0 and view["axis"] else Rewrite.AS_RESHAPE


def _resize_reshape(view: GeNodeView, growth: Growth) -> Mapping[str, Sequence[int]] | Rewrite:
    is_whole = (view["axis"], view["num_axes"]) == (0, -1)
    return {"shape": growth.outputs[0]} if is_whole else Rewrite.AS_RESHAPE


def _holds_the_result(name: str) -> NewSizes:
    return lambda view, growth: {name: growth.outputs[0]}


def _permute(view: GeNodeView) -> str:
    first = [axis % view.rank(view.x) for axis in view.ints("order")]
    return view.transpose(view.x, first + [a for a in range(view.rank(view.x)) if a not in first])


def _transpose(view: GeNodeView) -> str:
    return view.transpose(view.x, [axis % view.rank(view.x) for axis in view.ints("perm")])


def _expand(view: GeNodeView) -> str:
    if not view.is_known("shape"):
        return view.op("Expand", view.x, view.sizes("shape"))
    return view.op("Expand", view.x, shape=[1 if size < 0 else size for size in view.ints("shape")])


def _tile(view: GeNodeView) -> str:
    counts = view.sizes("multiples")
    spare = view.count(counts) - view.rank(view.x)
    if spare < 0:
        counts = view.op("Concat", view.builder.constant([1] * -spare), counts, axis=0)
    x = view.op("Unsqueeze", view.x, axes=list(range(spare))) if spare > 0 else view.x
    return view.op("Tile", x, counts)


def _fill(view: GeNodeView) -> str:
    return view.op("Expand", view.reshape(view.input("value"), []), view.sizes("dims"))


def _empty(view: GeNodeView) -> str:
    """Without `init` any contents are right, and so zeros are."""
    zero = view.builder.constant(0, view.dtype_attribute("dtype"))
    return view.op("Expand", zero, view.sizes("shape"))


def _filled_like(view: GeNodeView, *, ones: bool) -> str:
    """The result is made from the data, not from its shape, so that it follows the batch."""
    flags = view.cast(view.x, DType.BOOL)
    filled = view.op("Or" if ones else "And", flags, view.scalar(ones, flags))
    return view.cast(filled, view.dtype(view.x))


def _range(view: GeNodeView) -> str:
    dtype = view.dtype(view.values[0])
    start, limit, delta = (view.reshape(view.cast(value, dtype), []) for value in view.values)
    if view.get("is_closed") and dtype in FLOATS:
        # Half a step past the last value, where rounding can neither add one nor lose one.
        steps = view.op("Floor", view.op("Div", view.op("Sub", limit, start), delta))
        limit = view.op("Add", start, view.op("Mul", view.affine(steps, 1, 0.5), delta))
    elif view.get("is_closed"):
        limit = view.op("Add", limit, view.op("Sign", delta))
    return view.op("Range", start, limit, delta)


def _shapes(view: GeNodeView) -> Sequence[str]:
    return [view.cast(view.op("Shape", x), view.dtype_attribute("dtype")) for x in view.values]


def _all_shapes(view: GeNodeView) -> str:
    shapes = (view.op("Shape", x) for x in view.values)
    return view.cast(view.op("Concat", *shapes, axis=0), DType.INT32)


def _trans_data(view: GeNodeView) -> str:
    """Store the input as its descriptor says, convert as the attributes say, and read it back."""
    record, value = op_record(view.node), view.values[0]
    source, target = record.inputs[0], record.outputs[0]
    if not (storage.is_converted(source) or storage.is_converted(target)):
        return _between_origins(view, view["src_format"], view["dst_format"])
    dims = view.shape(value)
    if len({port.origin_format.name for port in (source, target)} - {ND}) > 1:
        raise Unsupported("it changes both the origin format and the storage format")
    before, after = (
        storage.layout_as(
            port, view[f"{end}_format"], len(dims), view[f"{end}_subformat"] or view["groups"] or 1
        )
        for port, end in ((source, "src"), (target, "dst"))
    )
    described = storage.layout_of(source, len(dims)), storage.layout_of(target, len(dims))
    if (before, after) == described and not view.runs_conversions:
        return value  # What the tensor means is unchanged.
    stored = storage.pack(view.builder, value, source)
    converted = storage.convert(view.builder, stored, dims, before, after)
    return storage.unpack(view.builder, converted, dims, target)


def _between_origins(view: GeNodeView, source: str, target: str) -> str:
    if not {source, target} <= {ND, *PLAIN}:
        raise Unsupported("its descriptors do not say what its blocked tensor holds")
    if ND in (source, target):
        return view.values[0]
    return view.transpose(view.values[0], [source.index(axis) for axis in target])


def _identity(view: GeNodeView) -> Sequence[str]:
    return view.values


def _flatten(view: GeNodeView) -> str:
    return view.op("Flatten", view.x, axis=view["axis"])


def _size(view: GeNodeView) -> str:
    return view.cast(view.op("Size", view.x), view.dtype_attribute("dtype"))


def _cast(view: GeNodeView) -> str:
    return view.cast(view.x, view.dtype_attribute("dst_type"))


_INT32 = int(DataType.from_onnx(DType.INT32))  # These prototypes declare a plain integer.

ROWS = (
    row(
        "Reshape",
        "x shape -> y",
        _reshape,
        _resize_reshape,
        LayoutFamily.RESHAPE,
        axis=0,
        num_axes=-1,
        allowzero=if_given(int),
    ),
    row("Flatten", "x -> y", _flatten, _resize_flatten, LayoutFamily.RESHAPE, axis=1),
    row(
        "FlattenV2",
        "x -> y",
        _flatten_range,
        _resize_flatten,
        LayoutFamily.RESHAPE,
        axis=1,
        end_axis=-1,
    ),
    row(
        "Squeeze",
        "x -> y",
        _squeeze,
        _resize_squeeze,
        LayoutFamily.RESHAPE,
        axis=(),
        axes=if_given(list[int]),
    ),
    row("SqueezeV2", "x -> y", _squeeze, _resize_squeeze, LayoutFamily.RESHAPE, axis=()),
    row("SqueezeV3", "x axes? -> y", _squeeze, _resize_squeeze, LayoutFamily.RESHAPE),
    row("Unsqueeze", "x -> y", _unsqueeze, LayoutFamily.RESHAPE, axes=()),
    row("UnsqueezeV2", "x -> y", _unsqueeze, LayoutFamily.RESHAPE, axis=()),
    row("UnsqueezeV3", "x axes -> y", _unsqueeze, LayoutFamily.RESHAPE),
    row("ExpandDims", "x axis -> y", _unsqueeze, LayoutFamily.RESHAPE),
    *row("Transpose", "x perm -> y", _transpose, LayoutFamily.TRANSPOSE).and_d_form(
        perm=required(list[int])
    ),
    row("Permute", "x -> y", _permute, LayoutFamily.TRANSPOSE, order=(0,)),
    *row("BroadcastTo", "x shape -> y", _expand, _holds_the_result("shape")).and_d_form(
        shape=required(list[int])
    ),
    *row("Expand", "x shape -> y", _expand, _holds_the_result("shape")).and_d_form(
        shape=required(list[int])
    ),
    *row("Tile", "x multiples -> y", _tile, LayoutFamily.RESIZING).and_d_form(
        multiples=required(list[int])
    ),
    *row("Fill", "dims value -> y", _fill, _holds_the_result("dims")).and_d_form(
        dims=required(list[int])
    ),
    row("Empty", "shape -> y", _empty, _holds_the_result("shape"), dtype=_INT32, init=False),
    row("ZerosLike", "x -> y", lambda view: _filled_like(view, ones=False)),
    row("OnesLike", "x -> y", lambda view: _filled_like(view, ones=True)),
    row("Range", "start limit delta -> y", _range, is_closed=if_given(bool)),
    row("Shape", "x -> y", _shapes, dtype=_INT32),
    row("ShapeN", "x* -> y*", _shapes, dtype=_INT32),
    row("GetShape", "x* -> y", _all_shapes),
    row("Size", "x -> y", _size, dtype=_INT32),
    row("Rank", "x -> y", lambda view: view.builder.constant(view.rank(view.x), DType.INT32)),
    row("Cast", "x -> y", _cast, LayoutFamily.SCALING, dst_type=required(int)),
    row(
        "TransData",
        "src -> dst",
        _trans_data,
        src_format=required(str),
        dst_format=required(str),
        src_subformat=0,
        dst_subformat=0,
        groups=1,
    ),
    row("Identity", "x -> y", _identity, LayoutFamily.SCALING),
    row("Snapshot", "x -> y", _identity, LayoutFamily.SCALING),
    row("StopGradient", "x -> y", _identity, LayoutFamily.SCALING),
    row("TensorMove", "x -> y", _identity),
    row("IdentityN", "x* -> y*", _identity),
    row("UpdateTensorDesc", "x -> y", _identity, shape=required(list[int])),
    row("NoOp", "->", _identity),
)
