"""`config`, which is saved and compared, and never restored."""

from __future__ import annotations

import enum
import inspect
from argparse import Namespace
from collections.abc import Mapping, Sequence
from types import SimpleNamespace
from typing import Any

from .._format.codec import MAX_DEPTH, as_record
from .._format.lazy import realize
from .._format.snapshot import SavedConfig, SavedValue
from .._plan.drift import config_differences
from .._plan.plan import Plan
from .base import Entry, Live


class ConfigEntry(Entry):
    kind = "config"

    @staticmethod
    def accepts(value: Any) -> bool:
        return True

    def capture(self, live: Live) -> SavedConfig:
        return SavedConfig(_plain(self.value))

    def plan_fresh(self, plan: Plan, live: Live, *, skipped: bool) -> None:
        if not skipped:
            plan.note("config", self.name, "", "not in the checkpoint, so not compared", exact=True)

    def plan(self, plan: Plan, live: Live, saved: SavedConfig | SavedValue, saved_name: str) -> None:
        values = _plain(realize(saved.value if isinstance(saved, SavedValue) else saved.values))
        for name, detail in config_differences(values, _plain(self.value)):
            plan.note("config", self.name, name, detail, exact=True)


def _plain(value: Any, depth: int = 0) -> Any:
    """Only values are compared, so containers become dicts and lists, and code becomes its name."""
    if depth > MAX_DEPTH or isinstance(value, (str, bytes, bytearray, range)):
        return value
    if isinstance(value, enum.Enum):
        return value.name
    if inspect.isroutine(value) or isinstance(value, type):
        return getattr(value, "__qualname__", value.__name__)
    if isinstance(value, (Namespace, SimpleNamespace)):
        value = vars(value)
    elif (record := as_record(value)) is not None:
        value = record
    if isinstance(value, Mapping):
        return {key: _plain(item, depth + 1) for key, item in value.items()}
    if isinstance(value, Sequence):
        items = [_plain(item, depth + 1) for item in value]
        return tuple(items) if isinstance(value, tuple) else items
    return value
