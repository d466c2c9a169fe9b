"""Where a loop's items come from, and how each kind of iterable gets back to the stop.

`enumerate`, `zip` and `tqdm` are taken apart, so that a loader or a sequence inside them keeps its own way.
"""

from __future__ import annotations

import inspect
import itertools
import re
import sys
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from types import GeneratorType
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch.utils._pytree import tree_leaves
from xxhash import xxh3_64

from .._code.interpreter import get_locals, parts_of
from .._graph.forms import is_leaf
from .._loader import ResumableLoader, cursor_of

if TYPE_CHECKING:
    from .script import Script

_SEQUENCES: list[Any] = [[], (), "a", "ü", range(1), np.zeros(1)]  # One for each of Python's iterators over them.
_SEQUENCE_ITERATORS = {type(iter(sequence)) for sequence in _SEQUENCES}
_SAMPLED = 64  # So many parts of an item are compared, and so many values of each.


class Source(Iterator[Any], ABC):
    """It makes no iterator before the first item is asked for, so that a load can come first."""

    served: int

    @property
    def feeds(self) -> list[Feed]:
        """The iterables inside it."""
        raise NotImplementedError

    @abstractmethod
    def current(self) -> Any:
        """The item that was served last."""

    def moved(self) -> None:
        """Called once the feeds are back at the stop."""

    def close(self, *, is_exhausted: bool) -> None:
        pass


class Feed(Source):
    """A source over one iterable."""

    kind: str
    entry: str = ""  # The entry that keeps its position, if one does.
    reads_again = False

    def __init__(self) -> None:
        self.served, self.item = 0, None

    @property
    def feeds(self) -> list[Feed]:
        return [self]

    def current(self) -> Any:
        return self.item

    def state(self, script: Script) -> dict[str, Any]:
        """Plain data."""
        return {"kind": self.kind, "served": self.served}

    def objects(self, script: Script) -> dict[str, Any]:
        """What it iterates over. That is state like a variable's, since no variable need hold it."""
        return {}

    def adopt(self, objects: Mapping[str, Any]) -> None:
        """Take these as a load has left them."""

    def remnants(self, script: Script, *, is_open: bool) -> dict[str, Any]:
        """What else it needs to get back here. `is_open`: the iteration is under way, and will be started again."""
        return {}

    def seek(self, state: Mapping[str, Any], remnants: Mapping[str, Any], script: Script) -> str | None:
        """Go to the saved position. Says what is not as it was."""
        self.served = state["served"]
        return None


class Indexed(Feed):
    kind = "sequence"

    def __init__(self, sequence: Any, *, is_the_codes: bool) -> None:
        """`is_the_codes`: it was made before the outermost loop began, so the next start makes it in the same way."""
        super().__init__()
        self._sequence, self._is_the_codes = sequence, is_the_codes

    def __next__(self) -> Any:
        if self.served >= len(self._sequence):
            raise StopIteration
        self.served += 1
        return self._sequence[self.served - 1]

    def current(self) -> Any:
        return self._sequence[self.served - 1]

    @property
    def length(self) -> int:
        return len(self._sequence)

    def state(self, script: Script) -> dict[str, Any]:
        sequence, state = self._sequence, super().state(script)
        if isinstance(sequence, range):
            state |= {"range": sequence, "is_setting": script.is_setting(sequence.stop)}
        elif self._is_the_codes and 0 < self.served <= len(sequence) and is_leaf(last := self.current()):
            state["last"] = digest(sample(last))
        return state | {"length": len(sequence)}

    def objects(self, script: Script) -> dict[str, Any]:
        return {} if isinstance(self._sequence, range) else {"": self._sequence}

    def adopt(self, objects: Mapping[str, Any]) -> None:
        self._sequence = objects.get("", self._sequence)

    def seek(self, state: Mapping[str, Any], remnants: Mapping[str, Any], script: Script) -> str | None:
        super().seek(state, remnants, script)
        sequence, saved = self._sequence, state.get("range")
        if isinstance(sequence, range) and isinstance(saved, range):
            # An inner range may have been computed from what training has changed since, such as a buffer's size.
            is_edited = state["is_setting"] and script.is_setting(sequence.stop) and not script.is_setting(saved.stop)
            if not self._is_the_codes and not is_edited:
                self._sequence = saved
            elif sequence.step == saved.step and self.served and saved[self.served - 1] in sequence:
                self.served = sequence.index(saved[self.served - 1]) + 1
            elif sequence.step == saved.step and sequence.start == saved.start + self.served * saved.step:
                self.served = 0  # The script has worked out where to start by itself.
            elif (sequence.start, sequence.step) != (saved.start, saved.step):
                return f"was over {saved} when saved, and is over {sequence} here; it goes on after {self.served} items"
        elif isinstance(sequence, range) != isinstance(saved, range):
            return f"is over another kind of sequence than when saved; it goes on after {self.served} items"
        elif "last" in state and self.served <= len(sequence) and state["last"] != digest(sample(self.current())):
            return f"has other items than when saved; it goes on after {self.served} of them"
        return None


class Loaded(Feed):
    """A loader that is an entry, and so keeps its own position."""

    kind = "loader"

    def __init__(self, loader: Any, entry: str, iterator: Iterator[Any] | None = None) -> None:
        super().__init__()
        self.loader, self.entry, self._iterator = loader, entry, iterator
        self._is_exhausted = False

    def __next__(self) -> Any:
        if self._is_exhausted:
            raise StopIteration
        if self._iterator is None:
            self._iterator = self._start()
        self.item, self._is_exhausted = None, True
        self.item = next(self._iterator)
        self.served, self._is_exhausted = self.served + 1, False
        return self.item

    def _start(self) -> Iterator[Any]:
        return iter(self.loader)

    def state(self, script: Script) -> dict[str, Any]:
        return super().state(script) | {"is_exhausted": self._is_exhausted}

    def remnants(self, script: Script, *, is_open: bool) -> dict[str, Any]:
        return {"item": self.item} if is_open else {}

    def seek(self, state: Mapping[str, Any], remnants: Mapping[str, Any], script: Script) -> str | None:
        self._is_exhausted, self.item = state["is_exhausted"], remnants.get("item")
        return super().seek(state, remnants, script)

    def close(self, *, is_exhausted: bool) -> None:
        if isinstance(self.loader, ResumableLoader) and self._iterator is not None:
            cursor_of(self.loader).end_epoch()  # After a `break`, the next pass starts an epoch.
        self._iterator = self.item = None


class Endless(Loaded):
    """`ResumableLoader.forever()`, which the next pass takes up where this one has left it."""

    def __init__(self, iterator: Iterator[Any], entry: str) -> None:
        super().__init__(iterator, entry, iterator)


class Enumerated(Source):
    def __init__(self, inner: Source, start: int) -> None:
        self._inner, self._start = inner, start

    def __next__(self) -> Any:
        item = next(self._inner)
        return self._start + self._inner.served - 1, item

    @property
    def served(self) -> int:  # type: ignore[override]
        return self._inner.served

    @property
    def feeds(self) -> list[Feed]:
        return self._inner.feeds

    def current(self) -> Any:
        return self._start + self._inner.served - 1, self._inner.current()

    def moved(self) -> None:
        self._inner.moved()

    def close(self, *, is_exhausted: bool) -> None:
        self._inner.close(is_exhausted=is_exhausted)


class Shown(Enumerated):
    """Under a tqdm bar."""

    def __init__(self, inner: Source, bar: Any) -> None:
        self._inner, self._bar = inner, bar
        self._is_behind = False  # As in tqdm, an item counts once the next is asked for.

    def __next__(self) -> Any:
        if self._is_behind:
            self._bar.update()
        self._is_behind = True
        return next(self._inner)

    def current(self) -> Any:
        return self._inner.current()

    def moved(self) -> None:
        super().moved()
        bar, self._is_behind = self._bar, self.served > 0
        if not bar.disable:
            bar.n = bar.last_print_n = bar.initial = bar.n + self.served - self._is_behind

    def close(self, *, is_exhausted: bool) -> None:
        super().close(is_exhausted=is_exhausted)
        self._bar.close()


class Zipped(Source):
    def __init__(self, parts: list[Source], *, strict: bool) -> None:
        self._parts, self._rows = parts, zip(*parts, strict=strict)

    def __next__(self) -> Any:
        return next(self._rows)

    @property
    def served(self) -> int:  # type: ignore[override]
        return self._parts[-1].served

    @property
    def feeds(self) -> list[Feed]:
        return [feed for part in self._parts for feed in part.feeds]

    def current(self) -> Any:
        return tuple(part.current() for part in self._parts)

    def moved(self) -> None:
        for part in self._parts:
            part.moved()

    def close(self, *, is_exhausted: bool) -> None:
        for part in self._parts:
            part.close(is_exhausted=is_exhausted)


def is_bar(value: object) -> bool:
    tqdm = sys.modules.get("tqdm.std")
    return tqdm is not None and issubclass(type(value), tqdm.tqdm)


def is_unstarted(generator: object) -> bool:
    return type(generator) is GeneratorType and inspect.getgeneratorstate(generator) == inspect.GEN_CREATED


def iterable_behind(iterator: Any) -> Any:
    """What an iterator that has served nothing yet was made from. The iterator itself where that cannot be told."""
    if type(iterator) in _SEQUENCE_ITERATORS:
        (sequence,), *served = parts_of(iterator)
        return iterator if any(served) or not is_sequence(sequence) else sequence
    if type(iterator) is itertools.count and (
        found := re.fullmatch(r"count\((\d+)(?:, ([1-9]\d*))?\)", repr(iterator))
    ):
        return range(int(found[1]), sys.maxsize, int(found[2] or 1))
    if is_unstarted(iterator) and iterator.gi_code is getattr(_owners_iter(iterator), "__code__", None):
        return get_locals(iterator.gi_frame)["self"]
    return iterator


def _owners_iter(generator: Any) -> object:
    return getattr(type(get_locals(generator.gi_frame).get("self")), "__iter__", None)


def is_sequence(value: object) -> bool:
    if isinstance(value, (torch.Tensor, np.ndarray)):
        return value.ndim > 0
    iterates = getattr(type(value), "__iter__", None)
    return isinstance(value, Sequence) and (iterates is Sequence.__iter__ or not inspect.isfunction(iterates))


def sample(item: object) -> list[Any]:
    """Enough of an item to tell it from another. The loop's body may change the item itself."""
    taken: list[Any] = []
    for part in tree_leaves(dict(item) if isinstance(item, Mapping) else item)[:_SAMPLED]:
        if type(part) is torch.Tensor and part.layout == torch.strided and not part.is_nested:
            taken.append(part.detach().reshape(-1)[:: part.numel() // _SAMPLED + 1].clone())
        elif isinstance(part, np.ndarray) and not part.dtype.hasobject:
            taken.append(part.flat[:: part.size // _SAMPLED + 1])
        else:
            taken.append(part if is_leaf(part) else type(part).__name__)
    return taken


def digest(taken: list[Any]) -> str:
    whole = xxh3_64()
    for part in taken:
        whole.update(ascii(part.tolist() if hasattr(part, "tolist") else part).encode())
    return whole.hexdigest()
