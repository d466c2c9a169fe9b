import os
import socket
import subprocess
import sys

import pytest
import torch

from ..support import ROOT


def torchrun(*arguments):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--max-restarts=1"]
    command = [*launcher, "--master-addr=127.0.0.1", f"--master-port={port}", ROOT / "examples/elastic.py", *arguments]
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    result = subprocess.run(command, capture_output=True, text=True, env=environment, timeout=300)
    assert result.returncode == 0, result.stderr
    return result.stdout.splitlines()


@pytest.mark.skipif(not hasattr(torch.cpu.Stream, "record_event"), reason="this torch cannot run FSDP2 on the CPU")
def test_the_example_loses_a_worker_and_ends_with_an_unbroken_runs_weights(tmp_path):
    unbroken, broken = torchrun(tmp_path / "a"), torchrun(tmp_path / "b", "--lose-worker-at=13")
    assert broken[-2].startswith("Attempt 1 starts") and broken[-2].endswith("Resumed exactly.")
    assert broken[-1] == unbroken[-1] and broken[-1].startswith("Final weights")
