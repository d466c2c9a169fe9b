"""Giving tensors on the meta device memory on the CPU, for a load to fill."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

import torch
from torch import Tensor

from ..._compat.modules import is_swappable, swap_contents
from ..._errors import MismatchError
from ..._format.lazy import Transfer
from ..._format.tensors import is_sharded
from ..._plan.plan import Plan, Step
from ..._report import join_name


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
        for tensor, name in {tensor: name for name, tensor in empty.items()}.items():
            if not is_swappable(tensor):
                raise MismatchError(
                    f"{join_name(entry, name)} is on the meta device, and a view or a computed tensor refers to it. "
                    'Call to_empty(device="cpu") before the load. Nothing was changed.'
                )
            # Swapped rather than replaced, so that ties and optimizers keep pointing at it.
            real = torch.empty_like(tensor, device="cpu", requires_grad=tensor.requires_grad)
            swap_contents(tensor, real)
            swapped.append((tensor, real))
        return []

    def abandon() -> None:
        while swapped:
            swap_contents(*swapped.pop())

    plan.steps.append(Step(entry, swapped.clear, prepare, abandon))
