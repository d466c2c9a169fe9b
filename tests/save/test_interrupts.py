"""Ctrl-C at every line of a save leaves no lock, thread or flag behind, and no file that is not whole."""

import gc
import os
import sys
import threading
import time
from pathlib import Path

import pytest
import torch
from torch import nn

import resumable
from resumable import ResumableState
from resumable._save.background import Fence

PACKAGE = str(Path(resumable.__file__).parent)
# Capturing and encoding change nothing, and they are most of the lines.
ONLY_READING = tuple(f"{PACKAGE}/{name}" for name in ("_kinds", "_format/codec", "_format/tree", "_generators"))


class Interrupter:
    """Raises at the first line of the package that it has not raised at before."""

    def __init__(self):
        self.done, self.raised_at = set(), None

    def __call__(self, frame, event, _):
        file = frame.f_code.co_filename
        if not file.startswith(PACKAGE) or file.startswith(ONLY_READING):
            return None
        place = (frame.f_code, frame.f_lasti)  # A `with` line comes twice, for entering and for leaving.
        if event == "line" and place not in self.done:
            self.done.add(place)
            self.raised_at = f"{file}:{frame.f_lineno}"
            raise KeyboardInterrupt
        return self

    def run(self, work):
        self.raised_at, before = None, sys.gettrace()
        sys.settrace(self)
        try:
            # A tracer that raises inside an `except` can leave that exception as handled. A generator keeps its own.
            next(work() for _ in [None])
        except KeyboardInterrupt:
            pass
        finally:
            sys.settrace(before)
        return self.raised_at


def finishes(work):
    failures = []

    def run():
        try:
            work()
        except BaseException as error:
            failures.append(error)

    thread = threading.Thread(target=run, daemon=True)
    thread.start()
    thread.join(60)
    return not thread.is_alive() and not failures


def eventually(condition):
    deadline = time.monotonic() + 30
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.001)
    return condition()


def step(state):
    """Leaves every weight equal to `state.step`."""
    state.model.weight.grad = -torch.ones_like(state.model.weight)
    state.optimizer.step()
    state.step += 1


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("background", [False, True, "overlap"])
@pytest.mark.sampled(6)
def test_after_an_interrupt_at_any_line_training_and_saving_go_on(background, path):
    model = nn.Linear(2, 2, bias=False)
    nn.init.zeros_(model.weight)
    state = ResumableState(model, torch.optim.SGD(model.parameters(), lr=1))
    state.save(path)
    threads, files = set(threading.enumerate()), len(os.listdir("/dev/fd"))

    def save():
        state.save(path, background=background, durable=False, ignore=["interrupter"])
        state.wait()

    def go_on():
        state.wait()
        saved = resumable.read(path)
        assert (saved["model"]["weight"] == saved["step"]).all()
        step(state)
        save()
        assert resumable.read(path)["step"] == state.step

    interrupter = Interrupter()
    while place := interrupter.run(save):
        assert gc.isenabled(), place
        assert finishes(go_on), place
        assert eventually(lambda: set(threading.enumerate()) <= threads), place
        assert len(os.listdir("/dev/fd")) <= files and os.listdir(path.parent) == [path.name], place
    assert len(interrupter.done) > 100


@pytest.mark.parametrize("background", [True, "overlap"])
@pytest.mark.parametrize("started", [False, True])
def test_an_interrupt_as_a_thread_starts_hangs_neither_the_step_nor_the_next_save(started, background, path):
    model = nn.Linear(2, 2, bias=False)
    state, start = ResumableState(model, torch.optim.SGD(model.parameters(), lr=1)), threading.Thread.start
    for nth in range(1, 4):
        starts = []

        def interrupted(thread, starts=starts, nth=nth):
            starts.append(threading.current_thread())
            is_hit = len(starts) == nth and starts[-1] is threading.main_thread()
            if started or not is_hit:
                start(thread)
            if is_hit:
                raise KeyboardInterrupt

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(threading.Thread, "start", interrupted)
            try:
                state.save(path, background=background)
            except KeyboardInterrupt:
                starts.append("raised")
        assert nth > 1 or "raised" in starts
        assert finishes(state.wait) and finishes(lambda: step(state)) and finishes(lambda: state.save(path))


def test_an_interrupt_before_the_fence_is_up_does_not_let_a_step_spoil_the_save(path, copy_may_start, monkeypatch):
    def interrupted(fence, watches):
        threading.Timer(0.1, copy_may_start.set).start()
        raise KeyboardInterrupt

    model = nn.Linear(2, 2, bias=False)
    state = ResumableState(model, torch.optim.SGD(model.parameters(), lr=1))
    monkeypatch.setattr(Fence, "put_up", interrupted)
    with pytest.raises(KeyboardInterrupt):
        state.save(path, background="overlap")
    step(state)
    state.wait()
    assert resumable.read(path)["step"] == 0
