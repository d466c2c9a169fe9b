"""Writing saved values into live tensors."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._format.lazy import ComputedTensor, LazyTensor, fill, realize
from .._format.tensors import copy_overlap, local_part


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
