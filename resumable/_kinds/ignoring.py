"""What `ignore` leaves of the entries, at a save and at a load."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from .._format.snapshot import CHANGES, Saved, SavedModule
from .._graph import Ignored


def is_ignored_entry(name: str, ignored: Ignored) -> bool:
    """A run cannot do without its step."""
    return name not in ("step", CHANGES) and ignored(name)


def without_ignored(entries: Mapping[str, Saved], ignored: Ignored) -> dict[str, Saved]:
    kept = {name: saved for name, saved in entries.items() if not is_ignored_entry(name, ignored)}
    for name, saved in kept.items() if ignored else ():
        if isinstance(saved, SavedModule):
            tables = {part: getattr(saved, part) for part in ("weights", "grads", "base", "lost")}
            trimmed = {
                part: {k: v for k, v in some.items() if not ignored(f"{name}/{k}")} for part, some in tables.items()
            }
            kept[name] = replace(saved, **trimmed)  # type: ignore[arg-type]
    return kept
