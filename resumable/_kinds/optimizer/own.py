"""Optimizers with a `state_dict` or `load_state_dict` of their own.

State and groups are always restored directly, since torch's loader goes by position and casts. The optimizer's own
loader runs in between, for whatever else it keeps.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ..._compat.optimizers import has_hooks
from ..._errors import user_code
from ..._format.lazy import LazyTensor
from ..._format.tree import children, leaves
from ..._graph.undo import Undo, back_up, refill
from .parts import Part

_STANDARD = ("state", "param_groups")


def _overrides(part: Part, method: str) -> bool:
    optimizer = part.optimizer
    overridden = getattr(type(optimizer), method, None) is not getattr(torch.optim.Optimizer, method)
    return not part.partial and (overridden or has_hooks(optimizer, method))


def has_own_loader(part: Part) -> bool:
    return _overrides(part, "load_state_dict")


def own_state(part: Part) -> Any:
    """The optimizer's own state dict, if that holds more than state and groups."""
    if not _overrides(part, "state_dict"):
        return None
    state = part.optimizer.state_dict()
    return None if _is_standard(state, part) else state


def _is_standard(state: Any, part: Part) -> bool:
    """Whether a state dict has just what is in `state` and `param_groups` anyway."""
    if not isinstance(state, Mapping) or state.keys() != set(_STANDARD) or len(state["state"]) != len(part.state):
        return False
    pairs = [
        *zip(state["param_groups"], part.groups, strict=False),
        *zip(state["state"].values(), part.state.values(), strict=True),
    ]
    return all(
        a is b or not isinstance(a, Mapping) or {key for key in a if isinstance(key, str)} <= set(b) for a, b in pairs
    )


def split_extras(own: Any, covered: set[int]) -> tuple[dict[Any, Any], list[str]]:
    """What still applies when the parameters are no longer the same, and the names of what is lost.

    `covered` has the ids of the saved tensors that are restored by name anyway.
    """
    if not isinstance(own, Mapping) or own.keys() == set(_STANDARD):
        return {}, ["state_dict()"]
    free, lost = {}, []
    for key, value in own.items():
        tensors = [leaf for _, leaf in leaves(value) if isinstance(leaf, LazyTensor)]
        if key in _STANDARD:
            continue
        if children(value) is None and not (tensors and tensors[0].shape):
            free[key] = value
        elif any(id(tensor) not in covered for tensor in tensors) or (not tensors and not _is_optimizer_state(value)):
            lost += [str(key)] * bool(value)
    return free, lost


def _is_optimizer_state(value: Any) -> bool:
    return isinstance(value, Mapping) and "param_groups" in value


def run_own_loader(outer: Part, state: Any, layouts: Mapping[int, Sequence[Sequence[Tensor]]]) -> None:
    """Call `load_state_dict`, then undo its replacement of lists and dicts that others hold on to.

    `layouts` gives, by the id of a list of groups, the parameters as they were grouped when saved. Showing the
    optimizer that order lets whatever it keeps by position land on the right parameter.
    """
    parts = list(outer.walk())
    before = [(part, part.groups, list(part.groups), part.state) for part in parts]
    try:
        for _, groups, originals, _ in before:
            if (layout := layouts.get(id(groups))) is not None:
                group_of = {id(p): group for group in originals for p in group["params"]}
                groups[:] = [{**(group_of[id(ps[0])] if ps else originals[0]), "params": list(ps)} for ps in layout]
        with user_code():
            outer.optimizer.load_state_dict(state)
    finally:
        for part, _, originals, table in before:
            if not layouts:
                for original, replacement in zip(originals, part.groups, strict=False):
                    original.update({key: value for key, value in replacement.items() if key not in original})
            if part.state is not table:
                refill(table, dict(part.state))
        for part, groups, originals, table in before:
            groups[:] = originals
            for name, value in (("param_groups", groups), ("state", table)):
                if name in vars(part.optimizer):
                    vars(part.optimizer)[name] = value


def back_up_optimizer(outer: Part) -> Undo:
    """State tensors are replaced rather than overwritten, so references to them are backup enough."""
    own = own_state(outer)
    extras = [value for key, value in own.items() if key not in _STANDARD] if isinstance(own, Mapping) else []
    held = {id(leaf) for part in outer.walk() for _, leaf in leaves(part.state)}
    return back_up([outer.optimizer], (leaf for _, leaf in leaves(extras) if id(leaf) not in held))
