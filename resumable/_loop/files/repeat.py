"""Which files a resume puts back after the statements that it repeats, and when.

The files of the stop come back before the inner loop goes on. Where there is none, since the file is new or the killed
run has written it again after its last save, the inner loop may need the repeat's version. So that is *lent* to the
script until the iteration ends. A file that cannot be put back stays, and is named.

- A new file stays if it is open, has been read back, or lies in a cache or a temporary folder.
- A new file stays and is named if files have come or gone in its folder, since the killed run may have deleted it.
- One that another process writes too, or an archive that is still open, stays. Its former content is kept.
- If there is no room for a copy, a warning names the file, and it is not put back.
"""

from __future__ import annotations

import os
import tempfile
import time
import weakref
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from ..._distributed.group import Group
from ..._storage import Location
from .handles import Diverted, after_close, all_open, files_among, identity_of, is_written_in_order, key_of
from .journal import JOURNAL, Former, Journal, digest_of, kind_at, starts_with, version_at
from .nearby import OF_OTHERS, folders_around, is_in_a_cache, local_folder, written_since
from .writers import Writers


class NotPutBack(NamedTuple):
    path: str
    why: str
    is_loss: bool  # Whether the script's own write has replaced what was there.


class RepeatedWrites:
    def __init__(self, location: Location, group: Group) -> None:
        self._group, self._around = group, folders_around(location)
        self._journal = Journal(local_folder(location, JOURNAL), group.rank, group.size)
        self._diverted = Diverted()
        self._writers: Writers | None = None
        self._opened: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()  # For writing, with the path.
        self._read: set[str] = set()
        self._seen: set[str] = set()  # The paths that were written, by a writer that is watched.
        self._lent: dict[str, tuple[int, str]] = {}  # By path, the length and digest of the repeat's version.
        self._left: dict[str, NotPutBack] = {}
        self._exposed: dict[str, list[int]] = {}  # The versions of those files, whose use would spoil the resume.
        self.returned: list[str] = []  # The lent paths that `end` has given the killed run's version again.
        self._began_at = 0.0
        # By folder, when a name had last come or gone in it before any repeat.
        self._folder_times: dict[str, float] = {}
        group.agree(self._recover)
        self._journal.tidy()

    def _recover(self) -> None:
        self._folder_times = {os.path.dirname(former.path): former.folder_time for former in self._journal.recover()}

    @property
    def lent(self) -> Collection[str]:
        """The paths that hold the repeat's version until `end`."""
        return self._lent.keys()

    def watch(self, values: Iterable[Any], namespaces: Iterable[dict[str, Any]]) -> None:
        """As the repeat begins. `values` are those of the script's variables."""
        for file in files_among(values):
            if hasattr(file, "encoding"):
                self._diverted.add(file)
        self._began_at, self._writers = time.time(), Writers(self, namespaces)

    def changing(self, path: str) -> None:
        self._seen.add(path)
        for folder in (os.path.dirname(path), path):
            if folder not in self._folder_times and os.path.isdir(folder):
                self._folder_times[folder] = os.stat(folder).st_mtime
        if path not in self._left and (not os.path.lexists(path) or os.access(path, os.R_OK)):
            try:
                self._journal.keep(path, self._folder_times.get(os.path.dirname(path), 0.0))
            except OSError as error:  # To raise it would stop every resume, where the script's own write may succeed.
                why = f"could not be copied before it was changed again ({error.strerror}), and is not put back"
                self._left[path] = NotPutBack(path, why, is_loss=True)

    def changed(self, path: str) -> None:
        """A memory map, too, keeps its file open."""
        if self._writers is not None and not (kind_at(path) == "file" and identity_of(path) in all_open()):
            self._journal.note_content(path)

    def open(self, path: str, mode: str, open_it: Callable[[], Any]) -> Any:
        if set(mode).isdisjoint("wax+"):
            self._read.add(path)
            return open_it()
        adds_to_a_log = set(mode) - {"t"} == {"a"} and kind_at(path) == "file" and path not in self._journal.formers
        if not adds_to_a_log:
            self.changing(path)
        file = open_it()
        if adds_to_a_log:
            self._diverted.add(file)
        else:
            self._opened[file] = path
            after_close(file, partial(self.changed, path))
        return file

    def take_back(self, saved_at: float, lengths: Mapping[str, int]) -> list[NotPutBack]:
        """On all ranks, at an inner loop that was running.

        Args:
            saved_at: The time of the stop.
            lengths: Those that the script's open files had then.
        """
        self._group.agree(self._stop)
        held = {path: file for file, path in self._opened.items() if not file.closed}
        # Such as an archive, whose writer remembers what it has put where.
        begun_anew = [
            path
            for path, file in held.items()
            if key_of(file) not in lengths and not hasattr(file, "encoding") and file.mode != "ab"
        ]
        seen = Counter(path for of_rank in self._group.all_gather(self._seen) for path in of_rank)
        self._group.agree(lambda: self._leave_what_cannot_go_back(begun_anew, seen))
        self._group.agree(lambda: self._put_back(saved_at))
        for path in held.keys() - begun_anew:
            _go_on_writing(held[path], lengths)
        self._opened.clear()
        self._journal.tidy()
        written = set(written_since(self._began_at, self._around) if self._group.rank == 0 else ())
        for path in sorted(written.difference(seen)):
            why = "was written by an unknown writer while statements ran again, and is not put back"
            self._left[path] = NotPutBack(path, why, is_loss=False)
        left, self._left = list(self._left.values()), {}
        self._exposed |= {it.path: _mark_unread(it.path) for it in left if kind_at(it.path) == "file"}
        return left

    def _leave_what_cannot_go_back(self, begun_anew: Collection[str], seen: Counter[str]) -> None:
        """`seen` counts the ranks that have written each path."""
        for former in list(self._journal.formers.values()):
            if former.path in begun_anew:
                why = "is still open, and lacks what was written to it before the stop"
            elif seen[former.path] == 1 and former.lent is None and self._journal.is_anothers(former):
                why = "was also written by an unknown writer while statements ran again, and is not put back"
            else:
                continue
            if kept := self._journal.give_up(former):
                self._left[former.path] = NotPutBack(former.path, f"{why}; its former content is in {kept}", True)

    def _stop(self, *, keeps_writes: bool = False) -> None:
        if self._writers is not None:
            self._writers.stop()
            self._writers = None
        self._diverted.end(keeps_writes=keeps_writes)
        for file in list(self._opened):
            with suppress(ValueError):  # It is closed.
                file.flush()

    def _put_back(self, saved_at: float) -> None:
        journal, in_use, due = self._journal, all_open(), []
        may_have_been_there = {path for path in journal.formers if self._time_of_nearest_folder(path) > saved_at}
        for former in list(journal.formers.values()):
            is_open = identity_of(former.path) in in_use
            is_new = former.kind == "nothing" and os.path.lexists(former.path)
            if is_new and (is_open or self._is_scratch(former.path)):
                journal.forget([former])
            elif is_new and former.path in may_have_been_there:
                journal.forget([former])
                if kind_at(former.path) == "file" and not OF_OTHERS.search(os.path.basename(former.path)):
                    why = "was not there, and has been written on the weights of the stop"
                    self._left[former.path] = NotPutBack(former.path, why, is_loss=False)
            elif is_new or (not is_open and self._is_of_a_later_step(former, saved_at)):
                self._lend(former)
            else:
                due.append(former)
        # A folder and a file cannot both have one name.
        due += (f for f in journal.formers.values() if f.lent and any(_is_in_the_way(f, other) for other in due))
        journal.put_back(due)

    def _time_of_nearest_folder(self, path: str) -> float:
        """If no name has come or gone since the stop, a file that is new now was not there at the stop either."""
        formers, folder = self._journal.formers, os.path.dirname(path)
        while folder in formers and formers[folder].kind == "nothing":
            folder = os.path.dirname(folder)
        return self._folder_times.get(folder, 0.0)

    def _is_scratch(self, path: str) -> bool:
        """Whether it is in a cache or a temporary folder, where a library such as a compiler relies on it."""
        root = next((root for root in self._around if Path(path).is_relative_to(root)), None)
        temporary = Path(tempfile.gettempdir()).resolve()
        if Path(path).is_relative_to(temporary) and (root is None or temporary.is_relative_to(root)):
            return True
        return is_in_a_cache(path, self._around)

    def _is_of_a_later_step(self, former: Former, saved_at: float) -> bool:
        """Not so if it only goes on where the repeat's version ends."""
        copy = self._journal.copy_of(former)
        if not former.kind == kind_at(former.path) == "file" or copy.stat().st_mtime <= saved_at:
            return False
        return not starts_with(copy, former.path)

    def _lend(self, former: Former) -> None:
        if kind_at(former.path) == "file":
            length = os.path.getsize(former.path)
            self._lent[former.path] = length, digest_of(former.path, length)
            _mark_unread(former.path)
        self._journal.lend(former)

    def keep_all(self) -> None:
        """Where the statements turn out to be no repeat, since nothing else of them is taken back either."""
        if self._writers is not None:
            self._stop(keeps_writes=True)
            self._journal.forget([former for former in self._journal.formers.values() if former.lent is None])

    def end(self) -> list[str]:
        """As the iteration ends, in any way. Gives the lent and left files that the script has used."""
        others_may_write = self._writers is not None and self._group.size > 1  # Then it is left to the next start.
        self._stop()
        exposed = [path for path, version in self._exposed.items() if self._was_read(path, version)]
        if others_may_write or not self._journal.formers:
            return exposed
        formers, in_use = list(self._journal.formers.values()), all_open()
        used = [former.path for former in formers if former.path in self._lent and self._was_used(former)]
        new = (former for former in formers if former.kind == "nothing" and former.lent is not None)
        needed = [f for f in new if f.path in used or f.path in self._read or identity_of(f.path) in in_use]
        self._journal.forget([*needed, *(f for f in formers if f.lent and not version_at(f.path) and f not in needed)])
        due = list(self._journal.formers.values())
        self.returned = [f.path for f in due if f.lent is not None and f.kind == "file" and not f.is_superseded]
        self._journal.put_back(due)
        self._journal.tidy()
        return [*exposed, *used]

    def _was_read(self, path: str, version: list[int]) -> bool:
        """If the script's own file is gone, it may have been read first."""
        if not (now := version_at(path)):
            return path in self._seen
        return now == version and not is_marked_unread(path)

    def _was_used(self, former: Former) -> bool:
        """Whether it was read or taken away, or added to in the place of the killed run's."""
        if kind_at(former.path) != "file":
            return True
        if not former.is_superseded:
            return not is_marked_unread(former.path)
        length, digest = self._lent[former.path]
        is_longer = os.path.getsize(former.path) > length
        return former.kind == "file" and is_longer and digest_of(former.path, length) == digest


def _is_in_the_way(lent: Former, due: Former) -> bool:
    return due.kind in ("file", "link") and lent.path.startswith(due.path + os.sep)


def _go_on_writing(file: Any, lengths: Mapping[str, int]) -> None:
    """Where the script stood at the stop, or else at the end."""
    if is_written_in_order(file) and "a" not in file.mode:
        end = os.fstat(file.fileno()).st_size
        file.seek(min(lengths.get(key_of(file), end), end))
        file.truncate()


def _mark_unread(path: str) -> list[int]:
    """A read from now on, by any process, will show. Gives the file's version, if it could be marked."""
    with suppress(OSError):
        os.utime(path, ns=(0, os.stat(path).st_mtime_ns))
        return version_at(path)
    return []


def is_marked_unread(path: str) -> bool:
    with suppress(OSError):
        return os.stat(path).st_atime_ns == 0
    return False
