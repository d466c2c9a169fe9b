"""Turning saved data back into live values, guided by the values that are there now."""

from __future__ import annotations

import dataclasses
import enum
from collections import deque
from collections.abc import Callable, Collection
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from .._format.codec import UnknownFactory, as_record
from .._format.lazy import LazyTensor, Transfer, fill, realize
from .._format.tensors import is_sharded
from .._format.tree import Record, children, is_flat, map_children
from .._plan.plan import Plan
from .._plan.problems import describe_shapes
from .records import enum_member, holds_data, instantiate, loaded_class

Path = tuple[Any, ...]
Thunk = Callable[[], Any]

_REFILLABLE = (dict, list, deque, set, bytearray)


def place_of(value: Any) -> object:
    """Equal for two objects whose content is the same memory."""
    if isinstance(value, Tensor) and value.layout == torch.strided and not is_lazy(value) and not is_sharded(value):
        return (value.device, value.data_ptr()) if value.data_ptr() else id(value)
    return id(value)


class Rebuild:
    """Decides, changing nothing, how each part of a value comes back. Calling it then makes the value.

    With `claims`, live containers, tensors and arrays are refilled in place. `claims` holds the saved value that
    each piece of live memory is to get, so that two saved values never land in one. `kept` are the paths of live
    dict keys that stay even if the checkpoint lacks them.
    """

    def __init__(
        self,
        plan: Plan,
        entry: str,
        saved: Any,
        live: Any,
        claims: dict[object, Any] | None = None,
        kept: Collection[Path] = (),
    ) -> None:
        self._plan, self._entry, self._claims, self._kept = plan, entry, claims, kept
        self._transfers: list[Transfer] = []
        self._made: dict[LazyTensor, Tensor] = {}
        self._root = self._build(saved, live, ())

    def __call__(self) -> Any:
        value = self._root()
        fill(self._transfers)
        return value

    def _note(self, kind: str, path: Path, detail: str, **effect: bool) -> None:
        self._plan.note(kind, self._entry, "/".join(map(str, path)), detail, **effect)

    def _claim(self, live: Any, saved: Any) -> bool:
        return self._claims is not None and self._claims.setdefault(place_of(live), saved) is saved

    def _build(self, saved: Any, live: Any, path: Path) -> Thunk:
        if isinstance(saved, (LazyTensor, Tensor)):
            return self._tensor(saved, live, path)
        if isinstance(saved, np.ndarray):
            return self._array(saved, live, path)
        if isinstance(saved, Record):
            return self._record(saved, live, path)
        if isinstance(saved, (set, bytearray)):
            return self._refill(saved.copy, saved, live)
        if type(saved) is list and is_flat(saved):
            return self._refill(saved.copy, saved, live)
        items = children(saved)
        if items is None:
            return lambda: saved
        current = dict(children(live) or ())
        factory = getattr(live, "default_factory", None)
        parts = {key: self._build(item, current.get(key), (*path, key)) for key, item in items}
        extra = {key: item for key, item in current.items() if key not in parts and (*path, key) in self._kept}
        for key in extra:
            self._note("added", (*path, key), "is new here and keeps its value", exact=True)
        lost = isinstance(getattr(saved, "default_factory", None), UnknownFactory)
        if lost and factory is None:
            self._note("type", path, "is a defaultdict whose factory was code; it has none now", warn=True)

        def make() -> Any:
            value = map_children(saved, lambda key, _: parts[key]())
            if extra:
                (value if isinstance(value, dict) else vars(value)).update(extra)
            if lost:
                value.default_factory = factory
            return value

        return self._refill(make, saved, live)

    def _refill(self, make: Thunk, saved: Any, live: Any) -> Thunk:
        family: Any = next((cls for cls in _REFILLABLE if isinstance(saved, cls)), type(saved))
        if not isinstance(live, family) or isinstance(live, tuple) or not self._claim(live, saved):
            return make
        if isinstance(live, deque) and len(saved) > (live.maxlen or len(saved)):
            self._note("truncated", (), f"{len(saved)} items saved, room for {live.maxlen} here", warn=True)

        def refill() -> Any:
            value = make()
            target: Any
            target, content = (live, value) if family in _REFILLABLE else (vars(live), vars(value))
            target.clear()
            if isinstance(target, dict):
                for key, item in content.items():  # Not update(), which a Counter takes for addition.
                    target[key] = item
            elif isinstance(target, set):
                target.update(content)
            else:
                target.extend(content)
            return live

        return refill

    def _tensor(self, saved: LazyTensor | Tensor, live: Any, path: Path) -> Thunk:
        like = live if isinstance(live, Tensor) and not is_lazy(live) else None
        device = "cpu" if like is None else like.device
        if isinstance(saved, Tensor):  # Sparse or quantized.
            return lambda: saved.to(device, copy=True)
        if isinstance(live, np.ndarray) and self._claims is not None and saved.dtype != torch.bfloat16:
            return self._array(saved.read().numpy(), live, path)
        fits = like is not None and like.shape == saved.shape and like.layout == torch.strided
        if like is not None and self._claims is not None:
            alike = like.dtype.is_floating_point == saved.dtype.is_floating_point
            writable = (
                like.is_leaf and not like.is_quantized and (fits and (like.is_contiguous() or 0 not in like.stride()))
            )
            if fits and alike and writable and self._claim(like, saved):
                self._plan.note_cast(self._entry, "/".join(map(str, path)), saved.dtype, like.dtype)
                return lambda: self._filled(saved, like)
            why = describe_shapes(saved.shape, like.shape) if like.shape != saved.shape else "it cannot take the values"
            self._note("rebound", path, f"{why}, so it is a new tensor", exact=True)

        def make() -> Tensor:
            if saved not in self._made:
                sharded = like is not None and fits and is_sharded(like)
                new = torch.empty_like(live.detach(), dtype=saved.dtype) if sharded else saved.empty(device)
                self._made[saved] = self._filled(saved, new)
            return self._made[saved]

        return make

    def _filled(self, saved: LazyTensor, target: Tensor) -> Tensor:
        self._transfers.append((saved, target))
        return target

    def _array(self, saved: np.ndarray[Any, Any], live: Any, path: Path) -> Thunk:
        if not isinstance(live, np.ndarray) or self._claims is None:
            return saved.copy
        alike = live.dtype == saved.dtype or (live.dtype.kind == saved.dtype.kind and live.dtype.kind in "iufc")
        if live.shape != saved.shape or not alike or not live.flags.writeable or not self._claim(live, saved):
            why = describe_shapes(saved.shape, live.shape) if live.shape != saved.shape else "it cannot take the values"
            self._note("rebound", path, f"{why}, so it is a new array", exact=True)
            return saved.copy
        if live.dtype != saved.dtype:
            safe = bool(np.can_cast(saved.dtype, live.dtype))
            self._note("cast", path, f"{saved.dtype} saved, {live.dtype} here", exact=safe, warn=not safe)

        def overwrite() -> Any:
            live[...] = saved
            return live

        return overwrite

    def _record(self, saved: Record, live: Any, path: Path) -> Thunk:
        current = as_record(live) if not isinstance(live, Record) else None
        cls = type(live) if current is not None else loaded_class(saved.type_name)
        parts = {key: self._build(item, (current or {}).get(key), (*path, key)) for key, item in saved.items()}
        if cls is not None and holds_data(cls) and (current is not None or not saved.inert):
            if issubclass(cls, enum.Enum):
                if (member := enum_member(cls, realize(saved))) is not None:
                    return lambda: member
                self._plan.refuse(self._entry, f"{cls.__name__} has no member {saved.get('name')}")
                return lambda: live
            declared = [f.name for f in dataclasses.fields(cls)] if dataclasses.is_dataclass(cls) else cls._fields  # type: ignore[attr-defined]
            if current is not None or set(declared) <= parts.keys():
                return self._instance(cls, declared, parts, live if current is not None else None, path)
        if not saved.inert:
            self._note("type", path, f"was a {saved.type_name}, and comes back as a dict of its fields", warn=True)
        return lambda: Record(saved.type_name, {key: part() for key, part in parts.items()})

    def _instance(self, cls: type, declared: Collection[str], parts: dict[Any, Thunk], live: Any, path: Path) -> Thunk:
        current: dict[Any, Any] = as_record(live) or {}
        closed = issubclass(cls, tuple) or not cls.__dictoffset__
        for key in [key for key in parts if key not in declared and closed]:
            del parts[key]
            self._note("unexpected", (*path, key), f"is no field of {cls.__name__}; dropped", warn=True)
        for key in current.keys() - parts.keys():
            self._note("added", (*path, key), "is new here and keeps its value", exact=True)
        frozen = issubclass(cls, tuple) or cls.__dataclass_params__.frozen  # type: ignore[attr-defined]
        into = live if live is not None and not frozen and self._claim(live, parts) else None
        return lambda: instantiate(cls, {**current, **{key: part() for key, part in parts.items()}}, into)
