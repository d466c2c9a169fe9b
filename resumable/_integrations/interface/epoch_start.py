"""What a hook makes at the start of an epoch, and no checkpoint can hold: iterators, functions and open files.

A resume inside the epoch calls that hook again, with the random state and the attributes that it had found. Its
iterators are then read up to their saved places. The load comes afterwards, and undoes all else that this has changed.

Between epochs nothing is repeated, and an attribute that the hook always assigns is left to its next call.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass, field
from io import IOBase
from typing import Any

from ..._errors import warn
from ..._format.tree import detached_copy, is_flat
from ..._generators import is_generator
from ..._graph import is_handle, is_leaf
from ..._loader.digest import digest
from ..._loader.randomness import global_states, mix
from ..._report import Change, summarize
from .assignments import always_assigned
from .counted import Counted, is_bare_iterator
from .slots import Filled, Slot, changed_slots
from .state import PluginState, drawing_from, random_state


def is_bulky(value: object) -> bool:
    """Whether a callback's attribute may be too large to keep as an epoch's start has found it."""
    return not is_flat([value]) and not is_generator(value)


@dataclass
class _Call:
    """A call of one listener's hook, which has made something that only the code can make."""

    epoch: int
    origin: dict[str, Any]  # The random state and the attributes that it found.
    made: list[str]
    renewed: list[str]  # Those of them that every call replaces.
    functions: dict[str, Any]  # By slot, the code of each that it made.
    iterators: Mapping[str, Counted] = field(default_factory=dict)  # By slot, for as long as anything holds them.


class EpochStart:
    """`owners` gives by name the objects that hooks write to, and `attributes` what has changed in those so far."""

    def __init__(self, state: PluginState, owners: Callable[[], Mapping[str, Any]], attributes: Callable[[], Any]):
        self._state, self._attributes, self.filled = state, attributes, Filled(state, owners)
        self.is_due: Callable[[str], bool] = lambda listener: False  # Whether it gets the hook before the next step.
        self.differences: list[Change] = []  # What has not come back.
        self.undo = ExitStack()  # Takes back the attributes that a repeated call was given.
        self._calls: dict[str, _Call] = {}  # By listener, its latest.
        self._idle: set[str] = set()  # The listeners whose last turn made nothing.
        self._iterators = weakref.WeakKeyDictionary[Counted, str]()  # All that are alive, each with its slot.
        self._expected: dict[str, Any] = {}
        self._emptied: dict[str, bool] = {}
        self._warned: set[Change] = set()
        state.leave_out(self._due_for_renewal)

    def expect(self, saved: Mapping[str, Any]) -> None:
        """The next turn of each listener in `saved["calls"]` repeats the saved one."""
        self._expected, self._emptied = dict(saved.get("calls", {})), saved.get("emptied", {})

    def rejoin(self) -> None:
        """All hooks that a resume repeats have run, and the load is next."""
        self.filled.empty_again(self._emptied)
        self._expected, self._emptied = {}, {}

    @contextmanager
    def turn(self, listener: str, hook: object, epoch: int) -> Iterator[None]:
        """The listener's hook runs in the block."""
        before, saved = self.filled.slots(), self._expected.pop(listener, None)
        origin, epoch = (saved["origin"], saved["epoch"]) if saved else (self._origin(listener), epoch)
        if saved and origin["attributes"] is not None:
            self.undo.callback(self._state.restore_attributes(origin["attributes"]))
        with drawing_from(origin["random"] if saved else None):
            found, seed = self.filled.slots() if saved else before, digest(global_states())
            yield
        made = self._made(changed_slots(found, self.filled.slots()))
        self.filled.note(None if made else before)  # A repeated call also gets back the attributes that it had found.
        if made:
            iterators = self._count(made, mix(seed, epoch))
            self._calls[listener] = self._describe(hook, epoch, origin, made, iterators)
            self._idle.discard(listener)
        else:
            self._idle.add(listener)
        if saved:
            self._seek(saved, self._calls[listener].iterators if made else {})
        if made:
            self._state.settle()

    def _origin(self, listener: str) -> dict[str, Any]:
        """Finding the attributes takes a walk, which most hooks are not worth in every epoch."""
        attributes = None if listener in self._idle else detached_copy(self._attributes())
        return {"random": random_state(), "attributes": attributes}

    def _made(self, changed: Mapping[str, Slot]) -> dict[str, Slot]:
        state = self._state
        values = {name: it.value for name, it in changed.items() if not is_leaf(it.value) and not state.ignores(name)}
        return {name: changed[name] for name in state.only_code_can_make(values)}

    def _count(self, made: Mapping[str, Slot], seed: int) -> Mapping[str, Counted]:
        stand_ins, by_slot = dict[int, Counted](), weakref.WeakValueDictionary[str, Counted]()
        for name, slot in made.items():
            if is_bare_iterator(slot.value):
                if id(slot.value) not in stand_ins:
                    by_slot[name] = stand_ins[id(slot.value)] = Counted(slot.value, mix(seed, name))
                    self._iterators[by_slot[name]] = name
                slot.container[slot.key] = stand_ins[id(slot.value)]
        return by_slot

    def _describe(
        self, hook: object, epoch: int, origin: Any, made: Mapping[str, Slot], iterators: Mapping[str, Counted]
    ) -> _Call:
        fresh = always_assigned(hook)
        renewed = [name for name, slot in made.items() if slot.attribute in fresh]
        functions = {name: slot.value.__code__ for name, slot in made.items() if hasattr(slot.value, "__code__")}
        return _Call(epoch, origin, list(made), renewed, functions, iterators)

    def _seek(self, saved: Mapping[str, Any], iterators: Mapping[str, Counted]) -> None:
        for name, place in saved["places"].items():
            try:
                is_back = name in iterators and iterators[name].seek(place)
            except Exception as error:  # The user's, which a run without us would meet later, or never.
                self.differences.append(_unsaved(name, f"was made again, and raised {error!r} when it was read"))
            else:
                if not is_back:
                    detail = "was made again and read up to the stop, and gave other items than before"
                    self.differences.append(_unsaved(name, detail))
                elif not place[0]:
                    self.differences.append(_unsaved(name, "was made again, and had given no item to check that by"))

    def _due_for_renewal(self) -> Iterator[tuple[Any, str]]:
        due = [name for listener, call in self._calls.items() if self.is_due(listener) for name in call.renewed]
        slots = self.filled.slots() if due else {}
        return ((slots[name].owner, slots[name].attribute) for name in due if name in slots)

    def saved(self, epoch: int) -> dict[str, Any]:
        """This rank's, as plain data: the `calls` to repeat, the slots `emptied`, and `doubts`, which warn once."""
        emptied = self.filled.emptied()
        if not self._calls:
            return {"emptied": emptied} if emptied else {}
        slots, calls, doubts, lost = self.filled.slots(), {}, list[Change](), dict(self._iterators)
        for listener, call in self._calls.items():
            if self.is_due(listener):
                kept = call.renewed
            else:
                kept = call.made if call.epoch == epoch else []
                calls[listener] = _to_repeat(call, kept)
                doubts += _doubts(call, slots)
            for iterator in (it for name, it in call.iterators.items() if name in kept):
                del lost[iterator]
        detail = "is an iterator that may outlast its epoch, so it cannot be stored"
        doubts += [_unsaved(name, detail) for name in sorted(lost.values())]
        if new := [doubt for doubt in doubts if doubt not in self._warned]:
            self._warned.update(new)
            warn(f"A resume from this checkpoint will not be exact:\n{summarize(new)}")
        return {"calls": calls, "emptied": emptied, "doubts": [asdict(doubt) for doubt in doubts]}


def _to_repeat(call: _Call, kept: list[str]) -> dict[str, Any]:
    return {
        "epoch": call.epoch,
        "origin": call.origin,
        "places": {name: iterator.place for name, iterator in call.iterators.items() if name in kept},
    }


def _doubts(call: _Call, slots: Mapping[str, Slot]) -> Iterator[Change]:
    """What the repeated call would make, and the load would take for the saved thing."""
    for name in call.made:
        value = slots[name].value if name in slots else None
        if name in call.functions and getattr(value, "__code__", call.functions[name]) is not call.functions[name]:
            yield _unsaved(name, "is a function that training has replaced with another, which cannot be stored")
        elif is_handle(value) and isinstance(value, IOBase) and not value.closed and not value.writable():
            yield _unsaved(name, "is a file that is being read, and its position is not stored")


def _unsaved(name: str, detail: str) -> Change:
    entry, _, attribute = name.rpartition("/")
    return Change("unsaved", entry, attribute, detail)
