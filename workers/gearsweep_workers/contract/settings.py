"""Which settings apply to which model."""

import itertools
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from fnmatch import fnmatchcase
from functools import cached_property
from typing import Annotated, Any, ClassVar, Literal

import xxhash
from msgspec import Meta

from gearsweep_workers.contract import shorthands
from gearsweep_workers.contract.declaring import Flag, Topic, options_of
from gearsweep_workers.contract.options import TRAFFIC_LIMITS, Count, ModelOptions, displaced_keys

Seconds = Annotated[float, Meta(gt=0)]
Layer = Mapping[str, Any]
"""Validated values by their keys in the config: the top level, or one block."""


@dataclass(frozen=True)
class Compiler:
    """The config's `[compile]` table."""

    name: ClassVar[str] = "compile"

    command: Annotated[list[str], Meta(min_length=1)]
    per: Literal["gear", "model"] = "gear"
    run: list[str] = field(default_factory=list)
    version: list[str] = field(default_factory=list)
    timeout: Seconds = 3600
    resources: dict[str, float] = field(default_factory=dict)

    @property
    def chosen(self) -> dict[str, Any]:
        """All of it that shapes an artifact or its verdict."""
        keys = ("command", "per", "run", "version")
        return {key: value for key in keys if (value := getattr(self, key))}

    @property
    def text(self) -> str:
        return repr(self.chosen)


@dataclass(frozen=True)
class BuiltIn:
    """A back end that `--backend` names."""

    name: str

    per: ClassVar[str] = "gear"
    run: ClassVar[bool] = True
    resources: ClassVar[dict[str, float]] = {}

    @property
    def text(self) -> str:
        return self.name


Backend = Compiler | BuiltIn


def backends_of(compiler: Compiler | None, names: Iterable[str]) -> list[Backend]:
    return [*filter(None, [compiler]), *map(BuiltIn, sorted(set(names)))]


@dataclass(frozen=True)
class Settings:
    options: ModelOptions
    compile: Compiler | None = None
    timeout: Annotated[
        Seconds,
        Topic.RESOURCES,
        Flag("For making a model's gears, and for verifying them (default 1800).", "SECONDS"),
    ] = 1800
    memory: Annotated[
        int | None,
        Flag("For each task (default 85% of what the job may have).", "SIZE"),
        shorthands.byte_count,
    ] = None

    @cached_property
    def backends(self) -> list[Backend]:
        return backends_of(self.compile, self.options.backend)

    @cached_property
    def chosen(self) -> dict[str, Any]:
        """What shapes the outputs and is not a default, as a config would spell it."""
        defaults = asdict(ModelOptions())
        chosen = {k: value for k, value in asdict(self.options).items() if value != defaults[k]}
        if self.options.traffic:
            chosen["traffic"] = self.options.traffic.digest
        if self.compile:
            chosen["compile"] = self.compile.chosen
        return chosen

    @cached_property
    def text(self) -> str:
        return json.dumps(self.chosen, separators=(",", ":"))

    @cached_property
    def hash(self) -> str:
        return xxhash.xxh3_64_hexdigest(self.text.encode())

    @cached_property
    def options_hash(self) -> str:
        """Stands for what shapes the gears, whichever back ends follow."""
        return Settings(replace(self.options, backend=[], backend_tolerance=None)).hash


@dataclass(frozen=True, kw_only=True)
class SweepSettings:
    """The keys that only the top level of a config has."""

    workers: Annotated[
        Count | None, Topic.RESOURCES, Flag("The most tasks at once (default one a core).", "N")
    ] = None
    address: Annotated[str | None, Flag("A Ray cluster: HOST:PORT, auto or local.")] = None
    known_failures: list[str] = field(default_factory=list)
    models: list[dict[str, Any]] = field(default_factory=list)


_OWN_KEYS = options_of(Settings, but={"options"})
MODEL_KEYS = options_of(ModelOptions) | _OWN_KEYS
SWEEP_KEYS = options_of(SweepSettings)
FLAGS = {key: option for key, option in (MODEL_KEYS | SWEEP_KEYS).items() if option.flag}


def matches(name: str, pattern: str) -> bool:
    """Match a model's name to a glob, in which `*` crosses folders and `**/` may be none."""
    return (
        name == pattern
        or fnmatchcase(name, pattern)
        or ("**/" in pattern and fnmatchcase(name, pattern.replace("**/", "")))
    )


def glob_start(pattern: str) -> str:
    """Return what comes before a glob's first wildcard, or all of a plain name."""
    return re.split(r"[*?\[]", pattern, maxsplit=1)[0]


class Rules:
    """The top level of a config and its blocks, each with the glob that it matches."""

    def __init__(
        self, top: Layer, blocks: Iterable[tuple[str, Layer]] = (), last: Sequence[Layer] = ()
    ) -> None:
        self._top = top
        self._blocks = list(blocks)
        self._last = last
        self._settings: dict[object, Settings] = {}
        # A config may have a block for each model, so plain names are looked up, not tried in turn.
        self._plain: dict[str, list[int]] = {}
        self._globs: list[int] = []
        for index, (pattern, _) in enumerate(self._blocks):
            if glob_start(pattern) == pattern:
                self._plain.setdefault(pattern, []).append(index)
            else:
                self._globs.append(index)

    def matching(self, name: str) -> set[int]:
        globs = {index for index in self._globs if matches(name, self._blocks[index][0])}
        return globs.union(self._plain.get(name, ()))

    def settings(self, *names: str, last: Sequence[Layer] = ()) -> Settings:
        """Merge the blocks that match a model's name or its archive's, then a manifest's rows."""
        indices = sorted({index for name in names for index in self.matching(name)})
        key = (*indices, repr(last))
        if key not in self._settings:
            blocks = (self._blocks[index][1] for index in indices)
            self._settings[key] = merge([self._top, *blocks, *self._last, *last])
        return self._settings[key]

    def layers(self) -> list[Layer]:
        return [self._top, *(layer for _, layer in self._blocks), *self._last]

    def within(self, archive: str, last: Sequence[Layer]) -> "Rules":
        """Return only the rules that could bear on an archive's models."""
        plain = (found for name, found in self._plain.items() if name.startswith(archive))
        indices = sorted(itertools.chain(self._globs, *plain))
        return Rules(self._top, (self._blocks[index] for index in indices), last)


def override(earlier: Layer, later: Layer) -> dict[str, Any]:
    displaced = displaced_keys(later.keys())
    return {key: value for key, value in earlier.items() if key not in displaced} | dict(later)


def merge(layers: Iterable[Layer]) -> Settings:
    values: dict[str, Any] = {}
    for layer in layers:
        values = override(values, layer)
    if not values.get("traffic"):  # They are meant for the models that have it.
        values = {key: value for key, value in values.items() if key not in TRAFFIC_LIMITS}
    own = {key: values.pop(key) for key in _OWN_KEYS if key in values}
    return Settings(ModelOptions(**values), **own)
