"""python -m benchmarks.speed [SECTION ...]"""

from __future__ import annotations

import argparse
import gc
import json
import os
import platform
import re
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path

import torch

from ..peers import silence_notices
from . import (
    background,
    frozen,
    importing,
    loader,
    loading,
    looping,
    memory,
    plain_data,
    rehearsing,
    remote,
    replay,
    saving,
    scaling,
    schedules,
    sharded,
    verifying,
    walk,
)
from .results import Result, targets_markdown, with_rows
from .workload import SIZES, Gpt, Setup

SECTIONS: dict[str, Callable[[Setup], Iterator[Result]]] = {
    "save": saving.measure,
    "background": background.measure,
    "pause": background.measure_reduced,
    "load": loading.measure,
    "warm-load": loading.measure_reduced,
    "memory": memory.measure,
    "scaling": scaling.measure,
    "sharded": sharded.measure,
    "s3": remote.measure,
    "frozen": frozen.measure,
    "plain": plain_data.measure,
    "walk": walk.measure,
    "replay": replay.measure,
    "million": replay.measure_million,
    "import": importing.measure,
    "schedule": schedules.measure,
    "loader": loader.measure,
    "reread": loader.measure_rereading,
    "loop": looping.measure,
    "verify": verifying.measure,
    "rehearse": rehearsing.measure,
}
_PACKAGES = ("torch", "safetensors", "accelerate", "torch-checkpointing")


def describe_machine(setup: Setup) -> str:
    processor = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    memory_bytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    mounts = {line.split()[1]: line.split()[2] for line in Path("/proc/mounts").read_text().splitlines()}
    filesystem = next((mounts[str(up)] for up in setup.folder.resolve().parents if str(up) in mounts), "unknown")
    parts = [
        f"{len(os.sched_getaffinity(0))} cores of {processor[1] if processor else platform.machine()}",
        f"{memory_bytes / 2**30:.0f} GiB",
        filesystem,
        "no GPU" if setup.device == "cpu" else torch.cuda.get_device_name(),
    ]
    return ", ".join(parts)


def describe_state(setup: Setup) -> str:
    with torch.device("meta"):
        count = sum(parameter.numel() for parameter in Gpt(setup.size).parameters())
    name = "GPT-2 small" if setup.size == SIZES["full"] else "A reduced GPT-2"
    return f"{name} with AdamW, {3 * 4 * count / 1e9:.3g} GB"


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.speed", description="Time saves and loads. Linux only.")
    parser.add_argument("sections", nargs="*", metavar="SECTION", help=f"any of {', '.join(SECTIONS)}; default: all")
    parser.add_argument("--size", choices=SIZES, default="full")
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu", help="where the model and optimizer live")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--folder", type=Path, default=Path(), help="on the disk to measure; needs 8 GB; default: here")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write every sample to this file")
    parser.add_argument("--page", type=Path, metavar="FILE", help="also update the table of targets in this page")
    options = parser.parse_args(arguments)
    if unknown := [name for name in options.sections if name not in SECTIONS]:
        parser.error(f"there is no section {unknown[0]}; choose from {', '.join(SECTIONS)}")
    if options.rounds < 1:
        parser.error("--rounds must be at least 1")
    if not options.folder.is_dir():
        parser.error(f"{options.folder} is not a folder")
    if options.page and not options.page.is_file():
        parser.error(f"{options.page} is not a file")
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("this torch sees no CUDA device")

    silence_notices()
    results: list[Result] = []
    with tempfile.TemporaryDirectory(prefix="benchmark-", dir=options.folder) as folder:
        setup = Setup(SIZES[options.size], options.device, options.rounds, Path(folder).absolute())
        packages = ", ".join(f"{name} {version(name)}" for name in _PACKAGES)
        about = {
            "state": describe_state(setup),
            "machine": describe_machine(setup),
            "software": f"Python {platform.python_version()}, {packages}",
        }
        for name in options.sections or SECTIONS:
            start = time.monotonic()
            results += SECTIONS[name](setup)
            gc.collect()
            print(f"{name}: done in {time.monotonic() - start:.0f} s", file=sys.stderr)
    if options.json:
        options.json.write_text(json.dumps({**about, "results": [asdict(result) for result in results]}, indent=1))
    targets = [target for result in results for target in result.targets]
    if options.page:
        machine = f"{about['machine']}, with {about['software']}"
        options.page.write_text(with_rows(options.page.read_text(), targets, machine))
    blocks = [targets_markdown(targets)] if targets else []
    print(".\n".join(about.values()) + ".", *blocks, *(result.markdown() for result in results), sep="\n\n")


if __name__ == "__main__":
    main()
