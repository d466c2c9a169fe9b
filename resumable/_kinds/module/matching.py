"""Matching a saved state dict to a live one, also under the other names that torch may have given a weight."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

from ..._plan.names import Renames, all_prefixes, bare
from ..._plan.plan import Plan
from ..._plan.problems import describe_shapes
from ..._report import common_segments
from ..weights import Weights

T = TypeVar("T")
Shape = tuple[int, ...] | None  # None for what has no shape, or none yet.


def shape_of(value: Any) -> Shape:
    return tuple(value.shape) if hasattr(value, "shape") else None


@dataclass
class Match:
    """The fate of each name. All are live names, or would be."""

    translate: Callable[[str], str]
    is_left_out: Callable[[str], bool]  # By `only`.
    is_skipped: Callable[[str], bool]  # By `only` or by `skip`.
    saved: dict[str, Any] = field(default_factory=dict)  # Without the skipped ones.
    skipped: set[str] = field(default_factory=set)
    resized: set[str] = field(default_factory=set)
    missing: list[str] = field(default_factory=list)
    unexpected: list[str] = field(default_factory=list)
    misshapen: list[str] = field(default_factory=list)
    weights: Weights = field(default_factory=Weights)  # The same under full names, for the later stages.

    def chosen(self, saved: Mapping[str, T]) -> dict[str, T]:
        """Another table of the saved module under live names, and without what is skipped."""
        live = {self.translate(name): value for name, value in saved.items()}
        return {name: value for name, value in live.items() if not self.is_skipped(name)}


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

    def is_left_out(name: str) -> bool:
        return plan.options.only is not None and not plan.only.weight(entry, name, roots)

    def is_skipped(name: str) -> bool:
        return plan.skip.weight(entry, name, roots) or name in skipped_elsewhere or is_left_out(name)

    def settle(names: list[str]) -> tuple[set[str], set[str]]:
        rename = Renames(plan.rename.rules).weights((saved_entry, entry), names, live, roots)
        sides = ({respell(rename(name), live) for name in names}, live)
        there, here = ({name for name in side if not is_skipped(name)} for side in sides)
        return there, here

    unwrap = unwrapper(saved, live, settle) if wrapped else str
    rename = plan.rename.weights((saved_entry, entry), [unwrap(name) for name in saved], live, roots)
    match = Match(lambda name: respell(rename(unwrap(name)), live), is_left_out, is_skipped)
    origins: dict[str, str] = {}
    clashes = defaultdict(list)
    for old, value in saved.items():
        name = match.translate(old)
        if name in origins:
            clashes[origins[name].rpartition(".")[0] or origins[name], old.rpartition(".")[0] or old].append(name)
        elif name != unwrap(old):
            plan.note("renamed", entry, name, f"saved as {old}", exact=True)
        origins[name], match.saved[name] = old, value
        match.weights.targets[f"{saved_entry}/{old}"] = f"{entry}/{name}"
    for (first, second), names in clashes.items():
        cure = f'remove a rule that was applied before this save, or limit one to its entry: {{"{entry}/old": "new"}}'
        plan.refuse(entry, f"would be loaded from both {first} and {second}", cure, names=names)

    names = [*live, *(name for name in match.saved if name not in live)]
    match.skipped = set(filter(is_skipped, names))
    resizable = {name for name in names if plan.resize.weight(entry, name, roots)}
    for tied in ties:
        if resizable.intersection(tied):
            resizable.update(tied)
        if not all(map(is_left_out, tied)):  # One name is enough to choose a weight.
            match.skipped.difference_update(name for name in tied if is_left_out(name))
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
    match.weights.saved.update({f"{entry}/{n}": value for n, value in match.saved.items() if hasattr(value, "shape")})
    match.weights.gone.update(f"{entry}/{name}" for name in match.saved if name not in live)
    match.weights.resized.update(f"{entry}/{name}" for name in match.resized)
    match.weights.skipped.update(f"{entry}/{n}" for n in match.skipped if n not in covered and not is_left_out(n))
    match.saved = {name: value for name, value in match.saved.items() if name not in match.skipped}
    return match


_WEIGHT_NORM = re.compile(r"(.*\.|)([^.]+)_([gv])")
_PARAMETRIZED = re.compile(r"(.*\.|)parametrizations\.([^.]+)\.original([01])")


def respell(name: str, live: Collection[str]) -> str:
    """The live spelling of a `weight_norm` parameter, which has one name as a hook and one as a parametrization."""
    if name in live:
        return name
    if old := _WEIGHT_NORM.fullmatch(name):
        other = f"{old[1]}parametrizations.{old[2]}.original{'gv'.index(old[3])}"
    elif new := _PARAMETRIZED.fullmatch(name):
        other = f"{new[1]}{new[2]}_{'gv'[int(new[3])]}"
    else:
        return name
    return other if other in live else name


def unwrapper(
    saved: Collection[str], live: Collection[str], settle: Callable[[list[str]], tuple[set[str], set[str]]]
) -> Callable[[str], str]:
    """A function that takes wrappers' segments and a needless prefix off names that another tool wrote.

    `settle` gives the saved and the live names that are left to match once the load's options are applied.
    """
    real = all_prefixes(live)

    def dropping(count: int) -> Callable[[str], str]:
        def unwrap(name: str) -> str:
            kept: list[str] = []
            segments = bare(name, keep_module=True).split(".")[count:]
            for index, segment in enumerate(segments):
                if segment != "module" or index == len(segments) - 1 or ".".join([*kept, segment]) in real:
                    kept.append(segment)
            return ".".join(kept)

        return unwrap

    shared = common_segments([bare(name, keep_module=True) for name in saved])
    best, most = dropping(0), -1
    for count in range(len(shared) + 1):
        unwrap = dropping(count)
        there, here = settle([unwrap(name) for name in saved])
        # Batch norm's counter is younger than many files, and its own hook fills it in.
        exact = all(name.endswith("num_batches_tracked") for name in there ^ here)
        if len(there & here) > most and (exact or set(shared[:count]) <= {"module"}):
            best, most = unwrap, len(there & here)
    return best
