"""The globals that a function of the user's names, in its own module and in the user's others."""

from __future__ import annotations

import dis
import sys
from collections.abc import Iterator
from functools import lru_cache
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

from .._graph import is_users
from .interpreter import nested_codes
from .variables import Namespace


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


def globals_named_by(function: FunctionType) -> Iterator[Global]:
    """Also through the user's other modules, as in `utils.rng`, and those that the function itself imports."""
    of_globals, of_attributes = _names_in(function.__code__)
    imported = filter(is_users, filter(None, map(sys.modules.get, _imports_in(function.__code__))))
    searches = [(function.__globals__, of_globals), *((vars(module), of_attributes) for module in imported)]
    for namespace, names in searches:
        for name in filter(namespace.__contains__, names):
            if type(value := namespace[name]) is not ModuleType:
                yield Global(namespace, name)
            elif is_users(value) and not any(vars(value) is searched for searched, _ in searches):
                searches.append((vars(value), of_attributes))


@lru_cache(maxsize=4096)
def _imports_in(code: CodeType) -> list[str]:
    steps = (step for inner in nested_codes(code) for step in dis.get_instructions(inner))
    return [step.argval for step in steps if step.opname == "IMPORT_NAME"]


@lru_cache(maxsize=4096)
def _names_in(code: CodeType) -> tuple[list[str], list[str]]:
    """Those that it loads as globals, and all."""
    codes = nested_codes(code)
    loads = (step.argval for inner in codes for step in dis.get_instructions(inner) if step.opname == "LOAD_GLOBAL")
    return list(loads), [name for inner in codes for name in inner.co_names]
