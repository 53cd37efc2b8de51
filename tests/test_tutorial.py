"""The tutorial's commands end as it says, and print what it shows."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
DOWNLOADS = ROOT / ".tutorial/downloads"
STEP = re.compile(r"```sh\n(.*?)```\n(?:\n```text\n(.*?)```)?", re.DOTALL)


@pytest.mark.skipif(not DOWNLOADS.is_dir(), reason="scripts/tutorial-models downloads its models")
def test_three_real_models_reach_a_gated_release(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    (tmp_path / "downloads").symlink_to(DOWNLOADS)
    _download, *steps = STEP.findall((ROOT / "docs/tutorial.md").read_text())
    for commands, shown in steps:
        script = re.sub(r"# exits (\d+)", r"&& status=0 || status=$?; [ $status = \1 ]", commands)
        done = subprocess.run(["bash", "-ec", script], cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 0, f"{commands}\n{done.stdout}\n{done.stderr}"
        for line in shown.splitlines():
            assert re.search(".*".join(map(re.escape, line.split("..."))), done.stdout), line
    assert "gearsweep diff" in commands
