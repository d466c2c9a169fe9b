"""Background saves: the pause, the memory, and what they cost the training that goes on beside them.

The pause is the time until the call returns, after one save that is not counted. For a save that overlaps, any wait in
the next step is added. Staging memory is the peak growth in a first save. torch-checkpointing pauses less, because it
leaves all of its copying to a thread and needs a lock around the step.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch.nn import functional

from ..peers import Dcp, Job, Resumable, TorchCheckpointing
from .memory import peak_growth
from .results import OURS, Result, Target
from .timing import interleave, release_memory, remove, scratch, seconds
from .workload import Gpt, Setup, Size, gigabytes, reduced, tensors_of, trained_job

OVERLAP = f"{OURS}, overlap"
Start = Callable[[Path], Any]  # Begins a save, and returns its future if it has one.

_TOKENS = 128
_TIMING_LOOP = ["training", "trials", "trial"]  # Its variables hold the other tools, with their copies of the state.
_SAVES, _STEPS_PER_SAVE = 2, 3
_MOST_TRAINING_ROUNDS = 2
_SETTLING = 0.5  # DCP's writer frees its copy after it is done, and holds the GIL meanwhile, into the next sample.


class Training:
    """Real steps on one sequence, and the ways to save beside them."""

    def __init__(self, job: Job, size: Size, device: str, barrier: Callable[[], object] = lambda: None) -> None:
        self.job, self._barrier = job, barrier
        self._tokens = torch.randint(size.vocabulary, (1, _TOKENS + 1), device=device)
        self._lock: Callable[[], AbstractContextManager[object]] = nullcontext
        self.ours = Resumable(job)
        self.starts: dict[str, Start] = {
            OVERLAP: partial(self.ours.state.save, background="overlap", ignore=_TIMING_LOOP),
            OURS: partial(self.ours.state.save, background=True, ignore=_TIMING_LOOP),
            Dcp.name: Dcp(job).save_in_background,
        }

    @contextmanager
    def beside_torch_checkpointing(self) -> Iterator[None]:
        """It overlaps its copy too, and has a process of its own to write it."""
        peer = TorchCheckpointing(self.job, background=True)
        with closing(peer.manager):
            self.starts[peer.name], self._lock = peer.write, peer.manager.lock
            yield
            del self.starts[peer.name]
            self._lock = nullcontext

    def step(self) -> float:
        """Returns how long the optimizer was kept from starting."""
        functional.cross_entropy(self.job.model(self._tokens[:, :-1])[0], self._tokens[0, 1:]).backward()
        began: list[float] = []
        with self.job.optimizer.register_step_pre_hook(lambda *_: began.append(time.perf_counter())):
            called = time.perf_counter()
            with self._lock():
                self.job.optimizer.step()
        self.job.optimizer.zero_grad()
        return began[0] - called

    def pauses(self, folder: Path, rounds: int) -> dict[str, list[float]]:
        """The call itself, and for an overlapped save any wait in the next step."""

        def pause(name: str) -> float:
            release_memory()
            self._barrier()  # None may follow the call: DCP's writer talks on the training group.
            called = time.perf_counter()
            write = self.starts[name](folder / name)
            taken = time.perf_counter() - called
            taken += self.step() if name in (OVERLAP, TorchCheckpointing.name) else 0
            write.result()
            time.sleep(_SETTLING)
            if name == TorchCheckpointing.name:  # It does not write over a checkpoint.
                remove(folder / name)
            return taken

        return interleave({name: partial(pause, name) for name in self.starts}, rounds)

    def seconds_per_step(self, start: Start, path: Path) -> float:
        def work() -> None:
            for _ in range(_SAVES):
                write = start(path)
                for _ in range(_STEPS_PER_SAVE):
                    self.step()
                if write is not None:
                    write.result()

        taken = seconds(work)
        remove(path)
        return taken / (_SAVES * _STEPS_PER_SAVE)


def compare_pauses(key: str, what: str, samples: dict[str, list[float]], limit: float) -> Result:
    result = Result(key, f"Pause for a background save after the first, {what}", samples)
    return result.compare(f"Pause for an overlapped save, {what}, against `dcp.async_save`", Dcp.name, limit, OVERLAP)


def measure(setup: Setup) -> Iterator[Result]:
    with scratch(setup.folder) as folder:
        yield from _full_size(setup, folder)


def measure_reduced(setup: Setup) -> Iterator[Result]:
    size = reduced(setup.size)
    training = Training(trained_job(Gpt(size).to(setup.device)), size, setup.device)
    with scratch(setup.folder) as folder, training.beside_torch_checkpointing():
        yield compare_pauses("pause-reduced", gigabytes(training.job), training.pauses(folder, setup.rounds), 0.1)


def _full_size(setup: Setup, folder: Path) -> Iterator[Result]:
    training = Training(trained_job(Gpt(setup.size).to(setup.device)), setup.size, setup.device)
    state_bytes = sum(tensor.nbytes for tensor in tensors_of(training.job))
    grown = {
        name: [peak_growth(lambda name=name: training.starts[name](folder / name).result()) / 1e6]
        for name in (OVERLAP, Dcp.name)
    }
    target = Target("Staging memory, against the state's size", grown[OVERLAP][0] * 1e6 / state_bytes, 1.05, "x")
    yield Result("memory-staging", "Extra anonymous memory in a first background save", grown, "MB", [target])

    with training.beside_torch_checkpointing():
        result = compare_pauses("pause", gigabytes(training.job), training.pauses(folder, setup.rounds), 0.05)
    yield result.compare("Pause for a background save, against `dcp.async_save`", Dcp.name, 0.35)

    ways: dict[str, Start] = {"no save": lambda path: None, **training.starts, f"{OURS}, blocking": training.ours.save}
    trials = {name: partial(training.seconds_per_step, start, folder / name) for name, start in ways.items()}
    samples = interleave(trials, min(setup.rounds, _MOST_TRAINING_ROUNDS), warm_up=False)
    title = f"Time per training step of {_TOKENS} tokens, with a synced save every {_STEPS_PER_SAVE} steps"
    yield Result("training", title, samples)
