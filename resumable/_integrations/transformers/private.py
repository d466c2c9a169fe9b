"""The Trainer's private names. Its callbacks cannot take part in a save or a load, so a subclass has to.

Only names that are the same from transformers 4.57 on are used, so one path serves every release.
"""

from __future__ import annotations

import dis
import functools
import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Protocol

import transformers
from packaging.version import Version
from transformers import Trainer

from ... import LoadReport, UnsupportedError
from ..._compat import Private

_OLDEST = "4.57"

LOGGED_STEP = Private("transformers", "_globalstep_last_logged")
TOTAL_LOSS = Private("transformers", "_total_loss_scalar")
BATCH_SIZE = Private("transformers", "_train_batch_size")
OUTPUT_DIR = Private("transformers", "_get_output_dir")
PUSH = Private("transformers", "_push_from_checkpoint")
SAVE = Private("transformers", "_save_checkpoint")

# The Trainer's public attributes that describe this call of `train`, or that come back in another way.
_BOOKKEEPING = (
    *("control", "is_in_train", "current_flos", "current_gradient_accumulation_steps", "gather_function"),
    *("push_in_progress", "model_wrapped", "is_fsdp_enabled", "resume_report", "_resume_options"),
)

# Where TRL's online trainers keep a generation, cut into batches, and their count of batches.
_ROLLOUTS = ("_buffered_inputs", "_step")

# The methods that are overridden, each with the first of its arguments.
OVERRIDDEN = {
    "_inner_training_loop": ["batch_size", "args", "resume_from_checkpoint", "trial"],
    "_load_callback_state": [],
    "_load_from_checkpoint": ["resume_from_checkpoint"],
    "_load_optimizer_and_scheduler": ["checkpoint"],
    "_load_scaler": ["checkpoint"],
    "_load_rng_state": ["checkpoint"],
    "_load_best_model": [],
    "_maybe_log_save_evaluate": ["tr_loss"],
    "_evaluate": [],
    "_save_checkpoint": ["model", "trial"],
}


class Hooks(Protocol):
    """What takes over from the Trainer."""

    def takes_over(self, what: str, checkpoint: object) -> bool: ...
    def save(self, run: str, stock: Callable[[], None]) -> None: ...
    def load_best(self) -> None: ...


class StockLoads(Trainer):
    """Hands the stock Trainer's loads to the hooks.

    It stands last before `Trainer` among a class's bases. So a subclass's own load methods run, and their `super()`
    arrives here.
    """

    resumable_hooks: Hooks | None = None
    resume_report: LoadReport | None = None

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if cls.__mro__[cls.__mro__.index(Trainer) - 1] is not StockLoads:
            order = [base for base in cls.__mro__[1:-1] if base is not StockLoads]
            order.insert(order.index(Trainer), StockLoads)
            cls.__bases__ = tuple(order)  # All of them, since a shorter list would leave the order open.

    def _load_from_checkpoint(self, resume_from_checkpoint: str, *args: Any, **kwargs: Any) -> None:
        if not self._is_taken_over("model", resume_from_checkpoint):
            super()._load_from_checkpoint(resume_from_checkpoint, *args, **kwargs)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if not self._is_taken_over("optimizer", checkpoint):
            super()._load_optimizer_and_scheduler(checkpoint)

    def _load_scaler(self, checkpoint: str | None) -> None:
        if not self._is_taken_over("scaler", checkpoint):
            super()._load_scaler(checkpoint)

    def _load_rng_state(self, checkpoint: str | None) -> None:
        if not self._is_taken_over("rng", checkpoint):
            super()._load_rng_state(checkpoint)

    def _is_taken_over(self, what: str, checkpoint: object) -> bool:
        return self.resumable_hooks is not None and self.resumable_hooks.takes_over(what, checkpoint)

    def _load_best_model(self) -> None:
        return self.resumable_hooks.load_best() if self.resumable_hooks else super()._load_best_model()


class HookedTrainer(StockLoads):
    """Stands before the trainer class that it is mixed into, so the files which that adds to a save are sealed too."""

    def _save_checkpoint(self, model: Any, trial: Any, *args: Any, **kwargs: Any) -> None:
        stock = functools.partial(super()._save_checkpoint, model, trial, *args, **kwargs)
        return self.resumable_hooks.save(OUTPUT_DIR(self)(trial), stock) if self.resumable_hooks else stock()


@contextmanager
def overriding(owner: object, **hooks: Callable[..., Any]) -> Iterator[None]:
    """Replace methods of one object, ahead of every class that defines them. A hook is first given the method."""
    attributes = vars(owner)
    before = {name: attributes[name] for name in hooks if name in attributes}
    for name, hook in hooks.items():
        method = getattr(owner, name)
        attributes[name] = functools.wraps(method)(functools.partial(hook, method))
    try:
        yield
    finally:
        for name in hooks:
            attributes.pop(name, None)
        attributes.update(before)


class StepCount(int):
    """A `global_step` that tells the loop where to start.

    The Trainer starts at the quotient and the remainder of that number by the steps of an epoch, and has no hook for
    them. They are wrong after an epoch that was cut short, for a stream, and for an epoch whose end has yet to run.
    """

    start: tuple[int, int]  # The epoch, and the steps taken in it.
    was_divided = False

    def __floordiv__(self, steps_per_epoch: int) -> int:
        self.was_divided = True
        return self.start[0]

    def __mod__(self, steps_per_epoch: int) -> int:
        return self.start[1]

    def plain(self) -> int:
        if not self.was_divided:
            raise _moved("finds the epoch to resume in another way")
        return int(self)


def require_hooks() -> None:
    """An override of a method that has moved would never be called, and the resume would be the stock one."""
    if Version(transformers.__version__).release < Version(_OLDEST).release:
        raise UnsupportedError(
            f"torch-resumable needs transformers {_OLDEST} or later, and this is {transformers.__version__}. "
            f'Run pip install "transformers>={_OLDEST},<6".'
        )
    for private in OUTPUT_DIR, PUSH:
        private(Trainer)
    for name, ours in OVERRIDDEN.items():
        theirs = list(inspect.signature(Private("transformers", name)(Trainer)).parameters)[1:]
        if theirs[: len(ours)] != ours:
            raise _moved(f"has {name}({', '.join(theirs)}), where torch-resumable expects ({', '.join(ours)})")


def _moved(how: str) -> UnsupportedError:
    return UnsupportedError(
        f"The Trainer of transformers {transformers.__version__} {how}. Upgrade torch-resumable, or install an earlier "
        "transformers."
    )


@functools.cache
def bookkeeping() -> frozenset[str]:
    """The stock Trainer's attributes that are no state. Its private ones, such as caches, differ with each release."""
    methods = map(inspect.unwrap, filter(inspect.isfunction, vars(Trainer).values()))
    assigned = (step.argval for method in methods for step in dis.Bytecode(method) if step.opname == "STORE_ATTR")
    return frozenset((*_BOOKKEEPING, *(name for name in assigned if name.startswith("_"))))


def rollouts(trainer: Trainer) -> dict[str, Any]:
    """The attributes that hold only for one way of making up the batches."""
    attributes = vars(trainer)
    return {name: attributes[name] for name in _ROLLOUTS} if attributes.keys() >= set(_ROLLOUTS) else {}


def saves_more_afterwards(trainer: Trainer) -> bool:
    """Whether a class before the mixin has its own `_save_checkpoint`, which goes on once the folder is sealed."""
    return type(trainer)._save_checkpoint is not HookedTrainer._save_checkpoint  # noqa: SLF001


def skips_in_its_own_way(trainer: Trainer) -> bool:
    """Whether a subclass has its own `get_resumed_dataloader`, which expects the loader that it made."""
    stock = getattr(Trainer, "get_resumed_dataloader", None)
    return stock is not None and type(trainer).get_resumed_dataloader is not stock
