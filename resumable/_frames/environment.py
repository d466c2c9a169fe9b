"""The environment variables that the user's own code sets. Packages set others for themselves as they run."""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Callable
from types import CodeType
from typing import Any

from .._graph.classes import is_users

_BETWEEN = ("os", "collections.abc")  # The modules through which `os.environ.update` gets to `os.putenv`.
_before: dict[str, str | None] = {}  # By name, what each was before the user's code first set it.
_called: set[CodeType] = set()  # The functions of packages that the user's code calls.


def count_as_users(code: CodeType) -> None:
    _called.add(code)


@functools.cache
def watch() -> None:
    """From now on. An audit hook would tell the same, but would slow every call of `id`."""
    os.putenv, os.unsetenv = _noting(os.putenv), _noting(os.unsetenv)


def _noting(change: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(change)
    def noted(name: Any, *value: Any) -> None:
        frame = sys._getframe(1)  # noqa: SLF001 - it is documented
        while frame.f_back is not None and frame.f_globals.get("__name__") in _BETWEEN:
            frame = frame.f_back
        change(name, *value)
        if is_users(frame.f_code) or frame.f_code in _called:
            _before.setdefault(os.fsdecode(name), os.environ.get(os.fsdecode(name)))
        else:
            _before.pop(os.fsdecode(name), None)

    return noted


def names() -> set[str]:
    """Of those that the user's code has set, if only to what they were."""
    return set(_before)


def get(name: str) -> str | bool | None:
    """None unless the user's code has changed it, and False if it has removed it."""
    now = os.environ.get(name)
    return None if _before.get(name, now) == now else False if now is None else now


def put(name: str, value: object) -> None:
    """Takes what `get` gives."""
    before = _before.get(name, os.environ.get(name))
    text = before if value is None else value
    if isinstance(text, str):
        os.environ[name] = text
    else:
        os.environ.pop(name, None)
    _before[name] = before
