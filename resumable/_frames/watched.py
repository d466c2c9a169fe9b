"""Which globals of a package can change, and a quick way to read thousands of them at each save."""

from __future__ import annotations

import contextvars
import functools
import sys
import threading
from collections import OrderedDict, defaultdict
from collections.abc import Collection, Iterable
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

from torch import nn

from .._code.caches import Writers
from .._code.functions import CACHED_FUNCTION, codes_of
from .._code.interpreter import assigned_attributes, assigns_closure, assigns_globals, nested_codes
from .._compat.bookkeeping import OF_THE_DISPLAY, PLOT_SETTINGS
from .._generators import SEEDING, is_generator
from .._graph import Claims, Described, is_leaf, is_users
from .._graph.cached import results_of
from .._graph.classes import is_standard
from .._graph.forms import form_of
from .._graph.holders import Holder
from .packages import Attribute, is_data, is_of_a_package, is_runtimes, module_name

ROOT = "value"  # The name of a global in its own description.
_MANY_NAMES = 50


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


class Watched:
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
            self._latest = Described(ROOT, value, _Own(value, self._taken), is_thorough=False)
        return self._latest


class _PlotSettings(Watched):
    """Of a package whose objects are handles. A figure may become an observation or a sample."""

    def describe(self) -> Described:
        text = ascii([pair for pair in dict.items(self.attribute.value) if not pair[0].startswith(OF_THE_DISPLAY)])
        if self._latest is None or text != self._value:
            self._value, self._latest = text, Described(ROOT, text, Claims())
        return self._latest


def plot_settings() -> list[Watched]:
    """None until they have been imported."""
    module, key = sys.modules.get(PLOT_SETTINGS[0]), PLOT_SETTINGS[1]
    return [_plot_settings(Attribute(module, key, is_settable=False))] if key in getattr(module, "__dict__", ()) else []


@functools.cache
def _plot_settings(attribute: Attribute) -> Watched:
    return _PlotSettings(attribute, set())


class _Package:
    """What has been read of its modules so far."""

    def __init__(self) -> None:
        self.watched: dict[Attribute, Watched] = {}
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
                self.watched.setdefault(attribute, Watched(attribute, self._taken))

    def writers_of(self, key: str) -> Writers:
        if key not in self._writers:
            self._writers[key] = Writers(key, [code for it in self._sources.values() for code in it.codes])
        return self._writers[key]


PACKAGES = defaultdict[str, _Package](_Package)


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
    return list(filter(is_generator, results_of(cached)))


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
