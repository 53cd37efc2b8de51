"""Damaged copies of our own files either work or raise a ModelError, and never anything else."""

import os
import random
import re
import tracemalloc

import pytest

from ge.building import branching, emitted, opened
from ge.test_files import CONTAINERS, multi_batch
from gearsweep_workers.errors import ModelError
from gearsweep_workers.inspection import inspect_model
from gearsweep_workers.options import ModelOptions
from gearsweep_workers.side_files import SideFiles

ROUNDS = 3000 if os.environ.get("GEARSWEEP_LONG_TESTS") == "1" else 40
EMITS = ["air", "om", "om-compressed", "ge-text", "ge-onnx"]
GEARS = multi_batch({"_all_origin_gears_inputs": ["x:1,4", "x:3,4"], "_ir_inputs_key": ["x"]})
EXTREMES = [b"-1", b"-2", b"0", b"4000", b"999999999", b"9223372036854775807", b"1e99", b'"x"']


def mutated(content, rng, is_text):
    at = rng.randrange(len(content))
    match rng.randrange(5):
        case 0:
            return content[:at]
        case 1 if is_text:
            lines = content.splitlines(keepends=True)
            lines[rng.randrange(len(lines))] = rng.choice([b"", *lines])
            return b"".join(lines)
        case 2 | 3 if is_text:
            number = rng.choice(list(re.finditer(rb"\d+", content)))
            return content[: number.start()] + rng.choice(EXTREMES) + content[number.end() :]
        case 1:
            return content[:at] + b"\xff" * 8 + content[at + 8 :]
    return content[:at] + bytes([content[at] ^ 1 << rng.randrange(8)]) + content[at + 1 :]


@pytest.mark.filterwarnings("ignore:invalid .*escape sequence")
@pytest.mark.parametrize(
    ("content", "emit"),
    [
        *(
            pytest.param(CONTAINERS[k], "om-compressed", id=k)
            for k in ("dynamic", "flow", "bundle")
        ),
        pytest.param(CONTAINERS["version-1"], "om", id="version-1"),
        pytest.param(GEARS, "om", id="gears"),
        *(pytest.param(branching(300), emit, id=emit) for emit in ("air", "ge-text", "ge-onnx")),
    ],
)
def test_damage_gives_only_clear_errors_in_bounded_memory(content, emit, tmp_path):
    whole = emitted(opened(tmp_path / "whole", content), tmp_path, emit).path
    original, path = whole.read_bytes(), whole.with_stem("damaged")
    rng, refused = random.Random(0), 0
    for round_number in range(ROUNDS):
        path.write_bytes(mutated(original, rng, emit.startswith("ge-")))
        if round_number % 8 == 0:  # Tracing is slow.
            tracemalloc.start()
        try:
            inspect_model(path, SideFiles(tmp_path))
            source = opened(path)
            source.compiled_gears()
            source.writer(tmp_path, ModelOptions(emit=rng.choice(EMITS))).write(source.model, "x")
        except ModelError:
            refused += 1
        finally:
            peak = tracemalloc.get_traced_memory()[1]
            tracemalloc.stop()
        assert peak < 50 << 20
    assert 0 < refused < ROUNDS
