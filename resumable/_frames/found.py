"""What an expression may stand for, and the parts of that, as far as they can be had without running any code."""

from __future__ import annotations

import inspect
from collections import deque
from collections.abc import Hashable, Iterable
from contextlib import suppress
from itertools import islice
from types import FunctionType, MemberDescriptorType, MethodType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from .._compat.modules import is_module
from .._graph import is_leaf

UNKNOWN: Any = object()
COMPUTED = "<computed>"  # In place of an attribute's name that only running the code would give.
OF_A_LAYOUT = ("shape", "ndim", "dtype", "device")
_MOST = 8  # Of the things of one kind that an expression may stand for.
_MOST_LOOKED_AT = 64  # Of a container's items.
_SEQUENCES = (list, tuple, deque, set)
Slot = tuple[int, str]  # The id of an object, and the name of its attribute or key, if that is a text.


class HasEntries:
    """A base for what serves named values as attributes and as items."""

    @property
    def __entries__(self) -> dict[str, Any]:
        raise NotImplementedError


class Found(NamedTuple):
    """An object that is there now, an unknown part of one, or a new container, which belongs to none."""

    value: Any = UNKNOWN
    holders: tuple[Any, ...] = ()  # The objects that it is a part of, the nearest last.
    attributes: tuple[str, ...] = ()  # Those that lead to it.
    items: Maybe = ()  # Of a new container. For a dict, its values.
    row: tuple[Maybe, ...] = ()  # Of a new tuple, by position.
    receiver: Found | None = None  # Of a method.
    texts: tuple[str, ...] = ()  # The known pieces of a computed text, or of a computed attribute's name.
    at_exit: tuple[Any, ...] = ()  # The deeds of a new manager at the end of its `with`.
    sources: frozenset[Slot] = frozenset()  # Where the numbers and tensors were read that it is computed from.

    def is_a(self, *types: type) -> bool:
        return issubclass(type(self.value), types)  # `isinstance` would ask a proxy for its class.

    @property
    def objects(self) -> tuple[Any, ...]:
        """Those that an edit of it changes, the nearest last."""
        return self.holders if self.value is UNKNOWN else (*self.holders, self.value)

    @property
    def is_blank(self) -> bool:
        """Whether nothing is known of it but its sources."""
        return self.value is UNKNOWN and not any((self.holders, self.items, self.row, self.texts, self.at_exit))

    def slot(self, key: object) -> Slot:
        return id(self.objects[-1] if self.objects else UNKNOWN), key if type(key) is str else ""

    def read_from(self, whole: Found, key: object) -> Found:
        is_data = self.is_a(int, float, np.number, Tensor) or (self.value is UNKNOWN and type(key) is str)
        return self._replace(sources=whole.sources | {whole.slot(key)}) if is_data and whole.objects else self

    def part(self, value: Any = UNKNOWN, *attribute: str) -> Found:
        return Found(value, self.objects, self.attributes + attribute)

    def contents(self) -> Maybe:
        """Any of its items, or of a dict's values. What other objects give as items is made anew."""
        if self.is_a(nn.Sequential, nn.ModuleList, nn.ModuleDict):
            return either(self.part(layer) for layer in _layers_of(self.value))
        for kind in (kind for kind in (dict, *_SEQUENCES) if self.is_a(kind)):
            values = dict.values(self.value) if kind is dict else kind.__iter__(self.value)
            first = [self.part(value) for value in list(islice(values, _MOST_LOOKED_AT))]
            return _at_most(first)
        if self.is_a(nn.Module, Tensor, np.ndarray) or (self.value is UNKNOWN and self.holders):
            return (self.part(),)
        return either(self.items, *self.row)

    def entry(self, name: Any) -> Maybe:
        value = item_of(self.value.__entries__, name) if self.is_a(HasEntries) else UNKNOWN
        return () if value is UNKNOWN else (self.part(value, name),)

    def item(self, key: Any) -> Maybe:
        if type(key) is int and 0 <= key < len(self.row):
            return self.row[key]
        value = item_of(_layers_of(self.value) if self.is_a(nn.Sequential, nn.ModuleList) else self.value, key)
        return self.contents() if value is UNKNOWN else (self.part(value),)


Maybe = tuple[Found, ...]  # It is any of these. Nothing is known of it if there are none.


def _layers_of(module: nn.Module) -> list[nn.Module]:
    return [*nn.Module.children(module)] if is_module(module) else []


def either(*options: Iterable[Found]) -> Maybe:
    found = [it for option in options for it in option]
    if len(found) > _MOST:
        found = list({(id(it.value), id(it.items), *map(id, it.holders)): it for it in found}.values())
    return _at_most(found)


def _at_most(found: list[Found]) -> Maybe:
    """The first few, one of each further kind, and an unknown one for the rest."""
    if len(found) <= _MOST:
        return tuple(found)
    first, kinds = found[: _MOST - 1], {_kind(it.value): it for it in reversed(found)}
    known = {_kind(it.value) for it in first}
    return (*first, *(it for kind, it in kinds.items() if kind not in known), Found(holders=found[-1].holders))


def _kind(value: object) -> int:
    """Equal for those that run the same code when they are used."""
    function = value.__func__ if type(value) is MethodType else value
    return id(function.__code__ if type(function) is FunctionType else type(value))


def contents(maybe: Maybe) -> Maybe:
    return either(*(it.contents() for it in maybe))


def sources_of(*options: Maybe) -> frozenset[Slot]:
    return frozenset[Slot]().union(*(it.sources for option in options for it in option))


def computed_from(*options: Maybe, texts: tuple[str, ...] = ()) -> Maybe:
    sources = sources_of(*options)
    return (Found(texts=texts, sources=sources),) if texts or sources else ()


def container(items: Maybe) -> Maybe:
    return (Found(items=items),)


def identity(maybe: Maybe) -> Hashable:
    """Equal for those that stand for the same, while they live."""
    objects = ((it.value, it.receiver, it.items, it.row, *it.holders) for it in maybe)
    return tuple(
        (*map(id, own), it.attributes[-1:], it.texts, it.sources) for it, own in zip(maybe, objects, strict=True)
    )


def attribute_of(holder: Any, name: str) -> Any:
    """`UNKNOWN` if it is missing or computed."""
    if issubclass(type(holder), Tensor) and name in OF_A_LAYOUT:
        with suppress(RuntimeError):  # A lazy or a nested one has no shape.
            return getattr(holder, name)
    found = UNKNOWN if holder is UNKNOWN else inspect.getattr_static(holder, name, UNKNOWN)
    if found is UNKNOWN and issubclass(type(holder), nn.Module):
        with suppress(AttributeError):
            return nn.Module.__getattr__(holder, name)
    if type(found) is MemberDescriptorType:
        with suppress(AttributeError, TypeError):  # It is empty, or was asked of a class.
            return found.__get__(holder)
    is_computed = hasattr(type(found), "__get__") and not callable(found) and type(found) is not classmethod
    return UNKNOWN if is_computed else found


def item_of(holder: Any, key: Any) -> Any:
    if issubclass(type(holder), dict) and key is not UNKNOWN and is_leaf(key):
        with suppress(TypeError):  # A slice has no hash.
            return dict.get(holder, key, UNKNOWN)
    is_in_range = type(holder) in (list, tuple, torch.Size) and type(key) is int and -len(holder) <= key < len(holder)
    return holder[key] if is_in_range else UNKNOWN
