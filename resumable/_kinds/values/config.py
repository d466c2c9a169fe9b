"""`config`, which is saved without its secrets, compared, and never restored."""

from __future__ import annotations

import enum
import inspect
import re
from argparse import Namespace
from collections.abc import Iterable, Iterator, Mapping, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

from ..._errors import UnsupportedError
from ..._format.codec import MAX_DEPTH, Encoder, as_record
from ..._format.lazy import realize
from ..._format.snapshot import SavedConfig, SavedValue
from ..._format.tree import ABSENT, aligned, equivalent, without_secrets
from ..._plan.plan import Plan
from ..._report import brief
from ..base import AfterWeights, IndependentEntry, Live, Load

_MAX_REPEATED = 20_000  # So many values are written again where the config holds a container twice.


class ConfigEntry(IndependentEntry):
    kind = "config"
    is_built_by_code = False

    @staticmethod
    def accepts(value: object) -> bool:
        return True

    def owned(self) -> Iterable[Any]:
        return _Tree(self.value).originals

    def capture(self, live: Live) -> SavedConfig:
        return SavedConfig(_stored_form(self.value))

    def note_fresh(self, plan: Plan, load: Load, *, skipped: bool) -> None:
        if not skipped:
            plan.note("config", self.name, "", "not in the checkpoint, so not compared", exact=True)

    def plan(self, plan: Plan, load: AfterWeights, saved: SavedConfig | SavedValue) -> None:
        values = _stored_form(realize(saved.content))  # Another tool's file, or an old one, may hold secrets.
        # The same object may be an entry of its own as well, and that one is restored.
        load.aliases.reserve(self.value, lambda other: equivalent(values, _stored_form(realize(other))))
        for name, detail in _differences(values, _stored_form(self.value)):
            plan.note("config", self.name, name, detail, exact=True)


def _stored_form(config: Any) -> Any:
    return without_secrets(_Tree(config).value)


class _Converted(NamedTuple):
    path: tuple[Any, ...]
    value: Any
    size: int | None  # How many values it holds. None if it is part of a cycle, and so cannot be written again.


class _Tree:
    """A config as plain data without cycles: containers become dicts and lists, and code and objects become text."""

    def __init__(self, config: Any) -> None:
        self.originals: list[Any] = []  # Every container and object. The list also keeps their ids in use.
        self._converted: dict[int, _Converted] = {}
        self._size = self._repeated = self._references = 0
        self.value = self._convert(config, ())

    def _convert(self, value: Any, path: tuple[Any, ...]) -> Any:
        self._size += 1
        if value is None or type(value) in (bool, int, float, str, bytes, range):
            return value
        if isinstance(value, enum.Enum):
            return value.name
        if inspect.isroutine(value) or isinstance(value, type):
            return getattr(value, "__qualname__", value.__name__)
        if id(value) in self._converted:
            return self._again(self._converted[id(value)])
        if len(path) >= MAX_DEPTH - 8:
            return "<nested too deeply>"
        self.originals.append(value)
        size, references = self._size, self._references
        self._converted[id(value)] = _Converted(path, None, None)
        plain = self._first(value, path)
        if self._references == references:
            self._converted[id(value)] = _Converted(path, plain, self._size - size)
        return plain

    def _again(self, earlier: _Converted) -> Any:
        if earlier.size is None or self._repeated + earlier.size > _MAX_REPEATED:
            self._references += 1
            return f"<{'.'.join(map(str, ('config', *earlier.path)))}>"
        self._size += earlier.size
        self._repeated += earlier.size
        return earlier.value

    def _first(self, value: Any, path: tuple[Any, ...]) -> Any:
        if isinstance(value, (Namespace, SimpleNamespace)):
            value = vars(value)
        elif (record := as_record(value)) is not None:
            value = record
        if isinstance(value, Mapping):
            items = ((_hashable(self._convert(key, (*path, "keys"))), item) for key, item in value.items())
            return {key: self._convert(item, (*path, key)) for key, item in items}
        if isinstance(value, (set, frozenset)):
            return {_hashable(self._convert(item, (*path, "items"))) for item in value}
        if isinstance(value, str):  # Of a class of its own, as some readers of YAML make.
            return "".join(value)
        if isinstance(value, Sequence) and not isinstance(value, (bytes, bytearray)):
            converted = [self._convert(item, (*path, index)) for index, item in enumerate(value)]
            return tuple(converted) if isinstance(value, tuple) else converted
        try:
            Encoder().encode(value, "")
        except UnsupportedError:  # Without addresses, which differ in every process.
            return re.sub(r" at 0x[0-9a-f]+", "", repr(value))
        return value


def _hashable(plain: Any) -> Any:
    if isinstance(plain, (dict, list, tuple, set)):
        return tuple(map(_hashable, plain.values() if isinstance(plain, dict) else plain))
    return plain


def _differences(saved: Any, live: Any) -> Iterator[tuple[str, str]]:
    """The dotted name and a description of each value that differs. A list counts as one value."""

    def items(*sides: Any) -> Any:
        return sides if all(isinstance(side, dict) for side in sides) else None

    for path, there, here in aligned(saved, live, items):
        if there is ABSENT or here is ABSENT or not equivalent(there, here):
            before, now = ("not" if side is ABSENT else brief(side) for side in (there, here))
            yield ".".join(map(str, path)), f"{before} saved, {now} here"
