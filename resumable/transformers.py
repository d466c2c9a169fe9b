"""Exact resumes for the Hugging Face `Trainer`. Needs the extra `transformers`."""

from __future__ import annotations

from collections.abc import Collection
from os import PathLike
from typing import Any

from transformers.trainer_utils import TrainOutput

from ._integrations.interface import LoadOptions, PluginState
from ._integrations.transformers.private import HookedTrainer, require_hooks
from ._integrations.transformers.session import Session
from ._integrations.transformers.setups import require_supported

__all__ = ["ResumableMixin", "ResumableTrainer"]


class ResumableMixin(HookedTrainer):
    """Gives exact resumes to any subclass of `Trainer`: `class Mine(ResumableMixin, Seq2SeqTrainer)`.

    Checkpoints stay the Trainer's own folders, with one small file added.

    Args:
        *args: As for the other base class.
        resume_options: Options of `ResumableState.load`, other than `dry_run` and `only`. The entries are `model`,
            `optimizer`, `scheduler`, `scaler`, `loader`, `rng`, `trainer` and `callbacks/<class name>`. A `rename` or
            `skip` applies once. With `missing_ok`, a run that has no checkpoint yet starts anew.
        ignore: Globs over the names that reports print, such as `"callbacks/Timer.*"`. These are neither saved nor
            compared.
        **kwargs: As for the other base class.

    Attributes:
        resume_report: What the last resume did, or None if `train` was not asked to resume. It is there from
            `on_train_begin` on, and complete from the first step on.
    """

    def __init__(
        self, *args: Any, resume_options: LoadOptions | None = None, ignore: Collection[str] = (), **kwargs: Any
    ) -> None:
        require_hooks()
        self._resume_options, self._resume_ignore = resume_options or {}, ignore
        PluginState.check(self._resume_options, ignore)
        if self._resume_options.get("only") is not None:
            raise ValueError("With only, the Trainer would count on from a checkpoint that was not restored. Use skip.")
        super().__init__(*args, **kwargs)

    def train(
        self, resume_from_checkpoint: str | PathLike[str] | bool | None = None, *args: Any, **kwargs: Any
    ) -> TrainOutput:
        """As `Trainer.train`. True resumes from the newest valid checkpoint, and warns of newer ones that are not.

        The path of another run's `output_dir` does the same there.

        Raises:
            UnsupportedError: For a set-up such as DeepSpeed.
            CorruptError: If the checkpoint that was named is damaged, or if all are.
            MismatchError: If the checkpoint does not fit. Nothing was changed.
        """
        require_supported(self)
        self.resume_report = None
        session = Session(self, self._resume_options, self._resume_ignore, resume_from_checkpoint)
        with session.training():
            return super().train(session.source, *args, **kwargs)


class ResumableTrainer(ResumableMixin):
    """A `Trainer` that resumes bit for bit, or says by name what differs. See `ResumableMixin` for the arguments."""
