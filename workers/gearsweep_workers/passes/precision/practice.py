"""The ranges that an input has in practice, by its type, its shape, its name and its readers."""

import math
import re
from collections.abc import Callable, Iterator, Set

from gearsweep_workers.contract.rows import TriedRange
from gearsweep_workers.ir.dtypes import FLOATS, DType
from gearsweep_workers.ir.graph import Model, Node
from gearsweep_workers.ops.operators import family
from gearsweep_workers.passes.precision.onnx import EXACT, OnnxDialect
from gearsweep_workers.passes.precision.ranges import SIZE_INPUTS

POSITIONS = "positions"
_RANGES: dict[str, list[tuple[float, float]]] = {
    "pixels": [(0, 255)],
    "audio": [(-32768, 32767), (-1 / 32, 1 / 32)],  # As 16-bit samples, and quiet once scaled.
    POSITIONS: [(0, 1000), (0, 32768)],
}
_INTEGERS = {DType.INT16, DType.INT32, DType.INT64, DType.UINT16, DType.UINT32, DType.UINT64}
"""Seeded bytes cover their whole range already."""
_POSITION_NAME = re.compile(r"(?<![a-z])(t|pos|positions?|time|(time)?steps?|offset)(?![a-z])")
_AUDIO_NAME = re.compile(r"audio|wav|pcm|speech|input_values")
_COMPUTED_NAME = re.compile(r"past|cache|state|hidden|embed|latent|feat|mel|logit")
"""Such an input is what a network or its front end has made, and is no raw signal."""
_SCALINGS = EXACT | family("Add Div Einsum Mul Range Sub")
_COLOURS = {1, 2, 3, 4, 6}
"""How many channels a picture has, or a pair of them."""
_FEWEST_SAMPLES, _MOST_AUDIO_CHANNELS = 128, 2


def practical_ranges(model: Model, name: str, shape: tuple[int, ...]) -> list[TriedRange]:
    kind = _kind(model, name, shape)
    if not kind or _decides_an_amount(model, name):
        return []
    is_float = model.type(name).dtype in FLOATS
    return [TriedRange(name, kind, *ends) for ends in _RANGES[kind] if is_float or ends[1] > 1]


def _kind(model: Model, name: str, shape: tuple[int, ...]) -> str | None:
    dtype, words = model.type(name).dtype, name.lower()
    if "mask" in words or not math.prod(shape):
        return None
    if dtype in _INTEGERS and _becomes_a_float(model, name):
        is_audio = dtype == DType.INT16 or _AUDIO_NAME.search(words)
        return "audio" if is_audio else "pixels" if len(shape) > 3 else POSITIONS
    if dtype not in FLOATS or _COMPUTED_NAME.search(words):
        return None
    if _POSITION_NAME.search(words) or _is_an_angle(model, name):
        return POSITIONS
    sample = shape[1:] or shape or (1,)
    is_long = _FEWEST_SAMPLES <= max(sample) >= math.prod(sample) / _MOST_AUDIO_CHANNELS
    # A long vector that meets a matrix as it stands is a flattened image sooner than a sound.
    is_weighed = any(n.op in OnnxDialect.products - {"Conv"} for n in _readers(model, {name}))
    if _AUDIO_NAME.search(words) or (is_long and not is_weighed):
        return "audio"
    is_picture = len(shape) == 3 or (len(shape) > 3 and not _COLOURS.isdisjoint(shape[1:]))
    return "pixels" if is_long or is_picture else None


def _becomes_a_float(model: Model, name: str) -> bool:
    """An integer that only selects is never rounded, and what it selects is there at any size."""
    held = _reached(model, name, lambda _, result: model.type(result).dtype in _INTEGERS)
    casts = (node for node in _readers(model, held) if node.op in ("Cast", "CastLike"))
    return any(model.type(node.outputs[0]).dtype in FLOATS for node in casts)


def _is_an_angle(model: Model, name: str) -> bool:
    """Say whether multiples of an input meet a sine, as in a rotary or a timestep embedding."""

    def scales(node: Node, _: str) -> bool:
        is_outer = node.op == "MatMul" and (model.type(node.inputs[0]).shape or ())[-1:] == (1,)
        return is_outer or node.op in _SCALINGS

    return any(node.op in ("Cos", "Sin") for node in _readers(model, _reached(model, name, scales)))


def _decides_an_amount(model: Model, name: str) -> bool:
    """A size or a number of trips would take time and memory without bound."""
    reached = _reached(model, name, lambda node, result: True)
    for node in model.graph.walk():
        amounts = list(map(node.input, SIZE_INPUTS.get(node.op, ())))
        if node.op == "Loop":
            amounts = [node.inputs[0], node.graphs["body"].outputs[0]]
        is_offset = node.op == "Range" and node.inputs[0] in reached
        if not (is_offset or reached.isdisjoint(amounts)):
            return True
    return False


def _reached(model: Model, name: str, passes: Callable[[Node, str], bool]) -> set[str]:
    """Return an input, and the results to which nodes pass its numbers on."""
    reached = {name}
    for node in _readers(model, reached):
        if node.op not in ("Shape", "Size"):
            # A Loop's own counter and condition come first, and hold nothing that it is fed.
            inner = (n for g in node.graphs.values() for n in g.inputs[2 * (node.op == "Loop") :])
            reached.update(n for n in (*node.outputs, *inner) if n and passes(node, n))
    return reached


def _readers(model: Model, names: Set[str]) -> Iterator[Node]:
    return (node for node in model.graph.walk() if not names.isdisjoint(node.reads()))
