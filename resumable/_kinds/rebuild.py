"""Turning saved data back into live values, guided by the values that are there now."""

from __future__ import annotations

import copy
import dataclasses
import enum
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Collection, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from .._compat.sets import make_set, members_of, with_layout
from .._format.codec import UnknownFactory, as_record
from .._format.lazy import LazyTensor, Transfer, fill, realize
from .._format.subclasses import as_tensor_record, make_tensor
from .._format.tensors import is_sharded
from .._format.tree import Record, children, detached_copy, is_bulk, is_flat, map_children, type_name
from .._graph.classes import enum_member, holds_data, instantiate, loaded_class
from .._graph.undo import refill
from .._plan.plan import Plan
from .._plan.problems import describe_shapes
from .._report import Kind
from .aliases import Aliases, offset_of_part

Path = tuple[Any, ...]
Thunk = Callable[[], Any]

_REFILLABLE = (dict, list, deque, set, bytearray)


class Rebuild:
    """Decides, changing nothing, how each part of a value comes back. Calling it then makes the value.

    With `aliases`, live containers, tensors and arrays are refilled in place. `kept` says whether a live dict key
    stays even if the checkpoint lacks it, and `views` says where tensors began in larger ones. A tensor
    that has no live counterpart gets the device and the sharding of its `guides`. At the `hidden` paths the checkpoint
    has no value, and the live one stays.
    """

    def __init__(
        self,
        plan: Plan,
        entry: str,
        saved: Any,
        live: Any,
        aliases: Aliases | None = None,
        *,
        kept: Callable[[Path], bool] = lambda path: False,
        hidden: Collection[Path] = (),
        views: Mapping[Path, int] | None = None,
        guides: Mapping[LazyTensor, Tensor] | None = None,
    ) -> None:
        self._plan, self._entry, self._aliases, self._kept, self._views = plan, entry, aliases, kept, views or {}
        self._guides, self._hidden = guides or {}, hidden
        self._above_hidden = {path[:length] for path in hidden for length in range(len(path))}
        self._transfers: list[Transfer] = []
        self._made: dict[LazyTensor, Tensor] = {}
        self._root = self._build(saved, live, ())

    def __call__(self) -> Any:
        value = self._root()
        fill(self._transfers)
        return value

    def _note(self, kind: Kind, path: Path, detail: str, **effect: bool) -> None:
        self._plan.note(kind, self._entry, "/".join(map(str, path)), detail, **effect)

    def _note_rebound(self, path: Path, saved: Any, live: Any, noun: str) -> None:
        why = (
            "it is shared or of another kind" if live.shape == saved.shape else describe_shapes(saved.shape, live.shape)
        )
        self._note("rebound", path, f"{why}, so it is a new {noun}", exact=True)

    def _may_fill(self, live: Any, saved: Any, path: Path | None = None) -> bool:
        if path is not None and offset_of_part(live) not in (None, self._views.get(path)):
            return False  # The run had replaced it, as k-means does its first centres, and the rest is someone else's.
        return self._aliases is not None and self._aliases.try_reserve(live, saved)

    def _key(self, saved: Any, live: Any, path: Path) -> Any:
        """A key or a set's member, which may be or hold an enum member, a named tuple or a frozen dataclass."""
        if isinstance(saved, Record):
            known = live if isinstance(live, (dict, set, frozenset)) else ()
            like = next((key for key in known if type_name(type(key)) == saved.type_name), None)
            return self._record(saved, like, path)()
        return (
            type(saved)(self._key(item, None, path) for item in saved) if type(saved) in (tuple, frozenset) else saved
        )

    def _build(self, saved: Any, live: Any, path: Path) -> Thunk:
        if path in self._hidden:
            return lambda: live
        if path not in self._above_hidden and _is_copied_whole(saved, live):
            return self._refill(partial(detached_copy, saved), saved, live, path)
        if isinstance(saved, (LazyTensor, Tensor)):
            return self._tensor(saved, live, path)
        if isinstance(saved, np.ndarray):
            return self._array(saved, live, path)
        if isinstance(saved, Record):
            return self._record(saved, live, path)
        if isinstance(saved, (set, frozenset)) and not is_flat(saved):
            members = members_of(saved)
            saved = make_set(type(saved), with_layout([self._key(it, live, path) for it in members], members.layout))
        if isinstance(saved, dict) and not is_flat(saved):
            pairs, saved = saved.items(), copy.copy(saved)
            saved.clear()
            for key, item in pairs:
                saved[self._key(key, live, path)] = item
        if isinstance(saved, (set, bytearray)):
            return self._refill(partial(detached_copy, saved), saved, live, path)
        items = children(saved)
        if items is None:
            return lambda: saved
        current = dict(children(live) or ())
        factory = live.default_factory if isinstance(live, defaultdict) else None
        parts = {key: self._build(item, current.get(key), (*path, key)) for key, item in items}
        extra = {key: item for key, item in current.items() if key not in parts and self._kept((*path, key))}
        for key in extra:
            self._note("added", (*path, key), "is new here and keeps its value", exact=True)
        lost = isinstance(saved, defaultdict) and isinstance(saved.default_factory, UnknownFactory)
        if lost and factory is None:
            self._note("type", path, "is a defaultdict whose factory was code; it has none now", warn=True)

        def make() -> Any:
            value = map_children(saved, lambda key, _: parts[key]())
            if extra:
                (value if isinstance(value, dict) else vars(value)).update(extra)
            if lost:
                value.default_factory = factory
            return value

        return self._refill(make, saved, live, path)

    def _refill(self, make: Thunk, saved: Any, live: Any, path: Path) -> Thunk:
        family: Any = next((cls for cls in _REFILLABLE if isinstance(saved, cls)), type(saved))
        if not isinstance(live, family) or isinstance(live, tuple) or self._aliases is None:
            return make
        if not self._may_fill(live, saved):
            self._note("rebound", path, "is shared with something else here, so it is a new object", exact=True)
            return make
        if type(saved) in (Counter, defaultdict) and type(live) is dict:
            self._note("type", path, f"was a {type(saved).__name__}, and is filled into a plain dict", warn=True)
        if isinstance(live, deque) and len(saved) > (live.maxlen or len(saved)):
            self._note("truncated", path, f"{len(saved)} items saved, room for {live.maxlen} here", warn=True)

        def fill_in_place() -> Any:
            refill(*((live, make()) if family in _REFILLABLE else (vars(live), vars(make()))))
            return live

        return fill_in_place

    def _tensor(self, saved: LazyTensor | Tensor, live: Any, path: Path) -> Thunk:
        like = live if isinstance(live, Tensor) and not is_lazy(live) and not live.is_meta else None
        guide = self._guides.get(saved) if like is None else like  # type: ignore[arg-type]
        transfers, made = self._transfers, self._made  # A thunk that held `self` would close a cycle.
        device = "cpu" if guide is None or guide.is_meta else guide.device
        if isinstance(saved, Tensor):  # Sparse or quantized.
            return lambda: saved.to(device, copy=True)
        if isinstance(live, np.ndarray) and self._aliases is not None and saved.dtype != torch.bfloat16:
            return self._array(saved.read().numpy(), live, path)
        fits = like is not None and like.shape == saved.shape and like.layout == torch.strided
        if like is not None and self._aliases is not None:
            alike = like.dtype.is_floating_point == saved.dtype.is_floating_point
            if fits and alike and _is_writable(like) and self._may_fill(like, saved, path):
                self._plan.note_cast(self._entry, "/".join(map(str, path)), saved.dtype, like.dtype)
                return lambda: _filled(transfers, saved, like)
            self._note_rebound(path, saved, like, "tensor")

        def make() -> Tensor:
            if saved not in made:
                if guide is not None and is_sharded(guide) and guide.shape == saved.shape:
                    new = torch.empty_like(guide.detach(), dtype=saved.dtype)
                else:
                    new = saved.empty(device)
                made[saved] = _filled(transfers, saved, new)
            return made[saved]

        return make

    def _array(self, saved: np.ndarray[Any, Any], live: Any, path: Path) -> Thunk:
        if not isinstance(live, np.ndarray) or self._aliases is None:
            return saved.copy
        alike = live.dtype == saved.dtype or (live.dtype.kind == saved.dtype.kind and live.dtype.kind in "iufc")
        if live.shape != saved.shape or not alike or not live.flags.writeable or not self._may_fill(live, saved, path):
            self._note_rebound(path, saved, live, "array")
            return saved.copy
        if live.dtype != saved.dtype:
            safe = bool(np.can_cast(saved.dtype, live.dtype))
            self._note("cast", path, f"{saved.dtype} saved, {live.dtype} here", exact=safe, warn=not safe)

        def overwrite() -> Any:
            live[...] = saved
            return live

        return overwrite

    def _record(self, saved: Record, live: Any, path: Path) -> Thunk:
        tensor_class = type(live) if type_name(type(live)) == saved.type_name else loaded_class(saved.type_name)
        if tensor_class is not None and issubclass(tensor_class, Tensor) and not saved.inert:
            return self._subclassed(tensor_class, saved, live, path)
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
                return self._instance(cls, declared, saved, parts, live if current is not None else None, path)
        if not saved.inert:
            self._note("type", path, f"was a {saved.type_name}, and comes back as a dict of its fields", warn=True)
        return lambda: Record(saved.type_name, {key: part() for key, part in parts.items()})

    def _subclassed(self, cls: type, saved: Record, live: Any, path: Path) -> Thunk:
        current = (as_tensor_record(live) if isinstance(live, Tensor) else None) or Record()
        if type(live) is cls and "values" in current:
            current["values"] = live  # So that it keeps its identity.
        parts = {key: self._build(item, current.get(key), path) for key, item in saved.items()}
        return lambda: make_tensor(cls, {key: part() for key, part in parts.items()})

    def _instance(
        self, cls: type, declared: Collection[str], saved: Record, parts: dict[Any, Thunk], live: Any, path: Path
    ) -> Thunk:
        current: dict[Any, Any] = as_record(live) or {}
        closed = issubclass(cls, tuple) or not cls.__dictoffset__
        for key in [key for key in parts if key not in declared and closed]:
            del parts[key]
            self._note("unexpected", (*path, key), f"is no field of {cls.__name__}; dropped", warn=True)
        for key in current.keys() - parts.keys():
            self._note("added", (*path, key), "is new here and keeps its value", exact=True)
        frozen = issubclass(cls, tuple) or cls.__dataclass_params__.frozen  # type: ignore[attr-defined]
        into = live if live is not None and not frozen and self._may_fill(live, saved) else None
        return lambda: instantiate(cls, {**current, **{key: part() for key, part in parts.items()}}, into)


def _is_copied_whole(saved: Any, live: Any) -> bool:
    """Whether this is plain data of which no part is refilled in place, and in which no live key could be kept."""
    if type(saved) is list and is_flat(saved):
        return True
    if type(saved) is dict and is_flat(saved) and is_flat(saved.values()):
        return live is None or (type(live) is dict and live.keys() <= saved.keys())
    return next(children(live) or iter(()), None) is None and is_bulk(saved)


def _is_writable(tensor: Tensor) -> bool:
    expanded = not tensor.is_contiguous() and 0 in tensor.stride()
    return tensor.is_leaf and not tensor.is_quantized and not expanded


def _filled(transfers: list[Transfer], saved: LazyTensor, target: Tensor) -> Tensor:
    transfers.append((saved, target))
    return target
