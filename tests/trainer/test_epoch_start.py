"""What `on_epoch_begin` makes and no checkpoint can hold."""

import random

import pytest
from torch.utils.data import DataLoader
from transformers import TrainerCallback

from .jobs import Rows, cases, fit, forked, train


class Unlabelled(TrainerCallback):
    def __init__(self):
        self.epochs = 0

    def on_epoch_begin(self, *args, **kwargs):
        self.epochs += 1
        self.extra = iter(DataLoader(Rows(12 + self.epochs, augmented=True), batch_size=4, shuffle=True))
        self.weigh = lambda x: x.mean() * self.epochs

    def on_step_end(self, *args, model, **kwargs):
        model.head.bias.data += self.weigh(next(self.extra)["x"])


SAVES = {"in an epoch": ("steps", 4), "at its last step": ("steps", 3), "after it": ("epoch", 3)}


@pytest.mark.parametrize("when", cases(SAVES, quick=["in an epoch"]))
def test_an_iterator_and_a_function_come_back(when, tmp_path):
    strategy, step = SAVES[when]
    unbroken = fit(tmp_path, callbacks=[Unlabelled()], save_strategy=strategy)
    resumed = fit(tmp_path, tmp_path / f"checkpoint-{step}", callbacks=[Unlabelled()], save_strategy=strategy)
    assert resumed.state == unbroken.state
    assert str(resumed.report) == "Resumed exactly." and not resumed.warned and not unbroken.warned


@pytest.mark.slow
def test_each_rank_reads_its_own_again(tmp_path):
    def on_ranks(resume):
        return forked(lambda: train(tmp_path, resume, callbacks=[Unlabelled()], ddp_backend="gloo"), 2)

    for unbroken, resumed in zip(on_ranks(None), on_ranks(tmp_path / "checkpoint-3"), strict=True):
        assert resumed.state == unbroken.state and resumed.report.exact


class Ranks(TrainerCallback):
    def on_epoch_begin(self, *args, model, **kwargs):
        self.extra = iter(model.head.weight.flatten().tolist())

    def on_step_end(self, *args, **kwargs):
        next(self.extra)


@pytest.mark.slow
def test_an_iterator_that_gives_other_items_is_named(tmp_path):
    fit(tmp_path, callbacks=[Ranks()])
    resumed = fit(tmp_path, tmp_path / "checkpoint-2", callbacks=[Ranks()])
    assert not resumed.report.exact and "callbacks/Ranks/extra" in resumed.warned[0]


class Boosts(TrainerCallback):
    def __init__(self):
        self.first = self.each = None

    def on_train_begin(self, *args, **kwargs):
        self.first = 1.0

    def on_epoch_begin(self, *args, **kwargs):
        self.each = self.once = 2.0

    def on_step_end(self, *args, model, **kwargs):
        model.head.bias.data += (self.first or 0) + (self.each or 0) + vars(self).pop("once", 0)
        self.first = self.each = None


@pytest.mark.slow
def test_what_training_has_emptied_is_not_filled_again(tmp_path):
    unbroken = fit(tmp_path, callbacks=[Boosts()])
    resumed = fit(tmp_path, tmp_path / "checkpoint-4", callbacks=[Boosts()])
    assert resumed.state == unbroken.state and str(resumed.report) == "Resumed exactly."


class DrawsFromItsOwn(TrainerCallback):
    def __init__(self):
        self.generator = random.Random(0)

    def on_epoch_begin(self, *args, **kwargs):
        self.noise = iter(self.generator.random, None)

    def on_step_end(self, *args, model, **kwargs):
        model.head.bias.data += next(self.noise)


@pytest.mark.slow
def test_an_iterator_may_draw_from_its_callbacks_generator(tmp_path):
    unbroken = fit(tmp_path, callbacks=[DrawsFromItsOwn()])
    resumed = fit(tmp_path, tmp_path / "checkpoint-4", callbacks=[DrawsFromItsOwn()])
    assert resumed.state == unbroken.state and str(resumed.report) == "Resumed exactly."
