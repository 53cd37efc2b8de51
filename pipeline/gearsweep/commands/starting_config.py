"""`init`: a config to start from, which lists each model's open dims."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import TypeVar

from gearsweep.commands.inspection import fetched_models
from gearsweep.common.display import printable
from gearsweep.common.locations import PathLike
from gearsweep.common.toml_text import toml_key, toml_value
from gearsweep.planning.discovery import discover
from gearsweep_workers.contract.errors import ModelError
from gearsweep_workers.contract.options import ExplicitGear, ModelOptions
from gearsweep_workers.convert.guessed_sizes import suggest_sizes
from gearsweep_workers.files.members import Member

_HEADING = """\
# A starting config: gearsweep run SOURCE --out DIR --config THIS_FILE
# Each model's open dims are listed above its block. Their sizes are guesses: replace them.
"""
_LONGEST_LINE = 100
_MOST_ALIKE = 2
_Kind = TypeVar("_Kind")


def starting_config(sources: Sequence[PathLike]) -> Iterator[str]:
    """Yield the text of a config with a block for each model, a piece at a time."""
    files = discover(sources, None)
    yield _HEADING
    for file in files:
        try:
            with fetched_models(file) as contents:
                for name, model in contents.items():
                    yield _block(model) if isinstance(model, Member) else _unreadable(name, model)
        except (ModelError, OSError) as error:
            yield _unreadable(file.name, error)


def _block(member: Member) -> str:
    try:
        inputs, options, fault = suggest_sizes(member)
    except (ModelError, OSError) as error:
        return _unreadable(member.name, error)
    lines = [""]
    for name, kind in _named_briefly(inputs):
        dims = enumerate(kind.shape or ())
        open_dims = [dim or f"axis {axis}" for axis, dim in dims if not isinstance(dim, int)]
        note = f", open: {', '.join(open_dims)}" if open_dims else ""
        lines.append(printable(f"# {name}: {kind}{note}"))
    lines += ["[[models]]", f"match = {toml_value(member.name)}"]
    if fault:
        lines.append(printable(f"# No sizes that were tried work, so none are asked: {fault}"))
    lines += [f"# {line}" if fault else line for line in _request(options)]
    return "\n".join(lines) + "\n"


def _named_briefly(inputs: Mapping[str, _Kind]) -> Iterator[tuple[str, _Kind]]:
    """Give one line to many inputs of one type whose names differ in a number, as caches do."""
    groups = defaultdict[tuple[str, _Kind], list[str]](list)
    for name, kind in inputs.items():
        groups[re.sub(r"\d+", "*", name), kind].append(name)
    for (glob, kind), names in groups.items():
        is_many = len(names) > _MOST_ALIKE
        yield from (
            (name, kind) for name in ([f"{glob} ({len(names)} inputs)"] if is_many else names)
        )


def _request(options: ModelOptions) -> list[str]:
    keys: dict[str, object] = {"pin": options.pin}
    if options.context:
        chunks = [int(size) for size in (options.chunk or "").split(",")]
        keys |= {"context": options.context, "chunk": chunks, "dim": options.dim}
    lines = [f"{key} = {toml_value(value)}" for key, value in keys.items() if value]
    return lines + [line for gear in options.gears for line in _spelled(gear)]


def _spelled(gear: ExplicitGear) -> list[str]:
    """Spell a gear as `dim` if names say it all, and as a table of its own if it is long."""
    if all(isinstance(size, int) for size in gear.values()):
        gear = {name: [size] for name, size in gear.items() if isinstance(size, int)}
        line, heading = f"dim = {toml_value(gear)}", "[models.dim]"
    else:
        line, heading = f"gears = {toml_value([gear])}", "[[models.gears]]"
    if len(line) <= _LONGEST_LINE:
        return [line]
    return [heading, *(f"{toml_key(key)} = {toml_value(value)}" for key, value in gear.items())]


def _unreadable(name: str, error: Exception) -> str:
    return "\n" + printable(f"# {name} cannot be read: {error}") + "\n"
