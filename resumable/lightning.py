"""Exact resumes for Lightning's `Trainer`. Needs the extra `lightning`."""

from __future__ import annotations

from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

try:
    from lightning.pytorch import Callback, LightningModule, Trainer
except ModuleNotFoundError as error:
    if error.name != "lightning":
        raise
    raise ModuleNotFoundError(
        "resumable.lightning needs the package lightning. Run `pip install lightning`, and import lightning.pytorch "
        "in place of pytorch_lightning.",
        name="lightning",
    ) from None

from ._integrations.interface import LoadOptions, PluginState
from ._integrations.lightning.feed import feed, require_fed
from ._integrations.lightning.files import CheckpointIO, require_readable
from ._integrations.lightning.fit import Fit
from ._integrations.lightning.hooks import replaced
from ._integrations.lightning.resume import Resume
from ._integrations.lightning.save import add_to
from ._integrations.lightning.strategies import require_supported
from ._report import LoadReport

if TYPE_CHECKING:
    from typing_extensions import Unpack

__all__ = ["CheckpointIO", "Resumable"]


class Resumable(Callback):
    """A callback that makes `trainer.fit(..., ckpt_path=...)` go on bit for bit, or say by name what differs.

    Checkpoints stay Lightning's own, with one more key. The entries are `model`, `optimizer`, `scheduler`, `loader`
    and `rng`. A second optimizer, scheduler or loader is `optimizer_1` and so on.

    Args:
        **options: Those of `ResumableState.load`, apart from `dry_run`. A `rename` or `skip` that the run has already
            been through is not repeated.

    Raises:
        UnsupportedError: When `fit` starts, under any strategy but a single device and DDP.
        CorruptError: From `fit`, if the checkpoint is damaged.
        MismatchError: From `fit`, if the checkpoint does not fit.
    """

    def __init__(self, **options: Unpack[LoadOptions]) -> None:
        PluginState.check(options)
        self._options = options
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
        strategy = trainer.strategy
        callbacks = trainer.callbacks  # type: ignore[attr-defined]
        others = [callback for callback in callbacks if callback is not self]
        if any(isinstance(callback, Resumable) for callback in others):
            raise ValueError("The trainer has two Resumable callbacks. Keep one.")
        callbacks = [self, *others]  # Ahead of any that saves.
        trainer.callbacks = callbacks  # type: ignore[attr-defined]
        patches, before_setup = self._during_fit, ExitStack()
        patches.close()
        self._fit = fit = Fit(trainer, self._options)
        process, set_up = strategy.process_dataloader, strategy.setup
        read, load_weights = strategy.load_checkpoint, strategy.load_model_state_dict

        def process_dataloader(loader: object) -> object:
            return feed(process(loader), trainer)

        def load_checkpoint(path: Any, *arguments: Any, **keywords: Any) -> dict[str, Any]:
            fit.state.ranks.on_first_rank(lambda: require_readable(strategy.checkpoint_io, path))
            return read(path, *arguments, **keywords)

        def load_model_state_dict(checkpoint: dict[str, Any], strict: bool = True) -> None:
            resume = Resume(fit, checkpoint)
            resume.attach(patches)
            resume.load_weights_early(lambda: load_weights(checkpoint, strict))

        def setup(trainer: Trainer) -> None:
            before_setup.close()  # A later load is the tuner's, which goes back to where it began.
            set_up(trainer)
            fit.register()

        patches.enter_context(replaced(strategy, "process_dataloader", process_dataloader))
        patches.enter_context(before_setup)
        before_setup.enter_context(replaced(strategy, "load_checkpoint", load_checkpoint))
        before_setup.enter_context(replaced(strategy, "load_model_state_dict", load_model_state_dict))
        before_setup.enter_context(replaced(strategy, "setup", setup))
        fit.loop.follow(patches, fit.register)

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        if self._fit is not None:
            self._fit.loop.batch_end_arguments = (None, None)
            self._fit.note_surprises()

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if self._fit is not None:
            self._fit.loop.batch_end_arguments = (outputs, batch)
        if batch_idx == 0:
            require_fed(trainer)

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        self._during_save.close()
        fit, write = self._fit, trainer.strategy.save_checkpoint
        if fit is None or fit.trainer is not trainer:
            return

        # Other hooks have yet to move, drop or replace the tensors that our part refers to.
        def save_checkpoint(finished: dict[str, Any], *arguments: Any, **keywords: Any) -> None:
            self._during_save.close()
            add_to(finished, fit)
            write(finished, *arguments, **keywords)

        self._during_save.enter_context(replaced(trainer.strategy, "save_checkpoint", save_checkpoint))

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._during_fit.close()

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._during_fit.close()
        if stage == "fit" and self._fit is not None:
            self._fit.end()
