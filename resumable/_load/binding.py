"""Which saved entry each live one is loaded from."""

from __future__ import annotations

from .._foreign.matching import Wanted, claim
from .._format.snapshot import Saved, SavedValue, Snapshot
from .._kinds import Live, Registry
from .._plan.plan import Plan

Bindings = dict[str, tuple[str, Saved]]  # By live name: the saved name, and what was saved.


def bind(plan: Plan, snapshot: Snapshot, live: Live, registry: Registry) -> Bindings:
    bindings: Bindings = {}
    present = [name for name, saved in snapshot.entries.items() if getattr(saved, "value", True) is not None]
    names = plan.rename.entries(present, live.entries)
    replaced = {name for old, name in names.items() if name != old} if snapshot.foreign else ()
    for old, name in names.items():
        if old == name and name in replaced:  # As when rename={"ema": "model"} picks one of another tool's two copies.
            bindings[f"{name} (as saved)"] = old, snapshot.entries[old]
            continue
        if name in bindings:
            cure = "give each its own name in rename"
            plan.refuse(name, f"would be loaded from both {bindings[name][0]} and {old}", cure)
        elif name != old:
            plan.note("renamed", name, "", f"saved as {old}", exact=True)
        bindings[name] = old, snapshot.entries[old]
    placeholders = snapshot.entries.keys() - {*present, *bindings}
    bindings |= {name: (name, saved) for name, saved in snapshot.entries.items() if name in placeholders}
    for path in registry.containers:  # Outermost first. It may have held only plain data, or None, when saved.
        old, saved = bindings.get(path, ("", None))
        if isinstance(saved, SavedValue) and isinstance(saved.value, (dict, list, tuple)):
            items = saved.value.items() if isinstance(saved.value, dict) else enumerate(saved.value)
            bindings |= {f"{path}/{key}": (f"{old}/{key}", SavedValue(item)) for key, item in items}
            del bindings[path]
    if not snapshot.foreign:
        return bindings
    wanted = {
        name: Wanted(e.kind, e.shapes(live), e.value is None and name != "rng") for name, e in live.entries.items()
    }
    claimed = claim(plan, {name: saved for name, (_, saved) in bindings.items()}, wanted)
    return {name: (bindings[old][0] if old in bindings else old, saved) for name, (old, saved) in claimed.items()}
