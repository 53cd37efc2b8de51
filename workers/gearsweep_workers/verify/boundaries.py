"""Inputs whose real data reaches right up to the padding.

Seeded masks have holes and seeded lengths are short, so both hide the last steps of a sequence.
"""

from collections.abc import Callable, Collection, Mapping
from contextlib import suppress

import numpy as np

from gearsweep_workers.contract.options import InputValues
from gearsweep_workers.ir.tensors import Array
from gearsweep_workers.runtimes.ort import CannotRun
from gearsweep_workers.verify.feeds import Feeds


def within_and_up_to(
    size: int,
    feeds: Feeds,
    inputs: Collection[str],
    padded: Collection[str],
    values: Mapping[str, InputValues],
    run: Callable[[Feeds], object],
) -> list[Feeds]:
    """Return the feeds with no length beyond `size`, and then with masks and lengths that fill it.

    What may be a length may be something else, so a change is kept only if the model runs on it.
    """

    def changed(old: Feeds, name: str, *choices: Array) -> Feeds:
        for choice in choices:
            if np.array_equal(choice, old[name]):
                break
            with suppress(CannotRun):
                run(new := old | {name: np.asarray(choice, old[name].dtype)})
                return new
        return old

    others = (name for name in inputs if name not in padded)
    lengths = [n for n in others if _may_be_a_length(n, feeds[n], values.get(n), size)]
    for name in lengths:
        feeds = changed(feeds, name, np.minimum(feeds[name], size))
    full = feeds
    for name in inputs:
        ones = np.ones_like(feeds[name])
        if name in lengths:
            full = changed(full, name, ones * size, ones * (size - 1))  # It may be the last index.
        elif name not in values and (feeds[name].dtype == bool or "mask" in name.lower()):
            full = changed(full, name, ones)
    return [feeds] if full is feeds else [feeds, full]


def _may_be_a_length(name: str, data: Array, hint: InputValues | None, size: int) -> bool:
    """One integer for each sample may, unless `values` rules that out."""
    is_named = "len" in name.lower()
    if data.dtype.kind not in ("iuf" if is_named else "iu") or data.itemsize == 1:
        return False
    is_allowed = not hint or (hint.range and hint.range[0] <= size <= hint.range[1])
    return bool(is_named or is_allowed) and data.shape[1:] in ((), (1,))
