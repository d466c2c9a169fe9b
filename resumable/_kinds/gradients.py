"""Which gradients the rest of a run depends on, and putting them back.

Importing this module gives all of torch's optimizers a hook that marks each gradient after a step. It has to be there
before a state is, since a state may be built after the step that it saves.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any
from weakref import WeakSet, ref

import numpy as np
import torch
from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.hooks import unserializable_hook
from torch.utils.weak import WeakIdKeyDictionary

from .._compat.modules import USE_MARK, view_base, write_count
from .._format.lazy import LazyTensor, fill
from .._format.tensors import is_raw, is_sharded
from .inplace import overlay

# What the loop does with a gradient between two steps. Plain text, as a mark may be pickled with its tensor.
_REPLACES, _ZEROES, _ADDS_TO = "replaces", "zeroes", "adds to"
_UNMARKED: tuple[int, str, dict[int, int]] = (0, "", {})
_ALIGNMENT = 64
_stepped: WeakSet[torch.optim.Optimizer] = WeakSet()
# By gradient, whether a backward pass found the last step's values in it. A tensor, so that no device is waited for.
_left_uncleared = WeakIdKeyDictionary()


def _mark_used(optimizer: torch.optim.Optimizer, args: object, kwargs: object) -> None:
    """A mark is the gradient's count of writes, the loop's habit, and the count at each optimizer's last step."""
    if torch.compiler.is_compiling():  # Unmarked gradients are stored, which costs only room.
        return
    grads = {p: grad for group in optimizer.param_groups for p in group["params"] if (grad := grad_of(p)) is not None}
    counts = {parameter: getattr(grad, USE_MARK, _UNMARKED)[2] for parameter, grad in grads.items()}
    # One step does not show the habit, and zeros suit a loop that replaces its gradients too.
    keeps = optimizer not in _stepped or any(id(optimizer) in at_steps for at_steps in counts.values())
    _stepped.add(optimizer)
    for parameter, grad in grads.items():
        count, before = write_count(grad), counts[parameter].get(id(optimizer))
        habit = _ZEROES if keeps else _REPLACES
        if before is not None and count - before < 2:  # Zeroing and adding would be two writes.
            habit = _ADDS_TO
        if before is not None and grad not in _left_uncleared:  # Two may also be adding and clipping.
            _look_at_next_backward(parameter, grad)
        setattr(grad, USE_MARK, (count, habit, {**counts[parameter], id(optimizer): count}))


def _look_at_next_backward(parameter: Tensor, grad: Tensor) -> None:
    """Find out, once, whether the loop has cleared this gradient by the time that the next one is added to it."""
    _left_uncleared[grad] = False
    if not parameter.requires_grad or is_sharded(grad) or grad.layout != torch.strided or grad.is_meta:
        return
    owner = ref(parameter)

    def look(_: Tensor) -> None:
        handle.remove()
        if (present := getattr(owner(), "grad", None)) is not None:
            _left_uncleared[present] = present.any()

    handle = parameter.register_hook(unserializable_hook(look))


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
            lost[name] = (
                "had a gradient that the next step would use, which grads=False dropped; leave that argument out"
            )
    return stored, lost


def _habit_if_used(grad: Tensor) -> str | None:
    """None if it has been written to since the last step, or if the next step is known to use it again."""
    mark = getattr(grad, USE_MARK, None) or getattr(view_base(grad), USE_MARK, None)  # Or its fused buffer's.
    return mark[1] if mark and mark[0] == write_count(grad) and not _left_uncleared.get(grad) else None


def _is_zero(grad: Tensor) -> bool:
    """Never for a sharded one, on which the ranks could disagree."""
    return not is_sharded(grad) and grad.layout == torch.strided and not grad.is_meta and not grad.any()


def restore_grad(tensor: Tensor, saved: Any, *, zeros: bool = False) -> None:
    """Give a parameter its saved gradient, or rid it of one that belongs to the run being abandoned."""
    grad = grad_of(tensor)
    dense = grad if grad is not None and grad.layout == torch.strided else None
    dtype = getattr(tensor, "grad_dtype", tensor.dtype) or getattr(saved, "dtype", tensor.dtype)  # None allows any.
    if isinstance(saved, Tensor):  # Sparse.
        tensor.grad = saved.to(tensor.device, dtype, copy=True) if saved.shape == tensor.shape else None
    elif isinstance(saved, LazyTensor):
        if dense is None:
            dense = tensor.grad = torch.empty_like(tensor.detach(), dtype=dtype)
        fill([(saved if saved.shape == dense.shape else overlay(dense.detach().zero_(), saved), dense)])
    elif dense is not None and (zeros or dense.untyped_storage().nbytes() > dense.nbytes):
        dense.detach().zero_()  # A view into a fused buffer or a DDP bucket has to stay one.
    else:
        tensor.grad = _zeros_like(tensor.detach(), dtype) if zeros else None


def _zeros_like(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Unlike torch's zeros, NumPy's take no time and no memory until they are written to."""
    if not is_raw(tensor) or not tensor.numel() or dtype != tensor.dtype:
        return torch.zeros_like(tensor, dtype=dtype)
    block = np.zeros(tensor.nbytes + _ALIGNMENT, np.uint8)
    aligned = block[-block.ctypes.data % _ALIGNMENT :][: tensor.nbytes]
    return torch.from_numpy(aligned).view(tensor.dtype).view(tensor.shape).detach()
