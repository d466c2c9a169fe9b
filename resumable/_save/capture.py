"""From live objects to a snapshot."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from .._compat.switches import lasting_switches
from .._distributed.group import Group, world
from .._format.snapshot import CHANGES, SavedChanges, Snapshot
from .._graph import Ignored
from .._kinds import Live, Registry
from .._kinds.containers import describe_container
from .._kinds.ignoring import is_ignored_entry, without_ignored
from .._place.notes import notes_of_a_plain_state
from .._version import surroundings, versions


def capture(
    live: Live, registry: Registry, group: Group, notes: Mapping[str, Any] | None, ignored: Ignored
) -> tuple[Snapshot, dict[str, str]]:
    """The snapshot, and by name what has changed and could not be stored."""
    rank, size = world() if group.process_group is None else (group.rank, group.size)
    containers = {path: describe_container(value) for path, (value, _) in registry.containers.items()}
    info = {"versions": versions(), "world_size": size, "rank": rank, "containers": containers}
    info["surroundings"] = surroundings(registry.tracker.baseline.device)
    info["switches"] = lasting_switches()
    if notes is not None:
        info["run"] = notes
    if ignored:
        info["ignore"] = list(ignored.globs)
    # Modules go first: asking FSDP for its state dict puts the parameters that the optimizer knows back in place.
    ordered = sorted(live.entries.items(), key=lambda item: item[1].kind != "module")
    saved = {name: entry.capture(live) for name, entry in ordered if not is_ignored_entry(name, ignored)}
    entries = {name: some for name in live.entries if (some := saved.get(name)) is not None}
    changes = registry.tracker.changes(live.entries, entries, ignored.globs)
    if changed := registry.tracker.changed_globals(live.entries, changes, ignored):
        info["globals"] = changed
    if traces := registry.tracker.script_traces(live.entries, ignored):
        info["script"] = traces
    if registry.tracker.is_plain and (place := notes_of_a_plain_state(registry)):
        info["place"] = place
    return Snapshot(without_ignored(entries, ignored) | {CHANGES: SavedChanges(changes.stored())}, info), changes.lost
