"""A decoder reading seeded texts with its growing cache, as the steps that a gear must match."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from gearsweep_workers.contract.options import InputValues
from gearsweep_workers.ir.dtypes import FLOATS, Type
from gearsweep_workers.ir.tensors import Array, numpy_type
from gearsweep_workers.passes.gear import Gear, Step
from gearsweep_workers.passes.step.decoder import Decoder, Growing
from gearsweep_workers.passes.step.rewrite import IDS, LOGITS, NEW_LENGTH, PAST_LENGTH
from gearsweep_workers.runtimes.compare import Outputs
from gearsweep_workers.runtimes.ort import Session
from gearsweep_workers.verify.feeds import Feeds

_NOISE = 4.0


class Span(NamedTuple):
    past: int
    new: int


def walk(step: Step, most: int, random: np.random.Generator, *, is_partial: bool) -> list[Span]:
    """Go from an empty cache to a full one. Past `most` steps, go in leaps that grow."""
    spans, past, slots = list[Span](), 0, step.context - step.chunk
    while past < slots:
        is_short = is_partial and step.chunk > 1 and len(spans) % 3 != 2
        new = int(random.integers(1, step.chunk)) if is_short else step.chunk
        spans.append(Span(past, new))
        past += new
    spans.append(Span(slots, step.chunk))
    count = min(most, len(spans))
    leaps = np.geomspace(1, len(spans) - count + 1, count).round().astype(int) - 1
    return [spans[at + leap] for at, leap in enumerate(leaps)]


class Text:
    """One sample. Where it leaps ahead, its cache is filled by repeating the rows that it has."""

    def __init__(
        self,
        decoder: Decoder,
        session: Session,
        gear: Gear,
        values: Mapping[str, InputValues],
        seed: int,
    ) -> None:
        assert gear.step
        self._decoder, self._session, self._step = decoder, session, gear.step
        self._random, self._pinned = np.random.default_rng(seed), gear.pinned
        self._types = types = {
            name: decoder.model.type(name)._replace(shape=shape)
            for name, shape in gear.shapes.items()
        }
        self._values = values
        self._last: tuple[Span, Feeds] = Span(0, 0), {}
        self._vocabulary = gear.standard.type(LOGITS).dims[-1] if gear.step.chunk else 1
        self._rows = {c.past: _zeros(types[c.past]) for c in decoder.caches}
        self._encoder = {name: self._encoder_input(name) for name in decoder.encoder_inputs}
        if decoder.encoder_rows:
            self._tone_down_states()

    def step(self, span: Span, *, has_noise: bool) -> tuple[Feeds, Outputs]:
        """Return a gear's inputs, and what the source gives, with as many rows as are new."""
        decoder, (past, new), chunk = self._decoder, span, self._step.chunk
        low, high = self._values.get(decoder.ids, InputValues()).range or (0, self._vocabulary)
        ids = self._random.integers(int(low), int(high), (1, chunk or 1), np.int32)
        rows = {cache: self._first_rows(cache, past) for cache in decoder.caches}
        self._last = span, self._feeds(ids[:, :new], past, {c.past: x for c, x in rows.items()})
        outputs = self._session.run(self._last[1])
        if not past:
            made = decoder.encoder_rows.items()
            self._encoder |= {taker: outputs[name] for name, taker in made if taker}
        feeds = {
            n: x.astype(np.int32) if x.dtype.kind in "iub" else x for n, x in self._encoder.items()
        }
        if not chunk:
            return feeds, self._as_a_gears(outputs, span)

        lengths = np.array([[past], [new]], np.int32)
        feeds |= {IDS: ids, PAST_LENGTH: lengths[0], NEW_LENGTH: lengths[1]}
        noise: dict[object, Array] = {}
        for cache, held in rows.items():
            self._rows[cache.past] = outputs[cache.present]
            empty = self._first_rows(cache, self._step.context - chunk - past)
            if has_noise and empty.shape not in noise:
                noise[empty.shape] = _NOISE * self._random.standard_normal(empty.shape, np.float32)
            empty = noise.get(empty.shape, empty).astype(held.dtype, copy=False)
            feeds[cache.past] = np.concatenate([empty, held], cache.axis)
        return feeds, self._as_a_gears(outputs, span)

    def nudged(self) -> Outputs:
        """Return the last step's outputs, had its floats been rounded a little otherwise."""
        span, feeds = self._last
        for name in (name for name in self._types if feeds[name].dtype.kind == "f"):
            x = feeds[name]
            change = np.spacing(x) * self._random.integers(-2, 3, x.shape, np.int8)
            feeds = feeds | {name: x + change}
        return self._as_a_gears(self._session.run(feeds), span)

    def first_logits(self, ids: Sequence[int]) -> Outputs:
        """Return the logits of the first of some tokens that follow one other."""
        rows = {cache.past: self._first_rows(cache, 1) for cache in self._decoder.caches}
        outputs = self._session.run(self._feeds(np.array([ids]), 1, rows))
        return {LOGITS: outputs[self._decoder.logits][:, 0]}

    def _feeds(self, ids: Array, past: int, rows: Feeds) -> Feeds:
        decoder = self._decoder
        feeds = {decoder.ids: ids.astype(numpy_type(decoder.model.type(decoder.ids).dtype))}
        feeds |= decoder.counters(1, past, ids.shape[1]) | decoder.switched(has_cache=past > 0)
        return {**feeds, **rows, **self._encoder, **self._pinned}

    def _as_a_gears(self, outputs: Outputs, span: Span) -> Outputs:
        decoder, new = self._decoder, range(span.past, span.past + span.new)
        if not self._step.chunk:
            return {name: outputs[name] for name in decoder.encoder_rows}
        rows = {c.present: outputs[c.present].take(new, c.axis) for c in decoder.caches}
        return {LOGITS: outputs[decoder.logits][:, -1].copy(), **rows}

    def _first_rows(self, cache: Growing, count: int) -> Array:
        """The very first row draws much attention, so it is not among those repeated."""
        rows = self._rows[cache.past]
        places, held = np.arange(count), rows.shape[cache.axis]
        if count > held > 1:
            places[held:] = 1 + places[: count - held] % (held - 1)
        return rows if count == held else rows.take(places, cache.axis, mode="clip")

    def _tone_down_states(self) -> None:
        """T5 expects small states. On standard noise, its attention would hang on the last bit."""
        empty = {cache.past: self._rows[cache.past] for cache in self._decoder.caches}
        outputs = self._session.run(self._feeds(np.zeros((1, 1)), 0, empty))
        size = np.mean([outputs[name].std(dtype=float) for name in self._decoder.encoder_rows])
        for name, states in self._encoder.items():
            if size > 1 and states.dtype.kind == "f" and name not in self._values:
                states /= size

    def _encoder_input(self, name: str) -> Array:
        kind, hint = self._types[name], self._values.get(name, InputValues())
        array = _zeros(kind)
        if hint.value is not None:
            array[...] = hint.value
        elif hint.range:
            array[...] = self._random.uniform(*hint.range, array.shape)
        elif kind.dtype in FLOATS:
            array[...] = self._random.standard_normal(array.shape)
        else:  # A mask, with some padding at its end.
            array[..., : array.shape[-1] - array.shape[-1] // 4] = 1
        return array


def joined(samples: Sequence[Feeds], decoder: Decoder) -> Feeds:
    axes = {name: cache.batch_axis for cache in decoder.caches for name in cache[:2]}
    if len(samples) == 1:
        return samples[0]
    return {n: np.concatenate([each[n] for each in samples], axes.get(n, 0)) for n in samples[0]}


def staggered(spans: Sequence[Span], batch: int) -> Iterator[list[Span]]:
    """Give the samples of a batch different lengths. All start from an empty cache."""
    first, *rest = spans
    yield [first] * batch
    for at in range(len(rest)):
        yield [rest[(at + sample) % len(rest)] for sample in range(batch)]


def _zeros(kind: Type) -> Array:
    return np.zeros(kind.dims, numpy_type(kind.dtype))
