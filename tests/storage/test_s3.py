"""Object storage, against an S3 server on loopback."""

import gc
import http.server
import signal
import subprocess
import sys
import threading
import tracemalloc
from functools import partial
from types import SimpleNamespace

import fsspec
import pytest
import s3fs

from benchmarks.s3_server import S3Server
from resumable import CheckpointError, CorruptError, ResumeWarning, Run, UnsupportedError
from resumable._storage import locate
from tests.run import job
from tests.support import run_python

from .states import MIB, holding, stored
from .web import Proxy, Tls


@pytest.fixture
def requests(monkeypatch):
    """Each call that s3fs makes, as (operation, arguments). A test may add hooks that run before each."""

    class Log(list):
        hooks = ()

    log, call = Log(), s3fs.S3FileSystem._call_s3

    async def logged(self, method, *lists, **arguments):
        log.append((method, {key: value for key, value in arguments.items() if key != "Body"}))
        for hook in log.hooks:
            hook(*log[-1])
        return await call(self, method, *lists, **arguments)

    monkeypatch.setattr(s3fs.S3FileSystem, "_call_s3", logged)
    monkeypatch.setattr(s3fs.S3FileSystem, "call_s3", fsspec.asyn.sync_wrapper(logged))
    s3fs.S3FileSystem.clear_instance_cache()
    yield log
    s3fs.S3FileSystem.clear_instance_cache()


@pytest.mark.parametrize("background", [False, True])
def test_a_state_round_trips_and_is_the_same_file_as_on_disk(server, bucket, tmp_path, background):
    state = holding(7, 20)
    state.save(f"{bucket}/a/c[1]*.safetensors", background=background, storage_options=server.options)
    state.save(tmp_path / "local")
    assert stored(f"{bucket}/a/c[1]*.safetensors", server, 20) == 7
    with server.client.open(f"{bucket}/a/c[1]*.safetensors") as file:
        assert file.read() == (tmp_path / "local").read_bytes()


def test_only_an_absent_object_is_missing(server, bucket):
    assert not holding(0).load(f"{bucket}/absent", missing_ok=True, storage_options=server.options).found
    with pytest.raises(FileNotFoundError, match="absent"):
        holding(0).load(f"{bucket}/absent", storage_options=server.options)
    no_bucket = PermissionError if server.is_real else FileNotFoundError  # SeaweedFS refuses to make one.
    with pytest.raises(no_bucket, match=r"Cannot save.*bucket"):
        holding(0).save(f"{bucket}-typo/c", storage_options=server.options)
    server.client.pipe_file(f"{bucket}/empty", b"")
    with pytest.raises(CorruptError):
        holding(0).load(f"{bucket}/empty", missing_ok=True, storage_options=server.options)


def test_another_clients_writes_are_seen_in_spite_of_cached_listings(server, bucket, tmp_path):
    holding(1).save(f"{bucket}/c", storage_options=server.options)
    assert locate(bucket, server.options).names() == ["c"]
    holding(2, 1).save(tmp_path / "c")
    for name in "c", "d":
        server.client.put_file(tmp_path / "c", f"{bucket}/{name}")
    assert stored(f"{bucket}/d", server, 1) == stored(f"{bucket}/c", server, 1) == 2


@pytest.mark.parametrize("protocol", ["s3", "memory"])
def test_names_are_never_taken_for_globs(server, bucket, protocol):
    folder = locate(bucket, server.options) if protocol == "s3" else locate(bucket.replace("s3", "memory", 1))
    for name in "c1", "c[1]", "d1/x", "d[1]/x", "d[1]/deep/y":
        with folder.child(name).create(size=1, durable=True) as write:
            write(b"x")
    for name in "c[1]", "d[1]", "absent":
        folder.child(name).remove()
    assert folder.names() == ["c1", "d1"]


@pytest.mark.parametrize("protocol", ["s3", "memory"])
@pytest.mark.parametrize("mebibytes", [1, 20])
@pytest.mark.sampled(2)
def test_a_write_that_is_interrupted_commits_nothing(server, bucket, protocol, mebibytes):
    url, options = (bucket, server.options) if protocol == "s3" else (bucket.replace("s3", "memory", 1), None)
    holding(1).save(f"{url}/c", storage_options=options)
    with pytest.raises(KeyboardInterrupt), locate(f"{url}/c", options).create(size=30 * MIB, durable=True) as write:
        write(bytes(mebibytes * MIB))
        raise KeyboardInterrupt
    del write
    gc.collect()
    state = holding(0)
    state.load(f"{url}/c", storage_options=options)
    assert state.data.tolist() == [1]
    assert locate(url, options).names() == ["c"]
    assert server.unfinished_uploads(bucket) == []


def test_a_connection_lost_mid_upload_leaves_the_old_checkpoint(server, bucket, requests):
    def cut(method, arguments):
        if arguments.get("PartNumber") == 2:
            raise ConnectionResetError(104, "Connection reset by peer")

    holding(1).save(f"{bucket}/c", storage_options=server.options)
    requests.hooks = [cut]
    with pytest.raises(OSError, match="earlier checkpoint is intact"):
        holding(2, 20).save(f"{bucket}/c", storage_options=server.options)
    assert stored(f"{bucket}/c", server) == 1
    assert server.unfinished_uploads(bucket) == []


def test_a_server_that_dies_mid_upload_raises_and_is_never_taken_for_an_empty_folder(server, requests):
    def kill(method, arguments):
        if arguments.get("PartNumber") == 2:
            doomed.process.kill()
            doomed.process.wait()

    with S3Server() as doomed:
        url = f"{doomed.new_bucket()}/run"
        requests.hooks = [kill]
        run = Run(url, holding(1, 20), storage_options=doomed.options)
        with pytest.raises(OSError, match=f"Cannot save.*{url}/ckpt"), run:
            requests.clear()
            run.save()
        assert not {"complete_multipart_upload", "put_object", "delete_object"} & {method for method, _ in requests}
        with pytest.raises(OSError, match="Cannot read"):
            run.resume()
        with pytest.raises(OSError, match="Cannot read"):
            holding(0).load(f"{url}/c", missing_ok=True, storage_options=doomed.options)


@pytest.fixture
def https(server, tmp_path):
    with Tls(server, tmp_path) as front:
        yield front


@pytest.mark.parametrize("secure", [False, True])
@pytest.mark.slow
def test_an_upload_needs_little_memory_and_a_load_fetches_each_byte_once(server, https, bucket, requests, secure):
    def stall(method, arguments):
        """While the server reads nothing, the HTTP client holds a copy of every part that is on its way."""
        if arguments.get("PartNumber") == 1:
            server.process.send_signal(signal.SIGSTOP)
            threading.Timer(1, server.process.send_signal, [signal.SIGCONT]).start()

    state, options = holding(3, 96), (https if secure else server).options
    holding(0).save(f"{bucket}/c", storage_options=options)  # The client is built here.
    requests.hooks = [stall]
    tracemalloc.start()
    try:
        state.save(f"{bucket}/c", storage_options=options)
        assert tracemalloc.get_traced_memory()[1] < 64_000_000
    finally:
        tracemalloc.stop()
    assert stored(f"{bucket}/c", server, 96) == 3
    ranges = [arguments["Range"][6:].split("-") for method, arguments in requests if method == "get_object"]
    assert sum(int(last) + 1 - int(first) for first, last in ranges) == server.client.size(f"{bucket}/c")


def test_opening_a_run_downloads_little_of_each_checkpoint(server, bucket, requests):
    with Run(f"{bucket}/run", holding(3, 9), storage_options=server.options) as run:
        run.save()
    assert Run(f"{bucket}/run", holding(0, 9), storage_options=server.options).latest
    ranges = [arguments["Range"][6:].split("-") for method, arguments in requests if method == "get_object"]
    assert 0 < sum(int(last) + 1 - int(first) for first, last in ranges) < MIB


def test_a_file_is_not_saved_over_a_folder(server, bucket):
    with Run(f"{bucket}/run", holding(3), storage_options=server.options) as run:
        run.save()
    with pytest.raises(IsADirectoryError):
        holding(4).save(f"{bucket}/run", storage_options=server.options)
    assert Run(f"{bucket}/run", holding(0), storage_options=server.options).resume().found


def test_an_object_replaced_during_a_read_is_an_io_fault_and_not_a_mixture(server, bucket):
    server.client.pipe_file(f"{bucket}/c", b"a" * 9 * MIB)
    source = locate(f"{bucket}/c", server.options).open()
    assert source.read(0, 1) == b"a"
    server.client.pipe_file(f"{bucket}/c", b"b" * 9 * MIB)
    with pytest.raises(OSError, match="replacing the file"):
        source.read(8 * MIB, 1)
    source.close()


def test_a_run_prunes_falls_back_and_notices_a_second_writer(server, bucket):
    def opened():
        return Run(f"{bucket}/run[1]", holding(0), keep_last=2, every_steps=1, storage_options=server.options)

    with opened() as first:
        for _ in range(3):
            first.step()
    assert len(server.client.ls(f"{bucket}/run[1]")) == 2
    server.client.pipe_file(first.latest, b"damaged")
    with opened() as second:
        with pytest.warns(ResumeWarning, match="damaged"):
            second.resume()
        assert second.state.step == 2
        second.step()
    with pytest.raises(CheckpointError, match="Another Run is writing"):
        first.save()
    assert second.resume().exact


def test_a_run_clears_away_the_upload_of_its_killed_predecessor_and_no_other(server, bucket):
    keys = ["run/ckpt-000001-step5-0123abcd.safetensors", "run/dataset.tar"]
    for key in keys:
        server.client.call_s3("create_multipart_upload", Bucket=bucket.removeprefix("s3://"), Key=key)
    with Run(f"{bucket}/run", holding(0), storage_options=server.options) as run:
        run.save()
    assert server.unfinished_uploads(bucket) == keys[1:]


def test_a_background_upload_is_finished_at_exit(server, bucket):
    script = (
        "import torch, resumable\n"
        "state = resumable.ResumableState(data=torch.arange(5 * 2**20 + 1, dtype=torch.int32) + 4)\n"
        f"state.save('{bucket}/c', background=True, storage_options={server.options!r})"
    )
    assert run_python(script).stderr == ""
    assert stored(f"{bucket}/c", server, 20) == 4


def test_the_command_line_reads_from_s3(server, bucket):
    holding(1).save(f"{bucket}/c", storage_options=server.options)
    command = [sys.executable, "-m", "resumable", "verify", f"{bucket}/c"]
    assert subprocess.run(command, env=server.environment()).returncode == 0


@pytest.mark.slow
def test_a_job_killed_four_times_on_s3_ends_like_an_unbroken_one(server, bucket, tmp_path):
    job.train(tmp_path, epochs=5, workers=0)
    job.preempt(f"{bucket}/run", epochs=5, kills=4, storage_options=server.options)
    assert job.outcome(f"{bucket}/run", server.options) == job.outcome(tmp_path)


def test_a_cache_in_the_url_never_serves_a_replaced_checkpoint(server, bucket):
    state = holding(0)
    for value in 1, 2:
        holding(value).save(f"simplecache::{bucket}/c", storage_options={"s3": server.options})
        state.load(f"simplecache::{bucket}/c", storage_options={"s3": server.options})
        assert state.data.tolist() == [value]


def test_a_web_server_need_not_serve_ranges(tmp_path):
    holding(5, 10).save(tmp_path / "c")
    handler = partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as web:
        threading.Thread(target=web.serve_forever, daemon=True).start()
        try:
            assert stored(f"http://127.0.0.1:{web.server_port}/c", SimpleNamespace(options=None), 10) == 5
        finally:
            web.shutdown()


def test_an_unknown_protocol_names_the_cure():
    with pytest.raises(UnsupportedError, match="install its fsspec package"):
        holding(0).save("s4://bucket/c")


def test_requester_pays_reaches_every_request_also_where_s3fs_leaves_it_to_the_caller(server, bucket, monkeypatch):
    def as_before_2026_9(self, method, *lists, **arguments):
        merged = {key: value for some in (self.s3_additional_kwargs, *lists, arguments) for key, value in some.items()}
        return self._filter_kwargs(method, merged)

    monkeypatch.setattr(s3fs.S3FileSystem, "_get_s3_method_kwargs", as_before_2026_9)
    with Proxy(server) as proxy:
        proxy.options["requester_pays"] = True
        holding(1, 6).save(f"{bucket}/c", storage_options=proxy.options)
        assert stored(f"{bucket}/c", proxy, 6) == 1
    sent = {(r.method, r.headers["x-amz-request-payer"]) for r in proxy.requests if r.path.endswith("/c")}
    transfers = {(method, payer) for method, payer in sent if method != "HEAD"}  # That one is s3fs's own.
    assert transfers == {("PUT", "requester"), ("POST", "requester"), ("GET", "requester")}
