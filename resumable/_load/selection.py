"""What `only` and `ignore` leave of a load."""

from __future__ import annotations

import difflib
from dataclasses import replace

from .._format.snapshot import SavedValue
from .._graph import Ignored
from .._kinds import Live, Load
from .._kinds.ignoring import is_ignored_entry
from .._kinds.module.entry import ModuleEntry
from .._plan.names import Globs
from .._plan.plan import Plan
from .._plan.problems import Problem
from .._report import abridge


def select(load: Load) -> tuple[Plan, Load]:
    """An entry stays if a glob names it or one of its weights."""
    plan, live = Plan(load.options), load.live
    if load.options.only is None:
        return plan, load
    left_out = {name for name, entry in live.entries.items() if not entry.is_named_by(plan.only, live)}
    left_out |= {name for name in load.bindings if name not in live.entries and not plan.only.entry(name)}
    for name, binding in load.bindings.items():
        if name in left_out and not SavedValue.is_none(binding.saved):
            plan.note("skipped", "", name, "left out by only")
    known = list(dict.fromkeys([*live.entries, *load.bindings]))
    for glob in load.options.only:
        if glob not in plan.only.used:
            close = _respelled(glob, live) or difflib.get_close_matches(glob, known, 1)
            cure = f'did you mean "{close[0]}"?' if close else f'name weights as in "head.*", or {abridge(known, 12)}'
            plan.problems.append(Problem("only", f'"{glob}" matches no entry, and no weight here', cure))
    bindings = {name: binding for name, binding in load.bindings.items() if name not in left_out}
    return plan, replace(load, bindings=bindings, left_out=frozenset(left_out))


def leave_out_ignored(load: Load, ignored: Ignored) -> Load:
    """Unlike what `only` and `skip` leave out, this is not told of."""
    if not ignored:
        return load
    entries = {name for name in load.live.entries if is_ignored_entry(name, ignored)}
    bindings = dict(load.bindings)
    for module in load.live.of(ModuleEntry):
        if (binding := bindings.get(module.name)) is not None:
            weights = {name for name in module.weights()[0] if ignored(f"{module.name}/{name}")}
            bindings[module.name] = replace(binding, left_out=binding.left_out | weights)
    return replace(load, bindings=bindings, left_out=load.left_out | entries)


def _respelled(glob: str, live: Live) -> list[str]:
    """The globs that would match, for one that lacks its `.*` or has a dot after its entry."""
    guesses = (start + end for start in (glob, glob.replace(".", "/", 1)) for end in ("", ".*"))
    return [guess for guess in guesses if any(e.is_named_by(Globs([guess]), live) for e in live.entries.values())]
