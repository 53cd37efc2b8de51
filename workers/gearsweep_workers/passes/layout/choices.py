"""What each operator of a network may do on a target: its rules, or the plan that it must have."""

from collections.abc import Callable, Sequence
from functools import cached_property
from itertools import starmap

from gearsweep_workers.ir.dtypes import Shape
from gearsweep_workers.ops.operators import NotConstant
from gearsweep_workers.packing.names import ND, PLAIN, named_layout
from gearsweep_workers.packing.recipes import BLOCKED, Layout, as_is, is_filter_format, is_solid
from gearsweep_workers.passes.layout.families import NodeFacts
from gearsweep_workers.passes.layout.network import Network, Operator
from gearsweep_workers.passes.layout.rules import UNCHANGED, Aligned, LayoutPlan, LayoutRule, Wished
from gearsweep_workers.passes.layout.target import Target, Wish


class LayoutChoices:
    def __init__(
        self, network: Network, target: Target, can_store: Callable[[str, Layout], bool]
    ) -> None:
        self.network = network
        self.target = target
        self.refusers: set[Operator] = set()
        """The operators that could not take a layout that reached them."""
        self.stored_as: dict[str, tuple[str, Layout]] = {}
        """The value and the layout behind each name that rewriting has made."""
        self.can_store = can_store
        self._held: dict[tuple[Operator, Layout, LayoutRule], bool] = {}
        self._rules: dict[Operator, Sequence[LayoutRule]] = {}

    def grant_wishes(self) -> list[Operator]:
        """Fix the operators that must have the target's formats, and return any that cannot."""
        denied = []
        for operator in self.network.operators if self.target.wishes else ():
            wish = self._wish(operator)
            if wish and not wish.optional:
                operator.is_fixed = True
                wished = self._wished(operator, wish)
                if wished is None:
                    denied.append(operator)
                elif any(layout != as_is(len(layout.order)) for layout in wished.layouts.values()):
                    operator.plan = wished.plan
        return denied

    def offer(self, operator: Operator, port: int, layout: Layout) -> LayoutPlan | None:
        """Return a plan for an operator that has one of its ports in a layout."""
        if layout == as_is(len(layout.order)):
            return UNCHANGED
        for rule in self.rules(operator):
            if plan := rule.offer(port, layout):
                key = (operator, plan.frame, rule)
                if key not in self._held:  # A wide Concat is asked by each of its inputs.
                    self._held[key] = self._can_hold(operator, plan)
                if self._held[key]:
                    return plan
        self.refusers.add(operator)
        return None

    def rules(self, operator: Operator) -> Sequence[LayoutRule]:
        if operator not in self._rules:
            own, wish = self._own_rule(operator), self._wish(operator)
            wished = self._wished(operator, wish) if wish else None
            self._rules[operator] = list(filter(None, (own, wished)))
        return self._rules[operator]

    def _can_hold(self, operator: Operator, plan: LayoutPlan) -> bool:
        stored = [(operator.values[port], layout) for port, layout in plan.layouts.items()]
        if not all(starmap(self.can_store, stored)):
            return False
        if not plan.frame.tiling or not isinstance(plan.rule, Aligned):
            return True
        # An operator that changes the type would have to change the block size as well.
        sizes = {self.target.c0(self.network.model.type(name).dtype) for name, _ in stored}
        return sizes == {plan.frame.tiling.c0} and not (
            plan.rule.sums_padding(plan.frame)
            and self.network.value(operator.values[0]) in self._dirty_values
        )

    def _own_rule(self, operator: Operator) -> LayoutRule | None:
        node, dialect = operator.node, self.network.dialect
        try:
            if operator.tie:
                return self._tie_rule(operator)
            if node and node.domain == dialect.domain and node.op in dialect.rules:
                return dialect.rules[node.op](NodeFacts(node, self.network.model))
        except NotConstant:
            pass
        return None

    def _tie_rule(self, operator: Operator) -> LayoutRule | None:
        assert operator.tie
        shapes: dict[int, Shape] = {}
        for port, name in enumerate(operator.values):
            shape = self.network.model.type(name).shape
            if shape is not None:
                shapes[port] = shape
            elif name:
                return None
        frame, axis = next(iter(shapes.values()), ()), operator.tie.stacked_axis
        if axis is None:
            if any(len(shape) != len(frame) for shape in shapes.values()):
                return None
            is_steady = len(set(shapes.values())) == 1
            return Aligned(frame, shapes, takes=lambda layout: is_steady or not layout.tiling)
        if len(shapes) < 2 or len(shapes[1]) != len(frame) - 1:
            return None
        axis %= len(frame)
        rest = tuple(other for other in range(len(frame)) if other != axis)
        return Aligned(
            frame, shapes, axes={1: rest}, takes=lambda layout: layout.order[axis] == axis
        )

    def _wish(self, operator: Operator) -> Wish | None:
        node, dialect = operator.node, self.network.dialect
        if node and node.op in self.target.wishes and node.domain == dialect.domain:
            return self.target.wishes[node.op] if node.op in dialect.roles else None
        return None

    def _wished(self, operator: Operator, wish: Wish) -> Wished | None:
        node, dialect = operator.node, self.network.dialect
        assert node
        roles, origins = dialect.roles[node.op], dialect.stated_formats(node, self.network.model)
        layouts, formats = {}, {}
        for port in roles.ports(len(node.inputs)):
            is_filter = port == roles.filter
            wanted = wish.filter if is_filter else wish.data
            groups = dialect.groups(node, self.network.model) if is_filter else 1
            found = self._first_fit(operator.values[port], origins.get(port, ND), wanted, groups)
            if found:
                formats["filter_format" if is_filter else "data_format"], layouts[port] = found
            elif wanted:
                return None
        return Wished(layouts, formats)

    def _first_fit(
        self, name: str, origin: str, wanted: Sequence[str], groups: int
    ) -> tuple[str, Layout] | None:
        """Prefer a format of the tensor's own rank to one that it must be given axes for."""
        dtype, shape, _ = self.network.model.type(name)
        if not shape:
            return None
        for storage in sorted(wanted, key=lambda storage: _rank(storage) not in (0, len(shape))):
            sub_format = groups if is_filter_format(storage) else 1
            layout = named_layout(origin, storage, len(shape), self.target.c0(dtype), sub_format)
            fits = layout and (layout.is_permutation or is_solid(shape))
            is_named = origin != ND or storage not in PLAIN
            if layout and fits and is_named and self.can_store(name, layout):
                return storage, layout
        return None

    @cached_property
    def _dirty_values(self) -> set[str]:
        """The values whose padding may not be zero, whichever operators end up blocked.

        Conversions and a target's own operators write zeros there.
        """
        network = self.network
        ties = (op.tie for op in network.operators if op.tie and not op.is_fixed)
        dirty = {place.value for tie in ties for place in tie.slots if place.is_written}
        for operator in network.operators:
            if not operator.node or operator.tie:
                continue
            rule = self._own_rule(operator)
            inputs = map(network.value, operator.node.inputs)
            if isinstance(rule, Aligned) and (rule.padding or not dirty.isdisjoint(inputs)):
                dirty.update(operator.node.outputs)
        return dirty


def _rank(storage: str) -> int:
    """Return the rank that a format is for, or 0 if it is for any."""
    return len(BLOCKED[storage].axes) if storage in BLOCKED else len(storage) * (storage != ND)
