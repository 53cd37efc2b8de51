"""Carrying a value that float16 cannot hold as value / 2^shift, until what it gives fits again.

A square or a sum starts it. An operator passes it on if its result is a power of its inputs, as
in sqrt(x / 4) = sqrt(x) / 2. Any other gets the true value.
"""

import math
from collections.abc import Mapping
from dataclasses import replace

from gearsweep_workers.ir.dtypes import DType
from gearsweep_workers.ir.graph import Model, Node
from gearsweep_workers.ir.tensors import Tensor
from gearsweep_workers.ops.builder import Builder
from gearsweep_workers.ops.operators import MOVES, family
from gearsweep_workers.passes.precision.ranges import LARGEST, MARGIN
from gearsweep_workers.passes.rescale.rows import FUSED_NORMS, ROOM, epsilon_of, power_of

SUMS = family("CumSum ReduceL1 ReduceL2 ReduceSum ReduceSumSquare")
_ALIKE = (SUMS | MOVES).union(
    family(
        """Abs Add AveragePool Clip Concat GlobalAveragePool GlobalMaxPool LeakyRelu Max MaxPool
        Mean Min Neg ReduceMax ReduceMean ReduceMin Relu Sub Sum Where"""
    )
) - {"Pad"}
"""If all their floats are scaled alike, so is their result."""
_SECOND_POWERS = {"Div": -1, "MatMul": 1, "Mul": 1}
_LARGEST_STEP = 14
"""A factor must be a normal float16 itself."""


def is_too_large(peak: float) -> bool:
    return peak * MARGIN > LARGEST[DType.FLOAT16]


def inner_peak(node: Node, model: Model, peaks: Mapping[str, float]) -> float:
    """Return the largest square or sum that a node works with, if it is a norm, square or sum."""
    given, made = (peaks.get(names[0], 0.0) for names in (node.inputs or [""], node.outputs))
    if node.qualified_op in FUSED_NORMS:
        return given**2
    if node.qualified_op in SUMS or power_of(node, model) == 2:
        return made**2 if node.op == "ReduceL2" else made
    return 0.0


class PowerScaler(Builder):
    def __init__(self, source: Model, peaks: Mapping[str, float]) -> None:
        """`peaks` has the largest magnitude of each float32 value, as measured."""
        super().__init__(source)
        self.constants, self._peaks = dict(source.constants), peaks
        self._forms: dict[str, dict[float, str]] = {}
        """For each value that has them, its forms by their shifts. The first is as it was made."""
        self.too_large: list[str] = []
        """The values that had to be restored, though they do not fit."""

    def model(self) -> Model:
        graph = self.source.graph
        for node in graph.nodes:
            start = inner_peak(node, self.source, self._peaks)
            if not (is_too_large(start) or any(map(self._shift, node.reads()))):
                self.add(node)
            elif not self._add_scaled(node, _room_for(start)):
                for name in node.reads():
                    self._form(name, 0)
                self.add(node)
        for name in graph.outputs:
            self._form(name, 0)
        if not self._forms:
            return self.source
        return self.as_model(replace(graph, nodes=self.nodes), self.source.types)

    def _add_scaled(self, node: Node, inner: float) -> bool:
        """Add a node in a form whose values all fit, or return False if it has none."""
        op, first = node.qualified_op, node.input(0)
        floats = [name for name in node.inputs if self.source.type(name).dtype == DType.FLOAT]
        has_fixed_bounds = op == "Clip" and node.attrs  # Before opset 11.
        if not floats or has_fixed_bounds or (any(node.outputs[1:]) and op != "Split"):
            return False
        least = max(map(self._least_shift, floats if op in _ALIKE else [first]))
        wanted = max(map(self._least_shift, node.outputs))
        power = 2 if op == "ReduceSumSquare" else power_of(node, self.source)
        if op in FUSED_NORMS:
            shifts, made = {first: (shift := inner / 2)}, 0.0
            if epsilon := epsilon_of(node):
                node = node.replace(attrs={**node.attrs, "epsilon": epsilon / 4**shift})
        elif op == "Log" and least:
            logs = self.op("Log", self._form(first, least))
            offset = self.constant(least * math.log(2), DType.FLOAT)
            self.add(Node("Add", (logs, offset), node.outputs, name=node.name))
            return True
        elif power:
            shifts = {first: max(least, wanted / power)}
            made = shifts[first] * power
        elif op in _ALIKE and (inner or any(map(self._least_shift, filter(self._shift, floats)))):
            made = max(least, wanted, inner / 2 if op == "ReduceL2" else 0)
            shifts = dict.fromkeys(floats, made)
        elif op in _SECOND_POWERS and first != (second := node.inputs[1]):
            own = self._shift(second)  # A quotient of two that are scaled alike is the true one.
            shifts = {second: own if op == "Div" else min(own, self._least_shift(second))}
            given = shifts[second] * _SECOND_POWERS[op]
            shifts[first] = max(least, wanted - given)
            made = shifts[first] + given
        else:
            return False
        inputs = tuple(self._form(name, shifts.get(name, 0)) for name in node.inputs)
        if made:
            self._forms |= {name: {made: self.fresh(f"{name}_scaled")} for name in node.outputs}
        outputs = tuple(self._forms[name][made] if made else name for name in node.outputs)
        self.add(node.replace(inputs, outputs))
        return True

    def _least_shift(self, name: str) -> float:
        return _room_for(self._peaks.get(name, 0.0))

    def _shift(self, name: str) -> float:
        return next(iter(self._forms.get(name, [0])))

    def _form(self, name: str, shift: float) -> str:
        """Return value / 2^shift. Only the true value has the value's own name."""
        if not (shift or name in self._forms):
            return name
        forms, own = self._forms.setdefault(name, {0: name}), self._shift(name)
        if shift not in forms:
            forms[shift] = self.fresh(f"{name}_scaled") if shift else name
            if tensor := self.constants.get(name):
                self.add_constant(forms[shift], Tensor.of(tensor.array() / 2**shift, tensor.dtype))
                return forms[shift]
            value, steps = forms[own], math.ceil(abs(own - shift) / _LARGEST_STEP)
            factor = self.constant(2.0 ** ((own - shift) / steps), DType.FLOAT)
            for _ in range(steps - 1):
                value = self.op("Mul", value, factor)
            self.add(Node("Mul", (value, factor), (forms[shift],)))
            if not shift and self._peaks.get(name, 0.0) > LARGEST[DType.FLOAT16]:
                self.too_large.append(name)
        return forms[shift]


def _room_for(peak: float) -> float:
    """Return an even shift, so that a root's is whole. It leaves room for louder inputs."""
    return 2 * math.ceil(math.log(peak / ROOM, 4) + 1) if is_too_large(peak) else 0
