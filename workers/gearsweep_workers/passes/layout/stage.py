"""The layout stage: infer origin formats, choose storage formats, and rewrite the graph."""

from __future__ import annotations

import math
import shlex
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial
from itertools import islice

from gearsweep_workers.contract.errors import InvalidGear, Unsupported
from gearsweep_workers.contract.options import PASSED_OVER
from gearsweep_workers.ir.dtypes import Shape, byte_count
from gearsweep_workers.ir.graph import GE_DOMAIN, Model
from gearsweep_workers.onnx.annotations import with_ports_transposed
from gearsweep_workers.packing.names import (
    CHANNELS_FIRST,
    CHANNELS_LAST,
    ND,
    format_name,
    named_layout,
)
from gearsweep_workers.packing.recipes import Layout, as_is, is_solid, storage_shape
from gearsweep_workers.passes.gear import Gear
from gearsweep_workers.passes.layout.choices import LayoutChoices
from gearsweep_workers.passes.layout.choose import choose_plans
from gearsweep_workers.passes.layout.conversions import count_conversions
from gearsweep_workers.passes.layout.network import Network
from gearsweep_workers.passes.layout.onnx_rewrite import rewrite_onnx
from gearsweep_workers.passes.layout.onnx_rules import ONNX, can_store
from gearsweep_workers.passes.layout.origins import Origins
from gearsweep_workers.passes.layout.reshapes import follow_neighbours, split_reshapes
from gearsweep_workers.passes.layout.rules import LayoutPlan
from gearsweep_workers.passes.layout.target import Target, load_target
from gearsweep_workers.passes.stage import Stage, StageContext
from gearsweep_workers.passes.target.npu import load_npu
from gearsweep_workers.request.names import keys_by_name, named_by

PortLayouts = str | Mapping[str, str] | None

_EVERY_IMAGE = "*"
_MOST_CHANNELS = 4
_MOST_LISTED = 12
_COLUMNS = (
    *("conversions_before", "conversion_bytes_before"),
    *("conversions", "conversion_bytes", "padding_bytes"),
)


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
    stored_as: dict[str, tuple[str, Layout]] = field(default_factory=dict)


def stages(context: StageContext) -> list[Stage]:
    target = load_target(context.options.layout)
    # By default Transposes are only moved and joined, which must not undo what suits an NPU.
    is_exact = context.options.layout == "onnx" and not context.options.io_layout
    npu = context.options.target and load_npu(context.options.target)

    @lru_cache(maxsize=1)  # The precision stage looks ahead, and verification reuses its run.
    def result(model: Model) -> LayoutResult:
        laid = apply_layout(model, target, context.options.io_layout)
        if is_exact and npu and len([*npu.blocked(laid.model)]) > len([*npu.blocked(model)]):
            return LayoutResult(
                model, *count_conversions(model) * 2, port_formats=laid.port_formats
            )
        return laid

    def laid_out(gear: Gear) -> Gear:
        laid = result(gear.model)
        return replace(
            gear,
            model=with_ports_transposed(laid.model, laid.port_perms),
            notes=gear.notes + laid.notes,
            columns={**gear.columns, **{name: getattr(laid, name) for name in _COLUMNS}},
            port_perms=laid.port_perms,
            stored_as=laid.stored_as,
            port_formats=laid.port_formats,
        )

    return [Stage("layout", laid_out, is_exact=is_exact)]


def apply_layout(model: Model, target: Target, io_layout: PortLayouts) -> LayoutResult:
    """Return the model in the target's formats, with as few converted bytes as can be found."""
    result = LayoutResult(model)
    result.conversions_before, result.conversion_bytes_before = before = count_conversions(model)
    choices, origins, rewrite = _prepare(model, target, io_layout)
    network = choices.network

    denied = choices.grant_wishes()
    if GE_DOMAIN in model.opsets:
        from gearsweep_workers.passes.layout.ge_rules import hold_unknown_forms

        hold_unknown_forms(network)
    if network.model is not model:
        follow_neighbours(choices, model)
    _set_ports(choices, origins, io_layout, result)
    choose_plans(choices, may_add_bytes=any(network.planned()))
    result.model, result.stored_as = rewrite(choices, origins), choices.stored_as

    after = before if result.model is model else count_conversions(result.model)
    result.conversions, result.conversion_bytes = after
    result.padding_bytes = _padding_bytes(network)
    result.notes += _note("origin formats conflict", list(origins.conflicts.values()))
    result.notes += _note(
        "kept its format, for its rank, type or open dims", list(map(repr, denied))
    )
    return result


def _prepare(
    model: Model, target: Target, io_layout: PortLayouts
) -> tuple[LayoutChoices, Origins, Callable[[LayoutChoices, Origins], Model]]:
    if GE_DOMAIN not in model.opsets:
        model = split_reshapes(model, target.wishes) if target.wishes else model
        network = Network(model, ONNX)
        return (
            LayoutChoices(network, target, partial(can_store, model)),
            Origins(network),
            rewrite_onnx,
        )
    from gearsweep_workers.passes.layout import (
        ge_rewrite,
        ge_rules,  # Loads GE's operator table.
    )

    if target.wishes or io_layout:
        ge_rewrite.check_not_laid_out(model)
    # Axes keep their meaning through GE's Transposes, but the operators themselves must stay.
    network = Network(model, ge_rules.GE, dissolve=False)
    choices = LayoutChoices(network, target, partial(ge_rewrite.can_store, model, target))
    return choices, Origins(Network(model, ge_rules.GE)), ge_rewrite.rewrite_ge


def _set_ports(
    choices: LayoutChoices, origins: Origins, io_layout: PortLayouts, result: LayoutResult
) -> None:
    """Fix the layouts of the model's inputs and outputs, and record their formats."""
    network = choices.network
    asked = {_EVERY_IMAGE: io_layout} if isinstance(io_layout, str) else io_layout or {}
    named = _named_ports(network, asked)
    for operator in network.boundary:
        name = operator.values[0]
        if name in named and origins.format(name) == ND:
            origins.assume(name, _likely_format(network.shape(name), named[name]), operator)
            result.notes.append(f"io_layout takes {name!r} to be {origins.format(name)} at first")
    left: dict[str, None] = {}
    for operator in network.boundary:
        name = operator.values[0]
        origin = result.port_formats[name] = origins.format(name)
        rank, wanted = len(network.shape(name)), named.get(name, asked.get(_EVERY_IMAGE))
        if not wanted or rank not in CHANNELS_FIRST:
            continue
        format_ = (CHANNELS_LAST if wanted == "NHWC" else CHANNELS_FIRST)[rank]
        layout = named_layout(origin, format_, rank) if sorted(origin) == sorted(format_) else None
        if layout is None or not choices.can_store(name, layout):
            if name in named:
                raise Unsupported(
                    f"io_layout names {name!r}, but {network.model.type(name)} in {origin} cannot "
                    f"become {format_}: leave it out"
                )
            left[name] = None
        elif layout != as_is(rank):
            operator.plan = LayoutPlan({0: layout}, layout)
            result.port_formats[name] = format_name(origin, layout)
            result.port_perms[name] = layout.order
    if inputs := [name for name in network.model.graph.inputs if name in left]:
        flag = shlex.quote(f"{inputs[0]}={asked[_EVERY_IMAGE]}")
        (note,) = _note(PASSED_OVER, list(map(repr, inputs)))
        result.notes.append(f"{note}; if it is one, add --io-layout {flag}")
    outputs = [repr(name) for name in left if name not in inputs]
    result.notes += _note("io_layout leaves what is not known to be an image", outputs)


def _named_ports(network: Network, asked: Mapping[str, str]) -> dict[str, str]:
    """Return the layout of each input or output that the user calls an image."""
    ports = dict.fromkeys(operator.values[0] for operator in network.boundary)
    images = dict.fromkeys(name for name in ports if len(network.shape(name)) in CHANNELS_FIRST)
    keys = [key for key in asked if key != _EVERY_IMAGE]
    for key in keys:
        if not named_by(key, images):
            raise InvalidGear(
                f"io_layout names {key!r}, which is no input or output of 3 to 5 dims: "
                f"the model has {', '.join(map(repr, islice(images, _MOST_LISTED))) or 'none'}"
            )
    return {name: asked[key] for name, key in keys_by_name(keys, images).items()}


def _likely_format(shape: Shape, wanted: str) -> str:
    """The channels are at the end that has few. Failing that, a name asks for a change."""
    few_first, few_last = (
        isinstance(n, int) and n <= _MOST_CHANNELS for n in (shape[1], shape[-1])
    )
    is_last = few_last if few_first != few_last else wanted == "NCHW"
    return (CHANNELS_LAST if is_last else CHANNELS_FIRST)[len(shape)]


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
