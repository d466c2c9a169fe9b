"""The globals that the entries' own code reads. No entry holds them, so a load names those that it finds changed."""

from __future__ import annotations

import functools
import re
import sys
from collections.abc import Callable, Collection, Iterable, Mapping
from itertools import chain, pairwise
from types import CodeType, FunctionType, NoneType
from typing import Any

from torch.nn import Module
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from .._compat.bookkeeping import is_trainer
from .._frames import Process, users_frames, variables
from .._frames.caches import BUILDING, Writers
from .._frames.flow import flow_of
from .._frames.interpreter import Role, assigned_attributes, nested_codes
from .._frames.named import Global, globals_named_by
from .._frames.origins import follows_the_state, loops_around
from .._frames.variables import codes_of, functions_of
from .._generators import is_generator
from .._graph import Claims, Described, Description, Ignored, describe, is_clock, is_handle, is_leaf, is_users
from .._graph.classes import is_standard, users_classes
from .._graph.contents import is_a_vast_map
from .._graph.forms import GENERATOR
from .._plan.plan import Plan

_ADDS = frozenset({"append", "add", "extend", "update"})
_LOADS = frozenset({"load_state_dict", "set_extra_state", "on_load_checkpoint", "_load_from_state_dict"})
_OF_A_PASS = ("training", "grad")  # What calling a frozen model may change in it.
_CURE = "keep it in an attribute of an object that is saved, or pass ignore if only a log depends on it"
# In place of a baseline: for a global of a package that is seen only once training has changed or imported it.
_UNSEEN = describe({"": None})[""]
_UNKNOWN = ""  # In place of a digest.
Changed = dict[str, list[str]]  # By name: what it is, and its digest.


class _Scope(Claims):
    """Closes code, vast files, the optimizers, loaders and trainers of packages, and what the state holds."""

    def __init__(self, is_held: Callable[[object], bool]) -> None:
        super().__init__()
        self._is_held = is_held

    def is_closed(self, value: Any) -> bool:
        cls = type(value)
        trains = issubclass(cls, (Optimizer, DataLoader)) or is_trainer(cls)
        return (trains and not is_users(cls)) or cls is FunctionType or is_a_vast_map(value) or self._is_held(value)


class Globals:
    """`is_held` says whether the state saves an object."""

    def __init__(self) -> None:
        self._functions: dict[FunctionType, None] = {}
        self._named: dict[str, Global] = {}
        self._readers: dict[str, list[CodeType]] = {}  # By the name that the source spells.
        self._process = Process(())
        self._built: dict[str, dict[str, Description]] = {}  # By root.
        self._latest: dict[str, Described] = {}
        self.judged: set[int] = set()  # The ids of the objects in the globals that the last save found changed.

    def __deepcopy__(self, memo: object) -> Globals:
        """A copy of a state reads the same globals."""
        return self

    def __reduce__(self) -> tuple[type[Globals], tuple[()]]:
        return Globals, ()

    def follow(self, objects: Collection[object], is_held: Callable[[object], bool]) -> None:
        """Take the baseline of what the code of these objects reads."""
        new, pending = list[FunctionType](), list(functions_of(objects))
        for function in pending:
            if function in self._functions or not is_users(function.__code__):
                continue
            self._functions[function] = None
            new.append(function)
            for named in globals_named_by(function):
                self._named[named.name.removeprefix("__main__.")] = named
                self._readers.setdefault(named.bare, []).append(function.__code__)
                pending += functions_of([named.value, *filter(is_users, [type(named.value)])])
        known = self._describe(is_held) if self._built else {}
        code = ((function.__code__, function.__globals__) for function in new)
        self._process.add(code, [*objects, *(named.value for named in self._named.values())])
        self._latest = {name: it for name, it in self._latest.items() if not any(map(is_held, it.opened.values()))}
        self._built |= {root: now for root, now in self._describe(is_held).items() if root not in known}

    def _describe(
        self, is_held: Callable[[object], bool], ignored: Ignored | None = None
    ) -> dict[str, dict[str, Description]]:
        roots = {name: it.value for name, it in self._process.variables(None, is_held).items() if it.is_bound}
        roots |= {name: named.value for name, named in self._named.items()}
        data = {name: value for name, value in roots.items() if not (is_handle(value) or (ignored and ignored(name)))}
        for name, value in data.items():
            if name not in self._latest or not self._latest[name].is_of(value):
                self._latest[name] = Described(name, value, _Scope(is_held))
        return {name: self._latest[name].found for name in data}

    def changed(
        self, is_held: Callable[[object], bool], entries: Mapping[str, Any], ignored: Ignored, trained: Iterable[str]
    ) -> Changed:
        """At a save. `entries` are the plain ones, of which a variable may be a copy.

        `trained` has the names of the entries' parts that training changes.
        """
        found, described, differing = Changed(), self._describe(is_held, ignored), dict[str, list[str]]()
        for root, now in described.items():
            if (built := self._built.get(root, {root: _UNSEEN})) is not now and (names := _changed(built, now)):
                differing[root] = names
        self.judged = {id(value) for root in differing for value in self._latest[root].opened.values()}
        plain = {id(value) for value in entries.values() if not is_leaf(value)}
        aliases = (it.bare for it in self._named.values() if id(it.value) in plain or _trains(it.value, is_held))
        paths = chain(trained, entries, differing, aliases) if differing else ()
        changing = {label for path in paths for label in re.split("[./]", path)}
        for root, names in differing.items():
            writers = functools.cache(functools.partial(Writers, codes=self._codes_around(root), changing=changing))
            names = [name for name in names if not ignored(name) and not self._comes_back(name, writers)]
            if names and self._is_state(root, entries):
                found |= {name: _noted(described[root][name]) for name in names}
        return found

    def _codes_around(self, root: str) -> list[CodeType]:
        if root in self._named:
            return [function.__code__ for function in self._functions]
        module = sys.modules.get(root.rpartition(".")[0])
        return list(codes_of(vars(module))) if module else []

    def _comes_back(self, name: str, writers_of: Callable[[str], Writers]) -> bool:
        """As a clock does, a cache, or what an object of a package notes for itself."""
        root, _, inner = name.partition("/")
        keys, opened = [root.rpartition(".")[2], *filter(None, inner.split("."))], self._latest[root].opened
        now, built = self._latest[root].found[name], self._built.get(root, {root: _UNSEEN}).get(name)
        if inner and keys[-1] in _OF_A_PASS:
            return True
        holders = (type(opened[name[: it.start()]]) for it in re.finditer("[./]", name) if name[: it.start()] in opened)
        if not all(is_standard(cls) or is_users(cls) for cls in holders):
            is_a_note = any(Writers(key, ()).do_bookkeeping(now.value) for key in keys[1:])
            if is_a_note or now.is_table or (built is None and not now.is_content):
                return True
        is_filled = now.is_table or built is None or (root in self._built and built.cls is NoneType)
        is_a_cache = is_filled and any(writers_of(key).fill_a_cache for key in keys)
        items = (value for part, value in opened.items() if f"{part}.".startswith((f"{name}.", f"{name}/")))
        return is_clock(name, now.value) or (is_a_cache and not any(map(_moves_on, items)))

    def _is_state(self, root: str, entries: Collection[str]) -> bool:
        if (named := self._named.get(root)) is None:
            return True
        readers, frames = self._readers[named.bare], users_frames()
        if any(code.co_name in _LOADS for code in readers) or not any(_uses(code, named.bare) for code in readers):
            return False
        found = (v for v in variables(frames[-1:], [named.namespace]).values() if v.owner is named.namespace)
        return not any(v.bare == named.bare and follows_the_state(v, entries, loops_around(frames)) for v in found)

    def note(self, plan: Plan, saved: Changed, is_held: Callable[[object], bool], ignored: Ignored) -> None:
        """At a load."""
        now = {name: it for root in self._describe(is_held).values() for name, it in root.items()} if saved else {}
        for name, (text, digest) in saved.items():
            if not ignored(name) and (name not in now or now[name].digest != digest):
                root, _, inner = name.partition("/")
                draws = text == GENERATOR.description
                detail = f"was changed by training, and starts anew; {_CURE}"
                plan.note("unlisted", root, inner, detail, exact=not draws, warn=draws)


def _changed(built: Mapping[str, Description], now: Mapping[str, Description]) -> list[str]:
    """A container that has grown stands for its new items."""
    changed = [name for name, it in now.items() if name in built and built[name].digest != it.digest]
    inside = tuple(f"{name}{end}" for name in changed for end in "/.")
    return [*changed, *(name for name in now if name not in built and not name.startswith(inside))]


def _trains(value: Any, is_held: Callable[[object], bool]) -> bool:
    return issubclass(type(value), Module) and (is_held(value) or any(it.requires_grad for it in value.parameters()))


def _moves_on(value: object) -> bool:
    """As it is used, like a generator or a meter."""
    methods = (it for it in functions_of(users_classes(value)) if it.__name__ not in BUILDING)
    return is_generator(value) or any(assigned_attributes(it.__code__) for it in methods)


def _noted(part: Description) -> list[str]:
    """A short secret could be guessed from its digest."""
    return [part.text, _UNKNOWN if part.may_be_text else part.digest]


def _uses(code: CodeType, name: str) -> bool:
    """Whether it reads this for more than to add to it, as it would to a log or a count of calls."""
    reads = 0
    for flow in map(flow_of, nested_codes(code)):
        for one, following in pairwise(flow.instructions):
            is_read = name in one.mentions and one.role is not Role.WRITE and (name, True) not in one.accesses
            reads += is_read and _ADDS.isdisjoint(following.mentions)
            reads -= one.role is Role.UPDATE and (name, True) in following.accesses
    return reads > 0
