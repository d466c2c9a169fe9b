"""A draw or a seeding between the load and the loop, which shifts all that the steps draw.

The report names one that is sure. A condition such as `if args.resume` has another outcome in the saved run than in the
resumed one, so a checkpoint only notes that there may be a draw, and the first step after its load looks again.
So it does for an `eval()` that no `train()` takes back.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator

from torch import nn

from .._code.caches import RANDOM_LAYER
from .._code.flow import flow_of
from .._code.functions import functions_of
from .._compat.modules import is_module
from .._errors import warn
from .._frames import users_frames
from .._frames.deeds import Deed
from .._frames.iteration import Approach, loads_before
from .._frames.origins import loops_around
from .._graph.classes import is_users
from .._graph.differences import MODE
from .._kinds import Registry
from .._report import Change, summarize
from .modes import layers_of, modes_of, modes_set_by
from .repeated import Restart, asks_for_its_mode, mode_set_by, seeds
from .skipped import Use, line_of, loads

_DROP_RATES = ("p", "dropout", "drop_prob", "attention_dropout")
_RESTORING = ("fork_rng", "set_rng_state")


def draws_on(approach: Approach, restart: Restart) -> list[Use]:
    found, modes = list[Use](), modes_of(restart.baseline, as_built=True) if approach.once else {}
    for frame, at, deed in approach.once if all(it.name not in _RESTORING for _, _, it in approach.once) else ():
        names = [*restart.owners.drawn_from_by(deed), *["rng"] * (seeds(deed) or _builds_a_layer(deed))]
        modes |= modes_set_by(deed)
        is_run = deed.is_call and deed.name in ("", "forward")
        for layer in (it for it in layers_of(deed.subject.value if is_run else None) if modes.get(id(it))):
            names += filter(None, _moved_by_a_pass(layer, restart))
        found += (Use(name, line_of(frame, at), False) for name in names)
    headers = {line_of(frame, loop.head) for frame, loop in loops_around(restart.frames)}
    if found and any(seeds(deed) for _, _, deed in (*restart.approach.again, *restart.iteration)):
        found = [use for use in found if use.entry != "rng"]
    return [use for use in dict.fromkeys(found) if use.place not in headers]


def evaluations_on(approach: Approach, restart: Restart, *, training: bool) -> list[Use]:
    """The calls of `eval()` on a model whose mode matters, and which is now in this mode."""
    found = []
    for frame, at, deed in approach.once:
        model = deed.subject.value
        if mode_set_by(deed) is False and is_module(model) and model.training is training:
            name = restart.baseline.name_of(model, MODE) if any(map(asks_for_its_mode, layers_of(model))) else None
            found += [Use(name, line_of(frame, at), False)] if name else []
    return found


def warn_of_draws(suspects: Collection[str], registry: Registry) -> None:
    """At the first step after a load. `suspects` are the names that the checkpoint has noted."""
    if not loads_before(frames := users_frames(), loads):
        return
    restart = Restart(frames, registry, ends_a_step=True)
    past = restart.past_approach
    uses = {
        "moved on or seeded": draws_on(past, restart),
        "switched off": evaluations_on(past, restart, training=False),
    }
    details = ((name, f"may have been {done} at {at}") for done, some in uses.items() for name, at, _ in some)
    if found := [Change("drawn", name, "", detail) for name, detail in details if name in suspects]:
        warn(
            f"This run may go on differently, because of the code between the load and the loop:\n{summarize(found)}\n"
            "Move that before the load, or put it under `if not report.found:`."
        )


def _moved_by_a_pass(layer: nn.Module, restart: Restart) -> Iterator[str | None]:
    """In training mode."""
    own = vars(layer)
    if any(type(own.get(rate)) is float and own[rate] > 0 for rate in _DROP_RATES) and asks_for_its_mode(layer):
        yield "rng"
    if own.get("track_running_stats") is True:
        yield restart.owners.name_of(layer)


def _builds_a_layer(deed: Deed) -> bool:
    """One that draws its weights."""
    cls = deed.subject.value
    if not (deed.is_call and deed.subject.is_a(type) and issubclass(cls, nn.Module)):
        return False
    builders = (it for it in functions_of(filter(is_users, cls.__mro__)) if it.__name__ == "__init__")
    names = [cls.__name__, *(name for it in builders for name in flow_of(it.__code__).mentions)]
    return any(map(RANDOM_LAYER.fullmatch, names))
