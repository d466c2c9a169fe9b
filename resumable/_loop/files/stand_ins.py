"""Seeing a script's calls on files, by standing in for the functions that it calls.

An audit hook would miss the writers in C and Rust, and could never be removed.
"""

from __future__ import annotations

import functools
import operator
import os
import sys
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress
from types import FrameType
from typing import Any

from ..._code.interpreter import caller, stack
from ..._compat.files import keep_open_picklable, path_accessor
from ..._graph.classes import is_in

Name = tuple[str, str]  # Of a module, and of a function in it.
Call = Callable[..., Any]  # It gets the function, and then the arguments.
Namespace = dict[str, Any]
_HOLDERS = ("io", "bz2", "safetensors.torch")  # They have one of the functions under a name of their own.
_OWN_PACKAGE = __name__.partition(".")[0]


class StandIns:
    """Until `stop`, this process makes its calls of these functions through `calls`.

    They stand only in the functions' own modules, which hold no variable of the script. So they may last through saves.
    """

    def __init__(self, calls: Mapping[Name, Call]) -> None:
        if any(module == "safetensors" for module, _ in calls):
            with suppress(ImportError):
                import safetensors  # noqa: F401 - the script may import it only as it writes

        self._modules, self._pid = [*(module for module, _ in calls), *_HOLDERS], os.getpid()
        found = ((getattr(sys.modules.get(module), name, None), call) for (module, name), call in calls.items())
        self._stand_ins = [StandIn(function, call, self) for function, call in found if function]
        keep_open_picklable()
        self._exchange({id(stand_in.__wrapped__): stand_in for stand_in in self._stand_ins})

    @property
    def is_watching(self) -> bool:
        return self._pid == os.getpid()

    def stop(self) -> None:
        """A stand-in that the script has put somewhere else only passes its calls on from now."""
        for stand_in in self._stand_ins:
            stand_in.call = None
        self._exchange({id(stand_in): stand_in.__wrapped__ for stand_in in self._stand_ins})
        self._stand_ins = []

    def _namespaces(self) -> Iterable[Namespace]:
        return [vars(sys.modules[name]) for name in self._modules if sys.modules.get(name)]

    def _exchange(self, by_id: dict[int, Any]) -> None:
        for namespace in (*self._namespaces(), path_accessor()):
            namespace.update({name: by_id[id(v)] for name, v in list(namespace.items()) if id(v) in by_id})


class StandIn:
    """An object, since a function would become a method in a class that keeps it, which a built-in one does not.

    It equals its function, which Python looks up in such sets as `os.supports_dir_fd`.
    """

    __wrapped__: Any

    def __init__(self, function: Any, call: Call, owner: StandIns) -> None:
        functools.update_wrapper(self, function, updated=())
        self.call: Call | None = call
        self._owner = owner

    def __call__(self, /, *arguments: Any, **options: Any) -> Any:
        if (call := self.call) is not None and self._owner.is_watching:
            return call(self.__wrapped__, *arguments, **options)
        return self.__wrapped__(*arguments, **options)

    def __getattr__(self, name: str) -> Any:
        """Such as `rmtree.avoids_symlink_attacks`."""
        return getattr(vars(self).get("__wrapped__"), name)

    def __eq__(self, other: object) -> bool:
        return other is self or other is self.__wrapped__

    def __reduce__(self) -> tuple[Any, ...]:
        return operator.getitem, ((self.__wrapped__,), 0)

    def __hash__(self) -> int:
        return hash(self.__wrapped__)


def calling_frame(through: Collection[str] = sys.stdlib_module_names) -> FrameType | None:
    """For a stand-in's `call`: the nearest outside these modules. None if that is this library's."""
    frames = stack(caller())
    next((frame for frame in frames if frame.f_code is StandIn.__call__.__code__), None)
    for frame in frames:
        if not is_in(module := frame.f_globals.get("__name__"), through):
            return None if is_in(module, [_OWN_PACKAGE]) else frame
    return None
