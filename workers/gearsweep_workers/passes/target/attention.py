"""ONNX Runtime's attention operators, in standard ones of rank 4."""

import itertools
import math
from collections.abc import Sequence

import numpy as np

from gearsweep_workers.ir.dtypes import DType
from gearsweep_workers.ir.graph import Node
from gearsweep_workers.ir.tensors import numpy_type
from gearsweep_workers.passes.opset.translator import Inexpressible, Outcome
from gearsweep_workers.passes.target.rewriter import Rewriter

_DEFAULTS = {"causal": 1, "local_window_size": -1, "smooth_softmax": -1, "qk_norm_epsilon": 1e-6}


def check_followed(to: Rewriter, node: Node, inputs: int, outputs: int, attributes: str) -> None:
    """Refuse a node that uses more of its operator than so many ports and these attributes."""
    others = {name: node.attrs[name] for name in node.attrs.keys() - attributes.split()}
    is_set = any(value not in (_DEFAULTS.get(name, 0), "NONE") for name, value in others.items())
    if is_set or any(node.inputs[inputs:]) or any(map(to.is_read, node.outputs[outputs:])):
        raise Inexpressible("it has an input, an output or an attribute that is not followed")


def _by_head(to: Rewriter, value: str, heads: int) -> str:
    """[batch, tokens, width] becomes [batch, heads, tokens, size]."""
    if len(to.dims(value)) != 3:
        raise Inexpressible("its heads are packed in another way")
    batch, tokens, width = to.dims(value)
    swapped = to.swapped(value, [batch, tokens, heads, width // heads])
    return to.reshaped(swapped, [batch, heads, tokens, width // heads])


def _by_token(to: Rewriter, value: str) -> str:
    batch, heads, tokens, size = to.dims(value)
    return to.reshaped(to.swapped(value, to.dims(value)), [batch, tokens, heads * size])


def _parts(to: Rewriter, value: str, widths: Sequence[int]) -> list[str]:
    ends = itertools.pairwise(itertools.accumulate(widths, initial=0))
    return [to.say("Slice", value, starts=[start], ends=[end], axes=[-1]) for start, end in ends]


def _attended(to: Rewriter, node: Node, query: str, key: str, value: str, *biases: str) -> str:
    """The heads that share their keys are the rows of one product, so no key is repeated."""
    (batch, heads, tokens, size), (_, groups, slots, _) = to.dims(query), to.dims(key)
    query = to.say("Mul", query, to.like(query, node.attrs.get("scale") or size**-0.5))
    rows = [batch, groups, heads // groups * tokens]
    columns = to.say("Transpose", key, perm=[0, 1, 3, 2])
    scores = to.say("MatMul", to.reshaped(query, [*rows, size]), columns)
    scores = to.reshaped(scores, [batch, heads, tokens, slots])
    if softcap := node.attrs.get("softcap"):
        cap = to.like(query, softcap)
        scores = to.say("Mul", to.say("Tanh", to.say("Div", scores, cap)), cap)
    for bias in filter(None, biases):
        scores = to.say("Add", scores, bias)
    mixed = to.say("MatMul", to.reshaped(to.say("Softmax", scores), [*rows, slots]), value)
    return _by_token(to, to.reshaped(mixed, [batch, heads, tokens, to.size(value, 3)]))


def _penalty(to: Rewriter, is_seen: str, like: str, amount: float | None = None) -> str:
    lowest = np.finfo(numpy_type(to.dtype(like))).min
    return to.say("Where", is_seen, to.like(like, 0), to.like(like, amount or lowest))


def _rotated(to: Rewriter, heads: str, positions: str, tables: Sequence[str], pairs: int) -> str:
    """`positions` is [batch or 1, tokens]. With `pairs`, partners are neighbours and not halves."""
    size, half = to.size(heads, 3), to.size(tables[0], 1)
    places = np.arange(2 * half).reshape(2, -1, order="F" if pairs else "C")
    partners, columns, signs = np.arange(size), np.zeros(size), np.zeros(size)
    partners[places], columns[places], signs[places] = places[::-1], np.arange(half), [[-1], [1]]
    view = [to.size(positions, 0), 1, to.size(positions, 1), half]
    cos, sin = (to.reshaped(to.say("Gather", table, positions), view) for table in tables)
    cos, sin = (to.say("Gather", each, to.constant(columns), axis=3) for each in (cos, sin))
    if 2 * half < size:
        cos = to.say("Where", to.constant(signs, DType.BOOL), cos, to.like(cos, 1))
    turned = to.say("Gather", heads, to.constant(partners), axis=3)
    sin = to.say("Mul", sin, to.like(sin, signs))
    return to.say("Add", to.say("Mul", heads, cos), to.say("Mul", turned, sin))


def rotary_embedding(to: Rewriter, node: Node) -> Outcome:
    data, positions, *tables = node.inputs
    check_followed(to, node, 4, 1, "interleaved num_heads rotary_embedding_dim scale")
    half, is_by_head = to.size(tables[0], 1), len(to.dims(data)) == 4
    if (node.attrs.get("rotary_embedding_dim") or 2 * half) != 2 * half:
        return node
    count = node.attrs.get("num_heads") or to.size(data, -1) // (2 * half)
    heads = data if is_by_head else _by_head(to, data, count)
    if len(to.dims(positions)) < 2:  # It is the first token's.
        positions = to.say("Add", positions, to.constant([range(to.size(heads, 2))]))
    result = _rotated(to, heads, positions, tables, node.attrs.get("interleaved", 0))
    return result if is_by_head else _by_token(to, result)


def group_query_attention(to: Rewriter, node: Node) -> Outcome:
    """Each sample's new rows go after those that it has, and the slots after them are zeros."""
    followed = "do_rotary kv_num_heads local_window_size num_heads rotary_interleaved scale softcap"
    check_followed(to, node, 11, 3, followed)
    heads, groups = node.attrs["num_heads"], node.attrs["kv_num_heads"]
    counts, parts = (heads, groups, groups), list(node.inputs[:3])
    if not parts[1]:
        size = to.size(parts[0], 2) // sum(counts)
        parts = _parts(to, parts[0], [count * size for count in counts])
    query, key, value = (_by_head(to, *pair) for pair in zip(parts, counts, strict=True))
    batch, _, tokens, _ = to.dims(query)
    total = int(to.values(node.inputs[6]).item())
    slots = max(total, to.size(node.inputs[3], 2) if node.input(3) else 0)

    last = to.reshaped(node.inputs[5], [batch, 1, 1, 1])
    first = to.like(last, 0) if tokens == total else to.say("Sub", last, to.like(last, tokens - 1))
    places = to.say("Add", first, to.like(last, np.arange(tokens).reshape(1, 1, -1, 1)))
    if node.attrs.get("do_rotary"):
        positions = node.input(9) or to.reshaped(places, to.dims(places)[::2])
        pairs = node.attrs.get("rotary_interleaved", 0)
        query, key = (_rotated(to, x, positions, node.inputs[7:9], pairs) for x in (query, key))

    slot = to.like(last, np.arange(slots))
    is_new = to.say("Transpose", to.say("Equal", places, slot), perm=[0, 1, 3, 2])
    is_old = to.say("Less", to.reshaped(slot, [slots, 1]), first)
    presents = []
    for past, rows in zip((node.input(3), node.input(4)), (key, value), strict=True):
        present = to.say("MatMul", to.cast(is_new, to.dtype(rows)), rows)
        if past and tokens < total:
            past = to.say("Pad", past, pads=[0] * 6 + [slots - to.size(past, 2), 0])
            present = to.say("Where", is_old, past, present)
        presents.append(present)

    is_seen = to.say("LessOrEqual", slot, to.say("Min", places, last))
    if (window := node.attrs.get("local_window_size", -1)) > 0:
        is_near = to.say("Greater", slot, to.say("Sub", places, to.like(last, window)))
        is_seen = to.say("And", is_seen, is_near)
    if node.input(10) and to.size(node.inputs[10], 3) != slots:
        return node
    biases = node.input(10), _penalty(to, is_seen, query)
    return _attended(to, node, query, presents[0], presents[1], *biases), *presents


def _masks(to: Rewriter, node: Node, mask: str, query: str, key: str) -> list[str]:
    """`mask` has each sample's length, or 0 and 1 for each key or for each query and key."""
    (batch, _, tokens, _), slots = to.dims(query), to.size(key, 2)
    amount, penalties = node.attrs.get("mask_filter_value", -10000), []
    if mask and to.dims(mask) == [batch]:
        slot = to.like(mask, np.arange(slots))
        is_seen = to.say("Less", slot, to.reshaped(mask, [batch, 1, 1, 1]))
        penalties.append(_penalty(to, is_seen, query, amount))
    elif mask and to.dims(mask) in ([batch, slots], [batch, tokens, slots]):
        flags = to.reshaped(mask, [batch, 1, math.prod(to.dims(mask)[1:-1]), slots])
        penalties.append(_penalty(to, to.say("Greater", flags, to.like(mask, 0)), query, amount))
    elif mask:
        raise Inexpressible("its mask has another form")
    if node.attrs.get("unidirectional"):
        is_earlier = to.constant(np.tri(tokens, slots, slots - tokens), DType.BOOL)
        penalties.append(_penalty(to, is_earlier, query))
    return penalties


def multi_head_attention(to: Rewriter, node: Node) -> Outcome:
    check_followed(to, node, 8, 3, "mask_filter_value num_heads scale unidirectional")
    parts = [node.input(at) for at in range(3)]
    if not all(part and len(to.dims(part)) == 3 for part in parts):
        return node
    if node.input(3):
        biases = _parts(to, node.inputs[3], [to.size(part, 2) for part in parts])
        parts = [to.say("Add", *pair) for pair in zip(parts, biases, strict=True)]
    query, key, value = (_by_head(to, part, node.attrs["num_heads"]) for part in parts)
    if node.input(6):
        pairs = zip(node.inputs[6:8], (key, value), strict=True)
        key, value = (to.say("Concat", *pair, axis=2) for pair in pairs)
    elif node.attrs.get("unidirectional") and to.size(query, 2) != to.size(key, 2):
        return node
    masks = _masks(to, node, node.input(4), query, key)
    return _attended(to, node, query, key, value, node.input(5), *masks), key, value


def attention(to: Rewriter, node: Node) -> Outcome:
    check_followed(
        to, node, 6, 1, "mask_filter_value num_heads qkv_hidden_sizes scale unidirectional"
    )
    if node.input(4):
        return node
    packed = to.say("MatMul", *node.inputs[:2])
    packed = to.say("Add", packed, node.inputs[2]) if node.input(2) else packed
    parts = _parts(to, packed, node.attrs.get("qkv_hidden_sizes") or [to.size(packed, 2) // 3] * 3)
    query, key, value = (_by_head(to, part, node.attrs["num_heads"]) for part in parts)
    masks = _masks(to, node, node.input(3), query, key)
    return _attended(to, node, query, key, value, node.input(5), *masks)
