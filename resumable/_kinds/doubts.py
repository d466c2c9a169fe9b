"""Gradients of which a save could not know whether the next step needs them.

A loop that clears its gradients first resumes exactly either way. Only the first steps after a load show whether this
is such a loop, and otherwise whether the save chose well: the first step should sum as many passes as the second.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping
from weakref import ref

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.utils.hooks import unserializable_hook
from torch.utils.weak import WeakIdKeyDictionary

from .._errors import warn
from .._format.tensors import is_sharded
from .._plan.plan import Plan
from .gradients import LEFT_OUT, MAY_CLEAR, STORED, USED_ONCE, is_zero, mark_unknown
from .steps import is_capturing, optimizers_with

_MOST_PASSES = 256  # That are followed. A compiled step is never seen.
_hooks = WeakIdKeyDictionary()  # The handles of both hooks, by parameter.
_ASSUMED = {
    STORED: "were older than the state, and are taken as unused; that is right if the loop clears them first",
    LEFT_OUT: "were older than the state, and are taken as used; that is right unless it saved before their step",
    MAY_CLEAR: "may have been cleared after the save, and a resume skips that; save after zero_grad()",
}
_WARNINGS = {
    STORED: (
        "its first step added the saved gradients of {} to a whole step's own. A step may have used them already. "
        "If the script saves between optimizer.step() and zero_grad(), call zero_grad() after the load, or build the "
        "state before training. If the next step was meant to use them, save with grads=True."
    ),
    LEFT_OUT: (
        "its first step lacked the gradients that {} had at the save. They were older than the state that saved them, "
        "and looked used. Build the state before training, or save with grads=True."
    ),
    USED_ONCE: (
        "the loop does not clear the gradients of {}, which a save after one step could not know, and so they were "
        "lost. If zero_grad() is left out on purpose, save with grads=True."
    ),
}


def note_doubts(plan: Plan, entry: str, doubts: Collection[str]) -> None:
    """One step leaves every loop in doubt, and hardly any wrong. So that waits for what the resumed loop shows."""
    for doubt, text in _ASSUMED.items():
        if doubt in doubts:
            plan.note("gradients", entry, "", f"its gradients {text}", exact=True)


def check_after_load(entry: str, loaded: Collection[Tensor], doubts: Mapping[Tensor, str]) -> None:
    """Follow one doubted parameter of each optimizer, in place of those that an earlier load chose."""
    for parameter in loaded if _hooks else ():
        _stop_following(parameter)
    doubted = [p for p, doubt in doubts.items() if doubt in _WARNINGS and p.requires_grad and not is_sharded(p)]
    for parameter in doubted:
        if doubts[parameter] == STORED:
            mark_unknown(parameter)
    for optimizer, parameter in optimizers_with(doubted):
        if parameter not in _hooks:
            was_stored = parameter.grad is not None and not is_zero(parameter.grad)
            _follow(entry, parameter, optimizer, STORED if was_stored else doubts[parameter])


def _follow(entry: str, parameter: Tensor, optimizer: Optimizer, doubt: str) -> None:
    """The hooks outlive the state, which may have been built just to load."""
    followed = ref(parameter)  # The parameter holds a hook, so a strong reference would close a cycle.
    passes = summed = 0  # Backward passes since the load, and since the gradient was last cleared.
    at_steps: list[int] = []  # How many each step has found summed.

    def after_step(*_: object) -> None:
        if not torch.compiler.is_compiling() and len(at_steps) < 2:
            at_steps.append(summed)

    def before_pass(_: Tensor) -> None:
        nonlocal passes, summed
        if torch.compiler.is_compiling() or (parameter := followed()) is None:  # Compiled autograd traces hooks.
            return
        if len(at_steps) == 2 or passes == _MOST_PASSES or is_capturing():
            _stop_following(parameter)
            if len(at_steps) == 2 and _was_wrong(doubt, *at_steps):
                warn(f"This resume is probably not exact: {_WARNINGS[doubt].format(entry)}")
            return
        is_clear = parameter.grad is None or is_zero(parameter.grad)
        passes, summed = passes + 1, 1 if is_clear else summed + 1
        clearing_settles_it = doubt == (USED_ONCE if at_steps else STORED)
        if is_clear and clearing_settles_it:
            _stop_following(parameter)

    _hooks[parameter] = (
        parameter.register_hook(unserializable_hook(before_pass)),
        optimizer.register_step_post_hook(after_step),
    )


def _was_wrong(doubt: str, first: int, second: int) -> bool:
    """The first step needed the saved gradients if it summed fewer passes than a whole step does."""
    return first >= second > 0 if doubt == STORED else 0 < first < second


def _stop_following(parameter: Tensor) -> None:
    for handle in _hooks.pop(parameter, ()):
        handle.remove()
