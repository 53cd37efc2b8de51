"""Where the batch lies in each value, and the nodes that move it somewhere else."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

from gearsweep_workers.contract.errors import InvalidGear, Unsupported
from gearsweep_workers.ir.dtypes import Shape, Type, shape_text
from gearsweep_workers.ir.edits import defined_names, renamed
from gearsweep_workers.ir.graph import GE_DOMAIN, Graph, Model, Node
from gearsweep_workers.ops import operators
from gearsweep_workers.ops.builder import Builder


class BatchPlace(NamedTuple):
    """The batch's position. An axis that holds it splits as [outer, batch, inner].

    With batch 1 and 12 heads, an axis of 12 has outer 1 and inner 12.
    """

    axis: int
    outer: int = 1
    loose: bool = False
    """Set where a batch of 1 fits elsewhere equally well, as in [5,1,8] reshaped to [5,8]."""
    axis_dropped: bool = False
    """Set where the model has done away with its batch axis, and we only keep samples apart."""


IN_FRONT = BatchPlace(0, loose=True)
"""Where a batch of 1 goes when nothing says where it belongs."""
BatchRule = Callable[["BatchTracer", Node], None]


class NotStatic(Exception):
    """A rule needs a size that depends on the data."""


class NoRule(Exception):
    """No rule covers this operator, or this form of it."""


class MixesSamples(InvalidGear):
    def __init__(self, finding: str, size: int) -> None:
        super().__init__(f"{finding}, so the model only holds for a batch of {size}")
        self.finding = finding


class BatchTracer(Builder):
    """Copies a graph that is static at the source's batch size, for another batch size.

    Shapes here are always those at the source's batch size; `grown` gives the new ones.
    """

    def __init__(
        self, source: Model, source_size: int, size: int, rules: Mapping[str, BatchRule]
    ) -> None:
        super().__init__(source)
        self.constants = dict(source.constants)
        self.source_size = source_size
        self.size = size
        self.places: dict[str, BatchPlace] = {}
        self.carried: dict[str, BatchPlace | None] = {}
        """The values that loops carry, and the place that each was first asked to have."""
        self.copies: dict[str, list[str]] = {}
        """Each sample's own value, for what copied nodes give. Those that join have a place too."""
        self.copied: list[Node] = []
        self.copy_types: dict[str, Type] = {}
        self._rules = rules
        self._new_shapes: dict[str, tuple[int, ...]] = {}
        self._producers = source.producers()

    def trace(self, node: Node) -> None:
        reads = node.reads()
        try:
            if any(map(self.is_apart, reads)):
                self.per_sample(node)
            elif not self.places.keys().isdisjoint(reads):
                self._apply_rule(node)
            elif not operators.is_random(node) or node.op == "Dropout":
                self.add(node)
            elif self._can_draw_per_sample(node):
                self.per_sample(node)
            else:
                raise Unsupported(f"{node} draws noise for one batch, which all would then share")
        except NoRule:
            raise Unsupported(
                f"{node} has no batch rule: export the model with an open batch size"
            ) from None
        except (NotStatic, operators.NotConstant):
            raise self.depends_on_data(node) from None

    def _can_draw_per_sample(self, node: Node) -> bool:
        noise = self.source.type(node.outputs[0])
        has_batch_axis = noise.is_static and noise.dims[:1] == (1,) and self.source_size == 1
        return has_batch_axis and "seed" not in node.attrs  # Seeded copies would all draw alike.

    def _apply_rule(self, node: Node) -> None:
        try:
            if node.qualified_op not in self._rules:
                raise NoRule
            self._rules[node.qualified_op](self, node)
        except InvalidGear:
            inputs = self.places.keys() & node.inputs
            is_one_samples = any(map(self.is_movable, inputs)) or self._only_decides(node)
            if self.source_size > 1 or node.graphs or not is_one_samples:
                raise
            self.per_sample(node)
        except (NoRule, NotStatic, operators.NotConstant):
            if self.source_size > 1 or node.domain == GE_DOMAIN:
                raise
            self.per_sample(node)

    def _only_decides(self, node: Node) -> bool:
        """Say whether a node serves only to choose branches, as the sum in `if x.sum() > 0`."""
        return self._in_results.isdisjoint(node.outputs)

    @cached_property
    def _in_results(self) -> set[str]:
        """The values that reach an output in some other way than as the condition of an If."""
        found = {name for graph in self.source.graph.all_graphs() for name in graph.outputs}
        for node in reversed(list(self.source.graph.walk())):
            if not found.isdisjoint(node.outputs) and node.qualified_op != "If":
                found.update(filter(None, node.inputs))
        return found

    def is_apart(self, name: str) -> bool:
        """Say whether the samples' values cannot be joined, being scalars or of unknown sizes."""
        return name in self.copies and name not in self.places

    def forget(self, names: Iterable[str]) -> None:
        for name in names:
            self.places.pop(name, None)
            self.copies.pop(name, None)

    def is_movable(self, name: str) -> bool:
        """Say whether a batch of 1 has no axis of its own, along which samples could be mixed."""
        place = self.places[name]
        return place.loose or (self.source_size == 1 and self.shape(name)[place.axis] != 1)

    def per_sample(self, node: Node) -> None:
        """Add one copy of a node for each sample, where the source's batch is 1."""
        alone = Graph([node], (), ())
        defined = list(defined_names(alone))
        self.forget(defined)
        batched = (name for name in node.reads() if name in self.places or name in self.copies)
        own = {name: self._samples(name) for name in dict.fromkeys(batched)}
        own |= {name: [self.fresh(name) for _ in range(self.size)] for name in defined}
        for sample in range(self.size):
            names = {name: values[sample] for name, values in own.items()}
            self.copy_types |= {new: self.source.type(old) for old, new in names.items()}
            self.add(renamed(alone, names, f"_sample_{sample}").nodes[0])
        self.copied.append(node)
        for name in filter(None, node.outputs):
            self.copies[name], value = own[name], self.source.type(name)
            if value.is_static and value.dims and value.dims[0] and not value.composite:
                self.add(Node("Concat", tuple(own[name]), (name,), {"axis": 0}))
                self.places[name] = BatchPlace(0, loose=True, axis_dropped=value.dims[0] != 1)

    def _samples(self, name: str) -> list[str]:
        if name in self.copies:
            return self.copies[name]
        if self.places[name].outer > 1:
            name = self.moved(name, BatchPlace(0))
        axis = self.places[name].axis
        sizes = [self.size_along(name, axis)] * self.size
        return list(self.op_with_outputs("Split", self.size, name, axis=axis, split=sizes))

    def depends_on_data(self, node: Node) -> Unsupported:
        return Unsupported(
            f"the batch cannot be traced through {node}, whose sizes are unknown or depend on the "
            "data: export the model with an open batch size"
        ).at(next(filter(None, node.outputs), ""))

    def mixes_samples(self, node: Node) -> MixesSamples:
        held = [
            f"{shape_text(self.shape(name))} with the batch on axis {self.places[name].axis}"
            for name in dict.fromkeys(node.reads())
            if name in self.places
        ]
        finding = f"{node} mixes the samples of its input {' and '.join(held[:3])}"
        return MixesSamples(finding, self.source_size)

    def shape(self, name: str) -> Shape:
        shape = self._new_shapes.get(name, self.source.type(name).shape)
        if shape is None:
            raise NotStatic
        return shape

    def dims(self, name: str) -> tuple[int, ...]:
        value = Type(shape=self.shape(name))
        if not value.is_static:
            raise NotStatic
        return value.dims

    def size_along(self, name: str, axis: int) -> int:
        size = self.shape(name)[axis]
        if not isinstance(size, int):
            raise NotStatic
        return size

    def scaled(self, size: int) -> int:
        return size // self.source_size * self.size

    def grown(self, dims: Sequence[int], axis: int) -> list[int]:
        return [self.scaled(size) if at == axis else size for at, size in enumerate(dims)]

    def elements_before(self, name: str) -> int:
        """Return how many blocks precede the batch in memory, which no reshape changes."""
        place = self.places[name]
        return math.prod(self.dims(name)[: place.axis]) * place.outer

    def exposed(self, name: str, *, last: bool = False) -> str:
        """Return a value of batch size 1 with the new batch as an extra first or last axis."""
        dims = self.dims(name)
        if name not in self.places:
            shape = (*dims, 1) if last else (1, *dims)
            repeats = [*(1 for _ in dims), self.size] if last else [self.size, *(1 for _ in dims)]
            return self.op("Tile", self.reshape(name, shape), repeats=repeats)
        before = self.elements_before(name)
        after = math.prod(dims) // before
        if (after if last else before) > 1:
            blocks = self.reshape(name, (before, self.size, after))
            name = self.op("Transpose", blocks, perm=(0, 2, 1) if last else (1, 0, 2))
        return self.reshape(name, (*dims, self.size) if last else (self.size, *dims))

    def absorbed(
        self, value: str, dims: tuple[int, ...], place: BatchPlace, *, last: bool = False
    ) -> str:
        """Undo `exposed`, putting the batch at the given place."""
        before = math.prod(dims[: place.axis]) * place.outer
        after = math.prod(dims) // before
        if last and after > 1:
            blocks = self.reshape(value, (before, after, self.size))
            value = self.op("Transpose", blocks, perm=(0, 2, 1))
        elif not last and before > 1:
            blocks = self.reshape(value, (self.size, before, after))
            value = self.op("Transpose", blocks, perm=(1, 0, 2))
        return self._placed(self.reshape(value, self.grown(dims, place.axis)), dims, place)

    def moved(self, name: str, place: BatchPlace) -> str:
        """Return a value of batch size 1 with the batch at another place."""
        dims = self.dims(name)
        if self.elements_before(name) == math.prod(dims[: place.axis]) * place.outer:
            return self._placed(self.reshape(name, self.grown(dims, place.axis)), dims, place)
        return self.absorbed(self.exposed(name), dims, place)

    def conformed(self, name: str, place: BatchPlace, size: int, node: Node) -> str:
        """Return a value with the batch at the given place, on an axis of the given size."""
        current, own = self.places.get(name), self.size_along(name, place.axis)
        target = place if own == size else BatchPlace(place.axis, loose=place.loose)
        if current is None:
            name = self._repeated_per_sample(name, target, node)
        elif current[:2] != target[:2]:
            if self.source_size > 1 or not (current.loose or current.axis == target.axis):
                raise self.mixes_samples(node)
            name = self.moved(name, target)
        return name if own == size else self._broadcast(name, place, size)

    def _placed(self, name: str, dims: tuple[int, ...], place: BatchPlace) -> str:
        self._new_shapes[name], self.places[name] = dims, place
        return name

    def _tiled(self, name: str, place: BatchPlace, split: list[int], repeats: list[int]) -> str:
        """Tile the [outer, batch, inner] parts of one axis."""
        dims = self.dims(name)
        before, after = dims[: place.axis], dims[place.axis + 1 :]
        if split[0] == repeats[0] == split[2] == repeats[2] == 1:
            split, repeats = split[1:2], repeats[1:2]
        ones = [1] * len(before), [1] * len(after)
        parts = self.reshape(name, (*before, *split, *after)) if len(split) > 1 else name
        tiled = self.op("Tile", parts, repeats=[*ones[0], *repeats, *ones[1]])
        size = math.prod(split) * math.prod(repeats)
        return self.reshape(tiled, (*before, size, *after)) if len(split) > 1 else tiled

    def _broadcast(self, name: str, place: BatchPlace, size: int) -> str:
        dims = self.dims(name)
        repeats = [place.outer, 1, size // place.outer]
        tiled = self._tiled(name, place, [1, self.size, 1], repeats)
        return self._placed(tiled, (*dims[: place.axis], size, *dims[place.axis + 1 :]), place)

    def _repeated_per_sample(self, name: str, place: BatchPlace, node: Node) -> str:
        """Give each sample a copy of something such as a class token or an initial state."""
        dims, step = self.dims(name), self.source_size
        inner = dims[place.axis] // (place.outer * step)
        if step > 1:
            if name in self.carried:  # Its loop then traces the body again, with a batch in it.
                self.carried[name] = place
            elif not self._is_same_for_all_samples(name, place):
                raise InvalidGear(
                    f"{node} reads {name!r}, which differs between the {step} samples of a "
                    f"batch, so the model only holds for a batch of {step}"
                )
            first = [
                block * step * inner + at for block in range(place.outer) for at in range(inner)
            ]
            name = self.op("Gather", name, indices=first, axis=place.axis)
            self._new_shapes[name] = (*dims[: place.axis], len(first), *dims[place.axis + 1 :])
        tiled = self._tiled(name, place, [place.outer, 1, inner], [1, self.size, 1])
        return self._placed(tiled, dims, place)

    def _is_same_for_all_samples(self, name: str, place: BatchPlace) -> bool:
        dims = self.dims(name)
        if name in self.constants:
            before = math.prod(dims[: place.axis]) * place.outer
            samples = self.constants[name].array().reshape(before, self.source_size, -1)
            return bool((samples == samples[:, :1]).all())
        node = self._producers.get(name)
        if node and node.qualified_op in ("Expand", "Tile"):
            small = (1,) * len(dims) + self.dims(node.inputs[0])
            return small[place.axis - len(dims)] == 1
        return node is not None and node.qualified_op == "ConstantOfShape"
