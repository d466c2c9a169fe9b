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

from .._compat.process_groups import store_of, timeout_of

PATIENCE = timedelta(hours=6)  # For a rank that is known to be at work. One that dies is noticed at once.
_KEY = "resumable/connection"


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

    def send(self, messages: Mapping[int, bytearray], tag: int, timeout: timedelta) -> None:
        """To each rank its pickled message."""
        with self._talking():
            pending = [
                self._gloo.send([part], rank, tag)
                for rank, data in messages.items()
                for part in (torch.tensor([len(data)], device="cpu"), torch.frombuffer(data, dtype=torch.uint8))
            ]
            for work in pending:
                work.wait(timeout)

    def receive(self, ranks: Sequence[int], tag: int, timeout: timedelta) -> list[Any]:
        def fill(targets: list[torch.Tensor]) -> None:
            for work in [self._gloo.recv([target], rank, tag) for rank, target in zip(ranks, targets, strict=True)]:
                work.wait(timeout)

        with self._talking():
            fill(sizes := [torch.zeros(1, dtype=torch.int64, device="cpu") for _ in ranks])
            messages = [bytearray(int(size)) for size in sizes]
            fill([torch.frombuffer(data, dtype=torch.uint8) for data in messages])
        return [pickle.loads(data) for data in messages]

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


_connections: WeakKeyDictionary[dist.ProcessGroup, Connection] = WeakKeyDictionary()


def connection_of(process_group: dist.ProcessGroup) -> Connection:
    """The one that all states on this group use. Its ranks make it together, when they first talk."""
    if process_group not in _connections or _connections[process_group].broken:
        _connections[process_group] = Connection(process_group)
    return _connections[process_group]
