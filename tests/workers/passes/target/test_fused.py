"""ONNX Runtime's fused operators against its own kernels, over random sizes and attributes."""

import numpy as np
import pytest

STANDARD = 'rules = [{forms = ["non-standard"], fate = "refused"}]'
NONE = '""'


def floats(random, *shape):
    return np.asarray(random.standard_normal(shape), np.float32)


@pytest.fixture
def fused(rewritten):
    def check(op, inputs, feeds, outputs="y", attrs=None, **weights):
        given = ", ".join(f"{k} = {v}" for k, v in (attrs or {}).items())
        domain = "" if op.startswith("Simplified") else "com.microsoft."
        call = f"{domain}{op}{given and f'<{given}>'}({', '.join(inputs.split())})"
        body, read = f"{', '.join(outputs.split())} = {call}", outputs.replace(NONE, "")
        return rewritten(body, feeds, target=STANDARD, outputs=read, atol=1e-4, **weights)

    return check


@pytest.mark.parametrize(
    ("op", "inputs", "outputs", "attrs"),
    [
        ("Gelu", "x", "y", {}),
        ("BiasGelu", "x b", "y", {}),
        ("FastGelu", "x b", "y", {}),
        ("QuickGelu", "x", "y", {"alpha": 1.3}),
        ("SimplifiedLayerNormalization", "x b", "y", {"epsilon": 0.1}),
        ("SkipLayerNormalization", "x z b c b", 'y "" "" s', {}),
        ("SkipSimplifiedLayerNormalization", "x z b c", 'y "" "" s', {"epsilon": 0.1}),
        ("FusedMatMul", "x z", "y", {"transA": 1, "alpha": 0.5}),
        ("FusedMatMul", "x z", "y", {"transB": 1}),
    ],
)
def test_layers(fused, random, op, inputs, outputs, attrs):
    dims = random.integers(2, 5, 3).tolist()
    feeds = {"x": floats(random, *dims), "z": floats(random, *dims)}
    fused(op, inputs, feeds, outputs, attrs, b=(dims[-1],), c=(dims[-1],))


def test_fused_activations(fused, random):
    name, numbers = [("Clip", [0.0, 0.5]), ("LeakyRelu", [0.3]), ("HardSigmoid", [0.3, 0.4])][
        random.integers(3)
    ]
    attrs = {"activation": f'"{name}"', "activation_params": numbers, "pads": [1, 0, 1, 0]}
    fused(
        "FusedConv", "x w b", {"x": floats(random, 1, 2, 4, 4)}, "y", attrs, w=(3, 2, 2, 2), b=(3,)
    )
    attrs = {"activation": '"LeakyRelu"', "activation_alpha": 0.3, "transB": 1}
    fused("FusedGemm", "x w b", {"x": floats(random, 2, 4)}, "y", attrs, w=(3, 4), b=(3,))


def test_embedding_norm(fused, random):
    feeds = {name: random.integers(0, 2, (2, 3), np.int32) for name in ("ids", "kinds", "at")}
    feeds["mask"] = np.int32(np.arange(3) < random.integers(1, 4, (2, 1)))
    inputs = "ids kinds words places segments b b" + random.choice(["", " mask", " mask at"])
    weights = {"words": (5, 4), "places": (6, 4), "segments": (2, 4), "b": (4,)}
    fused("EmbedLayerNormalization", inputs, feeds, "y lengths total", **weights)


@pytest.mark.parametrize("bits", [4, 8])
def test_matmul_of_bits(fused, random, bits):
    inner = int(random.integers(10, 50))
    blocks = -(-inner // 16)
    weights = {
        "w": random.integers(0, 256, (3, blocks, 2 * bits), np.uint8),
        "s": np.float32(random.uniform(0.001, 0.01, (3, blocks))),
        "z": random.integers(0, 256, (3, -(-blocks * bits // 8)), np.uint8),
    }
    attrs = {"K": inner, "N": 3, "bits": bits, "block_size": 16}
    inputs = random.choice(["x w s", "x w s z"])
    fused("MatMulNBits", inputs, {"x": floats(random, 2, inner)}, "y", attrs, **weights)


def test_rotary_embedding(fused, random):
    half = int(random.choice([2, 4]))
    attrs = {"interleaved": random.integers(2), "num_heads": 3, "rotary_embedding_dim": 2 * half}
    feeds = {"x": floats(random, *[(2, 5, 24), (2, 3, 5, 8)][random.integers(2)])}
    feeds["at"] = random.integers(0, 4, [(1,), (2, 5)][random.integers(2)])
    fused("RotaryEmbedding", "x at cos sin", feeds, "y", attrs, cos=(9, half), sin=(9, half))


@pytest.mark.parametrize(("batch", "tokens", "past"), [(2, 1, 5), (1, 3, 4), (2, 4, 0)])
def test_group_query_attention(fused, random, batch, tokens, past):
    groups, total = int(random.integers(1, 3)), past + tokens
    attrs = {"num_heads": 4, "kv_num_heads": groups, "do_rotary": random.integers(2)}
    attrs |= {"rotary_interleaved": random.integers(2), "softcap": random.choice([0.0, 2.0])}
    attrs["local_window_size"] = random.choice([-1, 2])
    widths, inputs = {"q": 64, "k": 16 * groups, "v": 16 * groups}, "q k v"
    if random.integers(2):
        widths, inputs = {"q": sum(widths.values())}, f"q {NONE} {NONE}"
    feeds = {name: floats(random, batch, tokens, width) for name, width in widths.items()}
    feeds |= {name: floats(random, batch, groups, past, 16) for name in ("pk", "pv")}
    feeds["last"] = random.integers(tokens - 1 + bool(past), total, batch, np.int32)
    weights = {
        "total": np.int32(total),
        "cos": (9, 8),
        "sin": (9, 8),
        "bias": (1, 4, tokens, total),
    }
    inputs += " pk pv last total " + ("cos sin" if attrs["do_rotary"] else f"{NONE} {NONE}")
    inputs += random.choice(["", f" {NONE} bias"])
    fused("GroupQueryAttention", inputs, feeds, "y keys values", attrs, **weights)


def mask(random, tokens, slots):
    lengths = random.integers(1, slots + 1, 2, np.int32)
    flags = np.int32(np.arange(slots) < lengths[:, None])
    return [lengths, flags, np.repeat(flags[:, None], tokens, 1)][random.integers(3)]


@pytest.mark.parametrize("past", [0, 2])
def test_multi_head_attention(fused, random, past):
    feeds = {name: floats(random, 2, 3, 8) for name in "qkv"} | {"m": mask(random, 3, 3 + past)}
    feeds |= {name: floats(random, 2, 2, past, 4) for name in ("pk", "pv") if past}
    inputs = [
        "q k v",
        *(random.choice([name, NONE]) for name in ("b", "m", "bias")),
        "pk pv" * bool(past),
    ]
    attrs = {"num_heads": 2, "unidirectional": random.integers(2)}
    outputs = "y keys values" if past else "y"
    fused(
        "MultiHeadAttention",
        " ".join(inputs),
        feeds,
        outputs,
        attrs,
        b=(24,),
        bias=(1, 2, 3, 3 + past),
    )


def test_attention(fused, random):
    feeds = {"x": floats(random, 2, 3, 5), "m": mask(random, 3, 3)}
    attrs = {"num_heads": 2, "unidirectional": random.integers(2), "qkv_hidden_sizes": [4, 4, 6]}
    inputs = "x w b" + random.choice(["", " m", f" m {NONE} bias"])
    fused("Attention", inputs, feeds, "y", attrs, w=(5, 14), b=(14,), bias=(2, 2, 3, 3))
