"""A log that the script opens with "w" above its loop is emptied at each start. A save keeps a copy to fill it from."""

from __future__ import annotations

import gc
import io
import os
import shutil
import weakref
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from ..._distributed.group import world
from ..._storage import LocalPath, Location
from .handles import Identity, identity_of, key_of_path, overwriting_descriptors

_COPIES = ".logs"
_LARGEST = 64 << 20
_by_descriptor: dict[tuple[int, Identity | None], list[weakref.ref[Any]]] = {}


class _Log(NamedTuple):
    path: str
    file: weakref.ref[Any]
    is_text: bool  # Another may be an archive, whose writer could not go on from the middle.


class Logs:
    """The files that are open for writing as the loop begins, whoever holds them."""

    def __init__(self, location: Location) -> None:
        self._copies = Path(location.identity, _COPIES) if isinstance(location, LocalPath) else None
        self._logs: dict[str, _Log] = {}
        # The last of a name counts: a text file rather than its buffer, and not one that an earlier run has left.
        for file in sorted(_open_files(), key=lambda it: (type(it) is io.TextIOWrapper, -_position(it))):
            log = _Log(os.path.abspath(file.name), weakref.ref(file), type(file) is io.TextIOWrapper)
            self._logs[key_of_path(file.name)] = log

    def save(self) -> dict[str, int]:
        """Gives their lengths."""
        lengths = {}
        for key, log in self._logs.items():
            with suppress(OSError):  # A resume names a log that has no copy.
                if (file := log.file()) is not None and not _is_closed(file):
                    file.flush()
                lengths[key] = os.path.getsize(log.path)
                if self._copies is not None and log.is_text and lengths[key] <= _LARGEST:
                    self._copies.mkdir(exist_ok=True)
                    os.replace(shutil.copy(log.path, self._copies / f"{world()[0]}.new"), self._copies / key)
        return lengths

    def fill(self, lengths: Mapping[str, int]) -> list[str]:
        """Gives the paths of those that stay shorter than they were."""
        emptied = []
        for key, log in self._logs.items():
            if (file := log.file()) is None or key not in lengths:
                continue
            file.flush()
            if _position(file) >= (length := lengths[key]):
                continue
            if self._copies is not None and (copy := self._copies / key).exists() and copy.stat().st_size >= length:
                os.pwrite(file.fileno(), copy.read_bytes()[:length], 0)
                file.seek(length)
            else:
                emptied.append(log.path)
        return emptied


def _open_files() -> list[Any]:
    """Only a search of all objects finds them, so each descriptor is looked for once."""
    wanted = {(number, identity_of(number)) for number in overwriting_descriptors()}
    known = {key: [ref() for ref in refs] for key, refs in _by_descriptor.items() if key in wanted}
    known = {key: files for key, files in known.items() if all(_writes_to(it, key[0]) for it in files)}
    if new := wanted - known.keys():
        files = [it for it in gc.get_objects() if type(it) in (io.BufferedWriter, io.TextIOWrapper)]
        known |= {key: [it for it in files if _writes_to(it, key[0])] for key in new}
    _by_descriptor.clear()
    _by_descriptor.update({key: list(map(weakref.ref, files)) for key, files in known.items()})
    return [it for files in known.values() for it in files]


def _writes_to(file: Any, descriptor: int) -> bool:
    """From its start, without compression, and by a path that still leads there."""
    with suppress(ValueError, OSError, AttributeError):
        binary = getattr(file, "buffer", file)
        is_plain = type(binary) in (io.BufferedWriter, io.BufferedRandom, io.FileIO)
        was_emptied = getattr(file, "mode", binary.mode).startswith("w")
        is_wanted = is_plain and was_emptied and file.fileno() == descriptor and type(file.name) is str
        return is_wanted and identity_of(file.name) == identity_of(file.fileno())
    return False


def _is_closed(file: Any) -> bool:
    with suppress(ValueError):  # It is detached.
        return bool(file.closed)
    return True


def _position(file: Any) -> int:
    return os.lseek(file.fileno(), 0, os.SEEK_CUR)
