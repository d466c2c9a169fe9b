"""The first stage of a load: what training had changed is put back, so that the later stages see the saved shapes."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from functools import partial
from typing import Any

from .._format.damage import parsing
from .._format.snapshot import CHANGES, SavedChanges, SavedInstance, SavedValue, Snapshot
from .._graph import Changes, Restoration, Terms, Undo
from .._kinds import Entry, Registry
from .._kinds.base import WeightsEntry
from .._kinds.values.entry import ValueEntry
from .._plan.names import Name, Renames, prefixes
from .._plan.options import Options
from .._plan.plan import Plan, Step
from .._plan.problems import Problem, argument


def restore_changes(registry: Registry, snapshot: Snapshot, options: Options, undo: Undo, *, compares: bool) -> Plan:
    """Writes slots at once, and tells `undo` how to take that back. The plan's one step fills the contents."""
    plan, saved = Plan(options), snapshot.entries.get(CHANGES)
    if not isinstance(saved, SavedChanges):  # Another tool's file, or one of format version 1.
        return plan
    with parsing(snapshot.name):
        changes = Changes.parse(saved.changes)
    changes.ignore = [*changes.ignore, *options.ignore]
    tracker, entries = registry.tracker, registry.entries()
    with parsing(snapshot.name):
        names = _Names(plan, snapshot, changes, entries, registry)
    changes.roots = [root for root in changes.roots if root not in options.other_stage]  # So they are not rewound.
    rewinds = registry.has_trained() and not options.weights_only and not options.is_first_stage
    if not rewinds:
        tracker.settle(entries)
    claims = tracker.claims_of(entries)
    for name, entry in entries.items():
        if isinstance(entry, ValueEntry) and isinstance(names.sources.get(name), SavedValue):
            claims.close(entry.value)
    compares &= not options.weights_only
    terms = Terms(
        options.prefer,
        rewinds,
        options.keeps_new,
        compares,
        names.is_skipped,
        names.is_resized,
        names.translate,
        snapshot.name,
        options.preloaded,
    )
    roots = tracker.roots(entries)
    roots |= {name: entries[name].value for name in names.instances if name in entries}
    restoration = tracker.baseline.restore(changes, roots, claims, terms)
    undo.add(restoration.undo)
    rebound = {name: value for name, value in restoration.roots.items() if roots.get(name, undo) is not value}
    for name in names.instances.intersection(rebound, entries):
        undo.add(partial(entries[name].assign, entries[name].value))
        entries[name].assign(rebound[name])
    for name in names.adopted.intersection(rebound):
        undo.add(partial(registry.values.pop, name))
        registry.adopt(name, rebound[name])
        plan.note("added", name, "", "only in the checkpoint; it is an entry now", exact=True)
    if tracker.variables is not None and (variables := {n: v for n, v in rebound.items() if names.is_variable(n)}):
        undo.add(partial(tracker.variables.write, {name: roots[name] for name in variables if name in roots}))
        tracker.variables.write(variables)
    if not options.is_first_stage:
        _tell(plan, restoration, names)
    plan.steps.append(Step(CHANGES, restoration.finish))
    return plan


def _tell(plan: Plan, restoration: Restoration, names: _Names) -> None:
    options = plan.options
    expects_other_code = bool(options.rename or options.resize or options.skip or options.only) or not options.strict
    for note in restoration.notes if not options.weights_only else ():
        if note.kind == "code" and names.is_resized(note.name):
            continue
        if note.kind in ("code", "setting") and note.name in options.preloaded:
            continue
        warn = note.warn and not (note.kind == "code" and expects_other_code)
        plan.note(note.kind, *names.split(note.name), note.detail, exact=note.exact, warn=warn)
    for name, detail in restoration.misfits.items():
        cure = f"keep the overlap with {argument('resize', name)}, or start it fresh with {argument('skip', name)}"
        entry, inner = names.split(name)
        plan.problems.append(Problem(entry, detail, cure, [inner] if inner else []))
    for name in names.unheld:
        plan.note("unused", name, "", "is a variable of the script that saved it; only resumable.loop restores those")


class _Names:
    """From the names in a checkpoint's changes to the live ones, and what the load's options say of those."""

    def __init__(
        self, plan: Plan, snapshot: Snapshot, changes: Changes, entries: Mapping[str, Entry], registry: Registry
    ) -> None:
        self._plan, self._entries, self._baseline = plan, entries, registry.tracker.baseline
        self._has_variables = registry.tracker.variables is not None and not plan.options.is_first_stage
        self._saved_roots = set(changes.roots)
        live_roots = {*entries, *self._baseline.roots, *registry.tracker.roots(entries)}
        self._targets = plan.rename.entries({*changes.roots, *snapshot.entries}, live_roots)
        self._roots = live_roots | {self._targets[name] for name in changes.roots}
        self.sources = {self._targets[name]: saved for name, saved in snapshot.entries.items()}
        self.instances = {name for name, saved in self.sources.items() if isinstance(saved, SavedInstance)}
        self._changes = changes
        self._translators: dict[str, Any] = {}
        changed = changes.changed_roots if not plan.options.weights_only else []
        whole = {self._targets[name] for name in changed if name in snapshot.entries and "/" not in name}
        self.adopted = whole & self.instances - entries.keys()  # Stored whole, and so kept as plain data is.
        self.unheld = [
            n for n in changed if n not in snapshot.entries and not self._has_variables and plan.options.only is None
        ]

    def split(self, name: str) -> Name:
        return Name.parse(name, self._roots)

    def is_variable(self, root: str) -> bool:
        entry = self._entries.get(root)
        is_rebindable = entry is None or entry.is_optional or not entry.is_built_by_code
        return self._has_variables and root not in self.instances and is_rebindable

    def translate(self, name: str) -> str:
        if not self._plan.options.rename or not name:
            return name
        root, inner = Name.parse(name, self._saved_roots)
        target = self._targets.get(root, root)
        if root not in self._translators:
            there = _inside(root, (n for part in self._changes.stored().values() for n in part))
            here = _inside(target, self._baseline.names)
            self._translators[root] = Renames(self._plan.options.rename).weights((root, target), there, here)
        return str(Name(target, self._translators[root](inner) if inner else ""))

    def is_skipped(self, name: str) -> bool:
        (root, inner), plan = self.split(name), self._plan
        entry, source = self._entries.get(root), self.sources.get(root)
        if plan.options.weights_only and not isinstance(entry, WeightsEntry):
            return True
        is_on_both_sides = entry is not None and source is not None and not SavedValue.is_none(source)
        is_variable = self._has_variables and (source is None or entry is not None)
        if not is_on_both_sides and not is_variable and root not in self.adopted:
            return True  # The later stages tell of an entry that only one side has.
        spellings = [*prefixes(inner), f"{inner}.*"] if inner else []  # "head.*" names the layer too.
        if plan.skip.entry(root) or any(plan.skip.weight(root, name) for name in spellings):
            return True
        is_chosen = plan.only.entry(root) or any(plan.only.weight(root, name) for name in spellings)
        return plan.options.only is not None and not is_chosen

    def is_resized(self, name: str) -> bool:
        root, inner = self.split(name)
        layer = inner.rpartition(".")[0]
        return self._plan.resize.weight(root, inner) or self._plan.resize.weight(root, f"{layer}.weight")


def _inside(root: str, names: Any) -> Collection[str]:
    return [name.removeprefix(f"{root}/") for name in names if isinstance(name, str) and name.startswith(f"{root}/")]
