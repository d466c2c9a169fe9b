"""The examples in the pages on preemption and data, run as they are printed."""

import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest

DOCS = Path(__file__).parents[2] / "docs"

TRAINER = """
import sys, time
from resumable import ResumableState, Run
with Run(sys.argv[1], ResumableState()) as run:
    print("training", flush=True)
    for _ in range(30_000):
        time.sleep(0.01)
        run.step()
"""


def example(page, language):
    return re.search(f"(?s)```{language}\n(.*?)```", (DOCS / page).read_text())[1]


@pytest.mark.parametrize("page", ["preemption.md", "data.md"])
def test_the_example_runs_and_runs_again(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for _ in range(2):
        exec(example(page, "python"), {})
    assert list(tmp_path.rglob("*.safetensors"))


@pytest.mark.parametrize(("number", "requeued"), [(signal.SIGUSR1, "requeue 77\n"), (signal.SIGTERM, "")])
def test_the_slurm_script_lets_the_trainer_save_and_requeues_at_the_time_limit(tmp_path, number, requeued):
    (tmp_path / "train.py").write_text(TRAINER)
    for name, body in {"scontrol": 'echo "$@"', "python": f'exec "{sys.executable}" "$@"'}.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)
    environment = {**os.environ, "PATH": f"{tmp_path}:{os.environ['PATH']}", "SLURM_JOB_ID": "77"}
    command = ["bash", "-c", example("preemption.md", "bash")]
    with subprocess.Popen(command, cwd=tmp_path, env=environment, stdout=subprocess.PIPE, text=True) as script:
        assert script.stdout.readline() == "training\n"
        script.send_signal(number)
        assert script.stdout.read() == requeued
    assert script.returncode == 128 + number
    assert len(os.listdir(tmp_path / "runs" / "77")) == 1
