"""What has changed since a baseline, in the form that a checkpoint stores."""

from __future__ import annotations

from dataclasses import dataclass, field, fields
from typing import Any

from typing_extensions import TypedDict

from .._errors import UnsupportedError


class Edit(TypedDict, total=False):
    """The changes to one object's slots. Keys and values are indices into the table of values."""

    labels: list[str]  # For each of `keys`.
    keys: list[int]
    values: list[int]
    was: dict[str, Any]  # By label: the setting that the code had put there, or None if it had put nothing there.
    removed: dict[str, int]  # By label.
    order: Any  # All keys, if the order is not what the edit alone would give.
    items: Any  # All items of a sequence or set.
    layout: bytes | None  # Of a set's items. Only a set has this key.
    is_whole: bool  # `keys` are all that the object has.


@dataclass
class Changes:
    """All tables go by the name of an object of the baseline. The object of the empty name holds the roots."""

    roots: list[str] = field(default_factory=list)
    edits: dict[str, Edit] = field(default_factory=dict)
    values: dict[str, Any] = field(default_factory=dict)  # The table of values, by column.
    contents: dict[str, Any] = field(default_factory=dict)  # Of tensors, arrays and generators changed in place.
    shapes: dict[str, Any] = field(default_factory=dict)  # Of tensors resized in place: as built, and now.
    modes: dict[str, Any] = field(default_factory=dict)  # Of layers: `training`, and their model's.
    classes: dict[str, str] = field(default_factory=dict)  # Of objects that have been given another class.
    digests: dict[str, str] = field(default_factory=dict)  # Of unchanged contents and long containers.
    kept: dict[str, Any] = field(default_factory=dict)  # The small ones among those.
    constants: dict[str, dict[str, Any]] = field(default_factory=dict)  # Unchanged numbers and flags, by label.
    claimed: dict[str, list[str]] = field(default_factory=dict)  # Attributes that the object's owner stores.
    opaque: dict[str, str] = field(default_factory=dict)  # What may have changed and cannot be stored, and why.
    ignore: list[str] = field(default_factory=list)
    device: str = ""  # The type of device that the weights were on.

    def __post_init__(self) -> None:
        self.names: list[str] = []  # Of all that has changed. Not stored.
        self.lost: dict[str, str] = {}  # `opaque`, and what only the code can make and is not known to. Not stored.
        self.unstored: dict[str, Any] = {}  # The objects that cannot be stored, whoever made them. Not stored.

    @property
    def changed_roots(self) -> list[str]:
        """Those that have been bound to something new."""
        return [name for name in self.roots if name in self.edits.get("", {}).get("labels", ())]

    def stored(self) -> dict[str, Any]:
        """For the codec. Tensors and arrays share memory with the live ones."""
        return {part.name: value for part in fields(self) if (value := getattr(self, part.name))}

    @classmethod
    def parse(cls, stored: Any) -> Changes:
        """Raises `TypeError` for data of another form. The rest is checked as it is used."""
        if type(stored) is not dict:
            raise TypeError("what training changed is no dict")
        empty = cls()
        if not stored.keys() <= {part.name for part in fields(cls)}:
            raise UnsupportedError(
                "The checkpoint holds changes of a form that this release does not know. Upgrade it."
            )
        for name, part in stored.items():
            if type(part) is not type(getattr(empty, name)) or not all(type(key) is str for key in part):
                raise TypeError(f"the {name} of what training changed have another form")
        return cls(**stored)
