"""Data loaders: a `ResumableLoader`, or another library's that keeps a position. A plain `DataLoader` is refused."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torch.utils.data import DataLoader

from .._compat.loaders import fabric_of
from .._errors import MismatchError, UnsupportedError
from .._format.lazy import realize
from .._format.snapshot import SavedObject, SavedValue
from .._graph import Claims
from .._loader import BARE_KINDS, HubStream, ResumableLoader, cursor_of
from .._loader.holdings import holdings
from .._plan.plan import Plan, Step
from .._plan.problems import argument
from .base import AfterWeights, Assign, IndependentEntry, Live
from .gradients import in_accumulation_window


class LoaderEntry(IndependentEntry):
    kind = "object"

    def __init__(self, name: str, value: Any, assign: Assign) -> None:
        if not isinstance(value, ResumableLoader):
            raise UnsupportedError(
                f"{name} is a bare DataLoader, which has no position to save. Pass {name}=ResumableLoader(dataloader) "
                "instead, and iterate over that. torchdata's StatefulDataLoader can be an entry too."
            )
        super().__init__(name, value, assign)

    @staticmethod
    def accepts(value: object) -> bool:
        plain = isinstance(value, DataLoader) and not hasattr(value.__class__, "load_state_dict")
        return plain or isinstance(value, ResumableLoader) or fabric_of(value) is not None

    def registered(self, values: Mapping[str, Any]) -> None:
        self._values = values
        cursor_of(self.value).join(self._siblings)

    def _siblings(self) -> Mapping[str, Any]:
        return self._values

    def claim(self, claims: Claims, captured: object) -> None:
        claims.close(self.value)
        for part in ("dataset", "sampler", "batch_sampler"):
            if (value := getattr(self.value, part, None)) is not None:
                claims.close(value)

    def capture(self, live: Live) -> SavedObject:
        saved = SavedObject(self.value.state_dict(), ResumableLoader.__name__)
        if cursor_of(self.value).left_a_batch and not _is_accumulating(live):
            saved.lost[""] = (
                "had served a batch after the last run.step(), and the resume skips it; "
                "end the loop with islice, or with a break after run.step()"
            )
        return saved

    def plan(self, plan: Plan, load: AfterWeights, saved: SavedObject | SavedValue) -> None:
        cursor, state = cursor_of(self.value), saved.content
        try:
            cursor.require_own_state(state)
        except MismatchError:
            detail = f"a ResumableLoader over {cursor.source.kind} here, but something else in the checkpoint"
            return plan.refuse(self.name, detail)
        for cause in cursor.changes(state):
            plan.note("loader", self.name, "", cause.text, warn=cause.warns)
        return plan.steps.append(Step(self.name, lambda: cursor.load_state_dict(realize(state))))


def _is_accumulating(live: Live) -> bool:
    return in_accumulation_window(live.parameters.by_name.values())


class StatefulLoaderEntry(IndependentEntry):
    kind = "object"

    def __init__(self, name: str, value: Any, assign: Assign) -> None:
        super().__init__(name, value, assign)
        self._bare = next(kind(value) for kind in BARE_KINDS if kind.accepts(value))

    @staticmethod
    def accepts(value: object) -> bool:
        return any(kind.accepts(value) for kind in BARE_KINDS)

    def registered(self, values: Mapping[str, Any]) -> None:
        self._values = values
        self._bare.owner.join(self._siblings)

    def _siblings(self) -> Mapping[str, Any]:
        return self._values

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
        return any(held is self.value for loader in loaders for held in holdings({"": loader.dataset}).values())
