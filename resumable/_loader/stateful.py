"""torchdata's `StatefulDataLoader`, saved and resumed without disturbing any generator."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping
from typing import Any

from torch.utils import data

from .._compat import loaders as compat
from .._format.tree import detached_copy
from .._generators import preserved
from .layout import Layout, differences
from .sampler_state import generator_states, restore_generators

_SHUFFLING = (data.RandomSampler, data.SubsetRandomSampler, data.WeightedRandomSampler)


def is_stateful(value: object) -> bool:
    """None can exist before torchdata is imported."""
    module = sys.modules.get("torchdata.stateful_dataloader")
    return module is not None and isinstance(value, getattr(module, "StatefulDataLoader", ()))


def capture(loader: Any) -> dict[str, Any]:
    # Without an iterator, state_dict() would make one, which draws a seed and starts workers.
    position = compat.PENDING_POSITION(loader) if compat.STATEFUL_ITERATOR(loader) is None else loader.state_dict()
    return {"position": position, "generators": generator_states(loader), "layout": Layout(loader).describe()}


def as_captured(state: object) -> dict[str, Any] | None:
    """What `capture` returned, also from the loader's own state dict. None for anything else."""
    if isinstance(state, Mapping) and state.keys() >= {"position", "generators", "layout"}:
        return dict(state)
    if isinstance(state, Mapping) and compat.is_stateful_position(state):
        return {"position": dict(state), "generators": {}, "layout": None}
    return None


saved_workers = compat.saved_workers


def changes(loader: Any, saved: Mapping[str, Any]) -> list[str]:
    """Why a resume from this state would not be exact."""
    layout, position = Layout(loader), saved["position"]
    causes = list(differences(saved["layout"], layout.describe()).values()) if saved["layout"] else []
    if position is None or compat.is_finished(position):
        return causes
    for sampler in layout.samplers:
        if isinstance(sampler, _SHUFFLING) and not hasattr(sampler, "state_dict"):
            causes.append(f"torch's {type(sampler).__name__} draws a new order (a ResumableLoader would not)")
    return [f"{' and '.join(causes)}; the rest of the epoch may repeat or miss samples"] if causes else []


def restore(loader: Any, saved: Mapping[str, Any]) -> None:
    # The iterator that takes up the position draws a seed and replays a shuffle, where the unbroken run drew
    # nothing. It cannot be made now: the loop may still have to call set_epoch().
    def without_drawing(make: Callable[[], Any]) -> Any:
        with preserved():
            iterator = make()
        restore_generators(loader, saved["generators"])
        return iterator

    loader.load_state_dict({})
    compat.PENDING_POSITION.set(loader, detached_copy(saved["position"]))
    restore_generators(loader, saved["generators"])
    compat.around_next_iterator(loader, None if saved["position"] is None else without_drawing)
