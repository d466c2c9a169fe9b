"""The variables that a script keeps outside its own modules: in installed packages, and in the environment.

Most of a package's globals are caches, and notes of what it has set up in this process. So only these count:

- what the user's code assigns or names, as in `package.temperature = 2` or `package.options["tau"]`;
- the random generators and the counters of the packages that it uses;
- the settings that a package's function assigns, if the user's code names that function or uses its class. A resume
  sets these only if the function does nothing but assign.

Nor does it set a variable of the environment that the code does not spell: a checkpoint could start programs so.
"""

from __future__ import annotations

import functools
import operator
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any, NamedTuple

from .._compat.bookkeeping import is_runtime
from .._generators import is_generator_class, is_global_generator
from .._graph import is_handle, is_leaf, is_users
from .._graph.forms import FIXED, form_of
from .._graph.holders import Holder
from . import environment
from .flow import flow_of
from .interpreter import Role, assigned_attributes, assigns_globals, nested_codes
from .stack import stacks_of
from .variables import UNBOUND, Namespace, Variable, codes_of, functions_of

_OF_THE_ENVIRONMENT = frozenset({"environ", "getenv"})
_OF_A_WARNING = re.compile(r"warn|logged|printed|shown", re.IGNORECASE)
_MOST_SETTINGS = 100  # In one table.
UsersCode = tuple[CodeType, Namespace]  # With its globals.


@dataclass(frozen=True)
class ProcessVariable(Variable):
    write: Callable[[Any], object] | None = None

    @property
    def is_settable(self) -> bool:
        return self.write is not None

    def set(self, value: Any) -> None:
        if self.write is not None:
            self.write(value)


class _Slot(NamedTuple):
    """An attribute of a module or a class, or an item or attribute of one of their tables."""

    holder: Any
    key: str
    name: str
    is_settable: bool = True

    def variable(self) -> Variable:
        table = self.holder if type(self.holder) is dict else vars(self.holder)
        assign = operator.setitem if type(self.holder) is dict else setattr
        write = functools.partial(assign, self.holder, self.key) if self.is_settable else None
        return ProcessVariable(self.name, self.key, table.get(self.key, UNBOUND), True, {}, (), write=write)


class Process:
    """What this code and these objects may keep there."""

    def __init__(self, code: Iterable[UsersCode], objects: Iterable[object] = ()) -> None:
        self._assigned: dict[Any, set[str]] = {}  # By module or class, the attributes that the code may give it.
        self._named: list[_Slot] = []
        self._keys: set[str] = set()  # Those of the environment that the code spells.
        self._used: dict[Any, None] = {}  # The modules, classes and functions of packages.
        for outer, namespace in code:
            for inner in nested_codes(outer):
                self._read(inner, namespace)
        kinds = {id(kind): kind for it in objects for kind in [it if type(it) is FunctionType else type(it)]}
        self._used |= dict.fromkeys(kinds.values())
        used = [it for it in dict.fromkeys(_with_bases(self._used)) if _is_of_a_package(it) and not _is_runtimes(it)]
        settings = sorted((slot for it in used for slot in _settings(it)), key=lambda slot: not slot.is_settable)
        slots = (*settings, *_generators_and_counters(used), *self._named)
        self._slots = {slot.name: slot for slot in slots}

    def _read(self, code: CodeType, namespace: Namespace) -> None:
        """By its names alone, which is quick enough for thousands of functions. What never changes costs nothing."""
        constants = (it for constant in code.co_consts for it in (constant if type(constant) is tuple else [constant]))
        texts = [it for it in constants if type(it) is str]
        values = [namespace.get(name, sys.modules.get(name)) for name in code.co_names]
        if not _OF_THE_ENVIRONMENT.isdisjoint(code.co_names):
            environment.watch()
            self._keys.update(it for it in (*texts, *values) if type(it) is str and it.isidentifier())
        found = [value for value in values if _is_of_a_package(value)]
        assigned = assigned_attributes(code).union(texts if "setattr" in code.co_names else ()) if found else set()
        for holder in found:
            self._used[holder] = None
            if type(holder) is FunctionType:
                continue
            self._assigned.setdefault(holder, set()).update(assigned)
            for name in filter(vars(holder).__contains__, code.co_names):
                value = vars(holder)[name]
                if _is_of_a_package(value) and value not in found:
                    found.append(value)
                elif _is_data(value) and not _is_runtimes(holder):
                    self._named.append(_slot(holder, name))

    def variables(self, unset: object = UNBOUND) -> dict[str, Variable]:
        """`unset` is the value of a key of the environment that is only spelled. It may be any text, a secret too."""
        slots = dict(self._slots)
        for holder, names in self._assigned.items():
            for name in sorted(names.intersection(vars(holder))):
                if is_leaf(value := vars(holder)[name]) or not (_is_runtimes(holder) or is_handle(value)):
                    slot = _slot(holder, name)
                    slots[slot.name] = slot
        found = [slot.variable() for slot in slots.values()]
        were_set = environment.names()
        for key in sorted(self._keys.union(key for key in were_set if environment.get(key) is not None)):
            value, write = environment.get(key) if key in were_set else unset, functools.partial(environment.put, key)
            found.append(ProcessVariable(f"os.environ.{key}", key, value, True, {}, (), write=write))
        return {variable.name: variable for variable in found if not variable.bare.startswith("__")}


def users_code(frames: Sequence[FrameType], namespaces: Iterable[Namespace]) -> Iterator[UsersCode]:
    yield from ((frame.f_code, frame.f_globals) for frame in frames)
    yield from ((code, namespace) for namespace in namespaces for code in codes_of(namespace))


def _slot(holder: Any, key: str, *, is_settable: bool = True) -> _Slot:
    inside = "" if issubclass(type(holder), ModuleType) else f".{holder.__qualname__}"
    return _Slot(holder, key, f"{_module_name(holder)}{inside}.{key}", is_settable)


def _module_name(value: Any) -> str:
    """Of a module, or of the one that defines a class or a function."""
    return str(vars(value).get("__name__") if issubclass(type(value), ModuleType) else value.__module__)


def _is_of_a_package(value: Any) -> bool:
    """Whether it is a module, a class or a function, and not the user's."""
    if type(value) is FunctionType:
        return not is_users(value.__code__)
    is_holder = issubclass(type(value), (ModuleType, type)) and type(value).__hash__ is object.__hash__
    return is_holder and not is_users(value)


def _is_runtimes(value: Any) -> bool:
    return is_runtime(_module_name(value))


def _is_data(value: Any) -> bool:
    """Whether it can be changed in place. A method or a property is code."""
    is_code = callable(value) or hasattr(type(value), "__get__")
    return not (is_leaf(value) or is_code or is_handle(value) or form_of(value) is FIXED)


def _is_count(value: object) -> bool:
    return type(value) in (int, float)


def _with_bases(used: Iterable[Any]) -> Iterator[Any]:
    for it in used:
        yield from filter(_is_of_a_package, it.__mro__ if issubclass(type(it), type) else [it])


def _generators_and_counters(used: Sequence[Any]) -> Iterator[_Slot]:
    """In all modules of the packages that define these, and among the attributes of the classes."""
    packages = {_module_name(it).partition(".")[0] for it in used}
    for name in sorted(name for name in list(sys.modules) if name.partition(".")[0] in packages):
        module = sys.modules.get(name)
        if issubclass(type(module), ModuleType) and _is_of_a_package(module) and not _is_runtimes(module):
            yield from (_slot(module, key) for key in _state_of(module, len(vars(module))))
    for cls in (it for it in used if issubclass(type(it), type)):
        assigned = set[str]().union(*(assigned_attributes(function.__code__) for function in functions_of([cls])))
        for key, value in vars(cls).items():
            if _is_own_generator(value) or (_is_count(value) and key in assigned):
                yield _slot(cls, key)


@functools.cache
def _state_of(module: ModuleType, size: int) -> list[str]:
    """It is looked for again only once the module has grown."""
    namespace, signs = dict(vars(module)), dict[str, set[Any]]()
    for code in filter(assigns_globals, codes_of(vars(module))):
        for flow in map(flow_of, nested_codes(code)):
            for before, store in pairwise(flow.instructions):
                for name in (name for name, assigns in store.accesses if assigns and name not in flow.local_names):
                    signs.setdefault(name, set()).update([before.detail] if before.role is Role.UPDATE else ())
    # One that goes both up and down counts what is open in this process.
    counters = [name for name, found in signs.items() if len(found) == 1 and _is_count(namespace.get(name))]
    return [*counters, *(name for name, value in namespace.items() if _is_own_generator(value))]


def _is_own_generator(value: object) -> bool:
    return is_generator_class(type(value)) and not is_global_generator(value)


def _settings(used: Any) -> Iterator[_Slot]:
    """Those that a function assigns, or any method of a class."""
    for function in functions_of([used]):
        module, code = sys.modules.get(function.__module__), function.__code__
        if (
            module is None
            or vars(module) is not function.__globals__
            or not (function is used or assigns_globals(code))
        ):
            continue
        named = {name: vars(module)[name] for name in code.co_names if name in vars(module)}
        tables = {name: table for name, value in named.items() if (table := _table(value)) and _edits(code, name)}
        only_assigns = all(is_leaf(value) or name in tables for name, value in named.items())
        for name in flow_of(code).outer_assignments if assigns_globals(code) else ():
            if _is_setting(name, named.get(name, UNBOUND)):
                yield _slot(module, name, is_settable=only_assigns)
        for name, table in tables.items():
            keys = (key for key, item in list(table.items()) if type(key) is str and _is_setting(key, item))
            yield from (_Slot(table, key, f"{module.__name__}.{name}.{key}", only_assigns) for key in keys)


def _is_setting(name: str, value: object) -> bool:
    return is_leaf(value) and not _OF_A_WARNING.search(name)


def _table(value: Any) -> dict[Any, Any]:
    """The items of a small dict, or the attributes of a plain object. Empty for anything else."""
    table = value if type(value) is dict else getattr(value, "__dict__", {}) if type(form_of(value)) is Holder else {}
    return table if len(table) <= _MOST_SETTINGS else {}


def _edits(code: CodeType, name: str) -> bool:
    """Whether it assigns an item or an attribute of this global."""
    flow = flow_of(code)
    for at, instruction in enumerate(flow.instructions):
        operands = list(map(str, stacks_of(flow).operands(at))) if instruction.role in (Role.WRITE, Role.CALL) else []
        if instruction.role is Role.WRITE and name in operands[1:2]:
            return True
        if operands[:1] == [f"{name}.update"] or operands[:2] == ["setattr", name]:
            return True
    return False
