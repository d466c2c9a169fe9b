"""Data loaders: a `ResumableLoader`, or another library's that keeps a position. A plain `DataLoader` is refused."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from fnmatch import fnmatchcase
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from .._compat.loaders import fabric_of
from .._errors import MismatchError, UnsupportedError, warn
from .._format.lazy import realize
from .._format.snapshot import SavedObject, SavedValue
from .._graph import Claims, Ignored, Terms
from .._loader import BARE_KINDS, HubStream, ResumableLoader, cursor_of
from .._loader.hub import streams_in
from .._plan.plan import Plan, Step
from .._plan.problems import argument
from .._report import Change, summarize
from .base import AfterWeights, Assign, IndependentEntry, Live, is_stateful
from .gradients import in_accumulation_window


class _DataEntry(IndependentEntry):
    kind = "object"

    def registered(self, values: Mapping[str, Any]) -> None:
        self._values = values

    def _siblings(self) -> Mapping[str, Any]:
        """A method, since the loader holds it weakly."""
        return self._values


class LoaderEntry(_DataEntry):
    def __init__(self, name: str, value: Any, assign: Assign) -> None:
        if not isinstance(value, ResumableLoader):
            raise UnsupportedError(
                f"{name} is a bare DataLoader, which has no position to save. Pass {name}=ResumableLoader(dataloader) "
                "instead, and iterate over that. torchdata's StatefulDataLoader can be an entry too."
            )
        super().__init__(name, value, assign)
        self._warned_of: set[str] = set()

    @staticmethod
    def accepts(value: object) -> bool:
        plain = isinstance(value, DataLoader) and not hasattr(value.__class__, "load_state_dict")
        return plain or isinstance(value, ResumableLoader) or fabric_of(value) is not None

    def registered(self, values: Mapping[str, Any]) -> None:
        super().registered(values)
        cursor_of(self.value).join(self._siblings)

    def claim(self, claims: Claims, captured: object) -> None:
        claims.close(self.value)
        for part in ("dataset", "sampler", "batch_sampler"):
            if (value := getattr(self.value, part, None)) is not None:
                claims.close(value)

    def inner_objects(self) -> Iterable[object]:
        return (value for objects in cursor_of(self.value).owner.tracked for value in objects.values())

    def capture(self, live: Live) -> SavedObject:
        cursor = cursor_of(self.value)
        cursor.owner.ignore = _inside(self.name, live.ignore)
        saved = SavedObject(cursor.state_dict(), ResumableLoader.__name__)
        if new := [note for note in cursor.lost(saved.content) if note.name not in self._warned_of]:
            self._warned_of.update(note.name for note in new)
            lines = summarize([Change(note.kind, self.name, _dotted(note.name), note.detail) for note in new])
            warn(f"A resume from here will not be exact:\n{lines}")
        if cursor.left_a_batch and not _is_accumulating(live):
            saved.lost[""] = (
                "had served a batch after the last run.step(), and the resume skips it; "
                "end the loop with islice, or with a break after run.step()"
            )
        return saved

    def plan(self, plan: Plan, load: AfterWeights, saved: SavedObject | SavedValue) -> None:
        cursor, terms = cursor_of(self.value), Terms(plan.options.prefer)
        try:
            state = cursor.parse(saved.content)
        except MismatchError:
            detail = f"a ResumableLoader over {cursor.source.kind} here, but something else in the checkpoint"
            return plan.refuse(self.name, detail)
        cursor.owner.ignore = _inside(self.name, plan.options.ignore) or cursor.owner.ignore
        is_ignored = Ignored(cursor.owner.ignore)
        for note in cursor.notes(state, terms):
            if not (note.name and is_ignored(note.name)):
                plan.note(note.kind, self.name, _dotted(note.name), note.detail, exact=note.exact, warn=note.warn)
        terms = replace(terms, skips=is_ignored)
        return plan.steps.append(Step(self.name, lambda: cursor.load_state_dict(realize(state), terms)))


def _dotted(name: str) -> str:
    """A name in the loader, as it follows the entry's."""
    return name.replace("/", ".", 1)


def _inside(entry: str, globs: Iterable[str]) -> tuple[str, ...]:
    """The globs over the names in this loader. They may leave its name out, as in "dataset.cache"."""
    found, depth = list(globs), len(re.split("[./]", entry))
    for glob in list(found):
        *head, rest = re.split("[./]", glob, maxsplit=depth)
        if fnmatchcase(entry.replace("/", "."), ".".join(head)):
            found.append(rest)
    return tuple(found)


def _is_accumulating(live: Live) -> bool:
    return in_accumulation_window(live.parameters.by_name.values())


class StatefulLoaderEntry(_DataEntry):
    def __init__(self, name: str, value: Any, assign: Assign) -> None:
        super().__init__(name, value, assign)
        self._bare = next(kind(value) for kind in BARE_KINDS if kind.accepts(value))

    @staticmethod
    def accepts(value: object) -> bool:
        return any(kind.accepts(value) for kind in BARE_KINDS)

    def registered(self, values: Mapping[str, Any]) -> None:
        super().registered(values)
        self._bare.owner.join(self._siblings)

    def claim(self, claims: Claims, captured: object) -> None:
        """Its own state leaves out what training changes in a dataset with indices and in the collator."""
        loader = self.value
        if (
            not isinstance(loader, DataLoader)
            or isinstance(loader.dataset, IterableDataset)
            or is_stateful(loader.dataset)
        ):
            return claims.close(loader)
        for holder in {id(one): one for one in (loader, vars(loader).get("base_dataloader", loader))}.values():
            claims.hide(holder, *vars(holder).keys() - {"base_dataloader", "dataset", "collate_fn"})
        return None

    def capture(self, live: Live) -> SavedObject:
        return SavedObject(self._bare.capture(), type(self.value).__name__)

    def plan(self, plan: Plan, load: AfterWeights, saved: SavedObject | SavedValue) -> None:
        if isinstance(self._bare, HubStream) and self._is_read_by_a_loader(load.live):
            return None  # Whose position it is.
        state = self._bare.recognize(saved.content) if isinstance(saved.content, Mapping) else None
        if state is None:
            return plan.refuse(self.name, f"a {type(self.value).__name__} here, but something else in the checkpoint")
        if obstacle := self._bare.obstacle(state):
            detail, cure = obstacle
            return plan.refuse(self.name, detail, f"{cure}, or start its epoch anew with {argument('skip', self.name)}")
        for detail in self._bare.changes(state):
            plan.note("loader", self.name, "", detail, warn=True)
        return plan.steps.append(Step(self.name, lambda: self._bare.restore(realize(state))))

    def _is_read_by_a_loader(self, live: Live) -> bool:
        loaders = [
            entry.value for entry in live.entries.values() if isinstance(entry.value, (ResumableLoader, DataLoader))
        ]
        return any(held is self.value for loader in loaders for held in streams_in(loader.dataset).values())
