"""What a checkpoint records about its place in a run."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from .._plan.options import Options


@dataclass(frozen=True)
class Applied:
    """The `rename` and `skip` that a run has been through. Repeated, they would undo what it has learnt since."""

    rename: frozenset[tuple[str, str]] = frozenset()
    skip: frozenset[str] = frozenset()

    @classmethod
    def of(cls, notes: Mapping[str, Any]) -> Applied:
        return cls(frozenset(map(tuple, notes.get("rename", ()))), frozenset(notes.get("skip", ())))

    def as_notes(self) -> dict[str, Any]:
        return {"rename": sorted(map(list, self.rename)), "skip": sorted(self.skip)}

    def including(self, options: Options) -> Applied:
        return Applied(self.rename.union(options.rename.items()), self.skip.union(options.skip))

    def remainder(self, options: Options) -> Options:
        rename = dict(rule for rule in options.rename.items() if rule not in self.rename)
        return replace(options, rename=rename, skip=tuple(glob for glob in options.skip if glob not in self.skip))
