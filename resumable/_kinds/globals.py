"""The globals that the entries' own code reads. No entry holds them, so a load names those that it finds changed."""

from __future__ import annotations

import functools
import re
import sys
from collections.abc import Collection, Iterable
from itertools import chain
from types import CodeType, FunctionType
from typing import Any

from torch.nn import Module
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from .._code.caches import Writers
from .._code.functions import codes_of, functions_of
from .._code.writes import uses
from .._compat.bookkeeping import is_trainer
from .._frames import Process, users_frames
from .._frames.named import Global, awaited_imports, globals_named_by
from .._frames.origins import PlainEntries, follows_the_state, loops_around
from .._frames.process import UsersCode
from .._graph import Claims, Described, Description, Ignored, describe, is_handle, is_leaf, is_users
from .._graph.description import VAST_MAP
from .._graph.forms import GENERATOR
from .._plan.plan import Plan
from .unheld import reads_a_loader
from .watching import VAST_DETAIL, IsHeld, changed_parts, comes_back

_LOADS = frozenset({"load_state_dict", "set_extra_state", "on_load_checkpoint", "_load_from_state_dict"})
_CURE = "keep it in an attribute of an object that is saved, or pass ignore if only a log depends on it"
# In place of a baseline: for a global of a package that is seen only once training has changed or imported it.
_UNSEEN = describe({"": None})[""]._replace(cls=object)
_UNKNOWN = ""  # In place of a digest.
Changed = dict[str, list[str]]  # By name: what it is, and its digest.


class _Scope(Claims):
    """Closes code, the optimizers, loaders and trainers of packages, and what the state holds."""

    def __init__(self, is_held: IsHeld) -> None:
        super().__init__()
        self._is_held = is_held

    def is_closed(self, value: Any) -> bool:
        cls = type(value)
        trains = issubclass(cls, (Optimizer, DataLoader)) or is_trainer(cls)
        return (trains and not is_users(cls)) or cls is FunctionType or reads_a_loader(value) or self._is_held(value)


class Globals:
    def __init__(self) -> None:
        self._functions: dict[FunctionType, set[str]] = {}  # With the modules that each has yet to import.
        self._named: dict[str, Global] = {}
        self._readers: dict[str, list[CodeType]] = {}  # By the name that the source spells.
        self._process = Process(())
        self._built: dict[str, dict[str, Description]] = {}  # By root.
        self._latest: dict[str, Described] = {}

    def __deepcopy__(self, memo: object) -> Globals:
        """A copy of a state reads the same globals."""
        return self

    def __reduce__(self) -> tuple[type[Globals], tuple[()]]:
        return Globals, ()

    def follow(self, objects: Collection[object], is_held: IsHeld) -> None:
        """Take the baseline of what the code of these objects reads."""
        code = [(function.__code__, function.__globals__) for function in self._read(functions_of(objects))]
        self._follow_packages(code, [*objects, *(named.value for named in self._named.values())], is_held)

    def _read(self, functions: Iterable[FunctionType]) -> list[FunctionType]:
        """Note the globals of these and of the functions that those lead to. Returns the ones that are new."""
        new, pending = list[FunctionType](), list(functions)
        for function in pending:
            if function in self._functions or not is_users(function.__code__):
                continue
            self._functions[function] = set(awaited_imports(function.__code__))
            new.append(function)
            for named in globals_named_by(function):
                self._named[named.name.removeprefix("__main__.")] = named
                self._readers.setdefault(named.bare, []).append(function.__code__)
                pending += functions_of([named.value, *filter(is_users, [type(named.value)])])
        return new

    def _follow_imports(self, is_held: IsHeld) -> None:
        """In a module that training has imported, what draws or is assigned may have changed before it is seen."""
        importers = [function for function, modules in self._functions.items() if any(map(sys.modules.get, modules))]
        if not importers:
            return
        known = set(self._named)
        self._functions = {function: it for function, it in self._functions.items() if function not in importers}
        self.follow(importers, is_held)
        for root in self._named.keys() & self._built.keys() - known:
            is_assigned = Writers(self._named[root].bare, self._codes_around(root)).change_it
            self._built[root] = {
                name: it for name, it in self._built[root].items() if not (is_assigned or it.is_generator)
            }

    def follow_loops(self, code: Iterable[UsersCode], objects: Iterable[object], is_held: IsHeld) -> None:
        """At the first step, by when a package may have filled a table for good, as with the first loss."""
        known = set(self._built)
        self._follow_packages(code, objects, is_held)
        for root in self._built.keys() - known:
            writers = Writers(root.rpartition(".")[2], self._codes_around(root))
            if writers.fill_what_is_missing and writers.keep_state:
                del self._built[root]

    def _follow_packages(self, code: Iterable[UsersCode], objects: Iterable[object], is_held: IsHeld) -> None:
        """Take the baseline of what this code and these objects may keep in packages."""
        known = self._built.keys() | self._process.variables(None, is_held).keys() if self._built else set()
        self._process.add(code, objects)
        self._latest = {name: it for name, it in self._latest.items() if not any(map(is_held, it.opened.values()))}
        self._built |= {root: now for root, now in self._describe(is_held).items() if root not in known}

    def _describe(self, is_held: IsHeld, ignored: Ignored | None = None) -> dict[str, dict[str, Description]]:
        roots = {name: it.value for name, it in self._process.variables(None, is_held).items() if it.is_bound}
        roots |= {name: named.value for name, named in self._named.items()}
        data = {name: value for name, value in roots.items() if not (is_handle(value) or (ignored and ignored(name)))}
        for name, value in data.items():
            if name not in self._latest or not self._latest[name].is_of(value):
                self._latest[name] = Described(name, value, _Scope(is_held))
        return {name: self._latest[name].found for name in data}

    def changed(self, is_held: IsHeld, entries: PlainEntries, ignored: Ignored, trained: Iterable[str]) -> Changed:
        """At a save. `trained` has the names of the entries' parts that training changes."""
        self._follow_imports(is_held)
        found, described, differing = Changed(), self._describe(is_held, ignored), dict[str, list[str]]()
        for root, now in described.items():
            if names := changed_parts(self._built.get(root, {root: _UNSEEN}), now):
                differing[root] = names
        plain = {id(value) for value in entries.values.values() if not is_leaf(value)}
        aliases = (it.bare for it in self._named.values() if id(it.value) in plain or _trains(it.value, is_held))
        paths = chain(trained, entries.values, differing, aliases) if differing else ()
        changing = {label for path in paths for label in re.split("[./]", path)}
        for root, names in differing.items():
            writers = functools.cache(functools.partial(Writers, codes=self._codes_around(root), changing=changing))
            built, latest = self._built.get(root, {root: _UNSEEN}), self._latest[root]
            names = [it for it in names if not ignored(it) and not comes_back(it, latest, built.get(it), writers)]
            if names and self._is_state(root, entries):
                found |= {name: _noted(described[root][name]) for name in names}
        return found

    def _codes_around(self, root: str) -> list[CodeType]:
        if root in self._named:
            return [function.__code__ for function in self._functions]
        module = sys.modules.get(root.rpartition(".")[0])
        return list(codes_of(vars(module))) if module else []

    def _is_state(self, root: str, entries: PlainEntries) -> bool:
        if (named := self._named.get(root)) is None:
            return True
        readers, frames = self._readers[named.bare], users_frames()
        if any(code.co_name in _LOADS for code in readers) or not any(uses(code, named.bare) for code in readers):
            return False
        return not follows_the_state(named.as_variable(frames), entries, loops_around(frames))

    def note(self, plan: Plan, saved: Changed, is_held: IsHeld, ignored: Ignored) -> None:
        """At a load."""
        now = {name: it for root in self._describe(is_held).values() for name, it in root.items()} if saved else {}
        for name, (text, digest) in saved.items():
            if not ignored(name) and (digest == _UNKNOWN or name not in now or now[name].digest != digest):
                root, _, inner = name.partition("/")
                draws = text == GENERATOR.description
                detail = VAST_DETAIL if text == VAST_MAP else f"was changed by training, and starts anew; {_CURE}"
                plan.note("unlisted", root, inner, detail, exact=not draws, warn=draws)


def _trains(value: Any, is_held: IsHeld) -> bool:
    return issubclass(type(value), Module) and (is_held(value) or any(it.requires_grad for it in value.parameters()))


def _noted(part: Description) -> list[str]:
    """A short secret could be guessed from its digest."""
    return [part.text, _UNKNOWN if part.may_be_text else part.digest]
