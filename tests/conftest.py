"""Fixtures that tests share."""

import os
import signal
import tempfile
from pathlib import Path

import boto3
import psutil
import pytest
from moto.server import ThreadedMotoServer

from gearsweep.scheduling import scheduler
from support.engines import ThisProcess

# No test, and no process that one starts, may contact anything but loopback.
os.environ.update(
    AWS_EC2_METADATA_DISABLED="true",
    ORT_DISABLE_TELEMETRY="1",
    RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",
    RAY_USAGE_STATS_ENABLED="0",
)
os.environ.pop("RAY_ADDRESS", None)

# A background job ignores SIGINT, and one under `nohup` SIGHUP. The commands that tests start and
# then stop would inherit that, but they do not inherit a handler.
for stop in (signal.SIGINT, signal.SIGHUP):
    if signal.getsignal(stop) == signal.SIG_IGN:
        signal.signal(stop, lambda *_: None)


@pytest.fixture(autouse=True)
def own_temporary_folder(monkeypatch, tmp_path_factory):
    """Lets a test see what it left behind. The path is short, as Ray's sockets need."""
    tmp_path_factory.getbasetemp()  # Else pytest would make its own folder inside this one.
    with tempfile.TemporaryDirectory() as folder:
        monkeypatch.setenv("TMPDIR", folder)
        monkeypatch.setattr(tempfile, "tempdir", folder)
        yield


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def only_loopback():
    if set(psutil.net_if_addrs()) != {"lo"}:
        pytest.skip("this needs a network with nothing but loopback, which scripts/test makes")


@pytest.fixture
def in_process(monkeypatch):
    """Runs sweeps without starting a process, for tests that are not about scheduling."""
    monkeypatch.setattr(scheduler, "LocalPool", lambda *_, **__: ThisProcess())


@pytest.fixture
def attempts(monkeypatch, tmp_path):
    """Turns sabotage on, and returns a function that lists the models begun so far."""
    log = tmp_path / "attempts"
    log.touch()
    monkeypatch.setenv("SABOTAGE_LOG", str(log))
    monkeypatch.setenv(
        "PYTHONPATH", str(Path(__file__).parent / "support/sabotage"), prepend=os.pathsep
    )
    return lambda: log.read_text().split()


@pytest.fixture(scope="module")
def endpoint():
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    yield "http://{}:{}".format(*server.get_host_and_port())
    server.stop()


@pytest.fixture
def bucket(endpoint, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", endpoint)
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.setenv(name, "testing")
    monkeypatch.setenv("AWS_DEFAULT_REGION", "us-east-1")
    return boto3.resource("s3", endpoint_url=endpoint).create_bucket(
        Bucket=f"b{os.urandom(4).hex()}"
    )
