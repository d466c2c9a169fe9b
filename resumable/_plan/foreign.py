"""Finding the live entries among the top-level values of another tool's checkpoint."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from .._format.snapshot import Saved
from .plan import Plan


@dataclass(frozen=True)
class Wanted:
    """A live entry, described."""

    kind: str  # As in `Saved.kind`.
    # A module's weights by name, or an optimizer's parameters by full name, with their shapes where known.
    shapes: Mapping[str, tuple[int, ...] | None]
    placeholder: bool = False  # The entry is None.


def claim(plan: Plan, found: Mapping[str, Saved], wanted: Mapping[str, Wanted]) -> dict[str, tuple[str, Saved]]:
    """By live entry name, what it is loaded from and the name that has in the file. `rename` is already applied.

    A claimed value stays a `SavedValue`, which the entry interprets. Of the unclaimed, a `SavedValue` or a
    `SavedHistory` becomes an entry, and any other kind is listed as unused.
    """
    return {name: (name, saved) for name, saved in found.items()}
