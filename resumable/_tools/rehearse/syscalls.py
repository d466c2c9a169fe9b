"""Holding each system call that changes a file or connects, until it is answered. Imports only the standard library.

This is Linux's seccomp_unotify(2). It needs no privilege, and threads and programs that start later inherit it.

Each write takes a fraction of a millisecond longer for it.
"""

from __future__ import annotations

import ctypes
import errno
import fcntl
import os
import re
import socket
import struct
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

# For each processor: its AUDIT_ARCH, the number of seccomp(2), and those of the calls that are held.
_X86 = {"open": 2, "truncate": 76, "rename": 82, "mkdir": 83, "creat": 85, "link": 86, "unlink": 87, "symlink": 88}
_X86 |= {"openat": 257, "mkdirat": 258, "unlinkat": 263, "renameat": 264, "linkat": 265, "symlinkat": 266}
_ARM = {"mkdirat": 34, "unlinkat": 35, "symlinkat": 36, "linkat": 37, "renameat": 38, "truncate": 45, "openat": 56}
_X86 |= {"write": 1, "pwrite": 18, "writev": 20, "pwritev": 296, "pwritev2": 328}
_X86 |= {"rmdir": 84, "sendfile": 40, "splice": 275, "copy_file_range": 326}
_ARM |= {"write": 64, "pwrite": 68, "writev": 66, "pwritev": 70, "pwritev2": 287}
_ARM |= {"sendfile": 71, "splice": 76, "copy_file_range": 285}
_PROCESSORS = {
    "x86_64": (0xC000003E, 317, _X86 | {"renameat2": 316, "openat2": 437, "connect": 42, "ftruncate": 77}),
    "aarch64": (0xC00000B7, 277, _ARM | {"renameat2": 276, "openat2": 437, "connect": 203, "ftruncate": 46}),
}
_IO_URING_SETUP = 425  # A ring opens files without a call. Its users fall back, as they do under Docker.
_WITH_FOLDERS = re.compile(r"(open|mkdir|link|rename)at2?$")
_FLAGS_ARGUMENT = {"open": 1, "openat": 2}
_COPIES = {"sendfile": 0, "splice": 2, "copy_file_range": 2}  # With the argument that they write to.
_STREAMS = {"/dev/stdin": "/dev/fd/0", "/dev/stdout": "/dev/fd/1", "/dev/stderr": "/dev/fd/2"}
CHANGING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC

_LOAD, _IF_EQUAL, _IF_ANY_BIT, _RETURN = 0x20, 0x15, 0x45, 0x06  # Instructions of classic BPF.
_NUMBER_AT, _PROCESSOR_AT, _ARGUMENTS_AT = 0, 4, 16  # In struct seccomp_data.
_ALLOW, _NOTIFY, _FAIL = 0x7FFF0000, 0x7FC00000, 0x00050000
_SET_MODE_FILTER, _SPEC_ALLOW, _NEW_LISTENER, _WAIT_KILLABLE = 1, 4, 8, 32
_RECEIVE, _SEND, _ADD_FILE, _CONTINUE = 0xC0502100, 0xC0182101, 0x40182103, 1
_AT_THAT_NUMBER, _VECTOR = 1, struct.Struct("QQ")
_NOTIFICATION, _RESPONSE, _ADDITION = struct.Struct("QIIiIQ6Q"), struct.Struct("QqiI"), struct.Struct("Q4I")
_SET_CHILD_SUBREAPER, _SET_NO_NEW_PRIVS = 36, 38
_ACCESSED, _EVENT = 1, struct.Struct("iIII")
_AT_FDCWD, _AT_REMOVEDIR, _PATH_MAX = -100, 0x200, 4096
_HOST_AT, _ADDRESS_SIZE = {socket.AF_INET: slice(4, 8), socket.AF_INET6: slice(8, 24)}, 24  # In struct sockaddr.


class Opened(NamedTuple):
    """How a descriptor has its file open."""

    position: int
    flags: int
    is_locked: bool


@dataclass(frozen=True)
class Call:
    id: int
    thread: int
    name: str
    arguments: tuple[int, ...]

    @property
    def kind(self) -> str:
        """Its name, in the form that takes no folders. All that write are a "write" or a "copy"."""
        if "write" in self.name or self.name in _COPIES:
            return "copy" if self.name in _COPIES else "write"
        if self.name == "unlinkat" and self.arguments[2] & _AT_REMOVEDIR:
            return "rmdir"
        return _WITH_FOLDERS.sub(r"\1", self.name)

    @property
    def _has_folders(self) -> bool:
        """Whether each path follows the descriptor of the folder that it starts from."""
        return self.kind != self.name

    def path(self) -> str:
        return self._path(1 if self._has_folders else 0)

    def new_path(self) -> str:
        """Of a rename or a link. What a symbolic link leads to is a text, without a folder."""
        return self._path(1 if not self._has_folders else 2 if self.kind == "symlink" else 3)

    def flags(self) -> int:
        """Of an open."""
        if self.name == "creat":
            return os.O_WRONLY | os.O_CREAT | os.O_TRUNC
        if self.name == "openat2":
            return int.from_bytes(_memory(self.thread, self.arguments[2], 8), "little")
        return self.arguments[_FLAGS_ARGUMENT[self.name]]

    def mode(self) -> int:
        """Of the file that an open would make."""
        umask = Path(f"/proc/{self.thread}/status").read_bytes().partition(b"\nUmask:")[2].split()[0]
        if self.name == "openat2":
            return int.from_bytes(_memory(self.thread, self.arguments[2] + 8, 8), "little") & ~int(umask, 8)
        return self.arguments[_FLAGS_ARGUMENT.get(self.name, 0) + 1] & 0o7777 & ~int(umask, 8)

    def open_file(self) -> str:
        """Of a call that takes a descriptor: its socket or file, as this process can reach it."""
        return f"/proc/{self.thread}/fd/{self.arguments[_COPIES.get(self.name, 0)]}"

    def open_files(self) -> dict[int, os.stat_result]:
        """All that its process has, by descriptor."""
        found = {}
        for entry in os.scandir(f"/proc/{self.thread}/fd"):
            with suppress(OSError):  # Another thread has just closed it.
                found[int(entry.name)] = entry.stat()
        return found

    def opened(self, number: int | None = None) -> Opened:
        """By default, of the descriptor that it takes."""
        number = self.arguments[0] if number is None else number
        words = Path(f"/proc/{self.thread}/fdinfo/{number}").read_bytes().split()
        return Opened(int(words[1]), int(words[3], 8), b"lock:" in words)

    def position(self) -> int:
        """Of a write."""
        offset = ctypes.c_int64(self.arguments[3]).value if self.name.startswith("pwrite") else -1
        return offset if offset >= 0 else self.opened().position

    def data(self) -> bytes:
        """Of a write."""
        _, address, count, *_ = self.arguments
        if "writev" not in self.name:
            return _memory(self.thread, address, count)
        parts = _VECTOR.iter_unpack(_memory(self.thread, address, count * _VECTOR.size))
        return b"".join(_memory(self.thread, *part) for part in parts)

    def peer(self) -> tuple[str, int] | str | None:
        """Of a connect: a host and a TCP port, or the path of a Unix socket. None if it is neither."""
        address = _memory(self.thread, self.arguments[1], min(self.arguments[2], _PATH_MAX)).ljust(_ADDRESS_SIZE, b"\0")
        family, port = struct.unpack_from("H", address)[0], int.from_bytes(address[2:4], "big")
        if family == socket.AF_UNIX:
            return os.fsdecode(address[2:].partition(b"\0")[0]) or None
        if family not in _HOST_AT or b"TCP" not in os.getxattr(self.open_file(), "system.sockprotoname"):
            return None
        return socket.inet_ntop(family, address[_HOST_AT[family]]).removeprefix("::ffff:"), port

    def text(self, index: int) -> str:
        return os.fsdecode(_memory(self.thread, self.arguments[index], _PATH_MAX).partition(b"\0")[0])

    def _path(self, index: int) -> str:
        """As this process can reach it."""
        caller = f"/proc/{self.thread}"
        folder = ctypes.c_int(self.arguments[index - 1]).value if self._has_folders else _AT_FDCWD
        path = _STREAMS.get(text := self.text(index), text)
        path = re.sub(r"^/proc/(thread-)?self(?=/)|^/dev(?=/fd/)", caller, path)
        return os.path.join(f"{caller}/cwd" if folder == _AT_FDCWD else f"{caller}/fd/{folder}", path)


class Listener:
    """Holds the calls of the thread that makes it, and of all that this thread then starts. Another must answer them.

    Raises an `OSError` if the system lacks the means. If the listener's process ends, the calls fail.
    """

    def __init__(self) -> None:
        system = os.uname()
        version = tuple(map(int, re.findall(r"\d+", system.release)[:2]))
        if version < (5, 9) or system.machine not in _PROCESSORS or struct.calcsize("P") != 8:
            raise OSError("it takes Linux 5.9 or later, on x86-64 or ARM64")
        _try_reading_a_child()
        processor, seccomp, numbers = _PROCESSORS[system.machine]
        self._names = {number: name for name, number in numbers.items()}
        instructions = _filter(processor, numbers)
        code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *each) for each in instructions))
        program = ctypes.create_string_buffer(struct.pack("HP", len(instructions), ctypes.addressof(code)))
        flags = _NEW_LISTENER | _SPEC_ALLOW | _WAIT_KILLABLE * (version >= (5, 19))
        try:
            _libc("prctl", _SET_NO_NEW_PRIVS, 1, 0, 0, 0)
            self._descriptor = _libc("syscall", seccomp, _SET_MODE_FILTER, flags, ctypes.addressof(program))
        except OSError as error:
            raise OSError(f"the kernel refuses seccomp ({error.strerror})") from None

    def fileno(self) -> int:
        return self._descriptor

    def receive(self) -> Call | None:
        """None if the caller has gone meanwhile."""
        notification = bytearray(_NOTIFICATION.size)
        try:
            fcntl.ioctl(self._descriptor, _RECEIVE, notification)
        except (FileNotFoundError, InterruptedError):
            return None
        identity, thread, _, number, _, _, *arguments = _NOTIFICATION.unpack(notification)
        return Call(identity, thread, self._names[number], tuple(arguments))

    def answer(self, call: Call, error: int = 0) -> None:
        """Let it go on, or fail with this error."""
        with suppress(FileNotFoundError):
            fcntl.ioctl(self._descriptor, _SEND, _RESPONSE.pack(call.id, 0, -error, 0 if error else _CONTINUE))

    def finish(self, call: Call, result: int = 0) -> None:
        """It returns this, and is not made."""
        with suppress(FileNotFoundError):
            fcntl.ioctl(self._descriptor, _SEND, _RESPONSE.pack(call.id, result, 0, 0))

    def give(self, call: Call, own: int, flags: int, number: int | None = None) -> int:
        """One of this process's files, in place of the caller's with this number, or else under a new one."""
        place = (0, own, 0) if number is None else (_AT_THAT_NUMBER, own, number)
        return fcntl.ioctl(
            self._descriptor, _ADD_FILE, bytearray(_ADDITION.pack(call.id, *place, flags & os.O_CLOEXEC))
        )


class Reads:
    """Tells when one of some files has been read, through inotify(7)."""

    def __init__(self) -> None:
        self._queue: int | None = None
        self._names: dict[int, Path] = {}

    def watch(self, file: Path, name: Path) -> None:
        if self._queue is None:
            self._queue = _libc("inotify_init1", os.O_NONBLOCK | os.O_CLOEXEC)
        text = ctypes.create_string_buffer(os.fsencode(file))
        self._names[_libc("inotify_add_watch", self._queue, ctypes.addressof(text), _ACCESSED)] = name

    def latest(self) -> Path | None:
        """The name of one that has been read since the last call."""
        with suppress(BlockingIOError):
            while self._queue is not None:
                watch, what, _, _ = _EVENT.unpack(os.read(self._queue, _EVENT.size))
                if what & _ACCESSED:
                    return self._names[watch]
        return None


def adopt_orphans() -> None:
    """A descendant whose parent ends becomes this process's child, and so can still be found, and its memory read."""
    with suppress(OSError):
        _libc("prctl", _SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def _filter(processor: int, numbers: dict[str, int]) -> list[tuple[int, int, int, int]]:
    """Each instruction is a code, how many to skip if its test holds and if it does not, and a constant."""
    allow, notify, fail = ((_RETURN, 0, 0, action) for action in (_ALLOW, _NOTIFY, _FAIL | errno.ENOSYS))
    program = [(_LOAD, 0, 0, _PROCESSOR_AT), (_IF_EQUAL, 1, 0, processor), allow, (_LOAD, 0, 0, _NUMBER_AT)]
    for name, number in numbers.items():
        branch = [notify]
        if name in _FLAGS_ARGUMENT:
            flags_at = _ARGUMENTS_AT + 8 * _FLAGS_ARGUMENT[name]
            branch = [(_LOAD, 0, 0, flags_at), (_IF_ANY_BIT, 0, 1, CHANGING), notify, allow]
        program += [(_IF_EQUAL, 0, len(branch), number), *branch]
    return [*program, (_IF_EQUAL, 0, 1, _IO_URING_SETUP), fail, allow]


def _libc(function: str, *arguments: int) -> int:
    result: int = getattr(ctypes.CDLL(None, use_errno=True), function)(*map(ctypes.c_long, arguments))
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


def _memory(thread: int, address: int, size: int) -> bytes:
    with open(f"/proc/{thread}/mem", "rb", buffering=0) as memory:
        return os.pread(memory.fileno(), size, address)


def _try_reading_a_child() -> None:
    """A hardened system forbids it, and the paths of the calls lie in the caller's memory."""
    sample, (reading, writing) = ctypes.create_string_buffer(1), os.pipe()
    if not (child := os.fork()):
        os.close(writing)
        os.read(reading, 1)
        os._exit(0)
    try:
        _memory(child, ctypes.addressof(sample), 1)
    except OSError as error:
        raise OSError(f"the kernel refuses to show a child's memory ({error.strerror})") from None
    finally:
        os.close(reading)
        os.close(writing)
        os.waitpid(child, 0)
