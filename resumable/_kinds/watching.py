"""Of a value that no entry holds: which parts have changed, and which of those come back by themselves."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from types import NoneType

from .._code.caches import Writers
from .._code.functions import changing_methods
from .._generators import is_generator
from .._graph import Described, Description, is_clock, is_users
from .._graph.classes import is_standard, users_classes
from .._graph.description import VAST_MAP

IsHeld = Callable[[object], bool]  # Says whether a state saves an object.
Parts = Mapping[str, Description]
OF_A_PASS = ("training", "grad")  # What calling a frozen model may change in it.
VAST_DETAIL = f"is {VAST_MAP}; open it read-only if training leaves it alone"


def changed_parts(built: Parts, now: Parts) -> list[str]:
    """A container that has grown stands for its new items."""
    changed = [
        name for name, it in now.items() if name in built and (it.moves_unseen or built[name].digest != it.digest)
    ]
    known = set(changed)
    return [*changed, *(name for name in now if name not in built and known.isdisjoint(holders_of(name)))]


def holders_of(name: str) -> list[str]:
    """The names that lead to a part, the outermost first."""
    root = name.partition("/")[0]
    return [name[: it.start()] for it in re.finditer("[./]", name) if it.start() >= len(root)]


def comes_back(
    name: str, described: Described, built: Description | None, writers_of: Callable[[str], Writers]
) -> bool:
    """As a clock does, a cache, or what an object of a package notes for itself. `built` is the part as it was."""
    root, _, inner = name.partition("/")
    keys, opened = [root.rpartition(".")[2], *filter(None, inner.split("."))], described.opened
    now = described.found[name]
    if inner and keys[-1] in OF_A_PASS:
        return True
    holders = (type(opened[holder]) for holder in holders_of(name) if holder in opened)
    if not all(is_standard(cls) or is_users(cls) for cls in holders):
        is_a_note = any(Writers(key, ()).do_bookkeeping(now.value) for key in keys[1:])
        if is_a_note or now.is_table or (built is None and not now.is_content):
            return True
    is_filled = now.is_table or built is None or built.cls is NoneType
    is_a_cache = is_filled and any(writers_of(key).fill_a_cache for key in keys)
    items = (value for part, value in opened.items() if f"{part}.".startswith((f"{name}.", f"{name}/")))
    return is_clock(name, now.value) or (is_a_cache and not any(map(_moves_on, items)))


def _moves_on(value: object) -> bool:
    """As it is used, like a generator or a meter."""
    return is_generator(value) or any(changing_methods(users_classes(value)))
