"""The rewrites of each operator, in the order in which they are tried. None names a target."""

from collections.abc import Iterator

from gearsweep_workers.ir.graph import Node
from gearsweep_workers.ops.operators import RUNTIME_DOMAIN
from gearsweep_workers.ops.tables import table
from gearsweep_workers.passes.opset import einsum, grid_sample, layers, signals
from gearsweep_workers.passes.opset.indexing import reshape_without_zeros, trilu
from gearsweep_workers.passes.target import (
    arithmetic,
    control_flow,
    fused,
    indexing,
    masks,
    quantisers,
    ranks,
    recurrent,
    selections,
    windows,
)
from gearsweep_workers.passes.target.forms import FORMS
from gearsweep_workers.passes.target.npu import rank_of
from gearsweep_workers.passes.target.rewriter import Rewrite, Rewriter

_OF_BLOCKED_NODES: dict[str, list[Rewrite]] = table(
    (arithmetic.LOGIC, [arithmetic.logic_as_arithmetic]),
    ("Attention", [layers.attention_as_its_body]),
    ("AveragePool", [windows.average_as_convolution]),
    ("Col2Im", [signals.col2im_as_convolutions]),
    ("CumSum", [arithmetic.running_sum_as_product]),
    ("DFT", [signals.dft_as_product]),
    ("DequantizeLinear", [quantisers.pair_as_clip, quantisers.in_floats]),
    ("Einsum", [einsum.as_products]),
    ("Expand Tile", [indexing.repeats_as_gathers]),
    ("Gather", [arithmetic.logic_as_arithmetic]),
    ("GatherElements GatherND", [indexing.constant_gather]),
    ("GridSample", [grid_sample.as_gathers]),
    ("GroupNormalization", [layers.group_normalization]),
    ("If", [control_flow.both_branches]),
    ("LSTM RNN", [recurrent.unrolled_steps]),
    ("LayerNormalization", [layers.layer_normalization]),
    ("Loop", [control_flow.unrolled_loop]),
    ("MaxPool", [windows.maximum_of_gathers]),
    ("Mean", [arithmetic.mean_as_sum]),
    ("Min", [arithmetic.minimum_as_maximum]),
    ("QuantizeLinear", [quantisers.in_floats]),
    ("Reciprocal", [arithmetic.reciprocal_as_division]),
    ("ReduceMax ReduceMin", [windows.extreme_as_pool]),
    ("Reshape", [reshape_without_zeros]),
    ("STFT", [signals.stft_as_convolution]),
    ("Scan", [control_flow.unrolled_scan]),
    ("ScatterElements", [indexing.constant_scatter]),
    ("ScatterND", [indexing.constant_scatter, selections.masked_update]),
    ("Sigmoid", [arithmetic.sigmoid_as_tanh]),
    ("Slice", [indexing.slice_as_gathers]),
    ("Trilu", [trilu]),
    table(
        (
            "DequantizeLinear",
            [quantisers.pair_as_clip, quantisers.as_standard, quantisers.in_floats],
        ),
        ("QuantizeLinear", [quantisers.as_standard]),
        domain=RUNTIME_DOMAIN,
    ),
    {op: [rewrite] for op, rewrite in fused.REWRITES.items()},
)
_OF_WHAT_LEADS_TO: dict[str, list[Rewrite]] = table(
    ("Cast", [arithmetic.cast_of_logic]),
    ("DequantizeLinear", [quantisers.table_in_floats]),
    ("Div Reciprocal", [arithmetic.quotient_as_sigmoid]),
    ("Mul", [arithmetic.product_as_division, quantisers.scaled_product]),
    ("Softmax", [masks.finite_mask]),
    ("Where", [masks.without_guard, arithmetic.choice_of_constants]),
)
"""These replace earlier nodes too, so they are tried even on a node that the target takes."""


def rewrites_for(to: Rewriter, node: Node) -> Iterator[Rewrite]:
    op = node.qualified_op
    if FORMS["empty"](node, to.so_far):  # No other rewrite need mind a size of 0.
        if to.is_blocked(node):
            yield indexing.without_empty_tensors
        return
    yield from _OF_WHAT_LEADS_TO.get(op, ())
    if not to.is_blocked(node):
        return
    if op in ranks.REWRITES and rank_of(node, to.so_far) > ranks.LOW_RANK:
        yield ranks.REWRITES[op]
    yield from _OF_BLOCKED_NODES.get(op, ())
    # The rewrite of an integer product must still find the quantiser before it.
    if not (node.domain or node.graphs or op == "DynamicQuantizeLinear"):
        yield Rewriter.expanded
