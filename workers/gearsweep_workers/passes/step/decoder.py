"""Finding what each of a decoder's ports is for."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import takewhile
from operator import eq
from typing import NamedTuple

import numpy as np

from gearsweep_workers.contract.errors import Unsupported
from gearsweep_workers.contract.rows import Cache
from gearsweep_workers.ir.dtypes import FLOATS, INTEGERS
from gearsweep_workers.ir.graph import Model, Node
from gearsweep_workers.ir.tensors import Array, numpy_type
from gearsweep_workers.ops.operators import RESHAPES, family

_CARRIERS = RESHAPES | family("Cast Concat Gather Identity Slice Split Transpose")
_LOSE_POSITIONS = family("Equal Greater GreaterOrEqual Less LessOrEqual Shape Size")
_PAST_OF_OUTPUT = {
    "Attention": {1: 4, 2: 5},
    "com.microsoft.Attention": {1: 4},
    "com.microsoft.GroupQueryAttention": {1: 3, 2: 4},
    "com.microsoft.MultiHeadAttention": {1: 6, 2: 7},
}
"""For the operators that append to a cache themselves, the input that each output continues."""


class Growing(NamedTuple):
    """A cache that comes back with a row more for each new token, on `axis`."""

    past: str
    present: str
    axis: int
    batch_axis: int


@dataclass(frozen=True)
class Decoder:
    model: Model
    caches: Sequence[Growing]
    ids: str
    logits: str
    mask: str | None
    positions: Sequence[str]
    switch: str | None
    """A merged decoder's condition, which is true once there is a cache."""
    encoder_inputs: Sequence[str]
    """What stays the same at every step: an encoder's states, their mask, and their rows."""
    encoder_rows: Mapping[str, str | None]
    """For each output that holds an encoder's rows, the input that takes them back, if any."""

    @property
    def listed(self) -> list[Cache]:
        rows = [Cache(past, present, None) for present, past in self.encoder_rows.items() if past]
        return [Cache(*cache[:3]) for cache in self.caches] + rows

    def switched(self, *, has_cache: bool) -> dict[str, Array]:
        if not self.switch:
            return {}
        return {
            self.switch: np.full([1] * len(self.model.type(self.switch).shape or ()), has_cache)
        }

    def counters(self, batch: int, past: int, new: int) -> dict[str, Array]:
        """Return the mask and the positions of so many new tokens after so many earlier ones."""
        values: dict[str, Array] = {}
        for name in self.positions:
            shape = self.model.type(name).shape or ()
            leading = [dim if isinstance(dim, int) else batch for dim in shape[:-1]]
            values[name] = np.broadcast_to(np.arange(past, past + new), (*leading, new))
        if self.mask:
            values[self.mask] = np.ones((batch, past + new))
        return {n: x.astype(numpy_type(self.model.type(n).dtype)) for n, x in values.items()}


def growing_caches(model: Model) -> list[Growing]:
    """Return the inputs that an output continues, along an axis that is open."""
    opened = {name: axes for name in model.graph.inputs if (axes := _cache_axes(model, name))}
    producers = model.producers() if opened else {}
    found = (
        Growing(past, present, *opened[past])
        for present in model.graph.outputs
        for past in _continued(present, producers)
        if past in opened
    )
    return list(dict.fromkeys(found))


def find_decoder(model: Model, pinned: Collection[str] = ()) -> Decoder | None:
    """Return None for a model that has no cache to take, and no encoder's rows to give."""
    caches = growing_caches(model)
    taken = {*pinned, *(name for cache in caches for name in cache[:2])}
    inputs = [name for name in model.graph.inputs if name not in taken]
    outputs = [name for name in model.graph.outputs if name not in taken]
    kinds = {name: model.type(name) for name in (*inputs, *outputs)}
    ranks = {name: len(kind.shape or ()) for name, kind in kinds.items()}
    switch = found if (found := find_switch(model)) in inputs else None

    # Nothing in a graph tells a mask of ones from a row of ids, so the ports' names must.
    own = [name for name in inputs if "encoder" not in name]
    mask = next((name for name in own if "mask" in name and ranks[name] == 2), None)
    numbers = [name for name in own if kinds[name].dtype in INTEGERS and name != mask]
    positions = [name for name in numbers if "position" in name and ranks[name]]
    ids = _only([n for n in numbers if n not in positions and ranks[n] == 2], "input_ids")
    logits = _only([name for name in outputs if ranks[name] == 3], "logits")
    others = [name for name in inputs if name not in (ids, mask, switch, *positions)]
    rows = _made_without(model, [n for n in outputs if ranks[n] == 4], [ids or ""], bool(switch))
    if not caches and not (rows and ids and logits and others):
        return None

    if not ids:
        raise Unsupported(f"a step gear takes input_ids, and none of the inputs {inputs} is that")
    if not logits:
        raise Unsupported(f"a step gear gives logits, and none of the outputs {outputs} is that")
    for name in others:
        if "encoder" not in name and (kinds[name].dtype not in FLOATS or "mask" in name):
            raise Unsupported(f"a step gear has nothing to feed to input {name!r}: pin it")
    takers = [name for name in others if ranks[name] == 4]
    encoder_rows = {name: _named_most_like(name, takers) for name in rows}
    return Decoder(model, caches, ids, logits, mask, positions, switch, others, encoder_rows)


def find_switch(model: Model) -> str | None:
    """Return the input by which a merged decoder chooses between its two graphs."""
    conditions = (node.inputs[0] for node in model.graph.nodes if node.op == "If")
    return next((name for name in conditions if name in model.graph.inputs), None)


def counts_its_cache(model: Model) -> bool:
    """Say whether a decoder takes its cache's size for its past's length, which bars padding.

    It does if it has no mask, or counts positions on from that size for more than a comparison.
    """
    if not (sizes := {cache.past for cache in growing_caches(model)}):
        return False
    if not any("mask" in name and "encoder" not in name for name in model.graph.inputs):
        return True
    positions: set[str] = set()
    for node in model.graph.walk():
        if node.op in ("Softmax", "Attention") and not positions.isdisjoint(node.inputs):
            return True
        if (node.op == "Range" and node.inputs[0] in sizes) or (
            node.op not in _LOSE_POSITIONS and not positions.isdisjoint(node.inputs)
        ):
            positions.update(node.outputs)
        elif node.op in ("Shape", *_CARRIERS) and node.inputs[0] in sizes:
            sizes.update(node.outputs)
    return False


def _cache_axes(model: Model, name: str) -> tuple[int, int] | None:
    """Return the axes of the slots and of the batch, as in [B,H,?,D] or [2,B,H,?,D]."""
    dtype, shape = model.type(name).dtype, model.type(name).shape or ()
    if dtype not in FLOATS or len(shape) < 3:
        return None
    opened = [axis for axis, dim in enumerate(shape) if not isinstance(dim, int)]
    batch = max(len(shape) - 4, 0)
    slots = [axis for axis in opened if axis > batch]
    return (slots[0], batch) if slots else None


def _continued(name: str, producers: Mapping[str, Node], has_grown: bool = False) -> Iterator[str]:
    """Yield the inputs that a value starts with, and has more than."""
    while node := producers.get(name):
        place = node.outputs.index(name)
        if node.op == "If":
            for branch in node.graphs.values():
                yield from _continued(branch.outputs[place], producers, has_grown)
            return
        if past := _PAST_OF_OUTPUT.get(node.qualified_op, {}).get(place):
            name, has_grown = node.input(past), True
        elif node.qualified_op in _CARRIERS:
            name, has_grown = node.inputs[0], has_grown or node.op == "Concat"
        else:
            return
    if has_grown:
        yield name


def _made_without(
    model: Model, outputs: list[str], inputs: Sequence[str], is_merged: bool
) -> list[str]:
    """Return the outputs that these inputs' values have no part in."""
    reached = set(inputs)

    def follow(nodes: Sequence[Node]) -> None:
        for node in nodes:
            if node.op == "If" and is_merged:
                for branch in node.graphs.values():
                    follow(branch.nodes)
                    pairs = zip(node.outputs, branch.outputs, strict=True)
                    reached.update(outer for outer, inner in pairs if inner in reached)
            elif node.op != "Shape" and not reached.isdisjoint(node.reads()):
                reached.update(filter(None, node.outputs))

    follow(model.graph.nodes if outputs else ())
    return [name for name in outputs if name not in reached]


def _only(names: Sequence[str], usual: str) -> str | None:
    names = [name for name in names if name.endswith(usual)] or names
    return names[0] if len(names) == 1 else None


def _named_most_like(output: str, inputs: Sequence[str]) -> str | None:
    """Only the host joins `present.0.encoder.key` to `past_key_values.0.encoder.key`."""
    shared = {name: len([*takewhile(bool, map(eq, name[::-1], output[::-1]))]) for name in inputs}
    best = [name for name, length in shared.items() if length == max(shared.values())]
    if len(best) > 1:
        raise Unsupported(f"the names do not say which of the inputs {best} takes {output!r}")
    return best[0] if best else None
