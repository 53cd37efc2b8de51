"""A batch that the source declares open, which its graph may not live up to.

People relabel a batch of 1 as `N` after export, and leave the 1 in the graph's constants. Others
call an axis the batch that is none, such as a clip's frames. The two can look the same.
"""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING

from gearsweep_workers.contract.errors import InvalidGear, Unsupported
from gearsweep_workers.contract.options import MIXES_SAMPLES
from gearsweep_workers.ir.dtypes import Dim, InputShapes, Shape, shape_text
from gearsweep_workers.ir.graph import Model
from gearsweep_workers.passes.gear import Batching, Gear
from gearsweep_workers.passes.shapes.rebatch.transform import MixingFinder

if TYPE_CHECKING:
    from gearsweep_workers.passes.shapes.maker import GearMaker

_BATCH_NAME = re.compile("batch", re.IGNORECASE)
_OTHER_NAME = re.compile("seq|len|time|frame|token|step|height|width", re.IGNORECASE)
_BAKED = "the batch is declared open, but the graph holds only for a batch of"
_MOST_SIZES_TRIED = 6


class OpenBatch:
    """Makes the gears of one model that change none of its fixed dims."""

    def __init__(self, source: Model, batch_axes: Mapping[str, int | str]) -> None:
        self._source = source
        self._batch_axes = batch_axes
        self._input_axes = dict(self._open_axes())
        self._outputs = [name for name in source.graph.outputs if batch_axes.get(name) != "none"]
        self._mixing = MixingFinder()

    def gear(self, maker: GearMaker, shapes: InputShapes) -> Gear:
        batch = self._batch(shapes)
        if batch is None:
            return maker.specialised(shapes)
        try:
            gear = maker.specialised(shapes)
        except InvalidGear as error:
            return self._in_place_of(error, maker, shapes, batch)
        if not self._outputs:
            return gear
        sizes, notes = list(self._lost(gear, batch).values()), []
        if gear.dead_branches and not self._may_be_a_length(batch):
            sizes.append(1)
        for size in dict.fromkeys(sizes):
            try:
                mended = self._from_baked(maker, shapes, replace(batch, source_size=size))
            except InvalidGear:
                continue  # The output is mislabelled, or the source means to mix its samples.
            except Unsupported as obstacle:
                notes.append(f"{_BAKED} {size}, and it could not be rebatched: {obstacle}")
                continue
            if mended and self._faults(mended, batch) < self._faults(gear, batch):
                if self._is_named(batch):
                    return mended
                raise self._two_readings(gear, batch, size)
        if finding := self._first_mixing(gear.standard, batch):
            notes.append(f"{MIXES_SAMPLES}, and so does this gear: {finding}")
        return replace(gear, notes=gear.notes + notes)

    # Which dims are the batch.

    def _open_axes(self) -> Iterator[tuple[str, int]]:
        """Yield each input's batch axis, if it is open and is not named as something else."""
        for name in self._source.graph.inputs:
            shape, axis = self._source.type(name).shape or (), self._batch_axes.get(name)
            if axis is None:
                axis = next((at for at, dim in enumerate(shape) if _is_called_batch(dim)), 0)
                if shape and _OTHER_NAME.search(str(shape[axis])):
                    continue
            is_an_axis = isinstance(axis, int) and -len(shape) <= axis < len(shape)
            if is_an_axis and not isinstance(shape[int(axis)], int):
                yield name, int(axis) % len(shape)

    def _dim_names(self, axes: Mapping[str, int]) -> set[Dim]:
        return {(self._source.type(name).shape or ())[axis] for name, axis in axes.items()} - {None}

    def _batch(self, shapes: InputShapes) -> Batching | None:
        """Return the gear's batch, as the first input that has one gives it."""
        sizes = {n: shape[axis] for n, axis in self._input_axes.items() if (shape := shapes[n])}
        size = next(iter(sizes.values()), None)
        if not isinstance(size, int) or not size:
            return None
        axes = {name: self._input_axes[name] for name in sizes if sizes[name] == size}
        names = self._dim_names(axes)
        for name in shapes.keys() - self._batch_axes.keys():
            pairs = zip(self._source.type(name).shape or (), shapes[name] or (), strict=False)
            named = [at for at, (dim, asked) in enumerate(pairs) if dim in names and asked == size]
            if len(named) > 1:  # [N,N] is a table of pairs, and no batch.
                return None
            axes |= dict.fromkeys([name], named[0]) if named else {}
        return Batching(size, size, axes)

    def _declared_axes(self, model: Model, batch: Batching) -> Iterator[tuple[str, int]]:
        """Yield the axis on which each output of a gear says that it has the batch."""
        names = self._dim_names(batch.axes)
        for name in self._outputs:
            declared, found = self._source.type(name).shape, model.type(name).shape
            if not declared or len(declared) != len(found or ()):
                continue
            named = [at for at, dim in enumerate(declared) if dim in names or _is_called_batch(dim)]
            if named:
                yield name, named[0]
            elif not isinstance(declared[0], int) and _contradicts(declared, found or ()):
                yield name, 0  # [?,6,4] came out as [1,24,4].

    def _lost(self, gear: Gear, batch: Batching) -> dict[str, int]:
        """Return the outputs that have another size where they declare the batch, and that size."""
        model = gear.standard
        sizes = {n: (model.type(n).shape or ())[at] for n, at in self._declared_axes(model, batch)}
        return {n: s for n, s in sizes.items() if isinstance(s, int) and s not in (0, batch.size)}

    def _faults(self, gear: Gear, batch: Batching) -> set[str]:
        return self._lost(gear, batch).keys() | gear.dead_branches

    def _is_named(self, batch: Batching) -> bool:
        """Say whether the user has given their word that this is a batch."""
        return not self._batch_axes.keys().isdisjoint(batch.axes)

    # A size that is baked in.

    def _two_readings(self, gear: Gear, batch: Batching, baked: int) -> Unsupported:
        lost = self._lost(gear, batch)
        signs = [f"gives {name!r} as {shape_text(gear.standard.type(name).shape)}" for name in lost]
        signs = signs or [f"cannot take {min(gear.dead_branches)}"]
        has_none = self._outputs if gear.dead_branches else lost
        name, axis = next(iter(batch.axes.items()))
        return Unsupported(
            f"with {batch.size} on axis {axis} of {name!r} the source runs, but {signs[0]}. "
            f"If that axis counts separate samples, the graph holds only for {baked} at a time: "
            f"set {_setting(batch.axes)} to have it rebatched. If the source is right as it is, "
            f"as for the frames of one clip, set {_setting(dict.fromkeys(has_none, 'none'))}"
        )

    def _in_place_of(
        self, error: InvalidGear, maker: GearMaker, shapes: InputShapes, batch: Batching
    ) -> Gear:
        """Rebatch a gear that cannot run as it is, or raise its error."""
        if self._may_be_a_length(batch):
            raise error
        for size in list(dict.fromkeys(self._likely_sizes()))[:_MOST_SIZES_TRIED]:
            try:
                if gear := self._from_baked(maker, shapes, replace(batch, source_size=size)):
                    return gear
            except (InvalidGear, Unsupported) as obstacle:
                raise InvalidGear(
                    f"{error}; it runs at a batch of {size}, but {obstacle}"
                ) from None
        raise error

    def _may_be_a_length(self, batch: Batching) -> bool:
        """One token may fill a table's last row after a past of 15, and two overrun it."""
        if self._is_named(batch) or any(map(_is_called_batch, self._dim_names(batch.axes))):
            return False
        others = set(self._source.graph.inputs).difference(batch.axes)
        return not all(self._source.type(name).is_static for name in others)

    def _likely_sizes(self) -> Iterator[int]:
        """Yield 1, then the first dims that the source's annotations and reshapes still hold."""
        source = self._source
        outputs = [shape[0] for name in source.graph.outputs if (shape := source.type(name).shape)]
        if not outputs:  # Then nothing suggests that a larger size counts samples.
            return iter([1])
        leading: list[Dim] = [1, *outputs]
        for node in source.graph.nodes:
            if node.qualified_op in ("Expand", "Reshape"):
                target = source.constants.get(node.input(1))
                leading += target.tolist()[:1] if target and target.data is not None else ()
            leading += (source.type(node.outputs[0]).shape or ())[:1] if node.outputs else ()
        return (size for size in (*leading, 2, 4, 8) if isinstance(size, int) and size > 0)

    def _from_baked(self, maker: GearMaker, shapes: InputShapes, batching: Batching) -> Gear | None:
        """Rebatch from a size, if the source works at it, but not at one less, nor at twice it."""

        def faults_at(size: int) -> tuple[Gear, set[str]]:
            batch = Batching(size, size, batching.axes)
            gear = maker.specialised(batch.at_source_size(shapes))
            return gear, self._faults(gear, batch)

        size = batching.source_size
        if size == batching.size:
            return None
        try:
            own, usual = faults_at(size)
        except InvalidGear:
            return None
        for other in {size - 1, 2 * size} - {0}:
            with suppress(InvalidGear):
                if faults_at(other)[1] <= usual:
                    return None  # It has a limit, such as the length of a table, but no one size.
        declared = self._declared_axes(own.standard, batching)
        output_axes = {name: axis for name, axis in declared if name not in usual}
        gear = maker.rebatched(shapes, batching, {**output_axes, **self._batch_axes})
        note = f"{_BAKED} {size}: the gear was rebatched from that size"
        return replace(gear, notes=[note, *gear.notes])

    # Samples that the source itself does not keep apart.

    def _first_mixing(self, model: Model, batch: Batching) -> str | None:
        if batch.size == 1:
            return None
        declared = self._declared_axes(model, batch)
        axes = {n: at for n, at in declared if (model.type(n).shape or ())[at] == batch.size}
        return self._mixing.first(model, batch, axes)


def _is_called_batch(dim: Dim) -> bool:
    """A formula such as `batch*heads` is not."""
    return isinstance(dim, str) and dim.isidentifier() and bool(_BATCH_NAME.search(dim))


def _setting(axes: Mapping[str, int | str]) -> str:
    pairs = (f"{json.dumps(name)} = {json.dumps(axis)}" for name, axis in axes.items())
    return f"`batch_axes = {{{', '.join(pairs)}}}`"


def _contradicts(declared: Shape, found: Shape) -> bool:
    pairs = zip(declared, found, strict=True)
    return any(isinstance(a, int) and isinstance(b, int) and a != b for a, b in pairs)
