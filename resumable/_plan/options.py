"""The arguments of a load."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, TypedDict

Prefer = Literal["auto", "checkpoint", "code"]
Order = Sequence[str] | Mapping[str, Sequence[str]]


class LoadOptions(TypedDict, total=False):
    """The keywords of `ResumableState.load`, for the functions that pass them on."""

    strict: bool
    rename: Mapping[str, str] | None
    resize: Iterable[str]
    skip: Iterable[str]
    only: Iterable[str] | None
    prefer: Prefer
    order: Order | None
    missing_ok: bool
    dry_run: bool


@dataclass(frozen=True)
class Options:
    strict: bool = True
    rename: Mapping[str, str] = field(default_factory=dict)
    resize: tuple[str, ...] = ()
    skip: tuple[str, ...] = ()
    only: tuple[str, ...] | None = None
    prefer: Prefer = "auto"
    order: Order | None = None
    missing_ok: bool = False
    dry_run: bool = False
    weights_only: bool = False  # For `Run.resume(init=...)`; not an argument of `load`.
    ignore: tuple[str, ...] = ()  # The engine's; not an argument of `load`.
    keeps_new: bool = False  # For a trainer, whose first hooks may make objects that the saved run did not have.
    preloaded: frozenset[str] = frozenset()  # The names that a trainer's own load has set, so that the code has not.
    # For a trainer that loads in two stages, before and after its first hooks.
    other_stage: tuple[str, ...] = ()  # The entries that the other stage loads. What differs in them here stays.
    is_first_stage: bool = False  # Variables, and the notes on all attributes, are left to the second.

    @classmethod
    def parse(cls, *, rename: Any = None, resize: Any = (), skip: Any = (), only: Any = None, **others: Any) -> Options:
        """Check what a user passed, before any file is opened."""
        rename = {} if rename is None else rename
        if not isinstance(rename, Mapping) or not all(isinstance(x, str) for pair in rename.items() for x in pair):
            raise TypeError(f'rename maps saved names to live ones, as in rename={{"fc2": "body"}}; got {rename!r}.')
        rules = {_leading(source): _leading(target) for source, target in rename.items()}
        only = None if only is None else parse_globs("only", only)
        if only == ():
            raise ValueError("only is empty, so nothing would be loaded. Name an entry or a weight, or leave it out.")
        options = cls(
            rename=rules, only=only, resize=parse_globs("resize", resize), skip=parse_globs("skip", skip), **others
        )
        if options.prefer not in ("auto", "checkpoint", "code"):
            raise ValueError(f'prefer must be "auto", "checkpoint" or "code", not {options.prefer!r}.')
        for names in options.order.values() if isinstance(options.order, Mapping) else [options.order or []]:
            if isinstance(names, str) or not isinstance(names, Sequence) or not all(isinstance(n, str) for n in names):
                raise TypeError("order is a flat list of parameter names, or a dict of such lists by optimizer entry.")
        return options


def _leading(segments: str) -> str:
    return segments.removesuffix(".*").rstrip(".")


def parse_globs(argument: str, value: Any) -> tuple[str, ...]:
    globs = tuple(value) if isinstance(value, Iterable) and not isinstance(value, str) else (value,)
    if value is None:
        return ()
    if not all(isinstance(glob, str) for glob in globs):
        raise TypeError(f'{argument} takes globs, as in {argument}=["head.*"]; got {value!r}.')
    return globs
