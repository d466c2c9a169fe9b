"""Fuzz one parser with atheris, under a cap on memory and on the time of each input.

An input must end in success or `CheckpointError`. Any other ends the run, and is kept in the work folder. Replay it
with `python -m fuzz TARGET --replay FILE`.
"""

import argparse
import pickle
import resource
import sys
import warnings
from pathlib import Path

import atheris
import torch

# atheris never frees the result of an instrumented comparison, and those of `diff` are as long as the tensors.
with atheris.instrument_imports(include=["resumable"], exclude=["resumable._tools.cli.diff"]):
    from .targets import TARGETS

for opcode in pickle._Unpickler.dispatch.values():
    atheris.instrument_func(opcode)

MEMORY_MB = 2048
SECONDS_PER_INPUT = 60


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m fuzz", description=__doc__)
    parser.add_argument("target", choices=TARGETS)
    parser.add_argument("--seconds", type=int, default=600)
    parser.add_argument("--work", type=Path, default=Path("build/fuzz"), help="holds the corpus and the findings")
    parser.add_argument("--replay", type=Path)
    arguments = parser.parse_args()
    target, work = TARGETS[arguments.target], arguments.work / arguments.target
    corpus, scratch = work / "corpus", work / "scratch"
    for folder in (corpus, scratch):
        folder.mkdir(parents=True, exist_ok=True)
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)

    def run(data: bytes) -> bool:
        return target.run(data, scratch)

    if arguments.replay:
        print("read" if run(arguments.replay.read_bytes()) else "refused")
        return
    for index, seed in enumerate(target.seeds()):
        (corpus / f"seed-{index}").write_bytes(seed)
    # libFuzzer watches resident memory; this also catches an allocation that is never touched.
    resource.setrlimit(resource.RLIMIT_DATA, (2 * MEMORY_MB << 20,) * 2)
    limits = [f"-max_total_time={arguments.seconds}", f"-timeout={SECONDS_PER_INPUT}", f"-rss_limit_mb={MEMORY_MB}"]
    atheris.Setup([sys.argv[0], str(corpus), *limits, f"-artifact_prefix={work}/", "-print_final_stats=1"], run)
    atheris.Fuzz()


if __name__ == "__main__":
    main()
