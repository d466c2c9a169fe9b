"""Requests to stop that have come from outside the run, and have not been obeyed by the time of a save.

That is a flag or a countdown which the stop reads, and which a file, a clock or a thread has set. Any save leaves it,
also one before a kill. The resume is exact if only the stop reads it.
"""

from __future__ import annotations

import ast
from collections.abc import Iterator, Mapping
from enum import Enum
from typing import Any

from . import clocks
from .decision import Decision
from .remarks import Remark, leaving, telling
from .statements import Statement
from .values import Path, is_a_flag, label, stored_name
from .watched import Watched

_LEFT = "was asking for a stop, and stays as this process has it"


def pending_requests(watched: Watched, owners: Mapping[str, Any], *, besides: str | None) -> Iterator[Remark]:
    """The checkpoint itself has to say so, since the job may be killed before it stops. `besides` has stopped it."""
    raised = watched.raised()
    for name in (name for name in owners if raised and name != besides):
        decision = Decision(name, owners)
        for read in sorted(decision.reads):
            for path in sorted(raised.intersection([read, *decision.routes(read)])):
                yield from _remarks_on(path, read, decision)


def _remarks_on(path: Path, read: Path, decision: Decision) -> Iterator[Remark]:
    """`read` is how the decision spells the path."""
    value, readers = decision.value_of(read), [(decision, read), *decision.elsewhere(read)]
    setters = [(reader, it) for reader, route in readers for it in reader.setters(route)]
    giving = [(reader, it) for reader, it in setters if _may_give(it, value)]
    sources = {source for reader, it in giving for source in reader.sources_of(it)}
    is_a_request, follows_results = decision.is_a_request(read), decision.follows_results(read)
    is_set_elsewhere = any(reader.is_handed_out(it.method) for reader, it in giving) or (is_a_request and not setters)
    is_unexplained = "unknown" in sources and is_a_flag(value) and not follows_results
    if not (is_set_elsewhere or is_unexplained or "world" in sources):
        return
    serves_only_the_stop = all(reader.is_only_reader(route) for reader, route in readers)
    if not follows_results and (serves_only_the_stop or is_a_request):
        cure = f'; if that is all that it does, pass ignore=["{stored_name(path)}"]' * (not serves_only_the_stop)
        yield leaving("stopped", path, _LEFT + cure, spoils=not serves_only_the_stop)
    elif is_a_request or not follows_results:
        cure = f'if it is only about the stop, pass ignore=["{stored_name(path)}"]'
        yield telling("stopped", path[0], label(path), f"comes back, and may stop this job early; {cure}", False)


def _may_give(setter: Statement, value: object) -> bool:
    """A number may have been counted down since."""
    given = setter.value
    if isinstance(given, ast.Constant):
        return given.value == value if is_a_flag(value) else not clocks.is_unset(given.value)
    if isinstance(value, Enum) and isinstance(given, ast.Attribute) and given.attr in type(value).__members__:
        return given.attr == value.name
    return is_a_flag(value) or not setter.sets & setter.method.reads([given])
