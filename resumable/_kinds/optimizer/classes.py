"""What torch's own optimizers keep, and whether saved state belongs to the live class."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ..._format.snapshot import SavedOptimizer
from .parts import Part

_ADAM = {"exp_avg", "exp_avg_sq"}
_REQUIRED_STATE = {
    "Adadelta": {"square_avg", "acc_delta"},
    "Adagrad": {"sum"},
    "Adam": _ADAM,
    "AdamW": _ADAM,
    "Adamax": {"exp_avg", "exp_inf"},
    "ASGD": {"ax"},
    "LBFGS": {"func_evals"},
    "Muon": {"momentum_buffer"},
    "NAdam": {*_ADAM, "mu_product"},
    "RAdam": _ADAM,
    "RMSprop": {"square_avg"},
    "Rprop": {"prev", "step_size"},
    "SGD": {"momentum_buffer"},
    "SparseAdam": _ADAM,
}
# Options that give an optimizer's class away.
_TELLING = {"amsgrad", "dampening", "rho", "centered", "lr_decay", "etas", "lambd", "history_size", "momentum_decay"}
_TELLING |= {"beta2_decay", "ns_steps", "betas"}


def other_class(saved: SavedOptimizer, part: Part) -> str | None:
    """How the saved optimizer's class differs from the live one's, if it does."""
    live = part.type.rpartition(".")[2]
    if saved.type is not None:
        module, _, name = saved.type.rpartition(".")
        if name != live:
            return f"{name} saved, {live} here"
        # Classes move between modules, but torch's Adafactor is not another package's.
        return (
            f"{saved.type} saved, {part.type} here" if module and module.startswith("torch.") != part.builtin else None
        )
    options = {key for group in saved.groups for key in group["settings"]}
    known = {*part.defaults, *(key for group in part.groups for key in group)}
    if strange := sorted(options & _TELLING - known):
        return f"the saved optimizer has {', '.join(strange)}, which {live} does not"
    if not part.builtin:
        return None
    for state in saved.state.values():
        if lacking := sorted(_REQUIRED_STATE.get(live, set()).difference(state if isinstance(state, Mapping) else ())):
            return f"the saved state lacks {', '.join(lacking)}, which {live} needs"
    decoupled = {group["settings"].get("decoupled_weight_decay") for group in saved.groups} - {None}
    decouples_here = live == "AdamW" or bool(part.defaults.get("decoupled_weight_decay"))
    if live in ("Adam", "AdamW") and decoupled == {not decouples_here}:
        return f"{'AdamW' if True in decoupled else 'Adam'} saved, {live} here"
    return None


def complete_state(part: Part, parameter: Tensor, group: Mapping[str, Any]) -> None:
    """Add the state that torch makes only in a constructor or on a first step, which a resumed run is past."""
    if isinstance(part.stepper, torch.optim.Adagrad) and not part.state.get(parameter):
        value = group["initial_accumulator_value"]
        step = torch.zeros((), device=parameter.device if group.get("fused") else "cpu")
        fill = complex(value, value) if parameter.is_complex() else value
        part.state[parameter] = {"step": step, "sum": torch.full_like(parameter.detach(), fill)}
    state = part.state.get(parameter)
    if not state or not part.builtin:
        return
    if group.get("amsgrad") and "exp_avg_sq" in state and "max_exp_avg_sq" not in state:
        state["max_exp_avg_sq"] = state["exp_avg_sq"].clone()
    if isinstance(part.stepper, torch.optim.RMSprop):
        for option, key in (("momentum", "momentum_buffer"), ("centered", "grad_avg")):
            if group[option] and key not in state:
                state[key] = torch.zeros_like(state["square_avg"])
    counted_in_tensors = not isinstance(part.stepper, (torch.optim.SparseAdam, torch.optim.LBFGS))
    for key in ("step", "mu_product", "eta", "mu"):
        if counted_in_tensors and isinstance(state.get(key), (int, float)):  # Older versions kept plain numbers.
            on_device = group.get("fused") or group.get("capturable") or key in ("eta", "mu")
            state[key] = torch.tensor(float(state[key]), device=parameter.device if on_device else "cpu")
        elif not counted_in_tensors and isinstance(state.get(key), Tensor):
            state[key] = int(state[key])
