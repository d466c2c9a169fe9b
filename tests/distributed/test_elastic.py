import contextlib
import io
import os
import runpy
import socket
import subprocess
import sys
from unittest import mock

import pytest
import torch

from ..support import ROOT

EXAMPLE = ROOT / "examples/elastic.py"

pytestmark = pytest.mark.skipif(
    not hasattr(torch.cpu.Stream, "record_event"), reason="this torch cannot run FSDP2 on the CPU"
)


def one_attempt(attempt, *arguments):
    """The example on ranks that are connected already."""
    main = runpy.run_path(EXAMPLE)["main"]
    main.__globals__["join_ranks"] = lambda attempt: None
    os.environ["TORCHELASTIC_RESTART_COUNT"], sys.argv = str(attempt), ["elastic.py", *map(str, arguments)]
    with mock.patch("torch.distributed.destroy_process_group"), contextlib.redirect_stdout(io.StringIO()) as output:
        main()
    return output.getvalue().splitlines()


def assert_resumed_exactly(broken, unbroken):
    assert broken[-2].startswith("Attempt 1 starts") and broken[-2].endswith("Resumed exactly.")
    assert broken[-1] == unbroken[-1] and broken[-1].startswith("Final weights")


@pytest.mark.slow
def test_the_example_loses_a_worker_and_ends_with_an_unbroken_runs_weights(ranks, tmp_path):
    survivor, lost = ranks(2, one_attempt, 0, tmp_path / "b", "--lose-worker-at=13", errors=True)
    assert isinstance(survivor, RuntimeError) and lost is None
    assert_resumed_exactly(ranks(2, one_attempt, 1, tmp_path / "b")[0], ranks(2, one_attempt, 0, tmp_path / "a")[0])


def torchrun(*arguments):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--max-restarts=1"]
    command = [*launcher, "--master-addr=127.0.0.1", f"--master-port={port}", EXAMPLE, *arguments]
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    result = subprocess.run(command, capture_output=True, text=True, env=environment, timeout=300)
    assert result.returncode == 0, result.stderr
    return result.stdout.splitlines()


@pytest.mark.slow
def test_torchrun_restarts_the_example(tmp_path):
    assert_resumed_exactly(torchrun(tmp_path / "b", "--lose-worker-at=13"), torchrun(tmp_path / "a"))
