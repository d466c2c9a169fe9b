"""Writing saved values into live tensors, and giving those on the meta device memory for that."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from .._compat.modules import is_swappable, swap_contents
from .._errors import MismatchError
from .._format.lazy import ComputedTensor, LazyTensor, Transfer, fill, realize
from .._format.tensors import copy_overlap, is_sharded, local_part
from .._plan.plan import Plan, Step
from .._report import join_name


def copy_into(pairs: Sequence[tuple[LazyTensor | Tensor, Tensor]]) -> None:
    """Overwrite live tensors. Sparse and quantized values, which are never lazy, come as tensors."""
    dense = []
    for value, target in pairs:
        if isinstance(value, LazyTensor) and target.layout == torch.strided:
            if not target.is_contiguous() and 0 in target.stride():  # Expanded, so its elements share memory.
                target.data = target.data.contiguous()
            dense.append((value, target))
        else:
            with torch.no_grad():
                source = realize(value)
                target.copy_(source.to_dense() if target.layout == torch.strided and source.is_sparse else source)
    fill(dense)


def overlay(live: Tensor, saved: Any) -> LazyTensor:
    """The live tensor's values, with the saved ones wherever both have an index."""

    def compute() -> Tensor:
        # Of a sharded tensor only the local part is filled in, and only that part is used.
        result = torch.zeros(live.shape, dtype=live.dtype, device="cpu")
        local, start = local_part(live)
        if local.numel() and not local.is_meta:
            result[tuple(slice(first, first + size) for first, size in zip(start, local.shape, strict=True))] = (
                local.cpu()
            )
        copy_overlap(result, realize(saved).to_dense())
        return result

    return ComputedTensor(live.shape, live.dtype, compute)


def shaped_like(live: Tensor, saved: Any) -> LazyTensor:
    return ComputedTensor(live.shape, saved.dtype, lambda: realize(saved).reshape(live.shape))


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
