"""The walk over a state: one baseline of all that its entries reach, less what their kinds store themselves."""

from __future__ import annotations

import functools
import re
import weakref
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from itertools import chain
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from .._format.snapshot import Saved, SavedValue
from .._frames.origins import PlainEntries
from .._graph import Baseline, Changes, Claims, Ignored, is_leaf, reach
from .._graph.contents import storage_key
from .._graph.forms import CREDENTIAL
from .._plan.plan import Plan
from .base import Entry, Live
from .globals import Changed, Globals
from .gradients import grad_of, note_read
from .optimizer.entry import OptimizerEntry
from .script import Script, Traces
from .suspects import Holdings
from .values.entry import ValueEntry
from .values.objects import registered_classes
from .watching import IsHeld

# Of all states, since a script may spread its objects over some.
_trackers: weakref.WeakSet[Tracker] = weakref.WeakSet()


@dataclass(frozen=True)
class Variables:
    """More roots, which are no entries. `read` gives them as they are now, and `write` binds some anew."""

    read: Callable[[], Mapping[str, Any]]
    write: Callable[[Mapping[str, Any]], object]


class Tracker:
    """`nested_entry` makes the entry for an object that the walk finds, if it has a way of its own to be saved."""

    def __init__(self, nested_entry: Callable[[str, Any], Entry | None]) -> None:
        self.baseline = Baseline()
        self.claims = Claims()  # Those of whoever holds the state, such as a trainer's plug-in.
        self.variables: Variables | None = None
        self.globals: Globals | None = Globals()  # None where a script's variables are looked after as a whole.
        self.script: Script | None = Script()  # None where the script's variables are saved.
        self.has_begun = False  # Whether the state has been saved or loaded.
        self._nested_entry = nested_entry
        self._nested: dict[str, Entry] = {}
        self._roots: set[str] = set()  # The names of the entries among the baseline's roots.
        self._given: Mapping[str, Any] = {}  # The plain entries, as the last load or the first step found them.
        _trackers.add(self)

    def follow(self, entries: Mapping[str, Entry], assigned: Iterable[Entry] = ()) -> None:
        """Take the baseline of the entries that have none, or whose object has been built anew."""
        roots, fresh = self.baseline.roots, {id(entry) for entry in assigned}
        new = {
            name: entry.value
            for name, entry in entries.items()
            if entry.is_built_by_code
            if name not in self._roots or (roots[name] is not entry.value and entry.is_built_anew_when_replaced)
        }
        if not self.has_begun:  # Later on, a new plain object is training's doing, and is stored whole.
            plain = (entry for entry in entries.values() if id(entry) in fresh and entry.name not in self._roots)
            new |= {entry.name: entry.value for entry in plain if entry.holds_objects()}
        if stale := self._roots & new.keys() | self._roots - entries.keys():
            self._forget(stale, keeping=new.values())
        if new:
            self._roots.update(new)
            self._add(new, entries)

    def watch(self, variables: Variables, entries: Mapping[str, Entry]) -> None:
        """Take the baseline of these variables too. Called again, it adds those that it has not seen."""
        self.variables = variables
        self.baseline.watch_modes()
        self._add({name: value for name, value in variables.read().items() if name not in self.baseline.roots}, entries)

    def _forget(self, names: Iterable[str], keeping: Iterable[object]) -> None:
        self.baseline.remove(list(names), keeping)
        self._roots.difference_update(names)
        self._nested = {name: entry for name, entry in self._nested.items() if self.baseline.knows(entry.value)}

    def _add(self, roots: Mapping[str, Any], entries: Mapping[str, Entry]) -> None:
        claims = self.claims_of(entries)
        listed = {id(entry.value) for entry in entries.values()}
        owners = [f"{name}/" for name, entry in entries.items() if entry.saves_its_parts]
        added = self.baseline.add(roots, claims)
        if self.globals is not None:
            inner = (value for name in roots.keys() & entries.keys() for value in entries[name].inner_objects())
            self.globals.follow([*(node.value for node in added), *inner], self._holding(entries))
        for node in added:
            if issubclass(type(node.value), Tensor):
                note_read(grad_of(node.value))
            is_looked_after = id(node.value) in listed or node.name.startswith(tuple(owners))
            if is_looked_after or claims.is_left(node.value) or node.name in entries:
                continue
            if entry := self._nested_entry(node.name, node.value):
                self._nested[node.name] = entry
                owners.append(node.prefix)
        self._nested = {name: entry for name, entry in self._nested.items() if not claims.is_left(entry.value)}

    def name_loose_parameters(self, entries: Mapping[str, Entry]) -> None:
        """What an optimizer trains and no entry owns goes by the name under which a plain object holds it."""
        optimizers = [entry for entry in entries.values() if isinstance(entry, OptimizerEntry)]
        holders = {n: entries[n].value for n in sorted(self._roots) if entries[n].kind == "value"}
        for entry in optimizers:
            entry.loose = {}
        if not optimizers or not holders:
            return
        owned, names = Live(entries).parameters, dict[int, str]()
        nameless = [(entry, p) for entry in optimizers for p in entry.part.parameters() if not owned.slots(p)]
        if nameless:
            claims = self.claims.copy((*registered_classes(), Optimizer))
            for name in entries.keys() - holders.keys():
                claims.close(entries[name].value)
            names = {id(value): name for name, value in reach(holders, claims=claims)}
        for entry, parameter in nameless:
            if id(parameter) in names:
                entry.loose[names[id(parameter)]] = parameter

    def nested(self, entries: Mapping[str, Entry]) -> dict[str, Entry]:
        """The objects inside these entries that are saved through their own methods."""
        listed = {id(entry.value) for entry in entries.values()} if self._nested else ()
        return {n: entry for n, entry in self._nested.items() if id(entry.value) not in listed and n not in entries}

    def roots(self, entries: Mapping[str, Entry]) -> dict[str, Any]:
        """As they are now."""
        walked = {
            name: entry.value
            for name, entry in entries.items()
            if name not in self._nested and (entry.is_built_by_code or entry.is_walked()) and not is_leaf(entry.value)
        }
        return walked | dict(self.variables.read() if self.variables else {})

    def claims_of(self, entries: Mapping[str, Entry], captured: Mapping[str, Saved] | None = None) -> Claims:
        claims = self.claims.copy(registered_classes())
        for name, entry in entries.items():
            if captured is None or name in captured:
                entry.claim(claims, None if captured is None else captured[name])
        return claims

    def changes(self, entries: Mapping[str, Entry], captured: Mapping[str, Saved], ignore: Iterable[str]) -> Changes:
        """`captured` is what the entries' kinds have stored."""
        changes = self.baseline.changes(self.roots(entries), ignore, self.claims_of(entries, captured))
        plain = (e for e in entries.values() if isinstance(e, ValueEntry) and type(captured.get(e.name)) is SavedValue)
        ignored = Ignored(changes.ignore)
        for name in (name for entry in plain for name in entry.secrets.lost if not ignored(name)):
            changes.opaque[name] = changes.lost[name] = CREDENTIAL.description
        return changes

    def note_given(self, entries: Mapping[str, Entry]) -> None:
        self._given = self.plain_entries(entries).values

    def plain_entries(self, entries: Mapping[str, Entry]) -> PlainEntries:
        values = {name: entry.value for name, entry in entries.items() if not entry.is_built_by_code}
        return PlainEntries(values, {name for name, it in self._given.items() if values.get(name, self) is it})

    def changed_globals(self, entries: Mapping[str, Entry], changes: Changes, ignored: Ignored) -> Changed:
        plain = self.plain_entries(entries)
        weights = (
            it.name for it in self.baseline.nodes if issubclass(type(it.value), Tensor) and it.value.requires_grad
        )
        trained = chain(changes.names, (re.findall(r"[^./]*[^./\d][^./]*", name)[-1] for name in weights))
        return {} if self.globals is None else self.globals.changed(self._holding(entries), plain, ignored, trained)

    @property
    def is_plain(self) -> bool:
        """Whether no `Run` looks after the script."""
        return self.globals is not None

    def leave_script_to_run(self, *, restores: bool) -> None:
        """A `Run` names the script's changed variables itself, and that of a `loop` restores them."""
        self.globals, self.script = None, None if restores else Script(is_under_a_run=True)

    def begin_script(self, entries: Mapping[str, Entry]) -> None:
        if self.script is not None:
            self.note_given(entries)
            code, objects = self.script.begin(self._holdings(entries))
            if self.globals is not None and code:
                self.globals.follow_loops(code, objects, self._holding(entries))

    def script_traces(self, entries: Mapping[str, Entry], ignored: Ignored) -> Traces:
        return {} if self.script is None else self.script.traces(self._holdings(entries), ignored)

    def note_unlisted(
        self, plan: Plan, info: Mapping[str, Any], entries: Mapping[str, Entry], ignored: Ignored
    ) -> None:
        """At a load: what the checkpoint says of the globals and variables that no entry holds."""
        (self.globals or Globals()).note(plan, info.get("globals", {}), self._holding(entries), ignored)
        if traces := info.get("script"):
            (self.script or Script()).note(plan, traces, self._holdings(entries), ignored)

    def _holdings(self, entries: Mapping[str, Entry]) -> Holdings:
        is_own, baselines = self._holding(entries), [tracker.baseline for tracker in _trackers if tracker is not self]

        @functools.cache
        def memory() -> set[object]:
            return {storage_key(it) for it in Live(entries).restored() if isinstance(it, Tensor)}

        def is_held(value: Any) -> bool:
            is_a_view = issubclass(type(value), Tensor) and storage_key(value) in memory()
            return is_a_view or is_own(value) or any(baseline.knows(value) for baseline in baselines)

        return Holdings(is_held, self.plain_entries(entries))

    def _holding(self, entries: Mapping[str, Entry]) -> IsHeld:
        """Says whether the state saves an object."""
        inner = (value for entry in (*entries.values(), *self._nested.values()) for value in entry.inner_objects())
        held = {*map(id, inner), *(id(entry.value) for entry in entries.values() if not is_leaf(entry.value))}
        return lambda value: id(value) in held or self.baseline.knows(value)

    def settle(self, entries: Mapping[str, Entry]) -> None:
        self.note_given(entries)
        self.baseline.settle(self.roots(entries), self.claims_of(entries))
        for entry in entries.values():
            if isinstance(entry, ValueEntry) and not entry.is_walked():
                entry.secrets.settle(entry.value)
