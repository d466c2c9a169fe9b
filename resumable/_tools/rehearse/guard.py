"""Sees a script's files from within its process: notes its checkpoints, and holds it to the boundary on any system.

It is in place before the script's first line, so it imports only the standard library.

A file in the scratch folder counts as a checkpoint if torch or safetensors writes it, or if `open` does and its suffix
or `--resume` marks it.
"""

from __future__ import annotations

import functools
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NoReturn

from . import files, peers
from .boundary import Boundary, followed, unfollowed
from .journal import Journal, first_event

_WRITING = os.O_WRONLY | os.O_RDWR


class Guard:
    def __init__(self, journal: Journal) -> None:
        self._journal, self._plan = journal, journal.plan
        first = first_event(self._plan)
        # A server that ran before the rehearsal may start a process for the script, which the warden does not see.
        self.has_warden = first["kind"] == "watched" and peers.descends(os.getpid(), first["pid"])
        self.boundary = Boundary(
            self._plan, lambda: self.has_optimizer, self.refuse, self._wrote, keeps_files=not self.has_warden
        )
        self._thread = threading.local()
        self._read_back: set[Path] = set()  # Or written anew, so that a read gives nothing of an earlier start.
        self._just_made: Path | None = None
        self.handlers: dict[str, Callable[..., None]] = {
            "open": self._opened,
            "os.rename": self._renamed,
            "os.link": functools.partial(self._linked, is_hard=True),
            "os.symlink": functools.partial(self._linked, is_hard=False),
            "shutil.copyfile": self._copied,
            "os.remove": self._removed,
            "os.rmdir": self._removed_folder,
            "shutil.rmtree": self._removed,
            "os.truncate": self._truncated,
            "os.utime": self._touched,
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
        handle = self.handlers.get(event)
        if handle is not None and not getattr(self._thread, "paused", False):
            with self.paused():
                handle(*arguments)

    @contextmanager
    def saving(self, target: object) -> Iterator[None]:
        """Around a call that writes a checkpoint to a path or an open file, whatever its name."""
        is_path = isinstance(target, (str, bytes, os.PathLike))
        if path := _resolved(target if is_path else getattr(target, "name", None)):
            with self.paused():
                is_just_made_elsewhere = path == self._just_made and not self.boundary.is_scratch(path)
                if is_just_made_elsewhere and self.has_optimizer and not path.stat().st_size:
                    path.unlink()  # The script has opened it for this call.
                    self.refuse("write", path)
                self.boundary.write(path, is_checkpoint=True)
        self._has_filled_buffer = path is None
        self.writers += 1
        try:
            yield
        finally:
            self.writers -= 1

    def refuse(self, deed: str, path: object, server: str = "") -> NoReturn:
        """`server` is what the user would have to allow."""
        self._journal.halt("refused", deed=deed, path=str(path), server=server)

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

    def _opened(self, target: object, mode: object, flags: int) -> None:
        if flags & _WRITING:
            if path := _resolved(target):
                self._just_made = None if path.exists() else path
                self.boundary.write(path, files.harm_of(flags))
                self._read_back.update([path] * bool(flags & os.O_TRUNC))
        elif self._plan.stop is not None and (path := _resolved(target)):
            if path.is_relative_to(self._plan.out):
                self.on_read(path)
            elif path not in self._read_back and self.boundary.is_output(path):
                self._read_back.add(path)
                self._journal.note("read back", path=str(path), numbers=files.numbers_in(path))

    def _renamed(self, source: object, target: object, *folders: object) -> None:
        if (old := _entry(source)) and (new := _entry(target)):
            self.boundary.move(old, new)
            self._read_back.add(new)

    def _linked(self, source: Any, target: object, *folders: object, is_hard: bool) -> None:
        if new := _entry(target):
            old = followed(os.fsdecode(source)) if is_hard else new.parent / os.fsdecode(source)
            self.boundary.link(old, new, is_hard=is_hard)

    def _copied(self, source: object, target: object) -> None:
        if (old := _resolved(source)) and (new := _resolved(target)):
            self.boundary.copy(old, new)

    def _removed(self, target: object, folder: int | None = None) -> None:
        is_part_of_tree = folder not in (None, -1)  # `rmtree` has announced the whole.
        if not is_part_of_tree and (path := _entry(target)):
            self.boundary.remove(path)

    def _removed_folder(self, target: object, folder: int | None = None) -> None:
        if folder in (None, -1) and (path := _entry(target)):
            self.boundary.remove_folder(path)

    def _truncated(self, target: object, length: int) -> None:
        if path := _resolved(target):
            self.boundary.write(path)

    def _touched(self, target: object, *rest: object) -> None:
        if path := _resolved(target):
            self.boundary.touch(path)

    def _made_folder(self, target: object, *rest: object) -> None:
        if path := _entry(target):
            self.boundary.make_folder(path)

    def _wrote(self, path: Path, is_checkpoint: bool) -> None:
        if path.is_relative_to(self._plan.out):
            is_named = path.relative_to(self._plan.out).as_posix() in self._plan.needs
            if is_checkpoint or is_named or self._has_filled_buffer or files.CHECKPOINT_FILE.search(path.name):
                self._has_filled_buffer = False
                self.on_write(path)
        elif not self.boundary.is_scratch(path):
            self._has_filled_buffer = False


def _resolved(target: object) -> Path | None:
    """None for a descriptor."""
    return followed(os.fsdecode(target)) if isinstance(target, (str, bytes, os.PathLike)) else None


def _entry(target: object) -> Path | None:
    return unfollowed(os.fsdecode(target)) if isinstance(target, (str, bytes, os.PathLike)) else None
