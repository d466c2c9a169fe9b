"""The engine behind a `ResumableState`. `Run`, `testing` and the trainers' plug-ins use it and nothing deeper.

The code that only loads need is imported by the first load, so that a script that only saves does not wait for it.
"""

from __future__ import annotations

import errno
from collections.abc import Callable, Collection, Iterator, Mapping
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any, Protocol

from torch.distributed import ProcessGroup

from ._distributed.group import Group
from ._distributed.parts import needs_group, sharded_keys
from ._errors import CheckpointError, MismatchError, warn
from ._format import native
from ._format.snapshot import CHANGES, SavedValue, Snapshot
from ._graph import Ignored, Undo
from ._kinds import Live, Registry
from ._kinds.aliases import storage_of
from ._kinds.module.entry import ModuleEntry
from ._kinds.module.frozen import changed_shards
from ._kinds.script import fixed_digests
from ._metrics import MetricLog
from ._place.notes import CodeAhead
from ._plan.options import Options
from ._plan.plan import Plan
from ._plan.problems import argument
from ._report import Change, LoadReport, abridge, summarize
from ._save.capture import capture
from ._save.saver import SaveOptions, Saver
from ._storage import Location


@dataclass(frozen=True)
class Origin:
    """The checkpoint that a state goes on from: the last one that gave it its step, or that a `Run` wrote of it."""

    path: str
    notes: Mapping[str, Any]  # Its run's, if a `Run` wrote it.


class Reviewer(Protocol):
    """Sees each load before anything is changed for good, and may raise or add to its notes."""

    def review_checkpoint(self, snapshot: Snapshot, options: Options) -> Options:
        """Gives the options that are left for the load."""

    def review_plan(self, plan: Plan) -> None: ...


class Engine:
    """Saves and loads the entries of one registry. With a process group, every rank calls `save` and `load`."""

    def __init__(self, process_group: ProcessGroup | None = None) -> None:
        self.registry = Registry()
        self.group = Group(process_group)
        self.metrics = MetricLog(self.registry)
        self.saver = Saver(self.registry, self.group)
        self.loads = 0  # How many have been applied.
        self.loaded_step: int | None = None  # As the last of them left it.
        self.ignore: tuple[str, ...] = ()  # Globs, for every save and load.
        self.reviewer: Reviewer | None = None
        self._warned_of: set[str] = set()  # What cannot be stored.
        self.origin: Origin | None = None
        self._partly_loaded = False
        self._unused: tuple[object, list[str]] | None = None  # The last loaded path, and the entries only it has.

    def live(self) -> Live:
        """The entries as they are now."""
        return Live(self.registry.entries(), group=self.group.process_group)

    def capture(
        self,
        *,
        grads: bool | None = None,
        notes: Mapping[str, Any] | None = None,
        trims_base: bool = True,
        ignore: Collection[str] = (),
        warns: bool = True,
    ) -> Snapshot:
        """What a save would write. It shares memory with the live objects. `notes` are a run's."""
        if self._partly_loaded:
            raise CheckpointError("A load failed midway and left this state partly loaded. Load again before saving.")
        self.registry.tracker.has_begun = True
        live = replace(self.live(), grads=grads, trims_base=trims_base, ignore=(*self.ignore, *ignore))
        snapshot, lost = capture(live, self.registry, self.group, notes, Ignored(live.ignore))
        self._warn_of_unstorable(lost if warns else {})
        snapshot.info |= self.metrics.info()
        return snapshot

    def _warn_of_unstorable(self, lost: Mapping[str, str]) -> None:
        if new := [Change("unsaved", "", name, what) for name, what in lost.items() if name not in self._warned_of]:
            self._warned_of.update(lost)
            warn(
                f"These cannot be stored, so a resume will not be exact:\n{summarize(new)}\n"
                "Give such an object, or what holds it, state_dict and load_state_dict, or pass its class to "
                "resumable.register. Make a function or set a token before the state is built or loaded, and loop "
                f"over a ResumableLoader. If the run does not depend on it, pass {argument('ignore', new[0].name)}."
            )

    @contextmanager
    def reviewed_by(self, reviewer: Reviewer | None) -> Iterator[None]:
        earlier, self.reviewer = self.reviewer, reviewer
        try:
            yield
        finally:
            self.reviewer = earlier

    def settle(self) -> None:
        """Take all that is new by now as made by the code, and so as there again at the next start."""
        self.registry.tracker.settle(self.registry.entries())

    def save(
        self,
        location: Location,
        options: SaveOptions,
        *,
        notes: Mapping[str, Any] | None = None,
        committed: Callable[[], object] | None = None,
    ) -> Future[None] | None:
        """`committed` runs on the first rank once the checkpoint is whole, in the thread that wrote it."""

        def snapshot() -> Snapshot:
            captured = self.capture(grads=options.grads, notes=notes, ignore=options.ignore)
            self._warn_of_lost_entries(captured, location)
            return captured

        if self.group.size > 1:
            self._agree_on_frozen_bases()
        return self.saver.save(snapshot, location, options, committed)

    def _agree_on_frozen_bases(self) -> None:
        """A sharded weight leaves the frozen base on all ranks once any rank's part of it has changed."""

        def changed_here() -> dict[str, set[str]]:
            return {m.name: changed_shards(m.weights()[0], m.base) for m in self.live().of(ModuleEntry) if m.base}

        with self.group.uninterrupted():
            by_rank = self.group.all_gather(self.group.agree(changed_here))
        for module in self.live().of(ModuleEntry) if any(by_rank) else ():
            changed = {name for found in by_rank for name in found.get(module.name, ())}
            module.base = {name: text for name, text in module.base.items() if name not in changed}

    def _warn_of_lost_entries(self, captured: Snapshot, location: Location) -> None:
        if self._unused is None or self._unused[0] != location.identity:
            return
        kept = {name for name, saved in captured.entries.items() if not SavedValue.is_none(saved)}
        if lost := [name for name in self._unused[1] if name not in kept]:
            warn(f"Saving over {location} loses {abridge(lost)}, which it holds and this run does not use.")
        self._unused = None

    def wait(self) -> None:
        """Wait for a background save, and raise its error if it had one."""
        self.saver.wait()

    def load(self, location: Location, options: Options) -> LoadReport:
        with self.group.uninterrupted():
            return self._load(location, options)

    def _load(self, location: Location, options: Options) -> LoadReport:
        from ._opening import holds_nothing, open_snapshot

        self.saver.wait(quietly=True)  # It may be writing this very file.
        absent = self.group.all_gather(self.group.agree(lambda: options.missing_ok and holds_nothing(location)))
        if all(absent):
            self.settle()
            return LoadReport(found=False, exact=False)
        if any(absent):
            raise FileNotFoundError(errno.ENOENT, "Only some ranks see it; use storage that all share", str(location))
        with ExitStack() as stack:
            snapshot = self.group.agree(lambda: stack.enter_context(open_snapshot(location)))
            if len(set(self.group.all_gather(snapshot.digest))) > 1:
                raise MismatchError(
                    f"The ranks have opened different checkpoints; here it is {location}. Pass the same path on all, "
                    "on storage that they share. Nothing was changed."
                )
            return self.restore(snapshot, options, location.identity)

    def load_dict(self, data: Mapping[Any, Any], options: Options) -> LoadReport:
        """Load a dict in memory as the file of that dict."""
        from ._foreign.readers.memory import open_dict

        live = set(map(storage_of, self.live().restored()))
        with self.group.uninterrupted():
            snapshot = self.group.agree(lambda: open_dict(data, lambda tensor: storage_of(tensor) in live))
            return self.restore(snapshot, options)

    def restore(self, snapshot: Snapshot, options: Options, source: object = None) -> LoadReport:
        """Load an opened snapshot. `source` is the identity of its location, if it has one."""
        from ._load import carry_out, make_plan, view_for_rank

        self.saver.wait(quietly=True)  # It may still be copying the tensors.
        histories = set(self.metrics.histories)
        view = view_for_rank(snapshot, self.registry, options, self.group)
        options, undo = replace(options, ignore=self.ignore), Undo()

        def planned() -> Plan:
            left = options if self.reviewer is None else self.reviewer.review_checkpoint(view.snapshot, options)
            seen = replace(view, plan=Plan.join(Plan(left), view.plan))
            made = make_plan(self.registry, seen, left, self.group, self.metrics.created, undo)
            if self.reviewer is not None:
                self.reviewer.review_plan(made)
            return made

        try:
            plan = self.group.agree(planned)
            fixed = fixed_digests(view.snapshot, Ignored(self.ignore))
            ahead = CodeAhead(view.snapshot, Ignored(self.ignore))
            carry_out(plan, snapshot, self.group, mark=self._mark_partly_loaded)
        except BaseException:
            undo()
            raise
        if options.dry_run:
            undo()
        else:
            self.registry.tracker.has_begun |= CHANGES in snapshot.entries and not options.weights_only
            self.metrics.loaded(snapshot, histories, plan.restored)
            self.loaded_step = self.registry.values["step"]
            self.loads += 1
            self.registry.tracker.note_given(self.registry.entries())
            if plan.exact and (script := self.registry.tracker.script) is not None:
                script.expected = fixed
            if "step" in plan.restored:
                self.origin = Origin(snapshot.name, snapshot.info.get("run", {}))
            self._unused = (source, plan.unused) if plan.unused else None
        ahead.tell(plan, self.registry)
        return plan.report()

    def _mark_partly_loaded(self, partly: bool) -> None:
        self._partly_loaded = partly

    def state_dict(self) -> dict[str, Any]:
        encoded = native.encode(self.capture())
        if sharded_keys(encoded) is not None:
            raise needs_group("save(path) rather than state_dict()")
        return native.to_dict(encoded)

    def load_state_dict(self, state_dict: Mapping[str, Any], options: Options) -> LoadReport:
        if not native.is_native_dict(state_dict):
            raise CheckpointError("This is not what ResumableState.state_dict() returns. Pass it to load() instead.")
        with self.group.uninterrupted():
            return self.restore(native.open_dict(state_dict), options)
