"""The globals of installed packages that a resume can set, or that the user's code plainly changes.

Those are a package's random generators and counters, and what the functions that the user calls assign or edit. A
resume sets the last only if the function runs no other code of the package, which might have done more than that.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import chain, pairwise
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

from .._code.caches import Writers, is_a_setters_name
from .._code.flow import flow_of
from .._code.functions import codes_of, functions_of
from .._code.interpreter import Role, assigned_attributes, assigns_globals, nested_codes
from .._code.writes import edited_by
from .._compat.bookkeeping import is_runtime
from .._generators import is_generator_class, is_global_generator
from .._graph import is_handle, is_leaf, is_users
from .._graph.forms import FIXED, form_of
from .variables import UNBOUND


class Attribute(NamedTuple):
    """Of a module or a class."""

    holder: Any
    key: str
    is_settable: bool = True

    @property
    def name(self) -> str:
        inside = "" if issubclass(type(self.holder), ModuleType) else f".{self.holder.__qualname__}"
        return f"{module_name(self.holder)}{inside}.{self.key}"

    @property
    def value(self) -> Any:
        return vars(self.holder).get(self.key, UNBOUND)


def is_of_a_package(value: Any) -> bool:
    """Whether it is a module, a class or a function, and not the user's."""
    if type(value) is FunctionType:
        return not is_users(value.__code__)
    is_holder = issubclass(type(value), (ModuleType, type)) and type(value).__hash__ is object.__hash__
    return is_holder and not is_users(value)


def is_runtimes(value: Any) -> bool:
    return is_runtime(module_name(value))


def is_a_setter(value: Any) -> bool:
    return type(value) is FunctionType and not is_runtimes(value) and is_a_setters_name(value.__name__)


def is_data(value: Any) -> bool:
    """Whether it can be changed in place. A method or a property is code."""
    is_code = callable(value) or hasattr(type(value), "__get__")
    return not (is_leaf(value) or is_code or is_handle(value) or form_of(value) is FIXED)


def state_behind(named: Iterable[Any], held: Iterable[Any]) -> list[Attribute]:
    """Of the modules, classes and functions that the user's code names, and of those that its objects are made of."""
    own = with_bases(named)
    used = list(dict.fromkeys([*own, *with_bases(held)]))
    found = [*(it for one in own for it in _tables(one)), *(it for one in used for it in _settings(one))]
    found.sort(key=lambda it: not it.is_settable)  # The last of a name holds.
    return [*(it for it in found if not _is_bookkeeping(it)), *_generators_and_counters(used)]


def _is_bookkeeping(attribute: Attribute) -> bool:
    codes = codes_of(vars(attribute.holder)) if issubclass(type(attribute.holder), ModuleType) else ()
    return Writers(attribute.key, codes).do_bookkeeping(attribute.value)


def module_name(value: Any) -> str:
    """Of a module, or of the one that defines a class or a function."""
    return str(vars(value).get("__name__") if issubclass(type(value), ModuleType) else value.__module__)


def package_of(value: Any) -> str:
    return module_name(value).partition(".")[0]


def modules_of(packages: Collection[str]) -> dict[str, list[ModuleType]]:
    """Those that are imported and are no runtime's, in the same order in any process."""
    found: dict[str, list[ModuleType]] = {name: [] for name in sorted(packages)}
    starts, imported = tuple(found), sys.modules.copy() if found else {}
    for name in sorted(name for name in imported if name.startswith(starts)):
        module, package = imported[name], name.partition(".")[0]
        if (
            package in found
            and issubclass(type(module), ModuleType)
            and is_of_a_package(module)
            and not is_runtimes(module)
        ):
            found[package].append(module)
    return found


def with_bases(values: Iterable[Any]) -> list[Any]:
    bases = (base for it in values for base in (it.__mro__ if issubclass(type(it), type) else [it]))
    return list(dict.fromkeys(it for it in bases if is_of_a_package(it) and not is_runtimes(it)))


def _generators_and_counters(used: Sequence[Any]) -> Iterator[Attribute]:
    """In all modules of the packages that define these, and among the attributes of the classes."""
    for module in chain.from_iterable(modules_of({package_of(it) for it in used}).values()):
        yield from (Attribute(module, key) for key in _state_of(module, len(vars(module))))
    for cls in (it for it in used if issubclass(type(it), type)):
        assigned = set[str]().union(*(assigned_attributes(function.__code__) for function in functions_of([cls])))
        for key, value in vars(cls).items():
            if _is_own_generator(value) or (_is_count(value) and key in assigned):
                yield Attribute(cls, key)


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


def _is_count(value: object) -> bool:
    return type(value) in (int, float)


def _is_own_generator(value: object) -> bool:
    return is_generator_class(type(value)) and not is_global_generator(value)


def _settings(used: Any) -> Iterator[Attribute]:
    """The globals that a function assigns, or any method of a class."""
    for function in functions_of([used]):
        if assigns_globals(function.__code__) and (module := _module_of(function)):
            names = flow_of(function.__code__).outer_assignments
            found = (Attribute(module, name, _runs_alone(function)) for name in names)
            yield from (it for it in found if is_leaf(it.value) or is_data(it.value))


def _tables(named: Any) -> Iterator[Attribute]:
    """The containers, tensors and objects that a function edits or hands out, or the instances that a class keeps."""
    if issubclass(type(named), type):
        keys = (key for key, value in vars(named).items() if "instance" in key and is_data(value))
        yield from (Attribute(named, key, is_settable=False) for key in keys)
        return
    for function in functions_of([named]):
        if (module := _module_of(function)) is None:
            continue
        for key in (key for key in function.__code__.co_names if key in vars(module) and is_data(vars(module)[key])):
            if _runs_alone(function) or key in edited_by(function.__code__):
                yield Attribute(module, key, _runs_alone(function))


def _module_of(function: FunctionType) -> ModuleType | None:
    """None for a decorator's wrapper, which has the name of another."""
    module = sys.modules.get(function.__module__)
    return module if module is not None and vars(module) is function.__globals__ else None


def _runs_alone(function: FunctionType) -> bool:
    """Whether it names no other code than Python's, torch's and NumPy's."""
    names = (name for code in nested_codes(function.__code__) for name in code.co_names)
    named = (function.__globals__.get(name, sys.modules.get(name)) for name in names)
    return all(is_runtimes(it) if is_of_a_package(it) else not callable(it) for it in named)
