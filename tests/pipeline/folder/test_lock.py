"""A second sweep is kept out, also where `flock` excludes nobody or does not exist."""

import errno
import fcntl
import json
import time

import pytest

import gearsweep
from gearsweep.folder import lock
from gearsweep_workers.jobs.output import Output
from support.zoos import make_zoo, write


def refuse(*_):
    raise OSError(errno.ENOSYS, "Function not implemented")


@pytest.mark.parametrize(
    "flock", [fcntl.flock, lambda *_: None, refuse], ids=["real", "local", "none"]
)
@pytest.mark.usefixtures("in_process")
def test_a_second_sweep_is_refused(flock, tmp_path, out, monkeypatch):
    monkeypatch.setattr(fcntl, "flock", flock)
    monkeypatch.setattr(lock, "_RENEW_SECONDS", 0.05)
    zoo = make_zoo(tmp_path / "zoo", "a.onnx")
    with lock.hold(Output(str(out))), pytest.raises(gearsweep.UsageError, match="another sweep"):
        gearsweep.run(zoo, out=out)
    assert gearsweep.run(zoo, out=out).ok


def test_the_lease_of_a_sweep_that_died_on_another_node_is_waited_out(out, monkeypatch):
    monkeypatch.setattr(lock, "_EXPIRY_SECONDS", 0.5)
    holder = {"host": "other", "kernel": "other", "pid": 1, "token": "t", "renewed": time.time()}
    write(out / ".gearsweep/holder", json.dumps(holder))
    with lock.hold(Output(str(out))) as held:
        assert time.time() > holder["renewed"] + 0.5
        assert held.token in (out / ".gearsweep/holder").read_text()
