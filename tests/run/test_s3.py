"""Runs on an S3 server."""

import math

import pytest
import torch

import resumable
from resumable import ResumableState, ResumeWarning, Run
from resumable._format.tensorfile import TensorFile
from tests.storage.test_s3 import requests

from .small import learn, small

__all__ = ["requests"]


def test_rules_rollback_fingerprints_and_looking(server, bucket):
    url, storage = f"{bucket}/run", {"storage_options": server.options}
    assert not small().load(url, missing_ok=True, **storage).found
    with Run(url, small(), keep_last=1, keep_best="val", keep_every=3, verify=True, **storage) as run:
        for value in 2, 1, 3, 4:
            run.step()
            run.state.log(val=value)
            run.save()
        learn(run.state)
        run.step()
    with Run(url, small(), keep_last=1, verify=True, **storage) as run:
        run.resume()
        learn(run.state)
        run.step()
        assert run.verified
        run.state.model.head.bias.data.fill_(math.inf)
        run.save()
        assert run.rollback().exact
    records = resumable.checkpoints(url, **storage)
    assert [(r.step, r.best, r.finite) for r in records][::3] == [(2, True, True), (5, False, False)]
    assert [r.size for r in records] == [server.client.size(r.path) for r in records]
    assert resumable.read(records[1], **storage)["step"] == 3
    with pytest.warns(ResumeWarning, match="not finite"):
        assert resumable.history(url, **storage) == {"val": [(1, 2), (2, 1), (3, 3), (4, 4)]}


def test_a_bucket_that_is_not_there_is_an_error_on_entry(server):
    with (
        pytest.raises(OSError, match="s3://absent/run"),
        Run("s3://absent/run", small(), storage_options=server.options),
    ):
        pytest.fail("The block was entered.")


def test_a_run_of_forty_checkpoints_opens_in_few_requests(server, bucket, requests, tmp_path):
    def build():
        return ResumableState(data=torch.zeros(300_000))  # Its header and its checksums lie far apart.

    with Run(tmp_path, build(), every_steps=1, keep_last=None) as run:
        for _ in range(40):
            run.step()
    server.client.pipe({f"{bucket}/run/{path.name}": path.read_bytes() for path in tmp_path.iterdir()})
    requests.clear()
    with Run(f"{bucket}/run", build(), storage_options=server.options) as run:
        assert run.resume().exact
        opening = len(requests)
        assert len(run.checkpoints) == 40
    assert opening <= 30 and len(requests) <= 100
    requests.clear()
    assert len(resumable.checkpoints(f"{bucket}/run", storage_options=server.options)) == 40
    assert len(requests) <= 100


def test_a_folder_whose_checkpoint_is_pruned_during_a_read_gives_the_next(server, bucket):
    state = ResumableState(data=torch.zeros(1_000_000))
    with Run(f"{bucket}/run", state, keep_last=None, every_steps=1, storage_options=server.options) as run:
        run.step()
        run.step()
    older, newer = run.checkpoints
    upcoming = server.client.cat_file(newer)
    server.client.rm_file(newer)
    verify = TensorFile.verify

    def prune_first(file):
        if server.client.exists(older):
            server.client.pipe_file(newer, upcoming)
            server.client.rm_file(older)
        verify(file)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(TensorFile, "verify", prune_first)
        assert resumable.read(f"{bucket}/run", storage_options=server.options)["step"] == 2
