"""Finding the elements of a gear's outputs that belong to positions which its mask hides.

Nobody reads them, and a row that may attend to nothing is whatever the hardware makes of it.
"""

from collections.abc import Callable, Iterator

import numpy as np

from gearsweep_workers.ir.graph import Model
from gearsweep_workers.ir.tensors import Array, is_float
from gearsweep_workers.runtimes.compare import Outputs, errors, widened
from gearsweep_workers.runtimes.tolerances import of_padding
from gearsweep_workers.verify.feeds import Feeds


def padded_positions(model: Model, feeds: Feeds, run: Callable[[Feeds], Outputs]) -> Outputs:
    """Return flags that broadcast to each output. A name is only a hint: an axis counts if other
    tokens in the hidden places change the output there, and nowhere else."""
    found: Outputs = {}
    for mask in filter(lambda name: _is_attention_mask(name, model, feeds), model.graph.inputs):
        hidden = feeds[mask] == 0
        others = {
            name: np.where(flags, np.roll(x, 1, axis=1), x)
            for name, x in feeds.items()
            if name != mask and x.ndim > 1 and (flags := _spread(hidden, x.shape, 1)) is not None
        }
        before, after = run(feeds), run(feeds | others)
        for name, x in before.items():
            if is_float(x) and x.size and after.get(name, x[:0]).shape == x.shape:
                tolerance = of_padding(model, None)
                has_moved = errors(widened(x), widened(after[name]), tolerance) > tolerance
                for flags in _covering(hidden, has_moved):
                    found[name] = flags | found.get(name, False)
    return found


def _is_attention_mask(name: str, model: Model, feeds: Feeds) -> bool:
    if "mask" not in name.lower() or feeds[name].ndim != 2 or {*feeds[name].flat} != {0, 1}:
        return False
    reached = {name}
    for node in model.graph.walk():
        if not reached.isdisjoint(node.reads()):
            if node.op == "Softmax" or node.op.endswith("Attention"):
                return True
            reached.update(filter(None, node.outputs))
    return False


def _covering(hidden: Array, has_moved: Array) -> Iterator[Array]:
    for axis in range(1, has_moved.ndim) if has_moved.any() else ():
        flags = _spread(hidden, has_moved.shape, axis)
        if flags is not None and not flags.all() and not (has_moved & ~flags).any():
            yield flags
            return


def _spread(hidden: Array, shape: tuple[int, ...], axis: int) -> Array | None:
    """Lay [batch, tokens] along an axis. A shorter one has the last tokens, as after a cache."""
    if shape[0] != len(hidden) or not 0 < shape[axis] <= hidden.shape[1]:
        return None
    others = [each for each in range(1, len(shape)) if each != axis]
    return np.expand_dims(hidden[:, -shape[axis] :], others)
