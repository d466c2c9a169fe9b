"""`torchdata.nodes.Loader`, whose `state_dict` starts an iterator that then ignores a loaded position."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from ..._compat import loaders as compat
from ..._format.tree import detached_copy
from ..hub_streams import has_shuffle_buffer
from .base import CURE, Bare
from .trial import Trial


class Nodes(Bare):
    """Its state is the loader's own, or empty before the first iterator."""

    @staticmethod
    def accepts(value: object) -> bool:
        return compat.is_instance(value, "torchdata.nodes", "Loader")

    def capture(self) -> dict[str, Any]:
        pending = compat.NODES_PENDING_POSITION(self.loader)
        started = compat.NODES_ITERATOR(self.loader) is not None
        return pending or (self.loader.state_dict() if started else {})

    def recognize(self, state: Mapping[str, Any]) -> Mapping[str, Any] | None:
        return state if not state or state.keys() >= {"root", "num_yielded"} else None

    def changes(self, saved: Mapping[str, Any]) -> list[str]:
        if not saved:
            return []
        if has_shuffle_buffer(self.loader):
            return [f"the samples in its stream's shuffle buffer are not saved, and will be missed. {CURE}"]
        flaw = Trial(_AsStream(self.loader)).run()
        return [f"{flaw}. {CURE}"] if flaw else []

    def restore(self, saved: Mapping[str, Any]) -> None:
        compat.NODES_REUSES_ITERATOR.set(self.loader, False)
        self.loader.load_state_dict(detached_copy(dict(saved)) or None)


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
