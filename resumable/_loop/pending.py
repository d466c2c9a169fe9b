"""The values that a half-run statement holds, as `log(w.norm(), train())` holds the norm while `train` runs.

No load reaches them: a resume computes them again, on the weights of the stop. So saves wait, unless each is known to
come out the same.
"""

from __future__ import annotations

import builtins
import inspect
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from types import FrameType, FunctionType, ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from .._code.flow import flow_of, place_of
from .._code.interpreter import Effect, names_in
from .._code.stack import Expression, stacks_of
from .._frames.found import OF_A_LAYOUT, UNKNOWN, attribute_of, item_of
from .._graph import is_handle, is_leaf, is_users
from .._graph.differences import is_number
from .._graph.forms import Holder, form_of
from .._loader import ResumableLoader
from .passes import Pass
from .script import Script

_ARITHMETIC = (abs, bool, float, int, len, max, min, round, sum)
_PURE = (*_ARITHMETIC, dict, format, list, range, repr, str, tuple, os.path.join, Path, torch.device)
_OF_FIXED_LENGTH = (Tensor, DataLoader, ResumableLoader, Dataset)


def judge_pending(frames: Sequence[FrameType], parent: Pass, script: Script) -> tuple[bool, dict[str, Any]]:
    """Whether all will come out the same, and by name the numbers that were read, which a resume checks.

    `frames` are those from the parent's to the inner loop's.
    """
    numbers: dict[str, Any] = {}
    caller, verdicts = None, []
    for frame in frames:
        caller = _Statement(frame, caller, parent, script, numbers)
        verdicts.append(caller.is_repeatable())
    return all(verdicts), numbers


class _Statement:
    """The one that a frame is running."""

    def __init__(
        self, frame: FrameType, caller: _Statement | None, parent: Pass, script: Script, numbers: dict[str, Any]
    ) -> None:
        self._frame, self._caller, self._parent, self._script, self._numbers = frame, caller, parent, script, numbers
        self._flow, self._place = flow_of(frame.f_code), place_of(frame)
        self._stacks = stacks_of(self._flow)
        # The repeat finds the variables and small objects as this has them.
        self._mark = parent.finished[-1].mark if parent.finished else parent.mark
        self._asked: set[str] = set()

    def is_repeatable(self) -> bool:
        is_being_gathered = self._frame.f_code.co_name == "<genexpr>"  # By a function such as `sum`, unseen.
        return not is_being_gathered and all(map(self._is_same, self._stacks.waiting(self._place)))

    def has_same_arguments(self) -> bool:
        return all(map(self._is_same, self._stacks.operands(self._place)))

    def _is_same(self, expression: Expression) -> bool:
        """Whether a resume gets an equal value, or an object that the load then fills in place."""
        effect, operands = expression.effect, expression.operands
        if effect in (Effect.CONSTANT, Effect.NEXT):
            return True
        if effect is Effect.PACK:
            return all(map(self._is_same, operands))
        if effect in (Effect.OPERATION, Effect.UNPACK):
            return all(map(self._is_fixed, operands))
        if effect is Effect.CALL:
            return bool(operands) and self._is_same_result(operands[0], operands[1:])
        if is_number(value := self._value(expression)):
            self._numbers[str(expression)] = value
        if effect is Effect.VARIABLE:
            return self._is_same_variable(expression.detail, value)
        return effect in (Effect.ATTRIBUTE, Effect.ITEM) and self._is_same_part(expression, value)

    def _is_fixed(self, expression: Expression) -> bool:
        """Whether what is computed from it is the same too. Not so for an object that training changes."""
        if expression.effect is Effect.PACK:
            return all(map(self._is_fixed, expression.operands))
        is_read = expression.effect in (Effect.VARIABLE, Effect.ATTRIBUTE, Effect.ITEM)
        return (not is_read or is_leaf(self._value(expression))) and self._is_same(expression)

    def _is_same_result(self, callee: Expression, arguments: list[Expression]) -> bool:
        function = self._value(callee)
        if function is len and arguments and issubclass(type(self._value(arguments[0])), _OF_FIXED_LENGTH):
            return self._is_same(arguments[0]) and self._script.is_known(self._value(arguments[0]))
        is_text_method = callee.effect is Effect.ATTRIBUTE and type(self._value(callee.operands[0])) is str
        if is_text_method or any(function is pure for pure in _PURE):
            return self._is_same(callee) and all(map(self._is_fixed, arguments))
        if type(function) is FunctionType and type(function := inspect.unwrap(function)) is FunctionType:
            has_ended = any(ended.site.calls[-1:] == (function.__name__,) for ended in self._parent.finished)
            return has_ended and _returns_its_totals(function)
        return False

    def _is_same_variable(self, name: str, value: Any) -> bool:
        is_filled_in_place = isinstance(form_of(value), Holder) and not isinstance(value, (tuple, frozenset))
        if name in self._asked or (is_filled_in_place and name in self._flow.live_at(self._place)):
            return True
        self._asked.add(name)
        return all(self._is_same_since(start, name, value) for start in self._starts())

    def _starts(self) -> Iterator[int]:
        """The places from which the frame may have come here since the mark."""
        finished, loop = self._parent.finished, self._parent.loop
        if self._caller is None:
            yield finished[-1].place if finished else loop.head if loop else 0
        else:
            yield from [0, self._place] if finished else [0]

    def _is_same_since(self, start: int, name: str, value: Any) -> bool:
        flow, here, loop = self._flow, self._place, self._parent.loop
        ends = {here, *([loop.head] if loop and self._caller is None else ())}
        assigning = (at for at in flow.reachable(start, ends) if name in self._stacks.assigned.get(at, ()))
        if places := [at for at in assigning if here in flow.reachable(at, ends)]:
            is_on_every_way = len(places) == 1 and here not in flow.reachable(start, {*ends, *places})
            return is_on_every_way and self._is_same(self._stacks.assigned[places[0]][name])
        if self._is_lasting(value):
            return True
        is_parameter = start == 0 and name in flow.local_names and name not in flow.code.co_freevars
        if self._caller is not None and is_parameter:
            return self._caller.has_same_arguments()
        return self._mark is not None and any(value is marked for marked in self._mark.roots.values())

    def _is_same_part(self, expression: Expression, value: Any) -> bool:
        """Of an attribute or an item."""
        whole, *index = expression.operands
        holder, key = self._value(whole), self._value(index[0]) if index else expression.detail
        if value is UNKNOWN or not self._is_same(whole) or not all(map(self._is_fixed, index)):
            return False
        if is_leaf(holder) or isinstance(holder, torch.Size) or (isinstance(holder, Tensor) and key in OF_A_LAYOUT):
            return True
        if self._is_lasting(value) or (isinstance(form_of(value), Holder) and not isinstance(value, tuple)):
            return True
        if issubclass(type(holder), ModuleType):
            return not is_users(holder) or key.isupper()
        is_of_the_class = not index and key not in getattr(holder, "__dict__", (key,))
        return is_of_the_class or (self._mark is not None and self._mark.has(holder, key, value))

    def _is_lasting(self, value: Any) -> bool:
        """Whether it is one and the same object in every iteration, as a function, a model or a logger is."""
        is_code = inspect.isroutine(value) or issubclass(type(value), type)
        return is_code or is_handle(value) or (not is_leaf(value) and self._script.is_known(value))

    def _value(self, expression: Expression) -> Any:
        """As it is now, where that can be read without running any of the user's code."""
        effect, detail = expression.effect, expression.detail
        if effect is Effect.VARIABLE:
            return names_in(self._frame).get(detail, UNKNOWN)
        if effect is Effect.ATTRIBUTE:
            return attribute_of(self._value(expression.operands[0]), detail)
        if effect is Effect.ITEM:
            return item_of(*map(self._value, expression.operands))
        return detail if effect is Effect.CONSTANT else UNKNOWN


def _returns_its_totals(function: FunctionType) -> bool:
    """Whether its result is mere arithmetic on what its loop has assigned, which a resume leaves as it was."""
    flow = flow_of(function.__code__)
    stacks, loops = stacks_of(flow), list(flow.loops.values())
    if not loops or any(loop.head > loops[0].exit for loop in loops):
        return False
    own = {name for name in flow.assignments if name in flow.local_names and flow.is_assigned_in(name, loops[0])}

    def is_total(expression: Expression) -> bool:
        effect, operands = expression.effect, expression.operands
        if effect is Effect.VARIABLE:
            return expression.detail in own
        if effect is Effect.CALL and operands:
            callee, name = operands[0], operands[0].detail
            if callee.effect is Effect.ATTRIBUTE:
                return name == "item" and is_total(callee.operands[0])
            is_arithmetic = any(function.__globals__.get(name, vars(builtins).get(name)) is f for f in _ARITHMETIC)
            return is_arithmetic and (name == "len" or all(map(is_total, operands[1:])))
        return effect in (Effect.CONSTANT, Effect.OPERATION, Effect.PACK, Effect.UNPACK) and all(
            map(is_total, operands)
        )

    after = (values for place, values in stacks.assigned.items() if place >= loops[0].exit)
    reassigned = [value for values in after for name, value in values.items() if name in own]
    return all(map(is_total, [*stacks.returned.values(), *reassigned]))
