"""What `state.log` does, and what it remembers."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import torch

from ._format.snapshot import Snapshot
from ._kinds import Registry


def saved_steps(snapshot: Snapshot) -> dict[str, list[int | None]]:
    """The step of each record, for the histories whose steps were saved."""
    return {}


class MetricLog:
    def __init__(self, registry: Registry) -> None:
        self._registry = registry
        self.latest: dict[str, tuple[Any, Any]] = {}  # By metric, the step and the value of its latest record.
        self.created: set[str] = set()  # The entries that `log` or a load has made, rather than the user.

    @property
    def histories(self) -> dict[str, Any]:
        return self._registry.values["metrics"]

    def log(self, values: Mapping[str, Any]) -> None:
        numbers = {name: self._as_number(name, value) for name, value in values.items()}
        for name, value in numbers.items():
            if name not in self.histories:
                self.created.add(f"metrics/{name}")
            self.histories.setdefault(name, []).append(value)
            self.latest[name] = self._registry.values["step"], value

    def _as_number(self, name: str, value: Any) -> int | float | complex:
        if not hasattr(self.histories.get(name, []), "append"):
            raise TypeError(f'{name} has a fixed length. Index it instead: state.metrics["{name}"][i] = value.')
        if isinstance(value, (torch.Tensor, np.ndarray, np.generic)) and np.prod(value.shape) == 1:
            value = value.item()
        if not isinstance(value, (int, float, complex)):
            raise TypeError(f"log() takes one number for {name}, not a {type(value).__name__}. Reduce it first.")
        return value

    def info(self) -> dict[str, Any]:
        """What a checkpoint holds about the histories, beside their records."""
        return {}

    def loaded(self, snapshot: Snapshot, before: Collection[str], restored: Mapping[str, str] | None = None) -> None:
        """A load has been applied. `before` are the histories that there were until then."""
        self.created.update(f"metrics/{name}" for name in self.histories if name not in before)
        self.latest.clear()
