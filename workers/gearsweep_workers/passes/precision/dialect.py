"""What the stage needs to know of a format."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple, Protocol

from gearsweep_workers.ir.graph import Graph, Model, Node


class Slot(NamedTuple):
    """A port of a node or a graph."""

    holder: Node | Graph
    at: int
    value: str
    is_written: bool
    """A node writes its outputs, and a graph its inputs."""


def input_slots(holder: Node | Graph) -> list[Slot]:
    is_written = isinstance(holder, Graph)
    return [Slot(holder, at, value, is_written) for at, value in enumerate(holder.inputs)]


def output_slots(holder: Node | Graph) -> list[Slot]:
    is_written = isinstance(holder, Node)
    return [Slot(holder, at, value, is_written) for at, value in enumerate(holder.outputs)]


def slots(holder: Node | Graph) -> list[Slot]:
    return input_slots(holder) + output_slots(holder)


class OnnxForm(NamedTuple):
    """A model in ONNX's operators, and the name that each value has in it."""

    model: Model
    name: Callable[[str], str]


class Dialect(Protocol):
    exact: frozenset[str]
    """Operators whose float results are among their inputs, so that they need no rounding."""
    products: frozenset[str]
    """Convolutions and matrix products."""
    keeps_output_names: bool

    def narrow_ports(self, node: Node, model: Model, dtype: int) -> Iterable[int] | str:
        """Return which of a node's `slots` may take a narrow type together, or why none may."""

    def ties(self, node: Node, model: Model) -> Iterator[Sequence[Slot]]:
        """Yield each group of ports, of a node and its subgraphs, that carry one value."""

    def ge_types(self, node: Node, model: Model) -> Sequence[str]:
        """Return what ATC's lists and files may call a node's type."""

    def cast(self, name: str, value: str, result: str, dtype: int) -> Node: ...

    def completed(self, model: Model, origins: Mapping[str, str]) -> Model:
        """Bring all else up to date with the types. `origins` has the value behind each copy."""

    def onnx_form(self, model: Model) -> OnnxForm: ...
