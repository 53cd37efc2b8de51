"""Making one gear: specialising, with rewritten constants where it changes a fixed dim."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

from gearsweep_workers.contract.errors import InvalidGear, Unsupported
from gearsweep_workers.contract.options import ModelOptions
from gearsweep_workers.ir.dtypes import Dim, InputShapes, shape_text
from gearsweep_workers.ir.graph import Model, Node
from gearsweep_workers.ops.operators import RECURRENT
from gearsweep_workers.passes.gear import Batching, Gear, OutputAxes
from gearsweep_workers.passes.shapes.goldens import Goldens
from gearsweep_workers.passes.shapes.open_batch import OpenBatch
from gearsweep_workers.specialise.specialiser import Memo, Specialiser

if TYPE_CHECKING:
    from gearsweep_workers.passes.shapes.resize.transform import Resized
    from gearsweep_workers.passes.shapes.resize.trial import Resizer


class _Change(NamedTuple):
    """A dim that the source fixes and a gear sets otherwise."""

    name: str
    axis: int
    fixed: int
    asked: Dim


def _is_recurrent(node: Node) -> bool:
    return node.qualified_op in RECURRENT


class GearMaker:
    """Decides how each gear is made. A format with other operators overrides the two ways."""

    def __init__(
        self, source: Model, options: ModelOptions, goldens: Goldens | None = None
    ) -> None:
        self._source = source
        self._options = options
        self._goldens = goldens
        self._memo = Memo.of(source)
        self._at_source_batch: dict[object, Gear] = {}
        self._open_batch = OpenBatch(source, options.batch_axes)
        ports = (*source.graph.inputs, *source.graph.outputs)
        for key, names in (("batch_axes", options.batch_axes), ("values", options.values)):
            for name in set(names).difference(ports):
                raise InvalidGear(f"`{key}` names {name!r}, but the model has only {list(ports)}")

    def make(self, shapes: InputShapes) -> Gear:
        changes = list(self._changes(shapes))
        batching = self._batching(shapes, changes)
        others = [c for c in changes if not batching or batching.axes.get(c.name) != c.axis]
        if others and (gear := self._time_major(shapes, changes)):
            return gear
        try:
            if batching:
                return self.rebatched(shapes, batching, self._options.batch_axes)
            return self._open_batch.gear(self, shapes)
        except InvalidGear as error:
            asked = "; ".join(f"{name}:{shape_text(shape)}" for name, shape in shapes.items())
            raise InvalidGear(
                f"{error} (in the gear {asked}): drop that gear, or export the model for it"
            ) from None

    def specialised(self, shapes: InputShapes) -> Gear:
        own = self._at_source_sizes(shapes)
        if own == shapes:
            return self._specialised(self._source, shapes)
        resized = self._resized(self._source, own, shapes)
        gear = self._specialised(resized.model, shapes)
        for node in gear.model.graph.nodes:
            resized.check(node.outputs[0], gear.model.type(node.outputs[0]).shape, node)
        changes = [*resized.changes, *resized.decided]
        return replace(
            gear, notes=gear.notes + changes, changed_dims=changes, reference=self._opened
        )

    def _specialised(self, source: Model, shapes: InputShapes) -> Gear:
        specialiser = Specialiser(source, self._memo)
        model = specialiser.specialise(shapes)
        notes, dead = list(specialiser.notes.values()), set(specialiser.dead_branches.values())
        return Gear(model, notes=notes, assumed_ranks=specialiser.assumed_ranks, dead_branches=dead)

    def _resized(self, source: Model, own: InputShapes, shapes: InputShapes) -> "Resized":
        old = Specialiser(source, self._memo)
        old.specialise(own)
        return self._resizer.resized(old, own, shapes)

    @cached_property
    def _resizer(self) -> "Resizer":
        # Loaded here because most sweeps change no fixed size.
        from gearsweep_workers.passes.shapes.resize.trial import Resizer

        return Resizer(self._goldens, takes_likelier=self._options.change_fixed_dims)

    @cached_property
    def _opened(self) -> Model:
        """The source with no sizes declared, which runs at any that its constants allow."""
        graph, types = self._source.graph, self._source.types
        ports = {
            name: types[name]._replace(shape=(shape := types[name].shape) and (None,) * len(shape))
            for name in types.keys() & {*graph.inputs, *graph.outputs}
        }
        inner = {name: value._replace(shape=None) for name, value in types.items()}
        constants = {name: tensor.type for name, tensor in self._source.constants.items()}
        return replace(self._source, types=inner | ports | constants)

    def _at_source_sizes(self, shapes: InputShapes) -> InputShapes:
        own = dict(shapes)
        for name, axis, fixed, _ in self._changes(shapes):
            shape = own[name] or ()
            own[name] = (*shape[:axis], fixed, *shape[axis + 1 :])
        return own

    def rebatched(self, shapes: InputShapes, batching: Batching, output_axes: OutputAxes) -> Gear:
        # Loaded here because most sweeps never rebatch.
        from gearsweep_workers.passes.shapes.rebatch.transform import rebatch

        own = batching.at_source_size(shapes)
        key = tuple(own.values())
        if key not in self._at_source_batch:
            self._at_source_batch = {key: self.specialised(own)}
        gear = self._at_source_batch[key]
        traced = rebatch(gear.model, batching, output_axes)
        model = Specialiser(traced.model, self._memo).specialise(shapes)
        return replace(gear, model=model, notes=gear.notes + traced.notes, batching=traced.batching)

    def _time_major(self, shapes: InputShapes, changes: list[_Change]) -> Gear | None:
        """Rebatch on other axes than 0, if a recurrent operator takes them for its batch."""
        axes, (_, _, fixed, asked) = {c.name: c.axis for c in changes}, changes[0]
        is_one_change = len(axes) == len(changes) and len({c[2:] for c in changes}) == 1
        if not (is_one_change and isinstance(asked, int) and fixed and asked):
            return None
        if any(map(_is_recurrent, self._source.graph.walk())):
            with suppress(InvalidGear, Unsupported):
                gear = self.rebatched(
                    shapes, Batching(fixed, asked, axes), self._options.batch_axes
                )
                return gear if self._batches_a_recurrence(gear) else None
        return None

    def _batches_a_recurrence(self, gear: Gear) -> bool:
        assert gear.batching
        recurrent = filter(_is_recurrent, gear.model.graph.walk())
        return any(name in gear.batching.axes for node in recurrent for name in node.outputs)

    def _changes(self, shapes: InputShapes) -> Iterator[_Change]:
        for name, shape in shapes.items():
            declared = self._source.type(name).shape or ()
            for axis, (fixed, asked) in enumerate(zip(declared, shape or (), strict=False)):
                if isinstance(fixed, int) and fixed != asked:
                    yield _Change(name, axis, fixed, asked)

    def _batch_axis(self, name: str) -> int | None:
        axis, rank = self._options.batch_axes.get(name, 0), len(self._source.type(name).shape or ())
        return axis % rank if axis != "none" and -rank <= axis < rank else None

    def _batching(self, shapes: InputShapes, changes: list[_Change]) -> Batching | None:
        """Return the change of batch size among the changes, with the inputs that share it."""
        lead = next((c for c in changes if c.axis == self._batch_axis(c.name)), None)
        if lead is None or not isinstance(lead.asked, int) or 0 in (lead.fixed, lead.asked):
            return None
        axes = {}
        for name, shape in shapes.items():
            axis = self._batch_axis(name)
            alike = [c.axis for c in changes if c.name == name and c[2:] == lead[2:]]
            if len(alike) == 1 and name not in self._options.batch_axes:
                axes[name] = alike[0]  # A recurrent state [2,1,128] follows on axis 1.
            elif axis is not None and shape and shape[axis] == lead.asked:
                is_open = not isinstance((self._source.type(name).shape or ())[axis], int)
                if is_open or axis in alike:
                    axes[name] = axis
        return Batching(lead.fixed, lead.asked, axes)
