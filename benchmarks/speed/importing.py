"""Import time, in new processes."""

import os
import subprocess
import sys
from collections.abc import Iterator

from .results import Result
from .workload import Setup

_PROGRAM = """
import time
start = time.perf_counter()
import torch
middle = time.perf_counter()
import resumable
print(middle - start, time.perf_counter() - middle)
"""


def measure(setup: Setup) -> Iterator[Result]:
    # An installed package has its bytecode. The first run, which is not counted, writes any that is missing.
    env = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
    command = [sys.executable, "-c", _PROGRAM]
    _, *runs = (subprocess.check_output(command, env=env, text=True).split() for _ in range(1 + setup.rounds))
    theirs, ours = "`import torch`", "`import resumable`, after torch"
    result = Result(
        "import", "Import", {name: [float(run[i]) for run in runs] for i, name in enumerate((theirs, ours))}
    )
    yield result.compare("`import resumable`, as a share of torch's own import", theirs, 5, ours, "%")
