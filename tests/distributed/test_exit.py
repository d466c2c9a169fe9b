"""A process that ends right after its ranks have talked."""

import os
import subprocess
import sys

import pytest

# The long interval keeps gloo's thread waiting for the GIL, as a busy machine does.
SCRIPT = """
import sys, torch.distributed as dist
from resumable._distributed.connection import connection_of
dist.init_process_group("gloo", init_method=f"file://{sys.argv[2]}", rank=int(sys.argv[1]), world_size=2)
connection = connection_of(dist.group.WORLD)
sys.setswitchinterval(1)
connection.highest([1])
dist.destroy_process_group()
"""


@pytest.mark.slow
@pytest.mark.parametrize("attempt", range(12))
def test_it_does_not_abort(tmp_path, attempt):
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    commands = ([sys.executable, "-c", SCRIPT, rank, tmp_path / "store"] for rank in "01")
    ranks = [subprocess.Popen(command, env=environment) for command in commands]
    assert [rank.wait(120) for rank in ranks] == [0, 0]
