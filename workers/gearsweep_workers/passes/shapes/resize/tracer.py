"""The size of each axis of each value, and what must change for the new sizes to hold."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from gearsweep_workers.contract.errors import Unsupported
from gearsweep_workers.ir.dtypes import Shape, Type, shape_text
from gearsweep_workers.ir.graph import Node
from gearsweep_workers.ir.tensors import Tensor
from gearsweep_workers.ops import operators
from gearsweep_workers.ops.builder import Builder
from gearsweep_workers.passes.shapes.resize.readings import STAYS, Readings
from gearsweep_workers.passes.shapes.resize.sizes import UNKNOWN_SIZE, Size, Solver
from gearsweep_workers.specialise.specialiser import Specialiser
from gearsweep_workers.specialise.typed_node import Fact, fact_of

Axes = Sequence[Size]
SizeRule = Callable[["SizeTracer", Node], Axes]
"""Relates the axes of a node's inputs, and returns those of its first output."""
Step = Callable[[], object]
LONGEST_PLAIN_COUNT = 2
_LARGEST_FILL = 4096
MEND = "export the model at that size, or with the dim open"


class SizeTracer(Builder):
    """Follows sizes through a source, beside a specialiser that has run it at its own sizes.

    Rules state relations, and leave steps for later: `guesses` settle what no reader has decided,
    and `edits` then rewrite nodes or raise doubts.
    """

    def __init__(self, old: Specialiser, readings: Readings) -> None:
        super().__init__(old.source)
        self.old = old
        self.readings = readings
        self.solver = Solver()
        self.axes: dict[str, Axes] = {}
        self.elements: dict[str, Sequence[Size | None]] = {}
        """For each small value that is computed from shapes, the elements that follow them."""
        self.from_shapes: set[str] = set()
        self.from_data: set[str] = set()
        self.reduced: dict[str, Axes] = {}
        """The axes that a value has just lost, by which it may yet be scaled or indexed."""
        self.tables: list[tuple[Node, str, Axes]] = []
        """Each reading of a constant as data, whose axes are free until they meet others."""
        self.padded: dict[Size, str] = {}
        """The sizes that a Pad made with constant amounts, and what it did."""
        self.slid_over: dict[Size, int] = {}
        """How much of a size a window with no padding of its own has used up."""
        self.pooled: dict[Size, Step] = {}
        """The sizes that a pool made which may have been adaptive, and a step that doubts it."""
        self.guesses: list[Step] = []
        self.edits: list[Step] = []
        self.rewritten: dict[Node, Node] = {}
        self.changes: list[tuple[Node, str]] = []

    # The source at its own sizes.

    def type(self, name: str) -> Type:
        return self.old.types[self.old.resolve(name)]

    def dims(self, name: str) -> list[int]:
        return [dim if isinstance(dim, int) else UNKNOWN_SIZE for dim in self.shape(name)]

    def shape(self, name: str) -> Shape:
        return self.type(name).shape or ()

    def tensor(self, name: str) -> Tensor | None:
        return self.old.constants.get(self.old.resolve(name))

    def input_named(self, node: Node, name: str) -> str:
        position = operators.input_positions(node.op, self.opset, node.domain).get(name)
        return "" if position is None else node.input(position)

    def argument(self, node: Node, name: str) -> list[Any] | None:
        value = self.input_named(node, name)
        known = {value: tensor} if (tensor := self.tensor(value)) else {}
        return operators.argument(node, name, self.opset, known)

    def number(self, node: Node, name: str) -> Any:
        """Return an argument that is one number, or 0 where it is left out."""
        return (self.argument(node, name) or [0])[0]

    def live(self, node: Node, name: str) -> Mapping[int, Size]:
        """Return the elements of an argument that the model computes from shapes, by position."""
        elements = self.elements.get(self.input_named(node, name), ())
        return {at: size for at, size in enumerate(elements) if size}

    # Its sizes.

    @property
    def input_sizes(self) -> Axes:
        return [size for name in self.source.graph.inputs for size in self.axes[name]]

    def describe(self, size: Size) -> str:
        """Name a size by the source alone, as in "the 16 from axis 2 of 'x'"."""
        roots = {atom.root for atom in size.atoms()}
        origins = [
            f"axis {axis} of {name!r}"
            for name in self.source.graph.inputs
            for axis, root in enumerate(self.axes[name])
            if root in roots
        ]
        return f"the {size.old} from {' and '.join(origins) or 'a constant'}"

    def changed_sizes(self) -> Iterator[Size]:
        every = dict.fromkeys(size.found for axes in self.axes.values() for size in axes)
        return (size for size in every if size.moves)

    def read(self, node: Node, position: int = 0) -> Axes:
        """Return an input's axes. Each reader of a constant has its own, and may get a copy."""
        name = node.input(position)
        if name in self.axes:
            return self.axes[name]
        axes = [Size.free(dim) for dim in self.dims(name)]
        if name:
            self.tables.append((node, name, axes))
        return axes

    def unchanged(self, name: str) -> Axes:
        return [Size.fixed(dim) for dim in self.dims(name)]

    def fix(
        self, node: Node, sizes: Iterable[Size], why: str = "holds only for its own size"
    ) -> None:
        for size in sizes:
            self.solver.fix(size, f"{node} {why}")

    def give_up(self, node: Node, sizes: Axes, why: str) -> None:
        """Fix sizes that we cannot follow. That is no evidence, so their makers guess first."""
        self.fix(node, (size for size in sizes if not size.is_open), why)
        self.guesses.append(lambda: self.fix(node, sizes, why))

    def is_a_fill(self, name: str) -> bool:
        """Say whether some weights were not learned, like the ones of a sum or a box filter."""
        tensor = self.tensor(name)
        is_small = tensor and tensor.data is not None and 1 < tensor.size <= _LARGEST_FILL
        return bool(tensor and is_small and len(set(tensor.tolist())) == 1)

    def fix_by_weight(self, node: Node, sizes: Iterable[Size], weight: str) -> None:
        shape = shape_text(self.type(weight).shape)
        self.fix(node, sizes, f"has weights {weight!r} {shape} for each position")

    def fix_parameters(self, node: Node, sizes: Iterable[Size], names: Sequence[str]) -> None:
        """Fix some axes by a node's weights, and those of the weights where nodes compute them."""
        own = (size for name in names for size in self.axes.get(name, ()))
        self.fix_by_weight(node, [*sizes, *own], names[0])

    def equate(self, node: Node, first: Size, second: Size) -> None:
        self.solver.equate(first, second, f"{node} joins two axes")

    def broadcast(self, node: Node, operands: Sequence[Axes]) -> list[Size]:
        result = []
        for axis in range(-max(map(len, operands)), 0):
            sizes = [axes[axis] for axes in operands if len(axes) >= -axis]
            if long := [size for size in sizes if size.old != 1]:
                self.fix(node, (size for size in sizes if size.old == 1), "broadcasts an axis")
                for size in long[1:]:
                    self.equate(node, long[0], size)
            result.append(max(long or sizes, key=_how_telling))
        return result

    def inferred(self, node: Node, axis: int, size: Size, live: Iterable[Size] = ()) -> Size:
        """Return an axis of the output that ONNX's inference gives from that axis of the input."""

        def compute() -> int:
            facts = [self._fact(name) for name in node.inputs]
            dims = [size.now if at == axis else d for at, d in enumerate(self.dims(node.inputs[0]))]
            shape = tuple(None if dim == UNKNOWN_SIZE else dim for dim in dims)
            facts[0] = Type(self.type(node.inputs[0]).dtype, shape)
            types = self.old.memo.inference.output_types(node, tuple(facts))
            found = types[0].shape[axis] if types and types[0].shape else None
            if not isinstance(found, int):
                raise Unsupported(f"the new size of {node} cannot be inferred: {MEND}")
            return found

        return self.derived(node, self.dims(node.outputs[0])[axis], [size, *live], compute)

    def derived(self, node: Node, old: int, given: Axes, compute: Callable[[], int]) -> Size:
        size = Size(old, root=next((each.found.root for each in given if each.found.root), None))
        self.solver.derive(size, given, compute, f"{node} feeds a node of fixed size")
        return size

    def current(self, name: str) -> Tensor | None:
        """Return a small value as the source itself would compute it at the new sizes."""
        tensor = self.tensor(name)
        if not tensor or name not in self.elements:
            return tensor
        pairs = zip(self.elements[name], tensor.tolist(), strict=True)
        values = [size.now if size else old for size, old in pairs]
        return Tensor.of(values, tensor.dtype).reshaped(tensor.shape)

    def current_argument(self, node: Node, name: str) -> list[Any]:
        tensor = self.current(self.input_named(node, name))
        return tensor.tolist() if tensor else list(node.attrs[name])

    def _fact(self, name: str) -> Fact:
        tensor = self.current(name)
        return fact_of(tensor) if tensor else self.type(name)

    # What changes.

    def set_argument(self, node: Node, name: str, wanted: Callable[[list[Any]], list[int]]) -> None:
        """Once sizes are known, replace an argument by a function of what it would else be."""

        def edit() -> None:
            was = self.current_argument(node, name)
            if (values := wanted(list(was))) == was:
                return
            if given := self.input_named(node, name):  # Slice's bounds must all be of one type.
                tensor = Tensor.of(values, self.type(given).dtype)
                position = operators.input_positions(node.op, self.opset)[name]
                self.set_input(node, [position], tensor, f"its {name} {was} became {values}")
            else:
                self.set_attribute(node, name, tuple(values), f"its {name} {was} became {values}")

        self.edits.append(edit)

    def set_attribute(self, node: Node, name: str, value: Any, change: str) -> None:
        latest = self.rewritten.get(node, node)
        self.rewritten[node] = latest.replace(attrs={**latest.attrs, name: value})
        self.changes.append((node, change))

    def set_input(self, node: Node, positions: Sequence[int], tensor: Tensor, change: str) -> None:
        latest, constant = self.rewritten.get(node, node), self.constant(tensor)
        inputs = (constant if at in positions else name for at, name in enumerate(latest.inputs))
        self.rewritten[node] = latest.replace(tuple(inputs))
        self.changes.append((node, change))

    def guess(self, size: Size, finding: str, values: Callable[[], Mapping[str, int]]) -> None:
        """Give a size one of some readings, unless its readers decide it."""

        def guess() -> None:
            if size.new is None and (found := values()) and set(found.values()) != {size.old}:
                self.solver.assign(size, self.readings.choose(finding, found), finding)

        self.guesses.append(guess)

    def guess_last(self, size: Size, finding: str, values: Callable[[], Mapping[str, int]]) -> None:
        self.guesses.append(lambda: self.guess(size, finding, values))

    def doubt_if_alike(self, size: Size, finding: str, ratios: Sequence[float] = (1,)) -> None:
        """Doubt a size that nothing ties to the inputs, if one that changes is just as long, or
        in one of some ratios to it."""
        finding = f"{finding} of {size.old}, which may be a size that changes"

        def values() -> dict[str, int]:
            return {STAYS: size.old} | {
                f"follows {self.describe(other)}": int(other.now * ratio)
                for other in (self.changed_sizes() if size.is_open or not size.is_free else ())
                for ratio in ratios
                if other.old * ratio == size.old
            }

        def edit() -> None:
            if len(values()) > 1 and finding not in self.readings.doubts:
                self.readings.doubt(finding)

        if size.old > LONGEST_PLAIN_COUNT and size.is_free:
            self.guess_last(size, finding, values)
        if size.old > LONGEST_PLAIN_COUNT:
            self.edits.append(edit)

    def doubt_if_moved(self, sizes: Axes, finding: str, *readings: str, count: int = 0) -> None:
        """`count` is a number in the finding that may be a share of those sizes."""

        def edit() -> None:
            if any(size.moves for size in sizes):
                is_slight = all(0 < count * abs(s.now - s.old) < s.old for s in sizes if s.moves)
                self.readings.doubt(finding, *readings, is_slight=is_slight)

        self.edits.append(edit)


def _how_telling(size: Size) -> tuple[bool, ...]:
    atoms = list(size.atoms())
    return (
        size.old == UNKNOWN_SIZE,
        size.moves,
        not any(atom.is_open for atom in atoms),
        any(atom.root for atom in atoms),
    )
