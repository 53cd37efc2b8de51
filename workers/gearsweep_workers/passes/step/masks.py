"""Whether a decoder's masks and biases at a full cache serve for every shorter past too."""

from collections.abc import Sequence

import numpy as np

from gearsweep_workers.contract.errors import Unsupported
from gearsweep_workers.ir.tensors import Array
from gearsweep_workers.passes.gear import Step
from gearsweep_workers.passes.step.counting import by_length, one_token_only
from gearsweep_workers.passes.step.views import Views

_MASKED = -6e4
_ROUNDING = 1e-5


def check_masks(views: Views, names: Sequence[str], step: Step) -> None:
    """Refuse these values, each with an element for every slot, unless they go by distance."""
    slots = step.context - step.chunk
    is_causal = any(node.attrs.get("is_causal") for node in views.model.graph.nodes)
    if names:
        with by_length(views, names, step) as at:
            full, *shorter = map(at, (slots, slots - 1, slots // 2))
        for name in {id(full[name]): name for name in names}.values():
            axis = views.slot_axes(name)[-1]
            whole, *parts = (np.moveaxis(run[name], axis, -1) for run in (full, *shorter))
            if not all(_is_end_of(whole, part) for part in parts):
                raise Unsupported(
                    f"{name!r} depends on where a token is in the cache, and not only on how far "
                    "back, which a step gear does not follow: a smaller --context may avoid that"
                )
            last = whole[..., -1]
            axes = (at for at, size in enumerate(last.shape) if size % step.chunk == 0)
            is_causal |= any((last != last.take([0], at)).any() for at in axes)
    if step.chunk > 1 and not is_causal:
        raise one_token_only(step, "it has no causal mask")


def _is_end_of(whole: Array, part: Array) -> bool:
    """A row may be off by a constant, as ALiBi's is, since a Softmax does not see that."""
    end, part = whole[..., whole.shape[-1] - part.shape[-1] :].astype(float), part.astype(float)
    if end.shape != part.shape or ((is_masked := end < _MASKED) != (part < _MASKED)).any():
        return False
    end[is_masked] = part[is_masked] = 0
    shift = np.take_along_axis(end - part, is_masked.argmin(-1, keepdims=True), -1)
    is_shifted = np.abs(end - part - shift) <= _ROUNDING * np.abs(end).max(initial=0)
    return bool((is_shifted | is_masked).all())
