"""The options' types in Python follow their declaration, and mypy holds callers to them."""

import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
CALLS = """\
from pathlib import Path
import gearsweep
gearsweep.run("zoo", out="out", dynamic_batch_size=[1, 4], workers=2, traffic=Path("a.csv"))
gearsweep.convert("a.onnx", "out", dim={"batch": range(1, 3), "n": 8}, precision="fp16")
gearsweep.convert("a.onnx", "out", values={"x": {"range": (0, 1)}}, gears=[{"x": [1, 8], "n": 2}])
gearsweep.run("zoo", out="out", dynamic_batchsize="1,4")  # wrong
gearsweep.make_gears("a.onnx", opset=13, require=["static"], pin={"flag": True})
gearsweep.make_gears("a.onnx", workers=2)  # wrong
gearsweep.inspect("a.onnx")["inputs"][0]["name"].upper()
gearsweep.inspect("a.onnx")["inptus"]  # wrong
gearsweep.make_gear("a.onnx")  # wrong
gearsweep.run("zoo", out="out", opset="13")  # wrong
gearsweep.convert("a.onnx", "out", precision="fp8")  # wrong
gearsweep.convert("a.onnx", "out", compile={"comand": ["cc"]})  # wrong
"""


def test_the_keywords_are_those_of_the_declaration():
    pytest.importorskip("ruff")
    script = runpy.run_path(str(ROOT / "scripts/keywords"))
    assert script["TARGET"].read_text() == script["source"](), "run scripts/keywords"


def test_mypy_takes_right_calls_and_refuses_wrong_ones(tmp_path):
    pytest.importorskip("mypy")
    (tmp_path / "calls.py").write_text(CALLS)
    command = [sys.executable, "-m", "mypy", "--follow-imports=silent", "--no-site-packages"]
    paths = os.pathsep.join(str(ROOT / each) for each in ("pipeline", "workers"))
    result = subprocess.run(
        [*command, "--ignore-missing-imports", "calls.py"],
        cwd=tmp_path,
        env=os.environ | {"MYPYPATH": paths},
        capture_output=True,
        text=True,
    )
    refused = set(map(int, re.findall(r"^calls.py:(\d+): error", result.stdout, re.MULTILINE)))
    wrong = {number for number, line in enumerate(CALLS.splitlines(), 1) if "# wrong" in line}
    assert refused == wrong, result.stdout + result.stderr
