"""The globals that the entries' own code reads. No entry holds them, so a load names those that it finds changed."""

from __future__ import annotations

import re
import sys
from collections.abc import Callable, Collection, Mapping
from itertools import pairwise
from types import CodeType, FunctionType
from typing import Any

from torch.optim import Optimizer
from torch.utils.data import DataLoader

from .._compat.bookkeeping import is_trainer
from .._frames import Process, users_frames, variables
from .._frames.caches import Writers
from .._frames.flow import flow_of
from .._frames.interpreter import Role, nested_codes
from .._frames.named import Global, globals_named_by
from .._frames.origins import follows_the_state, loops_around
from .._frames.variables import codes_of, functions_of
from .._graph import Claims, Described, Description, Ignored, describe, is_clock, is_handle, is_users
from .._graph.classes import is_standard
from .._graph.contents import is_mapped
from .._graph.description import is_content
from .._graph.forms import GENERATOR
from .._plan.plan import Plan

_ADDS = frozenset({"append", "add", "extend", "update"})
_LOADS = frozenset({"load_state_dict", "set_extra_state", "on_load_checkpoint", "_load_from_state_dict"})
_OF_A_PASS = ("training", "grad")  # What calling a frozen model may change in it.
_CURE = "keep it in an attribute of an object that is saved, or pass ignore if only a log depends on it"
# In place of a baseline: for a global of a package that is seen only once training has changed or imported it.
_UNSEEN = describe({"": None})[""]
Changed = dict[str, list[str]]  # By name: what it is, and its digest unless it is a text.


class _Scope(Claims):
    """Closes code, files, the optimizers, loaders and trainers of packages, and what the state holds."""

    def __init__(self, is_held: Callable[[object], bool]) -> None:
        super().__init__()
        self._is_held = is_held

    def is_closed(self, value: Any) -> bool:
        cls = type(value)
        trains = issubclass(cls, (Optimizer, DataLoader)) or is_trainer(cls)
        return (trains and not is_users(cls)) or cls is FunctionType or is_mapped(value) or self._is_held(value)


class Globals:
    """`is_held` says whether the state saves an object."""

    def __init__(self) -> None:
        self._functions: dict[FunctionType, None] = {}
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

    def changed(self, is_held: Callable[[object], bool], entries: Collection[str], ignored: Ignored) -> Changed:
        """At a save. `entries` are the plain ones, of which a variable may be a copy."""
        found = Changed()
        for root, now in self._describe(is_held, ignored).items():
            built = self._built.get(root, {root: _UNSEEN})
            names = [] if built is now else [name for name in _changed(built, now) if not ignored(name)]
            names = [name for name in names if not self._comes_back(name, now[name], is_new=name not in built)]
            if names and self._is_state(root, entries):
                found |= {name: [now[name].text, _unless_a_text(now[name])] for name in names}
        return found

    def _comes_back(self, name: str, now: Description, *, is_new: bool) -> bool:
        """As a clock does, a cache, or what an object of a package notes for itself."""
        root, _, inner = name.partition("/")
        keys, opened = [root.rpartition(".")[2], *filter(None, inner.split("."))], self._latest[root].opened
        if inner and keys[-1] in _OF_A_PASS:
            return True
        is_a_table = "dict of " in now.text.lower() or "set of " in now.text
        holders = (type(opened[name[: it.start()]]) for it in re.finditer("[./]", name) if name[: it.start()] in opened)
        if not all(is_standard(cls) or is_users(cls) for cls in holders):
            is_a_note = any(Writers(key, ()).do_bookkeeping(now.value) for key in keys[1:])
            if is_a_note or is_a_table or (is_new and not is_content(now)):
                return True
        codes = [function.__code__ for function in self._functions]
        if root not in self._named:
            module = sys.modules.get(root.rpartition(".")[0])
            codes = list(codes_of(vars(module))) if module else []
        is_filled = is_a_table or is_new or self._built.get(root, {}).get(name, now).text == "None"
        return is_clock(name, now.value) or (is_filled and any(Writers(key, codes).fill_a_cache for key in keys))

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


def _unless_a_text(description: Description) -> str:
    """A short secret could be guessed from its digest."""
    return "" if description.text in ("a str", "a bytes", "a tuple") else description.digest


def _uses(code: CodeType, name: str) -> bool:
    """Whether it reads this for more than to add to it, as it would to a log or a count of calls."""
    reads = 0
    for flow in map(flow_of, nested_codes(code)):
        for one, following in pairwise(flow.instructions):
            is_read = name in one.mentions and one.role is not Role.WRITE and (name, True) not in one.accesses
            reads += is_read and _ADDS.isdisjoint(following.mentions)
            reads -= one.role is Role.UPDATE and (name, True) in following.accesses
    return reads > 0
