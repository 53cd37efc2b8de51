"""Qualcomm's compiler for the Hexagon NPU. Without a device, its simulator runs the result."""

from collections.abc import Mapping
from pathlib import Path

import onnx
import onnxruntime_qnn

from gearsweep_workers.contract.rows import CpuNode
from gearsweep_workers.ops.operators import QUANTISERS
from gearsweep_workers.runtimes import ort
from gearsweep_workers.runtimes.backend import LoadedArtifact

import onnxruntime  # isort: skip - `ort` must first turn its telemetry off.

_FILE = "model.onnx"
_PROVIDER = onnxruntime_qnn.get_ep_name()
_SNAPDRAGON_X_ELITE = {"soc_model": "60", "htp_arch": "73"}

onnxruntime.register_execution_provider_library(_PROVIDER, onnxruntime_qnn.get_library_path())


def compile(gear: Path, out: Path) -> None:
    _session(gear, {"ep.context_enable": "1", "ep.context_file_path": str(out / _FILE)})
    if not ((out / _FILE).exists() and _placement(out)["npu_graphs"]):
        raise ort.CannotRun("the NPU takes none of its operators")


def load(out: Path) -> LoadedArtifact:
    ports = ort.Ports(_session(out / _FILE, {}))
    return LoadedArtifact(lambda feeds: list(ports.run(feeds).values()), _placement(out))


def cpu_nodes(out: Path) -> list[CpuNode]:
    """A quantiser at a port is how the NPU is given floats, and leaves it no work undone."""
    graph = onnx.load(out / _FILE, load_external_data=False).graph
    ports = {port.name for port in (*graph.input, *graph.output)}
    return [
        CpuNode(node.name or node.output[0], node.op_type)
        for node in graph.node
        if node.op_type != "EPContext"
        if node.op_type not in QUANTISERS or ports.isdisjoint((*node.input, *node.output))
    ]


def _placement(out: Path) -> dict[str, float]:
    """Count the parts that were compiled, and the operators that were left to ONNX Runtime."""
    nodes = onnx.load(out / _FILE, load_external_data=False).graph.node
    compiled = sum(node.op_type == "EPContext" for node in nodes)
    return {"npu_graphs": compiled, "cpu_nodes": len(nodes) - compiled}


def _session(model: Path, entries: Mapping[str, str]) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    devices = [device for device in onnxruntime.get_ep_devices() if device.ep_name == _PROVIDER]
    backend = {"backend_path": onnxruntime_qnn.get_qnn_htp_path()}
    options.add_provider_for_devices(devices, backend | _SNAPDRAGON_X_ELITE)
    for key, value in entries.items():
        options.add_session_config_entry(key, value)
    try:
        return onnxruntime.InferenceSession(model, options, enable_fallback=False)
    except Exception as error:
        raise ort.CannotRun(error) from None
