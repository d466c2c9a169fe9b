"""Seeing what the process's signal handlers do."""

from __future__ import annotations

import signal
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from typing import Any

Around = Callable[[], AbstractContextManager[None]]
_NAMES = ("SIGTERM", "SIGINT", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2", "SIGALRM", "SIGXCPU", "SIGURG", "SIGCONT")
_NOTICES = [getattr(signal, name) for name in _NAMES if hasattr(signal, name)]
_WATCHERS: list[Around] = []


class _Watched:
    """It passes for its handler. It holds no job, since the user's code may keep it and install it again later."""

    def __init__(self, handler: Callable[..., Any]) -> None:
        self.__wrapped__ = handler

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        with ExitStack() as watchers:
            for around in list(_WATCHERS):
                watchers.enter_context(around())
            return self.__wrapped__(*arguments, **keywords)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "__wrapped__"), name)

    def __eq__(self, other: object) -> bool:
        return bool(self.__wrapped__ == other)

    def __hash__(self) -> int:
        return hash(self.__wrapped__)


def watch_handlers(around: Around) -> None:
    """Have each handler that is installed by now run inside `around`."""
    if around not in _WATCHERS:
        _WATCHERS.append(around)
    for number, handler in _handlers():
        if callable(handler) and handler is not signal.default_int_handler and not isinstance(handler, _Watched):
            signal.signal(number, _Watched(handler))


def release_handlers(around: Around) -> None:
    if around in _WATCHERS:
        _WATCHERS.remove(around)
    for number, handler in _handlers():
        if isinstance(handler, _Watched) and not _WATCHERS:
            signal.signal(number, handler.__wrapped__)


def own_handler(number: int) -> Any:
    """What `signal.getsignal` would give if nobody watched."""
    handler = signal.getsignal(number)
    return handler.__wrapped__ if isinstance(handler, _Watched) else handler


def _handlers() -> list[tuple[int, Any]]:
    """Only the main thread can install one."""
    is_main = threading.current_thread() is threading.main_thread()
    return [(number, signal.getsignal(number)) for number in _NOTICES] if is_main else []
