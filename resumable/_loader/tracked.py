"""What training changes in a loader's dataset, samplers and collator: the walk's rule, applied along an epoch.

A loader differs from other owners in two ways. A running iterator cannot be stored, so a resumed epoch is run again
from the state at its start (see `replay.py`). And what a pass makes for itself need not be stored, since the next pass
makes it again.
"""

from __future__ import annotations

import copy
import re
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from itertools import accumulate, chain, islice
from typing import Any, NamedTuple

import torch

from .._compat.sets import make_set
from .._format.damage import parsing
from .._format.lazy import as_lazy
from .._format.tree import detached_copy
from .._generators import get_state, get_whole_state, is_generator, set_whole_state
from .._graph import Baseline, Changes, Ignored, Note, Restoration, Terms, contents, is_handle
from .._graph.forms import CONTENTS, GENERATOR, ITERATOR, form_of, progress_of
from .._graph.undo import refill
from . import released
from .digest import digest
from .randomness import origin_of
from .scope import DataScope, accessors_for, digests, is_plain, is_shared
from .source import Owner

_COPIED_UP_TO = 64 << 20  # Bytes of arrays of which copies are kept, so that a load can take their changes back.
_SOURCE = "the loader's state"
_IGNORE = "leave it out with ignore= if the run does not depend on it"
_COMBINATORS = (map, zip, filter, enumerate, chain, islice)  # Iterators that do not tell whether they have ended.

State = Mapping[str, Any]


class StateFit(NamedTuple):
    """Which parts of a state hold here. Another rank, or other data, may have no use for some."""

    generators: bool = True
    tables: bool = True  # Containers and arrays, as opposed to numbers, flags and strings.
    is_same: bool = True  # Whether it was saved with this very layout, so that what had not changed must be equal.


class Tracked:
    """The objects that some roots reach, with their baseline.

    Args:
        roots: Gives them by name, as they are now.
        replays: Whether their state is ever taken back to an epoch's start, which needs copies of their contents.
        released_roots: Gives the objects at which the paths of release 0.2 start.
    """

    def __init__(
        self,
        roots: Callable[[], Mapping[str, Any]],
        scope: DataScope,
        owner: Owner,
        *,
        replays: bool = True,
        released_roots: Callable[[], Mapping[str, Any]] = dict,
    ) -> None:
        self.roots, self.scope, self._owner, self.released_roots = roots, scope, owner, released_roots
        scope.close_registered()
        self._baseline = baseline = Baseline(roots(), scope)
        self.objects = {node.name: node.value for node in baseline.nodes}  # As built.
        owner.tracked.append(self.objects)
        self.plain = {node.name: node.value for node in baseline.nodes if node.long}  # Long, and only data.
        generators = [node.value for node in baseline.nodes if node.form is GENERATOR]
        self._seeds = {id(one): get_state(one) for one in generators if not hasattr(one, "entropy")}
        self._initial_seed = torch.initial_seed()
        self.origin = origin_of(self._initial_seed, self._seeds.values())  # Equal on ranks that were seeded alike.
        self._stateful = {name: found for name, value in self.objects.items() if (found := accessors_for(value))}
        self._as_built: dict[str, Any] = {}
        self._is_as_built, self._replays = True, replays
        if replays:
            self._copy_contents([*self.plain, *self._smallest_contents()])
        self.unrestored: list[Note] = []  # What the last restore found amiss.
        self._by_code: set[str] | None = None  # What cannot be stored, and was made before the first pass.
        self._before_pass: Changes | None = None
        self._remade: set[str] = set()  # What a pass has made for itself, and the flags that say it has.
        self._first_iterators: set[str] = set()  # Made by one pass. Only the next shows whether each pass makes one.

    def knows(self, value: object) -> bool:
        return self._baseline.knows(value)

    def begin_pass(self, *, with_state: bool = True) -> dict[str, Any]:
        """Call it before anything is told of a new epoch. Returns the state to replay that epoch from."""
        self._before_pass = changes = self._changes()
        if self._by_code is None:
            self._by_code = _made_by_code(changes)
        self._is_as_built = False
        changes.constants = {}  # The load compares those.
        return self._state(changes) if with_state else {}

    def note_first_batch(self) -> None:
        """Learn what the pass has made for itself."""
        before, self._before_pass = self._before_pass, None
        if before is None:
            return
        after = self._changes()
        new = {name for name, value in after.unstored.items() if before.unstored.get(name) is not value}
        new = {name for name in new if not self.knows(after.unstored[name])}
        self._first_iterators = {name for name in new - before.unstored.keys() if _is_iterator(after.unstored[name])}
        self._remade |= new - self._first_iterators
        holders = {holder_name(name) for name in new if not _is_iterator(after.unstored[name])}
        flags = (name for name in set(after.names).difference(before.names) if holder_name(name) in holders)
        self._remade.update(name for name in flags if type(self.attribute(name)) is bool)

    def capture(self) -> dict[str, Any]:
        return self._state(self._changes())

    def attributes_now(self) -> dict[str, Any]:
        """What `restore` takes, without whatever a subclass adds to the state."""
        return Tracked._state(self, self._changes())

    def worker_digests(self, changed: Collection[str] | None = None) -> dict[str, str]:
        """By name, of what a worker has its own copy of. `changed` are the `names` of a state that was just captured.

        Contents that are as they were built are left out, so that large data is not read a second time.
        """
        changed = set(self._changes().names if changed is None else changed)
        is_large = (name for name, value in self.objects.items() if name in self.plain or form_of(value) in CONTENTS)
        scope = DataScope((self.objects[name] for name in is_large if name not in changed), is_shared)
        held = {name: self.attribute(name) for name in changed}
        swapped = {name: str(id(value)) for name, value in held.items() if self.knows(value) and not is_shared(value)}
        return swapped | digests(self.roots(), scope)

    def start_to_store(self, start: State, now: State) -> dict[str, Any]:
        """What `begin_pass` gave, with what has been learned since, and without what `now` has too."""
        if released.is_released(start):
            return dict(start)
        changes, unchanged = dict(start["changes"]), now["changes"].get("digests", ())
        for part in {"kept", "digests"} & changes.keys():
            changes[part] = {name: value for name, value in changes[part].items() if name not in unchanged}
        lost = {name: why for name, why in start["lost"].items() if name not in self._remade}
        return self.without_ignored({**start, "changes": changes, "lost": lost, "remade": sorted(self._remade)})

    def without_ignored(self, state: Any) -> Any:
        """Of a state, or None, that was captured before the save could say what to ignore."""
        ignored = Ignored(self._owner.ignore)
        if not ignored or state is None or released.is_released(state):
            return state

        def trimmed(table: Mapping[str, Any]) -> dict[str, Any]:
            return {name: value for name, value in table.items() if not ignored(name)}

        tables = {part: trimmed(state["changes"].get(part, {})) for part in ("kept", "digests", "contents")}
        changes = {**state["changes"], **tables, "ignore": list(ignored.globs)}
        return {**state, "changes": changes, "lost": trimmed(state["lost"])}

    def _changes(self) -> Changes:
        return self._baseline.changes(self.roots(), self._owner.ignore)

    def _state(self, changes: Changes) -> dict[str, Any]:
        ignored = Ignored(self._owner.ignore)
        given = {name: self._own_state(name) for name in self._stateful if not ignored(name)}
        own = {name: detached_copy(state) for name, state in given.items() if is_plain(state)}
        finished = {name for name in self._first_iterators if _may_have_ended(changes.unstored.get(name))}
        by_code = _made_by_code(changes) if self._by_code is None else self._by_code
        harmless, is_own = self._remade | finished | by_code, is_within_any(own)
        lost = {name: why for name, why in changes.lost.items() if name not in harmless and not is_own(name)}
        closed = (name for name in given.keys() - own.keys() if self.scope.is_closed(self.objects[name]))
        lost |= dict.fromkeys(closed, "an object whose get_state gives more than plain data")
        holders = (self.objects.get(name) for name in changes.edits)
        attributes = (value for holder in holders for value in getattr(holder, "__dict__", {}).values())
        return {
            "changes": detached_copy(changes.stored()),
            "names": list(changes.names),
            "own": own,
            "lost": lost,
            "unstored": sorted({*changes.unstored, *changes.opaque} - by_code),
            "remade": sorted(self._remade),
            "has_opened": bool(self._remade) or any(is_handle(item) and not self.knows(item) for item in attributes),
        }

    def own_digests(self) -> dict[str, str]:
        """By name, of the state of each object that saves itself."""
        return {name: str(digest(self._own_state(name))) for name in self._stateful}

    def _own_state(self, name: str) -> Any:
        state = self._stateful[name].get_state(self.objects[name])
        if type(state) is not dict:
            return state
        return {key: get_whole_state(value) if is_generator(value) else value for key, value in state.items()}

    def _set_own_state(self, name: str, saved: Any) -> None:
        """A generator in an object's state is set in place, and handed back to it."""
        accessors, value, state = self._stateful[name], self.objects[name], detached_copy(saved)
        live = accessors.get_state(value) if type(state) is dict else None
        for key, generator in live.items() if type(live) is dict else ():
            if is_generator(generator) and key in state:
                set_whole_state(generator, state[key])
                state[key] = generator
        accessors.set_state(value, state)

    def holder_of(self, name: str) -> Any:
        """The object of the baseline that has this attribute, or None."""
        return self.objects.get(holder_name(name))

    def attribute(self, name: str) -> Any:
        return getattr(self.holder_of(name), "__dict__", {}).get(_label(name))

    def notes(self, state: State, fit: StateFit, terms: Terms) -> list[Note]:
        """What `restore` would find to differ, apart from what was known to be lost when the state was saved."""
        if released.is_released(state):
            return []
        restoration = self._restoration(state, fit, terms)
        restoration.undo()
        # A load into a running loader takes back what has changed since. That is no difference.
        changed = () if self._is_as_built else set(self._changes().names) & self._as_built.keys()
        is_unfit = self._unfit(state, fit)
        dropped = [] if fit.tables else [name for name in state["names"] if is_unfit(name)]
        return [
            *(note for note in _notes_of(restoration, state) if note.name not in changed),
            *(Note("loader", name, "was changed by another rank or for other data; dropped") for name in dropped),
        ]

    def start_over(self, start: State) -> None:
        """Take back a pass that was only tried."""
        self.note_first_batch()
        self.restore_whole({**start, "remade": self._remade}, StateFit(), Terms())

    def restore_whole(self, state: State, fit: StateFit, terms: Terms) -> None:
        """With whatever a subclass has added to the state."""
        self.restore(state, fit, terms)

    def restore(self, state: State, fit: StateFit, terms: Terms) -> Mapping[str, Any]:
        """Returns the roots as they are to be."""
        is_released = released.is_released(state)
        if self._is_as_built and self._replays:
            self._copy_contents(self._released_names(state) if is_released else state["names"])
        self._is_as_built = False
        if is_released:
            self._take_back(self._as_built)
            self._baseline.restore(
                Changes(roots=list(self.roots())), self.roots(), terms=Terms(compares=False)
            ).finish()
            released.restore(self.released_roots(), state, generators=fit.generators, tables=fit.tables)
            return self.roots()
        self._remade.update(state["remade"])
        is_left = Ignored(state["changes"].get("ignore", ()))
        unchanged = self._as_built.keys() - set(state["names"])
        self._take_back(name for name in unchanged if not terms.skips(name) and not is_left(name))
        restoration = self._restoration(state, fit, terms)
        restoration.finish()
        for note in restoration.notes:
            if note.kind == "restored":  # It now counts as built that way.
                self._as_built.pop(note.name, None)
        for name, own in state["own"].items() if fit.tables else ():
            if name in self._stateful and not terms.skips(name):
                self._set_own_state(name, own)
        self.unrestored = _notes_of(restoration, state)
        return restoration.roots

    def _restoration(self, state: State, fit: StateFit, terms: Terms) -> Restoration:
        with parsing(_SOURCE):
            changes, remade = Changes.parse(as_lazy(state["changes"])), set(state["remade"])
        is_unfit = self._unfit(state, fit)
        self._baseline.settle(self.roots())

        def skips(name: str) -> bool:
            return name in remade or is_unfit(name) or terms.skips(name)

        own_terms = Terms(terms.prefer, compares=fit.is_same, skips=skips, source=_SOURCE)
        return self._baseline.restore(changes, self.roots(), terms=own_terms)

    def _unfit(self, state: State, fit: StateFit) -> Callable[[str], bool]:
        edits = state["changes"].get("edits", {}).items()
        filled = {(name, label) for name, edit in edits for label, was in edit.get("was", {}).items() if was is None}

        def is_unfit(name: str) -> bool:
            if name not in self.objects:
                return not fit.tables and (holder_name(name), _label(name)) in filled
            form = form_of(value := self.objects[name])
            is_table = form in CONTENTS or isinstance(value, (list, tuple, dict, set, deque))
            return not fit.generators if form is GENERATOR else is_table and not fit.tables

        return is_unfit

    def _released_names(self, state: State) -> list[str]:
        changed = {id(released.find(self.released_roots(), path)) for path in state["values"]}
        return [name for name, value in self.objects.items() if id(value) in changed]

    def _smallest_contents(self) -> list[str]:
        objects = ((name, self.objects[name]) for name in filter(self._has_content, self.objects))
        by_size = sorted((contents.size_of(value, form_of(value)), name) for name, value in objects)
        totals = accumulate(size for size, _ in by_size)
        return [name for total, (_, name) in zip(totals, by_size, strict=True) if total <= _COPIED_UP_TO]

    def _has_content(self, name: str) -> bool:
        form = form_of(value := self.objects[name])
        return form in CONTENTS and not self.scope.is_closed(value) and contents.is_storable(value, form)

    def _copy_contents(self, names: Iterable[str]) -> None:
        """Of what the baseline knows only by its digest."""
        for name in (self.objects.keys() & names) - self._as_built.keys():
            value = self.objects[name]
            if name in self.plain and not isinstance(value, (tuple, frozenset)):
                self._as_built[name] = make_set(set, value) if isinstance(value, set) else copy.copy(value)
            elif self._has_content(name):
                self._as_built[name] = detached_copy(contents.content(value, form_of(value)))

    def _take_back(self, names: Iterable[str]) -> None:
        for name in list(names):
            value, built = self.objects[name], self._as_built[name]
            if name in self.plain:
                refill(value, built)
            elif contents.shape_of(value) == contents.shape_of(built):
                contents.overwrite(value, form_of(value), built)

    def is_seeded_like(self, origin: int, state: State) -> bool:
        """Whether the loader that saved this state, with that origin, was built under the same seeds."""
        if not released.is_released(state):
            return origin == self.origin
        generators = (released.find(self.released_roots(), path) for path in state["generators"])
        seeds = (self._seeds[id(generator)] for generator in generators if id(generator) in self._seeds)
        return origin == origin_of(self._initial_seed, seeds)


def lost_in(states: Iterable[State | None]) -> list[Note]:
    """What these states were known to lack when they were saved."""
    lost: dict[str, str] = {}
    for state in filter(None, states):
        lost |= released.lost(state) if released.is_released(state) else state["lost"]
    return [
        Note("unsaved", name, f"{why}, which cannot be stored; make it anew for each epoch, or {_IGNORE}")
        for name, why in lost.items()
    ]


def _notes_of(restoration: Restoration, state: State) -> list[Note]:
    misfits = (Note("loader", name, f"{why}; dropped") for name, why in restoration.misfits.items())
    return [note for note in (*restoration.notes, *misfits) if note.name not in state["unstored"]]


def _made_by_code(before_first_pass: Changes) -> set[str]:
    return before_first_pass.unstored.keys() - before_first_pass.opaque.keys()


def _is_iterator(value: object) -> bool:
    return form_of(value) is ITERATOR


def _may_have_ended(iterator: object) -> bool:
    return isinstance(iterator, _COMBINATORS) or progress_of(iterator) in ("GEN_CLOSED", "0 items left")


def holder_name(name: str) -> str:
    return name[: max(name.rfind("."), name.rfind("/"), 0)]


def _label(name: str) -> str:
    return name[len(holder_name(name)) + 1 :]


def with_holders(name: str) -> Iterator[str]:
    yield from (name[: separator.start()] for separator in re.finditer("[./]", name))
    yield name


def is_within_any(names: Collection[str]) -> Callable[[str], bool]:
    return lambda name: any(part in names for part in with_holders(name))
