"""Copies of the weights that live outside any module, such as an EMA's, share the fate of the weights themselves."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from .._format.lazy import ComputedTensor, LazyTensor
from .._format.tree import children, is_flat, map_children
from .._plan.names import bare
from .._plan.plan import Plan
from .._plan.problems import describe_shapes
from .base import Live
from .inplace import overlay
from .parameters import live_shape

_STATISTICS = ("running_mean", "running_var", "num_batches_tracked")


class Copies:
    """Gives saved copies the names, order and shapes of today's weights."""

    def __init__(self, plan: Plan, live: Live, entry: str) -> None:
        self.plan, self.live, self.entry, self.weights = plan, live, entry, plan.weights
        self.guides: dict[LazyTensor, Tensor] = {}  # Where each belongs, if there is no live copy yet.

    def follow(self, saved: Any, current: Any) -> Any:
        if isinstance(saved, LazyTensor) and (shape := live_shape(current)) is not None and shape != saved.shape:
            return (
                self._resized(saved, current, "")
                if len(shape) == len(saved.shape) and self.plan.resize.entry(self.entry)
                else saved
            )
        if children(saved) is None or (isinstance(saved, list) and is_flat(saved)):
            return saved
        for module in self.live.of_kind("module"):
            if isinstance(saved, dict) and (sources := self._sources(saved, module.name)):
                return self._by_name(saved, current if isinstance(current, Mapping) else {}, sources, module)
            if (
                isinstance(saved, list)
                and isinstance(current, list)
                and (moved := self._by_order(saved, current, module))
            ):
                return moved
        present = dict(children(current) or ())
        return map_children(saved, lambda key, item: self.follow(item, present.get(key)))

    def _resized(self, saved: LazyTensor, like: Tensor, name: str) -> LazyTensor:
        self.plan.note("resized", self.entry, name, f"{describe_shapes(saved.shape, like.shape)}; the overlap is kept")
        return overlay(like, saved)

    def _fate(self, name: str, saved: LazyTensor | None, like: Tensor) -> LazyTensor:
        """The value for the copy of the live weight of this full name. `like` is its live copy, or the weight."""
        short = name.rpartition("/")[2]
        if saved is not None:
            self.guides[saved] = like
        if saved is None or name in self.weights.skipped:
            asked = name in self.weights.skipped
            self.plan.note("skipped" if asked else "missing", self.entry, short, "keeps its live value", warn=not asked)
            return ComputedTensor.of(like.detach().clone())
        if (
            name in self.weights.resized
            and saved.shape == self.weights.saved[name].shape
            and like.dim() == len(saved.shape)
        ):
            return self._resized(saved, like, short)
        return saved

    def _dropped(self, name: str) -> None:
        asked = name in self.weights.skipped
        self.plan.note("unexpected", self.entry, name.rpartition("/")[2], "saved but not here; dropped", warn=not asked)

    def _sources(self, saved: Mapping[Any, Any], module: str) -> dict[str, str] | None:
        """The live full name for each tensor, if all of them go by the names that this module's weights had."""
        known = self.weights.by_bare_name.get(module, {})
        keys = [key for key, value in saved.items() if isinstance(value, LazyTensor)]
        if not all(isinstance(key, str) and bare(key) in known for key in keys):
            return None
        return {key: known[bare(key)] for key in keys}

    def _by_name(self, saved: dict[Any, Any], current: Mapping[Any, Any], sources: dict[str, str], module: Any) -> Any:
        weights = {f"{module.name}/{name}": value for name, value in module.weights()[0].items()}
        spelling = {
            bare(key): key for key, value in current.items() if isinstance(key, str) and isinstance(value, Tensor)
        }
        result = copy.copy(saved)
        result.clear()
        for old, value in saved.items():
            if old not in sources:
                result[old] = value
            elif (name := sources[old]) not in weights:
                self._dropped(name)
            else:
                short = name.rpartition("/")[2]
                key = spelling.get(bare(short), old if bare(old) == bare(short) else short)
                like: Any = current.get(key)
                result[key] = self._fate(
                    name, value, like if live_shape(like) == live_shape(weights[name]) else weights[name]
                )
        for name in weights:  # New layers.
            key = spelling.get(bare(name.rpartition("/")[2]))
            if key is not None and key not in result and name not in self.weights.saved:
                result[key] = self._fate(name, None, current[key])
        return result

    def _by_order(self, saved: list[Any], current: list[Any], module: Any) -> list[Any] | None:
        """A list with a tensor for each parameter, or for each trainable one, in the model's order."""
        if not all(isinstance(item, LazyTensor) for item in saved):
            return None
        parameters, present = self.live.parameters, module.weights()[0]
        here = [name for name, _ in module.tensors() if parameters.primary(name) == name]
        there = []
        for name in self.weights.saved:
            owner, _, short = name.rpartition("/")
            gone = short not in present and not short.endswith(_STATISTICS)
            if owner == module.name and (gone or (name in parameters.by_name and parameters.primary(name) == name)):
                there.append(name)
        frozen = {name for name in here if not parameters.by_name[name].requires_grad}
        for left_out in (set(), frozen):
            old, new = ([name for name in names if name not in left_out] for names in (there, here))
            if _shapes(saved) == _shapes([self.weights.saved[name] for name in old]) and _shapes(current) == _shapes(
                [parameters.by_name[name] for name in new]
            ):
                copies = dict(zip(old, saved, strict=True))
                for name in copies.keys() - set(new):
                    self._dropped(name)
                return [self._fate(name, copies.get(name), like) for name, like in zip(new, current, strict=True)]
        return None


def _shapes(tensors: Sequence[Any]) -> list[Any]:
    return [tuple(t.shape) if isinstance(t, LazyTensor) else live_shape(t) for t in tensors]
