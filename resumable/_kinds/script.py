"""The variables that the training loop carries and no entry holds. A state restores none, so it names them.

A checkpoint has a digest of each that training has changed, and a load names those that are not as they were. It also
has one of the data that training leaves alone. A script may build those after the load, so the first step compares.
"""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from itertools import dropwhile
from types import CodeType, FrameType, FunctionType
from typing import Any, NamedTuple

from .._code.flow import flow_of
from .._code.interpreter import frame_of_thread
from .._compat.bookkeeping import is_trainer
from .._distributed.group import world
from .._errors import warn
from .._format.damage import parsing
from .._format.snapshot import Snapshot
from .._frames import users_frames
from .._frames.carried import Carried, Home, Loop, Reading, defining_frame, look_up, running_loops
from .._frames.origins import follows_the_state, loops_around
from .._frames.process import UsersCode
from .._generators import is_generator
from .._graph import Claims, Described, Ignored, is_users
from .._graph.contents import is_a_vast_map, is_a_writable_map
from .._graph.forms import ATOMS
from .._plan.plan import Plan
from .._report import abridge
from .suspects import UNKNOWN, Holdings, Suspects, digest_of, digest_of_data
from .unheld import bare_loaders, has_persistent_workers, reads_a_loader
from .watching import VAST_DETAIL, IsHeld, Parts

Traces = dict[str, Any]  # As a checkpoint has them: the `rank`, and by name the `changed` and the `fixed` digests.
_VAST, _MID_EPOCH, _WORKERS = "vast", "mid-epoch", "workers"  # In place of a digest.
_CURE = "add it to the state, or pass ignore if your code restores it or only a log depends on it"
_DETAILS = {
    _VAST: VAST_DETAIL,
    _MID_EPOCH: "is a DataLoader in the middle of an epoch; wrap it in a ResumableLoader, and add that to the state",
    _WORKERS: "is a DataLoader with persistent workers; wrap it in a ResumableLoader, and add that to the state",
}
# The names that this process has saved a digest of. Only a generator is kept, to tell whether it lives on to a load.
_saved_here: dict[str, object] = {}


class _Lasting(NamedTuple):
    """A variable that a loop hands on to the code after it, where a save may come."""

    home: Home
    loop: CodeType
    is_used: bool


class _Scope(Claims):
    """Closes what is held, the code and trainers of packages, and the running functions' variables."""

    def __init__(self, is_held: IsHeld, frames: Sequence[FrameType]) -> None:
        super().__init__()
        self._is_held, self._frames = is_held, frames

    def is_closed(self, value: Any) -> bool:
        if type(value) in ATOMS:
            return False
        if self._is_held(value) or reads_a_loader(value):
            return True
        if type(value) is FunctionType:
            return not (is_users(value.__code__) or "__wrapped__" in vars(value))
        return is_trainer(type(value)) and not is_users(type(value))

    def hidden(self, value: Any) -> Collection[Any]:
        frame = defining_frame(value.__code__, self._frames) if type(value) is FunctionType else None
        return flow_of(frame.f_code).local_names if frame else ()


class _View:
    """The script at one moment. Each variable is described once, and what is ignored not at all."""

    def __init__(self, frames: Sequence[FrameType], holdings: Holdings, ignored: Ignored) -> None:
        self.frames, self._holdings, self._ignored = frames, holdings, ignored
        self._described: dict[tuple[str, int], Described] = {}

    def describe(self, name: str, value: Any) -> Described:
        if (name, id(value)) not in self._described:
            scope = _Scope(self._holdings.is_held, self.frames)
            self._described[name, id(value)] = Described(name, value, scope, ignored=self._ignored)
        return self._described[name, id(value)]

    def parts_of(self, name: str, value: Any) -> Iterable[object]:
        return () if self._ignored(name) else self.describe(name, value).opened.values()

    def read(
        self, loops: Sequence[Loop], start: Callable[[Loop], int], homes: dict[str, int]
    ) -> tuple[Reading, dict[str, Carried]]:
        """With the variables that are neither ignored nor a copy of an entry."""
        reading, around = Reading(self.frames, loops, start, self.parts_of, homes), loops_around(self.frames)
        is_held, entries = self._holdings
        own = (it for it in reading.carried.items() if not (self._ignored(it[0]) or is_held(it[1].variable.value)))
        return reading, {name: it for name, it in own if not follows_the_state(it.variable, entries, around)}


class Script:
    """It keeps digests rather than objects. Under a `Run` it names no changed variable but a memory map."""

    def __init__(self, *, is_under_a_run: bool = False) -> None:
        self._is_under_a_run = is_under_a_run
        self._thread = threading.get_ident()  # That trains. Another may save.
        self._first: dict[str, Parts] = {}  # By name, each variable as the first step or save to meet it found it.
        self._homes: dict[str, int] = {}
        self._lasting: dict[str, _Lasting] = {}
        self.expected: dict[str, str] = {}  # The digests that an exact load has left to the first step.
        self._has_saved = False
        self._sweeps = [loop.flow.code for loop in running_loops(users_frames())]  # Around the state's building.

    def __reduce__(self) -> tuple[Callable[[], Script], tuple[()]]:
        """A copy of a state starts to watch anew."""
        return functools.partial(Script, is_under_a_run=self._is_under_a_run), ()

    def _training_loops(self, frames: Sequence[FrameType]) -> list[Loop]:
        """A caller's loop around the state's building is one over runs, if there is another inside it."""
        loops = running_loops(frames)
        return list(dropwhile(lambda loop: loop.flow.code in self._sweeps, loops)) or loops

    def begin(self, holdings: Holdings) -> tuple[list[UsersCode], list[object]]:
        """Before the first step. Returns the code and the objects that the loops use."""
        self._thread = threading.get_ident()
        view, expected, self.expected = _View(users_frames(), holdings, Ignored()), self.expected, {}
        loops = self._training_loops(view.frames)
        reading, inner = view.read(loops, lambda loop: loop.heads[-1], self._homes)
        _, outer = view.read(loops, lambda loop: loop.heads[0], self._homes)
        values = {name: it.variable.value for name, it in (inner | outer).items()}
        now = {name: view.describe(name, value) for name, value in values.items()}
        self._first = {name: it.found for name, it in now.items()} | self._first
        self._lasting = {name: _Lasting(it.home, it.loop.flow.code, it.is_used) for name, it in outer.items()}
        found = {name: digest_of_data(now[name].found, values[name]) for name in expected.keys() & now}
        if names := sorted(name for name, digest in found.items() if digest != expected[name]):
            warn(
                f"This run may go on differently: {abridge(names)} differs from the saved run's, although training "
                "leaves it alone. Make it before the load and from a fixed seed, or add it to the state. If the change "
                "is meant, or only a log depends on it, pass ignore to save."
            )
        return list(reading.code.items()), [part for it in now.values() for part in it.opened.values()]

    def traces(self, holdings: Holdings, ignored: Ignored) -> Traces:
        """At a save."""
        view = _View(users_frames(frame_of_thread(self._thread)), holdings, ignored)
        reading, carried = view.read(self._training_loops(view.frames), lambda loop: loop.next_place, self._homes)
        suspects, changed, fixed = Suspects(view.frames, reading, holdings, ignored), dict[str, str](), dict[str, str]()
        looping = [loop.flow.code for loop in reading.loops]
        outermost = [code for code in looping if code not in self._sweeps][:1]
        left = ((name, it.home) for name, it in self._lasting.items() if it.loop not in looping and not ignored(name))
        values = {name: value for name, home in left for value in look_up(name, view.frames, home)[:1]}
        for root, value in (values | {name: it.variable.value for name, it in carried.items()}).items():
            now, it = view.describe(root, value), carried.get(root)
            first = self._first.setdefault(root, now.found)
            is_used, is_assigned = (it.is_used, it.is_assigned) if it else (self._lasting[root].is_used, False)
            names = suspects.among(root, now, first, is_used=is_used, is_assigned=is_assigned)
            for name in (name for name in names if not self._is_under_a_run or is_a_writable_map(now.opened.get(name))):
                part = now.opened.get(name)
                changed[name] = _VAST if is_a_vast_map(part) else digest_of(name, now.found, ignored, first)
                _saved_here[name] = part if is_generator(part) else None
            # An inner function's may be another in each of its calls.
            is_for_the_whole_run = it is None or it.loop.flow.code in (*self._sweeps, *outermost)
            is_fixed = (
                is_used and is_for_the_whole_run and not names and not (ignored and any(map(ignored, now.opened)))
            )
            digest = digest_of_data(first, value) if is_fixed else ""
            if digest and digest == digest_of_data(now.found, value):
                fixed[root], _saved_here[root] = digest, _saved_here.get(root)
        if not self._is_under_a_run:
            changed |= {name: mark for name, mark in _loaders_under_way(view, carried, holdings) if not ignored(name)}
        self._has_saved = True
        return {"rank": world()[0], "changed": changed, "fixed": fixed} if changed or fixed else {}

    def note(self, plan: Plan, saved: Traces, holdings: Holdings, ignored: Ignored) -> None:
        """At a load. The script may yet restore them itself, so the resume stays exact."""
        view, noted = _View(users_frames(), holdings, ignored), {change.entry for change in plan.changes}
        going_on = set() if self._has_saved else _going_on(view.frames)
        for name, digest in saved["changed"].items():
            root, _, inner = name.partition("/")
            if ignored(name) or root in noted or (name in _saved_here and root in going_on):
                continue
            found = [] if digest in _DETAILS else [view.describe(root, it) for it in look_up(root, view.frames)]
            generator = _saved_here.get(name)
            if generator is not None and any(it.opened.get(name) is generator for it in found):
                continue
            now = {digest_of(name, it.found, ignored) for it in found if saved["rank"] == world()[0]} - {UNKNOWN}
            if digest not in now:
                doubt = "is not" if now and digest != UNKNOWN else "may not be"
                detail = _DETAILS.get(digest, f"{doubt} as it was at the save; {_CURE}")
                plan.note("unlisted", root, inner, detail, exact=True)


def _loaders_under_way(view: _View, carried: Mapping[str, Carried], holdings: Holdings) -> Iterator[tuple[str, str]]:
    for root, it in carried.items():
        parts = view.describe(root, it.variable.value).opened
        yield from ((name, _WORKERS) for name, part in parts.items() if has_persistent_workers(part))
    yield from ((name, _MID_EPOCH) for name in bare_loaders(loops_around(view.frames), holdings.is_held))


def _going_on(frames: Sequence[FrameType]) -> set[str]:
    """A loop that builds one state after another, as a test does, goes on with its own variables."""
    return {name for loop in running_loops(frames) for name in loop.flow.live_at(loop.heads[0])}


def fixed_digests(snapshot: Snapshot, ignored: Ignored) -> dict[str, str]:
    """Those that this rank has taken, for `Script.expected`."""
    with parsing(snapshot.name):
        saved = snapshot.info.get("script", {})
        fixed = saved["fixed"] if saved.get("rank") == world()[0] else {}
        going_on = _going_on(users_frames()) & _saved_here.keys() if fixed else ()
        return {name: digest for name, digest in fixed.items() if not ignored(name) and name not in going_on}
