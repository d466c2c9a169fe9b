"""Resumes under changed code, from stock checkpoints, and in set-ups that cannot be exact."""

from functools import partial

import pytest
import torch
from transformers import EarlyStoppingCallback, Trainer, TrainerCallback, TrainingArguments

from resumable import MismatchError, UnsupportedError
from resumable.transformers import ResumableMixin, ResumableTrainer

from .jobs import Kill, Net, Rows, Stop, Stream, build, cases, fit, forked, loaded, needs, stock


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    folder = tmp_path_factory.mktemp("plain")
    fit(folder, callbacks=[Kill(2)])
    return folder / "checkpoint-2"


def test_state_and_the_order_of_clipping_follow_swapped_layers(tmp_path):
    setup = {"max_grad_norm": 0.01, "num_train_epochs": 8}
    unbroken, swapped = fit(tmp_path, model=partial(Net, "abcde"), save_steps=8, **setup), partial(Net, "ebdca")
    resume = str(tmp_path / "checkpoint-8")
    assert stock(tmp_path / "theirs", resume, model=swapped, **setup).state != unbroken.state
    fit(tmp_path / "ours", resume, model=swapped, callbacks=[Kill(16)], **setup)
    resumed = fit(tmp_path / "ours", True, model=swapped, **setup)
    assert resumed.state == unbroken.state and resumed.report.exact


def test_an_unfrozen_layer_starts_fresh_and_the_others_keep_their_moments(tmp_path):
    before = fit(tmp_path, model=partial(Net, frozen=["first"]), callbacks=[Stop(2)])
    state, report = loaded(tmp_path)
    assert state == before.state
    assert not report.exact and "first.weight" in str(report)
    assert fit(tmp_path, True).state["first.weight"] != before.state["first.weight"]


def test_a_resized_head_keeps_its_rows_and_their_moments(tmp_path):
    before = fit(tmp_path, callbacks=[Stop(2)])
    state, report = loaded(tmp_path, model=partial(Net, classes=5), options={"resize": ["head.*"]})
    for name in "head.weight", "head.weight/exp_avg", "head.bias/exp_avg_sq":
        assert state[name].startswith(before.state[name]) and state[name] != before.state[name]
    assert not report.exact


def test_a_checkpoint_that_does_not_fit_changes_nothing(tmp_path):
    fit(tmp_path, callbacks=[Kill(2)])

    def work():
        trainer = build(tmp_path, seed=1, model=partial(Net, classes=5))
        before = trainer.model.first.weight.clone()
        with pytest.raises(MismatchError, match=r"3 rows saved, 5 here"):
            trainer.train(resume_from_checkpoint=True)
        return torch.equal(before, trainer.model.first.weight)

    assert forked(work) == [True]


@pytest.mark.slow
def test_rename_and_skip_apply_once(tmp_path):
    changed = {
        "model": partial(Net, ("first", "third")),
        "options": {"rename": {"second": "third"}, "skip": ["head.*"]},
    }
    before = fit(tmp_path / "a", callbacks=[Stop(2)])
    state, _ = loaded(tmp_path / "a", **changed)
    assert state["third.weight/exp_avg"] == before.state["second.weight/exp_avg"]
    assert state["head.weight"] != before.state["head.weight"]
    unbroken = fit(tmp_path / "a", True, **changed)
    fit(tmp_path / "b", tmp_path / "a/checkpoint-3", callbacks=[Kill(4)], **changed)
    resumed = fit(tmp_path / "b", True, **changed)
    assert resumed.state == unbroken.state and resumed.report.exact


@pytest.mark.parametrize("step", cases([2, 3, 6], quick=[2]))
def test_a_stock_checkpoint_resumes_and_the_report_says_what_it_lacks(step, tmp_path):
    unbroken = stock(tmp_path / "theirs")
    resumed = fit(tmp_path / "ours", tmp_path / f"theirs/checkpoint-{step}")
    assert resumed.state == unbroken.state
    assert not resumed.report.exact
    assert "no names for the optimizer's state" in str(resumed.report) and "augmentation" in str(resumed.report)


def test_the_first_checkpoint_after_adoption_is_exact(tmp_path):
    data = partial(Rows, 20, augmented=True)
    stock(tmp_path, data=data, callbacks=[Kill(1)])
    unbroken = fit(tmp_path, True, data=data)
    resumed = fit(tmp_path, tmp_path / "checkpoint-3", data=data)
    assert resumed.state == unbroken.state and resumed.report.exact


class Decays(TrainerCallback):
    def on_epoch_begin(self, *args, model, **kwargs):
        model.head.weight.data *= 0.9


class Freezes(TrainerCallback):
    def on_train_begin(self, *args, model, **kwargs):
        model.first.requires_grad_(False)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"callbacks": [Decays()]}, "model/head.weight: changed"),
        ({"callbacks": [Freezes()]}, "model/first.weight, first.bias: changed, frozen"),
        ({"eval_strategy": "epoch"}, "eval_strategy"),
        ({"per_device_train_batch_size": 2}, "train_batch_size"),
        ({"gradient_accumulation_steps": 2}, "gradient_accumulation_steps"),
        ({"num_train_epochs": 3}, "max_steps"),
        ({"max_grad_norm": 0.1}, "max_grad_norm"),
        ({"data": partial(Rows, 20)}, "steps in an epoch"),
        ({"ignore_data_skip": True}, "ignore_data_skip"),
        ({"options": {"skip": ["loader"]}}, "loader: skipped"),
        ({"callbacks": [EarlyStoppingCallback(9)], "eval_strategy": "epoch", "metric_for_best_model": "loss"}, "Early"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
@pytest.mark.sampled(2)
def test_a_change_spoils_exact_by_name(change, named, checkpoint, tmp_path):
    resumed = fit(tmp_path, checkpoint, **change, save_strategy="epoch")
    assert not resumed.report.exact and named in str(resumed.report)
    assert [line for line in resumed.logged if "Resumed" in line] == [f"{checkpoint}: {resumed.report}"]
    assert resumed.state["step"] > 2


class OtherStream(Stream):
    def __iter__(self):
        return (row | {"labels": 0} for row in super().__iter__())


def test_a_stream_that_does_not_repeat_its_data_is_named(tmp_path):
    fit(tmp_path, data=Stream, max_steps=3, callbacks=[Kill(2)])
    resumed = fit(tmp_path, True, data=OtherStream, max_steps=3)
    assert not resumed.report.exact and "does not serve the data" in str(resumed.report)
    assert len(resumed.warned) == 1


def test_the_checkpoints_seeds_win(checkpoint, tmp_path):
    resumed = fit(tmp_path, checkpoint, data_seed=5)
    assert resumed.state == fit(tmp_path, checkpoint).state and resumed.report.exact


def test_save_only_model_stores_no_optimizer_and_says_so(tmp_path):
    fit(tmp_path, save_only_model=True, callbacks=[Kill(2)])
    resumed = fit(tmp_path, True, save_only_model=True)
    assert not resumed.report.exact and "[missing] optimizer" in str(resumed.report)


def test_an_extra_evaluation_that_may_have_steered_the_run_is_named(tmp_path):
    setup = {"eval_strategy": "epoch", "save_strategy": "epoch", "metric_for_best_model": "loss"}
    fit(tmp_path, callbacks=[Stop(2)], **setup)
    report = fit(tmp_path, True, **setup).report
    assert not report.exact and "evaluation: ran once more" in str(report)


class OwnSkipping(ResumableTrainer):
    def get_resumed_dataloader(self, dataloader, num_batches):
        return super().get_resumed_dataloader(dataloader, num_batches)


class Reversed(torch.utils.data.DataLoader):
    def __iter__(self):
        return ({key: value.flip(0) for key, value in batch.items()} for batch in super().__iter__())


class OwnLoader(Trainer):
    def get_train_dataloader(self):
        return Reversed(self.train_dataset, 4)


class MixedIntoOwnLoader(ResumableMixin, OwnLoader):
    pass


@pytest.mark.parametrize(
    ("cls", "as_stock", "named"),
    [
        pytest.param(OwnSkipping, Trainer, "get_resumed_dataloader", marks=needs(Trainer, "get_resumed_dataloader")),
        (MixedIntoOwnLoader, OwnLoader, "iterates in its own way"),
    ],
)
def test_what_a_subclass_does_in_its_own_way_is_named(cls, as_stock, named, tmp_path):
    fit(tmp_path, cls=cls, callbacks=[Kill(2)])
    resumed = fit(tmp_path, True, cls=cls)
    assert resumed.state == stock(tmp_path, str(tmp_path / "checkpoint-2"), cls=as_stock).state
    assert not resumed.report.exact and named in str(resumed.report)


@pytest.mark.parametrize(("event", "exact"), [("on_pre_optimizer_step", True), ("on_step_begin", False)])
@needs(TrainingArguments, "enable_jit_checkpoint")
def test_a_just_in_time_save_inside_a_step(event, exact, tmp_path):
    def preempted():
        trainer = build(tmp_path / "run", enable_jit_checkpoint=True, save_strategy="no")
        (manager,) = (c.jit_manager for c in trainer.callback_handler.callbacks if hasattr(c, "jit_manager"))
        signalled = TrainerCallback()
        setattr(
            signalled,
            event,
            lambda _, state, *a, **k: setattr(manager, "is_checkpoint_requested", state.global_step == 1),
        )
        trainer.callback_handler.callbacks.insert(0, signalled)
        trainer.train()

    forked(preempted)
    resumed = fit(tmp_path / "run", exact or tmp_path / "run/checkpoint-1")  # As if the step had not got to its end.
    assert resumed.report.exact == exact
    if exact:
        assert resumed.state == fit(tmp_path / "unbroken").state and not resumed.warned
    else:
        assert "in the middle of a step" in str(resumed.report)


def test_deepspeed_is_refused_before_anything_is_written(tmp_path):
    def work():
        trainer = build(tmp_path)
        trainer.is_deepspeed_enabled = True  # It is not installed.
        trainer.train()

    with pytest.raises(UnsupportedError, match="DeepSpeed"):
        forked(work)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("options", [{"dry_run": True}, {"only": ["model"]}, {"resized": ["head.*"]}, {"skip": [1]}])
def test_bad_options_are_refused_at_once(options, tmp_path):
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        ResumableTrainer(Net(), resume_options=options)
