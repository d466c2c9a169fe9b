"""Whether what a variable holds now may be read, or is sure to be replaced first.

A `for` is taken to run its body, and a `with` to swallow no exception.
"""

from __future__ import annotations

import functools
from collections.abc import Collection, Iterator

from .flow import Flow, ForLoop
from .interpreter import Role
from .writes import reads, writes_in

# After one of these methods, nothing is left of what the object held.
_RENEWING = frozenset(
    {"seed", "manual_seed", "clear", "load_state_dict", "zero_", "copy_", "fill_", "normal_", "uniform_"}
)


@functools.lru_cache(maxsize=256)
def reads_in(flow: Flow, body: frozenset[int] | None = None) -> dict[str, frozenset[int]]:
    """By name, where a variable or an attribute is read."""
    found = dict[str, set[int]]()
    for place in range(len(flow.instructions)) if body is None else body:
        instruction = flow.instructions[place]
        for name, assigns in instruction.accesses or [(name, False) for name in instruction.mentions]:
            if not assigns:
                found.setdefault(name, set()).add(place)
    return {name: frozenset(places) for name, places in found.items()}


def is_a_meter(value: object) -> bool:
    """Its `reset` leaves nothing, unlike an environment's."""
    return hasattr(type(value), "reset") and hasattr(type(value), "update")


@functools.lru_cache(maxsize=4096)
def is_read_first(flow: Flow, start: int, name: str, places: frozenset[int], *, is_a_meter: bool) -> bool:
    """Whether some way from `start` reaches a read at one of these places before the variable is set anew."""
    steps, methods = flow.instructions, _RENEWING.union(["reset"] * is_a_meter)
    named = (at for at in reads_in(flow).get(name, ()) if steps[at].mentions[-1] == name)
    ends = flow.places_assigning(name) | {at for at in named if methods.intersection(steps[at + 1].mentions)}
    renewing, refills = set[int](), set[int]()  # The heads of the loops that do so in every round.
    for head, loop in reversed(flow.loops.items()):
        own = set() if loop.spans(start) else set(_refills(flow, loop, name))
        if head not in _ahead(flow, head + 1, {*ends, *own}, renewing, within=loop.body):
            renewing.add(head)
            refills |= own
    return not _ahead(flow, start, ends, renewing).isdisjoint(places - ends - refills)


def _refills(flow: Flow, loop: ForLoop, name: str) -> Iterator[int]:
    """Where it is named to be given an item, as in `for t in range(n): rewards[t] = reward`."""
    named = loop.body.intersection(reads_in(flow).get(name, ())) if "range" in loop.over else ()
    for write in (it for it in writes_in(flow, ()) if it.keys and not it.method) if named else ():
        is_its_item = str(write.target.operands[0]) == name and str(write.keys[0]) in loop.targets
        if is_its_item and write.place in loop.body and not any(reads(it, name) for it in write.values):
            yield max(at for at in named if at < write.place)


def _ahead(
    flow: Flow, start: int, ends: Collection[int], endless: Collection[int], within: Collection[int] | None = None
) -> set[int]:
    """The places from `start` on, up to any of `ends`. The loops with an `endless` head are left only by a `break`."""
    found, pending, swallowing = {start}, [start], _handlers_of_withs(flow)
    for place in (place for place in pending if place not in ends and (within is None or place in within)):
        handlers = (flow.place(it) for it in flow.instructions[place].handlers if it not in swallowing)
        new = {*([place + 1] if place in endless else flow.successors(place)), *handlers} - found
        found |= new
        pending += new
    return found


@functools.lru_cache(maxsize=256)
def _handlers_of_withs(flow: Flow) -> set[int]:
    return {it for at, step in enumerate(flow.instructions) if step.role is Role.ENTER for it in flow.handlers_of(at)}
