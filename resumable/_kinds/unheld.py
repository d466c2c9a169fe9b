"""What sort of object a script's variable holds, where no entry holds it."""

from __future__ import annotations

import gc
from collections.abc import Iterator
from types import GeneratorType
from typing import Any

from torch.nn import Module
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from .._code.interpreter import get_locals
from .._compat.modules import is_module
from .._frames.origins import RunningLoops
from .._graph.forms import GENERATOR, ITERATOR, form_of
from .._loader.workers import has_started_workers
from .scheduler.entry import SchedulerEntry
from .watching import IsHeld


def trained_kind(value: Any) -> str:
    """In words, or "" if it is no module with parameters, optimizer, scheduler, generator or iterator."""
    if issubclass(type(value), Module):
        return "a module" if is_module(value) and any(True for _ in value.parameters()) else ""
    if issubclass(type(value), Optimizer):
        return "an optimizer"
    if (form := form_of(value)) in (GENERATOR, ITERATOR):
        return "" if reads_a_loader(value) else form.description
    return "a scheduler" if hasattr(type(value), "state_dict") and SchedulerEntry.accepts(value) else ""


def reads_a_loader(iterator: Any, depth: int = 3) -> bool:
    """Such as `islice(state.loader.forever(), n)`, whose position is an entry's."""
    if type(iterator).__module__.startswith("resumable._loader"):
        return True
    if not depth or not (form_of(iterator) is ITERATOR or type(iterator) is tuple):
        return False
    held = gc.get_referents(iterator)
    if type(iterator) is GeneratorType and iterator.gi_frame is not None:
        held += [*gc.get_referents(iterator.gi_frame), *get_locals(iterator.gi_frame).values()]
    return any(reads_a_loader(part, depth - 1) for part in held)


def has_persistent_workers(value: Any) -> bool:
    """They are seeded once, so new ones draw other numbers."""
    return issubclass(type(value), DataLoader) and has_started_workers(value)


def bare_loaders(loops: RunningLoops, is_held: IsHeld) -> Iterator[str]:
    """The variables of the `DataLoader`s that these `for` statements are in the middle of."""
    for frame, loop in loops:
        *wrappers, last = loop.over or ("",)
        value = (frame.f_globals | get_locals(frame)).get(last)
        if issubclass(type(value), DataLoader) and not is_held(value) and {"enumerate", "tqdm"}.issuperset(wrappers):
            yield last
