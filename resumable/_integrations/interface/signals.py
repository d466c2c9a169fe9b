"""Seeing what the process's signal handlers do."""

from __future__ import annotations

import signal
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

_NAMES = ("SIGTERM", "SIGINT", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2", "SIGALRM", "SIGXCPU", "SIGURG", "SIGCONT")
_NOTICES = [getattr(signal, name) for name in _NAMES if hasattr(signal, name)]


class _Watched:
    def __init__(self, handler: Callable[..., Any], around: Callable[[], AbstractContextManager[None]]) -> None:
        self.handler, self.around = handler, around

    def __call__(self, *arguments: Any) -> Any:
        with self.around():
            return self.handler(*arguments)


def watch_handlers(around: Callable[[], AbstractContextManager[None]]) -> None:
    """Have each handler that is installed by now run inside `around`."""
    for number, handler in _handlers():
        if callable(handler) and handler is not signal.default_int_handler and not isinstance(handler, _Watched):
            signal.signal(number, _Watched(handler, around))


def release_handlers(around: Callable[[], AbstractContextManager[None]]) -> None:
    for number, handler in _handlers():
        if isinstance(handler, _Watched) and handler.around == around:
            signal.signal(number, handler.handler)


def _handlers() -> list[tuple[int, Any]]:
    """Only the main thread can install one."""
    is_main = threading.current_thread() is threading.main_thread()
    return [(number, signal.getsignal(number)) for number in _NOTICES] if is_main else []
