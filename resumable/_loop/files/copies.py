"""The copy of one of the script's files, in the run's folder.

It is in pieces, of which a save writes only those that have changed. The copy of a file that only grows serves every
earlier checkpoint too. One that is written anew has an *edition* for each content, and the last two stay.
"""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import closing, suppress
from functools import partial

from xxhash import xxh3_128_digest

from ..._distributed.group import world
from ..._storage import Location
from ..._storage.disk import NO_ROOM

_FOLDER = ".logs"
_PIECE = 4 << 20
_PATH = "path"


class Copy:
    def __init__(self, run: Location, key: str) -> None:
        self.folder, self._name = run.child(_FOLDER), f"{key}-{world()[0]}"
        self._digests: dict[tuple[str, int], bytes] = {}  # By edition and number, of the pieces that it has written.

    def _piece(self, edition: str, number: int) -> Location:
        return self.folder.child(f"{self._name}-{edition}-{number}")

    def update(self, path: str, edition: str, former: str) -> None:
        """`former` is the edition of the last checkpoint."""
        if edition:
            self._remove(keeping=former)
        try:
            with open(path, "rb") as file:
                for number, piece in enumerate(iter(partial(file.read, _PIECE), b"")):
                    if (digest := xxh3_128_digest(piece)) != self._digests.get((edition, number)):
                        _store(self._piece(edition, number), piece)
                        self._digests[edition, number] = digest
        except OSError as error:
            if error.errno in NO_ROOM:  # The checkpoint needs the room more.
                self._remove(keeping=None)
            raise

    def _remove(self, keeping: str | None) -> None:
        self._digests.clear()
        for piece in self.folder.children():
            if piece.name.startswith(f"{self._name}-") and not piece.name.startswith(f"{self._name}-{keeping}-"):
                piece.remove()

    def holds(self, edition: str, length: int) -> bool:
        return all(self._piece(edition, number).exists() for number in range(-(-length // _PIECE)))

    def pieces(self, edition: str, length: int) -> Iterator[bytes]:
        """An open file that the script rewrites in place may have become shorter since."""
        for number, start in enumerate(range(0, length, _PIECE)):
            with closing(self._piece(edition, number).open()) as source:
                yield source.read(0, min(source.size, length - start))

    def note_path(self, path: str) -> None:
        """For a file that may be gone at the next start."""
        _store(self.folder.child(f"{self._name}.{_PATH}"), os.fsencode(path))

    def noted_path(self) -> str | None:
        with suppress(FileNotFoundError), closing(self.folder.child(f"{self._name}.{_PATH}").open()) as source:
            return os.fsdecode(source.read(0, source.size))
        return None


def _store(location: Location, content: bytes) -> None:
    with location.create(size=len(content), durable=True) as write:
        write(content)
