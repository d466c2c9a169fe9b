"""Which saved entry each live one is loaded from."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

from .._foreign.candidates import Wanted
from .._foreign.matching import match_entries
from .._format.snapshot import SavedValue, Snapshot
from .._kinds import Live
from .._kinds.module.entry import ModuleEntry
from .._plan.options import Options
from .._plan.plan import Binding, Plan
from .conversion import converted


def bind(
    snapshot: Snapshot, options: Options, live: Live, containers: Iterable[str]
) -> tuple[Plan, dict[str, Binding]]:
    """`containers` are the live lists and dicts whose items are entries, outermost first."""
    plan, bindings = Plan(options), dict[str, Binding]()
    present = [name for name, saved in snapshot.entries.items() if not SavedValue.is_none(saved)]
    names = plan.rename.entries(present, live.entries)
    replaced = {name for old, name in names.items() if name != old} if snapshot.foreign else ()
    for old, name in names.items():
        if old == name and name in replaced:  # As when rename={"ema": "model"} picks one of another tool's two copies.
            bindings[f"{name} (as saved)"] = Binding(old, snapshot.entries[old])
            continue
        if name in bindings:
            cure = "give each its own name in rename"
            plan.refuse(name, f"would be loaded from both {bindings[name].name} and {old}", cure)
        elif name != old:
            plan.note("renamed", name, "", f"saved as {old}", exact=True)
        bindings[name] = Binding(old, snapshot.entries[old])
    placeholders = snapshot.entries.keys() - {*present, *bindings}
    bindings |= {name: Binding(name, saved) for name, saved in snapshot.entries.items() if name in placeholders}
    for path in containers:  # It may have held only plain data, or None, when saved.
        whole = bindings.get(path)
        if (
            whole
            and isinstance(whole.saved, SavedValue)
            and isinstance(value := whole.saved.value, (dict, list, tuple))
        ):
            items = value.items() if isinstance(value, dict) else enumerate(value)
            bindings |= {f"{path}/{key}": Binding(f"{whole.name}/{key}", SavedValue(item)) for key, item in items}
            del bindings[path]
    if not snapshot.foreign:
        return plan, bindings
    wanted = {
        name: Wanted(e.kind, e.shapes(live), e.value is None and name != "rng") for name, e in live.entries.items()
    }
    for note in snapshot.info.get("notes", ()):
        plan.note("assumed", "", "weights", note, warn=True)
    top = {name: binding.saved for name, binding in bindings.items()}
    found = match_entries(plan, snapshot.info.get("nesting"), top, wanted)
    for entry in live.of(ModuleEntry):
        if entry.name in found:
            found[entry.name] = converted(plan, snapshot, entry, found[entry.name])
    return plan, {name: replace(b, name=bindings.get(b.name, b).name) for name, b in found.items()}
