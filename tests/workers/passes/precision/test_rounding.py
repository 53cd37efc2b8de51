import ml_dtypes
import numpy as np
import pytest

from gearsweep_workers.files.ranges import CHUNK_BYTES, FileRange
from gearsweep_workers.ir.dtypes import DType
from gearsweep_workers.ir.tensors import Tensor
from support.graphs import parse
from support.narrow_cases import run_rounded

TYPES = {"float16": np.float16, "bfloat16": ml_dtypes.bfloat16}


@pytest.mark.parametrize(
    "square",
    [
        "s = Mul(x, x)",
        "p = Mul(x, x) s = Transpose(p)",
        """s = If(c) <then_branch = a() => (float16[1] p) { p = Mul(x, x) },
                      else_branch = b() => (float16[1] q) { q = Neg(x) }>""",
        "p = Mul(x, x) list = SequenceConstruct(p) s = ConcatFromSequence<axis = 0>(list)",
    ],
    ids=["plain", "moved", "branch", "sequence"],
)
def test_the_installed_runtime_sees_an_overflow(square, tmp_path):
    values = "<float16[1] s" + (", float16[1] p>" if square.startswith("p") else ">")
    model = parse(
        f"g (float16[1] x, bool c) => (float16[1] y) {values} {{ {square} y = Div(s, x) }}"
    )
    feeds = {"x": np.float16([300]), "c": np.array(True)}
    assert run_rounded(model, feeds, tmp_path)["y"].tolist() == [np.inf]


@pytest.mark.parametrize("name", TYPES)
def test_every_result_is_rounded_as_numpy_rounds_it(name, tmp_path):
    random = np.random.default_rng(1)
    spread = random.standard_normal((2, 2048)) * 10.0 ** random.uniform(-6, 3, (2, 2048))
    x, w = spread.astype(TYPES[name])
    kind = f"{name}[2048]"
    text = f"g ({kind} x) => ({kind} y, {kind} w) <{kind} a, {kind} b> "
    model = parse(text + "{ a = Mul(x, w) b = Add(a, x) y = Sub(b, x) }", w=w)
    got = run_rounded(model, {"x": x}, tmp_path)
    with np.errstate(all="ignore"):
        want = (x * w + x) - x
    assert got["y"].dtype == want.dtype
    np.testing.assert_array_equal(got["y"].astype(float), want.astype(float))
    np.testing.assert_array_equal(got["w"].astype(float), w.astype(float))


def test_a_weight_is_narrowed_piece_by_piece_and_never_clipped(tmp_path):
    numbers = np.linspace(-7e4, 7e4, CHUNK_BYTES, dtype=np.float32)
    (path := tmp_path / "weight").write_bytes(numbers.tobytes())
    weight = Tensor(DType.FLOAT, numbers.shape, FileRange(path, 0, numbers.nbytes))
    narrow = weight.astype(DType.FLOAT16)

    class Sink(list):
        writelines = list.extend

    narrow.write_to(pieces := Sink())
    assert max(map(len, pieces)) <= CHUNK_BYTES < narrow.nbytes
    with np.errstate(over="ignore"):
        assert b"".join(pieces) == numbers.astype(np.float16).tobytes() == narrow.raw()
    assert narrow.array()[-1] == np.inf
    assert weight.reshaped((2, CHUNK_BYTES // 2)).astype(DType.FLOAT16).data == narrow.data
