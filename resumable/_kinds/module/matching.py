"""Matching a saved state dict to a live one."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from ..._plan.names import Renames, all_prefixes, prefixes, respell, unwrapper
from ..._plan.options import Options
from ..._plan.plan import Plan
from ..._plan.problems import Problem, argument, describe_shapes, group_by_prefix, likely_renames, likely_shift

Shape = tuple[int, ...] | None  # None for what has no shape, or none yet.


def shape_of(value: Any) -> Shape:
    return tuple(value.shape) if hasattr(value, "shape") else None


@dataclass
class Match:
    """The fate of each name. All are live names, or would be."""

    translate: Callable[[str], str]
    saved: dict[str, Any] = field(default_factory=dict)  # Without the skipped ones.
    skipped: set[str] = field(default_factory=set)
    resized: set[str] = field(default_factory=set)
    missing: list[str] = field(default_factory=list)
    unexpected: list[str] = field(default_factory=list)
    misshapen: list[str] = field(default_factory=list)


def match_weights(
    plan: Plan,
    entry: str,
    saved_entry: str,
    saved: Mapping[str, Any],
    live: Mapping[str, Shape],
    *,
    ties: Sequence[Sequence[str]] = (),
    roots: Sequence[str] = (),
    wrapped: bool = False,
    skipped_elsewhere: Collection[str] = (),
) -> Match:
    """Apply `rename`, `skip` and `resize`. `wrapped` says that saved names may still carry wrappers' segments."""

    def settle(names: list[str]) -> tuple[set[str], set[str]]:
        rename = Renames(plan.rename.rules).weights((saved_entry, entry), names, live, roots)
        sides = ({respell(rename(name), live) for name in names}, live)
        there, here = ({name for name in side if not plan.skip.weight(entry, name, roots)} for side in sides)
        return there, here

    unwrap = unwrapper(saved, live, settle) if wrapped else str
    rename = plan.rename.weights((saved_entry, entry), [unwrap(name) for name in saved], live, roots)
    match = Match(lambda name: respell(rename(unwrap(name)), live))
    origins: dict[str, str] = {}
    clashes = defaultdict(list)
    for old, value in saved.items():
        name = match.translate(old)
        if name in origins:
            clashes[origins[name].rpartition(".")[0] or origins[name], old.rpartition(".")[0] or old].append(name)
        elif name != unwrap(old):
            plan.note("renamed", entry, name, f"saved as {old}", exact=True)
        origins[name], match.saved[name] = old, value
        plan.weights.targets[f"{saved_entry}/{old}"] = f"{entry}/{name}"
    for (first, second), names in clashes.items():
        cure = f'remove a rule that was applied before this save, or limit one to its entry: {{"{entry}/old": "new"}}'
        plan.refuse(entry, f"would be loaded from both {first} and {second}", cure, names=names)

    names = [*live, *(name for name in match.saved if name not in live)]
    match.skipped = {name for name in names if plan.skip.weight(entry, name, roots) or name in skipped_elsewhere}
    resizable = {name for name in names if plan.resize.weight(entry, name, roots)}
    for tied in ties:
        if resizable.intersection(tied):
            resizable.update(tied)
        skipped = [match.saved[name] for name in match.skipped.intersection(tied) if name in match.saved]
        match.skipped.update(name for name in tied if any(match.saved.get(name) is value for value in skipped))
    for name in names:
        if name in match.skipped:
            plan.note("skipped", entry, name, "keeps its live value" if name in live else "not loaded")
            continue
        before, after = shape_of(match.saved.get(name)), live.get(name)
        if name not in live:
            match.unexpected.append(name)
        elif name not in match.saved:
            match.missing.append(name)
        elif before is not None and after is not None and before != after and (before, after) != ((1,), ()):
            if name in resizable and len(before) == len(after):
                match.resized.add(name)
                plan.note("resized", entry, name, f"{describe_shapes(before, after)}; the overlap is kept")
            else:
                match.misshapen.append(name)
    # Writers that refuse shared memory keep one name of each tie.
    covered = {name for tied in ties if any(n in match.saved and n not in match.skipped for n in tied) for name in tied}
    match.missing = [name for name in match.missing if name not in covered]
    plan.weights.saved.update({f"{entry}/{n}": value for n, value in match.saved.items() if hasattr(value, "shape")})
    plan.weights.gone.update(f"{entry}/{name}" for name in match.saved if name not in live)
    plan.weights.resized.update(f"{entry}/{name}" for name in match.resized)
    plan.weights.skipped.update(f"{entry}/{name}" for name in match.skipped if name not in covered)
    match.saved = {name: value for name, value in match.saved.items() if name not in match.skipped}
    return match


def judge(
    plan: Plan, entry: str, match: Match, live: Mapping[str, Shape], *, rivals: Callable[[], Iterable[str]]
) -> None:
    """Refuse or note what is still unmatched. `rivals` gives the names in other modules, which a cure must spare."""
    if not (match.missing or match.unexpected or match.misshapen):
        return
    troubled = all_prefixes([*match.missing, *match.unexpected, *match.misshapen])
    scope = f"{entry}/" * bool(troubled & all_prefixes(rivals()))
    if (plan.options.strict or match.misshapen) and (match.missing or match.unexpected) and not plan.rename.rules:
        match = _after_shift(plan, entry, match, live, scope)
    _refuse_shapes(plan, entry, match, live, scope)
    if not match.missing and not match.unexpected:
        return
    fitting = [name for name in match.saved if name in live]
    if not plan.options.strict and (fitting or not match.missing):
        for name in match.missing:
            plan.note("missing", entry, name, "not in the checkpoint; keeps its live value", warn=True)
        for name in match.unexpected:
            plan.note("unexpected", entry, name, "saved but not here; dropped", warn=True)
        return
    missing = {name: live.get(name) for name in match.missing}
    unexpected = {name: shape_of(match.saved.get(name)) for name in match.unexpected}
    for source, target, old, new, same_shapes in likely_renames(unexpected, missing, all_prefixes(fitting)):
        other = target if new == [target] else f"{target}.*".removeprefix(".")
        cure: dict[str, Any] = {"rename": {scope + source: scope + target}}
        if any(len(unexpected[a] or ()) != len(missing[b] or ()) for a, b in zip(old, new, strict=True)):
            continue
        if not same_shapes:
            cure["resize"] = [scope + other]
        shapes = "the same" if same_shapes else "other"
        detail = f"saved but not here; {entry}/{other} is here but not saved, with {shapes} shapes"
        text = "if it was renamed, pass " + ", ".join(argument(*pair) for pair in cure.items())
        plan.problems.append(Problem(entry, detail, text, old, cure))
        for before, after in zip(old, new, strict=True):
            del unexpected[before], missing[after]
    others = all_prefixes(name for name in (*live, *match.saved) if name not in missing and name not in unexpected)
    lenient = " or strict=False" if fitting else ""
    for names, detail, verb in (
        (missing, "here but not saved" if fitting else "here but not saved; no weight matches", "start it fresh"),
        (unexpected, "saved but not here", "drop it"),
    ):
        for glob, group in group_by_prefix(names, others).items():
            text = f"{verb} with {argument('skip', scope + glob)}{lenient}"
            plan.problems.append(Problem(entry, detail, text, group, {"skip": [scope + glob]}))


def _after_shift(plan: Plan, entry: str, match: Match, live: Mapping[str, Shape], scope: str) -> Match:
    """Refuse layers that have moved to other numbers, and return what would be left unmatched once they are renamed."""
    here = {name: shape for name, shape in live.items() if name not in match.skipped}
    rules = likely_shift({name: shape_of(value) for name, value in match.saved.items()}, here)
    if not rules:
        return match
    cure = {"rename": {scope + source: scope + target for source, target in rules.items()}}
    trial = Plan(Options(rename=rules, resize=plan.options.resize))
    moved = [name for name in match.saved if rules.keys() & set(prefixes(name))]
    text = f"if the layers have moved, pass {argument('rename', cure['rename'])}"
    plan.problems.append(
        Problem(entry, "saved under other numbers than layers of these shapes have here", text, moved, cure)
    )
    return match_weights(trial, entry, entry, match.saved, here)


def _refuse_shapes(plan: Plan, entry: str, match: Match, live: Mapping[str, Any], scope: str) -> None:
    if not match.misshapen:
        return
    bad: Collection[str] = set(match.misshapen)
    others = all_prefixes(name for name in live if name not in bad)
    for glob, names in group_by_prefix(match.misshapen, others).items():
        shapes = [(match.saved[name].shape, live[name]) for name in names]
        details = list(dict.fromkeys(describe_shapes(*pair) for pair in shapes))
        detail = "; ".join(details[:4]) + "; ..." * (len(details) > 4)
        skip = f"start it fresh with {argument('skip', scope + glob)}"
        if all(len(before) == len(after) for before, after in shapes):
            cure, name = f"keep the overlap with {argument('resize', scope + glob)}, or {skip}", "resize"
        else:
            cure, name = f"resize cannot change the number of dimensions; {skip}", "skip"
        plan.problems.append(Problem(entry, detail, cure, names, {name: [scope + glob]}))
