"""Classes: whose they are, and finding one by name without importing anything or calling a constructor."""

from __future__ import annotations

import builtins
import dataclasses
import enum
import functools
import sys
import sysconfig
import types
from collections.abc import Callable, Collection, Mapping, MappingView, Sequence
from pathlib import Path
from types import BuiltinFunctionType, CodeType, ModuleType
from typing import Any, NamedTuple

from torch import Tensor

from .._format.subclasses import make_tensor
from .._format.tree import type_name

_HEAP_TYPE, _IMMUTABLE_TYPE, _NOT_INSTANTIABLE = 1 << 9, 1 << 8, 1 << 7
_BUILT_IN = {cls for module in (builtins, types) for cls in vars(module).values() if isinstance(cls, type)}
_LIBRARY_FOLDERS = {"site-packages", "dist-packages"}


class Accessors(NamedTuple):
    get_state: Callable[[Any], object]
    set_state: Callable[[Any, Any], object]


REGISTERED: dict[type, Accessors] = {}  # By `resumable.register`.


def accessors_of(cls: type) -> Accessors | None:
    return next((REGISTERED[base] for base in cls.__mro__ if base in REGISTERED), None)


def is_in(module: object, packages: Collection[str]) -> bool:
    """Whether a dotted module name is one of these, or lies below one."""
    segments = module.split(".") if isinstance(module, str) else []
    return any(".".join(segments[:length]) in packages for length in range(1, len(segments) + 1))


def is_standard(cls: type) -> bool:
    """A class of an extension that names no module passes for one of `builtins`, as those of SWIG and PyO3 do."""
    if cls.__module__ == "builtins":
        return cls in _BUILT_IN or issubclass(cls, MappingView)
    # A class that `type()` makes from an abstract one says that it is of the module abc, so its bases are asked too.
    return all(is_in(base.__module__, sys.stdlib_module_names) for base in cls.__mro__) and not is_users(cls)


def is_users(code: ModuleType | type | CodeType) -> bool:
    """Whether it comes from the user's own files or notebook, rather than from Python or an installed package."""
    if isinstance(code, CodeType):
        return _is_users_file(code.co_filename)
    name = code.__module__ if isinstance(code, type) else vars(code).get("__name__")
    if name in ("__main__", "__mp_main__"):
        return True
    module = sys.modules.get(str(name)) if isinstance(code, type) else code
    file = getattr(module, "__dict__", {}).get("__file__")
    return isinstance(file, str) and _is_users_file(file)


def users_classes(value: object) -> Sequence[type]:
    """The user's own among the classes of an object. They may hold counters too."""
    cls: Any = type(value)
    return _users_classes(cls)


@functools.lru_cache(maxsize=4096)
def _users_classes(cls: Any) -> Sequence[type]:
    return [] if issubclass(cls, type) else [base for base in cls.__mro__ if is_users(base)]


@functools.cache
def _is_users_file(file: str) -> bool:
    path = Path(file)
    if file.startswith("<frozen") or not _LIBRARY_FOLDERS.isdisjoint(path.parts):
        return False
    if any(map(_holds_installed_packages, path.parents[1:])):
        return False
    return not path.is_relative_to(sysconfig.get_path("stdlib")) and not path.is_relative_to(Path(__file__).parents[1])


@functools.cache
def _holds_installed_packages(folder: Path) -> bool:
    """As one does that `pip install --target` has filled."""
    is_on_the_path = any(Path(entry).resolve() == folder.resolve() for entry in sys.path[1:] if entry)
    return is_on_the_path and any(folder.glob("*.dist-info/RECORD"))


def native_base(cls: type) -> type:
    """The nearest base that is written in C, and so decides what its objects hold beside their attributes."""
    return next(base for base in cls.__mro__ if _is_native(base))


def _is_native(cls: type) -> bool:
    allocates = vars(cls).get("__new__")
    if isinstance(allocates, BuiltinFunctionType) and allocates.__self__ is cls:
        return True
    return not cls.__flags__ & _HEAP_TYPE or bool(cls.__flags__ & (_IMMUTABLE_TYPE | _NOT_INSTANTIABLE))


def loaded_class(name: str) -> type | None:
    """The class of this dotted name, if this process has already imported it."""
    parts = name.split(".")
    for split in range(len(parts) - 1, 0, -1):
        found: Any = sys.modules.get(".".join(parts[:split]))
        for part in parts[split:]:
            found = getattr(found, "__dict__", {}).get(part)  # Not getattr, which a lazy module answers by importing.
        if isinstance(found, type):
            return found
    return None


def defined_class(name: str) -> type | None:
    """Like `loaded_class`, and also finds one that a function defines. Of several with that name, the latest."""
    if found := loaded_class(name):
        return found
    short, seen, classes = name.rpartition(".")[2], set[int](), list[type]([object])
    for cls in classes:
        subclasses: list[type] = type.__subclasses__(cls)
        classes += [subclass for subclass in subclasses if id(subclass) not in seen]
        seen.update(map(id, subclasses))
    return next((cls for cls in reversed(classes) if cls.__name__ == short and type_name(cls) == name), None)


def static_method(cls: type | None, name: str) -> types.FunctionType | None:
    found = vars(cls).get(name) if cls is not None and not name.startswith("__") else None
    return found.__func__ if type(found) is staticmethod and type(found.__func__) is types.FunctionType else None


def class_with(function: types.FunctionType) -> type | None:
    """The imported one that has it as a static method."""
    cls = loaded_class(f"{function.__module__}.{function.__qualname__.rpartition('.')[0]}")
    return cls if static_method(cls, function.__name__) is function else None


def holds_data(cls: type | None) -> bool:
    """Whether this is a dataclass, an enum, a named tuple or a tensor."""
    if cls is None:
        return False
    return (
        dataclasses.is_dataclass(cls)
        or issubclass(cls, (enum.Enum, Tensor))
        or (issubclass(cls, tuple) and hasattr(cls, "_fields"))
    )


def enum_member(cls: type[enum.Enum], fields: Mapping[str, Any]) -> enum.Enum | None:
    if (name := fields.get("name")) in cls.__members__:
        return cls.__members__[str(name)]
    try:
        return cls(fields.get("value"))  # A renamed member, or a combination of flags.
    except (ValueError, TypeError):
        return None


def instantiate(cls: type, fields: Mapping[str, Any], into: Any = None) -> Any:
    """An instance with these fields: `into`, or a new one."""
    if issubclass(cls, enum.Enum):
        return enum_member(cls, fields)
    if issubclass(cls, Tensor):
        return make_tensor(cls, fields)
    if issubclass(cls, tuple):
        return tuple.__new__(cls, [fields[name] for name in cls._fields])  # type: ignore[attr-defined]
    instance = object.__new__(cls) if into is None else into
    for name, value in fields.items():
        object.__setattr__(instance, name, value)
    return instance
