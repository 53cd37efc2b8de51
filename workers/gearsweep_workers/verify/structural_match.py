"""Showing that a gear's file computes just what its source does, so that one run serves for both.

From the outputs back, a node that is the source's own, with the source's weights to the bit, need
not be run twice. For the rest, which is folded values and moved Transposes, the source's nodes are
run on the shapes and values that the gear had, and must give the gear's results to the bit.
"""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from onnx import numpy_helper

from gearsweep_workers.ir.dtypes import Shape
from gearsweep_workers.ir.graph import Model, Node
from gearsweep_workers.ir.tensors import Array
from gearsweep_workers.ops.operators import is_random
from gearsweep_workers.runtimes.compare import is_quantiser
from gearsweep_workers.runtimes.ort import Session
from gearsweep_workers.verify.graph_file import GraphFile, attributes, content_of
from gearsweep_workers.verify.signs import THRESHOLDS, is_flat, is_layer

_MEASURES = ("Shape", "Size")
_MOST_SHOWN_BYTES = 1 << 28


class NoMatch(Exception):
    """The gear may well be right, but only a run of the source can tell."""


class SourceGraph:
    """What the gears of one source are held to."""

    def __init__(self, file: GraphFile, outputs: Iterable[str]) -> None:
        """The outputs are those that were asked for, which may be a cut's."""
        self.file, self.outputs = file, set(outputs)
        self.varying = set(file.inputs)
        """The values that depend on more of the inputs than their shapes, or on chance."""
        for node in file.nodes:
            reads_values = not (self.varying.isdisjoint(node.inputs) or node.op in _MEASURES)
            if reads_values or is_random(node) or file.is_opaque(node):
                self.varying.update(filter(None, node.outputs))
        self._last: tuple[object, Session] | None = None

    def compute(self, names: set[str], given: Mapping[str, Array]) -> dict[str, Any]:
        """Most gears ask for the same values as the last one, and share its session."""
        key = names, set(given)
        if not (self._last and self._last[0] == key):
            self._last = key, self.file.session(sorted(names), given)
        return self.file.results(self._last[1], given)


class StructuralMatch:
    def __init__(self, source_graph: SourceGraph, gear: GraphFile, written: Model) -> None:
        """Raise NoMatch unless little of the source would have to run."""
        self._source_graph, self._source, self._gear = source_graph, source_graph.file, gear
        self._written = written
        self._claims: list[tuple[str, str]] = []
        """Each value of the gear's that only a run can show to be this one of the source's."""
        self._given: set[str] = set()
        """The values that the source's nodes take from the gear, which has them by that name."""
        self._measures: list[tuple[Node, str]] = []
        """The source's Shape and Size nodes, each with the gear's tensor that it is to measure."""
        self._walked: set[str] = set()
        self._room = _MOST_SHOWN_BYTES
        self.shown: set[str] = set()
        """The gear's values that `holds` needs."""
        self._pair_up()
        self.measured = {name for _, name in self._measures}

    def holds(self, values: Mapping[str, Any], shapes: Mapping[str, Shape]) -> bool:
        """Say whether the source gives what the gear did, in a run that had these inside it."""
        if not shapes.keys() >= self.measured:
            return False
        known = {node.outputs[0]: _measure(node, shapes[name]) for node, name in self._measures}
        if wanted := {theirs for _, theirs in self._claims} - known.keys():
            known |= self._source_graph.compute(wanted, known | {n: values[n] for n in self._given})
        return all(self._agrees(ours, theirs, values, known) for ours, theirs in self._claims)

    def _agrees(
        self, ours: str, theirs: str, values: Mapping[str, Any], known: Mapping[str, Any]
    ) -> bool:
        if not isinstance(want := known[theirs], np.ndarray):
            return False
        if ours in self._gear.stored:
            return content_of(numpy_helper.from_array(want)) == self._gear.content(ours)
        if theirs in self._source_graph.varying and is_flat(want):
            return False  # It would agree with much else.
        got = values[ours]
        return (want.dtype, want.shape, want.tobytes()) == (got.dtype, got.shape, got.tobytes())

    def _pair_up(self) -> None:
        source, gear = self._source, self._gear
        is_same_language = gear.opsets.items() <= source.opsets.items() and not gear.has_functions
        if not is_same_language or gear.outputs != self._source_graph.outputs:
            raise NoMatch
        pending, seen = [(name, name) for name in gear.outputs], set()
        while pending:
            if (pair := pending.pop()) not in seen:
                seen.add(pair)
                pending += self._grounds(*self._resolved(*pair))

    def _resolved(self, ours: str, theirs: str) -> tuple[str, str]:
        """Step back over the nodes that change nothing."""
        ours, theirs = self._gear.uncopied(ours), self._source.uncopied(theirs)
        cast = self._source.producer(theirs)
        if (
            ours != theirs
            and ours not in self._gear.stored
            and cast
            and cast.qualified_op == "Cast"
        ):
            # ONNX Runtime loads no file in which a tensor has another type than is declared.
            is_idle = attributes(cast)["to"].i == self._written.type(ours).dtype
            if is_idle and (before := self._resolved(ours, cast.inputs[0]))[1] == ours:
                return before
        return ours, theirs

    def _grounds(self, ours: str, theirs: str) -> list[tuple[str, str]]:
        """Return the pairs of values that must be the same, for these two to be."""
        source, gear = self._source, self._gear
        if ours in gear.stored and theirs in source.stored:
            if gear.content(ours) != source.content(theirs):
                raise NoMatch
            return []
        if ours == theirs and (not ours or (ours in gear.inputs and ours in source.inputs)):
            return []
        if not (ours and theirs) or (ours in gear.stored and theirs in self._source_graph.varying):
            raise NoMatch
        node, twin = gear.producer(ours), source.producer(theirs)
        if ours == theirs and node and twin and _form(node) == _form(twin):
            pairs = list(map(self._resolved, node.inputs, twin.inputs))
            has_same_inputs = all(a == b or a in gear.stored for a, b in pairs)
            if (has_same_inputs or is_layer(twin)) and not source.is_opaque(twin):
                return pairs
        self._claims.append((ours, theirs))
        self._show(set() if ours in gear.stored else {ours})
        return [(name, name) for name in self._taken_from_gear(theirs)]

    def _taken_from_gear(self, wanted: str) -> list[str]:
        """Follow a value back through the source, to the tensors that the gear has too."""
        varying, taken, pending = self._source_graph.varying, [], [wanted]
        while pending:
            if (name := pending.pop()) in self._walked:
                continue
            self._walked.add(name)
            if not (node := self._source.producer(name)):
                self._given.update(self._source.inputs.keys() & {name})
            elif node.qualified_op in _MEASURES and (twin := self._twin_in_shape(node.inputs[0])):
                self._measures.append((node, twin))
                taken.append(twin)
            elif name in varying and not _is_slight(node, self._source):
                raise NoMatch
            else:
                shared = {n for n in node.inputs if n in varying and self._gear.has_computed(n)}
                self._given |= shared
                self._show(shared)
                taken += shared
                pending += set(node.inputs) - shared
        return taken

    def _show(self, names: set[str]) -> None:
        for name in names - self.shown - self._gear.inputs.keys():
            declared = self._written.type(name)
            if not declared.is_static or declared.nbytes > self._room:
                raise NoMatch
            self._room -= declared.nbytes
            self.shown.add(name)

    def _twin_in_shape(self, name: str) -> str | None:
        while not self._gear.has_computed(name):
            node = self._source.producer(name)
            if not (node and node.qualified_op in ("Cast", "Identity")):
                return None
            name = node.inputs[0]
        return name


def _is_slight(node: Node, file: GraphFile) -> bool:
    """Say whether a node is cheap to run again, and would hand on any fault in its inputs."""
    is_lossy = node.op in THRESHOLDS or is_quantiser(node)
    return not (is_lossy or is_layer(node) or is_random(node) or file.is_opaque(node))


def _form(node: Node) -> object:
    return node.qualified_op, len(node.inputs), node.outputs, attributes(node)


def _measure(node: Node, shape: Shape) -> Array:
    bounds = {name: each.i for name, each in attributes(node).items()}
    dims = np.array(shape[bounds.get("start") : bounds.get("end")], np.int64)
    return dims if node.op == "Shape" else np.array(dims.prod())
