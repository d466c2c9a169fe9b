"""What a job leaves in a checkpoint for the next one to know."""

from __future__ import annotations

import json
import uuid
from collections.abc import Iterable, Mapping
from contextlib import closing, suppress
from dataclasses import asdict
from functools import cache
from typing import Any

from ..._distributed.group import Group
from ..._errors import warn
from ..._report import Change, Kind
from ..._storage import Location, locate
from .decision import Decision
from .values import Path, label

# Plain data, and part of the stored format. Each has some of: a `change` and whether it `spoils`; the `path` of a value
# that is left, and the `time` that it holds, or the `limits` against which it had counted, and `by` whom; a `setting`
# of the trainer that is left; the name of the `save` and the `rank`, for a postscript.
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


class Postscript:
    """The remarks on a stop that came after the job's last save. Each rank puts its own into a file beside that."""

    def __init__(self, ranks: Group) -> None:
        self._ranks, self._job = ranks, uuid.uuid4().hex
        self._folder = ""
        self._save: str | None = None  # The last one's name.
        self._earlier: list[Remark] = []  # What other jobs have added to it.

    def anchor(self, step: int) -> Remark:
        """It goes into each checkpoint, so that a postscript is never taken for another's."""
        return {"save": f"{self._job}/{step}", "rank": self._ranks.rank}

    def follow(self, folder: str, step: int) -> None:
        self._folder, self._save, self._earlier = folder, self.anchor(step)["save"], []

    def completed(self, remarks: list[Remark], folder: str) -> list[Remark]:
        """A checkpoint's remarks with its postscripts. It counts as this job's last until that saves."""
        saves = {it["rank"]: it["save"] for it in remarks if "save" in it}
        added = self._ranks.on_first_rank(lambda: {rank: _read(folder, rank, save) for rank, save in saves.items()})
        self._folder, self._save = folder, saves.get(self._ranks.rank)
        self._earlier = added.get(self._ranks.rank) or []
        later = [it for rank, some in added.items() for it in ([_damaged(folder, rank)] if some is None else some)]
        explained = [it["path"] for it in later if "path" in it]
        return [*(it for it in remarks if "time" in it or it.get("path") not in explained), *later]

    @property
    def is_possible(self) -> bool:
        return self._save is not None

    def write(self, remarks: list[Remark]) -> None:
        all_of_them = [*self._earlier, *(it for it in remarks if it not in self._earlier)]
        data = json.dumps({"save": self._save, "remarks": all_of_them}).encode()
        try:
            if locate(self._folder).is_dir():  # The trainer may have deleted it.
                with _file(self._folder, self._ranks.rank).create(size=len(data), durable=True) as write:
                    write(data)
        except Exception as error:  # Only the trainer's own plug-in may be able to reach the folder.
            warn(f"The next job may stop where this one has, since the stop cannot be noted. {error}")


def _file(folder: str, rank: int) -> Location:
    return locate(folder).child(f".resumable-stop-{rank}.json")


def _read(folder: str, rank: int, save: str) -> list[Remark] | None:
    """None if it is damaged."""
    with suppress(Exception), closing(_file(folder, rank).open()) as source:
        data = source.read(0, source.size)
        try:
            postscript = json.loads(data)
            return list(postscript["remarks"]) if postscript["save"] == save else []
        except (ValueError, LookupError, TypeError):
            return None
    return []


def _damaged(folder: str, rank: int) -> Remark:
    detail = f"its note is damaged, so this job may stop there too, and the next will go on: {_file(folder, rank)}"
    return telling("stopped", "", "an unknown callback", detail, spoils=False)
