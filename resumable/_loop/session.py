"""A session: the outermost loop from its first item to its end, with the inner loops that join it."""

from __future__ import annotations

import logging
import os
import sys
import time
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import partial
from types import FrameType
from typing import Any

import torch.distributed as dist
from torch.optim import Optimizer

from .._code.flow import instruction_of, place_of
from .._code.interpreter import stack
from .._compat.modules import is_module, write_count
from .._errors import warn
from .._generators import preserved
from .._graph import is_handle, is_users
from .._loader import ResumableLoader, cursor_of
from .._plan.options import parse_globs
from .._report import Change, LoadReport, printable, summarize
from .._run.run import between_steps
from .._state import AnyState, ResumableState, engine_of
from .best import BestVariable
from .breaks import Exit, exits_of, source_of
from .files import RepeatedWrites
from .folders import Use
from .opening import open_source
from .passes import Finished, Habits, Pass, loops_of
from .pending import judge_pending
from .position import Position
from .rereading import Reread
from .resume import Resume
from .run import LoopRun
from .script import POSITION, PRIME, Script
from .sites import Site
from .sources import Loaded
from .spelling import Consumer
from .surroundings import keeps_tensors_aside, unwrapped_items

EVERY_SECONDS = 600
# An iteration gets a mark if one of the last few ran an inner loop, or if it is so slow that a mark costs nothing.
_MARKED_AFTER_INNER_LOOP = 8
_SLOW_SECONDS = 0.25


class Session:
    def __init__(self, use: Use, ignore: Iterable[str], resume_options: Mapping[str, Any], options: dict[str, Any]):
        """Checks the options, and touches nothing."""
        if not options.keys() & {"every_steps", "every_seconds"}:
            options = {"every_seconds": EVERY_SECONDS, **options}
        group = dist.group.WORLD if dist.is_available() and dist.is_initialized() else None
        options = {"save_on_exit": True, "process_group": group, **options}
        self.state: AnyState = ResumableState(process_group=options.pop("process_group"))
        ignored = _with_other_spellings(parse_globs("ignore", ignore))
        self.run = LoopRun(use.folder, self.state, ignore=ignored, **options)
        self._use, self._engine, self._resume_options = use, engine_of(self.state), resume_options
        name = options.get("keep_best")
        self._best = BestVariable(name, options.get("mode"), options.get("best_k", 1), self.state) if name else None
        self.passes: list[Pass] = []
        self.pid = os.getpid()
        self.is_reading = False  # Whether an iterable is making an item. A loop inside that only iterates.
        self._resume: Resume | None = None
        self._report: LoadReport | None = None
        self._owes_news = False
        self._writes: RepeatedWrites | None = None  # Until the first iteration of the outermost loop has ended.
        self._habits: dict[tuple[int, int], Habits] = {}
        self._is_alone = self._engine.group.size == 1
        self._weights_before: object = None

    @property
    def report(self) -> LoadReport | None:
        return self._report if self._resume is None else self._resume.report

    def begin(self, iterable: Any, consumer: Consumer) -> tuple[Pass, bool]:
        """The outermost pass, at its saved position, and whether it has anything left to do."""
        self.run.__enter__()
        try:
            self._script = Script(self.state, consumer.frames, iterable)
            pass_ = self._open(iterable, consumer, consumer.frames, consumer.frames[-1:])
            self._source_lines, self._line = source_of(pass_.frame), instruction_of(pass_.frame).line
            self._position = Position(self._engine, self._script, self.passes, self.run.location)
            self.run.capturing = self._position.capturing
            if self._best:
                self._best.require_variable(self._script.has_variable)
            load = partial(self.run.resume, **self._resume_options)
            self._writes = RepeatedWrites(self.run.location, self._engine.group)
            self._resume = Resume(self._engine, self._script, self._position, self.passes, load, self._writes)
            self._resume.is_rerun = self._use.is_rerun
            goes_on = self._resume.begin(self._exits)
            self._end_resume_if_over()
            return pass_, goes_on
        except BaseException as error:
            self.close(error)
            raise

    def join(self, iterable: Any, consumer: Consumer) -> tuple[Pass, bool]:
        """An inner pass, and whether it has anything left to do."""
        parent = self.passes[-1]
        package = _package_of(parent.frames[0])
        between: list[FrameType] = []
        for frame in stack(consumer.chain[0]):
            if frame in parent.frames:
                break
            if frame in consumer.frames or is_users(frame.f_code) or _package_of(frame) == package:
                between.insert(0, frame)
        parent.has_inner, parent.habits.since_inner_loop = True, 0
        is_repeatable, pending = judge_pending([parent.frame, *between], parent, self._script)
        parent.blocks_saves |= parent.mark is None or not is_repeatable
        if not is_repeatable:
            self._tell_of_pending(parent)
        pass_ = self._open(iterable, consumer, [*parent.frames, *between], between)
        pass_.pending = pending
        pass_.follows_score = self._best is not None and is_repeatable and self._best.is_settled(parent, pass_)
        try:
            goes_on = self._resume is None or self._resume.meet(pass_) is not False
            self._end_resume_if_over()
            self._forget_abandoned_epochs(pass_)
        except BaseException:
            self.leave(pass_, None)
            raise
        return pass_, goes_on

    def _tell_of_pending(self, parent: Pass) -> None:
        """Or a user would learn only from a killed job that SIGTERM has not been answered."""
        if parent.mark is not None and not parent.habits.has_told_of_pending and self._engine.group.rank == 0:
            parent.habits.has_told_of_pending = True
            place = f"{parent.frame.f_code.co_filename}:{parent.frame.f_lineno}"
            _log(f"From {place} on, saves wait for the end of the iteration, since a statement holds a value that a "
                 "resume would compute again. Call the inner loop's function in a statement of its own.")  # fmt: skip

    def _open(self, iterable: Any, consumer: Consumer, frames: list[FrameType], new: list[FrameType]) -> Pass:
        self._script.frames = frames
        busy = [feed.entry for pass_ in self.passes for feed in pass_.source.feeds]
        source = open_source(iterable, self._script, busy, is_outermost=not self.passes)
        loops = loops_of(consumer)
        frame, loop = loops[0]
        site = Site.of(new, frame, loop, [feed.entry for feed in source.feeds if feed.entry])
        key = id(frame.f_code), loop.head if loop else -1
        since_parent = [self.passes[-1].frame, *new] if self.passes else []
        if key not in self._habits:
            sets_best = self._best is not None and (not self.passes or self._best.is_set_in(frame, loop))
            self._habits[key] = Habits(trains=self._is_alone or not self.passes, sets_best=sets_best)
            self._habits[key].keeps_tensors_aside = keeps_tensors_aside(since_parent, self._script)
        self.passes.append(Pass(site, source, self._habits[key], frames, loops))
        self.passes[-1].around = unwrapped_items(since_parent, self.passes)
        return self.passes[-1]

    def _forget_abandoned_epochs(self, pass_: Pass) -> None:
        """After a load, another library's loader would go on with an epoch that the script had left by `break`."""
        for feed in pass_.source.feeds if self._resume is None else ():
            if isinstance(feed, Loaded) and feed.entry in self._position.abandoned and not feed.served:
                self._position.abandoned.discard(feed.entry)
                if feed.entry in self._position.loaded.get("abandoned", ()):
                    self._position.loaded["abandoned"].remove(feed.entry)
                    with preserved():
                        iter(feed.loader)

    def advance(self, pass_: Pass) -> Any:
        """End the iteration under way, save if a save is due, and give the next item."""
        if pass_.is_open:
            self._end_iteration(pass_)
            self._pause(pass_, is_step=not pass_.has_inner)
        elif pass_.follows_score:  # The loop may train, so the weights that were scored are saved first.
            self._pause(pass_, is_step=False)
        if pass_.repeats:
            item, pass_.repeats = pass_.source.current(), False
        else:
            self.is_reading = True
            try:
                item = next(pass_.source)
            finally:
                self.is_reading = False
                if self._owes_news:
                    self._tell_news()
        habits, now = pass_.habits, time.monotonic()
        is_slow = self._is_alone and now - pass_.began_at > _SLOW_SECONDS and pass_.began_at
        if habits.since_inner_loop < _MARKED_AFTER_INNER_LOOP or is_slow:
            pass_.mark = self._script.mark()
        if not habits.trains:
            self._weights_before = self._weights()
        habits.since_inner_loop += 1
        pass_.is_open, pass_.has_inner, pass_.began_at = True, False, now
        return item

    def _end_iteration(self, pass_: Pass) -> None:
        while self.passes[-1] is not pass_:
            self.leave(self.passes[-1], None)
        if self._resume is not None:
            self._resume.give_up(pass_)
            self._end_resume_if_over()
        if paths := self._position.files.used():
            self._doubt(paths, "was written after the save by the run that stopped, and has been read back")
        if (writes := self._writes) is not None and pass_ is self.passes[0]:
            self._end_repeated_writes()
            self._position.files.later.watch(writes.returned)
        pass_.is_open, pass_.mark = False, None
        if pass_.has_inner:
            pass_.finished, pass_.blocks_saves, pass_.is_cut_short = [], False, False
            self.state.epoch += pass_ is self.passes[0]
        # Of several ranks, one may validate alone. They all run the loops that train, so they meet only in those.
        pass_.habits.trains = pass_.habits.trains or self._weights() != self._weights_before
        self.run.has_news = self._resume is None

    def _end_repeated_writes(self) -> None:
        writes, self._writes = self._writes, None
        used = writes.end() if writes else []
        self._doubt(used, "was written again on the weights of the stop, and the script has used it since")

    def _doubt(self, paths: list[str], detail: str) -> None:
        if paths and self._report is not None:
            self._spoil(used := [Change("place", path, "", detail) for path in paths])
            warn(f"The resume is not exact if one of these files depends on the weights:\n{summarize(used)}")

    def _pause(self, pass_: Pass, *, is_step: bool, may_save: bool = True) -> None:
        run, is_best = self.run, False
        if self._resume is not None or not pass_.habits.trains:
            return
        best = self._best if pass_.habits.sets_best or pass_.follows_score else None
        pass_.follows_score = False
        if best is not None and best.has_improved(pass_.frames) and self._engine.group.rank == 0:
            between_steps(run, save=True)
            is_best = True
        if is_step and run.counts_quietly():
            return
        run.must_wait = self._holds_graph if is_step and not is_best else None
        run.may_save = may_save and not any(p.blocks_saves or p.habits.keeps_tensors_aside for p in self.passes)
        try:
            run.step() if is_step else between_steps(run)
        finally:
            run.may_save, run.must_wait = False, None

    def _holds_graph(self) -> bool:
        return self.passes[-1].habits.graphs.awaits_backward(self._script.values(near=True))

    def _weights(self) -> object:
        """Differs once a backward pass or an optimizer has touched any."""
        optimizers = (value for value in self._script.nearby() if issubclass(type(value), Optimizer))
        weights = [p for optimizer in optimizers for group in optimizer.param_groups for p in group["params"]]
        weights = weights or [p for it in self._script.nearby() if is_module(it) for p in it.parameters()]
        return [(write_count(p), id(p.grad), p.grad is None or write_count(p.grad)) for p in weights]

    def leave(self, pass_: Pass, frame: FrameType | None, *, is_exhausted: bool = False) -> None:
        """End an inner pass. `frame` has left it in order; None stands for an exception, or an unknown moment."""
        while self.passes[-1] is not pass_:
            self.leave(self.passes[-1], None)
        parent = self.passes[-2]
        is_plain_end = is_exhausted or (frame is not None and pass_.goes_on_as_if_exhausted(frame))
        if pass_.is_open and frame is not None:
            self._end_iteration(pass_)
            self._pause(pass_, is_step=not pass_.has_inner, may_save=False)
        parent.blocks_saves |= not is_plain_end
        parent.is_cut_short = not is_exhausted
        if not parent.blocks_saves:
            place = pass_.loop.exit if pass_.loop and pass_.frame is parent.frame else place_of(parent.frame)
            parent.finished.append(Finished(pass_.site, self._script.mark(), place))
        self._close_source(pass_, is_exhausted=is_exhausted)
        self.passes.pop()
        self._script.frames = parent.frames

    def _close_source(self, pass_: Pass, *, is_exhausted: bool) -> None:
        feeds = pass_.source.feeds
        spent = [it for feed in feeds if isinstance(feed, Reread) for it in feed.attached()]
        self._position.spent[id(pass_.habits)] = spent if is_exhausted else []
        for feed in feeds if not is_exhausted else ():
            if type(feed) is Loaded and feed.served and not isinstance(feed.loader, ResumableLoader):
                self._position.abandoned.add(feed.entry)
        pass_.source.close(is_exhausted=is_exhausted)

    def end(self, frame: FrameType | None) -> None:
        """End the outermost pass in order: at its last item, or where this frame has left it."""
        pass_ = self.passes[0]
        try:
            if frame is not None and pass_.is_open:
                self._note_ending(pass_, frame)
            if frame is None and not pass_.began_at and self._report is not None and self._report.found:
                self._use.refuse_if_repeated(pass_.frame, self._report)
        except BaseException as error:
            self.close(error)
            raise
        self._use.has_ended = self.run.may_save = True
        self.close(None)

    def _note_ending(self, pass_: Pass, frame: FrameType) -> None:
        exits, line = self._exits() if frame is pass_.frame else [], instruction_of(frame).line
        number = next((number for number, way in enumerate(exits) if line in way.lines), None)
        way = None if number is None else exits[number]
        is_first = way is not None and way.is_first and not pass_.has_inner
        is_whole = way is not None and way.is_last and not pass_.is_cut_short and len(self.passes) == 1
        self._end_iteration(pass_)
        self._pause(pass_, is_step=not pass_.has_inner and not is_first, may_save=False)
        self._position.ending = {"exit": number, "exits": len(exits), "is_first": is_first, "is_whole": is_whole}
        self._position.also = (way.names if way else set()) | pass_.live_at_head()

    def _exits(self) -> list[Exit]:
        return exits_of(self._source_lines, self._line)

    def close(self, error: BaseException | None) -> None:
        """Without an error, save what is unsaved. In any case finish the write and give the signals back."""
        try:
            if self._owes_news:
                self._tell_news()
            self.run.__exit__(None, error, None)
        finally:
            self.run.may_save = False
            if self._resume is not None:
                self._report, self._resume = self._resume.report, None
            while self.passes:
                self.passes.pop().source.close(is_exhausted=False)
            if hasattr(self, "_script"):
                self._script.frames = []
            try:
                self._end_repeated_writes()
            finally:
                if hasattr(self, "_position"):
                    self._position.release()

    def _end_resume_if_over(self) -> None:
        if self._resume is None or not self._resume.is_over:
            return
        self._report, self._resume = self._resume.report, None
        self._owes_news = True
        if self._best:
            self._best.pass_over(self._script.frames)

    def _tell_news(self) -> None:
        """Once the first item is there, since only that shows whether a loader has repeated its epoch."""
        assert self._report is not None
        self._owes_news = False
        for feed in (feed for pass_ in self.passes for feed in pass_.source.feeds if isinstance(feed, Loaded)):
            if isinstance(feed.loader, ResumableLoader) and (found := cursor_of(feed.loader).source.surprises):
                self._spoil(found.as_changes(feed.entry or POSITION))
        if self._engine.group.rank == 0:
            _log(self._news(self._report))

    def _spoil(self, changes: list[Change]) -> None:
        assert self._report is not None
        self._report = replace(self._report, exact=False, changes=[*self._report.changes, *changes])

    def _news(self, report: LoadReport) -> str:
        folder = self.run.location
        if report.found:
            verdict, *rest = str(report).split("\n", 1)
            return "\n".join([f"{verdict} Going on after step {self.state.step:,} of {folder}.", *rest])
        values = self._script.values(near=True).items()
        others = [n.rstrip(PRIME) for n, v in values if not callable(v) and not is_handle(v) and v is not None]
        others = [name for name in others if not name.startswith("_") and not name.isupper()]
        tracked = list(dict.fromkeys([*self._script.entries, *others]))
        return printable(f"Saving to {folder}. Tracking {', '.join(tracked[:12]) or 'the random generators'}") + (
            f" and {len(tracked) - 12:,} more." if len(tracked) > 12 else "."
        )


def _with_other_spellings(globs: Iterable[str]) -> list[str]:
    """A variable is matched by its own name too, whichever function it belongs to."""
    spellings = []
    for glob in globs:
        head = glob.replace("/", ".").partition(".")[0]
        spellings += [glob, f"*:{glob}", head + PRIME + glob[len(head) :]]
    return spellings


def _package_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def _log(text: str) -> None:
    """Through `logging` if the program has set that up, and otherwise straight to standard error."""
    logger = logging.getLogger("resumable")
    if logger.level == logging.NOTSET:
        logger.setLevel(logging.INFO)
    if logger.hasHandlers():
        logger.info("%s", text)
    elif logger.isEnabledFor(logging.INFO):
        print(f"resumable: {text}", file=sys.stderr)
