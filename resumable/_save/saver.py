"""Writing a snapshot: now, or in the background."""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass

from .._distributed.group import Group
from .._distributed.shares import Share, divide
from .._distributed.writing import write_share
from .._format.native import Encoded, encode
from .._format.snapshot import Snapshot
from .._garbage import collection_postponed
from .._kinds import Registry
from .._storage import Location, OpenFile
from .background import BackgroundWriter


@dataclass(frozen=True)
class SaveOptions:
    background: bool = False
    durable: bool = True
    grads: bool | None = False


class Saver:
    """Writes one state's checkpoints."""

    def __init__(self, registry: Registry, group: Group) -> None:
        self.registry, self.group = registry, group
        self.background = BackgroundWriter()
        self._background_group: Group | None = None

    def save(
        self,
        snapshot: Callable[[], Snapshot],
        location: Location,
        options: SaveOptions,
        committed: Callable[[], object] | None,
    ) -> Future[None] | None:
        def prepare() -> Encoded:
            self.background.wait()
            with collection_postponed():
                return encode(snapshot())

        paths = set(self.group.all_gather(None if isinstance(location, OpenFile) else str(location)))
        if len(paths) > 1:
            raise ValueError(
                f"With process_group all ranks save one checkpoint, but they passed {sorted(map(str, paths))}. Pass "
                "the same path on all; what differs by rank is kept for each. Nothing was written."
            )
        share = divide(self.group.agree(prepare), self.group)

        def write(group: Group) -> None:
            write_share(share, location, group, durable=options.durable)
            if committed is not None:
                group.on_first_rank(committed)

        if not options.background:
            write(self.group)
            return None
        if not self.group.has_twin:
            future = self.background.submit(lambda: write(self.group))
            self.background.wait(quietly=True)
            return future
        self.group.agree(lambda: self._stage(share))
        self._background_group = group = self._background_group or self.group.twin()
        return self.background.submit(lambda: write(group))

    def wait(self, *, quietly: bool = False) -> None:
        """Wait for the write in flight and raise its error, once. `quietly` leaves the error for a later call."""
        self.background.wait(quietly=quietly)

    def _stage(self, share: Share) -> None:
        tables = [share.state.tensors if share.state else {}, share.shard or {}]
        staged = self.background.stage({(i, key): t for i, table in enumerate(tables) for key, t in table.items()})
        for (index, key), tensor in staged.items():
            tables[index][key] = tensor
