"""A snapshot as a flat list of named parts, alike for our files and for other tools'."""

from __future__ import annotations

from typing import Any, NamedTuple

from .._foreign.natural import content
from .._foreign.recognize import is_tensor_dict, kind_of, places, spell
from .._format.damage import parsing
from .._format.snapshot import SavedScheduler, SavedValue, Snapshot


class Part(NamedTuple):
    name: str
    kind: str  # As in `Saved.kind`.
    value: Any  # In torch's layout.
    type: str | None = None


def parts(snapshot: Snapshot) -> list[Part]:
    """A container that holds weights, optimizers or schedulers is listed as those and its other items."""
    found = []
    with parsing(snapshot.name):
        for name, saved in snapshot.entries.items():
            if not (snapshot.foreign and isinstance(saved, SavedValue)):
                cls = saved.current.get("type") if isinstance(saved, SavedScheduler) else getattr(saved, "type", None)
                found.append(Part(name, saved.kind, content(saved), cls and str(cls)))
                continue
            nested = dict(places(saved.value, (name,)))
            kinds = {path: kind_of(value) for path, value in nested.items()}
            if name == "state_dict" and is_tensor_dict(saved.value):
                nested, kinds = {(name,): saved.value}, {(name,): "module"}
            opened = {path[:end] for path, kind in kinds.items() if kind != "value" for end in range(len(path))}
            for path, value in nested.items():
                if path not in opened and (len(path) == 1 or path[:-1] in opened):
                    cls = value.get("type") if kinds[path] == "optimizer" else getattr(value, "type_name", None)
                    found.append(Part(spell(path), kinds[path], value, cls if isinstance(cls, str) else None))
    return sorted(found, key=lambda part: (part.kind == "random", part.kind != "module"))
