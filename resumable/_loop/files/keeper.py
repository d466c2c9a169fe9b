"""What looks after a script's files while its loop runs. The writes of repeated statements are in `repeat.py`."""

from __future__ import annotations

import os
import shutil
import sys
import time
from collections.abc import Collection, Iterable, Mapping
from functools import cache, partial
from typing import Any

from ..._distributed.group import Group
from ..._storage import Location
from .appends import Appends
from .handles import lengths_of
from .journal import JOURNAL, place_to_keep
from .later import LaterFiles
from .names import WEIGHTS, Texts, is_named_like_a_log
from .nearby import folders_around, local_folder, times_around
from .removed import Removed
from .reopened import Reopened, skip_header
from .repeat import NotPutBack
from .resets import ResetFiles
from .stand_ins import Name, StandIns, calling_frame
from .writers import OPEN, WRITERS, file_at, is_done_already, paths_changed

_NOTES = ".written"
_WRITING = frozenset("wax+")
_REMOVING = ("remove", "unlink", "rmdir", "rmtree")
_MOVING, _LINKING = ("rename", "replace"), ("link", "symlink")


class Keeper:
    def __init__(self, location: Location, group: Group, texts: Texts) -> None:
        self._group, self._around = group, folders_around(location)
        self._place_to_keep = partial(place_to_keep, local_folder(location, JOURNAL))
        self._times, folder = times_around(self._around), local_folder(location, _NOTES)
        self._resets, self._reopened = ResetFiles(location, self._around, self._times, cache(texts)), Reopened()
        self._appends = Appends(folder, group, self._around)
        self._removed = Removed(folder / f"removed.{group.rank}")
        self.later = LaterFiles(folder, group.rank, self._around)
        self._stand_ins: StandIns | None = None
        self._stale_and_read: list[str] = []

    def put_back(self, saved: Mapping[str, Any]) -> list[NotPutBack]:
        """On all ranks, after the first load. `saved` is empty in a new run."""
        written = saved.get("files", {}).get("written", ())
        back, left = self._removed.put_back(written, saved.get("time", 0.0), self._set_aside)
        self.later.find(saved, times_around(self._around) if back else self._times)
        left += self._resets.fill(saved.get("logs", {}), self._place_to_keep, self._group) if saved else []
        ends = saved.get("ends", {}) if saved else None
        return left + self._group.agree(partial(self._appends.take_out, ends, self._place_to_keep))

    def begin(self, saved: Mapping[str, Any], lent: Collection[str] = ()) -> list[NotPutBack]:
        """Once no statement is being repeated. Gives the later files that the system cannot watch."""
        if self._stand_ins is not None:
            return []
        self._reopened.begin(saved.get("open", {}))
        self._appends.follow_open_logs()
        changing = {name: partial(self._change, name) for name in WRITERS if name != ("torch", "save")}
        self._stand_ins = StandIns({OPEN: self._open, **changing})  # torch.save calls another of these.
        why = "is of a later step than the checkpoint, and this system cannot tell whether it is read back"
        unwatched = self.later.begin(as_saved={*lent, *self._resets.filled, *self._appends.cut, *self._appends.stale})
        return [NotPutBack(path, why, is_loss=False) for path in unwatched]

    def _change(self, name: Name, function: Any, /, *arguments: Any, **options: Any) -> Any:
        if not ((paths := paths_changed(name, arguments, options)) and calling_frame()):
            return function(*arguments, **options)
        going = len(paths) if name[1] in _REMOVING else len(paths) // 2 if name[1] in _MOVING else 0
        for path in filter(self.later.was_saved, filter(WEIGHTS.search, paths[:going])):
            self._removed.keep(path)
        if name[1] in _LINKING and self.later.is_in_the_way(paths[0]):
            self._set_aside(paths[0])
        moves_a_folder = name[1] in _MOVING and os.path.isdir(paths[0])
        if moves_a_folder and os.path.isdir(paths[going]) and self.later.takes_as_done(paths[going]):
            self._set_aside(paths[going])
        for path in paths[going:]:
            self.later.note(path)
        if self.later.takes_as_done(paths[0]) and is_done_already(function, paths[0]):
            return None
        return function(*arguments, **options)

    def _set_aside(self, path: str) -> None:
        """What the killed run had made after its save, and is now in the way."""
        shutil.move(path, self._place_to_keep(path))

    def _open(self, function: Any, /, file: Any, mode: Any = "r", *rest: Any, **options: Any) -> Any:
        writes = not _WRITING.isdisjoint(str(mode))
        is_of_note = (writes or self._appends.stale) and not options.get("opener")
        if not (is_of_note and (paths := file_at(file)) and calling_frame()):
            return function(file, mode, *rest, **options)
        open_it = partial(function, file, mode, *rest, **options)
        if not writes:
            self._stale_and_read += self._appends.stale.intersection(paths)
            return open_it()
        if "x" in mode and self.later.is_in_the_way(paths[0]):
            self._set_aside(paths[0])
        self.later.note(path := paths[0])
        if "r" not in mode:  # This library may read it now.
            self.later.unwatch(path)
        is_new = not os.path.exists(path)
        opened, header = self._reopened.open(file, mode, open_it, self._place_to_keep)
        if "w" in mode:
            self._appends.forget(path)
        elif "a" in mode and is_named_like_a_log(path) and not isinstance(sys.exc_info()[1], Exception):
            self._appends.follow(opened, path, is_new=is_new)  # A note of an error is meant for the next start.
        if header:
            skip_header(opened, header)
        return opened

    def used(self) -> list[str]:
        """Between iterations: the files with something of a later step, which have just been read."""
        if not (self._stale_and_read or self.later.is_watching):
            return []
        stale, self._stale_and_read = self._stale_and_read, []
        self._appends.stale.difference_update(stale)
        return list(dict.fromkeys([*self.later.read_back(), *stale]))

    def stored(self, values: Iterable[Any], dead: Iterable[Any]) -> dict[str, Any]:
        """At a save, what a resume goes by. `values` are those of all variables, the `dead` ones too."""
        self._removed.save()
        ends, open_logs = self._appends.save(), self._reopened.save(dead)
        lengths = {key: log.length for key, log in open_logs.items()} | lengths_of(values)
        nearby = times_around(self._around)
        logs, files = self._resets.save(nearby), self.later.stored(nearby)
        listed = {key: list(log) for key, log in open_logs.items()}
        return {"ends": ends, "open": listed, "lengths": lengths, "logs": logs, "files": files, "time": time.time()}

    def end(self) -> None:
        if self._stand_ins is not None:
            self._stand_ins.stop()
        for part in (self.later, self._appends, self._removed, self._resets):
            part.end()
