"""The files that this process has open for writing and not to append, whoever holds them."""

from __future__ import annotations

import gc
import io
import os
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from types import GeneratorType
from typing import Any

from ..._graph import is_users
from .handles import Identity, identity_of, overwriting_descriptors

_LAYERS = (io.FileIO, io.BufferedWriter, io.BufferedRandom, io.TextIOWrapper)  # The outermost last.
_MOST_WRAPPERS = 3
_by_descriptor: dict[tuple[int, Identity | None], Writer | None] = {}


class Writer:
    """`file` is Python's outermost object around the descriptor, or None if a library writes to that in C.

    Attributes:
        has_a_name: Whether it was opened by its path. Otherwise it may be a copy of the standard output.
        is_an_archive: Whether a library's writer holds it, such as gzip's, which cannot go on from another's last byte.
        has_emptied_it: Whether it was surely opened with "w". A binary file does not tell "w+" from "r+".
    """

    def __init__(self, descriptor: int, file: Any) -> None:
        self._descriptor, self.has_a_name = descriptor, type(getattr(file, "name", None)) is str
        self.path = os.path.abspath(file.name) if self.has_a_name else os.path.realpath(f"/dev/fd/{descriptor}")
        wrappers = [] if file is None or type(file) is io.TextIOWrapper else list(_wrappers_of(file))
        self.is_an_archive = file is None or bool(wrappers)
        self.has_emptied_it = file is not None and _mode_of(file).startswith("w")
        layers = (it for it in (*reversed(wrappers), file) if type(it).__weakrefoffset__)
        self._layers: list[Callable[[], Any]] = list(map(weakref.ref, layers))

    @property
    def is_current(self) -> bool:
        """A closed file's descriptor may have gone to a new one of the same name."""
        return all(_writes_to(it(), self._descriptor) for it in self._layers[-1:])

    def flush(self) -> None:
        for layer in self._layers:
            with suppress(AttributeError, ValueError):  # It is closed or gone, or has no such method.
                layer().flush()

    @property
    def position(self) -> int:
        self.flush()
        return _offset_of(self._descriptor) if self.is_current else sys.maxsize

    def start_with(self, pieces: Iterable[bytes]) -> None:
        file = self._layers[-1]()
        file.seek(0)
        with open(self._descriptor, "wb", closefd=False) as target:
            target.writelines(pieces)
        file.seek(_offset_of(self._descriptor))


def open_writers() -> list[Writer]:
    """Only a search of all objects finds Python's files, so each descriptor is looked for once.

    Of several with one name, the newest comes last. An earlier run in this process may have left the others.
    """
    keys = {(number, identity_of(number)): is_read for number, is_read in overwriting_descriptors()}
    known = {key: it for key, it in _by_descriptor.items() if key in keys and (it is None or it.is_current)}
    files = [it for it in gc.get_objects() if type(it) in _LAYERS] if keys.keys() - known.keys() else []
    for number, identity in keys.keys() - known.keys():
        own = (it for it in files if _writes_to(it, number))
        file = max(own, key=lambda it: _LAYERS.index(type(it)), default=None)
        is_a_log = not keys[number, identity] if file is None else _was_emptied(file)
        known[number, identity] = Writer(number, file) if is_a_log else None
    _by_descriptor.clear()
    _by_descriptor.update(known)
    named = ((number, it) for (number, identity), it in known.items() if it and identity_of(it.path) == identity)
    return [it for _, it in sorted(named, key=lambda pair: -_offset_of(pair[0]))]


def _wrappers_of(file: object) -> Iterator[object]:
    """The libraries' writers around a binary file, the innermost first."""
    for _ in range(_MOST_WRAPPERS):
        holders = gc.get_referrers(file)
        holders += gc.get_referrers(*(it for it in holders if type(it) is dict))
        writers = (it for it in holders if hasattr(type(it), "close") and type(it) is not GeneratorType)
        if (file := next((it for it in writers if not is_users(type(it))), None)) is None:
            return
        yield file


def _writes_to(file: Any, descriptor: int) -> bool:
    """Directly, and not through a wrapper."""
    with suppress(ValueError, OSError, AttributeError):
        return type(getattr(file, "buffer", file)) in _LAYERS and file.fileno() == descriptor
    return False


def _was_emptied(file: Any) -> bool:
    mode = _mode_of(file)
    return mode.startswith("w") or (mode == "rb+" and _offset_of(file.fileno()) == os.fstat(file.fileno()).st_size)


def _mode_of(file: Any) -> str:
    return str(file.mode if hasattr(file, "mode") else file.buffer.mode)


def _offset_of(descriptor: int) -> int:
    """One that has been closed meanwhile counts as far on."""
    with suppress(OSError):
        return os.lseek(descriptor, 0, os.SEEK_CUR)
    return sys.maxsize
