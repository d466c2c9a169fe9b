"""What every kind of storage shares: its interface, and the name that a file has while it is written."""

from __future__ import annotations

import os
import re
import socket
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from dataclasses import dataclass

from .._errors import CorruptError, UnsupportedError

Write = Callable[[bytes | memoryview], object]

_TEMPORARY_NAME = re.compile(r"\.resumable-(?P<host>[0-9a-f]{8})[0-9a-f]{8}(-(?P<target>.*))?\.tmp", re.DOTALL)
_TARGET_BYTES = 100  # Leaves room within the longest name that filesystems take.


class Source(ABC):
    """One version of one file, open for reads at any offset from any thread."""

    name: str
    size: int

    @abstractmethod
    def _read_some(self, offset: int, buffer: memoryview) -> int:
        """Read up to `len(buffer)` bytes and return how many came."""

    @abstractmethod
    def close(self) -> None: ...

    def expect(self, ranges: Iterable[tuple[int, int]]) -> None:  # noqa: B027 - a local file needs no notice
        """Announce reads, each as an offset and a size, so that a remote file can fetch them ahead."""

    def read_into(self, offset: int, buffer: memoryview) -> None:
        """Fill all of `buffer`, a flat view of bytes."""
        self._require(offset, len(buffer))
        while len(buffer):
            count = self._read_some(offset, buffer)
            if not count:
                raise CorruptError(f"{self.name} was cut short while it was being read.")
            offset, buffer = offset + count, buffer[count:]

    def read(self, offset: int, count: int) -> bytes:
        """Exactly `count` bytes. Nothing is allocated for a range that the file does not have."""
        self._require(offset, count)
        buffer = bytearray(count)
        self.read_into(offset, memoryview(buffer))
        return bytes(buffer)

    def _require(self, offset: int, count: int) -> None:
        if offset < 0 or count < 0 or offset + count > self.size:
            raise CorruptError(
                f"{self.name} is cut short or damaged: it has {self.size:,} bytes but refers to byte "
                f"{offset + count:,}. Copy it again, or use an earlier checkpoint."
            )


class Location(ABC):
    """A place that holds, or will hold, a file or a folder. `str()` is for messages, and shows no secret."""

    @property
    def address(self) -> str:
        """What a user can pass as `path` to get here, from any working directory."""
        return str(self)

    @abstractmethod
    def open(self) -> Source:
        """Open for reading, or raise `FileNotFoundError`. Reads never mix two versions of the file."""

    @abstractmethod
    def create(self, *, size: int, durable: bool) -> AbstractContextManager[Write]:
        """Write about `size` bytes. They replace the old content all at once, and only if the block succeeds."""

    @abstractmethod
    def exists(self) -> bool: ...

    @abstractmethod
    def is_dir(self) -> bool: ...

    @property
    @abstractmethod
    def identity(self) -> object:
        """Equal for two locations that are the same place."""

    @property
    def name(self) -> str:
        """The last segment of the path."""
        return ""

    @property
    def parent(self) -> Location:
        raise self._not_a_path()

    def child(self, name: str) -> Location:
        raise self._not_a_path()

    def children(self) -> list[Location]:
        """What the folder holds now, sorted by name. Empty if it is absent.

        On a remote store each answers `exists`, `is_dir` and `size` from this listing. `child` always asks afresh.
        """
        raise self._not_a_path()

    def names(self) -> list[str]:
        return [child.name for child in self.children()]

    def size(self) -> int:
        """The bytes of the file, or of all files in the folder."""
        raise self._not_a_path()

    def discard_unfinished(self, abandoned: Callable[[str], bool]) -> None:
        """Drop what killed writers left in this folder on the way to the names that `abandoned` accepts, if allowed."""
        raise self._not_a_path()

    def remove(self) -> None:
        """Delete the file, or the folder with all in it. An absent one is no error."""
        raise self._not_a_path()

    def _not_a_path(self) -> UnsupportedError:
        return UnsupportedError(f"This needs a folder, and {self} is an open file. Pass a path or a URL.")


@dataclass(frozen=True)
class Temporary:
    """Tells which host is writing a file, and what it will become."""

    host: str
    target: str  # It may be empty.

    @classmethod
    def of(cls, target: str) -> Temporary:
        """This host's, for the file of this name."""
        host = zlib.crc32(os.fsencode(socket.gethostname()))
        return cls(f"{host:08x}", os.fsencode(target)[:_TARGET_BYTES].decode(errors="ignore"))

    @classmethod
    def parse(cls, name: str) -> Temporary | None:
        match = _TEMPORARY_NAME.fullmatch(name)
        return cls(match["host"], match["target"] or "") if match else None

    def new_name(self) -> str:
        return f".resumable-{self.host}{os.urandom(4).hex()}-{self.target}.tmp"


def is_temporary(name: str) -> bool:
    return Temporary.parse(name) is not None
