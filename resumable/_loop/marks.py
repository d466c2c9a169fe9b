"""Marks: the script's small state at the moments that a resume passes through on its way to the stop.

A resume runs some statements again, such as those before an inner loop. They must take the branches that they took,
and find the totals of the loops that are skipped. A mark is a shallow copy, cheap enough for every epoch. A checkpoint
holds only what differs between the mark and the stop, as a *rewind*.

A secret that those statements set, and any text that they only read from `os.environ`, is left out and not named.
"""

from __future__ import annotations

import copy
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from itertools import islice
from operator import is_
from typing import Any, TypedDict

import numpy as np
import torch

from .._compat.sets import make_set
from .._format.codec import FACTORIES
from .._generators import get_state, global_generators, is_same_state, set_state
from .._graph.forms import (
    ARRAY,
    ATOMS,
    BYTES,
    GENERATOR,
    TENSOR,
    Holder,
    ModuleForm,
    OptimizerForm,
    form_of,
    is_leaf,
)
from .._graph.undo import refill
from .._loader import ResumableLoader

Path = tuple[Any, ...]  # A root's name, then keys, indices and attributes.
IsKnown = Callable[[object], bool]  # Whether the code builds this very object at every start.

_MOST_OBJECTS = 200  # Of one mark, nearest first. What lies further stays as it was at the stop.
_MOST_TOTALS, _LARGEST_TOTAL = 32, 128  # The small tensors and arrays that a mark copies, and the elements of each.
_LOOKED_INTO = 32  # A longer sequence is copied, but its items are not marked.
SHORT, LONG = 256, 1 << 21  # The longest container that is copied: by a mark, and by one of an iterable.


class Rewind(TypedDict):
    roots: dict[str, Any]
    edits: list[tuple[Path, Any]]
    random: list[Any]


def random_states() -> list[Any]:
    """Of the global generators, with that of the accelerator in use."""
    states = list(map(get_state, global_generators()))
    return [*states, torch.cuda.get_rng_state()] if torch.cuda.is_initialized() else states


def set_random_states(states: list[Any]) -> None:
    """None leaves a generator as it is."""
    for generator, state in zip(global_generators(), states, strict=False):
        if state is not None:
            set_state(generator, state)
    if len(states) > len(global_generators()) and states[-1] is not None and torch.cuda.is_available():
        torch.cuda.set_rng_state(states[-1].cpu())


class Mark:
    def __init__(self, roots: Mapping[str, Any], longest: int = SHORT) -> None:
        self.roots, self.random = dict(roots), random_states()
        self._copies = list(islice(_copies(self.roots, longest), _MOST_OBJECTS))

    def numbers(self) -> Iterator[Any]:
        held = (item for _, _, old in self._copies if type(old) is dict for item in old.values())
        return (item for item in (*self.roots.values(), *held) if type(item) in (int, float, bool))

    def objects(self) -> dict[Path, Any]:
        return {path: value for path, value, _ in self._copies}

    def has(self, holder: object, key: Any, item: object) -> bool:
        """Whether this attribute or item was the very same when it was marked."""
        old = next((old for _, value, old in self._copies if value is holder), None)
        if type(old) is list:
            return type(key) is int and -len(old) <= key < len(old) and old[key] is item
        return type(old) is dict and old.get(key, old) is item

    def changed_slots(self) -> Iterator[Any]:
        """What has been put into the marked objects' attributes since."""
        for _, value, old in self._copies:
            if type(old) is dict and (table := _table(value)) is not None:
                yield from (item for key, item in table.items() if old.get(key) is not item)

    def rewind(self, is_known: IsKnown, is_settled: Callable[[str, Any], bool]) -> Rewind:
        """`is_settled` says of a root that a resume will find it with this value anyway."""
        roots = {name: v for name, v in self.roots.items() if not is_settled(name, v) and is_data(v, is_known)}
        edits = ((path, _edit(value, old, is_known)) for path, value, old in self._copies)
        return Rewind(roots=roots, edits=[pair for pair in edits if pair[1] is not None], random=self.random)

    def put_back(self, is_known: IsKnown) -> None:
        """In this process. A function or the like that has been put somewhere since stays, as a load will need it."""
        for _, value, old in self._copies:
            table = _table(value)
            if table is None:
                _apply(value, _edit(value, old, is_known))
            elif isinstance(table, dict):
                changed = [key for key, item in _items(table) if old.get(key, old) is not item]
                taken_back = [key for key in changed if is_data(table[key], is_known)]
                assigned = {key: item for key, item in _items(old) if key not in table or key in taken_back}
                _apply(value, {"assigned": assigned, "added": [key for key in taken_back if key not in old]})
            elif not _holds_same(table, old) and is_data(list(table), is_known):
                refill(table, old)


def apply_edits(rewind: Rewind, roots: Mapping[str, Any]) -> None:
    """The code may have changed, so a path that leads nowhere is passed over."""
    for path, edit in rewind["edits"]:
        _apply(_at(path, roots), edit)
    set_random_states(rewind["random"])


def _at(path: Path, roots: Mapping[str, Any]) -> Any:
    value = roots.get(path[0])
    for key in path[1:]:
        value = next((item for at, item in _items(_table(value)) if at == key), None)
    return value


def reinstate(displaced: Mapping[Path, Any], roots: dict[str, Any], is_known: IsKnown) -> None:
    """Put each object back at its path, with the contents of the one that a rewind has put there."""
    for path, own in sorted(displaced.items(), key=lambda pair: len(pair[0])):
        other, table = _at(path, roots), _table(own)
        holder = _table(_at(path[:-1], roots)) if path[1:] else roots
        is_stand_in = other is not own and type(other) is type(own) and not is_known(other)
        if not is_stand_in or table is None or isinstance(holder, tuple) or not is_data(other, is_known):
            continue
        if isinstance(table, dict):
            table.clear()
            _apply(own, {"assigned": _table(other), "added": []})
        else:
            refill(table, _copy_of(other))
        holder[path[-1]] = own


def without(edits: list[tuple[Path, Any]], ignored: Callable[[str], bool]) -> list[tuple[Path, Any]]:
    kept = []
    for path, edit in edits:
        if not ignored(name := ".".join(map(str, path))):
            assigned = {key: item for key, item in edit.get("assigned", {}).items() if not ignored(f"{name}.{key}")}
            kept.append((path, edit | {"assigned": assigned} if "assigned" in edit else edit))
    return kept


def is_data(value: object, is_known: IsKnown) -> bool:
    """Whether a load can make it from the checkpoint alone. Of a long container, the first items are asked."""
    pending, seen = [value], set()
    for value in pending:
        if type(value) in ATOMS or id(value) in seen or is_known(value) or is_leaf(value):
            continue
        seen.add(id(value))
        form = form_of(value)
        if form in (TENSOR, ARRAY, BYTES, GENERATOR) or (type(value) is type and value in FACTORIES.values()):
            continue
        if not isinstance(form, Holder) or not form.is_data or not form.can_be_made:
            return False
        fields, items = form.read(value)
        pending += (*islice(fields.values(), SHORT), *items[:SHORT])
    return True


def _table(value: Any) -> Any:
    """The container itself, or the dict of an object's attributes. None for what has neither, or is left alone."""
    form = form_of(value)
    if not isinstance(form, Holder) or not (form.is_data or type(form) in (ModuleForm, OptimizerForm)):
        return None
    return value if isinstance(value, (dict, list, deque, set, tuple)) else getattr(value, "__dict__", None)


def _items(table: Any) -> Iterator[tuple[Any, Any]]:
    if isinstance(table, dict):
        return ((key, item) for key, item in dict.items(table) if type(key) in (str, int))
    return enumerate(table) if isinstance(table, (list, deque, tuple)) and len(table) <= _LOOKED_INTO else iter(())


def _copies(roots: Mapping[str, Any], longest: int) -> Iterator[tuple[Path, Any, Any]]:
    pending: list[tuple[Path, Any]] = [((name,), value) for name, value in roots.items()]
    seen, totals = set(), 0
    for path, value in pending:
        if type(value) in ATOMS or id(value) in seen:
            continue
        seen.add(id(value))
        if form_of(value) is GENERATOR and not isinstance(value, np.random.SeedSequence):
            yield path, value, get_state(value)
        elif longest == LONG and isinstance(value, ResumableLoader):
            yield path, value, value.state_dict()
        elif longest == LONG and _is_order(value):
            yield path, value, copy.deepcopy(value)
        elif totals < _MOST_TOTALS and _is_total(value):
            totals += 1
            yield path, value, value.copy() if isinstance(value, np.ndarray) else value.clone()
        elif (table := _table(value)) is not None and len(table) <= longest:
            if not isinstance(table, tuple):
                yield path, value, dict(dict.items(table)) if isinstance(table, dict) else _copy_of(table)
            is_module, items = type(form_of(value)) is ModuleForm, islice(_items(table), SHORT)
            pending += (
                ((*path, key), item)
                for key, item in items
                if type(item) not in ATOMS and not (is_module and _is_empty_or_weights(key, item))
            )


def _is_empty_or_weights(key: str, item: object) -> bool:
    """Most of a module's attributes are torch's tables, which would use up a mark."""
    return key in ("_parameters", "_buffers") or (key.startswith("_") and isinstance(item, (dict, set)) and not item)


def _is_order(value: Any) -> bool:
    """Whether these may be indices that an iterable shuffles in place."""
    if isinstance(value, np.ndarray):
        return value.ndim == 1 and value.dtype.kind in "iu" and len(value) <= LONG and value.flags.writeable
    return type(value) is torch.Tensor and value.ndim == 1 and value.dtype == torch.int64 and len(value) <= LONG


def _is_total(value: Any) -> bool:
    """Whether it may be a sum or a count that the script changes in place."""
    if type(value) is np.ndarray:
        return value.size <= _LARGEST_TOTAL and value.dtype.kind in "biuf" and value.flags.writeable
    if type(value) is not torch.Tensor or value.layout != torch.strided or value.is_nested or value.is_quantized:
        return False
    can_be_written = value.is_contiguous() and not (value.requires_grad or value.is_inference() or value.is_meta)
    return can_be_written and value.numel() <= _LARGEST_TOTAL


def _holds_same(table: Any, old: Any) -> bool:
    if isinstance(table, set):
        return set.__eq__(table, old)
    return len(table) == len(old) and all(map(is_, table, old))


def _edit(value: Any, old: Any, is_known: IsKnown) -> dict[str, Any] | None:
    """What takes the object back to its copy. None if nothing has to, or nothing can."""
    if form_of(value) is GENERATOR:
        return None if is_same_state(old, get_state(value)) else {"state": old}
    if isinstance(value, ResumableLoader):
        return {"position": old}
    if (table := _table(value)) is None:
        return None if value.shape == old.shape and bool((value == old).all()) else {"order": old}
    if isinstance(table, dict):
        changed = ((key, item) for key, item in _items(old) if dict.get(table, key, old) is not item)
        assigned = {key: item for key, item in changed if is_data(item, is_known)}
        added = [key for key, _ in _items(table) if key not in old]
        return {"assigned": assigned, "added": added} if assigned or added else None
    if _holds_same(table, old):
        return None
    has_only_grown = not isinstance(table, set) and len(table) > len(old) and all(map(is_, table, old))
    first = next(iter(old), None)
    is_of_groups = type(first) is dict and "params" in first  # A load makes an optimizer's anew.
    if has_only_grown or is_of_groups:
        return {"length": len(old)}
    return {"items": old} if is_data(old, is_known) else None


def _apply(value: Any, edit: Mapping[str, Any] | None) -> None:
    table = _table(value)
    if edit is None:
        return
    if "state" in edit and form_of(value) is GENERATOR:
        set_state(value, edit["state"])
    elif "position" in edit and isinstance(value, ResumableLoader):
        value.load_state_dict(edit["position"])
    elif "order" in edit and type(value) is type(edit["order"]) and value.shape == edit["order"].shape:
        (value.detach() if isinstance(value, torch.Tensor) else value)[...] = edit["order"]
    elif "assigned" in edit and isinstance(table, dict):
        for key in edit["added"]:
            table.pop(key, None)
        for key, item in edit["assigned"].items():  # A counter's `update` would add.
            table[key] = item
    elif isinstance(table, (list, deque, set)) and ("length" in edit or "items" in edit):
        refill(table, edit["items"] if "items" in edit else list(islice(table, edit["length"])))


def _copy_of(table: Any) -> Any:
    return make_set(set, table) if isinstance(table, set) else list(table)
