"""Reading a request for gears, and refusing one that is wrong whatever the model."""

import math
import re
from collections import Counter
from collections.abc import Hashable, Iterable, Sequence, Sized
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

from gearsweep_workers.contract.errors import InvalidGear
from gearsweep_workers.contract.options import COMPANIONS, ModelOptions
from gearsweep_workers.contract.traffic import titled
from gearsweep_workers.ir.dtypes import INT64_MAX
from gearsweep_workers.request.names import is_dim_name

MAX_GEARS = 1024
FORMATS = ("NCHW", "NHWC", "ND", "NCDHW", "NDHWC")

Values = tuple[int, ...]
_Item = TypeVar("_Item", bound=Hashable)


class Range(NamedTuple):
    low: int
    high: int


Entry = tuple[int | Range | None, ...]
"""An input's dims as they were written. None stands for -1."""


@dataclass(frozen=True)
class Request:
    """The text options, parsed. `flag` is the option that `entries` came from."""

    flag: str
    entries: list[tuple[str, Entry]]
    batches: list[Values]
    images: list[Values]
    dims: list[Values]
    chunks: Values = ()

    @property
    def has_gear_flag(self) -> bool:
        return bool(self.batches or self.images or self.dims)

    @property
    def keeps_dims_open(self) -> bool:
        """Whether the entries hold a -1 or a range."""
        return any(not isinstance(dim, int) for _, entry in self.entries for dim in entry)


def parse_request(options: ModelOptions) -> Request:
    _check_combination(options)
    if options.input_format not in (None, *FORMATS):
        raise InvalidGear(
            f"input_format {options.input_format!r} is unknown: use one of {', '.join(FORMATS)}"
        )
    if options.out_nodes is not None and not options.out_nodes.replace(";", "").strip():
        raise InvalidGear("out_nodes is empty: write it like boxes;scores or conv:0")
    _check_named_dims(options.dim)
    _check_explicit_gears(options)
    _check_traffic(options)
    request = _parse_session(options) if is_set(options, "ge") else _parse_flags(options)
    factors: list[Sized] = [request.batches, request.images, request.dims, options.gears]
    factors.append(request.chunks)
    factors += [range(options.max_gears)] if options.traffic else []
    count = math.prod(len(factor) or 1 for factor in (*factors, *options.dim.values()))
    if count > MAX_GEARS:
        asked = f"{count:,}" if count < 10**9 else "billions of"
        raise InvalidGear(f"{asked} gears are asked for, and the limit is {MAX_GEARS} a model")
    return request


def is_set(options: ModelOptions, key: str) -> bool:
    return bool(getattr(options, key) != getattr(ModelOptions(), key))


def _check_combination(options: ModelOptions) -> None:
    given = [key for key in (*COMPANIONS, "input_shape", "dim") if is_set(options, key)]
    companions = dict(COMPANIONS)
    if not any(isinstance(size, list) for gear in options.gears for size in gear.values()):
        companions["gears"] = {"dim", "dynamic_batch_size"}  # These fill the dims that are left.
    for index, key in enumerate(given):
        for other in given[index + 1 :]:
            if key in companions and other not in companions[key]:
                raise InvalidGear(f"{key} and {other} are two ways to ask for gears: keep one")


def _check_named_dims(dims: dict[str, list[int]]) -> None:
    for name, sizes in dims.items():
        if not is_dim_name(name):
            raise InvalidGear(
                f"dim {name!r} is not a name, so it stands for no dim in particular: "
                "give such dims with input_shape or gears"
            )
        if not sizes:
            raise InvalidGear(f"dim {name!r} has no sizes: write {name}=1,2,4")
        _check_gears(f"dim {name!r}", [(size,) for size in sizes])


def _check_explicit_gears(options: ModelOptions) -> None:
    for index, gear in enumerate(options.gears):
        for name, given in gear.items():
            if isinstance(given, dict):
                if name != "pin":
                    raise InvalidGear(f"gears[{index}] gives {name!r} a table: only pin takes one")
            elif isinstance(given, list):
                if not all(0 <= size <= INT64_MAX for size in given):
                    raise InvalidGear(
                        f"gears[{index}] gives input {name!r} the shape {given}: "
                        "write every dim's size"
                    )
            elif not is_dim_name(name):
                raise InvalidGear(
                    f"gears[{index}] gives a size to {name!r}, which is not the name of a dim: "
                    "give its input a shape"
                )
            elif not 0 <= given <= INT64_MAX:
                raise InvalidGear(f"gears[{index}] gives dim {name!r} {given}, which is no size")
            elif name in options.dim:
                raise InvalidGear(f"both gears[{index}] and dim set {name!r}: keep one")


def _check_traffic(options: ModelOptions) -> None:
    for key in options.multiple_of:
        if options.traffic and not titled(key, options.traffic.columns):
            raise InvalidGear(
                f"multiple_of names {key!r}, but the traffic has only {options.traffic.columns}"
            )


def _parse_flags(options: ModelOptions) -> Request:
    flag = "input_shape" if options.input_shape_range is None else "input_shape_range"
    entries = _parse_entries(flag, getattr(options, flag))
    batches, images, dims = [], [], []
    if (text := options.dynamic_batch_size) is not None:
        batches = _parse_gears("dynamic_batch_size", filter(str.strip, text.split(",")), "1,2,4")
    if (text := options.dynamic_image_size) is not None:
        images = _parse_gears("dynamic_image_size", _split(text, ";"), "224,224;448,448")
        _check_lengths("dynamic_image_size", images, 2, "a height and a width")
    if (text := options.dynamic_dims) is not None:
        pieces = _split(text, ";") if "," in text else filter(str.strip, text.split(";"))
        dims = _parse_gears("dynamic_dims", pieces, "1,128;4,256")
    request = Request(flag, entries, batches, images, dims, _parse_chunks(options))
    _check_entries(request, "dynamic_dims", counted=not options.dim)
    return request


def _parse_chunks(options: ModelOptions) -> Values:
    if options.context is None:
        if options.chunk is not None:
            raise InvalidGear("chunk is for step gears: add context, as in --context 1024")
        return ()
    pieces = filter(str.strip, ("1" if options.chunk is None else options.chunk).split(","))
    chunks = tuple(size for (size,) in _parse_gears("chunk", pieces, "1,128"))
    if not all(0 < size < options.context for size in chunks):
        raise InvalidGear(
            f"chunk has {options.chunk or 1}, and each must be from 1 to one less than the context "
            f"of {options.context}"
        )
    return chunks


def _parse_session(options: ModelOptions) -> Request:
    shapes, text = options.ge.inputShape, options.ge.dynamicDims
    if shapes is None or text is None:
        raise InvalidGear("ge.inputShape and ge.dynamicDims work only together: set both")
    pieces = (",".join(filter(str.strip, gear.split(","))) for gear in text.split(";"))
    dims = _parse_gears("ge.dynamicDims", filter(None, pieces), "1,128;4,256")
    request = Request("ge.inputShape", _parse_entries("ge.inputShape", shapes), [], [], dims)
    _check_entries(request, "ge.dynamicDims", counted=True)
    return request


def _split(text: str, separator: str) -> list[str]:
    """Split, allowing one separator at the end."""
    return text.strip().removesuffix(separator).split(separator)


def _parse_entries(flag: str, text: str | None) -> list[tuple[str, Entry]]:
    if text is None:
        return []
    entries = []
    for piece in _split(text, ";"):
        name, _, dims = (part.strip() for part in piece.rpartition(":"))
        if not name:
            raise InvalidGear(
                f"{flag} has the entry {piece.strip()!r}, which names no input: "
                "write name:1,3,224,224, with ';' between inputs"
            )
        if flag == "input_shape_range" and dims.startswith("[") and dims.endswith("]"):
            dims = dims[1:-1].strip()
        where = f"{flag} gives input {name!r} the shape {dims!r}"
        entry = tuple(_parse_dim(where, dim) for dim in _split(dims, ",")) if dims else ()
        entries.append((name, entry))
    if (name_twice := _repeated(name for name, _ in entries)) is not None:
        raise InvalidGear(f"{flag} lists input {name_twice!r} twice: keep one entry")
    return entries


def _parse_dim(where: str, text: str) -> int | Range | None:
    if text.strip() == "-1":
        return None
    bounds = [_size(bound) for bound in text.split("~")]
    match bounds:
        case [int(size)]:
            return size
        case [int(low), int(high)] if low <= high:
            return Range(low, high)
        case [int(low), int(high)]:
            raise InvalidGear(f"{where}, whose range is reversed: write {high}~{low}")
    raise InvalidGear(
        f"{where}, and {text.strip()!r} is not a dim: write a size, -1 or a range such as 1~8"
    )


def _size(text: str) -> int | None:
    found = re.fullmatch(r"0*([0-9]{1,19})", text.strip())
    return int(found[1]) if found and int(found[1]) <= INT64_MAX else None


def _parse_gears(flag: str, pieces: Iterable[str], example: str) -> list[Values]:
    gears = []
    for piece in pieces:
        sizes = [_size(value) for value in _split(piece, ",")]
        if None in sizes:
            raise InvalidGear(
                f"{flag} has the gear {piece.strip()!r}, which is not made of sizes: "
                f"write it like {example}"
            )
        gears.append(tuple(size for size in sizes if size is not None))
    if not gears:
        raise InvalidGear(f"{flag} is empty: write it like {example}")
    _check_gears(flag, gears)
    return gears


def _check_gears(flag: str, gears: list[Values]) -> None:
    for gear in gears:
        if not all(0 < size <= INT64_MAX for size in gear):
            raise InvalidGear(
                f"{flag} has the gear {_text(gear)}, and sizes start at 1 "
                "(an input that must be empty can be given in a config's gears)"
            )
    if (twice := _repeated(gears)) is not None:
        raise InvalidGear(f"{flag} has the gear {_text(twice)} twice: keep one")


def _check_lengths(flag: str, gears: list[Values], length: int, meaning: str) -> None:
    for gear in gears:
        if len(gear) != length:
            raise InvalidGear(
                f"{flag} has the gear {_text(gear)}, but a gear has {length} value(s), {meaning}: "
                "put ',' between values and ';' between gears"
            )


def _check_entries(request: Request, dims_flag: str, *, counted: bool) -> None:
    """Check the entries against the gear flags. `counted` says that each -1 takes a value."""
    if request.dims:
        _check_lengths(dims_flag, request.dims, len(request.dims[0]), "like the first")
    if not (request.has_gear_flag and request.entries):
        return
    for name, entry in request.entries:
        if any(isinstance(dim, Range) for dim in entry):
            raise InvalidGear(
                f"{request.flag} gives input {name!r} a range, which cannot go with gears: "
                "write -1 there, or drop the gears"
            )
    open_dims = sum(entry.count(None) for _, entry in request.entries)
    written = ";".join(f"{name}:{entry_text(entry)}" for name, entry in request.entries)
    if not open_dims:
        raise InvalidGear(
            f"{request.flag} {written!r} leaves the gears no dim to fill: write -1 where they go"
        )
    if request.dims and counted:
        _check_lengths(dims_flag, request.dims, open_dims, f"one for each -1 in {written!r}")


def entry_text(entry: Entry) -> str:
    return ",".join(
        f"{dim.low}~{dim.high}" if isinstance(dim, Range) else str(-1 if dim is None else dim)
        for dim in entry
    )


def _text(gear: Sequence[int]) -> str:
    return ",".join(map(str, gear))


def _repeated(items: Iterable[_Item]) -> _Item | None:
    return next((item for item, count in Counter(items).items() if count > 1), None)
