"""The files of weights that a script removes or renames after a save. A resume from that save needs them again.

Each stays on the disk, as a hard link in the run's folder, until a later save is whole.
"""

from __future__ import annotations

import os
import shutil
import tempfile
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from pathlib import Path

from .handles import key_of_path
from .journal import is_made_here, kind_at
from .repeat import NotPutBack

_RECORD, _FILE = "record", "file"
_GONE = "was removed by the killed run after its save, and the run's folder could not hold a hard link to it"


class Removed:
    """In `folder`, each has a folder with a record and the link."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._before_the_save, self._since = dict[str, Path](), dict[str, Path]()  # By path.

    def put_back(
        self, saved: Collection[str], saved_at: float, set_aside: Callable[[str], None]
    ) -> tuple[list[str], list[NotPutBack]]:
        """At a start. `saved` are the keys of the files that were there at the save."""
        back, gone = list[str](), []
        for at, path, entry in sorted(self._left_behind()):
            if at >= saved_at and key_of_path(path) in saved and path not in back:
                try:
                    _put_back(entry / _FILE, path, set_aside)
                    back.append(path)
                except OSError:
                    gone += [NotPutBack(path, _GONE, is_loss=False)] * (not os.path.lexists(path))
        shutil.rmtree(self._folder, ignore_errors=True)
        return back, gone

    def _left_behind(self) -> Iterator[tuple[float, str, Path]]:
        for entry in self._folder.glob("*"):
            with suppress(OSError, ValueError):
                inode, at, path = os.fsdecode((entry / _RECORD).read_bytes()).split(" ", 2)
                if is_made_here(entry.stat(), int(inode)):
                    yield float(at), path, entry

    def keep(self, path: str) -> None:
        """Before it goes. Of the versions between two saves, the first stays."""
        if path not in self._since and kind_at(path) in ("file", "link"):
            with suppress(OSError):
                self._folder.mkdir(parents=True, exist_ok=True)
                entry = self._since[path] = Path(tempfile.mkdtemp(dir=self._folder))
                (entry / _RECORD).write_bytes(os.fsencode(f"{entry.stat().st_ino} {time.time()} {path}"))
                os.link(path, entry / _FILE, follow_symlinks=False)

    def save(self) -> None:
        self.end()
        self._before_the_save, self._since = self._since, {}

    def end(self) -> None:
        """The last save is whole by the next one, or by the loop's end."""
        while self._before_the_save:
            shutil.rmtree(self._before_the_save.popitem()[1], ignore_errors=True)


def _put_back(link: Path, path: str, set_aside: Callable[[str], None]) -> None:
    """As a file of its own, since a rename onto another name of the same file does nothing."""
    if link.lstat().st_nlink > 1:
        link = Path(shutil.copy2(link, link.with_suffix(".copy"), follow_symlinks=False))
    if os.path.lexists(path):
        set_aside(path)
    os.makedirs(os.path.dirname(path), exist_ok=True)
    os.rename(link, path)
