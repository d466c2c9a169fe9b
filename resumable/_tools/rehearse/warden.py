"""The parent of the script, on Linux: it judges every system call that changes a file, whichever program makes it.

It is a process of its own, which imports only the standard library, and runs until the rehearsal kills it.
"""

from __future__ import annotations

import errno
import json
import os
import queue
import select
import signal
import subprocess
import threading
import traceback
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from . import files
from .boundary import Boundary, followed, unfollowed
from .journal import HALTED, PLAN_VARIABLE, Journal, Plan, Tail
from .syscalls import CHANGING, Call, Listener, adopt_orphans

_CANNOT_RUN = 126  # As a shell's exit status.
_POLL_SECONDS = 1.0


class _Refused(Exception):
    def __init__(self, deed: str, path: Path) -> None:
        self.deed, self.path = deed, path


class _Warden:
    def __init__(self, journal: Journal) -> None:
        self._journal, self._events = journal, Tail(journal.plan.events)
        self._boundary = Boundary(journal.plan, self._is_training, self._refuse)
        self._trains: dict[int, bool] = {}  # By the id of each Python process.
        self._caller = 0  # The thread whose call is being judged.
        self._denied: set[Path] = set()

    def answer(self, listener: Listener, call: Call) -> None:
        self._caller = call.thread
        try:
            error = self._judge(call)
        except _Refused as refusal:  # Without an answer, the caller waits for its kill.
            self._journal.note("refused", deed=refusal.deed, path=str(refusal.path))
        except OSError as failure:  # What cannot be judged does not happen.
            listener.answer(call, failure.errno or errno.EACCES)
        else:
            listener.answer(call, error)

    def _judge(self, call: Call) -> int:
        """The error that it is to fail with, or 0."""
        kind, boundary = call.kind, self._boundary
        if kind == "open":
            return self._open(followed(call.path()), call.flags())
        if kind in ("creat", "truncate"):
            boundary.write(followed(call.path()))
        elif kind == "mkdir":
            boundary.make_folder(unfollowed(call.path()))
        elif kind == "unlink":
            boundary.remove(unfollowed(call.path()))
        elif kind == "symlink":
            new = unfollowed(call.new_path())
            boundary.link(new.parent / call.text(0), new, is_hard=False)
        elif kind == "link":
            boundary.link(followed(call.path()), unfollowed(call.new_path()), is_hard=True)
        else:
            boundary.move(unfollowed(call.path()), unfollowed(call.new_path()))
        return 0

    def _open(self, path: Path, flags: int) -> int:
        """SQLite asks to write even if it will only read, and makes do without. So such a call only fails."""
        if not flags & CHANGING:
            return 0
        try:
            self._boundary.write(path)
        except _Refused:
            may_only_read = flags & (os.O_RDWR | os.O_TRUNC | os.O_APPEND) == os.O_RDWR
            if not may_only_read or files.is_checkpoint(path):
                raise
            if path not in self._denied:
                self._denied.add(path)
                self._journal.note("denied", path=str(path))
            return errno.EROFS
        return 0

    def _refuse(self, deed: str, path: Path) -> NoReturn:
        raise _Refused(deed, path)

    def _is_training(self) -> bool:
        """A program, or a forked worker, does if the Python process above it does."""
        for event in self._events:
            if event["kind"] in ("started", "training"):
                self._trains[event["pid"]] = event["kind"] == "training"
        process, parent = _ids(self._caller)
        while process not in self._trains and os.getpid() not in (process, parent):
            try:
                process, parent = _ids(parent)
            except OSError:  # It has just ended.
                break
        return self._trains.get(process, any(self._trains.values()))


def _ids(thread: int) -> tuple[int, int]:
    """Of its process, and of that one's parent."""
    fields = dict(line.split(b":", 1) for line in Path(f"/proc/{thread}/status").read_bytes().splitlines())
    return int(fields[b"Tgid"]), int(fields[b"PPid"])


def _keep_watch(journal: Journal, listeners: queue.SimpleQueue[Listener | None], scripts: list[int]) -> None:
    """If the rehearsal itself is killed, the script goes with it."""
    try:
        parent, warden, listener = os.getppid(), _Warden(journal), listeners.get()
        while os.getppid() == parent:
            is_called = select.select([listener] if listener else [], [], [], _POLL_SECONDS)[0]
            if listener and is_called and (call := listener.receive()):
                warden.answer(listener, call)
    except Exception:
        traceback.print_exc()
    finally:
        with suppress(OSError, IndexError):
            os.killpg(scripts[0], signal.SIGKILL)
        os._exit(HALTED)


def main(command: list[str]) -> None:
    journal = Journal(Plan(**json.loads(os.environ[PLAN_VARIABLE])))
    listeners: queue.SimpleQueue[Listener | None] = queue.SimpleQueue()
    scripts: list[int] = []
    # Started first, so that its own calls are not held.
    threading.Thread(target=_keep_watch, args=(journal, listeners, scripts)).start()
    adopt_orphans()
    try:
        listeners.put(Listener())
    except OSError as error:
        listeners.put(None)
        journal.note("unwatched", reason=str(error))
    try:
        script = subprocess.Popen(command, start_new_session=True)
    except OSError as error:
        print(error, flush=True)
        os._exit(_CANNOT_RUN)
    scripts.append(script.pid)
    with suppress(ChildProcessError):
        while True:
            child, status = os.wait()
            if child == script.pid:
                journal.note("ended", status=os.waitstatus_to_exitcode(status))
