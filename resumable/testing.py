"""Prove in your own tests that your training resumes exactly. Needs no test framework."""

from __future__ import annotations

import io
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, TypeVar

import torch

from ._format import native
from ._format.lazy import realize
from ._format.snapshot import SavedModule, SavedOptimizer
from ._format.tree import children, identical
from ._report import abridge, brief
from ._state import AnyState, ResumableState, engine_of

__all__ = ["assert_resumes"]

State = TypeVar("State", bound=AnyState)

_ORDER = {"module": 0, "optimizer": 1, "scheduler": 2}  # In which differences are told.


class _Observation(NamedTuple):
    saved: dict[str, Any]  # Copies of what is saved, by entry.
    attributes: dict[str, Any]  # Copies of the plain attributes around it, by full name.
    generators: dict[str, Any]  # The states of those attributes that are generators which nothing saves.


def assert_resumes(
    build: Callable[[], State],
    step: Callable[[State], object],
    *,
    steps: int = 6,
    stops: Iterable[int] = (2, 4),
) -> None:
    """Compare an unbroken run with one that is saved, built anew and loaded at each stop.

    Args:
        build: Returns a new state, with new objects, as the start of your script does.
        step: Trains once.
        steps: How often `step` is called in each run.
        stops: After which numbers of steps the second run is interrupted.

    Raises:
        AssertionError: Naming the step, the first entry that differs, and unsaved attributes that differ. Also if
            a load is not exact or a generator is left behind, even where `steps` are too few to show the effect.
    """
    stops = sorted(set(stops))
    if not stops or stops[0] < 0 or stops[-1] >= steps:
        raise ValueError(f"Each stop needs a step after it: stops must lie between 0 and {steps - 1}; got {stops}.")
    start = ResumableState().state_dict()  # The global generators, for both runs to begin alike.
    state = _built(build)
    expected = [_observe(state)]
    for _ in range(steps):
        step(state)
        expected.append(_observe(state))

    ResumableState().load_state_dict(start)
    unbroken, state = state, _built(build)
    if state is unbroken or (state.model is not None and state.model is unbroken.model):
        raise ValueError("build() must make new objects on each call, or a resume has nothing to restore.")
    suspects: dict[str, str] = {}
    doubts = []  # Reasons for a difference that may only show after more steps.
    for count in range(steps + 1):
        if count:
            step(state)
        _compare(expected[count], _observe(state), count, [stop for stop in stops if stop < count], suspects)
        if count in stops:
            file = io.BytesIO()
            state.save(file)
            state = _built(build)
            report = state.load(io.BytesIO(file.getvalue()))
            actual = _observe(state)
            left_behind = _left_behind(expected[count], actual)
            suspects |= left_behind | dict(_differences(expected[count].attributes, actual.attributes, ""))
            _compare(expected[count], actual, count, [stop for stop in stops if stop <= count], suspects)
            doubts += [f"At step {count}: {report}"] * (not report.exact)
            doubts += [f"At step {count}: {name} is {detail}" for name, detail in left_behind.items()]
    if doubts:
        raise AssertionError(f"The runs agree for {steps} steps, but may part later. {doubts[0]}")


def _built(build: Callable[[], State]) -> State:
    state = build()
    if not isinstance(state, ResumableState):
        raise TypeError(f"build() must return a ResumableState, not {type(state).__name__}.")
    if engine_of(state).group.size > 1:
        raise ValueError("assert_resumes runs in one process. Build the state without process_group and sharding.")
    return state


def _observe(state: AnyState) -> _Observation:
    live, snapshot = engine_of(state).live(), native.open_dict(state.state_dict())
    seen = _Observation({}, {}, {})
    for name, entry in sorted(live.entries.items(), key=lambda item: (item[0] == "rng", _ORDER.get(item[1].kind, 3))):
        if (saved := snapshot.entries.get(name)) is None:
            continue
        content = saved.content
        if isinstance(saved, SavedOptimizer):
            content = {**content, "groups": [group["settings"] for group in saved.groups], "shared": saved.shared}
        elif isinstance(saved, SavedModule):
            content = {**content, **saved.buffers}
            flags = ((key, tensor.requires_grad) for key, tensor in entry.tensors())
            seen.attributes.update((f"{key}.requires_grad", flag) for key, flag in flags)
        seen.saved[name] = realize(content)
    return seen


def _left_behind(expected: _Observation, actual: _Observation) -> dict[str, str]:
    moved = (name for name, state in expected.generators.items() if not identical(state, actual.generators.get(name)))
    return dict.fromkeys(moved, "a generator in another state; register it as an entry")


def _differences(expected: Any, actual: Any, path: str) -> Iterator[tuple[str, str]]:
    left, right = children(expected), children(actual)
    if left is not None and right is not None:
        mine, theirs = dict(left), dict(right)
        for key in {**mine, **theirs}:
            inner = f"{path}/{str(key).removeprefix('model/')}" if path else str(key)
            if key in mine and key in theirs:
                yield from _differences(mine[key], theirs[key], inner)
            else:
                yield inner, f"only in the {'unbroken' if key in mine else 'resumed'} run"
    elif not identical(expected, actual):
        if (
            isinstance(expected, torch.Tensor)
            and expected.numel() > 1
            and expected.shape == getattr(actual, "shape", 0)
        ):
            yield path, f"by up to {float((expected.to_dense().double() - actual.to_dense().double()).abs().max()):.3g}"
        else:
            yield path, f"{brief(expected)} unbroken, {brief(actual)} resumed"


def _compare(
    expected: _Observation, actual: _Observation, count: int, stops: list[int], suspects: dict[str, str]
) -> None:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # About the imaginary parts that a size of difference leaves out.
        found = list(_differences(expected.saved, actual.saved, ""))
        attributes = suspects or dict(_differences(expected.attributes, actual.attributes, "")) if found else {}
    if not found:
        return
    if stops:
        lines = [f"After step {count}, the run that was resumed at step {stops[-1]} differs from the unbroken one."]
    else:
        lines = [f"After step {count} two runs differ, though neither was resumed. Seed all that build() makes."]
    lines.append(f"  The first entry that differs: {found[0][0]} ({found[0][1]})")
    if len(found) > 1:
        lines.append(f"  Also: {abridge([name for name, _ in found[1:]])}")
    lines += [f"  Not saved, and differs: {name} ({detail})" for name, detail in list(attributes.items())[:10]]
    rates = [(name, detail) for name, detail in found if "/groups/" in name and name.endswith("/lr")]
    if rates and stops:
        lines.append(f"  The rate differs: {rates[0][0]} ({rates[0][1]}). Is every scheduler registered as an entry?")
    elif stops and not attributes:
        lines.append("  No attribute explains it. Look for a generator, iterator or counter that no entry holds.")
    raise AssertionError("\n".join(lines))
