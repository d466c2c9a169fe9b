"""The settings in parameter groups: as they were built, as they are, and writing them back in place.

The built value is the one seen when the optimizer was registered, or `initial_lr` for a scheduled rate. If it had
stepped by then, a built rate or momentum may be unknown. That is no conflict, and the saved value wins unless the code
is preferred.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from ..._compat.modules import write_count
from ..._format.tree import as_builtin, detached_copy, equivalent, leaves
from .merge import CODE_KEYS, MOVING_KEYS, UNSCHEDULED_RATE, Built
from .parts import Part, counts_steps, is_code


def settings_of(group: Mapping[str, Any], to_saved: Callable[[Any], Any] = lambda value: value) -> dict[str, Any]:
    """A copy of what a checkpoint has a say in."""
    return detached_copy({key: to_saved(v) for key, v in group.items() if key not in CODE_KEYS and not is_code(v)})


class Origins:
    """Remembers how an optimizer was built: each group's settings, from the first time that it is seen."""

    def __init__(self, outer: Part) -> None:
        states = (state for part in outer.walk() if not part.builtin for state in part.state.values())
        self._constructed = {id(state): _fingerprint(state) for state in states if not counts_steps(state)}
        self._code: dict[object, Built] = {}
        self._loaded: dict[object, Built] = {}
        self._first_rates: dict[object, Any] = {}

    @staticmethod
    def _key(part: Part, group: Mapping[str, Any], index: int) -> object:
        # Not the dict's identity, which torch's own load_state_dict changes.
        return type(part.stepper), id(group["params"][0]) if group["params"] else index

    def knows_all_groups(self, outer: Part) -> bool:
        return all(self._key(p, group, i) in self._code for p in outer.walk() for i, group in enumerate(p.groups))

    def observe(self, outer: Part, to_saved: Callable[[Any], Any], *, again: bool = False) -> None:
        """With `again`, groups that have not been used yet are taken as they are now: a scheduler has been added."""
        for part in outer.walk():
            keys = [self._key(part, group, index) for index, group in enumerate(part.groups)]
            stepped = part.has_stepped()
            for key, group in zip(keys, part.groups, strict=True):
                if key not in self._code or (again and not stepped and key not in self._loaded):
                    settings = settings_of(group, to_saved)
                    # Other packages also keep counters in their groups.
                    moving = (MOVING_KEYS if part.builtin else settings) if stepped else ()
                    doubtful = [k for k in moving if not equivalent(settings.get(k), to_saved(part.defaults.get(k)))]
                    self._code[key] = Built.of(settings, doubtful)
                    self._first_rates[key] = None if "lr" in doubtful else self._code[key].values.get("lr")

    def code(self, part: Part, index: int) -> Built:
        """As the running code built the group."""
        group = part.groups[index]
        built = self._code[self._key(part, group, index)]
        if "initial_lr" in group and self._key(part, group, index) not in self._loaded:
            built.values["lr"] = detached_copy(as_builtin(group["initial_lr"]))
            built.unknown.discard("lr")
        return built

    def origin(self, part: Part, index: int) -> Built:
        """What the group's current values descend from: the checkpoint's built values, where those won a load."""
        key = self._key(part, group := part.groups[index], index)
        built, first = self._loaded.get(key) or self.code(part, index), self._first_rates.get(key)
        is_rebased = "initial_lr" in group and first is not None and not equivalent(first, built.values.get("lr"))
        return Built(built.values | {UNSCHEDULED_RATE: first}, built.unknown) if is_rebased else built

    def constructed(self, part: Part) -> dict[Any, Any]:
        """State that a constructor made and no step has touched, which is what "fresh" means for that optimizer."""
        made = self._constructed
        return {key: s for key, s in part.state.items() if id(s) in made and made[id(s)] == _fingerprint(s)}

    def loaded(self, part: Part, index: int, built: Built) -> None:
        self._loaded[self._key(part, part.groups[index], index)] = built


def _fingerprint(state: Any) -> list[Any]:
    """Changes when a value is replaced or written to."""
    return [
        (id(v), write_count(v)) if isinstance(v, Tensor) and not v.is_inference() else id(v) for _, v in leaves(state)
    ]


def write_setting(group: dict[str, Any], key: str, value: Any) -> None:
    """Set an option. Whether it is a tensor is the code's choice, and a tensor keeps its identity."""
    group[key] = _adapted(group[key], value) if key in group else value


def _adapted(live: Any, value: Any) -> Any:
    if isinstance(live, tuple) and isinstance(value, (tuple, list)) and len(live) == len(value):
        return tuple(map(_adapted, live, value))
    if isinstance(live, Tensor) and not isinstance(live, torch.nn.Parameter) and live.numel() == 1:
        number = isinstance(value, (int, float)) or (isinstance(value, Tensor) and value.shape == live.shape)
        if number and live.is_floating_point():
            live.detach().copy_(torch.as_tensor(value, dtype=live.dtype, device="cpu"))  # MPS takes no float64.
            return live
    return value
