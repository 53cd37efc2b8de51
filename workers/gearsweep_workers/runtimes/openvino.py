"""OpenVINO, set up to compute in a model's own precision and to contact nobody."""

import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from gearsweep_workers.ir.dtypes import DType
from gearsweep_workers.ir.tensors import Array, Tensor, is_extended
from gearsweep_workers.runtimes.backend import LoadedArtifact

# Importing the converter sends a usage event. The runtime does without it.
sys.modules.setdefault("openvino.tools.ovc", None)  # type: ignore[arg-type]

import openvino  # noqa: E402

_FILE = "model.xml"
# Left to itself, it picks bfloat16 on some processors, and rounds activations to 8 bits beside
# quantised weights. One thread keeps latencies comparable.
_SETTINGS = {
    "INFERENCE_PRECISION_HINT": "f32",
    "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0,
    "INFERENCE_NUM_THREADS": 1,
    "ENABLE_CPU_PINNING": False,
}
_RAW_TYPES = {
    "bf16": DType.BFLOAT16,
    "f8e4m3": DType.FLOAT8E4M3FN,
    "f8e5m2": DType.FLOAT8E5M2,
    "f8e8m0": DType.FLOAT8E8M0,
    "f4e2m1": DType.FLOAT4E2M1,
    "i4": DType.INT4,
    "u4": DType.UINT4,
}
"""The types that NumPy lacks. OpenVINO shows their bits, packed as ONNX's, in another type."""
_CORE = openvino.Core()


def compile(gear: Path, out: Path) -> None:
    openvino.save_model(_CORE.read_model(gear), out / _FILE, compress_to_fp16=False)


def cpu_nodes(out: Path) -> None:
    """It has no other processor, and so no choice to report."""


def load(out: Path) -> LoadedArtifact:
    compiled = _CORE.compile_model(out / _FILE, "CPU", _SETTINGS)
    request = compiled.create_infer_request()

    def run(feeds: Mapping[str, Array]) -> list[Any]:
        # A port has the name of each tensor that was merged into it, and unread inputs may be gone.
        request.infer([_given(feeds[min(p.names & feeds.keys())], p) for p in compiled.inputs])
        return list(map(_taken, request.output_tensors))

    return LoadedArtifact(run, {})


def _given(array: Array, port: openvino.ConstOutput) -> Array | openvino.Tensor:
    if not is_extended(array):
        return array.astype(str) if array.dtype == object else array
    tensor = openvino.Tensor(port.get_element_type(), list(array.shape))
    tensor.data.reshape(-1).view(np.uint8)[:] = np.frombuffer(Tensor.of(array).raw(), np.uint8)
    return tensor


def _taken(tensor: openvino.Tensor) -> Array:
    kind = tensor.element_type.get_type_name()
    if kind in _RAW_TYPES:
        return Tensor(_RAW_TYPES[kind], tuple(tensor.shape), tensor.data.tobytes()).array()
    return np.array(tensor.str_data if kind == "string" else tensor.data)
