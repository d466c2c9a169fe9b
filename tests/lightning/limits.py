"""Ways to stop a job, for either trainer. `start` begins a job, and `step` says whether to stop after this step."""

import math
import os
import signal
import threading
import time
from contextlib import contextmanager
from datetime import datetime, timedelta
from types import SimpleNamespace
from unittest import mock

WORLD = {"stops at": None}


def job(stops_at):
    """In the block, the world asks for a stop at this step."""
    return mock.patch.dict(WORLD, {"stops at": stops_at})


def is_due(step):
    return step == WORLD["stops at"]


@contextmanager
def later():
    """Two hours later, for the limits below."""
    clocks = {name: getattr(time, name) for name in ("time", "monotonic", "perf_counter")}
    with mock.patch.multiple(time, **{name: lambda clock=clock: clock() + 7200 for name, clock in clocks.items()}):
        yield


class Limit:
    def start(self):
        pass


class File(Limit):
    is_asked = False

    def step(self, step, bias):
        self.is_asked |= is_due(step)
        return self.is_asked


class Thread(Limit):
    def start(self):
        self.flags = {"running": True}

    def step(self, step, bias):
        if is_due(step):
            (thread := threading.Thread(target=self.flags.update, kwargs={"running": False})).start()
            thread.join()
        return not self.flags["running"]


class OnItsClass(Limit):
    def start(self):
        type(self).is_asked = False

    def step(self, step, bias):
        type(self).is_asked |= is_due(step)
        return self.is_asked


class Signals(Limit):
    def __init__(self):
        self.received, self.count = [], 0

    def start(self):
        signal.signal(signal.SIGUSR2, lambda number, frame: self.received.append(number))

    def step(self, step, bias):
        self.count += 1
        bias += self.count
        if is_due(step):
            os.kill(os.getpid(), signal.SIGUSR2)
        return bool(self.received)


class InANamespace(Signals):
    def start(self):
        self.news = SimpleNamespace(number=None)
        signal.signal(signal.SIGUSR2, lambda number, frame: setattr(self.news, "number", number))

    def step(self, step, bias):
        super().step(step, bias)
        return self.news.number is not None


class Waits(Limit):
    """It learns of the request a step before it obeys."""

    stop_reason = None

    def step(self, step, bias):
        if self.stop_reason:
            return True
        self.stop_reason = "a file" if is_due(step + 1) else None
        return False


class AlsoNotesIt(File):
    has_stopped = False

    def step(self, step, bias):
        self.has_stopped |= super().step(step, bias)
        return self.has_stopped


class Counts(File):
    count, is_warm, is_odd = 0, False, False

    def step(self, step, bias):
        self.count, self.is_warm, self.is_odd = self.count + 1, True, not self.is_odd
        bias += self.count + self.is_warm + self.is_odd
        return super().step(step, bias)


class Averages(Limit):
    average, count = None, 0

    def step(self, step, bias):
        self.average = bias.clone() if self.count == 0 else self.average.lerp(bias, 0.5)
        self.count += 1
        bias += self.average / self.count
        return is_due(step)


class Declares(Limit):
    count = 0

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, saved):
        self.count = saved["count"]

    def step(self, step, bias):
        self.count += 1
        bias += self.count
        return is_due(step)


class Records(Limit):
    def __init__(self):
        self.count, self.seen = 0, []

    def step(self, step, bias):
        self.count += 1
        self.seen.append(step)
        bias += self.count + sum(self.seen)
        return is_due(step)


class StopsAt(Records):
    def __init__(self):
        super().__init__()
        self.stop_at = WORLD["stops at"] or math.inf

    def step(self, step, bias):
        super().step(step, bias)
        return step >= self.stop_at


class BeginsAPhase(Limit):
    is_warm = False

    def step(self, step, bias):
        self.is_warm |= step == 2
        return is_due(step)


class BeginsAPhaseAtASignal(Signals, BeginsAPhase):
    def step(self, step, bias):
        self.is_warm |= step == 2
        return super().step(step, bias)


def by_chance(name, ahead=0):
    """A number that a clock happens to show."""
    WORLD["numbers"] = [*WORLD.get("numbers", ()), getattr(time, name)() + ahead]
    return WORLD["numbers"][-1]


class Resembles(Limit):
    """A drawn number, a perplexity and a sum. Its code reads no clock."""

    drawn, best, total = None, math.inf, 1.5

    def step(self, step, bias):
        if step == 2:
            self.drawn = int(by_chance("time", 12345))
            self.best, self.total = by_chance("monotonic", 5000), by_chance("monotonic")
        return is_due(step)


class Stopwatch:
    def __init__(self):
        self.began, self.laps = time.perf_counter(), 0


class Timed(Limit):
    def start(self):
        self.watch = Stopwatch()

    def step(self, step, bias):
        self.watch.laps += 1
        assert self.watch.laps == step
        return is_due(step) or time.perf_counter() - self.watch.began > 3600


class Deadlines(Limit):
    def start(self):
        self.ends = {"wall": time.time() + 3599.5, "whole": int(time.time()) + 3600, "up": time.monotonic() + 3600}
        self.date = datetime.fromtimestamp(time.time()) + timedelta(hours=1)

    def step(self, step, bias):
        first = min(self.ends["wall"], self.ends["whole"], self.date.timestamp())
        return time.time() > first or time.monotonic() > self.ends["up"]


class StartsLate(Limit):
    began = end = None

    def step(self, step, bias):
        if step == 1:
            self.began, self.end = time.monotonic(), time.time() + 3600
        return time.monotonic() - self.began > 3600 or time.time() > self.end


_BY = "Resumed, but callbacks/Mine{} had stopped the run.".format
STOPS = {
    "a file": (File, _BY("/is_asked")),
    "a thread": (Thread, _BY("/flags.running")),
    "a flag on the class": (OnItsClass, _BY("/__class__.is_asked")),
    "a list of signals": (Signals, "Resumed exactly."),
    "a signal in a namespace": (InANamespace, "Resumed exactly."),
    "a request that waits": (Waits, _BY("/stop_reason")),
    "two flags": (AlsoNotesIt, _BY("/has_stopped, callbacks/Mine/is_asked")),
    "a flag beside counters": (Counts, _BY("/is_asked")),
    "an average": (Averages, _BY("")),
    "a counter and a log": (Records, _BY("")),
    "a state dict": (Declares, _BY("")),
    "a stopwatch": (Timed, _BY("")),
}
TIMERS = [Timed, Deadlines, StartsLate]
