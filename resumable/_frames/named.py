"""The globals that a function of the user's names, in its own module and in the user's others."""

from __future__ import annotations

import dis
import sys
from collections.abc import Iterator, Sequence
from functools import lru_cache
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any, NamedTuple

from .._code.interpreter import nested_codes
from .._graph import is_users
from .variables import Namespace, Variable, assigning_flows

_LOADS = ("LOAD_GLOBAL", "LOAD_NAME")


class Global(NamedTuple):
    namespace: Namespace
    bare: str

    @property
    def name(self) -> str:
        """With its module's, which is the same in a worker."""
        return f"{self.namespace.get('__name__')}.{self.bare}".replace("__mp_main__.", "__main__.")

    @property
    def value(self) -> Any:
        return self.namespace.get(self.bare)

    def as_variable(self, frames: Sequence[FrameType]) -> Variable:
        """The main script's go without their module's name."""
        flows = assigning_flows(self.namespace, frames)
        return Variable(self.name.removeprefix("__main__."), self.bare, self.value, True, self.namespace, flows)


def globals_named_by(function: FunctionType) -> Iterator[Global]:
    return globals_named_in(function.__code__, function.__globals__)


def globals_named_in(code: CodeType, own: Namespace) -> Iterator[Global]:
    """Also through the user's other modules, as in `utils.rng`, and those that the code itself imports."""
    of_globals, of_attributes = _names_in(code)
    imported = filter(is_users, filter(None, map(sys.modules.get, _imports_in(code))))
    searches = [(own, of_globals), *((vars(module), of_attributes) for module in imported)]
    for namespace, names in searches:
        for name in filter(namespace.__contains__, names):
            if type(value := namespace[name]) is not ModuleType:
                yield Global(namespace, name)
            elif is_users(value) and not any(vars(value) is searched for searched, _ in searches):
                searches.append((vars(value), of_attributes))


def awaited_imports(code: CodeType) -> list[str]:
    """The modules that it imports and the process has not."""
    return [name for name in _imports_in(code) if name not in sys.modules]


@lru_cache(maxsize=4096)
def _imports_in(code: CodeType) -> list[str]:
    steps = (step for inner in nested_codes(code) for step in dis.get_instructions(inner))
    return [step.argval for step in steps if step.opname == "IMPORT_NAME"]


@lru_cache(maxsize=4096)
def _names_in(code: CodeType) -> tuple[list[str], list[str]]:
    """Those that it loads as globals, and all."""
    codes = nested_codes(code)
    loads = (step.argval for inner in codes for step in dis.get_instructions(inner) if step.opname in _LOADS)
    return list(dict.fromkeys(loads)), list(dict.fromkeys(name for inner in codes for name in inner.co_names))
