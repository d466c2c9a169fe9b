"""A draw or a seeding between the load and the loop, which shifts all that the steps draw, or a step of an entry.

A load reads the code ahead of it, since only it knows how a condition such as `if args.resume` turns out. It also names
an `eval()` that no `train()` takes back. It cannot see what a library will build on the way, so a save notes the draws
that it finds, and the load keeps those whose lines it comes to.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain

from torch import nn

from .._code.caches import RANDOM_LAYER
from .._code.flow import flow_of
from .._code.functions import functions_of
from .._frames import users_frames
from .._frames.deeds import Deed
from .._frames.forecast import Forecast
from .._frames.found import UNKNOWN, attribute_of
from .._frames.iteration import Approach
from .._frames.origins import loops_around
from .._graph import Baseline
from .._graph.classes import is_users
from .._graph.differences import MODE
from .._kinds import Registry
from .._report import LoadReport
from .modes import layers_of, modes_of, modes_set_by, run_by
from .repeated import Restart, asks_for_its_mode, is_timetable, mode_set_by, seeds
from .skipped import Owners, Use, Uses, line_in, line_of, loads, saves

Lines = Sequence[tuple[str, Deed]]  # Each deed with its line.
RESTING, POSSIBLE = "resting", ("may_be_drawn", "may_be_switched", "callers")  # The names of notes.
_DROP_RATES = ("p", "dropout", "drop_prob", "attention_dropout")
_RESTORING = ("fork_rng", "set_rng_state")


def sure_draws(restart: Restart) -> list[Use]:
    """At a save."""
    return _draws_on(restart.sure_approach, restart)


def possible_uses(restart: Restart) -> Uses:
    """At a save, in any branch. They serve a load that cannot find the loop, with the functions that lead to that."""
    deeds = [(line_of(frame, at), deed) for frame, at, deed in restart.any_approach.once]
    steps = (deed for _, _, deed in chain(restart.approach.again, restart.iteration, restart.rest))
    evaluates = any(mode_set_by(deed) is False for _, deed in deeds)
    draws = _draws_on(restart.any_approach, restart)
    switches = _lasting_evaluations(deeds, steps, restart.baseline) if evaluates else []
    callers = [Use(frame.f_code.co_name, "", False) for frame in restart.frames] if draws or switches else []
    return dict(zip(POSSIBLE, (draws, switches, callers), strict=True))


def _draws_on(approach: Approach, restart: Restart) -> list[Use]:
    deeds = [(line_of(frame, at), deed) for frame, at, deed in approach.once]
    found = _draws_among(deeds, restart.owners, modes_of(restart.baseline, as_built=True)) if deeds else []
    headers = {line_of(frame, loop.head) for frame, loop in loops_around(restart.frames)}
    later = (deed for _, _, deed in (*restart.approach.again, *restart.iteration)) if found else ()
    return _unless_seeded_again([use for use in found if use.place not in headers], later)


def foreseen_uses(registry: Registry, report: LoadReport, saved: Uses) -> Uses:
    """After a load. `saved` has the checkpoint's notes."""
    noted, resting = saved["drawn"], [use.entry for use in saved[RESTING]]
    draws, switches, callers = (saved[note] for note in POSSIBLE)
    forecast, baseline = Forecast(users_frames(), loads, report, saves), registry.tracker.baseline
    deeds = [(line_in(code, at), deed) for code, at, deed in forecast.approach]
    deeds = deeds[max((at for at, (_, deed) in enumerate(deeds) if loads(deed)), default=0) :]
    has_begun_to_train = any(deed.name == "backward" for _, deed in deeds)
    if not forecast.loop and any(use.entry in forecast.unread for use in callers):  # As in a trainer from a factory.
        return {"drawn": [*noted, *draws], "switched": switches}
    if not forecast.loop or has_begun_to_train:
        return {"drawn": noted}
    steps, lines = [deed for _, _, deed in forecast.loop], {line for line, _ in deeds}
    draws = _draws_among(deeds, Owners(registry.values, baseline), modes_of(baseline)) if deeds else []
    return {
        "drawn": [*_unless_seeded_again(draws, steps), *(use for use in noted if use.place in lines)],
        "switched": [use for use in _lasting_evaluations(deeds, steps, baseline) if use.entry not in resting],
    }


def resting_models(baseline: Baseline) -> list[str]:
    models = {node.model.name: node.model.value for node in baseline.nodes if node.model is not None}
    return [name for model in models.values() if not vars(model).get(MODE) and (name := baseline.name_of(model, MODE))]


def _draws_among(deeds: Lines, owners: Owners, modes: dict[int, bool]) -> list[Use]:
    found = list[Use]()
    for line, deed in deeds if all(it.name not in _RESTORING for _, it in deeds) else ():
        names = [*owners.drawn_from_by(deed), *["rng"] * (seeds(deed) or _builds_a_layer(deed))]
        names += filter(None, [owners.name_of(deed.subject.value)] if _moves_on(deed) else ())
        modes |= modes_set_by(deed)
        is_run = deed.is_call and deed.name in ("", "forward")
        for layer in (it for it in layers_of(deed.subject.value if is_run else None) if modes.get(id(it))):
            names += filter(None, _moved_by_a_pass(layer, owners))
        found += (Use(name, line, False) for name in names)
    return list(dict.fromkeys(found))


def _moves_on(deed: Deed) -> bool:
    """As a step or reset of an environment does, or taking a batch. A scheduler's `step(epoch)` does not."""
    has_steps = attribute_of(deed.subject.value, "step") is not UNKNOWN
    is_moving = deed.name == "__next__" or (deed.name in ("step", "reset") and has_steps)
    return deed.is_call and is_moving and not (deed.has_arguments and is_timetable(deed.subject))


def _unless_seeded_again(draws: list[Use], later: Iterable[Deed]) -> list[Use]:
    return [use for use in draws if use.entry != "rng"] if any(map(seeds, later)) else draws


def _lasting_evaluations(deeds: Lines, steps: Iterable[Deed], baseline: Baseline) -> list[Use]:
    """The calls of `eval()` that a step will feel."""
    training, switched, found = modes_of(baseline), dict[int, Use](), list[Use]()
    for line, deed in deeds:
        modes = modes_set_by(deed)
        # One on unknown layers, as in a loop over `modules()`, is taken for that which the load has restored, if any.
        is_restored = deed.subject.value is UNKNOWN and not all(map(training.get, modes))
        name = baseline.name_of(deed.subject.objects[-1], MODE) if modes and not is_restored else None
        for key, mode in modes.items():
            if mode:
                switched.pop(key, None)
            elif name and training.get(key):
                switched.setdefault(key, Use(name, line, False))
    for deed in steps if switched else ():
        for key in modes_set_by(deed):
            switched.pop(key, None)
        layers = (layer for module in run_by(deed) for layer in layers_of(module) if id(layer) in switched)
        found += (switched[id(layer)] for layer in layers if asks_for_its_mode(layer))
    return list(dict.fromkeys(found))


def _moved_by_a_pass(layer: nn.Module, owners: Owners) -> Iterator[str | None]:
    """In training mode."""
    own = vars(layer)
    if any(type(own.get(rate)) is float and own[rate] > 0 for rate in _DROP_RATES) and asks_for_its_mode(layer):
        yield "rng"
    if own.get("track_running_stats") is True:
        yield owners.name_of(layer)


def _builds_a_layer(deed: Deed) -> bool:
    """One that draws its weights."""
    cls = deed.subject.value
    if not (deed.is_call and deed.subject.is_a(type) and issubclass(cls, nn.Module)):
        return False
    builders = (it for it in functions_of(filter(is_users, cls.__mro__)) if it.__name__ == "__init__")
    names = [cls.__name__, *(name for it in builders for name in flow_of(it.__code__).mentions)]
    return any(map(RANDOM_LAYER.fullmatch, names))
