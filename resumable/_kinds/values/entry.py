"""Plain data, tensors and arrays."""

from __future__ import annotations

from argparse import Namespace
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

from ..._format.codec import MAX_DEPTH, as_record, is_storable_container
from ..._format.snapshot import Saved, SavedValue
from ..._format.tree import children, is_flat
from ..._plan.plan import Plan, Step
from ..aliases import offset_of_part
from ..base import AfterWeights, Assign, IndependentEntry, Live, Load
from ..rebuild import Path, Rebuild
from .copies import Copies


class ValueEntry(IndependentEntry):
    """Whatever no other kind accepts. It lasts as long as its name, whatever is assigned to that."""

    kind = "value"

    def __init__(self, name: str, value: Any, assign: Assign) -> None:
        super().__init__(name, value, assign)
        self._registered = set(_key_paths(value))

    @staticmethod
    def accepts(value: object) -> bool:
        return True

    def capture(self, live: Live) -> SavedValue:
        value = self.value
        if isinstance(value, (dict, list)) and not is_storable_container(value) and as_record(value) is None:
            value = dict(value) if isinstance(value, dict) else list(value)  # Refilled in place, it keeps its class.
        removed = self._registered.difference(_key_paths(value)) if self._registered else ()
        return SavedValue(value, sorted(removed, key=repr), views=dict(_view_paths(value)))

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

    def plan(self, plan: Plan, load: AfterWeights, saved: SavedValue) -> None:
        copies = Copies(plan, load, self.name)
        value = copies.follow(saved.value, self.value)
        kept, views = self._registered - _revived(plan, set(saved.removed)), _revived(plan, saved.views)
        rebuild = Rebuild(
            plan, self.name, value, self.value, load.aliases, kept=kept, views=views, guides=copies.guides
        )
        plan.steps.append(Step(self.name, lambda: self.assign(rebuild())))


def _revived(plan: Plan, paths: Any) -> Any:
    """A path may hold enum members and named tuples."""
    return Rebuild(plan, "", paths, None)()


def _view_paths(value: Any, path: Path = ()) -> Iterator[tuple[Path, int]]:
    if (offset := offset_of_part(value)) is not None:
        yield path, offset
    elif len(path) >= MAX_DEPTH or (isinstance(value, list) and is_flat(value)):
        return
    for key, item in children(as_record(value) or value) or ():
        if item is not value:
            yield from _view_paths(item, (*path, key))


def _key_paths(value: Any, path: Path = ()) -> Iterator[Path]:
    mapping = vars(value) if isinstance(value, (Namespace, SimpleNamespace)) else value
    if isinstance(mapping, dict) and len(path) < MAX_DEPTH:
        for key, item in mapping.items():
            yield (*path, key)
            if item is not value:
                yield from _key_paths(item, (*path, key))
