"""The insides of torch's optimizers and schedulers."""

from types import SimpleNamespace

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


def has_scheduler(optimizer: torch.optim.Optimizer) -> bool:
    return hasattr(optimizer.step, _SCHEDULED)


def stepped_under_scheduler(optimizer: object) -> bool:
    return getattr(optimizer, _CALLED, False)


def stand_in_optimizer(groups: list[dict[str, object]], defaults: object) -> SimpleNamespace:
    """Enough of an optimizer for a scheduler to write to."""
    step = SimpleNamespace(**{_SCHEDULED: True})
    return SimpleNamespace(param_groups=groups, defaults=defaults, step=step, **{_CALLED: True})
