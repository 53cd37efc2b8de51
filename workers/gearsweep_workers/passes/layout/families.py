"""The families of rules, which the rows of ONNX's and of GE's table share."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any, cast

from gearsweep_workers.ir.dtypes import UNKNOWN, Shape
from gearsweep_workers.ir.graph import Model, Node
from gearsweep_workers.ir.tensors import Tensor
from gearsweep_workers.ops.operators import NotConstant
from gearsweep_workers.packing.recipes import Dims, is_solid
from gearsweep_workers.passes.layout.rules import Aligned, LayoutRule, PadValues, Regrouped, Restate


class Unknown(NotConstant):
    """A rank or an argument that a rule needs is not known, so the operator stays as it is."""


class NodeFacts:
    """One node, as a rule reads it."""

    __slots__ = ("model", "node", "result", "shapes")

    def __init__(self, node: Node, model: Model) -> None:
        self.node = node
        self.model = model
        self.result = len(node.inputs)
        """The port of the first output."""
        types, names = model.types, enumerate(node.inputs + node.outputs)
        self.shapes = {port: types.get(name, UNKNOWN).shape for port, name in names if name}

    @property
    def inputs(self) -> list[int]:
        return [port for port in self.shapes if port < self.result]

    @property
    def outputs(self) -> list[int]:
        return [port for port in self.shapes if port >= self.result]

    def shape(self, port: int) -> Shape:
        shape = self.shapes.get(port)
        if shape is None:
            raise Unknown
        return shape

    def constant(self, port: int) -> Tensor | None:
        tensor = self.model.constants.get(self.node.input(port))
        return tensor if tensor and tensor.data is not None else None

    def values(self, port: int) -> list[Any]:
        tensor = self.constant(port)
        if tensor is None:
            raise Unknown
        return tensor.tolist()

    def axes(self, axes: Iterable[int], port: int = 0) -> list[int]:
        """Count negative axes from the front."""
        rank, axes = len(self.shape(port)), list(axes)
        if not all(-rank <= axis < rank for axis in axes):
            raise Unknown
        return [axis % rank for axis in axes]

    def axis(self, axis: int, port: int = 0) -> int:
        return self.axes([axis], port)[0]


Row = Callable[[NodeFacts], LayoutRule | None]


def elementwise(
    facts: NodeFacts, padding: PadValues, inputs: Sequence[int] | None = None
) -> Aligned:
    """Operands broadcast against each other. One with a single element needs no layout."""
    shapes = facts.shapes
    if inputs is not None:
        shapes = {port: shapes[port] for port in (*inputs, *facts.outputs)}
    return _elementwise(facts.shape(facts.result), tuple(shapes.items()), padding)


@lru_cache(maxsize=1024)  # Most operators are of this family, and their shapes repeat.
def _elementwise(
    frame: Shape, ports: tuple[tuple[int, Shape | None], ...], padding: PadValues
) -> Aligned:
    shapes = {}
    for port, shape in ports:
        if shape is None or len(shape) > len(frame):
            raise Unknown
        if shape == frame or shape.count(1) < len(shape):
            shapes[port] = shape
    return Aligned(frame, shapes, padding, spreads=True)


def scaling(facts: NodeFacts) -> Aligned:
    """Zero in gives zero out."""
    return elementwise(facts, PadValues.ZERO)


def shifting(facts: NodeFacts) -> Aligned:
    """Zeros in give zero out, but an operand that is broadcast reaches the padding too."""
    is_whole = len(set(facts.shapes.values())) == 1
    return elementwise(facts, PadValues.ZERO if is_whole else PadValues.FINITE)


def bounded(facts: NodeFacts) -> Aligned:
    return elementwise(facts, PadValues.FINITE)


def unbounded(facts: NodeFacts) -> Aligned:
    """Padding might become infinite or NaN, or be divided by."""
    return elementwise(facts, PadValues.UNSAFE)


def by_scalar(is_safe: Callable[[Any], bool]) -> Row:
    """Div and Pow keep zeros only with certain constants on their right."""

    def rule(facts: NodeFacts) -> Aligned:
        right = facts.constant(1)
        is_known = right and right.size == 1 and right.shape != facts.shape(facts.result)
        return scaling(facts) if is_known and is_safe(facts.values(1)[0]) else unbounded(facts)

    return rule


dividing = by_scalar(lambda divisor: abs(divisor) > 0)
raising = by_scalar(lambda exponent: exponent in (1, 2, 3))


def along(
    facts: NodeFacts,
    axes: Sequence[int],
    restate: Restate | None = None,
    padding: PadValues = PadValues.ZERO,
    inputs: Sequence[int] = (0,),
) -> Aligned:
    """The outputs have the inputs' axes, and the operator works along some of them."""
    shapes = {port: facts.shape(port) for port in (*inputs, *facts.outputs)}
    frame = shapes[inputs[0]]
    if any(len(shape) != len(frame) for shape in shapes.values()):
        raise Unknown
    return Aligned(frame, shapes, padding, axes, restate)


def joining(
    facts: NodeFacts, axis: int, whole: int, parts: Sequence[int], restate: Restate | None = None
) -> Aligned:
    """Concat and Split. Along a blocked axis, only the last part may end inside a block."""
    rule = along(facts, [axis], restate, inputs=[whole, *parts])
    sizes = cast(Dims, [facts.shape(port)[axis] for port in parts[:-1]])
    return replace(rule, takes_blocks=lambda _, block: not any(size % block for size in sizes))


def reducing(
    facts: NodeFacts,
    axes: Sequence[int],
    restate: Restate | None = None,
    padding: PadValues = PadValues.ZERO,
    *,
    ignores_zeros: bool = False,
) -> Aligned:
    """A reduction across blocks takes in their padding: there must be none, or none that counts."""
    frame, result = facts.shape(0), facts.shape(facts.result)
    kept = tuple(axis for axis in range(len(frame)) if axis not in axes)
    if len(result) not in (len(frame), len(kept)):
        raise Unknown

    def takes_blocks(axis: int, block: int) -> bool:
        size = cast(int, frame[axis])
        return size % block == 0 or (ignores_zeros and size > 1)

    return Aligned(
        frame,
        {0: frame, facts.result: result},
        padding,
        axes,
        restate,
        axes={facts.result: kept} if len(result) < len(frame) else None,
        spreads=True,
        takes_blocks=takes_blocks,
    )


def regrouping(facts: NodeFacts) -> Regrouped | None:
    before, after = facts.shape(0), facts.shape(facts.result)
    if is_solid(before) and is_solid(after) and all(map(facts.constant, facts.inputs[1:])):
        return Regrouped({0: before, facts.result: after})
    return None
