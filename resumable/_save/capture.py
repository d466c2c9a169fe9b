"""From live objects to a snapshot."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from .._distributed.group import Group, world
from .._format.snapshot import Snapshot
from .._kinds import Live, Registry
from .._kinds.containers import describe_container
from .._version import versions


def capture(live: Live, registry: Registry, group: Group, notes: Mapping[str, Any] | None) -> Snapshot:
    rank, size = world() if group.process_group is None else (group.rank, group.size)
    containers = {path: describe_container(value) for path, (value, _) in registry.containers.items()}
    info = {"versions": versions(), "world_size": size, "rank": rank, "containers": containers}
    if notes is not None:
        info["run"] = notes
    # Modules go first: asking FSDP for its state dict puts the parameters that the optimizer knows back in place.
    saved = {
        name: entry.capture(live)
        for name, entry in sorted(live.entries.items(), key=lambda item: item[1].kind != "module")
    }
    return Snapshot({name: saved[name] for name in live.entries}, info)
