"""Giving tensors on the meta device memory on the CPU, for a load to fill."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

import torch
from torch import Tensor, nn

from ..._format.lazy import Transfer
from ..._format.tensors import is_sharded
from ..._plan.plan import Plan, Step


def plan_materializing(plan: Plan, entry: str, needed: Mapping[str, Tensor], filled: Iterable[object]) -> None:
    """Each of the `needed` tensors that is on the meta device must be among those that the load fills whole."""
    empty = {name: tensor for name, tensor in needed.items() if tensor.is_meta}
    if not empty:
        return
    fillable = {id(tensor) for tensor in filled if not is_sharded(tensor)}
    if names := [name for name, tensor in empty.items() if id(tensor) not in fillable]:
        cure = "make it on a real device, or give it memory and its values before the load"
        plan.refuse(entry, "on the meta device, and the checkpoint cannot fill it", cure, names=names)
    swapped: list[tuple[Tensor, Tensor]] = []

    def prepare() -> list[Transfer]:
        # Swapped rather than replaced, so that ties and optimizers keep pointing at it.
        for tensor in dict.fromkeys(empty.values()):
            real = torch.empty_like(tensor, device="cpu")
            real = nn.Parameter(real, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else real
            real.__class__, real.requires_grad = type(tensor), tensor.requires_grad
            vars(real).update(vars(tensor))
            torch.utils.swap_tensors(tensor, real)
            swapped.append((tensor, real))
        return []

    def abandon() -> None:
        while swapped:
            torch.utils.swap_tensors(*swapped.pop())

    plan.steps.append(Step(entry, swapped.clear, prepare, abandon))
