"""What the stage needs to know of a format."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple, Protocol

from gearsweep_workers.ir.graph import Model, Node
from gearsweep_workers.ops.ports import Tie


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

    def ties(self, node: Node, model: Model) -> Iterable[Tie]:
        """Return each group of ports, of a node and its subgraphs, that carry one value."""

    def ge_types(self, node: Node, model: Model) -> Sequence[str]:
        """Return what ATC's lists and files may call a node's type."""

    def cast(self, name: str, value: str, result: str, dtype: int) -> Node: ...

    def completed(self, model: Model, origins: Mapping[str, str]) -> Model:
        """Bring all else up to date with the types. `origins` has the value behind each copy."""

    def onnx_form(self, model: Model) -> OnnxForm: ...
