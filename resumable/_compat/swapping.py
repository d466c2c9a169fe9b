"""Giving a tensor other contents, on another device, while it stays the same object."""

import torch
from torch import Tensor

from . import Private

# `torch.utils.swap_tensors` drops gradient hooks, and refuses a tensor with a weak reference, such as an LSTM's.
_swap = Private("torch", "_swap_tensor_impl")
_core = Private("torch", "_C")
_use_count = Private("torch", "_use_count")
_HOOKS = (Private("torch", "_backward_hooks"), Private("torch", "_post_accumulate_grad_hooks"))


def is_swappable(tensor: Tensor) -> bool:
    """Whether no view and no autograd graph refers to it."""
    return bool(_use_count(tensor)() == 1)


def swap_contents(tensor: Tensor, other: Tensor) -> None:
    """Each keeps its class and attributes, and `tensor` its gradient hooks. Both must be swappable."""
    _swap(_core(torch))(tensor, other)
    for hooks in _HOOKS:
        if hooks(tensor) is not None:
            hooks.set(tensor, hooks(tensor))  # This attaches them to the new contents.
