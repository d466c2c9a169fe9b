"""A run deletes only a checkpoint that a newer one of the same history has made needless."""

import math
import os
import random
import shutil
import warnings
from contextlib import nullcontext, suppress
from pathlib import Path

import pytest
import torch
from torch import nn

import resumable
from resumable import CheckpointError, CorruptError, ResumableState, ResumeWarning, Run

from .small import damage, filled, full_disk, small


def steps(folder):
    return [record.step for record in resumable.checkpoints(folder)]


def go_on(folder, count, state=None, **options):
    with Run(folder, state or small(), **{"every_steps": 1, "background": False, **options}) as run:
        run.resume()
        for _ in range(count):
            run.step()
    return run


@pytest.mark.parametrize("options", [{}, {"only": ["model"]}])
@pytest.mark.parametrize("source", ["file", "another run"])
def test_pretrained_weights_do_not_permit_burying_a_run(tmp_path, source, options):
    small().save(tmp_path / "file")
    filled(tmp_path / "another run")
    filled(tmp_path / "run")
    with Run(tmp_path / "run", small()) as run, pytest.raises(CheckpointError, match=r"resume\(init=path\)"):
        run.state.load(tmp_path / source, **options)
        run.save()
    assert steps(tmp_path / "run") == [1, 2, 3]


def test_nor_do_the_runs_own_weights_without_their_step(tmp_path):
    with Run(tmp_path, small()) as run, pytest.raises(CheckpointError, match="bury"):
        run.state.load(filled(tmp_path).latest, only=["model"])
        Run(tmp_path, run.state).save()


def test_a_copy_of_one_of_its_checkpoints_does(tmp_path):
    copy = shutil.copy(filled(tmp_path / "run").checkpoints[0], tmp_path / "kept")
    go_on(tmp_path / "run", 3)
    with Run(tmp_path / "run", small(), keep_last=1, every_steps=1) as run:
        run.state.load(copy)
        run.step()
    assert steps(tmp_path / "run") == [6, 2]


def test_after_going_back_the_furthest_stays_until_it_is_overtaken(tmp_path):
    with filled(tmp_path, count=5, keep_last=1, keep_every=2) as run:
        run.state.load(run.checkpoints[0])
        run.step()
        assert [resumable.read(path)["step"] for path in run.checkpoints] == [2, 4, 5, 3]
    assert steps(go_on(tmp_path, 2, keep_last=1) and tmp_path) == [2, 4, 4, 5]


@pytest.mark.parametrize("offset", [20, -200], ids=["header", "tensor"])
@pytest.mark.parametrize("looked_at", [True, False])
def test_a_damaged_checkpoint_that_is_copied_again_counts_again(tmp_path, offset, looked_at):
    def score(run, *losses):
        for loss in losses:
            run.state.log(loss=loss)
            run.step()

    with Run(tmp_path, small(), keep_best="loss", every_steps=1) as run:
        score(run, 3.0, 1.0)
    best = run.best
    damage(best, offset)
    with Run(tmp_path, small(), every_steps=1, background=False) as run:
        with pytest.warns(ResumeWarning, match="damaged"):
            run.resume()
        score(run, 5.0)
        assert best not in run.checkpoints
        damage(best, offset)  # The bit is as it was.
        if looked_at:
            assert run.best == best and best in map(str, resumable.checkpoints(tmp_path))
        score(run, 6.0, 7.0, 8.0)
    assert (run.best, steps(tmp_path)) == (best, [2, 3, 4, 5])


def with_statistics(**entries):
    model = nn.Linear(2, 2)
    model.register_buffer("accuracy_by_class", torch.zeros(2))
    return ResumableState(model, **entries)


def test_a_nan_in_a_buffer_is_resumed_and_the_last_checkpoint_without_one_stays(tmp_path):
    with go_on(tmp_path, 1, with_statistics(), keep_last=1) as run:
        run.state.model.accuracy_by_class[1] = math.nan
        run.step()
        run.step()
        assert run.rollback().exact and run.state.step == 3
    go_on(tmp_path, 2, with_statistics(), keep_last=1)
    assert [(record.step, record.finite) for record in resumable.checkpoints(tmp_path)] == [(1, True), (5, True)]


@pytest.mark.filterwarnings("ignore::resumable.ResumeWarning")
@pytest.mark.parametrize("entries", [{}, {"ema": None}])
def test_the_last_copy_of_an_entry_stays(tmp_path, entries):
    go_on(tmp_path, 3, small(ema=nn.Linear(2, 2)))
    for _ in range(2):
        go_on(tmp_path, 3, small(**entries), keep_last=1)
    assert steps(tmp_path) == [3, 9]


def test_a_renamed_entry_and_a_pool_that_turns_over_keep_nothing_more(tmp_path):
    go_on(tmp_path, 1, small(ema=nn.Linear(2, 2)))
    with Run(tmp_path, small(average=nn.Linear(2, 2)), keep_last=1, every_steps=1) as run:
        run.resume(rename={"ema": "average"})
        for number in range(3):
            run.state.opponents = {f"step {number}": nn.Linear(1, 1)}
            run.step()
    assert steps(tmp_path) == [4]


def test_a_history_that_is_copied_in_is_named_and_never_deleted(tmp_path):
    go_on(tmp_path / "long", 20, every_steps=10)
    go_on(tmp_path / "short", 5, keep_last=1)
    shutil.copytree(tmp_path / "long", tmp_path / "short", dirs_exist_ok=True)
    with pytest.warns(ResumeWarning, match="step20.*another run"):
        go_on(tmp_path / "short", 20, keep_last=1, every_steps=5)
    assert steps(tmp_path / "short") == [10, 20, 25]
    with Run(tmp_path / "short", small(), keep_last=1, every_steps=1) as run:
        run.state.load(run.checkpoints[1])
        run.step()
    assert steps(tmp_path / "short") == [25, 21]


@pytest.mark.parametrize(("counts_epochs", "kept"), [(True, [0, 4, 8, 9]), (False, [0, 0])])
def test_keep_every_goes_by_epochs_where_no_steps_are_counted(tmp_path, counts_epochs, kept):
    with Run(tmp_path, ResumableState(), keep_last=1, keep_every=4) as run:
        for epoch in range(10):
            run.state.epoch = epoch * counts_epochs
            run.save()
    assert [record.epoch for record in resumable.checkpoints(tmp_path)] == kept


class Housekeeping:
    """Jobs and mishaps in one folder, with a record of every checkpoint that was ever valid in it."""

    def __init__(self, root, chance):
        self.root, self.folder, self.chance = root, root / "run", chance
        self.written, self.originals = {}, {}

    def job(self, folder=None, every=None):
        folder, chance = folder or self.folder, self.chance
        state = with_statistics(**({"ema": nn.Linear(1, 1)} if chance.random() < 0.6 else {}))
        options = {"keep_last": chance.choice([1, 2, 3]), "background": chance.random() < 0.5}
        with suppress(OSError, CorruptError), Run(folder, state, keep_best="loss", **options) as run:
            run.resume(strict=False)
            for _ in range(chance.randrange(1, 5)):
                self.save(run, every or chance.randrange(1, 4))

    def save(self, run, stride):
        state, mishap = run.state, self.chance.choice(["full disk", "buffer", "weights", *[None] * 7])
        state.step += stride
        state.log(loss=(loss := self.chance.random()))
        state.model.accuracy_by_class[0] = math.nan if mishap == "buffer" else 0
        state.model.weight.data.fill_(math.nan if mishap == "weights" else 0)
        with full_disk() if mishap == "full disk" else nullcontext():
            path = run.save()
            state.wait()
        facts = {"step": state.step, "loss": loss, "finite": mishap != "weights", "ema": "ema" in state}
        self.written[Path(path).name] = facts

    def copy_in(self):
        other = self.root / f"other{len(self.written)}-{self.chance.random()}"
        self.job(other, every=self.chance.choice([1, 20]))
        shutil.copytree(other, self.folder, dirs_exist_ok=True)

    def harm(self):
        """The newest, which the next resume finds out. Until then nothing can know."""
        if names := sorted(set(os.listdir(self.folder)) - set(self.originals)):
            path = self.folder / names[-1]
            self.originals[path.name] = data = path.read_bytes()
            self.chance.choice([lambda: damage(path), lambda: path.write_bytes(data[:100])])()

    def repair(self):
        if self.originals:
            name, data = self.originals.popitem()
            (self.folder / name).write_bytes(data)

    def valid(self):
        return {name: self.written[name] for name in os.listdir(self.folder) if name not in self.originals}


def bounds(valid):
    finite = [facts for facts in valid.values() if facts["finite"]]
    return (
        max((facts["step"] for facts in valid.values()), default=0),
        max((facts["step"] for facts in finite), default=0),
        max((-facts["loss"] for facts in finite), default=-1),
        max((facts["step"] for facts in valid.values() if facts["ema"]), default=0),
    )


@pytest.mark.parametrize("seed", [*range(6), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(6, 60))])
@pytest.mark.sampled(2)
def test_no_job_loses_the_furthest_valid_checkpoint_the_best_or_the_last_copy_of_an_entry(tmp_path, seed):
    warnings.simplefilter("ignore", ResumeWarning)
    keeping = Housekeeping(tmp_path, chance := random.Random(seed))
    keeping.folder.mkdir()
    for _ in range(20):
        chance.choice([keeping.copy_in, keeping.harm, keeping.repair, keeping.repair, *[lambda: None] * 3])()
        before = keeping.valid()
        keeping.job()
        after = keeping.valid()
        assert all(now >= then for now, then in zip(bounds(after), bounds(before), strict=True))
        assert after.keys() <= {Path(record).name for record in resumable.checkpoints(keeping.folder)}
    assert len(os.listdir(keeping.folder)) < len(keeping.written)


@pytest.mark.filterwarnings("ignore::resumable.ResumeWarning")
def test_a_digit_in_their_names_does_not_make_two_items_a_pool(tmp_path):
    go_on(tmp_path, 3, small(nets={"resnet50": nn.Linear(1, 1), "vgg16": nn.Linear(1, 1)}))
    go_on(tmp_path, 3, small(nets={"resnet50": nn.Linear(1, 1)}), keep_last=1)
    assert steps(tmp_path) == [3, 6]


def test_a_newest_that_is_both_damaged_and_not_finite_takes_no_valid_ones_place(tmp_path):
    with Run(tmp_path, state := small(), every_steps=1) as run:
        run.step()
        state.step = 8
        state.model.head.bias.data.fill_(math.nan)
        run.step()
        furthest = run.latest
        damage(run.save() and run.latest)
    with Run(tmp_path, small(), every_steps=1, keep_last=1) as run:
        with pytest.warns(ResumeWarning, match="not finite"):
            run.resume()
        run.step()
    assert furthest in run.checkpoints
