"""Resumes under the same or changed code."""

from __future__ import annotations

import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..peers import NO_HINT, Hint, NoOptionError, Peer
from .training import END, STOP, Code, build, hand_over, outcome, train, weights

_FIRST_SEED, _SECOND_SEED = 1, 2
_PLAIN = Code()


@dataclass(frozen=True)
class Scenario:
    name: str
    before: Code = _PLAIN
    after: Code = _PLAIN
    subject: str = ""  # A message that has this word is taken to say what differs.
    hint: Hint = NO_HINT
    unbroken: bool = False  # Whether the right result is that of a run that never stopped.


_RENAMED = Code(hidden=("first", "second", "last"))
_ADDED = Code(hidden=("first", "second", "third", "extra"))
_RESIZED = Code(classes=5)
_DATA = Code(loader=True, dropout=0.0)

SCENARIOS = (
    Scenario("Same code, with dropout", unbroken=True),
    Scenario("Mid-epoch, shuffled data", _DATA, _DATA, unbroken=True),
    Scenario("Mid-epoch, shuffled data and dropout", Code(loader=True), Code(loader=True), unbroken=True),
    Scenario("Groups in another order", after=Code(swap_groups=True), unbroken=True),
    Scenario("`DataParallel` removed", before=Code(wrapper="parallel"), subject="module.", unbroken=True),
    Scenario("A layer no longer compiled", before=Code(wrapper="compiled"), subject="_orig_mod", unbroken=True),
    Scenario("Renamed layer", after=_RENAMED, subject="last."),
    Scenario("Renamed layer, and the load is told", after=_RENAMED, hint=Hint(renamed={"third": "last"})),
    Scenario("Added layer", after=_ADDED, subject="extra."),
    Scenario("Added layer, and the load is told", after=_ADDED, hint=Hint(added=("extra",))),
    Scenario("Resized head", after=_RESIZED, subject="head."),
    Scenario("Resized head, told to start fresh", after=_RESIZED, hint=Hint(resized=("head",))),
    Scenario("Longer schedule", after=Code(planned=2 * END), subject="T_max"),
    Scenario("Longer loss array", before=Code(loss_slots=STOP + 1), subject="losses"),
)


def reference(peer: type[Peer], scenario: Scenario) -> dict[str, Any]:
    if scenario.unbroken:  # Under the tool's own loader, since each shuffles in its own way.
        job = peer(build(scenario.before, _FIRST_SEED)).job
    else:
        old = build(scenario.before, _FIRST_SEED)
        train(old, STOP)
        renamed = dict(zip(scenario.before.hidden, scenario.after.hidden, strict=False))
        job = hand_over(old, scenario.after, renamed, _SECOND_SEED)
    train(job, END)
    return _comparable(outcome(job), scenario)


def _comparable(found: dict[str, Any], scenario: Scenario) -> dict[str, Any]:
    """A generator that training never draws from may be in any state."""
    return found if scenario.after.dropout else {**found, "rng": None}


def judge(peer: type[Peer], scenario: Scenario, path: Path) -> str:
    expected = reference(peer, scenario)
    first = peer(build(scenario.before, _FIRST_SEED))
    train(first.job, STOP)
    first.save(path, sync=False)

    second = peer(build(scenario.after, _SECOND_SEED))
    untouched = weights(second.job)

    def tells(message: str) -> bool:
        return bool(scenario.subject) and scenario.subject in message.replace(str(path), "")

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            said = second.load(path, scenario.hint)
        except NoOptionError:
            return "no option"
        except KeyboardInterrupt:
            raise
        except BaseException as error:  # DCP's errors are not Exceptions.
            verdict = "refuses by name" if tells(str(error)) else "refuses"
            return verdict if weights(second.job) == untouched else f"{verdict}, half loaded"
    told = tells(" ".join([said, *(str(warning.message) for warning in caught)]))
    try:
        train(second.job, END)
    except Exception:
        return "loads, then crashes"
    if _comparable(outcome(second.job), scenario) == expected:
        return "exact, says what changed" if told else "exact"
    return "differs, says so" if told else "**silently wrong**"
