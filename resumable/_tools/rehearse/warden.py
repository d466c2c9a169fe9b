"""The parent of the script, on Linux: it judges each system call that changes a file or connects, in any program.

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
import time
import traceback
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from . import copies, files, peers
from .boundary import Boundary, followed, unfollowed
from .journal import HALTED, PLAN_VARIABLE, Journal, Plan, Tail
from .logs import Logs
from .servers import is_allowed, is_changing_command, joined, without_a_warden
from .syscalls import CHANGING, Call, Listener, adopt_orphans

_CANNOT_RUN = 126  # As a shell's exit status.
_POLL_SECONDS, _ENDING_SECONDS = 1.0, 10.0
_DNS_PORT = 53
_SYSTEMS_SOCKETS = ("/run/", "/dev/", "/var/lib/")  # Such as those that find a user or a host by name.
_FORKED_WITHOUT_EXEC = 0x40  # Among the flags of a process.


class _Refused(Exception):
    def __init__(self, deed: str, path: Path | str, server: str = "") -> None:
        self.deed, self.path, self.server = deed, path, server


class _Warden:
    def __init__(self, journal: Journal) -> None:
        self._journal, self._events = journal, Tail(journal.plan.events)
        self._boundary = Boundary(journal.plan, self._is_training, self._refuse)
        self._logs = Logs(self._boundary)
        self._descriptors = self._logs.descriptors
        self._trains: dict[int, bool] = {}  # By the id of each Python process.
        self._caller = 0  # The thread whose call is being judged.
        self._denied: set[Path] = set()

    def answer(self, listener: Listener, call: Call) -> None:
        self._caller = call.thread
        try:
            error = self._judge(listener, call)
        except _Refused as refusal:  # Without an answer, the caller waits for its kill.
            self._journal.note("refused", deed=refusal.deed, path=str(refusal.path), server=refusal.server)
        except OSError as failure:  # What cannot be judged does not happen.
            listener.answer(call, failure.errno or errno.EACCES)
        else:
            if error is not None:
                listener.answer(call, error)

    def _judge(self, listener: Listener, call: Call) -> int | None:
        """The error that it is to fail with, or 0. None if it has been answered."""
        kind, boundary = call.kind, self._boundary
        self._descriptors.require_no_stale_read()
        if kind in ("write", "copy"):
            return self._logs.before_write(listener, call)
        if kind in ("open", "creat"):
            return self._open(listener, call)
        if kind == "connect":
            return self._connect(call)
        is_unjudged = kind == "ftruncate" and call.opened().flags & os.O_APPEND  # Its open could take nothing away.
        if kind == "truncate" or is_unjudged:
            boundary.write(path := followed(call.open_file() if is_unjudged else call.path()))
            self._descriptors.after_change(listener, call, path)
        if kind in ("truncate", "ftruncate"):
            return None if self._logs.resize(listener, call) else 0
        if kind == "mkdir":
            boundary.make_folder(unfollowed(call.path()))
        elif kind == "rmdir":
            boundary.remove_folder(unfollowed(call.path()))
        elif kind == "unlink":
            boundary.remove(unfollowed(call.path()))
        elif kind == "symlink":
            new = unfollowed(call.new_path())
            boundary.link(new.parent / call.text(0), new, is_hard=False)
        elif kind == "link":
            boundary.link(followed(call.path()), unfollowed(call.new_path()), is_hard=True)
        else:
            boundary.move(old := unfollowed(call.path()), unfollowed(call.new_path()))
            self._descriptors.after_change(listener, call, old)
        return 0

    def _open(self, listener: Listener, call: Call) -> int | None:
        """SQLite and git ask to write even if they will only read, and make do without. So such a call only fails."""
        path, flags = followed(call.path()), call.flags()
        if not flags & CHANGING:
            return 0
        try:
            self._boundary.write(path, files.harm_of(flags))
        except _Refused:
            may_only_read = flags & (os.O_RDWR | os.O_TRUNC | os.O_APPEND) == os.O_RDWR
            makes_do = may_only_read and not files.is_checkpoint(path) and not files.holds_lines(path)
            if not makes_do and not self._boundary.is_in_a_repository(path):
                raise
            return self._deny(path, errno.EROFS)
        if files.harm_of(flags) is not None:
            self._descriptors.after_change(listener, call, path)
            self._descriptors.note_open(call, path)
        if not (flags & os.O_ACCMODE and self._boundary.is_shared_log(path)):
            return 0
        self._logs.open(listener, call, path)
        return None

    def _connect(self, call: Call) -> int:
        """What is sent cannot be read here. So it takes a server of the script's own, or a client that downloads."""
        peer, plan = call.peer(), self._journal.plan
        if isinstance(peer, str):
            return self._connect_to_path(call, peer)
        if peer is None or peer[1] == _DNS_PORT:
            return 0
        with suppress(FileNotFoundError):
            plan.client_mark(os.stat(call.open_file()).st_ino).unlink()
            return 0
        if peers.is_local(peer[0]):
            if not (sockets := peers.at_port(peer[1])):
                return errno.ECONNREFUSED
            if peers.are_held_under(os.getpid(), sockets):
                return 0
        address = joined(*peer)
        if not is_allowed(address, plan.allowed) and not self._may_reach_servers(call.thread):
            raise _Refused("connect to", address, server=address)
        return 0

    def _connect_to_path(self, call: Call, name: str) -> int:
        """Libraries try the desktop's services, and make do without. So such a call only fails."""
        path = followed(os.path.join(f"/proc/{call.thread}/cwd", name))
        if self._boundary.is_scratch(path) or is_allowed(str(path), self._journal.plan.allowed):
            return 0
        if peers.are_held_under(os.getpid(), peers.at_path(name)) or self._may_reach_servers(call.thread):
            return 0
        is_the_systems = os.stat(path).st_uid == 0 and str(path).startswith(_SYSTEMS_SOCKETS)
        return 0 if is_the_systems else self._deny(path, errno.ECONNREFUSED, server=str(path))

    def _may_reach_servers(self, thread: int) -> bool:
        """Whether it is a program that the user has allowed, or whose words show a download."""
        self._read_events()
        for words in reversed(list(self._unguarded(thread))):  # The outermost knows best: `scp` connects through `ssh`.
            program = os.path.basename(words[0]).partition(" ")[0]
            if is_allowed(program, self._journal.plan.allowed):
                return True
            if changes := is_changing_command(words):
                raise _Refused("reach a server with", program, server=program)
            if changes is not None:
                return True
        return False

    def _deny(self, path: Path, error: int, server: str = "") -> int:
        if path not in self._denied:
            self._denied.add(path)
            self._journal.note("denied", path=str(path), server=server)
        return error

    def _unguarded(self, thread: int) -> Iterator[list[str]]:
        """The command lines of its process and of those above, as far as one that has a guard."""
        with suppress(OSError):  # One has just ended.
            while thread != os.getpid() and not self._has_guard(thread):
                yield os.fsdecode(Path(f"/proc/{thread}/cmdline").read_bytes()).removesuffix("\0").split("\0")
                thread = peers.ids(thread)[1]

    def _has_guard(self, thread: int) -> bool:
        """A Python process that has reported has one, and so has a fork of it."""
        process, parent = peers.ids(thread)
        if process in self._trains:
            return True
        flags = int(Path(f"/proc/{process}/stat").read_bytes().rpartition(b")")[2].split()[6])
        return bool(flags & _FORKED_WITHOUT_EXEC) and self._has_guard(parent)

    def _refuse(self, deed: str, path: Path) -> NoReturn:
        raise _Refused(deed, path)

    def _read_events(self) -> None:
        for event in self._events:
            if event["kind"] in ("started", "training"):
                self._trains[event["pid"]] = event["kind"] == "training"

    def _is_training(self) -> bool:
        """A program, or a forked worker, does if the Python process above it does."""
        self._read_events()
        process, parent = peers.ids(self._caller)
        while process not in self._trains and os.getpid() not in (process, parent):
            try:
                process, parent = peers.ids(parent)
            except OSError:  # It has just ended.
                break
        return self._trains.get(process, any(self._trains.values()))


def _keep_watch(journal: Journal, listeners: queue.SimpleQueue[Listener | None]) -> None:
    """If the rehearsal itself is killed, the script goes with it, and the user's files are put back from here."""
    parent = os.getppid()
    try:
        warden, listener = _Warden(journal), listeners.get()
        while os.getppid() == parent:
            is_called = select.select([listener] if listener else [], [], [], _POLL_SECONDS)[0]
            if listener and is_called and (call := listener.receive()):
                warden.answer(listener, call)
    except Exception:
        traceback.print_exc()
    finally:
        with suppress(OSError):
            _end_the_script()
            if os.getppid() != parent:
                copies.put_back(journal.plan)
        os._exit(HALTED)


def _end_the_script() -> None:
    """The main thread reaps them."""
    deadline = time.monotonic() + _ENDING_SECONDS
    while (processes := peers.descendants(os.getpid())) and time.monotonic() < deadline:
        for process in processes:
            with suppress(OSError):
                os.kill(process, signal.SIGKILL)
        time.sleep(0.01)


def main(command: list[str]) -> None:
    journal = Journal(Plan(**json.loads(os.environ[PLAN_VARIABLE])))
    listeners: queue.SimpleQueue[Listener | None] = queue.SimpleQueue()
    # Started first, so that its own calls are not held.
    threading.Thread(target=_keep_watch, args=(journal, listeners)).start()
    adopt_orphans()
    try:
        listeners.put(Listener())
    except OSError as error:
        listeners.put(None)
        journal.note("unwatched", reason=str(error))
        command = without_a_warden(command, journal.plan.allowed)
    else:
        journal.note("watched")
    try:
        # With `start_new_session` some Pythons hold the GIL until the child has run, and its calls need the thread.
        script = subprocess.Popen(command, preexec_fn=os.setsid)
    except OSError as error:
        print(error, flush=True)
        os._exit(_CANNOT_RUN)
    with suppress(ChildProcessError):
        while True:
            child, status = os.wait()
            if child == script.pid:
                journal.note("ended", status=os.waitstatus_to_exitcode(status))
