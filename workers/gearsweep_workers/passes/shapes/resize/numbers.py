"""Sizes that hide in arithmetic, where every shape works if they are left alone."""

import math
from collections import defaultdict
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from functools import partial
from itertools import combinations

import numpy as np

from gearsweep_workers.ir.dtypes import FLOATS, INTEGERS, DType
from gearsweep_workers.ir.graph import Node
from gearsweep_workers.ir.tensors import Tensor
from gearsweep_workers.ops.operators import family
from gearsweep_workers.passes.shapes.resize.readings import STAYS, counts
from gearsweep_workers.passes.shapes.resize.rules import KEEP_VALUES
from gearsweep_workers.passes.shapes.resize.sizes import Size, product
from gearsweep_workers.passes.shapes.resize.tracer import Axes, SizeTracer

MOST_NUMBERS = 8
"""A constant of up to so many elements may be a list of sizes, as [w, h, w, h] is."""
_Form = Callable[[float], float]
_PLAIN: Mapping[str, _Form] = {"": lambda n: n, "one less than ": lambda n: n - 1}
_ANYWHERE: Mapping[str, _Form] = {
    **_PLAIN,
    "the root of ": np.sqrt,
    "Bessel's correction for ": lambda n: n / (n - 1),
}
_NEARBY: Mapping[str, _Form] = {
    **_ANYWHERE,
    "half of ": lambda n: n / 2,
    "the middle of ": lambda n: (n - 1) / 2,
    "the logarithm of ": np.log,
    "the binary logarithm of ": np.log2,
}
_IF_LONG: Mapping[str, _Form] = {
    "one more than ": lambda n: n + 1,
    "twice ": lambda n: 2 * n,
    "the square of ": lambda n: n * n,
    "a full turn over ": lambda n: math.tau / n,
    "half a turn over ": lambda n: math.pi / n,
}
"""For a short axis, these would match nearly every small number."""
_SHORTEST_LONG = 8
_SMALLEST_TELLING = 5
_EVERYDAY = (1, 2, math.sqrt(2))
_LARGEST_USUAL_SIZE = 2048
_LARGEST_EPSILON = 1e-3
_SMALLEST_MASK = 1e4
_FARTHEST_SOFTMAX = 10
_PRECISION: Mapping[int, float] = {DType.FLOAT16: 1e-3, DType.BFLOAT16: 8e-3}
_SCALINGS = family("Div Mul")
_INTEGER_LAYERS = family("ConvInteger MatMulInteger")


class Numbers:
    """Checks the constants that nodes compute with against the sizes that have changed."""

    def __init__(self, tracer: SizeTracer, nodes: Sequence[Node]) -> None:
        self._tracer = tracer
        self._makers = {name: node for node in nodes for name in node.outputs}
        self._readers: dict[str, list[Node]] = defaultdict(list)
        for node in nodes:
            for name in node.inputs:
                self._readers[name].append(node)
        tensors = dict.fromkeys(
            tuple(axes) for n, axes in tracer.axes.items() if n in tracer.from_data
        )
        sizes = (s for axes in tensors for s in _changed(axes) if s.old >= _SMALLEST_TELLING)
        self._anywhere = list({tracer.describe(size): size for size in sizes}.values())

    def read(self, node: Node, name: str, tensor: Tensor, counted: Axes) -> Tensor | None:
        """Return a constant as it is read at the new sizes, or None if it holds no size.

        `counted` are the axes along which the node's other operands are positions or sums.
        """
        if tensor.dtype not in FLOATS | INTEGERS or tensor.data is None:
            return None
        values, is_doubted = tensor.tolist(), False
        period = 2 if values == values[:2] * (len(values) // 2) else len(values)  # [w, h, w, h]
        for at, value in enumerate(values):
            number = _Number(abs(float(value)), tensor.dtype)
            if not 0 < number.value < math.inf:
                continue
            with np.errstate(all="ignore"):
                likely, others = self._readings(node, number, counted, is_alone=period <= 2)
            if likely or others:
                place = f"{name!r}" if len(values) == 1 else f"{name!r}[{at % period}]"
                new = self._tracer.readings.choose(
                    f"{node} reads {place} = {value:g}, which may stand for a size",
                    number.without_noise(likely | {STAYS: number.value} | others),
                    has_likelier=len(set(likely.values())) < 2,
                )
                values[at], is_doubted = math.copysign(new, value), True
        return Tensor.of(np.reshape(values, tensor.shape), tensor.dtype) if is_doubted else None

    def _readings(
        self, node: Node, number: "_Number", counted: Axes, *, is_alone: bool
    ) -> tuple[dict[str, float], dict[str, float]]:
        """Return the readings that are likelier than that it stays, and those that are not."""
        tracer, output = self._tracer, node.outputs[0]
        axes, lost = tracer.axes.get(output, ()), tracer.reduced.get(output, ())
        counts_along = [*_changed(counted), product(counted)] if counted else []
        if self._is_explained(node, number, [*axes, *lost], counted):
            return {}, {}
        if not any(size.moves for size in (*counted, *lost)) and self._dequantises(node):
            return {}, {}
        nearby = [*counts_along, *_changed(lost), *_changed(axes)]
        long = [size for size in nearby if size.old >= _SHORTEST_LONG]
        others = self._among(number, nearby, _NEARBY) | self._among(number, long, _IF_LONG)
        if number.whole >= _SMALLEST_TELLING or number.value % 1:
            others |= self._among(number, self._anywhere, _ANYWHERE)
        likely = self._among(number, counts_along, _PLAIN)
        if not (self._among(number, nearby, _PLAIN) or number.is_(2)):
            related = counts_along or [size for size in long if number.is_in_ratio(size.old)]
            related += [size for size in self._anywhere if is_alone and number.rescales(size.old)]
            others |= dict(self._shares(number, related))
        return likely, others

    def _among(
        self, number: "_Number", sizes: Axes, forms: Mapping[str, _Form]
    ) -> dict[str, float]:
        return {
            f"is {text}{self._tracer.describe(size)}": number.as_(form, size)
            for text, form in forms.items()
            for size in sizes
            if size.old > 1 and number.is_(form(size.old))
        }

    def _shares(self, number: "_Number", sizes: Axes) -> Iterator[tuple[str, float]]:
        for size in sizes:
            name, growth = self._tracer.describe(size), np.float64(size.now) / size.old
            if number.value % 1 == 0 and number.value < size.old:
                yield from counts(int(number.value), size.old, size.now, name).items()
            if not number.is_an_integer or number.value >= size.old:
                yield f"grows with {name}", number.value * growth
                yield f"shrinks as {name} grows", number.value / growth

    def _is_explained(self, node: Node, number: "_Number", axes: Axes, counted: Axes) -> bool:
        """Say whether the nodes around a number show what it is for."""
        is_scaling, is_a_count = node.op in _SCALINGS, any(number.is_(s.old) for s in counted)
        if number.is_(1) or (any(map(number.is_, _EVERYDAY)) and not is_a_count):
            return True
        if node.op == "Pow":
            return not is_a_count and number.is_(3)
        if not is_scaling and not _LARGEST_EPSILON < number.value < _SMALLEST_MASK:
            return number.is_round or number.value > np.iinfo(np.int32).max
        if is_scaling and not counted and number.scales(axes) and self._feeds_a_softmax(node):
            return True
        return self._is_in_an_activation(node, number) or self._is_a_stride(node, number, counted)

    def _dequantises(self, node: Node) -> bool:
        """The bias and the scale of an integer layer: `Cast(ConvInteger(x, w) + bias) * scale`."""

        def comes_from(name: str, passed: Container[str]) -> bool:
            if (maker := self._makers.get(name)) is None:
                return False
            if maker.op == "DynamicQuantizeLinear":
                return name == maker.outputs[1]  # The data's scale, which the weights' joins.
            if maker.op == "Add" and maker.op in passed:
                return any(comes_from(each, ()) for each in maker.inputs)
            if maker.op == "Cast" and maker.op in passed:
                return comes_from(maker.inputs[0], {"Add"})
            return maker.op in _INTEGER_LAYERS

        passed = {"Cast"} if node.op == "Mul" else ()
        return node.op in ("Add", "Mul") and any(comes_from(name, passed) for name in node.inputs)

    def _is_in_an_activation(self, node: Node, number: "_Number") -> bool:
        """ReLU6, and the hard sigmoid and swish that are made of it: x * clip(x + 3, 0, 6) / 6."""

        def makers(node: Node) -> list[Node]:
            return [self._makers[name] for name in node.inputs if name in self._makers]

        if node.op == "Add" and number.value == 3:
            near = self._readers[node.outputs[0]]
        elif node.op in _SCALINGS and number.is_(6):
            near = [each for maker in makers(node) for each in (maker, *makers(maker))]
        else:
            near = [node] * (number.value == 6)
        argument = self._tracer.argument
        clips = (each for each in near if each.op == "Clip")
        return any((argument(clip, "min"), argument(clip, "max")) == ([0], [6]) for clip in clips)

    def _feeds_a_softmax(self, node: Node) -> bool:
        front = {node}
        for _ in range(_FARTHEST_SOFTMAX):
            front = {
                each for one in front for each in self._readers[one.outputs[0]] if each.outputs
            }
            if any(each.op == "Softmax" for each in front):
                return True
            front = {each for each in front if each.op in KEEP_VALUES | {"Einsum", "MatMul"}}
        return False

    def _is_a_stride(self, node: Node, number: "_Number", counted: Axes) -> bool:
        """A stride of 8 may also be the size of its map. Offsets on a grid then tell it apart."""
        output = node.outputs[0]
        axes = [*self._tracer.axes.get(output, ()), *counted]
        atoms = [atom for size in axes for atom in size.atoms()]
        if not any(atom.root and number.value * atom.old == atom.root.old for atom in atoms):
            return False
        is_on_a_grid = counted and output in self._tracer.from_data and not number.is_an_integer
        is_a_size = any(number.is_(size.old) for size in _changed(axes))
        return node.op not in ("Div", "Mod") and bool(is_on_a_grid or not is_a_size)


class _Number:
    """A constant, which may as well be the reciprocal of what it stands for."""

    def __init__(self, value: float, dtype: int) -> None:
        self.value, self.is_an_integer = value, dtype in INTEGERS
        self._tolerance = _PRECISION.get(dtype, 1e-6)

    @property
    def whole(self) -> float:
        return max(self.value, 1 / self.value)

    @property
    def is_round(self) -> bool:
        return self.is_(10.0 ** round(math.log10(self.value)))

    def is_(self, other: float) -> bool:
        sides = self.value, 1 / self.value
        return any(math.isclose(side, other, rel_tol=self._tolerance) for side in sides)

    def as_(self, form: _Form, size: Size) -> float:
        """Return what it becomes, given that it is that function of a size."""
        old, new = form(size.old), form(np.float64(size.now))
        if new == old:
            return self.value
        return float(new if math.isclose(self.value, old, rel_tol=self._tolerance) else 1 / new)

    def without_noise(self, readings: Mapping[str, float]) -> dict[str, float]:
        """Give one value to the readings that differ only by the constant's rounding."""
        known, is_close = (
            [self.value, *readings.values()],
            partial(math.isclose, rel_tol=self._tolerance),
        )
        return {
            reading: next((each for each in known if is_close(each, new)), new)
            for reading, new in readings.items()
        }

    def is_in_ratio(self, size: int) -> bool:
        """Say whether it is a whole multiple or a whole part of a size."""
        if self.is_round or self.whole > np.iinfo(np.int32).max:
            return False
        is_a_part = self.value > 2 and self.value % 1 == 0 and size % self.value == 0
        return is_a_part or self.is_(round(self.whole / size) * size)

    def rescales(self, size: int) -> bool:
        """Say whether it is the ratio of a size to a usual one, as in w/100 or 640/w."""
        if self.is_(float(f"{self.value:.0e}")) or self.is_(2.0 ** round(math.log2(self.value))):
            return False  # As 0.2 or 1/8, it would be such a ratio for most sizes.
        usual = (round(size * self.value), round(size / self.value))
        return any(
            0 < each <= _LARGEST_USUAL_SIZE
            and 0 in (each % 10, each % 32)
            and self.is_(each / size)
            for each in usual
        )

    def scales(self, axes: Axes) -> bool:
        """Say whether it is attention's scale, or half of it, for an axis that stays."""
        stay = [size.old for size in axes if size.old > 1 and not size.moves]
        return any(self.is_(old**power) for old in stay for power in (0.5, 0.25))


def _changed(axes: Axes) -> Iterator[Size]:
    """Yield the sizes that change among some axes: each, its atoms, and areas and volumes, of
    which only one side need change."""
    sides = [
        size for size in axes if size.old > 1 and (size.moves or any(a.root for a in size.atoms()))
    ]
    areas = (product(some) for count in (2, 3) for some in combinations(sides, count))
    atoms = (atom for size in sides for atom in size.atoms())
    return (size for size in (*sides, *atoms, *areas) if size.moves)
