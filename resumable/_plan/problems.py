"""The text of a `MismatchError`: what does not fit, where, and the argument that resolves it."""

from __future__ import annotations

import difflib
import glob
import json
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from .._errors import MismatchError
from .._report import common_segments, join_name, printable
from .names import prefixes

_NAMES_SHOWN = 40


@dataclass
class Problem:
    entry: str
    detail: str
    cure: str
    names: list[str] = field(default_factory=list)
    arguments: dict[str, Any] = field(default_factory=dict)  # The likeliest cure, to be merged with the others'.


def argument(name: str, value: str | Sequence[str] | Mapping[str, str]) -> str:
    """An argument of `load`, ready to be pasted."""
    return f"{name}={json.dumps([value] if isinstance(value, str) else value, ensure_ascii=False)}"


def mismatch_error(source: str, problems: Sequence[Problem], given: Mapping[str, Any]) -> MismatchError:
    """`given` holds the `rename`, `resize` and `skip` of this load, which a combined cure must keep."""
    count = len(problems)
    lines = [f"{source} does not fit this run ({count:,} problem{'s' * (count > 1)}). Nothing was changed."]
    for problem in problems:
        lines += f"  {join_name(problem.entry, _braces(problem.names))}  {problem.detail}", f"      {problem.cure}"
    if (count > 1 or any(given.values())) and all(problem.arguments for problem in problems):
        merged: dict[str, Any] = {}
        for name, value in [*given.items(), *(pair for problem in problems for pair in problem.arguments.items())]:
            old = merged.get(name, ())
            merged[name] = {**dict(old), **value} if name == "rename" else list(dict.fromkeys([*old, *value]))
        lines.append("  All at once: " + ", ".join(argument(name, value) for name, value in merged.items() if value))
    return MismatchError("\n".join(map(printable, lines)))


def _braces(names: Sequence[str]) -> str:
    if len(names) < 2:
        return "".join(names)
    prefix = ".".join(common_segments(names))
    start = len(prefix) + bool(prefix)
    more = [f"... {len(names) - _NAMES_SHOWN:,} more"] * (len(names) > _NAMES_SHOWN)
    return f"{names[0][:start]}{{{','.join([*(name[start:] for name in names[:_NAMES_SHOWN]), *more])}}}"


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


def describe_shapes(saved: Sequence[int], live: Sequence[int]) -> str:
    if len(saved) == len(live) > 0 and tuple(saved[1:]) == tuple(live[1:]):
        return f"{saved[0]} rows saved, {live[0]} here"
    return f"shape {list(saved)} saved, {list(live)} here"
