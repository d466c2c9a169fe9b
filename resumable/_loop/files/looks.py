"""Seeing a script ask whether a file is there, or list a folder. Neither is a read, which the kernel would tell of."""

from __future__ import annotations

import os
import re
import stat
from collections.abc import Callable, Iterable, Iterator
from functools import partial, partialmethod
from itertools import chain
from pathlib import Path
from types import CodeType, FrameType
from typing import Any

from ..._code.flow import flow_of
from ..._graph import is_users
from .stand_ins import StandIn, StandIns, calling_frame

_REMOVING = re.compile(r"remove|unlink|rmtree")
_LINES_TO_TIDY_UP = 5


class Looks(StandIns):
    """Until `stop`, tells `seen` of each path or listed folder that the user's own code looks at."""

    def __init__(self, seen: Callable[[str], None]) -> None:
        self._seen = seen
        by_argument = dict.fromkeys((("os", name) for name in ("stat", "lstat", "listdir", "scandir")), self._ask)
        super().__init__({**by_argument, ("glob", "iglob"): self._search})
        self._methods = {name: vars(Path)[name] for name in ("glob", "rglob")}
        for name, method in self._methods.items():
            setattr(Path, name, partialmethod(StandIn(method, self._search, self)))

    def stop(self) -> None:
        super().stop()
        for name, method in self._methods.items():
            setattr(Path, name, method)

    def _ask(self, function: Any, /, *arguments: Any, **options: Any) -> Any:
        path = arguments[0] if arguments else options.get("path", os.curdir)
        result = function(*arguments, **options)
        is_about_a_folder_itself = isinstance(result, os.stat_result) and stat.S_ISDIR(result.st_mode)
        if isinstance(path, str | os.PathLike) and not is_about_a_folder_itself and _may_steer(calling_frame()):
            self._seen(os.path.realpath(path))
        return result

    def _search(self, function: Any, /, *arguments: Any, **options: Any) -> Iterable[Any]:
        """Only the matches count. The folders that it lists on the way are listed from this library's frame."""
        return self._matches(partial(function, *arguments, **options), counts=_may_steer(calling_frame()))

    def _matches(self, search: Callable[[], Iterable[Any]], *, counts: bool) -> Iterator[Any]:
        for path in search():
            if counts and self.is_watching and not os.path.isdir(path):
                self._seen(os.path.realpath(os.fsdecode(path)))
            yield path


def _may_steer(frame: FrameType | None) -> bool:
    """Not so if the next lines remove something: then the script is only tidying up."""
    if frame is None or not is_users(frame.f_code):
        return False
    lines = range(frame.f_lineno, frame.f_lineno + _LINES_TO_TIDY_UP + 1)
    near = [it for it in flow_of(frame.f_code).instructions if it.line in lines]
    inner = (flow_of(it.constant).mentions for it in near if isinstance(it.constant, CodeType))
    names = chain(*(it.mentions for it in near), *inner)
    return not any(map(_REMOVING.fullmatch, names))
