"""Real ranks over gloo on loopback, forked from a server that has imported torch once."""

import datetime
import multiprocessing
import os
import pickle
import traceback
import warnings

import pytest
import torch
import torch.distributed as dist

from resumable import ResumeWarning

CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(
    [
        "torch._dynamo",
        "torch.distributed.checkpoint",
        "torch.distributed.fsdp",
        "torch.distributed.optim",
        "resumable._run",
        "resumable._load",
        "pytest",
    ]
)


def _rank_main(function, arguments, rank, size, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    if not hasattr(torch.cpu.Stream, "record_event"):  # FSDP2 calls these, and torch 2.6 lacks them on the CPU.
        torch.cpu.Stream.record_event = torch.cpu.Stream.wait_event = lambda *_: None
    warnings.simplefilter("error", ResumeWarning)
    store = dist.FileStore(str(folder / "store"), size)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=size, timeout=datetime.timedelta(seconds=90))
    try:
        outcome = function(*arguments)
    except BaseException as error:
        error.trace = traceback.format_exc()
        outcome = error
    (folder / str(rank)).write_bytes(pickle.dumps(outcome))
    if not isinstance(outcome, RuntimeError):  # Which is what a lost peer raises.
        dist.barrier()
    os._exit(0)


@pytest.fixture
def ranks(tmp_path_factory):
    """`ranks(n, function, ...)` gives each rank's result. With `errors=True`, or its exception, or None if it died."""

    def run(size, function, *arguments, errors=False):
        folder = tmp_path_factory.mktemp("ranks")
        processes = [
            CONTEXT.Process(target=_rank_main, args=(function, arguments, r, size, folder)) for r in range(size)
        ]
        for process in processes:
            process.start()
        for process in processes:
            process.join(120)
        hung = [process for process in processes if process.is_alive()]
        for process in hung:
            process.kill()
        assert not hung
        files = [folder / str(rank) for rank in range(size)]
        outcomes = [pickle.loads(file.read_bytes()) if file.exists() else None for file in files]
        if not errors:
            assert not (traces := [o.trace for o in outcomes if hasattr(o, "trace")]), traces[0]
            assert all(file.exists() for file in files)
        return outcomes

    return run
