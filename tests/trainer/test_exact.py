"""A resumed run ends as an unbroken one does."""

import random
from functools import partial

import pytest
import torch
from transformers import EarlyStoppingCallback, TrainerCallback, default_data_collator

from .jobs import Kill, Rows, Stop, Stream, build, cases, fit, forked, noise, state_of, stock, train

AUGMENTED = partial(Rows, augmented=True)
BY_EPOCH = {"eval_strategy": "epoch", "lr_scheduler_type": "reduce_lr_on_plateau", "metric_for_best_model": "loss"}
BY_EPOCH["lr_scheduler_kwargs"] = {"patience": 0, "threshold": 0.9}


def noisy_collator(rows):
    batch = default_data_collator(rows)
    return batch | {"x": batch["x"] + noise()}


class Drift(TrainerCallback):
    """Draws and counts in the hooks that a resumed loop repeats, and lets both reach the weights."""

    def __init__(self):
        self.count = 0

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, saved):
        self.count = saved["count"]

    def tick(self, *args, **kwargs):
        self.count += 1 + torch.rand(()).item() + random.random()

    on_train_begin = on_epoch_begin = on_epoch_end = on_evaluate = tick

    def on_step_begin(self, args, state, control, model, **kwargs):
        model.head.bias.data += self.count / 100


class ShortEpochs(TrainerCallback):
    def on_step_end(self, args, state, control, **kwargs):
        control.should_epoch_stop = state.global_step % 2 == 0


class Samples(TrainerCallback):
    """Draws after each save, as one that generates text does, and has a generator of its own."""

    def __init__(self):
        self.generator = random.Random(0)

    def on_save(self, *args, **kwargs):
        noise()

    def on_step_begin(self, args, state, control, model, **kwargs):
        model.head.bias.data += self.generator.random() / 100


WORKERS = {"data": AUGMENTED, "dataloader_num_workers": 2}
SETUPS = {
    "plain": {},
    "accumulation": {"data": partial(Rows, 18), "gradient_accumulation_steps": 2, "warmup_steps": 2},
    "augmentation": {"data": AUGMENTED},
    "workers": {**WORKERS, "extra": {"data_collator": noisy_collator}},
    "persistent workers": {**WORKERS, "dataloader_persistent_workers": True, "eval_strategy": "steps", "eval_steps": 2},
    "evaluation by epoch": {**BY_EPOCH, "num_train_epochs": 3, "eval_on_start": True},
    "callbacks": {"callbacks": [Drift(), Samples()], "eval_strategy": "epoch", "logging_strategy": "epoch"},
    "saves by epoch": {"callbacks": [Drift()], "eval_strategy": "epoch", "save_strategy": "epoch"},
    "short epochs": {"callbacks": [ShortEpochs(), Drift()]},
    "adafactor": {"optim": "adafactor", "lr_scheduler_type": "cosine"},
    "max_steps": {"max_steps": 5, "bf16": True},
    "stream": {"data": Stream, "max_steps": 6},
    "stream with accumulation": {"data": Stream, "max_steps": 5, "gradient_accumulation_steps": 2},
}


@pytest.mark.parametrize(
    "name", cases(SETUPS, quick=["accumulation", "workers", "callbacks", "stream with accumulation"])
)
@pytest.mark.sampled(4)
def test_a_resume_from_each_step_of_two_epochs(name, tmp_path):
    unbroken = fit(tmp_path / "unbroken", **SETUPS[name])
    checkpoints = sorted((tmp_path / "unbroken").glob("checkpoint-*"))
    assert len(checkpoints) == (2 if name == "saves by epoch" else unbroken.state["step"])
    for checkpoint in checkpoints:
        resumed = fit(tmp_path / checkpoint.name, checkpoint, **SETUPS[name] | {"save_strategy": "no"})
        assert (resumed.state, resumed.history) == (unbroken.state, unbroken.history), checkpoint.name
        assert resumed.report.exact and not resumed.warned, resumed.report


@pytest.mark.slow
def test_a_run_that_is_killed_after_every_step(tmp_path):
    setup = {"data": AUGMENTED, "save_total_limit": 1, "options": {"missing_ok": True}, "seed": 0}
    for step in range(1, 7):
        assert fit(tmp_path / "killed", True, callbacks=[Kill(step)], **setup) is None
    resumed, unbroken = fit(tmp_path / "killed", True, **setup), fit(tmp_path / "unbroken", **setup)
    assert (resumed.state, resumed.history) == (unbroken.state, unbroken.history)


@pytest.mark.parametrize("save_strategy", ["steps", "epoch"])
@pytest.mark.parametrize("step", cases([2, 3], quick=[2]))
def test_a_callback_that_stops_the_run_leaves_no_trace(step, save_strategy, tmp_path):
    setup = {"eval_strategy": "epoch", "save_strategy": save_strategy, "data": AUGMENTED}
    fit(tmp_path / "stopped", callbacks=[Stop(step)], **setup)
    resumed = fit(tmp_path / "stopped", True, **setup)
    assert resumed.state == fit(tmp_path / "unbroken", **setup).state
    assert resumed.report.exact


def test_a_finished_run_goes_on_under_a_higher_max_steps(tmp_path):
    setup = {"lr_scheduler_type": "constant", "eval_strategy": "steps", "eval_steps": 3}
    fit(tmp_path / "short", max_steps=4, **setup)
    resumed = fit(tmp_path / "short", True, max_steps=7, **setup)
    assert resumed.state == fit(tmp_path / "long", max_steps=7, **setup).state
    assert resumed.report.exact


def test_early_stopping_and_the_best_model(tmp_path):
    setup = {"eval_strategy": "steps", "eval_steps": 1, "load_best_model_at_end": True, "num_train_epochs": 4}
    setup |= {"metric_for_best_model": "loss", "save_total_limit": 2}
    impatient = EarlyStoppingCallback(3, early_stopping_threshold=10.0)
    unbroken = stock(tmp_path / "unbroken", callbacks=[impatient], **setup)
    assert unbroken.state["step"] == 4
    fit(tmp_path / "killed", callbacks=[impatient, Kill(2)], **setup)
    fit(tmp_path / "killed", True, callbacks=[impatient, Kill(4)], **setup)
    resumed = fit(tmp_path / "killed", True, callbacks=[impatient], **setup)
    assert (resumed.state, resumed.history) == (unbroken.state, unbroken.history)
    assert "early stopping has ended the run" in str(resumed.report)


@pytest.mark.parametrize("persistent", cases([False, True], quick=[False]))
def test_the_run_and_its_checkpoints_are_the_stock_trainers(persistent, tmp_path):
    setup = {"eval_strategy": "steps", "eval_steps": 2}
    setup |= {"dataloader_persistent_workers": True, "dataloader_num_workers": 1} if persistent else {}
    theirs = stock(tmp_path / "theirs", **setup)
    assert fit(tmp_path / "ours", **setup).state == theirs.state
    if not persistent:  # With which the stock Trainer does not resume its own exactly.
        assert stock(tmp_path / "ours", str(tmp_path / "ours/checkpoint-2"), **setup).state == theirs.state


def test_one_trainer_that_stops_and_resumes_in_the_same_process(tmp_path):
    def work():
        trainer = build(tmp_path / "stopped", data=AUGMENTED, extra={"callbacks": [Stop(2)]})
        trainer.train()
        trainer.train(resume_from_checkpoint=True)
        return [state_of(trainer), trainer.resume_report.exact]

    assert forked(work) == [[fit(tmp_path / "unbroken", data=AUGMENTED).state, True]]


def test_the_report_is_logged_once(tmp_path):
    fit(tmp_path, callbacks=[Kill(2)])
    assert [line for line in fit(tmp_path, True).logged if "Resumed" in line] == [
        f"{tmp_path}/checkpoint-2: Resumed exactly."
    ]


@pytest.mark.parametrize(
    "data", [partial(Rows, 40, augmented=True), pytest.param(Stream, marks=pytest.mark.slow)], ids=["rows", "stream"]
)
@pytest.mark.slow
def test_two_processes_that_are_killed(data, tmp_path):
    def run(folder, resume=None, **more):
        setup = {"data": data, "gradient_accumulation_steps": 2, "max_steps": 6, "per_device_train_batch_size": 2}
        setup |= {"eval_strategy": "steps", "eval_steps": 2, "save_total_limit": 2}
        return forked(lambda: train(tmp_path / folder, resume, **setup, **more), ranks=2)

    unbroken = run("unbroken")
    assert run("killed", callbacks=[Kill(1)]) == [None, None]
    assert run("killed", True, callbacks=[Kill(5)]) == [None, None]
    resumed = run("killed", True)
    assert [(rank.state, rank.history) for rank in resumed] == [(rank.state, rank.history) for rank in unbroken]
    assert all(rank.report.exact for rank in resumed)
    assert [sum("Resumed" in line for line in rank.logged) for rank in resumed] == [1, 0]
