#!/usr/bin/env python3
"""Measure what a sweep costs at scale: many small models, their rerun, and one very large model.

    scripts/scale.py [--models 1000 10000] [--gigabytes 6] [--scratch DIR] [flags of gearsweep run]

Each figure is of the whole `gearsweep run --no-verify` process. The large model needs twice its
size in free disk space.
"""

import argparse
import shutil
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import onnx
import psutil

import gearsweep

LAYER_WIDTH = 8192
SMALL_MODEL = """<ir_version: 10, opset_import: ["": 18]>
small (float[batch, 3, 16, 16] image) => (float[batch, 10] scores)
<int64[1] rest = {-1}> {
    features = Conv <pads = [1, 1, 1, 1]> (image, kernel)
    active = Relu(features)
    pooled = MaxPool <kernel_shape = [4, 4], strides = [4, 4]> (active)
    batch = Shape <end = 1> (pooled)
    shape = Concat <axis = 0> (batch, rest)
    flat = Reshape(pooled, shape)
    logits = MatMul(flat, dense)
    scores = Softmax(logits)
}"""


def write_small_models(zoo: Path, count: int) -> None:
    random = np.random.default_rng(0)
    for index in range(count):
        model = onnx.parser.parse_model(SMALL_MODEL)
        for name, shape in (("kernel", (8, 3, 3, 3)), ("dense", (128, 10))):
            weight = random.standard_normal(shape, np.float32)
            model.graph.initializer.append(onnx.numpy_helper.from_array(weight, name))
        path = zoo / str(index // 1000) / f"{index}.onnx"
        path.parent.mkdir(parents=True, exist_ok=True)
        onnx.save(model, path)


def write_large_model(zoo: Path, gigabytes: float) -> None:
    weight = np.random.default_rng(0).standard_normal((LAYER_WIDTH, LAYER_WIDTH), np.float32)
    layers = int(np.ceil(gigabytes * 1e9 / weight.nbytes))
    nodes = "\n".join(f"x{i + 1} = MatMul(x{i}, w{i})" for i in range(layers))
    kind = f"float[batch, {LAYER_WIDTH}]"
    model = onnx.parser.parse_model(
        f'<ir_version: 10, opset_import: ["": 18]> g ({kind} x0) => ({kind} x{layers}) {{{nodes}}}'
    )
    zoo.mkdir()
    with (zoo / "large.data").open("wb") as data:
        for layer in range(layers):
            tensor = model.graph.initializer.add(name=f"w{layer}", dims=weight.shape, raw_data=b"")
            tensor.data_type = onnx.TensorProto.FLOAT
            onnx.external_data_helper.set_external_data(
                tensor, "large.data", data.tell(), weight.nbytes
            )
            tensor.ClearField("raw_data")
            weight += 1
            weight.tofile(data)
    (zoo / "large.onnx").write_bytes(model.SerializeToString())


def measure(title: str, zoo: Path, out: Path, flags: list[str]) -> None:
    command = [sys.executable, "-m", "gearsweep", "run", str(zoo), "--out", str(out), "--no-verify"]
    command += ["--dynamic_batch_size", "1,2,4,8", *flags]
    start, peak, saw_ray = time.perf_counter(), 0, False
    with tempfile.TemporaryFile("w+") as log:
        driver = psutil.Popen(command, stdout=log, stderr=log)
        while driver.poll() is None:
            with suppress(psutil.Error):
                peak = max(peak, driver.memory_info().rss)
                saw_ray = saw_ray or any(p.name() == "raylet" for p in driver.children(True))
            time.sleep(0.02)
        seconds = time.perf_counter() - start
        if driver.returncode:
            log.seek(0)
            sys.exit(log.read()[-2000:])
    models = gearsweep.load(out).models
    worker_peak = max(models["peak_memory_bytes"].to_pylist())
    print(
        f"{title:<28}{seconds:>9.2f}{len(models) / seconds:>10.1f}"
        f"{1000 * seconds / len(models):>10.2f}"
        f"{peak / 1e6:>11.0f}{worker_peak / 1e6:>11.0f}  {'yes' if saw_ray else 'no'}",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__, allow_abbrev=False)
    parser.add_argument("--models", type=int, nargs="*", default=[1000, 10000])
    parser.add_argument("--gigabytes", type=float, default=6)
    parser.add_argument("--scratch", type=Path)
    arguments, flags = parser.parse_known_args()
    print(f"{'':<28}  seconds  models/s  ms/model  driver MB  worker MB  Ray")
    with tempfile.TemporaryDirectory(dir=arguments.scratch) as scratch:
        zoo, out = Path(scratch, "zoo"), Path(scratch, "out")
        for count in arguments.models:
            write_small_models(zoo, count)
            measure(f"{count} small models", zoo, out, flags)
            measure(f"{count} again, unchanged", zoo, out, flags)
            shutil.rmtree(zoo)
            shutil.rmtree(out)
        if arguments.gigabytes:
            write_large_model(zoo, arguments.gigabytes)
            measure(f"one model of {arguments.gigabytes:g} GB", zoo, out, flags)


if __name__ == "__main__":
    main()
