"""What a model's `gears.json` says, and which of its gears takes some inputs."""

import json
import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from gearsweep.common.errors import UsageError
from gearsweep_workers.contract.rows import GEARS_JSON, Cache, Padding, Port, TransposedPort

Values = dict[str, Any]
"""Inputs or outputs by name."""
Margins = dict[str, dict[int, Counter[str | None]]]
"""How much is padding, by a port's name, its axis, and the side."""


class _Misfit(Exception):
    """Why one gear does not take the inputs."""


@dataclass(frozen=True)
class ListedGear:
    gear: int
    path: str
    inputs: list[Port]
    outputs: list[Port]
    pins: dict[str, Any]
    transposed_ports: list[TransposedPort]
    flops: int | None
    context: int | None = None
    chunk: int | None = None
    caches: tuple[Cache, ...] = ()
    tail_path: str | None = None
    tail_inputs: list[Port] = field(default_factory=list)
    final_outputs: list[Port] = field(default_factory=list)

    @cached_property
    def perms(self) -> dict[str, list[int]]:
        return {port.name: port.perm for port in self.transposed_ports}

    @property
    def elements(self) -> int:
        return sum(math.prod(map(abs, port.shape or ())) for port in self.inputs)


@dataclass(frozen=True)
class Fit:
    """A gear, and the margins to add to its inputs and to cut from its outputs."""

    gear: ListedGear
    pads: Margins
    crops: Margins


@dataclass(frozen=True)
class Catalogue:
    gears: list[ListedGear]
    padding: list[Padding] | None

    @classmethod
    def read(cls, folder: Path) -> "Catalogue":
        try:
            return msgspec.convert(json.loads((folder / GEARS_JSON).read_bytes()), cls)
        except (FileNotFoundError, NotADirectoryError):
            raise UsageError(
                f"{folder} has no {GEARS_JSON}: name the folder of one model that has gears, "
                "such as OUT/models/bert.onnx"
            ) from None
        except (ValueError, msgspec.ValidationError) as error:
            raise UsageError(
                f"{folder / GEARS_JSON} is damaged, or from an earlier release ({error}): "
                "make the gears again with --force"
            ) from None

    def fit(self, feeds: Mapping[str, Any]) -> Fit:
        """Return the cheapest gear that gives the source's result on these inputs."""
        if unknown := feeds.keys() - self._input_names:
            raise UsageError(f"no gear takes {sorted(unknown)}, only {sorted(self._input_names)}")
        if missing := self._choosing_pins - feeds.keys():
            raise UsageError(f"feed {sorted(missing)} too: the gears differ in that pin")
        reasons = []
        for gear in self._cheapest_first:
            try:
                _check_pins(gear, feeds)
                return self._padded_to(gear, _gaps(gear, feeds))
            except _Misfit as misfit:
                reasons.append(f"\n  gear {gear.gear}: {misfit}")
        raise UsageError(f"no gear fits these inputs:{''.join(reasons)}")

    @cached_property
    def _cheapest_first(self) -> list[ListedGear]:
        are_counted = all(gear.flops is not None for gear in self.gears)
        return sorted(self.gears, key=lambda gear: (are_counted and gear.flops, gear.elements))

    @cached_property
    def _input_names(self) -> set[str]:
        pinned = {name for gear in self.gears for name in gear.pins}
        return pinned | {port.name for gear in self.gears for port in gear.inputs}

    @cached_property
    def _choosing_pins(self) -> set[str]:
        pins = [gear.pins for gear in self.gears]
        return {n for own in pins for n in own if any(other.get(n) != own[n] for other in pins)}

    def _padded_to(self, gear: ListedGear, gaps: Mapping[tuple[str, int], int]) -> Fit:
        """A decoder's mask has a rule for each dim that it follows, after that dim's own axes."""
        fit, amounts = Fit(gear, {}, {}), dict[str, int]()
        for rule in self.padding or ():
            gap = gaps.get((rule.input, rule.axis), 0)
            is_first, amount = rule.dim not in amounts, amounts.setdefault(rule.dim, gap)
            if not amount:
                continue
            if not rule.safe:
                raise _Misfit(f"padding {rule.dim} is not known to be safe")
            _margin(fit.pads, rule.input, rule.axis)[rule.side] += amount
            for crop in rule.crops if is_first else ():
                if not crop.same_amount:
                    raise _Misfit(f"with {rule.dim} padded, {crop.output!r} cannot be cropped")
                _margin(fit.crops, crop.output, crop.axis)[rule.side] += amount
        for (name, axis), gap in gaps.items():
            if gap != fit.pads.get(name, {}).get(axis, Counter()).total():
                place = f"axis {axis} of {name!r}"
                if any((rule.input, rule.axis) == (name, axis) for rule in self.padding or ()):
                    raise _Misfit(f"{place} does not match the sizes of the other inputs")
                hint = ": make the gears with --check-padding" if self.padding is None else ""
                raise _Misfit(f"{place} is {gap} short, and padding it was not checked{hint}")
        return fit


def _margin(margins: Margins, port: str, axis: int) -> Counter[str | None]:
    return margins.setdefault(port, {}).setdefault(axis, Counter())


def _check_pins(gear: ListedGear, feeds: Mapping[str, Any]) -> None:
    for name in gear.pins.keys() & feeds.keys():
        fed, pinned = np.asarray(feeds[name]), np.asarray(gear.pins[name])
        if fed.dtype.kind == "f":  # Rounded as the pin was.
            pinned = pinned.astype(fed.dtype)
        try:
            is_same = np.array_equal(fed, np.broadcast_to(pinned, fed.shape))
        except ValueError:
            is_same = fed.size == pinned.size == 1 and fed.item() == pinned.item()
        if not is_same:
            raise _Misfit(f"{name!r} is pinned to {gear.pins[name]}")


def _gaps(gear: ListedGear, feeds: Mapping[str, Any]) -> dict[tuple[str, int], int]:
    """Return how much longer the gear is than the feeds, on each fixed axis of its inputs."""
    gaps: dict[tuple[str, int], int] = {}
    for port in gear.inputs:
        if port.name not in feeds:
            raise _Misfit(f"it needs {port.name!r}")
        if port.shape is not None and port.dtype != "composite":
            fed, perm = np.shape(feeds[port.name]), gear.perms.get(port.name)
            # Where each axis of the feed is in the gear.
            axes = sorted(range(len(port.shape)), key=perm.__getitem__ if perm else None)
            room = [port.shape[axis] for axis in axes]
            if len(fed) != len(room) or any(0 <= a < b for a, b in zip(room, fed, strict=True)):
                raise _Misfit(f"{port.name!r} is {list(fed)}, and it takes {room}")
            sizes = zip(axes, room, fed, strict=True)
            gaps |= {(port.name, axis): full - size for axis, full, size in sizes if full >= 0}
    return gaps
