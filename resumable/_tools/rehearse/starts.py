"""One start of the script: running it as far as its plan says, and what it has left behind."""

from __future__ import annotations

import re
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TextIO

from tqdm import tqdm

from ..._secrets import hide
from . import views
from .copies import look_for_real_runs
from .journal import Event, Plan, Tail
from .processes import Job
from .views import View

_POLL_SECONDS, _SEARCH_SECONDS = 0.05, 1.0
_ENDING = ("done", "refused", "unusable")
_OUTPUT_BYTES, _OUTPUT_LINES = 1 << 16, 20
_ESCAPES = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
_END_OF_KEY = re.compile(r"-----END[A-Z ]*PRIVATE KEY-----")


@dataclass
class Start:
    plan: Plan
    events: dict[str, list[Event]] = field(default_factory=dict)  # By kind.
    status: int | None = None  # The command's exit status, if it ended by itself.
    timed_out: bool = False
    last_step: int = 0
    # Of each checkpoint file, with its numbers as wildcards, the first and the latest step at which one was written.
    written: dict[str, tuple[int, int]] = field(default_factory=dict)
    at_stop: set[str] = field(default_factory=set)  # The files of the stop's checkpoint.

    def first(self, kind: str) -> Event | None:
        return next(iter(self.events.get(kind, ())), None)

    @property
    def stop(self) -> int | None:
        """After how many steps the checkpoint was written that the next start resumes from."""
        return self.events["stop"][-1]["step"] if "stop" in self.events else None

    @property
    def has_failed(self) -> bool:
        return bool(self.status) and "done" not in self.events

    @property
    def has_finished(self) -> bool:
        """Whether the script came to its own end."""
        return self.status == 0 and "done" not in self.events

    @cached_property
    def ranks(self) -> list[int]:
        return sorted(int(path.name.rpartition("-")[2]) for path in self.plan.records.glob("steps-*"))

    def last_usable_checkpoint(self) -> int:
        """The step of the latest that another step followed."""
        written = (event["step"] for event in Tail(self.plan.events) if event["kind"] == "checkpoint")
        return max((step for step in written if step < self.last_step), default=0)

    def view(self, rank: int, moment: str, step: int | None = None) -> View | None:
        view = views.read(self.plan.view_of(rank, moment))
        return view if view is not None and step in (None, view.step) else None

    def last_output(self) -> list[str]:
        """From the first traceback near the end, since a launcher adds its own below the script's."""
        with (self.plan.records / "output").open("rb") as file:
            file.seek(max(0, file.seek(0, 2) - _OUTPUT_BYTES))
            text = _ESCAPES.sub("", file.read().decode(errors="replace"))
        if "ChildFailedError" in text and len(parts := text.split("Traceback (most recent call last):")) > 2:
            text = re.split(r"\n[WE]\d{4} ", parts[-2])[0]
        text = "".join(map(hide, _END_OF_KEY.split(text)))  # Before the cuts, which would leave parts of a secret.
        lines = (line.rstrip().rpartition("\r")[2] for line in text.split("\n"))
        return [line[:300] for line in lines if line][-_OUTPUT_LINES:]

    def take(self, event: Event) -> None:
        """Keeps a summary of the checkpoints, of which there may be one for every step."""
        if event["kind"] != "checkpoint":
            self.events.setdefault(event["kind"], []).append(event)
            return
        glob = re.sub(r"\d+(\.\d+)?", "*", event["path"].replace("[", "[[]"))
        self.written[glob] = (self.written.get(glob, (event["step"],))[0], event["step"])


def run(
    command: Sequence[str], plan: Plan, seconds: float, progress: Progress, is_interrupted: Callable[[], bool]
) -> Start:
    """Returns once all the processes of this start have ended."""
    plan.records.mkdir()
    start, events, steps = Start(plan, last_step=plan.stop or 0), Tail(plan.events), Tail(plan.steps_of(0))
    job = Job(command, plan)

    def catch_up() -> None:
        for event in events:
            if event["kind"] == "started":
                job.adopt(event["pid"])
            elif event["kind"] == "ended":
                start.status = event["status"]
            else:
                start.take(event)
        for fields in steps:
            start.last_step = fields[0]

    try:
        began = searched = time.monotonic()
        while start.status is None and start.events.keys().isdisjoint(_ENDING) and not start.timed_out:
            start.status = job.status(_POLL_SECONDS)
            if is_interrupted():
                raise KeyboardInterrupt
            catch_up()
            progress.show(start.last_step, start.stop)
            start.timed_out = start.status is None and time.monotonic() - began > seconds
            if time.monotonic() - searched > _SEARCH_SECONDS:
                searched = time.monotonic()
                job.find_children()
                look_for_real_runs(plan)
    finally:
        catch_up()
        status = start.status
        job.kill()
        progress.close()
    catch_up()
    start.status = status  # The warden may have seen the kill.
    if start.stop is not None:
        checkpoints = (event for event in Tail(plan.events) if event["kind"] == "checkpoint")
        start.at_stop = {event["path"] for event in checkpoints if event["step"] == start.stop}
    return start


class Progress:
    """A line for each stage and, on a terminal, a running count of steps. Without a file it shows nothing."""

    def __init__(self, file: TextIO | None) -> None:
        self._file = file
        self._bar: tqdm | None = None
        self._stop: int | None = None

    def say(self, text: str) -> None:
        if self._file is not None:
            tqdm.write(text, file=self._file)
            self._file.flush()

    def show(self, step: int, stop: int | None) -> None:
        if stop is not None and stop != self._stop:
            self._stop = stop
            self.say(f"Kept the checkpoint of step {stop:,}. The run goes on, unbroken.")
        if self._bar is None:
            shape = "  step {n:,} [{elapsed}]"
            self._bar = tqdm(
                file=self._file or sys.stderr, disable=None if self._file else True, leave=False, bar_format=shape
            )
        self._bar.update(step - self._bar.n)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
        self._bar = None
