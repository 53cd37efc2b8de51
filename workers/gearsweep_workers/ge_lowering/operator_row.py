"""A row of the operator table."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import cached_property
from typing import Any, NamedTuple

from gearsweep_workers.ge_lowering.layout_family import LayoutFamily
from gearsweep_workers.ge_lowering.node_view import GeNodeView
from gearsweep_workers.ops.signatures import Arity, Formal, Signature
from gearsweep_workers.packing.recipes import Dims

_ARITIES = {"?": Arity.OPTIONAL, "*": Arity.DYNAMIC}

Meaning = Callable[[GeNodeView], str | Sequence[str]]
"""Adds the ONNX nodes that compute an operator's outputs, and returns those outputs."""


class Attribute(NamedTuple):
    """What a prototype declares. A row may give just the default, where that shows the type."""

    kind: Any
    """int, float, bool, str, DataType, or a type such as `list[int]`."""
    default: Any = None
    is_required: bool = False

    @staticmethod
    def of(given: Any) -> Attribute:
        if isinstance(given, Attribute):
            return given
        if isinstance(given, tuple):
            return Attribute(list[float] if float in map(type, given) else list[int], given)
        return Attribute(type(given), given)


def required(kind: Any) -> Attribute:
    return Attribute(kind, is_required=True)


def if_given(kind: Any) -> Attribute:
    """Declare an attribute that a meaning follows where a file has it, and is never filled in."""
    return Attribute(kind)


class Growth(NamedTuple):
    """What a new batch size does to one operator."""

    old_size: int
    new_size: int
    axis: int | None
    """The axis of the input `x` that holds the batch."""
    outputs: Sequence[Dims]

    def scaled(self, size: int) -> int:
        return size // self.old_size * self.new_size


class Rewrite(Enum):
    AS_RESHAPE = auto()


NewSizes = Callable[[GeNodeView, Growth], Mapping[str, Sequence[int]] | Rewrite]
"""Returns the new values of the inputs, or of a `D` form's attributes, that hold sizes."""


class NamedBy(Enum):
    """Where an operator looks first for the names of its data's axes."""

    DESCRIPTOR = auto()
    ATTRIBUTE = auto()


Trait = LayoutFamily | NamedBy | NewSizes | None


@dataclass(frozen=True)
class GeOperator:
    name: str
    ports: str
    """As in `x filter bias? -> y`, where `?` is optional and `*` is dynamic."""
    meaning: Meaning
    attrs: Mapping[str, Attribute]
    resize: NewSizes | None = None
    axes_named_by: NamedBy | None = None
    layout: LayoutFamily | None = None

    @cached_property
    def signature(self) -> Signature:
        inputs, _, outputs = self.ports.partition("->")
        needed = frozenset(name for name, each in self.attrs.items() if each.is_required)
        return Signature(_formals(inputs), _formals(outputs), needed)

    @cached_property
    def defaults(self) -> Mapping[str, Any]:
        return {name: each.default for name, each in self.attrs.items() if each.default is not None}

    def d_form(self, name: str = "", /, **attrs: Any) -> GeOperator:
        """Return the operator that has these attributes in place of inputs of the same names."""
        ports = " ".join(port for port in self.ports.split() if port not in attrs)
        declared = {**self.attrs, **_attributes(attrs)}
        return replace(self, name=name or f"{self.name}D", ports=ports, attrs=declared)

    def and_d_form(self, name: str = "", /, **attrs: Any) -> tuple[GeOperator, GeOperator]:
        return self, self.d_form(name, **attrs)


def row(name: str, ports: str, meaning: Meaning, /, *traits: Trait, **attrs: Any) -> GeOperator:
    """Declare an operator. The keywords are its attributes, with their defaults."""
    resize = next((each for each in traits if callable(each)), None)
    axes_named_by = next((each for each in traits if isinstance(each, NamedBy)), None)
    layout = next((each for each in traits if isinstance(each, LayoutFamily)), None)
    return GeOperator(name, ports, meaning, _attributes(attrs), resize, axes_named_by, layout)


def _attributes(given: Mapping[str, Any]) -> dict[str, Attribute]:
    return {name: Attribute.of(each) for name, each in given.items()}


def _formals(ports: str) -> tuple[Formal, ...]:
    return tuple(
        Formal(port.rstrip("?*"), _ARITIES.get(port[-1], Arity.REQUIRED)) for port in ports.split()
    )
