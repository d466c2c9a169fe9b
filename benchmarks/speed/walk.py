"""What finding the changes adds to building a state, to a save and to the file.

It is measured in GPT-2 small, in a dataset of listed samples, and at ten times the objects. A long list is hashed when
the state is built, and a save only checks that it holds the same items. That save also reads the model, which its state
does not list.
"""

from __future__ import annotations

import io
import json
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch.utils.data import Dataset

from resumable import ResumableState
from resumable._format.native import encode
from resumable._format.snapshot import CHANGES, SavedChanges, Snapshot
from resumable._graph import Ignored
from resumable._state import engine_of

from .results import OURS, Result
from .timing import interleave, scratch, seconds
from .workload import Gpt, Setup, trained_job

PAUSE, TORCH = "the whole pause", "torch.save of the model"


class _Images(Dataset[Any]):
    """It lists its samples as torchvision's `ImageFolder` does."""

    def __init__(self, count: int) -> None:
        self.samples = [(f"train/n{index % 1000:08}/{index}.JPEG", index % 1000) for index in range(count)]
        self.targets = [label for _, label in self.samples]


class _Meter:
    def __init__(self) -> None:
        self.seen, self.rate = 0, 0.5
        self.recent: list[float] = []


def measure(setup: Setup) -> Iterator[Result]:
    job = trained_job(Gpt(setup.size).to(setup.device))
    yield from _beside_a_save(setup, ResumableState(job.model, job.optimizer))
    yield _with_a_dataset(setup, job.model)
    yield _scaling(setup)


def _beside_a_save(setup: Setup, state: ResumableState[Any, Any, Any]) -> Iterator[Result]:
    engine = engine_of(state)
    entries, captured = engine.registry.entries(), engine.capture().entries

    def walk() -> Any:
        changes = engine.registry.tracker.changes(entries, captured, ())
        engine.registry.tracker.changed_globals(entries, changes, Ignored())
        engine.registry.tracker.script_traces(entries, Ignored())
        return encode(Snapshot({CHANGES: SavedChanges(changes.stored())}))

    def pause() -> float:
        with scratch(setup.folder) as path:
            taken = seconds(partial(state.save, path, background=True, durable=False))
            state.wait()
            sizes["the whole file"] = [path.stat().st_size / 1e3]
        return taken

    encoded = walk()
    sizes = {OURS: [(len(json.dumps(encoded.manifest)) + sum(t.nbytes for t in encoded.tensors.values())) / 1e3]}
    samples = interleave({OURS: partial(seconds, walk), PAUSE: pause}, setup.rounds)
    result = Result("walk-pause", "The walk in a background save", samples)
    yield result.compare("The walk's part of the pause of a background save", PAUSE, 10, unit="%")
    result = Result("walk-size", "What the walk stores", sizes, "kB")
    yield result.compare("The walk's part of the file", "the whole file", 1, unit="%")


def _with_a_dataset(setup: Setup, model: torch.nn.Module) -> Result:
    dataset = _Images(setup.size.records * 13 // 10)
    samples = dataset.samples
    state = ResumableState(dataset=dataset)

    def torch_save() -> float:
        with scratch(setup.folder) as path:
            return seconds(partial(torch.save, model.state_dict(), path))

    trials = {
        "building the state": partial(seconds, partial(ResumableState, dataset=dataset)),
        "a save": partial(seconds, lambda: state.save(io.BytesIO())),
        TORCH: torch_save,
    }
    result = Result("walk-dataset", f"The walk over {len(samples):,} listed samples", interleave(trials, setup.rounds))
    for work in "building the state", "a save":
        result.compare(f"{len(samples):,} listed samples in {work}, against `torch.save` of the model", TORCH, 1, work)
    return result


def _scaling(setup: Setup) -> Result:
    def start_save_and_resume(count: int) -> None:
        def build() -> ResumableState[Any, Any, Any]:
            groups = [[_Meter() for _ in range(100)] for _ in range(count // 100)]
            return ResumableState(groups=groups)

        state, file = build(), io.BytesIO()
        for group in state.groups:
            for member in group[::2]:
                member.seen += 1
                member.recent.append(0.25)
        state.save(file)
        build().load(io.BytesIO(file.getvalue()))

    few, many = (f"{count:,} objects" for count in (setup.size.tensors // 10, setup.size.tensors))
    counts = {few: setup.size.tensors // 10, many: setup.size.tensors}
    trials = {name: partial(seconds, partial(start_save_and_resume, count)) for name, count in counts.items()}
    result = Result("walk-scaling", "Building, saving and loading plain objects", interleave(trials, setup.rounds))
    return result.compare("Ten times the plain objects", few, 14, many)
