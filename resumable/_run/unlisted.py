"""The script's variables that training changes and no entry holds. A `Run` restores none, so it names them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from functools import partial
from types import FrameType
from typing import Any

from .._code.flow import ForLoop, flow_of, place_of
from .._code.interpreter import get_locals, is_function
from .._code.renewals import is_a_meter, is_read_first, reads_in
from .._engine import Engine
from .._format.snapshot import Snapshot
from .._frames import Process, Variable, users_code, users_frames, users_namespaces, variables
from .._frames.found import Found
from .._frames.origins import RunningLoops, follows_the_state, loops_around
from .._graph import Baseline, Changes, Claims, Ignored, describe, is_clock, is_handle, is_leaf, reach
from .._graph.contents import is_a_writable_map
from .._graph.forms import code_name
from .._kinds.unheld import bare_loaders, has_persistent_workers, reads_a_loader, trained_kind
from .._loader import ResumableLoader
from .._place.modes import modes_of
from .._place.notes import Notes, notes_on, read_notes, tell
from .._place.repeated import Restart
from .._place.skipped import Uses
from .._plan.options import Options
from .._plan.plan import Plan
from .._state import AnyState, engine_of
from .foresight import Foresight

UNLISTED = "unlisted"  # Among a checkpoint's notes: by name, what it is, or "" for a plain value.
_MOST_NAMES = 3  # Of one variable's parts.


class _Listed(Claims):
    """Closes writable memory maps, which the state compares, and what the entries hold."""

    def __init__(self, engine: Engine) -> None:
        tracker = engine.registry.tracker
        super().__init__(engine.registry.values.values())
        self._knows, self._of_entries = tracker.baseline.knows, tracker.claims_of(engine.registry.entries())

    def is_closed(self, value: Any) -> bool:
        return self.is_left(value) or is_a_writable_map(value)

    def is_left(self, value: object) -> bool:
        is_held = super().is_closed(value) or self._knows(value) or self._of_entries.is_closed(value)
        return is_held and not is_leaf(value)


class Unlisted:
    """Watches the functions from the one that has opened the `Run` to the one that saves."""

    def __init__(self, state: AnyState) -> None:
        self._state, self._engine, self._baseline = state, engine_of(state), Baseline()
        self._engine.registry.tracker.leave_script_to_run(restores=False)
        self._opener: tuple[int, object] | None = None  # That function's depth on the stack, and its code.
        self._namespaces: list[dict[str, Any]] | None = None
        self._process: Process | None = None
        self._found: dict[str, dict[str, str]] = {}  # By variable. What has changed once is not read again.
        self._late: set[str] = set()  # The variables that were first seen after a step.
        self.names: Mapping[str, str] = {}  # As the last save has noted them, or the last resume has read them.
        self._uses: Uses = {}  # As the last resume has read them.
        self._modes: dict[int, bool] = {}  # Of the entries' modules, before training.
        self._has_stepped = False
        self._foresight: Foresight | None = None

    def open(self) -> None:
        """Called before training, from the user's function. All that has changed so far is the code's doing."""
        frames = users_frames()
        if frames and (self._opener is None or not self._frames(frames)[:-1]):
            self._opener = len(frames) - 1, frames[-1].f_code
        self._baseline, self._has_stepped = Baseline(), False
        self._foresight = None
        self._modes = modes_of(self._engine.registry.tracker.baseline)
        self._add(self.variables(), _Listed(self._engine))

    def close(self) -> None:
        self._baseline, self._namespaces, self._process = Baseline(), None, None
        self._foresight = None

    def stepped(self) -> None:
        """At the first step, the variables that the script has set up since the resume get their baseline."""
        self._foresight = self._foresight or Foresight(self._state, partial(self._restart, ends_a_step=True))
        self._foresight.stepped()
        if not self._has_stepped:
            self._has_stepped = True
            self._add(self.variables(), _Listed(self._engine))

    def _add(self, found: Mapping[str, Variable], claims: Claims) -> None:
        new = {
            name: v.value for name, v in found.items() if name not in self._baseline.roots and name not in self._found
        }
        self._late.update(new if self._has_stepped else ())
        if new:
            self._baseline.add(new, claims)

    def _frames(self, frames: list[FrameType]) -> list[FrameType]:
        depth, code = self._opener or (len(frames), None)
        return frames[depth:] if depth < len(frames) and frames[depth].f_code is code else frames[-1:]

    def variables(self) -> dict[str, Variable]:
        """Those that the program may still read."""
        frames = self._frames(users_frames())
        self._namespaces = self._namespaces or users_namespaces(frames)
        own = variables(frames, self._namespaces)
        listed = self._engine.registry.tracker.baseline
        if self._process is None:
            objects = (node.value for node in listed.nodes)
            self._process = Process(users_code(frames, self._namespaces), [*objects, *(v.value for v in own.values())])
        found = (self._process.variables(is_held=lambda it: listed.knows(it) or self._baseline.knows(it)) | own).items()
        read = ((n, v) for n, v in found if v.is_live and v.is_bound and not v.is_for_later_cells)
        return {name: v for name, v in read if not is_handle(v.value) or code_name(v.value)}

    def find(self) -> dict[str, str]:
        """At a save: by name, what each is, or "" for a plain value."""
        frames, found, claims = self._frames(users_frames()), self.variables(), _Listed(self._engine)
        ignored = Ignored([*self._engine.ignore, *(f"*:{glob}" for glob in self._engine.ignore)])
        loops = loops_around(frames)
        plain_entries = self._engine.registry.tracker.plain_entries(self._engine.registry.entries())
        own = {name: v for name, v in found.items() if not follows_the_state(v, plain_entries, loops)}
        self._has_stepped = True
        self._add(own, claims)
        roots = {name: v.value for name, v in own.items() if name not in self._found and not claims.is_left(v.value)}
        changes = self._baseline.changes(roots, ignored.globs, claims)
        assigned = [
            name
            for name in roots
            if name in self._late and _may_have_changed_unseen(own[name], frames)
            if not callable(roots[name]) and not is_handle(roots[name])
        ]
        changed = [name for name in changes.names if not self._is_made_again(name, changes)]
        for root, names in _by_root([*changed, *changes.opaque, *assigned], roots).items():
            if parts := _described(root, roots[root], names, claims):
                self._found[root] = parts
        lasting = {
            name: what
            for root, variable in own.items()
            for name, what in self._found.get(root, {}).items()
            if what or not _is_renewed_first(variable, frames)
        }
        lasting |= {n: "a DataLoader with persistent workers" for n, v in roots.items() if has_persistent_workers(v)}
        lasting |= dict(_places(loops, claims))
        self.names = {name: what for name, what in lasting.items() if not ignored(name)}
        return self.names

    def _is_made_again(self, name: str, changes: Changes) -> bool:
        """Whether it is something that only the code can make, and no other function, class or module than it was."""
        if name not in changes.lost or name in changes.opaque:
            return False
        called = code_name(changes.unstored[name])
        return called is None or called == code_name(self._baseline.value_of(name))

    def _restart(self, *, ends_a_step: bool) -> Restart:
        counted = [Found(self._state).slot("step")]
        return Restart(self._frames(users_frames()), self._engine.registry, ends_a_step=ends_a_step, counted=counted)

    def notes_on_the_place(self, *, ends_a_step: bool) -> Notes:
        """At a save: what goes wrong with the entries because a resume goes on at the top of the loop."""
        restart = self._restart(ends_a_step=ends_a_step)
        foreseen = self._foresight.repeated_uses() if self._foresight and not ends_a_step else []
        return notes_on(restart, self._engine.registry.tracker.baseline, self._modes, foreseen)

    def roots(self) -> tuple[dict[str, Any], Claims]:
        """The variables as they are now, with what a walk from them should leave out."""
        return {name: variable.value for name, variable in self.variables().items()}, _Listed(self._engine)

    def likeliest(self, suspects: list[str]) -> list[str]:
        """Of names that differ between two runs. What is computed from the weights, such as a loss, is a victim."""
        described = describe(self.roots()[0], claims=_Listed(self._engine), only=Ignored(suspects))
        serious = [name for name in suspects if self.names.get(name)]
        counters = [name for name in suspects if name in described and type(described[name].value) in (int, bool)]
        return [*serious, *counters] or suspects

    def review_checkpoint(self, snapshot: Snapshot, options: Options) -> Options:
        notes = {} if options.weights_only else snapshot.info.get("run", {})
        self.names = saved if isinstance(saved := notes.get(UNLISTED), dict) else {}
        self._uses = read_notes(notes, snapshot)
        return options

    def review_plan(self, plan: Plan) -> None:
        ignored = Ignored(self._engine.ignore)
        tell(plan, self._uses, ignored, is_sure=True)
        for name, what in self.names.items():
            root, _, inner = str(name).partition("/")
            if ignored(str(name)):
                continue
            if what:
                detail = f"is {what} that no entry holds, and starts anew; add it to the state, or use resumable.loop"
            else:
                detail = "was changed by training, and starts anew; if more than a log depends on it, make it an entry"
            plan.note("unlisted", root, inner, detail, exact=not what, warn=bool(what))


def _may_have_changed_unseen(variable: Variable, frames: list[FrameType]) -> bool:
    """It may have been assigned for the first time only after the baseline was taken."""
    if not variable.flows:  # A package's, or the environment's.
        return variable.value is not None
    owners = (frame for frame in frames if variable.owner is frame or variable.owner is frame.f_globals)
    return any(flow_of(frame.f_code).assigns_in_cycle(variable.bare, place_of(frame)) for frame in owners)


def _is_renewed_first(variable: Variable, frames: list[FrameType]) -> bool:
    """By the loop of the one function that reads it."""
    owners = [frame for frame in frames if variable.owner is frame or variable.owner is frame.f_globals]
    if len(owners) != 1 or not (flow := flow_of(owners[0].f_code)).is_in_a_cycle(place := place_of(owners[0])):
        return False
    reads, resets = reads_in(flow).get(variable.bare), is_a_meter(variable.value)
    is_shared = variable.bare in flow.read_by_functions or (is_function(flow.code) and variable.owner is not owners[0])
    if is_shared or not reads:
        return False
    return not is_read_first(flow, place, variable.bare, reads, is_a_meter=resets)


def _by_root(names: list[str], roots: Mapping[str, Any]) -> dict[str, list[str]]:
    grouped: dict[str, list[str]] = {}
    for name in dict.fromkeys(names):
        if (root := name.partition("/")[0]) in roots:
            grouped.setdefault(root, []).append(name)
    return grouped


def _described(root: str, value: Any, names: list[str], claims: Claims) -> dict[str, str]:
    """The parts of a variable to name: those that spoil a resume, or else a few of those that have changed."""
    serious: dict[str, str] = {}
    for name, part in reach({root: value}, claims=claims):
        inside = (f"{name}/", f"{name}.")
        has_changed = root in names or any(other == name or other.startswith(inside) for other in names)
        is_new_part = name.startswith(tuple(f"{other}." for other in names))
        is_named = name.startswith(tuple(f"{outer}{end}" for outer in serious for end in "/."))
        if (has_changed or is_new_part) and not is_named and not claims.is_left(part) and (what := trained_kind(part)):
            serious[name] = what
    if reads_a_loader(value):
        return {}
    leaves = dict(_leaves(root, value))
    plain = [name for name in names if not is_clock(name, leaves.get(name))]
    plain = [root] if len(plain) > _MOST_NAMES or (plain and isinstance(value, (dict, list))) else plain
    return dict(list(serious.items())[:_MOST_NAMES]) or dict.fromkeys(plain, "")


def _leaves(root: str, value: Any) -> Iterator[tuple[str, Any]]:
    table = value if isinstance(value, dict) else getattr(value, "__dict__", {})
    return ((f"{root}/{key}", item) for key, item in list(table.items())[:100])


def _places(loops: RunningLoops, claims: Claims) -> Iterator[tuple[str, str]]:
    """What the running `for` statements hold: a bare loader's position, and the count of a plain `enumerate`."""
    yield from ((name, "a DataLoader in the middle of an epoch") for name in bare_loaders(loops, claims.is_left))
    for frame, loop in loops:
        flow, names = flow_of(frame.f_code), frame.f_globals | get_locals(frame)
        counts = loop.over[:1] == ("enumerate",) and "position" not in flow.mentions and "step" not in loop.over
        if counts and flow.is_read_in(loop.targets[0], loop) and _is_over_a_loader(loop, names):
            yield loop.targets[0], ""


def _is_over_a_loader(loop: ForLoop, names: Mapping[str, Any]) -> bool:
    value: Any = None
    for name in loop.over[1:]:
        entries = vars(value).get("_engine") if hasattr(value, "__dict__") else None
        table = entries.registry.values if isinstance(entries, Engine) else getattr(value, "__dict__", {})
        value = table.get(name, names.get(name))
        value = vars(value).get("iterable", value) if is_handle(value) and hasattr(value, "__dict__") else value
        if isinstance(value, ResumableLoader):
            return value.position > 0
    return False
