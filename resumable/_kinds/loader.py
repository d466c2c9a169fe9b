"""Data loaders: `ResumableLoader` and torchdata's `StatefulDataLoader`. A bare `DataLoader` is refused."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from .._errors import MismatchError, UnsupportedError
from .._format.lazy import realize
from .._format.snapshot import SavedObject, SavedValue
from .._loader import ResumableLoader, cursor_of, stateful
from .._loader.loader import require_loader_state
from .._plan.plan import Plan, Step
from .._plan.problems import argument
from .base import AfterWeights, Assign, IndependentEntry, Live


class LoaderEntry(IndependentEntry):
    kind = "object"

    def __init__(self, name: str, value: Any, assign: Assign) -> None:
        if isinstance(value, DataLoader):
            iterable = isinstance(value.dataset, IterableDataset)
            cure = "Use torchdata's StatefulDataLoader" if iterable else f"Pass {name}=ResumableLoader(dataloader)"
            raise UnsupportedError(
                f"{name} is a bare DataLoader, which has no position to save. {cure} instead, and iterate over that."
            )
        super().__init__(name, value, assign)

    @staticmethod
    def accepts(value: object) -> bool:
        bare = isinstance(value, DataLoader) and not hasattr(value, "load_state_dict")
        return bare or isinstance(value, ResumableLoader)

    def registered(self, values: Mapping[str, Any]) -> None:
        self._values = values
        cursor_of(self.value).join(self._siblings)

    def _siblings(self) -> Mapping[str, Any]:
        return self._values

    def capture(self, live: Live) -> SavedObject:
        return SavedObject(self.value.state_dict(), ResumableLoader.__name__)

    def plan(self, plan: Plan, load: AfterWeights, saved: SavedObject | SavedValue) -> None:
        loader, state = self.value, saved.content
        try:
            require_loader_state(state)
        except MismatchError:
            plan.refuse(self.name, "a ResumableLoader here, but something else in the checkpoint")
            return
        for detail in cursor_of(loader).source.changes(state):
            plan.note("loader", self.name, "", detail, warn=True)
        plan.steps.append(Step(self.name, lambda: loader.load_state_dict(realize(state))))


class StatefulLoaderEntry(IndependentEntry):
    kind = "object"
    accepts = staticmethod(stateful.is_stateful)

    def capture(self, live: Live) -> SavedObject:
        return SavedObject(stateful.capture(self.value), type(self.value).__name__)

    def plan(self, plan: Plan, load: AfterWeights, saved: SavedObject | SavedValue) -> None:
        loader, state = self.value, stateful.as_captured(saved.content)
        if state is None:
            plan.refuse(self.name, "a StatefulDataLoader here, but something else in the checkpoint")
            return
        position: Mapping[str, Any] | None = state["position"]
        if position is not None and (workers := stateful.saved_workers(position)) != loader.num_workers:
            cure = f"build it with num_workers={workers}, or start its epoch anew with {argument('skip', self.name)}"
            plan.refuse(self.name, f"{workers} workers saved, {loader.num_workers} here", cure)
            return
        for detail in stateful.changes(loader, state):
            plan.note("loader", self.name, "", detail, warn=True)
        plan.steps.append(Step(self.name, lambda: stateful.restore(loader, realize(state))))
