"""What the precision options ask for, with ATC's spellings and files read."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum, auto
from typing import Literal

import msgspec

from gearsweep_workers.contract.errors import InvalidGear
from gearsweep_workers.contract.options import ModelOptions
from gearsweep_workers.ir.dtypes import DType

BY_TYPE = "OpType::"
"""How a line of a keep_dtype file starts that names a type of operator."""
EVERY_OUTPUT = ""

_ListName = Literal["white-list", "black-list", "gray-list"]
_Action = Literal["to-add", "to-remove"]


class Rule(Enum):
    """Which nodes are narrowed."""

    MEASURED = auto()
    ALL = auto()
    PRODUCTS = auto()
    LISTS = auto()
    NONE = auto()


_MODES: dict[str, dict[str, tuple[Rule, int] | str]] = {
    "precision": {"fp16": (Rule.MEASURED, DType.FLOAT16), "bf16": (Rule.MEASURED, DType.BFLOAT16)},
    "precision_mode": {
        "force_fp16": (Rule.ALL, DType.FLOAT16),
        "allow_fp32_to_fp16": (Rule.PRODUCTS, DType.FLOAT16),
        "allow_mix_precision": (Rule.LISTS, DType.FLOAT16),
        "allow_mix_precision_fp16": (Rule.LISTS, DType.FLOAT16),
        "allow_mix_precision_bf16": (Rule.LISTS, DType.BFLOAT16),
        "must_keep_origin_dtype": (Rule.NONE, DType.FLOAT16),
        **dict.fromkeys(
            ("force_fp32", "cube_fp16in_fp32out", "allow_fp32_to_bf16"),
            "it depends on which kernels the chip has",
        ),
    },
    "precision_mode_v2": {
        "fp16": (Rule.ALL, DType.FLOAT16),
        "mixed_float16": (Rule.LISTS, DType.FLOAT16),
        "mixed_bfloat16": (Rule.LISTS, DType.BFLOAT16),
        "origin": (Rule.NONE, DType.FLOAT16),
        "cube_fp16in_fp32out": "it depends on which kernels the chip has",
        **dict.fromkeys(("mixed_hif8", "cube_hif8"), "ONNX has no HiFloat8"),
    },
}
_OUTPUT_TYPES = {"FP16": DType.FLOAT16, "FP32": DType.FLOAT}
# GE's types. The lists vary by chip, and these are the Ascend 910B's.
_LISTS = {
    **dict.fromkeys(
        """BatchMatMul BatchMatMulV2 Conv2D Conv3D Deconvolution DepthwiseConv2D FullyConnection
        MatMul MatMulV2 MaxPool""".split(),  # noqa: SIM905
        "white-list",
    ),
    **dict.fromkeys(
        "Expm1 Log Log1p LogSoftmaxV2 Pow ReduceMeanD ReduceProd ReduceSum SquareSumV1".split(),  # noqa: SIM905
        "black-list",
    ),
}


@dataclass(frozen=True)
class PrecisionRequest:
    rule: Rule
    dtype: int
    keep: frozenset[str]
    """The lines of the keep_dtype file."""
    lists: Mapping[str, str]
    """The list of each type of operator. One that is on none is gray."""
    listed: frozenset[str]
    """The types that modify_mixlist names."""
    fp16_inputs: list[str]
    output_types: Mapping[str, int]


def precision_request(options: ModelOptions) -> PrecisionRequest:
    rule, dtype = _mode(options)
    if options.modify_mixlist and rule is not Rule.LISTS:
        raise InvalidGear("modify_mixlist needs a mixed mode, such as allow_mix_precision")
    changes = _list_changes(options.modify_mixlist or "{}")
    return PrecisionRequest(
        rule,
        dtype,
        frozenset(filter(None, map(str.strip, (options.keep_dtype or "").split("\n")))),
        _lists(changes),
        frozenset(op for _, _, op in changes),
        _entries(options.input_fp16_nodes),
        dict(map(_output_type, _entries(options.output_type))),
    )


def _mode(options: ModelOptions) -> tuple[Rule, int]:
    given = {key: mode for key in _MODES if (mode := getattr(options, key))}
    if len(given) > 1:
        raise InvalidGear(f"{' and '.join(given)} exclude each other: give one")
    if not given:  # A file of exceptions is for ATC's default mode.
        return Rule.ALL if options.keep_dtype else Rule.NONE, DType.FLOAT16
    ((key, mode),) = given.items()
    found = _MODES[key].get(mode, "ATC has no such mode")
    if isinstance(found, str):
        modelled = (name for name, each in _MODES[key].items() if not isinstance(each, str))
        raise InvalidGear(
            f"{key} {mode!r} is not modelled, as {found}: choose from {', '.join(modelled)}"
        )
    return found


def _entries(text: str | None) -> list[str]:
    return list(filter(None, map(str.strip, (text or "").split(";"))))


def _output_type(entry: str) -> tuple[str, int]:
    name, _, spelling = entry.rpartition(":")
    if spelling not in _OUTPUT_TYPES:
        raise InvalidGear(f"output_type {spelling!r} is not modelled: choose FP16 or FP32")
    return name, _OUTPUT_TYPES[spelling]


def _lists(changes: set[tuple[str, str, str]]) -> dict[str, str]:
    lists = {op: name for op, name in _LISTS.items() if (name, "to-remove", op) not in changes}
    added: dict[str, str] = {}
    for name, action, op in sorted(changes):
        is_undone = (name, "to-remove", op) in changes
        if action == "to-add" and (is_undone or added.setdefault(op, name) != name):
            raise InvalidGear(f"modify_mixlist contradicts itself about {op!r}")
    return lists | added


def _list_changes(text: str) -> set[tuple[str, str, str]]:
    try:
        given = msgspec.json.decode(text, type=dict[_ListName, dict[_Action, list[str]]])
    except msgspec.DecodeError as error:
        example = '{"black-list": {"to-add": ["Exp"], "to-remove": []}}'
        raise InvalidGear(f"modify_mixlist is not like {example}: {error}") from None
    return {
        (name, action, op)
        for name, actions in given.items()
        for action, ops in actions.items()
        for op in ops
    }
