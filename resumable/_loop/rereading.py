"""Iterables that keep no position for us, and so are put back to the start of their pass and run forward."""

from __future__ import annotations

import gc
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from types import GeneratorType
from typing import TYPE_CHECKING, Any

from torch.utils.data import DataLoader

from .._code.flow import flow_of
from .._code.interpreter import get_locals, set_locals
from .._generators import is_same_state
from .._graph import reach
from .._graph.forms import ITERATOR, form_of
from .._loader import ResumableLoader
from .entries import wrapped
from .marks import LONG, Mark, apply_edits, is_data, random_states, set_random_states
from .sources import Feed, Loaded, digest, is_unstarted, sample

if TYPE_CHECKING:
    from .script import Script

_LATEST_DRAWS = 16  # A prefetcher holds the last few items that it has made.
_MOST_ITERATORS = 32


class Passing(Loaded):
    """A `DataLoader` that the loop itself has built, or that another loop is reading. It is wrapped for one pass."""

    kind = "passing loader"

    def __init__(self, loader: ResumableLoader[Any]) -> None:
        super().__init__(loader, "")
        self._start_mark: Mark | None = None
        self._resume: Callable[[], None] | None = None
        self._dataloader = loader.dataloader

    def _start(self) -> Iterator[Any]:
        if self._resume is None:
            self._start_mark = Mark({"": self._dataloader}, LONG)
        else:
            self._resume()
        return iter(self.loader)

    def state(self, script: Script) -> dict[str, Any]:
        return super().state(script) | {"position": self.loader.state_dict()}

    def objects(self, script: Script) -> dict[str, Any]:
        return {"": self._dataloader}

    def adopt(self, objects: Mapping[str, Any]) -> None:
        self._dataloader = objects.get("", self._dataloader)

    def remnants(self, script: Script, *, is_open: bool) -> dict[str, Any]:
        start = self._start_mark.rewind(script.is_known, lambda name, value: True) if self._start_mark else None
        return super().remnants(script, is_open=is_open) | {"start": start}

    def seek(self, state: Mapping[str, Any], remnants: Mapping[str, Any], script: Script) -> str | None:
        def resume() -> None:
            """The wrapper notes what changes after it is made, so it is made with the sampler as that began."""
            roots = {"": self._dataloader}
            stop = Mark(roots, LONG)
            if remnants.get("start"):
                apply_edits(remnants["start"], roots)
            self._start_mark, anew = Mark(roots, LONG), wrapped(self._dataloader)
            self.loader = self.loader if anew is None else anew
            stop.put_back(script.is_known)
            set_random_states(stop.random)
            self.loader.load_state_dict(state["position"])

        self._resume = resume
        self.loader.load_state_dict(state["position"])  # For a save that comes before the next item.
        return super().seek(state, remnants, script)


class _Draws:
    """The global generators as they were before the items for which an iterable drew from them.

    The loop's body draws from them too, and is not run while the iterable is read again.
    """

    def __init__(self, periods: set[int]) -> None:
        self._periods = periods  # The lengths of the loaders that it may be cycling through.
        self._lasting: dict[object, tuple[int, list[Any]]] = {}
        self._latest: deque[tuple[int, list[Any]]] = deque(maxlen=_LATEST_DRAWS)

    def note(self, index: int, before: list[Any]) -> None:
        pairs = zip(before, random_states(), strict=False)
        drawn = [None if is_same_state(old, new) else old for old, new in pairs]
        if any(state is not None for state in drawn):
            self._latest.append((index, drawn))
            self._lasting.setdefault("first", (index, drawn))
            self._lasting |= {period: (index, drawn) for period in self._periods if index % period == 0}

    def kept(self) -> dict[int, list[Any]]:
        return dict([*self._lasting.values(), *self._latest])


class Reread(Feed):
    kind = "iterable"
    reads_again = True

    def __init__(self, iterable: Any, script: Script) -> None:
        super().__init__()
        self._iterable, self._script = iterable, script
        self._iterator: Iterator[Any] | None = None
        # One that an earlier pass has moved cannot be made again.
        self._inside = [it for it in _iterators_in(iterable) if not script.is_known(it)]
        self._arguments = {
            f"{number}.{name}": value
            for number, generator in enumerate(filter(is_unstarted, self._inside))
            for name, value in get_locals(generator.gi_frame).items()
            if name.isidentifier()
        }
        self._sample: list[Any] = []

    def __next__(self) -> Any:
        before = random_states()
        if self._iterator is None:
            self._begin()
            self._iterator = iter(self._iterable)
        self.item = None
        self.item = next(self._iterator)
        self._draws.note(self.served, before)
        self.served, self._sample = self.served + 1, sample(self.item)
        return self.item

    def _focus(self) -> dict[str, Any]:
        """A loader's entry knows whether its persistent workers had drawn their seed."""
        loaders = ((name, e) for name, e in self._script.entries.items() if isinstance(e, ResumableLoader))
        persistent = {
            f"entry {name}": loader for name, loader in loaders if getattr(loader, "persistent_workers", False)
        }
        return {"": self._iterable, **self._arguments, **persistent}

    def _begin(self) -> None:
        self._variables, self._start = self._script.mark(LONG), Mark(self._focus(), LONG)
        loaders = [value for value in self._focus().values() if isinstance(value, DataLoader)]
        self._draws = _Draws({len(loader) for loader in loaders if hasattr(loader.dataset, "__len__")} - {0})

    def iterators(self) -> list[Any]:
        """Those that reading again makes anew, so that nobody need store them."""
        return [*self._inside, *self.attached()]

    def attached(self) -> list[Any]:
        """The iterators that the iterable has put into its own attributes, during this pass or as the loop made it."""
        is_known = self._script.is_known
        made = () if is_known(self._iterable) else getattr(self._iterable, "__dict__", {}).values()
        put_there = () if self._iterator is None else self._start.changed_slots()
        held = (*put_there, *(value for value in made if not is_known(value)))
        return [value for value in held if form_of(value) is ITERATOR]

    def state(self, script: Script) -> dict[str, Any]:
        return super().state(script) | {"last": digest(self._sample)}

    def objects(self, script: Script) -> dict[str, Any]:
        found = {name: v for name, v in self._arguments.items() if type(v) is not str and is_data(v, script.is_known)}
        return found if form_of(self._iterable) is ITERATOR else {"": self._iterable, **found}

    def adopt(self, objects: Mapping[str, Any]) -> None:
        if self._iterator is not None:
            return
        self._iterable = objects.get("", self._iterable)
        self._arguments = {name: objects.get(name, value) for name, value in self._arguments.items()}
        for number, generator in enumerate(filter(is_unstarted, self._inside)):
            own = (pair for pair in self._arguments.items() if pair[0].startswith(f"{number}."))
            set_locals(generator.gi_frame, {name.partition(".")[2]: value for name, value in own})

    def remnants(self, script: Script, *, is_open: bool) -> dict[str, Any]:
        if self._iterator is None:
            return {}
        start = self._start.rewind(script.is_known, lambda name, value: True)
        return {
            "variables": script.rewind_to(self._variables, script.values(near=True)),
            "start": start,
            "draws": self._draws.kept(),
        }

    def seek(self, state: Mapping[str, Any], remnants: Mapping[str, Any], script: Script) -> str | None:
        if remnants:
            script.rewind(remnants["variables"])
            apply_edits(remnants["start"], self._focus())
        while self.served < state["served"]:
            set_random_states(remnants.get("draws", {}).get(self.served, []))
            if next(self, self) is self:
                return f"was read again, and ended after {self.served:,} of its {state['served']:,} items"
        if digest(self._sample) != state["last"]:
            return f"was read again up to the stop, and gave other items than before; {self._cure()}"
        return None

    def _cure(self) -> str:
        read = {name for it in self._inside if type(it) is GeneratorType for name in flow_of(it.gi_code).outer_reads}
        roots = self._focus() | {n: v.value for n, v in self._script.variables(near=True).items() if v.bare in read}
        reached = (value for _, value in reach(roots, closed_classes=(DataLoader,)))
        if any(issubclass(type(value), DataLoader) for value in reached):
            return "wrap the DataLoader inside it in ResumableLoader, or give it a seeded generator of its own"
        return "let it shuffle indices and not the data itself, and draw only from seeded generators"


def _iterators_in(iterable: object) -> list[Any]:
    """The iterable, if it is an iterator, and those that it reads from, as far as they have been made."""
    found: list[Any] = [iterable] if form_of(iterable) is ITERATOR else []
    for iterator in found:
        held = get_locals(iterator.gi_frame).values() if is_unstarted(iterator) else gc.get_referents(iterator)
        parts = (item for part in held for item in (part if type(part) is tuple else [part]))
        found += [p for p in parts if form_of(p) is ITERATOR and not any(p is known for known in found)]
        del found[_MOST_ITERATORS:]
    return found
