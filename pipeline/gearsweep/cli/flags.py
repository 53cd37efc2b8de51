"""The flags that `run` and `convert` share. Each sets the config's key of the same name."""

import tomllib
from collections.abc import Callable
from typing import Any, get_origin

import click

from gearsweep_workers.contract.options import FLAGS, OPTION_TYPES, ModelOptions, alternatives

_Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]


def _flag(name: str) -> _Decorator:
    spellings = list(dict.fromkeys(f"--{name.replace('_', gap)}" for gap in "-_"))
    kinds, details = alternatives(OPTION_TYPES[name]), FLAGS[name]._asdict()
    if getattr(ModelOptions(), name) is True:
        spellings = [f"{each}/--no-{each[2:]}" for each in spellings]
    elif kinds == [bool]:
        details["is_flag"] = True
    elif kinds in ([int], [float]):
        details["type"] = kinds[0]
    elif all(isinstance(kind, str | int) for kind in kinds):
        details["type"] = click.Choice(kinds)
    return click.option(*spellings, name, default=None, **details)


_FLAGS = [
    click.option(
        "--out", required=True, metavar="DIR", help="The output folder, or a store's URL."
    ),
    click.option(
        "--config", metavar="FILE", help="A TOML file of settings. Flags override its top level."
    ),
    *map(_flag, FLAGS),
    click.option("--force", is_flag=True, help="Redo models even if nothing has changed."),
    click.option(
        "--set",
        "assignments",
        multiple=True,
        metavar="KEY=VALUE",
        help="Any other key, as in the config: --set 'timeout = 600'.",
    ),
]


def model_flags(command: Callable[..., Any]) -> Callable[..., Any]:
    for flag in reversed(_FLAGS):
        command = flag(command)
    return command


def as_options(dim: tuple[str, ...], assignments: tuple[str, ...], **flags: Any) -> dict[str, Any]:
    """Return the keyword arguments of `run` or `convert` that the flags stand for."""
    try:
        options = tomllib.loads("\n".join(assignments))
    except tomllib.TOMLDecodeError as error:
        raise click.BadParameter(
            f"write it as in the config: {error}", param_hint="--set"
        ) from None
    flags["dim"] = _dims(dim) or None
    for name in FLAGS:
        if isinstance(texts := flags[name], tuple):  # It may be repeated.
            is_list = get_origin(OPTION_TYPES[name]) is list
            flags[name] = (list(texts) if is_list else ";".join(texts)) or None
    return options | {key: value for key, value in flags.items() if value is not None}


def _dims(texts: tuple[str, ...]) -> dict[str, list[int]]:
    dims = {}
    for text in texts:
        name, _, sizes = map(str.strip, text.rpartition("="))
        numbers = sizes.replace(",", " ").split()
        if not (name and numbers and all(map(str.isdecimal, numbers))):
            raise click.BadParameter(f"{text!r} is not like batch=1,2,4", param_hint="--dim")
        if name in dims:
            raise click.BadParameter(f"{name!r} is given twice", param_hint="--dim")
        dims[name] = list(map(int, numbers))
    return dims
