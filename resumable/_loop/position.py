"""What a checkpoint holds of the loops: an entry that says where each stands, and roots for what they iterate over."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from .._compat.loaders import GET_ITERATOR
from .._engine import Engine
from .._graph import Claims
from .._kinds.tracker import Variables
from .._loader import ResumableLoader
from .._storage import Location
from .files import Keeper
from .passes import Pass
from .rereading import Reread
from .script import POSITION, Script

VERSION = 1
REPLAY = "<replay>"  # The root that holds the rewinds.
_OF_WORKERS = ("num_workers", "prefetch_factor", "persistent_workers", "pin_memory", "timeout", GET_ITERATOR.name)


class Position:
    """The entry. It is also what reads and writes the roots."""

    def __init__(self, engine: Engine, script: Script, passes: Sequence[Pass], location: Location) -> None:
        self._engine, self._script, self._passes = engine, script, passes
        self.ending: dict[str, Any] | None = None  # How the outermost loop was left, if by `break` or `return`.
        self.also: set[str] = set()  # Variables to store though the program no longer reads them.
        self.abandoned: set[str] = set()  # Other libraries' loaders that were left in the middle of an epoch.
        self.spent: dict[int, list[Any]] = {}  # By `for` statement, the iterators that its last pass has used up.
        self.loaded: dict[str, Any] = {}
        self.replay: list[dict[str, Any]] = []  # For each loaded pass.
        self.unplaced: list[str] = []  # The roots of the last load that no variable has.
        self.kept: frozenset[str] = frozenset()  # The variables that the next load leaves as they are.
        self._whole: set[str] = set()
        self._captured: dict[str, Any] | None = None
        engine.registry.set(POSITION, self)
        self._claim()
        engine.registry.watch(Variables(self._read, self._write))
        self.files = Keeper(location, engine.group, script.texts)

    def release(self) -> None:
        """End the cycles of references, so that the script's objects go when the script lets go of them."""
        self._engine.registry.tracker.variables = None
        self.files.end()
        del self._engine, self._script, self.files

    def state_dict(self) -> dict[str, Any]:
        if self._captured is None:  # A load is asking what it looks like.
            return {}
        script, found = self._script, self._script.variables(near=True)
        dead = {name: it.value for name, it in found.items() if it.is_bound and not it.is_live}
        return {
            "version": VERSION,
            "passes": [self._stored(pass_) for pass_ in self._passes],
            "ending": self.ending,
            "abandoned": sorted(self.abandoned),
            "variables": list(found),
            "dead": list(dead),
            "settings": script.settings(),
            **self.files.stored(script.held(), dead.values()),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.loaded = state or self.loaded

    def _stored(self, pass_: Pass) -> dict[str, Any]:
        return {
            "site": pass_.site.stored(),
            "feeds": [feed.state(self._script) for feed in pass_.source.feeds],
            "around": pass_.around,
            "pending": pass_.pending,
            "is_open": pass_.is_open,
            "finished": [finished.site.stored() for finished in pass_.finished],
        }

    @contextmanager
    def capturing(self) -> Iterator[None]:
        """Around a save."""
        script, ignore = self._script, self._engine.ignore
        script.follow_imports()
        marked = (name for pass_ in self._passes if pass_.mark for name in pass_.live_at_head() & pass_.assigned())
        values = script.values(also={*self.also, *marked})
        iterated = self._iterated()
        replay = [
            {
                "feeds": [
                    feed.remnants(script, is_open=pass_.is_open or bool(self.ending)) for feed in pass_.source.feeds
                ],
                "start": script.rewind_to(pass_.mark, values) if pass_.mark else None,
                "finished": [script.rewind_to(finished.mark, values) for finished in pass_.finished],
            }
            for pass_ in self._passes
        ]
        made_again = script.made_again(values, self._passes[0].loop) if len(self._passes) > 1 else []
        made_again += (values[name] for name in self._whole & values.keys())
        self._engine.registry.tracker.baseline.settle_only([*made_again, *iterated.values()])
        self._claim()
        self._captured = values | iterated | {REPLAY: replay}
        self._engine.ignore += tuple(script.replaced_entries(self._captured))
        try:
            yield
        finally:
            self._captured, self._engine.ignore = None, ignore
            self._engine.registry.tracker.baseline.settle_only([])

    def store_whole(self, roots: Collection[str]) -> None:
        """For variables whose baseline is not the code's, so that a change since then would be only part of it."""
        entries = self._script.entries
        self._whole = {name for name in roots if name and name not in entries and not name.startswith("<")}
        self._engine.registry.tracker.baseline.remove(self._whole)
        self._script.forget(self._whole)

    def before_load(self) -> None:
        """What the statements have made so far is filled in place, since iterators and closures refer to it."""
        self._claim()
        self._script.follow_imports()
        self.unplaced = []
        self._engine.settle()

    def _claim(self) -> None:
        """The iterators that a resume makes anew, and the settings of loaders that change no batch."""
        feeds = (feed for pass_ in self._passes for feed in pass_.source.feeds if isinstance(feed, Reread))
        spent = (iterator for iterators in self.spent.values() for iterator in iterators)
        claims = Claims([*spent, *(iterator for feed in feeds for iterator in feed.iterators())])
        for entry in self._script.entries.values():
            if isinstance(entry, ResumableLoader):
                claims.hide(entry.dataloader, *_OF_WORKERS)
        self._engine.registry.tracker.claims = claims

    def _feeds(self) -> Iterator[tuple[str, Any]]:
        for depth, pass_ in enumerate(self._passes, 1):
            for number, feed in enumerate(pass_.source.feeds):
                yield f"<iterable {depth}{'+' * number}>", feed

    def _iterated(self) -> dict[str, Any]:
        return {root + name: v for root, feed in self._feeds() for name, v in feed.objects(self._script).items()}

    def _read(self) -> Mapping[str, Any]:
        return self._captured or self._script.values() | self._iterated()

    def _write(self, values: Mapping[str, Any]) -> None:
        self.replay = values.get(REPLAY, self.replay)
        for root, feed in self._feeds():
            feed.adopt({name.removeprefix(root): value for name, value in values.items() if name.startswith(root)})
        own = {name: value for name, value in values.items() if not name.startswith("<")}
        self.unplaced = self._script.assign(own, self.kept)
