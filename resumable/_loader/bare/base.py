"""What an entry needs of each library's loader."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

CURE = "For an exact resume, register ResumableLoader(DataLoader(dataset, ...)) instead, and iterate over that"


class Bare(ABC):
    def __init__(self, loader: Any) -> None:
        self.loader = loader

    @staticmethod
    @abstractmethod
    def accepts(value: object) -> bool: ...

    @abstractmethod
    def capture(self) -> dict[str, Any]:
        """The position, without drawing a number or starting an iterator."""

    @abstractmethod
    def recognize(self, state: Mapping[str, Any]) -> Mapping[str, Any] | None:
        """What `capture` returned, also from the loader's own state dict. None for anything else."""

    def obstacle(self, saved: Mapping[str, Any]) -> tuple[str, str] | None:
        """Why this state cannot be loaded at all, and the cure."""
        return None

    @abstractmethod
    def changes(self, saved: Mapping[str, Any]) -> list[str]:
        """Why a resume from this state would not be exact."""

    @abstractmethod
    def restore(self, saved: Mapping[str, Any]) -> None: ...
