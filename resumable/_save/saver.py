"""Writing a snapshot: now, or in the background.

Only capturing, encoding and staging happen on the calling thread of a background save. Comparing the ranks' tensors,
dividing them and writing follow on the writer's.
"""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, replace
from typing import Any, Literal

from .._distributed.group import Group
from .._distributed.parts import Part, keep_local_parts, needs_group
from .._distributed.shares import divide, must_stay_one_file, write_share
from .._format.native import Encoded, encode
from .._format.snapshot import Snapshot
from .._format.tree import detached_copy
from .._garbage import collection_postponed
from .._kinds import Live, Registry
from .._kinds.steps import Watch, wait_for_copies
from .._storage import Location, OpenFile
from .background import BackgroundWriter
from .finite import notes_on_weights, weight_keys
from .overlap import Late, find_late
from .staging import Staged, Stager

Background = bool | Literal["overlap"]


@dataclass(frozen=True)
class SaveOptions:
    background: Background = False
    durable: bool = True
    grads: bool | None = False
    ignore: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if isinstance(self.background, str) and self.background != "overlap":
            raise ValueError(f'background must be False, True or "overlap", not {self.background!r}.')


@dataclass
class _Prepared:
    """All that a save takes from the live objects."""

    encoded: Encoded  # Without its info, to which the writer still adds.
    info: dict[str, Any]
    parts: dict[str, Part] | None
    staged: Staged | None
    notes: dict[str, Any]  # The run's own dict.
    weights_to_judge: dict[str, bool] | None
    watches: list[Watch]  # Of the optimizers whose steps wait for the late copies.


class Saver:
    """Writes one state's checkpoints."""

    def __init__(self, registry: Registry, group: Group) -> None:
        self.registry, self.group = registry, group
        self.background, self.stager = BackgroundWriter(), Stager()

    def save(
        self,
        snapshot: Callable[[], Snapshot],
        location: Location,
        options: SaveOptions,
        committed: Callable[[], object] | None,
    ) -> Future[None] | None:
        """Where a run's notes have `"finite": None`, that is filled in from what is written, before `committed`.

        If the last background save has failed, this one is written in the foreground, and then that error is raised.
        """

        def write(prepared: _Prepared, group: Group) -> None:
            _write(prepared, location, group, durable=options.durable)
            if committed is not None:
                group.on_first_rank(committed)

        with self.group.uninterrupted():
            self._require_same_call(location, options)
            try:
                self.group.agree(self.wait)
            except Exception:
                prepared = self.group.agree(lambda: self._prepare(snapshot, replace(options, background=False)))
                write(prepared, self.group.for_one_task())
                raise
            prepared = self.group.agree(lambda: self._prepare(snapshot, options))
            group = self.group.for_one_task()
            if prepared.staged is None:
                write(prepared, group)
                return None
            try:
                future = self.background.submit(lambda: write(prepared, group))
                if prepared.staged.copies_late:
                    prepared.staged.fence.put_up(prepared.watches)
            except BaseException:
                self.background.wait(quietly=True)  # Without its fence, the next step would spoil the copy.
                raise
            return future

    def wait(self, *, quietly: bool = False) -> None:
        """Wait for the write in flight and raise its error, once. `quietly` leaves the error for a later call."""
        wait_for_copies()  # Other states' too, as they may share tensors with this one.
        self.background.wait(quietly=quietly)

    def _require_same_call(self, location: Location, options: SaveOptions) -> None:
        path = None if isinstance(location, OpenFile) else str(location)
        paths, modes = map(set, zip(*self.group.all_gather((path, bool(options.background))), strict=True))
        if len(paths) > 1:
            raise ValueError(
                f"With process_group all ranks save one checkpoint, but they passed {sorted(map(str, paths))}. Pass "
                "the same path on all; what differs by rank is kept for each. Nothing was written."
            )
        if len(modes) > 1:
            raise ValueError("Only some ranks asked for a background save. Pass the same on all. Nothing was written.")

    def _prepare(self, capture: Callable[[], Snapshot], options: SaveOptions) -> _Prepared:
        with collection_postponed():
            snapshot = capture()
            encoded = encode(replace(snapshot, info={}), keeps_stacks=bool(options.background) or self.group.size == 1)
            notes = snapshot.info.get("run", {})
            judges_weights, overlaps = notes.get("finite", True) is None, options.background == "overlap"
            live = Live(self.registry.entries() if judges_weights or overlaps else {})
            weights = weight_keys(live, encoded) if judges_weights else None
            late = find_late(live, snapshot, encoded) if overlaps else Late()
            parts = keep_local_parts(encoded)
            if parts is not None and self.group.process_group is None:
                raise needs_group("save(path)")
            staged = self.stager.stage(encoded.tensors, late.tensors) if options.background else None
        if staged is not None:
            encoded.tensors = dict(staged.tensors)
        return _Prepared(encoded, detached_copy(snapshot.info), parts, staged, notes, weights, late.watches)


def _write(prepared: _Prepared, location: Location, group: Group, *, durable: bool) -> None:
    if prepared.staged is not None:
        group.agree(prepared.staged.finish)
    if prepared.weights_to_judge is not None:
        found = notes_on_weights(prepared.encoded.tensors, prepared.weights_to_judge, group)
        prepared.notes.update(found)
        prepared.info["run"] |= found
    prepared.encoded.add_info(prepared.info)
    keep_one_file = group.size > 1 and group.on_first_rank(lambda: must_stay_one_file(location))
    share = divide(prepared.encoded, prepared.parts, group, keep_one_file=keep_one_file)
    write_share(share, location, group, durable=durable)
