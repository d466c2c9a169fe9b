"""Giving an inert record its class back, without importing anything or calling a constructor."""

import dataclasses
import enum
import sys
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from .._format.subclasses import make_tensor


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
