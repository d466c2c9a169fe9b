"""A resume leaves a model's mode to the code, which may not set it again before the next step.

A model without dropout, batch norm or another layer that reads its mode is not named.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from itertools import chain
from types import FrameType

from torch import nn

from .._compat.modules import is_module
from .._frames.deeds import Deed
from .._frames.found import UNKNOWN
from .._graph import Baseline
from .._graph.differences import MODE
from .repeated import Restart, asks_for_its_mode, mode_set_by
from .skipped import Use, line_of


def modes_of(baseline: Baseline, *, as_built: bool = False) -> dict[int, bool]:
    """By the id of each module."""
    layers = (node for node in baseline.nodes if node.model is not None)
    fields = ((it.value, it.slots.fields if as_built and it.slots else vars(it.value)) for it in layers)
    return {id(layer): bool(own.get(MODE)) for layer, own in fields}


def lost_modes(restart: Restart, baseline: Baseline, before_training: Mapping[int, bool]) -> list[Use]:
    """The layers that a resume would run in another mode than they are in, where their code asks for that."""
    now = modes_of(baseline)
    models = {id(node.value): node.model for node in baseline.nodes if node.model is not None}
    own = {key: mode for key, mode in now.items() if mode is not now[id(models[key].value)]}  # A load sets these.
    modes = _modes_after_approach(restart, {**before_training, **own}, now)
    wrong = {key for key, mode in now.items() if modes.get(key, mode) is not mode}
    if not wrong or not restart.stretches:
        return []
    later = {key: mode for _, _, deed in restart.rest for key, mode in modes_set_by(deed).items()}
    wrong -= {key for key, mode in later.items() if mode is modes.get(key) and not restart.is_ahead_of_the_training}
    steps = (*restart.iteration, *restart.rest)
    # Any other layer in a mode of its own may have got that from a library, which would set it again.
    set_by_steps = {key for _, _, deed in steps for key, mode in modes_set_by(deed).items() if mode is own.get(key)}
    found: dict[str, Use] = {}
    for frame, at, deed in steps:
        wrong.difference_update(modes_set_by(deed))
        for layer in (layer for module in run_by(deed) for layer in layers_of(module) if id(layer) in wrong):
            model, is_alone = models[id(layer)], id(layer) in set_by_steps
            if (is_alone or id(model.value) in wrong) and asks_for_its_mode(layer):
                name = baseline.name_of(layer if is_alone else model.value, MODE)
                found.setdefault(model.name, Use(str(name), line_of(frame, at), True))
    return list(found.values())


def _modes_after_approach(restart: Restart, modes: dict[int, bool], now: Mapping[int, bool]) -> dict[int, bool]:
    """A deed under a condition, or on an unknown layer, is taken to have set just those that have its mode now."""
    for frame, at, deed in chain(*restart.approach):
        setting = modes_set_by(deed)
        agreeing = {key: mode for key, mode in setting.items() if mode is now.get(key)}
        modes |= setting if agreeing == setting or _is_sure(restart, frame, at, deed) else agreeing
    return modes


def _is_sure(restart: Restart, frame: FrameType, at: int, deed: Deed) -> bool:
    at_its_place = (it for *place, it in chain(*restart.sure_approach) if place == [frame, at])
    is_same = (it.name == deed.name and it.subject.value is deed.subject.value for it in at_its_place)
    return deed.subject.value is not UNKNOWN and any(is_same)


def modes_set_by(deed: Deed) -> dict[int, bool]:
    if (mode := mode_set_by(deed)) is None:
        return {}
    return {id(layer): mode for module in deed.subject.objects[-1:] for layer in layers_of(module)}


def layers_of(module: object) -> Iterable[nn.Module]:
    return nn.Module.modules(module) if is_module(module) else ()


def run_by(deed: Deed) -> list[object]:
    """Without a module whose other method is called, as that of an average is to update it."""
    is_called = deed.name in ("", "forward")
    return [it for it in deed.handed_over() if is_called or it is not deed.subject.value]
