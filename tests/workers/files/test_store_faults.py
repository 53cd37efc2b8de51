"""Stores that fail, change or differ from Amazon's, each a real server on loopback."""

import base64
import hashlib
import io
import json
import os
import pickle
import shutil
import socket
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from datetime import datetime, timedelta
from types import SimpleNamespace

import pytest
from moto.server import create_backend_app
from pyarrow import fs
from pyftpdlib.authorizers import DummyAuthorizer
from pyftpdlib.handlers import FTPHandler
from pyftpdlib.ioloop import IOLoop
from pyftpdlib.servers import FTPServer
from werkzeug import Request, Response
from werkzeug.serving import make_server

import gearsweep
from gearsweep.common.locations import locate
from gearsweep.folder import lock
from gearsweep_workers.files import s3_store, stores
from gearsweep_workers.jobs import machine
from gearsweep_workers.jobs.output import Output
from support.zoos import by_model, make_zoo, model_bytes, redone, wait_until, write

DATA = bytes(range(256)) * 40


@contextmanager
def serving(answer, tls=None):
    server = make_server("127.0.0.1", 0, Request.application(answer), True, ssl_context=tls)
    threading.Thread(target=server.serve_forever, args=[0.01]).start()
    try:
        yield f"{'https' if tls else 'http'}://127.0.0.1:{server.port}"
    finally:
        server.shutdown()


def assert_fault(function, url, *arguments, match=""):
    with pytest.raises(OSError, match=f"{url}.*{match}") as caught:
        function(url, *arguments)
    assert type(pickle.loads(pickle.dumps(caught.value))) is OSError


def assert_no_download(url, folder):
    assert_fault(stores.read_bytes, url)
    assert_fault(stores.download, url, folder / "file")
    assert not (folder / "file").exists()


@contextmanager
def raw_http(head, body):
    """Send these very bytes, and hang up."""

    def answer(request):
        connection = request.environ["werkzeug.socket"]
        connection.sendall(b"HTTP/1.1 200 OK\r\nConnection: close\r\n" + head + b"\r\n")
        connection.sendall(body if request.method == "GET" else b"")
        connection.shutdown(socket.SHUT_RDWR)
        return Response()

    with serving(answer) as server:
        yield f"{server}/a.onnx"


@pytest.mark.parametrize(
    ("head", "body"),
    [
        (b"Content-Length: 9\r\n", b"abc"),
        (b"Transfer-Encoding: chunked\r\n", b"3\r\nabc\r\n"),
        (b"", b"abc"),
    ],
)
def test_a_cut_http_download_is_a_fault(head, body, tmp_path):
    with raw_http(head, body) as url:
        assert_no_download(url, tmp_path)
        assert_fault(stores.read_bytes, url, 5)


@pytest.mark.parametrize(
    ("head", "body"),
    [
        (b"Content-Length: 3\r\n", b"abc"),
        (b"Transfer-Encoding: chunked\r\n", b"3\r\nabc\r\n0\r\n\r\n"),
    ],
)
def test_a_whole_http_download_is_read(head, body):
    with raw_http(head, body) as url:
        assert [stores.read_bytes(url, count) for count in (None, 2, 9)] == [b"abc", b"ab", b"abc"]


def test_only_a_404_says_that_an_http_file_is_absent(tmp_path):
    with serving(lambda request: Response(status=int(request.path[1:]))) as server:
        assert stores.stat(f"{server}/404") is None
        with pytest.raises(FileNotFoundError):
            stores.read_bytes(f"{server}/404")
        for status in ("403", "503"):
            assert_fault(stores.stat, f"{server}/{status}", match=status)
            assert_fault(stores.list_files, f"{server}/{status}", match=status)
            assert_no_download(f"{server}/{status}", tmp_path)


def test_the_signature_of_a_redirect_stays_out_of_the_message():
    def answer(request):
        return Response(status=503 if request.args else 302, headers={"Location": "/b?key=secret"})

    with serving(answer) as server, pytest.raises(OSError, match="503") as caught:
        stores.stat(f"{server}/a")
    assert "secret" not in str(caught.value)


@pytest.fixture
def ftp(tmp_path):
    (root := tmp_path / "ftp").mkdir()
    state = SimpleNamespace(root=root, refused=(), hang_up=False)

    class Handler(FTPHandler):
        authorizer = DummyAuthorizer()

        def pre_process_command(self, line, command, argument):
            if state.hang_up and command == "MLSD":
                state.hang_up = False
                self.close()
            elif line.startswith(state.refused):
                self.respond("450 Busy.")
            else:
                super().pre_process_command(line, command, argument)

    with pytest.warns(RuntimeWarning, match="write permissions"):
        Handler.authorizer.add_anonymous(str(root), perm="elradfmw")
    server = FTPServer(("127.0.0.1", 0), Handler, ioloop=IOLoop())
    state.url = f"ftp://127.0.0.1:{server.address[1]}"
    done = threading.Event()

    def serve():
        while not done.is_set():
            server.serve_forever(timeout=0.01, blocking=False)
        server.close_all()

    threading.Thread(target=serve).start()
    yield state
    done.set()


@pytest.mark.usefixtures("in_process")
def test_a_second_sweep_sees_what_changed_on_an_ftp_server(ftp, out):
    make_zoo(ftp.root / "zoo", "a.onnx", "sub/b.onnx")
    first = gearsweep.run(f"{ftp.url}/zoo", out=out)
    write(ftp.root / "zoo/a.onnx", model_bytes(7))
    write(ftp.root / "zoo/sub/c.onnx", model_bytes(8))
    ftp.hang_up = True
    second = gearsweep.run(f"{ftp.url}/zoo", out=out)
    assert by_model(second, "status") == dict.fromkeys(["a.onnx", "sub/b.onnx", "sub/c.onnx"], "ok")
    assert "a.onnx" in redone(second, first)


def test_files_are_written_copied_and_removed_on_an_ftp_server(ftp):
    stores.write_bytes(f"{ftp.url}/a/b/[c]", DATA)
    stores.duplicate(f"{ftp.url}/a/b/[c]", f"{ftp.url}/d/e")
    assert stores.list_names(f"{ftp.url}/a") == ["b"]
    stores.remove_tree(f"{ftp.url}/a")
    stores.remove(f"{ftp.url}/a/b/[c]")
    assert list(stores.list_files(ftp.url)) == ["d/e"]
    assert stores.read_bytes(f"{ftp.url}/d/e") == DATA
    assert stores.read_bytes(f"{ftp.url}/d/e", 5) == DATA[:5]
    assert stores.stat(f"{ftp.url}/no/such/file") is None


def test_a_busy_ftp_server_has_not_lost_its_files(ftp, tmp_path):
    write(ftp.root / "zoo/sub/a", DATA)
    for ftp.refused in [("MLSD /zoo/sub",), ("MLSD", "NLST")]:
        assert_fault(stores.stat, f"{ftp.url}/zoo/sub/a")
        assert_fault(stores.list_files, f"{ftp.url}/zoo")
    ftp.refused = ("RETR",)
    assert_no_download(f"{ftp.url}/zoo/sub/a", tmp_path)


@pytest.fixture
def s3(bucket, monkeypatch):
    """The bucket, behind a server that logs requests and lets `meddle` change or answer them."""
    moto = create_backend_app("s3")
    state = SimpleNamespace(url=f"s3://{bucket.name}", requests=[], meddle=lambda _: None)
    one_at_a_time = threading.Lock()  # moto's conditions are not atomic.

    def answer(request):
        state.requests.append(request)
        if response := state.meddle(request):
            return response
        with one_at_a_time:
            return Response.from_app(moto, request.environ, buffered=True)

    state.answer = answer
    with serving(answer) as state.endpoint:
        monkeypatch.setenv("AWS_ENDPOINT_URL", state.endpoint)
        yield state


def s3_error(status, code):
    return Response(f"<Error><Code>{code}</Code><Message>No.</Message></Error>", status)


def keys(bucket):
    return [found.key for found in bucket.objects.all()]


def test_s3_faults_are_plain_errors(s3, bucket, tmp_path):
    bucket.put_object(Key="a", Body=DATA)
    s3.meddle = lambda request: request.method == "GET" and Response(DATA[:-1], 206)
    assert_no_download(f"{s3.url}/a", tmp_path)
    s3.meddle = lambda _: s3_error(403, "AccessDenied")
    for function in (stores.stat, stores.list_files, stores.remove, stores.read_tagged):
        assert_fault(function, f"{s3.url}/a")


@pytest.mark.parametrize("data", [b"", b"\xa5", b"a\x5a", DATA], ids=len)
def test_a_file_on_s3_may_end_in_any_byte(data, bucket, tmp_path, monkeypatch):
    monkeypatch.setattr(s3_store, "_PART_BYTES", 4000)
    bucket.put_object(Key="a", Body=data)
    stores.download(url := f"s3://{bucket.name}/a", tmp_path / "a")
    assert stores.read_bytes(url) == (tmp_path / "a").read_bytes() == data
    assert stores.read_bytes(url, 3) == data[:3]


def test_removing_from_s3_takes_one_request_and_leaves_no_marker(s3, bucket):
    for key in ("a/b/c", "d/e/f"):
        bucket.put_object(Key=key)
    stores.remove(f"{s3.url}/a/b/c")
    assert [request.method for request in s3.requests] == ["DELETE"]
    stores.remove_tree(f"{s3.url}/d/e")
    assert keys(bucket) == []


def test_an_object_too_large_for_one_copy_is_copied_in_parts(s3, bucket, monkeypatch):
    monkeypatch.setattr(s3_store, "_PART_BYTES", 5 << 20)
    bucket.put_object(Key="a", Body=DATA * 1000)
    s3.meddle = lambda request: (
        "x-amz-copy-source" in request.headers
        and "partNumber" not in request.args
        and s3_error(400, "InvalidRequest")
    )
    stores.duplicate(f"{s3.url}/a", f"{s3.url}/b")
    assert bucket.Object("b").get()["Body"].read() == DATA * 1000


def test_the_aws_profile_can_put_the_bucket_in_the_host_name(s3, bucket, tmp_path, monkeypatch):
    endpoint = s3.endpoint.replace("127.0.0.1", "localhost")
    profile = f"[profile obs]\nendpoint_url = {endpoint}\ns3 =\n  addressing_style = virtual\n"
    write(tmp_path / "config", profile)
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    monkeypatch.setenv("AWS_PROFILE", "obs")
    monkeypatch.delenv("AWS_ENDPOINT_URL")
    resolve = socket.getaddrinfo  # Unlike curl, Python may not know the names below localhost.
    monkeypatch.setattr(socket, "getaddrinfo", lambda _, *rest: resolve("127.0.0.1", *rest))
    stores.write_bytes(f"{s3.url}/a", DATA)
    assert stores.read_tagged(f"{s3.url}/a")[0] == stores.read_bytes(f"{s3.url}/a") == DATA
    assert {request.host.split(":")[0] for request in s3.requests} == {f"{bucket.name}.localhost"}


@pytest.fixture
def private_s3(s3, tmp_path, monkeypatch):
    """The same over TLS, where clients upload differently, with a certificate of its own."""
    if not shutil.which("openssl"):
        pytest.skip("this needs openssl")
    s3.certificate, key = str(tmp_path / "certificate"), str(tmp_path / "key")
    command = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=store -addext"
    files = ["-out", s3.certificate, "-keyout", key]
    subprocess.run([*command.split(), "subjectAltName=IP:127.0.0.1", *files], check=True)
    with serving(s3.answer, (s3.certificate, key)) as endpoint:
        monkeypatch.setenv("AWS_ENDPOINT_URL", endpoint)
        yield s3


def test_a_private_certificate_is_trusted_only_through_the_bundle(private_s3, monkeypatch):
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
    assert_fault(stores.write_bytes, url := f"{private_s3.url}/a", DATA, match="CERTIFICATE")
    monkeypatch.setenv("AWS_CA_BUNDLE", private_s3.certificate)
    stores.write_bytes(url, DATA)
    assert stores.read_bytes(url) == DATA


def refuse_as_obs_and_oss(request):
    if "aws-chunked" in request.headers.get("Content-Encoding", ""):
        return s3_error(400, "NotImplemented")
    if "delete" in request.args:
        request.environ["wsgi.input"] = io.BytesIO(body := request.get_data())
        if base64.b64decode(request.headers.get("Content-MD5", "")) != hashlib.md5(body).digest():
            return s3_error(400, "MissingArgument")
    return None


@pytest.mark.usefixtures("in_process")
def test_obs_and_oss_take_every_request(private_s3, bucket, tmp_path, monkeypatch):
    monkeypatch.setenv("AWS_CA_BUNDLE", private_s3.certificate)
    monkeypatch.setattr(s3_store, "_PART_BYTES", 5 << 20)
    private_s3.meddle, url = refuse_as_obs_and_oss, private_s3.url
    assert gearsweep.run(make_zoo(tmp_path / "zoo", "a.onnx"), out=f"{url}/out").ok
    stores.move(write(tmp_path / "large", DATA * 600), f"{url}/out/large")
    assert sum("partNumber" in request.args for request in private_s3.requests) == 2
    stores.download(f"{url}/out/large", tmp_path / "back")
    assert (tmp_path / "back").read_bytes() == (tmp_path / "large").read_bytes()
    stores.remove_tree(f"{url}/out")
    assert keys(bucket) == []


def test_the_parts_of_a_huge_file_grow_so_that_10000_hold_it(s3, tmp_path):
    def note_and_stop(params, **_):
        sizes.append(len(params["Body"]))
        raise ValueError("enough")

    sizes, size = [], 700 << 30
    with (tmp_path / "sparse").open("wb") as file:
        file.truncate(size)
    events = s3_store.s3_store()._client.meta.events
    events.register("provide-client-params.s3.UploadPart", note_and_stop)
    with pytest.raises(OSError, match="enough"):
        stores.move(tmp_path / "sparse", f"{s3.url}/a")
    assert max(sizes) * 10_000 >= size
    assert s3.requests[-1].method == "DELETE"  # No parts are left to be paid for.


def test_an_answer_that_breaks_off_is_asked_for_again(s3, bucket):
    def break_off(request):
        s3.meddle = lambda _: None
        connection = request.environ["werkzeug.socket"]
        connection.sendall(b"HTTP/1.1 200 OK\r\nContent-Length: 9\r\n\r\nabc")
        connection.shutdown(socket.SHUT_RDWR)
        return Response()

    bucket.put_object(Key="a", Body=DATA)
    s3.meddle = break_off
    assert stores.read_bytes(f"{s3.url}/a") == DATA


def test_a_file_that_stays_in_a_removed_folder_is_a_fault(s3, bucket):
    bucket.put_object(Key="a/b")
    refusal = "<DeleteResult><Error><Key>a/b</Key><Code>AccessDenied</Code></Error></DeleteResult>"
    s3.meddle = lambda request: "delete" in request.args and Response(refusal)
    assert_fault(stores.remove_tree, f"{s3.url}/a", match="AccessDenied")


def test_s3_lists_odd_names_and_no_folder_markers(s3, bucket):
    for key in ("a/", "a/b/", "a/b/c d+%41", "a/模型 #1", "ab"):
        bucket.put_object(Key=key)
    assert sorted(stores.list_names(f"{s3.url}/a")) == ["b", "模型 #1"]
    assert sorted(stores.list_names(s3.url)) == ["a", "ab"]
    listed = stores.list_files(f"{s3.url}/a")
    assert sorted(listed) == ["b/c d+%41", "模型 #1"]
    assert all(stores.stat(f"{s3.url}/a/{n}").version == listed[n].version for n in listed)
    assert stores.stat(f"{s3.url}/a") is stores.stat(s3.url) is None
    with pytest.raises(FileNotFoundError):
        stores.duplicate(f"{s3.url}/absent", f"{s3.url}/b")


def test_a_public_bucket_needs_no_credentials(s3, bucket, tmp_path, monkeypatch):
    bucket.put_object(Key="a", Body=DATA, ACL="public-read")
    monkeypatch.setenv("HOME", str(tmp_path))
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_DEFAULT_REGION"):
        monkeypatch.delenv(name)
    assert stores.read_bytes(f"{s3.url}/a") == DATA
    assert "Authorization" not in s3.requests[0].headers


def test_the_bucket_goes_in_the_path_unless_the_profile_says_otherwise(s3, bucket, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", s3.endpoint.replace("127.0.0.1", "localhost"))
    stores.write_bytes(f"{s3.url}/a", DATA)
    assert [request.path for request in s3.requests] == [f"/{bucket.name}/a"]


def ignore_conditions(request):
    for header in ("HTTP_IF_MATCH", "HTTP_IF_NONE_MATCH"):
        request.environ.pop(header, None)


def refuse_conditions(request):
    return (request.if_match or request.if_none_match) and s3_error(400, "NotImplemented")


def fail_every_match(request):
    return request.if_match and s3_error(412, "PreconditionFailed")


KINDS_OF_S3 = [lambda _: None, ignore_conditions, refuse_conditions, fail_every_match]


@pytest.mark.parametrize("meddle", KINDS_OF_S3)
def test_one_of_several_sweeps_that_start_together_gets_the_lease(s3, meddle, monkeypatch):
    s3.meddle, output = meddle, Output(f"{s3.url}/out")
    with lock.hold(output):
        pass
    together, is_alive = threading.Barrier(3), lock._is_alive
    monkeypatch.setattr(lock, "_is_alive", lambda holder: together.wait(60) < 0 or is_alive(holder))
    with ExitStack() as held, ThreadPoolExecutor(3) as pool:
        tries = [pool.submit(held.enter_context, lock.hold(output)) for _ in range(3)]
        refusals = [error for each in tries if (error := each.exception())]
    assert [type(error) for error in refusals] == [gearsweep.UsageError] * 2
    assert stores.read_bytes(output.lock) == b""


RIVAL = json.dumps({"host": "elsewhere", "pid": 1, "token": "t", "renewed": 0}).encode()


@pytest.mark.parametrize("meddle", KINDS_OF_S3)
def test_a_lost_lease_is_not_released(s3, meddle):
    s3.meddle, output = meddle, Output(f"{s3.url}/out")
    with lock.hold(output):
        stores.write_bytes(output.lock, RIVAL)
    assert stores.read_bytes(output.lock) == RIVAL


def test_a_lease_that_is_lost_during_a_renewal_is_left_alone(s3, bucket, monkeypatch):
    def take_over(request):
        if request.method == "PUT":
            s3.meddle = lambda _: None
            bucket.put_object(Key="out/.gearsweep/lock", Body=RIVAL)

    output = Output(f"{s3.url}/out")
    monkeypatch.setattr(lock, "_RENEW_SECONDS", 0.01)
    with lock.hold(output) as held:
        s3.meddle = take_over
        wait_until(lambda: held.is_lost)
        with pytest.raises(OSError, match="lost its lease"):
            held.confirm()
    assert stores.read_bytes(output.lock) == RIVAL


@pytest.mark.parametrize("is_public", [True, False])
def test_gcs_gets_credentials_only_if_it_wants_them(is_public, monkeypatch):
    tokens, real = [], fs.GcsFileSystem

    def answer(request):
        tokens.append(request.headers.get("Authorization"))
        if request.args.get("alt") == "media":
            return Response(b"abc").make_conditional(request, True, complete_length=3)
        found = {"name": "a", "size": "3", "updated": "2020-01-01T00:00:00Z"}
        return Response(json.dumps(found), 200 if is_public or tokens[-1] else 401)

    def on_loopback(anonymous=False, **options):
        expiry = datetime.now() + timedelta(days=1)
        token = {} if anonymous else {"access_token": "t", "credential_token_expiration": expiry}
        host = server.removeprefix("http://")
        return real(anonymous=anonymous, scheme="http", endpoint_override=host, **token, **options)

    monkeypatch.setattr(fs, "GcsFileSystem", on_loopback)
    url = f"gs://b{os.urandom(4).hex()}/a"
    with serving(answer) as server:
        assert stores.stat(url).size == 3
        assert stores.read_bytes(url) == b"abc"
    assert tokens[0] is None
    assert set(tokens[1:]) == {None if is_public else "Bearer t"}


@pytest.mark.parametrize(
    "url",
    [
        "sftp://ann@host:22/zoo",
        "sftp://ann@host:22/zoo@2",
        "s3://bucket/12:30/a@2x.onnx",
        "http://[::1]:80/a@1/b.onnx",
        "https://host:8443/a@1/b.onnx",
        "hf://org/repo@refs/pr/1/a.onnx",
        "abfs://container@account/zoo",
    ],
)
def test_a_url_may_name_a_user_a_port_or_a_revision(url):
    assert locate(url) == url


@pytest.mark.parametrize(
    "url",
    [
        "sftp://ann:secret@host/zoo",
        "sftp://ann:/secret@host/zoo",
        "ftp://a@b:secret@host",
        "https://secret@host/a",
        "https://ann:my/secret@host/a",
        "https://host/a?key=secret",
        "s3://KEY:my/secret/key@bucket/a",
        "S3://KEY:12/secret@bucket/a",
        "hf://ann:secret@org/repo",
        "abfs://container:my/secret==@account/zoo",
    ],
)
def test_a_secret_in_a_url_is_refused_and_not_repeated(url):
    with pytest.raises(gearsweep.UsageError, match="credentials") as caught:
        locate(url)
    assert "secret" not in str(caught.value)


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({"cpu/cpu.cfs_quota_us": "250000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 3),
        ({"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, 8),
        ({"cpu.max": "150000 100000\n"}, 2),
        ({"cpu.max": "max 100000\n"}, 8),
    ],
)
def test_a_cpu_quota_limits_the_cores(files, cores, tmp_path, monkeypatch):
    for name, text in files.items():
        write(tmp_path / name, text)
    monkeypatch.setattr(machine, "_CGROUP", str(tmp_path))
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(8), raising=False)
    monkeypatch.setattr(os, "cpu_count", lambda: 8)
    assert machine.cores() == cores
