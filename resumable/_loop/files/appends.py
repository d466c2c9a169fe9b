"""The rows that a script appends to its logs. A resume takes out those that the killed run had added after its save.

A log may have other writers, such as the other runs of a sweep. So each write is noted as it is made, and a resume
takes out only a stretch whose checksum is that of the noted bytes. If other lines lie between them, all stay and the
log is named.

A log is known by its suffix. Any other file may be a counter that is meant to outlast the kill. What `logging` or the
standard streams write is a diary of the process, and stays like the lines on a terminal.
"""

from __future__ import annotations

import json
import mmap
import os
import shutil
import stat
import sys
import weakref
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, fields
from functools import partial
from pathlib import Path
from typing import Any

from ..._code.interpreter import caller
from ..._distributed.group import Group
from ..._graph.classes import is_in
from .handles import all_open, files_among, identity_of, key_of_path, raw_of
from .journal import is_made_here
from .names import is_named_like_a_log
from .nearby import is_near, way_to
from .open_files import Writer, open_writers
from .repeat import NotPutBack

_DIARISTS = ("logging", "loguru")
_TAIL = 64  # So many of the last bytes are noted, to find the rows again once another run has taken out its own.
_MOST_TRIED = 100  # Of the places where those bytes stand.
_ROOM = 400  # For a record without its path. Each has one length, so that one write replaces it.
_SHARED = "holds other lines between the rows that the killed run had added after its save, so those stay in it"
End = Sequence[int]  # Of a record's rows at some time: their number of bytes, and their checksum.


@dataclass
class _Record:
    """What one process has appended to one log."""

    path: str  # From the working directory, if it is in that.
    token: str  # By which a checkpoint knows that it speaks of this record.
    is_new: bool  # Whether it has made the file.
    has_stale_rows: bool  # Of an earlier process.
    is_saved: bool = False  # Whether its run has surely had a checkpoint.
    is_an_archive: bool = False
    size: int = 0
    checksum: int = 0
    unbroken: int = 0  # How many of the last bytes lie in one stretch.
    tail: str = ""  # In hexadecimal.
    end: int = 0  # The place in the file after its last write.
    inode: int = 0  # Of the record's own file.


class Appends:
    """Its records are in `folder`."""

    def __init__(self, folder: Path, group: Group, around: Sequence[Path]) -> None:
        self._folder, self._group, self._around = folder, group, around
        self._pid, self._cwd = os.getpid(), Path.cwd().resolve()
        self._records: dict[str, _Record] = {}
        self._followed: weakref.WeakSet[Any] = weakref.WeakSet()  # Raw files.
        self._new: set[str] = set()
        self._has_saved = False
        self.cut: list[str] = []  # The logs that are as they were at the save again.
        self.stale: set[str] = set()  # Those that hold rows of later steps.

    def take_out(self, ends: Mapping[str, End] | None, place_to_keep: Callable[[str], Path]) -> list[NotPutBack]:
        """At a start. `ends` are the checkpoint's, or None if there is none."""
        self._has_saved = ends is not None
        for entry, record in self._left_behind():
            path, (size, checksum) = os.path.realpath(self._cwd / record.path), (ends or {}).get(record.token, (0, 0))
            is_of_this_run = ends is not None or not record.is_saved  # Or else the user has deleted its checkpoints.
            with suppress(OSError):
                if is_of_this_run and (count := record.size - size) > 0:
                    start = _find_rows(path, record, count, checksum) if self._may_cut(path, record, entry) else None
                    if start is not None:
                        _cut(path, range(start, start + count), place_to_keep(path), is_new=record.is_new)
                        self.cut.append(path)
                    elif os.path.getsize(path) > record.end - count:
                        self.stale.add(path)
                if is_of_this_run and record.has_stale_rows:
                    self.stale.add(path)
            with suppress(OSError):
                if path not in self.stale:
                    entry.unlink()
        return [NotPutBack(path, _SHARED, is_loss=False) for path in sorted(self.stale)]

    def _left_behind(self) -> Iterator[tuple[Path, _Record]]:
        for entry in sorted(self._folder.glob("*-*")):
            with suppress(OSError, ValueError, TypeError):  # Another rank has dealt with it, or it is damaged.
                record = _Record(**json.loads(entry.read_bytes()))
                is_whole = all(type(vars(record)[it.name]).__name__ == it.type for it in fields(record))
                is_own = int(entry.name.rpartition("-")[2]) % self._group.size == self._group.rank
                if is_whole and is_own and bytes.fromhex(record.tail) and "\0" not in record.path:
                    yield entry, record

    def _may_cut(self, path: str, record: _Record, entry: Path) -> bool:
        """A run's folder may come from anyone, so a copy of one reaches only the logs near it."""
        is_a_near_log = is_named_like_a_log(path) and is_near(path, self._around)
        return not record.is_an_archive and (is_a_near_log or is_made_here(entry.stat(), record.inode))

    def follow_open_logs(self) -> None:
        """Those that the script has opened above its loop."""
        streams = [it.fileno() for it in files_among([sys.stdout, sys.stderr])]
        for writer in (it for it in _appending() if not it.is_an_archive and it.descriptor not in streams):
            if is_named_like_a_log(writer.path):
                with writer.at_rest():
                    self.follow(writer.file, os.path.realpath(writer.path), is_new=False)

    def follow(self, file: Any, path: str, *, is_new: bool) -> None:
        """Note its writes from now on. Its buffers look up the raw file's `write` at each call."""
        raw = raw_of(file)
        if stat.S_ISREG(os.fstat(raw.fileno()).st_mode):
            raw.write = partial(self._write, weakref.ref(raw), raw.fileno(), path)
            self._followed.add(raw)
            self._new.update([path] * is_new)

    def _write(self, raw: Callable[[], Any], descriptor: int, path: str, data: Any) -> int:
        """The garbage collector clears a weak reference before it lets the file's buffers write their rest."""
        count = os.write(descriptor if (file := raw()) is None else file.fileno(), data)
        is_for_the_diary = is_in(caller().f_globals.get("__name__"), _DIARISTS)
        if count and self._pid == os.getpid() and not is_for_the_diary:
            self._note(path, os.lseek(descriptor, 0, os.SEEK_CUR), memoryview(data).cast("B")[:count])
        return count

    def forget(self, path: str) -> None:
        """The script begins it anew."""
        self.stale.discard(path)
        if (record := self._records.pop(path, None)) is not None:
            record.size = 0
            self._store(record)

    def _note(self, path: str, end: int, data: memoryview) -> None:
        if (record := self._records.get(path)) is None:
            name = way_to(path, self._cwd)
            is_new = path in self._new and end == len(data)
            record = self._records[path] = _Record(name, os.urandom(8).hex(), is_new, path in self.stale)
        record.unbroken = len(data) + (record.unbroken if record.end == end - len(data) else 0)
        record.tail = (record.tail + data[-_TAIL:].hex())[-2 * _TAIL :]
        record.size, record.checksum, record.end = record.size + len(data), zlib.crc32(data, record.checksum), end
        self._store(record)

    def _store(self, record: _Record) -> None:
        with suppress(OSError):  # Then it no longer fits the log, and a resume names that.
            if not record.inode:
                self._folder.mkdir(parents=True, exist_ok=True)
            name = f"{key_of_path(record.path)}-{self._group.rank}"
            descriptor = os.open(self._folder / name, os.O_WRONLY | os.O_CREAT, 0o600)
            try:
                record.inode = os.fstat(descriptor).st_ino
                os.write(descriptor, json.dumps(vars(record)).ljust(len(json.dumps(record.path)) + _ROOM).encode())
            finally:
                os.close(descriptor)

    def save(self) -> dict[str, End]:
        """By token."""
        ends: dict[str, End] = {}
        for writer in self._open_logs():
            with writer.at_rest():
                if record := self._records.get(os.path.realpath(writer.path)):
                    ends[record.token] = [record.size, record.checksum]
                    if writer.is_an_archive and not record.is_an_archive:
                        record.is_an_archive = True
                        self._store(record)
        self._note_checkpoint()
        self._has_saved = True
        return {**{it.token: [it.size, it.checksum] for it in list(self._records.values())}, **ends}

    def _note_checkpoint(self) -> None:
        """The last save is whole by the next one, or by the loop's end."""
        for record in (it for it in list(self._records.values()) if self._has_saved and not it.is_saved):
            record.is_saved = True
            self._store(record)

    def end(self) -> None:
        """What is still buffered belongs to the loop."""
        for writer in self._open_logs():
            with suppress(OSError), writer.at_rest():
                del writer.raw.write
        for raw in list(self._followed):
            vars(raw).pop("write", None)
        self._note_checkpoint()

    def _open_logs(self) -> list[Writer]:
        followed = [raw for raw in list(self._followed) if not raw.closed]
        return [writer for writer in _appending() if writer.raw in followed] if followed else []


def _appending() -> list[Writer]:
    return [writer for writer in open_writers(appending=True) if writer.has_a_name]


def _find_rows(path: str, record: _Record, count: int, checksum: int) -> int | None:
    """Where its last `count` bytes begin. `checksum` is that of those before them."""
    if min(record.unbroken, os.path.getsize(path)) < count:
        return None
    tail, end = bytes.fromhex(record.tail)[-count:], record.end
    with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as log:
        for _ in range(_MOST_TRIED):
            if (at := log.rfind(tail, count - len(tail), end)) < 0:
                break
            end = at + len(tail)
            if zlib.crc32(log[end - count : end], checksum) == record.checksum:
                return end - count
            end -= 1
    return None


def _cut(path: str, rows: range, kept: Path, *, is_new: bool) -> None:
    """What has been appended since, such as this start's own first lines, moves up."""
    with open(path, "a+b", buffering=0) as log:
        with open(kept, "wb") as copy:
            log.seek(rows.start)
            shutil.copyfileobj(log, copy)
        log.seek(rows.stop)
        following = log.read()
        log.truncate(rows.start)
        log.write(following)
    if is_new and not rows.start and not following and identity_of(path) not in all_open():
        os.unlink(path)
