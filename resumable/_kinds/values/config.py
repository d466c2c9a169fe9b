"""`config`, which is saved and compared, and never restored."""

from __future__ import annotations

import enum
import inspect
import re
from argparse import Namespace
from collections.abc import Iterable, Iterator, Mapping, Sequence
from types import SimpleNamespace
from typing import Any

from ..._errors import UnsupportedError
from ..._format.codec import MAX_DEPTH, Encoder, as_record
from ..._format.lazy import realize
from ..._format.snapshot import SavedConfig, SavedValue
from ..._format.tree import containers_and_leaves, equivalent
from ..._plan.plan import Plan
from ..._report import brief
from ..base import AfterWeights, IndependentEntry, Live, Load


class ConfigEntry(IndependentEntry):
    kind = "config"

    @staticmethod
    def accepts(value: object) -> bool:
        return True

    def owned(self) -> Iterable[Any]:
        return containers_and_leaves(self.value)

    def capture(self, live: Live) -> SavedConfig:
        return SavedConfig(_plain(self.value))

    def note_fresh(self, plan: Plan, load: Load, *, skipped: bool) -> None:
        if not skipped:
            plan.note("config", self.name, "", "not in the checkpoint, so not compared", exact=True)

    def plan(self, plan: Plan, load: AfterWeights, saved: SavedConfig | SavedValue) -> None:
        values = _plain(realize(saved.content))
        # The same object may be an entry of its own as well, and that one is restored.
        load.aliases.reserve(self.value, lambda other: equivalent(values, _plain(realize(other))))
        for name, detail in config_differences(values, _plain(self.value)):
            plan.note("config", self.name, name, detail, exact=True)


def _plain(value: Any, depth: int = 0) -> Any:
    """Only values are compared, so containers become dicts and lists, and code and objects become text."""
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
        return {_plain_key(key, depth + 1): _plain(item, depth + 1) for key, item in value.items()}
    if isinstance(value, Sequence):
        items = [_plain(item, depth + 1) for item in value]
        return tuple(items) if isinstance(value, tuple) else items
    if isinstance(value, (set, frozenset)):
        return {_plain_key(item, depth + 1) for item in value}
    try:
        Encoder().encode(value, "")
    except UnsupportedError:  # Without addresses, which differ in every process.
        return re.sub(r" at 0x[0-9a-f]+", "", repr(value))
    return value


def _plain_key(key: Any, depth: int) -> Any:
    plain = _plain(key, depth)
    if isinstance(plain, dict):
        return tuple(_plain_key(item, depth + 1) for item in plain.values())
    return tuple(_plain_key(item, depth + 1) for item in plain) if isinstance(plain, (list, tuple, set)) else plain


def config_differences(saved: Any, live: Any, path: str = "") -> Iterator[tuple[str, str]]:
    """The dotted name and a description of each value that differs."""
    if not isinstance(saved, Mapping) or not isinstance(live, Mapping):
        if not equivalent(saved, live):
            yield path, f"{brief(saved)} saved, {brief(live)} here"
        return
    for key in {**saved, **live}:
        name = f"{path}.{key}" if path else str(key)
        if key not in live:
            yield name, f"{brief(saved[key])} saved, not here"
        elif key not in saved:
            yield name, f"not saved, {brief(live[key])} here"
        else:
            yield from config_differences(saved[key], live[key], name)
