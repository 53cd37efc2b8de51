"""Operators that join, cut or index an axis, whose bounds may be sizes in disguise."""

from functools import partial
from itertools import accumulate, product

import numpy as np

from gearsweep_workers.contract.errors import InvalidGear
from gearsweep_workers.ir.graph import Node
from gearsweep_workers.ir.tensors import Array, Tensor
from gearsweep_workers.ops.axes import worked_axes
from gearsweep_workers.passes.shapes.resize.pads import guess_filling
from gearsweep_workers.passes.shapes.resize.readings import STAYS, counts
from gearsweep_workers.passes.shapes.resize.sizes import UNKNOWN_SIZE, Size, total
from gearsweep_workers.passes.shapes.resize.tracer import Axes, SizeTracer
from gearsweep_workers.specialise.kernels import slice_along

_WIDEST_PLAIN_STEP = 2


def concat(tracer: SizeTracer, node: Node) -> Axes:
    operands = [tracer.read(node, at) for at in range(len(node.inputs))]
    axis = node.attrs["axis"] % len(operands[0])
    terms = [axes[axis] for axes in operands if axes[axis].old]
    first, *later = (atom for term in terms or [Size.fixed(0)] for atom in term.atoms())
    if first.root is first and any(atom.root not in (None, first) for atom in later):
        # As with a cache of keys, where an exporter folds the new tokens' positions away.
        finding = f"{node} appends to {node.inputs[0]!r}, from whose length positions may count"
        tracer.doubt_if_moved([first], finding)
    joined = total(terms)
    for at, axes in enumerate(operands):
        guess_filling(tracer, node, at, axes[axis], joined)
    others = tracer.broadcast(node, [[*axes[:axis], *axes[axis + 1 :]] for axes in operands])
    return [*others[:axis], joined, *others[axis:]]


def _terms_between(size: Size, start: int, end: int) -> Axes | None:
    """Return the pieces that a Concat had joined, where a cut falls on their seams."""
    terms = list(size.terms())
    seams = [0, *accumulate(term.old for term in terms)]
    if start not in seams or end not in seams:
        return None
    if size.old / 2 in (start, end):  # Halves, or the newest of a cache that was as long.
        middle = seams.index(size.old // 2)
        if total(terms[:middle]).now != total(terms[middle:]).now:
            return None
    return terms[seams.index(start) : seams.index(end)]


def split(tracer: SizeTracer, node: Node) -> Axes:
    given = tracer.read(node)
    axis = node.attrs.get("axis", 0) % len(given)
    size, live = given[axis], tracer.live(node, "split")
    olds = [tracer.dims(name)[axis] for name in node.outputs]
    seams = [0, *accumulate(olds)]
    pieces = [_terms_between(size, *seams[at : at + 2]) for at in range(len(olds))]
    if all(pieces):
        parts = [total(piece or ()) for piece in pieces]
    elif live:
        parts = [live.get(at) or Size.fixed(old) for at, old in enumerate(olds)]
    else:
        parts = [Size.fixed(old) for old in olds]
    if size.old != UNKNOWN_SIZE and not all(pieces):
        why = f"cuts an axis into {olds[:8]}, and nothing says which pieces change"
        if live:
            tracer.solver.equate(size, total(parts), f"{node} {why}")
        else:
            tracer.give_up(node, [size], why)
    if tracer.argument(node, "split"):
        tracer.set_argument(node, "split", lambda _: [part.now for part in parts])
    for name, part in zip(node.outputs, parts, strict=True):
        tracer.axes[name] = [*given[:axis], part, *given[axis + 1 :]]
    return tracer.axes[node.outputs[0]]


def _bounds(size: Size, bound: int, step: int = 1) -> dict[str, int]:
    """Return what a bound or an index may become, the likelier first."""
    old, new, terms = size.old, size.now, list(size.terms())
    if not size.moves or abs(bound) > old + 1 or 0 <= bound < abs(step):
        return {STAYS: bound}
    position = min(max(bound + old * (bound < 0), 0), old)
    before, after = _terms_between(size, 0, position), _terms_between(size, position, old)
    if len(terms) > 1 and before is not None and after is not None:
        seam = -total(after).now if bound < 0 else total(before).now + bound - position
        is_a_sequence = not any(term.parts for term in terms)  # Which may be cut to a limit.
        return {"follows a seam": seam} | ({STAYS: bound} if is_a_sequence else {})
    if abs(bound) == 1 < old - 1:
        return {STAYS: bound}
    sign, count = (1, bound) if bound > 0 else (-1, -bound)
    if bound == -1:
        values = {STAYS: 1}
    elif count >= old - 1:
        values = {"follows the far end": new - old + count, STAYS: count}
    else:
        values = dict(counts(count, old, new))
        values["keeps its distance from the middle"] = count + new // 2 - old // 2
        values["is the edge of a centred crop"] = count + (new - old) // 2
    return {reading: sign * max(each, 0) for reading, each in values.items()}


def slice_(tracer: SizeTracer, node: Node) -> Axes:
    axes, dims = list(tracer.read(node)), tracer.dims(node.outputs[0])
    starts, ends = (tracer.argument(node, name) or [] for name in ("starts", "ends"))
    steps = tracer.argument(node, "steps") or [1] * len(starts)
    cuts = []
    for at, axis in enumerate(tracer.argument(node, "axes") or range(len(starts))):
        if axes[axis].old != UNKNOWN_SIZE:
            cuts.append(
                cut := _Cut(tracer, node, at, axes[axis], (starts[at], ends[at], steps[at]))
            )
            axes[axis] = cut.result(dims[axis])

    def wanted(side: int, bounds: list[int]) -> list[int]:
        for cut in cuts:
            bounds[cut.at] = cut.bounds()[side]
        return bounds

    tracer.set_argument(node, "starts", partial(wanted, 0))
    tracer.set_argument(node, "ends", partial(wanted, 1))
    if tracer.argument(node, "steps"):
        tracer.set_argument(node, "steps", partial(wanted, 2))
    return axes


class _Cut:
    """What a Slice does to one axis."""

    def __init__(
        self, tracer: SizeTracer, node: Node, at: int, size: Size, bounds: tuple[int, int, int]
    ) -> None:
        self.at = at
        self._tracer, self._node, self._size, self._olds = tracer, node, size, bounds
        self._live = [tracer.live(node, name).get(at) for name in ("starts", "ends", "steps")]
        self._taken = slice_along(size.old, *bounds)
        self._result = size
        self._chosen: tuple[int, ...] | None = None
        self._is_table = size.is_open and node.inputs[0] not in tracer.from_data

    def result(self, old: int) -> Size:
        tracer, node, size, taken = self._tracer, self._node, self._size, self._taken
        start, end, step = self._olds
        live, is_table = [each for each in self._live if each], self._is_table
        pieces = _terms_between(size, taken.start, taken.stop) if step == 1 else None
        is_cut_whole = not (is_table or size.found.parts) and size.old in (-start, end)
        may_be_a_limit = is_cut_whole or any(
            len(set(_bounds(size, bound).values())) > 1 for bound in (start, end)
        )
        if pieces and not live and not may_be_a_limit:
            self._result = total(pieces)
        elif start == 0 and step == 1 and live and live[-1].old == old:
            self._result = live[-1]
            if is_table and old == size.old:
                tracer.equate(node, size, self._result)
        elif is_table and not live:
            self._result = Size.free(old)
            tracer.doubt_if_alike(self._result, f"{node} takes a piece")
        elif is_table or all(map(self._is_plain, self._olds[:2], self._live)):
            given = live if is_table else [size, *live]
            self._result = tracer.derived(node, old, given, lambda: self._length(self._choose()))
        else:
            self._result = Size(old, root=size.root, is_free=True)
            tracer.guesses.append(self._guess)
        if end == old == size.old and not (is_table or live):
            tracer.edits.append(self._check_whole)
        if is_table and old != size.old:
            tracer.fix(node, [size], f"cuts the constant {node.inputs[0]!r}")
        return self._result

    def bounds(self) -> tuple[int, ...]:
        length, wanted, (start, end, step) = self._size.now, self._result.now, self._olds
        bounds = self._chosen or self._choose(wanted)
        if self._length(bounds) != wanted and step == 1 and not any(self._live):
            ends = {"takes the first": (0, wanted, 1)} if self._taken.start == 0 else {}
            if self._taken.stop == self._size.old:
                ends["takes the last"] = max(length - wanted, 0), length, 1
            if ends:  # Readers can say how long a cut is, but not where it lies.
                bounds = self._tracer.readings.choose(self._finding("the new length"), ends)
        if self._length(bounds) != wanted:
            raise InvalidGear(
                f"{self._node} takes {start}:{end} of the {self._size.old} positions "
                f"of {self._node.inputs[0]!r}, and cannot give {wanted} of {length}"
            )
        return bounds

    def _is_plain(self, bound: int, live: Size | None) -> bool:
        is_an_end = abs(bound) <= 1 or abs(bound) > self._size.old + 1
        return bool(live or is_an_end) and abs(self._olds[2]) <= _WIDEST_PLAIN_STEP

    def _finding(self, what: str) -> str:
        (start, end, step), old = self._olds, self._size.old
        cut = f"{start}:{end if abs(end) <= old else ''}" + (f":{step}" if step != 1 else "")
        return f"{self._node} takes {cut} of an axis of {old} (cut {self.at}), and {what} is open"

    def _choose(self, wanted: int | None = None) -> tuple[int, ...]:
        """Read the start, the end and the step, as far as readers that need a length allow."""
        size, (start, end, step) = self._size, self._olds
        steps = {STAYS: step}
        if abs(step) > _WIDEST_PLAIN_STEP and size.moves:
            strides = counts(abs(step), size.old, size.now).items()
            steps = {reading: max(new, 1) * step // abs(step) for reading, new in strides}
        sides = [_bounds(size, start, step), _bounds(size, end), steps]
        sides = [
            {"is computed": live.now} if live else side
            for live, side in zip(self._live, sides, strict=True)
        ]
        possible = list(product(*(set(side.values()) for side in sides)))
        if wanted is not None:
            possible = [each for each in possible if self._length(each) == wanted]
        if not possible:
            return tuple(next(iter(side.values())) for side in sides)
        for at, what in enumerate(("its start", "its end", "its step")):
            left = {each[at] for each in possible}
            values = {reading: new for reading, new in sides[at].items() if new in left}
            if len({slice_along(size.now, *each) for each in possible}) > 1:
                new = self._tracer.readings.choose(self._finding(what), values)
            else:
                new = next(iter(values.values()))
            possible = [each for each in possible if each[at] == new]
        return possible[0]

    def _length(self, bounds: tuple[int, ...]) -> int:
        return len(slice_along(self._size.now, *bounds))

    def _guess(self) -> None:
        if self._result.new is None:
            self._chosen = self._choose()
            self._tracer.solver.assign(self._result, self._length(self._chosen), str(self._node))

    def _check_whole(self) -> None:
        """A crop to another tensor's size takes everything where the two happen to be equal."""
        size = self._size.found
        others = self._tracer.changed_sizes()
        alike = (each for each in others if (each.old, each.root) == (size.old, size.root))
        if size.root and any(each.now < min(size.now, self._result.now) for each in alike):
            self._tracer.readings.doubt(
                f"{self._node} crops to {size.old}, which several sizes were"
            )


def gather(tracer: SizeTracer, node: Node) -> Axes:
    data, indices = tracer.read(node), tracer.read(node, 1)
    axis = worked_axes(tracer, node)[0] % len(data)
    _index(tracer, node, data[axis], indices)
    return [*data[:axis], *indices, *data[axis + 1 :]]


def elements(tracer: SizeTracer, node: Node) -> Axes:
    """GatherElements and ScatterElements."""
    data, indices = tracer.read(node), tracer.read(node, 1)
    axis = worked_axes(tracer, node)[0] % len(data)
    for at, pair in enumerate(zip(data, indices, strict=True)):
        if at != axis and pair[0].old == pair[1].old:
            tracer.equate(node, *pair)
    _index(tracer, node, data[axis], indices)
    if node.op == "GatherElements":
        return indices
    tracer.broadcast(node, [indices, tracer.read(node, 2)])
    return data


def by_coordinates(tracer: SizeTracer, node: Node) -> Axes:
    """GatherND and ScatterND."""
    data, (*indices, depth) = tracer.read(node), tracer.read(node, 1)
    shared = node.attrs.get("batch_dims", 0)
    tracer.fix(node, [depth])
    tracer.broadcast(node, [data[:shared], indices[:shared]])
    for column in range(depth.old):
        _index(tracer, node, data[shared + column], indices, column)
    picked = [*indices, *data[shared + depth.old :]]
    if node.op == "GatherND":
        return picked
    tracer.broadcast(node, [picked, tracer.read(node, 2)])
    return data


def _index(
    tracer: SizeTracer, node: Node, size: Size, axes: Axes, column: int | None = None
) -> None:
    """Relate an axis to the indices into it, which are the node's second input."""
    name, tensor = node.inputs[1], tracer.tensor(node.inputs[1])
    if name in tracer.from_data:
        # Indices from a TopK over all anchors need a table of all anchors.
        for ranked in tracer.reduced.get(name, ()):
            if ranked.old == size.old:
                tracer.equate(node, ranked, size)
        if size.is_open:
            tracer.edits.append(partial(_check_table, tracer, node, size))
        return
    if name in tracer.from_shapes:
        return
    values = tensor.array() if tensor else None
    if values is not None and column is not None:
        values = values[..., column]
    along = None if values is None else _counting_axis(values, size.old)
    if along is not None:
        tracer.equate(node, size, axes[along])
        return

    def edit() -> None:
        if not size.moves:
            return
        olds = [] if values is None else np.unique(values).tolist()
        finding = f"{node} reads the positions {name!r} {olds[:4]} of an axis of {size.old}"
        if len(olds) == 1 and tensor and column is None:
            readings = _bounds(size, olds[0])
            inside = {each: new for each, new in readings.items() if -size.now <= new < size.now}
            new = tracer.readings.choose(finding, inside or readings)
            if new != olds[0]:
                moved = Tensor.of(np.full(tensor.shape, new), tensor.dtype)
                tracer.set_input(node, [1], moved, f"its index {olds[0]} became {new}")
        elif olds in ([], [0, 1]) or any({*_bounds(size, at).values()} != {at} for at in olds):
            farthest = max(map(abs, olds), default=0) + 1
            tracer.doubt_if_moved([size], f"{finding}, which may follow its size", count=farthest)

    tracer.edits.append(edit)


def _check_table(tracer: SizeTracer, node: Node, size: Size) -> None:
    cells = (each for axes in tracer.axes.values() for each in axes if each.found.parts)
    if size.is_open and any(each.old == size.old and each.moves for each in cells):
        finding = f"{node} looks up {node.inputs[0]!r}, which has a row for each position"
        tracer.readings.doubt(finding)


def _counting_axis(values: Array, count: int) -> int | None:
    """Return the axis along which indices run through all positions, if there is one."""
    for axis, length in enumerate(values.shape):
        if length == count > 1 and (np.moveaxis(values, axis, -1) == np.arange(count)).all():
            return axis
    return None
