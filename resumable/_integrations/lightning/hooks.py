"""Which of the user's hooks a save has interrupted, and calling those that it kept from running."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from . import private
from .packages import classes

if TYPE_CHECKING:
    from lightning.pytorch import Trainer

EPOCH_START = "on_train_epoch_start"
BATCH_END = "on_train_batch_end"
VALIDATION_END = "on_validation_end"
EPOCH_END = "on_train_epoch_end"
RESUMABLE_HOOKS = (EPOCH_START, BATCH_END, VALIDATION_END, EPOCH_END)  # A resume can go on from inside these.
MODULE = "LightningModule"  # Its name among the listeners.

_LAST = ""  # Stands for a listener after all others.
_FOLLOWED = {*RESUMABLE_HOOKS, "on_fit_start"}
# The callbacks whose turn comes after the module's. Lightning sees to the first, and `Turns` to the second.
_AFTER_MODULE = {EPOCH_END: ("callbacks.EarlyStopping", "callbacks.Checkpoint"), BATCH_END: ("callbacks.Checkpoint",)}


def nothing(*arguments: object, **keywords: object) -> None:
    pass


@contextmanager
def replaced(owner: object, name: str, method: object) -> Iterator[None]:
    """Shadow a method on this one instance."""
    earlier = vars(owner).get(name)
    setattr(owner, name, method)
    try:
        yield
    finally:
        delattr(owner, name) if earlier is None else setattr(owner, name, earlier)


def callbacks_of(trainer: Any, *kinds: str) -> list[Any]:
    """All of them, or those of some of Lightning's classes, such as `"ModelPruning"`."""
    wanted = classes(*(f"callbacks.{kind}" for kind in kinds)) if kinds else object
    return [callback for callback in trainer.callbacks if isinstance(callback, wanted)]


def _numbered(key: str, count: int) -> str:
    return key if count == 1 else f"{key} ({count})"


def listeners(trainer: Trainer, hook: str) -> dict[str, Any]:
    """The callbacks and the module, by name and in the order in which they get this hook."""
    module, late = trainer.lightning_module, classes(*_AFTER_MODULE.get(hook, ()))
    callbacks = [callback for callback in callbacks_of(trainer) if callable(getattr(callback, hook, None))]
    named, counts, everyone = {}, Counter[str](), list[Any]([*callbacks, module])
    for listener in sorted(everyone, key=lambda each: isinstance(each, late)):
        key = MODULE if listener is module else listener.state_key
        counts[key] += 1
        named[_numbered(key, counts[key])] = listener
    return named


def overrides(listener: object, hook: str, *bases: str) -> bool:
    """Whether it has another method than these classes of Lightning's have."""
    method = getattr(listener, hook)
    return all(getattr(method, "__func__", method) is not getattr(base, hook) for base in classes(*bases))


def is_lightnings(code: object) -> bool:
    """Of a class or a method."""
    return str(getattr(code, "__module__", "")).partition(".")[0] in ("lightning", "pytorch_lightning")


def is_users(listener: object, hook: str) -> bool:
    """Whether it has this hook, and the code is not Lightning's."""
    return hasattr(listener, hook) and not is_lightnings(getattr(listener, hook))


def acts_in(listener: Any, hook: str) -> bool:
    """Whether this hook of a callback or module may change anything that a later step or save depends on."""
    saves_by_the_clock = isinstance(listener, classes("callbacks.ModelCheckpoint")) and listener.monitor is None
    if saves_by_the_clock or isinstance(listener, classes("callbacks.ProgressBar", "callbacks.Timer")):
        return False
    return overrides(listener, hook, "Callback", "LightningModule")


class Turn(NamedTuple):
    hook: str
    listener: str


class Turns:
    """Whose hook is running. Lightning tells that only to its profiler, in the name of each action."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self.running: Turn | None = None  # After an exception, the one that raised it.
        self.after_batch: Callable[[], None] = nothing  # Called when all have had their `on_train_batch_end`.
        self.around: Callable[[Turn], AbstractContextManager[object]] = nullcontext  # Entered for any hook's turn.
        self._latest = Turn("", "")
        self._calls = Counter[str]()  # Of the latest hook, by `state_key`, which callbacks may share.
        self._postponed: list[tuple[Any, Callable[[], None]]] = []

    def follow(self, patches: ExitStack) -> None:
        profiler = self._trainer.profiler  # type: ignore[attr-defined]
        profile = profiler.profile

        def follow_action(action: str) -> AbstractContextManager[object]:
            owner, _, hook = action.rpartition(".")
            if hook in _FOLLOWED and owner.startswith(("[Callback]", "[LightningModule]")):
                return self._profiled(profile(action), self._next_turn(hook, owner))
            if owner.startswith("[Callback]"):
                return self._watched(profile(action), Turn(hook, owner.removeprefix("[Callback]")))
            if owner.startswith("[LightningModule]") or (owner.startswith("[Strategy]") and hook.endswith("_step")):
                return self._watched(profile(action), Turn(hook, MODULE))
            return profile(action)

        patches.enter_context(replaced(profiler, "profile", follow_action))
        if acts_in(self._trainer.lightning_module, BATCH_END):
            # Were a checkpoint saved before the module's hook, it would have to hold the batch for that.
            for saver in callbacks_of(self._trainer, "Checkpoint"):
                postpone = partial(self._postpone, saver, getattr(saver, BATCH_END))
                patches.enter_context(replaced(saver, BATCH_END, postpone))

    def _next_turn(self, hook: str, owner: str) -> Turn:
        if self._latest.hook != hook or self._latest.listener == MODULE:
            self._calls.clear()
        key = owner.removeprefix("[Callback]") if owner.startswith("[Callback]") else MODULE
        self._calls[key] += 1
        self._latest = Turn(hook, _numbered(key, self._calls[key]))
        return self._latest

    @contextmanager
    def _profiled(self, action: AbstractContextManager[object], turn: Turn) -> Iterator[object]:
        with action as name, self._taking(turn):
            yield name
        if turn == (BATCH_END, MODULE):
            self._call_postponed()
            with self._taking(Turn(BATCH_END, _LAST)):
                self.after_batch()

    @contextmanager
    def _watched(self, action: AbstractContextManager[object], turn: Turn) -> Iterator[object]:
        with action as name, self.around(turn):
            yield name

    @contextmanager
    def _taking(self, turn: Turn) -> Iterator[None]:
        outer, self.running = self.running, turn
        with self.around(turn):
            yield
        self.running = outer

    def _postpone(self, saver: object, hook: Callable[..., None], *arguments: object) -> None:
        self._postponed.append((saver, partial(hook, *arguments)))

    def _call_postponed(self) -> None:
        postponed, self._postponed = self._postponed, []
        names = {id(each): name for name, each in listeners(self._trainer, BATCH_END).items()} if postponed else {}
        for saver, call in postponed:
            with self._taking(Turn(BATCH_END, names[id(saver)])):
                call()

    def listener(self) -> Any:
        """The callback or module whose hook is running, or None."""
        return self.running and listeners(self._trainer, self.running.hook).get(self.running.listener)

    def still_to_run(self, hook: str) -> list[str] | None:
        """Who comes after the one that is now in this hook. None if nobody is in it."""
        if self.running == (hook, _LAST):
            return []
        named = listeners(self._trainer, hook)
        if self.running is None or self.running.hook != hook or self.running.listener not in named:
            return None
        later = list(named)[list(named).index(self.running.listener) + 1 :]
        return [name for name in later if acts_in(named[name], hook)]

    def call(self, hook: str, names: Sequence[str], arguments: Sequence[Any] = ()) -> None:
        """Give the hook to these listeners, as Lightning would have."""
        module = self._trainer.lightning_module
        private.CURRENT_HOOK.set(module, hook)
        for name, listener in listeners(self._trainer, hook).items():
            if name in names:
                with self._taking(Turn(hook, name)):
                    getattr(listener, hook)(*([] if listener is module else [self._trainer, module]), *arguments)
        self._call_postponed()
        private.CURRENT_HOOK.set(module, None)
