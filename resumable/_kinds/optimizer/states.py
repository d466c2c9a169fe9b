"""Which saved state each live parameter gets."""

from __future__ import annotations

import math
from itertools import chain
from typing import Any

import torch

from ..._format.lazy import ComputedTensor, LazyTensor
from ..._format.tensors import dtype_name
from ..._format.tree import leaves
from ..._plan.problems import describe_shapes
from ..._report import Kind, abridge
from ..inplace import overlay
from ..parameters import Slot, live_shape
from .context import Context, PartLoad
from .nameless import fits
from .placement import why_not_fusable
from .references import references_in
from .resize import resize_state


def plan_states(context: Context, load: PartLoad) -> None:
    sources = _sources(context, load)
    for group, members in zip(load.part.groups, load.slots, strict=True):
        for parameter, slots in zip(group["params"], members, strict=True):
            if not slots:
                load.intact = False
                context.note("fresh", "", f"a parameter of shape {live_shape(parameter)} is in no entry", warn=True)
            for slot in slots:
                _plan_state(context, load, slot, sources.get(slot.name), group)
            fused = slots and slots[0].tensor is not parameter
            if fused and parameter.is_meta:
                context.plan.refuse(context.entry, "trains a flat buffer on the meta device", "fuse after the load")
            elif fused and (why := why_not_fusable(slots, [load.states.get(slot.name) for slot in slots])):
                context.plan.refuse(context.entry, f"{abridge([s.name for s in slots])} share a buffer here, but {why}")
    moved = list(chain(*load.saved_order)) != list(chain(*load.live_order))
    if (moved or not load.intact) and _spans_parameters(load):
        context.plan.refuse(context.entry, "its state spans all parameters, which have changed or are in another order")
    elif moved and load.intact:
        context.note(
            "reordered",
            "",
            "its parameters are in another order; state follows their names, but sums over them may round anew",
            exact=True,
        )
    for key, value in load.saved.shared.items():
        if context.can_make(value) and (load.intact or not references_in(value)):
            load.shared[key] = value
        else:
            context.note("fresh", str(key), "refers to parameters or classes that changed; starts fresh", warn=True)


def _sources(context: Context, load: PartLoad) -> dict[str, str]:
    """The saved name for each live name. Notes the saved parameters that have no heir."""
    sources: dict[str, str] = {}
    for group, names in zip(load.saved.groups, load.saved_order, strict=True):
        for old, name in zip(group["params"], names, strict=True):
            if sources.setdefault(name, old) != old:
                context.note("tie", old, f"is now tied to {name}; its own state is dropped", warn=True)
    here = set(chain(*load.live_order))
    for name, old in sources.items():
        if name not in here:
            load.intact = False
            if not (context.ambiguous and old.startswith("position ")):
                asked = name in context.weights.skipped
                context.note("dropped", name, "is no longer in the optimizer", warn=not asked)
    return sources


def _plan_state(context: Context, load: PartLoad, slot: Slot, old: str | None, group: dict[str, Any]) -> None:
    name, weights, aliases = slot.name, context.weights, context.live.parameters.names(slot.tensor)

    def start_fresh(reason: str, kind: Kind = "fresh", *, asked: bool = False) -> None:
        load.intact = False
        context.note(kind, name, f"{reason}; starts fresh", warn=not asked)

    # A file with an optimizer alone goes with weights that were loaded some other way.
    apart = "/" in name and name.rpartition("/")[0] not in context.bound
    left_as_built = weights.skipped.issuperset(aliases) and not apart
    if weights.skipped.intersection(aliases) and (old is None or left_as_built):
        return start_fresh("was skipped", asked=True)
    if name in context.ambiguous:
        return start_fresh("cannot be told from others of its shape without order=[names]", "ambiguous")
    if old is None:
        return start_fresh("is new in the optimizer")
    state, spec = load.saved.state.get(old), _spec(context, load, name, old)
    before, after = spec.get("shape", live_shape(slot.tensor)), live_shape(slot.tensor)
    if not state:
        return None
    if not context.can_make(state):
        return start_fresh("its state refers to parameters or classes that are not here")
    if context.raw and load.part.builtin and not fits(state, before, known_state=True):
        return start_fresh("its saved state has another shape")
    if load.part.builtin and "variance" in state and len(after or ()) > 1:
        return start_fresh("Adafactor kept its state unfactored in a flat buffer")
    if before and after and tuple(before) != after:
        if not weights.resized.intersection(aliases) or not isinstance(state, dict):
            return start_fresh(describe_shapes(before, after))
        weight = overlay(slot.tensor, weights.saved[name]) if name in weights.saved else ComputedTensor.of(slot.tensor)
        state = resize_state(state, before, after, group, weight)
        if isinstance(state, str):
            return start_fresh(f"was resized, and the meaning of {state} is unknown")
        load.intact = False
        context.note("resized", name, "new slots get zero momentum and the mean second moment")
    load.states[name], load.specs[name] = state, spec
    return None


def _spec(context: Context, load: PartLoad, name: str, old: str) -> dict[str, Any]:
    """What is known of a parameter as it was saved."""
    if not context.raw:
        return {"order": None, **load.saved.parameters.get(old, {})}
    spec: dict[str, Any] = {"builtin": load.part.builtin}
    if (weight := context.weights.saved.get(name)) is not None:
        spec["shape"] = tuple(weight.shape)
        if not load.part.builtin:
            spec["dtype"] = dtype_name(weight.dtype)
    return spec


def _spans_parameters(load: PartLoad) -> bool:
    """Whether some state is one flat vector over several parameters, as LBFGS's is."""
    saved = load.saved
    if isinstance(load.part.stepper, torch.optim.LBFGS):
        return bool(saved.state)
    sizes = [math.prod(spec.get("shape", ())) for spec in saved.parameters.values()]
    if load.part.builtin or len(sizes) < 2 or (total := sum(sizes)) == max(sizes):
        return False
    return any(isinstance(t, LazyTensor) and t.shape == (total,) for _, t in leaves([saved.state, saved.shared]))
