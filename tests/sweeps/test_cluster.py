import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

import gearsweep
from gearsweep_workers.jobs.tether import Tethered
from sweeps.zoos import by_model, make_zoo, start, survivors, wait_until


@pytest.fixture
def add_node(monkeypatch, attempts):
    """Return a function that starts a node, the first of them the head."""
    monkeypatch.setenv("RAY_AUTH_MODE", "token")
    monkeypatch.setenv("RAY_AUTH_TOKEN", os.urandom(16).hex())
    nodes = []

    def add(wrapper=(), **resources):
        home = Path(tempfile.mkdtemp())
        head = [node.address for node in nodes[:1]]
        script = Path(__file__).with_name("nodes.py")
        node = Tethered(
            [*wrapper, sys.executable, script, home, json.dumps(resources), *head], sys.__stderr__
        )
        nodes.append(node)
        wait_until((home / "address").exists)
        node.address = (home / "address").read_text()
        return node

    yield add
    for node in nodes:
        node.kill()


def test_a_node_is_killed_midway(tmp_path, out, add_node, attempts, monkeypatch):
    head, in_hand = add_node(), tmp_path / "in_hand"
    monkeypatch.setenv("DOOMED", str(in_hand))  # The next node stops at its third model.
    doomed = add_node()
    names = [f"slow{i:02}.onnx" for i in range(48)]
    driver = start(
        "run",
        make_zoo(tmp_path / "zoo", *names),
        "--out",
        out,
        "--no-verify",
        "--address",
        head.address,
    )
    wait_until(in_hand.exists)
    doomed.kill()
    output = driver.communicate(timeout=120)[0]
    assert by_model(gearsweep.load(out), "status") == dict.fromkeys(names, "ok"), output
    assert attempts().count(in_hand.read_text()) == 2
    assert not (out / ".gearsweep/staging").exists()


def test_memory_and_the_compilers_resources_choose_the_node(tmp_path, out, add_node, monkeypatch):
    monkeypatch.setenv("NODE", "small")
    head = add_node(memory=300_000_000, resources={"licence": 1})
    monkeypatch.setenv("NODE", "large")
    add_node(memory=2_000_000_000)
    zoo = make_zoo(tmp_path / "zoo", "licensed.onnx", *(f"large/{i}.onnx" for i in range(4)))
    with (zoo / "large/weights").open("wb") as weights:
        weights.truncate(1_000_000_000)
    compiler = {"command": ["printenv", "NODE"]}
    licensed = {"match": "licensed.onnx", "compile": compiler | {"resources": {"licence": 1}}}
    monkeypatch.setenv("RAY_ADDRESS", head.address)  # As under `ray job submit`.
    sweep = gearsweep.run(zoo, out=out, compile=compiler, models=[licensed])
    assert sweep.gears["compile_log"].to_pylist() == ["large\n"] * 4 + ["small\n"]
    with pytest.raises(gearsweep.UsageError, match="no node has the resources"):
        gearsweep.run(zoo, out=tmp_path / "other", compile=compiler | {"resources": {"NPU": 1}})


def test_a_path_that_a_node_cannot_see_is_found_at_the_start(tmp_path, add_node, attempts):
    unshare = ["unshare", "--map-root-user", "--mount", "sh", "-c"]
    if subprocess.run(["env", *unshare, "true"], capture_output=True).returncode:
        pytest.skip("hiding a folder needs a mount namespace")
    hidden, seen = (make_zoo(tmp_path / name, "a.onnx") for name in ("hidden", "seen"))
    head = add_node([*unshare, 'mount -t tmpfs none "$0" && exec "$@"', hidden])
    with pytest.raises(gearsweep.UsageError, match=f"cannot see {hidden}/a.onnx: mount it"):
        gearsweep.run(hidden, out=tmp_path / "out", address=head.address)
    with pytest.raises(gearsweep.UsageError, match="cannot see the output folder"):
        gearsweep.run(seen, out=hidden / "out", address=head.address)
    assert attempts() == []


def test_ctrl_c_stops_the_work_on_a_cluster(tmp_path, out, add_node, attempts):
    node = add_node()
    zoo = make_zoo(tmp_path / "zoo", "a.onnx", "stall.onnx")
    driver = start("run", zoo, "--out", out, "--address", node.address, "--workers", 1)
    wait_until(lambda: "stall.onnx" in attempts())
    driver.send_signal(signal.SIGINT)
    driver.communicate(timeout=20)
    assert (driver.returncode, by_model(gearsweep.load(out), "status")) == (130, {"a.onnx": "ok"})
    wait_until(
        lambda: not any("sandbox" in " ".join(p.info["cmdline"] or ()) for p in survivors()), 10
    )


def test_an_address_with_no_cluster_is_refused(tmp_path, out):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        with pytest.raises(gearsweep.UsageError, match="cannot connect to Ray"):
            gearsweep.run(
                make_zoo(tmp_path, "a.onnx"),
                out=out,
                address=f"127.0.0.1:{unused.getsockname()[1]}",
            )


def test_a_program_that_is_connected_to_ray_shares_its_session(tmp_path, out, add_node):
    program = (
        "import ray, gearsweep, sys; ray.init(sys.argv[1]); "
        "gearsweep.run(sys.argv[2], out=sys.argv[3]); assert ray.is_initialized()"
    )
    zoo = make_zoo(tmp_path / "zoo", "a.onnx")
    subprocess.run([sys.executable, "-c", program, add_node().address, zoo, out], check=True)
    assert ":ray-" in by_model(gearsweep.load(out), "worker")["a.onnx"]
