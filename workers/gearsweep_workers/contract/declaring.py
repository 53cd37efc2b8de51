"""How an option is declared: one annotated field, from which all else about it follows.

Beside its type and `msgspec.Meta` for its range, the annotation may hold a `Flag`, a `File`, a
function from `shorthands.py`, and the `Topic` of this flag and those after it.
"""

from collections.abc import Callable, Container
from dataclasses import fields
from enum import Enum, auto
from inspect import isfunction
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, NamedTuple, Union, get_args, get_origin, get_type_hints


class Topic(Enum):
    """The sections of `--help`, in order, each with an example."""

    GEARS = "Choosing gears", "--input-shape 'image:-1,3,224,224' --dynamic-batch-size 1,4"
    TRAFFIC = "Gears from traffic", "--traffic lengths.csv --multiple-of sequence=8"
    FIXED_SIZES = "Changing sizes that the model fixes", "--batch-axes state=1"
    PORTS = "Cutting and pinning", "--out-nodes 'boxes;scores' --pin use_cache=true"
    COMPILER = "Suiting a compiler", "--opset 13 --layout nhwc"
    PRECISION = "Narrowing precision", "--precision fp16 --data samples.npz"
    OUTPUT = "What is written", "--merge --weights embedded"
    CHECKS = "Checking gears", "--require passed,static --backend openvino"
    RESOURCES = "Machines and limits", "--workers 4 --memory 8GB"


class Flag(NamedTuple):
    """Makes an option a flag too. The option's type says how the flag is read."""

    help: str
    metavar: str | None = None
    multiple: bool = False


class File(Enum):
    """The user names a file, relative to the config. This is what a worker gets in its place."""

    LOCATION = auto()
    TEXT = auto()
    NAME_OR_TEXT = auto()
    """A word with no dot or slash is the name of something built in, and stays."""
    TRAFFIC = auto()


class Option(NamedTuple):
    kind: Any
    topic: Topic | None = None
    flag: Flag | None = None
    file: File | None = None
    shorthand: Callable[[Any], Any] | None = None

    @property
    def short_kinds(self) -> list[Any]:
        """The types that its shorthand reads."""
        return alternatives(get_type_hints(self.shorthand)["value"]) if self.shorthand else []


def options_of(holder: Any, but: Container[str] = ()) -> dict[str, Option]:
    """Return the options that a dataclass declares."""
    options, topic, hints = {}, None, get_type_hints(holder, include_extras=True)
    for name in (each.name for each in fields(holder) if each.name not in but):
        marks = getattr(hints[name], "__metadata__", ())
        by_type = {type(mark): mark for mark in marks}
        topic, shorthand = by_type.get(Topic, topic), next(filter(isfunction, marks), None)
        options[name] = Option(hints[name], topic, by_type.get(Flag), by_type.get(File), shorthand)
    return options


def alternatives(kind: Any) -> list[Any]:
    """Return the types of a union, with a literal's values in its place."""
    if get_origin(kind) is Annotated:
        return alternatives(get_args(kind)[0])
    if get_origin(kind) in (Union, UnionType, Literal):
        return [each for part in get_args(kind) for each in alternatives(part)]
    return [] if kind is NoneType else [kind]
