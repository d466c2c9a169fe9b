"""Lightning's checkpoints in this library's file."""

from __future__ import annotations

import threading
from contextlib import ExitStack, closing
from typing import Any

from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins.io import TorchCheckpointIO

from ..._engine import Engine
from ..._errors import UnsupportedError
from ..._foreign.found import Found
from ..._foreign.readers.archive import Archive
from ..._foreign.readers.views import verify_blobs
from ..._format.tensorfile import is_tensor_file
from ..._read import read
from ..._save.saver import SaveOptions
from ..._storage import Location, locate
from .hooks import callers

_ZIP = b"PK\x03\x04"


class CheckpointIO(TorchCheckpointIO):
    """A plug-in that writes Lightning's checkpoints as this library's file: checksummed, atomic and without pickle.

    `ModelCheckpoint`'s saves are written in the background, and the files that they replace are removed only once
    they are whole. Any other save returns when its file is written. Checkpoints from `torch.save` still load.

    `load_from_checkpoint` cannot open these files. `resumable convert FILE OUT --to torch` makes one that it can.
    """

    def __init__(self) -> None:
        self._saver = Engine().saver
        self._lock = threading.Lock()
        # To be removed when the write in flight is whole. None if there is no such write.
        self._obsolete: list[Location] | None = None

    def __repr__(self) -> str:
        """The trainer of `pytorch_lightning` prints this when it refuses the plug-in."""
        return "<resumable's CheckpointIO, which is for lightning.pytorch and not for pytorch_lightning>"

    def __reduce__(self) -> tuple[Any, ...]:
        """Strategies that spawn processes pickle their plug-ins. A copy has no write in flight."""
        return type(self), ()

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        self.teardown()
        location, snapshot = locate(path, storage_options), Found(checkpoint, "Lightning").snapshot(str(path))
        self._obsolete = []
        self._saver.save(lambda: snapshot, location, SaveOptions(background=_may_return_early()), self._remove_obsolete)

    def load_checkpoint(self, path: Any, *arguments: Any, **keywords: Any) -> dict[str, Any]:
        self.teardown()
        location = locate(path)
        with closing(location.open()) as source:
            ours = is_tensor_file(source)
        return read(path) if ours else super().load_checkpoint(path, *arguments, **keywords)

    def remove_checkpoint(self, path: Any) -> None:
        with self._lock:
            if self._obsolete is not None:
                self._obsolete.append(locate(path))
                return
        locate(path).remove()

    def teardown(self) -> None:
        """Wait for the write in flight, and raise its error if it had one."""
        try:
            self._saver.wait()
        finally:
            self._obsolete = None

    def _remove_obsolete(self) -> None:
        with self._lock:
            obsolete, self._obsolete = self._obsolete or [], None
        for location in obsolete:
            location.remove()


def require_readable(plugin: object, path: Any) -> None:
    """`torch.load` does not check the CRCs that `torch.save` writes. Another plug-in's files are its own affair."""
    reader = getattr(plugin, "checkpoint_io", plugin)  # AsyncCheckpointIO wraps another.
    if not isinstance(reader, CheckpointIO) and type(reader) is not TorchCheckpointIO:
        return
    with ExitStack() as resources:
        source = resources.enter_context(closing(locate(path).open()))
        if is_tensor_file(source) and not isinstance(reader, CheckpointIO):
            raise UnsupportedError(
                f"{path} is no file of torch.save. If resumable.lightning.CheckpointIO wrote it, give the trainer that "
                "plug-in, or run `resumable convert FILE OUT --to torch`."
            )
        if source.read(0, min(source.size, len(_ZIP))) == _ZIP:
            verify_blobs(Archive(source, resources).members.values())


def _may_return_early() -> bool:
    """Others may count on the file at once, as does a link to it, or a process that is about to end."""
    savers = [frame for frame in callers() if isinstance(frame.f_locals.get("self"), ModelCheckpoint)]
    if not savers:
        return False
    hook, callback = savers[0].f_code.co_name, savers[0].f_locals["self"]
    return hook != "on_exception" and callback.save_last != "link"
