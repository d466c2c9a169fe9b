"""What to tell the user about weights that do not match."""

from __future__ import annotations

import difflib
import glob
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

from ..._plan.names import all_prefixes, prefixes
from ..._plan.options import Options
from ..._plan.plan import Plan
from ..._plan.problems import Problem, argument, other_shape
from .matching import Match, Shape, match_weights, shape_of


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
        for pattern, group in group_by_prefix(names, others).items():
            text = f"{verb} with {argument('skip', scope + pattern)}{lenient}"
            plan.problems.append(Problem(entry, detail, text, group, {"skip": [scope + pattern]}))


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
    for pattern, names in group_by_prefix(match.misshapen, others).items():
        shapes = [(match.saved[name].shape, live[name]) for name in names]
        plan.problems.append(other_shape(entry, scope + pattern, names, shapes))


def group_by_prefix(names: Iterable[str], others: Collection[str]) -> dict[str, list[str]]:
    """The names under the fewest globs that match none of the `others`, given as all their prefixes."""
    groups = defaultdict(list)
    for name in names:
        free = [prefix for prefix in prefixes(name) if prefix not in others]
        groups[f"{glob.escape(free[-1])}.*" if len(free) > 1 else glob.escape(name)].append(name)
    return groups


def likely_renames(
    unexpected: Mapping[str, Any], missing: Mapping[str, Any], fitting: Collection[str]
) -> list[tuple[str, str, list[str], list[str], bool]]:
    """Prefixes with the same names beneath them: source, target, both lists of names, and whether shapes agree.

    `unexpected` and `missing` map names to shapes. `fitting` has every prefix of the names that do match.
    """
    found = []
    left, right = dict(unexpected), dict(missing)
    for by_shape, single in ((True, False), (False, False), (True, True)):
        sources, targets = _subtrees(left, fitting), _subtrees(right, ())
        by_content = defaultdict(list)
        for target, content in targets.items():
            by_content[_signature(content, by_shape)].append(target)
        rivals = Counter(_signature(content, by_shape) for content in sources.values())
        for source, content in sorted(sources.items(), key=lambda item: (-len(item[1]), item[0].count("."))):
            if ("" in content) != single or any(_under(source, rest) not in left for rest in content):
                continue
            signature = _signature(content, by_shape)
            free = by_content[signature]
            free[:] = [target for target in free if _under(target, next(iter(content))) in right]
            # Without shapes to go by, only a lone pair of like subtrees is worth a guess.
            if not free or (not by_shape and (len(free) > 1 or rivals[signature] > 1)):
                continue
            # Twins are paired under one parent, in the order of their definition. Others go by similar names.
            near = [target for target in free if target.rpartition(".")[0] == source.rpartition(".")[0]] or free
            close = difflib.get_close_matches(source, near[:50], 1, 0) if rivals[signature] == 1 else near
            old, new = ([_under(prefix, rest) for rest in content] for prefix in (source, close[0]))
            if all(name in right for name in new):
                found.append((source, close[0], old, new, by_shape))
                for before, after in zip(old, new, strict=True):
                    del left[before], right[after]
    return found


def likely_shift(saved: Mapping[str, Any], live: Mapping[str, Any]) -> dict[str, str]:
    """Renames for numbered layers that have moved up or down, as when one is put into an `nn.Sequential`.

    Both arguments map names to shapes. A layer that is gone is moved out of the way.
    """
    rules: dict[str, str] = {}
    there, here = _numbered(saved), _numbered(live)
    for parent in sorted(there.keys() & here.keys(), key=len):
        old, new = there[parent], here[parent]
        inside_moved = any(prefix in rules for prefix in prefixes(parent))
        if inside_moved or old.items() <= new.items() or new.items() <= old.items():
            continue
        fewer, more = (old, new) if len(old) <= len(new) else (new, old)
        rest = iter(more.items())
        pairs = [
            (index, next((other for other, same in rest if same == content), None)) for index, content in fewer.items()
        ]
        if all(other is not None for _, other in pairs):
            moves = dict(pairs if fewer is old else [pair[::-1] for pair in pairs])
            targets = {index: moves.get(index) or f"{index}_removed" for index in old}
            rules |= {_under(parent, a): _under(parent, b) for a, b in targets.items() if a != b}
    return rules


def _numbered(shapes: Mapping[str, Any]) -> dict[str, dict[Any, Any]]:
    """By parent, its numbered children's contents."""
    parents: dict[str, dict[Any, Any]] = defaultdict(dict)
    for prefix, content in _subtrees(shapes, ()).items():
        parent, _, index = prefix.rpartition(".")
        if index.isdigit():
            parents[parent][index] = _signature(content, by_shape=True)
    return parents


def _under(prefix: str, rest: str) -> str:
    return f"{prefix}.{rest}" if prefix and rest else prefix or rest


def _signature(content: Mapping[str, Any], by_shape: bool) -> frozenset[Any]:
    return frozenset(content.items() if by_shape else content)


def _subtrees(shapes: Mapping[str, Any], fitting: Collection[str]) -> dict[str, dict[str, Any]]:
    trees: dict[str, dict[str, Any]] = defaultdict(dict)
    for name, shape in shapes.items():
        for prefix in (*prefixes(name), ""):
            if prefix not in fitting and (prefix or not fitting):
                trees[prefix][name[len(prefix) :].removeprefix(".")] = shape
    return trees
