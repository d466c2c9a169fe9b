"""All that the packages in use keep in their globals, at any depth and whichever code of theirs changes it.

Nothing of it is stored or set. A global counts once a value in it has changed, unless it is a cache or a note.
"""

from __future__ import annotations

import itertools
import os
import re
import sys
from collections.abc import Callable, Collection, Iterable, Mapping
from types import NoneType
from typing import Any

from xxhash import xxh3_64_hexdigest

from .._code.caches import Writers
from .._graph import Description, is_clock
from .._graph.forms import is_address
from .._graph.holders import Holder
from .._secrets import holds_secrets
from .packages import Attribute, is_of_a_package, is_runtimes, module_name, modules_of, package_of
from .watched import PACKAGES, ROOT, Watched, plot_settings

Found = Mapping[str, Description]
_SETTINGS_DEPTH = 3  # How far down a key that the user's code spells is taken for a setting.


class Interiors:
    def __init__(self) -> None:
        self._followed: set[str] = set()
        self._first: dict[Watched, Found] = {}  # As each was first seen.
        self._added: dict[Watched, dict[str, Description]] = {}  # Its later parts, as each was first seen.
        self._idle: set[Watched] = set()  # Seen to be the package's own, and so no longer read.
        self._endless: list[Watched] = []  # Their position cannot be seen, so they always count as changed.
        self._judged: dict[Watched, tuple[Found, list[str]]] = {}

    def follow(self, used: Iterable[Any]) -> None:
        """Take the baseline of the packages that define these, and of those that the defining modules import."""
        defining = filter(None, map(sys.modules.get, set(map(module_name, used))))
        code = (it for module in defining for it in (module, *list(vars(module).values())) if is_of_a_package(it))
        self._followed.update(package_of(it) for it in code if not is_runtimes(it))
        for name, modules in modules_of(self._followed).items():
            PACKAGES[name].read(modules)
            self._first |= {it: it.describe().found for it in PACKAGES[name].watched.values() if it not in self._first}
        for watched in (it for it in plot_settings() if it not in self._first):
            self._first[watched] = watched.describe().found
        self._endless = [it for it in self._first if type(it.attribute.value) is itertools.cycle]

    def is_new(self, code: Any) -> bool:
        return package_of(code) not in self._followed

    def has(self, name: str) -> bool:
        return any(it.attribute.name == name for it in self._first)

    def changed(self, texts: Collection[str], is_held: Callable[[object], bool]) -> dict[Attribute, tuple[str, str]]:
        """With a digest of what has changed, apart from what is held. The user's code spells `texts`."""
        found = {it.attribute: ("unknown", os.urandom(8).hex()) for it in self._endless}
        for watched, first in self._first.items():
            if watched in self._idle or (now := watched.describe()).found is first:
                continue
            if self._judged.get(watched, (None,))[0] is not now.found:
                self._judged[watched] = now.found, self._differences(watched, now.found, texts)
            attribute, names = watched.attribute, self._judged[watched][1]
            held = tuple(f"{n}{end}" for n, value in now.opened.items() if names and is_held(value) for end in "/.")
            if names := [name for name in names if not f"{name}.".startswith(held)]:
                plain = (name for name in names if name in now.found and not holds_secrets(f"{attribute.key}/{name}"))
                parts = sorted((name, now.found[name].digest) for name in plain)
                found[attribute] = "digest", xxh3_64_hexdigest(ascii(parts).encode())
        return found

    def _differences(self, watched: Watched, now: Found, texts: Collection[str]) -> list[str]:
        """The parts that have changed and may be state."""
        attribute, first, added = watched.attribute, self._first[watched], self._added.setdefault(watched, {})
        new = [name for name, it in now.items() if _is_value(it) and not _is_value(first.get(name))]
        added |= {name: now[name] for name in new if name not in added}
        known = ((name, it) for name, it in (dict(first) | added).items() if _is_value(it))
        changed = [name for name, it in known if _has_changed(it, now.get(name))]
        if not changed and not new:
            return []
        writers_of = PACKAGES[package_of(attribute.holder)].writers_of
        writers = writers_of(attribute.key)
        if writers.set_it_for_a_while or writers.do_bookkeeping(attribute.value):
            self._idle.add(watched)
            return []
        if writers.fill_what_is_missing:  # Then only a number or a part that changes once it is there is state.
            changed = [name for name in changed if name in now and (name != ROOT or type(attribute.value) is float)]
            new = [name for name in new if now[name].is_generator or (writers.keep_state and _is_number(now[name]))]
        elif ROOT in new and not (writers.keep_state or _is_computed(now[ROOT])):
            new.remove(ROOT)

        def is_state(name: str) -> bool:
            keys, value = re.split("[./]", name)[1:], now[name].value if name in now else None
            if type(value) is bool and (writers_of(keys[-1]).note_an_event if keys else writers.ask_first):
                return False
            is_a_note = any(Writers(key, ()).do_bookkeeping(value) for key in keys)
            return not (is_a_note or is_clock(".".join([attribute.key, *keys]), value) or is_address(value))

        return list(filter(is_state, [*changed, *(name for name in new if _may_be_state(name, now[name], texts))]))


def _is_value(part: Description | None) -> bool:
    """Not None, an `itertools.count` of names, or a container of which the digest is only the size."""
    if part is None or not part.digest or part.cls is NoneType or part.digest.startswith("count("):
        return False
    return not (part.digest.isdecimal() and isinstance(part.form, Holder))


def _has_changed(first: Description, now: Description | None) -> bool:
    """A table of names is no longer read once it has grown large."""
    return not first.may_be_text if now is None else now.digest != first.digest


def _is_computed(part: Description) -> bool:
    return type(part.value) is float or part.is_content


def _is_number(part: Description) -> bool:
    """Or many."""
    return type(part.value) is int or _is_computed(part)


def _may_be_state(name: str, new: Description, texts: Collection[str]) -> bool:
    """Of a part that was not there. Imports fill registries with texts, and lazy objects note flags and sizes."""
    keys = re.split("[./]", name)[1:]
    is_a_count = type(new.value) is int and new.value != 0 and len(keys) <= 1
    return _is_computed(new) or is_a_count or not keys or (len(keys) <= _SETTINGS_DEPTH and keys[-1] in texts)
