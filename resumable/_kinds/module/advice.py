"""What to tell the user about weights that do not match. Whatever can be pasted must be safe to paste."""

from __future__ import annotations

import glob
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import replace

from ..._plan.names import all_prefixes, dotted, prefixes
from ..._plan.plan import Plan
from ..._plan.problems import DISCARDS, Problem, argument, other_shape
from ..._report import abridge
from .matching import Match, Shape, shape_of
from .renames import Comparison, Rename, is_shift, parent

_MADE_IN_TRAINING = "if training creates it, keep it by building it (or registering a buffer as None) before the load"
_SHIFTED = "if the numbered layers have moved, names that match may be other layers, so rename each by hand"


def judge(
    plan: Plan, entry: str, match: Match, live: Mapping[str, Shape], *, rivals: Callable[[], Iterable[str]]
) -> None:
    """Refuse or note what is still unmatched. `rivals` gives the names in other modules, which a cure must spare."""
    unmatched = [*match.missing, *match.unexpected, *match.misshapen]
    if not unmatched:
        return
    some_fit = any(name in live for name in match.saved)
    lenient = not plan.options.strict and (some_fit or not match.missing)
    if lenient:
        for name in match.missing:
            plan.note("missing", entry, name, "not in the checkpoint; keeps its live value", warn=True)
        for name in match.unexpected:
            plan.note("unexpected", entry, name, "saved but not here; dropped", warn=True)
        if not match.misshapen:
            return
    match = match if lenient else _refuse_reparametrized(plan, entry, match)
    scope = f"{entry}/" * bool(all_prefixes(unmatched) & all_prefixes(rivals()))
    found = _compare(match, live)
    # A name that a rule has made cannot be renamed again.
    renamed = {name for name, old in _origins(match).items() if name != old} if plan.rename.rules else set()
    names_differ = match.missing or match.unexpected
    renames = [rename for rename in found.renames() if renamed.isdisjoint(rename.names)] if names_differ else []
    problems, aside = _rename_problems(entry, scope, found, renames)
    rest = Comparison(_after(found, renames, aside), found.live)
    spared = {*live, *match.saved, *match.skipped, *rest.saved}
    plan.problems += _shape_problems(entry, scope, found, rest, spared) + problems
    if not lenient:
        plan.problems += _presence_problems(entry, scope, found, rest, spared, some_fit)


def _refuse_reparametrized(plan: Plan, entry: str, match: Match) -> Match:
    """Some weights were saved as the input of a computed one, which a rename would load as it is. Gives the rest."""
    unexpected, stems = set(match.unexpected), {}
    for name in match.missing:
        parametrization = dotted(parent(name), f"parametrizations.{name.rpartition('.')[2]}.")
        if f"{name}_orig" in unexpected:
            stems[name] = f"{name}_"
        elif f"{parametrization}original" in unexpected:
            stems[name] = parametrization
    if stems:
        cure = "do the same to it before the load; for pruning, prune.identity is enough, as the mask is loaded"
        plan.refuse(entry, "was saved pruned or reparametrized, and is a plain weight here", cure, names=stems)
    others = [name for name in match.unexpected if not name.startswith(tuple(stems.values()))]
    return replace(match, missing=[name for name in match.missing if name not in stems], unexpected=others)


def _compare(match: Match, live: Mapping[str, Shape]) -> Comparison:
    """Without what is settled already: by `skip`, `resize`, a tie or the module's own hooks."""
    missing, unexpected, misshapen = set(match.missing), set(match.unexpected), set(match.misshapen)
    both = {name for name in match.saved if name in live and name not in missing and name not in unexpected}
    saved = {
        name: live[name] if name in both and name not in misshapen else shape_of(match.saved.get(name))
        for name in (*match.saved, *match.unexpected)
        if name in both or name in unexpected
    }
    return Comparison(saved, {n: live.get(n) for n in (*live, *match.missing) if n in both or n in missing})


def _origins(match: Match) -> dict[str, str]:
    return {new.rpartition("/")[2]: old.rpartition("/")[2] for old, new in match.weights.targets.items()}


def _rename_problems(
    entry: str, scope: str, found: Comparison, renames: list[Rename]
) -> tuple[list[Problem], dict[str, str]]:
    """Also gives the rules that move aside what is in the renames' way."""
    sources, occupied = {name for rename in renames for name in rename.names}, all_prefixes(found.saved)
    # Layers that take each other's numbers must be renamed together.
    shifted = [rename for rename in renames if is_shift(rename.source, rename.target) and rename.target in occupied]
    shifted += [rename for rename in renames if rename not in shifted and rename.source in {r.target for r in shifted}]
    staying = all_prefixes(name for name in found.saved if name not in sources)
    aside = {rename.target: f"{rename.target}_removed" for rename in shifted if rename.target in staying}
    places = {name: place for place, name in enumerate(found.saved)}
    problems = []
    if shifted:
        rules = {scope + a: scope + b for a, b in [*((r.source, r.target) for r in shifted), *aside.items()]}
        detail = "saved under other numbers than layers of these shapes have here"
        cure = f"if the layers have moved, pass {argument('rename', rules)}"
        problems.append(Problem(entry, detail, cure, [name for r in shifted for name in r.names], {"rename": rules}))
    for rename in (rename for rename in renames if rename not in shifted):
        target = rename.target if rename.target in rename.names.values() else dotted(rename.target, "*")
        rules = {scope + rename.source: scope + rename.target}
        names = sorted(rename.names, key=places.__getitem__)
        shapes = "the same" if rename.same_shapes else "other"
        detail = f"saved but not here; {entry}/{target} is here but not saved, with {shapes} shapes"
        cure = f"if it was renamed, pass {argument('rename', rules)}"
        if rename.same_shapes:
            problems.append(Problem(entry, detail, cure, names, {"rename": rules}))
        else:
            cure = f"if it was renamed and resized, discard all but the overlap with {argument('rename', rules)}"
            problems.append(Problem(entry, detail, f"{cure}, {argument('resize', scope + target)}", names))
    return problems, aside


def _after(found: Comparison, renames: list[Rename], aside: Mapping[str, str]) -> dict[str, Shape]:
    """The saved names and shapes as they would be with these cures."""
    moved = {old: new for rename in renames for old, new in rename.names.items()}
    after = {}
    for name, shape in found.saved.items():
        if name in moved:
            after[moved[name]] = found.live[moved[name]]
        elif layer := next((prefix for prefix in prefixes(name) if prefix in aside), None):
            after[aside[layer] + name.removeprefix(layer)] = shape
        else:
            after[name] = shape
    return after


def _shape_problems(entry: str, scope: str, found: Comparison, rest: Comparison, spared: set[str]) -> list[Problem]:
    pairs = {name: (rest.saved[name], shape) for name, shape in rest.live.items() if name in rest.saved}
    shapes = {
        name: (was, now) for name, (was, now) in pairs.items() if was != now and was is not None and now is not None
    }
    doubtful = set(filter(found.may_be_another, set(map(parent, shapes))))
    # Of a layer that may be another, not even the weights that happen to fit are to be loaded.
    whole = [name for name in (*rest.live, *rest.saved) if parent(name) in doubtful]
    problems = [
        other_shape(entry, scope + pattern, names, [shapes[name] for name in names])
        for pattern, names in _by_glob([name for name in shapes if parent(name) not in doubtful], spared).items()
    ]
    for pattern, names in _by_glob(dict.fromkeys(whole), spared).items():
        if misshapen := [name for name in names if name in shapes]:
            problem = other_shape(entry, scope + pattern, misshapen, [shapes[name] for name in misshapen])
            fresh = f"start it fresh, {DISCARDS}, with {argument('skip', scope + pattern)}"
            cure = f"it may be another layer than was saved: rename it by hand, resize it if it is the same, or {fresh}"
            problems.append(replace(problem, cure=cure, arguments={}))
    return problems


def _presence_problems(
    entry: str, scope: str, found: Comparison, rest: Comparison, spared: set[str], some_fit: bool
) -> list[Problem]:
    missing = [name for name in rest.live if name not in rest.saved]
    unexpected = [name for name in rest.saved if name not in rest.live]
    spare_shapes = {rest.saved[name] for name in unexpected}
    matching = {found.saved_layers[layer] for layer in found.matching if found.may_have_shifted(layer)}
    or_lenient = " or strict=False" if some_fit else ""

    def has_twin(names: list[str], layers: Mapping[str, object]) -> bool:
        """Among numbered layers of one shape, nothing tells which is the one that has come or gone."""
        return any(found.may_have_shifted(name) and layers[parent(name)] in matching for name in names)

    problems = []
    for pattern, names in _by_glob(missing, spared).items():
        detail = "here but not saved" if some_fit else "here but not saved; no weight matches"
        cure, safe = f"start it fresh with {argument('skip', scope + pattern)}{or_lenient}", False
        if has_twin(names, rest.live_layers):
            cure = f"{_SHIFTED}; if only this one is new, {cure}"
        elif any(rest.live[name] in spare_shapes for name in names):
            cure = f"if it is new, {cure}"
        else:
            safe = True
        problems.append(Problem(entry, detail, cure, names, {"skip": [scope + pattern]} if safe else {}))
    new_layers = defaultdict(list)
    for layer in dict.fromkeys(map(parent, missing)):
        new_layers[rest.live_layers[layer]].append(layer)
    for pattern, names in _by_glob(unexpected, spared).items():
        cure = f"drop it, {DISCARDS}, with {argument('skip', scope + pattern)}{or_lenient}"
        alike = dict.fromkeys(layer for name in names for layer in new_layers[rest.saved_layers[parent(name)]])
        if has_twin(names, rest.saved_layers):
            cure = f"{_SHIFTED}; if only this one is gone, {cure}"
        elif alike:
            cure = f"nothing tells whether it is {abridge(list(alike), 4)}: rename it by hand, or {cure}"
        else:
            cure = f"{_MADE_IN_TRAINING}; or {cure}"
        problems.append(Problem(entry, "saved but not here", cure, names))
    return problems


def _by_glob(names: Collection[str], everything: set[str]) -> dict[str, list[str]]:
    """The names under the fewest globs that match nothing else."""
    others = all_prefixes(everything.difference(names))
    groups = defaultdict(list)
    for name in names:
        free = [prefix for prefix in prefixes(name) if prefix not in others]
        groups[f"{glob.escape(free[-1])}.*" if len(free) > 1 else glob.escape(name)].append(name)
    return groups
