"""A log that the script opens with "w" above its loop is emptied at each start. A save keeps a copy to fill it from.

The copy is in pieces, of which a save writes only those that have changed. A log only grows, so it serves every
earlier checkpoint too.
"""

from __future__ import annotations

import gc
import io
import os
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from types import GeneratorType
from typing import Any

from xxhash import xxh3_128_digest

from ..._distributed.group import world
from ..._graph import is_users
from ..._storage import Location
from ..._storage.disk import NO_ROOM
from .handles import Identity, identity_of, key_of_path, overwriting_descriptors

_COPIES = ".logs"
_PIECE = 4 << 20
_LAYERS = (io.FileIO, io.BufferedWriter, io.BufferedRandom, io.TextIOWrapper)  # The outermost last.
_by_descriptor: dict[tuple[int, Identity | None], list[weakref.ref[Any]]] = {}


@dataclass
class _Log:
    path: str
    file: weakref.ref[Any]
    copied: dict[int, bytes] = field(default_factory=dict)  # By number, the digest of each piece.


class Logs:
    """The files that are open for writing as the loop begins, whoever holds them."""

    def __init__(self, location: Location) -> None:
        self._copies = location.child(_COPIES)
        files = sorted(_open_files(), key=_position, reverse=True)  # An earlier run may have left one of the same name.
        self._logs = {key_of_path(it.name): _Log(os.path.abspath(it.name), weakref.ref(it)) for it in files}

    def save(self) -> dict[str, int]:
        """Gives their lengths."""
        lengths = {}
        for key, log in self._logs.items():
            with suppress(OSError):  # A resume names a log that has no copy.
                if (file := log.file()) is not None and not _is_closed(file):
                    file.flush()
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
        for number, start in enumerate(range(0, length, _PIECE)):
            with closing(self._piece(key, number).open()) as source:
                yield source.read(0, min(_PIECE, length - start))

    def _has_copy(self, key: str, length: int) -> bool:
        wanted = [min(_PIECE, length - start) for start in range(0, length, _PIECE)]
        with suppress(FileNotFoundError):
            return all(self._piece(key, number).size() >= size for number, size in enumerate(wanted))
        return False

    def fill(self, lengths: Mapping[str, int], place_to_keep: Callable[[str], Path]) -> dict[str, str]:
        """Gives by path what has become of those that stay shorter than they were."""
        emptied = {}
        for key, log in self._logs.items():
            if (file := log.file()) is None or key not in lengths:
                continue
            file.flush()
            if _position(file) >= (length := lengths[key]):
                continue
            if not self._has_copy(key, length):
                emptied[log.path] = f"its copy is missing from {self._copies}"
            elif self._can_go_on(key, log, length):
                file.seek(0)
                with open(file.fileno(), "wb", closefd=False) as target:
                    target.writelines(self._pieces(key, length))
                file.seek(length)
            else:
                with open(kept := place_to_keep(log.path), "wb") as target:
                    target.writelines(self._pieces(key, length))
                emptied[log.path] = f"what it held at the stop is in {kept}"
        return emptied

    def _can_go_on(self, key: str, log: _Log, length: int) -> bool:
        """A binary file does not tell "w+" from "r+", and with that it may hold what the user has put in."""
        file: Any = log.file()
        if not _mode_of(file).startswith("w"):
            with open(log.path, "rb") as now:
                if not all(piece.startswith(now.read(_PIECE)) for piece in self._pieces(key, length)):
                    return False
        return type(file) is io.TextIOWrapper or not _is_an_archive(file)


def _is_an_archive(file: Any) -> bool:
    """Whether a library's writer holds it, such as gzip's, which could not go on from another's last byte."""
    holders = gc.get_referrers(file)
    holders += gc.get_referrers(*(it for it in holders if type(it) is dict))
    classes = set(map(type, holders)).difference(_LAYERS, [GeneratorType])
    return any(hasattr(cls, "close") and not is_users(cls) for cls in classes)


def _open_files() -> list[Any]:
    """Only a search of all objects finds them, so each descriptor is looked for once."""
    wanted = {(number, identity_of(number)) for number in overwriting_descriptors()}
    known = {key: [ref() for ref in refs] for key, refs in _by_descriptor.items() if key in wanted}
    known = {key: files for key, files in known.items() if all(_writes_to(it, key[0]) for it in files)}
    if new := wanted - known.keys():
        files = [it for it in gc.get_objects() if type(it) in _LAYERS]
        known |= {key: [it for it in files if _writes_to(it, key[0])] for key in new}
    _by_descriptor.clear()
    _by_descriptor.update({key: list(map(weakref.ref, files)) for key, files in known.items()})
    outermost = ({type(it): it for it in files} for files in known.values() if files)
    return [it for it in (layers[max(layers, key=_LAYERS.index)] for layers in outermost) if _was_emptied(it)]


def _writes_to(file: Any, descriptor: int) -> bool:
    """Directly, and by a path that still leads there."""
    with suppress(ValueError, OSError, AttributeError):
        is_direct = type(getattr(file, "buffer", file)) in _LAYERS and file.fileno() == descriptor
        return is_direct and type(file.name) is str and identity_of(file.name) == identity_of(descriptor)
    return False


def _was_emptied(file: Any) -> bool:
    mode = _mode_of(file)
    return mode.startswith("w") or (mode == "rb+" and _position(file) == os.fstat(file.fileno()).st_size)


def _mode_of(file: Any) -> str:
    return str(file.mode if hasattr(file, "mode") else file.buffer.mode)


def _is_closed(file: Any) -> bool:
    with suppress(ValueError):  # It is detached.
        return bool(file.closed)
    return True


def _position(file: Any) -> int:
    return os.lseek(file.fileno(), 0, os.SEEK_CUR)
