"""A decoder at given sizes, and which of its values follow the length of its past."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache as memoised

from gearsweep_workers.ir.dtypes import InputShapes, Shape, Type
from gearsweep_workers.ir.edits import live_nodes
from gearsweep_workers.ir.graph import Graph, Model, Node
from gearsweep_workers.ir.tensors import Array
from gearsweep_workers.passes.gear import Step
from gearsweep_workers.passes.step.decoder import Decoder
from gearsweep_workers.specialise.specialiser import Memo, Specialiser

MEASURES = ("Shape", "Size")


class View:
    """The type of each of a model's values at some input shapes, and the value if it is known."""

    def __init__(self, model: Model, memo: Memo, shapes: InputShapes) -> None:
        self._found = Specialiser(model, memo)
        self._found.specialise(shapes)

    def type(self, name: str) -> Type:
        return self._found.types.get(self._found.resolve(name), Type())

    def shape(self, name: str) -> Shape:
        return self.type(name).shape or ()

    def array(self, name: str) -> Array:
        return self._found.constants[self._found.resolve(name)].array()

    def taken(self, nodes: Sequence[Node]) -> Iterator[Node]:
        """Yield the nodes that run: in place of an If that the shapes decide, its branch."""
        for node in nodes:
            if node.op != "If" or (is_true := self._found.scalar(node.inputs[0])) is None:
                yield node
                continue
            branch = node.graphs["then_branch" if is_true else "else_branch"]
            yield from self.taken(branch.nodes)
            for inner, outer in zip(branch.outputs, node.outputs, strict=True):
                yield Node("Identity", (inner,), (outer,))


class Views:
    """One sample with a full cache, beside one with a row less or more, and a whole batch."""

    def __init__(
        self, decoder: Decoder, model: Model, memo: Memo, sized: InputShapes, step: Step
    ) -> None:
        def view(batch: int, past: int, new: int) -> View:
            return View(model, memo, step_shapes(decoder, sized, batch, past, new))

        slots = step.context - step.chunk
        self.decoder = decoder
        self.full = full = view(1, slots, step.chunk)
        self.other = view(1, slots - 1 if slots > 1 else 2, step.chunk)
        self.batch = view(step.batch, slots, step.chunk) if step.batch > 1 else full
        self._one_token = memoised(lambda: view(1, slots, 1))
        outputs = [decoder.logits, *(cache.present for cache in decoder.caches)]
        nodes = live_nodes(list(full.taken(model.graph.nodes)), outputs, lambda node: False)
        self.model = replace(model, graph=Graph(nodes, model.graph.inputs, tuple(outputs)))
        self.counted = {*decoder.counters(1, 0, 1)}
        """The values that follow from the past's length, and from no token or cache."""
        self.data = {*model.graph.inputs} - self.counted
        """The values that tokens, caches or an encoder's states have a part in."""
        for node in nodes:
            reads, outputs = node.reads(), list(filter(None, node.outputs))
            if node.op in MEASURES and full.type(reads[0]).is_static:
                self.counted.update(outputs if self.grows(reads[0]) else ())
            elif not self.data.isdisjoint(reads):
                self.data.update(outputs)
            elif not self.counted.isdisjoint(reads):
                self.counted.update(outputs)

    def grows(self, name: str) -> bool:
        return bool(self.slot_axes(name))

    def slot_axes(self, name: str) -> list[int]:
        return _differing(self.full.shape(name), self.other.shape(name))

    def batch_axis(self, name: str) -> int | None:
        return next(iter(_differing(self.full.shape(name), self.batch.shape(name))), None)

    def token_axes(self, name: str) -> list[int]:
        return _differing(self.full.shape(name), self._one_token().shape(name))


def step_shapes(
    decoder: Decoder, sized: InputShapes, batch: int, past: int, new: int
) -> dict[str, Shape]:
    """Return the source's input shapes. `sized` has those of one sample, but for its tokens."""
    shapes = {name: (batch, *(sized[name] or ())[1:]) for name in decoder.encoder_inputs}
    for cache in decoder.caches:
        sizes = {cache.batch_axis: batch, cache.axis: past}
        shapes[cache.past] = tuple(sizes.get(*each) for each in enumerate(sized[cache.past] or ()))
    counters = {name: x.shape for name, x in decoder.counters(batch, past, new).items()}
    return {decoder.ids: (batch, new), **shapes, **counters}


def _differing(first: Shape, second: Shape) -> list[int]:
    pairs = enumerate(zip(first, second, strict=False))
    return [axis for axis, (a, b) in pairs if isinstance(a, int) and isinstance(b, int) and a != b]
