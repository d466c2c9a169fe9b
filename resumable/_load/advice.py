"""Mismatches that only show once every entry is planned."""

from __future__ import annotations

import difflib
from collections.abc import Collection, Mapping

from .._kinds import Entry, Live
from .._plan.names import prefixes
from .._plan.plan import Plan
from .._plan.problems import Problem, argument
from .._report import abridge
from .binding import Bindings


def suggest_entry_renames(plan: Plan, entries: Mapping[str, Entry], bindings: Bindings) -> None:
    spare = [name for name in plan.unused if hasattr(bindings[name][1], "weights")]
    for problem in plan.problems:
        if problem.detail == "is not in the checkpoint" and getattr(entries.get(problem.entry), "kind", "") == "module":
            names = entries[problem.entry].shapes(Live({})).keys()
            source = next((name for name in spare if names & vars(bindings[name][1])["weights"].keys()), None)
            if source is not None:
                spare.remove(source)
                problem.arguments = {"rename": {source: problem.entry}}
                problem.cure = f"if {source} was renamed, pass {argument('rename', {source: problem.entry})}"


def refuse_idle_options(plan: Plan, live: Live, bindings: Bindings, known: list[str]) -> None:
    """An option that matches nothing is a typo, and ignoring it would load what the user meant to keep out."""
    if not (plan.skip.unmatched or plan.resize.unmatched or plan.rename.unmatched):
        return
    weights = {name: entry.shapes(live) for name, entry in live.entries.items() if entry.kind == "module"}
    saved = {name: getattr(record, "weights", ()) for name, (_, record) in bindings.items()}
    for globs in (plan.skip, plan.resize):
        for name in known:
            globs.entry(name)
        for name, names in (*weights.items(), *saved.items()):
            for weight in names:
                globs.weight(name, weight)
    for name, names in saved.items():  # Entries that were skipped have not tried the rules.
        plan.rename.weights([name], names, weights.get(name, ()))
    stems = {prefix for names in (*weights.values(), *saved.values()) for name in names for prefix in prefixes(name)}
    idle: list[tuple[str, Collection[str]]] = [
        ("skip", plan.skip.unmatched),
        ("resize", plan.resize.unmatched),
        ("rename", plan.rename.unmatched),
    ]
    for option, texts in idle:
        for text in texts:
            close = difflib.get_close_matches(text.removesuffix(".*"), sorted({*known, *stems}), 1)
            if close and option != "rename" and any(f"{close[0]}.{leaf}" in stems for leaf in ("weight", "bias", "0")):
                close[0] += ".*"
            cure = (
                f'did you mean "{close[0]}"?'
                if close
                else f"correct or remove it; the entries are {abridge(known, 12)}"
            )
            if option == "rename":
                detail = f'"{text}" is not in the checkpoint, or "{plan.rename.rules[text]}" is not here'
            else:
                detail = f'"{text}" matches no entry and no weight, saved or here'
            plan.problems.append(Problem(option, detail, cure))
