"""Private names of torch's and torchdata's loaders."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from . import Private

GET_ITERATOR = Private("torch", "_get_iterator")
STATEFUL_ITERATOR = Private("torchdata", "_iterator")
_STATEFUL_GET_ITERATOR = Private("torchdata", "_get_iterator")
PENDING_POSITION = Private("torchdata", "next_iter_state")


def is_stateful_position(state: Mapping[str, Any]) -> bool:
    """Whether a `StatefulDataLoader` returned this from `state_dict()`."""
    return "_snapshot" in state or "_num_yielded" in state


def saved_workers(position: Mapping[str, Any]) -> int:
    return len(position["_snapshot"]["_worker_snapshots"]) if "_snapshot" in position else 0


def is_finished(position: Mapping[str, Any]) -> bool:
    return bool(position.get("_iterator_finished"))


def around_next_iterator(loader: Any, around: Callable[[Callable[[], Any]], Any] | None) -> None:
    """Have a `StatefulDataLoader` get its next iterator, and that one alone, from `around(make)`. None undoes it."""

    def once() -> Any:
        around_next_iterator(loader, None)
        return around(_STATEFUL_GET_ITERATOR(loader)) if around else None

    vars(loader).pop(_STATEFUL_GET_ITERATOR.name, None)
    if around is not None:
        _STATEFUL_GET_ITERATOR.set(loader, once)
