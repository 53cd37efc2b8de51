"""Time `gearsweep diff` and `gearsweep report` on made-up sweeps of many models.

python scripts/bench_diff.py FOLDER [MODELS]
"""

import random
import resource
import subprocess
import sys
import time
from pathlib import Path

from gearsweep.tables import write_results
from gearsweep_workers.errors import ErrorKind
from gearsweep_workers.rows import (
    Fingerprint,
    GearRow,
    ModelResult,
    ModelRow,
    OpRow,
    Port,
    StageRow,
    Verdict,
)

WORKERS = 16


def made_up(index: int, release: int, clocks: list[float]) -> ModelResult:
    """Return a model of four gears. A later release breaks 1% of them and changes another 1%."""
    rng, name = random.Random(index), f"team_{index % 40}/model_{index}.onnx"
    size = int(rng.lognormvariate(16, 1.5))
    worker = clocks.index(min(clocks))
    model = ModelRow(model=name, content_hash=f"{index:032x}", settings_hash="0", source_bytes=size)
    model.worker, model.started = f"node:{worker}", clocks[worker]
    model.seconds = seconds = size**0.7 * rng.uniform(1e-6, 1e-5)
    clocks[worker] += seconds
    result = ModelResult(model)
    if index % 100 < 2 + release:
        model.fail(ErrorKind.UNSUPPORTED, f"gears: Op{index % 7} 'node_{index}' has no batch rule")
        return result
    changed = release * (index % 100 == 50)
    for gear, batch in enumerate((1, 2, 4, 8)):
        row = GearRow(model=name, gear=gear, verification=Verdict.PASSED, max_error=0.0)
        row.inputs = [Port(port, "int64", [batch, 128]) for port in ("input_ids", "mask")]
        row.outputs = [Port(port, "float32", [batch, 768]) for port in ("pooled", "logits")]
        row.fingerprints = [
            Fingerprint(
                port.name, [rng.random() + changed + release * 1e-7 for _ in range(20)], 1e-4
            )
            for port in row.outputs
        ]
        row.nodes, row.file_bytes = 200 + 50 * changed, size // 100
        row.conversions_before, row.conversions = index % 90, index % 9
        result.gears.append(row)
        result.ops += [
            OpRow(model=name, gear=gear, domain="", type=f"Op{n}", count=n) for n in range(15)
        ]
        result.stages += [
            StageRow(model=name, gear=gear, stage=stage, seconds=seconds * share / 4)
            for stage, share in (("gears", 0.1), ("layout", 0.1), ("write", 0.2), ("verify", 0.6))
        ]
    return result


def timed(title: str, *arguments: object) -> None:
    start, before = time.perf_counter(), resource.getrusage(resource.RUSAGE_CHILDREN)
    done = subprocess.run(["gearsweep", *map(str, arguments)], stdout=subprocess.PIPE, text=True)
    seconds, after = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN)
    cpu = after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime
    print(f"{title}: {seconds:.2f} s, {cpu:.2f} s of CPU. {done.stdout.splitlines()[-1]}")


def main(folder: Path, count: int) -> None:
    old, new = folder / "old", folder / "new"
    for release, sweep in enumerate((old, new)):
        clocks = [time.time()] * WORKERS
        results = (made_up(index, release, clocks) for index in range(count))
        write_results(sweep, results, versions={"onnxruntime": f"1.{release}"})
    timed("diff, unchanged", "diff", old, old)
    timed("diff, after a library upgrade", "diff", old, new)
    timed("report", "report", old)
    timed("report with a baseline", "report", new, "--baseline", old)


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    main(Path(sys.argv[1]), int(sys.argv[2]) if len(sys.argv) > 2 else 10_000)
