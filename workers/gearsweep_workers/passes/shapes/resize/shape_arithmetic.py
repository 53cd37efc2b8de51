"""Sizes that the model reads with Shape, which say for themselves where they came from."""

import math
from functools import partial

import numpy as np

from gearsweep_workers.contract.errors import Unsupported
from gearsweep_workers.ir.dtypes import DType, Type
from gearsweep_workers.ir.graph import Node
from gearsweep_workers.ir.tensors import Array
from gearsweep_workers.ops.operators import BROADCASTS, REDUCTIONS, UNARY, family
from gearsweep_workers.passes.shapes.resize.sizes import Size, product
from gearsweep_workers.passes.shapes.resize.tracer import MEND, SizeTracer
from gearsweep_workers.specialise.folding import run_kernel
from gearsweep_workers.specialise.kernels import MOVE_KERNELS

_MAX_ELEMENTS = 64
_ELEMENTWISE = UNARY | BROADCASTS | family("CastLike")


def follow(tracer: SizeTracer, node: Node) -> None:
    """Note which elements of a node's outputs are sizes, or are computed from sizes."""
    if node.op in ("Shape", "Size"):
        if axes := tracer.axes.get(node.inputs[0]):
            listed = axes[node.attrs.get("start") : node.attrs.get("end")]
            tracer.elements[node.outputs[0]] = listed if node.op == "Shape" else [product(axes)]
            tracer.from_shapes.add(node.outputs[0])
        return
    if tracer.elements.keys().isdisjoint(node.inputs):
        return
    moved = node.inputs if node.op == "Concat" else node.inputs[:1]
    is_move = node.op in MOVE_KERNELS or node.op == "Split"
    if is_move and not tracer.elements.keys().isdisjoint(node.inputs[len(moved) :]):
        return  # Its own length follows a size, as that of a Range does.
    for name in node.outputs:
        tensor = tracer.tensor(name)
        if not tensor or tensor.size > _MAX_ELEMENTS or not _are_known(tracer, node):
            continue
        if node.op in MOVE_KERNELS:
            arrays = [_sizes(tracer, each) for each in moved]
            known = [tracer.tensor(each) for each in node.inputs[len(moved) :]]
            arguments = [*arrays, *(each.array() if each else None for each in known)]
            elements = list(run_kernel(node, arguments, Type(DType.STRING, tensor.shape)).flat)
        elif node.op in _ELEMENTWISE | REDUCTIONS or is_move:
            elements = [_computed(tracer, node, name, at) for at in range(tensor.size)]
        else:
            continue
        if any(elements):
            tracer.elements[name] = elements


def _are_known(tracer: SizeTracer, node: Node) -> bool:
    """A list such as a Range's follows sizes in its length, and not element by element."""
    given = [name for name in node.inputs if name]
    lists = (name for name in given if name in tracer.from_shapes and name not in tracer.elements)
    lengths = (size for name in lists for size in tracer.axes.get(name, ()))
    return all(map(tracer.tensor, given)) and not any(size.found.root for size in lengths)


def _sizes(tracer: SizeTracer, name: str) -> Array:
    dims = tracer.dims(name)
    return np.array(tracer.elements.get(name, [None] * math.prod(dims)), object).reshape(dims)


def _computed(tracer: SizeTracer, node: Node, name: str, at: int) -> Size | None:
    tensor = tracer.tensor(name)
    assert tensor
    operands = [_sizes(tracer, each) for each in node.inputs if each in tracer.elements]
    if node.op in _ELEMENTWISE - {"CastLike"}:
        operands = [np.broadcast_to(each, tensor.shape).ravel()[at : at + 1] for each in operands]
    given = [size for operand in operands for size in operand.flat if size]
    old = tensor.tolist()[at]
    if not given or (node.op in ("Cast", "Identity") and old == given[0].old):
        return given[0] if given else None
    return tracer.derived(node, old, given, partial(_evaluated, tracer, node, name, at))


def _evaluated(tracer: SizeTracer, node: Node, name: str, at: int) -> int:
    results = tracer.old.memo.folder.fold(node, tuple(map(tracer.current, node.inputs)))
    if results is None:
        raise Unsupported(f"{node} cannot be computed at the new sizes: {MEND}")
    value: int = results[node.outputs.index(name)].tolist()[at]
    return value
