"""Which parts of a loop's variable a resume would lose, and the digests by which a later process compares them."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from itertools import islice
from types import FrameType
from typing import NamedTuple

from torch.nn import Module
from torch.utils.data import DataLoader, Dataset
from xxhash import xxh3_64_hexdigest

from .._code.caches import Writers
from .._code.flow import flow_of
from .._code.functions import BUILDING
from .._code.interpreter import Role, assigned_attributes
from .._frames.carried import Reading
from .._frames.origins import PlainEntries, copies_of_entries
from .._graph import Described, Description, Ignored, is_clock
from .._graph.classes import is_standard
from .._graph.contents import is_a_writable_map
from .._graph.forms import ARRAY, DATA_FRAME, TENSOR
from .unheld import trained_kind
from .watching import OF_A_PASS, IsHeld, Parts, changed_parts, comes_back, holders_of

UNKNOWN = "unknown"  # In place of a digest.
_MOST_NAMES = 6  # Of one variable's parts.
_MOST_JUDGED = 1000
_OF_NUMBERS = (TENSOR, ARRAY, DATA_FRAME)


class Holdings(NamedTuple):
    is_held: IsHeld
    plain_entries: PlainEntries


class Suspects:
    """At one save."""

    def __init__(self, frames: Sequence[FrameType], reading: Reading, holdings: Holdings, ignored: Ignored) -> None:
        self._frames, self._reading, self._entries, self._ignored = frames, reading, holdings.plain_entries, ignored
        self._renewed = set(map(id, reading.renewed))
        self._writers_of = functools.cache(functools.partial(Writers, codes=list(reading.code)))

    def among(self, root: str, now: Described, first: Parts, *, is_used: bool, is_assigned: bool) -> list[str]:
        """A module, optimizer or the like stands for its parts. Many parts go by their holder's name."""
        parts, wholes = now.found, dict[str, object]()
        for name, value in now.opened.items():
            if (trained_kind(value) or is_a_writable_map(value)) and wholes.keys().isdisjoint(holders_of(name)):
                wholes[name] = value
        moved = [*changed_parts(first, parts), *self._moved_before_the_first_step(parts, is_assigned=is_assigned)]
        is_a_log = not is_used and root in parts and (is_standard(parts[root].cls) or parts[root].form in _OF_NUMBERS)
        lost = (it for it in moved if (parts[it].is_array or not is_a_log) and self._is_lost(it, now, first))
        names = [next((it for it in holders_of(name) if it in wholes), name) for name in islice(lost, _MOST_JUDGED)]
        # The others are small, and a file may be written after the last save.
        names += (name for name, value in wholes.items() if not issubclass(type(value), Module))
        names = [
            it for it in dict.fromkeys(names) if not self._ignored(it) and id(wholes.get(it, self)) not in self._renewed
        ]
        tensors = {it for it in names if it in parts and parts[it].is_content}
        names = [it for it in names if tensors.isdisjoint(holders_of(it))]
        for depth in (2, 1):
            if len(names) > _MOST_NAMES:
                names = list(dict.fromkeys([*holders_of(name), name][:depth][-1] for name in names))
        return names

    def _moved_before_the_first_step(self, parts: Parts, *, is_assigned: bool) -> Iterator[str]:
        """What the loop assigns may have, as at the top of an epoch, and then has the first step's digest still."""
        for name, it in parts.items():
            is_a_number = it.value is not None and it.cls is not bool
            if (is_assigned and it.cls is not type(None)) or (is_a_number and _label(name) in self._assigned):
                yield name

    @functools.cached_property
    def _named(self) -> set[str]:
        return {name for code in self._reading.code for name in flow_of(code).mentions}

    @functools.cached_property
    def _assigned(self) -> set[str]:
        """The attributes that the loops assign, in their own lines or in a function that those name."""
        steps = [loop.flow.instructions[at] for loop in self._reading.loops for at in loop.body]
        called = {name for it in steps for name in it.mentions}.difference(BUILDING)
        own = {name for it in steps if it.role is Role.WRITE for name in it.mentions}
        return own.union(*(assigned_attributes(code) for code in self._reading.code if code.co_name in called))

    @functools.cached_property
    def _copies(self) -> set[object]:
        codes = [*(frame.f_code for frame in self._frames), *self._reading.code]
        return copies_of_entries(map(flow_of, codes), self._entries.values)

    def _is_lost(self, name: str, now: Described, first: Parts) -> bool:
        if self._ignored(name) or comes_back(name, now, first.get(name), self._writers_of):
            return False
        if not (holders := holders_of(name)) or now.found[name].value is None:
            return True
        is_told_its_epoch = hasattr(type(now.opened.get(holders[-1])), "set_epoch")
        # Accelerate's loader counts its passes only to tell them to its sampler, which is judged on its own.
        told = ("iteration", "end_of_dataloader", "remainder", *["epoch"] * ("set_epoch" in self._named))
        return not (is_told_its_epoch and _label(name) in told) and _label(name) not in self._copies


def digest_of(name: str, parts: Parts, ignored: Ignored, first: Parts | None = None) -> str:
    """Of a part and all inside it. A text may be a secret and does not count, so one that has changed is `UNKNOWN`."""
    inside = {part: it for part, it in parts.items() if f"{part}.".startswith((f"{name}.", f"{name}/"))}
    counted = {part: it for part, it in inside.items() if not (_is_idle(part, it) or ignored(part))}
    texts = {part: it for part, it in counted.items() if _may_hold_a_secret(it)}
    has_new_text = first is not None and bool(changed_parts(first, texts))
    if not inside or has_new_text or any(it.moves_unseen for it in counted.values()):
        return UNKNOWN
    return xxh3_64_hexdigest(" ".join(it.digest for part, it in counted.items() if part not in texts).encode())


def digest_of_data(parts: Parts, value: object) -> str:
    """Of the tensors, arrays, tables and long lists, and of a loader's short lists too. Empty if there are none."""
    is_a_loader = issubclass(type(value), (DataLoader, Dataset))
    counted = (it for name, it in parts.items() if not _is_idle(name, it))
    data = "".join(it.digest if it.is_array or it.is_whole else it.order * is_a_loader for it in counted)
    return data and xxh3_64_hexdigest(data.encode())


def _label(name: str) -> str:
    """The attribute or key that holds a part."""
    return name.partition("/")[2].rpartition(".")[2]


def _is_idle(name: str, part: Description) -> bool:
    return _label(name) in OF_A_PASS or is_clock(name, part.value)


def _may_hold_a_secret(part: Description) -> bool:
    return (part.may_be_text and part.value is None) or issubclass(part.cls, (set, frozenset))
