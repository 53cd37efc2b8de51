"""Other ways to write an option's value, such as a flag's text for a table.

Each function is given only values of its parameter's type, and raises ValueError for a bad one.
"""

import re
import tomllib
from collections.abc import Callable
from contextlib import suppress
from typing import Any

_LEAST_MEMORY = 50_000_000


def sizes(value: int | list[int] | list[list[int]]) -> str:
    """Spell `[1, 4]` as `1,4`, and `[[64, 64], [96, 96]]` as `64,64;96,96`."""
    if not isinstance(value, list | tuple):
        return str(value)
    nested = any(isinstance(item, list | tuple) for item in value)
    return (";" if nested else ",").join(map(sizes, value))


def names(value: list[str]) -> str:
    return ";".join(map(str, value))


def words(value: str | list[str]) -> list[str]:
    text = value if isinstance(value, str) else names(value)
    return sorted(set(re.findall(r"[^\s,;]+", text)))


def functions(value: str | Callable[..., Any] | list[str | Callable[..., Any]]) -> list[str]:
    """A Python caller's functions have been replaced by their names."""
    found = list(map(str, value)) if isinstance(value, list) else str(value).split(";")
    for name in found:
        if not re.fullmatch(r"(?!__main__:)\w[\w.]*:[\w.]+", name):
            raise ValueError(f"{name!r} is not like module:function, in a module on disk")
    return found


def byte_count(value: str | int) -> int:
    found = re.fullmatch(r"(\d+(?:\.\d+)?)\s*(?:([KMGT])(I?))?B?", str(value).strip().upper())
    if not found:
        raise ValueError(f"{value!r} is not a size such as 500MB or 8GiB")
    power = " KMGT".index(found[2] or " ")
    if (count := int(float(found[1]) * (1024 if found[3] else 1000) ** power)) < _LEAST_MEMORY:
        raise ValueError(f"it is only {count} bytes: give a unit, as in 8GB")
    return count


def dims(value: str | dict[str, int | list[int]]) -> dict[str, Any]:
    if isinstance(value, str):
        return _table(value, "batch=1,2,4", lambda text: list(map(int, re.split("[, ]+", text))))
    return {name: [size] if isinstance(size, int) else size for name, size in value.items()}


def multiples(value: str) -> dict[str, Any]:
    return _table(value, "width=32", int)


def axes(value: str) -> dict[str, Any]:
    return _table(value, "state=1 or scales=none", lambda n: n if n == "none" else int(n))


def layouts(value: str) -> str | dict[str, Any]:
    """A layout that has no name before it is for all image ports."""
    entries = [entry if "=" in entry else f"*={entry}" for entry in value.split(";")]
    return value if entries == [f"*={value}"] else _table(names(entries), "image=NHWC", str)


def pins(value: str) -> dict[str, Any]:
    """A pin's value is as in the config, and a list needs no brackets."""

    def read(text: str) -> Any:
        first, *others = tomllib.loads(f"items = [{text.lower()}]")["items"]
        return [first, *others] if others else first

    return _table(value, "use_cache=true, scale=0.5 or size=[640,480]", read)


def _table(text: str, example: str, read: Callable[[str], Any]) -> dict[str, Any]:
    """Read `NAME=VALUE;NAME=VALUE`."""
    table = {}
    for entry in filter(str.strip, text.split(";")):
        name, _, value = map(str.strip, entry.rpartition("="))
        if name in table:
            raise ValueError(f"{name!r} is given twice")
        with suppress(ValueError):
            table[name] = read(value)
        if not name or name not in table:
            raise ValueError(f"{entry!r} is not like {example}")
    return table
