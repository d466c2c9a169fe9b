"""What `state.log` does, and what it remembers."""

from __future__ import annotations

import numbers
from collections import defaultdict, deque
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from ._format.catalog import as_count
from ._format.snapshot import SavedHistory, Snapshot
from ._kinds import Registry

_INFO_KEY = "metric_steps"
_UNKNOWN = -1  # As a stride: these records have no step.


class _Steps:
    """The step of each record of one history, as stretches at an even pace, so that a long log takes little room."""

    def __init__(self, stretches: Sequence[int] = ()) -> None:
        self.stretches = list(stretches)  # Three numbers for each: the first step, the stride and the count.
        self.count = sum(self.stretches[2::3])

    def append(self, step: int) -> None:
        first, stride, count = self.stretches[-3:] or (0, _UNKNOWN, 0)
        if stride != _UNKNOWN and count == 1 and step >= first:
            self.stretches[-2:] = step - first, 2
        elif stride != _UNKNOWN and step == first + stride * count:
            self.stretches[-1] += 1
        else:
            self.stretches += step, 0, 1
        self.count += 1

    def fit(self, length: int) -> None:
        """Follow a history that was changed by hand. Which of its records were removed cannot be told."""
        if length < self.count:
            self.stretches, self.count = [], 0
        if length > self.count:
            self.stretches += 0, _UNKNOWN, length - self.count
            self.count = length

    def drop_first(self) -> None:
        first, stride, count = self.stretches[:3]
        self.stretches[:3] = (first + stride, stride, count - 1) if count > 1 else ()
        self.count -= 1

    def expand(self) -> list[int | None]:
        triples = zip(self.stretches[0::3], self.stretches[1::3], self.stretches[2::3], strict=True)
        return [None if stride == _UNKNOWN else first + stride * i for first, stride, n in triples for i in range(n)]


def _saved(snapshot: Snapshot, entry: str) -> _Steps | None:
    """The steps are the first rank's, and hold for another's history only if that is as long."""
    saved, stretches = snapshot.entries.get(entry), snapshot.info.get(_INFO_KEY, {}).get(entry.removeprefix("metrics/"))
    if isinstance(saved, SavedHistory) and isinstance(saved.records, list) and stretches:
        steps = _Steps(stretches)
        return steps if steps.count == len(saved.records) else None
    return None


def saved_steps(snapshot: Snapshot) -> dict[str, list[int | None]]:
    """The step of each record, for the histories whose steps were saved."""
    found = {name: _saved(snapshot, f"metrics/{name}") for name in snapshot.info.get(_INFO_KEY, {})}
    return {name: steps.expand() for name, steps in found.items() if steps is not None}


class _Moment(NamedTuple):
    step: float
    epoch: float | None
    updates: int | None  # How many steps the state's optimizers have taken. None if those cannot be counted.

    def has_same_weights_as(self, earlier: _Moment) -> bool:
        """A loss that is logged just before its own update still counts, as long as it is saved at the same step."""
        if self.updates is None or earlier.updates is None:
            return self.step in (earlier.step, earlier.step + 1)
        return self.updates == earlier.updates or (self.step, self.epoch) == (earlier.step, earlier.epoch)

    def has_not_trained_since(self, earlier: _Moment) -> bool:
        if self.updates is None or earlier.updates is None:
            return self.step == earlier.step and bool(self.step or self.epoch == earlier.epoch)
        return self.updates == earlier.updates


class _Logged(NamedTuple):
    value: int | float | complex
    number: int  # Of the call of `log`.
    moment: _Moment


class MetricLog:
    def __init__(self, registry: Registry) -> None:
        self._registry = registry
        self._steps: dict[str, _Steps] = defaultdict(_Steps)
        self._latest: dict[str, _Logged] = {}  # By metric.
        self._checkpoint: tuple[str, _Moment] | None = None  # The one that had the live weights, and when.
        self._late: dict[tuple[str, str], _Logged] = {}  # By checkpoint and metric.
        self.count = 0  # Of the calls of `log`.
        self.created: set[str] = set()  # The entries that `log` or a load has made, rather than the user.

    @property
    def histories(self) -> dict[str, Any]:
        return self._registry.values["metrics"]

    def log(self, values: Mapping[str, Any]) -> None:
        step, moment = self._registry.values["step"], self._now()
        self.count += 1
        for name, value in {name: self._as_number(name, value) for name, value in values.items()}.items():
            if name not in self.histories:
                self.created.add(f"metrics/{name}")
            history = self.histories.setdefault(name, [])
            steps = self._fitted(name)
            history.append(value)
            if isinstance(step, numbers.Integral):
                steps.append(int(step))
            if steps.count > len(history):  # A deque that is full.
                steps.drop_first()
            self._latest[name] = _Logged(value, self.count, moment)
            if self._checkpoint and moment.has_not_trained_since(self._checkpoint[1]):
                self._late[self._checkpoint[0], name] = self._latest[name]

    def _as_number(self, name: str, value: Any) -> int | float | complex:
        if not hasattr(self.histories.get(name, []), "append"):
            raise TypeError(f'{name} has a fixed length. Index it instead: state.metrics["{name}"][i] = value.')
        if isinstance(value, (torch.Tensor, np.ndarray, np.generic)) and np.prod(value.shape) == 1:
            value = value.item()
        if not isinstance(value, (int, float, complex)):
            raise TypeError(f"log() takes one number for {name}, not a {type(value).__name__}. Reduce it first.")
        return value

    def _fitted(self, name: str) -> _Steps:
        self._steps[name].fit(len(self.histories[name]))
        return self._steps[name]

    def steps(self, name: str) -> list[int | None] | None:
        """The step of each record of a history, or None if `log` has never added to it."""
        return self._fitted(name).expand() if name in self._steps else None

    def _now(self) -> _Moment:
        values = self._registry.values
        return _Moment(as_count(values["step"]) or 0, as_count(values["epoch"]), self._registry.optimizer_steps())

    def current(self, *, after: int) -> dict[str, float]:
        """The real numbers that were logged for the weights as they are now, after that many calls of `log`."""
        now = self._now()
        return {
            name: float(value)
            for name, (value, number, moment) in self._latest.items()
            if number > after and not isinstance(value, complex) and now.has_same_weights_as(moment)
        }

    def weights_are_in(self, checkpoint: str) -> None:
        """What is logged from now until the next optimizer step is a *late* value for this checkpoint."""
        self._checkpoint = checkpoint, self._now()

    def late(self, *, after: int, without: Collection[str] = ()) -> dict[str, dict[str, float]]:
        """The late real numbers by checkpoint, after that many calls of `log`, less the latest of some metrics."""
        found: dict[str, dict[str, float]] = {}
        for (checkpoint, name), logged in self._late.items():
            is_left_out = name in without and logged is self._latest.get(name)
            if logged.number > after and not isinstance(logged.value, complex) and not is_left_out:
                found.setdefault(checkpoint, {})[name] = float(logged.value)
        return found

    def is_late(self, name: str) -> bool:
        """Whether the latest value of this metric is."""
        return any(logged is self._latest[name] for logged in self._late.values())

    def forget_late(self, *, until: int) -> None:
        self._late = {key: logged for key, logged in self._late.items() if logged.number > until}

    def info(self) -> dict[str, Any]:
        """What a checkpoint holds about the histories, beside their records."""
        steps = {name: list(self._fitted(name).stretches) for name in self._steps if name in self.histories}
        return {_INFO_KEY: steps} if steps else {}

    def loaded(self, snapshot: Snapshot, before: Collection[str], restored: Mapping[str, str] | None = None) -> None:
        """A load has been applied.

        Args:
            before: The histories that there were until then.
            restored: For each entry that it wrote, the name under which that was saved.
        """
        self.created.update(f"metrics/{name}" for name in self.histories if name not in before)
        self._latest.clear()
        self._checkpoint = None
        for name, history in self.histories.items():
            if (saved_name := (restored or {}).get(f"metrics/{name}")) is None:
                continue
            self._steps.pop(name, None)
            if hasattr(history, "append") and (steps := _saved(snapshot, saved_name)):
                while isinstance(history, deque) and steps.count > len(history):  # It has kept the last records.
                    steps.drop_first()
                if steps.count == len(history):
                    self._steps[name] = steps
