"""The state, or a part of it, as it was some time before the save."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import fields, replace
from typing import Any

from torch import Tensor

from ..._engine import Engine
from ..._format import native
from ..._format.snapshot import CHANGES, Saved, SavedChanges, SavedModule, SavedOptimizer, Snapshot
from ..._format.tensors import is_sharded
from ..._format.tree import leaves, map_leaves
from ..._graph import Changes, Terms, Undo
from ..._graph.contents import fingerprints
from ..._loader import ResumableLoader


class Earlier:
    """A capture that a later save can store. Weights and moments are not copied, so they must not change meanwhile."""

    def __init__(self, snapshot: Snapshot) -> None:
        large = [
            saved.content for saved in snapshot.entries.values() if isinstance(saved, (SavedModule, SavedOptimizer))
        ]
        self._shared = {str(id(leaf)): leaf for _, leaf in leaves(large) if isinstance(leaf, Tensor)}
        self._fingerprints = fingerprints(self._shared)
        copies: dict[int, Tensor] = {}

        def keep(leaf: Any) -> Any:
            if not isinstance(leaf, Tensor) or str(id(leaf)) in self._shared:
                return leaf
            if id(leaf) not in copies:
                copies[id(leaf)] = leaf.detach().clone() if is_sharded(leaf) else leaf.detach().to("cpu", copy=True)
            return copies[id(leaf)]

        def kept(saved: Saved) -> Saved:
            return replace(saved, **{part.name: map_leaves(getattr(saved, part.name), keep) for part in fields(saved)})

        self.snapshot = replace(snapshot, entries={name: kept(saved) for name, saved in snapshot.entries.items()})

    def is_intact(self) -> bool:
        return fingerprints(self._shared) == self._fingerprints


def changed_attributes(engine: Engine, ignore: Collection[str]) -> dict[str, Any]:
    tracker, entries = engine.registry.tracker, _without_loaders(engine)
    roots = tracker.roots(entries)
    changes = tracker.baseline.changes(roots, [*engine.ignore, *ignore], tracker.claims_of(entries))
    changes.digests, changes.kept, changes.constants = {}, {}, {}  # They only serve to compare.
    return native.to_dict(native.encode(Snapshot({CHANGES: SavedChanges(changes.stored())})))


def restore_attributes(engine: Engine, changed: dict[str, Any]) -> Undo:
    tracker, entries = engine.registry.tracker, _without_loaders(engine)
    changes = Changes.parse(native.open_dict(changed).entries[CHANGES].content)
    terms = Terms(rewinds=False, compares=False)
    restoration = tracker.baseline.restore(changes, tracker.roots(entries), tracker.claims_of(entries), terms)
    restoration.finish()
    return restoration.undo


def _without_loaders(engine: Engine) -> dict[str, Any]:
    """A loader keeps the walk out of its dataset, but the next one starts from that dataset as it is by then."""
    return {name: it for name, it in engine.registry.entries().items() if not isinstance(it.value, ResumableLoader)}
