"""Keeping files out of the script's sight: its listings leave them out, and it is told that they are not there.

Other libraries still see them, and so does `rmtree`. Nothing is moved, so a person finds them where they were.
"""

from __future__ import annotations

import errno
import os
from collections.abc import Iterable, Iterator
from functools import partialmethod
from pathlib import Path
from typing import Any

from ..._graph import is_users
from .handles import entry_at
from .journal import version_at
from .stand_ins import StandIn, StandIns, calling_frame

# These modules only pass the script's question on.
_LOOKING = ("os", "genericpath", "posixpath", "pathlib", "glob", "shutil", "functools")


class Hidden(StandIns):
    """Each file until `stop`, until it is shown, or until anything writes it."""

    def __init__(self, paths: Iterable[str]) -> None:
        self._versions = {path: version_at(path) for path in paths}
        self._names = set(map(os.path.basename, self._versions))
        asking = dict.fromkeys([("os", "stat"), ("os", "lstat")], self._stat)
        super().__init__({**asking, ("os", "listdir"): self._listdir, ("os", "scandir"): self._scandir})
        self._methods = {name: vars(Path)[name] for name in ("glob", "rglob")}  # Python 3.13's keep their own scandir.
        for name, method in self._methods.items():
            setattr(Path, name, partialmethod(StandIn(method, self._search, self)))

    def stop(self) -> None:
        super().stop()
        self._versions = {}
        for name, method in self._methods.items():
            setattr(Path, name, method)

    @property
    def has_any(self) -> bool:
        return bool(self._versions)

    def paths(self) -> set[str]:
        return set(filter(self._hides, list(self._versions)))

    def awaits(self, path: str) -> bool:
        return path in self._versions

    def show(self, path: str) -> None:
        self._versions.pop(path, None)

    def _hides(self, path: Any) -> bool:
        if not _is_a_path(path) or os.path.basename(os.path.normpath(path)) not in self._names:
            return False
        entry = entry_at(path)
        return entry in self._versions and self._versions[entry] == version_at(entry)

    def _stat(self, function: Any, /, path: Any, **options: Any) -> Any:
        """A library that finds one may skip a download, and so never write it or its neighbours again."""
        if (frame := calling_frame(through=_LOOKING)) is not None and self._hides(path):
            if is_users(frame.f_code):
                raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), os.fspath(path))
            folder = os.path.dirname(entry_at(path))
            for neighbour in [it for it in list(self._versions) if Path(it).is_relative_to(folder)]:
                self.show(neighbour)
        return function(path, **options)

    def _listdir(self, function: Any, /, path: Any = None) -> list[Any]:
        names, folder = function(path), os.curdir if path is None else path
        filters = _is_a_path(folder) and _is_the_scripts_question()
        return [name for name in names if not (filters and self._hides(os.path.join(folder, name)))]

    def _scandir(self, function: Any, /, path: Any = None) -> Any:
        if not (_is_a_path(os.curdir if path is None else path) and _is_the_scripts_question()):
            return function(path)
        with function(path) as entries:
            return _Entries([entry for entry in entries if not self._hides(entry.path)])

    def _search(self, function: Any, /, *arguments: Any, **options: Any) -> Iterator[Path]:
        filters = _is_the_scripts_question()
        return (path for path in function(*arguments, **options) if not (filters and self._hides(path)))


class _Entries(Iterator[Any]):
    """What `scandir` gives."""

    def __init__(self, entries: list[Any]) -> None:
        self._entries = iter(entries)

    def __next__(self) -> Any:
        return next(self._entries)

    def __enter__(self) -> _Entries:
        return self

    def close(self, *error: object) -> None:
        self._entries = iter(())

    __exit__ = close


def _is_a_path(value: object) -> bool:
    return isinstance(value, str | os.PathLike) and isinstance(os.fspath(value), str)


def _is_the_scripts_question() -> bool:
    return (frame := calling_frame(through=_LOOKING)) is not None and is_users(frame.f_code)
