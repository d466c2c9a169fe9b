"""The way back to the stop.

The checkpoint is loaded on entering each loop that was running, so that the statements in between find the trained
state, and the last load takes back what they have done a second time. Inner loops that had ended are skipped.
"""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from torch.optim import Optimizer

from .._code.flow import flow_of
from .._compat.optimizers import has_scheduler, mark_stepped
from .._engine import Engine
from .._errors import MismatchError, UnsupportedError, warn
from .._format.damage import parsing
from .._format.snapshot import CHANGES, SavedChanges, SavedObject, Snapshot
from .._graph import Changes, Ignored, is_handle
from .._graph.forms import same_leaf
from .._plan.names import Globs
from .._plan.options import Options
from .._plan.plan import Plan
from .._plan.problems import argument
from .._report import Change, Kind, LoadReport, abridge, brief, summarize
from .breaks import Exit
from .files import NotPutBack, RepeatedWrites
from .marks import Mark, Path, Rewind, is_data
from .passes import Pass
from .position import VERSION, Position
from .script import POSITION, PRIME, Script
from .sites import Site
from .sources import Indexed
from .unplaced import unplaced_changes

# Until the statements before the innermost loop have run, a load misses the functions and variables that they make.
_PROVISIONAL: tuple[Kind, ...] = ("unsaved", "unexpected", "unlisted")
_ANEW = f"To start the loops anew from its weights, pass resume_options=dict({argument('skip', POSITION)})."


class _Weight(NamedTuple):
    spoils: bool = False
    warns: bool = False


class Resume:
    """Lives until the innermost loop is back at the stop."""

    def __init__(
        self,
        engine: Engine,
        script: Script,
        position: Position,
        passes: Sequence[Pass],
        load: Callable[[], LoadReport],
        writes: RepeatedWrites,
    ) -> None:
        self._engine, self._script, self._position, self._passes = engine, script, position, passes
        self._run_load, self._writes = load, writes
        self.found = self.is_over = self.is_rerun = False
        self._changed_roots: set[str] = set()
        self._depth = 0  # Of the open iteration whose inner loops are being met.
        self._ahead: deque[tuple[Site, Any]] = deque()  # Those inner loops, each with its rewind if it had ended.
        self._stop: Mark | None = None
        self._rewound: list[Any] = []  # The objects that the last rewind has left in the variables.
        self._made: dict[Path, Any] = {}  # Those that the statements have made in this iteration.
        self._is_last_load, self._has_reread = False, False
        self._changes: dict[Change, _Weight] = {}
        self._provisional: dict[Change, _Weight] = {}
        self._warned: set[Change] = set()
        self._saved: Mapping[str, Any] = {}
        self._roots: Sequence[str] = ()
        self._source = ""
        self._left: Callable[[str], bool] = lambda name: False

    @property
    def report(self) -> LoadReport:
        changes = self._changes | self._provisional
        return LoadReport(self.found, self.found and not any(w.spoils for w in changes.values()), list(changes))

    def begin(self, exits: Callable[[], list[Exit]]) -> bool:
        """At the outermost loop. False if that has nothing left to do."""
        report = self._load()
        self.found = report.found
        if not report.found:
            self._changes = dict.fromkeys(report.changes, _Weight())
        self._note_files(self._position.files.put_back(self._saved))
        if not self._position.loaded:
            self._position.files.begin({})
            self.is_over = True
            return True
        self._position.abandoned = set(self._saved["abandoned"])
        self._arrive(self._passes[0], is_loaded=True)
        return self._saved["ending"] is None or self._goes_on(self._saved["ending"], exits())

    def meet(self, pass_: Pass) -> bool | None:
        """At an inner loop. True if the run goes on in it, False if it had ended, and None if it is unknown."""
        if len(self._passes) != self._depth + 2:
            return None
        site = pass_.site
        at = next((at for at, (saved, _) in enumerate(self._ahead) if saved == site), None)
        expected = self._ahead[0][0]
        if at is None and site.is_twin_of(expected):
            self._note("place", f"`{site}` reads like another loop of its function, and is taken for the saved one")
        elif at is None and site.is_edit_of(expected, pass_.frames, self._script.entries):
            self._note("renamed", f"`{site}` was `{expected}` when saved", spoils=False)
            functions = zip(expected.calls, site.calls, strict=False) if len(site.calls) == len(expected.calls) else ()
            self._script.renames |= {f"{old}:": f"{new}:" for old, new in functions if old != new}
        elif at is None:
            self._note("code", f"`{site}` is new, and what it does before the stop is taken back", spoils=False)
            return None
        for _ in range(at or 0):
            self._ahead.popleft()
        _, rewind = self._ahead.popleft()
        if not self._ahead:
            self._arrive(pass_, is_loaded=False)
            return True
        self._skip(rewind)
        return False

    def _skip(self, rewind: Rewind | None) -> None:
        """Leave the totals of a loop that had ended.

        What the statements have made stays the same object, since `losses.append(train())` is already holding its list.
        """
        assert self._stop is not None
        script, old = self._script, set(map(id, self._rewound))
        found = script.mark().objects().items()
        self._made |= {path: value for path, value in found if id(value) not in old and not script.is_known(value)}
        script.put_back(self._stop)
        if rewind:
            script.rewind(rewind)
        script.reinstate(self._made)
        self._rewound = list(script.mark().objects().values())

    def give_up(self, pass_: Pass) -> None:
        """Called as an iteration ends."""
        if self._passes.index(pass_) == self._depth:
            self._writes.keep_all()
            missed = self._ahead[-1][0]
            self._note("place", f"the run had stopped in `{missed}`, which was not reached again; that iteration of "
                f"`{pass_.site}` has been run from its start, on the weights of the stop")  # fmt: skip
            self._finish()

    def _arrive(self, pass_: Pass, *, is_loaded: bool) -> None:
        self._depth, self._has_reread = self._passes.index(pass_), False
        if not is_loaded:
            self._take_back_writes()
            self._load()
        saved, position = self._position.loaded["passes"][self._depth], self._position
        replay = position.replay[self._depth] if self._depth < len(position.replay) else {}
        if others := [name for name, item in saved.get("around", {}).items() if pass_.around.get(name, item) != item]:
            self._note("place", f"the unwrapped loop around `{pass_.site}` gives another {abridge(others)} than when "
                "saved; wrap its iterable in loop(...) too")  # fmt: skip
        if others := [name for name, was in saved.get("pending", {}).items() if self._is_recomputed(was, pass_, name)]:
            self._note("place", f"the statement around `{pass_.site}` has read another {abridge(others)} than when "
                "saved; call the loop's function in a statement of its own")  # fmt: skip
        feeds = pass_.source.feeds
        if [feed.kind for feed in feeds] != [state["kind"] for state in saved["feeds"]]:
            self._note("place", f"`{pass_.site}` is over another kind of iterable than when saved, and starts anew")
            return self._finish()
        for number, (feed, state) in enumerate(zip(feeds, saved["feeds"], strict=True)):
            remnants = replay["feeds"][number] if replay else {}
            if difference := feed.seek(state, remnants, self._script):
                self._note("place", f"the iterable of `{pass_.site}` {difference}")
        pass_.source.moved()
        if any(feed.reads_again for feed in feeds):
            self._has_reread = True
            self._load()
        is_past_the_end = any(isinstance(feed, Indexed) and feed.served > feed.length for feed in feeds)
        if saved["is_open"] and not pass_.source.served:
            self._note("place", f"`{pass_.site}` starts after the iteration in which the run had stopped")
        if not saved["is_open"] or is_past_the_end or not pass_.source.served:
            return self._finish()
        inner = Site.parse(position.loaded["passes"][self._depth + 1]["site"])
        replay = position.replay[self._depth] if replay else {}
        rewinds = replay.get("finished") or [None] * len(saved["finished"])
        self._ahead = deque([*zip(map(Site.parse, saved["finished"]), rewinds, strict=True), (inner, None)])
        self._stop, pass_.repeats = self._script.mark(), True
        if replay.get("start"):
            self._script.rewind(replay["start"])
        self._rewound, self._made = list(self._script.mark().objects().values()), {}
        self._writes.watch(self._script.held(), (frame.f_globals for frame in pass_.frames))
        return None

    def _is_recomputed(self, was: Any, pass_: Pass, name: str) -> bool:
        """Whether a pending number differs from the saved one, and not by an edit of the code."""
        now, is_setting = pass_.pending.get(name, was), self._script.is_setting
        return not same_leaf(was, now) and (is_setting(was) or not is_setting(now))

    def _take_back_writes(self) -> None:
        self._note_files(self._writes.take_back(self._saved.get("time", math.inf), self._saved.get("lengths", {})))

    def _note_files(self, files: list[NotPutBack]) -> None:
        for left in files:
            self._changes[Change("file", left.path, "", left.why)] = _Weight(warns=left.is_loss)

    def _goes_on(self, ending: Mapping[str, Any], exits: list[Exit]) -> bool:
        """With a loop that was left by `break` or `return`."""
        pass_ = self._passes[0]
        way = exits[ending["exit"]] if ending["exit"] is not None and len(exits) == ending["exits"] else None
        is_taken = way.is_taken(pass_.frame) if way else None
        if way is not None:
            self._load()  # The condition may have changed what it asked.
        lengths = zip(pass_.source.feeds, self._saved["passes"][0]["feeds"], strict=False)
        is_longer = any(isinstance(feed, Indexed) and feed.length > state.get("length", 0) for feed, state in lengths)
        was_removed = ending["exit"] is not None and len(exits) < ending["exits"]
        if is_taken or (is_taken is None and not is_longer and not was_removed):
            return False
        pass_.repeats = ending["is_first"]
        if way is not None and is_taken is not None:
            self._note("finished", f"`{pass_.site}` had ended, and goes on since `{way.text}` is false", spoils=False)
        if not (ending["is_first"] or ending["is_whole"]):
            self._note("place", f"`{pass_.site}` was left in the middle of an iteration, and goes on with the next")
        self._finish()
        return True

    def _finish(self) -> None:
        if self.is_rerun:
            self._position.store_whole(self._changed_roots)
        # What the repeated statements have read of the later files is taken back by now.
        self._note_files(self._position.files.begin(self._saved, self._writes.lent))
        self._changes, self._rewound, self._made = self._provisional | self._changes, [], {}
        self._provisional, self._stop, self._position.replay, self.is_over = {}, None, [], True
        self._engine.group.agree(self._warn)

    def _note(self, kind: Kind, detail: str, *, spoils: bool = True) -> None:
        self._changes.setdefault(Change(kind, POSITION, "", detail), _Weight(spoils, warns=spoils))

    def _warn(self) -> None:
        if due := [change for change, weight in self._changes.items() if weight.warns and change not in self._warned]:
            self._warned.update(due)
            warn(f"Resuming from {self._source}, with these differences:\n{summarize(due)}")

    def _load(self) -> LoadReport:
        self._position.before_load()
        with self._engine.reviewed_by(self):
            report = self._run_load()
        for value in self._script.nearby() if report.found else ():
            if issubclass(type(value), Optimizer) and value.state and has_scheduler(value):
                mark_stepped(value)
        return report

    def review_checkpoint(self, snapshot: Snapshot, options: Options) -> Options:
        """Before anything is planned."""
        if options.weights_only:
            return options
        position, changes = snapshot.entries.get(POSITION), snapshot.entries.get(CHANGES)
        skip, ignored = Globs(options.skip), Ignored([*options.ignore, *snapshot.info.get("ignore", ())])
        self._source = snapshot.name
        self._script.renames |= options.rename
        self._script.is_left = self._left = lambda name: skip.entry(name.rstrip(PRIME)) or ignored(name)
        self._saved = {}
        if skip.entry(POSITION):
            return options
        if not isinstance(position, SavedObject) or not isinstance(changes, SavedChanges):
            raise _foreign(snapshot, f"it was not written by resumable.loop. {_ANEW}")
        with parsing(snapshot.name):
            if position.content["version"] > VERSION:
                raise UnsupportedError(f"{snapshot.name} holds loops of a newer form. Upgrade torch-resumable.")
            parsed = Changes.parse(changes.changes)
            self._saved, self._roots = position.content, parsed.roots
            changed = [*parsed.edits, *parsed.contents, *parsed.edits.get("", {}).get("labels", ())]
            self._changed_roots = {name.partition("/")[0] for name in changed}
            passes, site = self._saved["passes"], Site.parse(self._saved["passes"][0]["site"])
            is_innermost = len(self._passes) == len(passes)
        if not self.found:
            self._require_own(snapshot, options, site)
        rereads = any(feed.reads_again for feed in self._passes[-1].source.feeds)
        self._is_last_load = is_innermost and (self._has_reread or not rereads)
        self._position.kept = frozenset(self._edited_settings(options))
        return self._without_inner_variables(options)

    def _without_inner_variables(self, options: Options) -> Options:
        """Those of inner functions are not there at every load, so an option that names one would seem idle."""
        inner = [name for name in self._saved["variables"] if ":" in name]
        spellings = {spelling for name in inner for spelling in (name, *name.split(":"))}.difference(self._roots)
        rename = {old: new for old, new in options.rename.items() if old not in spellings and old not in inner}
        skip = tuple(glob for glob in options.skip if ":" not in glob or not any(map(Globs([glob]).entry, inner)))
        return replace(options, rename=rename, skip=skip)

    def _require_own(self, snapshot: Snapshot, options: Options, saved: Site) -> None:
        outermost, engine = self._passes[0], self._engine
        here = [name for name, entry in engine.registry.entries().items() if entry.kind == "module"]
        there = [options.rename.get(name, name) for name, entry in snapshot.entries.items() if entry.kind == "module"]
        if there and set(here).isdisjoint(there) and not any(map(self._left, there)):
            hint = f" If it was renamed, pass resume_options=dict(rename={ {there[0]: here[0]} })." if here else ""
            raise _foreign(
                snapshot, f"its model is {abridge(there)}, and here there is {abridge(here) or 'none'}.{hint}"
            )
        site = outermost.site
        if (site.targets, site.over) == (saved.targets, saved.over):
            return
        other_operands = set(site.over).isdisjoint(saved.over) and site.loaders != saved.loaders
        shares_no_state = not there and set(self._roots).isdisjoint(
            name for name, value in self._script.values(near=True).items() if not callable(value)
        )
        if saved.is_in(flow_of(outermost.frame.f_code)) or (
            site.targets != saved.targets and (other_operands or shares_no_state)
        ):
            raise _foreign(snapshot, f"it was written by the loop `{saved}`, and this is `{site}`. {_ANEW}")
        if site.targets != saved.targets:
            self._note("renamed", f"`{site}` was `{saved}` when saved", spoils=False)

    def _edited_settings(self, options: Options) -> list[str]:
        """An argument that is handed down to an inner function stays the code's, like one that is read directly."""
        edited, saved = [], {self._script.today(name): value for name, value in self._saved["settings"].items()}
        for name, now in self._script.settings().items():
            was = saved.get(name, now)
            if was != now and not self._script.is_setting(was) and options.prefer != "checkpoint":
                edited.append(name)
                detail = f"{brief(was)} saved, {brief(now)} here"
                self._changes.setdefault(Change("code", name, "", detail), _Weight())
        return edited

    def review_plan(self, plan: Plan) -> None:
        """Before it is carried out. The loads of one resume make one report, and warn of nothing twice."""
        if plan.options.weights_only:
            return
        self._provisional = {}
        found = {
            replace(change, entry=change.entry.rstrip(PRIME)): _Weight(change in plan.spoiling, warns)
            for change, warns in plan.changes.items()
        }
        for change, weight in (found | self._changed_variables()).items():
            if self.is_rerun and change.kind == "setting" and change.entry not in self._script.entries:
                continue  # It does not begin as the code sets it, but as the last run has left it.
            is_provisional = change.kind in _PROVISIONAL and not self._is_last_load and bool(self._saved)
            (self._provisional if is_provisional else self._changes).setdefault(change, weight)
        plan.changes = dict.fromkeys(plan.changes, False)
        self._warn()

    def _changed_variables(self) -> dict[Change, _Weight]:
        if not self._saved:
            return {}
        script = self._script
        changes = {
            change: _Weight(spoils, spoils) for change, spoils in unplaced_changes(self._position.unplaced, script)
        }
        known = set(map(script.today, self._saved["variables"]))
        dead = set(map(script.today, set(self._saved["dead"]).difference(self._roots)))
        is_data_here = partial(is_data, is_known=lambda value: False)
        for name, variable in script.variables(near=True).items() if self._is_last_load else ():
            if not (variable.is_live and variable.is_bound) or variable.is_for_later_cells:
                continue
            if self._left(name) or (name.endswith(PRIME) and name[:-1] in script.entries) or is_handle(variable.value):
                continue
            if name not in known and is_data_here(variable.value):
                changes[Change("code", variable.name, "", "is new, and starts as the code sets it")] = _Weight()
            elif name in dead and _is_assigned_in(variable.lines, self._passes):
                detail = "was not saved, since the code did not read it then"
                changes[Change("code", variable.name, "", detail)] = _Weight()
        return changes


def _is_assigned_in(lines: Sequence[int], passes: Sequence[Pass]) -> bool:
    bodies = ((flow_of(pass_.frame.f_code), pass_.loop) for pass_ in passes)
    return any(flow.instructions[place].line in lines for flow, loop in bodies if loop for place in loop.body)


def _foreign(snapshot: Snapshot, why: str) -> MismatchError:
    return MismatchError(
        f"{snapshot.name} is a checkpoint of another script: {why} Otherwise give this script a folder of its own. "
        "Nothing was changed."
    )
