"""A rehearsal within one process, of a state that a function builds: the work of `assert_resumes`."""

from __future__ import annotations

import io
import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from types import FunctionType
from typing import Any

from ..._code.flow import flow_of
from ..._format import native
from ..._format.lazy import realize
from ..._format.snapshot import SavedModule, SavedOptimizer
from ..._graph import Description, describe, is_users
from ..._report import abridge, printable
from ..._state import AnyState, ResumableState, engine_of
from .names import is_gradient, is_timing, shown, shown_value

Described = dict[str, Description]

_ORDER = {"module": 0, "optimizer": 1, "scheduler": 2}  # In which differences are told.
_COUNTS = ("rng", "step", "epoch")  # Entries that change whether or not anything is learnt.
_MOST_CAUSES = 6


@dataclass(frozen=True)
class _Observation:
    saved: Described  # What a checkpoint holds, by entry.
    objects: Described  # All that the entries reach.
    variables: Described  # What else the step function reaches, through its closure and its globals.

    @property
    def live(self) -> Described:
        return self.variables | self.objects


def find_fault(build: Callable[[], Any], step: Callable[[Any], object], steps: int, stops: list[int]) -> str | None:
    """The message of a failure, or None if the resumes are exact."""
    if not stops or stops[0] < 0 or stops[-1] >= steps:
        raise ValueError(f"Each stop needs a step after it: stops must lie between 0 and {steps - 1}; got {stops}.")
    start = ResumableState().state_dict()  # The global generators, for both runs to begin alike.
    state = _built(build)
    expected = [_observe(state, step)]
    for _ in range(steps):
        step(state)
        expected.append(_observe(state, step))
    trained = {name for seen in expected for name in _differing(expected[0].live, seen.live)}
    stored = {name for seen in expected for name in _differing(expected[0].saved, seen.saved)}
    in_entries = stored | (trained - {name for seen in expected for name in seen.variables})
    if all(name.partition("/")[0] in _COUNTS for name in in_entries):
        return (
            "The steps change nothing that the state holds, so a resume proves nothing. Train the state's own objects."
        )
    plain = {name for name, entry in engine_of(state).live().entries.items() if entry.kind not in _ORDER}
    judged = {name for name in in_entries if name.partition("/")[0] in plain}

    ResumableState().load_state_dict(start)
    unbroken, state = state, _built(build)
    if state is unbroken or (state.model is not None and state.model is unbroken.model):
        raise ValueError("build() must make new objects on each call, or a resume has nothing to restore.")
    causes: list[str] = []
    reasons: list[str] = []  # For a difference that may only show after more steps.
    for count in range(steps + 1):
        if count:
            step(state)
        actual, resumed_at = _observe(state, step), max((stop for stop in stops if stop < count), default=None)
        found = _differing(expected[count].saved, actual.saved)
        found += [name for name in _differing(expected[count].objects, actual.objects) if name in judged]
        if count in stops and not found:
            state, report = _resumed(state, build)
            before, actual, resumed_at = actual, _observe(state, step), count
            found = _differing(before.saved, actual.saved)
            lost = [name for name in _differing(before.live, actual.live) if name in trained]
            lost.sort(key=lambda name: not _is_generator(before, name))
            causes += (_lost(name, before, actual) for name in lost)
            reasons += [_lost(name, before, actual) for name in lost if _is_generator(before, name)]
            reasons += [f"At step {count}: {report}"] * (not report.exact)
        if found:
            unheld = sorted(name for name in trained if name not in in_entries)
            return _message(found, count, resumed_at, list(dict.fromkeys(causes + reasons)), unheld)
    return f"{reasons[0]}\nThe runs agree for {steps} steps, but may part later." if reasons else None


def _built(build: Callable[[], Any]) -> AnyState:
    state = build()
    if not isinstance(state, ResumableState):
        raise TypeError(f"build() must return a ResumableState, not {type(state).__name__}.")
    if engine_of(state).group.size > 1:
        raise ValueError("assert_resumes runs in one process. Build the state without process_group and sharding.")
    return state


def _resumed(state: AnyState, build: Callable[[], Any]) -> tuple[AnyState, Any]:
    file = io.BytesIO()
    state.save(file)
    state = _built(build)
    return state, state.load(io.BytesIO(file.getvalue()))


def _observe(state: AnyState, step: Callable[..., object]) -> _Observation:
    engine, snapshot = engine_of(state), native.open_dict(state.state_dict())
    entries = sorted(engine.live().entries.items(), key=lambda item: (item[0] == "rng", _ORDER.get(item[1].kind, 3)))
    saved = {name: realize(_content(snapshot.entries[name])) for name, _ in entries if name in snapshot.entries}
    objects = {name: entry.value for name, entry in entries}
    outside = {f"step:{name}": value for name, value in _variables_of(step)}
    ignore = engine.ignore
    in_entries = describe(objects, ignore)
    others = {
        name: found for name, found in describe(objects | outside, ignore).items() if name.partition("/")[0] in outside
    }
    return _Observation(describe(saved, ignore), _without_noise(in_entries), _without_noise(others))


def _content(saved: Any) -> Any:
    if isinstance(saved, SavedOptimizer):
        return {**saved.content, "groups": [group["settings"] for group in saved.groups], "shared": saved.shared}
    return {**saved.content, **saved.buffers} if isinstance(saved, SavedModule) else saved.content


def _variables_of(step: object) -> Iterator[tuple[str, Any]]:
    """Those that the step reads, also through other functions of the user's."""
    functions, seen = [getattr(step, "func", getattr(step, "__func__", step))], set()
    if not isinstance(step, FunctionType):
        yield "step", step
    for function in functions:
        if isinstance(function, FunctionType) and is_users(function.__code__) and function not in seen:
            seen.add(function)
            cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
            for name in sorted(flow_of(function.__code__).outer_reads):
                try:
                    value = cells[name].cell_contents if name in cells else function.__globals__[name]
                except (KeyError, ValueError):  # A built-in, or not assigned yet.
                    continue
                functions.append(value)
                if not isinstance(value, (FunctionType, type(sys))):
                    yield name, value


def _without_noise(described: Described) -> Described:
    return {name: found for name, found in described.items() if not is_gradient(name) and not is_timing(name, found)}


def _differing(one: Described, other: Described) -> list[str]:
    def digest(described: Described, name: str) -> str | None:
        return described[name].digest if name in described else None

    return [name for name in one | other if digest(one, name) != digest(other, name)]


def _is_generator(seen: _Observation, name: str) -> bool:
    return name in seen.live and seen.live[name].is_generator


def _lost(name: str, before: _Observation, after: _Observation) -> str:
    old, new = (shown_value(name, seen.live[name]) if name in seen.live else "absent" for seen in (before, after))
    detail = f"{old}, not restored" if old == new else f"{old} before the stop, {new} after"
    advice = " No entry holds it." * (name not in before.objects and name not in after.objects)
    return printable(f"{shown(name)}: {detail}.{advice}")


def _message(found: list[str], count: int, resumed_at: int | None, causes: list[str], unheld: Iterable[str]) -> str:
    outside = abridge(list(dict.fromkeys(shown(name.partition("/")[0]) for name in unheld)))
    changes = f"The steps change {outside}, which no entry holds."
    if resumed_at is None:
        cause = f"{changes} Let build() make that anew." if outside else "Seed all that build() makes."
        lines = [cause, f"After step {count} two runs differ, though neither was resumed."]
    else:
        rate = next((name for name in found if "groups." in name and name.endswith(".lr")), None)
        guesses = [f"The rate differs: {shown(rate)}. Is every scheduler an entry?"] if rate else []
        guesses += [changes] * bool(outside)
        unexplained = ["No variable explains it. Look for a generator, iterator or counter that no entry holds."]
        lines = causes[:_MOST_CAUSES] or guesses or unexplained
        lines.append(
            f"After step {count}, the run that was resumed at step {resumed_at} differs from the unbroken one."
        )
    return "\n".join([*lines, printable(f"What differs by then: {abridge(list(map(shown, dict.fromkeys(found))))}")])
