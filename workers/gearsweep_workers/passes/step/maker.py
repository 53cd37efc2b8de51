"""Which step gears a request asks of a decoder, and making each."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product

from gearsweep_workers.contract.errors import InvalidGear, Unsupported
from gearsweep_workers.contract.options import ModelOptions
from gearsweep_workers.ir.dtypes import Dim, Shape
from gearsweep_workers.ir.graph import Model
from gearsweep_workers.ir.tensors import Tensor
from gearsweep_workers.passes.cut.making import CutSource
from gearsweep_workers.passes.cut.pins import pinned_array
from gearsweep_workers.passes.cut.ports import ending_at, with_constants, without_unread_inputs
from gearsweep_workers.passes.gear import Gear, Step
from gearsweep_workers.passes.shapes.maker import GearMaker
from gearsweep_workers.passes.step.counting import one_token_only, past_the_positions
from gearsweep_workers.passes.step.decoder import Decoder
from gearsweep_workers.passes.step.grouped import without_grouped_attention
from gearsweep_workers.passes.step.heads import without_repeated_heads
from gearsweep_workers.passes.step.rewrite import StepBuilder
from gearsweep_workers.passes.step.views import View, Views, step_shapes
from gearsweep_workers.request.names import is_dim_name
from gearsweep_workers.request.pins import Pin, pinned_values
from gearsweep_workers.request.syntax import parse_request
from gearsweep_workers.specialise.specialiser import Memo, Specialiser


class StepMaker(CutSource[GearMaker]):
    """A gear's `shapes` are the source's for one sample, with no slots in its caches."""

    def __init__(self, decoder: Decoder, options: ModelOptions) -> None:
        super().__init__(decoder.model, decoder.model, options, GearMaker)
        self._decoder = decoder
        self._memo = Memo.of(decoder.model)
        self._tables: dict[object, Tensor] = {}

    def asked(self) -> Iterator[Gear]:
        decoder, options, request = self._decoder, self._options, parse_request(self._options)
        model, context = decoder.model, options.context or 0
        inputs = {name: model.type(name) for name in model.graph.inputs}
        pinned = {
            name: pinned_array(name, inputs[name], Pin(value, inputs[name].shape))
            for name, value in pinned_values(options, {}, inputs).items()
        }
        own = (inputs[decoder.ids].shape or ())[0]
        batches = [size for (size,) in request.batches] or options.dim.get(str(own))
        if isinstance(own, int) and (own != 1 or batches not in (None, [1])):
            raise Unsupported(f"the export fixes its batch at {own}: leave that dim open")
        chunks = [*request.chunks] * bool(decoder.caches) + [0] * bool(decoder.encoder_rows)
        for batch, sized, chunk in product(batches or [1], self._sized(), chunks):
            yield Gear(model, sized, pinned=pinned, step=Step(context, chunk, batch))

    def make(self, gear: Gear) -> Gear:
        assert gear.step
        decoder, step = self._decoder, gear.step
        model = self._step(gear, step) if step.chunk else self._encoder_rows(gear, step)
        model = without_unread_inputs(model)
        columns = {"context": step.context, "chunk": step.chunk or None, "caches": decoder.listed}
        return replace(gear, model=model, plain=model, columns=columns, keeps_names=False)

    def cut_advice(self, made: Gear) -> None:
        """A step gear is never cut."""

    def _sized(self) -> Iterator[dict[str, Shape | None]]:
        """Yield the shapes that `dim` gives. An encoder has one length, under any name."""
        decoder, asked = self._decoder, self._options.dim
        known = {cache.past: {cache.batch_axis: 1, cache.axis: 0} for cache in decoder.caches}
        known |= {name: {0: 1} for name in decoder.encoder_inputs}
        shapes = {
            name: [sizes.get(*each) for each in enumerate(decoder.model.type(name).shape or ())]
            for name, sizes in known.items()
        }
        opened = {d: n for n, shape in shapes.items() for d in shape if not isinstance(d, int)}
        named = [dim for dim in opened if dim in asked]
        lengths = [dim for dim in named if opened[dim] in decoder.encoder_inputs]
        for values in product(*(asked[str(dim)] for dim in named)):
            sizes: dict[Dim, int] = dict(zip(named, values, strict=True))
            for dim, name in opened.items():
                if dim not in sizes and len(lengths) == 1 and name in decoder.encoder_inputs:
                    sizes[dim] = sizes[lengths[0]]
                elif dim not in sizes:
                    mend = (
                        f"add --dim '{dim}=SIZE'" if is_dim_name(dim) else "name it in the export"
                    )
                    raise InvalidGear(f"input {name!r} has the open dim {dim!r}: {mend}")
            yield {name: tuple(sizes.get(d, d) for d in shape) for name, shape in shapes.items()}

    def _branch(self, gear: Gear, has_cache: bool) -> Model:
        switch = self._decoder.switched(has_cache=has_cache)
        return with_constants(self._decoder.model, {**gear.pinned, **switch})

    def _encoder_rows(self, gear: Gear, step: Step) -> Model:
        model = self._branch(gear, has_cache=False)
        shapes = step_shapes(self._decoder, gear.shapes, step.batch, 0, 1)
        made = Specialiser(model, self._memo).specialise(shapes)
        return ending_at(made, list(self._decoder.encoder_rows))

    def _step(self, gear: Gear, step: Step) -> Model:
        decoder = self._decoder
        if (fixed := (decoder.model.type(decoder.ids).shape or ())[1]) == 1 != step.chunk:
            raise one_token_only(step, f"{decoder.ids!r} is {decoder.model.type(decoder.ids)}")
        if isinstance(fixed, int) and fixed != 1:
            raise Unsupported(f"the export takes {fixed} tokens only: leave that dim open")
        sizes = {c.past: int((gear.shapes[c.past] or ())[-1] or 0) for c in decoder.caches}
        model = without_grouped_attention(self._branch(gear, has_cache=True), sizes)

        def try_one_token(past: int) -> None:
            View(model, self._memo, step_shapes(decoder, gear.shapes, 1, past, 1))

        try:
            views = Views(decoder, model, self._memo, gear.shapes, step)
        except InvalidGear as error:
            try_one_token(1)  # If this fails too, neither the context nor the chunk is to blame.
            try:
                try_one_token(step.context - 1)
            except InvalidGear:
                raise past_the_positions(step.context, error) from None
            raise one_token_only(step, error) if step.batch == 1 else error from None
        built = StepBuilder(views, step, self._tables).build()
        folded = Specialiser(built, self._memo).specialise({})
        return Specialiser(without_repeated_heads(folded), self._memo).specialise({})
