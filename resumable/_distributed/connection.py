"""A gloo connection of our own among the ranks of a process group.

Nothing on it can mix with training's messages or touch a GPU. Unlike `new_group`, making it takes only the group's
own ranks, and leaves no trace in torch's numbering of groups.
"""

from __future__ import annotations

import atexit
import itertools
import os
import pickle
import socket
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from datetime import timedelta
from typing import Any
from weakref import WeakKeyDictionary, WeakValueDictionary

import torch
import torch.distributed as dist

from .._compat.distributed import store_of, timeout_of

PATIENCE = timedelta(hours=6)  # For a rank that is known to be at work. One that dies is noticed at once.
_SILENCE = 60  # The seconds after which a host that answers nothing is given up on, unless the group's timeout is less.
_KEY = "resumable/connection"
_UNUSED_TAG = 2**31 - 1
# gloo receives into memory of a known size. So a message begins with a head of fixed size, which gives its length.
_HEAD, _LENGTH = 1024, 8  # In bytes. Most messages fit into their head.
_lent: WeakValueDictionary[int, torch.Tensor] = WeakValueDictionary()  # To gloo's threads.
_RETURN_SECONDS = 1.0


@atexit.register
def _let_gloo_finish() -> None:
    """Its thread takes the GIL to let go of a tensor. If Python has begun to shut down by then, the process aborts."""
    deadline = time.monotonic() + _RETURN_SECONDS
    while _lent and time.monotonic() < deadline:
        time.sleep(0.001)


class Connection:
    """Messages with different tags do not mix, so each thread that talks uses its own."""

    def __init__(self, process_group: dist.ProcessGroup) -> None:
        self.timeout = timeout_of(process_group)
        self._failure: str | None = None
        self.unused_tags = itertools.count(1)
        store, rank, size = store_of(process_group), process_group.rank(), process_group.size()
        self._others: list[int] = []  # The ranks that are connected.
        # torchrun's store outlives a restart, so gloo's addresses go under a name that is never used again.
        if rank == 0:
            store.set(_KEY, os.urandom(8).hex())
        try:
            with self._talking():
                store.wait([_KEY], self.timeout)
                addresses = dist.PrefixStore(f"{_KEY}/{store.get(_KEY).decode()}", store)
                with _keeping_alive(min(max(self.timeout.total_seconds(), 10), _SILENCE)):
                    self._gloo: Any = dist.ProcessGroupGloo(addresses, rank, size, self.timeout)
            self._others = [other for other in range(size) if other != rank]
            self.highest([0])  # Once this returns, all have read the name.
        finally:
            if rank == 0:
                store.delete_key(_KEY)

    def highest(self, numbers: Sequence[int]) -> list[int]:
        values = torch.tensor(numbers, dtype=torch.int64, device="cpu")
        _lent[id(values)] = values
        with self._talking():
            self._gloo.allreduce([values], dist.ReduceOp.MAX).wait()
        return values.tolist()

    def send(self, values: Mapping[int, object], tag: int, timeout: timedelta) -> None:
        """To each rank its value."""
        messages = {key: _message(value) for key, value in {id(value): value for value in values.values()}.items()}
        with self._talking():
            parts = ((rank, part) for rank, value in values.items() for part in _parts(messages[id(value)]))
            for work in [self._gloo.send([part], rank, tag) for rank, part in parts]:
                work.wait(timeout)

    def receive(self, ranks: Sequence[int], tag: int, timeout: timedelta) -> list[Any]:
        def fill(parts: list[tuple[int, torch.Tensor]]) -> None:
            with self._talking():
                for work in [self._gloo.recv([part], rank, tag) for rank, part in parts]:
                    work.wait(timeout)

        heads = {rank: bytearray(_HEAD) for rank in ranks}
        fill([(rank, _parts(head)[0]) for rank, head in heads.items()])
        messages = {rank: head.ljust(int.from_bytes(head[:_LENGTH], "little")) for rank, head in heads.items()}
        fill([(rank, rest) for rank, message in messages.items() for rest in _parts(message)[1:]])
        return [pickle.loads(memoryview(message)[_LENGTH:]) for message in messages.values()]

    @contextmanager
    def _talking(self) -> Iterator[None]:
        """A failure is final, as it is for torch's own groups. Connecting again would wait for a rank that is dead."""
        if self._failure is not None:
            raise RuntimeError(self._failure)
        try:
            yield
        except RuntimeError as error:
            self._failure = (
                "Another rank has died, cannot be reached, or has not made this call. With process_group, every rank "
                "calls save, load and run.step; to save under `if rank == 0`, leave the group out. Between hosts, "
                f"GLOO_SOCKET_IFNAME names the network to use. torch says: {error}"
            )
            self._hang_up()
            raise RuntimeError(self._failure) from error

    def _hang_up(self) -> None:
        """So that the ranks that wait for this one fail too. gloo closes its sockets only when a wait times out."""
        for rank in self._others:
            with suppress(RuntimeError):
                self._gloo.recv([torch.empty(1, device="cpu")], rank, _UNUSED_TAG).wait(timedelta(milliseconds=1))


@contextmanager
def _keeping_alive(seconds: float) -> Iterator[None]:
    """On Linux, the TCP connections that the block opens fail once the other host has been silent for this long.

    A host that is cut off closes nothing. Its kernel answers these probes, so a rank that is only busy is safe.
    gloo does not show its sockets, so they are found among the process's new ones.
    """
    before = _sockets()
    yield
    for descriptor, _ in _sockets() - before:
        with suppress(OSError), ExitStack() as stack:
            blocking = os.get_blocking(descriptor)
            opened = stack.enter_context(socket.socket(fileno=os.dup(descriptor)))
            opened.setblocking(blocking)  # Python changes that where sockets have a default timeout.
            opened.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, int(1000 * seconds))
            for option in socket.TCP_KEEPIDLE, socket.TCP_KEEPINTVL:
                opened.setsockopt(socket.IPPROTO_TCP, option, int(seconds / 5))
            opened.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)


def _sockets() -> set[tuple[int, str]]:
    """The descriptor and the identity of each."""
    found = set()
    for name in os.listdir("/proc/self/fd") if sys.platform == "linux" and os.path.isdir("/proc/self/fd") else ():
        with suppress(OSError):
            found.add((int(name), os.readlink(f"/proc/self/fd/{name}")))
    return {(descriptor, target) for descriptor, target in found if target.startswith("socket:")}


def _message(value: object) -> bytearray:
    data = pickle.dumps(value)
    message = bytearray((_LENGTH + len(data)).to_bytes(_LENGTH, "little")) + data
    return message.ljust(_HEAD) if len(message) < _HEAD else message


def _parts(message: bytearray) -> list[torch.Tensor]:
    """Its head, and the rest if there is any."""
    whole = torch.frombuffer(message, dtype=torch.uint8)
    return [part for part in (whole[:_HEAD], whole[_HEAD:]) if len(part)]


_connections: WeakKeyDictionary[dist.ProcessGroup, Connection] = WeakKeyDictionary()


def connection_of(process_group: dist.ProcessGroup) -> Connection:
    """The one that all states on this group use. Its ranks make it together, when they first talk."""
    if process_group not in _connections:
        _connections[process_group] = Connection(process_group)
    return _connections[process_group]
