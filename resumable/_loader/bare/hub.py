"""A stream of the `datasets` library, which the loop iterates by itself."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ..._format.tree import detached_copy, leaves, map_children
from ..hub_streams import has_shuffle_buffer, is_hub_stream
from .base import CURE, Bare
from .trial import Trial

_POSITION = "examples_iterable"


class HubStream(Bare):
    """Its state is the stream's own, with None for the position before an epoch has begun."""

    accepts = staticmethod(is_hub_stream)
    _pending: _Once | None = None

    def capture(self) -> dict[str, Any]:
        pending = self._pending
        state = pending.copy() if pending and pending["epoch"] == self.loader.epoch else self.loader.state_dict()
        return state if state["epoch"] == self.loader.epoch else {"epoch": self.loader.epoch, _POSITION: None}

    def recognize(self, state: Mapping[str, Any]) -> Mapping[str, Any] | None:
        return state if _is_position(state) else None

    def changes(self, saved: Mapping[str, Any]) -> list[str]:
        has_begun = _has_begun(saved)
        if has_begun and has_shuffle_buffer(self.loader):
            return [f"the samples in its shuffle buffer are not saved, and will be missed. {CURE}"]
        flaw = Trial(self.loader, mid_epoch=has_begun).run()
        return [f"{flaw}. {CURE}"] if flaw else []

    def restore(self, saved: Mapping[str, Any]) -> None:
        self._pending = _Once(detached_copy(dict(saved)), taken=saved[_POSITION] is None)
        self.loader.set_epoch(saved["epoch"])
        self.loader.load_state_dict(self._pending)


def _is_position(state: Mapping[str, Any]) -> bool:
    return state.keys() >= {"epoch", _POSITION}


def _has_begun(position: Mapping[str, Any]) -> bool:
    return any(isinstance(count, int) and count for _, count in leaves(position[_POSITION]))


def with_unread_positions(state: Any, loaded: Any) -> Any:
    """A resumed loader's state, put right: until a stream is read, it gives its start and not the loaded position."""
    if not (isinstance(state, dict) and isinstance(loaded, dict)):
        return state
    if _is_position(state):
        return state if _has_begun(state) else loaded
    return map_children(state, lambda key, part: with_unread_positions(part, loaded.get(key)))


def epochs_in(state: Any) -> list[int]:
    """The epoch of each `datasets` stream whose position is in a loader's state."""
    if not isinstance(state, dict):
        return []
    return [state["epoch"]] if _is_position(state) else [epoch for part in state.values() for epoch in epochs_in(part)]


def for_one_pass(state: Any, *, ended: bool) -> Any:
    """A loader's state, in which the position of each `datasets` stream can be read only once."""
    if not isinstance(state, dict):
        return state
    if _is_position(state):
        return _Once(state, taken=ended)  # A stream that has ended is not asked again in this pass.
    return map_children(state, lambda _, part: for_one_pass(part, ended=ended))


class _Once(dict[str, Any]):
    """A position that is gone once it has been read. The stream would start from it in every later pass too."""

    def __init__(self, position: Mapping[str, Any], *, taken: bool) -> None:
        super().__init__(position)
        self.taken = taken

    def __bool__(self) -> bool:
        return not self.taken

    def __getitem__(self, key: str) -> Any:
        self.taken |= key == _POSITION
        return super().__getitem__(key)
