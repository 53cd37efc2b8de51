"""PyTorch's indexing operators, beyond one case each."""

from itertools import pairwise

import numpy as np
import pytest

from support.ge_nets import Converted, Net, ints, normal

TABLE = normal(6, 3)


def bags(indices, ends, mode, padding=-1, factors=None):
    rows = TABLE[indices] * (1 if factors is None else factors[:, None])
    members = [rows[a:b][indices[a:b] != padding] for a, b in pairwise(ends)]
    return np.float32([getattr(np, mode)(each, 0) if len(each) else [0] * 3 for each in members])


@pytest.mark.parametrize("seed", range(12))
def test_embedding_bag_equals_numpy(seed, tmp_path):
    random, mode, has_end = np.random.default_rng(seed), ("sum", "mean", "max")[seed % 3], seed > 5
    indices, ends = random.integers(0, 6, 9), [0, *sorted(random.integers(0, 10, 4)), 9]
    padding, factors = (2 if seed % 2 else -1), normal(9) if mode == "sum" else None
    feeds = {"indices": indices, "offsets": np.array(ends if has_end else ends[:-1])}
    net = Net()
    inputs = [net.data(name, each.shape, dtype="int64") for name, each in feeds.items()]
    inputs += [] if factors is None else [factors]
    attrs = {"mode": mode, "padding_idx": padding, "include_last_offset": has_end}
    net.returns(net("EmbeddingBag", TABLE, *inputs, outputs=4, **attrs)[0])
    (got,) = Converted(net, tmp_path, emit="onnx", verify=False).run(feeds)
    np.testing.assert_allclose(got, bags(indices, ends, mode, padding, factors), atol=1e-6)


def rows_of_indices(batch, output=0):
    net = Net()
    indices = net.data("x", (batch, 4), dtype="int64")
    return net.returns(net("EmbeddingBag", TABLE, indices, outputs=4)[output])


def test_without_offsets_each_row_is_a_bag(tmp_path):
    x = np.array([[0, 5, 5, 1], [2, 3, 4, 0]])
    (got,) = Converted(rows_of_indices(2), tmp_path, emit="onnx").run({"x": x})
    np.testing.assert_allclose(got, TABLE[x].mean(1), atol=1e-6)
    assert "training" in Converted(rows_of_indices(2, 2), tmp_path, emit="onnx").model.error


def test_bags_get_verified_gears_if_the_batch_is_open(tmp_path):
    fixed = Converted(rows_of_indices(1), tmp_path, gears=[{"x": [3, 4]}]).model
    assert fixed.error_kind == "unsupported" and "EmbeddingBag" in fixed.error
    result = Converted(rows_of_indices(-1), tmp_path, gears=[{"x": [3, 4]}])
    assert result.verdicts == ["passed"]
    assert result.gears[0].outputs[0].shape == [3, 3]


def test_bags_with_offsets_get_verified_gears(tmp_path):
    net = Net()
    inputs = (net.data(name, (-1,), dtype="int64") for name in ("indices", "offsets"))
    net.returns(net("EmbeddingBag", TABLE, *inputs, outputs=4)[0])
    result = Converted(net, tmp_path, gears=[{"indices": [8], "offsets": [3]}])
    assert result.verdicts == ["passed"]
    assert result.gears[0].outputs[0].shape == [3, 3]


@pytest.mark.parametrize("shape", [[2, 3, 4], [1, 3, 8], [1, 3, 2]])
def test_strides_of_one_shape_are_not_applied_to_another(shape, tmp_path):
    net = Net()
    x = net.data("x", (1, 3, 4))
    net.returns(net("AsStrided", x, ints(1, 4, 3), ints(12, 1, 4), np.int32(0)))
    result = Converted(net, tmp_path, gears=[{"x": shape}])
    assert result.model.error_kind in ("invalid_gear", "unsupported")


def test_an_empty_tensor_follows_the_batch(tmp_path):
    net = Net()
    blank, x = net("Empty", ints(1, 4), dtype=0), net.data("x", (1, 4))
    places = net.data("places", (1, 4), dtype="int64")
    net.returns(net("ScatterElements", blank, places, x, axis=1, reduction="add"))
    assert Converted(net, tmp_path, gears=[{"x": [3, 4], "places": [3, 4]}]).verdicts == ["passed"]
