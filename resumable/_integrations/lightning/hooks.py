"""Which of the user's hooks a save has interrupted, and calling those that it kept from running."""

from __future__ import annotations

import dis
import inspect
import sys
import traceback
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from types import FrameType
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint, EarlyStopping, ModelCheckpoint, ProgressBar, Timer

from . import private

Listener = Callback | LightningModule

EPOCH_START = "on_train_epoch_start"
BATCH_END = "on_train_batch_end"
VALIDATION_END = "on_validation_end"
EPOCH_END = "on_train_epoch_end"
FOLLOWED = (EPOCH_START, BATCH_END, VALIDATION_END, EPOCH_END)  # A resume can go on from inside these.


@contextmanager
def replaced(owner: object, name: str, method: object) -> Iterator[None]:
    """Shadow a method on this one instance."""
    earlier = vars(owner).get(name)
    setattr(owner, name, method)
    try:
        yield
    finally:
        delattr(owner, name) if earlier is None else setattr(owner, name, earlier)


def callers() -> list[FrameType]:
    """The frames that led here, outermost first. A hook is told neither who is saving nor from where."""
    return [frame for frame, _ in traceback.walk_stack(inspect.currentframe())][:0:-1]


def listeners(trainer: Trainer, hook: str) -> dict[str, Listener]:
    """The callbacks and the module, by name and in the order in which Lightning calls this hook."""
    callbacks = trainer.callbacks  # type: ignore[attr-defined]
    monitors = [each for each in callbacks if hook == EPOCH_END and isinstance(each, (EarlyStopping, Checkpoint))]
    named: dict[str, Listener] = {}
    counts: Counter[str] = Counter()
    for each in [*(each for each in callbacks if each not in monitors), trainer.lightning_module, *monitors]:
        name = each.state_key if isinstance(each, Callback) else "LightningModule"
        counts[name] += 1
        named[name if counts[name] == 1 else f"{name} ({counts[name]})"] = each
    return named


def acts_in(listener: Listener, hook: str) -> bool:
    """Whether this hook of a callback or module may change anything that a later step or save depends on."""
    saves_by_the_clock = isinstance(listener, ModelCheckpoint) and listener.monitor is None
    if saves_by_the_clock or isinstance(listener, (ProgressBar, Timer)):
        return False
    base = Callback if isinstance(listener, Callback) else LightningModule
    return getattr(getattr(listener, hook), "__func__", None) is not getattr(base, hook)


def still_to_run(trainer: Trainer, hook: str) -> list[str] | None:
    """Who comes after the one that is now in this hook, or has just raised in it. None if there is no such one."""
    named = listeners(trainer, hook)
    raised_in = [frame for frame, _ in traceback.walk_tb(sys.exc_info()[2])] if trainer.interrupted else []
    frames = [*callers(), *raised_in]
    for index, listener in enumerate(named.values()):
        if any(_runs(frame, listener, hook) for frame in frames):
            return [name for name in list(named)[index + 1 :] if acts_in(named[name], hook)]
    return None


def _runs(frame: FrameType, listener: Listener, hook: str) -> bool:
    method = getattr(listener, hook)
    has_its_code = frame.f_code is getattr(method, "__code__", None)
    if not inspect.ismethod(method):  # As in a LambdaCallback.
        return has_its_code
    return (has_its_code or frame.f_code.co_name == hook) and frame.f_locals.get("self") is listener


def reads(listener: Listener, argument: int) -> bool:
    """Whether `on_train_batch_end` may look at its outputs (0) or at its batch (1)."""
    function = getattr(getattr(listener, BATCH_END), "__func__", None)
    if not inspect.isfunction(function) or "locals" in function.__code__.co_names:
        return True
    code = function.__code__
    position = argument + (3 if isinstance(listener, Callback) else 1)
    star_args = code.co_argcount + code.co_kwonlyargcount
    name = code.co_varnames[position if position < code.co_argcount else star_args]
    used = [each.argval for each in dis.get_instructions(code) if each.opcode in dis.haslocal]
    paired = [name for pair in used if isinstance(pair, tuple) for name in pair]  # Python 3.13 loads two at once.
    return name in [*used, *paired, *code.co_cellvars]


def call(trainer: Trainer, hook: str, names: Sequence[str], arguments: Sequence[Any] = ()) -> None:
    module = trainer.lightning_module
    private.CURRENT_HOOK.set(module, hook)
    for name, listener in listeners(trainer, hook).items():
        if name in names:
            getattr(listener, hook)(*([] if listener is module else [trainer, module]), *arguments)
    private.CURRENT_HOOK.set(module, None)
