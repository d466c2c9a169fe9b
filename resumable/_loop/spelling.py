"""How a script takes items from a loop: through which wrappers, and whether a resume can put those in their place."""

from __future__ import annotations

import gc
import itertools
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from operator import is_
from types import CodeType, FrameType, GeneratorType
from typing import Any

from .._code.flow import ForLoop, flow_of, instruction_of, place_of
from .._code.interpreter import Role, caller, get_locals, is_generator, parts_of, replace_item, set_count, set_locals
from .._errors import UnsupportedError
from .._graph.classes import is_in, is_users

_PROGRESS_BARS = ("tqdm", "rich", "fastprogress", "alive_progress", "progressbar", "ignite")
_ITERTOOLS = {cls for cls in vars(itertools).values() if isinstance(cls, type) and hasattr(cls, "__next__")}
_WRAPPERS = {enumerate, zip, map, filter, *_ITERTOOLS}
_ONLY_COUNT = (itertools.count, itertools.repeat)


def for_loop_at(frame: FrameType) -> ForLoop | None:
    """The `for` loop that is asking for an item, if that is what the frame is doing."""
    flow, place = flow_of(frame.f_code), place_of(frame)
    return flow.loops.get(place + (flow.instructions[place].role is Role.START))


def where(frame: FrameType) -> str:
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"


@dataclass(frozen=True)
class Wrappers:
    """Nobody may keep these: they hold the iterator, which has to be dropped when its loop is left."""

    links: list[tuple[Any, Any]]  # From the loop outwards, each with the iterator inside it. A generator is its frame.

    @property
    def has_zip(self) -> bool:
        return any(type(wrapper) is zip for wrapper, _ in self.links)

    def call_when_bar_is_left(self, callback: weakref.WeakMethod[Callable[[], None]]) -> None:
        """In `bar = tqdm(enumerate(loop(...)))` the bar keeps the iterator, but it closes as its loop is left."""
        frames = (wrapper for wrapper, _ in self.links[1:] if isinstance(wrapper, FrameType))
        for frame in filter(_is_progress_bar, frames):
            if (bar := get_locals(frame).get("self")) is not None and hasattr(bar, "close"):
                bar.close = partial(_close_bar, weakref.ref(bar), frame.f_code, callback)

    def skip(self, count: int) -> bool:
        """Move them as if this many items had gone through. False if one of them has then ended."""
        for wrapper, inner in self.links if count else ():
            if type(wrapper) is enumerate:
                set_count(wrapper, parts_of(wrapper)[0][1] + count)
            elif type(wrapper) is zip and not _skip_rows(wrapper, inner, count):
                return False
            elif isinstance(wrapper, FrameType) and _is_progress_bar(wrapper):
                _skip_in_bar(wrapper, count)
        return True


@dataclass(frozen=True)
class Consumer:
    """The frames through which an item goes, innermost first. All but the last are generators that hand it on."""

    chain: tuple[FrameType, ...]

    @classmethod
    def of(cls, frame: FrameType, known: list[FrameType]) -> Consumer:
        """`known` are the frames of the loops that are running already."""
        chain = [frame]
        while frame.f_back is not None and frame not in known and _hands_on(frame):
            frame = frame.f_back
            chain.append(frame)
        return cls(tuple(chain))

    @property
    def frames(self) -> list[FrameType]:
        """Those that hold variables of the script, outermost first."""
        return [frame for frame in reversed(self.chain) if not _is_progress_bar(frame) or frame is self.chain[-1]]

    @property
    def takes_one(self) -> bool:
        """Whether it asks with `next`, so that its code stands nowhere in particular between two items."""
        last = self.chain[-1]
        flow = flow_of(last.f_code)
        named = () if for_loop_at(last) else flow.operands(place_of(last))
        return "next" in named or "__next__" in named or last.f_code.co_name == "__next__"

    @property
    def gathers(self) -> bool:
        """Whether it builds a result that no variable holds, as `sum` and a comprehension do."""
        last = self.chain[-1]
        loop = for_loop_at(last)
        if loop is None:
            return instruction_of(last).role is not Role.DELEGATE
        return flow_of(last.f_code).is_comprehension(loop)

    def wrappers(self, iterator: object, made_by: object, made_at: tuple[CodeType, int]) -> Wrappers:
        """Refuses those that a resume could not put in their place. `made_by` is what `loop` has returned."""
        last = self.chain[-1]
        flow, loop = flow_of(last.f_code), for_loop_at(last)
        is_call_after_in = loop is not None and made_at[0] is flow.code and flow.place(made_at[1]) + 2 == loop.head
        if is_call_after_in and len(self.chain) == 1:
            return Wrappers([])
        links = list(self._links(iterator, _wrappers_younger_than(made_by)))
        self._require_resumable(links)
        return Wrappers(links)

    def _require_resumable(self, wrappers: list[tuple[Any, Any]]) -> None:
        is_one_to_one = True
        for wrapper, inner in wrappers:
            if isinstance(wrapper, FrameType):
                name, is_bar = wrapper.f_code.co_name, _is_progress_bar(wrapper)
                is_fine = is_bar or is_users(wrapper.f_code)
                is_one_to_one &= is_bar
            elif type(wrapper) in (enumerate, zip):
                name = type(wrapper).__name__
                is_fine = is_one_to_one and all(map(_only_counts, _beside(wrapper, inner)))
            else:
                name = type(wrapper).__name__
                is_fine = type(wrapper) in (map, filter, itertools.chain) and not _beside(wrapper, inner)
                is_one_to_one &= type(wrapper) is map
            if not is_fine:
                raise UnsupportedError(
                    f"{where(self.chain[-1])}: {name}(...) around loop(...) keeps a position that a resume cannot "
                    f"restore. Put loop outside, and only once: loop({name}(...))."
                )

    def _links(self, iterator: object, candidates: list[Any]) -> Iterator[tuple[Any, Any]]:
        links = [(wrapper, inner) for wrapper in candidates for inner in _iterators_of(wrapper)]
        for frame in self.chain:
            while link := next((link for link in links if _is_link(link[1], iterator)), None):
                yield link
                iterator = link[0]
            if frame is not self.chain[-1]:
                yield frame, iterator
                iterator = frame


def _wrappers_younger_than(witness: object) -> list[Any]:
    """Only the garbage collector knows what holds an object. Its young objects are few, and usually enough."""
    objects = gc.get_objects(0) + gc.get_objects(1)
    if not any(map(is_, objects, itertools.repeat(witness))):
        objects = gc.get_objects()
    return list(itertools.compress(objects, map(_WRAPPERS.__contains__, map(type, objects))))


def _is_link(inner: object, wanted: object) -> bool:
    return inner is wanted or (type(inner) is GeneratorType and inner.gi_running and inner.gi_frame is wanted)


def _iterators_of(wrapper: object) -> list[Any]:
    held = gc.get_referents(wrapper)
    if type(wrapper) in (zip, map, itertools.zip_longest):
        return list(max((part for part in held if type(part) is tuple), key=_holds_only_iterators, default=()))
    return [part for part in held if hasattr(type(part), "__next__") and not isinstance(part, type)]


def _holds_only_iterators(row: tuple[Any, ...]) -> bool:
    return all(hasattr(type(item), "__next__") for item in row)


def _beside(wrapper: object, inner: object) -> list[Any]:
    return [other for other in _iterators_of(wrapper) if other is not inner] if type(wrapper) in (zip, map) else []


def _only_counts(iterator: Any) -> bool:
    """Whether running it forward is quick, and gives the same items in any process."""
    if type(iterator) in (enumerate, zip):
        return all(map(_only_counts, _iterators_of(iterator)))
    is_over_sequence = type(iterator).__module__ == "builtins" and hasattr(iterator, "__length_hint__")
    return type(iterator) in _ONLY_COUNT or (is_over_sequence and type(iterator).__name__ != "set_iterator")


def _skip_rows(zipped: object, inner: object, count: int) -> bool:
    """The iterators before ours have given their item for the first row already, so that item is replaced."""
    iterators = _iterators_of(zipped)
    ours = next(index for index, other in enumerate(iterators) if other is inner)
    row = next(part for part in gc.get_referents(zipped) if type(part) is tuple and part[ours] is not inner)
    for index, other in enumerate(iterators):
        if index != ours:
            last = list(itertools.islice(other, count - 1, count))
            if not last:
                return False
            if index < ours:
                replace_item(row, index, last[0])
    return True


def _skip_in_bar(frame: FrameType, count: int) -> None:
    """tqdm counts in variables of its generator."""
    found = get_locals(frame)
    if type(found.get("n")) is int and "last_print_n" in found:
        bar, count = found["self"], found["n"] + count
        bar.n = bar.last_print_n = bar.initial = count
        set_locals(frame, {"n": count, "last_print_n": count})


def _close_bar(bar: weakref.ref[Any], iterating: CodeType, callback: weakref.WeakMethod[Callable[[], None]]) -> None:
    if (alive := bar()) is not None:
        type(alive).close(alive)
    if caller().f_code is iterating and (method := callback()) is not None:
        method()


def _is_progress_bar(frame: FrameType) -> bool:
    return is_in(frame.f_globals.get("__name__"), _PROGRESS_BARS)


def _hands_on(frame: FrameType) -> bool:
    if not is_generator(frame.f_code):
        return False
    flow, loop = flow_of(frame.f_code), for_loop_at(frame)
    if loop is None:
        return instruction_of(frame).role in (Role.DELEGATE, Role.YIELD)
    return flow.has(Role.YIELD, loop) or flow.has(Role.DELEGATE, loop)
