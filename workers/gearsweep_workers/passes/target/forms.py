"""The forms of a node that a target's rule can name."""

from collections.abc import Callable, Iterator

from gearsweep_workers.ir.graph import Model, Node


def values_of(node: Node) -> Iterator[str]:
    return filter(None, (*node.inputs, *node.outputs))


def _is_dynamic(node: Node, model: Model) -> bool:
    return not all(model.type(name).is_static for name in values_of(node))


def _ignores_padding(node: Node, _: Model) -> bool:
    is_padded = any(node.attrs.get("pads", ())) or "SAME" in node.attrs.get("auto_pad", "")
    return is_padded and not node.attrs.get("count_include_pad")


FORMS: dict[str, Callable[[Node, Model], bool]] = {
    "dynamic": _is_dynamic,
    "ignores-padding": _ignores_padding,
}
