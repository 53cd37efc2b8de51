"""The user's own inputs and golden results, fitted to each gear."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
from google.protobuf.message import DecodeError
from onnx import TensorProto, numpy_helper

from gearsweep_workers.contract.errors import BadInput
from gearsweep_workers.contract.options import UNUSED_DATA, ModelOptions
from gearsweep_workers.files import stores
from gearsweep_workers.files.data_files import TEST_TENSOR, fetch_data, list_data, read_npz
from gearsweep_workers.ir.dtypes import InputShapes, Type, shape_text
from gearsweep_workers.ir.graph import Model
from gearsweep_workers.ir.tensors import Array, numpy_type
from gearsweep_workers.passes.gear import Gear
from gearsweep_workers.runtimes.compare import Outputs
from gearsweep_workers.runtimes.ports import in_type
from gearsweep_workers.verify.feeds import STYLES, FeedMaker, Feeds

_MOST_NOTES = 5


class _Misfit(Exception):
    """Why a sample cannot be fed to a gear."""


@dataclass(frozen=True, eq=False)
class Sample:
    path: Path
    feeds: Feeds
    golden: Outputs
    size: int = 1
    """How many rows of a batch it fills."""

    def golden_like(self, outputs: Outputs) -> Outputs:
        """Return its golden results in the types of outputs, and with their batch axes."""
        shaped = {}
        for name in self.golden.keys() & outputs.keys():
            value, like = self.golden[name], outputs[name]
            value = value[None] if value.ndim == like.ndim - 1 else value
            shaped[name] = in_type(value, like.dtype)
        return dict(sorted(shaped.items()))


class Batch(NamedTuple):
    feeds: Feeds
    rows: Sequence[tuple[Sample, int]]
    """The sample and the row of it that each row was taken from, or one whole sample."""
    is_stacked: bool = False

    def __str__(self) -> str:
        return self.samples[0].path.name + (" and others" if self.samples[1:] else "")

    @property
    def samples(self) -> list[Sample]:
        return list(dict.fromkeys(sample for sample, _ in self.rows))

    @property
    def has_repeats(self) -> bool:
        return len(set(self.rows)) < len(self.rows)

    def golden_like(self, outputs: Outputs) -> Outputs:
        """Return the golden results, but for those that cannot be stacked as outputs are."""
        each = {sample: sample.golden_like(outputs) for sample in self.samples}
        first = self.samples[0]
        if not self.is_stacked:
            return each[first]
        stacked = {}
        for name, value in each[first].items():
            shape, scale = outputs[name].shape, (len(self.rows), first.size)
            axis = _grown_axis(value.shape, shape, *scale)
            if axis is not None and all(x[name].shape == value.shape for x in each.values()):
                rows = [np.split(each[s][name], s.size, axis)[row] for s, row in self.rows]
                stacked[name] = np.concatenate(rows, axis)
        return stacked


class Use(NamedTuple):
    """What became of a sample on one gear."""

    sample: int
    is_run: bool
    fits: bool
    remark: str


class Data:
    """Reads one sample at a time, and remembers what could not be used."""

    def __init__(
        self, source: Model, options: ModelOptions, beside: Sequence[Path], scratch: Path
    ) -> None:
        """What lies `beside` the model was not asked for, so damage to it fails nothing."""
        data = options.data
        given = fetch_data(list_data(data), stores.parent(data), scratch / "data") if data else ()
        self._given = set(given)
        self._paths = {path: at for at, path in enumerate(dict.fromkeys([*given, *beside]))}
        self._source, self._options = source, options
        self._strays: dict[Path, set[str]] = {}
        self.uses: list[Use] = []

    def batches(self, gear: Gear, maker: FeedMaker) -> Iterator[Batch]:
        """Yield every sample that fits. The last batch of a kind is filled with repeats."""
        waiting: dict[object, list[tuple[Sample, int]]] = defaultdict(list)
        stackings = {}
        for path in self._paths:
            try:
                sample, size, axes = self._fitted(path, gear, maker)
            except _Misfit as misfit:
                self._note(path, str(misfit), fits=False)
                continue
            if not axes:
                yield Batch(sample.feeds, [(sample, 0)])
                continue
            kind = tuple((x.shape, n in axes or x.tobytes()) for n, x in sample.feeds.items())
            key: object = kind, frozenset(sample.golden)
            rows, stackings[key] = waiting[key], (size, axes)
            rows += [(sample, row) for row in range(sample.size)]
            while len(rows) >= size:
                yield _stacked(rows[:size], axes)
                del rows[:size]
        for key, rows in waiting.items():
            size, axes = stackings[key]
            if rows:
                yield _stacked([rows[at % len(rows)] for at in range(size)], axes)

    def at_own_sizes(self, gear: Gear, like: InputShapes) -> Iterator[tuple[InputShapes, Outputs]]:
        """Yield each sample's golden results, with shapes that it would fit at `like`'s batch."""
        for path in self._paths:
            with suppress(_Misfit):
                arrays, shapes = self._read(path), dict(like)
                self._check_inputs(arrays, gear)
                for name in arrays.keys() & shapes.keys():
                    wanted = gear.standard.type(name)._replace(shape=like[name])
                    axis = self._batch_axis(name, wanted, gear)
                    dims = _as_input(name, arrays[name], wanted, axis).shape
                    pairs = enumerate(zip(dims, like[name] or (), strict=True))
                    shapes[name] = tuple(new if at == axis else own for at, (own, new) in pairs)
                yield shapes, {n: arrays[n] for n in arrays.keys() & gear.standard.graph.outputs}

    def record(self, batch: Batch, failure: str | None = None) -> None:
        for sample in batch.samples:
            strays = ", ".join(map(repr, sorted(self._strays[sample.path])[:_MOST_NOTES]))
            self._note(sample.path, failure or strays, fits=True, is_run=not failure)

    def _note(self, path: Path, remark: str, *, fits: bool, is_run: bool = False) -> None:
        self.uses.append(Use(self._paths[path], is_run, fits, remark))

    def notes(self, uses: Iterable[Use]) -> list[str]:
        best: dict[int, Use] = {}
        for use in sorted(uses, key=lambda use: (use.is_run, use.fits), reverse=True):
            best.setdefault(use.sample, use)
        notes = []
        for path, number in self._paths.items():
            _, is_run, _, remark = best.get(number, (number, False, False, "no gear was run"))
            if not is_run:
                notes.append(f"{UNUSED_DATA}: {path.name} fits no gear: {remark}")
            elif remark:
                notes.append(
                    f"{UNUSED_DATA}: {path.name} has {remark}, which is no input or output"
                )
        rest = len(notes[_MOST_NOTES:])
        return notes[:_MOST_NOTES] + ([f"{UNUSED_DATA}: and {rest} more samples"] if rest else [])

    def _fitted(
        self, path: Path, gear: Gear, maker: FeedMaker
    ) -> tuple[Sample, int, dict[str, int]]:
        """Return a sample, with the gear's batch size and axes if it has another size."""
        arrays, outputs = self._read(path), gear.standard.graph.outputs
        ports = {*self._source.graph.inputs, *self._source.graph.outputs, *outputs}
        self._strays[path] = {n for n in arrays if n not in ports and n.split("[")[0] not in ports}
        self._check_inputs(arrays, gear)
        feeds, axes, sizes = maker.draw(STYLES[0], seed=0), {}, set()
        is_along_the_batch = False
        for name, wanted in maker.types.items():
            if name in arrays:
                batch_axis = self._batch_axis(name, wanted, gear)
                feeds[name] = value = _as_input(name, arrays[name], wanted, batch_axis)
                for axis, (has, dim) in enumerate(
                    zip(value.shape, wanted.shape or (), strict=True)
                ):
                    if isinstance(dim, int) and has != dim:
                        sizes.add((has, dim, name if name in axes else None))
                        axes[name] = axis
                        is_along_the_batch |= axis == batch_axis
        (own, size, _), *others = sizes or [(1, 1, None)]
        if axes and (others or not (is_along_the_batch and own and size)):
            name = next(iter(axes))
            has, wanted_shape = shape_text(feeds[name].shape), shape_text(maker.types[name].shape)
            raise _Misfit(f"its {name!r} is {has}, where a gear takes {wanted_shape}")
        golden = {n: x for n, x in arrays.items() if n in outputs or n.split("[")[0] in outputs}
        return Sample(path, feeds, golden, own), size, axes

    def _check_inputs(self, arrays: Mapping[str, Array], gear: Gear) -> None:
        for name in gear.pinned.keys() & arrays.keys():
            pin = gear.pinned[name]
            if not np.array_equal(in_type(arrays[name], pin.dtype).ravel(), pin.ravel()):
                raise _Misfit(f"its {name!r} is not the pinned value")
        fixed = {name for name, hint in self._options.values.items() if hint.value is not None}
        for name in gear.standard.graph.inputs:
            if name not in arrays and name not in fixed:
                raise _Misfit(f"it lacks the input {name!r}")

    def _batch_axis(self, name: str, wanted: Type, gear: Gear) -> int | None:
        if gear.batching and name in gear.batching.axes:
            return gear.batching.axes[name]
        axis = self._options.batch_axes.get(name, 0)
        return axis % len(wanted.shape) if axis != "none" and wanted.shape else None

    def _read(self, path: Path) -> dict[str, Array]:
        try:
            return _read_test_set(path, self._source) if path.is_dir() else read_npz(path)
        except BadInput as error:
            if path in self._given:
                raise
            raise _Misfit(str(error)) from None


def _read_test_set(folder: Path, source: Model) -> dict[str, Array]:
    """A tensor goes by its name, or by its number if the model has no port of that name."""
    arrays = {}
    for path in sorted(folder.glob("*.pb")):
        if not (found := TEST_TENSOR.search(str(path))):
            continue
        ports = source.graph.inputs if found[1] == "input" else source.graph.outputs
        port = ports[int(found[2])] if int(found[2]) < len(ports) else path.name
        if source.type(port).composite:
            continue
        try:
            proto = TensorProto.FromString(path.read_bytes())
            if proto.data_location == TensorProto.EXTERNAL:
                raise ValueError("its numbers are in another file")
            arrays[proto.name if proto.name in ports else port] = numpy_helper.to_array(proto)
        except (DecodeError, ValueError, TypeError, KeyError) as error:
            raise BadInput(f"data {folder.name}/{path.name} is no ONNX tensor: {error}") from None
    return arrays


def _as_input(name: str, value: Array, wanted: Type, batch_axis: int | None) -> Array:
    rank = len(wanted.shape or ())
    if value.ndim == rank - 1 and batch_axis is not None:
        value = np.expand_dims(value, batch_axis)
    value = in_type(value, numpy_type(wanted.dtype))
    if (value.dtype, value.ndim) != (numpy_type(wanted.dtype), rank):
        has = f"{value.dtype}{shape_text(value.shape)}"
        raise _Misfit(f"its {name!r} is {has}, where a gear takes {wanted}")
    return np.asarray(value, order="C")


def _stacked(rows: Sequence[tuple[Sample, int]], axes: Mapping[str, int]) -> Batch:
    stacked = {
        name: np.concatenate([sample.feeds[name].take([row], axis) for sample, row in rows], axis)
        for name, axis in axes.items()
    }
    return Batch(rows[0][0].feeds | stacked, rows, is_stacked=True)


def _grown_axis(small: tuple[int, ...], large: tuple[int, ...], size: int, own: int) -> int | None:
    """Return the one axis on which a shape has grown from `own` samples to `size`."""
    for axis, length in enumerate(small):
        if length % own == 0 and (*small[:axis], length // own * size, *small[axis + 1 :]) == large:
            return axis
    return None
