"""How far a result may be off, as a fraction of its scale, in each kind of comparison.

`chosen` is the user's own tolerance, which takes the place of ours.
"""

from collections.abc import Iterable

from gearsweep_workers.ir.dtypes import DType
from gearsweep_workers.ir.graph import Model, Node
from gearsweep_workers.runtimes.compare import is_quantiser

NARROW_LEEWAY = 16
"""How many times its own scale a channel is judged on: a narrow sum's error follows the largest."""
NEGLIGIBLE_SHARE = 0.1
"""The share of its tolerance within which a reordered sum needs no closer look."""
OTHER_FRAMEWORK = 1e-3
"""The least for golden results, which were computed with other sums."""
_BY_TYPE: dict[int, float] = {
    DType.BFLOAT16: 5e-2,
    DType.FLOAT16: 1e-2,
    DType.FLOAT: 1e-4,
    DType.DOUBLE: 1e-9,
}
_AFTER_A_QUANTISER = 1e-1
_FLOAT16_HARDWARE = 2e-2


def of_types(*dtypes: int, chosen: float | None = None) -> float:
    """Return the tolerance of the narrowest float among these. Other types must be equal."""
    own = max((_BY_TYPE.get(each, 0.0) for each in dtypes), default=0.0)
    return own if chosen is None else chosen


def of_model(model: Model, *narrowed_to: int, chosen: float | None = None) -> float:
    """Return how far another runtime or machine, or a narrower type, may move a model's outputs."""
    if chosen is not None:
        return chosen
    by_node = (_after(node, model) for node in model.graph.walk())
    return max([of_types(*narrowed_to, *_types(model)), *by_node])


def of_outputs(
    model: Model, names: Iterable[str], least: float, chosen: float | None
) -> dict[str, float]:
    """Return the same for each output, by what it is computed from."""
    found = {name: _BY_TYPE.get(each.dtype, 0.0) for name, each in model.types.items()}
    for node in model.graph.nodes:
        inner = (each for graph in node.graphs.values() for each in graph.walk())
        bounds = [_after(each, model) for each in (node, *inner)]
        bounds += [found.get(name, 0.0) for name in node.reads()]
        found |= {name: max(found.get(name, 0.0), *bounds) for name in node.outputs if name}
    by_port = {name: found.get(name, 0.0) for name in model.graph.outputs}
    own = {name: by_port.get(name, by_port.get(name.partition("[")[0], 0.0)) for name in names}
    return {name: max(least, each if chosen is None else chosen) for name, each in own.items()}


def of_padding(model: Model, chosen: float | None) -> float:
    """A quantiser earns nothing here: padding that moves its scale is a leak."""
    return of_types(DType.FLOAT, *_types(model), chosen=chosen)


def of_artifact(model: Model, gears_error: float | None, chosen: float | None) -> float:
    """A narrowed gear starts from an error that was accepted."""
    if chosen is not None:
        return chosen
    return max(_FLOAT16_HARDWARE, of_model(model)) + (gears_error or 0)


def _types(model: Model) -> set[int]:
    return {value.dtype for value in model.types.values()}


def _after(node: Node, model: Model) -> float:
    """A reordered sum can tip a rounding, and the step then grows in the layers that follow."""
    rounds = is_quantiser(node) and node.inputs[0] not in model.constants
    return _AFTER_A_QUANTISER if rounds else 0.0
