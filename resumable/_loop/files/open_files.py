"""The files that this process has open for writing, whoever holds them."""

from __future__ import annotations

import gc
import io
import os
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from types import GeneratorType
from typing import Any

from ..._compat.files import between_streams, compressor_for, is_a_compressors_buffer
from ..._graph import is_users
from .handles import Identity, identity_of, raw_of, writing_descriptors

_LAYERS = (io.FileIO, io.BufferedWriter, io.BufferedRandom, io.TextIOWrapper)  # The outermost last.
_MOST_WRAPPERS = 3
_searched: dict[bool, dict[tuple[int, Identity | None], Writer | None]] = {}  # By whether they append, and descriptor.


class Writer:
    """`file` is Python's outermost object around the descriptor, or None if a library writes to that in C.

    Attributes:
        has_a_name: Whether it was opened by its path. Otherwise it may be a copy of the standard output.
        is_an_archive: Whether a library's writer holds it, such as Parquet's, which cannot go on from another's last
            byte. A compressor of Python's is none, since its file may hold one stream after another.
        has_emptied_it: Whether it was surely opened with "w". A binary file does not tell "w+" from "r+".
    """

    def __init__(self, descriptor: int, file: Any) -> None:
        self.descriptor, self.has_a_name = descriptor, type(getattr(file, "name", None)) is str
        self.path = os.path.abspath(file.name) if self.has_a_name else os.path.realpath(f"/dev/fd/{descriptor}")
        wrappers = [] if file is None or type(file) is io.TextIOWrapper else list(_wrappers_of(file))
        self.is_compressed = bool(wrappers) and _is_only_compressed(self.path, wrappers)
        self.is_an_archive = file is None or (bool(wrappers) and not self.is_compressed)
        self.has_emptied_it = file is not None and _mode_of(file).startswith("w")
        layers = (it for it in (*reversed(wrappers), file) if type(it).__weakrefoffset__)
        self._layers: list[Callable[[], Any]] = list(map(weakref.ref, layers))

    @property
    def file(self) -> Any:
        return self._layers[-1]() if self._layers else None

    @property
    def layers(self) -> list[Any]:
        return [layer() for layer in self._layers]

    @property
    def raw(self) -> Any:
        return raw_of(self.file)

    @property
    def is_current(self) -> bool:
        """A closed file's descriptor may have gone to a new one of the same name."""
        return not self._layers or _writes_to(self.file, self.descriptor)

    def _flush(self) -> None:
        for layer in self._layers:
            with suppress(AttributeError, ValueError):  # It is closed or gone, or has no such method.
                layer().flush()

    @contextmanager
    def at_rest(self) -> Iterator[None]:
        """Meanwhile the file holds all that it was given, and could end there."""
        self._flush()
        with ExitStack() as stack:
            if self.is_compressed and self.is_current and (compressor := self._layers[-2]()) and not compressor.closed:
                stack.enter_context(between_streams(compressor, self.file))
            yield

    def is_short_of(self, length: int) -> bool:
        """Whether the script has begun it anew, and written less than that."""
        self._flush()
        return self.is_current and (self.is_compressed or _offset_of(self.descriptor) < length)

    def start_with(self, pieces: Iterable[bytes]) -> None:
        with self.at_rest():
            self.file.seek(0)
            with open(self.descriptor, "wb", closefd=False) as target:
                target.writelines(pieces)
                target.truncate()
            self.file.seek(_offset_of(self.descriptor))


def open_writers(*, appending: bool) -> list[Writer]:
    """Only a search of all objects finds Python's files, so each descriptor is looked for once.

    Of several with one name, the newest comes last. An earlier run in this process may have left the others.
    """
    keys = {(number, identity_of(number)): is_read for number, is_read in writing_descriptors(appending=appending)}
    before = _searched.get(appending, {})
    known = {key: it for key, it in before.items() if key in keys and (it is None or it.is_current)}
    files = [it for it in gc.get_objects() if type(it) in _LAYERS] if keys.keys() - known.keys() else []
    for number, identity in keys.keys() - known.keys():
        own = (it for it in files if _writes_to(it, number))
        file = max(own, key=lambda it: _LAYERS.index(type(it)), default=None)
        is_a_log = not keys[number, identity] if file is None else appending or _was_emptied(file)
        known[number, identity] = Writer(number, file) if is_a_log else None
    _searched[appending] = known
    named = ((number, it) for (number, identity), it in known.items() if it and identity_of(it.path) == identity)
    return [it for _, it in sorted(named, key=lambda pair: -_offset_of(pair[0]))]


def _wrappers_of(file: object) -> Iterator[object]:
    """The libraries' writers around a binary file, the innermost first."""
    for _ in range(_MOST_WRAPPERS):
        holders = gc.get_referrers(file)
        holders += gc.get_referrers(*(it for it in holders if type(it) is dict))
        writers = (it for it in holders if hasattr(type(it), "close") and type(it) is not GeneratorType)
        outer = (it for it in writers if not is_users(type(it)) and not is_a_compressors_buffer(it))
        if (file := next(outer, None)) is None:
            return
        yield file


def _is_only_compressed(path: str, wrappers: list[object]) -> bool:
    compressor, *outer = map(type, wrappers)
    return compressor is compressor_for(path) and outer in ([], [io.TextIOWrapper])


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
