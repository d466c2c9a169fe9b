"""Who listens at an address of this host, as Linux's /proc shows. Imports only the standard library."""

from __future__ import annotations

import os
import socket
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
    for process in filter(str.isdecimal, os.listdir("/proc") if links else ()):
        with suppress(OSError):  # It has just ended.
            if _descends(int(process), ancestor) and not links.isdisjoint(_open_files(process)):
                return True
    return False


def ids(thread: int) -> tuple[int, int]:
    """Of its process, and of that one's parent."""
    fields = dict(line.split(b":", 1) for line in Path(f"/proc/{thread}/status").read_bytes().splitlines())
    return int(fields[b"Tgid"]), int(fields[b"PPid"])


def _descends(process: int, ancestor: int) -> bool:
    parent = ids(process)[1]
    return parent == ancestor or (parent > 0 and _descends(parent, ancestor))


def _open_files(process: str) -> Iterator[str]:
    for descriptor in os.listdir(f"/proc/{process}/fd"):
        with suppress(OSError):
            yield os.readlink(f"/proc/{process}/fd/{descriptor}")


def _rows(table: str) -> list[list[str]]:
    with suppress(OSError):
        return [line.split() for line in os.fsdecode(Path("/proc/net", table).read_bytes()).split("\n")[1:-1]]
    return []
