"""A plan: what differs, what does not fit, and the steps that would carry a load out."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import torch

from .._format.lazy import Transfer
from .._format.snapshot import Saved
from .._format.tensors import dtype_name
from .._report import Change, Kind, LoadReport
from .names import Globs, Renames
from .options import Options
from .problems import Problem, argument


@dataclass(frozen=True)
class Binding:
    """What a live entry is loaded from."""

    name: str  # In the checkpoint.
    saved: Saved
    joined: bool = False  # It was put together from several of another tool's state dicts.
    left_out: frozenset[str] = frozenset()  # Live weights that the file omits by design, as an adapter does its base.


@dataclass(frozen=True)
class Step:
    """A change to one entry. Nothing in it runs until the whole plan fits."""

    entry: str
    apply: Callable[[], object]
    # Allocates new memory, which is filled while the file is being verified.
    prepare: Callable[[], Sequence[Transfer]] | None = None
    # Takes back what `prepare` did to live objects, if the load goes no further.
    abandon: Callable[[], object] | None = None
    # Set where `apply` runs the user's code, which may raise. Takes a backup and returns what undoes the step.
    backup: Callable[[], Callable[[], object]] | None = None
    last: bool = False


class Plan:
    """Each stage of a load writes a plan of its own, and no other stage reads it. `join` makes them one."""

    def __init__(self, options: Options) -> None:
        self.options = options
        self.skip, self.resize, self.rename = Globs(options.skip), Globs(options.resize), Renames(options.rename)
        self.only = Globs(options.only or ())
        self.restored: dict[str, str] = {}  # The saved name of each entry that is loaded.
        self.steps: list[Step] = []
        self.problems: list[Problem] = []
        self.unused: list[str] = []  # Saved entries that the next save would not keep.
        self.changes: dict[Change, bool] = {}  # With whether the user must be warned of it.
        self.spoiling: set[Change] = set()  # Those that make the load inexact.
        self.exact = True

    @classmethod
    def join(cls, *parts: Plan) -> Plan:
        """The parts give up their steps, which refer back to them and would keep tensors alive in a cycle."""
        whole = cls(parts[0].options)
        for part in parts:
            whole.steps += part.steps
            part.steps = []
            whole.problems += part.problems
            whole.restored |= part.restored
            whole.unused += part.unused
            whole.changes |= part.changes
            whole.spoiling |= part.spoiling
            whole.exact &= part.exact
            whole.skip.used |= part.skip.used
            whole.resize.used |= part.resize.used
            whole.rename.used |= part.rename.used
        return whole

    @property
    def warnings(self) -> list[Change]:
        return [change for change, warn in self.changes.items() if warn]

    def note(self, kind: Kind, entry: str, name: str, detail: str, *, exact: bool = False, warn: bool = False) -> None:
        """Record a difference. `exact`: it loses nothing. `warn`: the user did not ask for it and must be told."""
        self.changes.setdefault(Change(kind, entry, name, detail), warn)
        self.exact &= exact
        if not exact:
            self.spoiling.add(Change(kind, entry, name, detail))

    def note_cast(self, entry: str, name: str, saved: torch.dtype, live: torch.dtype, *, trained: bool = False) -> None:
        """A `trained` tensor goes on in other arithmetic, even if its value is whole."""
        if saved != live:
            safe = _holds(live, saved)
            detail = f"{dtype_name(saved)} saved, {dtype_name(live)} here" + ("" if safe else ", which loses precision")
            self.note("cast", entry, name, detail, exact=safe and not trained, warn=not safe)

    def refuse(self, entry: str, detail: str, cure: str = "", *, names: Iterable[str] = ()) -> None:
        """Record a mismatch. The default cure is to skip the entry."""
        skip = f"start it fresh with {argument('skip', entry)}"
        self.problems.append(Problem(entry, detail, cure or skip, [*names], {} if cure else {"skip": [entry]}))

    def note_unused(self, entry: str, detail: str = "", *, warn: bool = False) -> None:
        detail = detail or "only in the checkpoint; register an entry of this name to load it"
        self.note("unused", entry, "", detail, warn=warn)
        self.unused.append(entry)

    def report(self) -> LoadReport:
        return LoadReport(found=True, exact=self.exact, changes=list(self.changes))


def _holds(live: torch.dtype, saved: torch.dtype) -> bool:
    """Whether every value of the saved dtype is a value of the live one."""
    if saved == torch.bool:
        return True
    if live == torch.bool or (saved.is_complex and not live.is_complex):
        return False
    real = [dtype.is_floating_point or dtype.is_complex for dtype in (live, saved)]
    if all(real):
        return torch.finfo(live).eps <= torch.finfo(saved).eps and torch.finfo(live).max >= torch.finfo(saved).max
    if real[0]:
        return torch.iinfo(saved).max * torch.finfo(live).eps <= 2
    here, there = torch.iinfo(live), None if real[1] else torch.iinfo(saved)
    return there is not None and here.min <= there.min and here.max >= there.max
