"""The calls and writes that a reading finds, and what is known of the libraries' functions, which are not read."""

from __future__ import annotations

import copy
import re
from collections import OrderedDict
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import torch
from torch import nn

from .._code.interpreter import get_locals
from .._code.writes import works_in_place
from .._graph.classes import is_users, users_classes
from .found import UNKNOWN, Found, HasEntries, Maybe, Slot, container, contents, either
from .variables import users_frames

EXIT = "__exit__"
# The methods that give their object itself, a view of it, or a new container of its parts.
_ITSELF = {"to", "train", "eval", "cpu", "cuda", "float", "half"}
_VIEWS = {"detach", "view", "view_as", "flatten", "t"}
_PARTS = {
    *("parameters", "buffers", "modules", "children", "state_dict"),
    *("named_parameters", "named_buffers", "named_modules", "named_children"),
}
_FUNCTIONS = (FunctionType, MethodType, staticmethod, classmethod)
_COPYING = (list, tuple, iter, reversed, sorted, dict, OrderedDict)
_ONLY_LOOKING = (print, isinstance, hasattr, getattr, type, len, id, str, repr, torch.save, copy.deepcopy)


class Arguments(NamedTuple):
    positional: Sequence[Maybe] = ()
    named: Mapping[str, Maybe] = {}

    def at(self, position: int) -> Maybe:
        return self.positional[position] if position < len(self.positional) else ()

    def after(self, *first: Maybe) -> Arguments:
        return Arguments((*first, *self.positional), self.named)

    def all(self) -> list[Maybe]:
        return [*self.positional, *self.named.values()]


class Deed(NamedTuple):
    """A call, or else a write: an assignment to an attribute or an item, a `del`, or an operator such as `*=`."""

    is_call: bool
    subject: Found  # What is written to or called. For a method, its object.
    name: str = ""  # Of the attribute, the key, the method or the function.
    passed: Maybe = ()  # The arguments that go where the reading does not follow.
    is_followed: bool = False  # Whether the callee's own deeds are found too.
    is_a_guess: bool = False  # It is in one of the methods that a computed name may stand for.
    sources: frozenset[Slot] = frozenset()  # Of what is written or passed.
    has_arguments: bool = False
    keywords: Collection[str] = ()

    @classmethod
    def edit(cls, subject: Found) -> Deed:
        """One that builds on what is there."""
        return cls(False, subject, sources=frozenset({subject.slot("")}))

    @property
    def runs_unknown_code(self) -> bool:
        """Only running the code would tell what it calls, as in `globals()[name]()` or `exec(text)`."""
        is_nameless = self.is_call and not self.name and not self.subject.objects
        return is_nameless or (self.is_call and any(self.subject.value is it for it in (exec, eval)))

    def handed_over(self) -> list[object]:
        """The objects that it leaves to code which is not read, by calling them or by passing them on."""
        if not self.is_call or any(self.subject.value is it for it in _ONLY_LOOKING):
            return []
        is_housekeeping = self.subject.is_a(nn.Module) and hasattr(nn.Module, self.name)
        called = [] if self.is_followed or is_housekeeping else [self.subject.value]
        if self.name in ("", "forward"):  # It may be an unknown layer of a module.
            called = [*self.subject.objects[-1:]]
        return [value for value in (*called, *(it.value for it in self.passed)) if value is not UNKNOWN]


DeedTest = Callable[[Deed], bool]


def edited_arguments(callee: Found, name: str, arguments: Arguments) -> Maybe:
    """Those that a library's function writes to."""
    first = arguments.at(0)
    if name == "vector_to_parameters":
        return contents(arguments.at(1))
    if name.startswith("_foreach_") and works_in_place(name):
        return contents(first)
    if name == "shuffle":
        return first
    edits_first = callee.value is setattr or (works_in_place(name) and not name.startswith("clip_grad"))
    return first if edits_first and callee.receiver is None else arguments.named.get("out", ())


def method_result(receiver: Found, name: str, arguments: Arguments) -> Maybe:
    if name in _VIEWS:
        return (receiver.part(),)
    if works_in_place(name) or (name in _ITSELF and receiver.is_a(nn.Module)):
        return (receiver,)
    if name in _PARTS:
        return container((receiver.part(),))
    if name in ("get", "setdefault"):
        return either(*(receiver.item(key.value) for key in arguments.at(0) or [Found()]))
    if name == "items":
        return container((Found(row=((), receiver.contents())),))
    return container(receiver.contents()) if name == "values" else ()


def iterated(function: object, name: str, arguments: Arguments) -> Sequence[Maybe]:
    """The arguments whose items it gives."""
    if function is zip or name == "chain":
        return arguments.positional
    if function is filter:
        return arguments.positional[1:]
    takes_one = function is enumerate or name == "tqdm" or any(function is it for it in _COPYING)
    return arguments.positional[:1] if takes_one else ()


def owner_of_a_state(cls: type) -> object:
    """The object of this class in a running function's variables, if it holds a state, which it may have loaded."""
    objects = (it for frame in users_frames() for it in list(get_locals(frame).values()) if type(it) is cls)
    parts = ((it, part) for it in objects if cls.__dictoffset__ for part in list(vars(it).values()))
    return next((it for it, part in parts if Found(part).is_a(HasEntries)), UNKNOWN)


def constant_of(maybe: Maybe) -> object:
    return maybe[0].value if len(maybe) == 1 else UNKNOWN


def pieces_of(maybe: Maybe) -> tuple[str, ...]:
    """The words that are known to be in a text."""
    if type(text := constant_of(maybe)) is str:
        return tuple(re.findall(r"(?<![%\w])\w+", text))
    return maybe[0].texts if len(maybe) == 1 else ()


def computed_names(attribute: Found, holder: Found) -> list[str]:
    """Of the functions in a module or an object of the user's, those that a computed name may be."""
    is_own = is_users(holder.value) if holder.is_a(ModuleType) else users_classes(holder.value)
    tables = [*map(vars, users_classes(holder.value)), getattr(holder.value, "__dict__", {})] if is_own else []
    functions = (name for table in tables for name, it in table.items() if type(it) in _FUNCTIONS)
    return [name for name in functions if not name.startswith("__") and all(it in name for it in attribute.texts)]


def name_of(function: Any) -> str:
    return function.__name__ if type(function) in (FunctionType, BuiltinFunctionType, type) else ""


def unnamed(code: CodeType, arguments: Arguments) -> list[Maybe]:
    """The arguments that go to `*args` or `**kwargs`."""
    names = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    return [*arguments.positional[code.co_argcount :], *(it for key, it in arguments.named.items() if key not in names)]


def closure_of(function: FunctionType) -> dict[str, Any]:
    found = dict.fromkeys(function.__code__.co_freevars, UNKNOWN)
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # It is still empty.
            found[name] = cell.cell_contents
    return found
