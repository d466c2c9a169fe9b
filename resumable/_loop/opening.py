"""Choosing the source for an iterable."""

from __future__ import annotations

from collections.abc import Collection
from functools import partial
from typing import Any

from torch.utils.data import DataLoader

from .._code.interpreter import parts_of
from .._compat.loaders import is_unstarted_iterator_of, stop_workers
from .._loader import ResumableLoader, cursor_of
from .entries import loader_of, wrapped
from .rereading import Passing, Reread
from .script import Script, Wrapper
from .sources import Endless, Enumerated, Indexed, Loaded, Shown, Source, Zipped, is_bar, is_sequence, iterable_behind


def open_source(iterable: Any, script: Script, busy: Collection[str], *, is_outermost: bool) -> Source:
    """`busy` are the entries whose position belongs to a loop further out."""
    return _open(iterable, script, set(busy), is_outermost)


def _open(part: Any, script: Script, busy: set[str], is_outermost: bool) -> Source:
    open_inner = partial(_open, script=script, busy=busy, is_outermost=is_outermost)
    part = iterable_behind(part)
    if isinstance(part, Wrapper):
        return open_inner(part.iterable)
    if is_bar(part) and part.iterable is not None:
        return Shown(open_inner(part.iterable), part)
    if type(part) is enumerate:
        iterator, start = parts_of(part)[0]
        return Enumerated(open_inner(iterator), start)
    if type(part) is zip:
        iterators, *strict = parts_of(part)
        is_each_its_own = len(set(map(id, iterators))) == len(iterators) > 0
        if is_each_its_own:
            return Zipped(list(map(open_inner, iterators)), strict=any(strict))
    if is_sequence(part):
        return Indexed(part, is_the_codes=is_outermost)
    return _open_loader(part, script, busy) or Reread(part, script)


def _open_loader(part: Any, script: Script, busy: set[str]) -> Source | None:
    loader, iterator = _loader_behind(part, script)
    name, entry = script.loader_for(loader) or ("", None)
    if loader_of(part) is not part:
        return None if entry is None else Endless(part, name)
    if entry is not None and name not in busy:
        busy.add(name)
        return Loaded(entry, name, iterator)
    wrapper = wrapped(loader.dataloader if isinstance(loader, ResumableLoader) else loader)
    if wrapper is not None and isinstance(loader, ResumableLoader):
        cursor_of(wrapper).owner.sets_epoch = cursor_of(loader).owner.sets_epoch
    return None if wrapper is None else Passing(wrapper)


def _loader_behind(part: Any, script: Script) -> tuple[Any, Any]:
    """`enumerate` and `zip` ask for an iterator at once. Gives its loader, and the iterator if that is to be used."""
    for value in script.nearby() if hasattr(type(part), "__next__") else ():
        if issubclass(type(value), ResumableLoader) and cursor_of(value).last_used is part:
            return value, part
        stock = value.dataloader if issubclass(type(value), ResumableLoader) else value
        if issubclass(type(stock), DataLoader) and is_unstarted_iterator_of(part, stock):
            if isinstance(value, ResumableLoader) or wrapped(stock) is not None:
                stop_workers(part, stock)
                return value, None
            return (value, part) if script.loader_for(value) else (part, None)
    return loader_of(part), None
