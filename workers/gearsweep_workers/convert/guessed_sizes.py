"""Sizes for a model's open dims at which it works: guessed by what each dim is for, then tried."""

import re
from collections.abc import Iterator, Mapping
from enum import Enum, auto

from gearsweep_workers.contract.errors import InvalidGear, ModelError
from gearsweep_workers.contract.options import ExplicitGear, ModelOptions
from gearsweep_workers.files.members import Member
from gearsweep_workers.ir.dtypes import FLOATS, Type
from gearsweep_workers.ir.graph import Model
from gearsweep_workers.request.names import free_dim_names, is_dim_name
from gearsweep_workers.sources.opening import open_source
from gearsweep_workers.sources.source import GearFactory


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
_VOLUME_SIDE = 64
_MOST_IMAGE_CHANNELS = 4
_CACHE = re.compile("past|cache", re.IGNORECASE)

_Roles = dict[str, list[int | _Role]]
"""The inputs that have open dims, each with a role in place of every such dim."""


def suggest_sizes(member: Member) -> tuple[dict[str, Type], ExplicitGear, ModelError | None]:
    """Return a model's inputs, and the first guess that makes a gear, or else one and its fault."""
    source = open_source(member.path, member.side_files())
    model = source.model
    inputs = {name: model.type(name) for name in model.graph.inputs}
    has_ranks = all(kind.shape is not None or kind.composite for kind in inputs.values())
    if not (has_ranks and (roles := _roles(inputs))) or source.compiled_gears():
        return inputs, {}, None
    faults: dict[str, tuple[ExplicitGear, ModelError]] = {}
    maker = None
    for sizes in _guesses(model, roles):
        gear = _by_name(inputs, roles, sizes)
        if repr(gear) in faults:
            continue
        try:
            factory = source.prepare(ModelOptions(gears=[gear]))
            assert isinstance(factory, GearFactory)
            maker = maker or factory.source.maker  # It remembers the earlier guesses' work.
            maker.make(*factory.plan.gears)
        except ModelError as error:
            faults[repr(gear)] = gear, error
            if not isinstance(error, InvalidGear):
                break
        else:
            return inputs, gear, None
    return inputs, *next(iter(faults.values()))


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
