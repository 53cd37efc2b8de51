"""Windows that slide over an image, and operators that resample one."""

import math
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from gearsweep_workers.contract.errors import Unsupported
from gearsweep_workers.ir.graph import Node
from gearsweep_workers.ops.axes import keeps_aspect_ratio, resize_axes
from gearsweep_workers.ops.operators import CONVOLUTIONS, POOLS
from gearsweep_workers.passes.shapes.resize.readings import STAYS, named
from gearsweep_workers.passes.shapes.resize.sizes import Size
from gearsweep_workers.passes.shapes.resize.tracer import MEND, Axes, SizeTracer

_SMALLEST_WHOLE_IMAGE = 4
_WIDEST_USUAL_KERNEL = 13
_PYRAMID_KERNELS = (5, 7, 9, 13)
"""Those of the padded MaxPools in YOLO's spatial pyramids."""
_USUAL_ADAPTIVE_SIZES = (2, 3, 4, 5, 6, 7, 8, 14)
_ADAPTS = "pools to the same size as before"


class _Window(NamedTuple):
    """How a kernel moves along one axis."""

    size: Size
    steps: int
    width: int
    stride: int
    is_padded: bool

    @property
    def keeps_size(self) -> bool:
        return self.stride == 1 and self.steps == self.size.old

    @property
    def is_whole(self) -> bool:
        return self.width == self.size.old > 1 == self.steps and not self.is_padded


def window(tracer: SizeTracer, node: Node) -> Axes:
    """Convolutions and pools."""
    batch, channels, *space = tracer.read(node)
    dims, kernel = tracer.dims(node.outputs[0]), node.attrs.get("kernel_shape", ())
    if node.op not in POOLS:
        weights = node.inputs[CONVOLUTIONS[node.op] :]
        tracer.fix_parameters(node, [channels], weights)
        channels, kernel = Size.fixed(dims[1]), tracer.dims(weights[0])[2:]
    if "output_shape" in node.attrs:
        tracer.doubt_if_moved(space, f"{node} has a fixed output_shape")
    count, is_same = len(space), node.attrs.get("auto_pad", "").startswith("SAME")
    pads, strides = node.attrs.get("pads", (0, 0) * count), node.attrs.get("strides", (1,) * count)
    windows = [
        _Window(size, dims[2 + at], kernel[at], strides[at], is_same or any(pads[at::count]))
        for at, size in enumerate(space)
    ]
    adapted = _adapted(tracer, node, windows) if node.op in POOLS else []
    axes, dilations = [batch, channels], node.attrs.get("dilations", (1,) * count)
    for at, each in enumerate(windows):
        size = each.size
        if at in adapted:
            axes.append(Size.fixed(each.steps))
            continue
        axes.append(size if each.keeps_size else tracer.inferred(node, 2 + at, size))
        if node.op in POOLS:
            _doubt_pool(tracer, node, windows, each, axes[-1])
        elif each.stride > max(each.width, 2) and node.op != "ConvTranspose":
            skips = f"{node} skips positions, with a stride of {each.stride} on {size.old}"
            tracer.doubt_if_moved([size], skips, count=each.stride)
        elif each.width > 3 and tracer.is_a_fill(weights[0]):
            box = f"{node} is a box filter of {each.width} on {size.old}"
            tracer.doubt_if_moved([size], box, count=each.width // 2)
        elif each.is_whole or each.width == size.old > _WIDEST_USUAL_KERNEL:
            tracer.doubt_if_moved([size], f"{node} has a kernel of {each.width} on {size.old}")
        if not each.is_padded:
            used = (each.width - 1) * dilations[at]
            tracer.slid_over[size.found] = max(used, tracer.slid_over.get(size.found, 0))
        if each.stride > 1 and node.op != "ConvTranspose":
            finding = tracer.padded.get(size.found) or _padded_to_fit(node, each, pads[at::count])
            if finding:
                tracer.edits.append(partial(_check_phase, tracer, size, each.stride, finding))
    return axes


def _pool_readings(node: Node, windows: Sequence[_Window]) -> tuple[str, ...]:
    """Return a finding and its readings. Exporters write an adaptive pool with a fixed kernel."""
    kernel, sizes = [each.width for each in windows], [each.size.old for each in windows]
    finding = f"{node} has a kernel of {kernel} on {sizes}, which may follow that size"
    if any(each.is_padded for each in windows):
        return finding, STAYS
    spanning = [each for each in windows if not each.keeps_size]
    is_global = bool(spanning) and all(
        each.is_whole
        and (each.width >= _SMALLEST_WHOLE_IMAGE or (node.op, each.stride) == ("AveragePool", 1))
        for each in spanning
    )
    return (finding, _ADAPTS, STAYS) if is_global else (finding, STAYS, _ADAPTS)


def _adapted(tracer: SizeTracer, node: Node, windows: Sequence[_Window]) -> Sequence[int]:
    """Return the axes on which a pool is read as adaptive, and fit its kernel to them."""
    finding, *readings = _pool_readings(node, windows)
    if tracer.readings.take(finding, named(*readings)) == STAYS:
        return ()
    axes = [at for at, each in enumerate(windows) if not each.keeps_size] or range(len(windows))
    tracer.doubt_if_moved([windows[at].size for at in axes], finding, *readings)

    def widths(olds: list[int]) -> list[int]:
        for at in axes:
            size, steps, *_ = windows[at]
            if size.now % steps and size.moves:
                raise Unsupported(f"no kernel pools {size.now} to {steps}, at {node}: {MEND}")
            olds[at] = size.now // steps if size.moves else olds[at]
        return olds

    tracer.set_argument(node, "kernel_shape", widths)
    if "strides" in node.attrs and any(windows[at].steps > 1 for at in axes):
        tracer.set_argument(node, "strides", widths)
    return axes


def _doubt_pool(
    tracer: SizeTracer, node: Node, windows: Sequence[_Window], window: _Window, result: Size
) -> None:
    """Only the small kernels of ordinary pools are taken at their word."""
    size, steps, width, stride, is_padded = window
    count = max(width // 2, 1) if is_padded else width  # A centred kernel grows by two at a time.
    doubt = partial(tracer.doubt_if_moved, [size], *_pool_readings(node, windows), count=count)
    is_in_a_pyramid = node.op == "MaxPool" and window.keeps_size and width in _PYRAMID_KERNELS
    is_usual = width <= 2 or (width == 3 > stride) or is_in_a_pyramid
    if (
        window.is_whole
        or not is_usual
        or stride > 2
        or all(w.width == 1 == w.stride for w in windows)
    ):
        doubt()
    elif stride == 2 and steps in _USUAL_ADAPTIVE_SIZES and not is_padded:
        if node.op != "MaxPool":
            tracer.pooled[result] = doubt
        elif width == 2 and node.outputs[0] in tracer.source.graph.outputs:
            doubt()


def _padded_to_fit(node: Node, window: _Window, pads: Sequence[int]) -> str | None:
    """Models pad to whole patches, which leaves no trace in an export that needed no padding."""
    if pads[0] < pads[1]:
        return f"{node} has the pads {list(pads)}"
    is_tiled = window.width == window.stride and window.steps * window.width == window.size.old
    return f"{node} cuts whole patches" if is_tiled and node.op not in POOLS else None


def _check_phase(tracer: SizeTracer, size: Size, stride: int, finding: str) -> None:
    """TensorFlow's SAME padding is the same only for sizes that are whole strides apart."""
    if (size.now - size.old) % stride:
        tracer.readings.doubt(
            f"{finding}, but the new size leaves a remainder of {size.now % stride} by its stride "
            f"of {stride}, which {size.old} did not, and the model may pad that otherwise"
        )


def global_pool(tracer: SizeTracer, node: Node) -> Axes:
    return [*tracer.read(node)[:2], *tracer.unchanged(node.outputs[0])[2:]]


def blocks(tracer: SizeTracer, node: Node) -> Axes:
    """DepthToSpace and SpaceToDepth."""
    batch, channels, *space = tracer.read(node)
    tracer.fix(node, [channels])
    spatial = [tracer.inferred(node, at, size) for at, size in enumerate(space, 2)]
    return [batch, tracer.unchanged(node.outputs[0])[1], *spatial]


def grid_sample(tracer: SizeTracer, node: Node) -> Axes:
    image, grid = tracer.read(node), tracer.read(node, 1)
    tracer.fix(node, grid[-1:])

    def edit() -> None:
        if fixed := [size.old for size in grid[1:-1] if size.is_open]:
            finding = f"{node} has a fixed grid, which may have been made for one size"
            tracer.doubt_if_moved(image, finding, count=min(fixed))

    tracer.edits.append(edit)
    return [*tracer.broadcast(node, [image[:1], grid[:1]]), image[1], *grid[1:-1]]


def resize(tracer: SizeTracer, node: Node) -> Axes:
    given, dims = tracer.read(node), tracer.dims(node.outputs[0])
    listed, axes = resize_axes(tracer, node), list(given)
    if not tracer.argument(node, "sizes"):
        live = tracer.live(node, "scales")
        for at, scale in enumerate(tracer.argument(node, "scales") or ()):
            size = given[listed[at]]
            if at not in live and scale != 1:
                _check_scale(tracer, node, size, scale)
            if at in live or scale != 1:
                axes[listed[at]] = tracer.inferred(node, listed[at], size, live.values())
        return axes
    if keeps_aspect_ratio(node):
        tracer.fix(node, given, "keeps an aspect ratio")
        return tracer.unchanged(node.outputs[0])
    live, free = tracer.live(node, "sizes"), []
    for at, axis in enumerate(listed):
        if at in live:
            axes[axis] = live[at]
        elif (
            dims[axis] != given[axis].old
            or given[axis].moves
            or (axis > 1 and given[axis].found.root)
        ):
            axes[axis] = Size(dims[axis], root=given[axis].found.root, is_free=True)
            free.append(axis)
    guess = partial(_guess_target, tracer, node, (given, axes), free, list(tracer.axes))
    if all(dims[axis] == given[axis].old for axis in free):
        # It says nothing of its own, so those that it is joined with speak first.
        tracer.guesses.append(lambda: tracer.guesses.append(guess))
    else:
        tracer.guesses.append(guess)
    tracer.set_argument(node, "sizes", lambda _: [axes[axis].now for axis in listed])
    for size in given:
        if doubt := tracer.pooled.get(size.found):  # As in a pyramid of pools.
            doubt()
    return axes


def _check_scale(tracer: SizeTracer, node: Node, size: Size, scale: float) -> None:
    """Some exporters divide the size that they want by the input's."""
    finding = f"{node} has a scale of {scale:g}, which may be a ratio of sizes that change"
    if size.old == 1 and node.inputs[0] in tracer.from_data:
        tracer.doubt_if_moved(tracer.input_sizes, finding)
    elif scale % 1 and math.log2(scale) % 1:
        tracer.doubt_if_moved([size], finding)


def _guess_target(
    tracer: SizeTracer, node: Node, ends: tuple[Axes, Axes], free: list[int], earlier: list[str]
) -> None:
    """Where no reader decides a Resize's sizes, they may be fixed, a multiple of its input's, or an
    earlier tensor's."""
    given, axes = ends
    undecided = [at for at in free if axes[at].new is None]
    if not undecided:
        return
    tensors = {name: tracer.axes[name] for name in earlier if name in tracer.from_data}
    matches = {
        f"takes the size of {name!r}": tuple(other[at].now for at in undecided)
        for name, other in tensors.items()
        if len(other) == len(axes) and all(_could_be(other[at], axes[at], given[at]) for at in free)
    }
    fixed = {STAYS: tuple(axes[at].old for at in undecided)}
    enlarges = all(axes[at].old >= given[at].old for at in free)
    readings = matches | fixed if enlarges else fixed | matches
    scaled = tuple(max(given[at].now * axes[at].old // given[at].old, 1) for at in undecided)
    readings["keeps its scale"] = scaled
    for name in tracer.source.graph.inputs:
        if len(sizes := tracer.axes[name]) == len(axes):
            shares = (sizes[at].now * axes[at].old // max(sizes[at].old, 1) for at in undecided)
            readings[f"keeps its ratio to {name!r}"] = tuple(max(each, 1) for each in shares)
    finding = f"{node} resizes to {list(fixed[STAYS])}, which may or may not follow the input"
    values = tracer.readings.choose(finding, readings)
    for at, value in zip(undecided, values, strict=True):
        tracer.solver.assign(axes[at], value, f"{node} feeds a node of fixed size")


def _could_be(other: Size, target: Size, given: Size) -> bool:
    root = other.found.root
    is_known = other.old == target.old and other.new is not None
    return is_known and root is not None and given.found.root in (None, root)
