"""What `on_train_epoch_start` makes and no checkpoint can hold."""

import copy
import csv
import inspect
import itertools
import pickle
import random
import warnings
from pathlib import Path

import pytest
import torch
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import ModelCheckpoint
from torchdata.stateful_dataloader import StatefulDataLoader

from resumable import ResumableLoader, ResumeWarning

from ..support import assert_same
from .jobs import EPOCH, Learner, Noisy, SaveIn, fit, loader, outcome, report_of
from .stops import assert_named, job_with, saved


def endless(data):
    while True:
        yield from data


def rows():
    Path("rows.csv").write_text("1\n2\n3\n4\n")
    return open("rows.csv")


ITERATORS = {
    "loader": lambda module: iter(loader()),
    "generator that shuffles again": lambda module: endless(loader(8)),
    "sequence": lambda module: iter(random.sample(range(9), EPOCH + module.epochs)),
    "loader with its own generator": lambda module: iter(module.seeded),
    "cycle": lambda module: itertools.cycle(loader(8)),
    "workers": lambda module: iter(loader(num_workers=1)),
    "resumable loader": lambda module: iter(ResumableLoader(loader())),
    "csv": lambda module: csv.reader(["1", "2", "3", "4"], quoting=csv.QUOTE_NONNUMERIC),
}


class SemiSupervised(Learner):
    def __init__(self, kind="loader"):
        super().__init__()
        self.kind, self.epochs, self.seeded = kind, 0, loader(generator=torch.Generator().manual_seed(0))

    def on_train_epoch_start(self):
        self.epochs += 1
        self.extra = ITERATORS[self.kind](self)
        self.weigh = lambda x: torch.as_tensor(x).float().mean() * self.epochs

    def loss(self, batch):
        return super().loss(batch) * (1 + self.weigh(next(self.extra)))


def assert_exact(job, path, expected, *callbacks):
    resumed = fit(job, *callbacks, resume=path, start=1)
    assert str(report_of(resumed)) == "Resumed exactly.", path
    assert_same(outcome(resumed), expected)


@pytest.mark.parametrize("kind", [pytest.param(k, marks=[pytest.mark.slow] * (i > 0)) for i, k in enumerate(ITERATORS)])
def test_an_iterator_goes_on_and_does_so_again_after_a_second_stop(kind):
    job, again = job_with(lambda: SemiSupervised(kind)), SaveIn("again", ["on_train_batch_end"])
    path, expected = saved(job, index=EPOCH + 1)
    assert_exact(job, path, expected, again)
    assert_exact(job, again.paths[0], expected)


@pytest.mark.slow
def test_it_goes_on_from_each_hook():
    job, saver = job_with(SemiSupervised), SaveIn("saved")
    expected = outcome(fit(job, saver))
    for path in saver.paths:
        assert_exact(job, path, expected)


def test_it_goes_on_after_a_stop_and_after_an_epoch():
    job = job_with(SemiSupervised)
    expected = outcome(fit(job))
    for steps in 2, EPOCH:
        fit(job, ModelCheckpoint(".", f"at-{steps}"), max_steps=steps)
        assert_exact(job, f"at-{steps}.ckpt", expected)


class Supplies(Callback):
    def on_train_epoch_start(self, trainer, module):
        module.sources["rows"] = iter(loader(8))
        self.file = open("log.txt", "a")  # noqa: SIM115

    def on_train_epoch_end(self, trainer, module):
        self.file.close()


class Supplied(Learner):
    def __init__(self):
        super().__init__()
        self.sources = {"rows": None}

    def loss(self, batch):
        extra = None if self.sources["rows"] is None else next(self.sources["rows"], None)
        if extra is None:
            self.sources["rows"] = None
        return super().loss(batch if extra is None else batch + extra)


@pytest.mark.slow
@pytest.mark.parametrize("index", [0, 2])
def test_a_callback_may_open_a_file_and_fill_a_slot_that_training_empties(index):
    path, expected = saved(job_with(Supplied), Supplies(), index=index)
    assert_exact(job_with(Supplied), path, expected, Supplies())


class Holding(Learner):
    def __init__(self, data):
        super().__init__()
        self.data = data

    def on_train_epoch_start(self):
        self.extra = iter(self.data)

    def loss(self, batch):
        return super().loss(batch + next(self.extra))


@pytest.mark.slow
@pytest.mark.parametrize(
    "data", [lambda: ResumableLoader(loader()), lambda: StatefulDataLoader(Noisy(), batch_size=4, shuffle=True)]
)
def test_a_loader_that_keeps_its_own_position_is_exact_or_named(data):
    job, saver = job_with(lambda: Holding(data()), max_epochs=3), SaveIn("saved", ["on_train_batch_end"])
    warnings.simplefilter("ignore", ResumeWarning)
    expected = outcome(fit(job, saver))
    for path in saver.paths[1], saver.paths[EPOCH + 1]:
        resumed = fit(job, resume=path, start=1)
        if report_of(resumed).exact:
            assert_same(outcome(resumed), expected)


class FromWeights(Holding):
    def on_train_epoch_start(self):
        self.extra = iter(self.net.head.weight.detach().flatten().clone())


class StartsOver(Holding):
    def loss(self, batch):
        if (extra := next(self.extra, None)) is None:
            self.extra = iter(self.data)
            extra = next(self.extra)
        return Learner.loss(self, batch + extra)


class MakesItOnce(Holding):
    def on_train_epoch_start(self):
        if self.current_epoch == 0:
            self.extra = endless(self.data)


class ReadsAFile(Holding):
    def on_train_epoch_start(self):
        self.extra = rows()

    def loss(self, batch):
        return Learner.loss(self, batch + float(next(self.extra)))

    def on_train_epoch_end(self):
        self.extra.close()


@pytest.mark.parametrize(
    "module", [FromWeights, *(pytest.param(it, marks=pytest.mark.slow) for it in (StartsOver, MakesItOnce, ReadsAFile))]
)
def test_what_cannot_be_read_again_is_named_and_the_run_goes_on(module):
    job = job_with(lambda: module(loader(8)))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ResumeWarning)
        path, _ = saved(job, index=EPOCH + 2)
    assert_named("model/extra", job, path)


class Boosted(Learner):
    def __init__(self):
        super().__init__()
        self.boost = None

    def on_train_start(self):
        self.boost = 3.0

    def loss(self, batch):
        boost, self.boost = self.boost or 1, None
        return super().loss(batch) * boost


def test_what_training_has_emptied_is_not_filled_again():
    assert_exact(job_with(Boosted), *saved(job_with(Boosted)))


class LooksAhead(Learner):
    def on_train_epoch_start(self):
        self.numbers, self.rows, self.extra = iter(range(99)), endless([1]), iter(loader())

    def loss(self, batch):
        assert inspect.isgenerator(self.rows) and isinstance(self.extra, type(iter(loader())))
        copies = copy.copy(self.numbers), copy.deepcopy(self.numbers), pickle.loads(pickle.dumps(self.numbers))
        number = next(self.numbers)
        assert [next(each) for each in copies] == [number] * 3
        return super().loss(batch + next(self.extra)) * (number + next(self.rows))


def test_a_stand_in_has_its_iterators_class_and_copies():
    path, expected = saved(job_with(LooksAhead), index=1)
    assert_exact(job_with(LooksAhead), path, expected)
