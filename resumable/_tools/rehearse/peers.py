"""Who listens at an address or writes a file, as Linux's /proc shows. Imports only the standard library."""

from __future__ import annotations

import os
import socket
import stat
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

_LISTENING = "0A"  # Among the states of a TCP socket.


def is_local(host: str) -> bool:
    """Only an address of this host can be bound."""
    with suppress(OSError), socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET) as probe:
        probe.bind((host, 0))
        return True
    return False


def at_port(port: int) -> set[str]:
    """The inodes of the TCP sockets that listen there."""
    rows = (row for table in ("tcp", "tcp6") for row in _rows(table))
    return {row[9] for row in rows if row[3] == _LISTENING and row[1].endswith(f":{port:04X}")}


def at_path(path: str) -> set[str]:
    """The inodes of the Unix sockets that are bound to it."""
    return {row[6] for row in _rows("unix") if " ".join(row[7:]) == path}


def are_held_under(ancestor: int, inodes: set[str]) -> bool:
    """Whether a process that descends from this one has one of these sockets open."""
    links = {f"socket:[{inode}]" for inode in inodes}
    return bool(links) and any(not links.isdisjoint(_open_files(process)) for process in descendants(ancestor))


def files_being_written(unless_under: int | None = None) -> set[str]:
    """The paths that any process has open for writing, except the descendants of this one."""
    others = set(_processes()).difference(descendants(unless_under) if unless_under else ())
    return {path for process in others for path in _open_files(process, only_written=True)}


def descendants(ancestor: int) -> list[int]:
    return [process for process in _processes() if _descends(process, ancestor)]


def ids(thread: int) -> tuple[int, int]:
    """Of its process, and of that one's parent."""
    fields = dict(line.split(b":", 1) for line in Path(f"/proc/{thread}/status").read_bytes().splitlines())
    return int(fields[b"Tgid"]), int(fields[b"PPid"])


def _processes() -> list[int]:
    return [int(name) for name in os.listdir("/proc") if name.isdecimal()] if os.path.isdir("/proc") else []


def _descends(process: int, ancestor: int) -> bool:
    try:
        parent = ids(process)[1]
    except OSError:  # It has just ended.
        return False
    return parent == ancestor or (parent > 0 and _descends(parent, ancestor))


def _open_files(process: int, *, only_written: bool = False) -> Iterator[str]:
    with suppress(OSError):  # It has just ended, or is another user's.
        for link in Path(f"/proc/{process}/fd").iterdir():
            with suppress(OSError):
                if not only_written or link.lstat().st_mode & stat.S_IWUSR:
                    yield os.readlink(link)


def _rows(table: str) -> list[list[str]]:
    with suppress(OSError):
        return [line.split() for line in os.fsdecode(Path("/proc/net", table).read_bytes()).split("\n")[1:-1]]
    return []
