"""Whole training runs that are killed, and end like one that was not."""

import contextlib
import json
import multiprocessing
import os
import random
import runpy
import signal
import threading
import warnings

import pytest
import torch
from torch.utils.data import DataLoader

import resumable
from resumable import ResumableLoader, ResumableState, Run
from tests.support import ROOT, assert_same

STEPS, EVERY = 42, 7


def in_process(work, *arguments):
    """Run it in a process of its own, which does not leave its workers behind if it is killed."""

    def main():
        os.setsid()
        work(*arguments)

    process = multiprocessing.get_context("fork").Process(target=main)
    process.start()
    process.join(600)
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    return process.exitcode


def die():
    os.killpg(0, signal.SIGKILL)


def train_gpt(folder, kill=None, hidden_counter=False):
    """`kill` is a step and a delay in seconds, or None in place of the delay to let the last save finish."""
    example = runpy.run_path(str(ROOT / "examples/gpt_stream.py"))
    state = example["build"](sorted(folder.parent.glob("*.txt")))
    os.environ.update(KILL=json.dumps(kill), CALLS="0" if hidden_counter else "")  # Where no load can reach them.

    def hook(model, inputs, output):
        kill, calls = json.loads(os.environ["KILL"]), os.environ["CALLS"]
        if kill and state.step >= kill[0] and kill[1] is None:
            state.wait()
            die()
        elif kill and state.step >= kill[0]:
            threading.Timer(kill[1], die).start()
            if state.step > kill[0] + 2:
                die()
        os.environ["CALLS"] = calls and str(int(calls) + 1)
        return output * (1 + int(calls) / 10) if calls else None

    state.model.register_forward_hook(hook)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", resumable.ResumeWarning)
        verified = example["train"](state, folder, STEPS, EVERY)
    said = [str(warning.message) for warning in caught if warning.category is resumable.ResumeWarning]
    folder.with_suffix(".json").write_text(json.dumps([verified, said]))
    torch.save(state.model.state_dict(), folder.with_suffix(".pt"))


@pytest.fixture
def texts(tmp_path):
    """About 15 batches an epoch."""
    torch.optim.AdamW([torch.zeros(1)]).step()  # Makes its slow imports here, and not in each process.
    for index in range(5):
        (tmp_path / f"{index}.txt").write_bytes(random.Random(index).randbytes(600 + 100 * index))
    return tmp_path


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 6))])
@pytest.mark.slow
def test_a_language_model_on_a_stream_ends_bit_identical_and_verified(texts, seed):
    rng = random.Random(seed)
    kills = [(step, rng.uniform(0, 0.03)) for step in sorted(rng.sample(range(3, 32), 3))]
    assert in_process(train_gpt, texts / "unbroken") == 0
    for kill in *kills, (STEPS - EVERY + 3, None):
        assert in_process(train_gpt, texts / "killed", kill) == -signal.SIGKILL
    assert in_process(train_gpt, texts / "killed") == 0
    assert_same(torch.load(texts / "killed.pt"), torch.load(texts / "unbroken.pt"))
    assert json.loads((texts / "killed.json").read_text()) == [True, []]


def test_one_unregistered_counter_fails_the_verification(texts):
    assert in_process(train_gpt, texts / "run", (STEPS - EVERY + 3, None), True) == -signal.SIGKILL
    assert in_process(train_gpt, texts / "run", None, True) == 0
    verified, (warning,) = json.loads((texts / "run.json").read_text())
    assert verified is False
    assert "model" in warning


def fine_tune(folder, kill_at=None):
    from accelerate import Accelerator
    from transformers import AutoModelForCausalLM, get_linear_schedule_with_warmup

    torch.manual_seed(0)
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
    model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").train()
    model.transformer.wte.requires_grad_(False)
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=5e-5)
    loader = ResumableLoader(DataLoader(torch.randint(1000, (10, 8)), 2, shuffle=True))
    scheduler = get_linear_schedule_with_warmup(optimizer, 1, 10)
    model, optimizer, scheduler, loader = accelerator.prepare(model, optimizer, scheduler, loader)
    state = ResumableState(model, optimizer, scheduler, accelerator=accelerator, loader=loader)
    with Run(folder, state, every_steps=3 if kill_at else None, keep_last=1, background=False) as run:
        report = run.resume()
        assert report.exact == report.found == (state.step == 3)
        for batch in loader.forever():
            with accelerator.accumulate(model):
                accelerator.backward(model(batch, labels=batch).loss)
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()
            run.step()
            if state.step == kill_at:
                die()
            if state.step == 7:
                break
    torch.save(model.transformer.h.state_dict(), folder.with_suffix(".pt"))


@pytest.mark.network
def test_a_pretrained_model_under_accelerate_is_killed_inside_a_window_and_resumes_exactly(tmp_path):
    assert in_process(fine_tune, tmp_path / "unbroken") == 0
    assert in_process(fine_tune, tmp_path / "killed", 4) == -signal.SIGKILL
    assert resumable.checkpoints(tmp_path / "killed")[-1].step == 3
    assert in_process(fine_tune, tmp_path / "killed") == 0
    assert_same(torch.load(tmp_path / "killed.pt"), torch.load(tmp_path / "unbroken.pt"))
