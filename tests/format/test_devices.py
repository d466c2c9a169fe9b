"""Reading to and writing from accelerators, against stand-ins."""

import contextlib
import io
import threading

import pytest
import torch
from torch import nn

from resumable import CorruptError, ResumableState
from resumable._format import ring
from resumable._format.lazy import fill
from resumable._format.tensorfile import TensorFile, digests, write_tensors
from resumable._format.tensors import CHUNK
from resumable._opening import open_snapshot
from resumable._storage import locate

PINNED_BYTES = ring.pinned_bytes


def random_tensors():
    generator = torch.Generator().manual_seed(0)
    sizes = {"large": 9 * CHUNK // 4 + 5, "middling": CHUNK // 3, **{f"small{n}": 7 for n in range(5)}}
    return {key: torch.rand(size, generator=generator) for key, size in sizes.items()}


def written(tensors):
    file = io.BytesIO()
    write_tensors(locate(file), tensors, {}, durable=False)
    return bytearray(file.getvalue())


def read_into(data, targets):
    stored = TensorFile(locate(io.BytesIO(data)).open()).tensors
    fill([(stored[key], target) for key, target in targets.items()])


class LateStream:
    """Carries out each copy as late as CUDA may: only when somebody waits for an event behind it."""

    def __init__(self):
        self.queued, self.done, self.pinned, self.most_waiting = [], 0, 0, 0
        self.lock = threading.Lock()

    def queue(self, target, values):
        with self.lock:
            self.queued.append((target, values))
            self.most_waiting = max(self.most_waiting, len(self.queued) - self.done)

    def record_event(self):
        return Event(self, len(self.queued))

    def pinned_bytes(self, size):
        with self.lock:
            self.pinned += size
        return torch.empty(size, dtype=torch.uint8)


class Event:
    def __init__(self, stream, position):
        self.stream, self.position = stream, position

    def synchronize(self):
        with self.stream.lock:
            for target, values in self.stream.queued[self.stream.done : self.position]:
                torch.Tensor.copy_(target, values)
                self.stream.done += 1


class OnCuda(torch.Tensor):
    is_cuda = True

    def copy_(self, values, non_blocking=False):
        if not non_blocking:
            return super().copy_(values)
        torch.cuda.current_stream().queue(self, values)
        return self


@pytest.fixture
def stream(monkeypatch):
    late = LateStream()
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device=None: late)
    monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
    monkeypatch.setattr(ring, "pinned_bytes", late.pinned_bytes)
    monkeypatch.setattr("os.cpu_count", lambda: 64)
    return late


def test_a_pinned_buffer_is_used_again_only_once_its_copy_is_done(stream):
    tensors = random_tensors()
    targets = {key: torch.zeros_like(tensor).as_subclass(OnCuda) for key, tensor in tensors.items()}
    read_into(written(tensors), targets)
    assert all(torch.equal(targets[key], tensor) for key, tensor in tensors.items())
    assert stream.done == len(stream.queued) == 17
    assert stream.most_waiting > 1, "no chunk was read while another was on its way"
    assert stream.pinned <= 32 << 20


def test_a_damaged_chunk_never_reaches_the_device_and_no_copy_outlives_the_error(stream):
    tensor = random_tensors()["large"]
    data, target = written({"large": tensor}), torch.zeros_like(tensor).as_subclass(OnCuda)
    data[-200] ^= 1
    with pytest.raises(CorruptError, match="large fails"):
        read_into(data, {"large": target})
    assert stream.done == len(stream.queued) > 0
    assert not target[8 * CHUNK // 4 + CHUNK // 4 :].any()


def test_a_load_works_where_memory_cannot_be_pinned(stream, monkeypatch):
    empty = torch.empty

    def without_pinning(*sizes, pin_memory=False, **options):
        if pin_memory:
            raise RuntimeError("CUDA error: out of memory")
        return empty(*sizes, **options)

    monkeypatch.setattr(ring, "pinned_bytes", PINNED_BYTES)
    monkeypatch.setattr(torch, "empty", without_pinning)
    target = torch.zeros(5).as_subclass(OnCuda)
    read_into(written({"small": torch.ones(5)}), {"small": target})
    assert target.sum() == 5


class OnMps(torch.Tensor):
    is_mps = True
    threads = set()  # noqa: RUF012

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        cls.threads.add(threading.current_thread())
        if function.__name__ == "copy_" and args[1].dtype == torch.float64:
            raise TypeError("MPS has no float64.")
        return super().__torch_function__(function, types, args, kwargs)


def test_only_the_calling_thread_touches_mps_tensors():
    tensors = random_tensors()
    live = {key: tensor.as_subclass(OnMps) for key, tensor in tensors.items()}
    ours, theirs = ({key: torch.zeros_like(t).as_subclass(OnMps) for key, t in tensors.items()} for _ in range(2))
    file = io.BytesIO()
    torch.save(tensors, file)
    OnMps.threads.clear()
    assert digests(live) == digests(tensors)
    read_into(written(live), ours)
    with open_snapshot(locate(io.BytesIO(file.getvalue()))) as snapshot:
        fill([(lazy, theirs[key]) for key, lazy in snapshot.entries["state_dict"].value.items()])
    assert OnMps.threads == {threading.current_thread()}
    assert all(torch.equal(loaded[key], tensor) for loaded in (ours, theirs) for key, tensor in tensors.items())


def test_no_float64_reaches_mps(path):
    def build(lr, total):
        model = nn.Linear(2, 2)
        return ResumableState(model, torch.optim.SGD(model.parameters(), lr=lr, foreach=False), total=total)

    saved = build(0.5, torch.ones(3, dtype=torch.float64))
    saved.optimizer.param_groups[0]["lr"] = 0.25
    saved.save(path)
    resumed = build(0.5, torch.zeros(3))
    resumed.optimizer.param_groups[0]["lr"] = torch.tensor(0.5).as_subclass(OnMps)
    resumed.load(path, only=["optimizer"])
    assert resumed.optimizer.param_groups[0]["lr"] == 0.25
    target = torch.zeros(3).as_subclass(OnMps)
    read_into(written({"total": saved.total}), {"total": target})
    assert target.sum() == 3
