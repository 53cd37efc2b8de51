"""The steps of a back end that touch arrays or load its libraries, and so run in a sandbox."""

import importlib
import math
import re
import time
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np

from gearsweep_workers.contract.errors import Unsupported
from gearsweep_workers.contract.rows import CpuNode, GearRow, Verdict
from gearsweep_workers.contract.settings import Backend, BuiltIn
from gearsweep_workers.convert import records
from gearsweep_workers.jobs.compiler import CompilerFailed, RunFiles
from gearsweep_workers.runtimes.backend import Runtime, TestVector
from gearsweep_workers.runtimes.compare import Outputs, compare, flattened
from gearsweep_workers.runtimes.ports import in_type, write_npz
from gearsweep_workers.runtimes.ties import with_ties_as_in
from gearsweep_workers.runtimes.tolerances import NARROW_LEEWAY

_MOST_TIMED_RUNS, _MOST_TIMED_SECONDS = 10, 0.25
_PLACE_IN_SOURCE = re.compile(r"(?:Exception from|Check '.*' failed at) \S+:\d+:")
_LONGEST_REFUSAL = 600
_CPU_NODES = "cpu_nodes.json"


class Judgement(NamedTuple):
    verdict: Verdict
    reason: str | None
    max_error: float | None
    metrics: dict[str, float]
    latency_seconds: float | None


def obstacle(file: Path) -> str | None:
    """Say why a gear has no test vector, if it has none."""
    return found if isinstance(found := records.load(file), str) else None


def compile_built_in(name: str, gear: Path, out: Path) -> None:
    if gear.suffix != ".onnx":
        raise Unsupported("it reads only ONNX: add --emit onnx")
    with _refusals():
        _runtime(name).compile(gear, out)


def cpu_nodes(backend: Backend, out: Path) -> list[CpuNode] | None:
    """Return what an artifact leaves to the CPU, or None if its compiler has not said."""
    if isinstance(backend, BuiltIn):
        with _refusals():
            return _runtime(backend.name).cpu_nodes(out)
    if not (out / _CPU_NODES).exists():
        return None
    try:
        return msgspec.json.decode((out / _CPU_NODES).read_bytes(), type=list[CpuNode])
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise CompilerFailed(f"{_CPU_NODES} is not a list of names and types: {error}") from None


def run_built_in(name: str, gear: GearRow, out: Path, file: Path) -> Judgement:
    vector: TestVector = records.load(file)
    seconds: list[float] = []
    with _refusals():
        run, metrics = _runtime(name).load(out)
        while len(seconds) < _MOST_TIMED_RUNS and sum(seconds) < _MOST_TIMED_SECONDS:
            start = time.perf_counter()
            outputs = run(vector.feeds)
            seconds.append(time.perf_counter() - start)
    names = (port.name for port in gear.outputs)
    return judge(vector, flattened(dict(zip(names, outputs, strict=False))), metrics, min(seconds))


def write_inputs(files: RunFiles, file: Path) -> None:
    write_npz(files.inputs, flattened(records.load(file).feeds))


def read_results(files: RunFiles, file: Path) -> Judgement:
    vector, metrics = records.load(file), dict[str, float]()
    try:
        with np.lib.npyio.NpzFile(files.outputs) as stored:  # type: ignore[arg-type]
            outputs = {name: np.asarray(stored[name]) for name in vector.outputs if name in stored}
    except (OSError, EOFError, ValueError, zipfile.BadZipFile) as error:
        cause = error.strerror if isinstance(error, OSError) else error
        raise CompilerFailed(f"{{outputs}} is not an .npz file of arrays: {cause}") from None
    if files.metrics.exists():
        try:
            metrics = msgspec.json.decode(files.metrics.read_bytes(), type=dict[str, float])
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            raise CompilerFailed(f"{{metrics}} is not a JSON object of numbers: {error}") from None
    return judge(vector, outputs, metrics, metrics.get("latency_seconds"))


def judge(
    vector: TestVector, outputs: Outputs, metrics: dict[str, float], latency: float | None
) -> Judgement:
    # Hardware has its own widths: take any float for a float, and any type that loses nothing.
    got = {n: in_type(outputs[n], x.dtype) for n, x in vector.outputs.items() if n in outputs}
    error, fault = compare(vector.outputs, got, vector.tolerance, NARROW_LEEWAY)
    remark = None
    if fault and vector.padded:
        for name in vector.padded.keys() & got.keys():
            if (x := vector.outputs[name]).shape == got[name].shape and x.dtype == got[name].dtype:
                got[name] = np.where(vector.padded[name], x, got[name])
        error, fault = compare(vector.outputs, got, vector.tolerance, NARROW_LEEWAY)
        remark = "it differs only at positions that the attention mask hides"
    if fault and vector.rankings:
        want = with_ties_as_in(got, vector.outputs, vector.rankings)
        error, fault = compare(want, got, vector.tolerance, NARROW_LEEWAY)
        remark = "it ranks scores that tie in another order than the source"
    verdict = (
        Verdict.MISMATCH if fault else Verdict.INCONCLUSIVE if vector.doubt else Verdict.PASSED
    )
    max_error = error if math.isfinite(error) else None
    return Judgement(verdict, fault or vector.doubt or remark, max_error, metrics, latency)


def _runtime(name: str) -> Runtime:
    return importlib.import_module(f"gearsweep_workers.runtimes.{name}")


@contextmanager
def _refusals() -> Iterator[None]:
    try:
        yield
    except (MemoryError, OSError):
        raise
    except Exception as error:  # Their errors have no common class, and not all can be pickled.
        words = _PLACE_IN_SOURCE.sub("", str(error)).split()
        raise CompilerFailed(" ".join(words)[:_LONGEST_REFUSAL]) from None
