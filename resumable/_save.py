"""The one way out: capture, encode, write."""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from ._background import BackgroundWriter
from ._distributed.group import Group, world
from ._entries import Live, Registry
from ._format.native import Encoded, encode
from ._format.snapshot import Snapshot
from ._plan.drift import versions
from ._storage import Location


def capture(registry: Registry, group: Group, *, grads: bool = False, notes: Any = None) -> Snapshot:
    live = Live(registry.entries(), grads=grads)
    rank, size = world() if group.process_group is None else (group.rank, group.size)
    info = {"versions": versions(), "world_size": size, "rank": rank, "containers": list(registry.containers)}
    if notes is not None:
        info["run"] = notes
    return Snapshot({name: entry.capture(live) for name, entry in live.entries.items()}, info)


class Saver:
    """Writes one state's checkpoints."""

    def __init__(self, group: Group) -> None:
        self.group = group
        self.background = BackgroundWriter()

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
            return encode(snapshot())

        encoded = self.group.agree(prepare)

        def write() -> None:
            encoded.write(location, durable=durable)
            if committed is not None:
                committed()

        if not background:
            return write()
        encoded.tensors = self.background.stage(encoded.tensors)
        return self.background.submit(write)
