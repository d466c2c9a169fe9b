"""Writing and reading Lightning's checkpoint files."""

from __future__ import annotations

import os
import pickle
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from resumable import read

from ..interface import CannotReplaceError, copy_to_cpu, is_native_file, require_intact, save_atomically
from .hooks import Turns, callbacks_of, overrides, replaced
from .packages import TorchCheckpointIO, classes

if TYPE_CHECKING:
    from lightning.pytorch import Trainer


class CheckpointIO(TorchCheckpointIO):
    """A plug-in that writes Lightning's checkpoints atomically and synced, and checks their CRCs at a load.

    The files are those of `torch.save`, so `load_from_checkpoint`, `LightningCLI` and any trainer open them.

    Beside the `Resumable` callback, `ModelCheckpoint`'s saves are written in the background, and the files that they
    replace are removed only once they are whole. Any other save returns when its file is written.
    """

    def __init__(self) -> None:
        self.may_return_early: Callable[[], bool] = lambda: False
        self._write: Future[None] | None = None
        self._lock = threading.Lock()
        # To be removed when the write in flight is whole. None if there is no such write.
        self._obsolete: list[Any] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        """Strategies that spawn processes pickle their plug-ins. A copy has no write in flight."""
        return type(self), ()

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        self.teardown()
        if not self.may_return_early():
            _save(checkpoint, path, storage_options)
            return
        copy, self._obsolete = copy_to_cpu(checkpoint), []
        writer = ThreadPoolExecutor(1, "resumable")
        self._write = writer.submit(self._save_and_remove_obsolete, copy, path, storage_options)
        writer.shutdown(wait=False)

    def _save_and_remove_obsolete(self, checkpoint: dict[str, Any], path: Any, storage_options: Any) -> None:
        _save(checkpoint, path, storage_options)
        with self._lock:
            obsolete, self._obsolete = self._obsolete or [], None
        for old in obsolete:
            super().remove_checkpoint(old)

    def load_checkpoint(self, path: Any, *arguments: Any, **keywords: Any) -> dict[str, Any]:
        self.teardown()
        if is_native_file(path):
            return read(path)
        require_intact(path)
        try:
            return super().load_checkpoint(path, *arguments, **keywords)
        except pickle.UnpicklingError:  # `weights_only` refuses paths and NumPy's values. `read` runs no code either.
            return read(path)

    def remove_checkpoint(self, path: Any) -> None:
        with self._lock:
            if self._obsolete is not None:
                self._obsolete.append(path)
                return
        super().remove_checkpoint(path)

    def teardown(self) -> None:
        """Wait for the write in flight, and raise its error if it had one."""
        write, self._write = self._write, None
        try:
            if write is not None:
                write.result()
        finally:
            self._obsolete = None


def _save(checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
    if not os.path.islink(path):
        save_atomically(checkpoint, path, storage_options)
        return
    # From `save_last="link"`. The link is replaced, since what it points to is another checkpoint.
    beside = Path(path).with_name(f".{Path(path).name}.saving")
    save_atomically(checkpoint, beside)
    beside.replace(path)


def is_stock(plugin: object) -> bool:
    """Whether it is the plug-in that a trainer has by default."""
    return type(plugin) in classes("plugins.TorchCheckpointIO")


def follow(trainer: Trainer, turns: Turns, patches: ExitStack) -> None:
    """Make the writes of one fit safe, and tell our plug-in which of them may go on in the background."""
    plugin = trainer.strategy.checkpoint_io
    if is_stock(plugin):
        patches.enter_context(replaced(plugin, "save_checkpoint", partial(_save_local_safely, plugin.save_checkpoint)))
    elif isinstance(plugin, CheckpointIO):
        patches.enter_context(replaced(plugin, "may_return_early", partial(_nobody_waits_for_file, trainer, turns)))
        for saver in callbacks_of(trainer, "ModelCheckpoint"):  # It picks a name that no file has.
            patches.enter_context(replaced(saver, "file_exists", partial(_after_write, plugin, saver.file_exists)))


def finish_writing(trainer: Trainer) -> None:
    if isinstance(trainer.strategy.checkpoint_io, CheckpointIO):
        trainer.strategy.checkpoint_io.teardown()


def _after_write(plugin: CheckpointIO, function: Callable[..., bool], *arguments: Any) -> bool:
    plugin.teardown()
    return function(*arguments)


def _save_local_safely(
    stock_save: Callable[..., None], checkpoint: dict[str, Any], path: Any, storage_options: Any = None
) -> None:
    """Lightning writes to the system's temporary folder, and from another disk copies that over the old file."""
    if "://" in str(path) or storage_options is not None:
        return stock_save(checkpoint, path, storage_options)
    try:
        return _save(checkpoint, path)
    except CannotReplaceError:  # A mounted bucket, which replaces a file when it is closed.
        return stock_save(checkpoint, path)


def _nobody_waits_for_file(trainer: Trainer, turns: Turns) -> bool:
    """A link, a logger that uploads, the user's own code or a process that is about to end may need it at once."""
    saver = turns.listener()
    is_routine = type(saver) in classes("callbacks.ModelCheckpoint") and not trainer.interrupted
    return is_routine and saver.save_last != "link" and not any(map(_may_upload, trainer.loggers))


def _may_upload(logger: object) -> bool:
    return overrides(logger, "after_save_checkpoint", "loggers.Logger", "loggers.TensorBoardLogger")


def folder_of(path: Any) -> str:
    """Of a checkpoint's path or URL."""
    return os.path.dirname(str(path)) or os.curdir
