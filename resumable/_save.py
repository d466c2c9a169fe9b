"""The one way out: capture, encode, write."""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from ._background import BackgroundWriter
from ._distributed.group import Group, world
from ._distributed.shares import Share, divide
from ._distributed.writing import write_share
from ._entries import Live, Registry
from ._format.native import Encoded, encode
from ._format.snapshot import Snapshot
from ._garbage import collection_postponed
from ._plan.containers import describe_container
from ._plan.drift import versions
from ._storage import Location, OpenFile


def capture(registry: Registry, group: Group, *, grads: bool = False, notes: Any = None) -> Snapshot:
    live = Live(registry.entries(), grads=grads, group=group.process_group)
    rank, size = world() if group.process_group is None else (group.rank, group.size)
    containers = {path: describe_container(value) for path, (value, _) in registry.containers.items()}
    info = {"versions": versions(), "world_size": size, "rank": rank, "containers": containers}
    if notes is not None:
        info["run"] = notes
    # Modules go first: asking FSDP for its state dict puts the parameters that the optimizer knows back in place.
    saved = {name: entry.capture(live) for name, entry in sorted(live.entries.items(), key=lambda item: item[1].phase)}
    return Snapshot({name: saved[name] for name in live.entries}, info)


class Saver:
    """Writes one state's checkpoints."""

    def __init__(self, group: Group) -> None:
        self.group = group
        self.background = BackgroundWriter()
        self._background_group: Group | None = None

    def save(
        self,
        snapshot: Callable[[], Snapshot],
        location: Location,
        *,
        background: bool,
        durable: bool,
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
            write_share(share, location, group, durable=durable)
            if committed is not None:
                group.on_first_rank(committed)

        if not background:
            write(self.group)
            return None
        if not self.group.has_twin:
            future = self.background.submit(lambda: write(self.group))
            self.background.wait(quietly=True)
            return future
        self.group.agree(lambda: self._stage(share))
        self._background_group = group = self._background_group or self.group.twin()
        return self.background.submit(lambda: write(group))

    def _stage(self, share: Share) -> None:
        tables = [share.state.tensors if share.state else {}, share.shard or {}]
        staged = self.background.stage({(i, key): t for i, table in enumerate(tables) for key, t in table.items()})
        for (index, key), tensor in staged.items():
            tables[index][key] = tensor
