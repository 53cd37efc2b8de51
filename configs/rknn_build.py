"""Builds a gear with RKNN-Toolkit2, for rknn.toml. It runs in RKNN's own environment.

    rknn_build.py PLATFORM GEAR                   # writes model.rknn and cpu_nodes.json
    rknn_build.py PLATFORM GEAR INPUTS OUTPUTS    # runs it in the simulator

The simulator cannot load a .rknn file, so it gets the same build of the gear again.
"""

import json
import multiprocessing
import os
import re
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx

# A row of the layer table: its number, type, data type and processor, and last of all its name.
LAYER = re.compile(r"\] \d+ +(\w+) +\w+ +(CPU|GPU|NPU) [^:\n]*:?(.*?) *$", re.MULTILINE)
NO_WORK = ("InputOperator", "OutputOperator", "Reshape")


def built(platform, gear, *, verbose):
    from rknn.api import RKNN

    rknn = RKNN(verbose=verbose)
    rknn.config(target_platform=platform)
    if rknn.load_onnx(model=gear) or rknn.build(do_quantization=False):
        sys.exit("error: RKNN cannot build the gear")
    return rknn


def export(platform, gear, log):
    os.dup2(log.fileno(), 1)
    os.dup2(log.fileno(), 2)
    if built(platform, gear, verbose=True).export_rknn("model.rknn"):
        sys.exit("error: RKNN cannot export the gear")


def compile_gear(platform, gear):
    """Its library prints the layer table itself, and may abort, so it gets a process and a file."""
    with tempfile.TemporaryFile("w+", errors="replace") as file:
        child = multiprocessing.get_context("fork").Process(
            target=export, args=(platform, gear, file)
        )
        child.start()
        child.join()
        file.seek(0)
        log = file.read()
    for dump in Path().glob("check*.onnx"):  # With its log come copies of the whole gear.
        dump.unlink()
    if overflow := re.search(r"REGTASK.*", log):  # It exports such a model, and reports success.
        print(f"error: a layer overflows the NPU's registers: {overflow[0]}")
    print(log)
    if overflow or child.exitcode:
        sys.exit(1)
    layers = LAYER.findall(log)
    if not any(place == "NPU" for _, place, _ in layers):
        sys.exit("error: the NPU takes none of its operators")
    left = (layer for layer in layers if layer[1] != "NPU" and layer[0] not in NO_WORK)
    Path("cpu_nodes.json").write_text(json.dumps([{"name": n, "type": op} for op, _, n in left]))


def simulate(platform, gear, inputs, outputs):
    rknn = built(platform, gear, verbose=False)
    if rknn.init_runtime():
        sys.exit("error: RKNN cannot start its simulator")
    feeds = list(np.load(inputs).values())
    # Unless told, it takes every input of rank 4 for NHWC, and transposes it.
    results = rknn.inference(feeds, data_format=["nchw"] * len(feeds))
    ports = onnx.load(gear, load_external_data=False).graph.output
    np.savez(outputs, **{port.name: x for port, x in zip(ports, results, strict=True)})


if __name__ == "__main__":
    (simulate if sys.argv[3:] else compile_gear)(*sys.argv[1:])
