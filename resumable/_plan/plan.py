"""The plan of a load: what differs, what does not fit, and the steps that would carry it out."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any

import torch

from .._format.lazy import LazyTensor, Transfer
from .._format.tensors import dtype_name
from .._report import Change, LoadReport
from .names import Globs, Renames, bare
from .options import Options
from .problems import Problem, argument

if TYPE_CHECKING:
    from .._kinds.optimizer.merge import GroupPlan


@dataclass
class Step:
    """A change to one entry. Nothing in it runs until the whole plan fits."""

    entry: str
    apply: Callable[[], object]
    # Allocates new memory, which is filled while the file is being verified.
    prepare: Callable[[], Sequence[Transfer]] | None = None
    # Set where `apply` runs the user's code, which may raise. Takes a backup and returns the way back to it.
    backup: Callable[[], Callable[[], object]] | None = None
    last: bool = False


@dataclass
class Weights:
    """What became of the weights, for optimizer state to follow. Names are full names."""

    targets: dict[str, str] = field(default_factory=dict)  # Live name by saved name.
    saved: dict[str, LazyTensor] = field(default_factory=dict)  # By live name, in the checkpoint's order.
    skipped: set[str] = field(default_factory=set)
    resized: set[str] = field(default_factory=set)
    gone: set[str] = field(default_factory=set)  # Saved, but not here.
    absent: set[str] = field(default_factory=set)  # Modules that the checkpoint does not have at all.

    @cached_property
    def by_short_name(self) -> dict[str, dict[str, str]]:
        """`targets` by live entry and by saved name, also without wrappers. For use once all modules are planned."""
        found: dict[str, dict[str, str]] = {}
        for old, new in self.targets.items():
            names, short = found.setdefault(new.rpartition("/")[0], {}), old.rpartition("/")[2]
            names[short] = new
            names.setdefault(bare(short), new)
        return found


class Plan:
    def __init__(self, options: Options, info: dict[str, Any] | None = None, *, foreign: bool = False) -> None:
        self.options, self.info, self.foreign = options, info or {}, foreign
        self.skip, self.resize = Globs(options.skip), Globs(options.resize)
        self.rename = Renames(options.rename)
        self.epoch: int | float | None = None  # As saved.
        self.same_on_all_ranks: set[str] = set()  # The entries that several ranks saved alike.
        self.weights = Weights()
        self.groups: dict[int, GroupPlan] = {}  # By the id of the live group.
        self.schedules: dict[int, list[Any]] = {}  # The schedulers being loaded, by the id of their optimizer.
        self.afterwards: list[Callable[[], None]] = []  # Planning that has to wait for all entries.
        self.steps: list[Step] = []
        self.problems: list[Problem] = []
        self.unused: list[str] = []  # Saved entries that the next save would not keep.
        self.warnings: list[Change] = []
        self._changes: dict[Change, None] = {}
        self._exact = True

    def release(self) -> None:
        """Drop the steps. They refer back to the plan, so their tensors would stay until cycles are next collected."""
        self.steps.clear()
        self.afterwards.clear()

    def note(self, kind: str, entry: str, name: str, detail: str, *, exact: bool = False, warn: bool = False) -> None:
        """Record a difference. `exact`: it loses nothing. `warn`: the user did not ask for it and must be told."""
        change = Change(kind, entry, name, detail)
        if warn and change not in self._changes:
            self.warnings.append(change)
        self._changes[change] = None
        self._exact &= exact

    def note_cast(self, entry: str, name: str, saved: torch.dtype, live: torch.dtype) -> None:
        if saved != live:
            safe = _holds(live, saved)
            detail = f"{dtype_name(saved)} saved, {dtype_name(live)} here" + ("" if safe else ", which loses precision")
            self.note("cast", entry, name, detail, exact=safe, warn=not safe)

    def refuse(self, entry: str, detail: str, cure: str = "", *, names: Iterable[str] = ()) -> None:
        """Record a mismatch. The default cure is to skip the entry."""
        skip = f"start it fresh with {argument('skip', entry)}"
        self.problems.append(Problem(entry, detail, cure or skip, [*names], {} if cure else {"skip": [entry]}))

    def report(self) -> LoadReport:
        return LoadReport(found=True, exact=self._exact, changes=list(self._changes))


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
