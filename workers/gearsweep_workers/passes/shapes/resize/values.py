"""Rewriting the constants that nodes compute with, once all sizes are known."""

from collections.abc import Iterator, Sequence

import numpy as np

from gearsweep_workers.contract.errors import InvalidGear, Unsupported
from gearsweep_workers.ir.dtypes import DType, shape_text
from gearsweep_workers.ir.graph import Node
from gearsweep_workers.ir.tensors import Array, Tensor
from gearsweep_workers.ops.operators import ELEMENTWISE, RUNTIME_QUANTISED
from gearsweep_workers.passes.shapes.resize import positions
from gearsweep_workers.passes.shapes.resize.counting import Counting
from gearsweep_workers.passes.shapes.resize.numbers import MOST_NUMBERS, Numbers
from gearsweep_workers.passes.shapes.resize.readings import named
from gearsweep_workers.passes.shapes.resize.tracer import MEND, Axes, SizeTracer

_NUMBER_ATTRIBUTES = {"Clip": ("min", "max"), "ConstantOfShape": ("value",), "Gemm": ("alpha",)}
_THRESHOLDS = {"HardSigmoid": ("alpha",), "Shrink": ("lambd",), "ThresholdedRelu": ("alpha",)}
_MAX_TABLE_ELEMENTS = 1 << 28


def rewrite_values(tracer: SizeTracer, nodes: Sequence[Node]) -> None:
    numbers, counting = Numbers(tracer, nodes), Counting(tracer)
    for node, name, axes in tracer.tables:
        if any(size.moves for size in axes):
            _regenerate(tracer, numbers, counting, (node, name, axes))
    for node in nodes:
        if not _read_numbers(tracer, numbers, node, counting.meets_numbers(node)):
            counting.follow(node)  # Past a number that may be its size, it is in doubt already.


def _regenerate(
    tracer: SizeTracer, numbers: Numbers, counting: Counting, table: tuple[Node, str, Axes]
) -> None:
    node, name, axes = table
    tensor, shape = tracer.tensor(name), tuple(size.now for size in axes)
    was = f"{name!r} {shape_text(tracer.type(name).shape)}"
    if Tensor(0, shape, None).size > _MAX_TABLE_ELEMENTS:
        raise InvalidGear(f"{node} reads {was}, which would grow to {shape_text(shape)}")
    finding = f"{node} reads {was}, which has values for each position"
    array = tensor.array() if tensor and tensor.data is not None else None
    made, how = None if array is None else positions.regenerated(array, axes), "rebuilt as"
    if made is None and array is not None and (cuts := positions.shortened(array, axes)):
        made, how = cuts[tracer.readings.choose(finding, named(*cuts))], "cut to"
    if made is None or array is None or not tensor:
        raise Unsupported(f"{finding}, and no rule gives them for {shape_text(shape)}: {MEND}")
    if how == "rebuilt as" and _counts_positions(array, axes):
        counting.add_positions(name, [size for size in axes if size.found.root or size.moves])
    elif how == "rebuilt as":  # A fill, a mask or strides: a few numbers like any others.
        levels = np.unique(array)
        by_level = [size for size in axes if size.found.is_sum]
        few = Tensor.of(levels[:MOST_NUMBERS], tensor.dtype)
        if len(levels) == few.size and (read := numbers.read(node, name, few, by_level)):
            made = read.array()[np.searchsorted(levels, made)]
    places = [at for at, each in enumerate(node.inputs) if each == name]
    change = f"{was} was {how} {shape_text(shape)}"
    tracer.set_input(node, places, Tensor.of(made, tensor.dtype), change)


def _counts_positions(array: Array, axes: Axes) -> bool:
    """Say whether a rebuilt constant has a value for each position, and not for each level."""
    atoms = [atom.old for size in axes for atom in size.atoms() if atom.moves]
    return len(np.unique(array)) >= max(atoms)


def _read_numbers(tracer: SizeTracer, numbers: Numbers, node: Node, counted: Axes) -> bool:
    """Take a reading of each of a node's numbers, and say whether any may be a size."""
    is_doubted = False
    for name, tensor in _numbers_of(tracer, node, counted):
        if (new := numbers.read(node, name, tensor, counted)) is None:
            continue
        is_doubted, change = True, f"{name!r} = {tensor.tolist()} became {new.tolist()}"
        if new.tolist() == tensor.tolist():
            continue
        if name in node.inputs:
            places = [at for at, each in enumerate(node.inputs) if each == name]
            spread = np.broadcast_to(new.array(), tracer.dims(name))
            tracer.set_input(node, places, Tensor.of(spread, new.dtype), change)
        else:
            tracer.set_attribute(node, name, new if name == "value" else new.tolist()[0], change)
    return is_doubted


def _numbers_of(tracer: SizeTracer, node: Node, counted: Axes) -> Iterator[tuple[str, Tensor]]:
    thresholds = _THRESHOLDS.get(node.op, ()) if counted else ()
    for name in _NUMBER_ATTRIBUTES.get(node.op, thresholds):
        if (value := node.attrs.get(name)) is not None:
            yield name, value if isinstance(value, Tensor) else Tensor.of(value, DType.FLOAT)
    if node.op == "Pad":
        names = node.inputs[2:3]
    elif node.op in ("Expand", "Tile"):
        names = node.inputs[:1]
    elif node.qualified_op in RUNTIME_QUANTISED:
        names = _quantised_constants(tracer, node)
    elif node.op == "Concat" or (node.qualified_op in ELEMENTWISE and len(node.inputs) > 1):
        names = node.inputs  # The reader of a unary operator sees its result.
    else:
        return
    latest = tracer.rewritten.get(node, node)
    for name in names if node.outputs[0] not in tracer.elements else ():
        tensor = tracer.tensor(name)
        is_computed = name in tracer.elements or any(s.moves for s in tracer.axes.get(name, ()))
        if tensor and not is_computed and name in latest.inputs:
            if tensor.size <= MOST_NUMBERS:
                yield name, tensor
            elif tracer.is_a_fill(name):
                yield name, Tensor.of(tensor.tolist()[0], tensor.dtype)


def _quantised_constants(tracer: SizeTracer, node: Node) -> tuple[str, ...]:
    """Each operand has a scale and a zero point after it, which only a constant's value lies in."""
    starts = range(node.op == "QLinearWhere", len(node.inputs) - 2, 3)
    constants = (at for at in starts if node.inputs[at] not in tracer.from_data)
    return tuple(name for at in constants for name in node.inputs[at : at + 3])
