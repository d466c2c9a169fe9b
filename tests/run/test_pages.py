"""The examples in the pages on runs and data, and the job scripts for SLURM, run as they are printed."""

import os
import re
import signal
import socket
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

import resumable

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


def examples(page, language):
    return re.findall(f"(?s)```{language}\n(.*?)```", (DOCS / page).read_text())


@pytest.mark.parametrize("page", ["runs.md", "data.md"])
def test_the_example_runs_and_runs_again(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for _ in range(2):
        exec(examples(page, "python")[0], {})
    assert list(tmp_path.rglob("*.safetensors"))


@contextmanager
def slurm_job(folder, index, trainer, **variables):
    """One of the page's job scripts, with stand-ins for SLURM's commands, once the trainer has begun."""
    (folder / "train.py").write_text(trainer)
    commands = {
        "scontrol": 'if [ "$1" = show ]; then echo 127.0.0.1; else echo "$@"; fi',
        "srun": 'echo $$ > task; exec "$@"',
        "scancel": 'kill -s "${1#--signal=}" "$(cat task)"',
        "python": f'exec "{sys.executable}" "$@"',
        "torchrun": f'exec "{sys.executable}" -m torch.distributed.run "$@"',
    }
    for name, body in commands.items():
        (folder / name).write_text(f"#!/bin/sh\n{body}\n")
        (folder / name).chmod(0o755)
    environment = {**os.environ, "PATH": f"{folder}:{os.environ['PATH']}", "SLURM_JOB_ID": "77", **variables}
    command = ["bash", "-c", examples("recipes/slurm.md", "bash")[index]]
    options = {"cwd": folder, "env": environment, "stdout": subprocess.PIPE, "text": True, "start_new_session": True}
    with subprocess.Popen(command, **options) as script:
        try:
            assert script.stdout.readline() == "training\n"
            yield script
        except BaseException:
            with suppress(ProcessLookupError):
                os.killpg(script.pid, signal.SIGTERM)
            raise


@pytest.mark.parametrize(("number", "requeued"), [(signal.SIGUSR1, "requeue 77\n"), (signal.SIGTERM, "")])
@pytest.mark.sampled(2)
def test_the_slurm_script_lets_the_trainer_save_and_requeues_at_the_time_limit(tmp_path, number, requeued):
    with slurm_job(tmp_path, -1, TRAINER) as script:
        script.send_signal(number)
        assert script.stdout.read() == requeued
    assert script.returncode == 128 + number
    assert len(os.listdir(tmp_path / "runs" / "77")) == 1


@pytest.mark.slow
def test_under_torchrun_all_ranks_save_before_the_job_is_requeued(tmp_path):
    trainer = examples("recipes/slurm.md", "python")[0].replace(
        "range(20), folder, every_steps=5", "range(10**6), folder"
    )
    announce = "    if step == 1 and dist.get_rank() == 0: print('training', flush=True)\n"
    trainer = trainer.replace("dist.destroy", f"{announce}dist.destroy")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = str(free.getsockname()[1])
    with slurm_job(tmp_path, 1, trainer, SLURM_NNODES="1", SLURM_NODEID="0", PORT=port, GLOO_SOCKET_IFNAME="lo") as job:
        job.send_signal(signal.SIGUSR1)
        assert job.stdout.read() == "requeue 77\n"
    (record,) = resumable.checkpoints(tmp_path / "runs" / "77")
    assert job.returncode == 1 and 0 < resumable.read(record)["step"] < 10**6


@pytest.mark.slow
def test_the_submitit_recipe_runs_on_the_local_executor(tmp_path):
    train, submit = examples("recipes/submitit.md", "python")
    (tmp_path / "train.py").write_text(train)
    (tmp_path / "submit.py").write_text(submit.replace('"logs",', '"logs", cluster="local",'))
    environment = {**os.environ, "PYTHONPATH": str(DOCS.parent)}
    subprocess.run([sys.executable, "submit.py"], cwd=tmp_path, env=environment, check=True)
    assert resumable.checkpoints(tmp_path / "runs/submitit")[-1].step == 30
