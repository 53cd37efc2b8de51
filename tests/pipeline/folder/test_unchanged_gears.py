"""A gear with the same graph and weights keeps its verdict and its artifacts."""

import json
import sys

import numpy as np
import onnx
import pytest

import gearsweep
from gearsweep.planning import request
from gearsweep_workers.jobs import steps
from gearsweep_workers.verify.stage import VerifyStage
from support.ge_nets import Net
from support.graphs import parse
from support.zoos import contents, files_in, invoke, write

pytestmark = pytest.mark.usefixtures("in_process")

# Each gear has a weight of its own, so one more gear moves the others' in the weights file.
MASKED = """g (float[N,300] x) => (float[N,300] y) <int64 zero = {0}> {
    size = Shape(x)  ones = ConstantOfShape<value = float[1] {0.5}>(size)  mask = CumSum(ones, zero)
    a = MatMul(x, w)  y = Mul(a, mask)
}"""
RUNNER = """import sys, numpy as np
open(sys.argv[1]).close()
x = np.load(sys.argv[2])["x"]
np.savez(sys.argv[3], y=x @ np.load(sys.argv[4]) * 0.5 * np.arange(1, len(x) + 1)[:, None])
"""


class Bench:
    """Sweeps one model, and lists the batches that were verified and compiled since it last did."""

    def __init__(self, folder, monkeypatch):
        self.folder, self.out, self.verified = folder, folder / "out", []
        self.save(parse(MASKED, w=(300, 300)))
        self.script = 'echo "$2" >"$1.plan"'
        check = VerifyStage.check_gear

        def counted(stage, path, gear, row, history):
            self.verified.append(row.inputs[0].shape[0])
            return check(stage, path, gear, row, history)

        monkeypatch.setattr(VerifyStage, "check_gear", counted)

    def save(self, model):
        self.model = model
        onnx.save(model, write(self.folder / "zoo/a.onnx", ""))
        np.save(self.folder / "w.npy", onnx.numpy_helper.to_array(model.graph.initializer[-1]))

    def sweep(self, *batches, out=None, words=(), compiler=(), **options):
        calls = write(self.folder / "logs/calls", "")
        script = f'echo "$2" >>"$0/calls"; {self.script}'
        command = ["sh", "-c", script, str(calls.parent), "{name}", "{input_shape}", *words]
        self.verified.clear()
        options["dynamic_batch_size"] = ",".join(map(str, batches))
        options |= {"compile": {"command": command, **dict(compiler)}}
        self.last = gearsweep.run(self.folder / "zoo", out=out or self.out, **options)
        assert self.last.ok, self.last.models["error"]
        return self.verified[:], [int(x[2:].split(",")[0]) for x in calls.read_text().split()]


@pytest.fixture
def bench(tmp_path, monkeypatch):
    return Bench(tmp_path, monkeypatch)


@pytest.mark.parametrize("batches", [(4, 8, 16, 32), (4, 32, 8, 16), (32, 16, 4)], ids=str)
def test_one_more_gear_costs_one_verdict_and_one_compile(bench, batches, tmp_path):
    assert bench.sweep(4, 8, 16) == ([4, 8, 16], [4, 8, 16])
    assert bench.sweep(*batches) == ([32], [32])
    bench.sweep(*batches, out=tmp_path / "fresh")
    assert files_in(bench.out / "models") == files_in(tmp_path / "fresh/models")
    for table in ("stages", "ops"):
        assert contents(bench.out)[0][table] == contents(tmp_path / "fresh")[0][table]
    rows = (
        gearsweep.load(out).gears.drop_columns("compile_seconds").to_pylist()
        for out in (bench.out, tmp_path / "fresh")
    )
    assert next(rows) == next(rows)


def test_it_holds_in_a_store(bench, bucket):
    bench.out = f"s3://{bucket.name}/out"
    bench.sweep(4, 8)
    assert bench.sweep(2, 4, 8) == ([2], [2])
    plan = bucket.Object("out/models/a.onnx/compiled/gear2/gear_2.plan")
    assert plan.get()["Body"].read() == b"x:8,300\n"
    assert not [each for each in bucket.objects.all() if "staging" in each.key]


def test_the_summary_says_what_was_kept(bench):
    command = ["run", bench.folder / "zoo", "--out", bench.out, "--set", 'compile.command=["true"]']
    assert "Kept" not in invoke(*command, "--dim", "N=4,8").output
    said = invoke(*command, "--dim", "N=4,8,16").output
    assert "Kept 2 verdicts and 2 artifacts of gears that did not change" in said


def test_an_artifact_that_holds_its_gears_name_is_not_given_another(bench):
    bench.script = 'echo "$1.weights" >"$1.plan"'
    bench.sweep(4, 8)
    assert bench.sweep(4, 2, 8) == ([2], [2, 8])


def test_an_upgrade_redoes_a_verdict_only_if_the_verifier_changed(bench, monkeypatch):
    bench.sweep(4, 8)
    monkeypatch.setattr(request, "versions", lambda *_: {"gearsweep": "99"})
    assert bench.sweep(4, 8) == ([], [])
    monkeypatch.setattr(request, "versions", lambda *_: {"gearsweep": "100"})
    monkeypatch.setattr(steps, "verifier_version", lambda options: "another")
    assert bench.sweep(4, 8) == ([4, 8], [])


def test_other_data_or_tolerance_redoes_verdicts_and_no_compile(bench):
    bench.sweep(4)
    assert bench.sweep(4, tolerance=1e-3) == ([4], [])
    for value in (1, 2):
        np.savez(data := bench.folder / "sample.npz", x=np.full((4, 300), value, np.float32))
        assert bench.sweep(4, tolerance=1e-3, data=str(data)) == ([4], [])
    assert bench.sweep(4, tolerance=1e-3, data=str(data), force=True) == ([4], [4])


def test_a_gear_that_was_not_verified_has_no_verdict_to_keep(bench):
    bench.sweep(4, verify=False)
    assert bench.sweep(4) == ([4], [])
    assert bench.last.gears["verification"].to_pylist() == ["passed"]


@pytest.mark.parametrize("weights", ["shared", "embedded"])
def test_one_changed_weight_redoes_everything(bench, weights):
    bench.sweep(4, 8, weights=weights)
    changed = np.load(bench.folder / "w.npy")
    changed[-1, -1] += 1e-3
    bench.save(parse(MASKED, w=changed))
    assert bench.sweep(4, 8, weights=weights) == ([4, 8], [4, 8])


@pytest.mark.parametrize(("words", "compiled"), [((), []), (("{source}",), [4])])
def test_a_change_that_no_gear_shows_redoes_only_what_reads_the_source(bench, words, compiled):
    bench.sweep(4, words=words)
    bench.model.graph.node.append(onnx.helper.make_node("Neg", ["x"], ["unused"]))
    bench.save(bench.model)
    assert bench.sweep(4, words=words) == ([4], compiled)


def test_an_artifact_that_was_tampered_with_is_the_only_one_made_again(bench):
    bench.sweep(4, 8)
    write(bench.out / "models/a.onnx/compiled/gear1/gear_1.plan", "x:9,300\n")
    assert bench.sweep(4, 8) == ([], [8])


def test_a_models_one_artifact_is_kept_only_with_all_its_gears(bench):
    whole = {"compiler": {"per": "model"}}
    bench.sweep(4, **whole)
    assert bench.sweep(4, tolerance=1e-3, **whole) == ([4], [])
    assert bench.sweep(4, 8, tolerance=1e-3, **whole) == ([8], [-1])


def test_a_kept_artifact_keeps_its_own_verdict_too(bench):
    runner = write(bench.folder / "runner.py", RUNNER)
    files = ["{out}/{name}.plan", "{inputs}", "{outputs}", str(bench.folder / "w.npy")]
    compiler = {"run": [sys.executable, str(runner), *files]}
    bench.sweep(4, compiler=compiler)
    [first] = bench.last.backends["latency_seconds"].to_pylist()
    assert bench.sweep(2, 4, compiler=compiler) == ([2], [2])
    assert bench.last.backends["verification"].to_pylist() == ["passed"] * 2
    assert bench.last.backends["latency_seconds"][1].as_py() == first


@pytest.mark.parametrize("key", ["command", "run"])
def test_a_command_that_ruins_what_it_is_given_harms_no_good_file(bench, key):
    bench.sweep(4)
    good = files_in(bench.out / "models/a.onnx")
    ruin = ["sh", "-c", 'for f in "$0"/* ./*; do : >"$f"; done; exit 1', "{folder}"]
    earlier = {
        "command": json.loads(bench.last.models["settings"][0].as_py())["compile"]["command"]
    }
    options = {"dynamic_batch_size": "4", "compile": earlier | {key: ruin}}
    sweep = gearsweep.run(bench.folder / "zoo", out=bench.out, **options)
    assert files_in(bench.out / sweep.models["last_good_path"][0].as_py()) == good
    for name in ("gear_0.onnx", "weights.bin"):
        assert (bench.out / "models/a.onnx" / name).read_bytes() == good[name]


def test_a_ge_gear_is_its_file_with_the_weights_that_it_names(bench):
    (bench.folder / "zoo/a.onnx").unlink()

    def save(weight):
        net = Net()
        product = net("MatMul", net.data("x", [-1, 300]), net.const(weight))
        net.returns(product).save(bench.folder / "zoo")

    save(weight := np.load(bench.folder / "w.npy"))
    options = {"input_shape": "x:-1,300"}
    bench.sweep(4, **options)
    assert list(bench.out.glob("models/net.air/air_weight/*"))
    assert bench.sweep(2, 4, **options) == ([2], [2])
    save(weight + 1)
    assert bench.sweep(2, 4, **options) == ([2, 4], [2, 4])
