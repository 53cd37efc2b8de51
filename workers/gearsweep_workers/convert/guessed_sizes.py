"""Sizes for a model's open dims at which it works: guessed by what each dim is for, then tried."""

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from enum import Enum, auto
from typing import NamedTuple

from gearsweep_workers.contract.errors import InvalidGear, ModelError, Unsupported
from gearsweep_workers.contract.options import ExplicitGear, ModelOptions
from gearsweep_workers.files.members import Member
from gearsweep_workers.ir.dtypes import FLOATS, Type
from gearsweep_workers.ir.graph import Model
from gearsweep_workers.passes.step.decoder import Decoder, find_decoder, find_switch
from gearsweep_workers.request.names import free_dim_names, is_dim_name
from gearsweep_workers.sources.opening import open_source
from gearsweep_workers.sources.source import GearFactory, Source


class _Role(Enum):
    ONE = auto()
    """A batch, or the new tokens of a decoder's step."""
    PAST = auto()
    LENGTH = auto()
    CHANNELS = auto()
    FEATURES = auto()
    HEIGHT = auto()
    WIDTH = auto()


# The usual size comes first, and then those to which well-known families of models are tied.
_LENGTHS = (64, 128, 256, 512, 576, 77, 384, 1024, 1500, 3000, 16000, 32, 16, 8, 1)
_SIDES = (224, 256, 384, 512, 640, 320, 416, 448, 518, 336, 299, 1024, 128, 112, 96, 64, 32, 28)
_IMAGES = (*((side, side) for side in _SIDES), (48, 320), (32, 320))
_CONTEXTS = (1024, 512, 448, 256, 128, 64, 32, 16)
_UNMASKED_LENGTH = 1500
"""A decoder that has no mask for its encoder hears speech, and this is Whisper's length."""
_VOLUME_SIDE = 64
_MOST_IMAGE_CHANNELS = 4
_CACHE = re.compile("past|cache", re.IGNORECASE)

_Roles = dict[str, list[int | _Role]]
"""The inputs that have open dims, each with a role in place of every such dim."""


class Suggestion(NamedTuple):
    inputs: dict[str, Type]
    options: ModelOptions
    fault: ModelError | None = None
    """Why even these options, the likeliest, make no gear."""


def suggest_sizes(member: Member) -> Suggestion:
    """Return step gears for a decoder, or else the first guess that makes a gear."""
    source = open_source(member.path, member.side_files())
    model = source.model
    inputs = {name: model.type(name) for name in model.graph.inputs}
    has_ranks = all(kind.shape is not None or kind.composite for kind in inputs.values())
    if not (has_ranks and (roles := _roles(inputs))) or source.compiled_gears():
        return Suggestion(inputs, ModelOptions())
    with suppress(ModelError):
        if (decoder := find_decoder(model)) and (options := _for_steps(source, decoder)):
            return Suggestion(inputs, options)
    has_past = any(_Role.PAST in dims for dims in roles.values())
    switch = find_switch(model) if has_past else None
    tried: dict[str, Suggestion] = {}
    maker = None
    for sizes in _guesses(model, roles):
        options = ModelOptions(
            gears=[_by_name(inputs, roles, sizes)], pin={switch: True} if switch else {}
        )
        if (key := repr(options.gears)) in tried:
            continue
        tried[key] = Suggestion(inputs, options)
        try:
            factory = source.prepare(options)
            assert isinstance(factory, GearFactory)
            maker = maker or factory.source  # It remembers what the earlier guesses worked out.
            if not maker.make(*factory.asked()).dead_branches:
                return tried[key]
        except ModelError as error:
            tried[key] = Suggestion(inputs, options, error)
            if not isinstance(error, InvalidGear):
                break
    return min(tried.values(), key=lambda each: each.fault is not None)


def _for_steps(source: Source, decoder: Decoder) -> ModelOptions | None:
    """Take the largest usual context that the model has positions for, and a chunk if it can."""
    shapes = [source.model.type(name).shape or () for name in decoder.encoder_inputs]
    names = [dim for shape in shapes for dim in shape[1:] if isinstance(dim, str)]
    length = _LENGTHS[0] if any(len(shape) == 2 for shape in shapes) else _UNMASKED_LENGTH
    for context in _CONTEXTS:
        for chunk in (f"1,{context // 8}", "1"):
            options = ModelOptions(
                context=context, chunk=chunk, dim={n: [length] for n in names[:1]}
            )
            factory = source.prepare(options)
            assert isinstance(factory, GearFactory)
            try:
                for gear in factory.asked():
                    factory.source.make(gear)
            except InvalidGear:
                break
            except Unsupported:
                continue
            return options
        else:
            break
    return None


def _roles(inputs: Mapping[str, Type]) -> _Roles:
    """Dims that share a name share a role, except in a decoder's mask, which is often misnamed."""
    opened = {name: kind for name, kind in inputs.items() if kind.shape and not kind.is_static}
    roles: _Roles = {}
    is_decoder = any(
        _role(name, kind, axis, is_decoder=False) is _Role.PAST
        for name, kind in opened.items()
        for axis, dim in enumerate(kind.shape or ())
        if not isinstance(dim, int)
    )
    named: dict[object, _Role] = {}
    for name, kind in opened.items():
        roles[name] = []
        for axis, dim in enumerate(kind.shape or ()):
            role = _role(name, kind, axis, is_decoder=is_decoder)
            if is_dim_name(dim) and not (is_decoder and "mask" in name):
                role = named.setdefault(dim, role)
            roles[name].append(dim if isinstance(dim, int) else role)
    return roles


def _role(name: str, kind: Type, axis: int, *, is_decoder: bool) -> _Role:
    shape = kind.shape or ()
    dim, rank = str(shape[axis]).lower(), len(shape)
    if axis == _batch_axis(kind):
        return _Role.ONE
    if is_decoder and "mask" in name:  # It covers the past and the one new token.
        return _Role.LENGTH if axis == rank - 1 else _Role.ONE
    if _CACHE.search(f"{name} {dim}") and rank > 2 and "encoder" not in name:
        return _Role.PAST
    if is_decoder:
        return _Role.LENGTH if "encoder" in name else _Role.ONE
    if "channel" in dim or (rank == 3 and axis == 1 and re.search("feature|mel", dim)):
        return _Role.CHANNELS
    if rank >= 4:
        last = shape[-1]
        is_last = last <= _MOST_IMAGE_CHANNELS if isinstance(last, int) else "channel" in str(last)
        if axis == (rank - 1 if is_last else 1) and "frame" not in dim:
            return _Role.CHANNELS
        return {1: _Role.WIDTH, 2: _Role.HEIGHT}.get(rank - is_last - axis, _Role.LENGTH)
    return _Role.FEATURES if axis == rank - 1 and kind.dtype in FLOATS else _Role.LENGTH


def _batch_axis(kind: Type) -> int:
    """Go by name. A recurrent state such as [2,?,128] has its layers first."""
    shape = kind.shape or ()
    named = (axis for axis, dim in enumerate(shape) if "batch" in str(dim).lower())
    is_state = len(shape) == 3 and isinstance(shape[0], int) and 1 < shape[0] != 3
    return next(named, int(is_state))


def _guesses(model: Model, roles: _Roles) -> Iterator[dict[_Role, int]]:
    channels, features = _first_weights(model)
    usual = {_Role.ONE: 1, _Role.CHANNELS: channels or 3}
    is_volume = any(len(shape) > 4 for shape in roles.values())
    images = [(_VOLUME_SIDE, _VOLUME_SIDE)] * is_volume + [*_IMAGES]
    trials = [(_LENGTHS[0], image) for image in images] + [(n, images[0]) for n in _LENGTHS]
    for length, (height, width) in trials:
        sizes = {_Role.LENGTH: length, _Role.PAST: max(length - 1, 1)}
        for size in (length, features or length):
            yield usual | sizes | {_Role.HEIGHT: height, _Role.WIDTH: width, _Role.FEATURES: size}


def _first_weights(model: Model) -> tuple[int | None, int | None]:
    """Return the channels that the first convolution takes, and the first product's features."""
    channels = features = None
    for node in model.graph.walk():
        if node.input(1) in model.constants and len(dims := model.type(node.inputs[1]).dims) > 1:
            if node.op in ("Conv", "ConvInteger"):
                channels = channels or dims[1] * node.attrs.get("group", 1)
            elif node.op in ("MatMul", "MatMulInteger", "Gemm"):
                features = features or dims[-1 if node.attrs.get("transB") else -2]
    return channels, features


def _by_name(inputs: Mapping[str, Type], roles: _Roles, sizes: Mapping[_Role, int]) -> ExplicitGear:
    """Give sizes to names, and a whole shape only to an input that its names do not settle."""
    free = free_dim_names(inputs)
    named: dict[str, int] = {}
    shapes = {}
    for name, dims in roles.items():
        shape = [dim if isinstance(dim, int) else sizes[dim] for dim in dims]
        pairs = list(zip(inputs[name].shape or (), shape, strict=True))
        own = {dim: size for dim, size in pairs if isinstance(dim, str) and dim in free}
        is_named = all(isinstance(dim, int) or is_dim_name(dim) for dim, _ in pairs)
        if is_named and own | named == named | own:
            named |= own
        else:
            shapes[name] = shape
    return {**named, **shapes}
