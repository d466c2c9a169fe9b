"""The logs that a script opens inside its loop and keeps open, as one does that needs its first row for the header.

A resumed script opens such a log again. It then goes on where it stood at the save, without a second header.
"""

from __future__ import annotations

import os
import re
import shutil
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from .handles import HEAD, head_of, identity_of, key_of, key_of_path, raw_of
from .journal import digest_of
from .open_files import Writer, open_writers


class OpenLog(NamedTuple):
    """What a checkpoint holds of one."""

    length: int
    digest: str
    is_lasting: bool  # Whether it was opened only once, and the script may still write to it.


class Reopened:
    def __init__(self) -> None:
        self._above_the_loop = {identity_of(it.descriptor) for it in _writers()}
        self._openings = Counter[str]()
        self._awaited: dict[str, OpenLog] = {}

    def save(self, dead: Iterable[Any]) -> dict[str, OpenLog]:
        """`dead` are the values of the variables that the script will not read again."""
        found, unused = dict(self._awaited), {id(it) for it in dead}
        for writer in filter(self._is_own, _writers()):
            with suppress(OSError), writer.at_rest():
                key, length = key_of(writer.file), os.path.getsize(writer.path)
                is_lasting = self._openings[key] <= 1 and unused.isdisjoint(map(id, writer.layers))
                found[key] = OpenLog(length, digest_of(writer.path, min(length, HEAD)), is_lasting)
        return found

    def _is_own(self, writer: Writer) -> bool:
        return identity_of(writer.descriptor) not in self._above_the_loop

    def begin(self, saved: Mapping[str, Any]) -> None:
        """The repeated statements may have opened one. Its bytes are back by now, but a compressor has begun anew."""
        logs = {key: OpenLog(*log) for key, log in saved.items()}
        for writer in _writers():
            log = logs.pop(key := key_of(writer.file), None)
            self._openings[key] += 1
            is_reset = writer.is_compressed and writer.has_emptied_it and self._is_own(writer)
            if log and is_reset and _begins_as(writer.path, log):
                with writer.at_rest():
                    writer.file.truncate(writer.file.seek(log.length))
        self._awaited = {key: log for key, log in logs.items() if log.is_lasting}

    def open(self, name: Any, mode: str, open_it: Callable[..., Any], keep: Callable[[str], Path]) -> tuple[Any, bytes]:
        """For writing. With the file, it gives the header that the script is about to repeat."""
        key = key_of_path(path := os.fsdecode(name))
        self._openings[key] += 1
        if (log := self._awaited.pop(key, None)) is None or not _begins_as(path, log):
            return open_it(), b""
        if "w" not in mode:
            return open_it(), _header_of(path)
        if os.path.getsize(path) > log.length:
            shutil.copyfile(path, keep(path))
        os.truncate(path, log.length)
        file = open_it(opener=lambda path, flags: os.open(path, flags & ~os.O_TRUNC))
        file.seek(0, os.SEEK_END)
        return file, _header_of(path)


def _writers() -> list[Writer]:
    """Without those that an earlier run in this process has left open, under the same name in another folder."""
    writers = (*open_writers(appending=False), *open_writers(appending=True))
    named = (it for it in writers if it.has_a_name and not it.is_an_archive)
    return [it for it in named if it.file and identity_of(it.file.name) == identity_of(it.descriptor)]


def _begins_as(path: str, log: OpenLog) -> bool:
    with suppress(OSError):
        return os.path.getsize(path) >= log.length and digest_of(path, min(log.length, HEAD)) == log.digest
    return False


def _header_of(path: str) -> bytes:
    """A first line of words, which no row repeats."""
    first, *rows = head_of(path).splitlines(keepends=True) or [b""]
    is_text = first.endswith(b"\n") and b"\0" not in first and re.search(rb"[A-Za-z]", first)
    return first if is_text and first not in rows else b""


def skip_header(file: Any, header: bytes) -> None:
    """If the first write begins with it."""
    raw = raw_of(file)
    tap, write, owner = vars(raw).get("write"), partial(os.write, raw.fileno()), weakref.ref(raw)

    def write_first(data: Any) -> int:
        if (live := owner()) is not None:
            del live.write
            vars(live).update({"write": tap} if tap else {})
        skipped = len(header) * bytes(data).startswith(header)
        return skipped + (tap or write)(bytes(data)[skipped:])

    raw.write = write_first
