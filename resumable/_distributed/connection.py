"""A gloo connection of our own among the ranks of a process group.

Nothing on it can mix with training's messages or touch a GPU. Unlike `new_group`, making it takes only the group's
own ranks, and leaves no trace in torch's numbering of groups.
"""

from __future__ import annotations

import itertools
import os
import pickle
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist

from .._compat.distributed import store_of, timeout_of

PATIENCE = timedelta(hours=6)  # For a rank that is known to be at work. One that dies is noticed at once.
_KEY = "resumable/connection"
# gloo receives into memory of a known size. So a message begins with a head of fixed size, which gives its length.
_HEAD, _LENGTH = 1024, 8  # In bytes. Most messages fit into their head.


class Connection:
    """Messages with different tags do not mix, so each thread that talks uses its own."""

    def __init__(self, process_group: dist.ProcessGroup) -> None:
        self.timeout = timeout_of(process_group)
        self.broken = False
        self.unused_tags = itertools.count(1)
        store, rank, size = store_of(process_group), process_group.rank(), process_group.size()
        # torchrun's store outlives a restart, so gloo's addresses go under a name that is never used again.
        if rank == 0:
            store.set(_KEY, os.urandom(8).hex())
        try:
            with self._talking():
                store.wait([_KEY], self.timeout)
                addresses = dist.PrefixStore(f"{_KEY}/{store.get(_KEY).decode()}", store)
                self._gloo: Any = dist.ProcessGroupGloo(addresses, rank, size, self.timeout)
            self.highest([0])  # Once this returns, all have read the name.
        finally:
            if rank == 0:
                store.delete_key(_KEY)

    def highest(self, numbers: Sequence[int]) -> list[int]:
        values = torch.tensor(numbers, dtype=torch.int64, device="cpu")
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
        try:
            yield
        except RuntimeError as error:
            self.broken = True
            raise RuntimeError(
                "Another rank has died, cannot be reached, or has not made this call. With process_group, every rank "
                "calls save, load and run.step; to save under `if rank == 0`, leave the group out. Between hosts, "
                f"GLOO_SOCKET_IFNAME names the network to use. torch says: {error}"
            ) from error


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
    if process_group not in _connections or _connections[process_group].broken:
        _connections[process_group] = Connection(process_group)
    return _connections[process_group]
