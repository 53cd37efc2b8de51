"""ONNX Runtime, set up to run a model exactly as written and to contact nobody."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # Read on import; the API call comes too late.

import onnxruntime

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


class Session:
    def __init__(self, model: Path | bytes, threads: int = 1, folder: Path | None = None) -> None:
        """Load a file, or an encoded model whose external data lies in `folder`."""
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.intra_op_num_threads = threads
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
        self._output_names = [output.name for output in self._session.get_outputs()]

    def output_types(self) -> list[tuple[str, list[int | str | None]]]:
        """Return what ONNX Runtime inferred for each output, as in ("tensor(float)", [2, 3])."""
        return [(output.type, output.shape) for output in self._session.get_outputs()]

    def run(self, feeds: Mapping[str, Any]) -> dict[str, Any]:
        try:
            results = self._session.run(None, dict(feeds))
        except Exception as error:
            raise _failure(error) from None
        return dict(zip(self._output_names, results, strict=True))
