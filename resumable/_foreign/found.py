"""Another tool's nested data as the entries of a snapshot, and back."""

from __future__ import annotations

import copy
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from .._format import native
from .._format.snapshot import Saved, SavedValue, Snapshot
from .._format.tree import children, is_flat, map_children
from .recognize import is_optimizer, is_tensor, is_tensor_dict

WEIGHTS = "state_dict"
_VERSION_KEYS = {"pytorch-lightning_version": "lightning", "torch_version": "torch", "pytorch_version": "torch"}


@dataclass
class Found:
    """What one file or folder holds, in its own nesting."""

    data: Any
    format: str
    checks: list[Callable[[], None]] = field(default_factory=list)
    # For `Snapshot.info`. "checksums" is False where damage cannot be seen; "notes" are warnings for a load.
    info: dict[str, Any] = field(default_factory=dict)

    def include(self, part: Found) -> Any:
        """Take on the checks of a file that is part of this checkpoint, and return its data."""
        self.checks += part.checks
        if part.info.get("checksums") is False:
            self.info["checksums"] = False
        return part.data

    def verify(self) -> None:
        for check in self.checks:
            check()

    def snapshot(self, name: str) -> Snapshot:
        if native.is_native_dict(self.data):
            snapshot = native.open_dict(self.data, name)
            snapshot.format, snapshot.verify = f"resumable in {self.format}", self.verify
            return snapshot
        entries, nesting = split(self.data)
        info = {**self.info, "nesting": nesting}
        for key, package in _VERSION_KEYS.items():
            if isinstance(version := getattr(entries.get(key), "value", None), str):
                info["versions"] = {**info.get("versions", {}), package: version}
        kind = "Lightning" if "pytorch-lightning_version" in entries else self.format
        return Snapshot(entries, info, foreign=True, name=name, format=kind, verify=self.verify)


def split(data: Any) -> tuple[dict[str, Saved], Any]:
    """The entries, and the top level of the data with each entry's name in the place of its value."""
    values: dict[str, Any] = {}

    def take(key: Any, value: Any) -> str:
        name = str(key)
        while name in values:
            name += "~"
        values[name] = value
        return name

    if is_optimizer(data):
        nesting: Any = take("optimizer", data)
    elif is_tensor_dict(data):
        # People add an epoch or a score to a state dict and save that.
        strays = {k for k, v in data.items() if not (is_tensor(v) or "." in k or k.startswith("_"))}
        weights = copy.copy(data)
        nesting = take(WEIGHTS, weights)
        if strays:
            nesting = map_children(data, lambda key, _: take(key, weights.pop(key)) if key in strays else None)
    elif children(data) is None or (isinstance(data, (list, tuple)) and is_flat(data)):
        nesting = take("value", data)
    else:
        nesting = map_children(data, take)
    return {name: value if isinstance(value, Saved) else SavedValue(value) for name, value in values.items()}, nesting


def join(values: dict[str, Any], nesting: Any) -> Any:
    """The inverse of `split`."""
    if isinstance(nesting, str):
        return values[nesting]
    return map_children(nesting, lambda key, name: values[WEIGHTS][key] if name is None else values[name])
