import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import zipfile
from collections import Counter
from functools import partial
from pathlib import Path

import pytest
from moto.server import DomainDispatcherApplication

import gearsweep
from gearsweep_workers.jobs.child_process import ChildProcess
from support.compilers import meeting
from support.zoos import (
    by_model,
    make_zoo,
    model_bytes,
    redone,
    start,
    survivors,
    wait_until,
    write,
)

HEAD = "127.0.0.2:6379"  # Tests that share it must stay in one file, so that they take turns.
RAY = Path(sys.executable).with_name("ray")


@pytest.fixture
def add_node(monkeypatch, attempts, only_loopback):
    """Return a function that starts a stock node with `ray start`, the first of them the head."""
    home = Path(tempfile.mkdtemp(dir="/tmp"))  # A socket's path has at most 107 bytes.
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    settings = {
        "HOME": str(home),
        "RAY_TMPDIR": str(home),
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": os.urandom(16).hex(),
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "1",
        "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/",
    }
    for name, value in settings.items():
        monkeypatch.setenv(name, value)
    nodes = []

    def add(*flags, wrapper=()):
        role = [f"--address={HEAD}"] if nodes else ["--head", "--include-dashboard=false"]
        size = ["--num-cpus=1", "--object-store-memory=80000000"]
        command = [RAY, "start", "--block", *role, *size, *flags]
        command.append(f"--node-ip-address=127.0.0.{2 + len(nodes)}")
        log = home / f"{len(nodes)}.log"
        with log.open("wb") as file:
            nodes.append(ChildProcess([*wrapper, *command], file))
        wait_until(lambda: "Ray runtime started" in log.read_text())
        return nodes[-1]

    yield add
    for node in nodes:
        node.kill()
    shutil.rmtree(home, ignore_errors=True)


def hiding(folder):
    """Return the start of a command in which a folder is empty, as a share that is not mounted."""
    unshare = ["unshare", "--map-root-user", "--mount", "sh", "-c"]
    return [*unshare, 'mount -t tmpfs none "$0" && exec "$@"', folder]


def test_a_node_is_killed_midway(tmp_path, out, add_node, attempts, monkeypatch):
    add_node()
    in_hand = tmp_path / "in_hand"
    monkeypatch.setenv("DOOMED", str(in_hand))  # The next node stops at its third model.
    # On Ray 2.53, the driver would attach to this node if it shared the head's files or address.
    doomed = add_node(wrapper=hiding(Path(os.environ["RAY_TMPDIR"], "ray")))
    names = [f"slow{i:02}.onnx" for i in range(48)]
    driver = start(
        "run",
        make_zoo(tmp_path / "zoo", *names),
        "--out",
        out,
        "--no-verify",
        "--address",
        HEAD,
    )
    wait_until(in_hand.exists)
    doomed.kill()
    output = driver.communicate(timeout=120)[0]
    assert by_model(gearsweep.load(out), "status") == dict.fromkeys(names, "ok"), output
    assert attempts().count(in_hand.read_text()) == 2
    assert not (out / ".gearsweep/staging").exists()


def test_memory_and_the_compilers_resources_choose_the_node(tmp_path, out, add_node, monkeypatch):
    monkeypatch.setenv("NODE", "small")
    add_node("--memory=300000000", '--resources={"licence": 1}')
    monkeypatch.setenv("NODE", "large")
    add_node("--memory=2000000000")
    zoo = make_zoo(tmp_path / "zoo", "licensed.onnx", *(f"large/{i}.onnx" for i in range(4)))
    with (zoo / "large/weights").open("wb") as weights:
        weights.truncate(1_000_000_000)
    for name, spare_bytes in (("a-large.zip", 200_000_000), ("licensed.zip", 0)):
        with zipfile.ZipFile(zoo / name, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
            archive.write(zoo / "licensed.onnx", name.replace(".zip", ".onnx"))
            archive.writestr("weights", bytes(spare_bytes))
    compiler = {"command": ["printenv", "NODE"]}
    licensed = {
        "match": "licensed.zip/licensed.onnx",
        "compile": compiler | {"resources": {"licence": 1}},
    }
    monkeypatch.setenv("RAY_ADDRESS", HEAD)  # As under `ray job submit`.
    sweep = gearsweep.run(
        zoo, out=out, compile=compiler, models=[licensed, licensed | {"match": "licensed.onnx"}]
    )
    assert sweep.gears["compile_log"].to_pylist() == ["large\n"] * 5 + ["small\n"] * 2
    with pytest.raises(gearsweep.UsageError, match="no node has the resources"):
        gearsweep.run(zoo, out=tmp_path / "other", compile=compiler | {"resources": {"NPU": 1}})


def test_one_models_verification_and_compiles_use_both_nodes_through_a_store(
    tmp_path, bucket, add_node, monkeypatch
):
    (tmp_path / "hands").mkdir()
    monkeypatch.setenv("HANDS", str(tmp_path / "hands"))
    for name in "ab":  # Nothing but the store is in both nodes' reach.
        with monkeypatch.context() as own:
            (tmp_path / name).mkdir()
            own.setenv("TMPDIR", str(tmp_path / name))
            add_node()
    bucket.put_object(Key="zoo/a.onnx", Body=model_bytes())
    requests, serve = Counter(), DomainDispatcherApplication.__call__

    def counted(application, request, respond):
        requests[request["REQUEST_METHOD"], request["PATH_INFO"].rpartition("/")[2]] += 1
        return serve(application, request, respond)

    monkeypatch.setattr(DomainDispatcherApplication, "__call__", counted)
    url, compiler = f"s3://{bucket.name}", meeting(tmp_path / "arrived", 2)
    options = {"dim": {"batch": [1, 2, 3, 4]}, "precision": "fp16", "compile": compiler}
    sweep = gearsweep.run(f"{url}/zoo", out=f"{url}/out", address=HEAD, **options)

    assert sweep.gears["compile_log"].to_pylist() == [f"gear_{n}\n" for n in range(4)]
    assert sweep.gears["verification"].to_pylist() == ["passed"] * 4
    for stage in ("verify", "compile"):
        assert len({row["worker"] for row in sweep.stages.to_pylist() if row["stage"] == stage}) > 1
    assert requests["GET", "weights.bin"] == 1  # The other node made it.
    assert not [each for each in bucket.objects.all() if "staging" in each.key]
    assert not list(tmp_path.glob("[ab]/gearsweep*"))


def test_a_compilers_resources_are_held_only_while_it_runs(tmp_path, out, add_node, attempts):
    add_node("--num-cpus=2", '--resources={"licence": 1}')
    zoo = make_zoo(tmp_path / "zoo", "a.onnx", "b.onnx")
    # The first compile ends only once the other model has been made beside it.
    wait = f"until [ $(wc -l <{os.environ['SABOTAGE_LOG']}) = 2 ]; do sleep 0.1; done"
    compiler = {"command": ["sh", "-c", wait], "resources": {"licence": 1}, "timeout": 30}
    assert gearsweep.run(zoo, out=out, address=HEAD, compile=compiler).ok


def test_a_path_that_a_node_cannot_see_is_found_at_the_start(tmp_path, add_node, attempts):
    hidden, seen = (make_zoo(tmp_path / name, "a.onnx") for name in ("hidden", "seen"))
    add_node(wrapper=hiding(hidden))
    with pytest.raises(gearsweep.UsageError, match=f"cannot see {hidden}/a.onnx: mount it"):
        gearsweep.run(hidden, out=tmp_path / "out", address=HEAD)
    with pytest.raises(gearsweep.UsageError, match="cannot see the output folder"):
        gearsweep.run(seen, out=hidden / "out", address=HEAD)
    assert attempts() == []


def test_a_node_that_joins_late_is_checked_and_named(tmp_path, out, add_node):
    add_node()
    zoo, gate = make_zoo(tmp_path / "zoo", *(f"{i}.onnx" for i in range(6))), tmp_path / "gate"
    wait = f"touch {gate}.reached; until test -e {gate}; do sleep 0.1; done"
    compiler = f'compile.command = ["sh", "-c", "{wait}"]'
    driver = start("run", zoo, "--out", out, "--no-verify", "--address", HEAD, "--set", compiler)
    wait_until(gate.with_suffix(".reached").exists)
    add_node(wrapper=hiding(zoo))
    warning = driver.stdout.readline()
    gate.touch()
    driver.communicate(timeout=60)
    assert f"node {socket.gethostname()} (127.0.0.3) cannot see {zoo}" in warning
    assert (driver.returncode, len(gearsweep.load(out).gears)) == (0, 6)


def test_resume_sees_the_compiler_that_the_workers_find(tmp_path, out, add_node, monkeypatch):
    program = write(tmp_path / "bin/vendor-cc", "#!/bin/sh\necho one")
    program.chmod(0o755)
    with monkeypatch.context() as nodes_only:
        nodes_only.setenv("PATH", str(program.parent), prepend=os.pathsep)
        add_node()
    zoo = make_zoo(tmp_path / "zoo", "a.onnx")
    sweep = partial(gearsweep.run, zoo, out=out, address=HEAD, verify=False)
    first = sweep(compile={"command": ["vendor-cc"]})
    assert redone(first, sweep(compile={"command": ["vendor-cc"]})) == set()
    write(program, "#!/bin/sh\necho two")
    assert sweep(compile={"command": ["vendor-cc"]}).gears["compile_log"].to_pylist() == ["two\n"]
    with pytest.raises(gearsweep.UsageError, match=r"node .* cannot run vendor-c,"):
        sweep(compile={"command": ["vendor-c"]})


def test_ctrl_c_stops_the_work_on_a_cluster(tmp_path, out, add_node, attempts):
    add_node()
    zoo = make_zoo(tmp_path / "zoo", "a.onnx", "stall.onnx")
    driver = start("run", zoo, "--out", out, "--address", HEAD, "--workers", 1)
    wait_until(lambda: "stall.onnx" in attempts())
    driver.send_signal(signal.SIGINT)
    driver.communicate(timeout=60)
    assert (driver.returncode, by_model(gearsweep.load(out), "status")) == (130, {"a.onnx": "ok"})
    wait_until(lambda: not any("sandbox" in " ".join(p.info["cmdline"] or ()) for p in survivors()))


def test_a_submitted_job_runs_on_its_cluster(tmp_path, out, add_node, monkeypatch):
    monkeypatch.setenv("PATH", str(RAY.parent), prepend=os.pathsep)
    # As in configs/kuberay-job.yaml, the head has no core to give.
    add_node("--include-dashboard=true", "--dashboard-agent-listen-port=8266", "--num-cpus=0")
    add_node()
    zoo = make_zoo(tmp_path / "zoo", "a.onnx", "b.onnx")
    config = write(tmp_path / "sweep.toml", 'compile.command = ["env"]')
    job = ["gearsweep", "run", zoo, "--out", out, "--config", config]
    subprocess.run(
        [RAY, "job", "submit", "--address=http://127.0.0.1:8265", "--", *job], check=True
    )
    sweep = gearsweep.load(out)
    assert by_model(sweep, "status") == {"a.onnx": "ok", "b.onnx": "ok"}
    assert all(":ray-" in worker for worker in sweep.models["worker"].to_pylist())
    seen_by_compiler = (out / "models/a.onnx/compiled/gear0.log").read_text()
    assert os.environ["RAY_AUTH_TOKEN"] not in seen_by_compiler


def test_a_driver_without_the_clusters_token_is_told_so(tmp_path, out, add_node, monkeypatch):
    add_node()
    monkeypatch.setenv("RAY_AUTH_TOKEN", "that of another cluster")
    monkeypatch.setenv("RAY_NUM_REDIS_GET_RETRIES", "1")  # Else Ray goes on trying for a while.
    with pytest.raises(gearsweep.UsageError, match=r"(?s)cannot connect to Ray.*token"):
        gearsweep.run(make_zoo(tmp_path / "zoo", "a.onnx"), out=out, address=HEAD)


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
    add_node()
    subprocess.run([sys.executable, "-c", program, HEAD, zoo, out], check=True)
    assert ":ray-" in by_model(gearsweep.load(out), "worker")["a.onnx"]


def test_a_ray_worker_that_is_stopped_in_a_compile_is_replaced(tmp_path, out, add_node):
    add_node()
    stop = f"sleep 3; kill -STOP $(cut -d' ' -f4 /proc/$PPID/stat); touch {tmp_path}/once"
    script = f"test -e {tmp_path}/once || {{ {stop}; }}; echo engine >engine"
    options = {"compile": {"command": ["sh", "-c", script]}, "timeout": 5, "verify": False}
    assert gearsweep.run(make_zoo(tmp_path / "zoo", "a.onnx"), out=out, address=HEAD, **options).ok
    assert (tmp_path / "once").exists()
    assert (out / "models/a.onnx/compiled/gear0/engine").read_text() == "engine\n"
