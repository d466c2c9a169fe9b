"""The rows that a script appends to its logs. A resume takes out those that the killed run had added after its save.

A log may have other writers, such as the other runs of a sweep. So each write is noted as it is made, and a resume
takes out only bytes that were noted, in one piece. If another's rows lie between them, all stay and the log is named.

What `logging` or the standard streams write is a diary of the process, and stays like the lines on a terminal.
"""

from __future__ import annotations

import json
import os
import shutil
import stat
import sys
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from xxhash import xxh3_64_hexdigest

from ..._code.interpreter import caller
from ..._distributed.group import Group
from ..._graph.classes import is_in
from .handles import all_open, files_among, identity_of, key_of_path, raw_of
from .journal import is_made_here
from .names import TEXT_LOG, Texts, is_spelled_by
from .open_files import Writer, open_writers
from .repeat import NotPutBack

_DIARISTS = ("logging", "loguru")
_MOST_CHECKED = 256  # Of the last write's bytes, by which a log is known again.
_ROOM = 400  # For a record without its path. Each has one length, so that one write replaces it.
_SHARED = "has been written by others too, so the rows that the killed run had added after its save stay in it"


@dataclass
class _Record:
    """What one process has appended to one log. Places are in bytes."""

    path: str
    token: str  # By which a checkpoint knows that it speaks of this record.
    first: int  # Where its first write began.
    own_from: int  # All is its own from here to `end`.
    end: int
    is_new: bool  # Whether it has made the file.
    has_stale_rows: bool  # Of an earlier process.
    is_saved: bool = False  # Whether its run has surely had a checkpoint.
    checked: int = 0
    digest: str = ""  # Of so many bytes before `end`.
    inode: int = 0  # Of the record's own file.


class Appends:
    """Its records are in `folder`. `texts` gives those that the script holds."""

    def __init__(self, folder: Path, group: Group, texts: Texts) -> None:
        self._folder, self._group, self._texts, self._pid = folder, group, texts, os.getpid()
        self._records: dict[str, _Record] = {}
        self._followed: weakref.WeakSet[Any] = weakref.WeakSet()  # Raw files.
        self._new: set[str] = set()
        self._has_saved = False
        self.cut: list[str] = []  # The logs that are as they were at the save again.
        self.stale: set[str] = set()  # Those that hold rows of later steps.

    def take_out(self, ends: Mapping[str, int] | None, place_to_keep: Callable[[str], Path]) -> list[NotPutBack]:
        """At a start. `ends` are the checkpoint's, or None if there is none."""
        self._has_saved = ends is not None
        for entry, record in self._left_behind():
            start = record.first if ends is None else ends.get(record.token, record.first)
            is_of_another_run = ends is None and record.is_saved  # The user has deleted its checkpoints.
            with suppress(OSError):
                has_later_rows = not is_of_another_run and start < min(record.end, os.path.getsize(record.path))
                is_cut = has_later_rows and _may_cut(record, entry, start)
                if is_cut:
                    _cut(record, start, place_to_keep(record.path))
                    self.cut.append(record.path)
                if (has_later_rows and not is_cut) or (record.has_stale_rows and not is_of_another_run):
                    self.stale.add(record.path)
            with suppress(OSError):
                if record.path not in self.stale:
                    entry.unlink()
        return [NotPutBack(path, _SHARED, is_loss=False) for path in sorted(self.stale)]

    def _left_behind(self) -> Iterator[tuple[Path, _Record]]:
        for entry in sorted(self._folder.glob("*-*")):
            with suppress(OSError, ValueError, TypeError):  # Another rank has dealt with it, or it is damaged.
                record = _Record(**json.loads(entry.read_bytes()))
                is_whole = {type(it) for it in (record.first, record.own_from, record.end, record.checked)} == {int}
                is_whole &= type(record.path) is type(record.token) is str
                if is_whole and int(entry.name.rpartition("-")[2]) % self._group.size == self._group.rank:
                    yield entry, record

    def follow_open_logs(self) -> None:
        """Those that the script has opened above its loop."""
        streams = [it.fileno() for it in files_among([sys.stdout, sys.stderr])]
        for writer in (it for it in _appending() if not it.is_an_archive and it.descriptor not in streams):
            if TEXT_LOG.search(writer.path) or is_spelled_by(writer.path, self._texts()):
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
        if count and self._pid == os.getpid() and not is_in(caller().f_globals.get("__name__"), _DIARISTS):
            self._note(path, os.lseek(descriptor, 0, os.SEEK_CUR), memoryview(data).cast("B")[:count])
        return count

    def _note(self, path: str, end: int, data: memoryview) -> None:
        start, record = end - len(data), self._records.get(path)
        if record is None or start < record.end:
            is_new = path in self._new and not start
            record = _Record(path, os.urandom(8).hex(), start, start, start, is_new, path in self.stale)
            self._records[path] = record
        if start != record.end:
            record.own_from = start
        record.end, record.checked = end, min(len(data), _MOST_CHECKED)
        record.digest = xxh3_64_hexdigest(data[-record.checked :])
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

    def save(self) -> dict[str, int]:
        """By token, where each log ends now."""
        ends = {}
        for writer in self._open_logs():
            with writer.at_rest():
                if record := self._records.get(os.path.realpath(writer.path)):
                    ends[record.token] = record.end
                    if writer.is_an_archive:  # It cannot be cut, as if the rest were another's.
                        record.own_from = sys.maxsize
                        self._store(record)
        self._note_checkpoint()
        self._has_saved = True
        return {record.token: record.end for record in list(self._records.values())} | ends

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


def _may_cut(record: _Record, entry: Path, start: int) -> bool:
    if not (is_made_here(entry.stat(), record.inode) and record.own_from <= start):
        return False
    with open(record.path, "rb") as file:
        file.seek(record.end - record.checked)
        return xxh3_64_hexdigest(file.read(record.checked)) == record.digest


def _cut(record: _Record, start: int, kept: Path) -> None:
    """What has been appended since, such as this start's own first lines, moves up."""
    with open(record.path, "a+b", buffering=0) as log:
        with open(kept, "wb") as copy:
            log.seek(start)
            shutil.copyfileobj(log, copy)
        log.seek(record.end)
        following = log.read()
        log.truncate(start)
        log.write(following)
    if record.is_new and not start and not following and identity_of(record.path) not in all_open():
        os.unlink(record.path)
