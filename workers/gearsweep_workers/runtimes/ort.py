"""ONNX Runtime, set up to run a model exactly as written and to contact nobody."""

import ctypes
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # Read on import; the API call comes too late.

import numpy as np
import onnxruntime

from gearsweep_workers.ir.dtypes import DType
from gearsweep_workers.ir.tensors import Array, Tensor, is_extended
from gearsweep_workers.runtimes.isolation import Died, call_isolated

_ISOLATED_BYTES = 2 << 30
_EXTENDED_TENSORS = {f"tensor({each.name.lower()})" for each in DType if each >= DType.BFLOAT16}
_FATAL_ONLY = 4
_PREAMBLE = re.compile(
    r"\[ONNXRuntimeError\] : \d+ : \w+ : |Load model from .*? failed:"
    r"|\S+\.(?:cc|h):\d+ (?:[^()]*\([^()]*\)(?: const)? )?"  # A place in its C++ source.
)


class CannotRun(Exception):
    """ONNX Runtime refused a model or its inputs."""

    def __init__(self, cause: object) -> None:
        super().__init__(" ".join(_PREAMBLE.sub("", str(cause)).split())[:400])


def _failure(error: Exception) -> Exception:
    if isinstance(error, MemoryError) or re.search("bad_alloc|Failed to allocate", str(error)):
        return MemoryError("ONNX Runtime could not allocate memory")
    return CannotRun(error)


class Ports:
    """Passes arrays of every type to and from a session, whatever provider that has."""

    def __init__(self, session: onnxruntime.InferenceSession) -> None:
        self._session = session
        inputs = (*self._session.get_inputs(), *self._session.get_overridable_initializers())
        self._input_names = {each.name for each in inputs}
        types = {output.name: output.type for output in self._session.get_outputs()}
        self._output_names = list(types)
        self._raw_outputs = []
        if not _EXTENDED_TENSORS.isdisjoint(types.values()):
            self._raw_outputs = [
                n for n, kind in types.items() if re.match(r"tensor\((?!string)", kind)
            ]

    def run(self, feeds: Mapping[str, Any]) -> dict[str, Any]:
        """Run on those of the feeds that the model takes."""
        feeds = {name: value for name, value in feeds.items() if name in self._input_names}
        results: dict[str, Any] = {}
        try:
            # `run` gives no types that NumPy lacks, and `run_with_ort_values` nothing but numbers.
            if raw := self._raw_outputs:
                values = {name: _to_runtime(x) for name, x in feeds.items()}
                arrays = map(_from_runtime, self._session.run_with_ort_values(raw, values))
                results.update(zip(raw, arrays, strict=True))
            if others := [name for name in self._output_names if name not in results]:
                values = {
                    name: _to_runtime(x) if isinstance(x, np.ndarray) and is_extended(x) else x
                    for name, x in feeds.items()
                }
                results.update(zip(others, self._session.run(others, values), strict=True))
        except Exception as error:
            raise _failure(error) from None
        return {name: results[name] for name in self._output_names}


class Session:
    def __init__(
        self,
        model: Path | bytes,
        threads: int = 1,
        folder: Path | None = None,
        *,
        isolated: bool = False,
    ) -> None:
        """Load a file, or an encoded model whose external data lies in `folder`.

        An isolated session survives inputs that crash ONNX Runtime or ask for gigabytes.
        """
        self._isolated = isolated
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.intra_op_num_threads = 1 if isolated else threads  # A fork copies no threads.
        options.log_severity_level = _FATAL_ONLY
        # This order runs Shape nodes at once, so that they keep no tensor alive.
        options.execution_order = onnxruntime.ExecutionOrder.PRIORITY_BASED
        # Each session runs a few times only: packing weights and planning memory do not pay.
        options.enable_mem_pattern = False
        options.add_session_config_entry("session.disable_prepacking", "1")
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        if folder:
            key = "session.model_external_initializers_file_folder_path"
            options.add_session_config_entry(key, str(folder))
        onnxruntime.set_default_logger_severity(_FATAL_ONLY)
        try:
            self._session = onnxruntime.InferenceSession(
                model, options, ["CPUExecutionProvider"], enable_fallback=False
            )
        except Exception as error:  # ONNX Runtime's errors have no common class.
            raise _failure(error) from None
        self._ports = Ports(self._session)

    def output_types(self) -> list[tuple[str, list[int | str | None]]]:
        """Return what ONNX Runtime inferred for each output, as in ("tensor(float)", [2, 3])."""
        return [(output.type, output.shape) for output in self._session.get_outputs()]

    def run(self, feeds: Mapping[str, Any]) -> dict[str, Any]:
        if not self._isolated:
            return self._ports.run(feeds)
        try:
            return call_isolated(lambda: self._ports.run(feeds), _ISOLATED_BYTES)
        except Died as error:
            raise CannotRun(f"ONNX Runtime {error}") from None
        except MemoryError:
            raise CannotRun(f"it needs more than {_ISOLATED_BYTES >> 30} GiB of memory") from None


def _to_runtime(array: Array) -> onnxruntime.OrtValue:
    """Copy ONNX's own bytes, in which types of under 8 bits are packed as they are not in NumPy."""
    tensor = Tensor.of(array)
    data = tensor.raw()
    value = onnxruntime.OrtValue.ortvalue_from_shape_and_type(tensor.shape, int(tensor.dtype))
    ctypes.memmove(value.data_ptr(), data, value.tensor_size_in_bytes())
    return value


def _from_runtime(value: onnxruntime.OrtValue) -> Array:
    data = ctypes.string_at(value.data_ptr(), value.tensor_size_in_bytes())
    return Tensor(value.element_type(), tuple(value.shape()), data).array()
