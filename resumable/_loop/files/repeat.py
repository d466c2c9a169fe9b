"""Which files a resume puts back after the statements that it repeats, and when.

The files of the stop come back before the inner loop goes on. Where there is none, since the file is new or the killed
run has written it again after its last save, the inner loop may need the repeat's version. So that is *lent* to the
script until the iteration ends.
"""

from __future__ import annotations

import os
import re
import tempfile
import time
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from xxhash import xxh3_64, xxh3_64_hexdigest

from ..._distributed.group import Group
from ..._storage import LocalPath, Location
from .handles import Diverted, all_open, files_among, identity_of, is_written_in_order, key_of
from .journal import Former, Journal, kind_at, version_at
from .writers import Writers

_JOURNAL = ".repeat"
_CACHE = re.compile(r"^\.|cache|^torchinductor", re.IGNORECASE)  # A folder's name.
_OF_OTHERS = re.compile(r"\.(log|out|err|wandb)$|tfevents|^\.|^ckpt-\d+-")  # Logs, and other runs' checkpoints.
_MOST_SEARCHED = 1000  # Of the files and folders around the run.
_CHUNK = 1 << 20


class NotPutBack(NamedTuple):
    begun_anew: list[str]  # Their writers are still at work, and could not go on in the former content.
    unseen: list[str]  # Their writers are not watched.


class RepeatedWrites:
    def __init__(self, location: Location, group: Group) -> None:
        self._group, self._around = group, [Path.cwd().resolve()]
        if isinstance(location, LocalPath):
            folder = Path(location.identity, _JOURNAL)
            self._around.insert(0, folder.parent.parent)
        else:
            folder = Path(tempfile.gettempdir(), f"resumable{_JOURNAL}-{xxh3_64_hexdigest(location.address.encode())}")
        self._journal, self._diverted = Journal(folder.resolve(), group.rank, group.size), Diverted()
        self._writers: Writers | None = None
        self._opened: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()  # For writing, with the path.
        self._read: set[str] = set()
        self._seen: set[str] = set()  # The paths that were written, by a writer that is watched.
        self._lent: dict[str, tuple[int, bytes]] = {}  # By path, the length and digest of the repeat's version.
        self._began_at = 0.0
        group.agree(self._journal.recover)
        self._journal.tidy()

    def watch(self, values: Iterable[Any], namespaces: Iterable[dict[str, Any]]) -> None:
        """As the repeat begins. `values` are those of the script's variables."""
        for file in files_among(values):
            if hasattr(file, "encoding"):
                self._diverted.add(file)
        self._began_at, self._writers = time.time(), Writers(self, namespaces)

    def changing(self, path: str) -> None:
        self._seen.add(path)
        if not os.path.lexists(path) or os.access(path, os.R_OK):
            self._journal.keep(path)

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
        return file

    def take_back(self, saved_at: float, lengths: Mapping[str, int]) -> NotPutBack:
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
        formers = self._journal.formers
        lost = [path for path in begun_anew if path in formers and formers[path].kind == "file"]
        self._journal.forget([formers[path] for path in begun_anew if path in formers])
        self._group.agree(lambda: self._put_back(saved_at))
        for path in held.keys() - begun_anew:
            _go_on_writing(held[path], lengths)
        self._opened.clear()
        self._journal.tidy()
        unseen = set(self._written_since(self._began_at)) if self._group.rank == 0 else set()
        return NotPutBack(lost, sorted(unseen.difference(*self._group.all_gather(self._seen))))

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
        for former in list(journal.formers.values()):
            is_open = identity_of(former.path) in in_use
            is_new = former.kind == "nothing" and os.path.lexists(former.path)
            if is_new and (is_open or self._is_scratch(former.path)):
                journal.forget([former])
            elif is_new or (not is_open and self._is_of_a_later_step(former, saved_at)):
                self._lend(former)
            else:
                due.append(former)
        # A folder and a file cannot both have one name.
        due += (f for f in journal.formers.values() if f.lent and any(_is_in_the_way(f, other) for other in due))
        journal.put_back(due)

    def _is_scratch(self, path: str) -> bool:
        """Whether it is in a cache or a temporary folder, where a library such as a compiler relies on it."""
        root = next((root for root in self._around if Path(path).is_relative_to(root)), None)
        temporary = Path(tempfile.gettempdir()).resolve()
        if Path(path).is_relative_to(temporary) and (root is None or temporary.is_relative_to(root)):
            return True
        return any(map(_CACHE.search, Path(path).relative_to(root or Path(path).anchor).parent.parts))

    def _is_of_a_later_step(self, former: Former, saved_at: float) -> bool:
        """Not so if it only goes on where the repeat's version ends."""
        copy = self._journal.copy_of(former)
        if not former.kind == kind_at(former.path) == "file" or copy.stat().st_mtime <= saved_at:
            return False
        length = os.path.getsize(former.path)
        return _digest(copy, length) != _digest(former.path, length)

    def _lend(self, former: Former) -> None:
        if kind_at(former.path) == "file":
            status = os.stat(former.path)
            self._lent[former.path] = status.st_size, _digest(former.path, status.st_size)
            with suppress(OSError):
                os.utime(former.path, ns=(0, status.st_mtime_ns))  # A read from now on, by any process, will show.
        self._journal.lend(former)

    def _written_since(self, moment: float) -> Iterator[str]:
        """The files near the run's folder and the working directory."""
        in_use = all_open()
        for entry in islice(_nearest_first(self._around), _MOST_SEARCHED):
            with suppress(OSError):
                is_written = entry.is_file(follow_symlinks=False) and entry.stat().st_mtime >= moment
                if is_written and not _OF_OTHERS.search(entry.name) and identity_of(entry.path) not in in_use:
                    yield entry.path

    def keep_all(self) -> None:
        """Where the statements turn out to be no repeat, since nothing else of them is taken back either."""
        if self._writers is not None:
            self._stop(keeps_writes=True)
            self._journal.forget([former for former in self._journal.formers.values() if former.lent is None])

    def end(self) -> list[str]:
        """As the iteration ends, in any way. Gives the lent files that the script has used."""
        others_may_write = self._writers is not None and self._group.size > 1  # Then it is left to the next start.
        self._stop()
        if others_may_write or not self._journal.formers:
            return []
        formers, in_use = list(self._journal.formers.values()), all_open()
        used = [former.path for former in formers if former.path in self._lent and self._was_used(former)]
        new = (former for former in formers if former.kind == "nothing" and former.lent is not None)
        needed = [f for f in new if f.path in used or f.path in self._read or identity_of(f.path) in in_use]
        self._journal.forget([*needed, *(f for f in formers if f.lent and not version_at(f.path) and f not in needed)])
        self._journal.put_back(list(self._journal.formers.values()))
        self._journal.tidy()
        return used

    def _was_used(self, former: Former) -> bool:
        """Whether it was read or taken away, or added to in the place of the killed run's."""
        if kind_at(former.path) != "file":
            return True
        if not former.is_superseded:
            return os.stat(former.path).st_atime_ns != 0
        length, digest = self._lent[former.path]
        is_longer = os.path.getsize(former.path) > length
        return former.kind == "file" and is_longer and _digest(former.path, length) == digest


def _is_in_the_way(lent: Former, due: Former) -> bool:
    return due.kind in ("file", "link") and lent.path.startswith(due.path + os.sep)


def _go_on_writing(file: Any, lengths: Mapping[str, int]) -> None:
    """Where the script stood at the stop, or else at the end."""
    if is_written_in_order(file) and "a" not in file.mode:
        end = os.fstat(file.fileno()).st_size
        file.seek(min(lengths.get(key_of(file), end), end))
        file.truncate()


def _digest(path: str | Path, length: int) -> bytes:
    """Of the start of a file."""
    hasher = xxh3_64()
    with open(path, "rb") as file:
        for start in range(0, length, _CHUNK):
            hasher.update(file.read(min(_CHUNK, length - start)))
    return hasher.digest()


def _nearest_first(roots: Iterable[Path]) -> Iterator[os.DirEntry[str]]:
    folders = list(dict.fromkeys(map(str, roots)))
    for folder in folders:
        with suppress(OSError), os.scandir(folder) as entries:
            for entry in islice(entries, _MOST_SEARCHED // 4):
                yield entry
                if entry.is_dir(follow_symlinks=False) and not _CACHE.search(entry.name):
                    folders.append(entry.path)
