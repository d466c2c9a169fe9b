"""A position for the shuffle buffer of a `datasets` stream, whose own `state_dict` leaves the buffered rows out.

Where a row goes in the buffer depends only on the generator and on how many rows came before it. So the buffer can
start again at a *mark*, an earlier moment of which these are known, with blanks for the rows that it held then. If
all of those have been served since, no blank is ever served, and only the rows from the mark on are read again. A row
has an even chance to leave with each half buffer, so that is about log2(size) half buffers, wherever the stop is.

The library's own code does the shuffling. This wrapper only watches what goes in and what comes out.
"""

from __future__ import annotations

import copy
from collections import Counter
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from types import SimpleNamespace
from typing import Any

import numpy as np

from .._compat.loaders import INIT_POSITION
from .._format.tree import detached_copy
from .digest import digest

_TAG = "__resumable_mark__"  # The column that says after which mark a row was read.
_BLANK = -1

Item = tuple[Any, Any]  # A key, and a row or a table of rows.


class StaleMarkError(Exception):
    """The stream has not given the same rows again from the mark on."""


class MarkedBuffer:
    """Stands in the stream's chain of iterables where the buffer, its `ex_iterable`, stood."""

    def __init__(self, buffer: Any) -> None:
        self.ex_iterable = buffer
        self._state_dict: dict[str, Any] = {}

    def __getattr__(self, name: str) -> Any:
        # `shift_rngs` is called on each link of the chain that has it, and so reaches the buffer by itself.
        if name.startswith("__") or name in ("ex_iterable", "shift_rngs"):
            raise AttributeError(name)
        return getattr(self.ex_iterable, name)

    def shuffle_data_sources(self, *args: Any, **options: Any) -> MarkedBuffer:
        return MarkedBuffer(self.ex_iterable.shuffle_data_sources(*args, **options))

    def shard_data_sources(self, *args: Any, **options: Any) -> MarkedBuffer:
        return MarkedBuffer(self.ex_iterable.shard_data_sources(*args, **options))

    def reshard_data_sources(self) -> MarkedBuffer:
        return MarkedBuffer(self.ex_iterable.reshard_data_sources())

    def _init_state_dict(self) -> dict[str, Any]:
        self._state_dict = {"mark": None, "read": 0, "served": 0, "digest": 0}
        return self._state_dict

    def state_dict(self) -> dict[str, Any]:
        return dict(self._state_dict)

    def load_state_dict(self, state: dict[str, Any]) -> dict[str, Any]:
        self._state_dict = dict(state)
        return self._state_dict

    def __iter__(self) -> Iterator[Item]:
        yield from _RowShuffle(self.ex_iterable, self._state_dict or self._init_state_dict()).run()

    @property
    def iter_arrow(self) -> Callable[[], Iterator[Item]] | None:
        return self._iter_arrow if self.ex_iterable.iter_arrow else None

    def _iter_arrow(self) -> Iterator[Item]:
        yield from _TableShuffle(self.ex_iterable, self._state_dict or self._init_state_dict()).run()


class _RowShuffle:
    """One pass of the buffer over single rows. It starts from `state`, and keeps that up to date."""

    def __init__(self, buffer: Any, state: dict[str, Any]) -> None:
        self._state, self._source, self._rng = state, buffer.ex_iterable, copy.deepcopy(buffer.generator)
        self._stride = max(1, buffer.buffer_size // 2)  # Rows between two marks.
        self._marks: dict[int, dict[str, Any]] = {}  # By tag, oldest first.
        self._buffered: Counter[int] = Counter()  # By tag, the rows that are in the buffer.
        self._read = self._served = self._digest = 0
        if (mark := state["mark"]) is None:
            INIT_POSITION(self._source)()
        else:
            self._source.load_state_dict(detached_copy(mark["source"]))
            self._rng.bit_generator.state = mark["rng"]
            self._read, self._served, self._digest = mark["read"], mark["served"], mark["digest"]
        self._buffer = copy.copy(buffer)
        self._buffer.generator = _Uncopied(self._rng)

    def run(self) -> Iterator[Item]:
        # The source joins its threads as it is closed, which can deadlock if that is left to the cycle collector.
        with closing(self._feed()) as feed:
            yield from self._serve(feed)

    def _serve(self, feed: Iterator[Item]) -> Iterator[Item]:
        state, saved = self._state, dict(self._state)
        for tagged in self._shuffled(feed):
            item, tags = self._untagged(tagged)
            self._buffered.subtract(tags)
            self._served += sum(tags.values())
            now = {"read": self._read, "served": self._served, "digest": self._digest}
            if self._served > saved["served"]:
                if _BLANK in tags:
                    raise StaleMarkError
                state.update(now, mark=self._oldest_mark())
                yield item
            elif self._served == saved["served"] and (self._buffered[_BLANK] or saved | now != saved):
                raise StaleMarkError
        if self._served < saved["served"]:
            raise StaleMarkError

    def _feed(self) -> Generator[Item, None, None]:
        """The source's items, each tagged with the last mark before it."""
        items, blanks, tag, next_mark = self._items(), self._read - self._served, _BLANK, self._read
        while True:
            mark = self._mark() if self._read >= next_mark else None
            if (item := next(items, None)) is None:
                return
            if blanks:
                self._buffered[_BLANK] = blanks
                yield from self._blanks(item, blanks)
            if mark is not None:
                tag, next_mark = tag + 1, self._read + self._stride
                self._marks[tag] = mark
            rows, evidence = self._measure(item)
            self._buffered[tag] += rows
            self._read, self._digest, blanks = self._read + rows, digest(evidence, self._digest), 0
            yield self._tagged(item, tag)

    def _mark(self) -> dict[str, Any]:
        counts = {"read": self._read, "served": self._served, "digest": self._digest}
        return {"source": self._source.state_dict(), "rng": self._rng.bit_generator.state, **counts}

    def _oldest_mark(self) -> dict[str, Any]:
        """The last one before every row that is still in the buffer."""
        while not self._buffered[tag := next(iter(self._marks))] and len(self._marks) > 1:
            del self._marks[tag], self._buffered[tag]
        return self._marks[tag]

    def _items(self) -> Iterator[Item]:
        return iter(self._source)

    def _shuffled(self, feed: Iterator[Item]) -> Iterator[Item]:
        self._buffer.ex_iterable = feed
        return iter(self._buffer)

    @staticmethod
    def _measure(item: Item) -> tuple[int, Any]:
        """Its number of rows, and enough of it to tell whether it is the same when it is read again."""
        return 1, item[1]

    @staticmethod
    def _tagged(item: Item, tag: int) -> Item:
        return tag, item

    @staticmethod
    def _untagged(tagged: Item) -> tuple[Item, dict[int, int]]:
        return tagged[1], {tagged[0]: 1}

    def _blanks(self, like: Item, count: int) -> list[Item]:
        return [(_BLANK, None)] * count


class _TableShuffle(_RowShuffle):
    """The same over Arrow tables."""

    def _items(self) -> Iterator[Item]:
        return iter(self._source.iter_arrow())

    def _shuffled(self, feed: Iterator[Item]) -> Iterator[Item]:
        self._buffer.ex_iterable = SimpleNamespace(iter_arrow=lambda: feed)
        return iter(self._buffer.iter_arrow())

    @staticmethod
    def _measure(item: Item) -> tuple[int, Any]:
        table = item[1]
        return len(table), [table.slice(row, 1).to_pylist() for row in (0, len(table) - 1) if len(table)]

    @staticmethod
    def _tagged(item: Item, tag: int) -> Item:
        key, table = item
        return key, table.append_column(_TAG, [np.full(len(table), tag)])

    @staticmethod
    def _untagged(tagged: Item) -> tuple[Item, dict[int, int]]:
        key, table = tagged
        return (key, table.drop_columns(_TAG)), Counter(table[_TAG].to_numpy().tolist())

    def _blanks(self, like: Item, count: int) -> list[Item]:
        import pyarrow as pa

        key, table = like
        return [self._tagged((key, table.take(pa.nulls(count, pa.int64()))), _BLANK)]


class _Uncopied:
    """The buffer draws from a deep copy of its generator. With this in its place, it draws from one that we can see."""

    def __init__(self, generator: np.random.Generator) -> None:
        self._generator = generator

    def __deepcopy__(self, memo: dict[int, Any]) -> np.random.Generator:
        return self._generator
