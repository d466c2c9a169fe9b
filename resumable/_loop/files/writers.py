"""Seeing which paths a thread is about to change, by standing in for the functions that change them.

An audit hook would miss the writers in C and Rust, and could never be removed.
"""

from __future__ import annotations

import functools
import os
import shutil
import sys
import threading
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from types import ModuleType
from typing import Any, Protocol

from ..._compat.files import TORCH_WRITER, path_accessor
from .handlers import is_handled

_CHANGING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
_OF_THE_IMPORT_SYSTEM = ("posix", "nt", "_io")  # Through these it writes bytecode.

_without_writers: dict[str, tuple[int, int]] = {}  # By module, how many names it had, and how many were sought.


class Watcher(Protocol):
    def changing(self, path: str) -> None: ...

    def changed(self, path: str) -> None: ...

    def open(self, path: str, mode: str, open_it: Callable[[], Any]) -> Any: ...


def _file(target: object) -> list[str]:
    """The one that a path leads to. None for a descriptor or a buffer."""
    return [os.path.realpath(os.fsdecode(target))] if isinstance(target, (str, bytes, os.PathLike)) else []


def _entry(target: Any) -> str:
    """A name itself, even if it is a link."""
    folder, name = os.path.split(os.path.abspath(os.fsdecode(target)))
    return os.path.join(os.path.realpath(folder), name)


def _removed(path: Any, *, dir_fd: int | None = None) -> list[str]:
    """Only `rmtree` is known to go by a folder's descriptor, and it has told the whole."""
    return [_entry(path)] if dir_fd is None else []


def _tree(target: Any) -> list[str]:
    """A name and all below it."""
    top = _entry(target)
    below = () if os.path.islink(top) else os.walk(top)
    return [top, *(os.path.join(folder, name) for folder, folders, files in below for name in (*folders, *files))]


def _moved(src: Any, dst: Any) -> list[str]:
    old, new = _tree(src), _entry(dst)
    return [*old, *(new + path.removeprefix(old[0]) for path in old)]


def _is_done_already(function: Any, path: str) -> bool:
    """Whether the call would fail on finding its own work, as the killed run has left it, and the script would too."""
    if function.__name__ in ("mkdir", "link", "symlink"):
        return os.path.lexists(path) and not is_handled(FileExistsError)
    is_gone = function.__name__ in ("remove", "unlink", "rmdir", "rmtree") and not os.path.lexists(path)
    return is_gone and not is_handled(FileNotFoundError)


# By module and name, what gives the paths that a call changes. `open` is apart, since its result matters too.
_WRITERS: dict[tuple[str, str], Callable[..., list[str]]] = {
    ("os", "open"): lambda path, flags, mode=0, dir_fd=None: _file(path) if flags & _CHANGING and not dir_fd else [],
    ("os", "truncate"): lambda path, length: _file(path),
    **dict.fromkeys([("os", "remove"), ("os", "unlink"), ("os", "rmdir")], _removed),
    **dict.fromkeys([("os", "rename"), ("os", "replace")], _moved),
    **dict.fromkeys([("os", "link"), ("os", "symlink")], lambda src, dst, *rest, **options: [_entry(dst)]),
    ("os", "mkdir"): lambda path, mode=0: [_entry(path)],
    ("shutil", "rmtree"): lambda path, *rest, **options: _tree(path),
    ("torch", "save"): lambda obj, f, *rest, **options: _file(f),
    ("torch.serialization", TORCH_WRITER.name): _file,
    ("safetensors", "serialize_file"): lambda tensors, filename, *rest, **options: _file(filename),
    ("cv2", "imwrite"): lambda filename, *rest, **options: _file(filename),
}
_ONLY_OPENING = ("open", TORCH_WRITER.name)  # The writes come after these have returned.


class Writers:
    """Until `stop`, tells a watcher of the calls that this thread makes."""

    def __init__(self, watcher: Watcher, namespaces: Iterable[dict[str, Any]]) -> None:
        """`namespaces` may hold such a function without being a module's, like a notebook's."""
        with suppress(ImportError):
            import safetensors  # noqa: F401 - the script may import it only as it writes

        self._watcher, self._namespaces = watcher, list(namespaces)
        self._changed: set[str] = set()
        self._thread: tuple[int, int] | None = os.getpid(), threading.get_ident()
        found = ((getattr(sys.modules.get(module), name, None), paths) for (module, name), paths in _WRITERS.items())
        self._stand_ins = [_StandIn(f, functools.partial(self._change, paths), self) for f, paths in found if f]
        self._stand_ins.append(_StandIn(open, self._open, self))
        self._exchange({id(stand_in.__wrapped__): stand_in for stand_in in self._stand_ins})

    def stop(self) -> None:
        """A stand-in that the script has put somewhere else only passes its calls on from now."""
        self._thread = None
        self._exchange({id(stand_in): stand_in.__wrapped__ for stand_in in self._stand_ins})
        self._stand_ins, self._namespaces = [], []

    @property
    def is_watching(self) -> bool:
        return self._thread == (os.getpid(), threading.get_ident())

    def _exchange(self, by_id: dict[int, Any]) -> None:
        """Under every name, such as that of `from os import remove`."""
        ids = {id(function) for stand_in in self._stand_ins for function in (stand_in, stand_in.__wrapped__)}
        for namespace in (*self._namespaces, *_modules_with(ids), path_accessor()):
            namespace.update({name: by_id[id(v)] for name, v in list(namespace.items()) if id(v) in by_id})

    def _change(self, paths_of: Callable[..., list[str]], function: Any, /, *arguments: Any, **options: Any) -> Any:
        try:
            paths = paths_of(*arguments, **options)
        except (TypeError, ValueError):  # The function itself says what is wrong.
            paths = []
        if paths and paths[0] not in self._changed and _is_done_already(function, paths[0]):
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
        open_it, paths = functools.partial(function, file, mode, *rest, **options), _file(file)
        if not paths or options.get("opener"):  # An opener calls `os.open`, perhaps with another path.
            return open_it()
        return self._unwatched(self._watcher.open, paths[0], mode, open_it)

    def _unwatched(self, work: Callable[..., Any], *arguments: Any) -> Any:
        thread, self._thread = self._thread, None
        try:
            return work(*arguments)
        finally:
            self._thread = thread


class Forgiving:
    """Until `stop`, removing a path or making a folder does nothing if that is done already and `may_pass` agrees.

    It lasts through saves, so it stands in only under the functions' own names, which are no variables of the script.
    """

    def __init__(self, may_pass: Callable[[str], bool]) -> None:
        self._may_pass, self.is_watching = may_pass, True
        homes = [(vars(os), name) for name in ("remove", "unlink", "rmdir", "mkdir")] + [(vars(shutil), "rmtree")]
        homes += [(table, name) for table in [path_accessor()] for name in ("unlink", "rmdir", "mkdir") if table]
        self._stand_ins = [(table, name, _StandIn(table[name], self._call, self)) for table, name in homes]
        for table, name, stand_in in self._stand_ins:
            table[name] = stand_in

    def stop(self) -> None:
        self.is_watching = False
        for table, name, stand_in in self._stand_ins:
            if table[name] is stand_in:
                table[name] = stand_in.__wrapped__

    def _call(self, function: Any, /, *arguments: Any, **options: Any) -> Any:
        if arguments and _file(arguments[0]) and options.get("dir_fd") is None:
            path = _entry(arguments[0])
            if self._may_pass(path) and _is_done_already(function, path):
                return None
        return function(*arguments, **options)


class _StandIn:
    """An object, since a function would become a method in a class that keeps it, which a built-in one does not."""

    __wrapped__: Any

    def __init__(self, function: Any, call: Callable[..., Any], writers: Writers | Forgiving) -> None:
        functools.update_wrapper(self, function)
        self._call, self._writers = call, writers

    def __call__(self, /, *arguments: Any, **options: Any) -> Any:
        if self._writers.is_watching:
            return self._call(self.__wrapped__, *arguments, **options)
        return self.__wrapped__(*arguments, **options)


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
