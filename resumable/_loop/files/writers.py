"""Seeing which paths a thread is about to change."""

from __future__ import annotations

import functools
import os
import sys
import threading
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from types import ModuleType
from typing import Any, Protocol

from ..._compat.files import TORCH_WRITER
from .handlers import is_handled
from .handles import entry_at
from .stand_ins import Name, Namespace, StandIns

_CHANGING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
_OF_THE_IMPORT_SYSTEM = ("posix", "nt", "_io")  # Through these it writes bytecode.

_without_writers: dict[str, tuple[int, int]] = {}  # By module, how many names it had, and how many were sought.


class Watcher(Protocol):
    def changing(self, path: str) -> None: ...

    def changed(self, path: str) -> None: ...

    def open(self, path: str, mode: str, open_it: Callable[[], Any]) -> Any: ...


def file_at(target: object) -> list[str]:
    """The one that a path leads to. None for a descriptor or a buffer."""
    return [os.path.realpath(os.fsdecode(target))] if isinstance(target, (str, bytes, os.PathLike)) else []


def _removed(path: Any, *, dir_fd: int | None = None) -> list[str]:
    """Only `rmtree` is known to go by a folder's descriptor, and it has told the whole."""
    return [entry_at(path)] if dir_fd is None else []


def _tree(target: Any) -> list[str]:
    """A name and all below it."""
    top = entry_at(target)
    below = () if os.path.islink(top) else os.walk(top)
    return [top, *(os.path.join(folder, name) for folder, folders, files in below for name in (*folders, *files))]


def _moved(src: Any, dst: Any) -> list[str]:
    old, new = _tree(src), entry_at(dst)
    return [*old, *(new + path.removeprefix(old[0]) for path in old)]


def is_done_already(function: Any, path: str) -> bool:
    """Whether the call would fail on finding its own work, as the killed run has left it, and the script would too."""
    if function.__name__ in ("mkdir", "link", "symlink"):
        return os.path.lexists(path) and not is_handled(FileExistsError)
    is_gone = function.__name__ in ("remove", "unlink", "rmdir", "rmtree") and not os.path.lexists(path)
    return is_gone and not is_handled(FileNotFoundError)


# By module and name, what gives the paths that a call changes. `open` is apart, since its result matters too.
WRITERS: dict[Name, Callable[..., list[str]]] = {
    ("os", "open"): lambda path, flags, mode=0, dir_fd=None: file_at(path) if flags & _CHANGING and not dir_fd else [],
    ("os", "truncate"): lambda path, length: file_at(path),
    **dict.fromkeys([("os", "remove"), ("os", "unlink"), ("os", "rmdir")], _removed),
    **dict.fromkeys([("os", "rename"), ("os", "replace")], _moved),
    **dict.fromkeys([("os", "link"), ("os", "symlink")], lambda src, dst, *rest, **options: [entry_at(dst)]),
    ("os", "mkdir"): lambda path, mode=0: [entry_at(path)],
    ("shutil", "rmtree"): lambda path, *rest, **options: _tree(path),
    ("torch", "save"): lambda obj, f, *rest, **options: file_at(f),
    ("torch.serialization", TORCH_WRITER.name): file_at,
    ("safetensors", "serialize_file"): lambda tensors, filename, *rest, **options: file_at(filename),
    ("cv2", "imwrite"): lambda filename, *rest, **options: file_at(filename),
}
OPEN = ("builtins", "open")
_ONLY_OPENING = ("open", TORCH_WRITER.name)  # The writes come after these have returned.


def paths_changed(name: Name, arguments: Sequence[Any], options: Mapping[str, Any]) -> list[str]:
    try:
        return WRITERS[name](*arguments, **options)
    except (TypeError, ValueError):  # The function itself says what is wrong.
        return []


class Writers(StandIns):
    """Until `stop`, tells a watcher of the calls that this thread makes, under any name such as `from os import`'s."""

    def __init__(self, watcher: Watcher, namespaces: Iterable[Namespace]) -> None:
        """`namespaces` may hold such a function without being a module's, like a notebook's."""
        self._watcher, self._others = watcher, list(namespaces)
        self._changed: set[str] = set()
        self._thread: int | None = threading.get_ident()
        super().__init__({OPEN: self._open, **{name: functools.partial(self._change, name) for name in WRITERS}})

    def stop(self) -> None:
        super().stop()
        self._others = []

    @property
    def is_watching(self) -> bool:
        return super().is_watching and self._thread == threading.get_ident()

    def _namespaces(self) -> Iterable[Namespace]:
        ids = {id(function) for stand_in in self._stand_ins for function in (stand_in, stand_in.__wrapped__)}
        return [*self._others, *_modules_with(ids)]

    def _change(self, name: Name, function: Any, /, *arguments: Any, **options: Any) -> Any:
        paths = paths_changed(name, arguments, options)
        if paths and paths[0] not in self._changed and is_done_already(function, paths[0]):
            self._changed.add(paths[0])
            return None
        self._changed.update(paths)
        for path in paths:
            self._unwatched(self._watcher.changing, path)
        result = function(*arguments, **options)
        for path in () if function.__name__ in _ONLY_OPENING else paths:
            self._unwatched(self._watcher.changed, path)
        return result

    def _open(self, function: Any, /, file: Any, mode: str = "r", *rest: Any, **options: Any) -> Any:
        open_it, paths = functools.partial(function, file, mode, *rest, **options), file_at(file)
        if not paths or options.get("opener"):  # An opener calls `os.open`, perhaps with another path.
            return open_it()
        return self._unwatched(self._watcher.open, paths[0], mode, open_it)

    def _unwatched(self, work: Callable[..., Any], *arguments: Any) -> Any:
        thread, self._thread = self._thread, None
        try:
            return work(*arguments)
        finally:
            self._thread = thread


def _modules_with(ids: Collection[int]) -> Iterator[dict[str, Any]]:
    """The namespaces that may hold one of these objects. One that held none is passed over until it grows."""
    for name, module in list(sys.modules.items()):
        if issubclass(type(module), ModuleType) and name not in _OF_THE_IMPORT_SYSTEM:
            namespace = object.__getattribute__(module, "__dict__")  # A lazy module would load itself at `vars`.
            if _without_writers.get(name) == (len(namespace), len(ids)):
                continue
            if set(map(id, list(namespace.values()))).isdisjoint(ids):
                _without_writers[name] = len(namespace), len(ids)
            else:
                yield namespace
