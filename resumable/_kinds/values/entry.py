"""Plain data, tensors and arrays."""

from __future__ import annotations

from argparse import Namespace
from collections import deque
from collections.abc import Iterator
from itertools import chain
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from ..._format.codec import MAX_DEPTH, as_record, is_storable_container, is_storable_leaf
from ..._format.snapshot import Saved, SavedInstance, SavedValue
from ..._format.tree import children, is_bulk, is_flat
from ..._graph import Claims, is_leaf
from ..._graph.long import LONG
from ..._plan.plan import Plan, Step
from ..aliases import offset_of_part
from ..base import AfterWeights, Assign, IndependentEntry, Live, Load
from ..rebuild import Path, Rebuild
from .copies import Copies
from .secrets import Secrets


class ValueEntry(IndependentEntry):
    """Whatever no other kind accepts. It lasts as long as its name, whatever is assigned to that.

    Plain data is stored whole. Any other object is left to the walk, which stores what training has changed in it.
    """

    kind = "value"
    is_built_by_code = saves_its_parts = False

    def __init__(self, name: str, value: Any, assign: Assign) -> None:
        super().__init__(name, value, assign)
        self._registered = _Keys(value)
        self.secrets = Secrets(name)

    @staticmethod
    def accepts(value: object) -> bool:
        return True

    def holds_objects(self) -> bool:
        return not _is_plain_data(self.value, set(), with_rows=True)

    def is_walked(self) -> bool:
        return not _is_plain_data(self.value, set(), with_rows=False)

    def claim(self, claims: Claims, captured: object) -> None:
        if isinstance(captured, SavedValue) and not is_leaf(self.value):
            claims.close(self.value)

    def capture(self, live: Live) -> SavedValue | SavedInstance:
        value = self.value
        if self.is_walked():
            return SavedInstance(type(value).__name__)
        if isinstance(value, (dict, list)) and not is_storable_container(value) and as_record(value) is None:
            value = dict(value) if isinstance(value, dict) else list(value)  # Refilled in place, it keeps its class.
        stored, hidden = self.secrets.hide(value)
        removed = sorted(self._registered.missing_from(value), key=repr)
        return SavedValue(stored, removed, views=dict(_view_paths(value)), hidden=hidden)

    def can_load(self, saved: Saved) -> bool:
        return isinstance(saved, (SavedValue, SavedInstance)) and (self.value is not None or saved.kind == "value")

    def is_absent(self, saved: Saved) -> bool:
        return False  # None is a value too.

    def note_other_kind(self, plan: Plan, load: Load, saved: Saved) -> None:
        if self.value is not None:
            return super().note_other_kind(plan, load, saved)
        # These three are None whenever they are not given, as in a script that only evaluates.
        trains = any(entry.kind == "optimizer" for entry in load.live.entries.values())
        if self.name in ("model", "optimizer", "scheduler") and not trains:
            return plan.note_unused(self.name)
        detail = f"is None here, so the saved {saved.kind} is dropped; to keep it, build it and then load (again)"
        return plan.note_unused(self.name, detail, warn=True)

    def note_fresh(self, plan: Plan, load: Load, *, skipped: bool) -> None:
        if self.name in ("epoch", "step") and not skipped:  # Always there, so not a sign that the user relies on them.
            plan.note("missing", self.name, "", f"not in the checkpoint; stays at {self.value}")
        elif self.value is not None:
            super().note_fresh(plan, load, skipped=skipped)

    def plan(self, plan: Plan, load: AfterWeights, saved: SavedValue | SavedInstance) -> None:
        if isinstance(saved, SavedInstance):  # The walk has restored it.
            return
        copies = Copies(plan, load, self.name)
        value = copies.follow(saved.value, self.value)
        removed, views, registered = _revived(plan, set(saved.removed)), _revived(plan, saved.views), self._registered

        def kept(path: Path) -> bool:
            return path in registered and path not in removed

        hidden = self.secrets.kept(plan, _revived(plan, set(saved.hidden)), value, self.value)
        rebuild = Rebuild(
            plan,
            self.name,
            value,
            self.value,
            load.aliases,
            kept=kept,
            hidden=hidden,
            views=views,
            guides=copies.guides,
        )
        plan.steps.append(Step(self.name, lambda: self.assign(rebuild())))
        if len(hidden) < len(saved.hidden):
            plan.steps.append(Step(self.name, lambda: self.secrets.remember(value, only_gaps=True)))


def _is_plain_data(value: Any, holders: set[int], *, with_rows: bool) -> bool:
    """`with_rows` admits a long list of rows, such as a replay buffer, which the walk stores far more quickly."""
    if is_storable_leaf(value):
        return True
    if isinstance(value, (list, deque)) and len(value) >= LONG and not isinstance(value[0], Tensor):
        samples = dict(zip(map(type, value), value, strict=True)).values()
        if with_rows:
            return id(value) not in holders and all(
                _is_plain_data(row, {*holders, id(value)}, with_rows=True) for row in samples
            )
        return all(map(is_leaf, samples)) and all(map(is_storable_leaf, samples))
    if is_bulk(value):
        return True
    record = as_record(value)
    is_container = record is not None or is_storable_container(value) or (not holders and _is_bare_subclass(value))
    if not is_container or id(value) in holders or len(holders) >= MAX_DEPTH - 1:
        return False
    parts = value if isinstance(value, (set, frozenset, torch.Size)) else chain(*children(record or value) or ())
    holders.add(id(value))
    is_plain = all(_is_plain_data(part, holders, with_rows=with_rows) for part in parts)
    holders.remove(id(value))
    return is_plain


def _is_bare_subclass(value: object) -> bool:
    """Of a dict or a list, with nothing but its items."""
    attributes = getattr(value, "__dict__", None) if isinstance(value, (dict, list)) else True
    return not attributes or attributes is value


def _revived(plan: Plan, paths: Any) -> Any:
    """A path may hold enum members and named tuples."""
    return Rebuild(plan, "", paths, None)()


def _view_paths(value: Any, path: Path = ()) -> Iterator[tuple[Path, int]]:
    if (offset := offset_of_part(value)) is not None:
        yield path, offset
    elif len(path) >= MAX_DEPTH or is_bulk(value):
        return
    for key, item in children(as_record(value) or value) or ():
        if item is not value:
            yield from _view_paths(item, (*path, key))


def _mapping(value: object) -> dict[Any, Any]:
    return vars(value) if isinstance(value, (Namespace, SimpleNamespace)) else value if isinstance(value, dict) else {}


class _Keys:
    """The keys that a dict and the dicts in it had at registration."""

    def __init__(self, value: object, depth: int = 0, met: dict[int, _Keys | None] | None = None) -> None:
        """`met` has each dict once, by id: None while it is open, so that a reference back to it is left out."""
        met = {} if met is None else met
        met[id(value)] = None
        mapping = _mapping(value) if depth < MAX_DEPTH else {}
        nested = () if is_flat(mapping.values()) else mapping.items()
        self._keys = set(mapping)
        self._inner: dict[Any, _Keys] = {}
        for key, item in nested:
            if _mapping(item) and (inner := met[id(item)] if id(item) in met else _Keys(item, depth + 1, met)):
                self._inner[key] = inner
        met[id(value)] = self

    def __contains__(self, path: Path) -> bool:
        return path[0] in self._keys if len(path) == 1 else path[1:] in self._inner.get(path[0], ())

    def missing_from(self, value: object, path: Path = ()) -> Iterator[Path]:
        mapping = _mapping(value)
        yield from ((*path, key) for key in self._keys.difference(mapping))
        for key, inner in self._inner.items():
            yield from inner.missing_from(mapping.get(key), (*path, key))
