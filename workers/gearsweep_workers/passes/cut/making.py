"""Making gears with their pins, and saying which cut would mend one that goes wrong in its tail."""

import shlex
from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Generic, TypeVar

from gearsweep_workers.contract.errors import ModelError, Unsupported
from gearsweep_workers.contract.options import ModelOptions
from gearsweep_workers.ir.edits import defined_names
from gearsweep_workers.ir.graph import GE_DOMAIN, Model, Node
from gearsweep_workers.passes.cut.ports import ending_at, with_constants, without_unread_inputs
from gearsweep_workers.passes.cut.tails import cut_before, nodes_behind
from gearsweep_workers.passes.gear import Gear
from gearsweep_workers.passes.shapes.maker import GearMaker

_MOST_CUTS_TRIED = 8
_Maker = TypeVar("_Maker", bound=GearMaker, covariant=True)


class CutSource(Generic[_Maker]):
    """What is left of a `whole` source after its cut, with a maker for each set of pins."""

    def __init__(
        self,
        whole: Model,
        model: Model,
        options: ModelOptions,
        new_maker: Callable[[Model, ModelOptions], _Maker],
    ) -> None:
        self._ports = _ports(whole) | _ports(model)
        self._options = options
        self._new_maker = new_maker
        self._model = model
        self.maker = self._maker_of(model)
        self._last: dict[object, tuple[Model, _Maker]] = {(): (model, self.maker)}

    def make(self, gear: Gear) -> Gear:
        try:
            made = self._pinned(gear)[1].make(gear.shapes)
        except ModelError as error:
            if advice := self._advice(gear, _blamed(error)):
                error.args = (f"{error}. Or {advice}",)
            raise
        for name in made.model.graph.outputs if self._options.out_nodes else ():
            if (found := made.standard.type(name)).shape is None and not found.composite:
                raise Unsupported(
                    f"out_nodes names {name!r}, whose rank cannot be inferred, and an output "
                    "needs one: cut before the node that hides it"
                )
        # A merged model picks its gear by all inputs, and a GE gear keeps its dead branches.
        if gear.pinned and not self._options.merge and GE_DOMAIN not in made.model.opsets:
            made = replace(made, model=without_unread_inputs(made.model))
        return replace(made, shapes=gear.shapes, pinned=gear.pinned, plain=made.standard)

    def cut_advice(self, made: Gear) -> str | None:
        """Say which cut would make a gear static, if only its tail is not."""
        graph = made.model.graph
        if not all(made.model.type(name).is_static for name in graph.inputs):
            return None
        return self._advice(made, _dynamic(made.model))

    def _advice(self, gear: Gear, faults: Collection[str]) -> str | None:
        """Cut further back until the gear can be made and is static."""
        model = self._pinned(gear)[0]
        faulty: set[Node] = set()
        for _ in range(_MOST_CUTS_TRIED):
            more = nodes_behind(model, faults) - faulty if faults else set()
            faulty |= more
            if not (more and (outputs := cut_before(model, faulty))):
                break
            head = ending_at(model, outputs)
            try:
                shapes = {name: gear.shapes[name] for name in head.graph.inputs}
                faults = _dynamic(self._maker_of(head).make(shapes).model)
            except ModelError as error:
                faults = _blamed(error)
                continue
            if not faults:
                first = next(node for node in model.graph.nodes if node in faulty)
                flag = shlex.quote(";".join(outputs))
                return f"for a static gear that ends before {first}, cut with --out_nodes {flag}"
        return None

    def _pinned(self, gear: Gear) -> tuple[Model, _Maker]:
        key = tuple((name, array.shape, array.tobytes()) for name, array in gear.pinned.items())
        if key not in self._last:
            model = with_constants(self._model, gear.pinned)
            self._last = {key: (model, self._maker_of(model))}
        return self._last[key]

    def _maker_of(self, model: Model) -> _Maker:
        """What the options say of ports that are gone is no mistake."""
        options, gone = self._options, self._ports - _ports(model)
        batch_axes = {name: axis for name, axis in options.batch_axes.items() if name not in gone}
        values = {name: value for name, value in options.values.items() if name not in gone}
        return self._new_maker(model, replace(options, batch_axes=batch_axes, values=values))


def _ports(model: Model) -> set[str]:
    return {*model.graph.inputs, *model.graph.outputs}


def _dynamic(model: Model) -> list[str]:
    return [name for name in defined_names(model.graph) if not model.type(name).is_static]


def _blamed(error: BaseException | None) -> list[str]:
    """Return the tensor that an error blames, or the one does that it restates."""
    while isinstance(error, ModelError):
        if error.tensor:
            return [error.tensor]
        error = error.__context__
    return []
