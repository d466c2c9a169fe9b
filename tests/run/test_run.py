"""`Run` in one process: when it saves, what it keeps and what it resumes."""

import math
import multiprocessing
import os
import shutil
import signal
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from resumable import CheckpointError, CorruptError, MismatchError, ResumableState, ResumeWarning, Run
from tests.support import run_python

from . import job
from .small import damage, filled, full_disk, handled, learn, small, step_of, steps, weights


@pytest.mark.parametrize("background", [True, False])
def test_it_saves_at_multiples_of_every_steps_and_keeps_the_last(tmp_path, background):
    with Run(tmp_path / "new", small(), every_steps=3, keep_last=2, background=background) as run:
        assert not run.resume().found
        assert (run.checkpoints, run.latest, run.best) == ([], None, None)
        for _ in range(10):
            run.step()
        assert steps(run) == [6, 9]
        assert step_of(run.latest) == 9
    assert (len(os.listdir(tmp_path / "new")), steps(run)) == (2, [9, 10])


def test_it_saves_when_every_seconds_have_passed_since_the_last_save(tmp_path, monkeypatch):
    state = small()
    monkeypatch.setattr("resumable._run.run.time", SimpleNamespace(monotonic=lambda: 25 * state.step))
    with Run(tmp_path, state, every_seconds=60, keep_last=None) as run:
        for _ in range(9):
            run.step()
            if state.step == 4:
                run.save()
        assert steps(run) == [3, 4, 7]


@pytest.mark.parametrize("name", ["keep_last", "every_steps", "every_seconds"])
@pytest.mark.parametrize("value", [0, -1, math.nan, True, "3"])
def test_an_interval_or_count_that_is_not_positive_is_refused(tmp_path, name, value):
    with pytest.raises((ValueError, TypeError), match=f"{name} must be a positive"):
        Run(tmp_path, small(), **{name: value})


def test_other_wrong_arguments_are_refused(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(NotADirectoryError, match="needs a folder"):
        Run(tmp_path / "file", small())
    with pytest.raises(ValueError, match="mode"):
        Run(tmp_path, small(), mode="highest")
    with pytest.raises(TypeError, match="names a logged metric"):
        Run(tmp_path, small(), keep_best=2)
    with pytest.raises(TypeError, match="skipp"):
        Run(tmp_path, small()).resume(skipp=["head.*"])


def test_order_comes_from_the_sequence_and_not_from_clocks_or_steps(tmp_path):
    first = filled(tmp_path, count=11)
    for age, path in enumerate(first.checkpoints):
        os.utime(path, (2e9 - age, 2e9 - age))
    with Run(tmp_path, small()) as run:
        run.state.load(run.checkpoints[0])
        run.save()
        assert steps(run) == [10, 11, 9]
    again = Run(tmp_path, small())
    again.resume()
    assert again.state.step == 9


def test_a_copied_run_prunes_only_its_own_files_in_its_own_folder(tmp_path):
    original = filled(tmp_path / "a")
    shutil.copytree(tmp_path / "a", tmp_path / "b[1]")
    theirs = ["final.safetensors", "ckpt-000001.safetensors", f"{Path(original.latest).name}.bak"]
    for name in theirs:
        shutil.copy(original.latest, tmp_path / "b[1]" / name)
    with Run(tmp_path / "b[1]", small(), keep_last=1, every_steps=1) as run:
        assert run.resume().exact
        run.step()
    assert steps(original) == [1, 2, 3]
    assert sorted(os.listdir(tmp_path / "b[1]")) == sorted([*theirs, Path(run.latest).name])


def test_a_save_that_fails_prunes_nothing(tmp_path):
    with Run(tmp_path, small(), keep_last=1) as run:
        run.save()
        run.state.wait()
        with full_disk(), pytest.raises(OSError, match="No space"):
            run.save()
            run.state.wait()
        assert steps(run) == [0]


@pytest.mark.parametrize(("mode", "best"), [("min", 2), ("max", 4)])
def test_the_best_survives_restarts_and_is_never_nan(tmp_path, mode, best):
    for score in [math.nan, 0.2, 0.5, 0.9, 0.2, math.nan, 0.9]:
        with Run(tmp_path, small(), keep_last=1, keep_best="score", mode=mode) as run:
            run.resume()
            run.step()
            run.state.log(score=torch.tensor(score))
            run.save()
    assert step_of(run.best) == best
    assert steps(run) == [best, 7]


def test_pruning_warns_once_when_nothing_has_competed(tmp_path):
    with Run(tmp_path, small(), keep_last=1, keep_best="val_los") as run:
        run.save()
        with pytest.warns(ResumeWarning, match="none has competed for keep_best='val_los'"):
            run.save()
        run.save()


def test_periodic_saves_before_the_first_validation_do_not_warn(tmp_path):
    with Run(tmp_path, small(), keep_last=1, keep_best="val", every_steps=1) as run:
        for _ in range(3):
            run.step()
        run.state.log(val=1.0)
        run.save()
    assert run.best == run.latest


def test_the_first_score_may_follow_its_save_without_a_warning(tmp_path):
    with Run(tmp_path, small(), keep_last=1, keep_best="val", every_steps=2) as run:
        for _ in range(5):
            learn(run.state)
            run.step()
        run.save()
        run.state.log(val=1.0)
    assert step_of(run.best) == 5


@pytest.mark.parametrize(("logged", "warns_at"), [("val", 2), ("misspelt", 3)])
def test_periodic_saves_that_never_compete_warn_once_that_is_clear(tmp_path, logged, warns_at):
    run = Run(tmp_path, small(), keep_last=1, keep_best="val", every_steps=1, background=False)
    with pytest.raises(ResumeWarning, match="none has competed"), run:  # The suite makes warnings errors.
        for _ in range(3):
            learn(run.state)
            run.state.log(**{logged: 1.0})  # For weights that no checkpoint has.
            learn(run.state)
            run.step()
    assert run.state.step == warns_at


@pytest.mark.parametrize(("poison", "kept"), [("weight", [2, 5]), ("running_mean", [2, 5]), ("mask", [5])])
def test_the_last_finite_weights_are_never_pruned(tmp_path, poison, kept):
    for step in range(1, 6):
        norm = nn.BatchNorm1d(3)
        norm.register_buffer("mask", torch.zeros(3))
        with Run(tmp_path, ResumableState(norm), keep_last=1, every_steps=1) as run:
            if run.latest:
                run.state.load(run.latest)
            if step == 3:
                getattr(norm, poison).data[1] = math.nan if poison == "running_mean" else -math.inf
            run.step()
    assert [run.state.load(path) and run.state.step for path in run.checkpoints] == kept


@pytest.mark.parametrize("offset", [20, -200], ids=["header", "tensor"])
def test_a_damaged_checkpoint_is_passed_over_and_displaces_no_sound_one(tmp_path, offset):
    newest = filled(tmp_path).latest
    damage(newest, offset)
    with Run(tmp_path, small(), every_steps=1) as run:
        with pytest.warns(ResumeWarning, match=f"(?s)damaged.*{Path(newest).name}"):
            assert run.resume().found
        assert steps(run) == [1, 2]
        run.step()
    with Run(tmp_path, small(), every_steps=1) as run:
        run.resume()
        run.step()
        assert steps(run) == [2, 3, 4]
        assert os.path.exists(newest)
        run.step()
    assert len(os.listdir(tmp_path)) == 3


def test_as_an_error_the_warning_about_damage_comes_before_any_change(tmp_path):
    damage(filled(tmp_path).latest)
    state = small()
    with warnings.catch_warnings(), pytest.raises(ResumeWarning):
        warnings.simplefilter("error")
        Run(tmp_path, state).resume()
    assert weights(state) == weights(small())


def test_a_folder_of_damaged_checkpoints_raises_and_is_not_saved_over(tmp_path):
    for path in filled(tmp_path).checkpoints:
        damage(path)
    run = Run(tmp_path, small())
    with pytest.raises(CorruptError, match="Every checkpoint"):
        run.resume(missing_ok=True)
    with pytest.raises(CheckpointError, match="already holds"):
        run.save()


def test_a_mismatch_is_not_passed_over_and_swallowing_it_buries_nothing(tmp_path):
    filled(tmp_path)
    with Run(tmp_path, small(classes=5)) as run:
        run.resume(resize=["head.*"])
        run.save()
    before = sorted(os.listdir(tmp_path))
    with Run(tmp_path, small()) as run:
        with pytest.raises(MismatchError):
            run.resume()
        run.resume(resize=["head.*"], dry_run=True)
        with pytest.raises(CheckpointError, match=r"Call run\.resume\(\) first"):
            run.save()
    assert sorted(os.listdir(tmp_path)) == before


def test_init_gives_weights_alone_and_its_options_are_never_repeated(tmp_path):
    pretrained = small(seed=1, names=("trunk", "head"), classes=7)
    learn(pretrained)
    pretrained.step = 50
    pretrained.save(tmp_path / "pretrained")
    options = {"init": tmp_path / "pretrained", "rename": {"trunk": "body"}, "skip": ["head.*"]}
    with Run(tmp_path / "run", small(), every_steps=1) as run:
        report = run.resume(**options)
        assert not report.found
        assert "pretrained" in str(report)
        assert (run.state.step, dict(run.state.optimizer.state)) == (0, {})
        assert weights(run.state) == weights(pretrained)[:2] + weights(small())[2:]
        learn(run.state)
        run.step()
    os.remove(tmp_path / "pretrained")
    for given in options, {}, options:
        trained = weights(run.state)
        with Run(tmp_path / "run", small(), every_steps=1, keep_last=1) as run:
            assert run.resume(**given).exact
            assert weights(run.state) == trained
            learn(run.state)
            run.step()


def test_an_absent_init_is_an_error(tmp_path):
    with pytest.raises(FileNotFoundError):
        Run(tmp_path, small()).resume(init=tmp_path / "typo")


def test_a_swap_of_names_in_mid_run_is_applied_once(tmp_path):
    with Run(tmp_path, small(classes=3)) as run:
        run.save()
    for _ in range(2):
        with Run(tmp_path, small(seed=1, classes=3)) as run:
            run.resume(rename={"body": "head", "head": "body"})
            assert torch.equal(run.state.model.body.weight, small(classes=3).model.head.weight)
            run.save()


def test_a_second_writer_is_stopped_and_the_first_goes_on(tmp_path):
    with Run(tmp_path, small(), keep_last=1, every_steps=1) as first:
        first.step()
        first.state.wait()
        with Run(tmp_path, small()) as second:
            assert second.resume().found
            with pytest.raises(CheckpointError, match="Another Run is writing"):
                second.save()
        first.step()
    assert steps(first) == [2]


def test_without_locks_the_writer_that_is_overtaken_raises(tmp_path):
    folder = f"memory://{tmp_path}"
    with Run(folder, small(), keep_last=1) as first, Run(folder, small(), keep_last=1, every_steps=1) as second:
        second.step()
        assert steps(second) == [1]
        with pytest.raises(CheckpointError, match=r"Another Run is writing.*has appeared"):
            first.save()
        second.step()
    assert steps(first) == [2]


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1])
@pytest.mark.parametrize(("call", "saved_step"), [(Run.step, 1), (Run.save, 0)])
def test_a_signal_saves_at_the_next_call_and_not_in_the_handler(tmp_path, number, call, saved_step):
    with handled(number) as received:
        with pytest.raises(SystemExit) as stop, Run(tmp_path, small()) as run:
            signal.raise_signal(number)
            assert run.checkpoints == []
            learn(run.state)
            call(run)
        assert received == []
        signal.raise_signal(number)
        assert received == [number]
    assert stop.value.code == 128 + number
    resumed = Run(tmp_path, small())
    resumed.resume()
    assert (resumed.state.step, weights(resumed.state)) == (saved_step, weights(run.state))


def test_a_signal_that_no_call_saw_is_passed_on_and_an_exception_saves_nothing(tmp_path):
    with handled(signal.SIGTERM) as received, pytest.raises(ZeroDivisionError), Run(tmp_path, small()) as run:
        signal.raise_signal(signal.SIGTERM)
        assert received == []
        raise ZeroDivisionError
    assert received == [signal.SIGTERM]
    assert run.checkpoints == []


def test_a_signal_that_is_passed_on_ends_the_process_after_its_write_and_its_traceback(tmp_path):
    script = (
        "import signal, sys, resumable\n"
        "with resumable.Run(sys.argv[1], resumable.ResumableState()) as run:\n"
        "    run.save(); signal.raise_signal(signal.SIGTERM); 1 / 0"
    )
    result = run_python(script, tmp_path)
    assert result.returncode == -signal.SIGTERM
    assert "ZeroDivisionError" in result.stderr
    assert Run(tmp_path, ResumableState()).resume().exact


def test_a_forked_child_can_still_be_terminated(tmp_path):
    context = multiprocessing.get_context("fork")
    started = context.Event()

    def idle():
        started.set()
        for _ in range(600):
            threading.Event().wait(0.1)

    with Run(tmp_path, small()):
        child = context.Process(target=idle, daemon=True)
        child.start()
        started.wait()
        child.terminate()
        child.join()
    assert child.exitcode == -signal.SIGTERM


def test_outside_the_main_thread_it_works_without_signals(tmp_path):
    with ThreadPoolExecutor(1) as pool:
        assert steps(pool.submit(filled, tmp_path).result()) == [1, 2, 3]


def test_a_stop_inside_an_accumulation_window_keeps_its_gradients(tmp_path):
    def train(folder, stop):
        state = job.build()
        with Run(folder, state, every_steps=1, grads=True) as run:
            run.resume()
            for number, (inputs, targets) in enumerate(state.loader, state.loader.position + 1):
                (state.model(inputs).squeeze(1) - targets).square().mean().backward()
                if number % 4 == 0:
                    state.optimizer.step()
                    state.optimizer.zero_grad()
                run.step()
                if number == stop:
                    break
        return weights(state)

    results = [train(tmp_path / "stopped", stop) for stop in (3, 6, None)]
    assert results[-1] == train(tmp_path / "unbroken", None)


def test_a_change_of_directory_does_not_move_the_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with Run("relative", small()) as run:
        monkeypatch.chdir(tmp_path.parent)
        run.save()
    assert Path(run.latest).parent == tmp_path / "relative"


def test_a_load_from_elsewhere_does_not_let_a_failed_resume_bury_the_run(tmp_path):
    filled(tmp_path / "run")
    before, state = sorted(os.listdir(tmp_path / "run")), small(classes=5)
    state.save(tmp_path / "pretrained")
    state.load(tmp_path / "pretrained")
    with Run(tmp_path / "run", state) as run:
        with pytest.raises(MismatchError):
            run.resume()
        with pytest.raises(CheckpointError, match=r"Call run\.resume\(\) first"):
            run.save()
        assert sorted(os.listdir(tmp_path / "run")) == before
        state.load(run.latest, resize=["head.*"])
        run.save()


def test_a_signal_that_was_answered_is_not_passed_on_when_its_exit_is_caught(tmp_path):
    passed_on = []
    previous = signal.signal(signal.SIGUSR1, lambda *_: passed_on.append(True))
    try:
        with Run(tmp_path, ResumableState()) as run:
            signal.raise_signal(signal.SIGUSR1)
            with pytest.raises(SystemExit):
                run.step()
    finally:
        signal.signal(signal.SIGUSR1, previous)
    assert not passed_on and run.latest


@pytest.mark.parametrize(("ignore", "calls"), [((), 5), ("model/body.calls", 0), (["*.calls"], 0)])
def test_what_is_ignored_is_neither_saved_nor_compared(tmp_path, ignore, calls):
    def build():
        model = nn.ModuleDict({"body": nn.Linear(1, 1)})
        model.body.calls = 0
        return ResumableState(model)

    with Run(tmp_path, state := build(), ignore=ignore) as run:
        state.model.body.calls = 5
        run.save()
    state = build()
    assert Run(tmp_path, state, ignore=ignore).resume().exact
    assert state.model.body.calls == calls
