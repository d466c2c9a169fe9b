"""Prove in your own tests that your training resumes exactly. Needs no test framework."""

from __future__ import annotations

import io
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import numpy as np
import torch

from ._compat.modules import buffers_of, non_persistent_names
from ._compat.optimizers import TRANSIENT
from ._format import native
from ._format.lazy import realize
from ._format.tree import children, detached_copy, identical, is_flat
from ._generators import get_state, is_generator
from ._kinds.wrappers import submodules
from ._report import abridge, brief
from ._state import AnyState, ResumableState, engine_of

__all__ = ["assert_resumes"]

State = TypeVar("State", bound=AnyState)

_MAX_DEPTH = 4
_ORDER = {"module": 0, "optimizer": 1, "scheduler": 2}  # In which differences are told.
# They differ after a sound resume too.
_BOOKKEEPING = TRANSIENT | set(vars(torch.nn.Module())) - {"training"}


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
        AssertionError: Naming the step, the first entry that differs, and unsaved attributes that differ.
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
    for count in range(steps + 1):
        if count:
            step(state)
        _compare(expected[count], _observe(state), count, [stop for stop in stops if stop < count], suspects)
        if count in stops:
            file = io.BytesIO()
            state.save(file, grads=True)
            state = _built(build)
            state.load(io.BytesIO(file.getvalue()))
            actual = _observe(state)
            suspects |= dict(_differences(expected[count][1], actual[1], ""))
            _compare(expected[count], actual, count, [stop for stop in stops if stop <= count], suspects)


def _built(build: Callable[[], State]) -> State:
    state = build()
    if not isinstance(state, ResumableState):
        raise TypeError(f"build() must return a ResumableState, not {type(state).__name__}.")
    if engine_of(state).group.size > 1:
        raise ValueError("assert_resumes runs in one process. Build the state without process_group and sharding.")
    return state


def _observe(state: AnyState) -> tuple[dict[str, Any], dict[str, Any]]:
    """Copies of what is saved, by entry, and of the plain attributes around it."""
    live = engine_of(state).live()
    snapshot = native.open_dict(state.state_dict())
    saved = {}
    for name, entry in sorted(
        live.entries.items(), key=lambda item: (item[0] == "rng", _ORDER.get(item[1].kind, len(_ORDER)))
    ):
        fields = vars(snapshot.entries[name])
        saved[name] = realize(snapshot.entries[name].content)
        if entry.kind == "optimizer":
            settings = [group["settings"] for group in fields["groups"]]
            saved[name] = realize({**saved[name], "groups": settings, "shared": fields["shared"]})
    seen = {id(entry.value) for entry in live.entries.values()} | set(map(id, live.parameters.by_name.values()))
    attributes: dict[str, Any] = {}
    for name, entry in live.entries.items():
        if entry.kind == "module":
            for path, _, module in submodules(entry.value):
                unsaved: dict[str, Any] = {key: buffers_of(module)[key] for key in non_persistent_names(module)}
                unsaved |= {
                    f"{key}.requires_grad": p.requires_grad for key, p in module.named_parameters(recurse=False)
                }
                own = {**_attributes(vars(module), seen, 0), **_attributes(unsaved, seen, 0)}
                attributes |= {f"{name}/{path}{'.' * bool(path)}{key}": value for key, value in own.items()}
        elif entry.kind in ("optimizer", "scheduler", "object"):
            own = {k: v for k, v in getattr(entry.value, "__dict__", {}).items() if k not in ("state", "param_groups")}
            attributes |= {f"{name}/{key}": value for key, value in _attributes(own, seen, 0).items()}
    return saved, attributes


def _attributes(items: dict[Any, Any], seen: set[int], depth: int) -> dict[Any, Any]:
    found: dict[Any, Any] = {}
    for key, value in items.items():
        if not is_flat([key]) or key in _BOOKKEEPING or (id(value) in seen and not is_flat([value])):
            continue
        if is_generator(value):
            found[key] = _Generator(get_state(value))
        elif is_flat([value]) or isinstance(value, (torch.Tensor, np.ndarray, np.generic)):
            if not torch.nn.parameter.is_lazy(value) and getattr(value, "is_leaf", True):
                found[key] = detached_copy(value)
        elif depth < _MAX_DEPTH and not isinstance(value, (torch.nn.Module, type)):
            inner = children(value)
            found[key] = _attributes(getattr(value, "__dict__", {}) if inner is None else dict(inner), seen, depth + 1)
    return found


class _Generator:
    """A generator's state, compared as a whole."""

    def __init__(self, state: Any) -> None:
        self.state = state

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Generator) and identical(self.state, other.state)

    def __repr__(self) -> str:
        return "a generator"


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
    elif isinstance(expected, _Generator) and expected != actual:
        yield path, "a generator in another state; register it as an entry"
    elif not identical(expected, actual):
        if (
            isinstance(expected, torch.Tensor)
            and expected.numel() > 1
            and expected.shape == getattr(actual, "shape", 0)
        ):
            yield path, f"by up to {float((expected.to_dense().double() - actual.to_dense().double()).abs().max()):.3g}"
        else:
            yield path, f"{brief(expected)} unbroken, {brief(actual)} resumed"


def _compare(expected: Any, actual: Any, count: int, stops: list[int], suspects: dict[str, str]) -> None:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # About the imaginary parts that a size of difference leaves out.
        found = list(_differences(expected[0], actual[0], ""))
        attributes = suspects or dict(_differences(expected[1], actual[1], "")) if found else {}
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
