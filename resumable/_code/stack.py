"""What a code's stack holds at each place, as expressions. A running frame does not show its stack."""

from __future__ import annotations

import functools
from dataclasses import dataclass, field
from itertools import zip_longest
from typing import Any

from .flow import Flow
from .interpreter import HAS_NULL_FIRST, Effect, Instruction


@dataclass(eq=False)
class Expression:
    effect: Effect  # Of the instruction that has made it.
    detail: Any = None  # A constant, the name of a variable or an attribute, or a position in what is unpacked.
    operands: list[Expression] = field(default_factory=list)

    def __str__(self) -> str:
        if self.effect is Effect.ATTRIBUTE:
            return f"{self.operands[0]}.{self.detail}"
        if self.effect is Effect.ITEM:
            return "{}[{}]".format(*self.operands)
        return {Effect.VARIABLE: self.detail, Effect.CONSTANT: repr(self.detail)}.get(self.effect, "...")


# None is what the interpreter keeps for itself, such as a loop's iterator. Those at the bottom are left out.
Slots = list[Expression | None]
_UNKNOWN = Expression(Effect.UNKNOWN)


class Stacks:
    """One pass forward is enough, since a jump back finds the stack as it was."""

    def __init__(self, flow: Flow) -> None:
        self._instructions = flow.instructions
        self._before: dict[int, Slots] = {}
        self.assigned: dict[int, dict[str, Expression]] = {}  # By place and variable.
        self.returned: dict[int, Expression] = {}
        self.made_at: dict[Expression, int] = {}
        for place, instruction in enumerate(flow.instructions):
            before = self._before.setdefault(place, [])
            if instruction.target is not None and flow.place(instruction.target) > place:
                self._join(flow.place(instruction.target), _resized(before, len(before) + instruction.jump_growth))
            after = self._run(place, instruction, list(before))
            for top in _values(after[-1:]):
                self.made_at.setdefault(top, place)
            if instruction.falls_through:
                self._join(place + 1, after)

    def waiting(self, place: int) -> list[Expression]:
        """What lies on the stack while this instruction runs, apart from its own operands."""
        return _values(_split(self._before[place], self._instructions[place].pops)[0])

    def operands(self, place: int) -> list[Expression]:
        return _values(_split(self._before[place], self._instructions[place].pops)[1])

    def _join(self, place: int, slots: Slots) -> None:
        pairs = zip_longest(reversed(slots), reversed(self._before.get(place, slots)))
        joined = [a if a is b else Expression(Effect.EITHER, None, _values([a, b])) for a, b in pairs]
        while joined and joined[-1] is None:
            joined.pop()
        self._before[place] = joined[::-1]

    def _run(self, place: int, instruction: Instruction, slots: Slots) -> Slots:
        effect, size = instruction.effect, len(slots) + instruction.growth
        if effect is Effect.VARIABLE:
            for name, assigns in instruction.variables:
                if assigns:
                    self.assigned.setdefault(place, {})[name] = (slots.pop() if slots else None) or _UNKNOWN
                else:
                    slots.append(Expression(effect, name))
            at = len(slots) - HAS_NULL_FIRST  # Of the empty slot that comes with a global which is to be called.
            return [*slots[:at], *[None] * (size - len(slots)), *slots[at:]]
        slots, taken = _split(slots, instruction.pops)
        operands = _values(taken)
        if effect is Effect.SHUFFLE:
            return [*slots, *(taken[index] for index in instruction.detail)]
        if effect in (Effect.COLLECT, Effect.EXTEND) and (container := _split(slots, instruction.detail)[1][0]):
            if container.effect is Effect.PACK:
                container.operands += (
                    operands if effect is Effect.COLLECT else [Expression(Effect.OPERATION, None, operands)]
                )
        elif effect is Effect.RETURN:
            self.returned[place] = operands[0] if operands else _UNKNOWN
        elif effect is Effect.UNPACK:
            positions = reversed(range(instruction.pops + instruction.growth))
            return [*slots, *(Expression(effect, position, operands) for position in positions)]
        elif effect is not Effect.NONE:
            is_whole = len(operands) == instruction.pops or effect not in (Effect.ATTRIBUTE, Effect.ITEM)
            slots.append(Expression(effect, instruction.detail, operands) if is_whole else _UNKNOWN)
        pushed = instruction.pops + instruction.growth
        return slots + [None] * (pushed - (effect not in (Effect.NONE, Effect.COLLECT, Effect.EXTEND, Effect.RETURN)))


def _split(slots: Slots, count: int) -> tuple[Slots, Slots]:
    """The rest, and so many from the top."""
    padded = [None] * (count - len(slots)) + slots
    return padded[: len(padded) - count], padded[len(padded) - count :]


def _resized(slots: Slots, size: int) -> Slots:
    return slots[: max(size, 0)] + [None] * (size - len(slots))


def _values(slots: Slots) -> list[Expression]:
    return [slot for slot in slots if slot is not None]


@functools.lru_cache(maxsize=256)
def stacks_of(flow: Flow) -> Stacks:
    return Stacks(flow)
