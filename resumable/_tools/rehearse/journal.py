"""The files through which a rehearsal and the script's processes talk. Imports only the standard library."""

from __future__ import annotations

import json
import os
import sys
import time
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path, PurePath
from typing import Any, NoReturn

PLAN_VARIABLE = "RESUMABLE_REHEARSAL"
HALTED = 86  # The exit status of a process that the rehearsal has ended.

Event = dict[str, Any]


@dataclass(frozen=True)
class Plan:
    """What one start of the script is to do. Steps are optimizer steps, counted from the first start."""

    scratch: str
    name: str  # Of the folder for this start's records.
    driver: int  # The id of the process that rehearses.
    after: int = 1
    steps: int | None = None  # How many to compare. None lets the first start choose.
    may_move: bool = False  # Whether the stop may move on to a checkpoint of the second epoch.
    needs: list[str] = field(default_factory=list)  # Globs. The stop's checkpoint must include one of them.
    caches: list[str] = field(default_factory=list)  # Folders in which libraries keep what they download or compile.
    project: str = ""  # The user's working folder.
    shelf: str = ""  # The folder that keeps what the script displaces.
    began: float = field(default_factory=time.time)  # The whole rehearsal, by the clock that files go by.
    allowed: list[str] = field(default_factory=list)  # Globs of the servers and programs that the script may use.
    # For a start that resumes:
    stop: int | None = None
    reference: str = ""  # The name of the start whose steps it should repeat.
    later: int | None = None  # Before which step that one last described its state.

    @property
    def out(self) -> Path:
        """What `{dir}` stands for."""
        return Path(self.scratch, "out")

    @property
    def marks(self) -> Path:
        """Where the boundary notes which files elsewhere the script has made."""
        return Path(self.scratch, "marks")

    def client_mark(self, inode: int) -> Path:
        """Tells the warden that this socket's requests are judged one by one, in the script's process."""
        return self.marks / f"socket-{inode}"

    def kept(self, stop: int) -> Path:
        """The copy of `out` as a kill at the stop would have left it."""
        return self.records / f"kept-{stop}"

    @property
    def records(self) -> Path:
        return Path(self.scratch, self.name)

    @property
    def events(self) -> Path:
        return self.records / "events"

    def steps_of(self, rank: int, name: str = "") -> Path:
        return Path(self.scratch, name or self.name, f"steps-{rank}")

    def view_of(self, rank: int, moment: str) -> Path:
        return self.records / f"{moment}-{rank}"

    def as_text(self) -> str:
        return json.dumps(asdict(self))


def is_part_of(path: str, glob: str) -> bool:
    """Whether the file, or a folder that holds it, matches."""
    return any(fnmatchcase(part.as_posix(), glob) for part in (PurePath(path), *PurePath(path).parents))


def first_event(plan: Plan) -> Event:
    """On Linux it is from the warden, the parent of all the script's processes."""
    event: Event = next(iter(Tail(plan.events)))
    return event


class Journal:
    """A process's side: it appends events to the one file that all processes of a start share."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan

    @classmethod
    def of_this_process(cls) -> Journal | None:
        """None outside a rehearsal."""
        if PLAN_VARIABLE not in os.environ:
            return None
        journal = cls(Plan(**json.loads(os.environ[PLAN_VARIABLE])))
        journal.note("started")
        return journal

    def note(self, kind: str, **details: Any) -> None:
        line = json.dumps({"kind": kind, "pid": os.getpid(), **details}) + "\n"
        with open(self.plan.events, "ab", buffering=0) as file:
            file.write(line.encode())

    def halt(self, kind: str, **details: Any) -> NoReturn:
        """Not by an exception, which the script could catch and go on from."""
        try:
            self.note(kind, **details)
            sys.stdout.flush()
            sys.stderr.flush()
        finally:
            os._exit(HALTED)


class Tail:
    """Reads a file of JSON lines as it grows."""

    def __init__(self, path: Path) -> None:
        self._path, self._offset = path, 0

    def __iter__(self) -> Iterator[Any]:
        """The whole lines that have not been read yet."""
        try:
            if os.stat(self._path).st_size == self._offset:
                return
        except FileNotFoundError:
            return
        with open(self._path, "rb") as file:
            file.seek(self._offset)
            for line in file:
                if not line.endswith(b"\n"):
                    return
                self._offset += len(line)
                yield json.loads(line)
