"""The state of one training run, as a plug-in saves and restores it."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch.distributed as dist

from ..._distributed.group import Group, world
from ..._distributed.parts import keep_local_parts
from ..._distributed.shares import divide
from ..._engine import Engine
from ..._errors import UnsupportedError, warn
from ..._format.native import Encoded, encode, open_dict
from ..._format.snapshot import SavedModule, Snapshot
from ..._format.tensors import is_sharded
from ..._graph import Claims, Ignored, reach
from ..._graph.forms import FIXED, FUNCTION, HANDLE, OPAQUE, form_of
from ..._kinds.tracker import Variables
from ..._plan.options import LoadOptions as LoadOptions
from ..._plan.options import Options, parse_globs
from ..._report import Change, LoadReport, summarize
from ..._run.checkpointer import Applied
from .earlier import Earlier, changed_attributes, restore_attributes
from .sharded import links_to_gathered, links_to_shards
from .stored import OTHER_SHARDS, Captured, Opened, links_to_aliases

RandomState = dict[str, Any]


class PluginState:
    """Entries by name, on all ranks. Every rank makes the same calls.

    Attributes:
        ranks: For work on which the ranks must agree: `rank`, `size`, `agree`, `on_first_rank` and the gathers.
        claims: For what is the trainer's own: `close(object)` and `hide(object, *attributes)` keep the walk out.
        options: The user's options of `load`, less what the run has been through.
    """

    def __init__(self, options: Mapping[str, Any], ignore: Collection[str] = ()) -> None:
        self.check(options, ignore)
        self._engine = Engine(dist.group.WORLD if dist.is_available() and dist.is_initialized() else None)
        self._engine.ignore = parse_globs("ignore", ignore)
        self._asked = self.options = Options.parse(**options)
        self._applied = Applied().including(self._asked)
        self.ranks: Group = self._engine.group
        self.claims: Claims = self._engine.registry.tracker.claims
        self._left_out: list[Callable[[], Iterable[tuple[Any, str]]]] = []

    @staticmethod
    def check(options: Mapping[str, Any], ignore: Collection[str] = ()) -> None:
        """Refuse bad arguments when the plug-in is built, rather than at the first resume."""
        parse_globs("ignore", ignore)
        if Options.parse(**options).dry_run:
            raise ValueError("With dry_run the trainer would count on from the checkpoint, with nothing restored.")

    def hold(self, entries: Mapping[str, Any]) -> None:
        """Make these the entries. One that is there already keeps what it remembers of how it was built."""
        registry, entries = self._engine.registry, {"step": 0, **entries}
        for name in registry.values.keys() - {*entries, "metrics", "config"}:
            del registry.values[name]
        registry.update({name: it for name, it in entries.items() if registry.values.get(name, registry) is not it})

    def watch(self, objects: Mapping[str, Any]) -> None:
        """Save what training changes in these objects too. Unlike entries, they may come and go without a word."""
        self._engine.registry.watch(Variables(lambda: objects, lambda _: None))

    def reach(self, objects: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
        """The name and the object of all that these reach, short of what has been claimed."""
        return reach(objects, claims=self.claims)

    def ignores(self, name: str) -> bool:
        return Ignored(self._engine.ignore)(name)

    def only_code_can_make(self, values: Mapping[str, Any]) -> list[str]:
        """The names of the values that are or hold a new iterator, function, file or the like."""
        claims = self.claims.copy()
        for node in self._engine.registry.tracker.baseline.nodes if values else ():
            claims.close(node.value)

        def needs_code(value: object) -> bool:
            new = (part for _, part in [("", value), *reach({"value": value}, claims=claims)])
            return any(form_of(it) in (*OPAQUE, FIXED, FUNCTION, HANDLE) for it in new if not claims.is_closed(it))

        return [name for name, value in values.items() if needs_code(value)]

    def leave_out(self, attributes: Callable[[], Iterable[tuple[Any, str]]]) -> None:
        """At each capture, this gives the owners and the names of attributes that are not to be saved in that one."""
        self._left_out.append(attributes)

    def _snapshot(self, engine: Engine, grads: bool | None) -> Snapshot:
        with self._leaving_out(engine):
            return engine.capture(grads=grads)

    def changed_names(self) -> list[str]:
        """Of the attributes that a capture would store now."""
        tracker, entries = self._engine.registry.tracker, self._engine.registry.entries()
        with self._leaving_out(self._engine):
            roots, claims = tracker.roots(entries), tracker.claims_of(entries)
            return tracker.baseline.changes(roots, self._engine.ignore, claims).names

    def name_of(self, holder: object, attribute: str) -> str | None:
        """As `changed_names` would give it."""
        return self._engine.registry.tracker.baseline.name_of(holder, attribute)

    @contextmanager
    def _leaving_out(self, engine: Engine) -> Iterator[None]:
        tracker, claims = engine.registry.tracker, self.claims.copy()
        for attributes in self._left_out:
            for owner, name in attributes():
                claims.hide(owner, name)
        tracker.claims = claims
        try:
            yield
        finally:
            tracker.claims = self.claims

    def settle(self) -> None:
        """Take all that is new by now as made by the code, and so as there again at the next start."""
        self._engine.settle()

    def changed_attributes(self, ignore: Collection[str]) -> dict[str, Any]:
        """What training has changed so far on this rank, apart from weights and state dicts, as plain data."""
        return changed_attributes(self._engine, ignore)

    def restore_attributes(self, changed: dict[str, Any]) -> Callable[[], object]:
        """Put back what `changed_attributes` gave, ahead of a `restore`. Returns what undoes that."""
        return restore_attributes(self._engine, changed)

    def earlier(self, *, grads: bool | None = None) -> Earlier:
        """This rank's state as it is now, for a later `capture`."""
        return Earlier(self._snapshot(self._engine, grads))

    def __getitem__(self, name: str) -> Any:
        return self._engine.registry.values[name]

    def __setitem__(self, name: str, value: Any) -> None:
        self._engine.registry.set(name, value)

    def __contains__(self, name: str) -> bool:
        return name in self._engine.registry.values

    @property
    def notes(self) -> dict[str, Any]:
        """Plain data to store with each checkpoint, for `continue_from`."""
        return self._applied.as_notes()

    def continue_from(self, notes: Mapping[str, Any]) -> None:
        """Take the notes of the checkpoint to be resumed, so that a `rename` or `skip` is not repeated."""
        applied = Applied.of(notes)
        self.options, self._applied = applied.remainder(self._asked), applied.including(self._asked)

    def capture(
        self,
        *,
        grads: bool | None = None,
        without: Collection[str] = (),
        weights: Collection[str] | None = None,
        earlier: Earlier | None = None,
        alone: bool = False,
    ) -> Captured | None:
        """Every rank's state on rank 0, and None on the others. Rank 0's tensors are still the live ones.

        Args:
            grads: As for `save`.
            without: Entries to leave out.
            weights: The names of the model's weights, if the trainer stores only some.
            earlier: What to store in place of the present state.
            alone: Capture this rank's state, and ask nothing of the others.
        """
        engine = self._engine
        if alone:
            engine = Engine()
            engine.registry, engine.ignore = self._engine.registry, self._engine.ignore
        group, encoded = engine.group, self._encode(engine, grads, without, weights, earlier)
        share = divide(encoded, group.agree(lambda: keep_local_parts(encoded)), group, keep_one_file=True)
        if share.shard is not None:
            raise UnsupportedError(
                "This state is sharded across ranks, and so cannot be kept in the trainer's own checkpoint. Use DDP, "
                "or train without the plug-in. Nothing was written."
            )
        return None if share.state is None else Captured(share.state)

    def capture_sharded(
        self,
        stock: Mapping[str, Any],
        *,
        gathered: bool = False,
        grads: bool | None = None,
        without: Collection[str] = (),
        weights: Collection[str] | None = None,
        earlier: Earlier | None = None,
    ) -> tuple[Captured | None, dict[str, Any]]:
        """Like `capture`, for a trainer that stores shards. No rank gets another's.

        Args:
            stock: The trainer's own state dicts, by entry.
            gathered: Whether the trainer has made those whole on rank 0, for one file.

        Returns:
            The capture, and the sharded tensors that `stock` lacks, such as gradients. Store those with
            `torch.distributed.checkpoint`, and give them to `Opened.beside` as the entry `OTHER_SHARDS` of `stock`.
        """
        encoded = self._encode(self._engine, grads, without, weights, earlier)
        shards = {key: tensor for key, tensor in encoded.tensors.items() if is_sharded(tensor)}
        if gathered:
            links, whole = links_to_gathered(shards, stock, self.ranks)
            others = {}
        else:
            links, whole = links_to_shards(encoded.tensors, stock, self.ranks), {}
            others = {key: tensor for key, tensor in shards.items() if key not in links}
        encoded.tensors = {key: it for key, it in encoded.tensors.items() if key not in shards and key not in links}
        state = divide(encoded, None, self.ranks, keep_one_file=True).state
        if state is None:
            return None, others
        links |= links_to_aliases(state.tensors, stock) if gathered else {key: (OTHER_SHARDS, key) for key in others}
        return Captured(replace(state, tensors=state.tensors | whole), links), others

    def encoded(self, *, grads: bool | None, without: Collection[str], earlier: Earlier | None) -> Encoded:
        """This rank's state, for a `Sealer`. Its tensors are still the live ones."""
        return self._encode(self._engine, grads, without, None, earlier)

    def _encode(
        self,
        engine: Engine,
        grads: bool | None,
        without: Collection[str],
        weights: Collection[str] | None,
        earlier: Earlier | None,
    ) -> Encoded:
        def snapshot() -> Snapshot:
            captured = self._snapshot(engine, grads) if earlier is None else earlier.snapshot
            entries = {name: saved for name, saved in captured.entries.items() if name not in without}
            model = entries.get("model")
            if weights is not None and isinstance(model, SavedModule) and set(weights) < model.weights.keys():
                entries["model"] = replace(model, weights={name: model.weights[name] for name in weights})
            return replace(captured, entries=entries)

        return engine.group.agree(lambda: encode(snapshot()))

    def restore(
        self,
        opening: Callable[[], Opened],
        *,
        differences: Sequence[Change] = (),
        skip: Collection[str] = (),
        **overrides: Any,
    ) -> LoadReport:
        """Load all of a checkpoint, or nothing.

        Args:
            opening: Opens it. If this raises on one rank, it raises on all.
            differences: Why the resume cannot be exact, as far as only the plug-in knows. They are warned of first.
            skip: Entries that the plug-in leaves out, of which the report says nothing.
            **overrides: Options in place of the user's, such as `strict=False` or `weights_only=True`.
        """
        options = replace(self.options, skip=(*self.options.skip, *skip), **overrides)
        with self.ranks.agree(opening).snapshot as snapshot:
            own = self.ranks.agree(
                partial(self.spoiled, LoadReport(found=True, exact=True), differences, snapshot.name)
            )
            report = self._engine.restore(snapshot, options)
        changes = [change for change in report.changes if change.entry.partition("/")[0] not in skip]
        return self._of_all_ranks(LoadReport(True, report.exact and own.exact, [*changes, *own.changes]))

    def _of_all_ranks(self, report: LoadReport) -> LoadReport:
        """Only rank 0 logs its report, so one that is exact here names what differs on the first rank where not."""
        inexact = self.ranks.all_gather(None if report.exact else [c for c in report.changes if not c.is_harmless])
        rank = next((rank for rank, changes in enumerate(inexact) if changes is not None), None)
        if rank is None or not report.exact:
            return report
        theirs = [replace(change, detail=f"on rank {rank}: {change.detail}") for change in inexact[rank] or ()]
        return LoadReport(True, False, [*report.changes, *theirs])

    @staticmethod
    def spoiled(report: LoadReport, differences: Sequence[Change], source: object) -> LoadReport:
        """The report with differences that only the plug-in knows of, which are warned of as a load's are."""
        if not differences:
            return report
        warn(f"Resuming from {source}, with these differences:\n{summarize(differences)}")
        return LoadReport(report.found, False, [*report.changes, *differences])


def random_state() -> RandomState:
    """The state of the global generators, those of devices too, as plain data."""
    return _generators().state_dict()


def set_random_state(state: RandomState) -> None:
    saved = open_dict(state)
    saved.info["rank"], saved.info["world_size"] = world()  # It is this rank's, whichever took it.
    _generators().restore(saved, Options())


@contextmanager
def drawing_from(state: RandomState | None) -> Iterator[None]:
    """The global generators have this state in the block, and afterwards the one they had. None changes nothing."""
    if state is None:
        yield
        return
    before = random_state()
    set_random_state(state)
    try:
        yield
    finally:
        set_random_state(before)


def _generators() -> Engine:
    engine = Engine()
    engine.registry.set("step", 0)
    return engine
