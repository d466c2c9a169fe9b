"""S3, beside boto3's managed transfer of the same bytes. The server is on loopback and shares the cores.

It runs only if `SEAWEEDFS` names that server's program. boto3 has its default transfer settings, and requests are
counted in the client.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterator
from functools import partial
from unittest import mock

import boto3
import fsspec
import torch

from resumable import ResumableState, Run

from ..s3_server import ENVIRONMENT, S3Server
from .results import OURS, Result, Target
from .timing import interleave, scratch, seconds
from .workload import Gpt, Setup, fresh_job, trained_job

BOTO = "boto3"
_CHECKPOINTS = 40


def measure(setup: Setup) -> Iterator[Result]:
    with mock.patch.dict(os.environ, ENVIRONMENT), S3Server() as server:
        if server.is_real:
            yield from _transfers(setup, server)
        else:
            print(
                "S3 transfers are timed only against a real server: install micromamba, and run `make bench-s3`.",
                file=sys.stderr,
            )
        yield _opening(server)


def _transfers(setup: Setup, server: S3Server) -> Iterator[Result]:
    options = {**server.options, "config_kwargs": {}}  # With the usual retries, as boto3 has.
    client = boto3.client(
        "s3",
        endpoint_url=options["endpoint_url"],
        aws_access_key_id=options["key"],
        aws_secret_access_key=options["secret"],
    )
    job = trained_job(Gpt(setup.size).to(setup.device))
    state = ResumableState(job.model, job.optimizer)

    def upload(send: Callable[[str], object]) -> float:
        url = server.new_bucket()
        try:
            return seconds(lambda: send(url))
        finally:
            server.client.rm(url, recursive=True)  # Only this gives the server's disk back at once.

    def save(url: str) -> None:
        state.save(f"{url}/c", storage_options=options)

    with scratch(setup.folder) as path:
        state.save(path)
        savers = {OURS: save, BOTO: lambda url: client.upload_file(path, url.removeprefix("s3://"), "c")}
        samples = interleave({name: partial(upload, send) for name, send in savers.items()}, setup.rounds)
    yield Result("s3-save", "Save to S3", samples).compare("Save to S3, against boto3's `upload_file`", BOTO, 1.0)

    save(url := server.new_bucket())

    def fetch(*, downloads: bool, loads: bool) -> float:
        def work() -> None:
            if downloads:
                client.download_file(url.removeprefix("s3://"), "c", path)
            if loads and downloads:
                fresh.load(path)
            elif loads:
                fresh.load(f"{url}/c", storage_options=options)

        fresh = ResumableState(job.model, fresh_job(job.model).optimizer)
        with scratch(setup.folder) as path:
            return seconds(work)

    trials = {
        OURS: partial(fetch, downloads=False, loads=True),
        BOTO: partial(fetch, downloads=True, loads=False),
        f"{BOTO}, and then a load of its file": partial(fetch, downloads=True, loads=True),
    }
    loading = Result("s3-load", "Load from S3", interleave(trials, setup.rounds))
    yield loading.compare("Verified load from S3, against boto3's `download_file` alone", BOTO, 1.0)


def _opening(server: S3Server) -> Result:
    folder = f"{server.new_bucket()}/run"

    def opened() -> Run:
        # Large enough that a checkpoint's header and its checksums come in two requests.
        state = ResumableState(weights=torch.zeros(300_000))
        return Run(folder, state, every_steps=1, keep_last=None, storage_options=server.options)

    with opened() as run:
        for _ in range(_CHECKPOINTS):
            run.step()
    requests = []
    # fsspec hands out one client for equal options.
    fsspec.filesystem("s3", **server.options).s3.meta.events.register("before-send.s3", lambda **_: requests.append(1))
    with opened() as run:
        run.resume()
    work = f"Opening and resuming an S3 run of {_CHECKPOINTS} checkpoints"
    return Result("s3-open", work, {OURS: [len(requests)]}, "requests", [Target(work, len(requests), 100, " requests")])
