"""What the terminal says."""

import zipfile

import pytest

from support.narrow_cases import BREAKING
from support.zoos import invoke, make_zoo, model_bytes, write

pytestmark = pytest.mark.usefixtures("in_process")


def test_a_float16_failure_takes_one_short_line_and_one_in_the_summary(tmp_path, out):
    for name, case in BREAKING.items():
        write(tmp_path / f"zoo/{name}.onnx", case.model.SerializeToString())
    flags = "--input_shape", "x:4,64", "--precision_mode", "force_fp16"
    result = invoke("run", tmp_path / "zoo", "--out", out, *flags)
    progress = result.stderr.splitlines()
    assert (len(progress), max(map(len, progress)) <= 160) == (len(BREAKING), True)
    [cause] = (line for line in result.stdout.splitlines() if "overflows" in line)
    assert cause.endswith("give --keep_dtype the needs_float32.txt in the model's folder")
    assert "see its report.html" in result.stdout


def test_a_long_message_keeps_its_start_and_its_next_step(tmp_path, out):
    script = f"echo error: it starts {'and goes on ' * 70}so try this; exit 1"
    zoo, compiler = (
        make_zoo(tmp_path / "zoo", "a.onnx"),
        f"compile.command = ['sh', '-c', '{script}']",
    )
    result = invoke("convert", zoo / "a.onnx", "--out", out, "--set", compiler)
    [cause] = (line for line in result.stdout.splitlines() if "it starts" in line)
    assert (cause.endswith("so try this"), len(cause) < 350) == (True, True)
    assert len(result.stderr) <= 161


def test_an_archives_models_are_counted_as_they_end(tmp_path, out):
    with zipfile.ZipFile(pack := tmp_path / "pack.zip", "w") as archive:
        for seed in range(3):
            archive.writestr(f"{seed}.onnx", model_bytes(seed))
    lines = invoke("run", pack, "--out", out, "--no-verify").stderr.splitlines()
    assert [line.split()[0] for line in lines] == ["[1/3]", "[2/3]", "[3/3]"]
