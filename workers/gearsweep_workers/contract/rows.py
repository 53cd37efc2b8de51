"""What a worker returns. Each row class is the schema of one table."""

from dataclasses import dataclass, field
from enum import StrEnum

from gearsweep_workers.contract.errors import ErrorKind

GEARS_JSON = "gears.json"
"""The rows as a model's folder repeats them. Like the tables, it is not in `output_bytes`."""
NEEDS_FLOAT32 = "needs_float32.txt"
"""A `keep_dtype` file that cures the gears which a precision mode broke."""


class Status(StrEnum):
    OK = "ok"
    FAILED = "failed"


class Verdict(StrEnum):
    PASSED = "passed"
    MISMATCH = "mismatch"
    INCONCLUSIVE = "inconclusive"
    SKIPPED = "skipped"


@dataclass(frozen=True)
class Port:
    """A model's input or output. An unknown dim is -1, and an unknown rank is no shape."""

    name: str
    dtype: str
    shape: list[int] | None
    format: str = "ND"


@dataclass(frozen=True)
class TransposedPort:
    """A gear's port that is its source's `.transpose(perm)`."""

    name: str
    perm: list[int]


@dataclass(frozen=True)
class Cache:
    """A decoder's input, and the output whose rows fill it. An encoder's rows have no `axis`."""

    past: str
    present: str | None
    axis: int | None


@dataclass(frozen=True)
class Fingerprint:
    """A few numbers that stand for one output on the seeded inputs.

    Outputs within `tolerance` of each other, element by element, have sketches within it too.
    """

    name: str
    sketch: list[float]
    tolerance: float


@dataclass(frozen=True)
class Crop:
    """An output's axis that padding lengthens, perhaps by just as much as the input's."""

    output: str
    axis: int
    same_amount: bool


@dataclass(frozen=True)
class Padding:
    """Whether zeros may be added to an input's axis. `safe` is None if that could not be told."""

    input: str = ""
    axis: int = 0
    safe: bool | None = None
    max_error: float | None = None
    cause: str | None = None
    dim: str = ""
    side: str | None = None
    crops: list[Crop] = field(default_factory=list)


@dataclass(frozen=True)
class KeptNode:
    """A node that stays float32 in a narrow gear."""

    name: str
    op: str
    reason: str


@dataclass(frozen=True)
class CpuNode:
    """A node that a compiler left to the CPU, as the compiler calls it."""

    name: str
    type: str


@dataclass(frozen=True)
class BlockedNode:
    """A node that the target's compiler refuses, leaves on the CPU or gets wrong."""

    name: str
    op: str
    fate: str
    reason: str


@dataclass(frozen=True)
class TriedRange:
    """A range that an input may have in practice, over which a narrow gear was measured."""

    input: str
    kind: str
    low: float
    high: float


@dataclass(kw_only=True)
class Attempt:
    model: str
    status: Status = Status.OK
    error_kind: ErrorKind | None = None
    error: str | None = None
    error_stage: str | None = None
    error_op: str | None = None
    error_reason: str | None = None

    def fail(self, kind: ErrorKind, error: str, stage: str | None = None) -> None:
        self.status, self.error_kind, self.error_stage = Status.FAILED, kind, stage
        self.error = error.encode(errors="backslashreplace").decode()  # A path need not be text.


@dataclass(kw_only=True)
class Outcome(Attempt):
    reproduce: str | None = None

    # The user's compiler, on a gear's row or a model's, whichever it ran for.
    compile_status: int | None = None
    compile_seconds: float | None = None
    compile_log: str | None = None
    compile_path: str | None = None
    compile_bytes: int | None = None


@dataclass(kw_only=True)
class ModelRow(Outcome):
    known_failure: bool = False
    last_good_path: str | None = None
    source: str | None = None
    format: str | None = None
    content_hash: str | None = None
    settings: str | None = None
    settings_hash: str | None = None
    source_bytes: int | None = None
    output_bytes: int | None = None
    worker: str | None = None
    started: float | None = None
    seconds: float | None = None
    peak_memory_bytes: int | None = None
    dim_names: list[str] = field(default_factory=list)
    gear_type: str | None = None
    largest_inputs: list[Port] = field(default_factory=list)
    merged_path: str | None = None
    merged_verification: Verdict | None = None
    notes: list[str] = field(default_factory=list)

    padding: list[Padding] | None = None
    waste: float | None = None
    waste_powers_of_two: float | None = None
    waste_one_fewer: float | None = None
    waste_one_more: float | None = None

    # GE files only.
    compressed: bool | None = None
    compression_saved_bytes: int | None = None
    device_memory_bytes: int | None = None
    device_weight_bytes: int | None = None
    compiler_version: str | None = None
    soc: str | None = None
    precision_mode: str | None = None


@dataclass(kw_only=True)
class GearRow(Outcome):
    gear: int
    path: str | None = None
    tail_path: str | None = None
    file_bytes: int | None = None
    verification: Verdict = Verdict.SKIPPED
    verification_reason: str | None = None
    verification_inputs: str | None = None
    verification_data_hash: str | None = None
    max_error: float | None = None
    fingerprints: list[Fingerprint] = field(default_factory=list)
    inputs: list[Port] = field(default_factory=list)
    outputs: list[Port] = field(default_factory=list)
    tail_inputs: list[Port] = field(default_factory=list)
    final_outputs: list[Port] = field(default_factory=list)
    pins: dict[str, str] = field(default_factory=dict)
    transposed_ports: list[TransposedPort] = field(default_factory=list)
    context: int | None = None
    chunk: int | None = None
    caches: list[Cache] = field(default_factory=list)
    nodes: int | None = None
    dynamic_tensors: int | None = None
    dynamic_causes: list[str] = field(default_factory=list)
    conversions: int | None = None
    conversion_bytes: int | None = None
    conversions_before: int | None = None
    conversion_bytes_before: int | None = None
    padding_bytes: int | None = None
    casts: int | None = None
    cast_bytes: int | None = None
    flops: int | None = None
    peak_activation_bytes: int | None = None
    precision: str | None = None
    precision_error: float | None = None
    precision_ranges: list[TriedRange] = field(default_factory=list)
    narrow_weight_share: float | None = None
    narrow_flop_share: float | None = None
    kept_nodes: list[KeptNode] = field(default_factory=list)
    blocked_nodes: list[BlockedNode] = field(default_factory=list)
    needs_float32: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def take_verdict(self, other: "GearRow") -> None:
        self.verification, self.verification_reason = other.verification, other.verification_reason
        self.verification_inputs = other.verification_inputs
        self.verification_data_hash = other.verification_data_hash
        self.max_error, self.fingerprints = other.max_error, other.fingerprints


@dataclass(kw_only=True)
class StageRow:
    model: str
    gear: int | None
    stage: str
    seconds: float = 0.0
    nodes_before: int | None = None
    nodes_after: int | None = None
    worker: str | None = None
    started: float | None = None


@dataclass(kw_only=True)
class OpRow:
    model: str
    gear: int
    domain: str
    type: str
    count: int


@dataclass(kw_only=True)
class BackendRow(Attempt):
    gear: int
    backend: str
    version: str | None = None
    path: str | None = None
    verification: Verdict | None = None
    verification_reason: str | None = None
    max_error: float | None = None
    latency_seconds: float | None = None
    metrics: dict[str, float] = field(default_factory=dict)
    cpu_nodes: list[CpuNode] | None = None
    log: str | None = None


@dataclass
class ModelResult:
    model: ModelRow
    gears: list[GearRow] = field(default_factory=list)
    stages: list[StageRow] = field(default_factory=list)
    ops: list[OpRow] = field(default_factory=list)
    backends: list[BackendRow] = field(default_factory=list)
