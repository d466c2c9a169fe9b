"""A script that begins a log above its loop empties it at each start. A save keeps a copy to fill it from.

Such a log is open for writing as the loop begins. Or this process has written it by then, under a name that the script
spells, and it has grown since.

The copy is in pieces, of which a save writes only those that have changed. A log only grows, so it serves every
earlier checkpoint too.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import closing, suppress
from dataclasses import dataclass, field
from functools import cache, partial
from pathlib import Path

from xxhash import xxh3_128_digest

from ..._distributed.group import Group, world
from ..._storage import Location
from ..._storage.disk import NO_ROOM
from .handles import identity_of, key_of_path, standard_streams
from .journal import digest_of
from .nearby import folders_around, is_spelled_by, start_of_the_process, times_around
from .overwriting import Writer, open_writers

_COPIES = ".logs"
_PIECE = 4 << 20
_HEAD = 64 << 10  # By which a log that has grown is told from a file that was replaced.


@dataclass
class _Log:
    path: str
    writer: Writer | None = None  # If it is open, and not to append.
    head: tuple[int, str] = (0, "")  # Otherwise its length and its digest as the loop began.
    copied: dict[int, bytes] = field(default_factory=dict)  # By number, the digest of each piece.

    @property
    def is_kept(self) -> bool:
        length, digest = self.head
        is_longer = os.path.getsize(self.path) > length
        return self.writer is not None or (is_longer and digest_of(self.path, min(length, _HEAD)) == digest)


class Logs:
    """`texts` gives those that the script holds."""

    def __init__(self, location: Location, texts: Callable[[], Collection[str]]) -> None:
        self._copies = location.child(_COPIES)
        self._logs = {key_of_path(it.name): _Log(os.path.abspath(it.name), it) for it in open_writers()}
        others, texts = {*standard_streams(), *(identity_of(it.path) for it in self._logs.values())}, cache(texts)
        started_at = start_of_the_process()
        for path in (path for path, at in times_around(folders_around(location)).items() if at >= started_at):
            with suppress(OSError):
                if os.path.isfile(path) and identity_of(path) not in others and is_spelled_by(path, texts()):
                    head = (length := os.path.getsize(path)), digest_of(path, min(length, _HEAD))
                    self._logs[key_of_path(os.path.relpath(path))] = _Log(path, head=head)

    def save(self) -> dict[str, int]:
        """Gives their lengths."""
        lengths = {}
        for key, log in self._logs.items():
            with suppress(OSError):  # A resume names a log that has no copy.
                if log.writer is not None:
                    log.writer.flush()
                if log.is_kept:
                    lengths[key] = os.path.getsize(log.path)
                    self._copy(key, log)
        return lengths

    def _copy(self, key: str, log: _Log) -> None:
        try:
            with open(log.path, "rb") as file:
                for number, piece in enumerate(iter(partial(file.read, _PIECE), b"")):
                    if (digest := xxh3_128_digest(piece)) != log.copied.get(number):
                        with self._piece(key, number).create(size=len(piece), durable=True) as write:
                            write(piece)
                        log.copied[number] = digest
        except OSError as error:
            while error.errno in NO_ROOM and log.copied:  # The checkpoint needs the room more.
                self._piece(key, log.copied.popitem()[0]).remove()
            raise

    def _piece(self, key: str, number: int) -> Location:
        return self._copies.child(f"{key}-{world()[0]}-{number}")

    def _pieces(self, key: str, length: int) -> Iterator[bytes]:
        """A file that the script rewrites in place may have become shorter since."""
        for number, start in enumerate(range(0, length, _PIECE)):
            with closing(self._piece(key, number).open()) as source:
                yield source.read(0, min(source.size, length - start))

    def fill(self, lengths: Mapping[str, int], place_to_keep: Callable[[str], Path], group: Group) -> dict[str, str]:
        """On all ranks. Gives by path what has become of the logs that start anew.

        Several may take one file for theirs. So whoever has it open fills it first, then rank 0, and then the others.
        """
        fates = dict[str, str | None]()

        def take(turn: int) -> None:
            for key, log in self._logs.items():
                if key in lengths and turn == (0 if log.writer else 1 if group.rank == 0 else 2):
                    fates[log.path] = self._fill(key, log, lengths[key], place_to_keep)

        for turn in range(3):
            group.agree(partial(take, turn))
        return {path: fate for path, fate in fates.items() if fate}

    def _fill(self, key: str, log: _Log, length: int, place_to_keep: Callable[[str], Path]) -> str | None:
        writer = log.writer
        is_an_archive = writer is not None and writer.is_an_archive
        if not is_an_archive and (writer.position if writer else os.path.getsize(log.path)) >= length:
            return None
        if not all(self._piece(key, number).exists() for number in range(-(-length // _PIECE))):
            return f"its copy is missing from {self._copies}"
        if writer is None:
            self._put_in_front(key, log, length)
        elif not is_an_archive and (writer.has_emptied_it or self._goes_on_from(key, log, length)):
            writer.start_with(self._pieces(key, length))
        else:
            with open(kept := place_to_keep(log.path), "wb") as file:
                file.writelines(self._pieces(key, length))
            return f"what its writer had put on disk by the stop is in {kept}"
        return None

    def _goes_on_from(self, key: str, log: _Log, length: int) -> bool:
        """Whether the copy begins with all that the file holds now."""
        with open(log.path, "rb") as now:
            return all(piece.startswith(now.read(_PIECE)) for piece in self._pieces(key, length))

    def _put_in_front(self, key: str, log: _Log, length: int) -> None:
        """What this start has written stays, after the copy, unless the copy begins with it."""
        news = b"" if self._goes_on_from(key, log, length) else Path(log.path).read_bytes()
        with open(log.path, "r+b") as file:
            file.writelines(self._pieces(key, length))
            file.write(news)
        log.head = 0, digest_of(log.path, 0)
