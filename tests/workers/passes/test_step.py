"""Step gears: their ports, what they follow, what they refuse, and that a wrong one is caught."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest

import gearsweep
from gearsweep_workers.contract.errors import InvalidGear
from gearsweep_workers.contract.options import NO_CACHE, ONE_CACHE_LENGTH, ModelOptions
from gearsweep_workers.passes.gear import Step
from gearsweep_workers.passes.step import rewrite
from gearsweep_workers.request.plan import check_request
from gearsweep_workers.verify.texts import walk
from support.decoders import POSITIONS, WORDS, decoder, greedy, grouped_decoder, translator
from support.graphs import convert, edit_files, parse, run

SHARED = Path(__file__).parents[4] / "shared" / "decoders"
PROMPTS = [[3, 9, 27, 1, 8, 30, 2], [11, 5]]


def stepped(model, tmp_path, **options):
    return convert(model, tmp_path, **{"context": 20, "chunk": "1,4"} | options)


def ports(listed):
    return {port.name: (port.dtype, port.shape) for port in listed}


FORMS = {
    **{name: decoder(name) for name in ("learned", "sliced", "given", "sinusoidal", "counted")},
    "from_ids": decoder("from_ids"),
    **{name: decoder("none", name) for name in ("window", "relative", "alibi")},
    **{name: decoder(attending=name) for name in ("folded", "operator", "operator_with_past")},
    "repeated": decoder(attending="repeated"),
    "grouped": grouped_decoder(),
    "grouped_window": grouped_decoder(local_window_size=5, rotary_interleaved=1, softcap=9.0),
}


@pytest.mark.parametrize("batch", [1, 2])
@pytest.mark.parametrize("name", FORMS)
def test_gears_write_what_their_source_writes(name, batch, tmp_path):
    made = stepped(FORMS[name], tmp_path, dim={"batch": [batch]}).assert_passed()
    assert [gear.dynamic_tensors for gear in made.gears] == [0, 0]
    found = gearsweep.Runner(made.folder).generate(PROMPTS[:batch], 14)
    assert found == [greedy(FORMS[name], prompt, 14) for prompt in PROMPTS[:batch]]


def test_the_ports_are_the_same_for_every_decoder(tmp_path):
    made = stepped(decoder("given", "alibi"), tmp_path, dynamic_batch_size="3", apart=True)
    _, gear = made.assert_passed().gears
    assert ports(gear.inputs) == {
        "input_ids": ("int32", [3, 4]),
        "past_length": ("int32", [3]),
        "new_length": ("int32", [3]),
        "past_key_values.0.key": ("float32", [3, 2, 16, 8]),
        "past_key_values.0.value": ("float32", [3, 2, 16, 8]),
    }
    assert ports(gear.outputs) == {
        "logits": ("float32", [3, WORDS]),
        "present.0.key": ("float32", [3, 2, 4, 8]),
        "present.0.value": ("float32", [3, 2, 4, 8]),
    }
    listed = json.loads((made.folder / "gears.json").read_text())["gears"][1]
    assert (listed["context"], listed["chunk"]) == (20, 4)
    assert listed["caches"][0] == {
        "past": "past_key_values.0.key",
        "present": "present.0.key",
        "axis": 2,
    }


def test_heads_that_share_a_cache_get_no_copies_of_it(tmp_path):
    assert "Expand" not in stepped(FORMS["repeated"], tmp_path).ops()


def test_the_head_works_on_the_last_token_alone(tmp_path):
    graph = onnx.shape_inference.infer_shapes(stepped(decoder(), tmp_path).proto(1)).graph
    (head,) = (node for node in graph.node if "head" in node.input)
    (row,) = (value for value in graph.value_info if value.name == head.input[0])
    assert [dim.dim_value for dim in row.type.tensor_type.shape.dim] == [1, 1, 16]


@pytest.mark.parametrize("name", ["learned", "grouped"])
def test_empty_slots_may_hold_any_finite_values(name, tmp_path):
    made = stepped(FORMS[name], tmp_path)
    feeds = {p.name: np.ones(p.shape, p.dtype) for p in made.gears[1].inputs}
    calm = run(made.path(1), feeds)
    for name in ("past_key_values.0.key", "past_key_values.0.value"):
        feeds[name][:, :, :-1] = 1e30
    assert np.array_equal(run(made.path(1), feeds)["logits"], calm["logits"])


@pytest.mark.parametrize("op", ["DynamicQuantizeLinear", "MatMulNBits"])
def test_padding_has_no_part_in_a_quantised_head(op, tmp_path):
    model, make = decoder(), onnx.helper.make_node
    nodes = [make(op, ["y"], ["small", "scale", "offset"])]
    nodes += [make("DequantizeLinear", ["small", "scale", "offset"], ["rounded"])]
    nodes += [make("MatMul", ["rounded", "head"], ["raw"])]
    if op == "MatMulNBits":
        sizes = {"K": 16, "N": WORDS, "bits": 4, "block_size": 16}
        nodes = [
            make(op, ["y", "bits", "scales"], ["raw"], "head", domain="com.microsoft", **sizes)
        ]
        bits = np.random.default_rng(0).integers(0, 256, (WORDS, 1, 8), np.uint8)
        for name, weight in {"bits": bits, "scales": np.ones(WORDS, np.float32)}.items():
            model.graph.initializer.append(onnx.numpy_helper.from_array(weight, name))
        model.opset_import.add(domain="com.microsoft", version=1)
    *body, _, last = model.graph.node
    nodes = [type(node).FromString(node.SerializeToString()) for node in (*body, *nodes, last)]
    model.graph.ClearField("node")
    model.graph.node.extend(nodes)
    made = stepped(model, tmp_path, chunk="8").assert_passed()
    feeds = {p.name: np.ones(p.shape, p.dtype) for p in made.gears[0].inputs}
    first = run(made.path(), feeds)["logits"]
    feeds["input_ids"][:, 1:] = range(20, 27)
    assert np.array_equal(run(made.path(), feeds)["logits"], first)


def test_an_encoder_decoder_gets_a_gear_for_its_encoders_rows(tmp_path):
    model = translator()
    made = stepped(model, tmp_path, dim={"source": [4, 8], "batch": [2]}).assert_passed()
    assert [gear.chunk for gear in made.gears] == [1, 4, None] * 2
    assert list(ports(made.gears[2].inputs)) == ["encoder_hidden_states"]
    assert list(ports(made.gears[2].outputs)) == [
        "present.0.encoder.key",
        "present.0.encoder.value",
    ]
    assert ports(made.gears[0].inputs)["encoder_attention_mask"] == ("int32", [2, 4])
    assert not any("encoder" in name for name in ports(made.gears[0].outputs))

    states = np.random.default_rng(0).standard_normal((1, 6, 16), np.float32)
    feeds = {"encoder_hidden_states": states, "encoder_attention_mask": np.ones((1, 6), np.int64)}
    found = gearsweep.Runner(made.folder).generate([1, 2], 12, encoder_hidden_states=states)
    assert found == greedy(model, [1, 2], 12, **feeds)


def test_a_pair_of_exports_gives_those_gears_between_them(tmp_path):
    first, later = (
        stepped(translator(form), tmp_path, dim={"source": [6]}).assert_passed()
        for form in ("first", "later")
    )
    assert [gear.chunk for gear in (*first.gears, *later.gears)] == [None, 1, 4]
    states = {"encoder_hidden_states": np.random.default_rng(0).normal(size=(1, 6, 16)).astype("f")}
    rows = gearsweep.Runner(first.folder).run(states)
    rows = {name.replace("present", "past_key_values"): x for name, x in rows.items()}
    wanted = greedy(translator(), [1], 9, **states, encoder_attention_mask=np.ones((1, 6), int))
    assert gearsweep.Runner(later.folder).generate([1], 9, **rows) == wanted


@pytest.mark.parametrize(
    ("model", "options", "kind", "words"),
    [
        (decoder(), {"context": POSITIONS + 1}, "invalid_gear", "past the model's positions"),
        (decoder("sliced"), {"context": POSITIONS + 1}, "invalid_gear", "past the model's pos"),
        (decoder("given"), {"context": POSITIONS + 1}, "invalid_gear", "past the model's pos"),
        (grouped_decoder(), {"context": POSITIONS + 1}, "invalid_gear", "past the model's pos"),
        (decoder(new=1), {"chunk": "4"}, "unsupported", "takes one token only"),
        (decoder(bias="unmasked"), {"chunk": "4"}, "unsupported", "takes one token only"),
        (decoder(attending="sigmoid"), {}, "unsupported", "MatMul 'mixed' reads across the cache"),
        (grouped_decoder(smooth_softmax=1), {}, "unsupported", "has 'smooth_softmax'"),
        (decoder(bias="blocks"), {}, "unsupported", "'bias' depends on where a token is"),
        (translator(), {}, "invalid_gear", "add --dim 'source=SIZE'"),
        (decoder(), {"merge": True}, "invalid_gear", "merge is not for step gears"),
    ],
)
def test_what_cannot_be_followed_is_refused_even_unverified(model, options, kind, words, tmp_path):
    made = stepped(model, tmp_path, verify=False, **options)
    assert (made.row.error_kind, words in made.row.error) == (kind, True), made.row.error
    assert not any(gear.path for gear in made.gears)


@pytest.mark.parametrize("model", [decoder(new=1), decoder(bias="unmasked")])
def test_an_export_of_one_token_fills_all_its_positions(model, tmp_path):
    stepped(model, tmp_path, context=POSITIONS, chunk=None).assert_passed()


@pytest.mark.parametrize(
    "options", [{"chunk": "4"}, {"context": 4, "chunk": "4"}, {"context": 4, "chunk": "0"}]
)
def test_a_chunk_needs_a_larger_context(options):
    with pytest.raises(InvalidGear, match="chunk"):
        check_request(ModelOptions(**options))


@pytest.mark.parametrize("options", [{}, {"precision": "fp16"}])
@pytest.mark.parametrize("context", [20, 4096])
def test_a_gear_that_sees_an_empty_slot_is_caught(context, options, tmp_path, monkeypatch):
    visible = rewrite.StepBuilder._visible_of

    def one_more(self, length):
        self._slots -= 1
        try:
            return visible(self, length)
        finally:
            self._slots += 1

    monkeypatch.setattr(rewrite.StepBuilder, "_visible_of", one_more)
    made = stepped(decoder("sinusoidal"), tmp_path, context=context, **options)
    assert [gear.verification for gear in made.gears] == ["mismatch"] * 2


def test_a_fault_at_the_last_position_alone_is_caught(tmp_path, monkeypatch):
    def spoil(proto):
        for tensor in proto.graph.initializer:
            if list(tensor.dims) == [4096, 16]:
                table = onnx.numpy_helper.to_array(tensor).copy()
                table[-1] += 0.01
                tensor.CopyFrom(onnx.numpy_helper.from_array(table, tensor.name))

    edit_files(monkeypatch, spoil)
    made = stepped(decoder("sinusoidal"), tmp_path, context=4096, weights="embedded")
    assert [gear.verification for gear in made.gears] == ["mismatch"] * 2
    assert "with 4095 earlier tokens and 1 new" in made.gears[0].error


@pytest.mark.parametrize("seed", range(20))
def test_a_walk_goes_from_an_empty_cache_to_a_full_one(seed):
    random = np.random.default_rng(seed)
    context = int(random.integers(2, 5000))
    chunk, most = int(random.integers(1, min(context, 200))), int(random.integers(2, 50))
    spans = walk(Step(context, chunk, 1), most, random, is_partial=True)
    assert (spans[0].past, spans[-1]) == (0, (context - chunk, chunk))
    assert len(spans) <= most
    assert sorted({span.past for span in spans}) == [span.past for span in spans]
    assert chunk == 1 or spans[0].new < chunk


@pytest.mark.parametrize(
    "options", [{"precision": "fp16"}, {"opset": 13}, {"layout": "nhwc"}, {"target": "qnn"}]
)
def test_step_gears_go_through_the_later_stages(options, tmp_path):
    made = stepped(translator(), tmp_path, dim={"source": [6]}, **options).assert_passed()
    assert not any(gear.precision_ranges or gear.tail_path for gear in made.gears)


def test_a_model_with_no_cache_is_passed_over(tmp_path):
    model = parse("g (float[n,4] x) => (float[n,4] y) { y = Relu(x) }")
    made = stepped(model, tmp_path, dim={"n": [2]}).assert_passed()
    assert (made.row.notes, made.output_shapes()) == ([NO_CACHE], {"y": [2, 4]})


@pytest.mark.parametrize(
    ("model", "is_noted"),
    [
        (decoder(), True),
        (decoder("sinusoidal", "alibi"), True),
        (decoder("given", "alibi"), False),
        (decoder("counted"), False),
    ],
)
def test_a_plain_gear_says_if_it_holds_at_one_length(model, is_noted, tmp_path):
    made = convert(model, tmp_path, dim={"batch": [1], "new": [1], "past": [7], "total": [8]})
    notes = [note for note in made.row.notes if note.startswith(ONE_CACHE_LENGTH)]
    assert ["--context" in note for note in notes] == [True] * is_noted


def test_generation_ends_at_its_token_and_keeps_within_the_context(tmp_path):
    runner, wanted = (
        gearsweep.Runner(stepped(decoder(), tmp_path).folder),
        greedy(decoder(), [1], 20),
    )
    assert runner.generate(np.array([1]), 20) == wanted
    assert runner.generate([1], 20, eos_token_id=wanted[2]) == wanted[: wanted.index(wanted[2]) + 1]
    for ids, count, words in [
        ([1], 21, "do not fit"),
        ([], 1, "one or more"),
        (PROMPTS, 1, "2 pro"),
    ]:
        with pytest.raises(gearsweep.UsageError, match=words):
            runner.generate(ids, count)


@pytest.mark.skipif(not SHARED.exists(), reason="needs the exported decoders")
@pytest.mark.parametrize("name", ["bloom", "dynamo23_qwen3", "gemma2", "genai_llama", "t5"])
def test_real_exports_give_pytorchs_tokens(name, tmp_path):
    truth = dict(np.load(SHARED / ".truth" / f"{name}.npz"))
    dims = {"encoder_sequence_length": [5]} if name == "t5" else {}
    made = stepped(SHARED / f"{name}.onnx", tmp_path, context=28, dim=dims)
    assert {gear.verification for gear in made.gears} == {"passed"}
    ids, logits = truth.pop("input_ids"), truth.pop("logits")
    runner = gearsweep.Runner(made.folder)
    found = [runner.generate(ids[: len(ids) - back], 1, **truth)[0] for back in range(9)]
    assert found == logits[::-1][:9].argmax(1).tolist()
