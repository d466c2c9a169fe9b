"""The statements that follow a save in its iteration. A resumed loop goes on at its top, so it skips them."""

from __future__ import annotations

import inspect
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import takewhile
from pathlib import Path
from types import FrameType, FunctionType, MethodType
from typing import Any, NamedTuple

import torch

from .._frames.flow import flow_of, place_of
from .._frames.interpreter import Effect, Instruction, get_locals
from .._graph import is_handle, is_leaf, is_users
from .._plan.plan import Plan
from .._state import ResumableState

SKIPPED = "skipped"  # Among a checkpoint's notes.
_MOVING = ("step", "update", "update_parameters")
_CURE = "make the call that saves the last of its iteration, or use resumable.loop"


class Use(NamedTuple):
    """Part of the stored format."""

    entry: str
    place: str
    moves: bool  # Whether the entry is stepped, updated or assigned, and not only called or passed on.


def skipped_uses(frames: Sequence[FrameType], entries: Mapping[str, Any], *, ends_a_step: bool) -> list[Use]:
    """After a save that ends no step, only moves count, and none if it stands ahead of the training."""
    found, before, after = list[Use](), _Reading(entries), _Reading(entries)
    passed: list[tuple[list[Instruction], dict[str, Any]]] = []
    for frame in reversed(frames):
        flow, place, variables = flow_of(frame.f_code), place_of(frame), frame.f_globals | get_locals(frame)
        places, head = flow.rest_of_iteration(place)
        uses, file = after.uses([flow.instructions[at] for at in places], variables), Path(flow.code.co_filename).name
        found += (Use(name, f"{file}:{line}", moves) for name, line, moves in uses if ends_a_step or moves)
        passed.append((flow.instructions[head or 0 : place], variables))
        if head is not None:
            for code, variables in passed if found else ():
                list(before.uses(code, variables))
            is_skipped = ends_a_step or (before.trains and not before.resumes)  # Unlike in a loop over several runs.
            return list(dict.fromkeys(found)) if is_skipped else []
    return []


class _Reading:
    """Of instructions, and of the user's functions that they name. It runs none of them."""

    def __init__(self, entries: Mapping[str, Any]) -> None:
        self._entries, self._names = entries, {id(value): name for name, value in entries.items()}
        self._followed: set[tuple[FunctionType, int]] = set()
        self.trains = self.resumes = False  # Whether what has been read so far does.

    def uses(self, code: Sequence[Instruction], variables: Mapping[str, Any]) -> Iterator[tuple[str, int, bool]]:
        """Each with its entry, its line, and whether it moves the entry."""
        state_is_on = None  # The last line with the state itself, and not one of its entries.
        for index, this in enumerate(code):
            self.trains |= "backward" in this.mentions
            self.resumes |= this.effect is Effect.ATTRIBUTE and "resume" in this.mentions
            if this.effect is Effect.NONE and not this.accesses and this.line == state_is_on:
                yield from ((name, this.line, True) for name in this.mentions if name in self._entries)
            following = (code[at] for at in range(index + 1, len(code)))
            attributes = [it.mentions[0] for it in takewhile(lambda it: it.effect is Effect.ATTRIBUTE, following)]
            for count, (word, assigns) in enumerate(this.accesses, 1):
                value = None if assigns else variables.get(word)
                for attribute in attributes if count == len(this.accesses) else ():
                    if attribute in _MOVING and id(value) in self._names and _can_train(value):
                        self.trains |= attribute == "step"
                        yield self._names[id(value)], this.line, True
                    elif attribute == "step" and _is_run(value):
                        yield "step", this.line, True
                    value = self._part(value, attribute)
                state_is_on = this.line if _is_state(value) else state_is_on
                if id(value) in self._names and issubclass(type(value), torch.nn.Module):
                    yield self._names[id(value)], this.line, False
                yield from ((name, this.line, moves) for name, _, moves in self._uses_in(value, variables))

    def _part(self, holder: Any, name: str) -> Any:
        if _is_state(holder):
            return self._entries.get(name)
        layers = vars(holder).get("_modules", {}) if issubclass(type(holder), torch.nn.Module) else {}
        part = inspect.getattr_static(holder, name, layers.get(name))
        is_method = type(part) is FunctionType and part is inspect.getattr_static(type(holder), name, None)
        return MethodType(part, holder) if is_method else part

    def _uses_in(self, callee: Any, callers: Mapping[str, Any]) -> Iterator[tuple[str, int, bool]]:
        """A parameter is taken for the caller's variable of the same name."""
        function, owner = (callee.__func__, callee.__self__) if type(callee) is MethodType else (callee, None)
        if type(function) is not FunctionType or (function, id(owner)) in self._followed:
            return
        self._followed.add((function, id(owner)))
        if is_users(code := function.__code__):
            parameters = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
            variables = function.__globals__ | dict.fromkeys(flow_of(code).local_names)
            variables |= {name: callers.get(name) for name in parameters}
            variables |= dict.fromkeys(parameters[:1] if owner is not None else (), owner)
            for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
                with suppress(ValueError):  # It is still empty.
                    variables[name] = cell.cell_contents
            yield from self.uses(flow_of(code).instructions, variables)
        wrapped = vars(function).get("__wrapped__")
        yield from self._uses_in(MethodType(wrapped, owner) if wrapped and owner is not None else wrapped, callers)


def _is_state(value: object) -> bool:
    return issubclass(type(value), ResumableState)


def _is_run(value: object) -> bool:
    return type(value).__module__ == f"{__package__}.run"


def _can_train(entry: object) -> bool:
    """Unlike a dict, a progress bar or a writer, which have an `update` too."""
    return not (is_leaf(entry) or is_handle(entry) or isinstance(entry, (dict, set)))


def note_skipped(plan: Plan, uses: Sequence[Use]) -> None:
    for name, place, moves in uses:
        what = "is moved on" if moves else "is used"
        detail = f"{what} at {place}, after the save, and a resume skips that; {_CURE}"
        plan.note("place", str(name), "", detail, exact=not moves, warn=bool(moves))
