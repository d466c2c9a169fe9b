"""Stored gradients that a step may have used already, because they were older than the state that saved them.

A loop that clears its gradients first is not harmed by them, and one that was saved inside an accumulation window needs
them. Any other would use them twice. Only the first steps after a load show which loop it is.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection
from weakref import ref

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.utils.hooks import unserializable_hook
from torch.utils.weak import WeakIdKeyDictionary

from .._errors import warn
from .._format.tensors import is_sharded
from .gradients import is_zero, mark_unknown
from .steps import optimizers_with

_hooks = WeakIdKeyDictionary()  # The handles of both hooks, by parameter.


def check_after_load(entry: str, loaded: Collection[Tensor], maybe_used: Collection[Tensor]) -> None:
    """Follow one of each optimizer's `maybe_used` parameters, in place of those that an earlier load chose."""
    for parameter in loaded if _hooks else ():
        _stop_following(parameter)
    with_grad = [p for p in maybe_used if p.requires_grad and p.grad is not None and not is_sharded(p)]
    for parameter in with_grad:
        mark_unknown(parameter)
    for optimizer, parameter in optimizers_with(with_grad):
        if parameter not in _hooks:
            _follow(entry, parameter, optimizer)


def _follow(entry: str, parameter: Tensor, optimizer: Optimizer) -> None:
    """The hooks outlive the state, which may have been built just to load."""
    followed = ref(parameter)  # The parameter holds a hook, so a strong reference would close a cycle.
    steps = 0
    passes: Counter[int] = Counter()  # Backward passes, by the number of steps since the load.

    def after_step(*_: object) -> None:
        nonlocal steps
        if not torch.compiler.is_compiling():
            steps += 1

    def before_pass(_: Tensor) -> None:
        if torch.compiler.is_compiling() or (parameter := followed()) is None:  # Compiled autograd traces hooks.
            return
        passes[steps] += 1
        was_cleared = steps == 0 and (parameter.grad is None or is_zero(parameter.grad))
        if was_cleared or steps >= 2:
            _stop_following(parameter)
        if steps >= 2 and passes[0] >= passes[1] > 0:  # The rest of a window would have been shorter than a whole one.
            warn(
                f"This resume is probably not exact: its first step added the saved gradients of {entry} to a whole "
                "step's own. They were older than the state that saved them, so a step may have used them already. If "
                "the script saves between optimizer.step() and zero_grad(), call zero_grad() after the load, or build "
                "the state before training. If the next step was meant to use them, save with grads=True."
            )

    _hooks[parameter] = (
        parameter.register_hook(unserializable_hook(before_pass)),
        optimizer.register_step_post_hook(after_step),
    )


def _stop_following(parameter: Tensor) -> None:
    for handle in _hooks.pop(parameter, ()):
        handle.remove()
