"""Copies of the weights that live outside any module, such as an EMA's, share the fate of the weights themselves."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from ..._format.lazy import ComputedTensor, LazyTensor
from ..._format.tree import children, is_bulk, map_children
from ..._plan.names import bare
from ..._plan.plan import Plan
from ..._plan.problems import describe_shapes
from ..base import AfterWeights
from ..inplace import overlay
from ..module.entry import ModuleEntry
from ..parameters import live_shape

_STATISTICS = ("running_mean", "running_var", "num_batches_tracked")


@dataclass
class _Reading:
    """A saved dict or list, taken for a copy of one module. Weights go by their live full names."""

    module: str
    saved: dict[Any, str]  # The weight for each saved key or index.
    live: dict[str, Any]  # The live key or index for each weight.
    weights: dict[str, Any]


class Copies:
    """Gives saved copies the names, order and shapes of today's weights."""

    def __init__(self, plan: Plan, load: AfterWeights, entry: str) -> None:
        self.plan, self.live, self.entry, self.fates = plan, load.live, entry, load.weights
        self.guides: dict[LazyTensor, Tensor] = {}  # Where each belongs, if there is no live copy yet.

    def follow(self, saved: Any, current: Any) -> Any:
        if isinstance(saved, LazyTensor) and (shape := live_shape(current)) is not None and shape != saved.shape:
            asked = len(shape) == len(saved.shape) and self.plan.resize.entry(self.entry)
            return self._resized(saved, current, "") if asked else saved
        if children(saved) is None or is_bulk(saved):
            return saved
        present = dict(children(current) or ())
        if isinstance(saved, (dict, list)) and (reading := self._choose(saved, present)):
            return self._rearranged(saved, present, reading)
        return map_children(saved, lambda key, item: self.follow(item, present.get(key)))

    def _choose(self, saved: Any, present: Mapping[Any, Any]) -> _Reading | None:
        read = self._by_name if isinstance(saved, dict) else self._by_order
        readings = [found for module in self.live.of(ModuleEntry) if (found := read(saved, present, module))]
        if len({self._outcome(reading) for reading in readings}) > 1 and present:
            readings = [reading for reading in readings if self._resembles(present, reading)] or readings
        if len({self._outcome(reading) for reading in readings}) > 1:
            detail = f"could be a copy of {' or '.join(r.module for r in readings)}, which have changed differently"
            self.plan.note("ambiguous", self.entry, "", f"{detail}; it is loaded as saved", warn=True)
            return None
        return next(iter(readings), None)

    def _outcome(self, reading: _Reading) -> tuple[Any, ...]:
        fates = (self.fates.skipped, self.fates.resized, self.fates.gone)
        return tuple((reading.live.get(name), *(name in some for some in fates)) for name in reading.saved.values())

    @staticmethod
    def _resembles(present: Mapping[Any, Any], reading: _Reading) -> bool:
        pairs = ((present.get(key), reading.weights.get(name)) for name, key in reading.live.items())
        return all(live_shape(copied) == live_shape(weight) for copied, weight in pairs)

    def _by_name(self, saved: Mapping[Any, Any], present: Mapping[Any, Any], module: ModuleEntry) -> _Reading | None:
        known = self.fates.by_short_name.get(module.name, {})
        keys = [key for key, value in saved.items() if isinstance(value, LazyTensor)]
        if not keys or not all(isinstance(key, str) and (key in known or bare(key) in known) for key in keys):
            return None
        sources = {key: known.get(key) or known[bare(key)] for key in keys}
        weights = {f"{module.name}/{name}": value for name, value in module.weights()[0].items()}
        tensors = [key for key, value in present.items() if isinstance(key, str) and isinstance(value, Tensor)]
        spellings = {bare(key): key for key in tensors} | {key: key for key in tensors}
        live = {}
        for name in weights.keys() - self.fates.saved.keys():  # New layers.
            if (key := spellings.get(_short(name))) is not None:
                live[name] = key
        for old, name in sources.items():
            if name not in self.fates.gone:
                same = bare(old) == bare(_short(name))
                live[name] = (
                    old if same and old in present else spellings.get(_short(name), old if same else _short(name))
                )
        return _Reading(module.name, sources, live, weights)

    def _by_order(self, saved: Sequence[Any], present: Mapping[Any, Any], module: ModuleEntry) -> _Reading | None:
        """A list with a tensor for each parameter, or for each trainable one, in the model's order."""
        if not all(isinstance(item, LazyTensor) for item in saved):
            return None
        here = {name: tensor for name, tensor in module.tensors() if self.live.parameters.primary(name) == name}
        gone = {n for n in self.fates.gone if n.rpartition("/")[0] == module.name and not n.endswith(_STATISTICS)}
        there = [name for name in self.fates.saved if name in here or name in gone]
        for left_out in (set(), {name for name, tensor in here.items() if not tensor.requires_grad}):
            old, new = ([name for name in names if name not in left_out] for names in (there, here))
            reading = _Reading(module.name, dict(enumerate(old)), {name: i for i, name in enumerate(new)}, here)
            fits = not present or (len(present) == len(new) and self._resembles(present, reading))
            if fits and [item.shape for item in saved] == [self.fates.saved[name].shape for name in old]:
                return reading
        return None

    def _rearranged(self, saved: Any, present: Mapping[Any, Any], reading: _Reading) -> Any:
        items = {}
        for key, value in children(saved) or ():
            name = reading.saved.get(key)
            if name is None:
                items[key] = value
            elif name in reading.live:
                items[reading.live[name]] = self._fate(name, value, present.get(reading.live[name]), reading)
            else:
                asked = name in self.fates.skipped
                self.plan.note("unexpected", self.entry, _short(name), "saved but not here; dropped", warn=not asked)
        for name, key in reading.live.items():
            if key not in items:
                items[key] = self._fate(name, None, present.get(key), reading)
        if isinstance(saved, list):
            return [items[index] for index in range(len(items))]
        result = copy.copy(saved)
        result.clear()
        for key, value in items.items():
            result[key] = value
        return result

    def _fate(self, name: str, saved: LazyTensor | None, live: Any, reading: _Reading) -> Any:
        before, weight = self.fates.saved.get(name), reading.weights.get(name)
        # Masks and statistics go by the weights' names too, but the weight cannot stand in for them.
        alike = saved is None or (before is not None and (saved.shape, saved.dtype) == (before.shape, before.dtype))
        like: Any = live if live_shape(live) is not None or not alike else weight
        if live_shape(like) is None:
            return saved
        if saved is None or name in self.fates.skipped:
            asked = name in self.fates.skipped
            detail = "keeps its live value" if like is live else "starts from the weight's live value"
            self.plan.note("skipped" if asked else "missing", self.entry, _short(name), detail, warn=not asked)
            return ComputedTensor.of(like.detach().clone())
        self.guides[saved] = like
        follows = before is not None and saved.shape == before.shape and like.shape == live_shape(weight)
        return self._resized(saved, like, _short(name)) if name in self.fates.resized and follows else saved

    def _resized(self, saved: LazyTensor, like: Tensor, name: str) -> LazyTensor:
        self.plan.note("resized", self.entry, name, f"{describe_shapes(saved.shape, like.shape)}; the overlap is kept")
        return overlay(like, saved)


def _short(name: str) -> str:
    return name.rpartition("/")[2]
