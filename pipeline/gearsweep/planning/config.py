"""Reads and checks the settings of a sweep: a TOML file, with flags laid over its top level."""

import dataclasses
import difflib
import os
import tomllib
import typing
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from types import FunctionType
from typing import Any

import msgspec

from gearsweep.common.errors import UsageError
from gearsweep.common.locations import locate
from gearsweep.planning.traffic import read_traffic
from gearsweep_workers.contract.declaring import File, Option, alternatives
from gearsweep_workers.contract.settings import (
    MODEL_KEYS,
    SWEEP_KEYS,
    Compiler,
    Layer,
    SweepSettings,
    override,
)


@dataclass(frozen=True)
class Config(SweepSettings):
    top: Layer
    blocks: list[tuple[str, Layer]] = field(default_factory=list)
    """The `models`, checked, each with its glob."""

    def as_written(self) -> dict[str, Any]:
        """Return what bears on the models, in plain types and in the shape of the file."""
        blocks = [{"match": pattern, **layer} for pattern, layer in self.blocks]
        lists = {"models": blocks, "known_failures": self.known_failures}
        plain: dict[str, Any] = msgspec.to_builtins(
            {**self.top, **{key: value for key, value in lists.items() if value}},
            enc_hook=lambda traffic: traffic.location,
        )
        return plain


def load_config(file: str | os.PathLike[str] | None, flags: Mapping[str, Any]) -> Config:
    keys = MODEL_KEYS | SWEEP_KEYS
    top: dict[str, Any] = {}
    folder = Path(file).parent if file else Path()
    if file:
        with blaming(str(file)):
            top = read_layer(tomllib.loads(_read_text(Path(file))), folder, keys)
    given = {key: value for key, value in flags.items() if value is not None}
    with blaming("options"):
        given = msgspec.to_builtins(given, enc_hook=_as_builtin)
        top = override(top, read_layer(given, Path(), keys))
    blocks: list[tuple[str, Layer]] = []
    for number, block in enumerate(top.pop("models", ()), 1):
        with blaming(f"{file or 'options'}, [[models]] block {number}"):
            layer = read_layer(block, folder, MODEL_KEYS | {"match": Option(str)})
            if "match" not in layer:
                raise ValueError("it needs `match`, a glob on the models' names")
            blocks.append((layer.pop("match").removeprefix("./"), layer))
    own = {key: top.pop(key) for key in SWEEP_KEYS if key in top}
    return Config(top, blocks, **own)


def read_layer(data: Mapping[str, Any], folder: Path, keys: Mapping[str, Option]) -> dict[str, Any]:
    """Return a table's values in their proper types. Paths in it are relative to `folder`."""
    layer = {}
    for key, value in _respelled(data).items():
        _check_key(key, keys)
        option, value = keys[key], list(value) if isinstance(value, tuple) else value
        if option.file and isinstance(value, str):
            value = _from_file(key, option.file, value, folder)
        _check_inner_keys(key, value, option.kind)
        short = tuple(typing.get_origin(kind) or kind for kind in option.short_kinds)
        try:
            if option.shorthand and isinstance(value, short):
                value = option.shorthand(value)
            value = msgspec.convert(value, option.kind)
        except (ValueError, msgspec.ValidationError) as error:
            raise ValueError(_explain(key, option.kind, error)) from None
        layer[key] = _checked_compiler(value, folder) if isinstance(value, Compiler) else value
    return layer


@contextmanager
def blaming(place: str) -> Iterator[None]:
    """Turn a fault in what the user wrote into a usage error that says where it is."""
    try:
        yield
    except UnicodeDecodeError as error:
        raise UsageError(
            f"{place} is not UTF-8 text (byte {error.start}): save it as UTF-8"
        ) from None
    except RecursionError:
        raise UsageError(f"{place} is nested too deeply") from None
    except ValueError as error:
        raise UsageError(f"{place}: {error}") from None
    except OSError as error:
        raise UsageError(f"{place}: {error.strerror or error}") from None


def _read_text(path: Path) -> str:
    return path.read_text(encoding="utf-8-sig")


def _as_builtin(value: Any) -> Any:
    """Take what Python callers have at hand: paths, ranges, functions, and NumPy's values."""
    match value:
        case os.PathLike():
            return os.fspath(value)
        case Mapping():
            return dict(value)
        case range():
            return list(value)
        case FunctionType():
            return f"{value.__module__}:{value.__qualname__}"
        case _ if hasattr(value, "tolist"):
            return value.tolist()
    raise ValueError(f"no setting takes a {type(value).__name__}")


def _respelled(data: Mapping[str, Any]) -> dict[str, Any]:
    """Take hyphens for underscores, and a quoted `"ge.inputShape"` for the dotted key."""
    result: dict[str, Any] = {}
    for spelling, value in data.items():
        key, dot, inner = spelling.partition(".")
        key = key.replace("-", "_")
        if dot and isinstance(result.get(key, {}), dict):
            value = result.pop(key, {}) | {inner: value}
        if key in result:
            raise ValueError(f"{key} is given twice")
        result[key] = value
    return result


def _check_key(key: str, known: Mapping[str, Any], within: str = "") -> None:
    if key not in known:
        nearest = difflib.get_close_matches(key, known, n=1)
        hint = f"did you mean {nearest[0]!r}?" if nearest else f"the keys are {', '.join(known)}"
        raise ValueError(f"unknown key {within + key!r}: {hint}")


def _check_inner_keys(path: str, value: Any, kind: Any) -> None:
    if not isinstance(value, Mapping):
        return
    kind, *_ = alternatives(kind)
    if dataclasses.is_dataclass(kind):
        for key in value:
            _check_key(key, {each.name: None for each in dataclasses.fields(kind)}, f"{path}.")
    elif typing.get_origin(kind) is dict:
        for key, item in value.items():
            _check_inner_keys(f"{path}.{key}", item, typing.get_args(kind)[1])


def _explain(key: str, kind: Any, error: Exception) -> str:
    message, _, place = str(error).partition(" - at `$")
    message = message.replace("`object`", "a table").replace(" | null", "")
    if typing.get_origin(first := alternatives(kind)[0]) is list:
        [kind] = typing.get_args(first)
    if literals := [each for each in alternatives(kind) if isinstance(each, str | int)]:
        message += f": choose from {', '.join(map(str, literals))}"
    return f"{key}{place.rstrip('`')}: {message}"


def _from_file(key: str, form: File, text: str, folder: Path) -> object:
    """Return what stands for a file on any worker. A file's text may be given for its path."""
    if form is File.LOCATION:
        return text and locate(text, str(folder.absolute()))
    if form is File.TRAFFIC:
        with blaming(location := locate(text, str(folder.absolute()))):
            return read_traffic(location)
    if "\n" in text or (form is File.NAME_OR_TEXT and set(text).isdisjoint("./")):
        return text
    with blaming(f"{key} {text}"):
        return _read_text(folder / text) + "\n"


def _checked_compiler(compiler: Compiler, folder: Path) -> Compiler:
    from gearsweep_workers.jobs.compiler import placeholders_for, placeholders_in

    # The compiler runs in its own output folder, where relative paths would lead nowhere.
    here = str(folder.resolve()).replace("{", "{{").replace("}", "}}")
    commands: dict[str, Any] = {}
    for key in ("command", "run", "version"):
        known = [*placeholders_for(key, compiler.per), "here"]
        for name in placeholders_in(getattr(compiler, key)).difference(known):
            raise ValueError(
                f"compile.{key}: {{{name}}} is no placeholder when per = {compiler.per!r}: "
                f"choose from {', '.join(known)}"
            )
        commands[key] = words = [each.replace("{here}", here) for each in getattr(compiler, key)]
        if words and "/" in words[0]:
            words[0] = str(Path(here, words[0]))
    return dataclasses.replace(compiler, **commands)
