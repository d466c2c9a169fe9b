"""Mismatches that only show once every entry is planned."""

from __future__ import annotations

import difflib
from collections.abc import Collection

from .._foreign.candidates import weights_fit
from .._format.snapshot import SavedModule, SavedValue
from .._kinds import Load
from .._kinds.base import WeightsEntry
from .._kinds.module.entry import ModuleEntry
from .._kinds.module.renames import mutual_best
from .._plan.names import prefixes
from .._plan.plan import Plan
from .._plan.problems import DISCARDS, Problem, argument
from .._report import abridge

_MOSTLY_THE_SAME = 0.5  # What a module scores whose names all agree and whose shapes all differ.


def _saved_weights(load: Load) -> dict[str, Collection[str]]:
    return {name: b.saved.weights if isinstance(b.saved, SavedModule) else () for name, b in load.bindings.items()}


def suggest_entry_renames(plan: Plan, load: Load) -> None:
    """Settle the cures that start a whole entry fresh, now that it is known which saved modules nothing has taken."""
    spare = {name: b.saved.weights for name, b in load.bindings.items() if isinstance(b.saved, SavedModule)}
    spare = {name: weights for name, weights in spare.items() if name in plan.unused}
    fresh = [problem for problem in plan.problems if problem.arguments == {"skip": [problem.entry]}]
    refused = {problem.entry for problem in fresh}
    absent = {
        entry.name: entry.shapes(load.live)
        for entry in load.live.of(ModuleEntry)
        if entry.name in refused and not _is_saved(load, entry.name)
    }
    fits = {
        (entry, source): fit
        for entry, shapes in absent.items()
        for source, weights in spare.items()
        if (fit := weights_fit(weights, shapes, plan.rename.rules, (source, entry)))
    }
    sources = {entry: source for entry, source in mutual_best(fits) if fits[entry, source] > _MOSTLY_THE_SAME}
    for problem in fresh:
        if problem.entry in sources:
            problem.arguments = {"rename": {load.bindings[sources[problem.entry]].name: problem.entry}}
            problem.cure = (
                f"if {sources[problem.entry]} was renamed, pass {argument('rename', problem.arguments['rename'])}"
            )
        elif alike := [source for entry, source in fits if entry == problem.entry and source not in sources.values()]:
            problem.cure, problem.arguments = f"nothing tells whether it is {' or '.join(alike)}; {problem.cure}", {}
        elif _holds_weights(load, problem.entry):
            problem.cure = f"start it fresh, {DISCARDS}, with {argument('skip', problem.entry)}"
            problem.arguments = {}


def _is_saved(load: Load, entry: str) -> bool:
    return entry in load.bindings and not SavedValue.is_none(load.bindings[entry].saved)


def _holds_weights(load: Load, entry: str) -> bool:
    """Whether weights were saved for this entry, whatever it is now."""
    if not _is_saved(load, entry):
        return False
    return isinstance(load.live.entries.get(entry), WeightsEntry) or isinstance(load.bindings[entry].saved, SavedModule)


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
