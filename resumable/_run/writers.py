"""Which ranks write, in a job whose state has no process group.

A folder that rank 0 trains in is rank 0's to write, and any other belongs to the rank that opened it. Not every rank
need have a `Run`, so they cannot ask each other. They leave word in the job's store instead.
"""

from __future__ import annotations

import socket
import time

import torch.distributed as dist

from .._catalog import is_run_folder
from .._compat.store import default_store
from .._distributed.group import world
from .._errors import warn
from .._storage import Location

_PATIENCE = 30  # Seconds for which a rank that is about to save waits to hear of rank 0's folder.
_SAVES_UNTIL_VISIBLE = 3  # By then rank 0's first checkpoint has been committed.


class Writers:
    def __init__(self, folder: Location) -> None:
        self._folder, self._key = folder, f"resumable/folder/{folder.identity}"
        self._number = 0  # This Run is the how-manyth that its rank trains with.
        self._writes: bool | None = None
        self._first_host = ""
        self._saves = 0

    def announce(self) -> None:
        """Call when training begins. A Run that is only read from claims nothing."""
        rank, size = world()
        if size > 1 and not self._number:
            store = default_store()
            if rank == 0:
                store.set(self._key, socket.gethostname())
            self._number = store.add(f"resumable/runs/{rank}", 1)

    def includes_this_rank(self) -> bool:
        """Call once for each save."""
        self.announce()
        if self._writes is None:
            self._writes = world()[0] == 0 or not self._is_first_ranks()
        self._saves += 1
        on_other_host = self._first_host not in ("", socket.gethostname())
        if on_other_host and self._saves == _SAVES_UNTIL_VISIBLE and not is_run_folder(self._folder):
            warn(
                f"Rank 0 saves to {self._folder} on {self._first_host}, but no checkpoint shows there on this host, so "
                "this rank would have nothing to resume from. Use storage that all ranks share, or a path for each."
            )
        return self._writes

    def _is_first_ranks(self) -> bool:
        store, deadline = default_store(), time.monotonic() + _PATIENCE
        try:
            while not store.check([self._key]) and store.add("resumable/runs/0", 0) < self._number:
                if time.monotonic() > deadline:
                    break
                time.sleep(0.05)
            if store.check([self._key]):
                self._first_host = store.get(self._key).decode()
        except dist.DistError as error:
            warn(f"This rank saves nothing, since it cannot learn whether rank 0 writes {self._folder}: {error}")
            return True
        return bool(self._first_host)
