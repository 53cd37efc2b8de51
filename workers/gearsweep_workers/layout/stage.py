"""The layout stage: infer origin formats, choose storage formats, and rewrite the graph."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial

from gearsweep_workers.dtypes import byte_count
from gearsweep_workers.graph import GE_DOMAIN, Model
from gearsweep_workers.layout.choose import choose_plans
from gearsweep_workers.layout.conversions import conversion_nodes, written_bytes
from gearsweep_workers.layout.network import Network
from gearsweep_workers.layout.offers import Offers
from gearsweep_workers.layout.onnx_rewrite import rewrite_onnx
from gearsweep_workers.layout.onnx_rules import ONNX, can_store
from gearsweep_workers.layout.origins import Origins
from gearsweep_workers.layout.reshapes import follow_neighbours, split_reshapes
from gearsweep_workers.layout.rules import Plan
from gearsweep_workers.layout.target import Target
from gearsweep_workers.storage.names import (
    CHANNELS_FIRST,
    CHANNELS_LAST,
    format_name,
    named_layout,
)
from gearsweep_workers.storage.recipes import as_is, is_solid, storage_shape


@dataclass
class LayoutResult:
    model: Model
    conversions_before: int = 0
    conversion_bytes_before: int = 0
    conversions: int = 0
    conversion_bytes: int = 0
    padding_bytes: int = 0
    notes: list[str] = field(default_factory=list)
    port_formats: dict[str, str] = field(default_factory=dict)
    port_perms: dict[str, tuple[int, ...]] = field(default_factory=dict)
    """For the inputs and outputs that `io_layout` transposed: new = old.transpose(perm)."""


def apply_layout(model: Model, target: Target, io_layout: str | None) -> LayoutResult:
    """Return the model in the target's formats, with as few converted bytes as can be found."""
    result = LayoutResult(model)
    result.conversions_before, result.conversion_bytes_before = before = _conversions(model)
    offers, origins, rewrite = _prepare(model, target, io_layout)
    network = offers.network

    denied = offers.grant_wishes()
    if network.model is not model:
        follow_neighbours(offers, model)
    _set_ports(offers, origins, io_layout, result)
    choose_plans(offers, may_add_bytes=any(network.planned()))
    result.model = rewrite(offers, origins)

    after = before if result.model is model else _conversions(result.model)
    result.conversions, result.conversion_bytes = after
    result.padding_bytes = _padding_bytes(network)
    result.notes += _note("origin formats conflict", list(origins.conflicts.values()))
    result.notes += _note(
        "kept its format, for its rank, type or open dims", list(map(repr, denied))
    )
    return result


def _prepare(
    model: Model, target: Target, io_layout: str | None
) -> tuple[Offers, Origins, Callable[[Offers, Origins], Model]]:
    if GE_DOMAIN not in model.opsets:
        model = split_reshapes(model, target.wishes) if target.wishes else model
        network = Network(model, ONNX)
        return Offers(network, target, partial(can_store, model)), Origins(network), rewrite_onnx
    from gearsweep_workers.layout import ge_rewrite, ge_rules  # Loads GE's operator table.

    if target.wishes or io_layout:
        ge_rewrite.check_not_laid_out(model)
    # Axes keep their meaning through GE's Transposes, but the operators themselves must stay.
    network = Network(model, ge_rules.GE, dissolve=False)
    offers = Offers(network, target, partial(ge_rewrite.can_store, model, target))
    return offers, Origins(Network(model, ge_rules.GE)), ge_rewrite.rewrite_ge


def _conversions(model: Model) -> tuple[int, int]:
    sizes = [written_bytes(node, model) for node in conversion_nodes(model)]
    return len(sizes), sum(sizes)


def _set_ports(
    offers: Offers, origins: Origins, io_layout: str | None, result: LayoutResult
) -> None:
    """Fix the layouts of the model's inputs and outputs, and record their formats."""
    formats = CHANNELS_LAST if io_layout == "NHWC" else CHANNELS_FIRST
    unknown: dict[str, None] = {}
    for operator in offers.network.boundary:
        name = operator.values[0]
        origin = result.port_formats[name] = origins.format(name)
        rank = len(offers.network.shape(name))
        if not io_layout or rank not in formats:
            continue
        is_image = sorted(origin) == sorted(formats[rank])
        layout = named_layout(origin, formats[rank], rank) if is_image else None
        if layout is None or not offers.can_store(name, layout):
            unknown[repr(name)] = None
        elif layout != as_is(rank):
            operator.plan = Plan({0: layout}, layout)
            result.port_formats[name] = format_name(origin, layout)
            result.port_perms[name] = layout.order
    result.notes += _note("io_layout leaves what is not known to be an image", list(unknown))


def _padding_bytes(network: Network) -> int:
    stored = {
        network.stored(operator.values[port], layout)
        for operator, port, layout in network.planned()
        if layout.tiling
    }
    total = 0
    for value, layout in stored:
        shape = network.shape(value)
        assert is_solid(shape)
        added = math.prod(storage_shape(shape, layout)) - math.prod(shape)
        total += byte_count(network.model.type(value).dtype, added)
    return total


def _note(topic: str, cases: Sequence[str]) -> list[str]:
    rest = f" (and {len(cases) - 1} more)" if len(cases) > 1 else ""
    return [f"{topic}: {first}{rest}" for first in cases[:1]]
