import pytest

from gearsweep.commands.progress import Progress
from gearsweep.results.failures import cause_of, failure_groups
from support.sweep_rows import failure, gear, model, write_results


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("Foo 'a/b.0' has no rule", 'Foo "it\'s" has no rule'),
        ("the model's Foo 'a' isn't known", "the model's Foo 'b' isn't known"),
        ("off by 1.5e-05 at byte 12", "off by -0.25 at byte 1,024"),
        ("node Conv_12 failed at 0x7f3a", "node Conv_345 failed at 0x10"),
        ("inputs float32[1,3] do not fit", "inputs float32[N,?,4], float32[8] do not fit"),
        ("no (in the gear x:[1,3])", "no (in the gear ids:[1,8]; in:0:[1,8])"),
        ("dim 1 open: add --dim L=SIZE", "dim 2, 3 open: add --dim H=SIZE --dim W=SIZE"),
        ("cannot open /data/a/w.bin: gone", "cannot open s3://zoo/b/x.bin: gone"),
        ("first.onnx ends early", "second.onnx ends early"),
        ("it broke\n  File a.py", "it broke\n  File b.py"),
    ],
)
def test_names_and_numbers_do_not_part_a_cause(first, second):
    assert cause_of(first, "a/first.onnx") == cause_of(second, "second.onnx")


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("Foo 'a' has no rule", "Bar 'a' has no rule"),
        ("Conv2D 'a' has no rule", "Conv3D 'a' has no rule"),
        ("operator 'Foo' is unknown", "operator 'Bar' is unknown"),
        ("Op [a, optype [ai.onnx::11::Foo]]", "Op [a, optype [ai.onnx::11::Bar]]"),
        ("no kernel for float16", "no kernel for float64"),
    ],
)
def test_operators_and_types_do(first, second):
    assert cause_of(first, "m.onnx") != cause_of(second, "m.onnx")


def test_many_models_with_one_fault_are_one_group(tmp_path):
    def lacking(op, node):
        return failure(f"gears: {op} '{node}' has no batch rule")

    results = [model(**failure("read: truncated"), name="a", known_failure=True)]
    results += [
        model(gear(1), gear(2, **lacking("Foo", n)), gear(4, **lacking("Foo", n)), name=f"m{n}")
        for n in range(280)
    ]
    results.append(model(gear(1), name="fine"))
    common, rare = failure_groups(write_results(tmp_path, results))
    assert (common.cause, len(common.models), common.gears) == (
        "gears: Foo '…' has no batch rule",
        280,
        560,
    )
    assert common.example == "gears: Foo '0' has no batch rule"
    assert (rare.models, rare.gears, rare.known) == (["a"], 0, 1)
    assert rare.reproduce == "gearsweep convert m"


def open_dims(name, needed, others=()):
    advice = " ".join(f"--dim {dim}=SIZE" for dim in needed)
    error = failure(f"plan: input '{name}' is open: add {advice}")
    return model(name=f"{name}.onnx", dim_names=[*needed, *others], **error)


def test_a_groups_advice_names_the_dims_of_all_its_models(tmp_path, capsys):
    results = [open_dims("a", ["s11"]), open_dims("b", ["h", "w"]), open_dims("c", ["w"])]
    Progress(is_shown=True).summarise(write_results(tmp_path, results), 0)
    [group] = (line for line in capsys.readouterr().out.splitlines() if "--dim" in line)
    assert group.endswith("input '…' is open: add --dim s11=SIZE --dim h=SIZE --dim w=SIZE")


def test_a_group_is_not_advised_a_name_that_one_model_has_set_otherwise(tmp_path):
    results = [open_dims("a", ["s11"]), open_dims("b", ["s27"], others=["s11"])]
    (group,) = failure_groups(write_results(tmp_path, results))
    assert group.cause.endswith("add sizes for each model's own dims, as `gearsweep init` does")
