#!/usr/bin/env python3
"""Times `gearsweep convert` on a generated, compressed .om, then with ten times the operators.

usage: time_decompression.py [FOLDER]    (needs 2.5 GB there; the default is a temporary folder)

The operators are as heavy as a recent compiler's: about 60 attributes and 2.5 kB each.
"""

import multiprocessing
import os
import struct
import subprocess
import sys
import tempfile
import time
from pathlib import Path

OPERATORS = 5000
WEIGHT_BYTES = 1 << 30


def build(path: Path, operators: int) -> None:
    from gearsweep_workers.dtypes import DType, Type
    from gearsweep_workers.ge import ir_pb2 as ir
    from gearsweep_workers.ge.attributes import read_attrs, write_attrs
    from gearsweep_workers.ge.compression import compress
    from gearsweep_workers.ge.descriptors import Descriptor
    from gearsweep_workers.ge.enums import Format

    layers = operators // 2
    each = WEIGHT_BYTES // layers // 512 * 512
    port = ir.TensorDescriptor()
    Descriptor.of(Type(DType.FLOAT16, (1, each // 32, 4, 4)), Format("NCHW")).write(port)
    write_attrs(port.attr, {f"_port_setting_{n}": n for n in range(4)} | read_attrs(port.attr))
    template = ir.OpDef(type=b"Mul", input_desc=[port, port], output_desc=[port])
    settings = {f"_kernel_setting_{n}": (n, f"text {n} " * 20, (n, n))[n % 3] for n in range(60)}
    write_attrs(template.attr, settings)

    graph = ir.GraphDef(name=b"g", op=[ir.OpDef(name=b"mul0", type=b"Data", output_desc=[port])])
    for layer in range(1, layers + 1):
        weight = graph.op.add(name=b"w%d" % layer, type=b"Const", output_desc=[port])
        value = weight.attr.add(key=b"value").value.t.desc
        value.CopyFrom(port)
        value.data_offset, value.weight_size = 512 + (layer - 1) * each, each
        op = graph.op.add()
        op.CopyFrom(template)
        op.name, op.input[:] = b"mul%d" % layer, [b"mul%d:0" % (layer - 1), b"w%d:0" % layer]
        op.attr.add(key=b"_kernelname").value.s = b"te_mul_%0128d" % layer
        op.attr.add(key=b"compile_info_json").value.s = b'{"tiling": "%02000d"}' % layer
    graph.op.add(name=b"out", type=b"NetOutput", input=[b"mul%d:0" % layers], input_desc=[port])
    model = ir.ModelDef(graph=[graph])
    compress([model])

    definition, weights = model.SerializeToString(), 512 + WEIGHT_BYTES
    table = struct.pack("<I4xI4xQQI4xQQ", 2, 0, 0, len(definition), 1, len(definition), weights)
    length = len(table) + len(definition) + weights
    with path.open("wb") as file:
        file.write(struct.pack("<4sII144xI24xQ64x", b"IMOD", 256, 2 << 28, 1, length))
        file.write(table + definition + bytes(512))
        block = os.urandom(1 << 20)
        for _ in range(WEIGHT_BYTES >> 20):
            file.write(block)


def measure(folder: Path, operators: int) -> None:
    source = folder / "model.om"
    # In a process of its own, or its memory would count towards the peak of the next child.
    builder = multiprocessing.Process(target=build, args=(source, operators))
    builder.start()
    builder.join()
    command = [sys.executable, "-m", "gearsweep", "convert", source, "--out", folder / "out"]
    started = time.perf_counter()
    child = subprocess.Popen([*command, "--emit", "om"], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(child.pid, 0)
    if status:
        sys.exit("the conversion failed")
    print(
        f"{operators} operators, {source.stat().st_size / 1e9:.2f} GB: "
        f"{time.perf_counter() - started:.1f} s, {usage.ru_utime + usage.ru_stime:.1f} s of CPU, "
        f"{usage.ru_maxrss * 1024 / 1e6:.0f} MB at the peak"
    )


if __name__ == "__main__":
    for count in (OPERATORS, 10 * OPERATORS):
        with tempfile.TemporaryDirectory(dir=sys.argv[1] if sys.argv[1:] else None) as scratch:
            measure(Path(scratch), count)
