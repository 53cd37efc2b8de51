"""The version of ONNX Runtime that the tables record."""

import subprocess
import sys

from support.zoos import write

_PROGRAM = """
import sys
from gearsweep_workers.contract.versions import versions
print(versions()["onnxruntime"], {"onnx", "onnxruntime"} & sys.modules.keys())
"""


def test_it_is_the_modules_own_whatever_the_metadata_says_and_nothing_is_imported(tmp_path):
    write(tmp_path / "onnxruntime/__init__.py", '__version__ = "1.2.3"\nraise ImportError\n')
    printed = subprocess.check_output([sys.executable, "-c", _PROGRAM], cwd=tmp_path, text=True)
    assert printed == "1.2.3 set()\n"
