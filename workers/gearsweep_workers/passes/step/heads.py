"""Heads that share a cache read it once, and not a copy each.

Exports repeat a cache of [B,G,C,D] to [B,G*R,C,D] for a product with [B,G*R,S,...], which is the
largest move of a step. With the other operand as [B,G,R*S,...], the product needs no copy.
"""

from collections.abc import Mapping
from dataclasses import replace

from gearsweep_workers.ir.graph import Model, Node
from gearsweep_workers.ops.builder import Builder
from gearsweep_workers.ops.operators import RESHAPES


def without_repeated_heads(model: Model) -> Model:
    """Take a static model. The result has dead nodes, and no types for its new values."""
    builder, producers = Builder(model), model.producers()
    for node in model.graph.nodes:
        is_product = node.qualified_op == "MatMul" and model.type(node.inputs[0]).is_static
        if is_product and (found := _repeated(node.inputs[1], model, producers)):
            shared, steps = found
            (batch, groups, *_), left = model.type(shared).dims, model.type(node.inputs[0]).dims
            if left[:-2] == model.type(node.inputs[1]).dims[:2]:
                for step in steps:
                    shared = builder.op(step.op, shared, *step.inputs[1:], **step.attrs)
                rows = builder.reshape(node.inputs[0], [batch, groups, -1, left[-1]])
                builder.add(node.replace((rows, shared), (product := builder.fresh("product"),)))
                shape = builder.constant(model.type(node.outputs[0]).dims)
                node = Node("Reshape", (product, shape), node.outputs)
        builder.add(node)
    graph = replace(model.graph, nodes=builder.nodes)
    return replace(model, graph=graph, constants=model.constants | builder.constants)


def _repeated(
    name: str, model: Model, producers: Mapping[str, Node]
) -> tuple[str, list[Node]] | None:
    """Return the value whose heads this one repeats, and what was done to each head after that."""
    chain: list[Node] = []
    while (node := producers.get(name)) and model.type(node.input(0)).is_static:
        chain.append(node)
        name = node.inputs[0]
        if not _is_by_head(node, model):
            break
    expand = producers.get(name)
    unsqueeze = expand and producers.get(expand.input(0))
    if not (chain and expand and unsqueeze and expand.op == "Expand"):
        return None
    merge, shared = chain.pop(), unsqueeze.input(0)
    if not {merge.op, unsqueeze.op} <= RESHAPES or len(model.type(name).shape or ()) != 5:
        return None
    batch, groups, repeats, *rest = model.type(name).dims
    shapes = [model.type(each).shape for each in (shared, expand.inputs[0], merge.outputs[0])]
    wanted = [(batch, groups, *rest), (batch, groups, 1, *rest), (batch, groups * repeats, *rest)]
    return (shared, chain[::-1]) if shapes == wanted else None


def _is_by_head(node: Node, model: Model) -> bool:
    if node.qualified_op in ("Mul", "Div"):
        return model.type(node.inputs[1]).shape in ((), (1,))
    return node.op == "Cast" or (node.op == "Transpose" and node.attrs.get("perm") == (0, 1, 3, 2))
