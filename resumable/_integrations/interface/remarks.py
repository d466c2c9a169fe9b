"""What a job leaves in a checkpoint for the next one to know."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import asdict
from functools import cache
from typing import Any

from ..._report import Change, Kind
from .decision import Decision
from .values import Path, label

# Plain data, and part of the stored format. Each has some of: a `change` and whether it `spoils`; the `path` of a value
# that is left, and the `time` that it holds, or the `limits` against which it had counted, and `by` whom.
Remark = dict[str, Any]


def telling(kind: Kind, entry: str, name: str, detail: str, spoils: bool) -> Remark:
    return {"change": asdict(Change(kind, entry, name, detail)), "spoils": spoils}


def leaving(kind: Kind, path: Path, detail: str, *, spoils: bool) -> Remark:
    return telling(kind, path[0], label(path), detail, spoils) | {"path": list(path)}


def stopper_of(budget: Remark) -> str:
    return str(budget.get("by", budget["path"][0]))


def without_raised_budgets(remarks: Iterable[Remark], owners: Mapping[str, Any]) -> list[Remark]:
    """A limit whose callback is gone counts as turned off."""
    decision_of = cache(lambda name: Decision(name, owners))

    def is_raised(budget: Remark) -> bool:
        return (name := stopper_of(budget)) not in owners or decision_of(name).has_raised(budget["limits"])

    return [it for it in remarks if "limits" not in it or not is_raised(it)]
