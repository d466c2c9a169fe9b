"""What DDP and FSDP2 carry from one pass to the next, outside any state dict."""

from __future__ import annotations

from functools import partial
from itertools import chain, repeat

from torch import nn
from torch.distributed import ProcessGroup
from torch.nn.parallel import DistributedDataParallel

from ..._compat.distributed import drop_held_gradients, holds_gradients, hook_states
from ..._compat.modules import has_rebuilt_buckets
from ..._plan.plan import Plan, Step
from ..base import Live, is_named
from ..gradients import capture_grads

_NO_SYNC, _NO_GRAD = "no_sync", "no_grad"


def _ddps(root: nn.Module) -> list[DistributedDataParallel]:
    return [module for module in root.modules() if isinstance(module, DistributedDataParallel)]


def _fsdps(root: nn.Module) -> list[nn.Module]:
    return [module for module in root.modules() if is_named(module, "FSDPModule")]


def _finds_unused(ddp: DistributedDataParallel) -> bool:
    """Such a DDP also keeps its buckets. Any other lays them out anew after a process's first step."""
    return ddp.find_unused_parameters and not ddp.static_graph


def lost_by_wrappers(root: nn.Module, live: Live) -> dict[str, str]:
    """For the `lost` of a saved module."""
    if any(map(holds_gradients, _fsdps(root))):
        return {"": "had gradients that FSDP had not reduced yet; save after a backward pass that syncs them"}
    for ddp in _ddps(root):
        for state in hook_states(ddp):
            is_saved = any(entry.value is state for entry in live.entries.values()) and _finds_unused(ddp)
            if not is_saved and not isinstance(state, (type(None), ProcessGroup, int, float, str)):
                return {
                    "": f"its communication hook had a {type(state).__name__}, which cannot be restored; make that an "
                    "entry, with resumable.register, and give DDP find_unused_parameters=True to keep its buckets"
                }
    return {}


def unsynced_passes(root: nn.Module) -> list[str]:
    """For each DDP, why its last pass did not sync, or "" if it did. Empty if all did."""

    def reason(ddp: DistributedDataParallel) -> str:
        if ddp.require_forward_param_sync:
            return ""
        unused = capture_grads(dict(ddp.named_parameters()), None).grads
        return _NO_SYNC if any(grad is not None for grad in unused.values()) else _NO_GRAD

    reasons = list(map(reason, _ddps(root)))
    return reasons if any(reasons) else []


def plan_wrappers(plan: Plan, entry: str, root: nn.Module, unsynced: list[str], live: Live) -> None:
    ddps = _ddps(root)
    # With two ranks the order of a sum cannot matter.
    if any(ddp.process_group.size() > 2 and not _finds_unused(ddp) and not has_rebuilt_buckets(ddp) for ddp in ddps):
        detail = (
            "DDP sums its first gradients in another order than later ones, so the last bits may differ from an "
            "unbroken run's; find_unused_parameters=True keeps one order"
        )
        plan.note("rounding", entry, "", detail)
    for ddp, reason in zip(ddps, chain(unsynced, repeat("")), strict=False):
        # Without a group one rank may be loading alone, and would then be out of step with the others.
        if live.group is not None or reason == _NO_SYNC:
            plan.steps.append(Step(entry, partial(_go_on_after, ddp, reason), last=True))
    plan.steps += [Step(entry, partial(drop_held_gradients, module)) for module in _fsdps(root)]


def _go_on_after(ddp: DistributedDataParallel, reason: str) -> None:
    ddp.require_forward_param_sync = not reason  # Whether the next pass begins with rank 0's buffers.
    if reason == _NO_SYNC and _finds_unused(ddp):
        # It reduces only the gradients that it has seen arrive in this window, so each arrives once more.
        for parameter in ddp.parameters():
            if parameter.requires_grad and (grad := parameter.grad) is not None and (grad.is_sparse or grad.any()):
                parameter.grad = None
                parameter.backward(grad)
                parameter.grad = grad
