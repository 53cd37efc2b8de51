"""Where a specimen may hold what was learnt, and the noise that takes its place."""

import copy
import math
import re
import zlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import ml_dtypes
import numpy as np
from onnx import ModelProto, SparseTensorProto, defs, helper, numpy_helper

from gearsweep_workers.ir.dtypes import DType, Type
from gearsweep_workers.ir.graph import Graph, Node
from gearsweep_workers.ir.tensors import Array, Tensor, is_float
from gearsweep_workers.onnx.annotations import Annotations
from gearsweep_workers.onnx.protos import StoredAttributes
from gearsweep_workers.reduction.specimen import MOST_ARGUMENT_ELEMENTS, Place, Specimen

DESCRIPTIONS = Place("metadata and doc strings", "")

_SHAPING_INPUTS = {
    "CumSum": (1,),
    "OneHot": (1,),
    "Pad": (1, 3),
    "Range": (0, 1, 2),
    "Reshape": (1,),
    "Resize": (1, 2, 3),
    "Slice": (1, 2, 3, 4),
    "Split": (1,),
    "Upsample": (1,),
}
# Sizes, and the links that make a list of nodes a tree. With noise there, nothing would load.
_SHAPING_ATTRIBUTES = re.compile(
    r"pads|split|perm|vectors_per_class|ngram_(counts|indexes)|inputdimensions"
    r"|tree_roots|nodes_modes|\w+(treeids|nodeids|leafs)"
)
_LONGEST_KEYWORD = 64


def own_weights(specimen: Specimen) -> list[Place]:
    """Return all that may still tell of the source's weights.

    An input that was cut from the graph counts: it may be a dequantised weight, or rows of a table.
    """
    model = specimen.model
    types = {name: Tensor.of(value).type for name, value in specimen.inputs.items()}
    types |= {name: tensor.type for name, tensor in model.constants.items()}
    readers = model.consumers()
    places = [Place(name) for name in types if not _is_argument(name, types[name], readers[name])]
    places += [place for node in model.graph.walk() for place in _learnt_attributes(node)]
    return [place for place in (*places, DESCRIPTIONS) if place not in specimen.harmless]


def _is_argument(name: str, found: Type, readers: Sequence[Node]) -> bool:
    """Tell a shape, an axis or a condition from a weight."""
    if found.dtype in (DType.INT64, DType.BOOL) and math.prod(found.dims) <= MOST_ARGUMENT_ELEMENTS:
        return True
    return bool(readers) and all(
        at in _SHAPING_INPUTS.get(node.qualified_op, ())
        for node in readers
        for at, read in enumerate(node.inputs)
        if read == name
    )


def _learnt_attributes(node: Node) -> Iterator[Place]:
    is_standard = not node.domain and defs.has(node.op)
    for key, value in node.attrs.items():
        match value:
            case Tensor() | SparseTensorProto() | (Tensor() | SparseTensorProto(), *_):
                is_learnt = True
            case float() | (float(), *_):  # A person's choice, such as an epsilon, has few digits.
                is_round = (np.float32(f"{x:.3g}") == x for x in np.ravel(value))
                is_learnt = not (is_standard and all(is_round))
            case str():  # A vendor's node may hold a whole compiled model.
                is_learnt = not is_standard and len(value) > _LONGEST_KEYWORD
            case (int() | str(), *_):
                is_learnt = node.domain == "ai.onnx.ml" or len(value) > MOST_ARGUMENT_ELEMENTS
                is_learnt |= node.op == "TfIdfVectorizer" or len(repr(value)) > 2 * _LONGEST_KEYWORD
            case _:
                is_learnt = False
        if is_learnt and not _SHAPING_ATTRIBUTES.fullmatch(key):
            yield _place_of(node, key)


def _place_of(node: Node, key: str) -> Place:
    return Place(next(filter(None, node.outputs), ""), key)


def seeded(specimen: Specimen, places: Sequence[Place]) -> Specimen:
    """Put noise in these places, or for the descriptions, nothing."""
    model, chosen = specimen.model, set(places)

    def hidden(place: Place, value: Any) -> Any:
        if place not in chosen:
            return value
        return _noise_like(value, np.random.default_rng(zlib.crc32(ascii(place).encode())))

    def hidden_node(node: Node) -> Node:
        graphs = {slot: hidden_graph(body) for slot, body in node.graphs.items()}
        node = node.replace(graphs=graphs)
        if any(_place_of(node, key) in chosen for key in node.attrs):
            # An empty list would lose its type, and means the same as none.
            attrs = ((key, value) for key, value in node.attrs.items() if value != ())
            node.attrs = {key: hidden(_place_of(node, key), value) for key, value in attrs}
        if DESCRIPTIONS in chosen:
            node.doc, node.origin, node.attrs = "", None, _undescribed(node.attrs)
        return node

    def hidden_graph(graph: Graph) -> Graph:
        origin = None if DESCRIPTIONS in chosen else graph.origin
        return replace(graph, nodes=list(map(hidden_node, graph.nodes)), origin=origin)

    constants = {name: hidden(Place(name), tensor) for name, tensor in model.constants.items()}
    inputs = {name: hidden(Place(name), value) for name, value in specimen.inputs.items()}
    model = replace(model, graph=hidden_graph(model.graph), constants=constants)
    if DESCRIPTIONS in chosen and isinstance(model.origin, Annotations):
        model.origin = Annotations(ModelProto(ir_version=model.origin.header.ir_version))
    return Specimen(model, inputs, specimen.harmless | chosen)


def _undescribed(attrs: Mapping[str, Any]) -> Mapping[str, Any]:
    if not (isinstance(attrs, StoredAttributes) and attrs.protos):
        return attrs  # They are written from their values alone.
    plain = StoredAttributes(attrs)
    plain.protos = copy.deepcopy(attrs.protos)
    for proto in plain.protos:
        proto.ClearField("doc_string")
    return plain


def _noise_like(value: Any, random: np.random.Generator) -> Any:
    match value:
        case np.ndarray():
            return _noise(value, random)
        case Tensor():
            return Tensor.of(_noise(value.array(), random), value.dtype)
        case SparseTensorProto():
            values = _noise(numpy_helper.to_array(value.values), random)
            stored, places = map(numpy_helper.from_array, (values, np.arange(values.size)))
            return helper.make_sparse_tensor(stored, places, value.dims)
        case str():
            return "x" * len(value)
        case (Tensor() | SparseTensorProto(), *_):
            return tuple(_noise_like(item, random) for item in value)
        case (str(), *_):
            return tuple(_noise(np.array(value, object), random))
    noise = _noise(np.array(value), random).tolist()
    return tuple(noise) if isinstance(value, tuple) else noise


def _noise(real: Array, random: np.random.Generator) -> Array:
    """Keep no more of some values than their sign and their rough size."""
    if not real.size:
        return real
    if real.dtype.kind in "OU":
        words = [f"s{at}" for at in range(real.size)]
        return np.array(words, object).reshape(real.shape)
    if is_float(real) or real.dtype.kind == "c":
        noise = _float_noise(real.real, random)
    else:
        noise = _integer_noise(real.astype(np.int64).clip(-(2**31), 2**31 - 1), random)
    return np.asarray(noise).astype(real.dtype)


def _float_noise(real: Array, random: np.random.Generator) -> Array:
    limits = ml_dtypes.finfo(real.dtype)  # type: ignore[no-untyped-call]
    largest = min(float(limits.max), float(np.finfo(np.float32).max))
    wide = np.nan_to_num(real.astype(np.float64), posinf=0, neginf=0).clip(-largest, largest)
    size = np.abs(wide).mean()
    scale = 2 ** np.round(np.log2(size)) if size else 0
    if wide.min() < 0 < wide.max():
        noise = random.normal(0, scale, real.shape)
    else:  # A variance or a scale must stay well above 0.
        noise = random.uniform(0.5, 1.5, real.shape) * (-scale if wide.min() < 0 else scale)
    return np.asarray(np.clip(noise, -largest, largest))


def _integer_noise(real: Array, random: np.random.Generator) -> Array:
    """An index stays in its range, a divisor above 0, and the keys of a table distinct."""
    low, high = min(int(real.min()), 1), max(int(real.max()), -1)
    count = high - low + 1
    are_distinct = real.size <= count and np.unique(real).size == real.size
    return np.asarray(low + random.choice(count, real.shape, replace=not are_distinct))
