"""Anything with `state_dict` and `load_state_dict`."""

from __future__ import annotations

import copy
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch

from ..._format.snapshot import SavedObject, SavedValue
from ..._format.tree import detached_copy, identical, leaves
from ..._plan.plan import Plan, Step
from ..base import Entry, Live
from ..inplace import restore_containers
from ..rebuild import Rebuild
from .copies import Copies


def is_stateful(value: Any) -> bool:
    # An attribute dict may answer any name, so only its class is asked.
    owner = type(value) if isinstance(value, dict) else value
    return not isinstance(value, type) and all(
        callable(getattr(owner, m, None)) for m in ("state_dict", "load_state_dict")
    )


class StatefulEntry(Entry):
    kind = "object"

    accepts = staticmethod(is_stateful)

    def capture(self, live: Live) -> SavedObject:
        return SavedObject(self.value.state_dict(), type(self.value).__name__)

    def plan(self, plan: Plan, live: Live, saved: SavedObject | SavedValue, saved_name: str) -> None:
        state = saved.value if isinstance(saved, SavedValue) else saved.state
        current = _present_state(self.value)
        if isinstance(self.value, torch.amp.GradScaler) and bool(state) != bool(current):
            detail = (
                "was enabled when saved; its scale is dropped" if state else "was disabled when saved; starts fresh"
            )
            return plan.note("unused" if state else "missing", self.name, "", detail, warn=True)
        copies = Copies(plan, live, self.name)
        rebuild = Rebuild(plan, self.name, copies.follow(state, current), current, guides=copies.guides)
        step = Step(self.name, lambda: self.value.load_state_dict(rebuild()), backup=lambda: back_up(self.value))
        return plan.steps.append(step)


def _present_state(stateful: Any) -> Any:
    try:
        return stateful.state_dict()
    except Exception:  # Some have nothing to show before their first update.
        return None


def back_up(stateful: Any) -> Callable[[], None]:
    """The way back to the present state, even if the object's `load_state_dict` always raises."""
    state = _present_state(stateful)
    backup = detached_copy(state)
    tensors = [
        (t, b) for (_, t), (_, b) in zip(leaves(state), leaves(backup), strict=True) if isinstance(t, torch.Tensor)
    ]
    attributes = dict(getattr(stateful, "__dict__", {}))
    containers = [(item, copy.copy(item)) for item in attributes.values() if type(item) in (dict, list)]

    def restore() -> None:
        with suppress(Exception):
            stateful.load_state_dict(detached_copy(backup))
        if hasattr(stateful, "__dict__"):
            containers.append((vars(stateful), attributes))
        restore_containers(containers)
        with torch.no_grad():
            for tensor, value in tensors:
                if tensor.shape == value.shape:
                    tensor.copy_(value)
        if not identical(_present_state(stateful), backup):
            raise RuntimeError("its earlier state could not be put back")

    return restore
