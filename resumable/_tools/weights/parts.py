"""A snapshot as a flat list of named parts, alike for our files and for other tools'."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from ..._foreign.found import WEIGHTS
from ..._foreign.natural import content
from ..._foreign.recognize import is_optimizer, is_tensor_dict, kind_of, places, spell
from ..._format.damage import parsing
from ..._format.native import is_native_dict
from ..._format.snapshot import SavedChanges, SavedConfig, SavedModule, SavedScheduler, SavedValue, Snapshot
from ..._format.tree import is_flat, without_secrets


class Part(NamedTuple):
    name: str
    kind: str  # As in `Saved.kind`.
    value: Any  # In torch's layout.
    type: str | None = None
    base: Mapping[str, str] = {}  # A module's frozen tensors that were saved as fingerprints alone.


def parts(snapshot: Snapshot) -> list[Part]:
    """A container that holds weights, optimizers or schedulers is listed as those and its other items.

    What the walk has stored is listed only if the snapshot is `unfolded`.
    """
    found: list[Part] = []
    for name, saved in snapshot.entries.items():
        if isinstance(saved, SavedChanges):
            continue
        if snapshot.foreign and isinstance(saved, SavedValue):
            found += _foreign_parts(name, saved.value)
            continue
        with parsing(snapshot.name):
            cls = saved.current.get("type") if isinstance(saved, SavedScheduler) else getattr(saved, "type", None)
            base = saved.base if isinstance(saved, SavedModule) else {}
            found.append(Part(name, saved.kind, content(saved), cls and str(cls), base))
    return sorted(found, key=lambda part: (part.kind == "random", part.kind != "module"))


def _foreign_parts(name: str, whole: Any) -> Iterator[Part]:
    if name == WEIGHTS and is_tensor_dict(whole):
        yield Part(name, "module", whole)
        return
    nested = dict(places(whole, (name,)))
    # The table of tensors in a `ResumableState.state_dict()` only looks like a module.
    nested = {path: value for path, value in nested.items() if not is_native_dict(nested.get(path[:-1]))}
    kinds = {path: kind_of(value) for path, value in nested.items()}
    opened = {path[:end] for path, kind in kinds.items() if kind != "value" for end in range(len(path))}
    for path, value in nested.items():
        if path not in opened and (len(path) == 1 or path[:-1] in opened):
            cls = value.get("type") if kinds[path] == "optimizer" else getattr(value, "type_name", None)
            yield Part(spell(path), kinds[path], value, cls if isinstance(cls, str) else None)


def hide_config(snapshot: Snapshot) -> None:
    """Give `config` the form in which a save stores it. In a file of format version 1 it may hold secrets."""
    for saved in snapshot.entries.values():
        if isinstance(saved, SavedConfig):
            saved.values = without_secrets(saved.values)


def has_torch_layout(optimizer: Any) -> bool:
    """Whether its state and groups can be listed. Any other optimizer is shown and compared as plain data."""
    if not is_optimizer(optimizer) or not isinstance(optimizer.get("state", {}), dict):
        return False
    members = (group.get(key, []) for group in optimizer["param_groups"] for key in ("params", "param_names"))
    return all(isinstance(some, (list, tuple)) and is_flat(some) for some in members)
