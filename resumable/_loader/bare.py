"""Other libraries' loaders and streams, registered without a `ResumableLoader`. They keep their own position."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

from .._compat import loaders as compat
from .._format.tree import detached_copy
from .._generators import preserved
from . import hub
from .passes import PassWatcher
from .source import Owner
from .trial import Trial

_IS_OVER = "pass_is_over"
CURE = "For an exact resume, register ResumableLoader(DataLoader(dataset, ...)) instead, and iterate over that"


class Bare(ABC):
    """What an entry needs of each library's loader."""

    def __init__(self, loader: Any) -> None:
        self.loader, self.owner = loader, Owner()
        self.passes = PassWatcher(loader, self.owner)

    @staticmethod
    @abstractmethod
    def accepts(value: object) -> bool: ...

    @abstractmethod
    def capture(self) -> dict[str, Any]:
        """The position, without drawing a number or starting an iterator."""

    @abstractmethod
    def recognize(self, state: Mapping[str, Any]) -> Mapping[str, Any] | None:
        """What `capture` returned, also from the loader's own state dict. None for anything else."""

    def obstacle(self, saved: Mapping[str, Any]) -> tuple[str, str] | None:
        """Why this state cannot be loaded at all, and the cure."""
        return None

    @abstractmethod
    def changes(self, saved: Mapping[str, Any]) -> list[str]:
        """Why a resume from this state would not be exact."""

    @abstractmethod
    def restore(self, saved: Mapping[str, Any]) -> None: ...


class HubStream(Bare):
    """Its state is the stream's own, with None for the position before an epoch has begun."""

    accepts = staticmethod(compat.is_hub_stream)
    _pending: hub.ReadOnce | None = None

    def capture(self) -> dict[str, Any]:
        pending = self._pending
        state = pending.copy() if pending and pending["epoch"] == self.loader.epoch else self.loader.state_dict()
        is_under_way = state["epoch"] == self.loader.epoch and not self.passes.is_over
        return state if is_under_way else {"epoch": self.loader.epoch, hub.POSITION: None}

    def recognize(self, state: Mapping[str, Any]) -> Mapping[str, Any] | None:
        return state if hub.is_position(state) else None

    def changes(self, saved: Mapping[str, Any]) -> list[str]:
        has_begun = hub.has_begun(saved)
        if has_begun and hub.has_shuffle_buffer(self.loader):
            return [f"the samples in its shuffle buffer are not saved, and will be missed. {CURE}"]
        flaw = Trial(self.loader, mid_epoch=has_begun).run()
        return [f"{flaw}. {CURE}"] if flaw else []

    def restore(self, saved: Mapping[str, Any]) -> None:
        self._pending = hub.ReadOnce(detached_copy(dict(saved)), taken=saved[hub.POSITION] is None)
        self.passes.reset()
        self.loader.set_epoch(saved["epoch"])
        self.loader.load_state_dict(self._pending)


class Nodes(Bare):
    """`torchdata.nodes.Loader`. Its state is the loader's own with one more key, or empty before the first iterator.

    Its `state_dict` would start an iterator, which then ignores a loaded position.
    """

    @staticmethod
    def accepts(value: object) -> bool:
        return compat.is_instance(value, "torchdata.nodes", "Loader")

    def capture(self) -> dict[str, Any]:
        pending = compat.NODES_PENDING_POSITION(self.loader)
        started = compat.NODES_ITERATOR(self.loader) is not None
        position = pending or (self.loader.state_dict() if started else {})
        return {**position, _IS_OVER: self.passes.is_over} if position else {}

    def recognize(self, state: Mapping[str, Any]) -> Mapping[str, Any] | None:
        return state if not state or state.keys() >= {"root", "num_yielded"} else None

    def changes(self, saved: Mapping[str, Any]) -> list[str]:
        if not saved:
            return []
        if hub.has_shuffle_buffer(self.loader):
            return [f"the samples in its stream's shuffle buffer are not saved, and will be missed. {CURE}"]
        flaw = Trial(_AsStream(self.loader)).run()
        return [f"{flaw}. {CURE}"] if flaw else []

    def restore(self, saved: Mapping[str, Any]) -> None:
        compat.NODES_REUSES_ITERATOR.set(self.loader, False)
        self.loader.load_state_dict({k: v for k, v in detached_copy(dict(saved)).items() if k != _IS_OVER} or None)
        self.passes.reset(has_ended=saved.get(_IS_OVER, False))
        if _IS_OVER in saved:
            self.passes.around_next = partial(_resume_nodes, is_over=saved[_IS_OVER])


def _resume_nodes(loader: Any, make: Callable[[], Any], *, is_over: bool) -> Any:
    """By itself the loader would take a stop on the last batch and one after the epoch for the same."""
    restarts, loader.restart_on_stop_iteration = loader.restart_on_stop_iteration, False
    try:
        if is_over:
            with preserved():
                next(make(), None)  # Some nodes count an epoch only once it has been read from.
        return make()
    finally:
        loader.restart_on_stop_iteration = restarts


class _AsStream:
    """The nodes without their loader, which would begin the next epoch where a short one has ended."""

    def __init__(self, loader: Any) -> None:
        self.root, self._position = loader.root, None

    def __iter__(self) -> Iterator[Any]:
        self.root.reset(self._position)
        yield from self.root

    def state_dict(self) -> Any:
        return self.root.state_dict()

    def load_state_dict(self, state: Any) -> None:
        self._position = state
