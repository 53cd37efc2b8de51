"""`Runner`: a model's gears, called as their source would be."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # Read on import; the API call comes too late.

import numpy as np
import numpy.typing as npt
import onnxruntime

from gearsweep.common.errors import UsageError
from gearsweep.serving.catalogue import Catalogue, Fit, ListedGear, Values
from gearsweep.serving.generation import generate
from gearsweep_workers.contract.rows import Port


class Runner:
    """Serves one model's folder, such as `out/models/bert.onnx`, with ONNX Runtime.

    The keywords, such as `providers` and `sess_options`, go to each `InferenceSession`.
    """

    def __init__(self, folder: str | os.PathLike[str], **session_options: Any) -> None:
        self._folder = Path(folder).absolute()
        self._catalogue = Catalogue.read(self._folder)
        if not all(gear.path.endswith(".onnx") for gear in self._catalogue.gears):
            raise UsageError(f"the gears in {folder} are not ONNX: make them with --emit onnx")
        self._session_options = session_options
        self._sessions: dict[str, onnxruntime.InferenceSession] = {}

    def run(self, feeds: Mapping[str, Any]) -> dict[str, Any]:
        """Run the cheapest gear that fits, and its tail, on inputs in the source's layouts.

        They are padded if need be. Return the outputs by name, cropped and in the source's
        layouts. Raise UsageError, with each gear's reason, if none fits.
        """
        return self._run_fit(self._catalogue.fit(feeds), feeds)

    def generate(
        self,
        ids: Any,
        max_new_tokens: int,
        *,
        eos_token_id: int | Sequence[int] | None = None,
        **feeds: Any,
    ) -> list[Any]:
        """Decode greedily with step gears, and return the new tokens, up to any `eos_token_id`.

        `ids` is one prompt, or a batch of prompts of any lengths, for which a list each comes back.
        `feeds` are an encoder's, such as `encoder_hidden_states`.
        """

        def run(gear: ListedGear, inputs: Values) -> Values:
            return self._run_fit(Fit(gear, {}, {}), inputs)

        is_batch = len(ids) and np.ndim(ids[0])
        prompts = [np.asarray(prompt) for prompt in (ids if is_batch else [ids])]
        if not all(x.ndim == 1 and x.size and x.dtype.kind in "iu" for x in prompts):
            raise UsageError("a prompt is a list of one or more token ids")
        ends = [] if eos_token_id is None else np.ravel(eos_token_id).tolist()
        texts = [prompt.tolist() for prompt in prompts]
        found = generate(self._catalogue.gears, run, texts, max_new_tokens, ends, feeds)
        return found if is_batch else found[0]

    def _run_fit(self, fit: Fit, feeds: Mapping[str, Any]) -> Values:
        inputs = {port.name: _to_gear(feeds[port.name], port, fit) for port in fit.gear.inputs}
        outputs = self._run_file(fit.gear.path, inputs)
        if fit.gear.tail_path:
            inputs = {p.name: _to_tail(outputs, feeds, p, fit) for p in fit.gear.tail_inputs}
            outputs |= self._run_file(fit.gear.tail_path, inputs)
            outputs = {port.name: outputs[port.name] for port in fit.gear.final_outputs}
        return {name: _from_gear(value, name, fit) for name, value in outputs.items()}

    def _run_file(self, path: str, inputs: Values) -> Values:
        if not (session := self._sessions.get(path)):
            session = onnxruntime.InferenceSession(self._folder / path, **self._session_options)
            self._sessions[path] = session
        names = [output.name for output in session.get_outputs()]
        return dict(zip(names, session.run(names, inputs), strict=True))


def _to_gear(value: Any, port: Port, fit: Fit) -> Any:
    if port.dtype == "composite":
        return value
    array = _converted(np.asarray(value), port)
    if perm := fit.gear.perms.get(port.name):
        array = array.transpose(perm)
    if pads := fit.pads.get(port.name):
        widths = [
            (pads[n]["front"], pads[n]["end"]) if n in pads else (0, 0) for n in range(array.ndim)
        ]
        array = np.pad(array, widths, constant_values="" if array.dtype == object else 0)
    return array


def _to_tail(outputs: Values, feeds: Mapping[str, Any], port: Port, fit: Fit) -> Any:
    """A tail takes the gear's outputs as they are, and inputs padded, in the source's layouts."""
    if port.name in outputs:
        return outputs[port.name]
    return _in_source_layout(_to_gear(feeds[port.name], port, fit), port.name, fit)


def _converted(array: npt.NDArray[Any], port: Port) -> npt.NDArray[Any]:
    """Round to the port's type, but never wrap, truncate or overflow."""
    try:
        dtype = np.dtype(object if port.dtype == "string" else port.dtype)
        with np.errstate(all="ignore"):
            result = array.astype(dtype, copy=False)
        if result is array or np.can_cast(array.dtype, dtype):
            return result
        is_kept = (
            np.isfinite(result) == np.isfinite(array) if dtype.kind == "f" else result == array
        )
    except (TypeError, ValueError) as error:
        raise UsageError(f"{port.name!r} cannot be made {port.dtype}: {error}") from None
    if not np.all(is_kept):
        raise UsageError(f"{port.name!r} has values that the gear's {port.dtype} cannot hold")
    return result


def _from_gear(value: Any, name: str, fit: Fit) -> Any:
    for axis, margin in fit.crops.get(name, {}).items():
        kept = slice(margin["front"], value.shape[axis] - margin["end"])
        value = value[(*[slice(None)] * axis, kept)]
    return _in_source_layout(value, name, fit)


def _in_source_layout(value: Any, name: str, fit: Fit) -> Any:
    return value.transpose(np.argsort(perm)) if (perm := fit.gear.perms.get(name)) else value
