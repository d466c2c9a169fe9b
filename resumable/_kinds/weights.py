"""The result of a load's first stage, which optimizer state and copies of the weights follow."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field, fields
from functools import cached_property

from torch import Tensor

from .._format.lazy import LazyTensor
from .._plan.names import bare


@dataclass(frozen=True)
class Weights:
    """What becomes of the weights. Names are full names."""

    targets: dict[str, str] = field(default_factory=dict)  # Live name by saved name.
    saved: dict[str, LazyTensor] = field(default_factory=dict)  # By live name, in the checkpoint's order.
    written: dict[str, tuple[Tensor, LazyTensor | Tensor]] = field(default_factory=dict)  # Live tensor, new value.
    skipped: set[str] = field(default_factory=set)
    resized: set[str] = field(default_factory=set)
    gone: set[str] = field(default_factory=set)  # Saved, but not here.

    @classmethod
    def join(cls, parts: Iterable[Weights]) -> Weights:
        whole = cls()
        for part in parts:
            for table in fields(cls):
                getattr(whole, table.name).update(getattr(part, table.name))
        return whole

    @cached_property
    def by_short_name(self) -> dict[str, dict[str, str]]:
        """`targets` by live entry and by saved name, also without wrappers."""
        found: dict[str, dict[str, str]] = {}
        for old, new in self.targets.items():
            names, short = found.setdefault(new.rpartition("/")[0], {}), old.rpartition("/")[2]
            names[short] = new
            names.setdefault(bare(short), new)
        return found
