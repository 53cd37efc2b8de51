"""The batch rule of each operator: what to copy, what to rewrite, and where the batch comes out."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterator

import numpy as np

from gearsweep_workers.ir.edits import recast
from gearsweep_workers.ir.graph import Node
from gearsweep_workers.ops.axes import ALONG, resize_axes, worked_axes
from gearsweep_workers.ops.tables import table
from gearsweep_workers.passes.shapes.rebatch import axes as labelled
from gearsweep_workers.passes.shapes.rebatch import other_domains
from gearsweep_workers.passes.shapes.rebatch.axes import AXES, AxesOf, AxisLabels, Labels, all_but
from gearsweep_workers.passes.shapes.rebatch.tracer import (
    IN_FRONT,
    BatchPlace,
    BatchRule,
    BatchTracer,
    NoRule,
    NotStatic,
)
from gearsweep_workers.specialise.kernels import slice_along

# Operators that keep their form.


def aligned(tracer: BatchTracer, node: Node, axes: AxisLabels) -> Node:
    """Return the node with the batch on one free axis in all inputs, and place its outputs."""
    labels = [axes.inputs[at] if at < len(axes.inputs) else () for at in range(len(node.inputs))]
    inputs = list(node.inputs)
    batched = [at for at, name in enumerate(inputs) if name in tracer.places]

    def weakness(at: int) -> tuple[bool, bool, int]:
        place = tracer.places[inputs[at]]
        is_mixed = not labels[at] or labels[at][place.axis] is None
        return place.loose, is_mixed, -tracer.size_along(inputs[at], place.axis)

    lead = min(batched, key=weakness)
    # Two inputs with a batch each can only meet on an axis that they share.
    shared = [x if all(x in labels[at] for at in batched) else None for x in labels[lead]]
    usable = labels[lead] if axes.is_elementwise else shared
    if not usable or usable[tracer.places[inputs[lead]].axis] is None:
        inputs[lead] = on_a_free_axis(tracer, inputs[lead], usable, node)
    place = tracer.places[inputs[lead]]
    label = labels[lead][place.axis]
    holders = {
        at: each.index(label) for at, each in enumerate(labels) if inputs[at] and label in each
    }
    size = max(tracer.size_along(inputs[at], axis) for at, axis in holders.items())

    for at in batched:
        if at not in holders:
            if not axes.is_elementwise:
                raise tracer.mixes_samples(node)
            inputs[at], holders[at] = _given_the_axis(tracer, node, inputs[at], labels[at], label)
    for at, axis in holders.items():
        serves_all = inputs[at] not in tracer.places and tracer.size_along(inputs[at], axis) == 1
        if not (serves_all and axes.broadcasts):
            inputs[at] = tracer.conformed(inputs[at], place._replace(axis=axis), size, node)
    for name, each in zip(node.outputs, axes.outputs, strict=False):
        if name:
            tracer.places[name] = place._replace(axis=each.index(label))
    return node.replace(tuple(inputs))


def on_a_free_axis(tracer: BatchTracer, name: str, labels: Labels, node: Node) -> str:
    free = [axis for axis, label in enumerate(labels) if label is not None]
    if not free or not tracer.is_movable(name):
        raise tracer.mixes_samples(node)
    dims = tracer.dims(name)
    in_place = [p for p in _places_after(tracer.elements_before(name), dims, 1) if p.axis in free]
    place = min(in_place or map(BatchPlace, free), key=lambda place: dims[place.axis] != 1)
    return tracer.moved(name, place._replace(loose=True, axis_dropped=True))


def _given_the_axis(
    tracer: BatchTracer, node: Node, name: str, labels: Labels, label: Hashable
) -> tuple[str, int]:
    """Pad an input that broadcasts to the others' rank, so that it has their batch axis."""
    if not isinstance(label, int) or tracer.source_size > 1:
        raise tracer.mixes_samples(node)
    dims = (1,) * (-label - len(labels)) + tracer.dims(name)
    return tracer.absorbed(tracer.exposed(name), dims, IN_FRONT), 0


def _by_labels(axes_of: AxesOf) -> BatchRule:
    return lambda tracer, node: tracer.add(aligned(tracer, node, axes_of(tracer, node)))


# Operators that hold sizes.


def _places_after(before: int, dims: tuple[int, ...], batch: int) -> Iterator[BatchPlace]:
    """Yield each place in a shape that has so many blocks before it in memory."""
    for axis, size in enumerate(dims):
        outer, rest = divmod(before, math.prod(dims[:axis]))
        if outer and not rest and size % (outer * batch) == 0:
            yield BatchPlace(axis, outer)


def _reshape(tracer: BatchTracer, node: Node) -> None:
    data, dims = node.inputs[0], tracer.dims(node.outputs[0])
    if data not in tracer.places or 0 in dims:
        raise NotStatic
    place, batch = tracer.places[data], tracer.source_size
    before, own = tracer.elements_before(data), tracer.dims(data)
    found = list(_places_after(before, dims, batch))
    # A 1 that is left may be another of the input's: [1,1,4] with the batch on axis 1, to [1,4].
    ones = sum(own[each.axis] == 1 for each in _places_after(before, own, batch))
    is_doubtful = ones > (own[place.axis] == 1)
    if node.op == "Flatten" and (rows := own[: node.attrs.get("axis", 1)]):
        side = place.axis >= len(rows)
        found = [each for each in found if each.axis == side]
    # An axis of its own is what the author meant, if there is one: [1,16,1,1] to [1,16].
    found = [each for each in found if dims[each.axis] == batch] or found
    if not found and batch == 1 and dims:  # [5,1,8] to [4,10] cuts across the batch.
        data = tracer.moved(data, BatchPlace(0))
        found, place = [BatchPlace(0)], IN_FRONT
    if not found:
        raise tracer.mixes_samples(node)
    if len(found) > 1 and dims[found[0].axis] != batch and found[1].axis < len(dims) - 1:
        found.reverse()  # From [L,1,E], the batch joins the rows of [L,E], but the H of [L,H,D].
    place = found[0]._replace(loose=place.loose or is_doubtful or len(found) > 1)
    tracer.places[node.outputs[0]] = place
    target = tracer.constant(tracer.grown(dims, place.axis))
    tracer.add(recast(node, "Reshape", (data, target)))


def _drop_batch_axis(tracer: BatchTracer, node: Node) -> None:
    _reshape(tracer, node)
    name = node.outputs[0]
    tracer.places[name] = tracer.places[name]._replace(loose=True, axis_dropped=True)


def _squeeze(tracer: BatchTracer, node: Node) -> None:
    dims = tracer.dims(node.inputs[0])
    dropped = tracer.argument(node, "axes") or [at for at, size in enumerate(dims) if size == 1]
    labels = all_but(tracer, node, dropped).inputs[0]
    if labels[tracer.places[node.inputs[0]].axis] is None:
        _drop_batch_axis(tracer, node)
    else:
        axes = AxisLabels([labels], [[label for label in labels if label is not None]])
        tracer.add(tracer.with_arguments(aligned(tracer, node, axes), axes=dropped))


def _unsqueeze(tracer: BatchTracer, node: Node) -> None:
    tracer.add(aligned(tracer, node, labelled.adding_axes(tracer, node)))
    name, place = node.outputs[0], tracer.places[node.outputs[0]]
    if tracer.source_size == 1 and tracer.shape(name)[place.axis] != 1:
        tracer.places[name] = place._replace(loose=True)  # It may undo a Squeeze of the batch.


def _expand(tracer: BatchTracer, node: Node) -> None:
    data, dims = node.inputs[0], tracer.dims(node.outputs[0])
    place = tracer.places[data]
    axis = place.axis + len(dims) - len(tracer.dims(data))
    if tracer.size_along(data, place.axis) != dims[axis]:  # One mask for each of a sample's heads.
        place = place._replace(loose=True)
        data = tracer.conformed(data, place, dims[axis], node)
    tracer.places[node.outputs[0]] = place._replace(axis=axis)
    tracer.add(node.replace((data, tracer.constant(tracer.grown(dims, axis)))))


def _tile(tracer: BatchTracer, node: Node) -> None:
    place = tracer.places[node.inputs[0]]
    copies = tracer.dims(node.outputs[0])[place.axis] // tracer.dims(node.inputs[0])[place.axis]
    loose = place.loose or (copies > 1 and tracer.source_size == 1)
    tracer.places[node.outputs[0]] = BatchPlace(place.axis, place.outer * copies, loose)
    tracer.add(node)


def _resize(tracer: BatchTracer, node: Node) -> None:
    listed, sizes = resize_axes(tracer, node), tracer.argument(node, "sizes")
    node = aligned(tracer, node, labelled.along(tracer, node))
    axis = tracer.places[node.outputs[0]].axis
    if sizes and axis in listed:
        node = tracer.with_arguments(node, sizes=tracer.grown(sizes, listed.index(axis)))
    tracer.add(node)


def _affine_grid(tracer: BatchTracer, node: Node) -> None:
    size = tracer.grown(tracer.argument(node, "size") or (), 0)
    node = aligned(tracer, node, AxisLabels([[0, None, None]], [[0]]))
    tracer.add(tracer.with_arguments(node, size=size))


# Operators that cut or join. Along the batch's own axis they must keep whole batches together.


def _firm_place(tracer: BatchTracer, name: str, axis: int) -> BatchPlace | None:
    place = tracer.places.get(name)
    is_firm = place and not place.loose and place.axis == axis % len(tracer.shape(name))
    return place if is_firm else None


def _block(tracer: BatchTracer, name: str, place: BatchPlace) -> int:
    return tracer.size_along(name, place.axis) // place.outer


def _slice(tracer: BatchTracer, node: Node) -> None:
    data = node.inputs[0]
    if not all(name in tracer.constants for name in node.inputs[1:3]):
        listed = tracer.argument(node, "axes") or range(tracer.size_along(node.inputs[1], 0))
        tracer.add(aligned(tracer, node, all_but(tracer, node, listed)))
        return
    starts, ends = (tracer.argument(node, name) or [] for name in ("starts", "ends"))
    axes = tracer.argument(node, "axes") or list(range(len(starts)))
    steps = tracer.argument(node, "steps") or [1] * len(starts)
    sizes = [tracer.size_along(data, axis) for axis in axes]
    taken = list(map(slice_along, sizes, starts, ends, steps))
    cut = [at for at, size in enumerate(sizes) if taken[at] != range(size)]
    blockwise = [at for at in cut if _firm_place(tracer, data, axes[at])]
    mixed = [axes[at] for at in cut if at not in blockwise]
    node = aligned(tracer, node, all_but(tracer, node, mixed))
    place = tracer.places[node.outputs[0]]
    for at in (at for at, axis in enumerate(axes) if axis % len(tracer.shape(data)) == place.axis):
        block, rows = _block(tracer, node.inputs[0], place), taken[at]
        if not rows or (len(rows) > 1 and rows.step != 1) or rows[0] % block or len(rows) % block:
            raise tracer.mixes_samples(node)
        starts[at], ends[at] = tracer.scaled(rows[0]), tracer.scaled(rows[0] + len(rows))
        steps[at] = 1
        tracer.places[node.outputs[0]] = place._replace(outer=len(rows) // block)
        node = tracer.with_arguments(node, starts=starts, ends=ends)
        if node.input(4):
            node = tracer.with_arguments(node, axes=axes, steps=steps)
    tracer.add(node)


def _split(tracer: BatchTracer, node: Node) -> None:
    axis = node.attrs.get("axis", 0)
    place = _firm_place(tracer, node.inputs[0], axis)
    if place is None:
        tracer.add(aligned(tracer, node, all_but(tracer, node, [axis])))
        return
    block = _block(tracer, node.inputs[0], place)
    sizes = [tracer.size_along(name, axis) for name in node.outputs]
    if any(size % block or not size for size in sizes):
        raise tracer.mixes_samples(node)
    for name, size in zip(node.outputs, sizes, strict=True):
        tracer.places[name] = place._replace(outer=size // block)
    plain = node.replace(attrs={"axis": axis})
    tracer.add(tracer.with_arguments(plain, split=list(map(tracer.scaled, sizes))))


def _concat(tracer: BatchTracer, node: Node) -> None:
    axis = node.attrs["axis"]
    places = [place for name in node.inputs if (place := _firm_place(tracer, name, axis))]
    if len(places) < len(node.inputs):
        tracer.add(aligned(tracer, node, all_but(tracer, node, [axis], len(node.inputs))))
        return
    if len({_block(tracer, *pair) for pair in zip(node.inputs, places, strict=True)}) > 1:
        raise tracer.mixes_samples(node)
    blocks = sum(place.outer for place in places)
    tracer.places[node.outputs[0]] = BatchPlace(places[0].axis, blocks)
    tracer.add(node)


# Operators whose indices count across the batch. Each sample gets its own view of the data.


def _finish(
    tracer: BatchTracer,
    node: Node,
    result: str,
    place: BatchPlace = IN_FRONT,
    *,
    last: bool = False,
) -> None:
    dims = tracer.dims(node.outputs[0])
    if tracer.source_size > 1 or not dims or 0 in dims:
        raise NoRule
    tracer.add(Node("Identity", (tracer.absorbed(result, dims, place, last=last),), node.outputs))
    tracer.places[node.outputs[0]] = place


def _gather(tracer: BatchTracer, node: Node) -> None:
    data, indices = node.inputs
    dims, place = tracer.shape(data), tracer.places.get(data)
    axis = worked_axes(tracer, node)[0] % len(dims)
    if place is None or (indices not in tracer.places and (place.axis != axis or place.loose)):
        tracer.add(aligned(tracer, node, labelled.gather(tracer, node)))
    elif place.axis == axis and dims[axis] == 1 and not tracer.shape(indices):
        _drop_batch_axis(tracer, node)  # x[0] is a Squeeze.
    elif place.axis == axis and dims[axis] == tracer.source_size:
        raise tracer.mixes_samples(node)
    elif indices in tracer.constants and (row := _row_axis(tracer, node, axis)) is not None:
        first = tracer.constants[indices].array().take([0], row)
        rows = np.concatenate([first + k * _stride(tracer, data) for k in range(tracer.size)], row)
        tracer.places[node.outputs[0]] = BatchPlace(axis + row, loose=tracer.source_size == 1)
        tracer.add(node.replace((data, tracer.constant(rows))))
    elif indices not in tracer.places:
        result = tracer.op("Gather", tracer.exposed(data), indices, axis=axis + 1)
        _finish(tracer, node, result)
    elif tracer.opset >= 11:
        _gather_per_sample(tracer, node, axis)
    else:
        raise NoRule


def _stride(tracer: BatchTracer, name: str) -> int:
    return tracer.size_along(name, tracer.places[name].axis) // tracer.source_size


def _row_axis(tracer: BatchTracer, node: Node, axis: int) -> int | None:
    """Find the axis of the indices that steps from sample to sample, as in `flat[row * L + i]`."""
    data, indices = node.inputs[0], tracer.constants[node.inputs[1]].array()
    if tracer.places[data][:2] != (axis, 1):
        return None
    samples, offsets = np.divmod(indices, _stride(tracer, data))
    for row in (row for row, size in enumerate(indices.shape) if size == tracer.source_size):
        in_order = np.moveaxis(samples, row, -1) == np.arange(tracer.source_size)
        if in_order.all() and (offsets == offsets.take([0], row)).all():
            return row
    return None


def _gather_per_sample(tracer: BatchTracer, node: Node, axis: int) -> None:
    data, indices = node.inputs
    dims, count = tracer.dims(data), math.prod(tracer.dims(indices))
    before, after = math.prod(dims[:axis]), math.prod(dims[axis + 1 :])
    rows = tracer.reshape(tracer.exposed(data), (tracer.size, before, dims[axis], after))
    picks = tracer.reshape(tracer.exposed(indices), (tracer.size, 1, count, 1))
    picks = tracer.op("Tile", picks, repeats=[1, before, 1, after])
    _finish(tracer, node, tracer.op("GatherElements", rows, picks, axis=2))


def _gather_nd(tracer: BatchTracer, node: Node) -> None:
    data, indices = node.inputs
    shared = node.attrs.get("batch_dims", 0)
    if indices not in tracer.places:
        result = tracer.op("GatherND", tracer.exposed(data, last=True), indices, **node.attrs)
    elif data not in tracer.places and not shared:
        result = tracer.op("GatherND", data, tracer.exposed(indices))
    elif tracer.opset >= 12:
        result = tracer.op("GatherND", *map(tracer.exposed, node.inputs), batch_dims=shared + 1)
    else:
        raise NoRule
    _finish(tracer, node, result, last=indices not in tracer.places)


def _scatter_nd(tracer: BatchTracer, node: Node) -> None:
    """PyTorch writes `y[..., 0:2] = z` with a table of indices that has the batch baked in."""
    data, indices, updates = node.inputs
    place = tracer.places.get(data, IN_FRONT)
    if indices not in tracer.places:
        inputs = tracer.exposed(data, last=True), indices, tracer.exposed(updates, last=True)
        _finish(tracer, node, tracer.op("ScatterND", *inputs, **node.attrs), place, last=True)
        return
    dims = tracer.dims(indices)
    samples = tracer.constant(np.arange(tracer.size).reshape(-1, *(1 for _ in dims)))
    samples = tracer.op("Tile", samples, repeats=[1, *dims[:-1], 1])
    indices = tracer.op("Concat", samples, tracer.exposed(indices), axis=len(dims))
    inputs = tracer.exposed(data), indices, tracer.exposed(updates)
    _finish(tracer, node, tracer.op("ScatterND", *inputs, **node.attrs), place)


_LABELLED = table(AXES, other_domains.ML_AXES, other_domains.RUNTIME_AXES)
RULES: dict[str, BatchRule] = dict.fromkeys(ALONG, _by_labels(labelled.along)) | table(
    {op: _by_labels(axes_of) for op, axes_of in _LABELLED.items()},
    ("AffineGrid", _affine_grid),
    ("Concat", _concat),
    ("Expand", _expand),
    ("Gather", _gather),
    ("GatherND", _gather_nd),
    ("ScatterND", _scatter_nd),
    ("Slice", _slice),
    ("Split", _split),
    ("Squeeze", _squeeze),
    ("Tile", _tile),
    ("Unsqueeze", _unsqueeze),
    ("Flatten Reshape", _reshape),
    ("Resize Upsample", _resize),
)
