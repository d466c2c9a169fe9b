"""Reading a run's folder without a `Run`."""

import math
import multiprocessing
import os
from collections import deque
from pathlib import Path
from unittest import mock

import pytest
import torch

import resumable
from resumable import CorruptError, ResumableState, ResumeWarning, Run
from resumable._engine import Engine

from .small import damage, filled, small


@pytest.fixture
def folder(tmp_path):
    with Run(tmp_path / "run", small(), keep_best="<val>", keep_last=2) as run:
        for value in 0.5, 0.25, 0.75, 1.0, math.nan:
            run.state.step += 10
            run.state.epoch += 1
            run.state.log(**{"<val>": value})
            run.state.model.head.bias.data.fill_(value)
            run.save()
    return tmp_path / "run"


def test_the_records_describe_each_checkpoint_and_serve_as_paths(folder):
    records = resumable.checkpoints(folder)
    described = [(r.step, r.epoch, r.finite, r.best) for r in records]
    assert described == [(20, 2, True, True), (40, 4, True, False), (50, 5, False, False)]
    assert records[0].metrics == {"<val>": 0.25}
    assert [r.size for r in records] == [os.path.getsize(r) for r in records]
    assert [r.path for r in records] == Run(folder, small()).checkpoints
    state = small()
    assert state.load(records[0]).exact and state.step == resumable.read(records[0])["step"] == 20


def test_they_print_as_a_table_in_a_terminal_and_in_a_notebook(folder):
    records = resumable.checkpoints(folder)
    head, best, _, last = (line.split() for line in str(records).splitlines())
    assert head == ["step", "epoch", "<val>", "size", "note", "name"]
    assert best[:3] + best[4:] == ["20", "2", "0.25", "best", Path(records[0]).name]
    assert last[4:6] == ["not", "finite"]
    assert len(repr(records[1:]).splitlines()) == 3
    assert "<th>&lt;val&gt;</th>" in records._repr_html_() and records._repr_html_().count("<tr>") == 4


def test_looking_writes_nothing_and_needs_no_lock(folder):
    with Run(folder, small()) as run:
        run.state.load(run.latest)
        run.save()
        run.state.wait()
        before = os.stat(folder).st_mtime_ns
        assert len(resumable.checkpoints(folder)) == 4
        assert os.stat(folder).st_mtime_ns == before


def test_what_is_no_runs_folder_is_refused(folder, tmp_path):
    with pytest.raises(FileNotFoundError, match="no such folder"):
        resumable.checkpoints(tmp_path / "typo")
    with pytest.raises(NotADirectoryError, match="not a run's folder"):
        resumable.checkpoints(resumable.checkpoints(folder)[0])
    assert resumable.checkpoints(tmp_path) == [] and str(resumable.checkpoints(tmp_path)) == "No checkpoints."


@pytest.mark.parametrize("offset", [20, -200], ids=["header", "tensor"])
def test_a_folder_stands_for_its_newest_sound_checkpoint(tmp_path, offset):
    paths = filled(tmp_path, count=2).checkpoints
    state = small()
    assert state.load(tmp_path).exact and state.step == resumable.read(tmp_path)["step"] == 2
    damage(paths[1], offset)
    with pytest.warns(ResumeWarning, match="damaged"):
        assert state.load(tmp_path).exact and state.step == 1
    damage(paths[0], offset)
    with pytest.raises(CorruptError, match="Every checkpoint"):
        state.load(tmp_path, missing_ok=True)


def test_a_folder_does_not_stand_for_weights_that_are_not_finite(folder):
    with pytest.warns(ResumeWarning, match="not finite"):
        assert resumable.read(folder)["step"] == 40


def test_a_run_that_has_not_saved_yet_is_missing(tmp_path):
    with Run(tmp_path / "run", small()):
        assert not small().load(tmp_path / "run", missing_ok=True).found
        with pytest.raises(CorruptError, match="empty folder"):
            small().load(tmp_path / "run")
    (tmp_path / "run" / "ckpt-000001-step5-0123abcd.safetensors").mkdir()
    assert not small().load(tmp_path / "run", missing_ok=True).found
    with pytest.raises(FileNotFoundError, match="No save"):
        small().load(tmp_path / "run")


def prune_eagerly(folder, saved, stop):
    state = ResumableState(data=torch.zeros(1000))
    with Run(folder, state, keep_last=1, keep_every=10**9, background=False) as run:
        while not stop.is_set():
            state.data.fill_(state.step)
            run.save()
            state.step += 1
            if state.step == 2:
                saved.set()


def test_a_reader_always_gets_a_recent_checkpoint_while_a_trainer_prunes(tmp_path):
    context = multiprocessing.get_context("fork")
    saved, stop = context.Event(), context.Event()
    trainer = context.Process(target=prune_eagerly, args=(tmp_path, saved, stop))
    trainer.start()
    try:
        assert saved.wait(120)
        seen = [1]
        while len(set(seen)) < 40 and trainer.is_alive():
            data = resumable.read(tmp_path)
            assert data["step"] >= seen[-1] and (data["data"] == data["step"]).all()  # Never the milestone at 0.
            assert resumable.checkpoints(tmp_path)[-1].step >= data["step"]
            seen.append(data["step"])
    finally:
        stop.set()
        trainer.join(120)
    assert trainer.exitcode == 0


def test_a_resume_goes_on_to_a_newer_checkpoint_when_its_own_has_just_been_pruned(tmp_path):
    trainer, load = Run(tmp_path, small(), keep_last=1, every_steps=1, background=False), Engine.load
    trainer.step()

    def load_late(*arguments):
        if trainer.state.step == 1:
            trainer.step()
        return load(*arguments)

    reader = Run(tmp_path, small())
    with mock.patch.object(Engine, "load", load_late):
        assert reader.resume().exact and reader.state.step == 2


def test_each_logged_value_keeps_its_step_across_a_resume(tmp_path):
    expected = {"loss": [], "val": []}
    for stop in 7, 200:
        with Run(tmp_path, ResumableState(), save_on_exit=True) as run:
            run.resume()
            while (step := run.state.step) < stop:
                for name in ["loss"] * (1 + (step == 3)) + ["val"] * (step % 3 == 0 or step % 7 == 0):
                    run.state.log(**{name: step / 2})
                    expected[name].append((step, step / 2))
                run.step()
    assert resumable.history(run.state) == resumable.history(tmp_path) == expected


def test_steps_follow_a_rollback_whether_or_not_it_skips_the_history(tmp_path):
    with Run(tmp_path, ResumableState(), every_steps=2) as run:
        for value in range(3):
            run.state.log(a=value, b=value)
            run.step()
        run.rollback(skip=["metrics/b"])
        run.state.log(a=9, b=9)
    assert resumable.history(run.state) == {"a": [(0, 0), (1, 1), (2, 9)], "b": [(0, 0), (1, 1), (2, 2), (2, 9)]}


def test_steps_are_not_made_up_for_histories_that_are_changed_by_hand(path):
    def build(room):
        return ResumableState(metrics={"own": [7], "window": deque(maxlen=room), "fixed": torch.ones(1)})

    state = build(3)
    for state.step in 1, 2, 4, 8:
        state.log(own=0, window=state.step)
    state.metrics["own"].append(5)
    expected = {"own": [(None, 7), (1, 0), (2, 0), (4, 0), (8, 0), (None, 5)], "fixed": [(None, 1.0)]}
    state.save(path)
    assert resumable.history(path) == expected | {"window": [(2, 2), (4, 4), (8, 8)]}
    with pytest.warns(ResumeWarning, match="truncated"):
        (state := build(2)).load(path)
    assert resumable.history(state) == expected | {"window": [(4, 4), (8, 8)]}
    del state.metrics["own"][0]
    assert {step for step, _ in resumable.history(state)["own"]} == {None}
