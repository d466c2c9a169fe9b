"""Requests to stop that have come from outside the run, and have not been obeyed by the time of a save."""

from __future__ import annotations

import ast
from collections.abc import Iterator, Mapping
from typing import Any

from . import clocks
from .decision import Decision, Source
from .remarks import Remark, leaving, telling
from .statements import Statement
from .values import Path, label, stored_name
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
    sources: set[Source] = {"world"} if not setters and decision.is_a_request(read) else set()
    sources.update(source for reader, it in setters if _may_give(it, value) for source in reader.sources_of(it))
    follows_results = decision.follows_results(read)
    is_a_flag = type(value) in (bool, str)
    if "world" not in sources and ("unknown" not in sources or follows_results or not is_a_flag):
        return
    if not follows_results and all(reader.is_only_reader(route) for reader, route in readers):
        yield leaving("stopped", path, _LEFT, spoils=False)
    else:
        cure = f'if it is only about the stop, pass ignore=["{stored_name(path)}"]'
        yield telling("stopped", path[0], label(path), f"comes back, and may stop this job early; {cure}", False)


def _may_give(setter: Statement, value: object) -> bool:
    """A number may have been counted down since."""
    if not isinstance(setter.value, ast.Constant):
        return type(value) in (bool, str) or setter.sets.isdisjoint(setter.method.reads([setter.value]))
    return setter.value.value == value if type(value) in (bool, str) else not clocks.is_unset(setter.value.value)
