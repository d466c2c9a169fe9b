"""What a checkpoint notes of its place, and what a report then says.

A `Run` knows that a resume goes on at the top of the loop. A plain state only takes that for likely, where a load
stands ahead of the loop and none inside it, and so its notes leave `exact` true.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from .._code.flow import flow_of
from .._format.damage import parsing
from .._format.snapshot import Snapshot
from .._frames import users_frames
from .._frames.iteration import iteration_around, loads_before, loads_in
from .._graph import Baseline, Ignored
from .._kinds import Registry
from .._loader import is_inside_an_epoch
from .._plan.plan import Plan
from .._report import Kind
from .draws import draws_on, evaluations_on, warn_of_draws
from .modes import lost_modes, modes_of
from .repeated import GRADIENTS, Restart, without_idle_clearings
from .skipped import UNKNOWN_CODE, Use, loads

Notes = dict[str, list[list[Any]]]  # As they are stored.
Uses = dict[str, list[Use]]
_MAY_BE_DRAWN = "may_be_drawn"
_last: weakref.WeakKeyDictionary[Registry, tuple[object, Notes]] = weakref.WeakKeyDictionary()
_TOLD: dict[str, tuple[Kind, str]] = {
    "skipped": (
        "place",
        "is {done} at {place}, after the save, and a resume skips that; make the call that saves the last of its "
        "iteration, or use resumable.loop",
    ),
    "repeated": (
        "repeated",
        "{changed} at {place}, which a resume in mid-epoch runs a second time; put it under "
        "`if loader.position == 0:`, move it to the epoch's end, or use resumable.loop",
    ),
    "modes": (
        "unlisted",
        "training had left the model in another mode than a resume runs it in, at {place}; call train() or eval() at "
        "the top of the loop",
    ),
    "drawn": ("drawn", "is moved on or seeded at {place}, between the load and the loop; move that before the load"),
    "lagging": ("lagging", "is set at {place} to the iteration that has just ended; set it to the next one"),
}


def notes_on(restart: Restart, baseline: Baseline, modes: Mapping[int, bool], foreseen: Sequence[Use] = ()) -> Notes:
    """`modes` are the modules' before training. `foreseen` is what an earlier step has found to be repeated."""
    possible_draws = draws_on(restart.any_approach, restart)
    drawn = draws_on(restart.sure_approach, restart) if possible_draws else []
    undecided = [use for use in possible_draws if all(use.entry != it.entry for it in drawn)]
    found = {
        "skipped": restart.skipped_uses(),
        "repeated": restart.repeated_uses() or foreseen,
        "modes": lost_modes(restart, baseline, modes),
        "drawn": drawn,
        _MAY_BE_DRAWN: [*undecided, *evaluations_on(restart.any_approach, restart, training=True)],
        "lagging": restart.lagging_counters(),
    }
    return {note: [list(use) for use in uses] for note, uses in found.items() if uses}


def notes_of_a_plain_state(registry: Registry) -> Notes:
    """The code is read again only for another place or epoch."""
    frames, baseline, epoch = users_frames(), registry.tracker.baseline, registry.values.get("epoch")
    if not loads_before(frames, loads):  # As under a trainer.
        return {}
    places = [(flow_of(frame.f_code), frame.f_lasti) for frame in frames]
    is_inside = [is_inside_an_epoch(value) for value in registry.values.values()]
    site = [places, modes_of(baseline), is_inside, epoch if type(epoch) is int else object()]
    if registry not in _last or _last[registry][0] != site:
        notes = Notes()
        if (stretches := iteration_around(frames)) and not loads_in(stretches, loads):
            restart = Restart(frames, registry, ends_a_step=False)
            notes = notes_on(restart, baseline, modes_of(baseline, as_built=True))
        _last[registry] = site, notes
    return _last[registry][1]


def read_notes(notes: Mapping[str, Any], snapshot: Snapshot) -> Uses:
    uses = {note: [Use(*use) for use in notes.get(note, ())] for note in _TOLD}
    return uses | {"repeated": without_idle_clearings(uses["repeated"], snapshot)}


def check_for_the_first_step(snapshot: Snapshot, ignored: Ignored) -> Callable[[Registry], None] | None:
    with parsing(snapshot.name):
        notes = snapshot.info.get("place") or snapshot.info.get("run", {})
        suspects = [name for name, _, _ in notes.get(_MAY_BE_DRAWN, ()) if not ignored(name)]
    return partial(warn_of_draws, suspects) if suspects else None


def tell(plan: Plan, uses: Uses, ignored: Ignored, *, is_sure: bool) -> None:
    for note, (kind, text) in _TOLD.items():
        for name, place, moves in uses.get(note, ()):
            if ignored(name) or (name == UNKNOWN_CODE and not is_sure):
                continue
            changed = "is cleared" if name == GRADIENTS else "is moved on" if moves else "may be changed"
            detail = text.format(place=place, done="moved on" if moves else "used", changed=changed)
            entry, _, inner = name.partition("/") if note == "modes" else (name, "", "")
            spoils = bool(moves) and is_sure
            plan.note(kind, entry, inner, detail, exact=not spoils, warn=spoils)
