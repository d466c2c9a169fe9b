"""The files that a script begins above its loop, and so resets at each start. A save keeps copies to fill them from.

Such a file is open for writing as the loop begins. Or it is near, the script spells its name, and one of these holds:

- This process had written it before the loop, and training has changed it since.
- It is a text log that was not there before the loop, so the script may remove it at each start.
"""

from __future__ import annotations

import os
import re
import shutil
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from typing_extensions import TypedDict
from xxhash import xxh3_64_hexdigest

from ..._distributed.group import Group, world
from ..._errors import warn
from ..._report import printable
from ..._storage import Location
from .copies import Copy
from .handles import head_of, identity_of, key_of_path, standard_streams
from .journal import version_at
from .names import TEXT_LOG, Texts, is_spelled_by
from .nearby import start_of_the_process, times_around, way_to
from .open_files import Writer, open_writers
from .repeat import NotPutBack, is_marked_unread

_ANEW = "has been reset by the script, and starts anew"
# By a run's folder, the times of the files as its loop ended. A notebook starts its script again in the same process.
_as_left: dict[object, dict[str, float]] = {}
PlaceToKeep = Callable[[str], Path]


class Record(TypedDict):
    """What a checkpoint holds of one file."""

    length: int
    edition: str  # Of its copy. Empty for a file that has only grown.
    is_copied: bool
    header_lines: int  # How many a start writes above the loop.
    header: str  # Their digest.


@dataclass
class _File:
    path: str
    copy: Copy
    writer: Writer | None = None  # If it is open, and not to append.
    head: bytes = b""  # Otherwise how it began as the loop did.
    version: list[int] = field(default_factory=list)  # When `record` was last true of it.
    record: Record | None = None


class ResetFiles:
    """`times` are those of the files around the run, and `texts` gives those that the script holds."""

    def __init__(
        self,
        location: Location,
        around: Sequence[Path],
        times: Mapping[str, float],
        texts: Texts,
    ) -> None:
        self._location, self._around, self._texts, self._cwd = location, around, texts, os.getcwd()
        self._files: dict[str, _File] = {}
        self.filled: list[str] = []
        for writer in open_writers(appending=False):
            if writer.has_a_name or is_spelled_by(writer.path, self._texts()):
                self._add(writer.path).writer = writer
        started_at, left = start_of_the_process(), _as_left.get(location.identity, {})
        self._met = set(times)
        for path in self._own_among(path for path, at in times.items() if started_at <= at != left.get(path)):
            with suppress(OSError):
                log = self._add(path)
                log.head, log.version = head_of(path), version_at(path)

    def end(self) -> None:
        _as_left[self._location.identity] = times_around(self._around)

    def _own_among(self, paths: Iterable[str]) -> list[str]:
        taken = {*standard_streams(), *(identity_of(it.path) for it in self._files.values())}
        files = (path for path in paths if os.path.isfile(path) and identity_of(path) not in taken)
        rank = world()[0]  # Rank 0 looks after those that all ranks spell.
        own = (path for path in files if not rank or rank in map(int, re.findall(r"\d+", path.removeprefix(self._cwd))))
        return [path for path in own if is_spelled_by(path, self._texts())]

    def _add(self, path: str) -> _File:
        key = self._key_of(path)
        self._files[key] = _File(path, Copy(self._location, key))
        return self._files[key]

    def _key_of(self, path: str) -> str:
        """The same where the whole folder has moved, or only the working directory."""
        return key_of_path(way_to(path, self._cwd))

    def save(self, nearby: Collection[str]) -> dict[str, Record]:
        new = [path for path in set(nearby) - self._met if not is_marked_unread(path) and _is_a_text_log(path)]
        self._met.update(new)
        for path in self._own_among(new) if new else ():
            with suppress(OSError):
                self._add(path).copy.note_path(os.path.relpath(path, self._cwd))
        for log in (log for log in self._files.values() if not is_marked_unread(log.path)):
            with suppress(OSError):  # A resume names a file that has no copy.
                if log.record is None and log.writer and log.writer.is_an_archive:
                    self._warn_of_archive(log.path)
                with log.writer.at_rest() if log.writer else nullcontext():
                    _save(log)
        return {key: log.record for key, log in self._files.items() if log.record}

    def _warn_of_archive(self, path: str) -> None:
        if is_spelled_by(path, self._texts()):
            warn(
                f"{printable(path)} is open in a writer whose state cannot be stored, so a resume will begin it anew. "
                "Write one file for each epoch, or use a text, .gz, .bz2 or .xz file."
            )

    def fill(self, records: Mapping[str, Record], place_to_keep: PlaceToKeep, group: Group) -> list[NotPutBack]:
        """On all ranks.

        Several may take one file for theirs. So whoever has it open fills it first, then rank 0, and then the others.
        """
        found = list[NotPutBack]()

        def take(turn: int) -> None:
            for key in records.keys() - self._files.keys() if turn == 0 else ():
                self._add_if_removed(key)
            for key, log in self._files.items():
                if key in records and turn == (0 if log.writer else 1 if group.rank == 0 else 2):
                    found.extend(self._fill(log, records[key], place_to_keep))

        for turn in range(3):
            group.agree(partial(take, turn))
        return found

    def _add_if_removed(self, key: str) -> None:
        """A run's folder may come from anyone, so it can only name a log that this script spells."""
        path = os.path.abspath(Copy(self._location, key).noted_path() or self._cwd)
        is_gone = TEXT_LOG.search(path) and not os.path.lexists(path) and os.path.dirname(path) in self._folders
        if is_gone and self._key_of(path) == key and is_spelled_by(path, self._texts()):
            self._add(path)

    @property
    def _folders(self) -> set[str]:
        return {*map(str, self._around), *filter(os.path.isdir, self._met)}

    def _fill(self, log: _File, record: Record, place_to_keep: PlaceToKeep) -> Iterator[NotPutBack]:
        writer, pieces = log.writer, partial(log.copy.pieces, record["edition"], record["length"])
        if not _was_reset(log, record):
            log.record = record
        elif not record["is_copied"] or not log.copy.holds(record["edition"], record["length"]):
            yield NotPutBack(log.path, f"{_ANEW}; its copy is missing from {log.copy.folder}", is_loss=True)
        elif writer is None:
            if log.head and xxh3_64_hexdigest(log.head) != record["header"]:
                kept = shutil.copy(log.path, place_to_keep(log.path))
                yield NotPutBack(log.path, f"is as it was at the stop; what it held here is in {kept}", is_loss=False)
            _write(log.path, pieces())
            log.version, log.record, log.head = version_at(log.path), record, head_of(log.path)
            self.filled.append(log.path)
        elif not writer.is_an_archive and (writer.has_emptied_it or _is_start_of(log.path, pieces())):
            writer.start_with(pieces())
        else:
            log.record = record
            _write(kept := place_to_keep(log.path), pieces())
            yield NotPutBack(log.path, f"{_ANEW}; what its writer had put on disk by the stop is in {kept}", True)


def _save(log: _File) -> None:
    version = version_at(log.path)
    if log.writer is None and (not version or version == log.version):
        log.record = log.record if version else None
        return
    before, length = log.record, os.path.getsize(log.path)
    has_grown = head_of(log.path).startswith(log.head) and not (before and before["edition"])
    edition = "" if log.writer or (has_grown and _is_text(log.path)) else key_of_path(str(version))
    header, lines = xxh3_64_hexdigest(log.head), log.head.count(b"\n")
    if before is not None:
        header, lines = before["header"], before["header_lines"]
    log.record = Record(length=length, edition=edition, is_copied=False, header_lines=lines, header=header)
    log.copy.update(log.path, edition, former=before["edition"] if before else "")
    log.record["is_copied"], log.version = True, version


def _was_reset(log: _File, record: Record) -> bool:
    """A log with more than its header is one that the script adds to, or that the user has edited."""
    if log.writer is not None:
        return log.writer.is_an_archive or log.writer.is_short_of(record["length"])
    if record["edition"] or not os.path.exists(log.path):
        return True
    return os.path.getsize(log.path) < record["length"] and head_of(log.path).count(b"\n") <= record["header_lines"]


def _is_a_text_log(path: str) -> bool:
    """A `.txt` of one line may be a flag, such as `stop.txt`, which must stay away once the user has removed it."""
    with suppress(OSError):
        return TEXT_LOG.search(path) is not None and head_of(path).count(b"\n") > path.endswith(".txt")
    return False


def _is_text(path: str) -> bool:
    return b"\0" not in head_of(path)


def _is_start_of(path: str, pieces: Iterator[bytes]) -> bool:
    with open(path, "rb") as now:
        return all(piece.startswith(now.read(len(piece))) for piece in pieces)


def _write(path: str | Path, pieces: Iterator[bytes]) -> None:
    """In place, since the script may have it open to append."""
    with open(path, "wb") as file:
        file.writelines(pieces)
