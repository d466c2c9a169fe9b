"""Python imports this at the start of each process of a rehearsal, since its folder leads `PYTHONPATH`.

It imports only the standard library. A script may set variables of the environment before it imports torch, so the
probe waits for that import.
"""

from __future__ import annotations

import importlib.machinery
import importlib.util
import os
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

_HERE = Path(__file__).resolve().parent
_PACKAGE = "resumable._tools.rehearse"


class _AfterImport:
    """A finder that calls a function once a module has been imported, before the importer gets it."""

    def __init__(self) -> None:
        self._waiting: dict[str, Callable[[Any], object]] = {}
        self._searching: set[str] = set()
        self._unfinished: set[str] = set()  # Those of this package that are being imported.
        self._put_off: list[Callable[[], object]] = []

    def call(self, name: str, function: Callable[[Any], object]) -> None:
        if name in sys.modules:
            function(sys.modules[name])
        else:
            self._waiting[name] = function

    def once_this_package_is_whole(self, function: Callable[[], object]) -> None:
        """One of its modules may be what imports torch, and the probe needs that module too."""
        if self._unfinished:
            self._put_off.append(function)
        else:
            function()

    def find_spec(self, name: str, path: object = None, target: object = None) -> Any:
        is_ours = name.partition(".")[0] == "resumable"
        if not (is_ours or name in self._waiting) or name in self._searching:
            return None
        self._searching.add(name)
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self._searching.remove(name)
        if spec is not None and isinstance(spec.loader, importlib.machinery.SourceFileLoader):
            execute = spec.loader.exec_module

            def execute_and_call(module: ModuleType) -> None:
                if is_ours:
                    self._unfinished.add(name)
                try:
                    execute(module)
                finally:
                    self._unfinished.discard(name)
                    while self._put_off and not self._unfinished:
                        self._put_off.pop()()
                self._waiting.pop(name, lambda module: None)(module)

            spec.loader.exec_module = execute_and_call  # type: ignore[method-assign]
        return spec


def _load(name: str, file: Path) -> Any:
    """Import one file under its full name, without importing the packages above it."""
    if name not in sys.modules:
        spec: Any = importlib.util.spec_from_file_location(name, file)
        sys.modules[name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[name])
    return sys.modules[name]


def start() -> None:
    journal = _load(f"{_PACKAGE}.journal", _HERE.parent / "journal.py").Journal.of_this_process()
    if journal is None:
        return
    for name in ("files", "peers", "copies", "boundary", "servers"):
        _load(f"{_PACKAGE}.{name}", _HERE.parent / f"{name}.py")
    guard = _load(f"{_PACKAGE}.guard", _HERE.parent / "guard.py").Guard(journal)
    outlets = _load(f"{_PACKAGE}.outlets", _HERE.parent / "outlets.py").Outlets(journal, guard)
    sys.addaudithook(guard.audit)

    def attach() -> None:
        try:
            _load("resumable", _HERE.parents[2] / "__init__.py")
            importlib.import_module(f"{_PACKAGE}.probe").attach(journal, guard)
        except ImportError as error:
            journal.halt("unusable", python=sys.executable, error=str(error))

    finder = _AfterImport()
    sys.meta_path.insert(0, finder)
    finder.call("safetensors", guard.watch_safetensors)
    for name, watch in outlets.watchers().items():
        finder.call(name, watch)
    finder.call("torch", lambda torch: finder.once_this_package_is_whole(attach))


def _run_the_one_that_this_hides() -> None:
    others = [folder for folder in sys.path if os.path.realpath(folder) != str(_HERE)]
    spec: Any = importlib.machinery.PathFinder.find_spec("sitecustomize", others)
    if spec is not None:
        spec.loader.exec_module(importlib.util.module_from_spec(spec))


start()
_run_the_one_that_this_hides()
