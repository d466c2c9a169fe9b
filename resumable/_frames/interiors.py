"""All that the packages in use keep in their globals, at any depth and whichever code of theirs changes it.

Nothing of it is stored or set. A global counts once a value in it has changed, unless it is a cache or a note.
"""

from __future__ import annotations

import contextvars
import functools
import gc
import re
import sys
import threading
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

from torch import nn
from xxhash import xxh3_64_hexdigest

from .._compat.bookkeeping import is_runtime
from .._generators import SEEDING, is_generator
from .._graph import Claims, Described, Description, is_clock, is_leaf, is_users
from .._graph.classes import is_standard
from .._graph.description import is_content
from .._graph.forms import GENERATOR, form_of, is_address
from .._graph.holders import CACHED_FUNCTION, Holder
from .._secrets import holds_secrets
from .caches import Writers
from .interpreter import assigned_attributes, assigns_closure, assigns_globals, nested_codes
from .packages import Attribute, is_data, is_of_a_package, is_runtimes, module_name
from .variables import codes_of

Found = Mapping[str, Description]
_ROOT = "value"
_SETTINGS_DEPTH, _MANY_NAMES = 3, 50


class _Source(NamedTuple):
    """Of a module."""

    classes: list[type]
    codes: list[CodeType]
    mentioned: set[str]
    assigned: set[str]  # Attributes.
    maybe_assigned: set[str]  # Globals.


class _Own(Claims):
    """Closes code, models, the user's objects, and the other globals, which have descriptions of their own."""

    def __init__(self, root: object, others: Collection[int]) -> None:
        super().__init__()
        self._root, self._others = root, others

    def is_closed(self, value: object) -> bool:
        if id(value) in self._others and value is not self._root:
            return True
        if type(value) is FunctionType:
            return not _has_state(value)
        is_machinery = type(form_of(value)) is Holder and is_runtimes(type(value)) and not is_standard(type(value))
        is_anothers = is_machinery or is_users(type(value))
        return is_anothers or issubclass(type(value), (nn.Module, type)) or _is_a_table_of_names(value)


class _Watched:
    """One global, or attribute of a class. It seldom changes, so all states of a process share what was last seen."""

    def __init__(self, attribute: Attribute, taken: set[int]) -> None:
        """`taken` has the ids of the package's globals that can change in place, each watched under one name."""
        self.attribute, self._table, self._taken = attribute, vars(attribute.holder), taken
        self._value = attribute.value
        self._latest: Described | None = None

    def describe(self) -> Described:
        if (value := self._table.get(self.attribute.key)) is not self._value:
            self._taken.discard(id(self._value))
            self._value = value
        if type(value) is contextvars.ContextVar:
            value = value.get(None)
        elif issubclass(type(value), threading.local):
            value = threading.local.__getattribute__(value, "__dict__")
        elif type(value) is CACHED_FUNCTION:
            value = _generators_in(value)
        if self._latest is None or not self._latest.is_of(value):
            self._latest = Described(_ROOT, value, _Own(value, self._taken), is_thorough=False)
        return self._latest


class _Package:
    """What has been read of its modules so far."""

    def __init__(self) -> None:
        self.watched: dict[Attribute, _Watched] = {}
        self._sources: dict[ModuleType, _Source] = {}
        self._taken: set[int] = set()
        self._writers: dict[str, Writers] = {}

    def read(self, modules: Iterable[ModuleType]) -> None:
        """Again once one is new or has grown. One that has been imported anew takes the place of the old."""
        sources = {it: _source(it, len(vars(it))) for it in modules}
        if len(sources) == len(self._sources) and all(self._sources.get(it) is sources[it] for it in sources):
            return
        if not self._sources.keys() <= sources.keys():
            self.watched, self._taken = {}, set()
        self._sources, self._writers = sources, {}
        mentioned = set[str]().union(*(it.mentioned for it in sources.values()))
        assigned = set[str]().union(*(it.assigned for it in sources.values()))
        for module, source in sources.items():
            self._watch(module, mentioned, assigned | source.maybe_assigned)
            for cls in source.classes:
                self._watch(cls, mentioned, source.assigned)

    def _watch(self, holder: Any, mentioned: Collection[str], assigned: Collection[str]) -> None:
        for key, value in list(vars(holder).items()):
            is_out_of_reach = key not in mentioned and type(value) in (dict, list, tuple, set, frozenset)
            if is_out_of_reach or key.startswith("__") or id(value) in self._taken:
                continue
            if key in assigned if is_leaf(value) else _holds_values(value):
                self._taken.update(() if is_leaf(value) else [id(value)])
                attribute = Attribute(holder, key, is_settable=False)
                self.watched.setdefault(attribute, _Watched(attribute, self._taken))

    def writers_of(self, key: str) -> Writers:
        if key not in self._writers:
            self._writers[key] = Writers(key, [code for it in self._sources.values() for code in it.codes])
        return self._writers[key]


_packages = defaultdict[str, _Package](_Package)


class Interiors:
    def __init__(self) -> None:
        self._followed: set[str] = set()
        self._first: dict[_Watched, Found] = {}  # As each was first seen.
        self._added: dict[_Watched, dict[str, Description]] = {}  # Its later parts, as each was first seen.
        self._idle: set[_Watched] = set()  # Seen to be the package's own, and so no longer read.
        self._judged: dict[_Watched, tuple[Found, list[str]]] = {}

    def follow(self, used: Iterable[Any]) -> None:
        """Take the baseline of the packages that define these, and of those that the defining modules import."""
        defining = filter(None, map(sys.modules.get, set(map(module_name, used))))
        code = (it for module in defining for it in (module, *list(vars(module).values())) if is_of_a_package(it))
        self._followed.update(_package_of(it) for it in code if not is_runtimes(it))
        modules: dict[str, list[ModuleType]] = {name: [] for name in sorted(self._followed)}
        for name, module in sorted(it for it in sys.modules.copy().items() if it[0].partition(".")[0] in modules):
            if issubclass(type(module), ModuleType) and not is_runtime(name):
                modules[name.partition(".")[0]].append(module)
        for name, own in modules.items():
            _packages[name].read(filter(is_of_a_package, own))
            self._first |= {it: it.describe().found for it in _packages[name].watched.values() if it not in self._first}

    def is_new(self, code: Any) -> bool:
        return _package_of(code) not in self._followed

    def has(self, name: str) -> bool:
        return any(it.attribute.name == name for it in self._first)

    def changed(self, texts: Collection[str], is_held: Callable[[object], bool]) -> dict[Attribute, tuple[str, str]]:
        """With a digest of what has changed, apart from what is held. The user's code spells `texts`."""
        found = {}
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

    def _differences(self, watched: _Watched, now: Found, texts: Collection[str]) -> list[str]:
        """The parts that have changed and may be state."""
        attribute, first, added = watched.attribute, self._first[watched], self._added.setdefault(watched, {})
        new = [name for name, it in now.items() if _is_value(it) and not _is_value(first.get(name))]
        added |= {name: now[name] for name in new if name not in added}
        known = ((name, it) for name, it in (dict(first) | added).items() if _is_value(it))
        changed = [name for name, it in known if _has_changed(it, now.get(name))]
        if not changed and not new:
            return []
        writers_of = _packages[_package_of(attribute.holder)].writers_of
        writers = writers_of(attribute.key)
        if writers.set_it_for_a_while or writers.do_bookkeeping(attribute.value):
            self._idle.add(watched)
            return []
        if writers.fill_what_is_missing:  # Then only a number or a part that changes once it is there is state.
            changed = [name for name in changed if name in now and (name != _ROOT or type(attribute.value) is float)]
            kept = (name for name in new if writers.keep_an_argument and _is_computed(now[name]))
            new = [*kept, *(name for name in new if now[name].text == GENERATOR.description)]
        elif _ROOT in new and not (writers.keep_an_argument or _is_computed(now[_ROOT])):
            new.remove(_ROOT)

        def is_state(name: str) -> bool:
            keys, value = re.split("[./]", name)[1:], now[name].value if name in now else None
            if type(value) is bool and (writers_of(keys[-1]).note_an_event if keys else writers.ask_first):
                return False
            is_a_note = any(Writers(key, ()).do_bookkeeping(value) for key in keys)
            return not (is_a_note or is_clock(".".join([attribute.key, *keys]), value) or is_address(value))

        return list(filter(is_state, [*changed, *(name for name in new if _may_be_state(name, now[name], texts))]))


def _package_of(value: Any) -> str:
    return module_name(value).partition(".")[0]


@functools.cache
def _source(module: ModuleType, size: int) -> _Source:
    codes = list(codes_of(vars(module)))
    inner = [it for code in codes for it in nested_codes(code)]
    assigning = (it for code in filter(assigns_globals, codes) for it in nested_codes(code))
    classes = (it for it in list(vars(module).values()) if issubclass(type(it), type) and is_of_a_package(it))
    return _Source(
        [it for it in classes if module_name(it) == module_name(module)],
        codes,
        {name for it in inner for name in it.co_names},
        set[str]().union(*map(assigned_attributes, inner)),
        {name for it in assigning for name in it.co_names},
    )


def _holds_values(value: Any) -> bool:
    if type(value) is FunctionType:
        return _has_state(value)
    if type(value) is CACHED_FUNCTION:
        inner = vars(value).get("__wrapped__")
        return type(inner) is FunctionType and any(map(SEEDING.search, inner.__code__.co_names))
    is_of_a_thread = issubclass(type(value), (threading.local, contextvars.ContextVar))
    return is_of_a_thread or type(form_of(value)) is Holder or (is_data(value) and not _is_a_table_of_names(value))


def _generators_in(cached: object) -> list[Any]:
    """Among the results of an `lru_cache`."""
    parts = gc.get_referents(cached)
    return list(filter(is_generator, [*parts, *gc.get_referents(*(it for it in parts if type(it) is dict))]))


def _is_a_table_of_names(value: Any) -> bool:
    """Packages have hundreds, such as those of their models, and to read them would slow each save."""
    if type(value) not in (dict, OrderedDict, list, tuple, set, frozenset) or len(value) < _MANY_NAMES:
        return False
    items = list(value.values() if isinstance(value, dict) else value)
    return all(type(it) is str or (type(it) in (list, tuple) and {str}.issuperset(map(type, it))) for it in items)


def _has_state(function: FunctionType) -> bool:
    """In its closure or its attributes."""
    is_its_own = not is_users(function.__code__) and not is_runtimes(function)
    assigns = not assigned_attributes(function.__code__).isdisjoint(vars(function))
    return is_its_own and (assigns or assigns_closure(function.__code__))


def _is_value(part: Description | None) -> bool:
    """Not None, an `itertools.count` of names, or a container of which the digest is only the size."""
    if part is None or not part.digest or part.text == "None" or part.digest.startswith("count("):
        return False
    return not (part.digest.isdecimal() and part.text.endswith((" item", " items")))


def _has_changed(first: Description, now: Description | None) -> bool:
    """A table of names is no longer read once it has grown large."""
    return first.text not in ("a str", "a tuple") if now is None else now.digest != first.digest


def _is_computed(part: Description) -> bool:
    return type(part.value) is float or is_content(part)


def _may_be_state(name: str, new: Description, texts: Collection[str]) -> bool:
    """Of a part that was not there. Imports fill registries with texts, and lazy objects note flags and sizes."""
    keys = re.split("[./]", name)[1:]
    is_a_count = type(new.value) is int and new.value != 0 and len(keys) <= 1
    return _is_computed(new) or is_a_count or not keys or (len(keys) <= _SETTINGS_DEPTH and keys[-1] in texts)
