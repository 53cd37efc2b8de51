"""DFT, STFT and Col2Im, which came in opsets 17 and 18, as products and convolutions."""

import math

import numpy as np

from gearsweep_workers.ir.graph import Node
from gearsweep_workers.ir.tensors import Array
from gearsweep_workers.ops.axes import worked_axes
from gearsweep_workers.passes.opset.translator import Inexpressible, Translator

_LONGEST_TRANSFORM = 4096


def _spectra(size: int, parts: int, length: int, onesided: int, inverse: int = 0) -> Array:
    """Return the transform of each unit signal: [samples, their parts, bins, their parts]."""
    if max(size, length) > _LONGEST_TRANSFORM:
        raise Inexpressible(
            f"a transform of over {_LONGEST_TRANSFORM} points is too large a matrix"
        )
    units = np.eye(size)[:, None] * np.array([1, 1j])[:parts, None]
    if inverse and onesided:
        if size != length // 2 + 1:
            raise Inexpressible("its bins do not fit its length, which runtimes read differently")
        return np.fft.irfft(units, length)[..., None]
    spectra = np.fft.ifft(units, length) if inverse else np.fft.fft(units, length)
    spectra = spectra[..., : length // 2 + 1 if onesided else length]
    return np.stack([spectra.real, spectra.imag], -1)


def dft_as_product(to: Translator, node: Node) -> str:
    data, dims = node.inputs[0], to.dims(node.inputs[0])
    axis = worked_axes(to, node)[0] % len(dims)
    onesided, inverse = node.attrs.get("onesided", 0), node.attrs.get("inverse", 0)
    size, parts = dims[axis], dims[-1]
    (length,) = to.argument(node, "dft_length") or [2 * size - 2 if inverse and onesided else size]
    spectra = _spectra(size, parts, length, onesided, inverse)
    before, between = math.prod(dims[:axis]), math.prod(dims[axis + 1 : -1])
    rows = to.swapped(data, [before, size, between, parts])
    matrix = to.like(data, spectra.reshape(size * parts, -1))
    product = to.say("MatMul", to.reshaped(rows, [before * between, size * parts]), matrix)
    dims[axis], dims[-1] = spectra.shape[2:]
    return to.reshaped(to.swapped(product, [before, between, dims[axis], dims[-1]]), dims)


def stft_as_convolution(to: Translator, node: Node) -> str:
    signal, window = node.inputs[0], node.input(2)
    batch, samples, parts = [*to.dims(signal), 1][:3]
    (length,) = [to.size(window, 0)] if window else to.argument(node, "frame_length") or [samples]
    spectra = _spectra(length, parts, length, node.attrs.get("onesided", 1))
    filters = to.like(signal, spectra.reshape(length, parts, -1).T)
    filters = to.say("Mul", filters, window) if window else filters
    channels = to.reshaped(to.swapped(signal, [batch, samples, parts, 1]), [batch, parts, samples])
    bins = to.say("Conv", channels, filters, strides=to.argument(node, "frame_step"))
    frames = to.say("Transpose", bins, perm=[0, 2, 1])
    return to.reshaped(frames, [*to.dims(frames)[:2], *spectra.shape[2:]])


def col2im_as_convolutions(to: Translator, node: Node) -> str:
    """Add up the blocks along one axis at a time.

    With a stride of 8, element 19 of a block lands on element 3 of the next step but one. So a
    Conv from a block's elements to a step's does it, and its kernel is short: a ConvTranspose's
    would be as long as a block, which overflows RKNN's registers.
    """
    data, (batch, width, _) = node.inputs[0], to.dims(node.inputs[0])
    image, block = (to.argument(node, name) or [] for name in ("image_shape", "block_shape"))
    rank, channels = len(image), width // math.prod(block)
    strides, gaps = (node.attrs.get(name, [1] * rank) for name in ("strides", "dilations"))
    pads = node.attrs.get("pads", [0] * 2 * rank)
    spare = [
        image[a] + pads[a] + pads[rank + a] - (block[a] - 1) * gaps[a] - 1 for a in range(rank)
    ]
    counts = [room // stride + 1 for room, stride in zip(spare, strides, strict=True)]
    for axis, (size, stride) in enumerate(zip(block, strides, strict=True)):
        outer = batch * channels * math.prod(image[:axis])
        elements, places = math.prod(block[axis + 1 :]), math.prod(counts[axis + 1 :])
        blocks = to.swapped(data, [outer * size, elements, counts[axis], places])
        blocks = to.reshaped(blocks, [outer, size, counts[axis], elements * places])
        steps, phases = np.divmod(np.arange(size) * gaps[axis], stride)
        reach = int(steps[-1])
        filters = np.zeros((stride, size, reach + 1, 1))
        filters[phases, np.arange(size), reach - steps] = 1
        end = pads[axis] + image[axis]
        unreached = max(-(-end // stride) - counts[axis] - reach, 0)
        sums = to.say("Conv", blocks, to.like(data, filters), pads=[reach, 0, reach + unreached, 0])
        length = to.size(sums, 2) * stride
        data = to.reshaped(to.swapped(sums, to.dims(sums)), [outer, length, elements * places])
        if length != image[axis]:
            data = to.say("Slice", data, starts=[pads[axis]], ends=[end], axes=[1])
    return to.reshaped(data, [batch, channels, *image])
