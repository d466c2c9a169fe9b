"""How a run's block begins and ends."""

import itertools
import linecache
import os
import signal
import sys
from collections import Counter
from contextlib import suppress

import pytest
from torch.utils.data import DataLoader

import resumable
from resumable import ResumableLoader, ResumableState, ResumeWarning, Run
from resumable._storage.local import try_lock

from .small import handled, learn, small, steps, weights

NUMBERS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)


@pytest.fixture(autouse=True)
def _ctrl_c_raises():
    """As in a terminal, however the tests were started."""
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous)


@pytest.mark.parametrize("background", [True, False])
def test_save_returns_the_path(tmp_path, background):
    with Run(tmp_path, small(), background=background) as run:
        assert run.save() == run.latest


def test_save_on_exit_saves_only_steps_that_are_not_saved_yet(tmp_path):
    def by_hand(run):
        run.state.load(run.latest)
        run.state.step += 1

    for body, expected in [
        (lambda run: None, []),
        (lambda run: run.step(), [1]),
        (lambda run: None, [1]),
        (lambda run: (run.step(), run.save()), [1, 2]),
        (lambda run: (run.step(), run.rollback()), [1, 2]),
        (by_hand, [1, 2, 3]),
    ]:
        with Run(tmp_path, small(), save_on_exit=True) as run:
            run.resume()
            body(run)
        assert steps(run) == expected


def test_save_on_exit_saves_nothing_after_an_exception(tmp_path):
    with pytest.raises(ZeroDivisionError), Run(tmp_path, small(), save_on_exit=True) as run:
        run.step()
        raise ZeroDivisionError
    assert steps(run) == []


def test_ctrl_c_finishes_the_step_saves_and_raises(tmp_path):
    with pytest.raises(KeyboardInterrupt), Run(tmp_path, small(), save_on_exit=True) as run:
        signal.raise_signal(signal.SIGINT)
        learn(run.state)
        run.step()
        pytest.fail("The run went on.")
    resumed = small()
    assert resumed.load(tmp_path).exact
    assert (resumed.step, weights(resumed)) == (1, weights(run.state))


def test_a_second_ctrl_c_raises_at_once_and_only_once(tmp_path):
    with (
        handled(signal.SIGINT) as passed_on,
        pytest.raises(KeyboardInterrupt),
        Run(tmp_path, small(), save_on_exit=True) as run,
    ):
        run.step()
        signal.raise_signal(signal.SIGINT)
        run.state.between = True
        signal.raise_signal(signal.SIGINT)
    assert run.state.between and (steps(run), passed_on) == ([], [])


def test_whoever_catches_ctrl_c_can_train_on(tmp_path):
    with Run(tmp_path, small(), save_on_exit=True) as run:
        for _ in range(2):
            signal.raise_signal(signal.SIGINT)
            with pytest.raises(KeyboardInterrupt):
                run.step()
            run.step()
    assert steps(run) == [1, 3, 4]


def test_ctrl_c_after_the_last_step_saves_and_raises(tmp_path):
    with pytest.raises(KeyboardInterrupt), Run(tmp_path, small(), save_on_exit=True) as run:
        run.step()
        signal.raise_signal(signal.SIGINT)
    assert steps(run) == [1]


def test_without_save_on_exit_ctrl_c_is_left_alone(tmp_path):
    with Run(tmp_path, small()), pytest.raises(KeyboardInterrupt):
        signal.raise_signal(signal.SIGINT)


def test_data_workers_outlast_the_ctrl_c_that_a_terminal_sends_them(tmp_path):
    def pid_after_ctrl_c(_):
        os.kill(os.getpid(), signal.SIGINT)
        return os.getpid()

    loader = DataLoader(range(3), collate_fn=pid_after_ctrl_c, num_workers=1, multiprocessing_context="fork")
    with Run(tmp_path, small(), save_on_exit=True):
        assert len(list(loader)) == 3


def test_a_folder_that_cannot_be_written_is_an_error_on_entry(tmp_path):
    handlers = list(map(signal.getsignal, NUMBERS))
    (tmp_path / "link").symlink_to("/proc/self")  # Where not even root can write.
    run = Run(tmp_path / "link" / "run", small(), save_on_exit=True)
    with pytest.raises(OSError, match=r"Cannot save.*link/run"), run:
        pytest.fail("The block was entered.")
    assert list(map(signal.getsignal, NUMBERS)) == handlers


def test_entering_leaves_no_file(tmp_path):
    with Run(tmp_path, small()):
        assert os.listdir(tmp_path) == []


@pytest.mark.slow
def test_an_interrupt_at_any_line_leaves_no_handler_lock_or_flag_behind(tmp_path):
    package = os.path.dirname(resumable.__file__)
    files = [f"{package}/{name}.py" for name in ("_run/run", "_run/signals", "_storage/disk", "_shield")]
    handlers = list(map(signal.getsignal, NUMBERS))
    for nth in itertools.count():
        lines, visits = itertools.count(), Counter()

        def interrupt(frame, event, _, nth=nth, lines=lines, visits=visits):
            if frame.f_code.co_filename not in files or "__del__" in (
                frame.f_code.co_name,
                frame.f_back.f_code.co_name,
            ):
                return None
            visits[place := (frame.f_code, frame.f_lineno, event)] += 1
            if event == "line" and visits[place] <= 2 and _does_work(frame) and next(lines) == nth:
                raise KeyboardInterrupt
            return interrupt

        folder = tmp_path / str(nth)
        run, tracer = Run(folder, ResumableState(), save_on_exit=True, background=False), sys.gettrace()
        with suppress(KeyboardInterrupt):
            sys.settrace(interrupt)
            try:
                with run:
                    run.step()
            finally:
                sys.settrace(tracer)
        assert list(map(signal.getsignal, NUMBERS)) == handlers, nth
        with run:
            descriptor = os.open(folder, os.O_RDONLY)
            assert try_lock(descriptor), nth
            os.close(descriptor)
            assert run.save() == run.latest
        if next(lines) <= nth:
            break
    assert nth > 50


def _does_work(frame):
    """Python handles a signal only where a line calls something or loops, and so not at a bare `try:`."""
    return linecache.getline(frame.f_code.co_filename, frame.f_lineno).strip() != "try:"


def with_loaders():
    return small(**{name: ResumableLoader(DataLoader(range(4))) for name in ("loader", "validation")})


@pytest.mark.parametrize("total", [3, 4])
def test_a_batch_that_the_loop_took_before_its_break_spoils_the_resume(tmp_path, total):
    with Run(tmp_path, state := with_loaders(), save_on_exit=True) as run:
        for _ in state.loader.forever():
            if state.step == total:
                break
            learn(state)
            run.step()
    with pytest.warns(ResumeWarning, match=r"loader: had served a batch after the last run.step\(\)"):
        assert not with_loaders().load(tmp_path).exact


@pytest.mark.parametrize("ending", ["islice", "epoch", "validation", "accumulating"])
def test_other_ends_of_a_loop_resume_exactly(tmp_path, ending):
    with Run(tmp_path, state := with_loaders(), save_on_exit=True) as run:
        batches = iter(state.loader)
        for _ in itertools.islice(batches, None if ending == "epoch" else 3):
            learn(state)
            run.step()
        if ending == "validation":
            next(iter(state.validation))
        if ending == "accumulating":
            (state.model.head.bias.sum() * next(batches)).backward()
    assert with_loaders().load(tmp_path).exact
