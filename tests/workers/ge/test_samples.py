"""Real files, which are not part of the project. Long mode adds the large text dumps."""

import json

import pytest

from gearsweep_workers.contract.errors import Unsupported
from gearsweep_workers.files.formats import HEAD_BYTES, is_model
from gearsweep_workers.ge import summary
from gearsweep_workers.ge.records import all_graphs, model_record, op_record
from gearsweep_workers.ge.writer import write_model
from support.ge_building import SAMPLES, emitted, opened
from support.graphs import LONG

if not SAMPLES.is_dir():
    pytest.skip("the samples are absent", allow_module_level=True)

LISTED = {entry["file"]: entry for entry in json.loads(SAMPLES.with_suffix(".json").read_text())}
MOBILE = [name for name, entry in LISTED.items() if entry.get("mobile")]
READABLE = [
    name
    for name in LISTED
    if name not in MOBILE and (LONG or name.endswith(".om") or "00035" in name or "origin" in name)
]


def content(source):
    """Return all that a model holds, with its weights inline."""
    return write_model(source.model)


@pytest.mark.parametrize("name", MOBILE)
def test_mobile_files_are_refused_by_name(name):
    with pytest.raises(Unsupported, match="mobile"):
        opened(SAMPLES / name)


@pytest.mark.parametrize("name", READABLE)
def test_counts_and_round_trips(name, tmp_path):
    source, listed = opened(SAMPLES / name), LISTED[name]
    assert is_model("unnamed", source.path.read_bytes()[:HEAD_BYTES])
    assert summary.op_counts(source.model) == listed["op_types"]
    assert len(all_graphs(source.model)) == listed["graphs"]
    assert source.is_compressed == listed["compressed"]
    assert content(source) == model_record(source.model).stored
    air, text = emitted(source, tmp_path, "air"), emitted(source, tmp_path, "ge-text")
    if model_record(text.model).missing_graphs:  # A flow model's root, which GE cannot compile.
        assert content(text) == content(air)
    else:
        assert emitted(text, tmp_path / "back", "air").path.read_bytes() == air.path.read_bytes()
    assert edges(air) == edges(source)
    assert descriptors(air) == descriptors(source)
    assert weights(air) == weights(source)


def edges(source):
    nodes = summary.operators(source.model)
    return {n.name: (n.op, tuple(filter(None, n.inputs)), op_record(n).controls) for n in nodes}


def descriptors(source):
    records = {node.name: op_record(node) for node in summary.operators(source.model)}
    return {name: record.inputs + record.outputs for name, record in records.items()}


def weights(source):
    return {name: tensor.raw() for name, tensor in source.model.constants.items() if tensor.data}


def without_order_or_lossy_attributes(block):
    for op in (op for graph in block.graph for op in graph.op):
        kernels = {e.value.s for e in op.attr if e.key.endswith(b"_kernelname")}
        for holder in (op, *op.input_desc, *op.output_desc):
            lossy = (b"_kernelname", b"_op_slice_info", b"_l2fusion_ToOpStruct")
            yield {entry.key: entry.value for entry in holder.attr if not entry.key.endswith(lossy)}
        yield op.name, op.input, kernels


@pytest.mark.parametrize("name", [name for name in READABLE if name.endswith(".om")])
def test_compiled_models_survive_compression(name, tmp_path):
    source = opened(SAMPLES / name)
    plain = emitted(source, tmp_path / "plain", "om")
    assert (plain.path.read_bytes() == source.path.read_bytes()) != source.is_compressed
    compressed = emitted(plain, tmp_path / "compressed", "om-compressed")
    again = emitted(compressed, tmp_path / "again", "om")
    assert (compressed.is_compressed, again.is_compressed) == (True, False)

    def attributes(source):
        blocks = (block for file in source.file.walk() for block in file.blocks)
        return [[*without_order_or_lossy_attributes(block)] for block in blocks]

    def other_partitions(source):
        blocks = (block for file in source.file.walk() for block in file.container.blocks)
        return [
            (kind, data.read()) for block in blocks for kind, data in block if kind not in (0, 7)
        ]

    assert attributes(again) == attributes(source)
    assert other_partitions(again) == other_partitions(compressed) == other_partitions(source)


@pytest.mark.parametrize("name", [name for name in READABLE if name.startswith("hpa_ge_proto")])
def test_our_onnx_dump_agrees_with_ges_own(name, tmp_path):
    twin = opened(next(SAMPLES.glob(f"hpa_ge_onnx_{name.split('_')[3]}_*")))
    ours = emitted(opened(SAMPLES / name), tmp_path, "ge-onnx", dump_level=2)
    assert list(edges(ours).items()) == list(edges(twin).items())

    def items(source):  # The twins are from before GE wrote origin types and ranges.
        return [
            (p.dtype, p.shape, p.format, p.origin_shape, p.origin_format, p.stored.size)
            for ports in descriptors(source).values()
            for p in ports
            if not p.is_absent
        ]

    assert items(ours) == items(twin)
