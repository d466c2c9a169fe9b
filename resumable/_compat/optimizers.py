"""The insides of torch's optimizers and schedulers."""

from types import SimpleNamespace
from typing import Any

import torch

from . import Private

_HOOKS = {
    method: [Private("torch", f"_optimizer_{method}_{when}_hooks") for when in ("pre", "post")]
    for method in ("state_dict", "load_state_dict")
}
# A scheduler sets the first on its optimizer's `step`, which then sets the second on the optimizer.
_SCHEDULED, _CALLED = "_wrapped_by_lr_sched", "_opt_called"

first_step = Private("torch", "_initial_step")
closed_form_rates = Private("torch", "_get_closed_form_lr")
step_count = Private("torch", "_step_count")
last_rates = Private("torch", "_last_lr")
members = Private("torch", "_schedulers")
milestones = Private("torch", "_milestones")
scale_function = Private("torch", "_scale_fn_custom")
phases = Private("torch", "_schedule_phases")
# Set and cleared within a call, so never state.
TRANSIENT = frozenset({"_is_initial", "_get_lr_called_within_step", "_step_supports_amp_scaling", _CALLED})


def has_hooks(optimizer: object, method: str) -> bool:
    """Wrappers often skip torch's constructor, and so have no tables. A new optimizer shows whether they moved."""
    if not all(hasattr(optimizer, table.name) for table in _HOOKS[method]):
        optimizer = torch.optim.Optimizer([torch.zeros(1)], {})
    return any(table(optimizer) for table in _HOOKS[method])


def run_step_hooks(optimizer: object) -> None:
    """A class's `step` runs none until torch has built one of its objects."""
    Private("torch", "_patch_step_function")(optimizer)()


def has_scheduler(optimizer: torch.optim.Optimizer) -> bool:
    return hasattr(optimizer.step, _SCHEDULED)


def stepped_under_scheduler(optimizer: object) -> bool:
    return getattr(optimizer, _CALLED, False)


def mark_stepped(optimizer: object) -> None:
    """Or its scheduler's first step in this process warns that it has come before the optimizer's."""
    vars(optimizer)[_CALLED] = True


def stand_in_optimizer(groups: list[dict[str, object]], defaults: object) -> SimpleNamespace:
    """Enough of an optimizer for a scheduler to write to."""
    step = SimpleNamespace(**{_SCHEDULED: True})
    return SimpleNamespace(param_groups=groups, defaults=defaults, step=step, **{_CALLED: True})


_STEP_HOOKS = [Private("torch", f"_optimizer_step_{when}_hooks") for when in ("pre", "post")]


def takes_step_hooks(optimizer: object) -> bool:
    """False for a wrapper that has skipped torch's constructor, even if it shows the tables of the one it wraps."""
    return isinstance(optimizer, torch.optim.Optimizer) and all(table.name in vars(optimizer) for table in _STEP_HOOKS)


def add_step_hooks(optimizer: torch.optim.Optimizer, before: Any, after: Any) -> None:
    """Unless it has them. `before` goes ahead of the user's hooks, which may write to the parameters."""
    first, last = (table(optimizer) for table in _STEP_HOOKS)
    if before not in first.values():
        first.move_to_end(optimizer.register_step_pre_hook(before).id, last=False)
    if after not in last.values():
        optimizer.register_step_post_hook(after)


def remove_step_hooks(optimizer: torch.optim.Optimizer, before: Any, after: Any) -> None:
    """The garbage collector may call this while a step runs through a table, so one with other hooks is left as is."""
    for table, hook in zip(_STEP_HOOKS, (before, after), strict=True):
        if list(table(optimizer).values()) == [hook]:
            table(optimizer).clear()
