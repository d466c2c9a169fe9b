"""Moves a script's descriptors from a file that is kept to the stand-in in its place. Part of the warden.

The process that has caused the change moves at once, and any other at its next write. Where that would not be as in a
real run, the script is stopped: if another process reads first, or if two would lose a position that they share.
"""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from pathlib import Path

from . import peers
from .boundary import Boundary, Inode, inode_of
from .syscalls import Call, Listener, Reads


class Descriptors:
    def __init__(self, boundary: Boundary, opened: Callable[[Path, int], AbstractContextManager[int]]) -> None:
        """`opened` opens a path with these flags."""
        self._boundary, self._opened, self._reads = boundary, opened, Reads()
        self._behind: dict[Inode, Path] = {}  # The kept files that other processes have had open.
        self._openers = defaultdict[Path, set[int]](set)  # Any other process that writes there has inherited the file.
        self._moved = defaultdict[Inode, dict[int, bool]](dict)  # By process, whether it had inherited it.

    def note_open(self, call: Call, path: Path) -> None:
        if not self._boundary.is_scratch(path):
            self._openers[path].add(peers.ids(call.thread)[0])

    def after_change(self, listener: Listener, call: Call, path: Path) -> None:
        """The file at this path may just have got a stand-in."""
        if not (replaced := self._boundary.replaced_by(path)):
            return
        self._move(listener, call, path, replaced)
        for link in peers.descriptors_under(os.getpid()):
            with suppress(FileNotFoundError, ProcessLookupError, PermissionError):  # It has just been closed.
                if replaced(status := link.stat()):
                    self._behind[inode_of(status)] = path
                    if peers.is_open_for_reading(link):
                        self._reads.watch(link, path)

    def before_use(self, listener: Listener, call: Call) -> None:
        """Of the descriptor that it writes to or resizes."""
        path = self._behind.get(inode_of(os.stat(call.open_file()))) if self._behind else None
        if path and (replaced := self._boundary.replaced_by(path)):
            self._move(listener, call, path, replaced)

    def require_no_stale_read(self) -> None:
        if path := self._reads.latest():
            self._boundary.refuse("replace a file that another of its processes reads,", path)

    def _move(self, listener: Listener, call: Call, path: Path, replaced: Callable[[os.stat_result], bool]) -> None:
        """Those that are open alike are taken for duplicates."""
        alike: dict[tuple[int, int], dict[int, int]] = {}
        for number, status in call.open_files().items():
            if replaced(status):
                position, flags, _ = call.opened(number)
                alike.setdefault((position, flags & ~os.O_CLOEXEC), {})[number] = flags
                if flags & os.O_ACCMODE and not flags & os.O_APPEND:
                    self._require_own_position(peers.ids(call.thread)[0], inode_of(status), path)
        for (position, flags), numbers in alike.items():
            with self._opened(path, flags) as own:
                os.lseek(own, position, os.SEEK_SET)
                for number, its_flags in numbers.items():
                    listener.give(call, own, its_flags, number)

    def _require_own_position(self, process: int, kept: Inode, path: Path) -> None:
        moved = self._moved[kept]
        moved[process] = process not in self._openers[path]
        if len(moved) > 1 and any(moved.values()):
            self._boundary.refuse("replace a file that its processes write through one descriptor,", path)
