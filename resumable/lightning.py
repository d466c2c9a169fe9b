"""Exact resumes for Lightning's `Trainer`. Needs `lightning` or `pytorch_lightning`."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from typing import TYPE_CHECKING, Any

from typing_extensions import Unpack

from resumable import LoadReport

from ._integrations.interface import LoadOptions, PluginState
from ._integrations.lightning import resume
from ._integrations.lightning.files import CheckpointIO, finish_writing
from ._integrations.lightning.fit import Fit
from ._integrations.lightning.hooks import callbacks_of, replaced
from ._integrations.lightning.packages import Callback, classes, require_supported
from ._integrations.lightning.save import remember, save
from ._integrations.lightning.slurm import postpone_requeue

if TYPE_CHECKING:
    from lightning.pytorch import LightningModule, Trainer

__all__ = ["CheckpointIO", "Resumable"]


class Resumable(Callback):
    """A callback that makes `trainer.fit(..., ckpt_path=...)` go on bit for bit, or say by name what differs.

    Checkpoints stay Lightning's own, with one more key. The entries are `model`, `optimizer`, `scheduler`, `loader`,
    `rng`, `datamodule` and `callbacks/<class>`. A second optimizer, scheduler or loader is `optimizer_1` and so on.

    Args:
        ignore: Globs over the names that reports print. What they match is neither saved nor compared.
        **options: Those of `ResumableState.load`, apart from `dry_run`. A `rename` or `skip` that the run has already
            been through is not repeated.

    Raises:
        UnsupportedError: When `fit` starts, under any strategy but a single device, DDP and `ModelParallelStrategy`.
        CorruptError: From `fit`, if the checkpoint is damaged.
        MismatchError: From `fit`, if the checkpoint does not fit.
    """

    def __init__(self, *, ignore: Sequence[str] = (), **options: Unpack[LoadOptions]) -> None:
        PluginState.check(options, ignore)
        self._ignore, self._options = ignore, options
        self._fit: Fit | None = None
        self._during_fit, self._during_save = ExitStack(), ExitStack()

    def __getstate__(self) -> dict[str, Any]:
        """Strategies that spawn processes pickle the trainer. A copy belongs to no fit."""
        return vars(self) | {"_fit": None, "_during_fit": ExitStack(), "_during_save": ExitStack()}

    @property
    def report(self) -> LoadReport | None:
        """What the latest `fit` in this process has loaded, from its first batch on. None before any."""
        return None if self._fit is None else self._fit.report

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage != "fit":
            return
        require_supported(trainer)
        others = [callback for callback in callbacks_of(trainer) if callback is not self]
        if any(isinstance(callback, Resumable) for callback in others):
            raise ValueError("The trainer has two Resumable callbacks. Keep one.")
        trainer.callbacks = [self, *others]  # type: ignore[attr-defined]  # Ahead of any that saves.
        self._during_fit.close()
        self._fit = Fit(trainer, self._options, self._ignore)
        self._fit.follow(self._during_fit)
        self._fit.loop.before_stop = partial(remember, self._fit)
        resume.expect(self._fit, self._during_fit)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._fit is not None:
            postpone_requeue(self._fit)

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        if self._fit is not None:
            self._fit.go_on_training()

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if self._fit is not None:
            self._fit.loop.batch_end_arguments = (outputs, batch)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        finish_writing(trainer)  # Other hooks may open the best checkpoint now.

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        self._during_save.close()
        fit, write = self._fit, trainer.strategy.save_checkpoint
        if fit is None or fit.trainer is not trainer:
            return

        # Other hooks have yet to move, drop or replace the tensors that our part refers to.
        def save_checkpoint(finished: dict[str, Any], filepath: Any, storage_options: Any = None) -> None:
            self._during_save.close()
            save(fit, finished, filepath, partial(write, storage_options=storage_options))

        self._during_save.enter_context(replaced(trainer.strategy, "save_checkpoint", save_checkpoint))

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._during_fit.close()
        is_between_batches = isinstance(exception, classes("utilities.exceptions.SIGTERMException"))
        if self._fit is not None and trainer.state.fn == "fit" and not is_between_batches:
            self._fit.accident = f"a {type(exception).__name__}"

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._during_fit.close()
        if stage == "fit" and self._fit is not None:
            self._fit.end()
