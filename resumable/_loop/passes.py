"""A pass: one run through a wrapped `for` statement, from its first item to its end."""

from __future__ import annotations

from dataclasses import dataclass, field
from types import FrameType
from typing import Any

from .._code.flow import ForLoop, flow_of, place_of
from .._code.interpreter import Role, stack
from .graphs import Graphs
from .marks import Mark
from .sites import Site
from .sources import Source
from .spelling import Consumer, for_loop_at


@dataclass
class Habits:
    """What the passes of one `for` statement have been seen to do."""

    since_inner_loop: int = 0  # In iterations.
    trains: bool = False
    sets_best: bool = False
    keeps_tensors_aside: bool = False  # Whether a `with` around it holds some that a save would miss.
    has_told_of_pending: bool = False  # Whether the logger has said that a statement in it makes saves wait.
    graphs: Graphs = field(default_factory=Graphs)


@dataclass
class Finished:
    """An inner pass that has ended, within an iteration that has not."""

    site: Site
    mark: Mark
    place: int  # From which the frame of the pass further out went on.


@dataclass(eq=False)
class Pass:
    site: Site
    source: Source
    habits: Habits
    frames: list[FrameType]  # From the outermost loop's to this one's.
    loops: list[tuple[FrameType, ForLoop | None]]  # Its own `for`, then those that take its items from generators.
    has_zip: bool = False
    around: dict[str, str] = field(default_factory=dict)  # The items of the unwrapped loops since the pass further out.
    pending: dict[str, Any] = field(default_factory=dict)  # The numbers that half-run statements have read since then.
    follows_score: bool = False  # Until its first pause: whether it started after `keep_best` had got its value.
    began_at: float = 0.0  # Of the present iteration, like the fields below.
    is_open: bool = False  # Whether an iteration is under way.
    repeats: bool = False  # Whether a resume has to serve its item again.
    mark: Mark | None = None
    has_inner: bool = False
    finished: list[Finished] = field(default_factory=list)
    is_cut_short: bool = False  # Whether the last inner pass was left early.
    blocks_saves: bool = False  # Whether a resume could not find its way back into the rest of it.

    @property
    def frame(self) -> FrameType:
        return self.loops[0][0]

    @property
    def loop(self) -> ForLoop | None:
        return self.loops[0][1]

    def live_at_head(self) -> frozenset[str]:
        """What another iteration would read."""
        return flow_of(self.frame.f_code).live_at(self.loop.head) if self.loop else frozenset()

    def assigned(self) -> set[str]:
        return set(flow_of(self.frame.f_code).assignments)

    def is_running(self, asking: FrameType) -> bool:
        """Whether this frame is inside the loop. Not so if a variable has kept the iterator after a `break`."""
        frame, loop = self.loops[-1]
        if not any(found is frame for found in stack(asking)):
            return False
        return loop is None or (loop.spans(place_of(frame)) and for_loop_at(frame) is not loop)

    def way_out(self) -> FrameType | None:
        """As the iterator is dropped: the frame that has left the loop in order, or None after an exception."""
        for frame, loop in self.loops:
            place = place_of(frame)
            role = flow_of(frame.f_code).instructions[place].role
            has_left = loop is not None and role is Role.DISCARD and place not in loop.body and place > loop.head
            if has_left or (self.has_zip and loop is not None and place == loop.head):
                return frame
        return None

    def goes_on_as_if_exhausted(self, frame: FrameType) -> bool:
        """Whether the same statement comes next as after the last item. Not so after `return`, or with an `else`."""
        flow, loop = flow_of(frame.f_code), self.loop
        if loop is None or len(self.loops) > 1:
            return False
        if place_of(frame) == loop.head:
            return True
        ways = [flow.instructions[flow.next_statement(place)] for place in (place_of(frame), loop.exit)]
        return len({(way.line, way.mentions, way.role) for way in ways}) == 1


def loops_of(consumer: Consumer) -> list[tuple[FrameType, ForLoop | None]]:
    return [(frame, for_loop_at(frame)) for frame in reversed(consumer.frames)]
