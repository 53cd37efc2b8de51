import re
import subprocess
import sys
from pathlib import Path

import onnx

import gearsweep
from support.zoos import model_bytes, write

FUNCTIONS = {"convert", "diff", "inspect", "load", "make_gears", "reduce", "run"}
TYPES = {"ModelError", "ModelFacts", "Options", "Runner", "Sweep", "SweepOptions", "UsageError"}
MANUAL = (Path(__file__).parents[2] / "docs/python.md").read_text()


def test_the_public_names_are_these():
    assert set(gearsweep.__all__) == set(dir(gearsweep)) == {*FUNCTIONS, *TYPES, "__version__"}
    for name in FUNCTIONS | TYPES:
        assert getattr(gearsweep, name).__name__ == name
        assert re.search(rf"`(gearsweep\.)?{name}\b", MANUAL)
    assert not hasattr(gearsweep, "sweep")


def test_the_manuals_examples_run(tmp_path):
    write(tmp_path / "model.onnx", model_bytes())
    program = "".join(re.findall(r"```python\n(.*?)```", MANUAL, re.DOTALL))
    program += "print(outputs['y'].shape)"
    said = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, capture_output=True)
    assert (said.stdout, said.stderr) == (b"(5, 64)\n", b"")
    assert onnx.load(tmp_path / "batch_8.onnx").graph.initializer
