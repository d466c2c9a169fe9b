"""Which gradients the rest of a run depends on, and putting them back.

Importing this module gives all of torch's optimizers a hook that marks each gradient after a step. It has to be there
before a state is, since a state may be built after the step that it saves.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any
from weakref import WeakSet

import numpy as np
import torch
from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.optim.optimizer import register_optimizer_step_post_hook

from .._compat.modules import USE_MARK, view_base, write_count
from .._format.lazy import LazyTensor, fill
from .._format.tensors import is_raw, is_sharded
from .inplace import overlay

# What the loop does with a gradient between two steps. Plain text, as a mark may be pickled with its tensor.
_REPLACES, _ZEROES, _ADDS_TO = "replaces", "zeroes", "adds to"
_UNMARKED: tuple[int, str, dict[int, int]] = (0, "", {})
_ALIGNMENT = 64
_stepped: WeakSet[torch.optim.Optimizer] = WeakSet()


def _mark_used(optimizer: torch.optim.Optimizer, args: object, kwargs: object) -> None:
    """A mark is the gradient's count of writes, the loop's habit, and the count at each optimizer's last step."""
    if torch.compiler.is_compiling():  # Unmarked gradients are stored, which costs only room.
        return
    grads = [grad for group in optimizer.param_groups for grad in map(grad_of, group["params"]) if grad is not None]
    marks = [(grad, write_count(grad), getattr(grad, USE_MARK, _UNMARKED)[2]) for grad in grads]
    writes = [count - steps[id(optimizer)] if id(optimizer) in steps else None for _, count, steps in marks]
    # One step does not show the habit, and zeros suit a loop that replaces its gradients too.
    keeps = optimizer not in _stepped or any(since not in (None, 1) for since in writes)
    _stepped.add(optimizer)
    for (grad, count, steps), since in zip(marks, writes, strict=True):
        habit = _ADDS_TO if since == 1 else _ZEROES if keeps else _REPLACES  # Zeroing and adding would be two writes.
        setattr(grad, USE_MARK, (count, habit, {**steps, id(optimizer): count}))


register_optimizer_step_post_hook(_mark_used)


def grad_of(tensor: Tensor) -> Tensor | None:
    return tensor.grad if tensor.is_leaf and not is_lazy(tensor) else None


def capture_grads(tensors: Mapping[str, Tensor], grads: bool | None) -> tuple[dict[str, Tensor | None], dict[str, str]]:
    """The gradients to store, with None for zeros, and what is lost. `grads` is the argument of `save`.

    Zeros are not the same as no gradient: a layer that the next step leaves out is still decayed and moved.
    """
    stored: dict[str, Tensor | None] = {}
    lost = {}
    for name, tensor in tensors.items():
        if (grad := grad_of(tensor)) is None:
            continue
        habit = _habit_if_used(grad)
        if grads:
            stored[name] = grad
        elif habit == _ZEROES and grad.layout != torch.strided:  # Dense zeros would make the next one dense.
            stored[name] = torch.zeros_like(grad)
        elif habit == _ZEROES or (habit != _REPLACES and _is_zero(grad)):
            stored[name] = None
        elif habit != _REPLACES and grads is None:
            stored[name] = grad
        elif habit is None:
            lost[name] = "had a gradient that no step had used, which grads=False dropped; leave that argument out"
    return stored, lost


def _habit_if_used(grad: Tensor) -> str | None:
    """None if it has been written to since the last step. A view of a fused buffer goes by the buffer's mark."""
    mark = getattr(grad, USE_MARK, None) or getattr(view_base(grad), USE_MARK, None)
    return mark[1] if mark and mark[0] == write_count(grad) else None


def _is_zero(grad: Tensor) -> bool:
    """Never for a sharded one, on which the ranks could disagree."""
    return not is_sharded(grad) and grad.layout == torch.strided and not grad.is_meta and not grad.any()


def restore_grad(tensor: Tensor, saved: Any, *, zeros: bool = False) -> None:
    """Give a parameter its saved gradient, or rid it of one that belongs to the run being abandoned."""
    grad = grad_of(tensor)
    dense = grad if grad is not None and grad.layout == torch.strided else None
    if isinstance(saved, Tensor):  # Sparse.
        tensor.grad = saved.to(tensor.device, tensor.dtype, copy=True) if saved.shape == tensor.shape else None
    elif isinstance(saved, LazyTensor):
        if dense is None:
            dense = tensor.grad = torch.empty_like(tensor.detach())
        fill([(saved if saved.shape == dense.shape else overlay(dense.detach().zero_(), saved), dense)])
    elif dense is not None and (zeros or dense.untyped_storage().nbytes() > dense.nbytes):
        dense.detach().zero_()  # A view into a fused buffer or a DDP bucket has to stay one.
    else:
        tensor.grad = _zeros_like(tensor.detach()) if zeros else None


def _zeros_like(tensor: Tensor) -> Tensor:
    """Unlike torch's zeros, NumPy's take no time and no memory until they are written to."""
    if not is_raw(tensor) or not tensor.numel():
        return torch.zeros_like(tensor)
    block = np.zeros(tensor.nbytes + _ALIGNMENT, np.uint8)
    aligned = block[-block.ctypes.data % _ALIGNMENT :][: tensor.nbytes]
    return torch.from_numpy(aligned).view(tensor.dtype).view(tensor.shape).detach()
