"""The places that a hook writes to, and those of them that training has emptied again."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from ..._compat.bookkeeping import MODULE_TABLES
from ..._compat.modules import is_module
from .state import PluginState

_MOST_ITEMS = 64  # A longer list or dict holds data.


class Slot(NamedTuple):
    """An attribute, or an item of a list or dict that is one."""

    owner: Any
    attribute: str
    container: Any
    key: Any
    value: Any


def slots_of(owners: Mapping[str, Any]) -> dict[str, Slot]:
    """Those of these objects and of their layers, by the names that reports print."""
    found = {}
    for entry, root in owners.items():
        for path, owner in root.named_modules() if is_module(root) else [("", root)]:
            for attribute, value in vars(owner).items():
                name = f"{entry}/{path}{'.' * bool(path)}{attribute}"
                found[name] = Slot(owner, attribute, vars(owner), attribute, value)
                if type(value) in (dict, OrderedDict, list) and 0 < len(value) <= _MOST_ITEMS:
                    items = enumerate(value) if isinstance(value, list) else value.items()
                    found |= {f"{name}.{key}": Slot(owner, attribute, value, key, item) for key, item in items}
    return found


def changed_slots(before: Mapping[str, Slot], now: Mapping[str, Slot]) -> dict[str, Slot]:
    return {name: slot for name, slot in now.items() if name not in before or before[name].value is not slot.value}


class Filled:
    """The slots that are filled by hooks which a resume calls again.

    Where training has emptied one, it is as the code had built it, so the load would keep what the hook puts there.
    """

    def __init__(self, state: PluginState, owners: Callable[[], Mapping[str, Any]]) -> None:
        self._state, self._owners = state, owners
        self._names: set[str] = set()
        self._as_built: Mapping[str, Slot] = {}

    def take_baseline(self) -> None:
        self._as_built = self.slots()

    def slots(self) -> dict[str, Slot]:
        return slots_of(self._owners())

    def note(self, before: Mapping[str, Slot] | None = None) -> None:
        """Such a hook has run since the slots were like this, or since the baseline."""
        for name, slot in changed_slots(before or self._as_built, self.slots()).items():
            is_named = isinstance(slot.key, str) and slot.attribute not in MODULE_TABLES
            if slot.value is not None and is_named and slot.attribute not in self._state.claims.hidden(slot.owner):
                self._names.add(name)

    def emptied(self) -> dict[str, bool]:
        """By name, whether the slot is gone rather than None."""
        slots = self.slots() if self._names else {}
        empty = (name for name in sorted(self._names) if name not in slots or slots[name].value is None)
        return {name: name not in slots for name in empty if not self._state.ignores(name)}

    def empty_again(self, emptied: Mapping[str, bool]) -> None:
        for name, slot in self.slots().items() if emptied else ():
            if emptied.get(name):
                del slot.container[slot.key]
            elif name in emptied:
                slot.container[slot.key] = None
