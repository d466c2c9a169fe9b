"""What a checkpoint notes of its place, and what a report then says.

A `Run` knows that a resume goes on at the top of the loop. A plain state only takes that for likely, where a load
stands ahead of the loop and none inside it, and so its notes leave `exact` true.
"""

from __future__ import annotations

import weakref
from collections.abc import Mapping, Sequence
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
from .draws import POSSIBLE, RESTING, foreseen_uses, possible_uses, resting_models, sure_draws
from .modes import lost_modes, modes_of
from .repeated import GRADIENTS, Restart, without_idle_clearings
from .skipped import UNKNOWN_CODE, Use, Uses, loads

Notes = dict[str, list[list[Any]]]  # As they are stored.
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
    "drawn": (
        "drawn",
        "may be moved on or seeded at {place}, between the load and the loop; do that before the load",
    ),
    "switched": ("drawn", "may be switched off at {place}, between the load and the loop; call train() after that"),
    "lagging": ("lagging", "is set at {place} to the iteration that has just ended; set it to the next one"),
}


def notes_on(restart: Restart, baseline: Baseline, modes: Mapping[int, bool], foreseen: Sequence[Use] = ()) -> Notes:
    """`modes` are the modules' before training. `foreseen` is what an earlier step has found to be repeated."""
    found = {
        "skipped": restart.skipped_uses(),
        "repeated": restart.repeated_uses() or foreseen,
        "modes": lost_modes(restart, baseline, modes),
        "drawn": sure_draws(restart),
        **possible_uses(restart),
        RESTING: [Use(name, "", False) for name in resting_models(baseline)],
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
    uses = {note: [Use(*use) for use in notes.get(note, ())] for note in _TOLD if note != "drawn"}
    return uses | {"repeated": without_idle_clearings(uses["repeated"], snapshot)}


class CodeAhead:
    """The code between a load and the loop. A damaged note raises here, before the load changes anything."""

    def __init__(self, snapshot: Snapshot, ignored: Ignored) -> None:
        with parsing(snapshot.name):
            notes = snapshot.info.get("place") or snapshot.info.get("run", {})
            stored = ((note, notes.get(note, ())) for note in ("drawn", RESTING, *POSSIBLE))
            self._saved = {note: [Use(str(name), str(at), False) for name, at, _ in uses] for note, uses in stored}
        self._ignored, self._is_foreign = ignored, snapshot.foreign

    def tell(self, plan: Plan, registry: Registry) -> None:
        """Once the plan is carried out, since that code goes by the loaded values."""
        if "rng" in plan.restored and not self._is_foreign:
            uses = {"drawn": self._saved["drawn"]}
            if not plan.options.dry_run:
                uses = foreseen_uses(registry, plan.report(), self._saved)
            tell(plan, uses, self._ignored, is_sure=False)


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
