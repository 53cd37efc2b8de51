"""Normalisations, and the operators that scale or shift each channel."""

import math
from collections.abc import Sequence

from gearsweep_workers.contract.errors import Unsupported
from gearsweep_workers.ge.records import op_record
from gearsweep_workers.ge_lowering.layout_family import LayoutFamily
from gearsweep_workers.ge_lowering.node_view import GeNodeView
from gearsweep_workers.ge_lowering.operator_row import (
    GeOperator,
    Meaning,
    NamedBy,
    Trait,
    if_given,
    required,
    row,
)
from gearsweep_workers.ge_lowering.storage import axis_names
from gearsweep_workers.ir.dtypes import DType
from gearsweep_workers.ops.signatures import promote


def _channel_axis(view: GeNodeView) -> int:
    """The operators that come from Caffe and PyTorch have no format, and mean axis 1."""
    rank = view.rank(view.x)
    return (view.data_format or "NC").index("C") if rank > 1 else 0


def _normalise_channels(view: GeNodeView, scale: str, offset: str, mean: str, variance: str) -> str:
    rank, axis = view.rank(view.x), _channel_axis(view)
    count = view.count(mean)
    scale = scale or view.builder.constant([1] * count, view.dtype(view.x))
    offset = offset or view.builder.constant([0] * count, view.dtype(view.x))
    dtype = promote(view.dtype(view.x), view.dtype(variance))  # It may be past float16's range.
    lists = [
        view.reshape(view.cast(each, dtype), [count]) for each in (scale, offset, mean, variance)
    ]
    image = view.transpose(view.x, [0, axis, *(at for at in range(1, rank) if at != axis)])
    result = view.op("BatchNormalization", image, *lists, epsilon=float(view["epsilon"]))
    return view.transpose(result, [0, *range(2, axis + 1), 1, *range(axis + 1, rank)])


def _batch_norm(view: GeNodeView) -> Sequence[str]:
    if view.get("is_training") or not view.input("mean"):
        raise Unsupported("it is in training mode")
    scale, offset, mean, variance = map(view.input, ("scale", "offset", "mean", "variance"))
    result = _normalise_channels(view, scale, offset, mean, variance)
    return result, mean, variance, mean, variance, view.builder.constant([0], DType.FLOAT)


def _torch_batch_norm(view: GeNodeView) -> Sequence[str]:
    if view["is_training"]:
        raise Unsupported("it is in training mode")
    _, scale, offset, mean, variance = view.values
    result = _normalise_channels(view, scale, offset, mean, variance)
    return result, mean, variance, mean, _inverse_root(view, variance)


def _caffe_batch_norm(view: GeNodeView) -> str:
    """Caffe stores sums, and in `momentum` the weight that they must be divided by."""
    if not view["use_global_stats"]:
        raise Unsupported("it is in training mode")
    weight = view.reshape(view.like("momentum", view.input("mean")), [1])
    zero = view.scalar(0, weight)
    factor = view.op("Where", view.op("Equal", weight, zero), zero, view.op("Reciprocal", weight))
    mean, variance = (view.op("Mul", view.input(name), factor) for name in ("mean", "variance"))
    return _normalise_channels(view, view.input("scale"), view.input("offset"), mean, variance)


def _moments(view: GeNodeView, value: str, axes: Sequence[int]) -> tuple[str, str]:
    mean = view.op("ReduceMean", value, axes=list(axes))
    centred = view.op("Sub", value, mean)
    return mean, view.op("ReduceMean", view.op("Mul", centred, centred), axes=list(axes))


def _inverse_root(view: GeNodeView, variance: str) -> str:
    epsilon = view.get("eps", view.get("epsilon"))
    return view.op("Reciprocal", view.op("Sqrt", view.affine(variance, 1, epsilon)))


def _normalise_from(view: GeNodeView, axis: int) -> tuple[str, str, str]:
    """Return a layer norm, its mean and its variance. The last two are dropped if unread."""
    x, gamma, beta = view.x, view.like("gamma", view.x), view.like("beta", view.x)
    axis %= view.rank(x)
    dims, epsilon = view.dims(x, slice(axis, None)), float(view["epsilon"])
    if gamma and all(view.shape(each) == dims for each in (gamma, beta) if each):
        result = view.op("LayerNormalization", x, gamma, beta, axis=axis, epsilon=epsilon)
    else:
        ones = view.op("Expand", view.scalar(1, x), shape=list(dims))
        result = view.op("LayerNormalization", x, ones, axis=axis, epsilon=epsilon)
        result = view.op("Mul", result, gamma) if gamma else result
        result = view.op("Add", result, beta) if beta else result
    return result, *_moments(view, x, range(axis, view.rank(x)))


def _layer_norm(view: GeNodeView) -> Sequence[str]:
    return _normalise_from(view, view["begin_norm_axis"])


def _layer_norm_with_rstd(view: GeNodeView) -> Sequence[str]:
    if shape := view.input("normalized_shape"):
        result, mean, variance = _normalise_from(view, -view.count(shape))
    else:
        result, mean, variance = _layer_norm(view)
    return result, mean, _inverse_root(view, variance)


def _rms_norm(view: GeNodeView, value: str) -> Sequence[str]:
    x = value if view.dtype(value) == DType.DOUBLE else view.cast(value, DType.FLOAT)
    axes = list(range(-view.rank(view.input("gamma")), 0))
    rstd = _inverse_root(view, view.op("ReduceMean", view.op("Mul", x, x), axes=axes))
    scaled = view.cast(view.op("Mul", x, rstd), view.dtype(value))
    return view.op("Mul", scaled, view.like("gamma", value)), rstd


def _add_rms_norm(view: GeNodeView) -> Sequence[str]:
    total = view.op("Add", view.input("x1"), view.input("x2"))
    return *_rms_norm(view, total), total


def _group_norm(view: GeNodeView) -> Sequence[str]:
    """Exporters leave `data_format` at NHWC, and still give it channels first."""
    if (axes := axis_names(op_record(view.node).inputs[0])) and not axes.startswith("NC"):
        raise Unsupported(f"its data is in {axes}")
    dims, count = view.dims(view.x, slice(1, None)), view["num_groups"]
    groups = view.op("Reshape", view.x, shape=[0, count, math.prod(dims) // count])
    mean, variance = _moments(view, groups, [2])
    rstd = _inverse_root(view, variance)
    result = view.op(
        "Reshape", view.op("Mul", view.op("Sub", groups, mean), rstd), shape=[0, *dims]
    )
    gamma, beta = (view.along(view.like(name, result), 1, result) for name in ("gamma", "beta"))
    spread = rstd if view.node.op == "GroupNormV2" else variance
    statistics = (view.op("Squeeze", each, axes=[2]) for each in (mean, spread))
    return view.op("Add", view.op("Mul", result, gamma), beta), *statistics


def _instance_norm(view: GeNodeView) -> Sequence[str]:
    image = view.to_onnx_image(view.x)
    lists = (view.reshape(view.like(name, image), [-1]) for name in ("gamma", "beta"))
    result = view.op("InstanceNormalization", image, *lists, epsilon=float(view["epsilon"]))
    return view.from_onnx_image(result), *_moments(view, view.x, view.spatial_axes)


def _lrn(view: GeNodeView) -> str:
    if view["norm_region"] != "ACROSS_CHANNELS":
        raise Unsupported(f"its norm_region is {view['norm_region']}")
    size = 2 * view["depth_radius"] + 1
    settings = {"alpha": view["alpha"] * size, "beta": view["beta"], "bias": view["bias"]}
    return view.from_onnx_image(view.op("LRN", view.to_onnx_image(view.x), size=size, **settings))


def _l2_normalize(view: GeNodeView) -> str:
    squares = view.op("ReduceSumSquare", view.x, axes=view.ints("axis"))
    floored = view.op("Max", squares, view.scalar(view["eps"], squares))
    return view.op("Div", view.x, view.op("Sqrt", floored))


def _from_axis(view: GeNodeView, name: str) -> str:
    """Line a Caffe parameter up with the data's axes from `axis` on, unless GE has already."""
    parameter, rank = view.like(name, view.x), view.rank(view.x)
    if view.rank(parameter) == rank:
        return parameter
    spare = rank - view["axis"] % rank - view.rank(parameter)
    return view.reshape(parameter, [*view.dims(parameter), *[1] * spare])


def _scale(view: GeNodeView) -> str:
    scaled = view.op("Mul", view.x, _from_axis(view, "scale"))
    return view.op("Add", scaled, _from_axis(view, "bias")) if view.input("bias") else scaled


def _bias_add(view: GeNodeView) -> str:
    return view.op(
        "Add", view.x, view.along(view.like("bias", view.x), _channel_axis(view), view.x)
    )


def _prelu(view: GeNodeView) -> str:
    slope = view.like("weight", view.x)
    if view.rank(slope) == 1:
        slope = view.along(slope, _channel_axis(view), view.x)
    return view.op("PRelu", view.x, slope)


def _image(name: str, ports: str, meaning: Meaning, *traits: Trait, **attrs: object) -> GeOperator:
    return row(name, ports, meaning, NamedBy.DESCRIPTOR, *traits, **attrs)


_BATCH_NORM = (
    "x scale offset mean? variance? -> y batch_mean batch_variance reserve_space_1 reserve_space_2"
)
# Huawei's prototypes differ on the default of `data_format`, so none is filled in.
_GROUPS = {"num_groups": required(int), "data_format": if_given(str)}
_NORM_AXES = {"begin_norm_axis": 0, "begin_params_axis": 0}

ROWS = (
    _image(
        "BatchNorm",
        f"{_BATCH_NORM} reserve_space_3",
        _batch_norm,
        epsilon=1e-4,
        data_format="NHWC",
        is_training=True,
        exponential_avg_factor=1.0,
    ),
    _image(
        "BatchNorm3D", _BATCH_NORM, _batch_norm, epsilon=1e-4, data_format="NCDHW", is_training=True
    ),
    _image(
        "BatchNormV3",
        "x weight bias running_mean running_var -> y running_mean running_var save_mean save_rstd",
        _torch_batch_norm,
        epsilon=1e-5,
        momentum=0.1,
        is_training=True,
    ),
    _image("BNInfer", "x scale offset mean variance -> y", _batch_norm, epsilon=required(float)),
    _image(
        "BNInference",
        "x mean variance momentum scale? offset? -> y",
        _caffe_batch_norm,
        epsilon=1e-5,
        use_global_stats=True,
        mode=1,
    ),
    row("LayerNorm", "x gamma beta -> y mean variance", _layer_norm, **_NORM_AXES, epsilon=1e-7),
    row(
        "LayerNormV3",
        "x gamma beta -> y mean rstd",
        _layer_norm_with_rstd,
        **_NORM_AXES,
        epsilon=1e-5,
    ),
    row(
        "LayerNormV4",
        "x normalized_shape gamma? beta? -> y mean rstd",
        _layer_norm_with_rstd,
        epsilon=1e-5,
    ),
    row("RmsNorm", "x gamma -> y rstd", lambda view: _rms_norm(view, view.x), epsilon=1e-6),
    row("AddRmsNorm", "x1 x2 gamma -> y rstd x", _add_rms_norm, epsilon=1e-6),
    row(
        "GroupNorm",
        "x gamma beta -> y mean variance",
        _group_norm,
        **_GROUPS,
        eps=1e-4,
        is_training=True,
    ),
    row(
        "GroupNormV2",
        "x gamma beta -> y mean rstd",
        _group_norm,
        **_GROUPS,
        eps=1e-5,
        is_training=True,
    ),
    _image(
        "InstanceNorm",
        "x gamma beta -> y mean variance",
        _instance_norm,
        data_format="NDHWC",
        epsilon=1e-6,
    ),
    _image(
        "LRN",
        "x -> y",
        _lrn,
        depth_radius=5,
        bias=1.0,
        alpha=1.0,
        beta=0.5,
        norm_region="ACROSS_CHANNELS",
    ),
    row("L2Normalize", "x -> y", _l2_normalize, axis=(), eps=1e-4),
    row(
        "Scale",
        "x scale bias? -> y",
        _scale,
        LayoutFamily.PER_CHANNEL,
        axis=1,
        num_axes=1,
        scale_from_blob=True,
    ),
    row(
        "Bias",
        "x bias -> y",
        lambda view: view.op("Add", view.x, _from_axis(view, "bias")),
        LayoutFamily.PER_CHANNEL,
        axis=1,
        num_axes=1,
        bias_from_blob=True,
    ),
    row(
        "BiasAdd",
        "x bias -> y",
        _bias_add,
        NamedBy.ATTRIBUTE,
        LayoutFamily.PER_CHANNEL,
        data_format="NHWC",
    ),
    _image("PRelu", "x weight -> y", _prelu, LayoutFamily.PER_CHANNEL),
)
