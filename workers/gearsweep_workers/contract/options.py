"""What a user can ask of one model. A field is a config key, a manifest's column and a keyword."""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from msgspec import Meta

from gearsweep_workers.contract import shorthands
from gearsweep_workers.contract.declaring import File, Flag, Topic
from gearsweep_workers.contract.traffic import Traffic

Count = Annotated[int, Meta(gt=0, lt=2**31)]
Fraction = Annotated[float, Meta(ge=0)]
Sizes = Annotated[str | None, shorthands.sizes]
FileText = Annotated[str | None, File.TEXT]
Emit = Literal["onnx", "air", "om", "om-compressed", "ge-text", "ge-onnx"]
IoLayout = Literal["NCHW", "NHWC"]
PinValue = bool | int | float | list[Any]
Pins = dict[str, PinValue]
ExplicitGear = dict[str, int | list[int] | Pins]
"""A size for the name of a dim, a shape for an input's name or a glob, or its own `pin` table."""

OPSETS = range(11, 30)
"""Those that a gear can be written in."""

PASSED_OVER = "io_layout passed over an input that is not known to be an image"
UNUSED_DATA = "data was not used"
MIXES_SAMPLES = "the source mixes or drops samples"
NO_CACHE = "context passed over a model that has no cache"
ONE_CACHE_LENGTH = "a decoder's gear holds at one cache length only"
"""How the notes start that a sweep's summary repeats."""


@dataclass(frozen=True)
class InputValues:
    """What verification feeds to one input: a range (end exclusive), or a value to broadcast."""

    range: tuple[float, float] | None = None
    value: bool | int | float | list[bool | int | float] | None = None


@dataclass(frozen=True)
class GeOptions:
    """GE's session options, `ge.inputShape` and so on."""

    inputShape: str | None = None
    dynamicDims: str | None = None
    dynamicNodeType: Literal[0, 1] | None = None


@dataclass(frozen=True)
class ModelOptions:
    """`declaring.py` says what a field's annotation holds. Run `scripts/keywords` after a change.

    The order of the fields is part of the settings' hash.
    """

    out_nodes: Annotated[
        str | None,
        Topic.PORTS,
        Flag("Cut the graph at tensors, or as for ATC: 'conv:0;split:1'.", "NAMES", True),
        shorthands.names,
    ] = None
    pin: Annotated[Pins, Flag("Make an input a constant.", "NAME=VALUE", True), shorthands.pins] = (
        field(default_factory=dict)
    )

    input_shape: Annotated[
        str | None, Topic.GEARS, Flag("As for ATC: 'image:-1,3,224,224;mask:-1,224'.", "SHAPES")
    ] = None
    input_shape_range: str | None = None
    input_format: Annotated[str | None, Flag("As for ATC: NCHW, NHWC, ND...", "FORMAT")] = None
    dynamic_batch_size: Annotated[Sizes, Flag("A gear for each batch size: '1,4,8'.", "SIZES")] = (
        None
    )
    dynamic_image_size: Annotated[
        Sizes, Flag("A gear for each image size: '224,224;320,320'.", "SIZES")
    ] = None
    dynamic_dims: Annotated[
        Sizes, Flag("A gear for each filling of the -1s: '1,64;4,128'.", "SIZES")
    ] = None
    ge: GeOptions = GeOptions()
    dim: Annotated[
        dict[str, list[int]],
        Flag("A named dim's sizes. Repeat it for each combination.", "NAME=1,2,4", True),
        shorthands.dims,
    ] = field(default_factory=dict)
    gears: list[ExplicitGear] = field(default_factory=list)
    context: Annotated[
        Count | None, Flag("Step gears of a decoder, with a cache for so many tokens.", "TOKENS")
    ] = None
    chunk: Annotated[
        Sizes, Flag("A step gear for each count of new tokens: '1,128' (default 1).", "SIZES")
    ] = None
    traffic: Annotated[
        Traffic | None, Topic.TRAFFIC, Flag("A table of observed sizes.", "FILE"), File.TRAFFIC
    ] = None
    max_gears: Annotated[Count, Flag("How many gears it may choose (default 4).", "K")] = 4
    multiple_of: Annotated[
        dict[str, Count], Flag("Hold a column to multiples.", "NAME=32", True), shorthands.multiples
    ] = field(default_factory=dict)
    check_padding: Annotated[
        bool | None, Flag("Try whether inputs can be padded to a gear, as --traffic does.")
    ] = None

    # An input's batch axis is 0 unless named; "none" is no axis.
    batch_axes: Annotated[
        dict[str, int | Literal["none"]],
        Topic.FIXED_SIZES,
        Flag("A port's batch axis, or 'none' if it has no batch.", "NAME=AXIS", True),
        shorthands.axes,
    ] = field(default_factory=dict)
    change_fixed_dims: Annotated[
        bool, Flag("Where a fixed size can be read in two ways, take the likelier.")
    ] = False

    target: Annotated[
        str | None,
        Topic.COMPILER,
        Flag("Write gears that this NPU takes: qnn, rknn, ascend, or a file.", "NPU"),
        File.NAME_OR_TEXT,
    ] = None
    opset: Annotated[
        Annotated[int, Meta(ge=OPSETS[0], le=OPSETS[-1])] | None,
        Flag(f"Write gears in this ONNX opset, {OPSETS[0]} to {OPSETS[-1]}.", "N"),
    ] = None
    passes: Annotated[
        list[str],
        Flag("A function of yours to run on each gear.", "MODULE:FUNCTION", True),
        shorthands.functions,
    ] = field(default_factory=list)

    precision: Annotated[
        Literal["fp16", "bf16"] | None, Topic.PRECISION, Flag("Narrow all that the error allows.")
    ] = None
    precision_mode: Annotated[str | None, Flag("As for ATC: force_fp16...", "MODE")] = None
    precision_mode_v2: Annotated[str | None, Flag("As for ATC: fp16, origin...", "MODE")] = None
    keep_dtype: Annotated[FileText, Flag("As for ATC: nodes that stay float32.", "FILE")] = None
    modify_mixlist: Annotated[FileText, Flag("As for ATC: a mixed mode's lists.", "FILE")] = None
    input_fp16_nodes: Annotated[str | None, Flag("As for ATC: 'image;mask'.", "NAMES")] = None
    output_type: Annotated[str | None, Flag("As for ATC: FP16, or 'node:0:FP16'.", "TYPE")] = None

    layout: Annotated[
        str,
        Topic.COMPILER,
        Flag("The target's layouts: onnx (default), nhwc, ascend, or a file.", "TARGET"),
        File.NAME_OR_TEXT,
    ] = "onnx"
    io_layout: Annotated[
        IoLayout | dict[str, IoLayout] | None,
        Flag("NCHW or NHWC, for image ports or a named one.", "[NAME=]LAYOUT", True),
        shorthands.layouts,
    ] = None

    merge: Annotated[bool, Topic.OUTPUT, Flag("Also write one model that picks a gear.")] = False
    weights: Annotated[
        Literal["shared", "embedded"],
        Flag("One weights file for all gears (default), or self-contained gears."),
    ] = "shared"
    emit: Annotated[Emit | None, Flag("The kind of file to write.")] = None
    dump_level: Annotated[Literal[1, 2, 3], Flag("The detail of a GE dump, as DUMP_GE_GRAPH.")] = 1
    dump_stages: Annotated[bool, Flag("Also write the graph after each stage.")] = False

    verify: Annotated[bool, Topic.CHECKS, Flag("Run each against its source (default).")] = True
    values: dict[str, InputValues] = field(default_factory=dict)
    tolerance: Annotated[
        Fraction | None, Flag("The error allowed, over a channel's largest value.", "FRACTION")
    ] = None
    data: Annotated[
        str | None, Flag("Real inputs and outputs: a .npz, or a folder.", "PATH"), File.LOCATION
    ] = None
    require: Annotated[
        list[Literal["passed", "static", "npu"]],
        Flag("Fail each gear that is not all of these.", "passed,static,npu", True),
        shorthands.words,
    ] = field(default_factory=list)

    # Back ends come after the gears, and have no part in them.
    backend: Annotated[
        list[Literal["openvino", "qnn"]],
        Flag("Compile and check each gear with openvino or qnn.", "NAME", True),
        shorthands.words,
    ] = field(default_factory=list)
    backend_tolerance: Fraction | None = None

    @property
    def sets_precision(self) -> bool:
        modes = self.precision, self.precision_mode, self.precision_mode_v2
        return any((*modes, self.keep_dtype, self.input_fp16_nodes, self.output_type))

    @property
    def changes_ports(self) -> bool:
        own_pins = any(isinstance(gear.get("pin"), dict) for gear in self.gears)
        return bool(self.out_nodes or self.pin or own_pins)


# Each way of asking, with the options that it can share a model with.
COMPANIONS = {
    "gears": set(),
    "ge": set(),
    "traffic": {"input_shape", "dim"},
    "input_shape_range": {"input_shape", "dim"},
    "dynamic_dims": {"input_shape", "dim"},
    "dynamic_batch_size": {"input_shape", "dim", "dynamic_image_size"},
    "dynamic_image_size": {"input_shape", "dim", "dynamic_batch_size"},
}
TRAFFIC_LIMITS = frozenset({"max_gears", "multiple_of"})
BARRED_BY_CONTEXT = frozenset({*COMPANIONS, "input_shape"}) - {
    "dynamic_batch_size",
    "dynamic_image_size",
}
"""The ways of asking that a decoder cannot share with `context`."""
PRECISION_MODES = frozenset({"precision", "precision_mode", "precision_mode_v2"})


def displaced_keys(keys: Collection[str]) -> set[str]:
    """Return the inherited options that give way to a config block that sets the given keys.

    A block that asks for gears in its own way replaces the inherited way. The exceptions are
    batch sizes with image sizes, and `input_shape`, which only says where values go.
    """
    ways = {*COMPANIONS, "dim"}
    displaced = set()
    for key in ways.intersection(keys):
        kept = COMPANIONS.get(key, {"input_shape"}) - {"dim"}
        displaced |= (ways | {"input_shape"}) - kept
    if "input_shape" in keys:
        displaced |= {"gears", "ge", "input_shape_range"}
    if "context" in keys:
        displaced |= BARRED_BY_CONTEXT
    if not BARRED_BY_CONTEXT.isdisjoint(keys):
        displaced |= {"context", "chunk"}
    if "traffic" in displaced.difference(keys):
        displaced |= TRAFFIC_LIMITS
    if not PRECISION_MODES.isdisjoint(keys):
        displaced |= {*PRECISION_MODES, "modify_mixlist"}
    return displaced.difference(keys)
