"""Who listens at an address or writes a file, as Linux's /proc shows. Imports only the standard library.

A real run may be writing a file that has changed since the rehearsal began or that another process has open, and any
file while the same script runs. Where other processes cannot be seen, as on NFS or macOS, that is any file which has
changed within a day.
"""

from __future__ import annotations

import os
import socket
import stat
from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path

from .journal import PLAN_VARIABLE

_LISTENING = "0A"  # Among the states of a TCP socket.
# They start any script, in processes of its own.
_LAUNCHERS = ("torchrun", "torch.distributed.run", "torch.distributed.launch", "accelerate", "deepspeed", "fabric")
_MOUNTS = "/proc/self/mounts"
_SHARED_FILESYSTEMS = ("nfs", "lustre", "gpfs", "beegfs", "ceph", "weka", "panfs", "cifs", "smb", "9p", "fuse.")
_OPTIONS_WITH_A_VALUE = ("-X", "-W")  # Python's.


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


def are_writers_hidden(file: Path) -> bool:
    """As those of other hosts are on a shared filesystem, and all are without /proc."""
    with suppress(FileNotFoundError):
        mounts = (line.split() for line in os.fsdecode(Path(_MOUNTS).read_bytes()).splitlines())
        kinds = {Path(row[1].replace(r"\040", " ")): row[2] for row in mounts}
        return next((kinds[it] for it in file.parents if it in kinds), "").startswith(_SHARED_FILESYSTEMS)
    return True


def scripts_under(ancestor: int) -> set[str]:
    return {script for process in descendants(ancestor) if (script := _script_of(process))}


def runs_of(scripts: Collection[str], unless_under: int | None = None) -> list[int]:
    """The processes that run one of these. One that has started this rehearsal does not train."""
    own = {os.getpid(), *(descendants(unless_under) if unless_under else ())}
    found = (process for process in _processes() if process not in own and _script_of(process) in scripts)
    return [process for process in found if not descends(os.getpid(), process)]


def _script_of(process: int) -> str | None:
    """The file that a Python process runs. An installed program counts as another in each working folder."""
    with suppress(OSError):  # It has just ended, or is another user's.
        program, *words = os.fsdecode(Path(f"/proc/{process}/cmdline").read_bytes()).split("\0")
        option, name = _main_among(words)
        if os.path.basename(program).startswith("python") and name and os.path.basename(name) not in _LAUNCHERS:
            folder, stem = Path(os.readlink(f"/proc/{process}/cwd")), name.replace(".", "/")
            names = (f"{stem}.py", f"{stem}/__main__.py") if option == "-m" else (name,)
            files = (os.path.realpath(folder / it) for it in names if (folder / it).is_file())
            own = (it for it in files if it.endswith(".py") and "-packages/" not in it)
            return next(own, f"{os.path.basename(name)} in {folder}")
    return None


def _main_among(words: list[str]) -> tuple[str, str]:
    """The script or module in Python's arguments, after the word before it. Both are empty if there is none."""
    for before, word in zip(["", *words], words, strict=False):
        if word == "-c":
            break
        if not word.startswith("-") and before not in _OPTIONS_WITH_A_VALUE:
            return before, word
    return "", ""


def is_rehearsed(process: int) -> bool:
    with suppress(OSError):
        return f"\0{PLAN_VARIABLE}=".encode() in b"\0" + Path(f"/proc/{process}/environ").read_bytes()
    return True


def descendants(ancestor: int) -> list[int]:
    children, found = defaultdict[int, list[int]](list), [ancestor]
    for process in _processes():
        with suppress(OSError):  # It has just ended.
            children[ids(process)[1]].append(process)
    for process in found:
        found += children.pop(process, ())
    return found[1:]


def descriptors_under(ancestor: int) -> Iterator[Path]:
    """Those of its descendants, as links to their files."""
    return (link for process in descendants(ancestor) for link in _descriptors(process))


def is_open_for_reading(descriptor: Path) -> bool:
    return bool(descriptor.lstat().st_mode & stat.S_IRUSR)


def ids(thread: int) -> tuple[int, int]:
    """Of its process, and of that one's parent."""
    fields = dict(line.split(b":", 1) for line in Path(f"/proc/{thread}/status").read_bytes().splitlines())
    return int(fields[b"Tgid"]), int(fields[b"PPid"])


def _processes() -> list[int]:
    return [int(name) for name in os.listdir("/proc") if name.isdecimal()] if os.path.isdir("/proc") else []


def descends(process: int, ancestor: int) -> bool:
    try:
        parent = ids(process)[1]
    except OSError:  # It has just ended.
        return False
    return parent == ancestor or (parent > 0 and descends(parent, ancestor))


def _descriptors(process: int) -> list[Path]:
    with suppress(OSError):  # It has just ended, or is another user's.
        return list(Path(f"/proc/{process}/fd").iterdir())
    return []


def _open_files(process: int, *, only_written: bool = False) -> Iterator[str]:
    for link in _descriptors(process):
        with suppress(OSError):
            if not only_written or link.lstat().st_mode & stat.S_IWUSR:
                yield os.readlink(link)


def _rows(table: str) -> list[list[str]]:
    with suppress(OSError):
        return [line.split() for line in os.fsdecode(Path("/proc/net", table).read_bytes()).split("\n")[1:-1]]
    return []
