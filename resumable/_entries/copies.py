"""Copies of the weights that live outside any module, such as an EMA's, follow `rename`, `resize` and `skip`."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from .._format.lazy import ComputedTensor, LazyTensor
from .._format.tree import children, is_flat, map_children
from .._plan.names import bare
from .._plan.plan import Plan
from .._plan.problems import describe_shapes
from .._plan.weights import match_weights, refuse_shapes
from .base import Live
from .inplace import overlay
from .parameters import live_shape


def follow_weights(plan: Plan, live: Live, entry: str, saved: Any, current: Any, *, rebinds: bool) -> Any:
    """`saved`, with the names and shapes of today's weights. With `rebinds`, another shape is no mismatch."""
    if isinstance(saved, LazyTensor) and (shape := live_shape(current)) not in (None, saved.shape):
        # Copies kept by position have only their shapes to go by.
        resized = (
            (plan.weights.saved[n].shape, live_shape(live.parameters.by_name.get(n))) for n in plan.weights.resized
        )
        if len(saved.shape) == current.dim() and (plan.resize.entry(entry) or (saved.shape, shape) in resized):
            plan.note("resized", entry, "", f"{describe_shapes(saved.shape, current.shape)}; the overlap is kept")
            return overlay(current, saved)
    if children(saved) is None or (isinstance(saved, list) and is_flat(saved)):
        return saved
    if isinstance(saved, dict) and _is_copy(plan, saved):
        return _follow_names(plan, live, entry, saved, current if isinstance(current, Mapping) else {}, rebinds)
    present = dict(children(current) or ())
    return map_children(saved, lambda k, item: follow_weights(plan, live, entry, item, present.get(k), rebinds=rebinds))


def _is_copy(plan: Plan, saved: Mapping[Any, Any]) -> bool:
    if not saved or not all(isinstance(key, str) and isinstance(value, LazyTensor) for key, value in saved.items()):
        return False
    return all(bare(key) in plan.weights.short_names for key in saved)


def _follow_names(
    plan: Plan, live: Live, entry: str, saved: dict[str, Any], current: Mapping[Any, Any], rebinds: bool
) -> Any:
    targets = {key: value for key, value in current.items() if isinstance(key, str) and isinstance(value, Tensor)}
    if not targets and not (plan.rename.rules or plan.weights.resized):
        return saved
    # A copy that is filled on first use has nothing to go by but the model.
    guide = targets or {n: t for module in reversed(live.of_kind("module")) for n, t in module.weights()[0].items()}
    spelling = {bare(key): key for key in guide}
    shapes = {name: live_shape(guide[key]) for name, key in spelling.items()}
    match = match_weights(plan, entry, entry, {bare(key): value for key, value in saved.items()}, shapes)
    if not rebinds:
        refuse_shapes(plan, entry, match, shapes, "")
    result: Any = OrderedDict() if isinstance(saved, OrderedDict) else {}
    for name, value in match.saved.items():
        key = spelling.get(name, name)
        if name in spelling or rebinds:
            result[key] = overlay(guide[key], value) if name in match.resized else value
        else:
            plan.note("unexpected", entry, name, "saved but not here; dropped", warn=True)
    for name, key in spelling.items():
        if key in targets and key not in result:
            result[key] = ComputedTensor.of(targets[key].detach().clone())
            if name not in match.skipped:
                plan.note("missing", entry, name, "not in the checkpoint; keeps its live value", warn=True)
    if hasattr(saved, "_metadata"):
        result._metadata = {match.translate(k) if k else k: v for k, v in saved._metadata.items()}
    return result
