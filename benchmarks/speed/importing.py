"""Import time, in new processes.

They have imported torch, and bytecode is cached. Each public name is imported on first use.
"""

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
bare = time.perf_counter()
resumable.ResumableState
state = time.perf_counter()
from resumable import *
print(middle - start, bare - middle, state - middle, time.perf_counter() - middle)
"""
_TORCH, _BARE, _STATE, _ALL = _STATEMENTS = (
    "`import torch`",
    "`import resumable`",
    "`from resumable import ResumableState`",
    "`from resumable import *`",
)


def measure(setup: Setup) -> Iterator[Result]:
    # An installed package has its bytecode. The first run, which is not counted, writes any that is missing.
    env = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
    command = [sys.executable, "-c", _PROGRAM]
    _, *runs = (subprocess.check_output(command, env=env, text=True).split() for _ in range(1 + setup.rounds))
    samples = {name: [float(run[index]) for run in runs] for index, name in enumerate(_STATEMENTS)}
    result = Result("import", "Import, of torch and then of the library", samples)
    for statement in _BARE, _STATE:
        result.compare(f"{statement}, as a share of torch's own import", _TORCH, 4, statement, "%")
    yield result
