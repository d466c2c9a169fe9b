"""What training changes in callbacks, collators, the trainer and layers comes back."""

import os
import signal
import time
import warnings
from functools import partial

import pytest
import torch
from torch import nn
from transformers import EarlyStoppingCallback, ProgressCallback, TrainerCallback, default_data_collator

from resumable import MismatchError, ResumeWarning
from resumable.transformers import ResumableTrainer

from .jobs import Kill, Net, Stop, build, cases, fit, forked, gpt2, tokens


class Average(TrainerCallback):
    def on_train_begin(self, args, state, control, model, **kwargs):
        self.mean = {name: weight.detach().clone() for name, weight in model.named_parameters()}

    def on_step_end(self, args, state, control, model, **kwargs):
        for name, weight in model.named_parameters():
            self.mean[name].lerp_(weight.detach(), 0.1)

    def on_train_end(self, args, state, control, model, **kwargs):
        model.load_state_dict(self.mean, strict=False)


class FreezesAtFirst(TrainerCallback):
    def on_train_begin(self, args, state, control, model, **kwargs):
        model.first.requires_grad_(False)

    def on_step_end(self, args, state, control, model, **kwargs):
        if state.global_step == 2:
            model.first.requires_grad_(True)


@pytest.mark.slow
def test_a_layer_that_training_has_unfrozen_is_not_frozen_again(tmp_path):
    unbroken = fit(tmp_path / "0", callbacks=[FreezesAtFirst()])
    for start, step in enumerate([1, 3, 4]):
        source = tmp_path / str(start) / f"checkpoint-{step}"
        resumed = fit(tmp_path / str(start + 1), source, callbacks=[FreezesAtFirst()])
        assert resumed.state == unbroken.state and resumed.report.exact


class Anchor(TrainerCallback):
    """Pulls towards the first weights, through a hook that it installs once."""

    is_installed = False

    def on_train_begin(self, args, state, control, model, **kwargs):
        self.first = model.head.weight.detach().clone()
        if not self.is_installed:
            model.head.register_forward_hook(lambda layer, _, out: out + (layer.weight - self.first).square().sum())
            self.is_installed = True


class Counts(TrainerCallback):
    """In the hooks that a resumed loop repeats, and in the one that it leaves out."""

    def __init__(self):
        self.count = 0

    def on_epoch_begin(self, *args, model, **kwargs):
        self.count += 1
        model.norm.momentum *= 0.5

    def on_epoch_end(self, *args, **kwargs):
        self.count += 10

    def on_save(self, *args, **kwargs):
        self.count += 100

    def on_step_begin(self, args, state, control, model, **kwargs):
        model.head.bias.data += self.count / 1000
        args.max_grad_norm *= 0.5
        state.pushes = getattr(state, "pushes", 0) + 1
        model.head.bias.data += state.pushes / 100


class Ramp(nn.Module):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return x * self.calls / 6


def ramped():
    model = Net()
    model.norm = nn.Sequential(model.norm, Ramp())
    return model


class WarmLoss(ResumableTrainer):
    calls = 0

    def compute_loss(self, *args, **kwargs):
        self.calls += 1
        return super().compute_loss(*args, **kwargs) * self.calls / 6


class OwnCollator(ResumableTrainer):
    """Its collator is its own method, which reads what its training step counts."""

    def __init__(self, *args, **kwargs):
        super().__init__(*args, data_collator=self.collate, **kwargs)
        self.epochs = 0

    def collate(self, rows):
        batch = default_data_collator(rows)
        return batch | {"x": batch["x"] + self.epochs}

    def training_step(self, *args, **kwargs):
        self.epochs = (self.state.global_step + 1) // 3
        return super().training_step(*args, **kwargs)


class Curriculum:
    def __init__(self):
        self.batches = 0

    def __call__(self, rows):
        self.batches += 1
        batch = default_data_collator(rows)
        return batch | {"x": batch["x"] * self.batches}


class Steers(TrainerCallback):
    def on_step_end(self, args, state, control, train_dataloader, **kwargs):
        train_dataloader.dataset.x += 1


class ReadsTheStep(ResumableTrainer):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, data_collator=self.collate, **kwargs)

    def collate(self, rows):
        batch = default_data_collator(rows)
        return batch | {"x": batch["x"] * (1 + self.state.global_step)}


class RunsOutOfMemory(ResumableTrainer):
    def compute_loss(self, model, inputs, *args, **kwargs):
        if len(inputs["x"]) > 3:
            raise RuntimeError("CUDA out of memory.")
        return super().compute_loss(model, inputs, *args, **kwargs)


SETUPS = {
    "dataset that a callback steers": {"callbacks": [Steers()]},
    "collator that reads the step": {"cls": ReadsTheStep},
    "callbacks": {"callbacks": [Average(), Anchor(), Counts()]},
    "trainer and layer": {"cls": WarmLoss, "model": ramped},
    "collator": {"extra": {"data_collator": Curriculum()}},
    "collator that is a method": {"cls": OwnCollator},
    "a model that is made anew": {"model": lambda: None, "extra": {"model_init": lambda: ramped()}},
    "a batch size that is searched": {"auto_find_batch_size": True, "cls": RunsOutOfMemory},
    "replaced callbacks": {
        "callbacks": [EarlyStoppingCallback(4, 10.0)],
        "restore_callback_states_from_checkpoint": True,
        "eval_strategy": "steps",
        "eval_steps": 1,
        "metric_for_best_model": "loss",
    },
}


@pytest.mark.parametrize("name", cases(SETUPS, quick=["callbacks", "trainer and layer"]))
@pytest.mark.sampled(2)
def test_they_come_back_inside_an_epoch_and_at_its_end(name, tmp_path):
    unbroken = fit(tmp_path, **SETUPS[name])
    for step in 2, 3:
        resumed = fit(tmp_path / str(step), tmp_path / f"checkpoint-{step}", **SETUPS[name])
        assert (resumed.state, resumed.history) == (unbroken.state, unbroken.history), step
        assert str(resumed.report) == "Resumed exactly." and not resumed.warned and not unbroken.warned


def test_a_finished_run_ends_with_its_average_again(tmp_path):
    setup = {"callbacks": [Average()], "save_strategy": "epoch"}
    assert fit(tmp_path, **setup).state == fit(tmp_path, True, **setup).state


class CountsEpochs(Counts):
    on_save = TrainerCallback.on_save


def test_the_epochs_end_that_a_stop_brings_about_is_not_counted(tmp_path):
    fit(tmp_path, callbacks=[CountsEpochs(), Stop(2)], save_strategy="epoch")
    resumed = fit(tmp_path, True, callbacks=[CountsEpochs()], save_strategy="epoch")
    assert resumed.state == fit(tmp_path / "unbroken", callbacks=[CountsEpochs()], save_strategy="epoch").state
    assert resumed.report.exact


class Preemption(TrainerCallback):
    def __init__(self):
        self.is_asked = False

    def on_train_begin(self, *args, **kwargs):
        signal.signal(signal.SIGUSR1, self.ask)

    def ask(self, *args):
        self.is_asked = True

    def on_step_end(self, args, state, control, **kwargs):
        control.should_training_stop |= self.is_asked


class TimeLimit(TrainerCallback):
    def __init__(self, waited):
        self.waited = str(waited)

    def on_train_begin(self, *args, **kwargs):
        self.began = time.time() - float(self.waited)

    def on_step_end(self, args, state, control, **kwargs):
        control.should_training_stop |= time.time() - self.began > 3600


class Signals(TrainerCallback):
    def on_step_begin(self, *args, **kwargs):
        os.kill(os.getpid(), signal.SIGUSR1)


@pytest.mark.parametrize(
    ("first", "second", "verdict"),
    [
        ([Preemption(), Signals()], [Preemption()], "Resumed exactly."),
        ([TimeLimit(7200)], [TimeLimit(0)], "Resumed, but callbacks/TimeLimit had stopped the run."),
    ],
)
@pytest.mark.sampled(2)
def test_what_stopped_a_job_does_not_stop_the_next(first, second, verdict, tmp_path):
    assert fit(tmp_path, callbacks=first).state["step"] == 1
    resumed = fit(tmp_path, True, callbacks=second)
    assert resumed.state["step"] == 6 and resumed.report.exact and not resumed.warned
    assert str(resumed.report).split("\n")[0] == verdict


class Reads(TrainerCallback):
    def __init__(self):
        self.lines = (index for index in range(9))

    def on_step_end(self, *args, **kwargs):
        next(self.lines)


def test_what_cannot_be_stored_is_named_at_the_first_save_unless_it_is_ignored(tmp_path):
    (warning,) = fit(tmp_path, callbacks=[Reads()]).warned
    report = fit(tmp_path, tmp_path / "checkpoint-2", callbacks=[Reads()]).report
    assert "callbacks/Reads/lines" in warning and not report.exact and "callbacks/Reads/lines" in str(report)
    setup = {"callbacks": [Reads()], "extra": {"ignore": ["callbacks/Reads.lines"]}}
    assert not fit(tmp_path, **setup).warned
    assert str(fit(tmp_path, tmp_path / "checkpoint-2", **setup).report) == "Resumed exactly."


class Unstorable(TrainerCallback):
    def state_dict(self):
        return {"function": lambda: None}

    def load_state_dict(self, saved):
        pass


def test_a_state_dict_that_cannot_be_stored_leaves_a_stock_checkpoint(tmp_path):
    unbroken = fit(tmp_path, callbacks=[Unstorable()])
    assert "only what the stock Trainer saves" in unbroken.warned[0]
    resumed = fit(tmp_path, tmp_path / "checkpoint-2", callbacks=[Unstorable()])
    assert resumed.state == unbroken.state and not resumed.report.exact


class Leaves(TrainerCallback):
    def on_step_end(self, *args, **kwargs):
        self.trainer.remove_callback(self)


def test_a_callback_that_training_has_removed_is_named(tmp_path):
    def work(resume):
        trainer = build(tmp_path, extra={"callbacks": [callback := Leaves()]})
        callback.trainer = trainer
        warnings.simplefilter("ignore", ResumeWarning)
        trainer.train(resume)
        return trainer.resume_report

    forked(partial(work, None))
    (report,) = forked(partial(work, tmp_path / "checkpoint-2"))
    assert not report.exact and "Leaves: was added or removed" in str(report)


class Histogram(TrainerCallback):
    def __init__(self, bins):
        self.counts = torch.zeros(bins)

    def on_step_end(self, *args, **kwargs):
        self.counts += 1


def test_an_attribute_that_does_not_fit_changes_nothing(tmp_path):
    fit(tmp_path, callbacks=[Histogram(2), Kill(2)])

    def work():
        trainer = build(tmp_path, seed=1, extra={"callbacks": [Histogram(3)]})
        before = trainer.model.first.weight.clone()
        with pytest.raises(MismatchError, match="counts"):
            trainer.train(resume_from_checkpoint=True)
        return torch.equal(before, trainer.model.first.weight)

    assert forked(work) == [True]


def test_an_ordinary_run_with_loggers_and_bars_resumes_in_silence(tmp_path):
    pytest.importorskip("tensorboard")
    setup = {"model": gpt2, "data": tokens, "report_to": ["tensorboard"], "callbacks": [ProgressCallback()]}
    setup |= {"eval_strategy": "steps", "eval_steps": 1, "extra": {"eval_dataset": tokens(4)}, "bf16": True}
    setup |= {"neftune_noise_alpha": 5.0, "include_num_input_tokens_seen": True, "skip_memory_metrics": False}
    unbroken = fit(tmp_path, **setup)
    resumed = fit(tmp_path / "next", tmp_path / "checkpoint-3", **setup | {"callbacks": [], "save_total_limit": 1})
    assert resumed.state == unbroken.state
    assert str(resumed.report) == "Resumed exactly." and not resumed.warned and not unbroken.warned
