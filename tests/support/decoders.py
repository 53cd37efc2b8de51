"""Tiny decoders in the forms that exporters write, and a plain way to run one."""

import re

import numpy as np

from support.graphs import parse, run

WORDS, POSITIONS = 40, 32
_CACHES = (
    "float[batch,2,past,8] past_key_values.0.key, float[batch,2,past,8] past_key_values.0.value"
)
_RESULTS = """float[batch,new,40] logits,
    float[batch,2,total,8] present.0.key, float[batch,2,total,8] present.0.value"""
_MASK = "int64[batch,total] attention_mask"
_COUNTING = """
    sizes = Shape(past_key_values.0.key) past = Gather(sizes, two)
    lengths = Shape(input_ids) new = Gather(lengths, one) total = Add(past, new)
    places = Range(past, total, one) slots = Range(zero, total, one)
    column = Unsqueeze(places, last) distances = Sub(column, slots)
    causal = GreaterOrEqual(distances, zero) words = Gather(embedding, input_ids)"""
_PLACING = {
    "learned": "rows = Gather(table, places) x = Add(words, rows)",
    "sliced": """from = Unsqueeze(past, last) to = Unsqueeze(total, last)
        rows = Slice(table, from, to) x = Add(words, rows)""",
    "given": "rows = Gather(table, position_ids) x = Add(words, rows)",
    "sinusoidal": """real = Cast<to = 1>(column) angles = Mul(real, rates) rows = Sin(angles)
        x = Add(words, rows)""",
    "counted": """counts = CumSum(attention_mask, one) from = Unsqueeze(past, last)
        own = Slice(counts, from, far, last) less = Sub(own, one) rows = Gather(table, less)
        x = Add(words, rows)""",
    "from_ids": """ones = GreaterOrEqual(input_ids, zero) units = Cast<to = 7>(ones)
        counts = CumSum<exclusive = 1>(units, one) own = Add(counts, past)
        rows = Gather(table, own) x = Add(words, rows)""",
    "none": "x = Identity(words)",
}
_BIASES = {
    "causal": "bias = Where(causal, nothing, lowest)",
    "window": """near = Less(distances, five) seen = And(causal, near)
        bias = Where(seen, nothing, lowest)""",
    "relative": """bucket = Clip(distances, zero, five) learnt = Gather(rates, bucket)
        bias = Where(causal, learnt, lowest)""",
    "alibi": """sums = CumSum(attention_mask, one) reals = Cast<to = 1>(sums)
        flat = Unsqueeze(reals, middle) sloped = Mul(flat, slopes)
        bias = Where(causal, sloped, lowest)""",
    "unmasked": "bias = Identity(nothing)",
    # Tokens see only their own block of five, which no shift of the slots keeps.
    "blocks": """mine = Div(column, five) theirs = Div(slots, five) near = Equal(mine, theirs)
        seen = And(causal, near) bias = Where(seen, nothing, lowest)""",
}
_APPENDING = """present.0.key = Concat<axis = 2>(past_key_values.0.key, k)
    present.0.value = Concat<axis = 2>(past_key_values.0.value, v)"""
_SCORING = f"""{_APPENDING} keys = Transpose<perm = [0, 1, 3, 2]>(present.0.key)
    scores = MatMul(q, keys) biased = Add(scores, bias)"""
_ATTENDING = {
    "softmax": f"{_SCORING} p = Softmax(biased) mixed = MatMul(p, present.0.value)",
    "folded": f"""{_SCORING} shape = Shape(biased) ends = Shape<start = 2>(biased)
        three = Concat<axis = 0>(last, ends) heads = Reshape(biased, three) flat_p = Softmax(heads)
        p = Reshape(flat_p, shape) mixed = MatMul(p, present.0.value)""",
    "repeated": f"""{_APPENDING} qs = Concat<axis = 1>(q, k)
        k5 = Unsqueeze(present.0.key, second) ks = Expand(k5, twice) k4 = Reshape(ks, four)
        v5 = Unsqueeze(present.0.value, second) vs = Expand(v5, twice) v4 = Reshape(vs, four)
        keys = Transpose<perm = [0, 1, 3, 2]>(k4) scaled = Mul(keys, half)
        scores = MatMul(qs, scaled) biased = Add(scores, bias) p = Softmax(biased)
        all = MatMul(p, v4) left, right = Split<axis = 1, num_outputs = 2>(all)
        mixed = Sub(left, right)""",
    "sigmoid": f"{_SCORING} p = Sigmoid(biased) mixed = MatMul(p, present.0.value)",
    "operator": f"{_APPENDING} mixed = Attention(q, present.0.key, present.0.value, bias)",
    "operator_with_past": """mixed, present.0.key, present.0.value =
        Attention(q, k, v, bias, past_key_values.0.key, past_key_values.0.value)""",
}
_NUMBERS = {"zero": 0, "one": 1, "two": 2, "five": 5, "last": [-1], "middle": [1, 2], "far": [999]}
_NUMBERS |= {"split": [0, 0, 2, 8], "merge": [0, 0, 16]}
_NUMBERS |= {"second": [2], "twice": [1, 1, 2, 1, 1], "four": [0, 4, -1, 8]}


def _heads(name, source, result=None):
    return f"""{name}_flat = MatMul({source}, w{name[0]}) {name}_split = Reshape({name}_flat, split)
        {result or name} = Transpose<perm = [0, 2, 1, 3]>({name}_split)"""


def _head(mixed, logits="logits", tag=""):
    return f"""turned{tag} = Transpose<perm = [0, 2, 1, 3]>({mixed})
        joined{tag} = Reshape(turned{tag}, merge) y{tag} = Add(joined{tag}, x)
        raw{tag} = MatMul(y{tag}, head) {logits} = Add(raw{tag}, offsets)"""


def _weights():
    random = np.random.default_rng(1)
    shapes = {"embedding": (WORDS, 16), "table": (POSITIONS, 16), "head": (16, WORDS)}
    shapes |= {"wq": (16, 16), "wk": (16, 16), "wv": (16, 16), "rates": (16,), "offsets": (WORDS,)}
    floats = {name: 0.4 * random.standard_normal(shape) for name, shape in shapes.items()}
    floats |= {"nothing": 0, "half": 0.5, "lowest": -3e38, "slopes": [[[0.5]], [[0.1]]]}
    weights = {name: np.array(value, np.float32) for name, value in floats.items()}
    return weights | {name: np.array(value, np.int64) for name, value in _NUMBERS.items()}


def _quoted(text):
    """ONNX's syntax wants quotes around a name with dots."""
    return re.sub(r"\b(?:past_key_values|present)\.[\w.]+", r'"\g<0>"', text)


def decoder(placing="learned", bias="causal", attending="softmax", new="new"):
    body = " ".join(
        [_COUNTING, _PLACING[placing], _BIASES[bias], *(_heads(name, "x") for name in "qkv")]
    )
    inputs = [f"int64[batch,{new}] input_ids", _CACHES]
    inputs += [_MASK] * ("attention_mask" in body)
    inputs += ["int64[batch,new] position_ids"] * ("position_ids" in body)
    text = f"""g ({", ".join(inputs)}) => ({_RESULTS})
        {{ {body} {_ATTENDING[attending]} {_head("mixed")} }}"""
    return parse(_quoted(text), 23 if "operator" in attending else 18, **_weights())


def grouped_decoder(rotary=8, **attributes):
    """As onnxruntime-genai writes one, with four heads of 16 on two of keys."""
    settings = "".join(f", {name} = {value}" for name, value in attributes.items())
    text = f"""<ir_version: 10, opset_import: ["": 21, "com.microsoft": 1]>
        g (int64[batch,new] input_ids, {_MASK}, {_CACHES}) => ({_RESULTS}) {{
        x = Gather(embedding, input_ids) packed = MatMul(x, qkv)
        sums = ReduceSum<keepdims = 0>(attention_mask, last) less = Sub(sums, one)
        lengths = Cast<to = 6>(less) sizes = Shape(attention_mask) size = Gather(sizes, one)
        total = Cast<to = 6>(size)
        mixed, present.0.key, present.0.value = com.microsoft.GroupQueryAttention
            <num_heads = 4, kv_num_heads = 2, do_rotary = 1{settings}>
            (packed, "", "", past_key_values.0.key, past_key_values.0.value,
             lengths, total, cos, sin)
        logits = MatMul(mixed, out) }}"""
    angles = np.outer(np.arange(POSITIONS), 0.5 ** np.arange(rotary)).astype(np.float32)
    weights = _weights() | {"cos": np.cos(angles), "sin": np.sin(angles)}
    return parse(_quoted(text.replace(",8]", ",16]")), qkv=(16, 128), out=(64, WORDS), **weights)


def translator(form="merged"):
    """A decoder with an encoder's rows: `merged`, or the `first` or `later` of a pair."""
    rows = ("0.encoder.key", "0.encoder.value")
    taken, given = ([f"{stem}.{name}" for name in rows] for stem in ("past_key_values", "present"))

    def crossing(tag, key, value, logits):
        return f"""crossed{tag} = Transpose<perm = [0, 1, 3, 2]>({key})
            near{tag} = MatMul(mixed, crossed{tag}) hidden{tag} = Where(wanted, near{tag}, lowest)
            shares{tag} = Softmax(hidden{tag}) read{tag} = MatMul(shares{tag}, {value})
            both{tag} = Add(read{tag}, mixed) {_head(f"both{tag}", logits, tag)}"""

    def making(key, value):
        states = "encoder_hidden_states"
        return f"{_heads('k_encoder', states, key)} {_heads('v_encoder', states, value)}"

    inputs = ["int64[batch,new] input_ids", "int64[batch,source] encoder_attention_mask"]
    inputs += ["float[batch,source,16] encoder_hidden_states"] * (form != "later")
    inputs += [_CACHES, *(f"float[batch,2,source,8] {n}" for n in taken)] * (form != "first")
    inputs += ["bool[1] use_cache_branch"] * (form == "merged")
    outputs = [_RESULTS, *(f"float[batch,2,source,8] {n}" for n in given if form != "later")]
    parts = [_COUNTING, _PLACING["learned"], _BIASES["causal"], *(_heads(n, "x") for n in "qkv")]
    body = f"""{" ".join(parts)} {_ATTENDING["softmax"]}
        flags = Cast<to = 9>(encoder_attention_mask) wanted = Unsqueeze(flags, middle)"""
    weights = _weights() | {"empty": np.zeros((0, 2, 1, 8), np.float32)}
    if form == "merged":
        body += f""" logits, {", ".join(given)} = If(use_cache_branch) <
            then_branch = later () => (float[?,?,?] a, float[?,?,?,?] b, float[?,?,?,?] c)
                {{ {crossing("1", *taken, "a")} b = Identity(empty) c = Identity(empty) }},
            else_branch = first () => (float[?,?,?] d, float[?,?,?,?] e, float[?,?,?,?] f)
                {{ {making("e", "f")} {crossing("2", "e", "f", "d")} }} >"""
    elif form == "later":
        body += f" {crossing('', *taken, 'logits')}"
    else:
        body += f" {making(*given)} {crossing('', *given, 'logits')}"
        for name in ("key", "value"):
            weights[f"past_key_values.0.{name}"] = np.zeros((1, 2, 0, 8), np.float32)
    text = f"g ({', '.join(inputs)}) => ({', '.join(outputs)}) {{ {body} }}"
    return parse(_quoted(text), **weights)


def greedy(model, ids, count, **feeds):
    """Decode with no cache, by running the whole text again for each token."""
    text = list(ids)
    for port in model.graph.input:
        if port.name.startswith("past"):
            size = port.type.tensor_type.shape.dim[-1].dim_value
            feeds[port.name] = np.zeros((1, 2, 0, size), np.float32)
    for _ in range(count):
        feeds |= {"input_ids": np.array([text]), "position_ids": np.arange(len(text))[None]}
        feeds |= {"attention_mask": np.ones((1, len(text)), np.int64)}
        outputs = run(model, feeds | {"use_cache_branch": np.array([False])})
        text.append(int(outputs["logits"][0, -1].argmax()))
    return text[len(ids) :]
