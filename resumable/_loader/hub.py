"""Streams of the `datasets` library. Each is a chain of iterables, which the walk does not look into."""

from __future__ import annotations

import copy
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import islice
from typing import Any

from .._compat.loaders import HUB_CHAIN, HUB_MODULE, SHUFFLE_BUFFER, is_hub_stream
from .._format.tree import leaves, map_children
from .._generators import get_state
from .digest import digest
from .scope import DataScope, held
from .shuffle_buffer import MarkedBuffer

POSITION = "examples_iterable"


def streams_in(value: object, scope: DataScope | None = None) -> dict[str, Any]:
    """By name, those that this is or holds."""
    return held({"dataset": value}, is_hub_stream, scope) if HUB_MODULE in sys.modules else {}


def _links(stream: Any) -> list[Any]:
    """Outermost first."""
    links = [HUB_CHAIN(stream)]
    for link in links:
        links += [vars(link)["ex_iterable"]] if "ex_iterable" in vars(link) else vars(link).get("ex_iterables", ())
    return links


def _is_buffer(link: object) -> bool:
    return isinstance(link, SHUFFLE_BUFFER(sys.modules[HUB_MODULE]))


def has_shuffle_buffer(value: object) -> bool:
    """Whether this is such a stream, or holds one, on which `shuffle` has been called."""
    return any(_is_buffer(link) for stream in streams_in(value).values() for link in _links(stream))


def functions_of(streams: Iterable[Any]) -> list[Any]:
    """What the user has given to `map` and `filter`, which may have a state."""
    links = (vars(link) for stream in streams for link in _links(stream))
    return [link[name] for link in links for name in ("function", "fn_kwargs") if link.get(name)]


def shuffle_seeds(streams: Iterable[Any]) -> int:
    """A hash of each one's seed. They have shuffled their files with it before we could see them."""
    seeded = ((link.generator for link in _links(stream) if "generator" in vars(link)) for stream in streams)
    return digest([list(map(get_state, islice(generators, 1))) for generators in seeded])


def marked_chain(link: Any) -> Any:
    """A copy of a chain, in which each shuffle buffer keeps a position."""
    link = copy.copy(link)
    if "ex_iterable" in vars(link):
        link.ex_iterable = marked_chain(link.ex_iterable)
    elif "ex_iterables" in vars(link):
        link.ex_iterables = list(map(marked_chain, link.ex_iterables))
    return MarkedBuffer(link) if _is_buffer(link) else link


@contextmanager
def reading_from(chains: Iterable[tuple[Any, Any]]) -> Iterator[None]:
    """Each stream has another chain for the length of the block. An iterator keeps the one that it began with."""
    originals = [(stream, HUB_CHAIN(stream), chain) for stream, chain in chains]
    for stream, _, chain in originals:
        HUB_CHAIN.set(stream, chain)
    try:
        yield
    finally:
        for stream, original, chain in originals:
            if HUB_CHAIN(stream) is chain:
                HUB_CHAIN.set(stream, original)


def is_position(state: Mapping[str, Any]) -> bool:
    return state.keys() >= {"epoch", POSITION}


def has_begun(position: Mapping[str, Any]) -> bool:
    return any(isinstance(count, int) and count for _, count in leaves(position[POSITION]))


def with_unread_positions(state: Any, loaded: Any) -> Any:
    """A resumed loader's state, put right: until a stream is read, it gives its start and not the loaded position."""
    if not (isinstance(state, dict) and isinstance(loaded, dict)):
        return state
    if is_position(state):
        return state if has_begun(state) else loaded
    return map_children(state, lambda key, part: with_unread_positions(part, loaded.get(key)))


def epochs_in(state: Any) -> list[int]:
    """The epoch of each `datasets` stream whose position is in a loader's state."""
    if not isinstance(state, dict):
        return []
    return [state["epoch"]] if is_position(state) else [epoch for part in state.values() for epoch in epochs_in(part)]


def for_one_pass(state: Any, *, ended: bool) -> Any:
    """A loader's state, in which the position of each `datasets` stream can be read only once."""
    if not isinstance(state, dict):
        return state
    if is_position(state):
        return ReadOnce(state, taken=ended)  # A stream that has ended is not asked again in this pass.
    return map_children(state, lambda _, part: for_one_pass(part, ended=ended))


class ReadOnce(dict[str, Any]):
    """A position that is gone once it has been read. The stream would start from it in every later pass too."""

    def __init__(self, position: Mapping[str, Any], *, taken: bool) -> None:
        super().__init__(position)
        self.taken = taken

    def __bool__(self) -> bool:
        return not self.taken

    def __getitem__(self, key: str) -> Any:
        self.taken |= key == POSITION
        return super().__getitem__(key)
