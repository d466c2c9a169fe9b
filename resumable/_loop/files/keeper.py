"""What looks after a script's files while its loop runs. The writes of repeated statements are in `repeat.py`."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Collection, Iterable, Mapping
from functools import cache, partial
from pathlib import Path
from typing import Any

from ..._distributed.group import Group
from ..._graph import is_users
from ..._storage import Location
from .appends import Appends
from .handles import lengths_of
from .later import LaterFiles
from .names import TEXT_LOG, Texts
from .nearby import folders_around, local_folder, times_around
from .repeat import NotPutBack
from .resets import ResetFiles
from .stand_ins import StandIns, calling_frame
from .writers import MAKERS, OPEN, file_at, paths_changed

_NOTES = ".written"


class Keeper:
    """`texts` gives those that the script holds."""

    def __init__(self, location: Location, group: Group, texts: Texts) -> None:
        self._group, self._around = group, folders_around(location)
        self._times, folder, texts = times_around(self._around), local_folder(location, _NOTES), cache(texts)
        self._resets = ResetFiles(location, self._around, self._times, texts)
        self._appends, self.later = Appends(folder, group, texts), LaterFiles(folder, self._around)
        self._stand_ins: StandIns | None = None
        self._stale_and_read: list[str] = []

    def put_back(self, saved: Mapping[str, Any], place_to_keep: Callable[[str], Path]) -> list[NotPutBack]:
        """On all ranks, after the first load. `saved` is empty in a new run."""
        self.later.find(saved, self._times)
        left = self._resets.fill(saved.get("logs", {}), place_to_keep, self._group) if saved else []
        ends = saved.get("ends", {}) if saved else None
        return left + self._group.agree(partial(self._appends.take_out, ends, place_to_keep))

    def begin(self, lent: Collection[str] = ()) -> list[NotPutBack]:
        """Once no statement is being repeated. Gives the later files that the system cannot watch."""
        if self._stand_ins is not None:
            return []
        self._appends.follow_open_logs()
        self._stand_ins = StandIns({OPEN: self._open, **{name: partial(self._make, name) for name in MAKERS}})
        self.later.forgive()
        as_saved = {*lent, *self._resets.filled, *self._appends.cut}
        why = "is of a later step than the checkpoint, and this system cannot tell whether it is read back"
        unwatched = self.later.watch(path for path in self.later.paths if path not in as_saved)
        return [NotPutBack(path, why, is_loss=False) for path in unwatched]

    def _make(self, name: tuple[str, str], function: Any, /, *arguments: Any, **options: Any) -> Any:
        if (paths := paths_changed(name, arguments, options)) and calling_frame():
            self.later.note(paths[len(paths) // 2])  # Of a move, that is where it goes.
        return function(*arguments, **options)

    def _open(self, function: Any, /, file: Any, mode: Any = "r", *rest: Any, **options: Any) -> Any:
        open_it, writes = partial(function, file, mode, *rest, **options), not set(str(mode)).isdisjoint("wax+")
        is_of_note = (writes or self._appends.stale) and not options.get("opener")
        if not (is_of_note and (paths := file_at(file)) and (frame := calling_frame())):
            return open_it()
        if not writes:
            self._stale_and_read += self._appends.stale.intersection(paths)
            return open_it()
        self.later.note(path := paths[0])
        is_new, opened = not os.path.exists(path), open_it()
        if "a" in mode and (is_users(frame.f_code) or TEXT_LOG.search(path)):  # A library may keep an index of another.
            self._appends.follow(opened, path, is_new=is_new)
        return opened

    def used(self) -> list[str]:
        """Between iterations: the files with something of a later step, which the script has just gone by."""
        stale, self._stale_and_read = self._stale_and_read, []
        self._appends.stale.difference_update(stale)
        return list(dict.fromkeys([*self.later.used(), *stale]))

    def stored(self, values: Iterable[Any]) -> dict[str, Any]:
        """At a save, what a resume goes by. `values` are those of the script's variables."""
        ends, lengths, nearby = self._appends.save(), lengths_of(values), times_around(self._around)
        logs, files = self._resets.save(nearby), self.later.stored(nearby)
        return {"ends": ends, "lengths": lengths, "logs": logs, "files": files, "time": time.time()}

    def end(self) -> None:
        if self._stand_ins is not None:
            self._stand_ins.stop()
        self.later.end()
        self._appends.end()
        self._resets.end()
