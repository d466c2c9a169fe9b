"""Sees a script's files from within its process: notes its checkpoints, and holds it to the boundary on any system.

It is in place before the script's first line, so it imports only the standard library.
"""

from __future__ import annotations

import functools
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NoReturn

from .boundary import Boundary, followed, unfollowed
from .files import CHECKPOINT_FILE, is_named_like_checkpoint
from .journal import Journal

_REMOTE_CHANGES = ("open", "pipe", "pipe_file", "put", "put_file", "rm", "rm_file", "mv")
_WRITING = os.O_WRONLY | os.O_RDWR


class Guard:
    def __init__(self, journal: Journal) -> None:
        self._journal, self._plan = journal, journal.plan
        self._boundary = Boundary(self._plan, lambda: self.has_optimizer, self.refuse, self._wrote)
        self._thread = threading.local()
        self._just_made: Path | None = None
        self._handlers: dict[str, Callable[..., None]] = {
            "open": self._opened,
            "os.rename": self._renamed,
            "os.link": functools.partial(self._linked, is_hard=True),
            "os.symlink": functools.partial(self._linked, is_hard=False),
            "shutil.copyfile": self._copied,
            "os.remove": self._removed,
            "shutil.rmtree": self._removed,
            "os.truncate": self._truncated,
            "os.mkdir": self._made_folder,
        }
        self._has_filled_buffer = False  # With a checkpoint, which the next file is then taken to get.
        self.has_optimizer = False
        self.writers = 0  # How many calls are writing a checkpoint now.
        self.on_write: Callable[[Path], object] = lambda path: None
        self.on_read: Callable[[Path], object] = lambda path: None

    @contextmanager
    def paused(self) -> Iterator[None]:
        """For the rehearsal's own work, in this thread."""
        before, self._thread.paused = getattr(self._thread, "paused", False), True
        try:
            yield
        finally:
            self._thread.paused = before

    def audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        handle = self._handlers.get(event)
        if handle is not None and not getattr(self._thread, "paused", False):
            with self.paused():
                handle(*arguments)

    @contextmanager
    def saving(self, target: object) -> Iterator[None]:
        """Around a call that writes a checkpoint to a path or an open file, whatever its name."""
        is_path = isinstance(target, (str, bytes, os.PathLike))
        if path := _resolved(target if is_path else getattr(target, "name", None)):
            with self.paused():
                is_just_made_elsewhere = path == self._just_made and not self._boundary.is_scratch(path)
                if is_just_made_elsewhere and self.has_optimizer and not path.stat().st_size:
                    path.unlink()  # The script has opened it for this call.
                    self.refuse("write", path)
                self._boundary.write(path, is_checkpoint=True)
        self._has_filled_buffer = path is None
        self.writers += 1
        try:
            yield
        finally:
            self.writers -= 1

    def refuse(self, deed: str, path: object) -> NoReturn:
        self._journal.halt("refused", deed=deed, path=str(path))

    def watch_safetensors(self, package: Any) -> None:
        """It opens its files in Rust, where no audit event is raised."""
        write, read = package.serialize_file, package.safe_open

        def serialize_file(tensors: Any, filename: Any, *rest: Any, **options: Any) -> Any:
            with self.saving(filename):
                return write(tensors, filename, *rest, **options)

        def safe_open(filename: Any, *rest: Any, **options: Any) -> Any:
            self.audit("open", (filename, "r", os.O_RDONLY))
            return read(filename, *rest, **options)

        package.serialize_file, package.safe_open = serialize_file, safe_open

    def watch_fsspec(self, package: Any) -> None:
        """Lightning writes to buckets through it. Some filesystems get their methods only once they are made."""
        maker: Any = type(package.AbstractFileSystem)
        make = maker.__call__

        def make_guarded(cls: type, *arguments: Any, **options: Any) -> Any:
            filesystem = make(cls, *arguments, **options)
            if not getattr(filesystem, "local_file", False):
                for name in _REMOTE_CHANGES:
                    if not isinstance(method := getattr(filesystem, name), functools.partial):
                        setattr(filesystem, name, functools.partial(self._change_remote, filesystem, name, method))
            return filesystem

        maker.__call__ = make_guarded

    def _change_remote(self, filesystem: Any, name: str, method: Any, /, *arguments: Any, **options: Any) -> Any:
        only_reads = name == "open" and "r" in (arguments[1] if len(arguments) > 1 else options.get("mode", "rb"))
        for path in () if only_reads else (*arguments[:2], options.get("path"), options.get("rpath")):
            if isinstance(path, str) and is_named_like_checkpoint(Path(path)) and not os.path.exists(path):
                self.refuse("delete" if name.startswith("rm") else "write", filesystem.unstrip_protocol(path))
        return method(*arguments, **options)

    def _opened(self, target: object, mode: object, flags: int) -> None:
        if flags & _WRITING:
            if path := _resolved(target):
                self._just_made = None if path.exists() else path
                self._boundary.write(path)
        elif self._plan.stop is not None and (path := _resolved(target)) and path.is_relative_to(self._plan.out):
            self.on_read(path)

    def _renamed(self, source: object, target: object, *folders: object) -> None:
        if (old := _entry(source)) and (new := _entry(target)):
            self._boundary.move(old, new)

    def _linked(self, source: Any, target: object, *folders: object, is_hard: bool) -> None:
        if new := _entry(target):
            old = followed(os.fsdecode(source)) if is_hard else new.parent / os.fsdecode(source)
            self._boundary.link(old, new, is_hard=is_hard)

    def _copied(self, source: object, target: object) -> None:
        if (old := _resolved(source)) and (new := _resolved(target)):
            self._boundary.copy(old, new)

    def _removed(self, target: object, folder: int | None = None) -> None:
        is_part_of_tree = folder not in (None, -1)  # `rmtree` has announced the whole.
        if not is_part_of_tree and (path := _entry(target)):
            self._boundary.remove(path)

    def _truncated(self, target: object, length: int) -> None:
        if path := _resolved(target):
            self._boundary.remove(path, "overwrite")

    def _made_folder(self, target: object, *rest: object) -> None:
        if path := _entry(target):
            self._boundary.make_folder(path)

    def _wrote(self, path: Path, is_checkpoint: bool) -> None:
        if path.is_relative_to(self._plan.out):
            is_named = path.relative_to(self._plan.out).as_posix() in self._plan.needs
            if is_checkpoint or is_named or self._has_filled_buffer or CHECKPOINT_FILE.search(path.name):
                self._has_filled_buffer = False
                self.on_write(path)
        elif not self._boundary.is_scratch(path):
            self._has_filled_buffer = False


def _resolved(target: object) -> Path | None:
    """None for a descriptor."""
    return followed(os.fsdecode(target)) if isinstance(target, (str, bytes, os.PathLike)) else None


def _entry(target: object) -> Path | None:
    return unfollowed(os.fsdecode(target)) if isinstance(target, (str, bytes, os.PathLike)) else None
