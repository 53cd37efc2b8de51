"""For each operator, inputs and the outputs that NumPy gives. Data has a batch of 2."""

from typing import NamedTuple

import numpy as np

from gearsweep_workers.ge_lowering.table import OPERATORS
from support import ge_references as ref
from support.ge_nets import Net, int8s, ints, normal
from support.ge_references import first, hwcn, last


class Fed(NamedTuple):
    """An input of the graph. Any other array is a constant."""

    array: np.ndarray
    layout: str = "ND"


class Weight(NamedTuple):
    array: np.ndarray
    layout: str


class Case(NamedTuple):
    op: str
    inputs: tuple
    attrs: dict
    expected: list

    @property
    def feeds(self):
        return {f"x{at}": each.array for at, each in enumerate(self.inputs) if type(each) is Fed}

    def net(self):
        net, edges = Net(), []
        for at, each in enumerate(self.inputs):
            if type(each) is Fed:
                each = net.data(f"x{at}", each.array.shape, each.layout, each.array.dtype)
            edges.append(net.const(*each) if type(each) is Weight else each)
        count = len(self.expected)
        results = net(self.op, *edges, outputs=count, **self.attrs)
        return net.returns(*([results] if count == 1 else results))


CASES = []


def case(ops, expected, *inputs, **attrs):
    """Add a case for each named operator. An input that one takes as an attribute is moved."""
    names = ops.split()
    formals = [formal.name for formal in OPERATORS[names[0]].signature.inputs]
    extra = max(len(inputs) - len(formals), 0)
    ports = OPERATORS[names[0]].ports.split()
    roles = [name for name in formals for _ in range(1 + extra * (f"{name}*" in ports))]
    for name in names:
        required = OPERATORS[name].signature.required_attrs
        pairs = list(zip(roles, inputs, strict=False))
        moved = {role: each.tolist() for role, each in pairs if role in required}
        kept = tuple(each for role, each in pairs if role not in moved)
        outputs = expected if isinstance(expected, list) else [expected]
        CASES.append(Case(name, kept, attrs | moved, list(map(np.asarray, outputs))))


def positive(*shape):
    return np.abs(normal(*shape)) + np.float32(0.5)


def f32(value):
    return np.array(value, np.float32)


I32 = np.int32
X, Y, P = normal(2, 3, 4), normal(3, 1), positive(2, 3, 4)
IMAGE, VOLUME = normal(2, 4, 7, 6), normal(2, 4, 3, 5, 4)
NCHW, NHWC = Fed(IMAGE, "NCHW"), Fed(last(IMAGE), "NHWC")
NCDHW, NDHWC = Fed(VOLUME, "NCDHW"), Fed(last(VOLUME), "NDHWC")


def convolutions():
    w, grouped, bias = normal(6, 4, 3, 2), normal(6, 2, 3, 2), normal(6)
    pads, none, ones = [1, 2, 0, 1], [0] * 4, [1] * 4
    y = ref.conv(IMAGE, w, bias, [2, 1], pads, [1, 2])
    window = {"strides": [1, 1, 2, 1], "pads": pads, "dilations": [1, 1, 1, 2]}
    case("Conv2D", y, NCHW, Weight(w, "NCHW"), bias, **window, data_format="NHWC")
    window = {"strides": [1, 2, 1, 1], "pads": pads, "dilations": [1, 1, 2, 1]}
    case("Conv2D", last(y), NHWC, Weight(hwcn(w), "HWCN"), bias, **window)
    case("Conv2D", last(y), NHWC, Weight(last(w), "NHWC"), bias, **window)
    case("Conv2D", last(y), Fed(last(IMAGE)), hwcn(w), bias, **window)
    y = ref.conv(IMAGE, grouped, groups=2)
    case("Conv2D", y, NCHW, grouped, strides=ones, pads=none, groups=2)
    case("Conv2D", last(y), NHWC, hwcn(grouped), strides=ones, pads=none)
    y = ref.conv(IMAGE, w, 0, [2, 1], [1, 1, 0, 1])
    case("Conv2D", y, NCHW, w, strides=[1, 1, 2, 1], pads=[-1] * 4)
    case("Conv2D", y, NCHW, w, strides=[1, 1, 2, 1], pads=none, padding="SAME")
    y = ref.conv(IMAGE, w, 0, [2, 1], [1, 1, 1, 0])
    case("Conv2D", y, NCHW, w, strides=[1, 1, 2, 1], pads=none, auto_pad="SAME_LOWER")

    w = normal(3, 3, 4, 2)
    flat = w.transpose(2, 3, 0, 1).reshape(8, 1, 3, 3)
    y, window = ref.conv(IMAGE, flat, pads=ones, groups=4), {"strides": ones, "pads": ones}
    case("DepthwiseConv2D", last(y), NHWC, Weight(w, "HWCN"), **window)
    case("DepthwiseConv2D", y, NCHW, Weight(flat, "NCHW"), **window)
    case("DepthwiseConv2D", y, NCHW, Weight(w.transpose(3, 2, 0, 1), "NCHW"), **window)

    w, pads = normal(6, 4, 2, 3, 2), [1, 0, 1, 1, 0, 1]
    y = ref.conv(VOLUME, w, bias, [1, 2, 1], pads)
    case("Conv3D", y, NCDHW, w, bias, strides=[1, 1, 1, 2, 1], pads=pads)
    case(
        "Conv3D", last(y), NDHWC, Weight(hwcn(w), "DHWCN"), bias, strides=[1, 1, 2, 1, 1], pads=pads
    )

    w, both = normal(4, 6, 3, 3), "Conv2DTranspose Conv2DTransposeD"
    y = ref.conv_transposed(IMAGE, w, [2, 2], [1, 1], [14, 12], bias)
    window = {"strides": [1, 1, 2, 2], "pads": ones}
    case(both, y, ints(2, 6, 14, 12), NCHW, w, bias, **window)
    case(both, y, ints(0, 0, 0, 0), NCHW, w, bias, **window, output_padding=[0, 0, 1, 1])
    case("Deconvolution", y[..., :13, :11], NCHW, w, bias, strides=[2, 2], pads=ones)
    y = last(ref.conv_transposed(IMAGE, w, [2, 2], [0, 1], [14, 11]))
    window = {"strides": [1, 2, 2, 1], "pads": none, "padding": "SAME"}
    both = "Conv2DBackpropInput Conv2DBackpropInputD"
    case(both, y, ints(*y.shape), Weight(hwcn(w), "HWCN"), NHWC, **window)
    w = normal(4, 3, 2, 2, 2)
    y = ref.conv_transposed(VOLUME, w, [2, 1, 2], [0, 0, 0], [6, 6, 8])
    window = {"strides": [1, 1, 2, 1, 2], "pads": [0] * 6}
    case("Conv3DTranspose Conv3DTransposeD", y, ints(*y.shape), NCDHW, w, **window)
    case("Conv3DBackpropInput Conv3DBackpropInputD", y, ints(*y.shape), w, NCDHW, **window)


def pools():
    size, steps, same = [1, 3, 3, 1], [1, 2, 2, 1], [1, 1, 0, 1]
    y = last(ref.pool(np.nanmax, IMAGE, [3, 3], [2, 2], same))
    case("MaxPool", y, NHWC, ksize=size, strides=steps, padding="SAME")
    case("MaxPoolV2 MaxPoolExt2", y, NHWC, ints(*size), ints(*steps), padding="SAME")
    y = last(ref.pool(np.nanmean, IMAGE, [3, 3], [2, 2], same))
    case("AvgPool", y, NHWC, ksize=size, strides=steps, padding="SAME")
    window = {"ksize": [1, 1, 3, 3], "strides": [1, 1, 2, 2]}
    y = ref.pool(np.nanmean, IMAGE, [3, 3], [2, 2], [0] * 4)
    case("AvgPool", y, NCHW, **window, padding="VALID", data_format="NCHW")

    pads, args = [1] * 4, (IMAGE, [3, 3], [2, 2], [1] * 4)
    case("MaxPoolV3", ref.pool(np.nanmax, *args), NCHW, **window, pads=pads)
    y = ref.pool(np.nanmax, *args, overhang=1)
    case("MaxPoolV3", y, NCHW, **window, pads=pads, ceil_mode=True)
    case("Pooling", y, NCHW, window=[3, 3], stride=[2, 2], pad=pads)
    case("AvgPoolV2", ref.pool(np.nanmean, *args), NCHW, **window, pads=pads)
    y = ref.pool(np.nanmean, *args, fill=0)
    case("AvgPoolV2", y, NCHW, **window, pads=pads, exclusive=False)
    case("Pooling", y, NCHW, mode=1, window=[3, 3], stride=[2, 2], pad=pads, ceil_mode=1)
    y = ref.pool(np.nansum, *args) / 4
    case("AvgPoolV2", y, NCHW, **window, pads=pads, divisor_override=4)
    y = ref.pool(np.nanmean, *args, fill=0, overhang=1)
    case("Pooling", y, NCHW, mode=1, window=[3, 3], stride=[2, 2], pad=pads)

    mean = IMAGE.mean((2, 3), keepdims=True)
    case("GlobalAveragePool", mean, NCHW)
    case("Pooling", mean, NCHW, mode=1, global_pooling=True)
    torch_window = {"ksize": [1, 3, 2, 1], "strides": [1, 2, 1, 1], "pads": [1, 1, 0, 1]}
    torch_pooled = ref.pool(np.nanmax, IMAGE, [3, 2], [2, 1], [1, 1, 0, 0])
    case("MaxPoolWithArgmaxV1", torch_pooled, NCHW, **torch_window)
    case("MaxPoolV3", IMAGE.max((2, 3), keepdims=True), NCHW, **window, global_pooling=True)
    case("AdaptiveAvgPool2d", last(mean), NHWC, output_size=[1, 1])
    case(
        "AdaptiveAvgPool2d", IMAGE.reshape(2, 4, 1, 7, 2, 3).mean((3, 5)), NCHW, output_size=[1, 2]
    )

    y = last(ref.pool(np.nanmax, VOLUME, [2, 2, 2], [1, 2, 2], [0, 1, 0, 1, 0, 0]))
    case("MaxPool3D", y, NDHWC, ksize=[1, 2, 2, 2, 1], strides=[1, 1, 2, 2, 1], padding="SAME")
    y = ref.pool(np.nanmean, VOLUME, [2, 2, 2], [2, 2, 2], [1, 1, 0, 0, 1, 1], fill=0)
    window = {"ksize": [2], "strides": [2, 2, 2], "pads": [1, 1, 0, 0, 1, 1]}
    case("AvgPool3D", y, NCDHW, **window, data_format="NCDHW")


def norms():
    scale, offset, mean, variance = normal(4), normal(4), normal(4), positive(4)
    lists = scale, offset, mean, variance

    def batch_norm(x):
        return (x - mean) / np.sqrt(variance + np.float32(0.01)) * scale + offset

    y, inference = batch_norm(last(IMAGE)), {"epsilon": 0.01, "is_training": False}
    case("BatchNorm", [y, mean, variance], NHWC, *lists, **inference)
    case("BatchNormV3", first(y), NCHW, *lists, **inference)
    case("BatchNorm", first(y), NCHW, *lists, **inference)
    case("BatchNorm3D", first(batch_norm(last(VOLUME))), NCDHW, *lists, **inference)
    case("BNInfer", first(y), Fed(IMAGE), *lists, epsilon=0.01)
    sums = mean * 4, variance * 4, f32([4])
    case("BNInference", first(y), NCHW, *sums, scale, offset, epsilon=0.01)
    case("BNInference", first((y - offset) / scale), NCHW, *sums, epsilon=0.01)

    y, centre = ref.normalised(X, -1, 0.01) * scale + offset, X.mean(-1, keepdims=True)
    spread = X.var(-1, keepdims=True)
    axes = {"begin_norm_axis": -1, "begin_params_axis": -1, "epsilon": 0.01}
    case("LayerNorm", [y, centre, spread], Fed(X), scale, offset, **axes)
    case("LayerNormV3", [y, centre, (spread + 0.01) ** -0.5], Fed(X), scale, offset, **axes)
    case("LayerNormV4", y, Fed(X), ints(4), scale, offset, epsilon=0.01)
    case("LayerNormV4", ref.normalised(X, (1, 2), 0.01), Fed(X), ints(3, 4), epsilon=0.01)
    y = ref.normalised(X, (1, 2), 0.01) * scale + offset
    case("LayerNorm", y, Fed(X), scale, offset, **axes | {"begin_norm_axis": 1})
    rstd = ((X * X).mean(-1, keepdims=True) + 0.01) ** -0.5
    case("RmsNorm", [X * rstd * scale, rstd], Fed(X), scale, epsilon=0.01)
    case("AddRmsNorm", [X * rstd * scale, rstd, X], Fed(X - P), Fed(P), scale, epsilon=0.01)
    groups, gamma, beta = IMAGE.reshape(2, 2, -1), normal(4), normal(4)
    grouped = first(last(ref.normalised(groups, 2, 0.01).reshape(IMAGE.shape)) * gamma + beta)
    for name, spread in (
        ("GroupNorm", groups.var(2)),
        ("GroupNormV2", (groups.var(2) + 0.01) ** -0.5),
    ):
        case(name, [grouped, groups.mean(2), spread], NCHW, gamma, beta, num_groups=2, eps=0.01)
    y = ref.normalised(last(IMAGE), (1, 2), 0.01) * scale + offset
    case("InstanceNorm", y, NHWC, scale, offset, epsilon=0.01)
    squares = np.pad(last(IMAGE) ** 2, [(0, 0)] * 3 + [(1, 1)])
    y = last(IMAGE) / (2 + 0.1 * sum(squares[..., at : at + 4] for at in range(3))) ** 0.75
    case("LRN", y, NHWC, depth_radius=1, bias=2.0, alpha=0.1, beta=0.75)
    case("L2Normalize", X / np.linalg.norm(X, axis=1, keepdims=True), Fed(X), axis=[1])

    case("Scale", first(last(IMAGE) * scale + offset), NCHW, scale, offset)
    case("Scale", first(last(IMAGE) * scale), NCHW, scale.reshape(1, 4, 1, 1))
    case("Bias", X + offset, Fed(X), offset, axis=2)
    case("BiasAdd", X + offset, Fed(X), offset)
    case("BiasAdd", first(last(IMAGE) + offset), NCHW, offset, data_format="NCHW")
    y = np.where(last(IMAGE) > 0, last(IMAGE), last(IMAGE) * scale)
    case("PRelu", y, NHWC, scale)
    case("PRelu", first(y), NCHW, scale)


def products():
    a, b, bias = normal(2, 5), normal(5, 3), normal(3)
    case("MatMul MatMulV2 MatMulV3", a @ b + bias, Fed(a), b, bias)
    case("MatMul MatMulV2", a @ b, Fed(a), b.T, transpose_x2=True)
    case("MatMul", b.T @ a.T, b, Fed(a), transpose_x1=True, transpose_x2=True)
    case("GEMM", 2 * a @ b + 3 * bias, Fed(a), b.T, bias, f32([2]), f32([3]), transpose_b=True)
    other = normal(2, 5, 4)
    y = X @ other.swapaxes(1, 2)
    case("BatchMatMul BatchMatMulV2", y, Fed(X), Fed(other), adj_x2=True)
    case("BatchMatMulV2", X.swapaxes(1, 2) @ b.T + b[:, 0], Fed(X), b.T, b[:, 0], adj_x1=True)
    case("Einsum", y, Fed(X), Fed(other), equation="bik,bjk->bij", N=2)
    w = normal(3, 4, 7, 6, scale=0.1)
    y = IMAGE.reshape(2, -1) @ w.reshape(3, -1).T
    case("FullyConnection", y + bias, NCHW, w, bias, num_output=3)
    case("FullyConnection", y, NCHW, w.reshape(3, -1).T, num_output=3, transpose=True)
    case("FullyConnection", X @ other[0].T, Fed(X), other[0], num_output=5, axis=2)


def elementwise():
    x, softplus = X * 4, np.log1p(np.exp(X * 4))
    for ops, y in {
        "Relu": np.maximum(x, 0),
        "Relu6 Relu6D": np.clip(x, 0, 6),
        "Sigmoid": ref.sigmoid(x),
        "Tanh": np.tanh(x),
        "Softplus": softplus,
        "Softsign": x / (1 + abs(x)),
        "Mish": x * np.tanh(softplus),
        "HardSwish": x * np.clip(x + 3, 0, 6) / 6,
        "HardSigmoid": np.clip(x + 3, 0, 6) / 6,
        "Selu": 1.0507010 * np.where(x > 0, x, 1.6732632 * np.expm1(x)),
        "Elu": np.where(x > 0, x, np.expm1(x)),
        "Gelu": ref.gelu(x),
        "GeluV2": x * (1 + ref.erf(x / 2**0.5)) / 2,
        "FastGelu": x * np.exp(0.851 * (x - abs(x))) / (1 + np.exp(-1.702 * abs(x))),
        "Swish": x * ref.sigmoid(x),
        "Abs": abs(x),
        "Neg": -x,
        "Sign": np.sign(x),
        "Ceil": np.ceil(x),
        "Floor": np.floor(x),
        "Round Rint": np.rint(x),
        "Square": x * x,
        "Erf": ref.erf(x),
        "Identity Snapshot StopGradient TensorMove": x,
        "ZerosLike": np.zeros_like(x),
        "OnesLike": np.ones_like(x),
    }.items():
        case(ops, y, Fed(x))
    x = P / 8
    for op in "Sin Cos Tan Sinh Cosh Exp Expm1 Log Log1p Sqrt Reciprocal".split():  # noqa: SIM905
        case(op, getattr(np, op.lower())(x), Fed(x))
    for op, function in {"Asin": np.arcsin, "Acos": np.arccos, "Atan": np.arctan}.items():
        case(op, function(x), Fed(x))
    case("Inv", 1 / P, Fed(P))
    case("Rsqrt", P**-0.5, Fed(P))
    case("Relu6D", np.clip(X, 0, 0.6), Fed(X), scale=0.1)
    case("LeakyRelu", np.maximum(X, 0), Fed(X))
    case("LeakyRelu", np.maximum(X, X / 4), Fed(X), negative_slope=0.25)
    y = 3 * np.where(X > 0, X, 2 * np.expm1(X / 2))
    case("Elu", y, Fed(X), alpha=2.0, scale=3.0, input_scale=0.5)
    case("GeluV2", ref.gelu(X), Fed(X), approximate="tanh")
    case("Swish", X * ref.sigmoid(2 * X), Fed(X), scale=2.0)
    case("Round", X.round(1), Fed(X), decimals=1)
    case("Exp", 2 ** (3 * X + 1), Fed(X), base=2.0, scale=3.0, shift=1.0)
    case("Log", np.log2(3 * P + 1), Fed(P), base=2.0, scale=3.0, shift=1.0)
    case("Power", (3 * P + 1) ** 0.5, Fed(P), power=0.5, scale=3.0, shift=1.0)
    case("Adds", X + 2, Fed(X), value=2.0)
    case("Muls", X * 2, Fed(X), value=2.0)

    whole, divisors = (X * 9).astype(I32), ints(3, -2, 5, -4)
    for ops, function in {
        "Add AddV2": np.add,
        "Sub": np.subtract,
        "Mul": np.multiply,
        "Maximum": np.maximum,
        "Minimum": np.minimum,
        "Mod": np.fmod,
        "FloorMod": np.mod,
        "FloorDiv": np.floor_divide,
        "SquaredDifference": lambda a, b: (a - b) ** 2,
        "Equal": np.equal,
        "NotEqual": np.not_equal,
        "Greater": np.greater,
        "GreaterEqual": np.greater_equal,
        "Less": np.less,
        "LessEqual": np.less_equal,
    }.items():
        case(ops, function(X, Y), Fed(X), Y)
        case(ops, function(whole, divisors), Fed(whole), divisors)
    case("Div RealDiv", X / Y, Fed(X), Y)
    case("Mul", X * f32(divisors), Fed(X), divisors)
    case("Pow", P**Y, Fed(P), Y)
    case("DivNoNan", X * f32([0, 0.5, 0, 1]), Fed(X), f32([0, 2, 0, 1]))
    case("Axpy", X + 3 * Y, Fed(X), Y, alpha=3.0)
    case("AddN Eltwise", X + P + X, Fed(X), Fed(P), Fed(X), N=3)
    case("Eltwise", X - P / 2, Fed(X), Fed(P), N=2, coeff=[1.0, -0.5])
    case("Eltwise", X * P, Fed(X), Fed(P), N=2, mode=0)
    case("Eltwise", np.maximum(X, P), Fed(X), Fed(P), N=2, mode=2)
    case("ClipByValue ClipByValueV2", X.clip(-0.5, 1), Fed(X), f32(-0.5), f32([1]))
    case("AxpyV2", X + 3 * P, Fed(X), Fed(P), f32(3))
    case("GLU", X[..., :2] * ref.sigmoid(X[..., 2:]), Fed(X))
    case("SwiGlu", X[..., :2] * ref.sigmoid(X[..., :2]) * X[..., 2:], Fed(X))
    case("LogSigmoid", np.log(ref.sigmoid(X)), Fed(X))
    case("ReluV2", X.clip(0), Fed(X))

    yes, also = X > 0, P > 1
    case("LogicalAnd", yes & also, Fed(yes), Fed(also))
    case("LogicalOr", yes | also, Fed(yes), Fed(also))
    case("LogicalNot", ~yes, Fed(yes))
    case("IsNan", yes, Fed(np.where(yes, f32(np.nan), X)))
    case("Select SelectV2", np.where(yes, X, P), Fed(yes), Fed(X), Fed(P))
    case("Select", np.stack([X[0], P[1]]), Fed(np.array([True, False])), Fed(X), Fed(P))
    case("SelectV2", np.where(yes, also, True), Fed(yes), Fed(also), np.array(True))
    case("MaskedFill", np.where(yes, f32(-9), X), Fed(X), Fed(yes), f32(-9))


def reductions():
    for name in ("Sum", "Prod", "Max", "Min", "Mean", "All", "Any"):
        x, function = X > 0 if name in ("All", "Any") else X, getattr(np, name.lower())
        both = f"Reduce{name} Reduce{name}D"
        case(both, function(x, (1, 2)), Fed(x), ints(1, -1))
        case(both, function(x, 1, keepdims=True), Fed(x), ints(1), keep_dims=True)
    case("ReduceSum ReduceMean", X, Fed(X), ints())
    case("ReduceSumD", X.sum(), Fed(X), axes=[])
    case("ArgMaxV2 ArgMaxD", X.argmax(1), Fed(X), I32(1))
    case("ArgMin ArgMinD", X.argmin(-1).astype(I32), Fed(X), I32(-1), dtype=3)
    case("ArgMaxWithValue", [X.argmax(1).astype(I32), X.max(1)], Fed(X), dimension=1)
    case("ArgMinWithValue", [X.argmin(2).astype(I32), X.min(2)], Fed(X), dimension=2)
    case("Cumsum CumsumD", X.cumsum(1), Fed(X), I32(1))
    y = X[:, ::-1].cumsum(1)[:, ::-1] - X
    case("Cumsum", y, Fed(X), I32(1), exclusive=True, reverse=True)
    order = np.argsort(-X)[..., :2]
    case("TopK TopKV2", [np.take_along_axis(X, order, -1), order.astype(I32)], Fed(X), I32(2))
    case("TopKV2", [np.take_along_axis(X, order, -1), order], Fed(X), I32(2), indices_dtype=9)
    case("ArgMaxWithValue", [X.argmax(1), X.max(1)], Fed(X), dimension=1, indice_dtype=9)
    case("ArgMinWithValue", [X.argmin(2), X.min(2)], Fed(X), dimension=2, indice_dtype=9)
    case("SoftmaxV2", ref.softmax(X), Fed(X))
    case("SoftmaxV2", ref.softmax(IMAGE, 1), NCHW, axes=[1])
    case("SoftmaxV2", ref.softmax(X, (1, 2)), Fed(X), axes=[1, 2])
    case("LogSoftmaxV2", np.log(ref.softmax(X, 1)), Fed(X), axes=[1])


def shapes():
    column = X.reshape(2, 1, 12, 1)
    case("Reshape", X.reshape(2, 6, 2), Fed(X), ints(2, -1, 2))
    case("Reshape", X.reshape(2, 12), Fed(X), ints(0, 12))
    case("Reshape", X.reshape(2, 3, 2, 2), Fed(X), ints(2, 2), axis=2, num_axes=1)
    case("Flatten FlattenV2", X.reshape(2, 12), Fed(X))
    case("Flatten", X.reshape(6, 4), Fed(X), axis=2)
    case("FlattenV2", IMAGE.reshape(2, 28, 6), Fed(IMAGE), end_axis=2)
    case("Squeeze SqueezeV2 SqueezeV3", X.reshape(2, 12), Fed(column))
    case("Squeeze SqueezeV2", column[..., 0], Fed(column), axis=[-1])
    case("SqueezeV3", column[:, 0], Fed(column), ints(1))
    case("Unsqueeze", column, Fed(X.reshape(2, 12)), axes=[1, 3])
    case("UnsqueezeV2", column, Fed(X.reshape(2, 12)), axis=[1, 3])
    case("UnsqueezeV3", column, Fed(X.reshape(2, 12)), ints(1, -1))
    case("ExpandDims", X[..., None], Fed(X), I32(-1))
    case("Transpose TransposeD", X.transpose(2, 0, 1), Fed(X), ints(2, 0, 1))
    case("Permute", IMAGE.transpose(0, 2, 1, 3), Fed(IMAGE), order=[0, 2])
    y = np.broadcast_to(column, (2, 3, 12, 2))
    case("BroadcastTo BroadcastToD Expand ExpandD", y, Fed(column), ints(2, 3, 12, 2))
    case("Expand", y, Fed(column), ints(3, -1, 2))
    case("Tile TileD", np.tile(X, (1, 2, 3)), Fed(X), ints(1, 2, 3))
    case("Tile", np.tile(X, 2), Fed(X), ints(2))
    case("Fill FillD", np.full((2, 3), f32(1.5)), ints(2, 3), Fed(f32(1.5)))
    case("Range", np.arange(1, 8, 3, I32), I32(1), I32(8), I32(3))
    case("Range", ints(1, 4, 7), I32(1), I32(7), I32(3), is_closed=True)
    case("Range", ints(7, 4), I32(7), I32(2), I32(-3), is_closed=True)
    case("Range", ints(1, 4), I32(1), I32(7), I32(3), is_closed=False)
    case("Range", f32([0, 0.5, 1]), f32(0), f32(1), f32(0.5), is_closed=True)
    case("Range", f32([1, 0.5, 0]), f32(1), f32(-0.2), f32(-0.5), is_closed=True)
    case("Shape GetShape", ints(2, 3, 4), Fed(X))
    case("Shape", np.array([2, 3, 4]), Fed(X), dtype=9)
    case("ShapeN", [ints(2, 3, 4), ints(3, 1)], Fed(X), Y)
    case("Size", I32(24), Fed(X))
    case("Rank", I32(3), Fed(X))
    case("Cast", (X * 9).astype(I32), Fed(X * 9), dst_type=3)
    case("Cast", X.astype(np.float16), Fed(X), dst_type=1)
    case("TransData", last(IMAGE), NCHW, src_format="NCHW", dst_format="NHWC")
    case("IdentityN", [X, P], Fed(X), Fed(P))
    case("UpdateTensorDesc", X, Fed(X), shape=[2, 3, 4])
    case("MapIndex", I32(1), ints(4, 8), ints(8, 4, 4, 8, 1, 1))
    info = {"shape_info": [2, -1, 3, 3, 5, -1, -1], "N": 2}
    case("GetDynamicDims", ints(2, 6, 7), Fed(ints(2, 3)), Fed(ints(5, 6, 7)), **info)


def indexing():
    case("Concat ConcatD", np.concatenate([X, P], 1), I32(1), Fed(X), Fed(P), N=2)
    case("ConcatV2 ConcatV2D", np.concatenate([X, P], -1), Fed(X), Fed(P), I32(-1), N=2)
    case("Pack", np.stack([X, P], -1), Fed(X), Fed(P), axis=-1, N=2)
    case("Unpack", list(X.swapaxes(0, 1)), Fed(X), num=3, axis=1)
    case("Split SplitD", np.split(X, 2, 2), I32(2), Fed(X), num_split=2)
    case("SplitV SplitVD", np.split(X, [1], 2), Fed(X), ints(1, -1), I32(-1), num_split=2)
    case("Slice SliceD", X[:, 1:, 1:3], Fed(X), ints(0, 1, 1), ints(2, -1, 2))

    def strided(y, begin, end, steps, /, **masks):
        masks = {f"{name}_mask": bits for name, bits in masks.items()}
        case("StridedSlice StridedSliceD", y, Fed(X), *map(np.int32, (begin, end, steps)), **masks)

    strided(X[:2, 1:, ::2], [0, 1, 0], [2, 3, 4], [1, 1, 2])
    strided(X[:, ::-1, :-1], [9, 9, 9], [0, 0, -1], [1, -1, 1], begin=7, end=3)
    strided(X[..., -1], [0, -1], [0, 0], [1, 1], ellipsis=1, shrink_axis=2)
    y = X[:, None, 1, None, 1:]
    strided(y, [0, 0, 1, 0, 1], [2, 0, 2, 0, 4], [1] * 5, new_axis=10, shrink_axis=4)
    strided(X[..., None, 1:3], [0, 0, 1], [0, 0, 3], [1] * 3, ellipsis=1, new_axis=2)
    both = "StridedSliceV2 StridedSliceV3"
    case(both, X[..., 3:0:-2], Fed(X), ints(3), ints(0), ints(-1), ints(-2))
    case(both, X[:2, 1:], Fed(X), ints(0, 1), ints(2, 99))

    picks, table = np.array([[2, 0], [1, 1]], I32), normal(5, 4)
    case("Gather", table[picks], table, Fed(picks))
    case("GatherV2 GatherV2D", X[:, picks], Fed(X), picks, I32(1))
    y = np.stack([X[at][:, picks[at]] for at in range(2)])
    case("GatherV2", y, Fed(X), Fed(picks), I32(2), batch_dims=1)
    case("Gather", np.stack([X[0, [2, 0]], X[1, [1, 1]]]), Fed(X), Fed(picks), batch_dims=1)
    case("GatherNd", table[[2, 1], [0, 1]], table, Fed(picks))
    case("GatherElements", np.sort(X), Fed(X), Fed(np.argsort(X)), dim=2)
    y = np.where(np.arange(3)[:, None] == picks[:, None] - 1, f32(5), f32(1))
    case("OneHot OneHotD", y, Fed(picks - 1), I32(3), f32(5), f32(1), axis=1)

    pads = np.array([[0, 0], [1, 2], [2, 0]], I32)
    case("Pad PadD", np.pad(X, pads), Fed(X), pads)
    case("PadV2 PadV2D PadV3", np.pad(X, pads, constant_values=7), Fed(X), pads, f32(7))
    y = np.pad(X, pads, constant_values=7)
    case("PadV3D", y, Fed(X), paddings=pads.tolist(), constant_values=7)
    flat = {"mode": "edge", "paddings_contiguous": False}
    case("PadV3", np.pad(X, pads, "edge"), Fed(X), pads.T.ravel(), **flat)
    case("MirrorPad", np.pad(X, pads, "reflect"), Fed(X), pads, mode="REFLECT")
    case("MirrorPad", np.pad(X, pads, "symmetric"), Fed(X), pads, mode="SYMMETRIC")
    case("Tril", np.tril(X, 1), Fed(X), diagonal=1)
    case("Triu", np.triu(X), Fed(X))
    case("ReverseV2 ReverseV2D", X[:, ::-1, ::-1], Fed(X), ints(1, -1))


def images():
    size = ints(11, 9)
    for flags, position, rounding in (
        ({}, lambda at, old, new: at * old / new, 0),
        ({"align_corners": True}, lambda at, old, new: at * (old - 1) / (new - 1), 0.5),
        ({"half_pixel_centers": True}, lambda at, old, new: (at + 0.5) * old / new - 0.5, 0.5),
    ):
        y = ref.resized(IMAGE, size, position, linear=True)
        case("ResizeBilinearV2 ResizeBilinearV2D", last(y), NHWC, size, **flags)

        def nearest(*args, position=position, rounding=rounding):
            return position(*args) + rounding + 1e-9

        near = ref.resized(IMAGE, size, nearest, linear=False)
        case("ResizeNearestNeighborV2 ResizeNearestNeighborV2D", near, NCHW, size, **flags)
    twice = IMAGE.repeat(2, 2).repeat(2, 3)
    for scales in ([0.0, 0.0], [2.0, 2.0]):
        case("ResizeNearestNeighborV2", twice, NCHW, ints(14, 12), scales=scales)
    case("Resize", y, NCHW, "", "", np.array([2, 4, 11, 9]), mode="linear")
    case("Resize", last(y), NHWC, f32([]), f32([]), size, mode="linear")
    case("Resize", twice, NCHW, "", f32([1, 1, 2, 2]))
    case("Upsample", twice * 3, NCHW, scale=3.0)
    blocks = last(IMAGE).reshape(2, 7, 6, 2, 2, 1).swapaxes(2, 3).reshape(2, 14, 12, 1)
    case("DepthToSpace", blocks, NHWC, block_size=2)
    case("SpaceToDepth", IMAGE, Fed(first(blocks), "NCHW"), block_size=2, data_format="NCHW")
    case("ShuffleChannel", IMAGE[:, [0, 2, 1, 3]], NCHW, group=2)


def quantisation():
    x = np.append(normal(2, 9, scale=20), f32([[0.25, 0.75, -1.75, 99], [-99, 1.25, 0, 2]]), 1)
    for mode, rounded in (
        ("Round", np.rint),
        ("Floor", np.floor),
        ("Ceil", np.ceil),
        ("Trunc", np.trunc),
    ):
        y = rounded(x * 2 - 3).clip(-128, 127).astype(np.int8)
        case("AscendQuant", y, Fed(x), scale=2.0, offset=-3.0, round_mode=mode)
    y = np.rint(x * 4).clip(-128, 127).astype(np.int8)
    case("AscendQuant", y, Fed(x), scale=2.0, offset=0.0, sqrt_mode=True)
    case("AscendAntiQuant", (f32(y) + 3) / 4, Fed(y), scale=0.5, offset=3.0, sqrt_mode=True)

    image, w, bias = int8s(2, 4, 7, 6), int8s(6, 2, 3, 3), ints(1, -20, 300, 0, 5, 70000)
    y = first(last(ref.integer_conv(image, w, -7, groups=2)) + bias)
    window = {"strides": [1] * 4, "pads": [1] * 4, "groups": 2, "offset_x": -7}
    case("Conv2D", y, Fed(image, "NCHW"), Weight(w, "NCHW"), bias, **window)
    a, b = int8s(2, 64), int8s(64, 6)
    a[0], b[:, 0] = 127, -128  # Sums of two such products overflow int16.
    case("MatMulV2", I32(a) @ I32(b) + bias, Fed(a), b, bias)
    case("FullyConnection", I32(a) @ I32(b) + bias, Fed(a), b.T, bias, num_output=6)

    sums, scales = I32(image) * 300, positive(6)
    case("AscendDequant", f32(sums) * scales, Fed(sums), ref.packed(scales))
    y = np.maximum(f32(sums), 0) * scales[:4, None, None] ** 2
    flags = {"relu_flag": True, "sqrt_mode": True}
    case("AscendDequant", y, Fed(sums, "NCHW"), ref.packed(scales[:4]), **flags)
    case("AscendDequant", np.float16(sums / 4), Fed(sums), np.float16([0.25]), dtype=1)


def lookups():
    places, updates = np.array([[[2, 0, 1, -1]], [[0, 0, 2, 1]]]), normal(2, 1, 4)
    for reduction, old in (("none", 0), ("add", np.take_along_axis(X, places, 1))):
        y = X.copy()
        np.put_along_axis(y, places, old + updates, 1)
        case("ScatterElements", y, Fed(X), places, Fed(updates), axis=1, reduction=reduction)
    y = np.lib.stride_tricks.as_strided(X.ravel()[2:], (3, 5), (4, 16))
    case("AsStrided", y, Fed(X), ints(3, 5), ints(1, 4), I32(2))
    case("Empty", np.zeros((3, 4), np.float32), ints(3, 4), dtype=0, init=True)
    rows, columns = np.array([[3], [-1], [0]]), np.array([1, 0, 2, 2, 1])
    for y, indices, mask in (
        (IMAGE[:, rows], [rows], [0, 1]),
        (IMAGE[:, rows, columns], [rows, columns], [0, 1, 1]),
        (IMAGE[:, rows, :, columns], [rows, columns], [0, 1, 0, 1]),
        (IMAGE[columns % 2, rows], [columns % 2, rows], []),
    ):
        case("IndexByTensor", y, Fed(IMAGE), *indices, indices_mask=mask)


for family in (
    convolutions,
    pools,
    norms,
    products,
    elementwise,
    reductions,
    shapes,
    indexing,
    images,
    quantisation,
    lookups,
):
    family()
