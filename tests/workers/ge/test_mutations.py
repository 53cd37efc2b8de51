"""Damaged copies of our own files either work or raise a ModelError, and never anything else."""

import copy
import random
import re
import tracemalloc
from collections import Counter
from contextlib import suppress

import pytest

from gearsweep_workers.contract.errors import ModelError
from gearsweep_workers.contract.options import ModelOptions
from gearsweep_workers.convert.inspection import inspect_model
from gearsweep_workers.files.side_files import SideFiles
from gearsweep_workers.ge.entries import put
from support.ge_building import branching, emitted, om, opened, value
from support.graphs import LONG, convert_model
from workers.ge.test_files import CONTAINERS, multi_batch
from workers.ge.test_graph import EVERY_KIND

ROUNDS = 3000 if LONG else 40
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


INTERPRETED = """value index location length offset file_path dtype shape _parent_node_index
    _pred_value_0 _batch_label mbatch_dynamic_type user_designate_shape_order _dynamic_output_dims
    _mbatch_origin_input_dims _all_origin_gears_inputs _ir_inputs_key _ir_inputs_value
    _input_name_key _input_name_value _kernelname origin_shape origin_format format_for_int
    shape_range data_offset weight_size memory_size graph_precision_mode atc_cmdline
    attr_model_out_nodes_name om_compress_version"""
KINDS = [b"Data", b"Const", b"FileConstant", b"NetOutput", b"Cast", b"TransData", b"Case"]
NUMBERS = [-2, -1, 0, 3, 2**62]


def tampered(stored, rng):
    """Change a model in a way that still parses, where the reader takes a meaning from it."""
    graph = rng.choice(stored.graph)
    op = rng.choice(graph.op)
    ports = [*op.input_desc, *op.output_desc]
    match rng.randrange(6):
        case 0:
            op.type = rng.choice(KINDS)
        case 1:
            op.ClearField(rng.choice(["input", "input_desc", "output_desc", "subgraph_name"]))
        case 2 if ports:
            rng.choice(ports).shape.dim[:] = rng.choices(NUMBERS, k=rng.randrange(4))
        case _:
            given = rng.choice([*EVERY_KIND, *NUMBERS, rng.choices(NUMBERS, k=2), ["1,2", "3"]])
            holder = rng.choice([stored, graph, op, op, op, *ports])
            put(holder.attr, rng.choice(INTERPRETED.split()).encode(), value(given))


def test_values_of_the_wrong_kind_give_only_clear_errors(tmp_path):
    originals = [branching(), opened(tmp_path / "gears.om", GEARS).file.blocks[0]]
    rng, errors = random.Random(0), Counter()
    for round_number in range(3 * ROUNDS):
        stored = copy.deepcopy(rng.choice(originals))
        for _ in range(6):
            tampered(stored, rng)
        (path := tmp_path / "m.om").write_bytes(om([(0, stored), (1, bytes(1024))]))
        with suppress(ModelError):
            inspect_model(path, SideFiles(tmp_path))
        (out := tmp_path / str(round_number)).mkdir()
        options = ModelOptions(emit=rng.choice(EMITS))
        row = convert_model(path, out, options).model
        assert row.error_kind != "internal", row.error
        errors[row.error_kind] += 1
    assert errors[None] and errors["bad_input"]
