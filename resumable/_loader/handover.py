"""Lets `accelerator.prepare` and `fabric.setup_dataloaders` take a `ResumableLoader`.

Neither has a hook for a loader of another class: one returns it untouched, so that every rank would train on all the
data, and the other refuses it. So their methods are wrapped. Given a `ResumableLoader`, they prepare the `DataLoader`
inside it and return the same `ResumableLoader`. Given anything else, they do what they did.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import wraps
from typing import Any

from .._compat import Private
from .._compat import loaders as compat
from .._errors import UnsupportedError, warn
from .layout import Layout
from .prepared import is_accelerates

_taught: set[type] = set()


def teach_frameworks(ours: type[Any]) -> None:
    """Teach those that have been imported about the class `ours`, whose instances have a `dataloader`."""

    def prepare(original: Callable[..., Any], accelerator: Any, loader: Any, *args: Any, **options: Any) -> Any:
        if not isinstance(loader, ours):
            return original(accelerator, loader, *args, **options)
        shared_out = is_accelerates(loader.dataloader) or Layout(loader.dataloader).replicas > 1
        if not shared_out:
            loader.dataloader = original(accelerator, loader.dataloader, *args, **options)
        return loader

    def validate(original: Callable[..., Any], fabric: Any, loaders: Any) -> Any:
        return original(fabric, [loader.dataloader if isinstance(loader, ours) else loader for loader in loaders])

    def set_up(original: Callable[..., Any], fabric: Any, loader: Any, *args: Any, **options: Any) -> Any:
        if not isinstance(loader, ours):
            return original(fabric, loader, *args, **options)
        loader.dataloader = original(fabric, loader.dataloader, *args, **options)
        return loader

    _teach("accelerate.accelerator", "Accelerator", {compat.PREPARE_ONE: prepare, compat.PREPARE_DATA_LOADER: prepare})
    for package in compat.FABRICS:
        _teach(f"{package}.fabric", "Fabric", {compat.FABRIC_VALIDATE: validate, compat.FABRIC_SET_UP: set_up})


def _teach(module: str, name: str, methods: dict[Private, Callable[..., Any]]) -> None:
    cls = getattr(sys.modules.get(module), name, None)
    if cls is None or cls in _taught:
        return
    _taught.add(cls)
    try:
        originals = {method: method(cls) for method in methods}
    except UnsupportedError as moved:  # No error, since this program may never hand its loader over.
        warn(f"{moved} Until then, do not hand a ResumableLoader to {name}: wrap the loader that it returns.")
        return
    for method, original in originals.items():
        method.set(cls, _around(original, methods[method]))


def _around(original: Callable[..., Any], replacement: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(original)
    def method(self: Any, *args: Any, **options: Any) -> Any:
        return replacement(original, self, *args, **options) if args else original(self, **options)

    return method
