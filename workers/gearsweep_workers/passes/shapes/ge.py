"""Making one gear of a GE graph, as a GE graph or as ONNX."""

from dataclasses import replace
from typing import NamedTuple

from gearsweep_workers.contract.errors import InvalidGear, Unsupported
from gearsweep_workers.contract.options import ModelOptions
from gearsweep_workers.ge.descriptors import Descriptor
from gearsweep_workers.ge.records import model_record, op_record, producers
from gearsweep_workers.ge_lowering import storage
from gearsweep_workers.ge_lowering.axis_names import with_axes_named
from gearsweep_workers.ge_lowering.edits import with_nodes_mapped
from gearsweep_workers.ge_lowering.lowering import Lowering, check_runnable, lowerable
from gearsweep_workers.ge_lowering.seeded_weights import SeededWeights
from gearsweep_workers.ge_lowering.table import recovered
from gearsweep_workers.ir.dtypes import InputShapes
from gearsweep_workers.ir.graph import Graph, Model
from gearsweep_workers.passes.gear import Batching, Gear, OutputAxes
from gearsweep_workers.passes.shapes.ge_ranges import with_ranges
from gearsweep_workers.passes.shapes.ge_rebatch import Follower, cannot_follow
from gearsweep_workers.passes.shapes.ge_resize import with_new_sizes
from gearsweep_workers.passes.shapes.goldens import Goldens
from gearsweep_workers.passes.shapes.maker import GearMaker
from gearsweep_workers.passes.shapes.rebatch.transform import rebatch
from gearsweep_workers.request.plan import GearPlan
from gearsweep_workers.specialise.specialiser import Specialiser

_OWN_LOWERING = (
    "compared with gearsweep's own reading of GE's operators, which only golden outputs in `data` "
    "can check"
)


class _Sized(NamedTuple):
    """A GE graph whose constants hold for some input shapes, and its meaning at them."""

    model: Model
    lowering: Lowering
    lowered: Model
    changes: list[str]


class GeGearMaker(GearMaker):
    def __init__(
        self, source: Model, options: ModelOptions, plan: GearPlan, goldens: Goldens | None = None
    ) -> None:
        for fault in storage.disagreements(source):
            raise Unsupported(
                f"{fault}, as in a dump from the middle of GE's layout passes: "
                "start from an earlier one"
            )
        graph = with_axes_named(with_nodes_mapped(source.graph, recovered))
        self._ge = replace(source, graph=replace(graph, outputs=graph.outputs or _ends(graph)))
        self._plan = plan
        self._as_onnx = options.emit == "onnx"
        self.seeded_weights = SeededWeights(self._ge)
        if self._as_onnx and self.seeded_weights:
            raise Unsupported(
                f"the file leaves out {len(self.seeded_weights)} weights, so it cannot become "
                "ONNX: use an .air, or a dump that was made with DUMP_GE_GRAPH=1"
            )
        super().__init__(lowerable(self._ge, self.seeded_weights), options, goldens)
        self._last: dict[object, _Sized] = {}

    def specialised(self, shapes: InputShapes) -> Gear:
        sized = self._source_lowered(shapes)
        return self._gear(sized, reference=sized.lowered)

    def rebatched(self, shapes: InputShapes, batching: Batching, output_axes: OutputAxes) -> Gear:
        sized = self._source_lowered(batching.at_source_size(shapes))
        lowering, before = sized.lowering, sized.lowered
        try:
            traced = rebatch(before, batching, output_axes)
        except Unsupported as error:
            raise Unsupported("; ".join([str(error), *lowering.carried.values()][:4])) from None
        assert traced.batching
        after, batching = traced.model, traced.batching
        lowered = Specialiser(after, self._memo).specialise(self._stored(shapes))
        if self._as_onnx:
            gear = self._gear(sized._replace(lowered=lowered), before)
            return replace(gear, notes=gear.notes + traced.notes, batching=batching)
        for copies in traced.notes:
            raise cannot_follow(f"an operator ({copies})")

        follower = Follower(sized.model, lowering, before, after, lowered.types, batching)
        model = follower.model()
        try:
            again, followed = self._lowered(lowerable(model, self.seeded_weights), shapes)
        except InvalidGear as error:
            raise cannot_follow(f"an operator ({error})") from None
        for name, found in again.found.items():
            if name in lowering.found and (follower.new_type(name) or found) != found:
                raise cannot_follow(repr(name))
        gear = self._gear(_Sized(model, again, followed, sized.changes), before)
        return replace(gear, batching=batching)

    def _stored(self, shapes: InputShapes) -> InputShapes:
        ports = producers(self._ge.graph)
        return {
            name: storage.stored_shape(ports.get(name, Descriptor()), shape)
            for name, shape in shapes.items()
        }

    def _source_lowered(self, shapes: InputShapes) -> _Sized:
        """Gears that differ only in their batch size all start from one lowering."""
        key = tuple(shapes.values())
        if key not in self._last:
            self._last = {key: self._sized(shapes)}
        return self._last[key]

    def _sized(self, shapes: InputShapes) -> _Sized:
        own = self._at_source_sizes(shapes)
        lowering, lowered = self._lowered(self._source, own)
        if own == shapes:
            return _Sized(self._ge, lowering, lowered, [])
        resized = self._resized(lowered, self._stored(own), self._stored(shapes))
        model, changes = with_new_sizes(self._ge, lowering, resized)
        again, followed = self._lowered(lowerable(model, self.seeded_weights), shapes)
        for name, found in again.found.items():
            resized.check(lowering.resolve(name), found.shape, repr(name))
        return _Sized(model, again, followed, changes)

    def _lowered(self, source: Model, shapes: InputShapes) -> tuple[Lowering, Model]:
        lowering = Lowering(source, self._memo, types_dead_branches=not self._as_onnx)
        return lowering, lowering.lower(shapes, self._ge.graph.outputs)

    def _gear(self, sized: _Sized, reference: Model) -> Gear:
        model, lowering, lowered, changes = sized
        notes, dead = [*lowering.notes.values(), *changes], set(lowering.dead_branches.values())
        if self._as_onnx:
            check_runnable(lowered)
            notes += [f"{op} is left out, as no output needs it" for op in lowering.carried]
            return Gear(
                lowered,
                notes=notes,
                changed_dims=changes,
                reference=reference,
                dead_branches=dead,
                caveat=_OWN_LOWERING,
            )
        # The writer brings descriptors up to date only where it sees that types have changed.
        record = replace(model_record(model), read_types={})
        typed = replace(model, types=model.types | lowering.found, origin=record)
        caveat = (
            f"with seeded stand-ins for {len(self.seeded_weights)} weights that the file leaves out"
        )
        return Gear(
            with_ranges(typed, self._plan),
            notes=[*notes, *lowering.carried.values()],
            plain=lowered,
            changed_dims=changes,
            reference=reference,
            caveat=caveat if self.seeded_weights else None,
            dead_branches=dead,
        )


def _ends(graph: Graph) -> tuple[str, ...]:
    """A graph that lists no outputs has, as in GE, those of the operators that nothing follows."""
    read = {name for node in graph.nodes for name in node.inputs}
    waited_for = {name for node in graph.nodes for name in op_record(node).controls}
    last = (n for n in graph.nodes if read.isdisjoint(n.outputs) and n.name not in waited_for)
    return tuple(name for node in last for name in node.outputs)
