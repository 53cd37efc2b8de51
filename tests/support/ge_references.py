"""Sliding windows and the like in plain NumPy, on channels-first data."""

import itertools
import math

import numpy as np


def last(x):
    return np.moveaxis(x, 1, -1)


def first(x):
    return np.moveaxis(x, -1, 1)


def hwcn(weights):
    return np.moveaxis(weights, (0, 1), (-1, -2))


def packed(scales):
    """Return AscendDequant's form of float32 scales."""
    return np.asarray(scales, np.float32).view(np.uint32).astype(np.uint64)


def integer_conv(x, w, fill=0, **window):
    """A convolution in exact integers, of data that is padded by 1 with `fill`."""
    padded = np.pad(x.astype(np.float64), _pairs([1] * 4), constant_values=fill)
    return conv(padded, w.astype(np.float64), **window).astype(np.int32)


def _pairs(pads):
    return [(0, 0), (0, 0), *zip(pads[::2], pads[1::2], strict=True)]


def _taps(x, kernel, strides, dilations):
    """Yield each position in the window, with the elements that it meets."""
    for tap in itertools.product(*map(range, kernel)):
        steps = zip(tap, kernel, strides, dilations, x.shape[2:], strict=True)
        yield tap, x[(..., *(slice(t * d, n - (k - 1 - t) * d, s) for t, k, s, d, n in steps))]


def conv(x, w, bias=0, strides=None, pads=None, dilations=None, groups=1):
    ones = [1] * (x.ndim - 2)
    x = np.pad(x, _pairs(pads or [0, 0] * len(ones)))
    total = 0
    for tap, met in _taps(x, w.shape[2:], strides or ones, dilations or ones):
        grouped = met.reshape(len(x), groups, w.shape[1], *met.shape[2:])
        weights = w[(..., *tap)].reshape(groups, -1, w.shape[1])
        part = np.einsum("ngc...,goc->ngo...", grouped, weights)
        total = total + part.reshape(len(x), len(w), *met.shape[2:])
    return first(last(total) + np.float32(bias))


def conv_transposed(x, w, strides, start, size, bias=0):
    """Scatter each element, and keep `size` positions from `start` on."""
    room = [n * s + k for n, s, k in zip(x.shape[2:], strides, w.shape[2:], strict=True)]
    full = np.zeros((len(x), w.shape[1], *room), np.float32)
    for tap in itertools.product(*map(range, w.shape[2:])):
        at = (slice(t, t + n * s, s) for t, n, s in zip(tap, x.shape[2:], strides, strict=True))
        full[(..., *at)] += np.einsum("nc...,co->no...", x, w[(..., *tap)])
    kept = full[(..., *(slice(a, a + n) for a, n in zip(start, size, strict=True)))]
    return first(last(kept) + np.float32(bias))


def pool(reduce, x, kernel, strides, pads, fill=np.nan, overhang=0):
    """NaN stands for what a window does not count."""
    x = np.pad(x, _pairs(pads), constant_values=fill)
    x = np.pad(x, _pairs([0, overhang] * len(kernel)), constant_values=np.nan)
    return reduce([met for _, met in _taps(x, kernel, strides, [1] * len(kernel))], axis=0)


def normalised(x, axes, epsilon):
    return (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + epsilon)


def softmax(x, axes=-1):
    return np.exp(x) / np.exp(x).sum(axes, keepdims=True)


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def gelu(x):
    return 0.5 * x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))


def erf(x):
    return np.vectorize(math.erf)(x).astype(x.dtype)


def resized(x, size, position, *, linear):
    """`position(index, old, new)` is where an output's element lies in the input."""
    for axis, new in zip((2, 3), size, strict=True):
        old = x.shape[axis]
        at = np.clip(position(np.arange(new), old, new), 0, old - 1)
        low = np.floor(at).astype(int)
        share = ((at - low) * linear).astype(np.float32).reshape(-1, *[1] * (3 - axis))
        x = x.take(low, axis) * (1 - share) + x.take(np.minimum(low + 1, old - 1), axis) * share
    return x
