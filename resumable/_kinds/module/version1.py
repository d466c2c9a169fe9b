"""Non-persistent buffers as format version 1 stores them. Since then the walk does."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

from ..._graph.contents import fingerprints
from ..._graph.wrappers import clean_parameters
from ..._plan.plan import Plan, Step
from ..aliases import storage_of
from .layout import Buffers


def plan_non_persistent(
    plan: Plan, entry: str, buffers: Buffers, saved: Mapping[str, Any], weights: Mapping[str, Any], *, keep_dtype: bool
) -> None:
    """`saved` are those that had changed, and the attributes beside them, by live name. So are the `weights`."""
    live = {**dict(clean_parameters(buffers.root)), **buffers.persistent, **buffers.others} if saved else {}

    def has_parted(name: str) -> bool:
        """Whether the code builds it as one tensor with another, and training had replaced it."""
        twins = (other for other, tensor in live.items() if tensor is not None and tensor is buffers.others.get(name))
        return any(saved.get(other, weights.get(other)) is not saved[name] for other in twins)

    for name, value in saved.items():
        if isinstance(value, list):
            if buffers.has_room_for_attribute(name):
                plan.steps.append(Step(entry, partial(buffers.put_attribute, name, value[0])))
        elif has_parted(name):
            plan.steps.append(Step(entry, partial(buffers.put_apart, name, value)))
        elif name in buffers.others or buffers.has_room_for(name):
            put = partial(buffers.put, name, value, keep_dtype=keep_dtype, persistent=False)
            plan.steps.append(Step(entry, put))
        elif value is not None:
            plan.note("unexpected", entry, name, "a non-persistent buffer that is not here; dropped", warn=True)


def compare_constants(
    plan: Plan, entry: str, buffers: Buffers, saved: Mapping[str, str], restored: Callable[[], Iterable[object]]
) -> None:
    """`saved` are the fingerprints of the non-persistent buffers that were not stored, by live name.

    One that shares memory with something `restored` comes back with that.
    """
    live = fingerprints({name: buffers.others.get(name) for name in saved})
    differing = [name for name, text in live.items() if text != saved[name]]
    shared = set(map(storage_of, restored())) if differing else set()
    for name in differing:
        if storage_of(buffers.others[name]) not in shared:
            detail = "is not persistent, and differs from when it was saved; build it as before, or make it persistent"
            plan.note("unsaved", entry, name, detail, warn=True)
