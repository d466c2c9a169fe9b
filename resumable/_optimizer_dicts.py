"""Replacements for `optimizer.state_dict()` and `optimizer.load_state_dict()` that go by name."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from torch import nn

from ._distributed.group import Group
from ._errors import UnsupportedError
from ._format.lazy import as_lazy
from ._format.snapshot import SavedValue, Snapshot
from ._kinds import AfterWeights, Live
from ._kinds.module.entry import ModuleEntry
from ._kinds.optimizer.entry import OptimizerEntry
from ._kinds.optimizer.nameless import is_torch_layout
from ._kinds.weights import Weights
from ._load import carry_out
from ._load.planning import fitting, plan_training
from ._plan.options import Options
from ._plan.plan import Binding
from ._report import LoadReport


def _pair(optimizer: Any, model: nn.Module) -> tuple[OptimizerEntry, Live]:
    if not OptimizerEntry.accepts(optimizer) or not ModuleEntry.accepts(model):
        raise TypeError(
            f"Expected an optimizer and a module, not {type(optimizer).__name__} and {type(model).__name__}."
        )
    entry = OptimizerEntry("optimizer", optimizer, is_held=False)
    return entry, Live({"model": ModuleEntry("model", model), "optimizer": entry})


def optimizer_state_dict(optimizer: Any, model: nn.Module) -> dict[str, Any]:
    """`optimizer.state_dict()`, with each parameter's name in `model` under `param_names`. Torch loads it too."""
    entry, live = _pair(optimizer, model)
    state = optimizer.state_dict()
    if not is_torch_layout(state):
        raise UnsupportedError(f"{type(optimizer).__name__} has a layout of its own. Save it in a ResumableState.")
    groups = []
    for index, (group, packed) in enumerate(zip(entry.part.groups, state["param_groups"], strict=True)):
        names = [live.parameters.names(parameter)[:1] for parameter in group["params"]]
        if not all(names):
            raise UnsupportedError(
                f"Parameter {names.index([])} of group {index} is not in the model, so it has no name. Pass a module "
                "that holds them all, such as an nn.ModuleDict, or save with a ResumableState."
            )
        groups.append({**packed, "param_names": [name.removeprefix("model/") for (name,) in names]})
    return {**state, "param_groups": groups}


def load_optimizer_state_dict(
    optimizer: Any, saved: Mapping[str, Any], model: nn.Module, *, order: Sequence[str] | None = None
) -> LoadReport:
    """Load an optimizer's state dict by name. Saved settings win, as in torch.

    State without `param_names` is matched by `order` if that is given, else by position if every shape agrees, else
    by unique shapes. What stays ambiguous starts fresh, with a warning. You are also warned if the optimizer's
    order and the model's both fit, and differ.
    """
    options, snapshot = Options.parse(prefer="checkpoint", order=order), Snapshot({})
    bindings = {"optimizer": Binding("optimizer", SavedValue(as_lazy(saved)))}
    plan = plan_training(AfterWeights(options, _pair(optimizer, model)[1], bindings, foreign=True, weights=Weights()))
    carry_out(fitting(plan, snapshot.name), snapshot, Group())
    return plan.report()
