"""S3 through a proxy that drops connections, throttles and counts."""

import itertools
import os
import signal
import threading

import pytest
import torch
from torch import nn

from resumable import ResumableState, Run
from resumable._opening import open_snapshot
from resumable._storage import locate

from ..distributed.conftest import CONTEXT, ranks  # noqa: F401
from .states import MIB, holding, stored
from .ways import alone, state_at, whole_step
from .web import Answer, Proxy

SLOW_DOWN = Answer(503, b"<Error><Code>SlowDown</Code><Message>Please reduce your request rate.</Message></Error>")


@pytest.fixture
def proxy(server):
    with Proxy(server) as proxy:
        yield proxy


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr("s3fs.S3FileSystem.retries", 1)


def is_commit(request):
    return request.method == "POST" and "uploadId" in request.query


@pytest.mark.parametrize("fault", ["drop", "throttle", "cut"])
@pytest.mark.sampled(2)
def test_a_fault_in_the_first_try_of_every_request_is_retried(server, bucket, proxy, fault):
    tried = set()

    def rule(request):
        key = request.method, request.target, request.headers["Range"]
        if key in tried:
            return proxy.forward(request)
        tried.add(key)
        if fault != "cut":
            return SLOW_DOWN if fault == "throttle" and request.method != "HEAD" else None
        answer = proxy.forward(request)
        answer.cut_at = len(answer.body) * 3 // 4 if len(answer.body) > MIB else None
        return answer

    proxy.rule = rule
    holding(3, 12).save(f"{bucket}/c", storage_options=proxy.options)
    assert stored(f"{bucket}/c", proxy, 12) == 3
    assert server.unfinished_uploads(bucket) == []


def test_a_load_that_loses_the_network_at_any_request_changes_nothing(server, bucket, proxy, impatient):
    holding(3, 18).save(f"{bucket}/c", storage_options=server.options)
    state = holding(0, 18)
    for served in itertools.count():
        proxy.requests.clear()
        proxy.rule = lambda request, served=served: proxy.forward(request) if len(proxy.requests) <= served else None
        try:
            state.load(f"{bucket}/c", missing_ok=True, storage_options=proxy.options)
            break
        except OSError as error:
            assert "Cannot read" in str(error) and not isinstance(error, FileNotFoundError)
            assert torch.equal(state.data, holding(0, 18).data)
    assert served > 4 and torch.equal(state.data, holding(3, 18).data)


@pytest.mark.parametrize("mebibytes", [0, 6])
def test_a_commit_whose_answer_is_lost_does_not_call_the_old_checkpoint_intact(
    server, bucket, proxy, impatient, mebibytes
):
    def lose_the_answer(request):
        answer = proxy.forward(request)
        return None if is_commit(request) or (request.method == "PUT" and not request.query) else answer

    holding(1).save(f"{bucket}/c", storage_options=server.options)
    proxy.rule = lose_the_answer
    with pytest.raises(OSError, match="earlier checkpoint or the new one"):
        holding(2, mebibytes).save(f"{bucket}/c", storage_options=proxy.options)
    assert stored(f"{bucket}/c", server, mebibytes) == 2


def test_parts_are_equal_as_r2_demands_and_travel_together(bucket, proxy):
    together = threading.Barrier(4, timeout=60)

    def rule(request):
        if "partNumber" in request.query:
            together.wait()
        return proxy.forward(request)

    proxy.rule = rule
    state = ResumableState(**{f"t{n}": torch.zeros(n * 100_003) for n in range(10)})
    state.save(f"{bucket}/c", storage_options=proxy.options)
    sizes = {int(r.query["partNumber"]): len(r.body) for r in proxy.requests if "partNumber" in r.query}
    assert sizes[1] == sizes[2] == sizes[3] > sizes[4]


def test_announced_reads_travel_together_whatever_the_number_of_cores(server, bucket, proxy):
    server.client.pipe_file(f"{bucket}/c", bytes(range(256)) * (40 * MIB // 256))
    source = locate(f"{bucket}/c", proxy.options).open()
    together = threading.Barrier(10, timeout=60)
    proxy.rule = lambda request: (together.wait(), proxy.forward(request))[1]
    offsets = range(MIB + 7, 40 * MIB, 4 * MIB)
    source.expect((offset, 2) for offset in offsets)
    assert [source.read(offset, 2) for offset in offsets] == [b"\7\10"] * 10
    source.close()


def test_a_listed_file_is_opened_in_two_requests(server, bucket, proxy):
    ResumableState(nn.Linear(600, 600)).save(f"{bucket}/c", storage_options=server.options)
    (child,) = locate(bucket, proxy.options).children()
    with open_snapshot(child):
        assert child.size() == server.client.size(f"{bucket}/c") > MIB
    assert len(proxy.requests) == 1 + 2


def test_the_users_settings_reach_the_upload(bucket, proxy):
    options = {**proxy.options, "s3_additional_kwargs": {"acl": "private", "Metadata": {"team": "vision"}}}
    for mebibytes in 0, 6:
        holding(1, mebibytes).save(f"{bucket}/c", storage_options=options)
    starts = [r for r in proxy.requests if "uploads" in r.query or (r.method == "PUT" and not r.query)]
    assert [(r.headers["x-amz-acl"], r.headers["x-amz-meta-team"]) for r in starts] == [("private", "vision")] * 2


def test_listings_that_come_in_pages_are_read_to_the_end(server, bucket, proxy):
    paged = {**proxy.options, "s3_additional_kwargs": {"MaxKeys": 2, "MaxUploads": 2}}
    with Run(f"{bucket}/run", ResumableState(), every_steps=1, keep_last=None, storage_options=server.options) as run:
        for _ in range(7):
            run.step()
    for number in range(1, 6):
        key = f"run/ckpt-00000{number}-step0-0123abcd.safetensors"
        server.client.call_s3("create_multipart_upload", Bucket=bucket.removeprefix("s3://"), Key=key)
    with Run(f"{bucket}/run", ResumableState(), keep_last=1, storage_options=paged) as run:
        run.resume()
        assert run.state.step == 7
        run.save()
    assert any("continuation-token" in request.query for request in proxy.requests)
    assert len(server.client.ls(f"{bucket}/run")) == 1 and server.unfinished_uploads(bucket) == []


def save_in_run(folder, value, options, environment):
    os.environ.update(environment)
    with Run(folder, holding(0, 12), keep_last=1, storage_options=options) as run:
        run.resume()
        run.state.data += value - int(run.state.data[0])
        run.save()


@pytest.mark.slow
def test_a_kill_during_a_multipart_upload_loses_nothing_and_is_cleared_away(server, bucket, proxy):
    def kill(request):
        if request.query.get("partNumber") == "2":
            os.kill(writer.pid, signal.SIGKILL)
        return proxy.forward(request)

    folder = f"{bucket}/run"
    save_in_run(folder, 1, server.options, {})
    proxy.rule = kill
    writer = CONTEXT.Process(target=save_in_run, args=(folder, 2, proxy.options, dict(os.environ)))
    writer.start()
    writer.join()
    assert writer.exitcode == -signal.SIGKILL and len(server.unfinished_uploads(bucket)) == 1
    assert stored(Run(folder, ResumableState(), storage_options=server.options).latest, server, 12) == 1
    save_in_run(folder, 3, server.options, {})
    assert server.unfinished_uploads(bucket) == []


def save_shards_twice(url, options, environment):
    os.environ.update(environment)
    for step in 1, 2:
        state_at(step).save(url, storage_options=options)


@pytest.mark.slow
def test_two_ranks_replace_a_sharded_checkpoint(server, bucket, ranks):  # noqa: F811
    ranks(2, save_shards_twice, f"{bucket}/c", server.options, dict(os.environ))
    state = alone()
    state.load(f"{bucket}/c", storage_options=server.options)
    assert whole_step(state) == 2 and len(locate(f"{bucket}/c", server.options).names()) == 2
