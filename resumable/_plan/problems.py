"""The text of a `MismatchError`: what does not fit, where, and the argument that resolves it."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from .._errors import MismatchError
from .._report import common_segments, join_name, printable
from .options import Options

_NAMES_SHOWN = 40
DISCARDS = "which discards trained weights"


@dataclass
class Problem:
    entry: str
    detail: str
    cure: str
    names: list[str] = field(default_factory=list)
    # The cure, to be merged with the others', if it is safe: it rests on evidence and discards no trained weight.
    arguments: dict[str, Any] = field(default_factory=dict)


def argument(name: str, value: str | Sequence[str] | Mapping[str, str]) -> str:
    """An argument of `load`, ready to be pasted."""
    return f"{name}={json.dumps([value] if isinstance(value, str) else value, ensure_ascii=False)}"


def mismatch_error(source: str, problems: Sequence[Problem], options: Options) -> MismatchError:
    given: dict[str, Any] = {"rename": options.rename, "resize": options.resize, "skip": options.skip}
    count = len(problems)
    lines = [f"{source} does not fit this run ({count:,} problem{'s' * (count > 1)}). Nothing was changed."]
    for problem in problems:
        lines += f"  {join_name(problem.entry, _braces(problem.names))}  {problem.detail}", f"      {problem.cure}"
    safe = [problem.arguments for problem in problems if problem.arguments]
    if len(safe) > 1 or (safe and any(given.values())):
        label = "All at once" if len(safe) == count else "The safe cures together, leaving the rest to you"
        lines.append(f"  {label}: {_merged([given, *safe])}")
    return MismatchError("\n".join(map(printable, lines)))


def _merged(cures: Sequence[Mapping[str, Any]]) -> str:
    merged: dict[str, Any] = {}
    for name, value in (pair for cure in cures for pair in cure.items()):
        old = merged.get(name, ())
        merged[name] = {**dict(old), **value} if name == "rename" else list(dict.fromkeys([*old, *value]))
    return ", ".join(argument(name, value) for name, value in merged.items() if value)


def _braces(names: Sequence[str]) -> str:
    if len(names) < 2:
        return "".join(names)
    prefix = ".".join(common_segments(names))
    start = len(prefix) + bool(prefix)
    more = [f"... {len(names) - _NAMES_SHOWN:,} more"] * (len(names) > _NAMES_SHOWN)
    return f"{names[0][:start]}{{{','.join([*(name[start:] for name in names[:_NAMES_SHOWN]), *more])}}}"


def describe_shapes(saved: Sequence[int], live: Sequence[int]) -> str:
    if len(saved) == len(live) > 0 and tuple(saved[1:]) == tuple(live[1:]):
        return f"{saved[0]} rows saved, {live[0]} here"
    return f"shape {list(saved)} saved, {list(live)} here"


def other_shape(
    entry: str, glob: str, names: list[str], shapes: Sequence[tuple[Sequence[int], Sequence[int]]]
) -> Problem:
    """For the weights that `glob` names, with the saved and the live shape of each."""
    details = list(dict.fromkeys(describe_shapes(*pair) for pair in shapes))
    detail = "; ".join(details[:4]) + "; ..." * (len(details) > 4)
    skip = f"start it fresh, {DISCARDS}, with {argument('skip', glob)}"
    resize = argument("resize", glob)
    if any(len(saved) != len(live) for saved, live in shapes):
        return Problem(entry, detail, f"resize cannot change the number of dimensions; {skip}", names)
    if any(was > now for saved, live in shapes for was, now in zip(saved, live, strict=True)):
        return Problem(entry, detail, f"keep only the overlap, {DISCARDS}, with {resize}, or {skip}", names)
    return Problem(entry, detail, f"keep the overlap with {resize}, or {skip}", names, {"resize": [glob]})
