"""The variables that a script keeps outside its own modules: in installed packages, and in the environment.

A resume sets no variable of the environment that the code does not spell, since a checkpoint could start programs so.
"""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from types import CodeType, FrameType, FunctionType
from typing import Any

from torch import nn
from xxhash import xxh3_64_hexdigest

from .._code.functions import codes_of
from .._code.interpreter import assigned_attributes, nested_codes
from .._compat.bookkeeping import IDLE_ENVIRONMENT
from .._generators import is_generator_class
from .._graph import Claims, describe, is_clock, is_handle, is_leaf
from .._graph.contents import is_large
from .._secrets import hide, holds_secrets
from . import environment
from .interiors import Interiors
from .packages import Attribute, is_a_setter, is_data, is_of_a_package, is_runtimes, state_behind, with_bases
from .variables import UNBOUND, Namespace, Variable

ENVIRONMENT = "os.environ."  # Before the names of its variables.
_OF_THE_ENVIRONMENT = frozenset({"environ", "getenv"})
UsersCode = tuple[CodeType, Namespace]  # With its globals.


@dataclass(frozen=True)
class ProcessVariable(Variable):
    write: Callable[[Any], object] | None = None

    def takes(self, value: Any) -> bool:
        """A path that is gone was the last job's own, as its scratch folder is."""
        is_gone = type(value) is str and os.path.isabs(value) and not os.path.lexists(value)
        return self.write is not None and not is_gone

    def set(self, value: Any) -> None:
        if self.write is not None and self.takes(value):
            self.write(value)


class Process:
    """What this code and these objects may keep there. `looks_inside` adds all that the packages keep deeper."""

    def __init__(self, code: Iterable[UsersCode], objects: Iterable[object] = (), *, looks_inside: bool = True) -> None:
        self._code: list[UsersCode] = []
        self._kinds: dict[int, Any] = {}
        self._assigned: dict[Any, set[str]] = {}  # By module or class, the attributes that the code may give it.
        self._keys: set[str] = set()  # Those of the environment that the code spells.
        self._texts: set[str] = set()
        self._attributes: dict[str, Attribute] = {}
        self._late: set[FunctionType] = set()  # The setters of packages that training has imported.
        self._interiors = Interiors() if looks_inside else None
        self._modules = len(sys.modules)
        self.add(code, objects)

    def add(self, code: Iterable[UsersCode], objects: Iterable[object]) -> None:
        """Before training, since they get their baseline."""
        new = [(inner, namespace) for outer, namespace in code for inner in nested_codes(outer)]
        kinds = {id(k): k for it in objects for k in [it if type(it) is FunctionType else type(it)]}
        kinds = {key: kind for key, kind in kinds.items() if key not in self._kinds}
        if not new and not kinds:
            return
        self._code += new
        self._kinds |= kinds
        self._texts.update(text for inner, _ in new for text in _texts(inner))
        self._attributes |= self._find(new, kinds.values(), is_late=False)
        self._modules = len(sys.modules)

    def _find(self, codes: Iterable[UsersCode], kinds: Collection[Any], *, is_late: bool) -> dict[str, Attribute]:
        spelled = list[Attribute]()
        named = dict.fromkeys(it for code, namespace in codes for it in self._read(code, namespace, spelled))
        for function in (it for it in named if type(it) is FunctionType and not is_runtimes(it)):
            if self._read_keys(function.__code__, function.__globals__):
                environment.count_as_users(function.__code__)
        if self._interiors is not None:
            self._late.update(it for it in named if is_late and is_a_setter(it) and self._interiors.is_new(it))
            self._interiors.follow(with_bases([*named, *kinds]))
        return {it.name: it for it in (*state_behind(named, kinds), *spelled)}

    def watches(self, name: str) -> bool:
        """Whether this is a global deep in a package, which is a variable only while it differs from its baseline."""
        return self._interiors is not None and self._interiors.has(name)

    def _read(self, code: CodeType, namespace: Namespace, spelled: list[Attribute]) -> list[Any]:
        """The packages' modules, classes and functions that it names. Adds the data to `spelled`.

        It goes by names alone, which is quick enough for thousands of functions. What never changes costs nothing.
        """
        self._read_keys(code, namespace)
        found = list(filter(is_of_a_package, (namespace.get(name, sys.modules.get(name)) for name in code.co_names)))
        assigned = assigned_attributes(code).union(_texts(code) if "setattr" in code.co_names else ()) if found else ()
        for holder in (it for it in found if type(it) is not FunctionType):
            self._assigned.setdefault(holder, set()).update(assigned)
            for name in filter(vars(holder).__contains__, code.co_names):
                value = vars(holder)[name]
                if is_of_a_package(value) and value not in found:
                    found.append(value)
                elif is_data(value) and not is_runtimes(holder):
                    spelled.append(Attribute(holder, name))
        return found

    def _read_keys(self, code: CodeType, namespace: Namespace) -> bool:
        """Returns whether it uses the environment."""
        if _OF_THE_ENVIRONMENT.isdisjoint(code.co_names):
            return False
        environment.watch()
        texts = (*_texts(code), *map(namespace.get, code.co_names))
        self._keys.update(it for it in texts if type(it) is str and it.isidentifier())
        return True

    def _follow_imports(self) -> None:
        """A module that training has imported has no baseline, so its tables would all seem to have changed."""
        if len(sys.modules) != self._modules:
            self._modules = len(sys.modules)
            found = self._find(self._code, self._kinds.values(), is_late=True).items()
            late = {name: it for name, it in found if is_leaf(it.value) or is_generator_class(type(it.value))}
            self._attributes = late | self._attributes

    def variables(
        self, unset: object = UNBOUND, is_held: Callable[[object], bool] = lambda it: False
    ) -> dict[str, Variable]:
        """`unset` is the value of a key of the environment that is only spelled. It may be any text, a secret too.

        `is_held` says whether an object is looked after already, so that a package which refers to it is not named.
        """
        self._follow_imports()
        assigned = (Attribute(it, key) for it, keys in self._assigned.items() for key in sorted(keys & vars(it).keys()))
        plain = (it for it in assigned if is_leaf(it.value) or not (is_runtimes(it.holder) or is_handle(it.value)))
        found = list(map(_variable, (self._attributes | {it.name: it for it in plain}).values()))
        inside = self._interiors.changed(self._texts, is_held) if self._interiors else {}
        found[:0] = (ProcessVariable(it.name, it.key, digest, True, {}, ()) for it, digest in inside.items())
        for setter in self._late:  # What it has changed before the package was first seen cannot be told.
            found.append(
                ProcessVariable(f"{setter.__module__}.{setter.__name__}", setter.__name__, "imported", True, {}, ())
            )
        were_set = environment.names()
        for key in sorted(self._keys.union(key for key in were_set if environment.get(key) is not None)):
            value, write = environment.get(key) if key in were_set else unset, functools.partial(environment.put, key)
            if not key.startswith(IDLE_ENVIRONMENT):
                found.append(ProcessVariable(ENVIRONMENT + key, key, value, True, {}, (), write=write))
        return {it.name: it for it in found if not it.bare.startswith("__") and not _may_be_secret(it)}


def users_code(frames: Sequence[FrameType], namespaces: Iterable[Namespace]) -> Iterator[UsersCode]:
    yield from ((frame.f_code, frame.f_globals) for frame in frames)
    yield from ((code, namespace) for namespace in namespaces for code in codes_of(namespace))


def _texts(code: CodeType) -> list[str]:
    constants = (it for constant in code.co_consts for it in (constant if type(constant) is tuple else [constant]))
    return [it for it in constants if type(it) is str]


def _may_be_secret(variable: Variable) -> bool:
    """Such a text is left out at the least doubt. The code that has set it will do so again."""
    return type(variable.value) in (str, bytes) and hide(variable.value, [variable.bare]) != variable.value


def _variable(attribute: Attribute) -> Variable:
    """Of one that is not settable, a checkpoint needs only what tells whether it differs."""
    holder, key, is_settable = attribute
    value = attribute.value if is_settable or not is_data(attribute.value) else _digest(attribute.value)
    write = functools.partial(setattr, holder, key) if is_settable else None
    return ProcessVariable(attribute.name, key, value, True, {}, (), write=write)


class _Light(Claims):
    """Closes code, and what would be slow to read at every save."""

    def is_closed(self, value: object) -> bool:
        return is_large(value) or issubclass(type(value), (nn.Module, FunctionType, type))


def _digest(value: object) -> tuple[str, str]:
    found = describe({"value": value}, claims=_Light()).items()
    parts = sorted((name, it.digest) for name, it in found if not is_clock(name, it.value) and not holds_secrets(name))
    return "digest", xxh3_64_hexdigest(ascii(parts).encode())
