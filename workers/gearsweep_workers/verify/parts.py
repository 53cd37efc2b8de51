"""Comparing a gear with its source part by part, from one shared tensor to the next.

Each part gets the source's own values as its inputs, so no error builds up and none fades. The
source runs a stretch at a time, and a value is let go once nothing later reads it.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from gearsweep_workers.ir.dtypes import DType
from gearsweep_workers.ir.graph import Model, Node
from gearsweep_workers.ir.tensors import Array
from gearsweep_workers.ops.operators import BROADCASTS, REDUCTIONS, is_random
from gearsweep_workers.passes.gear import Gear
from gearsweep_workers.runtimes import tolerances
from gearsweep_workers.runtimes.compare import (
    SMALLEST_SCALE,
    Difference,
    Outputs,
    compare,
    difference,
    flattened,
    is_quantiser,
    magnitudes,
    widened,
)
from gearsweep_workers.verify.feeds import Feeds
from gearsweep_workers.verify.graph_file import GraphFile
from gearsweep_workers.verify.sharing import Shared, shared_tensors
from gearsweep_workers.verify.signs import is_flat
from gearsweep_workers.verify.source_values import SourceValues

_STRETCH_BYTES = 1 << 26
_UNKNOWN_BYTES = _STRETCH_BYTES // 128
_TIPPED_SHARE = 1e-3
_MOST_ROUNDS = 4


class Fault(NamedTuple):
    tensor: str
    node: Node | None
    difference: Difference

    def __str__(self) -> str:
        place = f", at {self.node}" if self.node else ""
        return f"the first tensor to differ is {self.tensor!r}{place}: it {self.difference.fault}"


@dataclass
class Findings:
    shared: Mapping[str, Shared]
    faults: list[Fault] = field(default_factory=list)
    error: float = 0.0
    agreed: set[str] = field(default_factory=set)
    flat: set[str] = field(default_factory=set)
    """The tensors that hold one value or none, and so would agree with much else."""
    unjudged: set[str] = field(default_factory=set)
    """The random tensors that could not be given the source's noise."""
    made_alike: set[str] = field(default_factory=set)
    """The tensors whose values prove nothing, but whose nodes are the source's own."""
    outputs: Outputs = field(default_factory=dict)
    """The source's, with seeded noise."""


class Parts:
    def __init__(
        self, source: GraphFile, file: GraphFile, written: Model, gear: Gear, chosen: float | None
    ) -> None:
        """`chosen` is the user's own tolerance, for every tensor."""
        self._source, self._file = source, file
        self._written, self._gear, self._chosen = written, gear, chosen
        self._outputs = gear.standard.graph.outputs
        self._stretches = self._source_stretches()
        self._made: dict[int, list[str]] = {at: [] for at in sorted({*self._stretches.values()})}
        for name, stretch in self._stretches.items():
            self._made[stretch].append(name)
        self._nodes = file.needed(self._outputs)
        self._source_types = {value.dtype for value in gear.standard.types.values()}
        self._shared = shared_tensors(gear, written, self._stretches, source.constants)

    def compare(self, feeds: Feeds) -> Findings:
        """A name that was given to another value shows as two faults: where it is made, and where
        it is read. Without it the two parts are one, which agrees."""
        first = found = self._compare(feeds, self._shared)
        for _ in range(0 if self._gear.keeps_names else _MOST_ROUNDS):
            suspects = {fault.tensor for fault in found.faults}.difference(self._outputs)
            if not suspects or len(first.faults) == 1:
                break
            kept = {name: each for name, each in found.shared.items() if name not in suspects}
            found = self._compare(feeds, kept)
        return first if found.faults else found

    def _source_stretches(self) -> dict[str, int]:
        """Number each source value by its stretch. A constant is in its first reader's."""
        stretches: dict[str, int] = {}
        constants, taken = self._source.constants, 0
        for node in self._source.needed(self._outputs):
            if node.op != "Constant":
                new = [n for n in node.inputs if n in constants and n not in stretches]
                new += filter(None, node.outputs)
                stretches |= dict.fromkeys(new, taken // _STRETCH_BYTES)
                types = map(self._gear.standard.type, new)
                sizes = (t.nbytes if t.is_static or not t.dtype else _UNKNOWN_BYTES for t in types)
                taken += sum(sizes)
        return dict.fromkeys((*self._gear.standard.graph.inputs, *self._outputs), 0) | stretches

    def _schedule(self, shared: Mapping[str, Shared]) -> dict[int, list[str]]:
        """Return the gear's tensors, each under the first stretch after which its part can run."""
        ready = {name: self._stretches.get(each.name, 0) for name, each in shared.items()}
        due = {name: ready[name] for name in self._outputs}
        for node in self._nodes:
            constants = self._file.constants.intersection(node.inputs)
            due |= {name: ready[name] for name in sorted(constants) if name in shared}
            start = max((ready.get(n, 0) for n in node.inputs if n not in constants), default=0)
            for name in filter(None, node.outputs):
                if name in shared:
                    due[name] = max(start, ready[name])
                else:
                    ready[name] = start
        schedule = defaultdict(list)
        for name, stretch in due.items():
            schedule[stretch].append(name)
        return schedule

    def _last_uses(self, uses: Mapping[int, Iterable[str]]) -> dict[str, int]:
        """Return the last stretch that needs each source value, given those that the gear uses."""
        last: dict[str, int] = {}
        for stretch, made in self._made.items():
            read = _inputs(filter(None, map(self._source.producer, made))) - self._source.constants
            carried = [name for name in read if self._stretches.get(name, 0) < stretch]
            last |= dict.fromkeys([*carried, *uses[stretch]], stretch)
        return last

    def _compare(self, feeds: Feeds, shared: Mapping[str, Shared]) -> Findings:
        schedule = self._schedule(shared)
        given = {name for name in shared if self._written.type(name).dtype} - self._file.constants
        reads = {
            stretch: given & {*_inputs(self._file.needed(schedule[stretch], given)), *feeds}
            for stretch in self._made
        }
        last_uses = self._last_uses(
            {at: [shared[name].name for name in (*schedule[at], *reads[at])] for at in self._made}
        )
        found, values = Findings(shared), SourceValues(self._source, feeds, self._gear)
        held: set[str] = set()
        for stretch, made in self._made.items():
            values.compute(wanted := [name for name in made if name in last_uses])
            inputs = {n: shared[n].stored(values[shared[n].name]) for n in reads[stretch]}
            self._judge(self._file.run(schedule[stretch], inputs), inputs, values, found)
            if found.faults and self._gear.keeps_names:
                break
            held = {name for name in (*held, *wanted) if last_uses[name] > stretch}
            values.keep(held)
        order: dict[Node | None, int] = {node: at for at, node in enumerate(self._nodes)}
        found.faults.sort(key=lambda f: (order.get(f.node, 0), f.tensor in self._file.constants))
        return found

    def _judge(
        self, results: Mapping[str, Any], inputs: Feeds, values: SourceValues, found: Findings
    ) -> None:
        def judged(name: str, want: Outputs) -> Difference:
            tensor = found.shared[name]
            if not isinstance(results[name], np.ndarray) or tensor.name not in want:
                tolerance = self._chosen or tolerances.of_types(DType.FLOAT)
                return compare(want, flattened({name: results[name]}), tolerance)
            got = tensor.restored(results[name], want[tensor.name].shape)
            return self._difference(name, want[tensor.name], got, inputs)

        differences = {}
        for name in results:
            want = values.flattened(found.shared[name].name)
            differences[name] = judged(name, want)
            if all(map(is_flat, want.values())):
                found.flat.add(name)
            if name in self._outputs:
                found.outputs |= want
        if values.has_float16 and (off := [name for name, d in differences.items() if d.fault]):
            originals = {name: tensor.name for name, tensor in found.shared.items()}
            again = values.from_rounded([originals[name] for name in off], {*originals.values()})
            differences |= {name: judged(name, again.flattened(originals[name])) for name in off}

        for name, each in differences.items():
            if not each.fault:
                found.agreed.add(name)
                found.error = max(found.error, each.error)
            elif name in self._file.constants and name not in self._outputs:
                if self._gear.keeps_names:
                    reader = next(node for node in self._nodes if name in node.inputs)
                    found.faults.append(Fault(name, reader, each))
            elif any(n.outputs[0] in self._other_noise for n in self._file.needed([name], inputs)):
                found.unjudged.add(name)
            else:
                found.faults.append(Fault(name, self._file.producer(name), each))

    def _difference(self, name: str, want: Array, got: Array, inputs: Feeds) -> Difference:
        if (want.dtype, want.shape) == (got.dtype, got.shape) and np.array_equal(want, got):
            return Difference(0.0, None)
        part, tolerance = self._file.needed([name], inputs), self._chosen
        if tolerance is None and self._is_exact(name):
            tolerance = 0.0
        elif tolerance is None:
            names = (name, *(each for node in part for each in node.outputs))
            types = self._source_types.intersection(self._written.type(n).dtype for n in names)
            tolerance = tolerances.of_types(*types)
        smallest = 0.0 if self._gear.keeps_arithmetic or not part else SMALLEST_SCALE
        if any(node.op in REDUCTIONS for node in part) and not self._gear.keeps_arithmetic:
            # Terms may cancel, and leave little but the rounding of the largest.
            terms = (widened(inputs[n]) for n in _inputs(part) if n in inputs)
            sizes = (magnitudes(x).max(initial=0) for x in terms if x.dtype.kind == "f")
            smallest = max(smallest, float(max(sizes, default=0)))
        found = difference(want, got, tolerance, smallest)
        producer = self._file.producer(name)
        if found.fault and producer and is_quantiser(producer) and is_tipped(want, got):
            return Difference(0.0, None)
        return found

    def _is_exact(self, name: str) -> bool:
        """A weight is copied, and an elementwise node has no sum to reorder."""
        node, constants = self._source.producer(name), self._source.constants
        if name in constants or not node:
            return name in constants
        computed = set(node.inputs) - constants - {""}
        # What was folded into a constant may have been rounded otherwise.
        is_fed_alike = computed <= self._shared.keys() and computed.isdisjoint(self._file.constants)
        is_repeatable = self._gear.keeps_arithmetic and DType.FLOAT16 not in self._source_types
        return is_repeatable and is_fed_alike and node.op in BROADCASTS

    @cached_property
    def _other_noise(self) -> set[str]:
        """The first outputs of the random nodes that do not draw the source's numbers: seeds go by
        name, and a batch that is run whole draws others than its samples."""
        found = set()
        for node in self._written.graph.nodes:
            inner = (each for graph in node.graphs.values() for each in graph.walk())
            if any(map(is_random, (node, *inner))):
                twin = self._source.producer(node.outputs[0])
                if self._gear.batching or node.graphs or not twin or twin.op != node.op:
                    found.add(node.outputs[0])
        return found


def _inputs(nodes: Iterable[Node]) -> set[str]:
    return set(chain.from_iterable(node.inputs for node in nodes))


def is_tipped(want: Array, got: Array) -> bool:
    """Say whether quantised values differ only by one step, and in few places."""
    want, got = widened(want), widened(got)
    if want.dtype.kind not in "iu" or want.shape != got.shape:
        return False
    steps = np.abs(want.astype(np.int32) - got)
    return bool(steps.max() <= 1 and steps.sum() <= max(1, _TIPPED_SHARE * steps.size))
