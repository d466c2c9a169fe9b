"""Hooks around the steps of the optimizers that a state holds.

Before a step, they wait until no overlapped save is copying. After it, they mark the gradients as used. A state that
is built in mid-training may be built anew for each save, so its hooks stay, and the next one knows what has been used.
"""

from __future__ import annotations

import weakref
from collections.abc import Collection, Iterator
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.optim import Optimizer

from .._compat.optimizers import add_step_hooks, remove_step_hooks, takes_step_hooks
from .gradients import begin_marking, mark_used


class Copying(Protocol):
    def wait(self) -> None: ...


class Starting(Protocol):
    def begin_training(self) -> None: ...


copying: weakref.WeakSet[Copying] = weakref.WeakSet()  # The overlapped saves that may still be reading live tensors.
_watches: weakref.WeakValueDictionary[int, Watch] = weakref.WeakValueDictionary()  # By the optimizer's id.
_hooked: weakref.WeakValueDictionary[int, Optimizer] = weakref.WeakValueDictionary()  # Likewise.
_recorded: weakref.WeakSet[Optimizer] = weakref.WeakSet()  # Those whose step is in a compiled or captured graph.
_kept: weakref.WeakSet[Optimizer] = weakref.WeakSet()  # Those whose hooks stay.


class Watch:
    """The optimizer is hooked for as long as this is held."""

    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer = _hooked[id(optimizer)] = optimizer
        torch.compiler.assume_constant_result(_note_recorded)  # Not a decorator, as it imports the compiler.
        self.steps = 0  # Those that have run the hooks.
        self.starting: weakref.WeakSet[Starting] = weakref.WeakSet()  # Told of the next step, and of no later one.
        if optimizer not in _kept and begin_marking(optimizer):
            _kept.add(optimizer)
        add_step_hooks(optimizer, _before_step, _after_step)
        weakref.finalize(self, _unhook, id(optimizer)).atexit = False

    def __reduce__(self) -> tuple[Any, ...]:
        return watch, (self._optimizer,)

    @property
    def steps_wait(self) -> bool:
        """Whether each step runs the hooks. The replay of a graph does not."""
        may_be_captured = any(group.get("capturable") for group in self._optimizer.param_groups)
        return self._optimizer not in _recorded and not may_be_captured


def watch(optimizer: Any) -> Watch | None:
    """None for an optimizer that has no hooks, as many wrappers do not."""
    if not takes_step_hooks(optimizer):
        return None
    return _watches.get(id(optimizer)) or _watches.setdefault(id(optimizer), Watch(optimizer))


def optimizers_with(parameters: Collection[Tensor]) -> Iterator[tuple[Optimizer, Tensor]]:
    """Each optimizer that a state holds and that trains some of these, with the first of them."""
    wanted = set(map(id, parameters))
    for identity in list(_watches) if wanted else ():
        optimizer = _hooked[identity]
        trained = [p for group in optimizer.param_groups for p in group["params"] if id(p) in wanted]
        if trained:
            yield optimizer, trained[0]


def wait_for_copies() -> None:
    """Return when no overlapped save in this process reads live tensors any more."""
    for save in list(copying):
        save.wait()
        copying.discard(save)


def is_capturing() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def _unhook(identity: int) -> None:
    if identity in _hooked and identity not in _watches and _hooked[identity] not in _kept:
        remove_step_hooks(_hooked[identity], _before_step, _after_step)


def _before_step(optimizer: Optimizer, args: object, kwargs: object) -> None:
    if torch.compiler.is_compiling() or is_capturing():
        _note_recorded(id(optimizer))
        return
    wait_for_copies()
    held = _watches.get(id(optimizer))
    while held is not None and held.starting:
        held.starting.pop().begin_training()


def _after_step(optimizer: Optimizer, args: object, kwargs: object) -> None:
    # A compiled step leaves its gradients unmarked. They are then stored, which costs only room.
    if torch.compiler.is_compiling():
        return
    if (held := _watches.get(id(optimizer))) is not None:
        held.steps += 1
    if held is not None or optimizer in _kept:
        mark_used(optimizer)


def _note_recorded(identity: int) -> bool:
    """The compiler runs this while it traces, and puts nothing into the graph. So `fullgraph=True` accepts it."""
    if identity in _hooked:
        _recorded.add(_hooked[identity])
    wait_for_copies()
    return True
