"""Reads and checks the settings of a sweep: a TOML file, with flags laid over its top level."""

import dataclasses
import difflib
import os
import re
import tomllib
import typing
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from types import FunctionType
from typing import Annotated, Any

import msgspec

from gearsweep.common.errors import UsageError
from gearsweep.common.locations import locate
from gearsweep.planning.traffic import read_traffic
from gearsweep_workers.contract.errors import InvalidGear
from gearsweep_workers.contract.options import OPSETS, OPTION_TYPES, alternatives
from gearsweep_workers.contract.settings import Compiler, Layer, Settings, override
from gearsweep_workers.convert.checks import check_request, check_target, precision_request

_Seconds = Annotated[float, msgspec.Meta(gt=0)]
MODEL_KEYS: dict[str, Any] = OPTION_TYPES | {
    "opset": Annotated[int, msgspec.Meta(ge=OPSETS[0], le=OPSETS[-1])],
    "tolerance": Annotated[float, msgspec.Meta(ge=0)],
    "max_gears": Annotated[int, msgspec.Meta(gt=0, lt=2**31)],
    "multiple_of": dict[str, Annotated[int, msgspec.Meta(gt=0, lt=2**31)]],
    "backend_tolerance": Annotated[float, msgspec.Meta(ge=0)],
    "compile": Compiler,
    "timeout": _Seconds,
    "memory": Annotated[int, msgspec.Meta(gt=0)],
}
_SWEEP_KEYS: dict[str, Any] = {
    "address": str,
    "workers": Annotated[int, msgspec.Meta(gt=0)],
    "known_failures": list[str],
    "models": list[dict[str, Any]],
}
_NUMBER_LISTS = ("dynamic_batch_size", "dynamic_image_size", "dynamic_dims")
_NAMED_NUMBERS = {"multiple_of": "width=32", "batch_axes": "state=1 or scales=none"}
_TEXT_FILES = ("keep_dtype", "modify_mixlist")
_LEAST_MEMORY = 50_000_000


@dataclass(frozen=True)
class Config:
    top: Layer
    blocks: list[tuple[str, Layer]] = field(default_factory=list)
    known_failures: list[str] = field(default_factory=list)
    address: str | None = None
    workers: int | None = None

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
    keys = MODEL_KEYS | _SWEEP_KEYS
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
            layer = read_layer(block, folder, MODEL_KEYS | {"match": str})
            if "match" not in layer:
                raise ValueError("it needs `match`, a glob on the models' names")
            blocks.append((layer.pop("match").removeprefix("./"), layer))
    own = {key: top.pop(key) for key in _SWEEP_KEYS if key in top}
    return Config(top, blocks, **own)


def read_layer(data: Mapping[str, Any], folder: Path, keys: Mapping[str, Any]) -> dict[str, Any]:
    """Return a table's values in their proper types. Paths in it are relative to `folder`."""
    layer = {}
    for key, value in _respelled(data).items():
        _check_key(key, keys)
        if key in _NUMBER_LISTS and isinstance(value, int | list | tuple):
            value = _as_flag(value)
        elif key == "memory" and isinstance(value, str):
            value = parse_size(value)
        elif key == "layout" and isinstance(value, str):
            value = _read_target(value, folder)
        elif key in _TEXT_FILES and isinstance(value, str) and "\n" not in value:
            with blaming(f"{key} {value}"):
                value = _read_text(folder / value) + "\n"
        elif key == "io_layout" and isinstance(value, str) and not set(value).isdisjoint("=;"):
            entries = (entry.rpartition("=") for entry in value.split(";"))
            value = {name.strip() or "*": layout.strip() for name, _, layout in entries}
        elif key == "out_nodes" and isinstance(value, list | tuple):
            value = ";".join(map(str, value))
        elif key == "pin" and isinstance(value, str):
            value = dict(map(_pin, filter(str.strip, value.split(";"))))
        elif key == "traffic" and isinstance(value, str):
            with blaming(location := locate(value, str(folder.absolute()))):
                value = read_traffic(location)
        elif key in _NAMED_NUMBERS and isinstance(value, str):
            value = _named_numbers(key, value)
        elif key == "backend" and isinstance(value, str | list):
            value = _as_flag(value).replace(",", " ").split()
        elif key == "data" and isinstance(value, str) and value:
            value = locate(value, str(folder.absolute()))
        elif key == "require" and isinstance(value, str | list | tuple):
            words = value if isinstance(value, str) else ",".join(map(str, value))
            value = sorted(set(words.replace(",", " ").split()))
        elif key == "passes" and isinstance(value, str):
            value = [value]
        elif key == "dim" and isinstance(value, Mapping):
            value = {name: [v] if isinstance(v, int) else v for name, v in value.items()}
        _check_inner_keys(key, value, keys[key])
        try:
            layer[key] = msgspec.convert(value, keys[key])
        except msgspec.ValidationError as error:
            raise ValueError(_explain(key, keys[key], error)) from None
    if layer.get("memory", _LEAST_MEMORY) < _LEAST_MEMORY:
        raise ValueError(f"memory is only {layer['memory']} bytes: give a unit, as in 8GB")
    for name in layer.get("passes", ()):
        if not re.fullmatch(r"(?!__main__:)\w[\w.]*:[\w.]+", name):
            raise ValueError(f"the pass {name!r} is not like module:function, in a module on disk")
    if "compile" in layer:
        layer["compile"] = _checked_compiler(layer["compile"], folder)
    return layer


def check_settings(settings: Settings, model: str | None) -> None:
    """Refuse a request that no model could meet."""
    try:
        check_request(settings.options)
        precision_request(settings.options)
    except InvalidGear as error:
        raise UsageError(f"settings for {model}: {error}" if model else str(error)) from None


def parse_size(text: str) -> int:
    found = re.fullmatch(r"(\d+(?:\.\d+)?)\s*(?:([KMGT])(I?))?B?", text.strip().upper())
    if not found:
        raise ValueError(f"memory {text!r} is not a size such as 500MB or 8GiB")
    power = " KMGT".index(found[2] or " ")
    return int(float(found[1]) * (1024 if found[3] else 1000) ** power)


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


def _as_flag(value: Any) -> str:
    """Spell `[1, 4]` as `1,4`, and `[[64, 64], [96, 96]]` as `64,64;96,96`."""
    if not isinstance(value, list | tuple):
        return str(value)
    nested = any(isinstance(item, list | tuple) for item in value)
    return (";" if nested else ",").join(map(_as_flag, value))


def _pin(text: str) -> tuple[str, Any]:
    """Read `NAME=VALUE`. The value is as in the config, and a list needs no brackets."""
    name, _, value = map(str.strip, text.rpartition("="))
    with suppress(tomllib.TOMLDecodeError):
        if name and (items := tomllib.loads(f"items = [{value.lower()}]")["items"]):
            return name, items if len(items) > 1 else items[0]
    raise ValueError(f"the pin {text!r} is not like use_cache=true, scale=0.5 or size=[640,480]")


def _named_numbers(key: str, text: str) -> dict[str, int | str]:
    entries = [re.fullmatch(r"\s*(.+?)\s*=\s*(-?\d+|none)\s*", each) for each in text.split(";")]
    if not all(entries):
        raise ValueError(f"{key} is {text!r}, and not like {_NAMED_NUMBERS[key]}")
    return {each[1]: each[2] if each[2] == "none" else int(each[2]) for each in entries if each}


def _check_key(key: str, known: Mapping[str, Any], within: str = "") -> None:
    if key not in known:
        nearest = difflib.get_close_matches(key, known, n=1)
        hint = f"did you mean {nearest[0]!r}?" if nearest else f"the keys are {', '.join(known)}"
        raise ValueError(f"unknown key {within + key!r}: {hint}")


def _check_inner_keys(path: str, value: Any, kind: Any) -> None:
    if not isinstance(value, Mapping):
        return
    if dataclasses.is_dataclass(kind):
        for key in value:
            _check_key(key, {each.name: None for each in dataclasses.fields(kind)}, f"{path}.")
    elif typing.get_origin(kind) is dict:
        for key, item in value.items():
            _check_inner_keys(f"{path}.{key}", item, typing.get_args(kind)[1])


def _explain(key: str, kind: Any, error: msgspec.ValidationError) -> str:
    message, _, place = str(error).partition(" - at `$")
    message = message.replace("`object`", "a table").replace(" | null", "")
    kind = typing.get_args(kind)[0] if typing.get_origin(kind) is list else kind
    if literals := [each for each in alternatives(kind) if isinstance(each, str | int)]:
        message += f": choose from {', '.join(map(str, literals))}"
    return f"{key}{place.rstrip('`')}: {message}"


def _read_target(layout: str, folder: Path) -> str:
    """Return a built-in target's name, or a target file's text, which workers can use anywhere."""
    if layout == "onnx":
        return layout
    if "\n" not in layout and ("." in layout or "/" in layout):
        with blaming(f"layout {layout}"):
            layout = _read_text(folder / layout) + "\n"
    check_target(layout)
    return layout


def _checked_compiler(compiler: Compiler, folder: Path) -> Compiler:
    from gearsweep_workers.jobs.compiler import placeholders_for, placeholders_in

    if not compiler.command or compiler.timeout <= 0:
        raise ValueError("compile needs a command, and a timeout above 0")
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
