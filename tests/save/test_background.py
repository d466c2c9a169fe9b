"""`save(background=True)`: a true snapshot, one write in flight, and no error lost."""

import errno
import gc
import io
import multiprocessing
import os
import resource
import signal
import threading
import tracemalloc
import weakref
from contextlib import contextmanager

import numpy as np
import pytest
import torch

from resumable import ResumableState, Run, UnsupportedError

from ..run import job
from ..support import run_python


class Gated(io.BytesIO):
    """A file whose writer is held until the test lets it go."""

    def __init__(self):
        super().__init__()
        self.gate = threading.Event()

    def write(self, data):
        assert self.gate.wait(120)
        return super().write(data)


@contextmanager
def full_disk(room=4096):
    """The kernel refuses to let any file of this process grow past `room` bytes."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def value_in(path):
    state = ResumableState()
    state.load(path)
    return state.data.unique().item()


def largest_buffer(state):
    return state._engine.saver.stager.arena.memory


def holding(value):
    return ResumableState(data=torch.full((1 << 16,), float(value)))


def test_the_file_is_that_of_a_foreground_save_whatever_training_does_meanwhile():
    state, expected, file = job.build(), io.BytesIO(), Gated()
    grid = torch.arange(24.0).view(2, 3, 4)
    state.extras = {"transposed": grid.mT, "conjugate": torch.tensor([1 + 2j]).conj(), "list": list(range(100))}
    state.array, state.sparse, state.blob = np.arange(5.0), torch.eye(3).to_sparse(), bytearray(5000)
    batches = iter(state.loader)
    job.train_step(state, next(batches))
    state.save(expected, grads=True)
    future = state.save(file, background=True, grads=True)
    for batch in batches:
        job.train_step(state, batch)
    for tensor in grid, state.extras["conjugate"], state.array, state.sparse.values():
        tensor *= -1
    state.extras["list"][0] = state.blob[0] = 9
    assert not future.done()
    file.gate.set()
    assert future.result() is None
    assert file.getvalue() == expected.getvalue()


@pytest.mark.parametrize("background", [True, False])
def test_the_next_save_waits_for_the_write_in_flight(tmp_path, background):
    state, file = holding(1), Gated()
    first = state.save(file, background=True)
    assert not first.cancel()
    state.data += 1
    threading.Timer(0.2, file.gate.set).start()
    state.save(tmp_path / "c", background=background)
    assert first.done()
    state.wait()
    assert (value_in(io.BytesIO(file.getvalue())), value_in(tmp_path / "c")) == (1, 2)


def test_a_load_sees_the_write_in_flight(tmp_path):
    state = holding(0)
    for value in range(1, 20):
        state.data.fill_(value)
        state.save(tmp_path / "c", background=True, durable=False)
        state.data.zero_()
        state.load(tmp_path / "c")
        assert state.data[0] == value


@pytest.mark.slow
def test_hundreds_of_saves_reuse_their_buffers_and_leave_nothing_behind(tmp_path):
    def census():
        state.wait()
        gc.collect()
        tensors = sum(type(item) is torch.Tensor for item in gc.get_objects())
        return np.array([tensors, len(os.listdir("/dev/fd"))])

    state = holding(0)
    with Run(tmp_path, state, every_steps=1) as run:
        for _ in range(10):
            run.step()
        before, threads, buffer = census(), threading.active_count(), weakref.ref(largest_buffer(state))
        tracemalloc.start()
        try:
            for _ in range(200):
                run.step()
            assert (census() <= before).all()
            assert largest_buffer(state) is buffer()
            ours = tracemalloc.take_snapshot().filter_traces([tracemalloc.Filter(True, "*/resumable/*")])
        finally:
            tracemalloc.stop()
    assert sum(trace.size for trace in ours.traces) < 100_000
    assert threading.active_count() <= threads + 1  # The last writer may be a moment from its end.
    assert len(os.listdir(tmp_path)) == 3


def test_buffers_follow_entries_that_change_shape_or_go(tmp_path):
    state = holding(1)
    for data in torch.full((3,), 2), torch.full((3,), 3.0), torch.full((200, 500), 4.0):
        state.data = data
        state.save(tmp_path / "c", background=True).result()
        assert value_in(tmp_path / "c") == data.max()
    buffer, state.data = weakref.ref(largest_buffer(state)), None
    state.save(tmp_path / "c", background=True).result()
    assert largest_buffer(state) is not buffer()


def test_a_value_that_cannot_be_stored_raises_at_once(tmp_path):
    state = ResumableState(notes=[])
    state.notes.append(torch.empty(1, device="meta"))
    with pytest.raises(UnsupportedError, match="notes"):
        state.save(tmp_path / "c", background=True)


@pytest.mark.parametrize("next_call", ["wait", "save", "background save"])
def test_a_full_disk_is_raised_by_the_future_and_the_next_call_and_spares_the_old_file(tmp_path, next_call):
    state, path = holding(1), tmp_path / "c"
    state.save(path)
    state.data += 1
    with full_disk():
        error = state.save(path, background=True).exception()
    assert error.errno == errno.EFBIG
    state.load(path)  # Does not swallow it.
    with pytest.raises(OSError, match="earlier checkpoint is intact"):
        state.wait() if next_call == "wait" else state.save(path, background=next_call != "save")
    assert (os.listdir(tmp_path), value_in(path)) == (["c"], 1)
    state.data += 2
    state.save(path, background=True).result()
    assert value_in(path) == 3


def test_a_run_raises_a_failed_write_when_its_block_ends_and_prunes_nothing(tmp_path):
    with Run(tmp_path, holding(1), keep_last=1) as run:
        run.save()
    run.state.data += 1
    with pytest.raises(OSError, match="Cannot save"), full_disk(), run:
        run.save()
    assert [value_in(path) for path in tmp_path.iterdir()] == [1]


def test_after_a_failed_write_a_signal_still_saves_and_the_error_is_still_raised(tmp_path):
    with pytest.raises(OSError, match="Cannot save"), Run(tmp_path / "run", holding(1)) as run:
        with full_disk():
            run.state.save(tmp_path / "export", background=True).exception()
        signal.raise_signal(signal.SIGTERM)
        run.step()
    assert value_in(run.latest) == 1


_EXITING = """
import sys, threading, torch, resumable
from pathlib import Path

exiting = threading.Event()
threading._register_atexit(exiting.set)

class Late:
    def __init__(self, path): self.path = path
    def write(self, data):
        exiting.wait()
        with open(self.path, "ab") as file: file.write(data)

def state(): return resumable.ResumableState(data=torch.ones(1 << 22))
folder = Path(sys.argv[1])
kept = [state(), state(), state()]
kept[0].save(Late(folder / "late"), background=True)
state().save(Late(folder / "dropped"), background=True)
kept[1].save(Late(folder / "absent" / "unseen"), background=True)
kept[2].save(folder, background=True).exception()
state().save(Late(folder / "absent" / "forgotten"), background=True)
"""


def test_at_exit_writes_are_finished_and_only_unseen_errors_are_printed(tmp_path):
    errors = run_python(_EXITING, tmp_path).stderr
    assert value_in(tmp_path / "late") == value_in(tmp_path / "dropped") == 1
    assert errors.count("a background save failed") == 2
    assert "unseen" in errors and "forgotten" in errors


def in_forked_child(work):
    child = multiprocessing.get_context("fork").Process(target=work, daemon=True)
    child.start()
    child.join(120)
    return child.exitcode


def test_a_child_forked_during_a_write_saves_by_itself(tmp_path):
    state, file = ResumableState(data=torch.ones(2048, 2048).mT + 0), Gated()
    state.save(file, background=True)

    def child():
        state.data.numpy()[:] = 2
        state.save(tmp_path / "c", background=True)

    try:
        assert in_forked_child(child) == 0
    finally:
        file.gate.set()
    state.wait()
    assert (value_in(io.BytesIO(file.getvalue())), value_in(tmp_path / "c")) == (1, 2)


def test_an_unseen_error_is_printed_when_a_multiprocessing_child_ends(tmp_path, capfd):
    state = holding(1)
    in_forked_child(lambda: state.save(tmp_path, background=True))
    assert capfd.readouterr().err.count("a background save failed") == 1
