"""gearsweep beside the tools that people loop over today, on the same models and gears."""

import multiprocessing
import os
import shutil
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from timing import GEARSWEEP, timed

import gearsweep

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

Shapes = dict[str, list[int]]
Peer = Callable[[Any, Path], None]


def _onnxruntime(model: Any, target: Path) -> None:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    options.add_session_config_entry("session.disable_prepacking", "1")
    options.optimized_model_filepath = str(target)
    onnxruntime.InferenceSession(model.SerializeToString(), options)


def _onnxsim(model: Any, target: Path, checks: int = 0) -> None:
    import onnxsim

    target.write_bytes(onnxsim.simplify(model, check_n=checks)[0].SerializeToString())


def _onnxslim(model: Any, target: Path) -> None:
    import onnxslim

    target.write_bytes(onnxslim.slim(model).SerializeToString())


PEERS: list[tuple[str, str, Peer, bool]] = [
    ("ONNX Runtime", "onnxruntime", _onnxruntime, False),
    ("onnxsim", "onnxsim", _onnxsim, False),
    ("onnxslim", "onnxslim", _onnxslim, False),
    ("onnxsim, checked", "onnxsim", partial(_onnxsim, checks=1), True),
]


def _make_gear(peer: Peer, source: Path, shapes: Shapes, target: Path) -> None:
    import onnx

    model = onnx.load(source)
    for value in (value for value in model.graph.input if value.name in shapes):
        dtype = value.type.tensor_type.elem_type
        dims = [size if size >= 0 else None for size in shapes[value.name]]
        value.type.CopyFrom(onnx.helper.make_tensor_type_proto(dtype, dims))
    del model.graph.value_info[:]  # Sizes noted there may be those of another gear.
    peer(model, target)


def _time_peer(peer: Peer, gears: Sequence[tuple[Path, Shapes]], out: Path) -> tuple[float, int]:
    out.mkdir()
    start = time.perf_counter()
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as pool:
        jobs = [
            pool.submit(_make_gear, peer, *gear, out / f"{n}.onnx") for n, gear in enumerate(gears)
        ]
    return time.perf_counter() - start, sum(not job.exception() for job in jobs)


def _report(tool: str, seconds: float, written: int, ours: float, out: Path) -> None:
    size = sum(path.stat().st_size for path in out.rglob("*") if path.is_file())
    print(
        f"| {tool} | {seconds:.1f} | {seconds / ours:.1f}x | {written} | {size / 1e6:.0f} |",
        flush=True,
    )
    shutil.rmtree(out)


def compare(zoo: Path, flags: Sequence[str], scratch: Path) -> None:
    out = scratch / "out"
    print(
        "| Tool | Seconds | Beside gearsweep | Gears written | MB written |\n" + "| --- " * 5 + "|"
    )
    for verifies in (False, True):
        switch = "--verify" if verifies else "--no-verify"
        ours = timed(*GEARSWEEP, "run", zoo, "--out", out, *flags, switch, accepted=(0, 1)).seconds
        rows = gearsweep.load(out).gears.to_pylist()
        _report(f"gearsweep {switch}", ours, sum(bool(row["path"]) for row in rows), ours, out)
        gears = [
            (zoo / row["model"], {i["name"]: i["shape"] for i in row["inputs"] if i["shape"]})
            for row in rows
            if (zoo / row["model"]).is_file()
        ]
        gears.sort(key=lambda gear: -gear[0].stat().st_size)
        for name, package, peer, checks in PEERS:
            if checks == verifies and find_spec(package):
                _report(name, *_time_peer(peer, gears, out), ours, out)
