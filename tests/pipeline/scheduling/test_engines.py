import os
import re
import shutil
import subprocess
import sys

import pytest

import gearsweep
from support.zoos import by_model, make_zoo, redone

_ADDRESS = re.compile(r'port=htons\((\d+)\).*?inet_(?:addr|pton)\([^"]*"(?:::ffff:)?([^"]+)"')


def engines(sweep):
    return {
        name: re.search(r":(\w+)-\d+$", worker)[1]
        for name, worker in by_model(sweep, "worker").items()
    }


def test_ray_is_chosen_only_while_much_work_is_left(tmp_path, out):
    zoo = make_zoo(tmp_path / "zoo", "large/a.onnx", "b.onnx")
    with (zoo / "large/weights").open("wb") as weights:
        weights.truncate(3_400_000_000)  # Just past what the manual gives for one core.
    long = gearsweep.run(zoo, out=out, workers=1)
    assert engines(long) == {"large/a.onnx": "ray", "b.onnx": "ray"}

    short = gearsweep.run(make_zoo(zoo / "new", "c.onnx").parent, out=out, workers=1)
    assert redone(long, short) == {"new/c.onnx"}
    assert engines(short)["new/c.onnx"] == "local"
    unverified = gearsweep.run(zoo, out=tmp_path / "unverified", workers=1, verify=False)
    assert set(engines(unverified).values()) == {"local"}


@pytest.mark.skipif(not shutil.which("strace"), reason="strace shows what is contacted")
@pytest.mark.usefixtures("only_loopback")
def test_a_local_ray_contacts_nothing_but_loopback(tmp_path, out):
    users = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
    trace = tmp_path / "trace"
    strace = ["strace", "-f", "--seccomp-bpf", "-o", trace]
    calls = "--trace=connect,sendto,sendmsg,sendmmsg"
    sweep = ["run", make_zoo(tmp_path / "zoo", "a.onnx"), "--out", out, "--address", "local"]
    # The compiler keeps Ray up while its own services start.
    linger = ["--set", 'compile.command = ["sleep", "5"]']
    command = [*strace, calls, sys.executable, "-m", "gearsweep", *sweep, *linger]
    subprocess.run(command, env=users, check=True)
    ends = set(_ADDRESS.findall(trace.read_text()))
    assert {host for _, host in ends} - {"::1"} == {"127.0.0.1"}
    assert "53" not in {port for port, _ in ends}  # A name server on loopback would ask further.
