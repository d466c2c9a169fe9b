"""Mismatches that only show once every entry is planned."""

from __future__ import annotations

import difflib
from collections.abc import Collection

from .._format.snapshot import SavedModule
from .._kinds import Load
from .._kinds.module.entry import ModuleEntry
from .._plan.names import prefixes
from .._plan.plan import Plan
from .._plan.problems import Problem, argument
from .._report import abridge


def _saved_weights(load: Load) -> dict[str, Collection[str]]:
    return {name: b.saved.weights if isinstance(b.saved, SavedModule) else () for name, b in load.bindings.items()}


def suggest_entry_renames(plan: Plan, load: Load) -> None:
    spare = {name: weights for name, weights in _saved_weights(load).items() if name in plan.unused}
    modules = {entry.name: entry for entry in load.live.of(ModuleEntry)}
    for problem in plan.problems:
        if problem.detail == "is not in the checkpoint" and problem.entry in modules:
            names = modules[problem.entry].weights()[0].keys()
            if source := next((name for name, weights in spare.items() if names & weights), None):
                del spare[source]
                problem.arguments = {"rename": {source: problem.entry}}
                problem.cure = f"if {source} was renamed, pass {argument('rename', {source: problem.entry})}"


def _idle(plan: Plan) -> list[tuple[str, str]]:
    used = {"skip": plan.skip.used, "resize": plan.resize.used, "rename": plan.rename.used}
    return [(option, text) for option in used for text in getattr(plan.options, option) if text not in used[option]]


def refuse_idle_options(plan: Plan, load: Load, known: list[str]) -> None:
    """An option that matches nothing is a typo, and ignoring it would load what the user meant to keep out."""
    if not _idle(plan):
        return
    weights, saved = {entry.name: entry.weights()[0] for entry in load.live.of(ModuleEntry)}, _saved_weights(load)
    for globs in (plan.skip, plan.resize):
        for name in known:
            globs.entry(name)
        for name, names in (*weights.items(), *saved.items()):
            for weight in names:
                globs.weight(name, weight)
    for name, names in saved.items():  # Entries that were skipped have not tried the rules.
        plan.rename.weights([name], names, weights.get(name, ()))
    stems = {prefix for names in (*weights.values(), *saved.values()) for name in names for prefix in prefixes(name)}
    for option, text in _idle(plan):
        close = difflib.get_close_matches(text.removesuffix(".*"), sorted({*known, *stems}), 1)
        if close and option != "rename" and any(f"{close[0]}.{leaf}" in stems for leaf in ("weight", "bias", "0")):
            close[0] += ".*"
        cure = f'did you mean "{close[0]}"?' if close else f"correct or remove it; the entries are {abridge(known, 12)}"
        if option == "rename":
            detail = f'"{text}" is not in the checkpoint, or "{plan.rename.rules[text]}" is not here'
        else:
            detail = f'"{text}" matches no entry and no weight, saved or here'
        plan.problems.append(Problem(option, detail, cure))
