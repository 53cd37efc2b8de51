"""What `inspect` returns: plain data, just as `inspect --json` prints it."""

from typing import TypedDict


class PortFacts(TypedDict):
    name: str
    dtype: str
    shape: list[int] | None
    format: str


class ConversionFacts(TypedDict):
    op: str
    name: str
    bytes: int
    reason: str


class _CommonFacts(TypedDict):
    format: str
    file_bytes: int
    compressed: bool
    inputs: list[PortFacts]
    outputs: list[PortFacts]
    gears: list[dict[str, list[int | str | None] | None]]
    graphs: int
    ops: int
    op_types: dict[str, int]
    weight_bytes: int
    conversion_bytes: int
    conversions: list[ConversionFacts]
    casts: int
    cast_bytes: int
    contradictions: list[str]


class ModelFacts(_CommonFacts, total=False):
    # ONNX models only.
    opsets: dict[str, int]
    dim_names: list[str]
    # GE files only.
    shape_ranges: dict[str, list[list[int]]]
    formats: dict[str, int]
    compression_saved_bytes: int | None
    device_memory_bytes: int | None
    device_weight_bytes: int | None
    compiler_version: str | None
    soc: str | None
    precision_mode: str | None
    notes: list[str]
    # Of those, `.om` files only.
    container: str
    submodels: list[str]
