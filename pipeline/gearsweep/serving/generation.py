"""Greedy decoding with step gears."""

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np
import numpy.typing as npt

from gearsweep.common.errors import UsageError
from gearsweep.serving.catalogue import ListedGear, Values
from gearsweep_workers.contract.rows import Cache

RunGear = Callable[[ListedGear, Values], Values]
_COUNTED = ("input_ids", "past_length", "new_length")


def generate(
    gears: Sequence[ListedGear],
    run: RunGear,
    prompts: list[list[int]],
    max_new_tokens: int,
    ends: Collection[int],
    feeds: Mapping[str, Any],
) -> list[list[int]]:
    """Return each prompt's new tokens."""
    gears, fixed = _fitted(gears, len(prompts), feeds)
    steps = {gear.chunk: gear for gear in gears if gear.chunk}
    for gear in (gear for gear in gears if not gear.chunk):
        fixed |= run(gear, fixed)
    first = steps[min(steps)]
    fixed |= {c.past: fixed[c.present] for c in first.caches if c.present in fixed}
    context, longest = first.context or 0, max(map(len, prompts))
    if longest + max_new_tokens - 2 + min(steps) > context:
        raise UsageError(
            f"{longest} tokens and {max_new_tokens} new ones do not fit a context of {context}"
            f" with a chunk of {min(steps)}: ask for fewer, or make gears with a larger --context"
        )

    batch = _batch(first)
    texts = [list(prompts[min(sample, len(prompts) - 1)]) for sample in range(batch)]
    limits = [len(text) + max_new_tokens for text in texts]
    rows = [_Rows(cache, first) for cache in first.caches if cache.axis is not None]
    read = [0] * batch
    while going := [n for n, text in enumerate(texts) if len(text) < limits[n]]:
        # A sample that has ended starts again with one token, whose results are dropped.
        pasts = [read[n] if n in going else 0 for n in range(batch)]
        roomy = sorted(size for size in steps if max(pasts) + size <= context)
        unread = max(len(texts[n]) - read[n] for n in going)
        size = next((size for size in roomy if size >= unread), roomy[-1])
        chunks = [text[past : past + size] for text, past in zip(texts, pasts, strict=True)]
        counts = list(map(len, chunks))
        ids = [chunk + chunk[-1:] * (size - len(chunk)) for chunk in chunks]
        inputs: Values = dict(zip(_COUNTED, (ids, pasts, counts), strict=True))
        inputs |= {each.cache.past: each.before(pasts, context - size) for each in rows}
        outputs = run(steps[size], fixed | inputs)
        for sample in going:
            for each in rows:
                each.write(sample, read[sample], outputs[each.cache.present or ""])
            read[sample] += counts[sample]
            if read[sample] == len(texts[sample]):
                texts[sample].append(token := int(outputs["logits"][sample].argmax()))
                limits[sample] = 0 if token in ends else limits[sample]
    return [text[len(prompt) :] for text, prompt in zip(texts, prompts, strict=False)]


class _Rows:
    """One cache: as many empty slots as a gear can take, and then a slot for each token."""

    def __init__(self, cache: Cache, gear: ListedGear) -> None:
        self.cache, self._context, shape = cache, gear.context or 0, _shapes(gear)[cache.past]
        self._axes = max(len(shape) - 4, 0), cache.axis or 0
        shape[self._axes[1]] = 2 * self._context
        dtype = next(port.dtype for port in gear.inputs if port.name == cache.past)
        self._slots = np.zeros(shape, dtype)

    def before(self, pasts: Sequence[int], count: int) -> npt.NDArray[Any]:
        ends = (self._context + past for past in pasts)
        parts = [self._slots[self._at(n, end - count, end)] for n, end in enumerate(ends)]
        return np.concatenate(parts, self._axes[0])

    def write(self, sample: int, past: int, rows: npt.NDArray[Any]) -> None:
        """Rows past the new tokens are written too, and then overwritten before they are read."""
        start, count = self._context + past, rows.shape[self._axes[1]]
        self._slots[self._at(sample, start, start + count)] = rows[self._at(sample, 0, count)]

    def _at(self, sample: int, start: int, end: int) -> tuple[slice, ...]:
        own = dict(zip(self._axes, (slice(sample, sample + 1), slice(start, end)), strict=True))
        return tuple(own.get(axis, slice(None)) for axis in range(self._slots.ndim))


def _fitted(
    gears: Sequence[ListedGear], samples: int, feeds: Mapping[str, Any]
) -> tuple[list[ListedGear], Values]:
    """Return the gears of the least batch and encoder's length that fit, and the feeds for them."""
    if not any(gear.chunk for gear in gears):
        raise UsageError("these are no step gears: make them with --context")
    arrays = {name: np.asarray(value) for name, value in feeds.items()}
    lengths = {array.shape[_length_axis(array.ndim)] for array in arrays.values() if array.ndim}
    if len(lengths) > 1 or any(x.ndim < 2 or len(x) != samples for x in arrays.values()):
        raise UsageError(f"{list(arrays)} must have one length, and a sample for each prompt")
    length = max(lengths, default=0)
    groups = defaultdict[tuple[int, int], list[ListedGear]](list)
    for gear in gears:
        own = (shape[_length_axis(len(shape))] for shape in _fixed_shapes(gear).values())
        groups[_batch(gear), max(own, default=0)].append(gear)
    for (batch, room), group in sorted(groups.items()):
        taken = {name: shape for gear in group for name, shape in _fixed_shapes(gear).items()}
        masks = {n: np.ones((samples, length), int) for n, s in taken.items() if len(s) == 2}
        has_room = room == length or not length or (room > length and masks)
        if batch >= samples and has_room and any(gear.chunk for gear in group):
            if unknown := arrays.keys() - taken.keys():
                raise UsageError(f"no gear takes {sorted(unknown)}, only {sorted(taken)}")
            made = {port.name for gear in group if not gear.chunk for port in gear.outputs}
            made |= {cache.past for cache in group[0].caches if cache.present in made}
            if missing := taken.keys() - made - arrays.keys() - masks.keys():
                raise UsageError(f"feed {sorted(missing)} too")
            return group, {n: _padded(x, batch, room) for n, x in (masks | arrays).items()}
    raise UsageError(
        f"no step gear takes {samples} prompts and an encoder's length of {length}: "
        f"the batches and lengths are {sorted(groups)}"
    )


def _padded(array: npt.NDArray[Any], batch: int, length: int) -> npt.NDArray[Any]:
    widths, axis = [(0, 0)] * array.ndim, _length_axis(array.ndim)
    widths[axis] = (0, length - array.shape[axis])
    return np.pad(array.take(range(batch), 0, mode="clip"), widths)


def _length_axis(rank: int) -> int:
    """That of a mask [B,L], of states [B,L,W] or of rows [B,H,L,D]."""
    return max(rank - 2, 1) if rank > 1 else 0


def _shapes(gear: ListedGear) -> dict[str, list[int]]:
    """Return the inputs' shapes in the source's layouts."""
    shapes = {port.name: list(port.shape or ()) for port in gear.inputs}
    return shapes | {
        name: [shapes[name][axis] for axis in np.argsort(perm)]
        for name, perm in gear.perms.items()
        if name in shapes
    }


def _fixed_shapes(gear: ListedGear) -> dict[str, list[int]]:
    moving = {*_COUNTED, *(cache.past for cache in gear.caches if cache.axis is not None)}
    return {name: shape for name, shape in _shapes(gear).items() if name not in moving}


def _batch(gear: ListedGear) -> int:
    shapes = _shapes(gear)
    return (shapes.get("input_ids") or next(iter(shapes.values())))[0]
