"""The names in a run's folder."""

from __future__ import annotations

import re
from typing import NamedTuple

FINGERPRINTS = ".fingerprints"
_PATTERN = re.compile(r"ckpt-([0-9]{6,})-step(-?[0-9]+)-([0-9a-f]{8})\.safetensors")


class Name(NamedTuple):
    sequence: int  # Counts the saves in the folder, and alone decides their order.
    step: int
    writer: str  # Keeps two processes from ever replacing each other's files.

    def __str__(self) -> str:
        return f"ckpt-{self.sequence:06d}-step{self.step}-{self.writer}.safetensors"


def parse(text: str) -> Name | None:
    """None for a name that no run would have given."""
    if match := _PATTERN.fullmatch(text):
        name = Name(int(match[1]), int(match[2]), match[3])
        return name if str(name) == text else None
    return None
