"""Targets: which operators want which formats. A target is a TOML file."""

import difflib
import tomllib
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import lru_cache
from importlib import resources
from typing import NamedTuple

import msgspec

from gearsweep_workers.ir.dtypes import DType, dtype_name
from gearsweep_workers.ops.operators import CHANNEL_NORMS, CONVOLUTIONS, GLOBAL_POOLS, POOLS
from gearsweep_workers.ops.tables import table
from gearsweep_workers.packing.names import FORMATS
from gearsweep_workers.packing.recipes import default_c0, is_filter_format

BUILT_IN = ("onnx", "nhwc", "ascend")
LARGEST_C0 = 1024
_FORM = (
    "It has [[operators]] blocks, each with types and data, and perhaps filter and optional. "
    "It may start with block sizes, such as c0 = {float32 = 8}"
)


class Roles(NamedTuple):
    """Which inputs of an operator are data and which is its filter. Output 0 is always data."""

    data: tuple[int, ...] = (0,)
    filter: int | None = None
    images: bool = True
    """Whether the data's axes are a batch, channels and space; else they are matrices."""

    def ports(self, result: int) -> tuple[int, ...]:
        """Return the ports that have a role, given that of the first output."""
        return (*self.data, result) if self.filter is None else (*self.data, result, self.filter)


ONNX_ROLES = table(
    {op: Roles(filter=at) for op, at in (CONVOLUTIONS | {"DeformConv": 1}).items()},
    (POOLS | GLOBAL_POOLS | CHANNEL_NORMS | {"LRN"}, Roles()),
    ("DepthToSpace SpaceToDepth GridSample RoiAlign MaxRoiPool Resize Upsample", Roles()),
    ("MatMul MatMulInteger Gemm", Roles((0, 1), images=False)),
    ("QLinearMatMul", Roles((0, 3), images=False)),
)
GE_ROLES = table(
    ("Conv2D Conv3D DepthwiseConv2D Deconvolution", Roles(filter=1)),
    ("Conv2DTransposeD Conv3DTransposeD", Roles(filter=1)),
    ("Conv2DTranspose Conv3DTranspose", Roles((1,), filter=2)),
    ("Conv2DBackpropInput", Roles((2,), filter=1)),
    ("Conv2DBackpropInputD", Roles((1,), filter=0)),
    ("Pooling MaxPool MaxPoolV2 MaxPoolV3 MaxPoolExt2 MaxPool3D", Roles()),
    ("AvgPool AvgPoolV2 AvgPool3D AdaptiveAvgPool2d GlobalAveragePool", Roles()),
    ("BatchNorm BatchNorm3D BNInfer BNInference InstanceNorm LRN", Roles()),
    ("ResizeBilinearV2 ResizeNearestNeighborV2 Resize DepthToSpace SpaceToDepth", Roles()),
    ("ResizeBilinearV2D ResizeNearestNeighborV2D", Roles()),
    ("MatMul MatMulV2 MatMulV3 BatchMatMul BatchMatMulV2", Roles((0, 1), images=False)),
)


@dataclass(frozen=True)
class Wish:
    """The formats that an operator wants. A tensor takes the first one that suits its rank."""

    data: tuple[str, ...]
    filter: tuple[str, ...] = ()
    optional: bool = False
    """Whether the operator takes them only where that saves conversions."""


@dataclass(frozen=True)
class Target:
    wishes: Mapping[str, Wish]
    block_sizes: Mapping[int, int]

    def c0(self, dtype: int) -> int:
        return self.block_sizes.get(dtype) or default_c0(dtype)


class _Block(msgspec.Struct, forbid_unknown_fields=True):
    types: str | list[str]
    data: str | list[str]
    filter: str | list[str] = []
    optional: bool = False


class _TargetFile(msgspec.Struct, forbid_unknown_fields=True):
    operators: list[_Block] = []
    c0: dict[str, int] = {}


@lru_cache(maxsize=32)
def load_target(layout: str) -> Target:
    """Return a built-in target by its name, or the target that a file's text describes."""
    name = layout.strip().lower()
    if name in BUILT_IN:
        layout = (resources.files(__package__) / "targets" / f"{name}.toml").read_text("utf-8")
    elif "=" not in name and "\n" not in layout:
        raise ValueError(f"unknown layout {layout!r}: give {', '.join(BUILT_IN)} or a target file")
    try:
        file = msgspec.convert(tomllib.loads(layout.removeprefix("\ufeff")), _TargetFile)
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise ValueError(f"the layout target is not valid TOML: {error}") from None
    except msgspec.ValidationError as error:
        raise ValueError(f"the layout target has a fault: {error}. {_FORM}") from None
    return Target(_wishes(file.operators), _block_sizes(file.c0))


def _wishes(blocks: list[_Block]) -> dict[str, Wish]:
    wishes: dict[str, Wish] = {}
    for block in blocks:
        types = _known(block.types, ONNX_ROLES.keys() | GE_ROLES.keys(), "operator")
        data, filters = (_known(names, FORMATS, "format") for names in (block.data, block.filter))
        if not types or not data:
            raise ValueError("in a layout target, each [[operators]] block needs types and data")
        for name in filter(is_filter_format, data):
            raise ValueError(f"in a layout target, {name} is a format for filters, not for data")
        for op in types:
            if op in wishes:
                raise ValueError(f"the layout target lists {op} twice")
            wishes[op] = Wish(data, filters, block.optional)
    return wishes


def _block_sizes(sizes: dict[str, int]) -> dict[int, int]:
    dtypes = {dtype_name(dtype): dtype for dtype in DType}
    _known(list(sizes), dtypes, "data type")
    for name, size in sizes.items():
        if not 1 < size <= LARGEST_C0 or size & (size - 1):
            raise ValueError(
                f"in a layout target, c0.{name} is a power of two from 2 to {LARGEST_C0}, "
                f"not {size!r}"
            )
    return {dtypes[name]: size for name, size in sizes.items()}


def _known(given: str | list[str], known: Collection[str], kind: str) -> tuple[str, ...]:
    names = (given,) if isinstance(given, str) else tuple(given)
    for name in names:
        if name not in known:
            spelt = {other.lower(): other for other in known}
            close = difflib.get_close_matches(name.lower(), spelt, 1)
            hint = (
                f"did you mean {spelt[close[0]]}?" if close else f"use {', '.join(sorted(known))}"
            )
            raise ValueError(f"the layout target has an unknown {kind} {name!r}: {hint}")
    return names
