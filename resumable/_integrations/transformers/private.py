"""The Trainer's private methods. Its callbacks cannot take part in a save or a load, so a subclass has to."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, Protocol

import transformers
from packaging.version import Version
from torch import nn
from transformers import Trainer

from ..._compat import Private
from ..._errors import UnsupportedError
from ..._report import LoadReport

_OLDEST = "5.27"

RUNNING_LOSS = Private("transformers", "_tr_loss")  # The sum since the last line of the log.
LOGGED_STEP = Private("transformers", "_globalstep_last_logged")
TOTAL_LOSS = Private("transformers", "_total_loss_scalar")

# The engine loads in their place.
_LOADERS = ("_load_from_checkpoint", "_load_optimizer_and_scheduler", "_load_scaler", "_load_rng_state")
_OVERRIDDEN = (
    *_LOADERS,
    "_init_training_state",
    "_prepare_for_training",
    "_clip_grad_norm",
    "_evaluate",
    "_save_checkpoint",
    "_load_best_model",
    "get_resumed_dataloader",
)
_CALLED = ("_get_output_dir", "_push_from_checkpoint")


class Hooks(Protocol):
    """What takes over from the Trainer. A `stock` argument does what the Trainer would have done."""

    def start(self, counted: tuple[int, int], steps_per_epoch: int) -> tuple[int, int]: ...
    def prepared(self, dataloader: Any) -> Any: ...
    def resumed_data(self, stock: Callable[[], Any]) -> Iterable[Any]: ...
    def rejoin(self) -> None: ...
    def in_clipping_order(self, model: nn.Module) -> nn.Module: ...
    def evaluate(self, stock: Callable[[], dict[str, float]]) -> dict[str, float]: ...
    def save(self, run: str, stock: Callable[[], None], push: Callable[[str], None]) -> None: ...
    def load_best(self) -> None: ...


class HookedTrainer(Trainer):
    """Hands the Trainer's private steps to `resumable_hooks`, and is the stock Trainer while there are none."""

    resumable_hooks: Hooks | None = None
    resume_report: LoadReport | None = None

    def _init_training_state(
        self,
        max_steps: int,
        num_update_steps_per_epoch: int,
        num_train_epochs: int,
        resume_from_checkpoint: Any,
        trial: Any,
    ) -> tuple[int, int]:
        counted = super()._init_training_state(
            max_steps, num_update_steps_per_epoch, num_train_epochs, resume_from_checkpoint, trial
        )
        return self.resumable_hooks.start(counted, num_update_steps_per_epoch) if self.resumable_hooks else counted

    def _prepare_for_training(self, max_steps: int, train_dataloader: Any, resume_from_checkpoint: Any) -> Any:
        model, dataloader = super()._prepare_for_training(max_steps, train_dataloader, resume_from_checkpoint)
        return model, self.resumable_hooks.prepared(dataloader) if self.resumable_hooks else dataloader

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        if not self._resuming_with_hooks():
            super()._load_from_checkpoint(resume_from_checkpoint, model)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if not self._resuming_with_hooks():
            super()._load_optimizer_and_scheduler(checkpoint)

    def _load_scaler(self, checkpoint: str | None) -> None:
        if not self._resuming_with_hooks():
            super()._load_scaler(checkpoint)

    def _resuming_with_hooks(self) -> bool:
        return self.resumable_hooks is not None and self.is_in_train

    def _load_rng_state(self, checkpoint: str | None) -> None:
        return self.resumable_hooks.rejoin() if self.resumable_hooks else super()._load_rng_state(checkpoint)

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        stock = partial(super().get_resumed_dataloader, dataloader, num_batches)
        return self.resumable_hooks.resumed_data(stock) if self.resumable_hooks else stock()

    def _clip_grad_norm(self, model: nn.Module) -> Any:
        return super()._clip_grad_norm(self.resumable_hooks.in_clipping_order(model) if self.resumable_hooks else model)

    def _evaluate(self, trial: Any, ignore_keys_for_eval: Any, skip_scheduler: bool = False) -> dict[str, float]:
        stock = partial(super()._evaluate, trial, ignore_keys_for_eval, skip_scheduler)
        return self.resumable_hooks.evaluate(stock) if self.resumable_hooks else stock()

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        stock = partial(super()._save_checkpoint, model, trial)
        return (
            self.resumable_hooks.save(self._get_output_dir(trial), stock, self._push_from_checkpoint)
            if self.resumable_hooks
            else stock()
        )

    def _load_best_model(self) -> None:
        return self.resumable_hooks.load_best() if self.resumable_hooks else super()._load_best_model()


def require_hooks() -> None:
    """An override of a method that has moved would never be called, and the resume would be the stock one."""
    if Version(transformers.__version__).release < Version(_OLDEST).release:
        raise UnsupportedError(
            f"torch-resumable needs transformers {_OLDEST} or later, and this is {transformers.__version__}. "
            f'Run pip install "transformers>={_OLDEST},<6".'
        )
    for name in _CALLED:
        Private("transformers", name)(Trainer)
    for name in _OVERRIDDEN:
        theirs, ours = _arguments(Private("transformers", name)(Trainer)), _arguments(getattr(HookedTrainer, name))
        if theirs != ours:
            raise UnsupportedError(
                f"In transformers {transformers.__version__}, Trainer.{name} takes ({', '.join(theirs)}), and "
                f"torch-resumable relies on ({', '.join(ours)}). Upgrade torch-resumable, or install an earlier "
                "transformers."
            )


def _arguments(method: Callable[..., Any]) -> list[str]:
    return list(inspect.signature(method).parameters)


def bypassed_loaders(trainer: Trainer) -> list[str]:
    """A base class's own ways to load, which the hooks take the place of."""
    classes = type(trainer).__mro__
    between = classes[classes.index(HookedTrainer) + 1 : classes.index(Trainer)]
    return [f"{cls.__name__}.{name}" for cls in between for name in _LOADERS if name in vars(cls)]


def skips_in_its_own_way(trainer: Trainer) -> bool:
    """Whether a subclass has its own `get_resumed_dataloader`, which expects the loader that it made."""
    own = (cls for cls in type(trainer).__mro__ if cls not in (HookedTrainer, Trainer))
    return any("get_resumed_dataloader" in vars(cls) for cls in own)
