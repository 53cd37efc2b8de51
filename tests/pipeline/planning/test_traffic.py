"""Traffic tables, from the file to the gears, the summary and `diff`."""

import itertools
import json
import shlex

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import gearsweep
from support import ge_building as ge
from support.graphs import parse
from support.zoos import batches, invoke, make_zoo, redone, write

pytestmark = pytest.mark.usefixtures("in_process")

TABLE = "batch,count\n1,50\n3,1\n4,20\n9,2\n"
ATTENTION = """g (float[batch, n, 4] x) => (float[batch, n, 4] y) {
    t = Transpose<perm = [0, 2, 1]>(x)  s = MatMul(x, t)  p = Relu(s)  y = MatMul(p, x) }"""


@pytest.fixture
def zoo(tmp_path):
    return make_zoo(tmp_path / "zoo", "a.onnx")


@pytest.fixture
def swept(tmp_path, out):
    def sweep(graph, table, **options):
        model = write(tmp_path / "m.onnx", parse(graph).SerializeToString())
        return gearsweep.convert(model, out, traffic=write(tmp_path / "t.csv", table), **options)

    return sweep


def shapes(sweep):
    return [[port["shape"] for port in ports] for ports in sweep.gears["inputs"].to_pylist()]


@pytest.mark.parametrize(
    "text",
    [
        TABLE,
        "\ufeffsep=;\r\nJune\r\n\r\nCount ;Batch;\r\n50;1,0;\r\n;;\r\n1;3;\r\n20;4;\r\n2;9;",
        "x:0\tcount\n1\t2.5e+01\n9\t2\n 4\t20\n3\t1\n1\t25\n",
        "batch\n" + "1\n" * 50 + "3\n" + "4\n" * 20 + "9\n9\n",
        None,
    ],
)
def test_tables_in_any_form_give_the_same_gears(zoo, tmp_path, out, text):
    table = write(tmp_path / "t.csv", text) if text else tmp_path / "t.parquet"
    if not text:
        pq.write_table(pa.table({"batch": [1.0, 3.0, 4.0, 9.0], "count": [50, 1, 20, 2]}), table)
    sweep = gearsweep.run(zoo, out=out, traffic=table, max_gears=3)
    assert batches(sweep, "a.onnx") == [1, 4, 9]
    [row] = sweep.models.to_pylist()
    wastes = [row[f"waste{kind}"] for kind in ("", "_powers_of_two", "_one_fewer", "_one_more")]
    assert wastes == pytest.approx([1 / 151, 15 / 151, 106 / 151, 0])
    assert [(each["input"], each["safe"]) for each in row["padding"]] == [("x", True)]


@pytest.mark.parametrize(
    ("text", "flags", "message"),
    [
        ("batch\n1\n2.5\n", "", "row 3 has '2.5' under 'batch'"),
        ("batch,id\n-1,7\n", "", "row 2 has '-1' under 'batch'"),
        ("batch,count\n0,1\n", "", "a whole number from 1"),
        ("batch,count\n1,1.000\n", "", "row 2 has '1.000' under 'count'"),
        ("batch,count\n1,5\nTotal,5\n", "", "row 3 has 'Total'"),
        ("batch,count\n1,\n", "", "row 2 has '' under 'count'"),
        ("batch,count\n1,0\n", "", "a row whose count is not 0"),
        ("batch,count\n1,1\n2,1,024\n", "", "under no column"),
        ("batch,batch\n1,2\n", "", "two columns"),
        ("batch,counts\n1,2\n", "", "did you mean 'count'"),
        ("size\n1\n", "", "name a column 'batch'"),
        ("batch\n", "", "rows of as many sizes"),
        ("1\n2\n", "", "a row that names the dims"),
        (TABLE, "--max-gears 0", "max_gears"),
        (TABLE, "--max-gears 2000", "the limit is 1024"),
        (TABLE, "--multiple-of width=8", "multiple_of names 'width'"),
        (TABLE, "--multiple-of 8", "not like width=32"),
        (TABLE, "--dynamic_batch_size 1,2", "two ways to ask for gears"),
    ],
)
def test_a_bad_table_changes_nothing(zoo, tmp_path, out, text, flags, message):
    table = write(tmp_path / "t.csv", text)
    result = invoke("run", zoo, "--out", out, "--traffic", table, *flags.split())
    assert result.exit_code == 2 and message in result.output
    assert not out.exists()


@pytest.mark.parametrize("flag", ["--max-gears=4", "--multiple-of=batch=8"])
def test_a_limit_without_traffic_is_refused(zoo, out, flag):
    result = invoke("run", zoo, "--out", out, "--dim", "batch=1", flag)
    assert result.exit_code == 2 and "add --traffic" in result.output
    assert not out.exists()


def test_a_limit_reaches_only_the_models_that_have_traffic(tmp_path, out):
    zoo, table = make_zoo(tmp_path / "two", "a.onnx", "b.onnx"), write(tmp_path / "t.csv", TABLE)
    sweep = gearsweep.run(zoo, out=out, max_gears=1, models=[{"match": "a*", "traffic": table}])
    assert ["max_gears" in text for text in sweep.models["settings"].to_pylist()] == [True, False]


def test_a_flag_that_replaces_the_configs_traffic_replaces_its_limits(zoo, tmp_path, out):
    config = write(tmp_path / "sweep.toml", 'traffic = "t.csv"\nmax_gears = 1')
    write(tmp_path / "t.csv", TABLE)
    assert gearsweep.run(zoo, out=out, config=config, dynamic_batch_size="1,2").ok


def test_columns_of_the_users_own_are_passed_over(swept):
    with pytest.warns(UserWarning, match="no input has a dim named 'id' or 'day'"):
        sweep = swept(ATTENTION, "id,day,n\n1,Mon,5\n2,Tue,7\n")
    assert shapes(sweep) == [[[1, 5, 4]], [[1, 7, 4]]]


def test_resume_follows_the_content_and_not_the_path(zoo, tmp_path, out, monkeypatch):
    monkeypatch.chdir(tmp_path)
    first = gearsweep.run(zoo, out=out, traffic=write(tmp_path / "t.csv", TABLE).name)
    assert len(first.models["settings"][0].as_py()) < 40
    moved = gearsweep.run(zoo, out=out, traffic=write(tmp_path / "u.csv", TABLE))
    assert not redone(first, moved) and moved.settings == {"traffic": str(tmp_path / "u.csv")}
    changed = gearsweep.run(zoo, out=out, traffic=write(tmp_path / "u.csv", TABLE + "16,1\n"))
    assert batches(changed, "a.onnx")[-1] == 16


def test_a_manifest_names_a_table_beside_it(zoo, out):
    write(zoo / "t.csv", TABLE)
    manifest = write(zoo / "list.csv", "path,traffic,max_gears\na.onnx,t.csv,1\n")
    sweep = gearsweep.run(manifest, out=out, dynamic_batch_size="2")
    assert batches(sweep, "a.onnx") == [9]
    assert sweep.models["padding"][0][0]["safe"].as_py()  # Though no dim varies between gears.


def test_cost_is_the_models_own_flops(swept):
    counts = {10: 30, 50: 9, 70: 4, 100: 1, 23: 17}
    sweep = swept(ATTENTION, "n,count\n" + "".join(f"{n},{c}\n" for n, c in counts.items()))
    gears = [shape[1] for [shape] in shapes(sweep)]
    assert sweep.gears["flops"].to_pylist() == [17 * n * n for n in gears]

    def spent(gears):
        return sum(c * min(g for g in (*gears, 100) if g >= n) ** 2 for n, c in counts.items())

    assert spent(gears) == min(map(spent, itertools.combinations(counts, 3)))
    assert sweep.models["waste"][0].as_py() == pytest.approx(spent(gears) / spent(counts) - 1)


def test_a_sum_of_columns_holds_in_every_gear(swept):
    graph = """g (float[new] x, float[past] cache, float[total] mask) => (float[total] y) {
        all = Concat<axis = 0>(cache, x)  y = Mul(all, mask) }"""
    sweep = swept(graph, "total,past,new\n10,9,1\n5,0,5\n6,4,2\n", max_gears=1)
    assert sweep.ok and shapes(sweep) == [[[5], [9], [14]]]


def test_input_shape_and_dim_give_the_other_dims(swept):
    graph = "g (float[n, ?, ?] x) => (float[n, ?, ?] y) { y = Relu(x) }"
    sweep = swept(graph, "x:2\n5\n", input_shape="x:-1,3,-1", dim={"n": [1, 2]})
    assert shapes(sweep) == [[[1, 3, 5]], [[2, 3, 5]]]


def test_sizes_that_a_model_refuses_can_be_held_to_multiples(swept, tmp_path, monkeypatch):
    graph = "g (float[n] x) => (float[?, 3] y) <int64[2] s = {-1, 3}> { y = Reshape(x, s) }"
    [row] = swept(graph, "n\n4\n10\n").models.to_pylist()
    assert row["error_kind"] == "invalid_gear" and "--multiple-of" in row["error"]
    monkeypatch.chdir(tmp_path)
    assert f"--traffic {tmp_path}/t.csv" in row["reproduce"]
    again = invoke(*shlex.split(row["reproduce"])[1:], "--multiple-of", "n=3")
    assert again.exit_code == 0 and shapes(gearsweep.load("gearsweep-repro")) == [[[6]], [[12]]]


def test_a_dim_that_turns_unsafe_is_in_the_summary_and_is_a_regression(tmp_path):
    said = []
    for op in ("Relu", "Softmax"):
        model = write(tmp_path / "m.onnx", parse(ATTENTION.replace("Relu", op)).SerializeToString())
        flags = "--dim", "batch=1", "--dim", "n=4,8", "--check-padding"
        said.append(invoke("convert", model, "--out", tmp_path / op, *flags).stdout)
    assert "Padding" not in said[0]
    assert "Padding: m.onnx: n: unsafe" in said[1] and "Softmax 'p' lets the padding in" in said[1]
    rules = json.loads((tmp_path / "Softmax/models/m.onnx/gears.json").read_text())["padding"]
    assert [(rule["dim"], rule["safe"]) for rule in rules] == [("n", False)]

    def kinds(old, new):
        changes = gearsweep.diff(tmp_path / old, tmp_path / new).to_pylist()
        return {change["kind"] for change in changes if change["regression"]}

    assert kinds("Relu", "Softmax") - kinds("Softmax", "Relu") == {"padding_unsafe"}


def test_a_pinned_input_needs_no_column(swept):
    graph = "g (float[n] x, float[k] gain) => (float[n] y) { y = Mul(x, gain) }"
    sweep = swept(graph, "n\n3\n8\n", pin={"gain": [2.0]})
    assert shapes(sweep) == [[[3]], [[8]]] and sweep.ok
    assert sweep.models["padding"][0][0]["safe"].as_py() is True


def test_a_ge_graph_gets_gears_from_traffic(tmp_path, out):
    shape = (-1, 4)
    softmax = ge.op("s", "SoftmaxV2", ["x:0"], {"axes": [0]}, [ge.port(shape)], [ge.port(shape)])
    root = ge.graph("g", ge.data("x", shape=shape), softmax, ge.sink("s:0", shape=shape))
    model = write(tmp_path / "m.air", ge.model(root).SerializeToString())
    sweep = gearsweep.convert(model, out, traffic=write(tmp_path / "t.csv", "x:0\n2\n5\n"))
    assert sweep.ok and shapes(sweep) == [[[2, 4]], [[5, 4]]]
    assert sweep.models["padding"][0][0]["safe"].as_py() is False


def test_the_padding_check_can_be_declined(swept):
    sweep = swept(ATTENTION, "n,count\n4,9\n8,1\n", check_padding=False)
    assert shapes(sweep) == [[[1, 4, 4]], [[1, 8, 4]]]
    assert sweep.models["padding"].to_pylist() == [None]
