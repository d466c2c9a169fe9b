"""python -m benchmarks.robustness"""

from __future__ import annotations

import argparse
import os
import tempfile
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import torch

from ..markdown import table
from ..peers import PEERS, silence_notices
from . import under_lightning, under_transformers
from .faults import FAULTS
from .scenarios import SCENARIOS, judge
from .trainers import CASES, judge_fit

FITTERS = (under_lightning.Stock, under_lightning.Ours, under_transformers.Stock, under_transformers.Ours)


def row(name: str, verdict: Callable[..., str], peers: Sequence[type] = PEERS) -> list[str]:
    cells = [name]
    for peer in peers:
        with tempfile.TemporaryDirectory() as folder:
            cells.append(verdict(peer, path=Path(folder, "checkpoint")))
    return cells


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.robustness", description="Compare resumes and faults.")
    parser.add_argument("--trials", type=int, default=20, help="kills and flipped bits for each tool; default: 20")
    options = parser.parse_args(arguments)
    if options.trials < 1:
        parser.error("--trials must be at least 1")
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # Or DataParallel would move the model.
    torch.set_num_threads(1)  # OpenMP's threads do not survive a fork.
    silence_notices()
    names = [peer.name for peer in PEERS]
    with torch.compiler.set_stance("force_eager"):  # The wrapper matters here, and compiling does not.
        print(table(["Resume", *names], [row(each.name, partial(judge, scenario=each)) for each in SCENARIOS]))
    rows = [row(name, partial(fault, trials=options.trials)) for name, fault in FAULTS.items()]
    print("", table(["Fault", *names], rows), sep="\n")
    rows = [row(case.name, partial(judge_fit, case=case), FITTERS) for case in CASES]
    print("", table(["Resume under a trainer", *(fitter.name for fitter in FITTERS)], rows), sep="\n")


if __name__ == "__main__":
    main()
