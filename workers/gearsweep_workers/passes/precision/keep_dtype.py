"""ATC's `--keep_dtype` file, without which it would narrow again all that was kept."""

import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from gearsweep_workers.ir.dtypes import DType
from gearsweep_workers.ir.graph import GE_DOMAIN, Graph, Model, Names, Node
from gearsweep_workers.request.precision import BY_TYPE

_WIDE = frozenset((DType.FLOAT, DType.BFLOAT16))
"""The types with more range than float16, into which ATC would turn both."""


def label(node: Node) -> str:
    """Return a node's name, or else its output's, in a form that is one plain line of the file."""
    name = node.name or next(filter(None, node.outputs), node.op)
    return re.sub(rf"[\x00-\x1f]|^\s|\s$|^{BY_TYPE}", "_", name)


def with_labels(model: Model, suffix: str = "") -> Model:
    """Give every node a name of its own that the file can hold. GE's have one."""
    nodes = list(model.graph.walk())
    labels = {node.name for node in nodes if node.name == label(node)}
    if GE_DOMAIN in model.opsets or len(labels) == len(nodes):
        return model
    names, own = Names(()), {}
    for node in sorted(nodes, key=lambda node: node.name != label(node)):
        own[node] = names.fresh(label(node) + ("" if node.name else suffix))

    def named(graph: Graph) -> Graph:
        copies = [n.replace(graphs={k: named(g) for k, g in n.graphs.items()}) for n in graph.nodes]
        for copy, node in zip(copies, graph.nodes, strict=True):
            copy.name = own[node]
        return replace(graph, nodes=copies)

    return replace(model, graph=named(model.graph))


def with_added_nodes_labelled(model: Model) -> Model:
    """Name what layout and merge add, apart from the node that made the same value before them."""
    return with_labels(model, "_added")


def _wide_nodes(model: Model) -> Iterator[str]:
    """Yield the names of the nodes that work in a wide type, and do not just read a parameter."""
    for node in model.graph.walk():
        dtypes = [model.type(name).dtype for name in node.outputs + node.inputs]
        floats = [dtype for dtype in dtypes if dtype in _WIDE or dtype == DType.FLOAT16]
        is_wide = not _WIDE.isdisjoint(floats if node.graphs else floats[:1])
        if is_wide and node.name == label(node) and node.op != "Cast":
            yield node.name


class KeepDtypeFile:
    """One file for all that is written of a model. ATC passes over the names that a gear lacks."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / "keep_dtype.txt"
        self._lines: dict[str, None] = {}

    def add(self, model: Model) -> None:
        self._lines |= {f"{name}\n": None for name in _wide_nodes(model)}
        self._path.write_text("".join(self._lines), encoding="utf-8")
